"""Error functions, gamma functions and related functions, computed in float64."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from anygrad.backend import Array, Namespace, dtypes
from anygrad.backend.special import evaluate_polynomial, fit_polynomial
from anygrad.core.op import ArrayFunction, Op
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import Operand, as_float, cast_tensor
from anygrad.ops.creation import arange
from anygrad.ops.elementwise import Unary, format_unary_docstring

__all__ = ["erfc", "erfinv", "lgamma", "digamma", "polygamma"]

_TWO_OVER_SQRT_PI, _NORMAL_PDF_AT_ZERO = 2 / math.sqrt(math.pi), 1 / math.sqrt(math.tau)
_BERNOULLI_NUMBERS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
# At and above this argument, Stirling's series with these terms is accurate to float64 precision.
_STIRLING_THRESHOLD = 12
_ERFCX_FIT_CENTER = 3.75  # Maps to the center of the erfcx fitting interval.


def _apply_in_float64(op: Op, input: Operand, **options: int) -> Tensor:
    x = as_float(input)
    return cast_tensor(op(cast_tensor(x, dtypes.float64), **options), x.dtype)


def _make_special_function(
    name: str, forward: ArrayFunction, rule: ArrayFunction, description: str
) -> Unary:
    op = Op(name, forward, rule)

    def apply_op(input: Operand) -> Tensor:
        return _apply_in_float64(op, input)

    apply_op.__name__ = apply_op.__qualname__ = name
    apply_op.__doc__ = format_unary_docstring(description)
    return apply_op


@cache
def _compute_erfcx_coefficients() -> list[float]:
    def compute_scaled_erfcx(t: float) -> float:
        x = fraction = _ERFCX_FIT_CENTER * (1 + t) / (1 - t)
        if x < 3:
            return (x + _ERFCX_FIT_CENTER) * math.exp(x * x) * math.erfc(x)
        for k in range(80, 0, -1):  # Laplace's continued fraction.
            fraction = x + k / 2 / fraction
        return (x + _ERFCX_FIT_CENTER) / (math.sqrt(math.pi) * fraction)

    return fit_polynomial(compute_scaled_erfcx, -1, 1, 22)


def _compute_erfcx_of_abs(xp: Namespace, x: Array) -> Array:
    """Return `exp(x**2) * erfc(abs(x))`."""
    reciprocal = 1.0 / (xp.abs(x) + _ERFCX_FIT_CENTER)
    return (
        evaluate_polynomial(1.0 - 2 * _ERFCX_FIT_CENTER * reciprocal, _compute_erfcx_coefficients())
        * reciprocal
    )


def _compute_erfcx(xp: Namespace, x: Array) -> Array:
    erfcx_of_abs = _compute_erfcx_of_abs(xp, x)
    return xp.where(x < 0.0, 2.0 * xp.exp(x * x) - erfcx_of_abs, erfcx_of_abs)


def _compute_erfc(xp: Namespace, x: Array) -> Array:
    return xp.where(x < 1.0, 1.0 - xp.erf(x), xp.exp(-x * x) * _compute_erfcx_of_abs(xp, x))


def _compute_log_ndtr(xp: Namespace, x: Array) -> Array:
    scaled_tail, exponent = 0.5 * _compute_erfcx_of_abs(xp, x * math.sqrt(0.5)), -0.5 * x * x
    return xp.where(
        x < 0.0, xp.log(scaled_tail) + exponent, xp.log1p(-scaled_tail * xp.exp(exponent))
    )


def _compute_ndtri(xp: Namespace, p: Array) -> Array:
    """Start from Abramowitz and Stegun 26.2.23, then apply Newton's method to the log tail."""
    target = xp.log(xp.minimum(p, 1.0 - p))
    t = xp.sqrt(-2.0 * target)
    x = t - evaluate_polynomial(t, (2.515517, 0.802853, 0.010328)) / evaluate_polynomial(
        t, (1.0, 1.432788, 0.189269, 0.001308)
    )
    for _ in range(3):
        x = xp.abs(x)
        scaled_tail = 0.5 * _compute_erfcx_of_abs(xp, x * math.sqrt(0.5))
        x = x + (xp.log(scaled_tail) - 0.5 * x * x - target) * scaled_tail / _NORMAL_PDF_AT_ZERO
    return xp.where(xp.isinf(t), t, xp.abs(x)) * xp.sign(p - 0.5)


def _compute_erfinv(xp: Namespace, y: Array) -> Array:
    x = _compute_ndtri(xp, 0.5 - 0.5 * xp.abs(y)) * -math.sqrt(0.5) * xp.sign(y)
    # One Newton step restores the precision that `1 - y` loses near 0.
    refined = x - (xp.erf(x) - y) * xp.exp(x * x) / _TWO_OVER_SQRT_PI
    return xp.where(xp.abs(y) < 0.5, refined, x)


def _compute_lgamma(xp: Namespace, x: Array) -> Array:
    positive_x = xp.where(x < 0.0, 1.0 - x, x)
    is_small = positive_x < _STIRLING_THRESHOLD
    z = xp.where(is_small, positive_x + _STIRLING_THRESHOLD, positive_x)
    coefficients = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI_NUMBERS, 1)]
    stirling = (z - 0.5) * (xp.log(z) - 1.0) + evaluate_polynomial(1.0 / (z * z), coefficients) / z
    recurrence_product = xp.where(
        is_small,
        math.prod([positive_x + k for k in range(1, _STIRLING_THRESHOLD)], start=positive_x),
        1.0,
    )
    value = stirling + (math.log(math.tau) - 1) / 2 - xp.log(recurrence_product)
    sine = xp.abs(xp.sin(math.pi * (x - xp.round(x))))
    value = xp.where(x < 0.0, xp.log(math.pi / sine) - value, value)
    return xp.where(xp.isinf(x), math.inf, xp.where((x == 1.0) | (x == 2.0), 0.0, value))


