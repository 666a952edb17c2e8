"""The op that runs collective communication between processes."""

from __future__ import annotations

from collections.abc import Callable

from anygrad.backend import Array
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor

_collective = Op("exchange", lambda xp, x, *, collective_op: xp.exchange(x, collective_op))


def run_collective(tensor: Tensor, collective_op: Callable[[Array], object]) -> Tensor:
    """Run `collective_op` in place on a contiguous copy of `tensor`, and return the copy.

    The result has no gradient. Other ranks block on each collective, so a compiled function runs
    each one exactly once and in program order, even if its result is unused. Equal collective ops
    must have equal reprs.
    """
    return _collective(tensor, collective_op=collective_op)
