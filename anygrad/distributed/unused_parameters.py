"""Detection of parameters with a gradient on any rank. The others keep `grad=None`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from anygrad import ops
from anygrad.backend import Array, Backend
from anygrad.core.context import disable_tracing
from anygrad.distributed.errors import DistError
from anygrad.distributed.mpi_runtime import get_runtime
from anygrad.distributed.process_group import ProcessGroup
from anygrad.ops.collective import run_collective


@dataclass
class _UsedParameterCheck:
    """Repeats the all-reduce on each compiled call, and checks it against the traced result."""

    group: ProcessGroup
    call: str
    names: tuple[str, ...]
    locally_used: tuple[bool, ...]
    globally_used: tuple[bool, ...] = field(init=False)
    is_first_call: bool = field(default=True, repr=False, compare=False)

    def all_reduce_flags(self) -> tuple[bool, ...]:
        with disable_tracing():
            communicator, flags = (
                self.group.get_communicator(),
                np.array(self.locally_used, np.bool_),
            )
            communicator.check_collective_matches(self.call)
            communicator.communicator.Allreduce(
                get_runtime().mpi.IN_PLACE, flags, get_runtime().mpi.LOR
            )
        return tuple(flags.tolist())

    def __call__(self, array: Array) -> None:
        if self.is_first_call:  # `find_used_parameters` has just run the all-reduce.
            self.is_first_call = False
        elif (globally_used := self.all_reduce_flags()) != self.globally_used:
            changed_names = [
                name
                for name, actual, expected in zip(
                    self.names, globally_used, self.globally_used, strict=True
                )
                if actual != expected
            ]
            raise DistError(
                f"a compiled step computes no gradient for {changed_names} on this rank, and "
                "their use on other ranks varies between steps; pass find_unused_parameters=True, "
                "and remove static_graph and fullgraph"
            )


def find_used_parameters(
    names: Sequence[str],
    locally_used: Sequence[bool],
    group: ProcessGroup,
    call: str,
    backend: Backend,
) -> tuple[bool, ...]:
    check = _UsedParameterCheck(group, call, tuple(names), tuple(locally_used))
    check.globally_used = check.all_reduce_flags()
    run_collective(ops.zeros(1, device=backend), check)
    return check.globally_used
