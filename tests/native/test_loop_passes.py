"""The passes that split, merge and inline large loops on the CPU."""

import numpy as np
import pytest
from support import COMPILE_WARMUP_CALL_COUNT, to_numpy

import anygrad
from anygrad import nn
from anygrad_numpy.codegen import jit, loops, target

pytestmark = pytest.mark.backends("numpy")


@pytest.fixture
def loop_lists(monkeypatch):
    """Record the nodes that the passes return."""
    recorded, run_passes = [], target.reduce_memory_traffic

    def run_and_record(*args):
        recorded.append(run_passes(*args))
        return recorded[-1]

    monkeypatch.setattr(target, "reduce_memory_traffic", run_and_record)
    return recorded


def assert_compiled_matches_eager(function, *shapes):
    rng = np.random.default_rng(0)
    args = [anygrad.tensor(rng.normal(size=shape).astype(np.float32)) for shape in shapes]
    compiled, expected_results = anygrad.compile(function, fullgraph=True), function(*args)
    for _ in range(COMPILE_WARMUP_CALL_COUNT):
        results = compiled(*args)
    for result, expected in zip(results, map(to_numpy, expected_results), strict=True):
        tolerance = 1e-5 * np.abs(expected).max()
        np.testing.assert_allclose(to_numpy(result), expected, rtol=0, atol=tolerance)


def get_large_reductions(nodes):
    return [x for x in nodes if any(x.size * np.prod(r.data.shape) > 2**15 for r in x.reductions)]


@pytest.mark.parametrize("shape", [(1155, 37), (1009, 41), (3, 520, 23)])
def test_sibling_column_reductions_share_one_pass(shape, loop_lists):
    assert_compiled_matches_eager(
        lambda x, y: [x.sum(-2) / 3, (x * y).sum(-2), y.amax(-2), (x > y).sum(-2)], shape, shape
    )
    (loop,) = get_large_reductions(loop_lists[-1])
    assert len(loop.reductions) == 4
    assert all(np.prod(x.data.shape) < 256 for x in loop.reductions)  # The rows are split.


def test_dependent_reductions_stay_in_order():
    def compute_moments(x):
        centered = x - x.mean(1, True)
        return centered.square().sum(1), x.amax(1), (centered * centered.amin(1, True)).abs().sum(1)

    assert_compiled_matches_eager(compute_moments, (331, 107))


def test_cheap_shared_value_is_recomputed_instead_of_stored(loop_lists):
    def compute_sums(x, grad, shift):
        masked = anygrad.where(x + shift > 0, grad, 0.0)
        return masked - masked.mean(0) - x * (masked * x).mean(0), masked[7:, 1::2].sum()

    assert_compiled_matches_eager(lambda *args: compute_sums(*args)[:1], (1280, 35), (1280, 35), 35)
    large_writes = [b for loop in loop_lists[-1] for b in loop.writes if b.size == 1280 * 35]
    assert [buffer.role for buffer in large_writes] == ["output"]
    assert_compiled_matches_eager(compute_sums, (1280, 35), (1280, 35), 35)


@pytest.mark.parametrize(
    "make_view",
    [
        lambda y: y.T,
        lambda y: y.flip(0),
        lambda y: y[3:, 2:],
        lambda y: y.reshape(70, 640),
        lambda y: y.flatten()[5:-30].reshape(-1, 35),
    ],
)
def test_recomputed_value_is_read_through_views(make_view):
    def compute_sums(x, scale):
        y = (x * scale + 1).relu()
        return y.sum(0), make_view(y).square().sum(0)

    assert_compiled_matches_eager(compute_sums, (1280, 35), 35)


def test_grouped_operand_is_repeated_for_each_channel(loop_lists):
    assert_compiled_matches_eager(lambda x, y: [x * y], (4, 331, 9, 3), (4, 1, 9, 1))
    assert [loop.coalesce_axes().shape for loop in loop_lists[-1]] == [(36, 3), (4, 331, 27)]


@pytest.mark.parametrize("make_norm", [lambda: nn.BatchNorm2d(21), lambda: nn.GroupNorm(3, 21)])
def test_norm_and_activation_gradients_on_channels_last_input(make_norm):
    model = nn.Sequential(make_norm(), nn.SiLU())

    def differentiate(x, grad):
        x = x.detach().requires_grad_()
        output = model(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return anygrad.autograd.grad(output, [x, *model.parameters()], grad)

    assert_compiled_matches_eager(differentiate, (6, 25, 22, 21), (6, 25, 22, 21))


@pytest.mark.parametrize("class_count", [2, 3, 5, 21])
def test_cross_entropy_over_few_classes_is_vectorized_over_rows(class_count, monkeypatch):
    row_count, choose_vector_width, vectorized_sizes = 8219, loops._choose_vector_width, []
    labels = anygrad.tensor(np.random.default_rng(1).integers(class_count, size=row_count))

    def record_vectorized_size(loop, emitter):
        lane_count = choose_vector_width(loop, emitter)
        vectorized_sizes.append(loop.shape[-1] if lane_count > 1 else None)
        return lane_count

    def differentiate(x):
        x = x.detach().requires_grad_()
        losses = nn.functional.cross_entropy(x, labels, ignore_index=1, reduction="none")
        return losses.detach(), *anygrad.autograd.grad(losses.sum(), x)

    cpu = jit.get_host_cpu()._replace(vector_bytes=32)
    monkeypatch.setattr(jit, "get_host_cpu", lambda: cpu)
    monkeypatch.setattr(loops, "_choose_vector_width", record_vectorized_size)
    assert_compiled_matches_eager(differentiate, (row_count, class_count))
    assert set(vectorized_sizes) == ({row_count} if class_count <= 3 else {row_count, class_count})


@pytest.mark.parametrize("shape", [(8, 4), (5, 19), (300, 130)])
@pytest.mark.parametrize("dim", [0, 1])
def test_loop_invariant_reduction_is_not_accumulated_with_a_variant_one(shape, dim):
    def compute_weighted_variance(x, weights):
        outputs = []
        for w in (anygrad.ones_like(x), weights.abs().unsqueeze(1 - dim).expand(shape)):
            mean = (x * w).sum(dim, keepdim=True) / w.sum(dim, keepdim=True)
            outputs.append(((x - mean).square() * w).sum(dim))
        return outputs

    assert_compiled_matches_eager(compute_weighted_variance, shape, shape[dim])
