"""Collective operations on one backend's arrays, over an MPI communicator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from anygrad.backend.namespace import Array

# Before MPI 4, counts and displacements are 32-bit integers. Open MPI 5 implements MPI 3.1.
_MAX_CHUNK_BYTES = 2**30


class HostTransferBackend(Protocol):
    """The members of `Backend` that stage an array in host memory."""

    set_item: Callable[[Array, Any, Array], None]

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
    def to_host(self, array: Array) -> NDArray[Any]: ...
    def from_host(self, array: NDArray[Any]) -> Array: ...


class RankRanges(NamedTuple):
    """One contiguous range of elements for each rank."""

    counts: tuple[int, ...]
    starts: tuple[int, ...]

    def to_byte_ranges(self, itemsize: int) -> RankRanges:
        return RankRanges(*(tuple(number * itemsize for number in numbers) for numbers in self))


class Collectives:
    """MPI collectives, staged in host memory. A backend may override them with faster ones.

    Each works in place on a contiguous 1-D array. The caller has checked that all ranks make the
    same call.

    Args:
        backend: The backend that owns the arrays.
        communicator: An mpi4py communicator.
    """

    def __init__(self, backend: HostTransferBackend, communicator: Any) -> None:
        self.backend, self.communicator = backend, communicator

    def sum(self, array: Array) -> None:
        """All-reduce `array` by summation, in place.

        Args:
            array: An array of float32, float64, int32 or int64.
        """
        from mpi4py import MPI

        with self._stage_on_host(array) as values:
            for chunk in _split_into_chunks(values):
                self.communicator.Allreduce(MPI.IN_PLACE, chunk)

    def broadcast(self, array: Array, root: int) -> None:
        """Overwrite `array` on every rank with that of `root`.

        Args:
            array: The array to send or overwrite.
            root: The source rank.
        """
        with self._stage_on_host(array) as values:
            for chunk in _split_into_chunks(values.view(np.uint8)):
                self.communicator.Bcast(chunk, root)

    def all_to_all(
        self, array: Array, receive_offset: int, send_ranges: RankRanges, receive_ranges: RankRanges
    ) -> None:
        """Send a range of `array` to each rank, and receive a range from each.

        Args:
            array: The send buffer, followed by the receive buffer.
            receive_offset: The index at which the receive buffer starts.
            send_ranges: Each rank's range in `array[:receive_offset]`.
            receive_ranges: Each rank's range in `array[receive_offset:]`.
        """
        with self._stage_on_host(array) as values:
            # Copy an empty buffer, because MPI rejects two buffers with the same address.
            buffers = (
                buffer if buffer.size else buffer.copy()
                for buffer in np.split(values, [receive_offset])
            )
            send_buffer, receive_buffer = (buffer.view(np.uint8) for buffer in buffers)
            with (
                _make_buffer_spec(
                    send_buffer, send_ranges.to_byte_ranges(values.itemsize)
                ) as send_spec,
                _make_buffer_spec(
                    receive_buffer, receive_ranges.to_byte_ranges(values.itemsize)
                ) as receive_spec,
            ):
                self.communicator.Alltoallw(send_spec, receive_spec)

    @contextmanager
    def _stage_on_host(self, array: Array) -> Iterator[NDArray[Any]]:
        values = self.backend.to_host(array)
        yield values
        if values is not array:
            self.backend.call(self.backend.set_item, array, ..., self.backend.from_host(values))


def _split_into_chunks(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    length = _MAX_CHUNK_BYTES // values.itemsize
    return (values[start : start + length] for start in range(0, len(values), length))


@contextmanager
def _make_buffer_spec(buffer: NDArray[Any], byte_ranges: RankRanges) -> Iterator[list[Any]]:
    """Yield an `Alltoallw` buffer specification with one derived datatype for each range.

    Offsets inside a datatype are 64-bit, unlike the displacements of `Alltoallv`.
    """
    from mpi4py import MPI

    with ExitStack() as stack:
        datatypes = []
        for count, start in zip(*byte_ranges, strict=True):
            offsets = range(start, start + count, _MAX_CHUNK_BYTES)
            lengths = [min(_MAX_CHUNK_BYTES, start + count - offset) for offset in offsets]
            datatypes.append(MPI.BYTE.Create_hindexed(lengths, offsets).Commit())
            stack.callback(datatypes[-1].Free)
        counts = [int(count > 0) for count in byte_ranges.counts]
        yield [buffer, counts, [0] * len(counts), datatypes]
