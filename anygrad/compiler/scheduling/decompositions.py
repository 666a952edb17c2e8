"""Decompositions of elementwise ops into the primitives that every target supports.

A code generator must implement arithmetic, `less`, `less_equal`, `equal`, `not_equal`, the bitwise
ops, rounding, floating-point `abs`, `where`, `cast`, `fma`, and C's `quotient` and `fmod`. It may
call its math library for the remaining ops.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

from anygrad.backend import DType, dtypes
from anygrad.backend.namespace import MAX_FLOAT32_SCATTER_INDICES
from anygrad.compiler.ir.expr import Expr, cast_expr, make_rewriter

Decomposition: TypeAlias = Callable[..., Expr | None]  # Returns None if it does not apply.
MAX_FLOAT32_REDUCTION_SIZE = 128
xp = Expr.xp


def _is_float(x: Expr) -> bool:
    return x.dtype.is_floating_point


def _make_safe_divisor(b: Expr) -> Expr:
    """Return `b`, or 1 where integer division would trap. A check or the caller handles those."""
    return b if _is_float(b) else xp.where((b == 0) | _is_minus_one(b), 1, b)


def _is_minus_one(b: Expr) -> Expr:
    return (b < 0) & (b + 1 == 0)


def _decompose_remainder(a: Expr, b: Expr) -> Expr:
    remainder = xp.fmod(a, _make_safe_divisor(b))
    return xp.where((remainder != 0) & ((remainder < 0) ^ (b < 0)), remainder + b, remainder)


def _decompose_floor_divide(a: Expr, b: Expr) -> Expr:
    remainder = xp.fmod(a, _make_safe_divisor(b))
    floor_correction = cast_expr((remainder != 0) & ((remainder < 0) ^ (b < 0)), a.dtype)
    if _is_float(a):
        return xp.where(b == 0, a / b, xp.round((a - remainder) / b) - floor_correction)
    return xp.where(_is_minus_one(b), -a, xp.quotient(a, _make_safe_divisor(b)) - floor_correction)


def _select_propagating_nan(a: Expr, b: Expr, selects_b: Expr) -> Expr:
    """Return `b` where `selects_b` is true or `b` is NaN, else `a`, so either NaN propagates."""
    may_be_nan = _is_float(b) and not (b.op == "constant" and b.data == b.data)
    return xp.where(selects_b | (b != b) if may_be_nan else selects_b, b, a)


COMMON_DECOMPOSITIONS: Mapping[str, Decomposition] = {
    "greater": lambda a, b: b < a,
    "greater_equal": lambda a, b: b <= a,
    "isnan": lambda x: x != x,
    "isinf": lambda x: xp.abs(x) == math.inf,
    "isfinite": lambda x: xp.abs(x) < math.inf,
    "maximum": lambda a, b: _select_propagating_nan(a, b, a < b),
    "minimum": lambda a, b: _select_propagating_nan(a, b, b < a),
    "sign": lambda x: xp.where(x != x, x, cast_expr(x > 0, x.dtype) - cast_expr(x < 0, x.dtype)),
    "abs": lambda x: None if _is_float(x) else xp.where(x < 0, -x, x),
    "negative": lambda x: None if _is_float(x) else 0 - x,
    "bitwise_invert": lambda x: x ^ (255 if x.dtype is dtypes.uint8 else -1),
    "remainder": _decompose_remainder,
    "floor_divide": _decompose_floor_divide,
}


def fuse_multiply_add(expr: Expr) -> Expr:
    if expr.op == "add" and _is_float(expr) and expr.args[0].op == "multiply":
        return xp.fma(*expr.args[0].args, expr.args[1])
    return expr


def make_decomposer(decompositions: Mapping[str, Decomposition]) -> Callable[[Expr], Expr]:
    """Return a rewriter that recursively expands each op that is in `decompositions`."""

    def decompose_op(expr: Expr) -> Expr:
        body = decompositions[expr.op](*expr.args) if expr.op in decompositions else None
        return expr if body is None else decompose(body)

    decompose = make_rewriter(decompose_op)
    return decompose


def get_accumulator_dtype(reduction: Expr, term_count: int, max_product_count: int = 4096) -> DType:
    """Return the dtype of an accumulator that adds `term_count` elements sequentially.

    A long float32 sum is accumulated in float64. `max_product_count` is the length limit for
    elements that are products, which may come from a matmul.
    """
    limit = max_product_count if reduction.args[0].op == "multiply" else MAX_FLOAT32_REDUCTION_SIZE
    if (nonzeros := reduction.data.nonzeros) is not None:
        # Only an upper bound on the length of a sparse row is known.
        term_count = min(reduction.data.shape[0], nonzeros.values.size)
        limit = MAX_FLOAT32_SCATTER_INDICES
    is_long_sum = reduction.data.reduce_op == "add" and term_count > limit
    return dtypes.float64 if is_long_sum and reduction.dtype is dtypes.float32 else reduction.dtype


def apply_reduce_op(reduce_op: str, accumulator: Expr, element: Expr) -> Expr:
    """Return the expression that combines `element` into `accumulator`."""
    if reduce_op == "add":
        return fuse_multiply_add(element + accumulator)
    return getattr(xp, reduce_op)(accumulator, element)
