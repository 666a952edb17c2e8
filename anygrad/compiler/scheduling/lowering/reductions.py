"""Lowers reductions and matmuls."""

from __future__ import annotations

from typing import Any

from anygrad.compiler.ir.expr import (
    Buffer,
    CsrBuffers,
    Expr,
    cast_expr,
    make_constant,
    upcast_half_expr,
)
from anygrad.compiler.ir.graph import GraphNode
from anygrad.compiler.ir.shapes import normalize_axes, replace_item
from anygrad.compiler.ir.strides import get_contiguous_strides
from anygrad.compiler.scheduling.builder import Pointwise
from anygrad.compiler.scheduling.lowering.context import (
    LoweringContext,
    make_axis_index,
    register_lowering,
)

REDUCE_OPS = {
    "sum": "add",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "any": "bitwise_or",
}
xp = Expr.xp


@register_lowering(*REDUCE_OPS)
def _lower_reduction(
    context: LoweringContext,
    node: GraphNode,
    x: GraphNode,
    axis: Any = None,
    keepdims: bool = False,
) -> Pointwise:
    pointwise = Pointwise(x.shape, cast_expr(context.pointwise_values[x].expr, node.dtype))
    axes = normalize_axes(axis, len(x.shape))
    return context.builder.add_reduction(
        pointwise, axes, REDUCE_OPS[node.op], node.shape, context.dim_orders.get(node)
    )


@register_lowering("argmax", "argmin")
def _lower_argmax(
    context: LoweringContext, node: GraphNode, x: GraphNode, axis: int, keepdims: bool = False
) -> Pointwise:
    """Select the lowest index of the extreme value. NaN counts as the most extreme value."""
    pointwise = Pointwise(x.shape, upcast_half_expr(context.realize_if_expensive(x)))
    axes = normalize_axes(axis, len(x.shape))
    reduce_op = REDUCE_OPS[node.op.removeprefix("arg")]
    extreme = context.builder.add_reduction(
        pointwise, axes, reduce_op, replace_item(x.shape, axes[0], 1)
    )
    is_extreme = (pointwise.expr == extreme.expr) | (pointwise.expr != pointwise.expr)
    candidate_indices = xp.where(is_extreme, make_axis_index(x.shape, axes[0]), x.shape[axis])
    return context.builder.add_reduction(
        Pointwise(x.shape, candidate_indices), axes, "minimum", node.shape
    )


@register_lowering("matmul")
def _lower_matmul(
    context: LoweringContext,
    node: GraphNode,
    lhs: GraphNode,
    rhs: GraphNode,
    sparse_operands: tuple[int, ...] = (),
) -> Pointwise:
    if not lhs.size:
        return Pointwise(node.shape, make_constant(0, node.dtype))
    if node.dtype.is_half and not context.builder.target.supports_half:
        a, b = (
            context.builder.realize_value(
                Pointwise(x.shape, upcast_half_expr(context.cast_to_result_dtype(x, node).expr))
            )
            for x in (lhs, rhs)
        )
        product = context.matmul_lowering.lower_dense_matmul(
            a, b, node.shape, context.dim_orders.get(node)
        )
        return Pointwise(node.shape, cast_expr(product.expr, node.dtype))
    a, b = (
        context.realize_node(x)
        if x.dtype is node.dtype
        else context.builder.realize_value(context.cast_to_result_dtype(x, node))
        for x in (lhs, rhs)
    )
    for index in sparse_operands:
        sparse, dense = (b.transpose_matrix(), a.transpose_matrix()) if index else (a, b)
        if 1 in sparse.strides:
            return context.matmul_lowering.lower_zero_skipping_matmul(sparse, dense, index)
    return context.matmul_lowering.lower_dense_matmul(
        a, b, node.shape, context.dim_orders.get(node)
    )


@register_lowering("sparse_product")
def _lower_sparse_product(
    context: LoweringContext, node: GraphNode, dense: GraphNode, *sparse: Any
) -> Pointwise:
    *arrays, layout = sparse
    if not dense.size:
        return Pointwise(node.shape, make_constant(0, node.dtype))
    csr = CsrBuffers(*(_realize_in_own_buffer(context, x) for x in arrays))
    return context.matmul_lowering.lower_sparse_matmul(csr, layout, context.realize_node(dense))


def _realize_in_own_buffer(context: LoweringContext, node: GraphNode) -> Buffer:
    view = context.realize_node(node)
    if (
        view.offset
        or view.strides != get_contiguous_strides(view.shape)
        or view.buffer.size > node.size
    ):
        view = context.builder.copy_to_buffer(Pointwise.from_view(view))
    return view.buffer
