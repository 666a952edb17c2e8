"""Eager kernels on the worker pool: concurrent callers, resizing and fork."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from anygrad.backend.config import settings
from anygrad_numpy.codegen import runtime
from anygrad_numpy.kernels import matmul_eager

pytestmark = pytest.mark.backends("numpy")


def assert_products_are_exact(seed):
    """The contraction is long enough to be split, so that each call uses a workspace."""
    x = np.random.default_rng(seed).integers(-4, 5, (9, 40_001)).astype(np.float32)
    for _ in range(3):
        np.testing.assert_array_equal(matmul_eager.try_matmul(x, x.T), x @ x.T)


def test_concurrent_eager_calls_do_not_share_buffers(monkeypatch):
    monkeypatch.setattr(settings, "thread_count", 3)
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(assert_products_are_exact, range(6)))


def test_thread_count_can_shrink_and_grow(monkeypatch):
    for thread_count in (3, 2, 1, 4):
        monkeypatch.setattr(settings, "thread_count", thread_count)
        assert_products_are_exact(thread_count)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_starts_its_own_workers(monkeypatch):
    def run_child():
        assert_products_are_exact(1)
        assert runtime.get_runtime()._worker_count == 2

    monkeypatch.setattr(settings, "thread_count", 3)
    assert_products_are_exact(0)
    child = multiprocessing.get_context("fork").Process(target=run_child)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_kernels_run_when_no_worker_can_start(monkeypatch):
    monkeypatch.setattr(runtime, "_start_native_thread", lambda address: False)
    monkeypatch.setattr(settings, "thread_count", runtime.get_runtime()._worker_count + 2)
    assert_products_are_exact(0)


def test_workers_start_at_exit_and_ignore_a_small_thread_stack_size():
    script = """
import atexit, threading, anygrad

@atexit.register
def multiply_matrices():
    x = anygrad.ones(600, 600)
    print(all([((x @ x) == 600).all().item() for _ in range(10)]), threading.stack_size())

threading.stack_size(2**17)
anygrad.set_num_threads(3)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"True {2**17}\n"), result.stderr
