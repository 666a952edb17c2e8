"""cuDNN's ops on CuPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np

from anygrad.backend import Array
from anygrad.backend.extern import ExternOp, TensorSpec
from anygrad.core.context import disable_tracing
from anygrad_cupy.cudnn import calls
from anygrad_cupy.cudnn.calls import CudnnCall
from anygrad_cupy.experimental import is_experimental_enabled

if TYPE_CHECKING:
    from anygrad_cupy.cudnn.plans import Cudnn


class EagerCudnn:
    """Runs cuDNN ops eagerly. The backend's device must be current during each method call."""

    @cached_property
    def library(self) -> Cudnn | None:
        """The device's plan cache, loaded on first use, or None if cuDNN is not installed."""
        if find_spec("cudnn") is None:
            return None
        from anygrad_cupy.cudnn.plans import Cudnn

        return Cudnn.open_current_device()

    def supports_op(self, op: ExternOp, operands: Sequence[Array]) -> bool:
        shapes, dtype = [x.shape for x in operands], operands[0].dtype.name
        if not calls.is_eligible(op, shapes, dtype) or not is_experimental_enabled():
            return False
        call, _ = _make_call(op, operands)
        with disable_tracing():  # Loading the library must not be traced.
            return self.library is not None and self.library.find_plan(call) is not None

    def run_op(self, op: ExternOp, operands: Sequence[Array]) -> tuple[Array, ...]:
        call, copy_indices = _make_call(op, operands)
        assert self.library is not None
        plan = self.library.find_plan(call)
        assert plan is not None
        arrays = list(operands)
        for index in copy_indices:
            arrays[index] = _allocate_array(op, call.operands[index])
            arrays[index][...] = operands[index]
        results = tuple(_allocate_array(op, spec) for spec in call.results)
        workspace = cupy.cuda.alloc(plan.workspace_bytes)
        addresses = [x.data.ptr for x in (*arrays, *results)]
        self.library.execute_plan(
            plan, addresses, workspace.ptr, cupy.cuda.get_current_stream().ptr
        )
        return results


def _make_call(op: ExternOp, operands: Sequence[Array]) -> tuple[CudnnCall, list[int]]:
    """Return the call, and the indices of the operands that need a dense copy."""
    specs, copy_indices = [], []
    for index, x in enumerate(operands):
        spec = TensorSpec(x.shape, tuple(s // x.itemsize for s in x.strides), x.dtype.name)
        if not calls.can_read(op, index, spec, x.data.ptr):
            spec = calls.make_dense_spec(op, spec.shape, spec.dtype)
            copy_indices.append(index)
        specs.append(spec)
    return calls.make_call(op, specs), copy_indices


def _allocate_array(op: ExternOp, spec: TensorSpec) -> Any:
    order = calls.get_dim_order(op, len(spec.shape))
    array = cupy.empty([spec.shape[axis] for axis in order], np.dtype(spec.dtype))
    return array.transpose([order.index(axis) for axis in range(len(order))])
