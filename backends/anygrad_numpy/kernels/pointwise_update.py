"""The kernel that applies an in-place `ElementwiseProgram` to many tensors in one call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from anygrad.backend import Array
from anygrad.backend.config import settings
from anygrad.backend.extern import ExternOp
from anygrad.backend.namespace import UpdateKernel
from anygrad.compiler.elementwise import ElementwiseProgram
from anygrad.compiler.ir.strides import get_dim_order
from anygrad_numpy.availability import find_native_code_failure
from anygrad_numpy.codegen import object_layout
from anygrad_numpy.codegen.ir_builder import IRValue, get_storage_type
from anygrad_numpy.kernels import pointwise
from anygrad_numpy.kernels.index import Index, emit_range
from anygrad_numpy.kernels.plans import KernelLaunch, KernelPlan
from anygrad_numpy.kernels.pointwise_eager import UNUSED_WORD, copy_in_order

if TYPE_CHECKING:
    from anygrad_numpy.codegen.command_list import CommandList
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder

_BLOCK_SIZE = 2**13
_MAX_CACHED_COMMAND_LISTS = 256
_FIRST_GRAD_INDEX = 6  # In the tuple that the runtime receives, after the leading arrays.


def make_update_kernel(
    program: ElementwiseProgram, targets: Sequence[Sequence[Array]]
) -> UpdateKernel | None:
    """Implement `Namespace.make_update_kernel`. Decline strided or overlapping `targets`."""
    if not all(map(_have_one_dense_layout, targets)):
        return None
    addresses = [[x.ctypes.data for x in arrays] for arrays in targets]
    byte_ranges = sorted(
        (address, address + arrays[0].nbytes)
        for arrays, row in zip(targets, addresses, strict=True)
        for address in row
    )
    if any(start < end for (_, end), (start, _) in pairwise(byte_ranges)):
        return None
    if find_native_code_failure():
        return None
    return _MultiTensorUpdate(program, targets, np.array(addresses, np.uintp))


def _have_one_dense_layout(arrays: Sequence[Array]) -> bool:
    order = get_dim_order(arrays[0].shape, arrays[0].strides)
    return all(x.flags.writeable and x.transpose(order).flags.c_contiguous for x in arrays)


@lru_cache(_MAX_CACHED_COMMAND_LISTS)
def _get_commands(launch: KernelLaunch, thread_count: int) -> CommandList:
    """The cache keeps the machine code alive while an optimizer replaces its plan."""
    from anygrad_numpy.codegen.command_list import make_standalone_commands

    op = ExternOp("pointwise_update", (), ())
    return make_standalone_commands(op, KernelPlan((launch,), ()), 3, thread_count)


class _MultiTensorUpdate:
    def __init__(
        self, program: ElementwiseProgram, targets: Sequence[Sequence[Array]], addresses: Array
    ) -> None:
        from anygrad_numpy.codegen.jit import get_host_cpu
        from anygrad_numpy.codegen.runtime import get_runtime

        self._targets = targets  # Keeps `addresses` valid.
        sizes = [arrays[0].size for arrays in targets]
        blocks = [
            (index, start, min(start + _BLOCK_SIZE, size))
            for index, size in enumerate(sizes)
            for start in range(0, size, _BLOCK_SIZE)
        ]
        cycles = sum(sizes) * (pointwise.estimate_cost(program) + 4 * len(program.arrays)) // 8
        lane_count = get_host_cpu().vector_bytes // targets[0][0].itemsize
        launch = KernelLaunch(_emit_blocks, (program, lane_count), (), max(len(blocks), 1), cycles)
        self._commands = _get_commands(launch, settings.thread_count)
        self._runtime = get_runtime()
        self._run_commands = self._runtime.get_run_function(cycles)
        self._scalars = np.zeros(len(program.scalars))
        block_table = np.array(blocks or [(0, 0, 0)], np.int64)
        self._leading_arrays = (
            self._commands.commands, UNUSED_WORD, block_table, addresses, self._scalars, UNUSED_WORD
        )  # fmt: skip
        self._strides = [(index, arrays[0].strides) for index, arrays in enumerate(targets)]

    def set_scalars(self, scalars: Sequence[float]) -> None:
        self._scalars[:] = scalars

    def run(self, grads: list[Array]) -> None:
        for index, strides in self._strides:
            if grads[index].strides != strides:
                grads[index] = _match_layout(grads[index], self._targets[index][0])
        if self._commands.is_parallel:
            self._runtime.resize_thread_pool()
        self._run_commands(self._leading_arrays + tuple(grads))


def _match_layout(x: Array, template: Array) -> Array:
    """Return `x`, or a copy, whose elements are in the memory order of `template`."""
    if x.strides == template.strides or (x.flags.c_contiguous and template.flags.c_contiguous):
        return x
    result = copy_in_order(x, get_dim_order(template.shape, template.strides))
    if result is None:
        result = np.empty_like(template)
        result[...] = x
    return result


def _emit_blocks(
    kernel: KernelBuilder,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    program: ElementwiseProgram,
    lane_count: int,
) -> None:
    """Each task is a row `(tensor index, start, stop)` of the block table."""
    block_table, address_table, scalar_array, _ = pointers
    emit_program = pointwise.make_program_emitter(kernel, program, scalar_array)
    element_type, target_count = get_storage_type(program.results[0].dtype), len(program.results)
    # Getting each gradient's address in Python would take longer than a small update.
    tuple_items = kernel.emit_load(IRValue("%pointers", "ptr"), "ptr", -1)

    def emit_task(task: Index) -> None:
        tensor_index, start, stop = (
            Index(kernel, kernel.emit_load(block_table, "i64", (task * 3 + i).value))
            for i in range(3)
        )
        targets = [
            kernel.emit_load(address_table, "ptr", (tensor_index * target_count + i).value)
            for i in range(target_count)
        ]
        grad_object = kernel.emit_load(tuple_items, "ptr", (tensor_index + _FIRST_GRAD_INDEX).value)
        grad = kernel.emit_load(grad_object, "ptr", object_layout.DATA)

        def emit_update(offset: Index, count: int) -> None:
            values = [
                kernel.emit_load(x, element_type, offset.value, count) for x in (*targets, grad)
            ]
            results = emit_program(values)
            for result, target in zip(results, targets, strict=True):
                kernel.emit_store(result, target, offset.value)

        vector_stop = stop - (stop - start) % lane_count
        emit_range(kernel, start, vector_stop, lane_count, lambda i: emit_update(i, lane_count))
        emit_range(kernel, vector_stop, stop, 1, lambda i: emit_update(i, 1))

    emit_range(kernel, Index(kernel, kernel.begin), Index(kernel, kernel.end), 1, emit_task)
