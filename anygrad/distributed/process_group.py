"""Initialization, creation and queries of process groups."""

from __future__ import annotations

import itertools
import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, ClassVar

from anygrad import cuda
from anygrad.backend import DeviceLike
from anygrad.core.context import abort_trace
from anygrad.core.rank_state import rank_state
from anygrad.distributed.communicator import GroupCommunicator
from anygrad.distributed.mpi_runtime import get_runtime, start_runtime
from anygrad.distributed.resources import assign_gpu, partition_cpu_cores

__all__ = [
    "ProcessGroup", "group", "is_available", "is_initialized", "init_process_group",
    "destroy_process_group", "new_group", "get_rank", "get_world_size", "get_node_local_rank",
    "get_backend", "get_process_group_ranks",
]  # fmt: skip

_DEFAULT_TIMEOUT = timedelta(minutes=30)
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")

# Stored outside `ProcessGroup`, where `compile` would treat the call counters as mutated state.
_communicators: dict[int, GroupCommunicator] = {}
_group_key_counter = itertools.count()


@dataclass(frozen=True)
class ProcessGroup:
    """A subset of the ranks. Create one with `new_group`.

    Attributes:
        ranks: The global ranks of the members, in ascending order.
    """

    key: int
    ranks: tuple[int, ...]
    backend: str

    def rank(self) -> int:
        """Return this process's group rank, or -1 if it is not a member."""
        return self.ranks.index(get_runtime().rank) if get_runtime().rank in self.ranks else -1

    def size(self) -> int:
        """Return the number of ranks in the group."""
        return len(self.ranks)

    def get_group_rank(self, rank: int) -> int:
        """Convert a global rank to a group rank.

        Args:
            rank: A global rank.

        Returns:
            The index of `rank` in `ranks`.

        Raises:
            ValueError: If `rank` is not a member.
        """
        if rank not in self.ranks:
            raise ValueError(f"rank {rank} is not in this group, whose ranks are {self.ranks}")
        return self.ranks.index(rank)

    def get_communicator(self) -> GroupCommunicator:
        """Return the group's communicator, which the collectives use.

        Raises:
            ValueError: If the group was destroyed, or this rank is not a member.
        """
        if self.key not in _communicators:
            raise ValueError("this process group has been destroyed, or this rank is not in it")
        return _communicators[self.key]


class group:
    """The namespace of `group.WORLD`: the group of all ranks, or None before initialization."""

    WORLD: ClassVar[ProcessGroup | None] = None


_Groups = group  # For functions whose `group` parameter shadows the class.


def resolve_group(group: ProcessGroup | None) -> ProcessGroup:
    if _Groups.WORLD is None:
        raise ValueError(
            "the default process group is not initialized; "
            "call distributed.init_process_group() first"
        )
    if not isinstance(group, ProcessGroup | None):
        raise TypeError(
            f"group must be a ProcessGroup from new_group() or None, got {type(group).__name__}"
        )
    return group or _Groups.WORLD


def is_available() -> bool:
    """Return whether mpi4py is installed."""
    return find_spec("mpi4py") is not None


def is_initialized() -> bool:
    """Return whether the default process group is initialized and not yet destroyed."""
    return bool(rank_state["world_size"])


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: None = None,
    *,
    device_id: DeviceLike = None,
) -> None:
    """Create the default group from the processes that `mpiexec` started.

    A script that runs without a launcher is a group of one rank.

    Args:
        backend: `"nccl"`, `"mpi"`, `"gloo"` or None. GPU tensors use NCCL, except that `"mpi"` and
            `"gloo"` send them through host memory.
        init_method: None or `"env://"`.
        timeout: The limit on each wait for another rank. Defaults to 30 minutes.
        world_size: If given, it must equal the launcher's process count.
        rank: If given, it must equal the rank that the launcher assigned.
        store: Must be None.
        device_id: This rank's GPU. Defaults to the local rank modulo the GPU count.

    Raises:
        ValueError: If the group is already initialized, or an argument is invalid.
        ImportError: If mpi4py, threadpoolctl or an MPI library is missing.
        RuntimeError: If `backend` is `"nccl"` and there is no GPU.
        DistError: If MPI did not connect the launched processes, or the wait times out.
    """
    if is_initialized():
        raise ValueError(
            "the default process group is already initialized; call destroy_process_group() first"
        )
    if store is not None or init_method not in (None, "env://"):
        raise ValueError(
            f"init_method={init_method!r} with store={store!r} is not supported, because mpiexec "
            "connects the ranks; remove both arguments"
        )
    timeout = _DEFAULT_TIMEOUT if timeout is None else timeout
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise ValueError(f"timeout must be a positive datetime.timedelta, got {timeout!r}")
    backend, runtime = _validate_backend(backend), start_runtime(timeout.total_seconds())
    if world_size not in (-1, runtime.size) or rank not in (-1, runtime.rank):
        raise ValueError(
            f"got rank={rank} and world_size={world_size}, but this is rank {runtime.rank} of "
            f"{runtime.size}; remove both, and start the ranks with `mpiexec -n N python ...`"
        )
    communicator, request = runtime.mpi.COMM_WORLD.Idup()
    runtime.wait_for_request(request, "initialize the process group", "start", range(runtime.size))
    node_communicator = communicator.Split_type(runtime.mpi.COMM_TYPE_SHARED, runtime.rank)
    partition_cpu_cores(node_communicator)
    assign_gpu(node_communicator.rank, device_id)
    variable_values = (runtime.rank, runtime.size, node_communicator.rank, node_communicator.size)
    os.environ.update(zip(_RANK_VARIABLES, map(str, variable_values), strict=True))
    node_communicator.Free()
    group.WORLD = _register_group(communicator, tuple(range(runtime.size)), backend)
    rank_state.update(rank=runtime.rank, world_size=runtime.size)


