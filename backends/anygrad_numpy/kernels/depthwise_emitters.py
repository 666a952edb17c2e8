"""Emits the kernels of depthwise convolutions, vectorised over channels.

No access is masked. The last vector of a pixel overlaps the previous one, and a column in the
padding is loaded from a vector of zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from anygrad_numpy.codegen.ir_builder import IRValue, format_vector_type, make_literal
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range, to_operand

if TYPE_CHECKING:
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder

SEGMENT_WIDTH = 168  # The pixels of a row in one work item, apart from the last item's remainder.
WORKSPACE = 3  # The index of the workspace among the pointers.
_CACHE_LINE_BYTES = 64


class Axis(NamedTuple):
    """An axis of a correlation: integers in a plan, and `Index` values in a kernel.

    Tap `k` of output `i` reads the source at `origin + i * stride + k * dilation`. The `*_stride`
    fields count elements of memory. The batch is an axis with one tap.
    """

    output_size: Any
    source_size: Any
    tap_count: Any
    origin: Any
    stride: Any
    dilation: Any
    output_stride: Any
    source_stride: Any
    weight_stride: Any


class TileConfig(NamedTuple):
    """What the code of a correlation depends on."""

    element_type: str
    lane_count: int
    tile_width: int
    unrolled_tap_count: int  # Above 1, the last axis has dilation 1 and the stride `stride`.
    stride: int
    has_tap_loop: bool  # Whether the last axis has other than `unrolled_tap_count` taps.
    edge_column_count: int  # How many columns at each end of a tile may lie in the padding.
    source_index: int
    output_index: int


class _CorrelationEmitter:
    """The loops and loads that the three ops share. A work item is a segment of an output row."""

    def __init__(
        self,
        kernel: KernelBuilder,
        pointers: Sequence[IRValue],
        arguments: Sequence[Index],
        config: TileConfig,
    ) -> None:
        self.kernel, self.config = kernel, config
        self.channel_count, source_offset, output_offset, weight_offset, *rest = arguments
        field_count = len(Axis._fields)
        *self.outer_axes, self.axis = (
            Axis(*rest[i : i + field_count]) for i in range(0, len(rest), field_count)
        )
        if config.unrolled_tap_count > 1:
            self.axis = self.axis._replace(stride=config.stride, dilation=1)
        self.source = self.offset_pointer(pointers[config.source_index], source_offset)
        self.output = self.offset_pointer(pointers[config.output_index], output_offset)
        self.weights = self.offset_pointer(pointers[WORKSPACE], weight_offset)
        self.zeros = kernel.emit_splat(make_literal(0, config.element_type), config.lane_count)
        self._item_size = 4 if config.element_type == "float" else 8
        vector_type = format_vector_type(config.element_type, config.lane_count)
        self._zeros_address = kernel.emit_instruction(f"alloca {vector_type}", "ptr")
        kernel.emit_store(self.zeros, self._zeros_address)

    def offset_pointer(self, pointer: IRValue, offset: IndexLike) -> IRValue:
        return self.kernel.emit_gep(pointer, self.config.element_type, to_operand(offset))

    def load_vector(self, pointer: IRValue, offset: IndexLike) -> IRValue:
        element_type, lane_count = self.config[:2]
        return self.kernel.emit_load(pointer, element_type, to_operand(offset), lane_count)

    def clamp_channel(self, channel: Index) -> Index:
        return channel.minimum(self.channel_count - self.config.lane_count)

    def locate_item(self, item: Index) -> _WorkItem:
        segment_count = (self.axis.output_size // SEGMENT_WIDTH).maximum(1)
        segment, row = item % segment_count, item // segment_count
        start, is_last = segment * SEGMENT_WIDTH, (segment + 1).is_equal(segment_count)
        stop = self.kernel.emit_select(
            is_last, self.axis.output_size.value, (start + SEGMENT_WIDTH).value
        )
        source, output = self.source, self.output
        tap_ranges: list[tuple[Axis, Index, Index]] = []
        for axis in self.outer_axes[:0:-1]:
            index, row = row % axis.output_size, row // axis.output_size
            first = axis.origin + index * axis.stride
            first_tap, stop_tap = (
                ((bound - first).maximum(0) + axis.dilation - 1) // axis.dilation
                for bound in (0, axis.source_size)
            )
            tap_ranges.insert(0, (axis, first_tap, stop_tap.minimum(axis.tap_count)))
            source = self.offset_pointer(source, first * axis.source_stride)
            output = self.offset_pointer(output, index * axis.output_stride)
        return _WorkItem(
            self.offset_pointer(source, row * self.outer_axes[0].source_stride),
            self.offset_pointer(output, row * self.outer_axes[0].output_stride),
            start,
            Index(self.kernel, stop),
            tap_ranges,
        )

    def emit_tap_loops(
        self,
        tap_ranges: Sequence[tuple[Axis, Index, Index]],
        source: IRValue,
        weights: IRValue,
        body: Callable[..., Sequence[IRValue] | None],
        carried: Sequence[IRValue] = (),
    ) -> Sequence[IRValue]:
        """Call `body(source_row, weights, first_column, *carried)` for each run of unrolled taps.

        Rows in the padding are skipped.
        """
        if tap_ranges:
            axis, start, stop = tap_ranges[0]
            source_step = axis.dilation * axis.source_stride

            def emit_outer_tap(tap: Index, *values: IRValue) -> Sequence[IRValue]:
                row = self.offset_pointer(source, tap * source_step)
                row_weights = self.offset_pointer(weights, tap * axis.weight_stride)
                return self.emit_tap_loops(tap_ranges[1:], row, row_weights, body, values)

            return emit_range(self.kernel, start, stop, 1, emit_outer_tap, carried)
        if not self.config.has_tap_loop:
            return body(source, weights, self.axis.origin, *carried) or ()

        def emit_taps(tap: Index, *values: IRValue) -> Sequence[IRValue] | None:
            tap_weights = self.offset_pointer(weights, tap * self.axis.weight_stride)
            return body(source, tap_weights, self.axis.origin + tap * self.axis.dilation, *values)

        step = self.config.unrolled_tap_count
        return emit_range(self.kernel, 0, self.axis.tap_count, step, emit_taps, carried)

    def _pin_value(self, vector: IRValue) -> None:
        """Compute `vector` before later loads. LLVM would hoist them all, and spill on x86."""
        cpu = self.kernel.cpu
        if cpu.register_count == 16 and vector.lane_count * self._item_size == cpu.vector_bytes:
            self.kernel.emit_statement(f'call void asm sideeffect "", "x,~{{memory}}"({vector})')

    def prefetch_next_row(self, item: _WorkItem, start: Index, pixel_count: int) -> None:
        """Prefetch what the next row needs for `pixel_count` vectors, from output element `start`.

        The loads jump between pixels, which the hardware does not predict.
        """
        row_axis, area = self.outer_axes[-1], max(self.config.stride, 1) ** 2
        source_offset = row_axis.tap_count * row_axis.dilation * row_axis.source_stride
        streams = ((item.source, source_offset, area), (item.output, row_axis.output_stride, 1))
        for pointer, offset, scale in streams:
            address = self.offset_pointer(pointer, offset + start * scale)
            size = pixel_count * scale * self.config.lane_count
            for index in range(0, size, _CACHE_LINE_BYTES // self._item_size):
                self.kernel.emit_prefetch(self.offset_pointer(address, index))

    def visit_tile(
        self,
        row: IRValue,
        first_column: Index,
        pixel_count: int,
        visit: Callable[[int, int, IRValue], IRValue],
    ) -> None:
        """Call `visit(pixel, tap, source_vector)` for a tile, loading each source column once."""
        kernel, axis, tap_count = self.kernel, self.axis, self.config.unrolled_tap_count
        pixel_step, column_step = (axis.stride, 1) if tap_count > 1 else (1, axis.stride)
        address = self.offset_pointer(row, first_column * axis.source_stride)
        address_step = axis.source_stride * column_step
        column_count = (pixel_count - 1) * pixel_step + tap_count
        for position in range(column_count):
            source = address
            if min(position, column_count - 1 - position) < self.config.edge_column_count:
                column = first_column + position * column_step
                is_inside = kernel.emit_binary("icmp ult", column.value, axis.source_size.value)
                source = kernel.emit_select(is_inside, address, self._zeros_address)
            vector = self.load_vector(source, 0)
            for pixel in range(pixel_count):
                if 0 <= position - pixel * pixel_step < tap_count:
                    self._pin_value(visit(pixel, position - pixel * pixel_step, vector))
            address = self.offset_pointer(address, address_step)


class _WorkItem(NamedTuple):
    source: IRValue  # The source row of tap 0, which may lie in the padding.
    output: IRValue
    start: Index
    stop: Index
    tap_ranges: list[tuple[Axis, Index, Index]]  # The taps of each outer axis inside the source.


def emit_tasks(kernel: KernelBuilder, body: Callable[[Index], None]) -> None:
    emit_range(kernel, Index(kernel, kernel.begin), Index(kernel, kernel.end), 1, body)


def emit_correlation(
    kernel: KernelBuilder,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    config: TileConfig,
) -> None:
    """Correlate the source with `(taps, channels)` weights. A task is one work item."""
    emitter = _CorrelationEmitter(kernel, pointers, arguments, config)
    axis = emitter.axis

    def emit_tile(item: _WorkItem, pixel: Index, channel: Index) -> None:
        def accumulate_taps(
            row: IRValue, weights: IRValue, first_column: Index, *carried: IRValue
        ) -> list[IRValue]:
            sums = list(carried)
            taps = [
                emitter.load_vector(weights, axis.weight_stride * tap)
                for tap in range(config.unrolled_tap_count)
            ]

            def add_product(index: int, tap: int, vector: IRValue) -> IRValue:
                sums[index] = kernel.emit_intrinsic("fmuladd", vector, taps[tap], sums[index])
                return sums[index]

            emitter.visit_tile(row, first_column + pixel * axis.stride, len(sums), add_product)
            return sums

        source, weights, output = (
            emitter.offset_pointer(x, channel) for x in (item.source, emitter.weights, item.output)
        )
        sums = emitter.emit_tap_loops(
            item.tap_ranges, source, weights, accumulate_taps, [emitter.zeros] * config.tile_width
        )
        output = emitter.offset_pointer(output, pixel * axis.output_stride)
        for vector in sums:
            kernel.emit_store(vector, output)
            output = emitter.offset_pointer(output, axis.output_stride)

    def emit_item(task: Index) -> None:
        item = emitter.locate_item(task)

        def emit_channels(start: Index) -> None:
            pixel = start.minimum(item.stop - config.tile_width)  # The last tile overlaps.

            def emit_vector(channel: Index) -> None:
                start = pixel * emitter.channel_count + channel * config.tile_width
                emitter.prefetch_next_row(item, start, config.tile_width)
                emit_tile(item, pixel, emitter.clamp_channel(channel))

            emit_range(kernel, 0, emitter.channel_count, config.lane_count, emit_vector)

        emit_range(kernel, item.start, item.stop, config.tile_width, emit_channels)

    emit_tasks(kernel, emit_item)


def emit_weight_grad_partials(
    kernel: KernelBuilder,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    config: TileConfig,
) -> None:
    """Sum output grad times source over a block of work items, for a block of channels.

    Each task has a `(taps, block_channel_count)` array of partial sums in the workspace.
    """
    item_count, block_item_count, block_channel_count, partial_size, *rest = arguments
    emitter = _CorrelationEmitter(kernel, pointers, rest, config)
    axis, tap_count, lane_count = emitter.axis, config.unrolled_tap_count, config.lane_count
    # Independent sums for each tap hide the latency of a multiply-add.
    set_count = min(max(8 // tap_count, 1), config.tile_width)

    def emit_row(
        item: _WorkItem,
        grad: IRValue,
        prefetch_start: Index,
        row: IRValue,
        partials: IRValue,
        first_column: Index,
    ) -> None:
        def accumulate_tile(width: int, pixel: Index, *carried: IRValue) -> list[IRValue]:
            sums, first_grad = (
                list(carried),
                emitter.offset_pointer(grad, pixel * axis.output_stride),
            )
            if width > 1:
                emitter.prefetch_next_row(item, prefetch_start + pixel * lane_count, width)
            grads = [emitter.load_vector(first_grad, axis.output_stride * i) for i in range(width)]

            def add_product(index: int, tap: int, vector: IRValue) -> IRValue:
                slot = index % set_count * tap_count + tap
                sums[slot] = kernel.emit_intrinsic("fmuladd", vector, grads[index], sums[slot])
                return sums[slot]

            emitter.visit_tile(row, first_column + pixel * axis.stride, width, add_product)
            return sums

        tiled_stop = item.stop - item.stop % config.tile_width
        sums: Sequence[IRValue] = [emitter.zeros] * (set_count * tap_count)
        for bounds in ((item.start, tiled_stop, config.tile_width), (tiled_stop, item.stop, 1)):
            sums = emit_range(kernel, *bounds, partial(accumulate_tile, bounds[2]), sums)
        for tap in range(tap_count):
            offset = axis.weight_stride * tap
            total = emitter.load_vector(partials, offset)
            for vector in sums[tap::tap_count]:
                total = kernel.emit_binary("fadd", total, vector)
            kernel.emit_store(total, partials, offset.value)

    def emit_task(task: Index) -> None:
        channel_block_count = (
            emitter.channel_count + block_channel_count - 1
        ) // block_channel_count
        first_item = task // channel_block_count * block_item_count
        first_channel = task % channel_block_count * block_channel_count
        channel_count = (emitter.channel_count - first_channel).minimum(block_channel_count)
        partials = emitter.offset_pointer(emitter.weights, task * partial_size)

        def clear_partials(offset: Index) -> None:
            kernel.emit_store(emitter.zeros, partials, offset.value)

        def emit_item(item_index: Index) -> None:
            item = emitter.locate_item(item_index)

            def emit_vector(offset: Index) -> None:
                channel = emitter.clamp_channel(first_channel + offset)
                prefetch_start = (
                    item.start * emitter.channel_count
                    + channel * (item.stop - item.start)
                    - item.start * lane_count
                )
                emitter.emit_tap_loops(
                    item.tap_ranges,
                    emitter.offset_pointer(item.source, channel),
                    emitter.offset_pointer(partials, offset),
                    partial(
                        emit_row, item, emitter.offset_pointer(item.output, channel), prefetch_start
                    ),
                )

            emit_range(kernel, 0, channel_count, lane_count, emit_vector)

        emit_range(kernel, 0, partial_size, lane_count, clear_partials)
        stop_item = (first_item + block_item_count).minimum(item_count)
        emit_range(kernel, first_item, stop_item, 1, emit_item)

    emit_tasks(kernel, emit_task)
