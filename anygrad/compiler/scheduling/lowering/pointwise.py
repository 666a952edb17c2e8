"""Lowers leaves, creation functions and pointwise ops."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygrad.backend import Bounds, Shape, dtypes
from anygrad.compiler.ir.expr import (
    ELEMENTWISE_OPS,
    Expr,
    cast_expr,
    make_constant,
    upcast_half_expr,
)
from anygrad.compiler.ir.graph import GraphNode
from anygrad.compiler.ir.schedule import RandomFill
from anygrad.compiler.scheduling.builder import Pointwise, allocate_temporary
from anygrad.compiler.scheduling.lowering.calls import lower_fallback
from anygrad.compiler.scheduling.lowering.context import (
    LoweringContext,
    make_axis_index,
    register_lowering,
)

xp = Expr.xp


@register_lowering("input")
def _lower_input(context: LoweringContext, node: GraphNode) -> Pointwise:
    return Pointwise.from_view(context.inputs[node])


@register_lowering("scalar")
def _lower_scalar(context: LoweringContext, node: GraphNode, name: str) -> Pointwise:
    return Pointwise((), Expr("scalar", node.dtype, (), context.graph.scalars.index(node)))


@register_lowering("constant")
def _lower_constant(context: LoweringContext, node: GraphNode, array: Any) -> Pointwise:
    if node.size == 1:
        return Pointwise(node.shape, make_constant(array.item(), node.dtype))
    view = allocate_temporary(node.shape, node.dtype)
    context.constants[view.buffer] = np.ravel(array)
    return Pointwise.from_view(view)


@register_lowering("full")
def _lower_full(
    context: LoweringContext, node: GraphNode, shape: Shape, fill_value: Any, dtype: Any
) -> Pointwise:
    return Pointwise(node.shape, context.load_operand(fill_value, node.shape, node.dtype))


@register_lowering("arange")
def _lower_arange(
    context: LoweringContext, node: GraphNode, stop: int, dtype: Any = None
) -> Pointwise:
    return Pointwise(node.shape, cast_expr(make_axis_index(node.shape, 0), node.dtype))


@register_lowering("uniform")
def _lower_uniform(
    context: LoweringContext, node: GraphNode, key: Any, counter: Any, *_: Any
) -> Pointwise:
    view = allocate_temporary(node.shape, node.dtype)
    context.builder.nodes.append(
        RandomFill(
            view.buffer, *(context.load_operand(x, (), dtypes.int64) for x in (key, counter))
        )
    )
    return Pointwise.from_view(view)


@register_lowering(*ELEMENTWISE_OPS)
def _lower_elementwise(context: LoweringContext, node: GraphNode, *_: Any) -> Pointwise:
    operand_dtypes = [node.dtype] * len(node.args)
    if node.op == "where":
        operand_dtypes[0] = dtypes.bool
    elif node.dtype is dtypes.bool:
        array_dtype = next(x.dtype for x in node.iter_operands() if x.op != "scalar")
        operand_dtypes = [array_dtype] * len(node.args)
    operands = map(
        context.load_operand, node.args, [node.shape] * len(operand_dtypes), operand_dtypes
    )
    result = getattr(xp, node.op)(*map(upcast_half_expr, operands))
    return Pointwise(node.shape, cast_expr(result, node.dtype))


@register_lowering("astype", "broadcast_to")
def _lower_astype(context: LoweringContext, node: GraphNode, x: GraphNode, _: Any) -> Pointwise:
    is_upcast = x.dtype.is_half and node.dtype.itemsize > x.dtype.itemsize
    if is_upcast and context.use_counts[node] > 1 and node not in context.remat_nodes:
        context.realize_if_expensive(x)  # Store the half-precision input, not the result.
    return Pointwise(node.shape, context.load_operand(x, node.shape, node.dtype))


@register_lowering("check")
def _lower_check(
    context: LoweringContext, node: GraphNode, x: GraphNode, bounds: Bounds
) -> Pointwise:
    if context.has_collective:
        return lower_fallback(context, node)
    shape, expr = pointwise = context.pointwise_values[x]
    context.builder.add_bounds_check(pointwise, bounds)
    # Later kernels may run before the error flag is read, so replace invalid indices with 0.
    return Pointwise(shape, xp.where((expr >= bounds.low) & (expr < bounds.high), expr, 0))


@register_lowering("after")
def _lower_after(
    context: LoweringContext, node: GraphNode, x: GraphNode, dependency: GraphNode
) -> Pointwise:
    """Lower a control dependency as a no-op load from `dependency`.

    The scheduler orders nodes only by the buffers that they access.
    """
    view, expr = context.realize_node(dependency), context.pointwise_values[x].expr
    element = upcast_half_expr(view._replace(strides=(0,) * len(x.shape)).make_load())
    expr = upcast_half_expr(expr)
    return Pointwise(x.shape, cast_expr(xp.where(element == 0, expr, expr), x.dtype))
