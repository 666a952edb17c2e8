"""The graph IR: `trace_function`, the op registry and `verify_graph`."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from support import to_numpy

import anygrad
from anygrad import nn
from anygrad.compiler import CompileError
from anygrad.compiler.interpreter import GraphInterpreter
from anygrad.compiler.ir.ops import OP_DEFS
from anygrad.compiler.ir.verification import InvalidGraphError, verify_graph
from anygrad.compiler.tracing.function_tracing import trace_function
from anygrad.core.op import Op

pytestmark = pytest.mark.backends("numpy")


def test_traced_graph_lists_arguments_before_captured_tensors():
    total = anygrad.zeros(3)

    def accumulate_rows(unused, x):
        total.add_(x.sum(0))
        return {"sin": x.sin(), "name": "rows"}

    graph = trace_function(accumulate_rows, [anygrad.ones(1), anygrad.ones(2, 3)])
    assert graph.format_lines() == [
        "v0: float32[1] strides (1,) = input()",
        "v1: float32[2, 3] strides (3, 1) = input()",
        "v2: float32[3] = sum(v1, axis=(0), keepdims=False)",
        "v3: float32[3] strides (1,) = input()",
        "v4: float32[3] = add(v3, v2)",
        "v5: float32[2, 3] = sin(v1)",
        "v3 <- v4",
        "keep ()",
        "return (v5)",
    ]
    assert total.tolist() == [2, 2, 2]


def test_traced_graph_keeps_no_array_alive_and_runs_on_other_arrays():
    layer, x = nn.Linear(3, 2, bias=False), anygrad.randn(4, 3)
    references = [weakref.ref(layer.weight._storage.array), weakref.ref(x._storage.array)]
    graph = trace_function(layer, [x])
    del layer, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    x, weight = np.ones((4, 3), np.float32), np.ones((2, 3), np.float32)
    np.testing.assert_array_equal(GraphInterpreter(graph).run(x, weight)[0], x @ weight.T)


def test_trace_function_rejects_value_reads_and_aliased_inputs():
    x = anygrad.ones(2)
    with pytest.raises(CompileError, match="reads a tensor's values"):
        trace_function(lambda x: x * x.sum().item(), [x])
    with pytest.raises(ValueError, match="share no storage"):
        trace_function(anygrad.add, [x, x[:1]])


def test_solver_is_one_multi_output_node():
    graph = trace_function(anygrad.linalg.slogdet, [anygrad.eye(3).double().expand(2, 3, 3)])
    verify_graph(graph)
    assert (
        "v1: bool[2], float64[2], float64[2] = call_solver('slogdet', v0)" in graph.format_lines()
    )


DECOMPOSED_CALLS = {
    "expand_dims": lambda xp, x: xp.expand_dims(x, axis=-2),
    "matrix_transpose": lambda xp, x: xp.matrix_transpose(x),
    "square": lambda xp, x: xp.square(x),
    "squeeze": lambda xp, x: xp.squeeze(x, axis=-2),
    "stack": lambda xp, x: xp.stack([x, -x], axis=-1),
}


@pytest.mark.parametrize("name", [name for name, x in OP_DEFS.items() if x.decompose])
def test_decomposition_equals_its_op(name):
    op, x = Op(name, DECOMPOSED_CALLS[name]), anygrad.randn(2, 1, 3)
    graph = trace_function(op, [x])
    verify_graph(graph)
    (actual,) = GraphInterpreter(graph).run(to_numpy(x))
    np.testing.assert_array_equal(actual, to_numpy(op(x)), strict=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"op": "unknown"}, "has no OpDef"),
        ({"op": "square"}, "cannot be a node"),
        ({"op": "isnan"}, "expected the dtype bool"),
        ({"op": "add"}, "missing 1 required"),
        ({"shape": (3,)}, r"expected the shape \(2,\), got \(3,\)"),
    ],
)
def test_verify_graph_rejects_a_node_that_violates_its_op_def(changes, message):
    graph = trace_function(anygrad.sin, [anygrad.ones(2)])
    node = replace(graph.outputs[0], **changes)
    with pytest.raises(InvalidGraphError, match=message):
        verify_graph(replace(graph, nodes=[graph.nodes[0], node], outputs=[node]))


def test_verify_graph_rejects_undefined_nodes():
    graph = trace_function(anygrad.sin, [anygrad.ones(2)])
    with pytest.raises(InvalidGraphError, match="not defined before it"):
        verify_graph(replace(graph, nodes=graph.nodes[::-1]))
    with pytest.raises(InvalidGraphError, match="not an array of the graph"):
        verify_graph(replace(graph, nodes=graph.nodes[:1]))
    with pytest.raises(InvalidGraphError, match="exactly the input nodes"):
        verify_graph(replace(graph, inputs=[]))
