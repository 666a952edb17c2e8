"""GPU-to-GPU collectives. They are enqueued on the current stream and do not synchronize."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import nccl

from anygrad.backend import Array, Backend, BackendUnavailableError
from anygrad.backend.collectives import Collectives, RankRanges

_MPI_FALLBACK_HINT = "or pass backend='mpi' to init_process_group to use host memory"


class NcclCollectives(Collectives):
    """NCCL collectives among the ranks of an MPI communicator, which is used only for setup."""

    def __init__(self, backend: Backend, communicator: Any) -> None:
        super().__init__(backend, communicator)
        gpu_id = socket.gethostname(), cupy.cuda.Device(backend.device.index).pci_bus_id
        # All ranks must raise if any rank fails, or NCCL initialization would deadlock.
        gpu_ids, has_nccl = zip(*communicator.allgather((gpu_id, nccl.available)), strict=True)
        if not all(has_nccl):
            raise BackendUnavailableError(
                f"NCCL is missing on rank {has_nccl.index(False)}; install nvidia-nccl-cu12 or "
                f"nvidia-nccl-cu13, {_MPI_FALLBACK_HINT}"
            )
        if len(set(gpu_ids)) < len(gpu_ids):
            raise BackendUnavailableError(
                "NCCL requires one GPU per rank, but two ranks share one "
                f"({len(gpu_ids)} ranks, {len(set(gpu_ids))} GPUs); put each rank's tensors "
                f"on f'cuda:{{distributed.get_node_local_rank()}}', {_MPI_FALLBACK_HINT}"
            )
        unique_id = communicator.bcast(nccl.get_unique_id() if communicator.rank == 0 else None)
        self._nccl = backend.call(
            nccl.NcclCommunicator, communicator.size, unique_id, communicator.rank
        )

    def sum(self, array: Array) -> None:
        dtype, address = getattr(nccl, f"NCCL_{array.dtype.name.upper()}"), array.data.ptr
        self._enqueue_call(self._nccl.allReduce, address, address, array.size, dtype, nccl.NCCL_SUM)

    def broadcast(self, array: Array, root: int) -> None:
        address = array.data.ptr
        self._enqueue_call(
            self._nccl.broadcast, address, address, array.nbytes, nccl.NCCL_UINT8, root
        )

    def all_to_all(
        self, array: Array, receive_offset: int, send_ranges: RankRanges, receive_ranges: RankRanges
    ) -> None:
        send_address, itemsize = array.data.ptr, array.itemsize
        transfers = (
            (self._nccl.send, send_address, send_ranges),
            (self._nccl.recv, send_address + receive_offset * itemsize, receive_ranges),
        )
        nccl.groupStart()
        try:
            for method, base_address, ranges in transfers:
                byte_ranges = zip(*ranges.to_byte_ranges(itemsize), strict=True)
                for peer, (byte_count, start) in enumerate(byte_ranges):
                    if byte_count:
                        self._enqueue_call(
                            method, base_address + start, byte_count, nccl.NCCL_UINT8, peer
                        )
        finally:
            self.backend.call(nccl.groupEnd)

    def _enqueue_call(self, method: Callable[..., None], *args: int) -> None:
        self.backend.call(lambda: method(*args, cupy.cuda.get_current_stream().ptr))
