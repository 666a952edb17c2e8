"""Out-of-place collective primitives. Each is one graph node when compiled, and has no gradient.

`call` describes the user's call, and must be equal on all ranks.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from anygrad import ops
from anygrad.backend import Array, Backend, Shape, dtypes
from anygrad.backend.collectives import RankRanges
from anygrad.core.context import disable_tracing
from anygrad.core.tensor import Tensor
from anygrad.distributed.errors import DistError
from anygrad.distributed.process_group import ProcessGroup
from anygrad.ops.collective import run_collective


@dataclass(frozen=True)
class CollectiveOp:
    """A collective's action: check that `call` matches on all ranks, then `transfer_array`."""

    group: ProcessGroup
    call: str
    backend: Backend

    def __call__(self, array: Array) -> None:
        with disable_tracing():
            self.group.get_communicator().check_collective_matches(self.call)
            self.transfer_array(array)

    def transfer_array(self, array: Array) -> None:
        pass


@dataclass(frozen=True)
class _AllReduceSum(CollectiveOp):
    def transfer_array(self, array: Array) -> None:
        self.group.get_communicator().get_collectives(self.backend).sum(array)


@dataclass(frozen=True)
class _Broadcast(CollectiveOp):
    root: int

    def transfer_array(self, array: Array) -> None:
        self.group.get_communicator().get_collectives(self.backend).broadcast(array, self.root)


@dataclass(frozen=True)
class _AllToAll(CollectiveOp):
    receive_offset: int
    send_spans: RankRanges
    receive_spans: RankRanges

    def transfer_array(self, array: Array) -> None:
        communicator = self.group.get_communicator()
        # The counts differ between ranks, so `check_collective_matches` cannot validate them.
        counts = communicator.communicator.allgather(
            (self.send_spans.counts, self.receive_spans.counts)
        )
        for (i, sender), (j, receiver) in itertools.product(enumerate(self.group.ranks), repeat=2):
            if counts[i][0][j] != counts[j][1][i]:
                raise DistError(
                    f"cannot {self.call}: rank {sender} sends {counts[i][0][j]} elements to "
                    f"rank {receiver}, which expects {counts[j][1][i]}"
                )
        communicator.get_collectives(self.backend).all_to_all(
            array, self.receive_offset, self.send_spans, self.receive_spans
        )


def format_tensor_spec(tensor: Tensor, shape: Shape | None = None) -> str:
    sizes = list(tensor._shape if shape is None else shape)
    return f"{tensor.dtype.name}{sizes} on {tensor.device.type}"


def _flatten_tensor(x: Tensor) -> Tensor:
    """Return a 1-D `x` itself: a compiled collective is in place on `cat`, but copies a view."""
    return x if x.ndim == 1 else x.reshape(-1)


def all_reduce_sum(x: Tensor, group: ProcessGroup, call: str) -> Tensor:
    """Return the sum over the ranks, in a dtype of at least 32 bits."""
    accumulator_dtype = dtypes.promote_types(
        x.dtype, dtypes.float32 if x.is_floating_point() else dtypes.int32
    )
    return run_collective(
        _flatten_tensor(x).to(accumulator_dtype), _AllReduceSum(group, call, x.backend)
    ).reshape(x._shape)


def broadcast_tensor(x: Tensor, root: int, group: ProcessGroup, call: str) -> Tensor:
    return run_collective(_flatten_tensor(x), _Broadcast(group, call, x.backend, root)).reshape(
        x._shape
    )


def all_to_all(
    x: Tensor, send_spans: RankRanges, receive_counts: Sequence[int], group: ProcessGroup, call: str
) -> Tensor:
    """Send each rank its span of `x`, and return the received elements in rank order."""
    buffer = ops.cat([x.reshape(-1), x.new_zeros(sum(receive_counts))])
    op = _AllToAll(
        group, call, x.backend, x.numel(), send_spans, make_contiguous_spans(receive_counts)
    )
    return run_collective(buffer, op)[x.numel() :]


def make_contiguous_spans(counts: Sequence[int]) -> RankRanges:
    return RankRanges(tuple(counts), tuple(itertools.accumulate(counts[:-1], initial=0)))


def gather_tensors(x: Tensor, group: ProcessGroup, call: str, root: int | None = None) -> Tensor:
    """Stack the ranks' tensors on dimension 0. With a `root`, other ranks get 0 rows."""
    world_size, count = group.size(), x.numel()
    send_spans = RankRanges(
        tuple(count if root in (None, i) else 0 for i in range(world_size)), (0,) * world_size
    )
    row_count = world_size if root in (None, group.rank()) else 0
    return all_to_all(x, send_spans, [count if row_count else 0] * world_size, group, call).reshape(
        row_count, *x._shape
    )
