"""Assigns launches to streams, so that independent ones become parallel CUDA graph branches."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from anygrad.compiler.ir.expr import Buffer


class ReadWriteSet(NamedTuple):
    """The buffers that a launch reads and writes. A string names any other shared resource."""

    reads: Collection[Buffer | str]
    writes: Collection[Buffer | str]


class StreamAssignment(NamedTuple):
    """The stream that captures a launch, and the launches on other streams that it waits for."""

    stream: int
    wait_indices: list[int]


def compute_predecessors(
    read_write_sets: Sequence[ReadWriteSet], offsets: Mapping[Buffer, int]
) -> list[list[int]]:
    """Return each launch's direct predecessors, transitively reduced. Launch 0 is the only root.

    Temporaries are compared by byte range, because they can share arena memory.
    """
    starts = sorted(set(offsets.values()))

    def get_memory_keys(resources: Iterable[Buffer | str]) -> set[Hashable]:
        keys: set[Hashable] = set()
        for x in resources:
            if isinstance(x, Buffer) and x in offsets:
                ends = offsets[x], offsets[x] + x.size * x.dtype.itemsize
                keys.update(range(*(bisect.bisect_left(starts, end) for end in ends)))
            else:
                keys.add(x)
        return keys

    last_writer: dict[Hashable, int] = defaultdict(int)
    readers: dict[Hashable, list[int]] = defaultdict(list)
    ancestors: list[int] = []  # Bitsets, each including the launch itself.
    result = []
    for index, read_write_set in enumerate(read_write_sets):
        reads, writes = map(get_memory_keys, read_write_set)
        dependencies = {
            0,
            *(last_writer[x] for x in reads | writes),
            *(i for x in writes for i in readers[x]),
        }
        covered, direct = 1 << index, []
        for i in sorted(dependencies, reverse=True):
            if not covered >> i & 1:
                direct.append(i)
                covered |= ancestors[i]
        for x in reads:
            readers[x].append(index)
        for x in writes:
            last_writer[x], readers[x] = index, []
        ancestors.append(covered)
        result.append(direct)
    return result


def assign_streams(dependencies: Sequence[Sequence[int]]) -> list[StreamAssignment]:
    """Return assignments that capture exactly these edges, plus one that joins the streams."""
    assignments, last_launch_by_stream = [StreamAssignment(0, [])], [0]
    for index, predecessors in enumerate(dependencies[1:], 1):
        stream = min(
            (assignments[i].stream for i in predecessors if i in last_launch_by_stream),
            default=len(last_launch_by_stream),
        )
        assignments.append(
            StreamAssignment(stream, [i for i in predecessors if assignments[i].stream != stream])
        )
        if stream == len(last_launch_by_stream):
            last_launch_by_stream.append(index)
        else:
            last_launch_by_stream[stream] = index
    return [*assignments, StreamAssignment(0, last_launch_by_stream[1:])]


def enqueue_launches(
    assignments: Sequence[StreamAssignment],
    streams: Mapping[int, Any],
    enqueue: Callable[[int, Any], None],
) -> None:
    """Call `enqueue(index, stream)` for each launch, and order the streams with events."""
    awaited = {i for assignment in assignments for i in assignment.wait_indices}
    events: dict[int, Any] = {}
    for index, assignment in enumerate(assignments):
        stream = streams[assignment.stream]
        for i in assignment.wait_indices:
            stream.wait_event(events[i])
        if index < len(assignments) - 1:
            enqueue(index, stream)
        if index in awaited:
            events[index] = stream.record()
