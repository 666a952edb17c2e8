"""Converts convolution weights to and from the panels of `convolution_tiles`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple

from anygrad.compiler.ir.expr import Expr
from anygrad_numpy.codegen.ir_builder import IRBuilder, IRValue, make_literal
from anygrad_numpy.kernels.convolution_regions import Convolution
from anygrad_numpy.kernels.convolution_tiles import (
    Extent,
    Panels,
    TileShape,
    divide_rounding_up,
    emit_if_flagged,
    get_launch_table,
    get_packed_weights,
    get_task_range,
    get_vector_column,
    load_int64,
    load_vector,
    make_panels,
    make_zero_vector,
    offset_pointer,
)
from anygrad_numpy.kernels.index import Index, emit_range
from anygrad_numpy.kernels.plans import KernelLaunch
from anygrad_numpy.kernels.vectors import emit_elementwise

if TYPE_CHECKING:
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder

_CHANNELS_PER_TASK = 16
_MAX_TAP_RATIO = 2**8
# Rows between two transformed matrices, which keep a task's stores in different cache sets.
TRANSFORM_SKEW_ROWS = 4


class WeightTransform(NamedTuple):
    """A linear map from each `tap_count` consecutive taps to one row of `result_count` matrices.

    A matrix has a row for each such set of taps and each channel. The map adds taps, so a small
    tap gets the rounding error of a large one. If their magnitudes differ by more than
    `_MAX_TAP_RATIO` throughout a block, as in a masked convolution, a row is set to NaN.
    """

    function: Callable[..., Sequence[Expr]]
    tap_count: int
    result_count: int


class _WeightStrides(NamedTuple):
    group: Extent
    column: Extent
    channel: Extent


class _WeightBlock(NamedTuple):
    """One vector of columns, for a range of channels."""

    weight: IRValue  # The address of the first column.
    panel: Index
    panel_offset: Index  # That of the vector within a row.
    channels: tuple[Index, Index]


def make_pack_launch(
    convolution: Convolution,
    tile: TileShape,
    flag_count: int = 0,
    transform: WeightTransform | None = None,
) -> KernelLaunch:
    """Return the launch that packs the weight. `transform` gets the taps in source order."""
    launch = _make_launch(_emit_pack, (tile, transform), convolution, tile, flag_count)
    is_flipped = transform is not None and convolution.is_adjoint
    return launch._replace(table=launch.table[::-1]) if is_flipped else launch


def make_unpack_launch(convolution: Convolution, tile: TileShape, split_count: int) -> KernelLaunch:
    """Return the launch that sums `split_count` packed gradients into the result."""
    return _make_launch(_emit_unpack, (tile,), convolution, tile, split_count)


def _make_launch(
    emit: Callable[..., None],
    config: tuple[TileShape | WeightTransform | None, ...],
    convolution: Convolution,
    tile: TileShape,
    last_argument: int,
) -> KernelLaunch:
    panels, weight = make_panels(convolution, tile), convolution.weight
    output_stride, *tap_strides, input_stride = weight.strides
    strides = _WeightStrides(
        weight.shape[0] // panels.group_count * output_stride, output_stride, input_stride
    )
    if convolution.is_adjoint:
        strides = strides._replace(column=input_stride, channel=output_stride)
    tap_offsets = tuple(
        sum(map(operator.mul, tap, tap_strides))
        for tap in itertools.product(*map(range, convolution.kernel_shape))
    )
    return KernelLaunch(
        emit,
        config,
        (*panels, *strides, last_argument),
        panels.panel_count * divide_rounding_up(panels.channel_count, _CHANNELS_PER_TASK),
        2 * panels.panel_count * panels.row_count * tile.width,
        tap_offsets,
    )


def _emit_weight_blocks(
    kernel: KernelBuilder,
    tile: TileShape,
    weight: IRValue,
    panels: Panels,
    strides: _WeightStrides,
    body: Callable[[_WeightBlock], object],
) -> None:
    block_count = divide_rounding_up(panels.channel_count, _CHANNELS_PER_TASK)

    def emit_task(task: Index) -> None:
        panel, start = task // block_count, task % block_count * _CHANNELS_PER_TASK
        channels = start, (start + _CHANNELS_PER_TASK).minimum(panels.channel_count)
        group, group_panel = panel // panels.panels_per_group, panel % panels.panels_per_group

        def emit_vector(vector: Index) -> None:
            column = get_vector_column(tile, panels, group_panel, vector)
            offset = group * strides.group + column * strides.column
            pointer = offset_pointer(kernel, weight, tile.element_type, offset)
            body(_WeightBlock(pointer, panel, vector * tile.lane_count, channels))

        emit_range(kernel, 0, tile.vector_count, 1, emit_vector)

    emit_range(kernel, *get_task_range(kernel), 1, emit_task)


def _get_lane_pointers(
    kernel: IRBuilder, tile: TileShape, pointer: IRValue, stride: Index
) -> list[IRValue]:
    return [
        offset_pointer(kernel, pointer, tile.element_type, stride * lane)
        for lane in range(tile.lane_count)
    ]


def _gather_lanes(
    kernel: IRBuilder, tile: TileShape, pointers: Sequence[IRValue], offset: Index
) -> IRValue:
    scalars = [kernel.emit_load(x, tile.element_type, offset.value) for x in pointers]
    vector = kernel.emit_splat(scalars[0], tile.lane_count)
    for lane, scalar in enumerate(scalars[1:], 1):
        vector = kernel.emit_instruction(
            f"insertelement {vector}, {scalar}, i32 {lane}", tile.element_type, tile.lane_count
        )
    return vector


def _has_small_tap(kernel: IRBuilder, magnitudes: Sequence[IRValue]) -> IRValue:
    """Return whether two taps differ by more than `_MAX_TAP_RATIO`, given a vector for each."""
    element_type = magnitudes[0].element_type
    maxima = [
        kernel.emit_intrinsic("vector.reduce.fmax", x, scalar_result_type=element_type)
        for x in magnitudes
    ]
    smallest, largest = (
        reduce(partial(kernel.emit_intrinsic, name), maxima) for name in ("minnum", "maxnum")
    )
    limit = kernel.emit_binary("fmul", smallest, make_literal(_MAX_TAP_RATIO, element_type))
    return kernel.emit_binary("fcmp ogt", largest, limit)


def _emit_pack(
    kernel: KernelBuilder,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    tile: TileShape,
    transform: WeightTransform | None,
) -> None:
    _, weight, _, workspace = pointers
    panels, strides = Panels(*arguments[:5]), _WeightStrides(*arguments[5:8])
    tap_offsets, packed = get_launch_table(kernel, arguments), get_packed_weights(kernel, workspace)
    tap_count = panels.row_count // panels.channel_count

    def emit_block(block: _WeightBlock) -> None:
        lanes = _get_lane_pointers(kernel, tile, block.weight, strides.column)

        def store_row(vector: IRValue, row: Index) -> None:
            kernel.emit_store(vector, packed, (row * tile.width + block.panel_offset).value)

        def copy_tap(tap: Index) -> None:
            tap_offset = load_int64(kernel, tap_offsets, tap)
            first_row = (block.panel * tap_count + tap) * panels.channel_count

            def copy_channel(channel: Index) -> None:
                offset = channel * strides.channel + tap_offset
                store_row(_gather_lanes(kernel, tile, lanes, offset), first_row + channel)

            emit_range(kernel, *block.channels, 1, copy_channel)

        def transform_taps(tap_set: Index) -> None:
            assert transform is not None
            first_tap = tap_set * transform.tap_count
            taps = offset_pointer(kernel, tap_offsets, "i64", first_tap)
            matrix_rows = panels.row_count // transform.tap_count + TRANSFORM_SKEW_ROWS
            first_row = (
                block.panel * transform.result_count * matrix_rows + tap_set * panels.channel_count
            )

            def transform_channel(channel: Index, *magnitudes: IRValue) -> list[IRValue]:
                offset, row = channel * strides.channel, first_row + channel
                vectors = [
                    _gather_lanes(kernel, tile, lanes, offset + load_int64(kernel, taps, tap))
                    for tap in range(transform.tap_count)
                ]
                for result in emit_elementwise(kernel, transform.function, *vectors):
                    store_row(result, row)
                    row += matrix_rows
                return [
                    kernel.emit_binary("fadd", total, kernel.emit_intrinsic("fabs", x))
                    for total, x in zip(magnitudes, vectors, strict=True)
                ]

            start, stop = block.channels
            zeros = [make_zero_vector(kernel, tile)] * transform.tap_count
            magnitudes = emit_range(kernel, start, stop, 1, transform_channel, zeros)
            is_full = (stop - start).is_equal(_CHANNELS_PER_TASK)  # Few weights differ by chance.
            with kernel.emit_if(
                kernel.emit_binary("and", is_full, _has_small_tap(kernel, magnitudes))
            ):
                nan = make_literal(math.nan, tile.element_type)
                store_row(kernel.emit_splat(nan, tile.lane_count), first_row + start)

        if transform is None:
            emit_range(kernel, 0, tap_count, 1, copy_tap)
        else:
            emit_range(kernel, 0, tap_count // transform.tap_count, 1, transform_taps)

    with emit_if_flagged(kernel, workspace, arguments[8]):
        _emit_weight_blocks(kernel, tile, weight, panels, strides, emit_block)


def _emit_unpack(
    kernel: KernelBuilder, pointers: Sequence[IRValue], arguments: Sequence[Index], tile: TileShape
) -> None:
    _, _, weight_grad, workspace = pointers
    panels, strides = Panels(*arguments[:5]), _WeightStrides(*arguments[5:8])
    tap_offsets, packed = get_launch_table(kernel, arguments), get_packed_weights(kernel, workspace)
    tap_count, split_count = panels.row_count // panels.channel_count, arguments[8]
    split_stride = panels.panel_count * panels.row_count * tile.width

    def emit_block(block: _WeightBlock) -> None:
        lanes = _get_lane_pointers(kernel, tile, block.weight, strides.column)

        def copy_tap(tap: Index) -> None:
            tap_offset = load_int64(kernel, tap_offsets, tap)
            first_row = (block.panel * tap_count + tap) * panels.channel_count

            def copy_channel(channel: Index) -> None:
                packed_offset = (first_row + channel) * tile.width + block.panel_offset

                def add_split(split: Index, total: IRValue) -> list[IRValue]:
                    term = load_vector(kernel, tile, packed, split * split_stride + packed_offset)
                    return [kernel.emit_binary("fadd", total, term)]

                zeros = make_zero_vector(kernel, tile)
                (total,) = emit_range(kernel, 0, split_count, 1, add_split, [zeros])
                offset = channel * strides.channel + tap_offset
                for lane, pointer in enumerate(lanes):
                    scalar = kernel.emit_shuffle(total, total, [lane]) if lanes[1:] else total
                    kernel.emit_store(scalar, pointer, offset.value)

            emit_range(kernel, *block.channels, 1, copy_channel)

        emit_range(kernel, 0, tap_count, 1, copy_tap)

    _emit_weight_blocks(kernel, tile, weight_grad, panels, strides, emit_block)
