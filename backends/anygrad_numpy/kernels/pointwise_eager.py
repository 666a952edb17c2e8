"""Runs elementwise functions and layout-changing copies of large NumPy arrays as kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from anygrad.backend import Array, Namespace, Shape
from anygrad.backend.config import settings
from anygrad.backend.dtypes import DTYPES_BY_NAME
from anygrad.backend.extern import ExternOp, TensorSpec
from anygrad.compiler.elementwise import ArgumentSpec, ElementwiseProgram, trace_elementwise
from anygrad.compiler.ir.expr import toposort_exprs
from anygrad.compiler.ir.strides import zero_singleton_strides
from anygrad.core.context import disable_tracing
from anygrad_numpy.availability import find_native_code_failure
from anygrad_numpy.kernels import eager, pointwise
from anygrad_numpy.kernels.plans import KernelPlan

MIN_FUSED_SIZE = 2**13
"""The element count below which no function runs as a kernel."""
_MIN_FUSED_COST = 2**17  # The element count times `pointwise.estimate_cost`.
_MAX_CACHED_CALLS = 4096
_MAX_CACHED_PROGRAMS = 512
UNUSED_WORD = np.zeros(1)  # The error flag, the workspace, and an empty array of scalars.


class PointwiseCall:
    """The compiled kernel of one function, for one layout of its arguments."""

    def __init__(self, plan: KernelPlan, array_count: int, returns_tuple: bool) -> None:
        from anygrad_numpy.codegen.command_list import make_standalone_commands
        from anygrad_numpy.codegen.runtime import get_runtime

        op = ExternOp("pointwise", (), tuple(x.shape for x in plan.results))
        self._commands = make_standalone_commands(op, plan, array_count + 1, settings.thread_count)
        self._result_specs, self._returns_tuple = plan.results, returns_tuple
        self._runtime = get_runtime()
        self._run_commands = self._runtime.get_run_function(self._commands.estimated_cycles)

    def run(self, arrays: Sequence[Array], scalars: Sequence[float]) -> Any:
        commands, results = self._commands, tuple(map(eager.allocate_array, self._result_specs))
        if commands.is_parallel:
            self._runtime.resize_thread_pool()
        scalar_array = np.array(scalars) if scalars else UNUSED_WORD
        self._run_commands(
            (commands.commands, UNUSED_WORD, *arrays, scalar_array, *results, UNUSED_WORD)
        )
        return results if self._returns_tuple else results[0]


def call_fused(xp: Namespace, function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(xp, *args)`, from a kernel if it is elementwise and large enough."""
    arrays, scalars, size = [], [], 0
    signature: list[tuple[Any, ...]] = []
    for arg in args:
        if type(arg) is np.ndarray:
            arrays.append(arg)
            signature.append((np.ndarray, arg.dtype, arg.shape, arg.strides))
            if arg.size > size:
                size = arg.size
        elif type(arg) is float:
            scalars.append(arg)
            signature.append((float, None))
        elif isinstance(arg, np.generic):  # It is neither a constant nor in the memory of an array.
            return function(xp, *args)
        else:
            signature.append((type(arg), arg))
    if size >= MIN_FUSED_SIZE and (call := _find_call(function, tuple(signature), None)):
        return call.run(arrays, scalars)
    return function(xp, *args)


def copy_in_order(x: Array, order: Shape) -> Array | None:
    """Return a copy of `x` whose memory order is `order`, or None if no kernel applies."""
    if x.size < MIN_FUSED_SIZE:
        return None
    call = _find_call(_copy_array, ((np.ndarray, x.dtype, x.shape, x.strides),), order)
    return None if call is None else call.run((x,), ())


def _copy_array(xp: Namespace, x: Array) -> Array:
    return xp.copy(x)


def _find_call(
    function: Callable[..., Any], signature: tuple[Any, ...], order: Shape | None
) -> PointwiseCall | None:
    site = _get_call_site(function, signature, order, settings.thread_count)
    if site is None or not settings.is_compile_enabled:
        return None
    return site.call or site.build_call()


class _CallSite:
    """A call that is large enough for a kernel. Creating it does not load LLVM."""

    def __init__(
        self,
        program: ElementwiseProgram,
        operands: list[TensorSpec],
        order: Shape,
        returns_tuple: bool,
    ) -> None:
        self._program, self._operands, self._order = program, operands, order
        self._returns_tuple = returns_tuple
        self.call: PointwiseCall | None = None

    def build_call(self) -> PointwiseCall | None:
        if find_native_code_failure():
            return None
        with disable_tracing():
            from anygrad_numpy.codegen.jit import get_host_cpu

            operands, cpu = self._operands, get_host_cpu()
            if plan := pointwise.make_pointwise_plan(self._program, operands, self._order, cpu):
                self.call = PointwiseCall(plan, len(operands), self._returns_tuple)
        return self.call


_trace_function = lru_cache(_MAX_CACHED_PROGRAMS)(trace_elementwise)


@lru_cache(_MAX_CACHED_CALLS)
def _get_call_site(
    function: Callable[..., Any], signature: tuple[Any, ...], order: Shape | None, thread_count: int
) -> _CallSite | None:
    layouts = [entry[1:] for entry in signature if entry[0] is np.ndarray]
    if not all(_is_addressable(dtype, strides) for dtype, _, strides in layouts):
        return None
    specs = tuple(
        ArgumentSpec(value_type, dtype=DTYPES_BY_NAME[value.name])
        if value_type is np.ndarray
        else ArgumentSpec(value_type, value=value)
        for value_type, value, *_ in signature
    )
    with disable_tracing():
        if (traced := _trace_function(function, specs)) is None:
            return None
    program, returns_tuple = traced
    shapes = [shape for _, shape, _ in layouts]
    shape = _find_result_shape(program, shapes)
    if shape is None or math.prod(shape) * pointwise.estimate_cost(program) < _MIN_FUSED_COST:
        return None
    operands = [_broadcast_layout(shape, *layout) for layout in layouts]
    order = pointwise.choose_dim_order(shape, operands) if order is None else order
    return _CallSite(program, operands, order, returns_tuple)


def _is_addressable(dtype: np.dtype[Any], byte_strides: Shape) -> bool:
    is_supported = dtype.isnative and dtype.name in DTYPES_BY_NAME
    return is_supported and not any(stride % dtype.itemsize for stride in byte_strides)


def _find_result_shape(program: ElementwiseProgram, shapes: Sequence[Shape]) -> Shape | None:
    """Return the broadcast of `shapes`, or None if it is not the shape of every result."""
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:  # The function raises the error itself.
        return None
    for result in program.results:
        used_shapes = [shapes[x.data] for x in toposort_exprs([result]) if x.op == "element"]
        if np.broadcast_shapes(*used_shapes) != shape:
            return None
    return shape


def _broadcast_layout(
    result_shape: Shape, dtype: np.dtype[Any], shape: Shape, byte_strides: Shape
) -> TensorSpec:
    strides = zero_singleton_strides(shape, tuple(x // dtype.itemsize for x in byte_strides))
    return TensorSpec(result_shape, (0,) * (len(result_shape) - len(shape)) + strides, dtype.name)
