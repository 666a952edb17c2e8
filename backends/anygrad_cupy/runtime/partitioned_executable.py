"""Runs a graph as several CUDA graphs, with the calls that cannot be captured between them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeAlias

from anygrad.backend import Array
from anygrad.compiler.executable import Executable
from anygrad.compiler.ir.graph import Graph, GraphNode
from anygrad.compiler.passes.partitioning import Segment, partition_graph
from anygrad.compiler.scheduling.lowering import is_fallback_call
from anygrad.compiler.sparsity_dispatch import compile_with_sparsity_dispatch
from anygrad.core.pytree import map_arguments
from anygrad_cupy.codegen.scan_sort import has_scan_or_sort_kernel

ExecutableBuilder: TypeAlias = Callable[[Graph, Collection[GraphNode]], Executable]

_MAX_CALL_COUNT = 32  # Each segment has its own kernels and its own arena.


def compile_with_partitioning(
    graph: Graph, build: ExecutableBuilder, max_sample_interval: int
) -> Executable:
    """Return an executable for `graph`. `build(subgraph, sparse_inputs)` makes one CUDA graph."""
    calls = {
        node
        for node in graph.nodes
        if is_fallback_call(node) and not has_scan_or_sort_kernel(node.op, node.shape, node.options)
    }
    has_scalar_operand = any(x.op == "scalar" for call in calls for x in call.iter_operands())
    if 0 < len(calls) <= _MAX_CALL_COUNT and not has_scalar_operand and not graph.has_collectives:
        return PartitionedExecutable(graph, partition_graph(graph, calls), build)
    return compile_with_sparsity_dispatch(graph, partial(build, graph), max_sample_interval)


class PartitionedExecutable(Executable):
    """Only the last segment mutates inputs, so each earlier one reports a failed check at once."""

    has_async_errors = True

    def __init__(self, graph: Graph, segments: list[Segment], build: ExecutableBuilder) -> None:
        self._graph, self._segments = graph, segments
        self._dynamic_inputs = graph.dynamic_inputs
        self._executables = [build(segment.graph, ()) for segment in segments]
        scalar_indices = {node: index for index, node in enumerate(graph.scalars)}
        self._scalar_indices = [[scalar_indices[x] for x in s.graph.scalars] for s in segments]
        self.run = self._run_segments

    def _run_segments(self, *arrays: Array) -> Sequence[Array] | None:
        values = dict(zip(self._dynamic_inputs, arrays, strict=True))
        for segment, executable in zip(self._segments, self._executables, strict=True):
            outputs = executable.run(*[values[node] for node in segment.arguments])
            if outputs is None or segment.call is None:
                break
            # An exported input is a row-major copy, and later segments read the original.
            exports = dict(zip(segment.exports, outputs, strict=True))
            values = exports | values
            values |= self._graph.backend.call(
                self._run_call, segment.call, segment.call_results, exports
            )
        return outputs

    def _run_call(
        self, call: GraphNode, results: dict[int, GraphNode], operands: dict[GraphNode, Array]
    ) -> dict[GraphNode, Array]:
        """Return a row-major array for each of `results`."""
        args = map_arguments(call.args, {GraphNode: operands.__getitem__})
        xp, arrays = self._graph.backend.xp, {}
        returned = getattr(xp, call.op)(*args, **call.options)
        for index, node in results.items():
            result = returned[index] if call.result_types else returned
            arrays[node] = xp.empty(node.shape, dtype=result.dtype)
            arrays[node][...] = result
        return arrays

    def set_scalars(self, *values: float) -> None:
        for executable, indices in zip(self._executables, self._scalar_indices, strict=True):
            executable.set_scalars(*[values[index] for index in indices])

    def fetch_lazy_grad(self, index: int) -> Array | None:
        return self._executables[-1].fetch_lazy_grad(index)

    def on_failure(self, undo: Callable[..., None], *args: Any) -> None:
        self._executables[-1].on_failure(undo, *args)

    def describe_kernels(self) -> str:
        return "\n".join(
            executable.describe_kernels() + (f"\ncall {segment.call.op}" if segment.call else "")
            for segment, executable in zip(self._segments, self._executables, strict=True)
        )
