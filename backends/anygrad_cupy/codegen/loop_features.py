"""The features of a loop that determine its cost. Equivalent loops have equal features."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from anygrad.backend import Shape, dtypes
from anygrad.compiler.ir.expr import (
    EXPENSIVE_OPS,
    AffineIndex,
    Expr,
    collect_affine_indices,
    toposort_exprs,
)
from anygrad.compiler.ir.schedule import Loop
from anygrad_cupy.codegen.cost_model import sm_count

_ZEROS_PER_NONZERO = 32


class ExprFeatures(NamedTuple):
    """The loads and the op count of one loop iteration, or of one reduction element."""

    reads: tuple[AffineIndex, ...]
    op_count: int


class ReductionFeatures(NamedTuple):
    element_count: int
    is_sparse: bool
    body: ExprFeatures


class OperandFeatures(NamedTuple):
    free_axes: Shape  # The loop axes along which only this operand varies.
    body: ExprFeatures


class LoopFeatures(NamedTuple):
    shape: Shape
    body: ExprFeatures
    store_count: int
    reductions: tuple[ReductionFeatures, ...]
    matmul_operands: tuple[OperandFeatures, ...]  # Empty unless the only reduction is a matmul.
    sm_count: int  # Included because configurations are cached by features.
    vector_width: int = 1  # Elements per iteration or per reduction element.


def compute_loop_features(loop: Loop) -> LoopFeatures:
    reductions = loop.reductions
    reduction_features = tuple(
        ReductionFeatures(
            math.prod(x.data.shape) // (_ZEROS_PER_NONZERO if x.data.nonzeros else 1),
            x.data.nonzeros is not None,
            _compute_expr_features(
                expr
                for expr in toposort_exprs(x.args, closed=("reduce",))
                if expr.depends_on_reduction_index
            ),
        )
        for x in reductions
    )
    body = _compute_expr_features(
        expr for expr in loop.subexpressions if not expr.depends_on_reduction_index
    )
    operands = match_matmul_operands(reductions[0]) if len(reductions) == 1 else ()
    return LoopFeatures(
        loop.shape, body, len(loop.stores), reduction_features, operands, sm_count.get()
    )


def match_matmul_operands(reduction: Expr) -> tuple[OperandFeatures, ...]:
    """Return both operands' features if `reduction` is a dense float32 dot product, else `()`."""
    element, (reduce_op, _, _, nonzeros) = reduction.args[0], reduction.data
    is_dot_product = (reduce_op, element.op, element.dtype) == ("add", "multiply", dtypes.float32)
    if not is_dot_product or nonzeros or any(x.op == "reduce" for x in toposort_exprs([element])):
        return ()
    lhs_axes, rhs_axes = (
        {
            axis
            for a in collect_affine_indices([x])
            for axis, stride in enumerate(a.strides)
            if stride
        }
        for x in element.args
    )
    return tuple(
        OperandFeatures(tuple(sorted(free_axes)), _compute_expr_features(toposort_exprs([x])))
        for free_axes, x in zip(
            (lhs_axes - rhs_axes, rhs_axes - lhs_axes), element.args, strict=True
        )
    )


def _compute_expr_features(exprs: Iterable[Expr]) -> ExprFeatures:
    reads, op_count = [], 0
    for x in exprs:
        if x.op == "load":
            reads.append(x.args[0].data._replace(offset=0))
        op_count += 10 if x.op in EXPENSIVE_OPS else 1
    return ExprFeatures(tuple(reads), op_count)
