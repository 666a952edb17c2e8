"""Emits the kernels that convert between a depthwise convolution's arrays and its workspace."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from anygrad_numpy.codegen.ir_builder import IRValue, make_literal
from anygrad_numpy.kernels.depthwise_emitters import WORKSPACE, emit_tasks
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range

if TYPE_CHECKING:
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder


def emit_weight_grad_total(
    kernel: KernelBuilder,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    element_type: str,
    lane_count: int,
) -> None:
    """Add the partial sums in float64, and store `(channels, taps)`. A task is a vector's lanes."""
    channel_count, tap_count, block_channel_count, partial_size, block_stride, block_count = (
        arguments
    )

    def emit_vector(channel: Index) -> None:
        start = channel // block_channel_count * partial_size + channel % block_channel_count
        first_result = channel.minimum(channel_count - lane_count) * tap_count

        def emit_tap(tap: Index) -> None:
            def add_block(block: Index, total: IRValue) -> list[IRValue]:
                offset = start + tap * block_channel_count + block * block_stride
                vector = kernel.emit_load(
                    pointers[WORKSPACE], element_type, offset.value, lane_count
                )
                if element_type == "float":
                    vector = kernel.emit_cast("fpext", vector, "double")
                return [kernel.emit_binary("fadd", total, vector)]

            zeros = kernel.emit_splat(make_literal(0, "double"), lane_count)
            (total,) = emit_range(kernel, 0, block_count, 1, add_block, [zeros])
            if element_type == "float":
                total = kernel.emit_cast("fptrunc", total, "float")
            for lane in range(lane_count):
                value = kernel.emit_shuffle(total, total, [lane]) if lane_count > 1 else total
                kernel.emit_store(value, pointers[2], (first_result + tap_count * lane + tap).value)

        emit_range(kernel, 0, tap_count, 1, emit_tap)

    def emit_task(task: Index) -> None:
        # The last task also takes the overlapping vector, so that no two tasks store one element.
        start = task * lane_count
        is_last = start + 2 * lane_count > channel_count
        stop = Index(kernel, kernel.emit_select(is_last, channel_count.value, (start + 1).value))
        emit_range(kernel, start, stop, lane_count, emit_vector)

    emit_tasks(kernel, emit_task)


def emit_strided_sum(
    kernel: KernelBuilder,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    element_type: str,
    source_index: int,
    result_index: int,
    is_copy: bool,
) -> None:
    """Copy a strided array to a dense one, or sum runs of `term_count` consecutive elements.

    The axes arrive as pairs of size and source stride. A task is an index of all but the last two.
    """
    source_offset, result_offset, term_count, *layout = arguments
    *outer_axes, (row_count, row_stride), (column_count, column_stride) = zip(
        layout[::2], layout[1::2], strict=True
    )

    def emit_task(task: Index) -> None:
        start, first_result = source_offset, result_offset + task * row_count * column_count
        for size, stride in reversed(outer_axes):
            start, task = start + task % size * stride, task // size

        def emit_element(row: Index, column: Index) -> None:
            offset = start + row * row_stride + column * column_stride

            def load_term(term: IndexLike) -> IRValue:
                return kernel.emit_load(pointers[source_index], element_type, (offset + term).value)

            def add_term(term: Index, total: IRValue) -> list[IRValue]:
                return [kernel.emit_binary("fadd", total, load_term(term))]

            total = load_term(0)
            if not is_copy:
                (total,) = emit_range(kernel, 1, term_count, 1, add_term, [total])
            result = first_result + row * column_count + column
            kernel.emit_store(total, pointers[result_index], result.value)

        def emit_row(row: Index) -> None:
            emit_range(kernel, 0, column_count, 1, partial(emit_element, row))

        emit_range(kernel, 0, row_count, 1, emit_row)

    emit_tasks(kernel, emit_task)
