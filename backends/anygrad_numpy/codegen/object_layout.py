"""The fields of CPython's and NumPy's structs that native code reads, and their self-test."""

from __future__ import annotations

import ctypes
from functools import cache

import numpy as np

_WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)
_HEADER = object.__basicsize__ // _WORD_BYTES

# Word offsets in PyObject and in NumPy's public PyArrayObject.
TYPE, DATA, RANK, SHAPE, STRIDES, _, DTYPE = range(_HEADER - 1, _HEADER + 6)


def _read_word(address: int, index: int) -> int:
    return ctypes.c_ssize_t.from_address(address + index * _WORD_BYTES).value


@cache
def check_object_layout() -> None:
    """Raise unless the fields of a tuple and of an array are where native code reads them."""
    array = np.zeros((3, 5), np.float32)
    arrays, address = (array,), id(array)
    # The pointers are followed only after the other fields have matched.
    is_expected_layout = (
        _read_word(id(arrays), tuple.__basicsize__ // _WORD_BYTES) == address
        and _read_word(address, TYPE) == id(np.ndarray)
        and _read_word(address, DATA) == array.ctypes.data
        and _read_word(address, DTYPE) == id(array.dtype)
        and ctypes.c_int.from_address(address + RANK * _WORD_BYTES).value == array.ndim
        and _read_word(_read_word(address, SHAPE), 1) == array.shape[1]
        and _read_word(_read_word(address, STRIDES), 0) == array.strides[0]
    )
    if not is_expected_layout:
        raise NotImplementedError(
            f"this Python or NumPy {np.__version__} has an unknown object layout"
        )
