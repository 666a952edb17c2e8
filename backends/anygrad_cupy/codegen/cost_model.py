"""Approximate kernel costs in cycles, for choosing among launch configurations.

The estimates affect only speed: every configuration is correct.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple

THREADS_PER_BLOCK, WARP_SIZE = 256, 32  # The same for all kernels.
WARPS_PER_BLOCK = THREADS_PER_BLOCK // WARP_SIZE
_RESIDENT_BLOCKS_PER_SM = 4
LAUNCH_CYCLES = 2400  # From the end of one kernel of a graph to the start of the next.
_LOAD_LATENCY_CYCLES = 400

sm_count: ContextVar[int] = ContextVar("sm_count")
"""The SM count of the device for which the current launch plan is built."""


def get_resident_block_count() -> int:
    return _RESIDENT_BLOCKS_PER_SM * sm_count.get()


def get_resident_thread_count() -> int:
    """Return the thread count that saturates the device, rounded down to a power of two."""
    return floor_power_of_two(THREADS_PER_BLOCK * get_resident_block_count())


class KernelCost(NamedTuple):
    block_count: int
    serial_load_count: int  # Dependent global-memory loads per thread.
    compute_cycles: int = 0  # Per block.

    @property
    def total_cycles(self) -> int:
        """The latency. Blocks on one SM overlap their loads, but not their compute."""
        wave_count = ceil_div(self.block_count, get_resident_block_count())
        memory_cycles = self.serial_load_count * _LOAD_LATENCY_CYCLES * wave_count
        return memory_cycles + self.compute_cycles * ceil_div(self.block_count, sm_count.get())

    def to_single_block(self) -> KernelCost:
        """Return the cost if one block runs all the blocks' work sequentially."""
        return KernelCost(
            1, self.serial_load_count * self.block_count, self.compute_cycles * self.block_count
        )


def sum_sequential_costs(costs: Sequence[KernelCost], block_count: int) -> KernelCost:
    """Return the cost if each of `block_count` blocks runs one block of each of `costs`."""
    return KernelCost(
        block_count, sum(x.serial_load_count for x in costs), sum(x.compute_cycles for x in costs)
    )


def estimate_load_cycles(stride: int) -> int:
    """Return the cycles of a warp's load with `stride` floats between lanes, at 16 per cycle."""
    return max(1, 2 * min(abs(stride), 8))


def ceil_div(dividend: int, divisor: int) -> int:
    """Return `dividend / divisor`, rounded up."""
    return -(-dividend // divisor)


def floor_power_of_two(limit: int) -> int:
    """Return the largest power of two that is at most `limit`, or 1 if `limit` is below 1."""
    return 1 << (max(limit, 1).bit_length() - 1)
