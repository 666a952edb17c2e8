"""DLPack for the arrays that NumPy and PyTorch cannot exchange directly.

NumPy has no DLPack type for bfloat16, so such an array is passed as 16-bit unsigned integers, and
the type code in its capsule is rewritten. The structures are those of `dlpack.h`.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from anygrad.backend import Array, Backend, dtypes
from anygrad.backend.bfloat16 import import_ml_dtypes

_UINT_CODE, _BFLOAT_CODE = 1, 4  # `kDLUInt` and `kDLBfloat`.


class _TensorHeader(ctypes.Structure):
    """The fields of `DLTensor` up to its data type."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _VersionedHeader(ctypes.Structure):
    """The fields of `DLManagedTensorVersioned` up to its tensor's data type."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _TensorHeader),
    )


_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _get_header(capsule: Any) -> _TensorHeader:
    name = _get_capsule_name(capsule)
    address = _get_capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        return _VersionedHeader.from_address(address).tensor
    return _TensorHeader.from_address(address)


def export_array(backend: Backend, array: Array, options: dict[str, Any]) -> Any:
    """Return a capsule for `array`. `options` are the arguments of `__dlpack__`."""
    if min(backend.get_strides(array) or (0,)) < 0:  # PyTorch aborts the process on these.
        if options.get("copy") is False:
            raise BufferError(
                "a tensor with negative strides can only be exported as a copy; omit copy=False"
            )
        array = backend.xp.copy(array)
    if backend.dtypes_by_native[array.dtype] is not dtypes.bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _get_header(capsule).type_code = _BFLOAT_CODE
    return capsule


class _Bfloat16Adapter:
    """Forwards to a DLPack producer, and presents its bfloat16 data as unsigned integers."""

    def __init__(self, producer: Any) -> None:
        self._producer, self.is_bfloat16 = producer, False

    def __dlpack_device__(self) -> Any:
        return self._producer.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        header = _get_header(capsule)
        self.is_bfloat16 = (header.type_code, header.bits) == (_BFLOAT_CODE, 16)
        if self.is_bfloat16:
            header.type_code = _UINT_CODE
        return capsule


def import_array(from_dlpack: Callable[[Any], Array], producer: Any) -> Array:
    """Return `from_dlpack(producer)`, where `from_dlpack` is an array library's function."""
    adapter = _Bfloat16Adapter(producer)
    array = from_dlpack(adapter)
    return array.view(import_ml_dtypes().bfloat16) if adapter.is_bfloat16 else array
