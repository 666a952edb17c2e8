"""Host-to-device copies that overlap with previously enqueued GPU work."""

from __future__ import annotations

import threading
from collections import deque
from functools import cached_property
from typing import Any

import cupy
from numpy.typing import NDArray

from anygrad.backend import Array

# Below this range, stream synchronization costs more than the copy. Above it, the staging buffer
# takes too much memory.
_MIN_STAGED_BYTES, _MAX_STAGED_BYTES = 2**18, 2**28
_MAX_STAGING_BUFFERS = 2  # For the inputs and the targets of one batch.


class HostToDeviceCopier:
    """Copies to a staging buffer on a copy stream, then to the result on the caller's stream.

    CuPy's pool reuses a freed block immediately, on the stream that allocated it. The result is
    therefore allocated on the caller's stream, and a staging buffer is freed only after the copy
    stream waits for the event that marks the end of its read.
    """

    def __init__(self) -> None:
        # Pairs of a buffer and the event recorded after it is read.
        self._staging_buffers: deque[tuple[Array, Any]] = deque()
        self._lock = threading.Lock()

    @cached_property
    def _stream(self) -> Any:
        return cupy.cuda.Stream(non_blocking=True)  # On the device that is current at first use.

    def copy_to_device(self, array: NDArray[Any], order: str) -> Array:
        caller_stream = cupy.cuda.get_current_stream()
        if not _MIN_STAGED_BYTES <= array.nbytes <= _MAX_STAGED_BYTES or caller_stream.done:
            return cupy.array(array, order=order)  # Asynchronous, through pinned memory.
        with self._lock:
            self._trim_buffers(_MAX_STAGING_BUFFERS - 1)
            with self._stream:
                staging_buffer = cupy.array(array, order=order)
            caller_stream.wait_event(self._stream.record())
            result = staging_buffer.copy(order="K")
            self._staging_buffers.append((staging_buffer, caller_stream.record()))
        return result

    def release_buffers(self) -> None:
        """Return the staging buffers to the memory pool."""
        with self._lock:
            self._trim_buffers(0)

    def _trim_buffers(self, max_count: int) -> None:
        while len(self._staging_buffers) > max_count:
            self._stream.wait_event(self._staging_buffers[0][1])
            self._staging_buffers.popleft()
