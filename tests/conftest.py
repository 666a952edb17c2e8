"""Runs every test on every available backend, with a fixed seed.

ANYGRAD_TEST_BACKENDS overrides the list. `emulated` is the numpy backend with the GPU code
generator, whose kernels run on the host. It runs the tests that allow both numpy and cupy.
"""

import os
import tempfile

import pytest

import anygrad

BACKENDS = os.environ.get("ANYGRAD_TEST_BACKENDS", "").split() or anygrad.available_backends()


def pytest_configure(config):
    config.addinivalue_line("markers", "backends(*names): run only on these backends")
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the directory.
        cache_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        config.add_cleanup(cache_directory.cleanup)
        os.environ["ANYGRAD_CACHE_DIR"] = cache_directory.name


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("backends")
    allowed = set(BACKENDS if marker is None else marker.args)
    if {"numpy", "cupy"} <= allowed:
        allowed.add("emulated")
    metafunc.parametrize("backend", [name for name in BACKENDS if name in allowed], indirect=True)


@pytest.fixture(autouse=True)
def backend(request):
    name = request.param
    if name == "emulated":
        from gpu.emulated_gpu import emulate_gpu

        emulate_gpu(request.getfixturevalue("monkeypatch"))
        name = "numpy"
    anygrad.set_backend(name)
    anygrad.manual_seed(0)
    return name
