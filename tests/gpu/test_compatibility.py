"""An installation that does not support the GPU raises an error that names the fix."""

import pkgutil

import pytest

import anygrad
from anygrad.backend import BackendUnavailableError, registry
from anygrad_cupy.compatibility import check_installation

pytestmark = pytest.mark.backends("numpy")


@pytest.mark.parametrize(("nvrtc_major", "capability"), [(12, (6, 1)), (13, (7, 5)), (13, (9, 0))])
def test_check_installation_accepts_supported_gpus(nvrtc_major, capability):
    assert check_installation((14, 1), nvrtc_major, capability) is None


def test_cupy_14_0_is_rejected():
    with pytest.raises(BackendUnavailableError, match=r"CuPy 14\.1 or later, but 14\.0"):
        check_installation((14, 0), 13, (9, 0))


@pytest.mark.parametrize("capability", [(6, 1), (7, 0)])
@pytest.mark.parametrize("name", ["auto", "cupy"])
def test_cuda_13_on_pascal_or_volta_names_the_cuda12_extra(name, capability, monkeypatch):
    def create_backend(index):
        check_installation((14, 2), 13, capability)

    monkeypatch.setattr(pkgutil, "resolve_name", lambda target: create_backend)
    monkeypatch.setattr(registry, "_load_backend", registry._load_backend.__wrapped__)
    with pytest.raises(BackendUnavailableError, match="install the cuda12 extra"):
        anygrad.set_backend(name)
    assert not anygrad.cuda.is_available()
