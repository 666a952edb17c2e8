"""Helpers that several test files share."""

import numpy as np
import pytest

import anygrad
from anygrad.compiler import cache_entry
from anygrad.compiler.interpreter import compile_graph
from anygrad.compiler.ir.verification import verify_graph
from anygrad.compiler.passes.rematerialization import rematerialize_activations

COMPILE_WARMUP_CALL_COUNT = 5


def compile_with_warmup(function):
    """Compile `function`, and repeat each call so that the result comes from compiled code."""
    compiled = anygrad.compile(function, fullgraph=True)

    def call_after_warmup(*args):
        return [compiled(*args) for _ in range(COMPILE_WARMUP_CALL_COUNT)][-1]

    return call_after_warmup


# Parametrizes a test with `mode`, a decorator for an idempotent function.
eager_and_compiled = pytest.mark.parametrize(
    "mode", [lambda function: function, compile_with_warmup], ids=["eager", "compiled"]
)


def verify_compiled_graphs(monkeypatch):
    """Verify each graph that is compiled, before and after the graph passes."""

    def verify_and_compile(graph):
        verify_graph(graph)
        verify_graph(rematerialize_activations(graph).graph)
        return compile_graph(graph)

    monkeypatch.setattr(cache_entry, "compile_graph", verify_and_compile)


def to_numpy(tensor):
    """Return a NumPy copy of a tensor on any backend."""
    return np.array(tensor.detach().numpy())
