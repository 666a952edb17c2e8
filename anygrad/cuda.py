"""NVIDIA GPUs, under PyTorch's names."""

from __future__ import annotations

import itertools

from anygrad.backend import Backend, BackendUnavailableError, DeviceLike, dtypes, resolve_backend
from anygrad.backend.base import MemoryStats, OutOfMemoryError
from anygrad.backend.registry import default_device_index
from anygrad.core.autocast_state import notify_config_change
from anygrad.ops import set_default_device
from anygrad.ops.random import default_generator
from anygrad.ops.type_info import make_tensor_types

__all__ = [
    "is_available", "device_count", "current_device", "set_device", "is_bf16_supported",
    "synchronize", "manual_seed", "manual_seed_all",
    "memory_allocated", "max_memory_allocated", "memory_reserved", "reset_peak_memory_stats",
    "empty_cache", "OutOfMemoryError",
    "BoolTensor", "ByteTensor", "CharTensor", "ShortTensor", "IntTensor", "LongTensor",
    "HalfTensor", "FloatTensor", "DoubleTensor", "BFloat16Tensor",
]  # fmt: skip

BoolTensor, ByteTensor, CharTensor, ShortTensor, IntTensor, LongTensor, *_float_types = (
    make_tensor_types("cuda")
)
HalfTensor, FloatTensor, DoubleTensor, BFloat16Tensor = _float_types


def is_available() -> bool:
    """Return whether CuPy can be imported and finds a GPU."""
    return _has_gpu(0)


def _has_gpu(index: int) -> bool:
    try:
        resolve_backend(index)
    except BackendUnavailableError:
        return False
    return True


def device_count() -> int:
    """Return the number of available GPUs."""
    return next(index for index in itertools.count() if not _has_gpu(index))


def current_device() -> int:
    """Return the index of the GPU that `"cuda"` refers to.

    Raises:
        RuntimeError: If no GPU is available.
    """
    return resolve_backend("cuda").device.index or 0


def set_device(device: DeviceLike) -> None:
    """Select the GPU that `"cuda"` refers to.

    If the default device is a GPU, it also changes to `device`.

    Args:
        device: A GPU index or device.

    Raises:
        ValueError: If `device` is not a GPU.
    """
    gpu = _get_gpu_backend(device)
    default_device_index[gpu.name] = lambda: gpu.device.index or 0
    if resolve_backend(None).device.type == "cuda":
        set_default_device(gpu)
    notify_config_change()


def manual_seed(seed: int) -> None:
    """Seed the default generator, which all devices share. Without a GPU, do nothing.

    Args:
        seed: The random seed.
    """
    if is_available():
        default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def synchronize(device: DeviceLike = None) -> None:
    """Wait for a GPU's queued work, and raise any asynchronous error from a compiled call.

    Args:
        device: The GPU, or None for the current one.

    Raises:
        ValueError: If `device` is not a GPU.
    """
    _get_gpu_backend(device).synchronize()


def _get_gpu_backend(device: DeviceLike) -> Backend:
    """Return the backend of `device`. None means the default device if a GPU, else `"cuda"`."""
    if device is None and resolve_backend(None).device.type != "cuda":
        device = "cuda"
    if (backend := resolve_backend(device)).device.type != "cuda":
        raise ValueError(f"device must be a GPU such as 'cuda:0', got {device!r}")
    return backend


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Return whether a GPU supports bfloat16 matmuls, and ml_dtypes is installed.

    Args:
        including_emulation: Ignored; accepted for PyTorch compatibility.
    """
    if not is_available():
        return False
    try:
        (backend := _get_gpu_backend(None)).get_native_dtype(dtypes.bfloat16)
    except TypeError:
        return False
    return backend.supports_bfloat16_matmul


def _get_memory_stats(device: DeviceLike) -> MemoryStats:
    return _get_gpu_backend(device).get_memory_stats() if is_available() else MemoryStats()


def memory_allocated(device: DeviceLike = None) -> int:
    """Return the bytes used by tensors and by the arenas of compiled functions.

    Args:
        device: The GPU, or None for the current one.
    """
    return _get_memory_stats(device).allocated


def max_memory_allocated(device: DeviceLike = None) -> int:
    """Return the peak of `memory_allocated` since startup or `reset_peak_memory_stats`.

    Args:
        device: The GPU, or None for the current one.
    """
    return _get_memory_stats(device).peak


def memory_reserved(device: DeviceLike = None) -> int:
    """Return the bytes that the memory pool holds, both allocated and cached.

    Args:
        device: The GPU, or None for the current one.
    """
    return _get_memory_stats(device).reserved


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Reset `max_memory_allocated` to the current `memory_allocated`.

    Args:
        device: The GPU, or None for the current one.
    """
    _get_gpu_backend(device).reset_peak_memory()


def empty_cache() -> None:
    """Release the memory pool's cached blocks to the driver. Without a GPU, do nothing."""
    if is_available():
        _get_gpu_backend(None).release_memory()
