"""Memory planning: assigns arena offsets to temporaries, reusing memory by live range."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from anygrad.compiler.config import config
from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.schedule import BufferUser

ALIGNMENT = 256
_MAX_FRAGMENTATION_RATIO = 1.02

IntArray: TypeAlias = NDArray[np.int64]


class Arena:
    """Byte offsets for the temporaries of `stages`. The nodes of a stage may run concurrently.

    `persistent_buffers` keep their contents after a call. If a node writes one, other buffers may
    reuse its memory before that write, unless `may_stop_early` is True: an aborted call must leave
    it unchanged.
    """

    def __init__(
        self,
        stages: Sequence[Sequence[BufferUser]],
        persistent_buffers: Collection[Buffer],
        may_stop_early: bool = False,
    ) -> None:
        live_ranges = _compute_live_ranges(stages, persistent_buffers, may_stop_early)
        sizes = np.array([_get_padded_size(buffer) for buffer in live_ranges], np.int64)
        first, last = np.array(list(live_ranges.values()), np.int64).reshape(-1, 2).T
        # Pack in order of decreasing size, so that smaller buffers fill the gaps.
        offsets = _pack_buffers(sizes, first, last, np.lexsort((first - last, -sizes)))
        peak_bytes = _compute_peak_live_bytes(sizes, first, last)
        if (offsets + sizes).max(initial=0) > _MAX_FRAGMENTATION_RATIO * peak_bytes:
            offsets_by_area = _pack_buffers(
                sizes, first, last, np.argsort(sizes * (first - last - 1), stable=True)
            )
            offsets = min(
                offsets, offsets_by_area, key=lambda offsets: int((offsets + sizes).max())
            )
        self.offsets: dict[Buffer, int] = dict(zip(live_ranges, offsets.tolist(), strict=True))
        self.size = int((offsets + sizes).max(initial=0))


def _compute_live_ranges(
    stages: Sequence[Sequence[BufferUser]],
    persistent_buffers: Collection[Buffer],
    may_stop_early: bool,
) -> dict[Buffer, tuple[int, int]]:
    """Return the indices of the first and last stage in which each temporary is live."""
    first = dict.fromkeys(persistent_buffers if may_stop_early else (), 0)
    last: dict[Buffer, int] = {}
    for stage_index, stage in enumerate(stages):
        for node in stage:
            reads, writes = node.reads, node.writes
            for buffer in writes:
                first.setdefault(buffer, stage_index)
            for buffer in reads:
                first.setdefault(buffer, 0)
            last.update(dict.fromkeys(reads + writes, stage_index))
    last.update(dict.fromkeys(persistent_buffers, len(stages)))
    return {b: (first.get(b, 0), end) for b, end in last.items() if b.role == "temporary"}


def _compute_peak_live_bytes(sizes: IntArray, first: IntArray, last: IntArray) -> float:
    """Return the peak size of the live buffers, a lower bound on the arena size."""
    deltas = np.bincount(np.append(first, last + 1), np.append(sizes, -sizes))
    return float(deltas.cumsum().max(initial=0))


def _pack_buffers(sizes: IntArray, first: IntArray, last: IntArray, order: IntArray) -> IntArray:
    """Return offsets for the buffers, allocated in `order`. Each group starts after the last."""
    offsets = np.zeros_like(sizes)
    base_offset, group_size = 0, config.max_packing_group_size
    for group in np.split(order, range(group_size, len(order), group_size)):
        offsets[group] = base_offset + _assign_first_fit_offsets(
            sizes[group], first[group], last[group]
        )
        base_offset = (offsets + sizes)[group].max(initial=0)
    return offsets


def _assign_first_fit_offsets(sizes: IntArray, first: IntArray, last: IntArray) -> IntArray:
    """Assign to each buffer, in order, the lowest offset that is free for its live range."""
    offsets = np.zeros_like(sizes)
    for i, size in enumerate(sizes):
        interfering = np.flatnonzero((first[:i] <= last[i]) & (last[:i] >= first[i]))
        interfering = interfering[offsets[interfering].argsort()]
        gap_starts = np.maximum.accumulate(np.append(0, offsets[interfering] + sizes[interfering]))
        offsets[i] = gap_starts[
            np.append(offsets[interfering] - gap_starts[:-1] >= size, True).argmax()
        ]
    return offsets


def _get_padded_size(buffer: Buffer) -> int:
    return (buffer.size * buffer.dtype.itemsize // ALIGNMENT + 1) * ALIGNMENT
