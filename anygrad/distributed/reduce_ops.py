"""Reduction ops for collectives."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from enum import Enum

from anygrad import ops
from anygrad.core.tensor import Tensor
from anygrad.distributed.functional_collectives import all_reduce_sum, gather_tensors
from anygrad.distributed.process_group import ProcessGroup


class ReduceOp(Enum):
    """The reduction that a collective applies.

    On bool tensors, `SUM` and `MAX` are logical OR, and `PRODUCT` and `MIN` are logical AND. `AVG`
    requires a floating-point dtype; `BAND`, `BOR` and `BXOR` require an integer or bool dtype.
    """

    SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR = range(8)


_BINARY_REDUCERS: dict[ReduceOp, Callable[[Tensor, Tensor], Tensor]] = {
    ReduceOp.PRODUCT: operator.mul,
    ReduceOp.MIN: ops.minimum,
    ReduceOp.MAX: ops.maximum,
    ReduceOp.BAND: operator.and_,
    ReduceOp.BOR: operator.or_,
    ReduceOp.BXOR: operator.xor,
}


def get_reduce_op_name(op: ReduceOp, x: Tensor) -> str:
    """Return the name of `op`, or raise `TypeError` if it does not support the dtype of `x`."""
    if not isinstance(op, ReduceOp):
        raise TypeError(f"op must be a ReduceOp such as ReduceOp.SUM, got {op!r}")
    is_bitwise = op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
    is_unsupported = is_bitwise if x.is_floating_point() else op is ReduceOp.AVG
    if is_unsupported:
        raise TypeError(f"cannot use {op} on {x.dtype}; convert the tensor, or use another op")
    return op.name


def reduce_stacked(stacked: Tensor, op: ReduceOp) -> Tensor:
    """Reduce `stacked` along dimension 0."""
    if op in _BINARY_REDUCERS:
        return functools.reduce(_BINARY_REDUCERS[op], stacked.unbind())
    return stacked.sum(0) if op is ReduceOp.SUM else stacked.mean(0)


def all_reduce_tensor(x: Tensor, op: ReduceOp, group: ProcessGroup, call: str) -> Tensor:
    # Only SUM uses the transport's reduction: NCCL has no bitwise ops, and MPI_MAX may drop NaN.
    if op in _BINARY_REDUCERS:
        return reduce_stacked(gather_tensors(x, group, call), op)
    total = all_reduce_sum(x, group, call)
    return total if op is ReduceOp.SUM else total / group.size()
