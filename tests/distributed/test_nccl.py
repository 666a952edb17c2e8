"""Tests of the NCCL calls against a mock that uses host memory and one thread per rank."""

import ctypes
import queue
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from anygrad.backend import BackendUnavailableError, Device
from anygrad.backend.collectives import RankRanges

pytestmark = pytest.mark.backends("numpy")

WORLD_SIZE, STREAM, UNIQUE_ID = 3, 77, bytes(range(128))
DTYPE_CODES = {"uint8": 1, "int32": 2, "int64": 4, "float32": 7, "float64": 8}  # ncclDataType_t
thread_state = threading.local()


def view_memory(address, count, code):
    dtype = np.dtype(next(name for name in DTYPE_CODES if DTYPE_CODES[name] == code))
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)


def make_mock_gpu_array(values):
    attributes = {name: getattr(values, name) for name in ("size", "nbytes", "itemsize", "dtype")}
    return SimpleNamespace(data=SimpleNamespace(ptr=values.ctypes.data), **attributes)


class MockMpiCommunicator:
    size = WORLD_SIZE

    def __init__(self):
        self.queues = {route: queue.Queue() for route in np.ndindex(WORLD_SIZE, WORLD_SIZE)}
        self._slots, self._barrier = [None] * WORLD_SIZE, threading.Barrier(WORLD_SIZE, timeout=20)

    @property
    def rank(self):
        return thread_state.rank

    def allgather(self, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        gathered = list(self._slots)
        self._barrier.wait()
        return gathered

    def bcast(self, value):
        return self.allgather(value)[0]


class NcclCommunicator:
    """A mock with the method names and parameters of CuPy's class."""

    def __init__(self, ndev, commId, rank):
        assert (ndev, commId, rank) == (
            WORLD_SIZE,
            UNIQUE_ID,
            thread_state.rank,
        ) and thread_state.is_device_current

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert (op, stream) == (0, STREAM)
        rank_arrays = thread_state.mpi.allgather(view_memory(sendbuf, count, datatype).copy())
        view_memory(recvbuf, count, datatype)[:] = sum(rank_arrays)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        assert stream == STREAM
        rank_arrays = thread_state.mpi.allgather(view_memory(sendbuff, count, datatype).copy())
        view_memory(recvbuff, count, datatype)[:] = rank_arrays[root]

    def send(self, sendbuf, count, datatype, peer, stream):
        assert stream == STREAM and thread_state.pending_receives is not None
        thread_state.mpi.queues[thread_state.rank, peer].put(
            view_memory(sendbuf, count, datatype).copy()
        )

    def recv(self, recvbuf, count, datatype, peer, stream):
        assert stream == STREAM
        thread_state.pending_receives.append((peer, view_memory(recvbuf, count, datatype)))


def end_group():
    for peer, target in thread_state.pending_receives:
        target[:] = thread_state.mpi.queues[peer, thread_state.rank].get(timeout=20)
    thread_state.pending_receives = None


def call_on_gpu(function, *args):
    thread_state.is_device_current = True
    try:
        return function(*args)
    finally:
        thread_state.is_device_current = False


@pytest.fixture
def run_on_each_rank(monkeypatch):
    nccl = SimpleNamespace(
        NcclCommunicator=NcclCommunicator,
        get_unique_id=lambda: UNIQUE_ID if thread_state.rank == 0 else None,
        groupStart=lambda: setattr(thread_state, "pending_receives", []),
        groupEnd=end_group,
        NCCL_SUM=0,
        **{f"NCCL_{name.upper()}": code for name, code in DTYPE_CODES.items()},
    )
    cuda = SimpleNamespace(
        nccl=nccl,
        Device=lambda index: SimpleNamespace(pci_bus_id=f"0000:0{index}:00.0"),
        get_current_stream=lambda: SimpleNamespace(
            ptr=STREAM if thread_state.is_device_current else 0
        ),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    monkeypatch.setitem(sys.modules, "cupy.cuda", cuda)
    source = Path(__file__).parents[2] / "backends" / "anygrad_cupy" / "nccl.py"
    collectives_class, mpi = runpy.run_path(str(source))["NcclCollectives"], MockMpiCommunicator()

    def run_all_ranks(run_collectives, gpus=range(WORLD_SIZE), is_installed=True):
        def run_rank(rank):
            thread_state.rank, thread_state.mpi = rank, mpi
            backend = SimpleNamespace(device=Device("cuda", gpus[rank]), call=call_on_gpu)
            return run_collectives(collectives_class(backend, mpi), rank)

        nccl.available = is_installed
        with ThreadPoolExecutor(WORLD_SIZE) as pool:
            return list(pool.map(run_rank, range(WORLD_SIZE)))

    return run_all_ranks


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_sum_and_broadcast_update_every_rank(run_on_each_rank, dtype):
    def run_collectives(collectives, rank):
        total, copy = np.full((2, 2), [rank, -1], dtype)
        collectives.sum(make_mock_gpu_array(total))
        collectives.broadcast(make_mock_gpu_array(copy), 2)
        return total.tolist(), copy.tolist()

    assert run_on_each_rank(run_collectives) == [([3, -3], [2, -1])] * WORLD_SIZE


def test_all_to_all_transfers_uneven_spans(run_on_each_rank):
    def run_collectives(collectives, rank):
        values = np.array([10 * rank + i for i in range(3)] + [-1] * 3 * rank, np.int16)
        send_spans, receive_spans = (
            RankRanges((0, 1, 2), (0, 0, 1)),
            RankRanges((rank,) * 3, (0, rank, 2 * rank)),
        )
        collectives.all_to_all(make_mock_gpu_array(values), 3, send_spans, receive_spans)
        return values[3:].tolist()

    assert run_on_each_rank(run_collectives) == [[], [0, 10, 20], [1, 2, 11, 12, 21, 22]]


def test_shared_gpu_or_missing_nccl_raises(run_on_each_rank):
    with pytest.raises(BackendUnavailableError, match="two ranks share one"):
        run_on_each_rank(print, gpus=[0, 1, 0])
    with pytest.raises(BackendUnavailableError, match="NCCL is missing"):
        run_on_each_rank(print, is_installed=False)
