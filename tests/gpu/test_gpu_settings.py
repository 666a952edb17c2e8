"""TF32, determinism, memory statistics, and ops whose CuPy results differ from NumPy's."""

import math

import numpy as np
import pytest
from gpu.emulated_gpu import lower_cublas_threshold
from support import compile_with_warmup, eager_and_compiled, to_numpy

import anygrad
from anygrad import cuda
from anygrad_cupy.codegen.gemm import Gemm


@pytest.fixture(autouse=True)
def restore_default_settings():
    yield
    anygrad.set_float32_matmul_precision("highest")
    anygrad.use_deterministic_algorithms(False)


@pytest.mark.backends("numpy")
def test_compiled_matmul_respects_allow_tf32(executables, monkeypatch):
    lower_cublas_threshold(monkeypatch)
    square, x = compile_with_warmup(lambda x: x @ x + 1), anygrad.randn(256, 256)
    for allows_tf32 in (False, True, False):
        anygrad.backends.cuda.matmul.allow_tf32 = allows_tf32
        assert anygrad.get_float32_matmul_precision() == ("high" if allows_tf32 else "highest")
        square(x)
    launches = [launch for executable in executables for launch in executable.launch_plan.launches]
    assert [gemm.allows_tf32 for gemm in launches if isinstance(gemm, Gemm)] == [False, True]


@pytest.mark.backends("numpy", "cupy")
def test_compiled_matmul_respects_autocast():
    square, x = compile_with_warmup(lambda x: x @ x), anygrad.randn(3, 3)
    for enabled in (False, True, False):
        with anygrad.autocast(x.device.type, anygrad.float16, enabled):
            assert square(x).dtype is (anygrad.float16 if enabled else anygrad.float32)


def compute_gather_grad(table, indices):
    loss = table[indices].sum() + table.index_select(1, indices % 5).square().sum()
    return anygrad.autograd.grad(loss, table)[0]


@pytest.mark.backends("numpy")
def test_a_deterministic_graph_has_no_atomic_sums(executables):
    table, indices = anygrad.randn(37, 5, requires_grad=True), anygrad.randint(37, (300,))
    step = compile_with_warmup(compute_gather_grad)
    for mode in (False, True):
        anygrad.use_deterministic_algorithms(mode)
        np.testing.assert_allclose(
            to_numpy(step(table, indices)),
            to_numpy(compute_gather_grad(table, indices)),
            1e-5,
            1e-4,
        )
    sources = ["".join(executable.launch_plan.sources.values()) for executable in executables]
    assert ["atomic_add" in source for source in sources] == [True, False]


@eager_and_compiled
@pytest.mark.backends("cupy")
def test_deterministic_index_add_is_bitwise_reproducible(mode):
    anygrad.use_deterministic_algorithms(True)
    values, indices = anygrad.randn(50_000, 3), anygrad.randint(7, (50_000,))
    index_add = mode(lambda values, indices: values.new_zeros(9, 3).index_add(0, indices, values))
    first = index_add(values, indices)
    assert all(index_add(values, indices).equal(first) for _ in range(5))
    expected = np.zeros((9, 3))
    np.add.at(expected, to_numpy(indices), to_numpy(values))
    np.testing.assert_allclose(to_numpy(first), expected, atol=1e-3)


@pytest.mark.backends("cupy")
def test_memory_stats_track_allocations_and_oom_is_recoverable():
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    x = anygrad.ones(2**24)
    assert cuda.memory_reserved() >= cuda.memory_allocated() >= 2**26
    del x
    assert cuda.memory_allocated() <= before
    assert cuda.max_memory_allocated() >= cuda.memory_allocated() + 2**26
    with pytest.raises(cuda.OutOfMemoryError, match="smaller batch"):
        anygrad.ones(2**38)
    cuda.empty_cache()
    assert anygrad.ones(3).sum().item() == 3


@pytest.mark.backends("numpy", "cupy")
def test_float_floor_divide_and_remainder_match_python():
    a, b = [1.0, 1.0, -7.5, 1e15], [0.1, math.inf, 2.0, 0.3]
    x, y = anygrad.tensor([a, b], dtype=anygrad.float64)
    assert (
        list(zip((x // y).tolist(), (x % y).tolist(), strict=True))[:3] == [*map(divmod, a, b)][:3]
    )
    assert (x % y)[3].item() == 1e15 % 0.3


def test_setitem_supports_an_overlapping_source():
    x = anygrad.arange(1_000_000)
    x[1:] = x[:-1]
    assert x[1:].equal(anygrad.arange(999_999))
