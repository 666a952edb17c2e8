"""Polynomial approximations of transcendental functions, which vectorize, unlike libm calls.

Each is accurate to 3 ULP over its whole domain, and handles infinities and NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from anygrad.backend import DType, dtypes
from anygrad.backend.special import evaluate_polynomial
from anygrad.compiler.ir.expr import Expr, cast_expr, make_constant, make_rewriter
from anygrad.compiler.scheduling.decompositions import Decomposition, fuse_multiply_add

xp = Expr.xp

# Cody-Waite constants. The high parts have 9 and 33 bits, so their integer multiples are exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4
_PI_HIGH, _PI_LOW = 3.1415926534682512, 1.2154201013012384e-10
# A minimax fit of erf(x) / sqrt(1 - erf(x)**2) / x - 1 in x * x, for the relative error of erf.
_ERF_COEFFICIENTS = (
    0.12837916, 0.342222601, 0.0804573372, 0.0126533508, 0.00137962669, 0.000146158141,
    6.2839681e-06, 2.05368428e-06, -1.37158906e-07, 1.35926257e-08,
)  # fmt: skip


class _FloatFormat(NamedTuple):
    integer_dtype: DType
    mantissa_bits: int
    exponent_bias: int
    exp_term_count: int
    log_term_count: int


_FORMATS = {
    dtypes.float32: _FloatFormat(dtypes.int32, 23, 127, 8, 4),
    dtypes.float64: _FloatFormat(dtypes.int64, 52, 1023, 14, 10),
}


def _bitcast_expr(x: Expr, dtype: DType) -> Expr:
    return Expr("bitcast", dtype, (x,))


def _reduce_exp_argument(x: Expr, offset: int) -> tuple[Expr, Expr]:
    """Split `x` as `n * log(2) + r`. Return `r`, and an integer whose low bits are `n + offset`."""
    integer_dtype, mantissa_bits, *_ = _FORMATS[x.dtype]
    # Adding this puts the nearest integer in the low mantissa bits.
    rounding_constant = 1.5 * 2**mantissa_bits + offset
    rounded = x * math.log2(math.e) + rounding_constant
    exponent = rounded - rounding_constant
    return exponent * -_LN2_LOW + (exponent * -_LN2_HIGH + x), _bitcast_expr(rounded, integer_dtype)


def _make_power_of_two(biased_exponent: Expr, dtype: DType) -> Expr:
    """Return the float whose sign and exponent fields are the low bits of `biased_exponent`."""
    return _bitcast_expr(xp.shift_left(biased_exponent, _FORMATS[dtype].mantissa_bits), dtype)


def _approximate_exp(x: Expr) -> Expr:
    _, mantissa_bits, bias, term_count, _ = _FORMATS[x.dtype]
    x = xp.minimum(xp.maximum(x, -0.7 * (bias + mantissa_bits)), 0.7 * (bias + 1))
    reduced, exponent = _reduce_exp_argument(x, 2 * bias)
    # Scale by two factors, so that subnormal results and overflow are correct.
    half_exponent = xp.shift_right(exponent, 1)
    return (
        evaluate_polynomial(reduced, [1 / math.factorial(n) for n in range(term_count)])
        * _make_power_of_two(half_exponent, x.dtype)
        * _make_power_of_two(exponent - half_exponent, x.dtype)
    )


def _approximate_expm1(x: Expr) -> Expr:
    degrees = range(1, _FORMATS[x.dtype].exp_term_count + 2)
    near_zero = x * evaluate_polynomial(x, [1 / math.factorial(n) for n in degrees])
    return xp.where(xp.abs(x) < 0.5, near_zero, xp.exp(x) - 1.0)


def _approximate_tanh(x: Expr) -> Expr:
    _, _, bias, term_count, _ = _FORMATS[x.dtype]
    reduced, exponent = _reduce_exp_argument(xp.minimum(xp.abs(x), 20.0) * 2.0, bias)
    tail = evaluate_polynomial(reduced, [1 / math.factorial(n) for n in range(2, term_count)])
    scale = _make_power_of_two(exponent, x.dtype)
    expm1 = (reduced * reduced * tail + reduced) * scale + (scale - 1.0)
    return xp.copysign(expm1 / (expm1 + 2.0), x)


def _approximate_erf(x: Expr) -> Expr:
    """Return `t / sqrt(t * t + 1)`, which is insensitive to errors of `t` where `erf` saturates."""
    x = xp.minimum(xp.maximum(x, -5.0), 5.0)
    t = x * evaluate_polynomial(x * x, _ERF_COEFFICIENTS) + x
    return t / xp.sqrt(t * t + 1.0)


def _approximate_log(x: Expr, base: float = math.e) -> Expr:
    integer_dtype, mantissa_bits, bias, _, term_count = _FORMATS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - bias)
    bits = _bitcast_expr(xp.where(is_subnormal, x * 2.0**mantissa_bits, x), integer_dtype)
    # Choose the exponent so that the significand is between sqrt(1/2) and sqrt(2).
    exponent = xp.shift_right(
        bits - _bitcast_expr(make_constant(math.sqrt(0.5), x.dtype), integer_dtype), mantissa_bits
    )
    fraction = _bitcast_expr(bits - xp.shift_left(exponent, mantissa_bits), x.dtype) - 1.0
    ratio = fraction / (fraction + 2.0)
    # log(1 + e) = 2 * atanh(ratio), arranged so that its exact first term is added last.
    half_square, square = fraction * fraction * 0.5, ratio * ratio
    tail = square * evaluate_polynomial(square, [2 / (2 * n + 3) for n in range(term_count)])
    polynomial = fraction - (half_square - ratio * (tail + half_square))
    float_exponent = cast_expr(
        cast_expr(xp.where(is_subnormal, exponent - mantissa_bits, exponent), dtypes.int32), x.dtype
    )
    if base == 2:
        result = polynomial * math.log2(math.e) + float_exponent
    else:
        result = float_exponent * _LN2_HIGH + (float_exponent * _LN2_LOW + polynomial)
    special_result = xp.where(x == 0.0, -math.inf, xp.where(x < 0.0, math.nan, x))
    return xp.where((x > 0.0) & (x < math.inf), result, special_result)


def _approximate_log1p(x: Expr) -> Expr:
    rounded = x + 1.0
    correction = (x - (rounded - 1.0)) / rounded  # Compensates for the rounding of x + 1.
    return xp.copysign(xp.log(rounded) + xp.where(xp.isfinite(correction), correction, 0.0), x)


def _approximate_sinusoid(x: Expr, name: str, phase: float) -> Expr:
    """Return `sin(x + phase * pi)`, computed in float64. Large `x` calls libm's `name`."""
    x_float64 = cast_expr(x, dtypes.float64)
    half_periods = xp.round(x_float64 * (1 / math.pi) + phase)
    reduced = (half_periods - phase) * -_PI_LOW + ((half_periods - phase) * -_PI_HIGH + x_float64)
    reduced = xp.where(xp.floor(half_periods * 0.5) * 2.0 == half_periods, reduced, -reduced)
    coefficients = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    polynomial = cast_expr(reduced * evaluate_polynomial(reduced * reduced, coefficients), x.dtype)
    polynomial = (
        polynomial if phase else xp.where(x == 0.0, x, polynomial)
    )  # Keeps the sign of a zero.
    return Expr(f"{name}_where", x.dtype, (xp.abs(x) > 2.0**20, x, polynomial))


