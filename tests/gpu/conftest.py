import numpy as np
import pytest
from gpu.emulated_gpu import emulate_gpu
from support import compile_with_warmup, to_numpy


@pytest.fixture
def executables(backend, monkeypatch):
    """On numpy, emulate a GPU and return the list that collects its executables; else None."""
    return emulate_gpu(monkeypatch) if backend == "numpy" else None


@pytest.fixture
def check_compiled(executables):
    """Return a function that compares compiled with eager, and returns any emulated launch plan."""

    def compare_with_eager(function, *args, tolerance=1e-5):
        for actual, expected in zip(
            compile_with_warmup(function)(*args), function(*args), strict=True
        ):
            actual, expected = to_numpy(actual), to_numpy(expected)
            scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
            np.testing.assert_allclose(actual, expected, 0, tolerance * scale, strict=True)
        return None if executables is None else executables.pop().launch_plan

    return compare_with_eager
