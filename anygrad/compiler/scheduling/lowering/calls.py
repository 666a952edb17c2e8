"""Lowers the nodes that run outside the generated loops: externs, collectives and fallbacks."""

from __future__ import annotations

from typing import Any

from anygrad.backend import dtypes
from anygrad.backend.extern import ExternOp
from anygrad.compiler.executable import UnsupportedGraphError
from anygrad.compiler.ir.expr import make_constant
from anygrad.compiler.ir.graph import ArrayType, GraphNode
from anygrad.compiler.ir.schedule import Collective, FallbackCall, View
from anygrad.compiler.scheduling.builder import Pointwise, allocate_temporary
from anygrad.compiler.scheduling.lowering.context import LoweringContext, register_lowering


@register_lowering("extern")
def _lower_extern(
    context: LoweringContext, node: GraphNode, op: ExternOp, *operands: GraphNode
) -> Pointwise:
    """Realize the operands in the kernel's layouts. The backward pass reuses those buffers."""
    builder, target, views = context.builder, context.builder.target, []
    for index, operand in enumerate(operands):
        order = target.get_extern_dim_order(op, len(operand.shape))
        view = builder.realize_value(context.pointwise_values[operand], order)
        if not target.can_extern_read(op, index, view):
            view = builder.copy_to_buffer(Pointwise.from_view(view), order)
        context.pointwise_values[operand] = Pointwise.from_view(view)
        views.append(view)
    call = target.make_extern_call(op, tuple(views))
    builder.nodes.append(call)
    context.result_views[node] = call.results
    return Pointwise((), make_constant(0, node.dtype))


@register_lowering("get_result")
def _lower_get_result(
    context: LoweringContext, node: GraphNode, call: GraphNode, index: int
) -> Pointwise:
    return Pointwise.from_view(context.result_views[call][index])


@register_lowering("exchange")
def _lower_exchange(
    context: LoweringContext, node: GraphNode, x: GraphNode, collective_op: Any
) -> Pointwise:
    can_reuse_buffer = (
        x.op == "concat" and x.size and len(x.shape) <= 2 and context.use_counts[x] == 1
    )
    array = (
        context.realize_node(x)
        if can_reuse_buffer
        else context.builder.copy_to_buffer(context.pointwise_values[x])
    )
    context.builder.nodes.append(Collective(node.op, (array, collective_op), {}, array))
    context.has_collective = True
    return Pointwise.from_view(array)


def lower_fallback(context: LoweringContext, node: GraphNode) -> Pointwise:
    """Lower `node` to a call of its function in the backend's namespace."""
    if any(type(x) is tuple and GraphNode in map(type, x) for x in node.args):
        raise UnsupportedGraphError(f"{node.op} with a nested array operand")
    args = tuple(
        _realize_fallback_operand(context, x, node) if type(x) is GraphNode else x
        for x in node.args
    )
    types = node.result_types or [ArrayType(node.shape, node.dtype)]
    views = tuple(allocate_temporary(shape, dtype) for shape, dtype in types)
    context.builder.nodes.append(FallbackCall(node.op, args, node.options, views[0], views[1:]))
    if not node.result_types:
        return Pointwise.from_view(views[0])
    context.result_views[node] = views
    return Pointwise((), make_constant(0, node.dtype))


def _realize_fallback_operand(context: LoweringContext, x: GraphNode, node: GraphNode) -> View:
    if x.op == "scalar":  # Like a Python number, it takes the dtype of the array operands.
        dtype = next((y for y in node.iter_operands() if y.op != "scalar"), node).dtype
        return context.builder.copy_to_buffer(Pointwise((), context.load_operand(x, (), dtype)))
    if x.dtype is dtypes.bfloat16:  # NumPy cannot restride an input of an extension dtype.
        return context.realize_in_temporary(x)
    return context.realize_node(x)