def _validate_backend(backend: str | None) -> str:
    if backend is None or backend == "cpu:gloo,cuda:nccl":
        return "auto"
    if (name := str(backend).lower()) not in ("mpi", "gloo", "nccl"):
        raise ValueError(f"backend must be 'mpi', 'gloo', 'nccl' or None, got {backend!r}")
    if name == "nccl" and not cuda.is_available():
        raise RuntimeError(
            "backend='nccl' requires a CUDA device; pass backend=None to use the CPU"
        )
    return name


def _register_group(communicator: Any, ranks: tuple[int, ...], backend: str) -> ProcessGroup:
    key = next(_group_key_counter)
    if get_runtime().rank in ranks:
        _communicators[key] = GroupCommunicator(
            communicator, ranks, key, via_host=backend in ("mpi", "gloo")
        )
    return ProcessGroup(key, ranks, backend)


def new_group(ranks: Iterable[int] | None = None, *, backend: str | None = None) -> ProcessGroup:
    """Create a process group. Every rank must call this, including non-members.

    Args:
        ranks: The global ranks of the members. Defaults to all ranks.
        backend: As for `init_process_group`. Defaults to the default group's backend.

    Returns:
        The new group.

    Raises:
        ValueError: If `ranks` is empty, or has duplicate or out-of-range items.
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    abort_trace("creates a process group")
    world = resolve_group(None)
    members = world.ranks if ranks is None else tuple(sorted(map(operator.index, ranks)))
    if not members or len(set(members) & set(world.ranks)) != len(members):
        raise ValueError(
            f"ranks must be one or more distinct ranks from {world.ranks}, got {members}"
        )
    backend = world.backend if backend is None else _validate_backend(backend)
    world.get_communicator().check_collective_matches(
        f"create a group of ranks {members} on backend {backend}"
    )
    color = 0 if get_runtime().rank in members else get_runtime().mpi.UNDEFINED
    return _register_group(
        world.get_communicator().communicator.Split(color, get_runtime().rank), members, backend
    )


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Free a group's communicator. Calling this before exit is optional.

    Args:
        group: The group to destroy. None or `group.WORLD` destroys all groups.

    Raises:
        ValueError: If `init_process_group` has not been called.
    """
    destroys_all = resolve_group(group) is _Groups.WORLD
    keys = (
        list(_communicators) if destroys_all else _communicators.keys() & {resolve_group(group).key}
    )
    for key in keys:
        _communicators.pop(key).communicator.Free()
    if destroys_all:
        _Groups.WORLD = None
        rank_state.update(rank=0, world_size=0)
        for name in _RANK_VARIABLES:
            os.environ.pop(name, None)


def get_rank(group: ProcessGroup | None = None) -> int:
    """Return this process's rank.

    Args:
        group: The process group. Defaults to all ranks.

    Returns:
        The rank within `group`, or -1 if this process is not a member.

    Raises:
        ValueError: If `init_process_group` has not been called.
    """
    return resolve_group(group).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    """Return the number of ranks.

    Args:
        group: The process group. Defaults to all ranks.

    Returns:
        The size of `group`, or -1 if this process is not a member.

    Raises:
        ValueError: If `init_process_group` has not been called.
    """
    return resolve_group(group).size() if get_rank(group) >= 0 else -1


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    """Return this process's rank among the processes on its node.

    Args:
        fallback_rank: The result if the default group is not initialized.

    Returns:
        The local rank, or `fallback_rank`.

    Raises:
        ValueError: If the default group is not initialized and `fallback_rank` is None.
    """
    if fallback_rank is not None and not is_initialized():
        return fallback_rank
    resolve_group(None)
    return int(os.environ["LOCAL_RANK"])


def get_backend(group: ProcessGroup | None = None) -> str:
    """Return the name of a group's backend.

    Args:
        group: The process group. Defaults to all ranks.

    Returns:
        The `backend` that was passed, or by default `"nccl"` with a GPU and `"mpi"` without.

    Raises:
        ValueError: If `init_process_group` has not been called.
    """
    if (name := resolve_group(group).backend) != "auto":
        return name
    return "nccl" if cuda.is_available() else "mpi"


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    """Return the members of a group.

    Args:
        group: The process group, or None for all ranks.

    Returns:
        The global ranks, in ascending order.

    Raises:
        ValueError: If `init_process_group` has not been called.
    """
    return list(resolve_group(group).ranks)
