"""Cache-line-aligned allocation. NumPy aligns to 16 bytes, so wide loads span cache lines."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Literal

import numpy as np

from anygrad.backend import Array

_CACHE_LINE_BYTES = 64
_MIN_BYTES_FOR_MALLOC_TRIM = 4 * 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # The parameter numbers of `mallopt`.
_THRESHOLD_NAMES = ("TRIM_THRESHOLD", "MMAP_THRESHOLD")
_TRIM_THRESHOLD_BYTES = 2**30
_MMAP_THRESHOLD_BYTES = 32 * 2**20  # The largest value that glibc documents.


def allocate_aligned_bytes(size: int) -> Array:
    memory: Array = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))  # `memory.ctypes` is slower.
    start = -address % _CACHE_LINE_BYTES
    return memory[start : start + size]


def allocate_aligned_like(array: Array, order: Literal["C", "F"]) -> Array:
    return allocate_aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape, order=order)


def allocate_arena(size: int) -> Array:
    """Allocate a compiled function's arena, after releasing the memory that tracing freed."""
    if size >= _MIN_BYTES_FOR_MALLOC_TRIM and (glibc := _find_glibc()):
        glibc.malloc_trim(0)
    return allocate_aligned_bytes(size)


def raise_malloc_thresholds() -> None:
    """Stop glibc from unmapping each step's temporaries, which causes repeated page faults.

    A threshold that the environment sets is kept.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "").upper()
    if any(f"MALLOC_{name}_" in os.environ or name in tunables for name in _THRESHOLD_NAMES):
        return
    if (glibc := _find_glibc()) and glibc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES):
        glibc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


def _find_glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "malloc_trim") else None
