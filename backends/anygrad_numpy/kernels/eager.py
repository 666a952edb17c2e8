"""Runs composite ops on NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from importlib import import_module
from itertools import starmap
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from anygrad.backend import Array, Shape
from anygrad.backend.config import settings
from anygrad.backend.extern import ExternOp, TensorSpec
from anygrad.compiler.ir.strides import (
    get_contiguous_strides,
    get_dim_order,
    zero_singleton_strides,
)
from anygrad.core.context import disable_tracing
from anygrad_numpy.availability import find_native_code_failure
from anygrad_numpy.kernels.plans import find_family, get_family
from anygrad_numpy.memory import allocate_aligned_bytes

if TYPE_CHECKING:
    from anygrad_numpy.codegen.command_list import CommandList
    from anygrad_numpy.codegen.jit import CpuInfo

_MAX_CACHED_CALLS = 4096
# A launch's table can take a megabyte, so fewer command lists above this size are cached.
_MAX_SMALL_COMMAND_BYTES, _MAX_CACHED_LARGE_COMMANDS = 2**14, 128
_Layout = tuple[Shape, Shape, np.dtype[np.generic]]  # The strides count bytes.
_Allocation = tuple[Shape, Shape, np.dtype[np.generic], int]
_UNUSED_WORD = np.zeros(1)  # The error flag, which no extern kernel sets, and the empty workspace.


def supports_extern(op: ExternOp, operands: Sequence[Array]) -> bool:
    """Return whether a kernel runs `op`. It depends on shapes and dtypes, never on timing."""
    shapes, dtype = tuple([x.shape for x in operands]), operands[0].dtype
    return settings.is_compile_enabled and _has_kernel(op, shapes, dtype)


@lru_cache(_MAX_CACHED_CALLS)
def _has_kernel(op: ExternOp, shapes: tuple[Shape, ...], dtype: np.dtype[np.generic]) -> bool:
    with disable_tracing():
        family = find_family(op.name)
        if family is None or not family.supports_op(op, shapes, dtype.name):
            return False
    return not find_native_code_failure()  # Last, because it loads LLVM.


def run_extern(op: ExternOp, operands: Sequence[Array]) -> tuple[Array, ...]:
    layouts = tuple([(x.shape, x.strides, x.dtype) for x in operands])
    cpu = _import_jit().get_host_cpu()
    return _prepare_call(op, layouts, cpu, settings.thread_count).run(operands)


@cache
def _import_jit() -> ModuleType:
    with disable_tracing():
        return import_module("anygrad_numpy.codegen.jit")


@lru_cache(_MAX_CACHED_CALLS)
def _prepare_call(
    op: ExternOp, layouts: tuple[_Layout, ...], cpu: CpuInfo, thread_count: int
) -> _EagerCall:
    with disable_tracing():
        return _EagerCall(op, layouts, cpu, thread_count)


@lru_cache(_MAX_CACHED_LARGE_COMMANDS)
def _compile_plan(
    op: ExternOp, specs: tuple[TensorSpec, ...], cpu: CpuInfo, thread_count: int
) -> tuple[CommandList, tuple[TensorSpec, ...], int]:
    """Return the commands of `op`, the layouts of its results, and its bytes of workspace."""
    with disable_tracing():
        from anygrad_numpy.codegen.command_list import make_standalone_commands

        plan = get_family(op).make_plan(op, specs, cpu, thread_count)
        commands = make_standalone_commands(op, plan, len(specs), thread_count)
    return commands, plan.results, plan.workspace_bytes


class _EagerCall:
    """The compiled launches of one op, for one layout of its operands."""

    def __init__(
        self, op: ExternOp, layouts: tuple[_Layout, ...], cpu: CpuInfo, thread_count: int
    ) -> None:
        from anygrad_numpy.codegen.runtime import get_runtime
        from anygrad_numpy.kernels.pointwise_eager import copy_in_order  # It imports this module.

        family, specs = get_family(op), []
        self._copies: list[tuple[int, Shape, _Allocation]] = []
        self._copy_in_order = copy_in_order
        for index, (shape, byte_strides, dtype) in enumerate(layouts):
            strides = zero_singleton_strides(
                shape, tuple(x // dtype.itemsize for x in byte_strides)
            )
            spec = TensorSpec(shape, strides, dtype.name)
            has_whole_strides = not any(x % dtype.itemsize for x in byte_strides)
            if not has_whole_strides or not family.can_read(op, index, spec):
                order = family.get_dim_order(op, len(shape))
                spec = spec._replace(strides=get_contiguous_strides(shape, order))
                self._copies.append((index, order, _get_allocation(spec)))
            specs.append(spec)
        self._plan_key, self._runtime = (op, tuple(specs), cpu, thread_count), get_runtime()
        commands, results, self._workspace_bytes = _compile_plan(*self._plan_key)
        is_small = commands.commands.nbytes <= _MAX_SMALL_COMMAND_BYTES
        self._commands = commands if is_small else None
        self._results = [_get_allocation(spec) for spec in results]
        self._run_commands = self._runtime.get_run_function(commands.estimated_cycles)

    def run(self, operands: Sequence[Array]) -> tuple[Array, ...]:
        arrays = list(map(np.asarray, operands))  # A reduction may have returned a NumPy scalar.
        for index, order, allocation in self._copies:
            if (copy := self._copy_in_order(arrays[index], order)) is None:
                copy = _allocate_array(*allocation)
                copy[...] = arrays[index]
            arrays[index] = copy
        results = tuple(starmap(_allocate_array, self._results))
        # Each call has its own workspace, because several threads may run this object.
        size, commands = self._workspace_bytes, self._commands or _compile_plan(*self._plan_key)[0]
        workspace = allocate_aligned_bytes(size) if size else _UNUSED_WORD
        if commands.is_parallel:
            self._runtime.resize_thread_pool()
        self._run_commands((commands.commands, _UNUSED_WORD, *arrays, *results, workspace))
        return results


def allocate_array(spec: TensorSpec) -> Array:
    """Return an uninitialised, cache-line-aligned array with the dense layout `spec`."""
    return _allocate_array(*_get_allocation(spec))


def _allocate_array(
    shape: Shape, byte_strides: Shape, dtype: np.dtype[np.generic], byte_count: int
) -> Array:
    return np.ndarray(shape, dtype, allocate_aligned_bytes(byte_count), 0, byte_strides)


@lru_cache(_MAX_CACHED_CALLS)
def _get_allocation(spec: TensorSpec) -> _Allocation:
    """Return the arguments of `_allocate_array`. Axes of size 1 get NumPy's strides."""
    dtype, byte_strides = np.dtype(spec.dtype), [0] * len(spec.shape)
    byte_count = dtype.itemsize
    for axis in reversed(get_dim_order(spec.shape, spec.strides)):
        byte_strides[axis] = byte_count
        byte_count *= spec.shape[axis]
    return spec.shape, tuple(byte_strides), dtype, byte_count