def _approximate_atan(x: Expr) -> Expr:
    """Return `atan(x)` to float32 precision, after range reduction to at most tan(pi / 8)."""
    magnitude = xp.abs(x)
    is_high, is_middle = magnitude > 1 + math.sqrt(2), magnitude > math.sqrt(2) - 1
    numerator = xp.where(is_high, -1.0, xp.where(is_middle, magnitude - 1.0, magnitude))
    reduced = numerator / xp.where(is_high, magnitude, xp.where(is_middle, magnitude + 1.0, 1.0))
    base_angle = xp.where(is_high, math.pi / 2, cast_expr(is_middle, x.dtype) * (math.pi / 4))
    coefficients = [(-1) ** n / (2 * n + 1) for n in range(10)]
    return xp.copysign(
        reduced * evaluate_polynomial(reduced * reduced, coefficients) + base_angle, x
    )


def _approximate_atan2(y: Expr, x: Expr) -> Expr:
    abs_y, abs_x = xp.abs(y), xp.abs(x)
    # If |y| == |x|, the ratio is 1 even for infinities, and 0 for zeros.
    angle = _approximate_atan(
        xp.where(abs_y == abs_x, cast_expr(abs_y != 0.0, y.dtype), abs_y / abs_x)
    )
    return xp.copysign(xp.where(xp.copysign(1.0, x) < 0.0, math.pi - angle, angle), y)


