"""The scheduling pipeline: lowering, fusion, reordering and dead store elimination."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.graph import Graph, GraphNode
from anygrad.compiler.ir.schedule import Loop, ScheduleNode, View
from anygrad.compiler.passes.zero_skipping import mark_sparse_operands
from anygrad.compiler.scheduling.fusion import (
    eliminate_dead_stores,
    fuse_loops,
    hoist_input_mutations,
)
from anygrad.compiler.scheduling.half_precision import emulate_half_precision
from anygrad.compiler.scheduling.lowering import lower_graph
from anygrad.compiler.scheduling.target import Target


@dataclass
class Plan:
    """The scheduled nodes of a graph, with its lazy gradients and constant buffers."""

    nodes: list[ScheduleNode]
    lazy_grads: list[View]
    deferred_loops: dict[Buffer, Loop]  # Run a buffer's loop before reading its lazy gradients.
    constants: dict[Buffer, Any]

    @property
    def persistent_buffers(self) -> list[Buffer]:
        """The temporaries whose contents must be preserved between calls."""
        deferred_reads = [buffer for loop in self.deferred_loops.values() for buffer in loop.reads]
        return [*self.constants, *(view.buffer for view in self.lazy_grads), *deferred_reads]


def make_plan(graph: Graph, target: Target, sparse_inputs: Collection[GraphNode] = ()) -> Plan:
    """Schedule `graph` for `target`. Matmuls skip the zeros of `sparse_inputs`."""
    lowered = lower_graph(mark_sparse_operands(graph, sparse_inputs), target)
    grad_buffers = {view.buffer for view in lowered.lazy_grads}
    fused_nodes = _fuse_regions(lowered.nodes, lowered.region_starts, grad_buffers, target)
    nodes = [
        node.coalesce_axes() if isinstance(node, Loop) else node
        for node in hoist_input_mutations(fused_nodes)
    ]
    if not target.supports_half and any(node.dtype.is_half for node in graph.nodes):
        nodes = [emulate_half_precision(x) if isinstance(x, Loop) else x for x in nodes]
    plan = Plan(
        nodes, lowered.lazy_grads, _find_deferrable_loops(nodes, grad_buffers), lowered.constants
    )
    live_buffers = set(plan.persistent_buffers) - plan.deferred_loops.keys()
    plan.nodes = sorted(
        eliminate_dead_stores(nodes, live_buffers), key=is_input_only_check, reverse=True
    )
    return plan


def _fuse_regions(
    nodes: list[ScheduleNode], region_starts: list[int], grad_buffers: set[Buffer], target: Target
) -> list[ScheduleNode]:
    """Fuse the loops within each region, which extends to the next index in `region_starts`.

    A loop that fused out of a checkpoint's recomputation would keep its operands live.
    """
    live_buffers, end = set(grad_buffers), len(nodes)
    regions = []
    for start in reversed(region_starts):
        region = fuse_loops(target.optimize_loops(nodes[start:end], live_buffers), live_buffers)
        live_buffers.update(buffer for node in region for buffer in node.reads)
        regions.append(region)
        end = start
    return [node for region in reversed(regions) for node in region]


def is_input_only_check(node: ScheduleNode) -> bool:
    """Return whether `node` only checks the bounds of graph inputs.

    These nodes run first, so that an invalid label leaves the previous call's gradients intact.
    """
    is_check = isinstance(node, Loop) and bool(node.checks) and not node.stores
    return is_check and all(buffer.role == "input" for buffer in node.reads)


def _find_deferrable_loops(
    nodes: list[ScheduleNode], grad_buffers: set[Buffer]
) -> dict[Buffer, Loop]:
    """Return the loops that store dense gradients computed by a sparse reduction.

    The fused optimizer update reads these gradients from registers. Storing them too would double
    the cost, so the store is deferred until `.grad` is read.
    """
    read_buffers = {buffer for node in nodes for buffer in node.reads}
    last_write_index = {buffer: index for index, node in enumerate(nodes) for buffer in node.writes}
    single_store_loops = (
        (index, Loop(node.shape, [store]))
        for index, node in enumerate(nodes)
        if isinstance(node, Loop)
        for store in node.stores
    )
    return {
        loop.writes[0]: loop
        for index, loop in single_store_loops
        if loop.writes[0] in grad_buffers - read_buffers
        and loop.size == loop.writes[0].size
        and any(x.data.nonzeros for x in loop.reductions)
        and all(b.role == "temporary" and last_write_index.get(b, -1) < index for b in loop.reads)
    }
