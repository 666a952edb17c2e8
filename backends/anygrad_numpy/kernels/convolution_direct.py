"""Direct convolution and its gradients, as register-tiled products over `convolution_regions`.

The output and the input gradient tile the pixels and sum over the weight's rows. The weight
gradient tiles the rows and sums over the pixels. Both broadcast scalars of the source in place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from anygrad_numpy.codegen.ir_builder import IRBuilder, IRValue
from anygrad_numpy.kernels.convolution_regions import (
    BOX_RANK,
    Convolution,
    Region,
    make_regions,
)
from anygrad_numpy.kernels.convolution_tiles import (
    MAX_TILE_ROWS,
    Extent,
    Panels,
    TileShape,
    accumulate_tile,
    allocate_table,
    divide_rounding_up,
    emit_blocked_range,
    emit_if_flagged,
    emit_product_loop,
    emit_unrolled_loop,
    emit_zero_fill,
    get_launch_table,
    get_packed_weights,
    get_target_task_count,
    get_task_range,
    get_vector_column,
    load_int64,
    load_vector,
    make_panels,
    make_zero_tile,
    offset_pointer,
)
from anygrad_numpy.kernels.index import Index, emit_range
from anygrad_numpy.kernels.plans import KernelLaunch

if TYPE_CHECKING:
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder

_TILES_PER_BLOCK = 16
_MAX_SUMMED_PIXELS, _MIN_SUMMED_PIXELS = 256, 48
_MAX_BLOCK_BYTES = 2**17  # The pixels of a block, and the panels of a task, each stay in L2.
_BOX_WORDS = 3 * BOX_RANK


class _Blocks(NamedTuple):
    """How the regions' pixels are divided. A block lies within one region."""

    region_count: Extent
    block_count: Extent
    block_size: Extent


class _RegionRecord(NamedTuple):
    """A region in the launch's table. Its boxes of pixels and of taps follow."""

    first_block: Extent
    stop_block: Extent
    pixel_count: Extent
    row_count: Extent
    source_offset: Extent
    destination_offset: Extent
    first_row: Extent


class _Block(NamedTuple):
    number: Index
    pixel_count: Index
    region: _RegionRecord
    taps: IRValue  # The address of the region's box of taps.


def _encode_regions(regions: Sequence[Region], block_size: int) -> tuple[_Blocks, tuple[int, ...]]:
    table: list[int] = []
    block_count = 0
    for region in regions:
        first_block, pixel_count = block_count, region.pixel_count
        block_count += divide_rounding_up(pixel_count, block_size)
        table += _RegionRecord(first_block, block_count, pixel_count, region.row_count, *region[2:])
        table += [word for axis in (*region.pixels, *region.taps) for word in axis]
    return _Blocks(len(regions), block_count, block_size), tuple(table)


