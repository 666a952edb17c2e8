"""Import of other libraries' arrays through DLPack."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygrad.backend import Device, DeviceLike, resolve_backend
from anygrad.core.context import abort_trace
from anygrad.core.dlpack import import_array
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import convert_to_tensor, wrap_data

# Values of `DLDeviceType`.
_DL_CPU = 1
_DL_CUDA = 2
_DL_CUDA_HOST = 3
_DL_CUDA_MANAGED = 13


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """Return a tensor that shares the memory of another library's array.

    Args:
        x: An object that implements the DLPack protocol.
        device: The target device, or None for that of `x`.
        copy: True always copies, and False never does. None copies only if `x` is read-only or on
            another device.

    Raises:
        TypeError: If `x` does not implement DLPack.
        BufferError: If no backend supports the device of `x`, or `copy=False` and a copy is needed.
    """
    if not hasattr(x, "__dlpack_device__"):
        raise TypeError(f"from_dlpack requires x to implement __dlpack__, got {type(x).__name__}")
    abort_trace("imports an array through DLPack")
    device_type, index = x.__dlpack_device__()
    if device_type in (_DL_CUDA, _DL_CUDA_MANAGED):
        backend = resolve_backend(Device("cuda", index))
        source = wrap_data(backend.call(import_array, backend.xp.from_dlpack, x))
    elif device_type in (_DL_CPU, _DL_CUDA_HOST):
        source = wrap_data(import_array(np.from_dlpack, x))
    else:
        raise BufferError(
            f"no backend supports DLPack device type {int(device_type)}; move x to the CPU"
        )
    result = convert_to_tensor(source, None, device, copy=bool(copy))
    if copy is False and result is not source:
        raise BufferError(
            "x is read-only or on another device, so it must be copied; omit copy=False"
        )
    return result
