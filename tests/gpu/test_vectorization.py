"""Vectorized kernels equal eager mode, on a GPU or in the emulator, which checks alignment."""

import pytest

import anygrad
import anygrad.nn.functional as F
from anygrad_cupy.codegen import vectorization

pytestmark = pytest.mark.backends("numpy", "cupy")

FUNCTIONS = {
    "pointwise": lambda x, row: [(x * row).relu() + 1, x > row],
    "offset slices": lambda x, row: [x[:, 8:24] * x[:, 1:17], x[1:, :8].flip(1) * 2],
    "transpose": lambda x, row: [x.T.contiguous() + row[:, None]],
    "column sums": lambda x, row: [x.sum(0), (x * x).sum(0) * row, x.amax(0)],
    "row sums": lambda x, row: [x.sum(1), (x * row).amin(1), (x > 0).any(1), x.argmax(1)],
    "total": lambda x, row: [x.square().sum()],
    "softmax": lambda x, row: [x.softmax(1)],
    "layer norm": lambda x, row: [F.layer_norm(x, row.shape, row, row)],
    "gather": lambda x, row: [x[row.argsort()[:5] % 3] * row],
}


@pytest.fixture(autouse=True)
def vectorize_small_loops(monkeypatch):
    monkeypatch.setenv("ANYGRAD_CUDA_EXPERIMENTAL", "1")
    monkeypatch.setattr(vectorization, "MIN_ELEMENT_COUNT", 1)
    monkeypatch.setattr(vectorization, "MIN_OUTPUTS_PER_COLUMN_REDUCTION", 1)


@pytest.mark.parametrize(
    ("dtype", "width", "tolerance"),
    [("float32", 72, 1e-5), ("float16", 264, 2e-3), ("float64", 34, 1e-12), ("float16", 36, 2e-3)],
)
def test_vectorized_loops_equal_eager_mode(check_compiled, dtype, width, tolerance):
    x, row = (anygrad.randn(*size, width).to(getattr(anygrad, dtype)) for size in ((37,), ()))

    def run_all_functions():
        return [result for function in FUNCTIONS.values() for result in function(x, row)]

    plan = check_compiled(run_all_functions, tolerance=tolerance)
    assert plan is None or "in vectors of" in "".join(plan.descriptions)


def test_misaligned_arguments_give_correct_results(executables):
    memory = anygrad.randn(4 + 16 * 64)
    step = anygrad.compile(lambda x: (x * 2, x.sum(1)), fullgraph=True)
    for offset in (0, 0, 0, 0, 1, 2, 3):
        x = memory[offset : offset + 16 * 64].view(16, 64)
        doubled, row_sums = step(x)
        assert anygrad.equal(doubled, x * 2) and anygrad.allclose(row_sums, x.sum(1), atol=1e-5)


def test_an_update_in_place_uses_16_byte_accesses(executables):
    weight, expected = anygrad.zeros(1024), anygrad.arange(1024.0)
    step = anygrad.compile(lambda: weight.add_(expected).sum(), fullgraph=True)
    for _ in range(5):
        step()
    assert anygrad.equal(weight, 5 * expected)
    assert "update in place, in vectors of 4" in step.explain()
