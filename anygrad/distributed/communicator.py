"""A process group's communicator, which checks that the ranks' calls match before a transfer."""

from __future__ import annotations

import zlib
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Backend
from anygrad.backend.collectives import Collectives
from anygrad.core.rank_state import rank_state
from anygrad.distributed.errors import DistError
from anygrad.distributed.mpi_runtime import format_ranks, get_runtime

INTERRUPT_CALL = "stop after KeyboardInterrupt"


class RemoteInterrupt(KeyboardInterrupt):
    """Raised on every rank, in the same collective call, after one rank was interrupted."""


class GroupCommunicator:
    """The MPI communicator of a group. `ranks` are global; a root or a peer is a group rank."""

    def __init__(self, communicator: Any, ranks: tuple[int, ...], key: int, via_host: bool) -> None:
        from mpi4py.util import pkl5

        # Unlike `MPI.Intracomm`, `pkl5.Intracomm` can send pickles of 2 GiB or more.
        self.communicator: Any = pkl5.Intracomm(communicator)
        self.via_host = via_host
        self._ranks, self._key = ranks, key
        self._collectives: dict[Backend, Collectives] = {}

    def check_collective_matches(self, call: str) -> None:
        """Wait for every rank's next call, and raise on all ranks unless each equals `call`."""
        if rank_state["world_size"] == 1 < len(self._ranks):
            raise DistError(
                f"cannot {call} while this rank works alone (inside alone() or a sweep trial); "
                "remove DistributedDataParallel and collectives from that code"
            )
        max_hashes = np.empty(2, np.int64)
        request = self.communicator.Iallreduce(_hash_call(call), max_hashes, get_runtime().mpi.MAX)
        get_runtime().wait_for_request(request, call, self._key, self._ranks)
        if max_hashes[0] != -max_hashes[1]:
            ranks_by_call = defaultdict(list)
            for rank, other_call in zip(
                self._ranks, self.communicator.allgather(call), strict=True
            ):
                ranks_by_call[other_call].append(rank)
            if INTERRUPT_CALL in ranks_by_call:
                raise RemoteInterrupt
            lines = "".join(
                f"\n  {format_ranks(ranks)}: {other_call}"
                for other_call, ranks in ranks_by_call.items()
            )
            raise DistError(f"every rank must make the same calls in the same order, got{lines}")

    def get_collectives(self, backend: Backend) -> Collectives:
        if backend not in self._collectives:
            self._collectives[backend] = (
                Collectives(backend, self.communicator)
                if self.via_host
                else backend.collectives(self.communicator)
            )
        return self._collectives[backend]

    def send_message(self, message: Any, peer: int, tag: int) -> None:
        runtime, route = get_runtime(), self._get_route_key(self.communicator.rank, peer, tag)
        runtime.call_counts[route] += 1
        count, rank = runtime.call_counts[route], self._ranks[peer]
        request = self.communicator.isend(message, peer, tag)
        runtime.wait_until(
            lambda: request.test()[0],
            f"send to rank {rank}",
            lambda: [rank] if runtime.has_exited_before(rank, route, count) else [],
        )

    def receive_message(self, peer: int | None, tag: int) -> tuple[Any, int]:
        """Return a message from `peer` (any rank if None) and the sender's group rank."""
        runtime, group_rank, status = (
            get_runtime(),
            self.communicator.rank,
            get_runtime().mpi.Status(),
        )
        peers = (
            [peer] if peer is not None else [i for i in range(len(self._ranks)) if i != group_rank]
        )
        routes = {self._ranks[i]: self._get_route_key(i, group_rank, tag) for i in peers}

        def find_exited_ranks() -> list[int]:
            has_exited = (
                runtime.has_exited_before(rank, route, runtime.call_counts[route] + 1)
                for rank, route in routes.items()
            )
            return list(routes) if all(has_exited) else []

        source = runtime.mpi.ANY_SOURCE if peer is None else peer
        message = runtime.wait_until(
            lambda: self.communicator.improbe(source, tag, status),
            f"receive from {format_ranks(list(routes))} with tag {tag}",
            find_exited_ranks,
        )
        runtime.call_counts[self._get_route_key(status.source, group_rank, tag)] += 1
        return message.recv(), status.source

    def _get_route_key(self, sender: int, receiver: int, tag: int) -> tuple[int, ...]:
        return self._key, sender, receiver, tag


@lru_cache(maxsize=1024)
def _hash_call(call: str) -> NDArray[np.int64]:
    """Return `[hash, -hash]`, so that one MAX all-reduce gives the maximum and the minimum."""
    call_hash = zlib.crc32(call.encode())
    return np.array([call_hash, -call_hash], np.int64)
