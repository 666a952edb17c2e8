"""Lowers the ops that move data: slice writes, concatenation, gathers and scatters."""

from __future__ import annotations

import math
from typing import Any

from anygrad.backend import Shape, dtypes
from anygrad.backend.config import settings
from anygrad.backend.namespace import MAX_FLOAT32_SCATTER_INDICES
from anygrad.compiler.executable import UnsupportedGraphError
from anygrad.compiler.ir.expr import (
    Expr,
    cast_expr,
    make_constant,
    make_index,
    make_reindexer,
    upcast_half_expr,
)
from anygrad.compiler.ir.graph import GraphNode
from anygrad.compiler.ir.schedule import View
from anygrad.compiler.ir.shapes import replace_item
from anygrad.compiler.ir.strides import get_dim_order, zero_singleton_strides
from anygrad.compiler.scheduling.builder import Pointwise, allocate_temporary
from anygrad.compiler.scheduling.lowering.context import (
    LoweringContext,
    make_axis_index,
    register_lowering,
    slice_view,
)
from anygrad.compiler.scheduling.lowering.reductions import REDUCE_OPS

_MAX_COMPARISON_COUNT = 2**31
xp = Expr.xp


@register_lowering("set_slice")
def _lower_set_slice(
    context: LoweringContext, node: GraphNode, x: GraphNode, update: GraphNode, key: Any
) -> Pointwise:
    realize_base = (
        context.builder.realize_value
        if x in context.inplace_nodes
        else context.builder.copy_to_buffer
    )
    destination = realize_base(context.pointwise_values[x], context.dim_orders.get(node))
    context.builder.copy_to_view(
        context.pointwise_values[update], slice_view(destination, key, update.shape)
    )
    return Pointwise.from_view(destination)


@register_lowering("concat")
def _lower_concat(
    context: LoweringContext, node: GraphNode, operands: tuple[GraphNode, ...], axis: int
) -> Pointwise:
    order = _find_common_dim_order([context.pointwise_values[x] for x in operands], axis)
    destination, start = allocate_temporary(node.shape, node.dtype, order), 0
    destination.buffer.has_disjoint_writers = True
    for operand in operands:
        strides = zero_singleton_strides(operand.shape, destination.strides)
        context.builder.copy_to_view(
            context.cast_to_result_dtype(operand, node),
            View(destination.buffer, start * destination.strides[axis], operand.shape, strides),
        )
        start += operand.shape[axis]
    return Pointwise.from_view(destination)


def _find_common_dim_order(values: list[Pointwise], axis: int) -> Shape | None:
    """Return the memory order in which to concatenate `values` on `axis`, or None for row-major.

    Matrices are always row-major. A constant has no order, and that of a size-1 axis is arbitrary.
    """
    orders = {
        value.dim_order
        for value in values
        if len(value.shape) > 2 and value.shape[axis] > 1 and value.expr.is_loop_variant
    }
    return orders.pop() if len(orders) == 1 else None


@register_lowering("take")
def _lower_take(
    context: LoweringContext, node: GraphNode, x: GraphNode, indices: GraphNode, axis: int
) -> Pointwise:
    if not x.size:  # Reachable only if the bounds check fails.
        return Pointwise(node.shape, make_constant(0, node.dtype))
    return Pointwise(node.shape, _make_gather_load(context, context.realize_node(x), indices, axis))


@register_lowering("scatter")
def _lower_scatter(
    context: LoweringContext,
    node: GraphNode,
    x: GraphNode,
    indices: GraphNode,
    size: int,
    axis: int,
    reduce_op: str,
) -> Pointwise:
    is_nondeterministic = (
        context.builder.target.has_nondeterministic_scatter and node.dtype.is_floating_point
    )
    if is_nondeterministic and reduce_op == "sum" and settings.is_deterministic and x.size:
        return _lower_deterministic_scatter(context, node, x, indices, axis)
    elements = Pointwise(x.shape, upcast_half_expr(context.pointwise_values[x].expr))
    is_float_sum = reduce_op == "sum" and node.dtype.is_floating_point
    if is_float_sum and indices.size > MAX_FLOAT32_SCATTER_INDICES:
        elements = Pointwise(x.shape, cast_expr(elements.expr, dtypes.float64))
    destination = context.builder.copy_to_buffer(
        Pointwise(node.shape, make_constant(0, elements.expr.dtype))
    )
    context.builder.add_scatter_reduce(
        elements, _make_gather_load(context, destination, indices, axis), REDUCE_OPS[reduce_op]
    )
    return Pointwise(node.shape, cast_expr(destination.make_load(), node.dtype))


def _lower_deterministic_scatter(
    context: LoweringContext, node: GraphNode, x: GraphNode, indices: GraphNode, axis: int
) -> Pointwise:
    """Lower a scatter-add as a masked sum over all `indices` for each output element."""
    shape, rank = (*node.shape, indices.size), len(node.shape)
    if math.prod(shape) > _MAX_COMPARISON_COUNT:
        raise UnsupportedGraphError(
            f"a deterministic scatter that needs {math.prod(shape):,} index comparisons "
            f"(the limit is {_MAX_COMPARISON_COUNT:,})"
        )
    reindex_source = make_reindexer(
        lambda a: (a.offset, (*replace_item(a.strides, axis, 0), a.strides[axis]))
    )
    reindex_indices = make_reindexer(lambda a: (a.offset, (0,) * rank + a.strides))
    index = cast_expr(reindex_indices(context.realize_if_expensive(indices)), dtypes.int64)
    is_match = index == make_axis_index(shape, axis)
    elements = xp.where(
        is_match, upcast_half_expr(reindex_source(context.realize_if_expensive(x))), 0
    )
    result = context.builder.add_reduction(Pointwise(shape, elements), (rank,), "add", node.shape)
    return Pointwise(node.shape, cast_expr(result.expr, node.dtype))


@register_lowering("overlap_add")
def _lower_overlap_add(
    context: LoweringContext,
    node: GraphNode,
    x: GraphNode,
    axis: int,
    length: int,
    step: int,
    dilation: int,
) -> Pointwise:
    """Lower col2im as a gather over the covering windows, so that no threads share a sum."""
    view, shape = context.realize_node(x), (*node.shape, x.shape[-1])
    start = make_axis_index(shape, axis) - make_axis_index(shape, len(node.shape)) * dilation
    window = start if step == 1 else xp.quotient(start, step)
    is_covered = (start >= 0) & (window < x.shape[axis])
    is_covered = is_covered if step == 1 else is_covered & (window * step == start)
    element = xp.where(
        is_covered, _make_indirect_load(view, axis, xp.where(is_covered, window, 0)), 0
    )
    return context.builder.add_reduction(
        Pointwise(shape, element),
        (len(node.shape),),
        "add",
        node.shape,
        get_dim_order(x.shape[:-1], view.strides[:-1]),
    )


def _make_gather_load(context: LoweringContext, view: View, indices: GraphNode, axis: int) -> Expr:
    """Return a load from `view` whose index on `axis` is read from `indices`."""
    reindex = make_reindexer(
        lambda a: (a.offset, replace_item((0,) * len(view.shape), axis, a.strides[0]))
    )
    return _make_indirect_load(view, axis, reindex(context.pointwise_values[indices].expr))


def _make_indirect_load(view: View, axis: int, index: Expr) -> Expr:
    """Return a load from `view` whose index on `axis` is the expression `index`."""
    affine_index = make_index(view.offset, replace_item(view.strides, axis, 0))
    return Expr("load", view.buffer.dtype, (affine_index, index * view.strides[axis]), view.buffer)