def _compute_polygamma(xp: Namespace, x: Array, *, n: int) -> Array:
    positive_x = xp.where(x < 0.0, 1.0 - x, x)
    z = positive_x + _STIRLING_THRESHOLD
    coefficients = [
        b * math.factorial(2 * k + n - 1) / math.factorial(2 * k)
        for k, b in enumerate(_BERNOULLI_NUMBERS, 1)
    ]
    leading = math.factorial(n - 1) / z**n if n else -xp.log(z)
    recurrence_sum = sum(1.0 / (positive_x + k) ** (n + 1) for k in range(_STIRLING_THRESHOLD))
    recurrence_sum = recurrence_sum + 0.5 / z ** (n + 1)
    magnitude = (
        leading
        + math.factorial(n) * recurrence_sum
        + evaluate_polynomial(1.0 / (z * z), coefficients) / z ** (n + 2)
    )
    # The reflection formula uses the nth derivative of cot, which is a polynomial in cot.
    derivative = np.polynomial.Polynomial([0.0, 1.0])
    for _ in range(n):
        derivative = derivative.deriv() * np.polynomial.Polynomial([-1.0, 0.0, -1.0])
    derivative_coefficients = [float(c.real) for c in derivative.coef]
    cotangent = 1.0 / xp.tan(math.pi * xp.where(x < 0.0, x - xp.round(x), 0.5))
    reflected = -magnitude - math.pi ** (n + 1) * evaluate_polynomial(
        cotangent, derivative_coefficients
    )
    if not n:
        reflected = xp.where(x == xp.round(x), math.nan, reflected)
    return xp.where(x < 0.0, reflected, magnitude if n % 2 else -magnitude)


erfc = _make_special_function(
    "erfc",
    _compute_erfc,
    lambda xp, grad, x: grad * xp.exp(-x * x) * -_TWO_OVER_SQRT_PI,
    description="`1 - erf(input)`, accurate for large inputs",
)
erfcx = _make_special_function(
    "erfcx",
    _compute_erfcx,
    lambda xp, grad, x, out: xp.chain(grad, 2.0 * x * out - _TWO_OVER_SQRT_PI),
    description="`exp(input**2) * erfc(input)`",
)
erfinv = _make_special_function(
    "erfinv",
    _compute_erfinv,
    lambda xp, grad, out: xp.chain(grad, xp.exp(out * out) / _TWO_OVER_SQRT_PI),
    description="the inverse error function",
)
ndtri = _make_special_function(
    "ndtri",
    _compute_ndtri,
    lambda xp, grad, out: xp.chain(grad, xp.exp(0.5 * out * out) / _NORMAL_PDF_AT_ZERO),
    description="the inverse of the standard normal CDF",
)
log_ndtr = _make_special_function(
    "log_ndtr",
    _compute_log_ndtr,
    lambda xp, grad, x, out: xp.chain(grad, xp.exp(-0.5 * x * x - out) * _NORMAL_PDF_AT_ZERO),
    description="the logarithm of the standard normal CDF",
)
lgamma = _make_special_function(
    "lgamma",
    _compute_lgamma,
    lambda xp, grad, x: xp.chain(grad, _compute_polygamma(xp, x, n=0)),
    description="`log(abs(gamma(input)))`",
)
_polygamma = Op(
    "polygamma",
    _compute_polygamma,
    lambda xp, grad, x, n: xp.chain(grad, _compute_polygamma(xp, x, n=n + 1)),
)


def polygamma(n: int, input: Operand) -> Tensor:
    """Return the `n`th derivative of `digamma`, elementwise.

    Args:
        n: The order of the derivative.
        input: The input tensor.

    Returns:
        A floating-point tensor with the shape of `input`.

    Raises:
        ValueError: If `n` is negative.
    """
    if n < 0:
        raise ValueError(f"polygamma requires n >= 0, got n={n}")
    return _apply_in_float64(_polygamma, input, n=n)


def digamma(input: Operand) -> Tensor:
    """Return the derivative of `lgamma`, elementwise.

    Args:
        input: The input tensor.

    Returns:
        A floating-point tensor with the shape of `input`.
    """
    return polygamma(0, input)


def ndtr(input: Operand) -> Tensor:
    """Return the standard normal CDF, elementwise.

    Args:
        input: The input tensor.

    Returns:
        A floating-point tensor with the shape of `input`.
    """
    x = as_float(input)
    return cast_tensor(erfc(cast_tensor(x, dtypes.float64) * -math.sqrt(0.5)) / 2, x.dtype)


def multigammaln(input: Operand, p: int) -> Tensor:
    """Return the logarithm of the multivariate gamma function, elementwise.

    Args:
        input: The input tensor.
        p: The dimension of the function.

    Returns:
        A floating-point tensor with the shape of `input`.

    Raises:
        ValueError: If `p < 1`.
    """
    if p < 1:
        raise ValueError(f"multigammaln requires p >= 1, got p={p}")
    x = as_float(input)
    offsets = arange(p, dtype=x.dtype, device=x.backend) / 2
    return lgamma(x.unsqueeze(-1) - offsets).sum(-1) + p * (p - 1) / 4 * math.log(math.pi)
