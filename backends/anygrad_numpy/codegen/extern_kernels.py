"""Emits the kernels of composite ops, each once for all shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache

from anygrad_numpy.codegen.ir_builder import IRValue
from anygrad_numpy.codegen.jit import CpuInfo
from anygrad_numpy.codegen.kernel_builder import KernelBuilder
from anygrad_numpy.kernels.index import Index
from anygrad_numpy.kernels.plans import KernelLaunch

_MAX_CACHED_KERNELS = 512


def get_extern_kernel(launch: KernelLaunch, array_count: int, cpu: CpuInfo) -> KernelBuilder:
    """Return the kernel of `launch`. Pointer 0 is its arguments, and the arrays follow."""
    is_float = tuple([type(argument) is float for argument in launch.arguments])
    return _emit_kernel(launch.emit, launch.config, is_float, array_count, cpu)


@lru_cache(_MAX_CACHED_KERNELS)
def _emit_kernel(
    emit: Callable[..., None],
    config: tuple[Hashable, ...],
    is_float: tuple[bool, ...],
    array_count: int,
    cpu: CpuInfo,
) -> KernelBuilder:
    kernel = KernelBuilder(cpu)
    # The references only number the pointers. The command list supplies the addresses.
    argument_pointer, *pointers = [kernel.get_pointer(None, i) for i in range(1 + array_count)]
    arguments: list[Index | IRValue] = [
        kernel.emit_load(argument_pointer, "double", i)
        if is_float[i]
        else Index(kernel, kernel.emit_load(argument_pointer, "i64", i))
        for i in range(len(is_float))
    ]
    emit(kernel, pointers, arguments, *config)
    return kernel
