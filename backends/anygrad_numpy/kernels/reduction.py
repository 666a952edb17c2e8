"""Generates kernels from functions of elementwise ops and reductions: norms, softmax and sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from anygrad.backend import Array, Namespace, Shape
from anygrad.backend.extern import ExternOp, TensorSpec
from anygrad.compiler.ir import strides
from anygrad.core.context import disable_tracing
from anygrad_numpy.kernels import eager
from anygrad_numpy.kernels.plans import KernelPlan

if TYPE_CHECKING:
    from anygrad_numpy.codegen.jit import CpuInfo
    from anygrad_numpy.kernels.reduction_tracing import Program

MIN_NUMEL = 2**14
_MIN_SUM_NUMEL, _MIN_SUM_TERM_COUNT = 2**16, 8
_MAX_CACHED_SIGNATURES = 4096
_ARRAY_TYPES = (np.ndarray, np.generic)


@dataclass(frozen=True, eq=False)  # Hashed by identity, which keeps the lookup of a plan cheap.
class _TracedFunction:
    program: Program
    dim_order: Shape


def try_fused_reduction(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(xp, *args)` from a kernel, or None. `args[0]` has the broadcast shape."""
    if args[0].size < MIN_NUMEL:
        return None
    signature = [
        (x.shape, x.strides, x.dtype) if isinstance(x, _ARRAY_TYPES) else [x] for x in args
    ]
    op = _make_op(function, *map(tuple, signature))
    operands = [x for x in args if isinstance(x, _ARRAY_TYPES)]
    if op is None or not eager.supports_extern(op, operands):
        return None
    results = eager.run_extern(op, operands)
    return results if _get_traced_function(op).program.returns_tuple else results[0]


def try_sum(x: Array, axes: Shape) -> Array | None:
    """Return the sum with `keepdims=True` from a kernel, or None where NumPy is as fast."""
    if x.size < _MIN_SUM_NUMEL or math.prod([x.shape[i] for i in axes]) < _MIN_SUM_TERM_COUNT:
        return None
    return try_fused_reduction(_compute_sum, x, axes) if x.itemsize in x.strides else None


def _compute_sum(xp: Namespace, x: Array, axes: Shape) -> Array:
    return xp.sum(x, axis=axes, keepdims=True)


@lru_cache(_MAX_CACHED_SIGNATURES)
def _make_op(function: Callable[..., Any], *signature: tuple[Any, ...]) -> ExternOp | None:
    """Trace `function`. `signature` has `(shape, strides, dtype)` or `(constant,)` entries."""
    with disable_tracing():
        from anygrad_numpy.kernels.reduction_tracing import trace_program

        args: list[Hashable] = [
            x[0] if len(x) == 1 else TensorSpec(x[0], x[1], x[2].name) for x in signature
        ]
        specs = [x for x in args if type(x) is TensorSpec]
        shape, byte_strides, dtype = specs[0]
        if dtype not in ("float32", "float64") or any(
            x.dtype not in (dtype, "int32", "int64") for x in specs
        ):
            return None
        # Broadcast axes go outermost, where they need no copy.
        order = strides.get_dim_order(shape, tuple(x or 2**63 for x in byte_strides))
        program = trace_program(function, args, len(shape))
    result_shapes = tuple(program.buffers[index].shape for index in program.result_buffers)
    return ExternOp("reduction", (_TracedFunction(program, order),), result_shapes)


def _get_traced_function(op: ExternOp) -> _TracedFunction:
    return cast(_TracedFunction, op.options[0])


def supports_op(op: ExternOp, shapes: tuple[Shape, ...], dtype: str) -> bool:
    return math.prod(shapes[0]) > 1


def get_dim_order(op: ExternOp, ndim: int) -> Shape:
    order = _get_traced_function(op).dim_order
    missing_axis_count = len(order) - ndim
    return tuple(axis - missing_axis_count for axis in order if axis >= missing_axis_count)


def can_read(op: ExternOp, index: int, operand: TensorSpec) -> bool:
    axes = [axis for axis in get_dim_order(op, len(operand.shape)) if operand.shape[axis] > 1]
    return not axes or operand.strides[axes[-1]] in (0, 1)


def make_plan(
    op: ExternOp, operands: tuple[TensorSpec, ...], cpu: CpuInfo, thread_count: int
) -> KernelPlan:
    from anygrad_numpy.kernels.reduction_schedule import make_reduction_plan

    traced = _get_traced_function(op)
    return make_reduction_plan(traced.program, operands, traced.dim_order)