def _estimate_cycles(regions: Sequence[Region], panels: Panels, tile: TileShape) -> int:
    vector_count: int = panels.panel_count * tile.vector_count
    return vector_count * sum(x.pixel_count * (x.row_count // 2 + 4) for x in regions)


def make_direct_launch(
    convolution: Convolution, tile: TileShape, flag_count: int = 0
) -> KernelLaunch:
    """Return the launch that computes the destination from the source and the packed weight."""
    regions, panels = make_regions(convolution), make_panels(convolution, tile)
    blocks, table = _encode_regions(regions, _TILES_PER_BLOCK * tile.row_count)
    group_stride = panels.channel_count * convolution.source.strides[-1]
    return KernelLaunch(
        _emit_direct,
        (tile,),
        (*panels, *blocks, group_stride, flag_count),
        blocks.block_count * panels.panel_count,
        _estimate_cycles(regions, panels, tile),
        table,
    )


def make_direct_grad_launch(
    convolution: Convolution,
    tile: TileShape,
    thread_count: int,
    split_count: int,
    flag_count: int = 0,
) -> KernelLaunch:
    """Return the launch that computes `split_count` packed terms of the weight gradient."""
    regions = [region for region in make_regions(convolution) if region.row_count]
    panels = make_panels(convolution, tile)
    pixel_bytes = (panels.channel_count + panels.column_count) * tile.item_size
    block_size = min(max(_MAX_BLOCK_BYTES // pixel_bytes, _MIN_SUMMED_PIXELS), _MAX_SUMMED_PIXELS)
    blocks, table = _encode_regions(regions, block_size)
    panels_per_task = min(
        _MAX_BLOCK_BYTES // (panels.row_count * tile.width * tile.item_size),
        panels.panel_count * split_count // get_target_task_count(thread_count),
    )
    part_count = divide_rounding_up(panels.panel_count, max(panels_per_task, 1))
    group_stride = panels.channel_count * convolution.source.strides[-1]
    return KernelLaunch(
        _emit_direct_grad,
        (tile,),
        (*panels, *blocks, group_stride, flag_count, split_count, part_count),
        split_count * part_count,
        _estimate_cycles(regions, panels, tile),
        table,
    )


def _load_box(kernel: IRBuilder, box: IRValue) -> list[list[Index]]:
    """Return the size and the two steps of each axis."""
    return [[load_int64(kernel, box, 3 * axis + i) for i in range(3)] for axis in range(BOX_RANK)]


def _allocate_offset_table(kernel: IRBuilder, count: int) -> IRValue:
    return allocate_table(kernel, 2 * (count + MAX_TILE_ROWS))


def _fill_offset_table(
    kernel: IRBuilder,
    table: IRValue,
    box: IRValue,
    start: Index,
    count: Index,
    origin: tuple[Extent, Extent],
) -> None:
    """Store the pair of offsets of `count` points of `box`, from the flat index `start`.

    The last pair is repeated, to complete the last tile.
    """
    *outer_axes, (run_size, source_step, other_step) = _load_box(kernel, box)
    stop = start + count

    def emit_run(run: Index) -> None:
        (source_offset, other_offset), quotient = origin, run
        for axis, (size, outer_source_step, outer_other_step) in enumerate(outer_axes[::-1], 1):
            index = quotient if axis == len(outer_axes) else quotient % size
            source_offset += index * outer_source_step
            other_offset += index * outer_other_step
            quotient //= size
        first = run * run_size

        def store_offsets(i: Index) -> None:
            slot = (first - start + i) * 2
            kernel.emit_store((source_offset + i * source_step).value, table, slot.value)
            kernel.emit_store((other_offset + i * other_step).value, table, (slot + 1).value)

        emit_range(
            kernel, (start - first).maximum(0), (stop - first).minimum(run_size), 1, store_offsets
        )

    emit_range(kernel, start // run_size, divide_rounding_up(stop, run_size), 1, emit_run)
    last_pair = offset_pointer(kernel, table, "i64", count * 2 - 2)
    pair = kernel.emit_load(last_pair, "i64", 0, 2)
    for i in range(1, MAX_TILE_ROWS):
        kernel.emit_store(pair, last_pair, 2 * i)


def _emit_blocks(
    kernel: IRBuilder,
    regions: IRValue,
    blocks: _Blocks,
    block_range: tuple[Index, Index],
    pixel_table: IRValue,
    body: Callable[[_Block], object],
) -> None:
    """Emit `body` for each block, after storing its pixels' offsets in `pixel_table`."""
    header_words = len(_RegionRecord._fields)

    def emit_region(index: Index) -> None:
        record = offset_pointer(kernel, regions, "i64", index * (header_words + 2 * _BOX_WORDS))
        region = _RegionRecord(*(load_int64(kernel, record, i) for i in range(header_words)))
        pixels = kernel.emit_gep(record, "i64", header_words)

        def emit_block(number: Index) -> None:
            start = (number - region.first_block) * blocks.block_size
            count = (region.pixel_count - start).minimum(blocks.block_size)
            origin = region.source_offset, region.destination_offset
            _fill_offset_table(kernel, pixel_table, pixels, start, count, origin)
            body(_Block(number, count, region, kernel.emit_gep(pixels, "i64", _BOX_WORDS)))

        start, stop = block_range
        emit_range(
            kernel,
            start.maximum(region.first_block),
            stop.minimum(region.stop_block),
            1,
            emit_block,
        )

    emit_range(kernel, 0, blocks.region_count, 1, emit_region)


def _load_row_pointers(
    kernel: IRBuilder, tile: TileShape, base: IRValue, table: IRValue, start: Index, scale: int = 1
) -> list[IRValue]:
    """Return `base` plus `scale` times the offset of each row of the tile at `start`."""
    pairs = offset_pointer(kernel, table, "i64", start * 2)
    return [
        offset_pointer(kernel, base, tile.element_type, load_int64(kernel, pairs, 2 * i) * scale)
        for i in range(tile.row_count)
    ]


def _locate_panel(
    kernel: IRBuilder,
    tile: TileShape,
    panels: Panels,
    panel: Index,
    source: IRValue,
    group_stride: Index,
) -> tuple[IRValue, list[Index]]:
    """Return the source of the panel's group, and the destination channel of each vector."""
    group, group_panel = panel // panels.panels_per_group, panel % panels.panels_per_group
    return offset_pointer(kernel, source, tile.element_type, group * group_stride), [
        group * panels.column_count + get_vector_column(tile, panels, group_panel, vector)
        for vector in range(tile.vector_count)
    ]


def _emit_direct(
    kernel: KernelBuilder, pointers: Sequence[IRValue], arguments: Sequence[Index], tile: TileShape
) -> None:
    """Emit the kernel whose task is one panel of one block."""
    source, _, destination, workspace = pointers
    panels, blocks = Panels(*arguments[:5]), _Blocks(*arguments[5:8])
    group_stride, flag_count = arguments[8:]
    pixel_table = _allocate_offset_table(kernel, _TILES_PER_BLOCK * tile.row_count)
    destination_offsets = kernel.emit_gep(pixel_table, "i64", 1)
    packed, panel_count = get_packed_weights(kernel, workspace), panels.panel_count
    begin, end = get_task_range(kernel)

    def emit_block(block: _Block) -> None:
        tap_axes, count = _load_box(kernel, block.taps), block.pixel_count

        def emit_panel(panel: Index) -> None:
            group, columns = _locate_panel(kernel, tile, panels, panel, source, group_stride)
            first_row = panel * panels.row_count + block.region.first_row
            weights = offset_pointer(kernel, packed, tile.element_type, first_row * tile.width)

            def emit_tile(start: Index) -> None:
                rows = _load_row_pointers(kernel, tile, group, pixel_table, start)
                sums = iter(emit_product_loop(kernel, tile, rows, weights, tap_axes))
                for pixel in _load_row_pointers(
                    kernel, tile, destination, destination_offsets, start
                ):
                    for column in columns:
                        kernel.emit_store(next(sums), pixel, column.value)

            emit_range(kernel, 0, count, tile.row_count, emit_tile)

        first_task = block.number * panel_count
        start, stop = (begin - first_task).maximum(0), (end - first_task).minimum(panel_count)
        emit_range(kernel, start, stop, 1, emit_panel)

    with emit_if_flagged(kernel, workspace, flag_count):
        block_range = begin // panel_count, divide_rounding_up(end, panel_count)
        regions = get_launch_table(kernel, arguments)
        _emit_blocks(kernel, regions, blocks, block_range, pixel_table, emit_block)


def _pack_pixels(
    kernel: IRBuilder,
    tile: TileShape,
    pixel_table: IRValue,
    pixel_count: Index,
    columns: Sequence[IRValue],
    panel: IRValue,
) -> None:
    """Copy the destination's vectors at `columns` to `panel`, so that they stay in L1."""

    def copy_pixel(pixel: Index) -> None:
        offset = load_int64(kernel, pixel_table, pixel * 2 + 1)
        row = offset_pointer(kernel, panel, tile.element_type, pixel * tile.width)
        for i, pointer in enumerate(columns):
            kernel.emit_store(load_vector(kernel, tile, pointer, offset), row, i * tile.lane_count)

    emit_range(kernel, 0, pixel_count, 1, copy_pixel)


def _sum_over_pixels(
    kernel: IRBuilder,
    tile: TileShape,
    pixel_table: IRValue,
    pixel_count: Index,
    rows: Sequence[IRValue],
    panel: IRValue,
) -> Sequence[IRValue]:
    def add_pixel(pair: IRValue, panel_row: IRValue, *sums: IRValue) -> Sequence[IRValue]:
        results = accumulate_tile(kernel, tile, rows, load_int64(kernel, pair, 0), panel_row, sums)
        next_row = kernel.emit_gep(panel_row, tile.element_type, tile.width)
        return [kernel.emit_gep(pair, "i64", 2), next_row, *results]

    carried = [pixel_table, panel, *make_zero_tile(kernel, tile)]
    return emit_unrolled_loop(kernel, pixel_count, add_pixel, carried)[2:]


def _add_to_rows(
    kernel: IRBuilder, tile: TileShape, rows: Sequence[IRValue], sums: Sequence[IRValue]
) -> None:
    """Add a tile to memory. All loads precede the stores, because rows can repeat."""
    slots = [(row, i) for row in rows for i in range(0, tile.width, tile.lane_count)]
    totals = [
        kernel.emit_binary("fadd", term, load_vector(kernel, tile, *slot))
        for slot, term in zip(slots, sums, strict=True)
    ]
    for slot, total in zip(slots, totals, strict=True):
        kernel.emit_store(total, *slot)


def _emit_direct_grad(
    kernel: KernelBuilder, pointers: Sequence[IRValue], arguments: Sequence[Index], tile: TileShape
) -> None:
    """Emit the kernel whose task sums one split of the blocks, for one part of the panels."""
    grad, source, _, workspace = pointers
    panels, blocks = Panels(*arguments[:5]), _Blocks(*arguments[5:8])
    group_stride, flag_count, split_count, part_count = arguments[8:]
    rows_per_block, element_type = _TILES_PER_BLOCK * tile.row_count, tile.element_type
    pixel_table = _allocate_offset_table(kernel, _MAX_SUMMED_PIXELS)
    row_table = _allocate_offset_table(kernel, rows_per_block)
    grad_panel = allocate_table(kernel, _MAX_SUMMED_PIXELS * tile.width * tile.item_size // 8)
    row_indices = kernel.emit_gep(row_table, "i64", 1)
    packed, panel_count = get_packed_weights(kernel, workspace), panels.panel_count
    panel_size = panels.row_count * tile.width

    def emit_task(task: Index) -> None:
        split, part = task // part_count, task % part_count
        first_panel, stop_panel = (panel_count * (part + i) // part_count for i in range(2))
        first_block, stop_block = (
            blocks.block_count * (split + i) // split_count for i in range(2)
        )

        def locate_sums(panel: Index) -> IRValue:
            offset = (split * panel_count + panel) * panel_size
            return offset_pointer(kernel, packed, element_type, offset)

        def emit_rows(block: _Block, first_row: Index, count: Index) -> None:
            origin = 0, block.region.first_row
            _fill_offset_table(kernel, row_table, block.taps, first_row, count, origin)

            def emit_panel(panel: Index) -> None:
                group, columns = _locate_panel(kernel, tile, panels, panel, source, group_stride)
                grads = [offset_pointer(kernel, grad, element_type, x) for x in columns]
                _pack_pixels(kernel, tile, pixel_table, block.pixel_count, grads, grad_panel)
                totals = locate_sums(panel)

                def emit_tile(start: Index) -> None:
                    rows = _load_row_pointers(kernel, tile, group, row_table, start)
                    sums = _sum_over_pixels(
                        kernel, tile, pixel_table, block.pixel_count, rows, grad_panel
                    )
                    rows = _load_row_pointers(kernel, tile, totals, row_indices, start, tile.width)
                    _add_to_rows(kernel, tile, rows, sums)

                emit_range(kernel, 0, count, tile.row_count, emit_tile)

            emit_range(kernel, first_panel, stop_panel, 1, emit_panel)

        def emit_block(block: _Block) -> None:
            emit_blocked_range(
                kernel, block.region.row_count, rows_per_block, lambda *x: emit_rows(block, *x)
            )

        size = (stop_panel - first_panel) * panel_size
        emit_zero_fill(kernel, tile, locate_sums(first_panel), size)
        regions = get_launch_table(kernel, arguments)
        _emit_blocks(kernel, regions, blocks, (first_block, stop_block), pixel_table, emit_block)

    with emit_if_flagged(kernel, workspace, flag_count):
        emit_range(kernel, *get_task_range(kernel), 1, emit_task)
