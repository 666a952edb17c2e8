"""Backend lookup by name or device, and selection of the default backend."""

from __future__ import annotations

import copyreg
import os
import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TypeAlias

from anygrad.backend.base import Backend, BackendUnavailableError, IncompatibleBackendError
from anygrad.backend.devices import Device

DeviceLike: TypeAlias = str | int | Device | Backend | None

# Duplicates the entry points, so that these backends load without installation.
_BUILTIN_BACKENDS = {
    "numpy": "anygrad_numpy:NumpyBackend",
    "cupy": "anygrad_cupy:CupyBackend",
    "strict": "anygrad_strict:StrictBackend",
}
_BACKEND_BY_DEVICE_TYPE = {"cpu": "numpy", "cuda": "cupy"}
_load_lock = threading.RLock()

default_device_index: dict[str, Callable[[], int]] = {}
"""By backend name, a callback for the device index to use when none is given. The default is 0."""


class _BackendSelection(threading.local):
    """The class attribute is the process's default. `use_backend` overrides it for one thread."""

    backend: Backend | None = None


backend_selection = _BackendSelection()


def set_backend(name: str) -> None:
    """Set the process's default backend for new tensors.

    Args:
        name: `"numpy"`, `"cupy"`, `"strict"`, another installed backend, a device, or `"auto"` for
            the GPU if there is one.

    Raises:
        ValueError: If `name` is unknown.
        BackendUnavailableError: If the backend's library or hardware is missing.
    """
    _BackendSelection.backend = resolve_backend(name)
    if "backend" in vars(backend_selection):
        backend_selection.backend = _BackendSelection.backend


def get_backend() -> str:
    """Return the name of the default backend for new tensors."""
    return resolve_backend(None).name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Return a context manager that sets the default backend in the current thread only.

    Args:
        name: As in `set_backend`.

    Raises:
        ValueError: If `name` is unknown.
        BackendUnavailableError: If the backend's library or hardware is missing.
    """
    previous_selection = dict(vars(backend_selection))
    backend_selection.backend = resolve_backend(name)
    try:
        yield
    finally:
        del backend_selection.backend
        vars(backend_selection).update(previous_selection)


def available_backends() -> list[str]:
    """Return the names of the backends whose library and hardware are present."""
    names = []
    for name in _discover_backends():
        with suppress(BackendUnavailableError):
            names.append(resolve_backend(name).name)
    return names


def resolve_backend(device: DeviceLike) -> Backend:
    """Return the backend for a device, loading it on first use.

    Args:
        device: A device, a GPU index, a backend or its name, or None for the default backend.

    Raises:
        ValueError: If `device` is unknown.
        BackendUnavailableError: If the backend's library or hardware is missing.
    """
    if isinstance(device, Backend):
        return device
    if device is None:
        if backend_selection.backend is None:
            set_backend(os.environ.get("ANYGRAD_BACKEND") or "numpy")
        return resolve_backend(backend_selection.backend)
    parsed_device = (
        Device("cuda", device) if isinstance(device, int) else Device(str(device).strip().lower())
    )
    if parsed_device.type == "auto":
        try:
            return resolve_backend("cupy")
        except IncompatibleBackendError:
            raise  # Falling back would hide a GPU that one install command makes usable.
        except BackendUnavailableError:
            return resolve_backend("numpy")
    name = _BACKEND_BY_DEVICE_TYPE.get(parsed_device.type, parsed_device.type)
    index = parsed_device.index
    with _load_lock:
        if index is None:
            index = default_device_index[name]() if name in default_device_index else 0
        return _load_backend(name, index)


@cache
def _load_backend(name: str, index: int) -> Backend:
    target = _BUILTIN_BACKENDS.get(name) or _discover_backends().get(name)
    if target is None:
        raise ValueError(
            f"unknown backend or device {name!r}; the backends are "
            f"{', '.join(_discover_backends())} and auto, and the devices are 'cpu', 'cuda' and "
            "'cuda:N'"
        )
    try:
        backend = pkgutil.resolve_name(target)(index)
    except ImportError as error:
        raise BackendUnavailableError(f"the {name} backend failed to import: {error}") from error
    # Copying or unpickling a backend returns the device's singleton.
    copyreg.pickle(type(backend), lambda instance: (resolve_backend, (str(instance.device),)))
    return backend


def _discover_backends() -> dict[str, str]:
    from importlib.metadata import entry_points  # Slow to import, and seldom needed.

    return _BUILTIN_BACKENDS | {
        entry_point.name: entry_point.value
        for entry_point in entry_points(group="anygrad.backends")
    }
