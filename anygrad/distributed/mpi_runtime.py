"""MPI initialization, and waits that detect timeouts and exited ranks."""

from __future__ import annotations

import atexit
import faulthandler
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import Any

from anygrad.distributed.errors import DistError, install_abort_hooks
from anygrad.distributed.launchers import check_world_size, has_peer_processes

_SPIN_SECONDS = 1e-3
_MAX_SLEEP_SECONDS = 5e-3
_MIN_STARTUP_TIMEOUT_SECONDS = 10


class MpiRuntime:
    """The process's MPI state. On exit, a rank sends its `call_counts` to all ranks.

    A rank that waits for a later call from that rank can then raise instead of hanging.
    """

    def __init__(self, mpi: Any) -> None:
        self.mpi, self._exit_communicator = mpi, mpi.COMM_WORLD.Dup()
        self.rank: int = self._exit_communicator.rank
        self.size: int = self._exit_communicator.size
        self.timeout = 0.0
        self.call_counts: Counter[Hashable] = Counter()
        self._exited_call_counts: dict[int, Counter[Hashable]] = {}
        if self.size > 1:
            install_abort_hooks()
            atexit.register(self._on_exit)

    def wait_until(
        self, poll: Callable[[], Any], call: str, find_exited_ranks: Callable[[], Iterable[int]]
    ) -> Any:
        """Return the first truthy result of `poll`.

        Raise `DistError` on timeout, or if `find_exited_ranks` returns a rank that the wait needs.
        """
        start_time = time.monotonic()
        while not (result := poll()):
            if (elapsed_seconds := time.monotonic() - start_time) < _SPIN_SECONDS:
                continue
            self._read_exit_messages()
            if exited_ranks := list(find_exited_ranks()):
                raise DistError(
                    f"rank {self.rank} is waiting to {call}, but {format_ranks(exited_ranks)} "
                    "exited first; every rank must make the same calls and run the same number "
                    "of steps"
                )
            if elapsed_seconds > self.timeout:
                raise DistError(
                    f"rank {self.rank} timed out after {self.timeout:g} s waiting to {call}; "
                    "if the other ranks are slow, pass a larger timeout to init_process_group"
                )
            time.sleep(min(elapsed_seconds / 100, _MAX_SLEEP_SECONDS))
        return result

    def wait_for_request(
        self, request: Any, call: str, key: Hashable, ranks: Iterable[int]
    ) -> None:
        """Increment `call_counts[key]`, and wait for the MPI `request` of that collective."""
        self.call_counts[key] += 1
        count = self.call_counts[key]
        self.wait_until(
            request.Test,
            call,
            lambda: (rank for rank in ranks if self.has_exited_before(rank, key, count)),
        )

    def has_exited_before(self, rank: int, key: Hashable, count: int) -> bool:
        """Return whether `rank` exited with fewer than `count` calls under `key`."""
        return rank in self._exited_call_counts and self._exited_call_counts[rank][key] < count

    def _read_exit_messages(self) -> None:
        while message := self._exit_communicator.improbe():
            rank, call_counts = message.recv()
            self._exited_call_counts[rank] = call_counts

    def _on_exit(self) -> None:
        if self.mpi.Is_finalized():
            return
        requests = [
            self._exit_communicator.isend((self.rank, self.call_counts), rank)
            for rank in range(self.size)
        ]
        # MPI_Finalize also waits for the other ranks, but it busy-waits.
        while len(self._exited_call_counts) < self.size:
            self._read_exit_messages()
            time.sleep(_MAX_SLEEP_SECONDS)
        self.mpi.Request.waitall(requests)


def start_runtime(timeout: float) -> MpiRuntime:
    """Initialize MPI if necessary, and set the `timeout` of later waits, in seconds."""
    # MPI_Init blocks with the GIL held until every rank calls it, so use faulthandler's watchdog.
    has_peers = has_peer_processes()
    if has_peers:
        faulthandler.dump_traceback_later(
            max(timeout, _MIN_STARTUP_TIMEOUT_SECONDS), file=2, exit=True
        )
    try:
        get_runtime().timeout = timeout
    finally:
        if has_peers:
            faulthandler.cancel_dump_traceback_later()
    return get_runtime()


@cache
def get_runtime() -> MpiRuntime:
    """Return the singleton runtime. It outlives process groups, because MPI initializes once."""
    try:
        import threadpoolctl  # noqa: F401
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises the latter without a library.
        library = "impi-rt" if sys.platform == "win32" else "mpich"
        raise ImportError(
            "distributed training needs mpi4py, threadpoolctl and an MPI library: "
            f"pip install mpi4py threadpoolctl {library}"
        ) from error
    check_world_size(MPI.COMM_WORLD.size)
    return MpiRuntime(MPI)


def format_ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
