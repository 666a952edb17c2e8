"""Dispatches each batch to dense or sparse matmuls, depending on its fraction of zeros."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from anygrad.backend import Array
from anygrad.compiler.executable import Executable, UnsupportedGraphError
from anygrad.compiler.interpreter import GraphInterpreter
from anygrad.compiler.ir.graph import Graph, GraphNode
from anygrad.compiler.passes.zero_skipping import find_sparse_candidates

SparseInputs: TypeAlias = tuple[GraphNode, ...]  # The inputs whose zeros are skipped.

_SAMPLE_COUNT = 128
_MAX_NONZERO_SAMPLES = 12


class SparsityDispatcher(Executable):
    """Selects an executable from a sample of each batch, and builds it on first use.

    The sample affects only speed: an executable is either correct for a batch or returns None, and
    then the dense one runs. If sampling synchronizes a device, `max_sample_interval` is the maximum
    number of calls between samples while the selection stays the same.
    """

    def __init__(
        self,
        graph: Graph,
        build: Callable[[SparseInputs], Executable],
        max_sample_interval: int = 0,
    ) -> None:
        self._graph, self._build, self._max_sample_interval = graph, build, max_sample_interval
        self._scalars: tuple[float, ...] = ()
        self._executables: dict[SparseInputs, Executable] = {}
        self._last_executable: Executable | None = None
        self._sparse_inputs: SparseInputs = ()
        self._sample_interval = self._calls_to_next_sample = 0
        self._sample_indices = {
            node: self._make_sample_indices(node) for node in find_sparse_candidates(graph)
        }
        self.run, self.has_async_errors = self._dispatch_call, max_sample_interval > 0

    def _make_sample_indices(self, node: GraphNode) -> tuple[Array, ...]:
        golden_ratio_steps = np.arange(1, _SAMPLE_COUNT + 1) * (5**0.5 - 1) / 2 % 1
        indices = np.unravel_index((golden_ratio_steps * node.size).astype(np.int64), node.shape)
        return tuple(map(self._graph.backend.from_host, indices))

    def _detect_sparse_inputs(self, arrays: Sequence[Array]) -> None:
        dynamic_arrays, backend, sparse_inputs = iter(arrays), self._graph.backend, []
        for graph_input in self._graph.inputs:
            static_array = self._graph.get_static_array(graph_input.node)
            array = next(dynamic_arrays) if static_array is None else static_array
            if graph_input.node in self._sample_indices:
                sample = backend.to_host(
                    backend.call(array.__getitem__, self._sample_indices[graph_input.node])
                )
                if np.count_nonzero(sample) <= _MAX_NONZERO_SAMPLES:
                    sparse_inputs.append(graph_input.node)
        self._sample_interval = (
            min(2 * self._sample_interval + 1, self._max_sample_interval)
            if tuple(sparse_inputs) == self._sparse_inputs
            else 0
        )
        self._sparse_inputs, self._calls_to_next_sample = (
            tuple(sparse_inputs),
            self._sample_interval + 1,
        )

    def _dispatch_call(self, *arrays: Array) -> Sequence[Array] | None:
        if not self._calls_to_next_sample:
            self._detect_sparse_inputs(arrays)
        self._calls_to_next_sample -= 1
        outputs = self._run_specialization(self._sparse_inputs, arrays)
        return (
            self._run_specialization((), arrays)
            if outputs is None and self._sparse_inputs
            else outputs
        )

    def _run_specialization(
        self, sparse_inputs: SparseInputs, arrays: Sequence[Array]
    ) -> Sequence[Array] | None:
        executable = self._executables.get(sparse_inputs)
        if executable is None:
            try:
                executable = self._build(sparse_inputs)
            except UnsupportedGraphError as reason:
                executable = GraphInterpreter(
                    self._graph, f"there is no generated code for {reason}"
                )
            self._executables[sparse_inputs] = executable
            executable.set_scalars(*self._scalars)
        outputs = executable.run(*arrays)
        if outputs is not None:
            self._last_executable = executable
        return outputs

    def set_scalars(self, *values: float) -> None:
        self._scalars = values
        for executable in self._executables.values():
            executable.set_scalars(*values)

    def fetch_lazy_grad(self, index: int) -> Array | None:
        return (
            None if self._last_executable is None else self._last_executable.fetch_lazy_grad(index)
        )

    def on_failure(self, undo: Callable[..., None], *args: object) -> None:
        if self._last_executable is not None and self._last_executable.has_async_errors:
            self._last_executable.on_failure(undo, *args)

    def describe_kernels(self) -> str:
        return "\n".join(
            f"For {'sparse' if sparse_inputs else 'dense'} batches:\n"
            + executable.describe_kernels()
            for sparse_inputs, executable in self._executables.items()
        )


def compile_with_sparsity_dispatch(
    graph: Graph, build: Callable[[SparseInputs], Executable], max_sample_interval: int = 0
) -> Executable:
    """Return a `SparsityDispatcher`, or `build(())` if `graph` has no sparse candidates."""
    if not find_sparse_candidates(graph):
        return build(())
    return SparsityDispatcher(graph, build, max_sample_interval)
