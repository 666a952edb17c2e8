"""Steps that run as several CUDA graphs, around calls that cannot be captured."""

import numpy as np
import pytest
from compiler.compile_helpers import WARMUP_CALL_COUNT, get_explanation
from support import to_numpy

import anygrad
from anygrad import linalg, nn
from anygrad.compiler.ir.verification import verify_graph
from anygrad.compiler.passes.partitioning import partition_graph
from anygrad.compiler.tracing.function_tracing import trace_function
from anygrad.nn import functional as F

pytestmark = pytest.mark.backends("numpy")


def test_segments_pass_computed_values_and_repeat_views():
    def compute_output(x):
        sine = x.sin()
        return sine.T.signbit() + sine.T + x.T

    graph = trace_function(compute_output, [anygrad.ones(2, 3)])
    calls = {node for node in graph.nodes if node.op == "signbit"}
    first, last = partition_graph(graph, calls)
    verify_graph(first.graph), verify_graph(last.graph)
    assert [node.op for node in first.exports] == ["permute_dims", "sin"]
    assert [node.op for node in last.arguments] == ["input", "sin", "signbit"]


def test_training_step_with_solvers_matches_eager(executables):
    def train_model(wrap):
        anygrad.manual_seed(0)
        layer = nn.Linear(3, 3)
        optimizer = anygrad.optim.SGD(layer.parameters(), lr=0.1)

        @wrap
        def train_step(x, labels):
            optimizer.zero_grad()
            hidden = F.dropout(layer(x), 0.2)
            loss = F.cross_entropy(hidden, labels) + linalg.svdvals(hidden).sum() * 0.1
            loss.backward()
            optimizer.step()
            return loss.detach()

        results = []
        for index in range(WARMUP_CALL_COUNT):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + index)
            results += [train_step(anygrad.randn(3, 5).T, anygrad.randint(3, (5,)))]
        with pytest.raises(IndexError):
            train_step(anygrad.randn(3, 5).T, anygrad.full((5,), 3))
        results += [train_step(anygrad.randn(3, 5).T, anygrad.randint(3, (5,)))]
        return train_step, [*results, layer.weight, layer.weight.grad]

    step, results = train_model(anygrad.compile(fullgraph=True))
    assert len(executables) == 2 and "call call_solver" in get_explanation(step)
    for actual, expected in zip(results, train_model(lambda function: function)[1], strict=True):
        np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), rtol=1e-4, atol=1e-5)


def test_operand_that_is_a_strided_input_keeps_its_layout_for_later_segments(check_compiled):
    check_compiled(lambda x: [x**x + x], anygrad.arange(6).reshape(2, 3).T)


def test_failed_factorization_raises(executables):
    factorize = anygrad.compile(linalg.cholesky, fullgraph=True)
    for _ in range(WARMUP_CALL_COUNT):
        assert factorize(anygrad.eye(2) * 4).tolist() == [[2, 0], [0, 2]]
    with pytest.raises(linalg.LinAlgError, match="not positive definite"):
        factorize(-anygrad.eye(2))
    assert len(executables) == 2
