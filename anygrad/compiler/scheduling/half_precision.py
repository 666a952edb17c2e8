"""Emulates float16 and bfloat16 with integer ops, for a target that has no 16-bit floats.

A half-precision value is represented by its bit pattern, as an int16. Conversions round to nearest
even, and keep subnormals, infinities and NaN.
"""

from __future__ import annotations

import math

import numpy as np

from anygrad.backend import DType, dtypes
from anygrad.compiler.ir.expr import Expr, cast_expr, make_constant, toposort_exprs
from anygrad.compiler.ir.schedule import Loop

_MAGNITUDE_MASK = 0x7FFFFFFF
_FLOAT16_SHIFT = 13  # The difference between the mantissa widths of float32 and float16.
_FLOAT16_REBIAS = (127 - 15) << 23  # The difference between their exponent biases.
_FLOAT16_MIN_NORMAL = 2.0**-14
xp = Expr.xp


def emulate_half_precision(loop: Loop) -> Loop:
    """Return an equivalent loop in which no expression has a half-precision dtype."""
    rewritten: dict[Expr, Expr] = {}

    def rewrite_root(root: Expr) -> Expr:
        for expr in toposort_exprs([root], rewritten):
            rewritten[expr] = _rewrite_expr(expr, tuple([rewritten[arg] for arg in expr.args]))
        return rewritten[root]

    return loop.rewrite_exprs(rewrite_root)


def _rewrite_expr(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """Return the replacement of `expr`, given those of its arguments."""
    dtype = expr.dtype
    if dtype.is_half and expr.op == "constant":
        with np.errstate(all="ignore"):
            bits = np.array(expr.data).astype(dtype.name).view(np.int16)
        return make_constant(bits, dtypes.int16)
    if dtype.is_half and expr.op in ("load", "where"):
        return Expr(expr.op, dtypes.int16, args, expr.data)
    args = tuple(
        _decode_half(arg, original.dtype) if original.dtype.is_half else arg
        for original, arg in zip(expr.args, args, strict=True)
    )
    if expr.op == "cast":
        return _encode_half(args[0], dtype) if dtype.is_half else cast_expr(args[0], dtype)
    if dtype.is_half:
        return _encode_half(Expr(expr.op, dtypes.float32, args, expr.data), dtype)
    return Expr(expr.op, dtype, args, expr.data)


def _bitcast_expr(x: Expr, dtype: DType) -> Expr:
    return Expr("bitcast", dtype, (x,))


def _decode_half(bits: Expr, dtype: DType) -> Expr:
    """Return the float32 value of the int16 `bits`, which encode a `dtype`."""
    bits = cast_expr(bits, dtypes.int32)
    if dtype is dtypes.bfloat16:
        return _bitcast_expr(xp.shift_left(bits, 16), dtypes.float32)
    magnitude = bits & 0x7FFF
    normal = xp.shift_left(magnitude, _FLOAT16_SHIFT) + _FLOAT16_REBIAS
    subnormal = _bitcast_expr(cast_expr(magnitude, dtypes.float32) * 2.0**-24, dtypes.int32)
    finite = xp.where(magnitude < 0x0400, subnormal, normal)
    unsigned = xp.where(magnitude < 0x7C00, finite, normal + _FLOAT16_REBIAS)
    return _bitcast_expr(unsigned | (bits & ~_MAGNITUDE_MASK), dtypes.float32)


def _encode_half(x: Expr, dtype: DType) -> Expr:
    """Return the int16 bit pattern of `x`, rounded to `dtype`."""
    x = _round_to_odd(x) if x.dtype is dtypes.float64 else cast_expr(x, dtypes.float32)
    bits = _bitcast_expr(x, dtypes.int32)
    if dtype is dtypes.bfloat16:
        return cast_expr(xp.where(x != x, 0x7FC0, _shift_to_nearest_even(bits, 16)), dtypes.int16)
    magnitude = xp.abs(x)
    normal = _shift_to_nearest_even((bits & _MAGNITUDE_MASK) - _FLOAT16_REBIAS, _FLOAT16_SHIFT)
    # The last mantissa bit of 0.5 has the weight of the smallest float16 subnormal.
    subnormal = _bitcast_expr(magnitude + 0.5, dtypes.int32) & 0x07FF
    finite = xp.where(magnitude < _FLOAT16_MIN_NORMAL, subnormal, normal)
    nonfinite = xp.where(magnitude <= math.inf, make_constant(0x7C00, dtypes.int32), 0x7E00)
    unsigned = xp.where(magnitude < 2.0**16, finite, nonfinite)
    return cast_expr(unsigned | (xp.shift_right(bits, 16) & 0x8000), dtypes.int16)


def _shift_to_nearest_even(bits: Expr, bit_count: int) -> Expr:
    is_odd = xp.shift_right(bits, bit_count) & 1
    return xp.shift_right(bits + ((1 << bit_count - 1) - 1) + is_odd, bit_count)


def _round_to_odd(x: Expr) -> Expr:
    """Round the float64 `x` to a float32 that is odd if inexact, which avoids double rounding."""
    nearest = cast_expr(x, dtypes.float32)
    magnitude, rounded_magnitude = xp.abs(x), xp.abs(cast_expr(nearest, dtypes.float64))
    truncated = _bitcast_expr(nearest, dtypes.int32) - cast_expr(
        magnitude < rounded_magnitude, dtypes.int32
    )
    is_inexact = cast_expr(magnitude != rounded_magnitude, dtypes.int32)
    return _bitcast_expr(truncated | is_inexact, dtypes.float32)
