"""`profile` reports the kernels of one real call."""

import inspect
import re

import pytest
from compiler.compile_helpers import (
    BATCH_SHAPES,
    assert_matches_eager,
    make_small_model,
    make_training_step,
)

import anygrad
from anygrad import nn
from anygrad.compiler import CompileError, CompileWarning


def find_rows(report, text):
    return [line for line in report.splitlines() if text in line]


@pytest.mark.backends("numpy")
def test_report_has_the_share_throughput_and_source_line_of_each_kernel(capsys):
    layer, first_line = nn.Linear(64, 64), inspect.currentframe().f_lineno

    @anygrad.compile(fullgraph=True)
    def compute_gradients(x):
        layer.zero_grad()
        y = layer(x)
        loss = y.sort().values.tanh().sum()
        loss.backward()

    report = compute_gradients.profile(anygrad.randn(32, 64))
    assert capsys.readouterr().out == report + "\n"
    assert compute_gradients.get_stats() == (1, 2, 1)
    shares = [float(share) for share in re.findall(r"([\d.]+)%", report)]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(100, abs=1)
    sources = [re.search(r"GFLOP/s +(.*?)  +matmul", row)[1] for row in find_rows(report, "matmul")]
    location = f"test_profiler.py:{first_line + 5}"
    assert sorted(sources) == [location, f"{location} (backward)"]
    assert "GB/s" in find_rows(report, "tanh")[0]


@assert_matches_eager
def test_profile_of_a_compiled_step_is_one_call(compile):
    model = make_small_model(nn.Dropout())
    step = compile(make_training_step(model, anygrad.optim.Adam(model.parameters())))
    for index in range(7):
        call = getattr(step, "profile", step) if index == 5 else step
        call(*map(anygrad.randn, BATCH_SHAPES))
        yield [*model.parameters(), model[0].weight.grad]


def test_profile_of_a_module_raises_the_eager_error_for_a_bad_index():
    embedding = anygrad.compile(nn.Embedding(3, 2))
    embedding.profile(anygrad.tensor([2]))
    with pytest.raises(IndexError):
        embedding.profile(anygrad.tensor([3]))


def test_profile_of_an_eager_function_names_the_cause():
    with pytest.warns(CompileWarning), pytest.raises(CompileError, match="reads a tensor's values"):
        anygrad.compile(lambda x: x.item()).profile(anygrad.ones(1))
