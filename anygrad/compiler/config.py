"""The thresholds of the backend-independent compiler passes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class CompilerConfig:
    """Thresholds that affect memory and speed only. A change applies to plans built after it.

    Attributes:
        min_remat_numel: The size of the smallest activation that is rematerialized.
        min_saved_bytes_for_remat: The size of all saved activations, below which no value that
            needs a new buffer is rematerialized.
        max_packing_group_size: The number of buffers that the memory planner packs together.
            Packing time is quadratic in it.
    """

    min_remat_numel: int = 2**16
    min_saved_bytes_for_remat: int = 64 * 2**20
    max_packing_group_size: int = 4096


config = CompilerConfig()
