"""Coordination of ranks that run one program: argument checks, shared results and interrupts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from anygrad.core.rank_state import rank_state
from anygrad.distributed.communicator import INTERRUPT_CALL, RemoteInterrupt
from anygrad.distributed.errors import DistError
from anygrad.distributed.mpi_runtime import get_runtime
from anygrad.distributed.object_collectives import all_gather_values, broadcast_from_rank_zero
from anygrad.distributed.process_group import ProcessGroup, resolve_group

T = TypeVar("T")

_MAX_DIFFERENCES_SHOWN = 5


@contextmanager
def alone() -> Iterator[None]:
    """Return a context manager that makes this rank behave as a single process.

    Inside it, `fit`, `sweep` and dropout do not involve other ranks, and collectives on a group of
    several ranks raise `DistError`.
    """
    previous_state = dict(rank_state)
    rank_state.update(rank=0, world_size=min(previous_state["world_size"], 1))
    try:
        yield
    finally:
        rank_state.update(previous_state)


@dataclass(frozen=True)
class GroupCoordinator:
    """The ranks that cooperate on a task. Each `call` names the operation in error messages."""

    group: ProcessGroup

    @classmethod
    def get_active(cls, group: ProcessGroup | None = None) -> GroupCoordinator | None:
        """Return a coordinator for `group`, or None with a single rank or inside `alone()`."""
        if rank_state["world_size"] < 2 or resolve_group(group).size() < 2:
            return None
        return cls(resolve_group(group))

    @property
    def rank(self) -> int:
        return self.group.rank()

    @property
    def world_size(self) -> int:
        return self.group.size()

    def all_gather_object(self, value: T, call: str) -> list[T]:
        return all_gather_values(value, self.group, call)

    def run_on_rank_zero(self, function: Callable[[], T], call: str) -> T:
        """Call `function` on rank 0, and broadcast its result, `OSError` or `ValueError`."""
        result: Any = None
        if not self.rank:
            try:
                result = function()
            except (OSError, ValueError) as error:
                broadcast_from_rank_zero(error, self.group, call)
                raise
        if isinstance(result := broadcast_from_rank_zero(result, self.group, call), Exception):
            raise result
        return result

    def require_same_values(self, values: Mapping[str, str], requirement: str, call: str) -> None:
        """Raise `DistError` on every rank, with `requirement`, unless `values` match in order."""
        (root_rank, root_values), *other_ranks = zip(
            self.group.ranks, self.all_gather_object(values, call), strict=True
        )
        for rank, rank_values in other_ranks:
            names = [
                name
                for name in {**root_values, **rank_values}
                if root_values.get(name) != rank_values.get(name)
            ]
            differences = [
                f"{name} is {root_values.get(name, 'absent')} on rank {root_rank}, "
                f"but {rank_values.get(name, 'absent')} on rank {rank}"
                for name in names[:_MAX_DIFFERENCES_SHOWN]
            ]
            if not differences:  # The items are equal, but their order may differ.
                for expected, actual in zip(root_values, rank_values, strict=True):
                    if expected != actual:
                        differences.append(
                            f"rank {root_rank} has {expected} where rank {rank} has {actual}"
                        )
                        break
            if differences:
                raise DistError(f"{requirement}: {'; '.join(differences)}")

    @contextmanager
    def disable_timeout(self) -> Iterator[None]:
        """Disable the timeout inside the block. The exit of another rank still ends a wait."""
        timeout, get_runtime().timeout = get_runtime().timeout, math.inf
        try:
            yield
        finally:
            get_runtime().timeout = timeout

    def propagate_interrupt(self, interrupt: KeyboardInterrupt) -> None:
        """For a local `interrupt`, make the other ranks' next call raise `RemoteInterrupt`."""
        if not isinstance(interrupt, RemoteInterrupt):
            with suppress(RemoteInterrupt):
                self.group.get_communicator().check_collective_matches(INTERRUPT_CALL)
