"""A graph's plan and command lists. They hold no data addresses, so equal graphs share them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import astuple, dataclass
from functools import lru_cache

from anygrad.backend.config import settings
from anygrad.compiler.config import config
from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.graph import Graph, GraphNode
from anygrad.compiler.ir.schedule import FallbackCall, ScheduleNode, may_fail
from anygrad.compiler.scheduling import make_plan
from anygrad.compiler.scheduling.memory_planning import Arena
from anygrad.compiler.scheduling.pipeline import is_input_only_check
from anygrad_numpy.codegen import jit
from anygrad_numpy.codegen.command_list import CommandList
from anygrad_numpy.codegen.kernel_builder import BufferRef
from anygrad_numpy.codegen.target import CpuTarget, is_python_fallback

_MAX_CACHED_GRAPH_NODES = 5000  # The plan of a larger graph would hold tens of megabytes.


class CompiledPlan:
    """A plan, split into `segments` that are command lists or Python fallbacks.

    A command list is run on the arrays `(commands, scalars, arena, *inputs, *outputs)`.
    """

    def __init__(self, graph: Graph, sparse_inputs: Collection[GraphNode]) -> None:
        self.plan = plan = make_plan(graph, CpuTarget(), sparse_inputs)
        self._input_count = len(graph.inputs)
        thread_count = settings.thread_count
        self.may_stop_early = any(
            type(node) is FallbackCall or (may_fail(node) and not is_input_only_check(node))
            for node in plan.nodes
        )
        stages = [[node] for node in plan.nodes]
        self.arena = Arena(stages, plan.persistent_buffers, self.may_stop_early)
        self._thread_count = thread_count
        self._segment_nodes: list[Sequence[ScheduleNode]] = []
        self._deferred_commands: dict[Buffer, CommandList] = {}
        # An aborted call has overwritten the CSR buffers that a deferred gradient reads. A call
        # interrupted between segments may have reused the memory of the other gradients.
        self.may_clobber_grads = bool(plan.deferred_loops) or any(
            map(is_python_fallback, plan.nodes)
        )
        input_checks = [
            node for node in plan.nodes if self.may_clobber_grads and is_input_only_check(node)
        ]
        self.check_segment_count = int(bool(input_checks))
        if input_checks:
            self._segment_nodes.append(input_checks)
        for is_fallback, group in itertools.groupby(
            plan.nodes[len(input_checks) :], is_python_fallback
        ):
            nodes = list(group)
            self._segment_nodes += [[node] for node in nodes] if is_fallback else [nodes]
        self.segments = [
            group[0]
            if is_python_fallback(group[0])
            else CommandList(group, self.locate_buffer, thread_count)
            for group in self._segment_nodes
        ]

    def split_segment(self, index: int) -> list[tuple[ScheduleNode, CommandList]]:
        """Return each node of the command list `segments[index]`, with its own command list."""
        return [
            (node, CommandList([node], self.locate_buffer, self._thread_count))
            for node in self._segment_nodes[index]
        ]

    def locate_buffer(self, ref: BufferRef) -> tuple[int, int]:
        """Return the index of the array that contains `ref`, and the byte offset in that array."""
        buffer, offset = ref
        if buffer is None:
            return 1, 8 * (1 + offset)
        if buffer.role == "temporary":
            return 2, self.arena.offsets[buffer] + offset * buffer.dtype.itemsize
        first_index = 3 + self._input_count if buffer.role == "output" else 3
        return first_index + buffer.argument_index, offset * buffer.dtype.itemsize

    def get_deferred_commands(self, buffer: Buffer) -> CommandList:
        if buffer not in self._deferred_commands:
            commands = CommandList([self.plan.deferred_loops[buffer]], self.locate_buffer, 1)
            # Do not replace an entry that another thread has added and may be running.
            self._deferred_commands.setdefault(buffer, commands)
        return self._deferred_commands[buffer]


@dataclass
class _PlanCacheEntry:
    compiled_plan: CompiledPlan | None = None


@lru_cache(maxsize=32)
def _get_cache_entry(*key: Hashable) -> _PlanCacheEntry:
    return _PlanCacheEntry()


def get_compiled_plan(graph: Graph, sparse_inputs: Collection[GraphNode]) -> CompiledPlan:
    """Return the cached plan for `graph`, so that equal models, as in a sweep, compile once."""
    # A collective op is bound to its process group, so its plan cannot be shared.
    if graph.has_collectives or len(graph.nodes) > _MAX_CACHED_GRAPH_NODES:
        return CompiledPlan(graph, sparse_inputs)
    node_indices = {node: i for i, node in enumerate(graph.nodes)}
    node_groups = ((graph_input.node for graph_input in graph.inputs), graph.scalars, sparse_inputs)
    entry = _get_cache_entry(
        "\n".join(graph.format_lines()),
        *(tuple(node_indices[node] for node in group) for group in node_groups),
        tuple(node.source_location for node in graph.nodes),  # The profiler reports them.
        astuple(config),
        settings.thread_count,
        jit.get_host_cpu(),
    )
    if entry.compiled_plan is None:
        entry.compiled_plan = CompiledPlan(graph, sparse_inputs)
    return entry.compiled_plan
