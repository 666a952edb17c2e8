"""A native guard on array layouts. In Python, this check takes longer than a small step."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from anygrad.backend import Array, Shape
from anygrad.backend.base import LayoutCheck
from anygrad_numpy.codegen import jit, object_layout
from anygrad_numpy.codegen.command_list import compile_kernels
from anygrad_numpy.codegen.ir_builder import IntOperand, IRValue, make_literal
from anygrad_numpy.codegen.kernel_builder import KernelBuilder
from anygrad_numpy.codegen.runtime import get_runtime


class _Layout(NamedTuple):
    dtype: np.dtype[Any]
    dtype_address: int  # An equal dtype at another address only causes the slow path.
    shape: Shape
    strides: Shape
    byte_bounds: Shape  # The start and end of its memory, relative to its first element.


def build_layout_check(arrays: Sequence[Array], written: Sequence[Array]) -> LayoutCheck:
    def get_layout(x: Array) -> _Layout:
        relative_bounds = tuple(bound - x.ctypes.data for bound in byte_bounds(x))
        return _Layout(x.dtype, id(x.dtype), x.shape, x.strides, relative_bounds)

    commands, *keep_alive = _compile_guard(tuple(map(get_layout, arrays)), len(written))
    written_ranges = np.array(
        [0, *(bound for array in written for bound in byte_bounds(array))], np.uint64
    )
    return LayoutCheck(get_runtime().run_holding_gil, (commands, written_ranges), keep_alive)


@lru_cache(maxsize=64)
def _compile_guard(layouts: tuple[_Layout, ...], range_count: int) -> tuple[Any, ...]:
    """Return the guard's command buffer, followed by the objects that must outlive it."""
    kernel = KernelBuilder(jit.get_host_cpu())
    # The argument tuple's items.
    objects = kernel.emit_load(IRValue("%pointers", "ptr"), "ptr", -1)
    for index, layout in enumerate(layouts, 2):
        _emit_array_check(kernel, kernel.emit_load(objects, "ptr", index), layout, range_count)
    code = compile_kernels([kernel], is_process_specific=True)[kernel]
    pointer_words = [word for _, offset in kernel.buffer_refs for word in (1, 8 * (1 + offset))]
    return (
        np.array([code.address, 1, 1, len(kernel.buffer_refs), *pointer_words, 0], np.int64),
        code,
        layouts,
    )


def _emit_array_check(
    kernel: KernelBuilder, array: IRValue, layout: _Layout, range_count: int
) -> None:
    def emit_assert_equal(a: IntOperand, b: IntOperand) -> None:
        with kernel.emit_if(kernel.emit_binary("icmp ne", a, b)):
            kernel.set_error_flag()
            kernel.emit_statement("ret void")

    emit_assert_equal(kernel.emit_load(array, "i64", object_layout.TYPE), id(np.ndarray))
    emit_assert_equal(kernel.emit_load(array, "i64", object_layout.DTYPE), layout.dtype_address)
    emit_assert_equal(kernel.emit_load(array, "i32", 2 * object_layout.RANK), len(layout.shape))
    for field, expected_values in (
        (object_layout.SHAPE, layout.shape),
        (object_layout.STRIDES, layout.strides),
    ):
        for axis, expected in enumerate(expected_values):
            emit_assert_equal(
                kernel.emit_load(kernel.emit_load(array, "ptr", field), "i64", axis), expected
            )
    data = kernel.emit_load(array, "i64", object_layout.DATA)
    low, high = (kernel.emit_binary("add", data, bound) for bound in layout.byte_bounds)

    def emit_overlap_check(i: IRValue) -> None:
        start, end = (kernel.emit_load(kernel.get_pointer(None, side), "i64", i) for side in (0, 1))
        starts_before_end = kernel.emit_binary("icmp ult", low, end)
        ends_after_start = kernel.emit_binary("icmp ult", start, high)
        emit_assert_equal(
            kernel.emit_binary("and", starts_before_end, ends_after_start), make_literal(0, "i1")
        )

    kernel.emit_loop(0, 2 * range_count, 2, emit_overlap_check)
