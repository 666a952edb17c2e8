"""A sample of the large random programs, and programs with many small ops."""

import numpy as np
import pytest
from native import large_programs
from support import compile_with_warmup, to_numpy

import anygrad
from anygrad_numpy.codegen import compiled_plan, executable, jit, target

pytestmark = pytest.mark.backends("numpy")


@pytest.mark.parametrize("make_program", large_programs.PROGRAM_FACTORIES)
@pytest.mark.parametrize(
    ("thread_count", "vector_bytes", "uses_extern_matmul"),
    [(1, 64, False), (2, 16, False), (3, 32, False), (8, 64, False), (2, 32, True)],
)
def test_large_random_programs_match_eager(
    make_program, thread_count, vector_bytes, uses_extern_matmul, monkeypatch
):
    cpu = jit.get_host_cpu()._replace(vector_bytes=vector_bytes)
    monkeypatch.setattr(jit, "get_host_cpu", lambda: cpu)
    monkeypatch.setattr(compiled_plan, "_MAX_CACHED_GRAPH_NODES", 0)
    monkeypatch.setattr(executable, "allocate_arena", lambda size: np.full(size, 0xFF, np.uint8))
    if uses_extern_matmul:
        monkeypatch.setattr(target, "_MIN_EXTERN_MAC_COUNT", 2**12)
    original_thread_count = anygrad.get_num_threads()
    anygrad.set_num_threads(thread_count)
    try:
        large_programs.assert_program_matches_eager(make_program, thread_count + vector_bytes)
    finally:
        anygrad.set_num_threads(original_thread_count)


def sum_pairwise(values):
    while len(values) > 1:
        values = [a + b for a, b in zip(values[::2], values[1::2], strict=True)]
    return values[0]


@pytest.mark.parametrize("sum_values", [sum, sum_pairwise])
def test_sum_of_thousands_of_scalars_is_exact(sum_values):
    assert (
        compile_with_warmup(lambda x: sum_values(list(x)))(anygrad.arange(2048.0)).item()
        == 1024 * 2047
    )


def test_deeply_nested_tanh_matches_eager():
    def apply_tanh_repeatedly(x):
        for _ in range(100):
            x = x.tanh()
        return x

    x = anygrad.tensor([0.5, -2.0])
    np.testing.assert_allclose(
        to_numpy(compile_with_warmup(apply_tanh_repeatedly)(x)),
        to_numpy(apply_tanh_repeatedly(x)),
        rtol=1e-5,
    )


def test_slice_writes_do_not_copy_the_base_tensor():
    @anygrad.compile(fullgraph=True)
    def update_cache(cache, x):
        rows = anygrad.zeros(1000, 7)
        for i in range(1, 20):
            rows[i] = rows[i - 1] + x
        cache[3] += rows[19]
        cache[4] = cache[3]

    cache = anygrad.zeros(1000, 7)
    for _ in range(5):
        update_cache(cache, anygrad.ones(7))
    assert cache.sum(1).tolist() == [0] * 3 + [5 * 19 * 7] * 2 + [0] * 995
    assert "loop [7]" in update_cache.explain() and "loop [7000]" not in update_cache.explain()


def test_fallback_call_error_cancels_later_mutations():
    @anygrad.compile(fullgraph=True)
    def compute_powers_and_increment(counter, exponents):
        powers = exponents**exponents
        counter += 1
        return powers

    counter = anygrad.zeros(3)
    for _ in range(5):
        compute_powers_and_increment(counter, anygrad.tensor([1, 2]))
    with pytest.raises((ValueError, RuntimeError), match="negative"):
        compute_powers_and_increment(counter, anygrad.tensor([1, -2]))
    assert counter.tolist() == [5, 5, 5]
