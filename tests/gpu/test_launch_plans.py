"""Launch plan optimizations apply and preserve results. On numpy, the emulator runs them."""

import gc

import numpy as np
import pytest
from gpu.emulated_gpu import (
    HostRuntime,
    capture_dependencies,
    find_adversarial_order,
    lower_cublas_threshold,
)
from gpu.nvrtc import assert_compiles
from support import compile_with_warmup, to_numpy

import anygrad
from anygrad import nn
from anygrad.backend import dtypes
from anygrad.compiler.ir.expr import Buffer
from anygrad.nn import functional as F
from anygrad_cupy.codegen import launch_plan
from anygrad_cupy.codegen.gemm import Gemm
from anygrad_cupy.codegen.preamble import NVRTC_OPTIONS, PREAMBLE
from anygrad_cupy.codegen.stream_scheduling import ReadWriteSet, compute_predecessors

pytestmark = pytest.mark.backends("numpy", "cupy")


@pytest.fixture(autouse=True)
def use_cublas_for_small_matmuls(monkeypatch):
    lower_cublas_threshold(monkeypatch)


def list_gemms(plan):
    return [launch for launch in plan.launches if isinstance(launch, Gemm)]


@pytest.mark.parametrize(("head_size", "is_aligned"), [(68, True), (67, False)])
def test_aligned_attention_heads_use_pointer_array_gemms_without_copies(
    check_compiled, head_size, is_aligned
):
    def compute_attention(x):
        q, k, v = (x * 0.1).permute(2, 0, 3, 1, 4)
        return [(q @ k.mT @ v).transpose(1, 2).flatten(2).sin()]

    if plan := check_compiled(compute_attention, anygrad.randn(2, 148, 3, 3, head_size)):
        assert [gemm.pointer_array is not None for gemm in list_gemms(plan)] == [is_aligned] * 2
        assert any(description.endswith("copy") for description in plan.descriptions) != is_aligned


def test_matmuls_into_slices_of_a_concatenation_match_eager(check_compiled):
    def concatenate_matmuls(x):
        a, b = x * 0.5
        concatenated = anygrad.cat([a @ b, (b @ a).mT, a], 2)
        padded = anygrad.ones(2, 168, 340)
        padded[:, :, 4:172] = b @ b
        return [concatenated.sin(), padded.sin()]

    check_compiled(concatenate_matmuls, anygrad.randn(2, 2, 168, 168), tolerance=1e-4)


@pytest.mark.parametrize("shape", [(96, 70), (7, 11, 130), (101, 33)])
def test_row_local_ops_fuse_into_one_launch(check_compiled, shape):
    def normalize_rows(x):
        return [F.layer_norm(x.softmax(-1), shape[-1:]).log_softmax(-1)]

    if plan := check_compiled(normalize_rows, anygrad.randn(shape)):
        assert len(plan.launches) == 1 and plan.launches[0].block_count > 1


@pytest.mark.parametrize(
    "mix_rows",
    [
        lambda y, rows: y.flip(0),
        lambda y, rows: y.T,
        lambda y, rows: y[rows],
        lambda y, rows: y.roll(1, 0),
        lambda y, rows: y[:1],
        lambda y, rows: y.sum(0),
        lambda y, rows: F.avg_pool1d(y.view(1, -1), 3, 1, 1).view(64, 64),
    ],
    ids=["flip", "transpose", "gather", "roll", "first", "columns", "windows"],
)
def test_cross_row_dependencies_do_not_race_after_block_fusion(check_compiled, mix_rows):
    def compute_softmaxes(x, rows):
        y = x.softmax(1)
        return [(y + mix_rows(y, rows)).softmax(1)]

    check_compiled(compute_softmaxes, anygrad.randn(64, 64) * 3, anygrad.randperm(64))


@pytest.mark.parametrize(
    "reduce",
    [
        lambda x: x[:, 1:].square().sum(),
        lambda x: x.flip(0).mean(0),
        lambda x: x.argmax(0),
        lambda x: (x > 4).any(0),
        lambda x: x[:, :2].T @ x[:, 2:],
    ],
    ids=["all", "columns", "argmax", "any", "matmul"],
)
def test_reduction_of_prime_length_is_split_across_blocks(check_compiled, reduce):
    x = anygrad.randn(40_009, 5)
    x[-1, 2] = 9
    if plan := check_compiled(lambda x: [reduce(x)], x):
        assert plan.launches[0].block_count > 4


def test_failed_bounds_check_in_fused_loops_skips_input_mutations(executables):
    table, total = anygrad.randn(9), anygrad.zeros(3)

    @anygrad.compile(fullgraph=True)
    def run_step(x):
        total.add_(1)
        return table[x.softmax(1).amax(1).reciprocal().long()]

    peaked, flat = anygrad.eye(64).repeat(4, 1) * 20, anygrad.zeros(256, 64)
    for _ in range(5):
        run_step(peaked)
    with pytest.raises(IndexError, match="64"):
        run_step(flat).tolist()
    assert executables is None or total.tolist() == [5, 5, 5]


