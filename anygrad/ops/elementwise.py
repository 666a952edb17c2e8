"""Unary elementwise functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from anygrad.backend import Array, Namespace, dtypes
from anygrad.backend.special import evaluate_polynomial
from anygrad.core.op import ArrayFunction, Op
from anygrad.core.tensor import Tensor
from anygrad.ops.autocast_policy import autocast_to_float32
from anygrad.ops.convert import Operand, as_float, cast_tensor, clone, convert_operand, upcast_half

__all__ = [
    "neg", "abs", "sign", "reciprocal", "square", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p",
    "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "erf",
    "sigmoid", "relu", "floor", "ceil", "trunc", "round", "isnan", "isinf", "isfinite", "asinh",
    "acosh", "atanh", "exp2", "isposinf", "isneginf", "signbit", "negative", "absolute", "sgn",
    "fix", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh", "frac", "deg2rad",
    "rad2deg", "sinc", "logit", "nan_to_num",
]  # fmt: skip


_FLOAT32_AUTOCAST_OPS = {
    "acos", "asin", "cosh", "sinh", "tan", "exp", "expm1", "log", "log1p", "log2", "log10",
    "reciprocal", "rsqrt",
}  # fmt: skip

Unary: TypeAlias = Callable[[Operand], Tensor]


_UNARY_DOCSTRING = """Return {description}, elementwise.

Args:
    input: {input}

Returns:
    A tensor with the shape of `input`.
"""
_BOOL_ERROR_DOCSTRING = """
Raises:
    TypeError: If `input` is bool.