def _approximate_pow(a: Expr, b: Expr) -> Expr:
    magnitude = xp.where((xp.abs(a) == 1.0) | (b == 0.0), 1.0, xp.exp(b * xp.log(xp.abs(a))))
    is_integer = xp.floor(b) == b
    is_odd = is_integer & (xp.floor(b * 0.5) * 2.0 != b)
    is_domain_error = (a < 0.0) & (a > -math.inf) & ~is_integer
    return xp.where(
        is_domain_error, math.nan, xp.where(is_odd, xp.copysign(magnitude, a), magnitude)
    )


def _approximate_sinh(x: Expr) -> Expr:
    expm1 = xp.expm1(xp.minimum(xp.abs(x), 100.0))
    return xp.copysign((expm1 + expm1 / (expm1 + 1.0)) * 0.5, x)


def _approximate_asinh(x: Expr) -> Expr:
    square = xp.minimum(x * x, 1e200)
    return xp.copysign(xp.log1p(xp.abs(x) + square / (xp.sqrt(square + 1.0) + 1.0)), x)


def _approximate_hypot(a: Expr, b: Expr) -> Expr:
    return xp.where(xp.isinf(a) | xp.isinf(b), math.inf, xp.sqrt(a * a + b * b))


def _make_decomposition(
    approximation: Callable[..., Expr], has_float64: bool = False
) -> Decomposition:
    def decompose(*operands: Expr) -> Expr | None:
        if operands[0].dtype is not dtypes.float32 and not has_float64:
            return None
        # Contract to FMA only inside approximations. Other ops must round as in eager mode.
        placeholders = {Expr("argument", x.dtype, (), i): x for i, x in enumerate(operands)}
        body = make_rewriter(fuse_multiply_add)(approximation(*placeholders))
        return make_rewriter(lambda expr: placeholders.get(expr, expr))(body)

    return decompose


def _make_float64_decomposition(formula: Callable[..., Expr]) -> Decomposition:
    """Evaluate a float32 op in float64, where the direct `formula` is accurate enough."""
    return _make_decomposition(
        lambda *xs: cast_expr(formula(*(cast_expr(x, dtypes.float64) for x in xs)), xs[0].dtype)
    )


MATH_DECOMPOSITIONS: Mapping[str, Decomposition] = {
    "exp": _make_decomposition(_approximate_exp, has_float64=True),
    "expm1": _make_decomposition(_approximate_expm1, has_float64=True),
    "tanh": _make_decomposition(_approximate_tanh, has_float64=True),
    "log": _make_decomposition(_approximate_log, has_float64=True),
    "log1p": _make_decomposition(_approximate_log1p, has_float64=True),
    "log2": _make_decomposition(lambda x: _approximate_log(x, base=2), has_float64=True),
    "log10": _make_float64_decomposition(lambda x: xp.log(x) * (1 / math.log(10))),
    "pow": _make_float64_decomposition(_approximate_pow),
    "hypot": _make_float64_decomposition(_approximate_hypot),
    "erf": _make_decomposition(_approximate_erf),
    "sin": _make_decomposition(lambda x: _approximate_sinusoid(x, "sin", 0.0)),
    "cos": _make_decomposition(lambda x: _approximate_sinusoid(x, "cos", 0.5)),
    "tan": _make_decomposition(lambda x: xp.sin(x) / xp.cos(x)),
    "atan": _make_decomposition(_approximate_atan),
    "atan2": _make_float64_decomposition(_approximate_atan2),
    "asin": _make_float64_decomposition(lambda x: _approximate_atan(x / xp.sqrt(1.0 - x * x))),
    "acos": _make_float64_decomposition(
        lambda x: _approximate_atan(xp.sqrt((1.0 - x) / (x + 1.0))) * 2.0
    ),
    "sinh": _make_float64_decomposition(_approximate_sinh),
    "cosh": _make_float64_decomposition(lambda x: xp.exp(x) * 0.5 + xp.divide(0.5, xp.exp(x))),
    "asinh": _make_float64_decomposition(_approximate_asinh),
    "acosh": _make_float64_decomposition(lambda x: xp.log(xp.sqrt(x - 1.0) * xp.sqrt(x + 1.0) + x)),
    "atanh": _make_float64_decomposition(lambda x: xp.log1p((x + x) / (1.0 - x)) * 0.5),
}