def test_independent_launches_can_be_reordered(check_compiled):
    model = nn.Sequential(nn.Linear(208, 208), nn.Tanh(), nn.Linear(208, 208), nn.Tanh())

    def compute_grads(x):
        return anygrad.autograd.grad(model(x).square().sum(), list(model.parameters()))

    if plan := check_compiled(compute_grads, anygrad.randn(200, 208)):
        order = find_adversarial_order(capture_dependencies(plan))
        assert order != sorted(order)
        gemm_indices = [i for i in order if isinstance(plan.launches[i], Gemm)]
        assert gemm_indices == sorted(gemm_indices)  # They share a workspace.


@pytest.mark.backends("numpy")
def test_launches_on_overlapping_arena_ranges_are_ordered():
    large, overlapping, disjoint = (Buffer(dtypes.uint8, size) for size in (512, 10, 10))
    accesses = [
        ([], []),
        ([], [large]),
        ([large], []),
        ([large], []),
        ([], [disjoint]),
        ([], [overlapping]),
    ]
    predecessors = compute_predecessors(
        [ReadWriteSet(*x) for x in accesses], {large: 0, overlapping: 256, disjoint: 512}
    )
    assert predecessors == [[], [0], [1], [1], [0], [3, 2]]


@pytest.mark.parametrize("shape", [(1,), (3001,), (5, 67), (300, 3, 2)])
def test_cumsum_and_sort_kernels_match_eager(check_compiled, shape):
    def compute_scans_and_sorts(x, keys):
        sums = [x.cumsum(0), x.flip(0).cumsum(-1), (x > 0).cumsum(0), x.double().cumsum(-1)]
        orders = [keys.argsort(0), keys.argsort(-1, descending=True), (x > 0).argsort(-1)]
        return [*sums, *orders, keys.half().argsort(0), *x.topk(1), *(x * 3).long().sort(0)]

    keys = anygrad.tensor([0.0, -0.0, 1, np.nan, np.inf, -np.inf])[anygrad.randint(6, shape)]
    if (plan := check_compiled(compute_scans_and_sorts, anygrad.randn(shape), keys)) and len(
        shape
    ) == 2:
        assert_compiles("\n".join([PREAMBLE, *plan.sources.values()]), NVRTC_OPTIONS, ["sm_90"])


@pytest.mark.backends("numpy")
def test_cumsum_is_monotonic_and_unchanged_by_zeros(executables):
    weights = anygrad.rand(5000) * (anygrad.rand(5000) < 0.3)
    increments = np.diff(to_numpy(compile_with_warmup(lambda x: x.cumsum(0))(weights)))
    assert (
        executables and (increments >= 0).all() and not increments[to_numpy(weights)[1:] == 0].any()
    )


@pytest.mark.backends("numpy")
def test_large_sort_runs_between_two_segments(executables):
    run_step, x = anygrad.compile(lambda x: x.sort().values), anygrad.randn(10_000)
    assert all(run_step(x).equal(x.sort().values) for _ in range(4))
    assert "call argsort" in run_step.explain() and len(executables) == 2


@pytest.mark.backends("numpy")
def test_temporary_above_the_index_limit_falls_back_to_the_interpreter(executables, monkeypatch):
    monkeypatch.setattr(launch_plan, "_ELEMENT_COUNT_LIMIT", 2**20)
    a, b = anygrad.randn(64, 1, 7, 64).double(), anygrad.randn(1, 64, 64, 7).double()
    run_step = anygrad.compile(lambda a, b: a @ b)
    assert all(run_step(a, b).equal(a @ b) for _ in range(4))
    assert "32-bit indexing allows" in run_step.explain()


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("token_count", [5, 100])
def test_old_driver_rejects_kernel_arguments_above_4_kb(executables, monkeypatch, token_count):
    monkeypatch.setattr(HostRuntime, "has_old_driver", True)
    layer, x = nn.GRU(3, 8), anygrad.randn(token_count, 2, 3)
    run_step = anygrad.compile(lambda x: layer(x)[0])
    with anygrad.no_grad():
        for _ in range(4):
            np.testing.assert_allclose(to_numpy(run_step(x)), to_numpy(layer(x)[0]), atol=1e-5)
    assert ("older than CUDA 12.1" in run_step.explain()) == (token_count == 100)


def test_completed_calls_leak_no_objects(executables):
    model = nn.Linear(3, 1)
    optimizer = anygrad.optim.Adam(model.parameters())

    @anygrad.compile(fullgraph=True)
    def run_step(x):
        optimizer.zero_grad()
        (loss := model(x).sum()).backward()
        optimizer.step()
        return loss

    def count_objects_after(count):
        for _ in range(count):
            run_step(anygrad.ones(2, 3)).item()
        gc.collect()
        return len(gc.get_objects())

    assert count_objects_after(10) + 20 > count_objects_after(60)


def test_weight_grad_is_stored_for_a_sparse_input_after_a_cast(executables):
    layer, mask = nn.Linear(1031, 16), anygrad.rand(70, 1031) < 0.01

    def run_step(mask):
        layer.zero_grad()
        layer(mask.float()).sin().sum().backward()

    run_step(mask)
    expected = to_numpy(layer.weight.grad)
    compile_with_warmup(run_step)(mask)
    np.testing.assert_allclose(to_numpy(layer.weight.grad), expected, 1e-5, 1e-5)
