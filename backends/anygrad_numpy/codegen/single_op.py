"""Compiles a single op for eager mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anygrad.backend import Array, resolve_backend
from anygrad.compiler.ir.graph import Graph, GraphInput, GraphNode
from anygrad_numpy.codegen.executable import NativeExecutable


class NativeCall:
    """Runs a graph without side effects, on arrays with the layouts it was compiled for."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # A pool of runners, each with its own arena. A lock would stay held in a child process that
        # was forked during a call.
        self._idle_runners = [NativeExecutable(graph).run]

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        try:
            run = self._idle_runners.pop()
        except IndexError:
            run = NativeExecutable(self._graph).run
        outputs = run(*arrays)
        self._idle_runners.append(run)
        assert outputs is not None
        return outputs


def make_single_op_graph(
    op: str, layouts: Sequence[Any], option: Any, shape: tuple[int, ...]
) -> Graph:
    """Return a graph of `xp.<op>(*arrays, option)`, with `shape` and the first array's dtype."""
    inputs = [_make_input(*layout) for layout in layouts]
    arrays = [graph_input.node for graph_input in inputs]
    result = GraphNode(op, (*arrays, option), {}, shape, arrays[0].dtype)
    return Graph(resolve_backend("cpu"), [*arrays, result], inputs, [], {}, [result])


def _make_input(shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> GraphInput:
    node = GraphNode("input", (), {}, shape, resolve_backend("cpu").dtypes_by_native[dtype])
    return GraphInput(node, tuple(stride // dtype.itemsize for stride in strides))
