"""Applies the lowering rules in graph order, and stores the results of the graph."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from anygrad.compiler.ir.expr import Buffer, make_constant
from anygrad.compiler.ir.graph import Graph, GraphNode, skip_view_ops
from anygrad.compiler.ir.ops import COLLECTIVE_OPS, VIEW_OPS
from anygrad.compiler.ir.schedule import ScheduleNode, View
from anygrad.compiler.ir.strides import get_contiguous_strides
from anygrad.compiler.passes.reinplace import collect_slice_updates
from anygrad.compiler.passes.rematerialization import rematerialize_activations
from anygrad.compiler.scheduling.builder import Pointwise
from anygrad.compiler.scheduling.lowering.calls import lower_fallback
from anygrad.compiler.scheduling.lowering.context import (
    LOWERING_RULES,
    MAX_SHARED_INLINE_COST,
    LoweringContext,
    slice_view,
)
from anygrad.compiler.scheduling.target import Target

_MAX_INLINE_COST = 120
_MAX_INLINE_CODE_SIZE = 240  # Bounds the number of pointers that one kernel takes.


class LoweredGraph(NamedTuple):
    nodes: list[ScheduleNode]
    region_starts: list[int]  # 0, and each index in `nodes` at which the `recompute_tag` changes.
    lazy_grads: list[View]
    constants: dict[Buffer, Any]


def lower_graph(graph: Graph, target: Target) -> LoweredGraph:
    graph, remat_nodes, saved_nodes = rematerialize_activations(graph)
    context = LoweringContext(graph, target, remat_nodes)
    region_starts = _lower_nodes(context, saved_nodes)
    lazy_grads = [context.realize_in_temporary(node) for node in graph.lazy_grads]
    _store_outputs(context)
    _store_input_mutations(context)
    return LoweredGraph(context.builder.nodes, region_starts, lazy_grads, context.constants)


def is_fallback_call(node: GraphNode) -> bool:
    """Return whether no rule lowers `node`, so that it calls the backend's namespace."""
    is_integer_power = node.op == "pow" and not node.dtype.is_floating_point
    has_start = node.op == "arange" and len(node.args) + ("step" in node.options) > 1
    return node.size > 0 and (node.op not in LOWERING_RULES or is_integer_power or has_start)


def _lower_nodes(context: LoweringContext, saved_nodes: Collection[GraphNode]) -> list[int]:
    """Lower every node, and return the `region_starts`."""
    matmul_operands = {
        skip_view_ops(x, VIEW_OPS)
        for node in context.graph.nodes
        if node.op == "matmul"
        for x in node.iter_operands()
    }
    region_starts, tag = [0], 0
    for node in context.graph.nodes:
        first_index = len(context.builder.nodes)
        if node.recompute_tag != tag and any(node.iter_operands()):
            tag = node.recompute_tag
            region_starts.append(first_index)
        pointwise = context.pointwise_values[node] = _lower_node(context, node)
        is_shared = context.use_counts[node] > 1 and node not in context.remat_nodes
        limit = MAX_SHARED_INLINE_COST if is_shared else _MAX_INLINE_COST
        limit = 0 if node in matmul_operands or node in saved_nodes else limit
        if pointwise.expr.cost > limit or pointwise.expr.code_size > _MAX_INLINE_CODE_SIZE:
            context.realize_node(node)
        context.set_source_location(node, first_index)
    return region_starts


def _lower_node(context: LoweringContext, node: GraphNode) -> Pointwise:
    if not node.size and node.op not in COLLECTIVE_OPS:
        return Pointwise(node.shape, make_constant(0, node.dtype))
    if is_fallback_call(node):
        return lower_fallback(context, node)
    return LOWERING_RULES[node.op](context, node, *node.args, **node.options)


def _store_outputs(context: LoweringContext) -> None:
    for index, node in enumerate(context.graph.outputs):
        buffer = Buffer(node.dtype, node.size, "output", index)
        buffer.source_location = node.source_location
        context.builder.copy_to_view(
            context.pointwise_values[node],
            View(buffer, 0, node.shape, get_contiguous_strides(node.shape)),
        )


def _store_input_mutations(context: LoweringContext) -> None:
    # Mutated values go to temporaries first, because each may read another mutated input. Fusion
    # removes the unnecessary temporaries.
    updates = []
    for input_node, node in context.graph.input_mutations.items():
        input_view = context.inputs[input_node]
        input_view.buffer.source_location = node.source_location
        updates += [
            (context.realize_in_temporary(update), slice_view(input_view, key, update.shape))
            for update, key in collect_slice_updates(input_node, node)
        ]
    for source, destination in updates:
        context.builder.copy_to_view(Pointwise.from_view(source), destination)