"""


def format_unary_docstring(description: str, keeps_integers: bool = False) -> str:
    """Return the docstring of the elementwise function that computes `description`."""
    if keeps_integers:
        input_text = "The input tensor. An integer dtype is preserved."
        docstring = _UNARY_DOCSTRING.format(description=description, input=input_text)
        return docstring + _BOOL_ERROR_DOCSTRING
    input_text = "The input tensor. Bool and integers are cast to the default float dtype first."
    return _UNARY_DOCSTRING.format(description=description, input=input_text)


def unary(
    name: str,
    forward: ArrayFunction,
    rule: ArrayFunction | None = None,
    *,
    keeps_integers: bool = False,
    description: str | None = None,
) -> Unary:
    """Define a unary elementwise op and return its tensor function.

    Args:
        name: The name of the op and of the function.
        forward: The pure forward function `(xp, x)` on arrays.
        rule: The VJP rule `(xp, grad, ...)`, or None if the op has no gradient.
        keeps_integers: Whether integers keep their dtype instead of being cast to floating point.
        description: The result as a phrase, for the docstring; `name(input)` by default.

    Returns:
        A function from an input tensor to the result tensor.
    """
    op = Op(name, forward, rule, is_pointwise=True)
    convert_input = convert_operand if keeps_integers else as_float

    def apply_op(input: Operand) -> Tensor:
        x = convert_input(input)
        if x._storage.dtype.itemsize < 4:
            if x.dtype is dtypes.bool:
                raise TypeError(
                    f"{name} does not support a bool input; use .float(), or ~ to invert booleans"
                )
            x = autocast_to_float32(x) if name in _FLOAT32_AUTOCAST_OPS else x
        return op(x)

    apply_op.__name__ = apply_op.__qualname__ = name
    apply_op.__doc__ = format_unary_docstring(description or f"`{name}(input)`", keeps_integers)
    return apply_op


def _make_rounding_function(name: str, description: str) -> Unary:
    round_floats = unary(
        name, lambda xp, x: getattr(xp, name)(x), lambda xp, grad: xp.zeros_like(grad)
    )

    def round_tensor(input: Operand) -> Tensor:
        x = convert_operand(input)
        return round_floats(x) if x.is_floating_point() else clone(x)

    round_tensor.__name__ = name
    round_tensor.__doc__ = _UNARY_DOCSTRING.format(
        description=description, input="The input tensor. Bool and integers are copied unchanged."
    )
    return round_tensor


def _compute_sign(xp: Namespace, x: Array) -> Array:
    """Return the sign, with 0 for NaN as in PyTorch, so a masked NaN has a finite gradient."""
    return xp.astype(x > 0, x.dtype) - xp.astype(x < 0, x.dtype)


neg = unary(
    "neg", lambda xp, x: -x, lambda xp, grad: -grad, keeps_integers=True, description="`-input`"
)
abs = unary(
    "abs",
    lambda xp, x: xp.abs(x),
    lambda xp, grad, x: grad * _compute_sign(xp, x),
    keeps_integers=True,
    description="the absolute value",
)
reciprocal = unary(
    "reciprocal",
    lambda xp, x: 1.0 / x,
    lambda xp, grad, out: xp.chain(grad, -out * out),
    description="`1 / input`",
)
square = unary(
    "square",
    lambda xp, x: x * x,
    lambda xp, grad, x: xp.chain(grad, x + x),
    keeps_integers=True,
    description="`input * input`",
)
sqrt = unary(
    "sqrt",
    lambda xp, x: xp.sqrt(x),
    lambda xp, grad, out: xp.chain(grad, 0.5 / out),
    description="the square root",
)
rsqrt = unary(
    "rsqrt",
    lambda xp, x: 1.0 / xp.sqrt(x),
    lambda xp, grad, out: xp.chain(grad, -0.5 * out * out * out),
    description="`1 / sqrt(input)`",
)
exp = unary(
    "exp",
    lambda xp, x: xp.exp(x),
    lambda xp, grad, out: xp.chain(grad, out),
    description="`e ** input`",
)
expm1 = unary(
    "expm1",
    lambda xp, x: xp.expm1(x),
    lambda xp, grad, x: xp.chain(grad, xp.exp(x)),
    description="`exp(input) - 1`, accurate near zero",
)
log = unary(
    "log",
    lambda xp, x: xp.log(x),
    lambda xp, grad, x: xp.chain(grad, 1.0 / x),
    description="the natural logarithm",
)
log1p = unary(
    "log1p",
    lambda xp, x: xp.log1p(x),
    lambda xp, grad, x: xp.chain(grad, 1.0 / (1.0 + x)),
    description="`log(1 + input)`, accurate near zero",
)
log2 = unary(
    "log2",
    lambda xp, x: xp.log2(x),
    lambda xp, grad, x: xp.chain(grad, math.log2(math.e) / x),
    description="the base-2 logarithm",
)
log10 = unary(
    "log10",
    lambda xp, x: xp.log10(x),
    lambda xp, grad, x: xp.chain(grad, math.log10(math.e) / x),
    description="the base-10 logarithm",
)
sin = unary(
    "sin",
    lambda xp, x: xp.sin(x),
    lambda xp, grad, x: xp.chain(grad, xp.cos(x)),
    description="the sine",
)
cos = unary(
    "cos",
    lambda xp, x: xp.cos(x),
    lambda xp, grad, x: xp.chain(grad, -xp.sin(x)),
    description="the cosine",
)
tan = unary(
    "tan",
    lambda xp, x: xp.tan(x),
    lambda xp, grad, out: xp.chain(grad, 1.0 + out * out),
    description="the tangent",
)
asin = unary(
    "asin",
    lambda xp, x: xp.asin(x),
    lambda xp, grad, x: xp.chain(grad, 1.0 / xp.sqrt(1.0 - x * x)),
    description="the inverse sine",
)
acos = unary(
    "acos",
    lambda xp, x: xp.acos(x),
    lambda xp, grad, x: xp.chain(grad, -1.0 / xp.sqrt(1.0 - x * x)),
    description="the inverse cosine",
)
atan = unary(
    "atan",
    lambda xp, x: xp.atan(x),
    lambda xp, grad, x: grad / (1.0 + x * x),
    description="the inverse tangent",
)
sinh = unary(
    "sinh",
    lambda xp, x: xp.sinh(x),
    lambda xp, grad, x: xp.chain(grad, xp.cosh(x)),
    description="the hyperbolic sine",
)
cosh = unary(
    "cosh",
    lambda xp, x: xp.cosh(x),
    lambda xp, grad, x: xp.chain(grad, xp.sinh(x)),
    description="the hyperbolic cosine",
)
tanh = unary(
    "tanh",
    lambda xp, x: xp.tanh(x),
    lambda xp, grad, out: grad * (1.0 - out * out),
    description="the hyperbolic tangent",
)
erf = unary(
    "erf",
    lambda xp, x: xp.erf(x),
    lambda xp, grad, x: grad * xp.exp(-x * x) * (2 / math.sqrt(math.pi)),
    description="the error function",
)
sigmoid = unary(
    "sigmoid",
    lambda xp, x: 1.0 / (1.0 + xp.exp(-x)),
    lambda xp, grad, out: grad * out * (1.0 - out),
    description="`1 / (1 + exp(-input))`",
)
relu = unary(
    "relu",
    lambda xp, x: xp.maximum(x, 0),
    lambda xp, grad, out: xp.mask(grad, out != 0.0),
    keeps_integers=True,
    description="`max(input, 0)`",
)
sign = unary(
    "sign",
    _compute_sign,
    lambda xp, grad: xp.zeros_like(grad),
    keeps_integers=True,
    description="the sign as -1, 0 or 1 (0 for NaN)",
)
floor = _make_rounding_function("floor", "`input` rounded down to an integer")
ceil = _make_rounding_function("ceil", "`input` rounded up to an integer")
trunc = _make_rounding_function("trunc", "`input` rounded toward zero to an integer")
_round = _make_rounding_function("round", "`input` rounded to the nearest integer")
asinh = unary(
    "asinh",
    lambda xp, x: xp.asinh(x),
    lambda xp, grad, x: grad / xp.sqrt(x * x + 1.0),
    description="the inverse hyperbolic sine",
)
acosh = unary(
    "acosh",
    lambda xp, x: xp.acosh(x),
    lambda xp, grad, x: xp.chain(grad, 1.0 / xp.sqrt(x * x - 1.0)),
    description="the inverse hyperbolic cosine",
)
atanh = unary(
    "atanh",
    lambda xp, x: xp.atanh(x),
    lambda xp, grad, x: xp.chain(grad, 1.0 / (1.0 - x * x)),
    description="the inverse hyperbolic tangent",
)
exp2 = unary(
    "exp2",
    lambda xp, x: 2.0**x,
    lambda xp, grad, out: xp.chain(grad, out * math.log(2)),
    description="`2 ** input`",
)
isnan = unary("isnan", lambda xp, x: xp.isnan(x), description="whether `input` is NaN")
isinf = unary("isinf", lambda xp, x: xp.isinf(x), description="whether `input` is infinite")
isfinite = unary("isfinite", lambda xp, x: xp.isfinite(x), description="whether `input` is finite")
isposinf = unary("isposinf", lambda xp, x: x == math.inf, description="whether `input` is `inf`")
isneginf = unary("isneginf", lambda xp, x: x == -math.inf, description="whether `input` is `-inf`")
signbit = unary("signbit", lambda xp, x: xp.signbit(x), description="whether the sign bit is set")
negative, absolute, sgn, fix = neg, abs, sign, trunc
arcsin, arccos, arctan, arcsinh, arccosh, arctanh = asin, acos, atan, asinh, acosh, atanh


def frac(input: Operand) -> Tensor:
    """Return the fractional part, with the sign of `input`.

    Args:
        input: The input tensor.

    Returns:
        A tensor with the shape and dtype of `input`.
    """
    x = convert_operand(input)
    return x - trunc(x)


def deg2rad(input: Operand) -> Tensor:
    """Convert angles from degrees to radians.

    Args:
        input: The angles in degrees.

    Returns:
        A floating-point tensor with the shape of `input`.
    """
    return as_float(input) * math.radians(1)


def rad2deg(input: Operand) -> Tensor:
    """Convert angles from radians to degrees.

    Args:
        input: The angles in radians.

    Returns:
        A floating-point tensor with the shape of `input`.
    """
    return as_float(input) * math.degrees(1)


def sinc(input: Operand) -> Tensor:
    """Return `sin(pi * input) / (pi * input)`, which is 1 at zero.

    Args:
        input: The input tensor.

    Returns:
        A floating-point tensor with the shape of `input`.
    """
    angle = as_float(input) * math.pi
    # Near zero, the derivatives of the quotient have catastrophic cancellation.
    is_small = angle.abs() < 0.1
    coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)]
    return evaluate_polynomial(square(angle), coefficients).where(is_small, sin(angle) / angle)


def logit(input: Operand, eps: float | None = None) -> Tensor:
    """Return `log(input / (1 - input))`, the inverse of `sigmoid`.

    Args:
        input: The input tensor.
        eps: If not None, `input` is first clamped to `[eps, 1 - eps]`.

    Returns:
        A floating-point tensor with the shape of `input`.
    """
    x = as_float(input)
    x = x if eps is None else x.clamp_max(1 - eps).where(~(x < eps), eps)
    return log(x / (1 - x))


def nan_to_num(
    input: Operand,
    nan: float | None = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Tensor:
    """Replace NaN and infinite values.

    Args:
        input: The input tensor.
        nan: The replacement for NaN; None means 0.
        posinf: The replacement for `inf`; the dtype's maximum by default.
        neginf: The replacement for `-inf`; the dtype's minimum by default.

    Returns:
        A tensor with the shape and dtype of `input`.
    """
    x = convert_operand(input)
    if not x.is_floating_point():
        return clone(x)
    max_value = float(dtypes.get_finfo(x.dtype).max)
    return (
        x.masked_fill(isnan(x), nan or 0.0)
        .masked_fill(isposinf(x), max_value if posinf is None else posinf)
        .masked_fill(isneginf(x), -max_value if neginf is None else neginf)
    )


def round(input: Operand, *, decimals: int = 0) -> Tensor:
    """Round to `decimals` decimal places, with ties to even.

    Args:
        input: The input tensor.
        decimals: The number of decimal places; a negative value rounds to a power of ten.

    Returns:
        A tensor with the shape and dtype of `input`.
    """
    x = convert_operand(input)
    if not decimals:
        return _round(x)
    upcast = upcast_half(x) if x.is_floating_point() else cast_tensor(x, dtypes.float64)
    if decimals < 0:  # Only positive powers of ten are exactly representable.
        return cast_tensor(_round(upcast / 10.0**-decimals) * 10.0**-decimals, x.dtype)
    return cast_tensor(_round(upcast * 10.0**decimals) / 10.0**decimals, x.dtype)
