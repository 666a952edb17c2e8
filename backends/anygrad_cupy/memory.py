"""CuPy's memory pool, with peak usage tracking, which CuPy lacks."""

from __future__ import annotations

from collections import Counter
from functools import cache
from typing import Any

import cupy

from anygrad.backend.base import OutOfMemoryError

pool = cupy.get_default_memory_pool()
peak_bytes: Counter[int] = Counter()  # By device index.


@cache
def track_peaks() -> None:
    """Install an allocator that updates `peak_bytes`. Only the first call has an effect."""
    allocate, used_bytes = cupy.cuda.get_allocator(), pool.used_bytes

    def allocate_and_track_peak(size: int) -> Any:
        memory = allocate(size)
        if (used := used_bytes()) > peak_bytes[memory.device_id]:
            peak_bytes[memory.device_id] = used
        return memory

    if getattr(allocate, "__self__", None) is pool:  # Do not replace a user-installed allocator.
        cupy.cuda.set_allocator(allocate_and_track_peak)


def make_out_of_memory_error(error: MemoryError) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"CUDA out of memory. {error} Use a smaller batch, autocast or checkpoint, "
        "and release references to tensors from earlier steps"
    )
