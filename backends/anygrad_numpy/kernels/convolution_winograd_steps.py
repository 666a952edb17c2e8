"""The steps of a Winograd task: locating patches, transforming them and multiplying matrices.

A patch is 2x2 destination pixels and the 4x4 source pixels under them. In three dimensions the
patches lie in the last two axes, and the taps along the depth extend the sum over the channels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple

from anygrad.compiler.ir.expr import Expr
from anygrad_numpy.codegen.ir_builder import IRValue, make_literal
from anygrad_numpy.kernels.convolution_tiles import (
    Extent,
    Panels,
    TileShape,
    allocate_table,
    divide_rounding_up,
    emit_product_loop,
    emit_zero_fill,
    get_packed_weights,
    get_task_range,
    load_int64,
    load_vector,
    offset_pointer,
)
from anygrad_numpy.kernels.convolution_winograd_transforms import transform_source
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range
from anygrad_numpy.kernels.vectors import emit_elementwise

if TYPE_CHECKING:
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder

MATRIX_COUNT = 16
MAX_MATRIX_ROWS = 72  # Also the most patches in a block. It is a multiple of every tile's rows.
SKEW = 16  # Elements between two matrices, which keep them in different cache sets.
_SOURCE_SLOTS, _DESTINATION_SLOTS = range(16), range(16, 20)  # A patch's words in the table.


class Image(NamedTuple):
    depth: Extent
    height: Extent
    width: Extent
    batch_stride: Extent
    depth_stride: Extent
    row_stride: Extent
    column_stride: Extent
    padding_front: Extent
    padding_top: Extent
    padding_left: Extent


class Partition(NamedTuple):
    """The division of the work. Each task takes consecutive units of it."""

    task_count: Extent
    unit_count: Extent
    patch_count: Extent
    block_size: Extent  # In patches.
    source_width: Extent  # The columns of a source matrix.
    split_count: Extent = 1  # Of the patches, for the weight gradient.
    part_count: Extent = 1  # Of the panels, for the weight gradient.


class Scratch(NamedTuple):
    """Sizes and offsets in elements. Each task's memory starts with a pixel of zeros."""

    start: Extent  # From the packed weights.
    size: Extent
    discarded_pixel: Extent
    products: Extent
    grads: Extent
    sources: Extent


def get_matrix_stride(tile: TileShape) -> int:
    """Return the distance between two matrices that are a panel wide."""
    return MAX_MATRIX_ROWS * tile.width + SKEW


def get_source_stride(partition: Partition) -> Extent:
    return partition.block_size * partition.source_width + SKEW


class TaskEmitter:
    """Emits the steps that the two Winograd kernels share."""

    def __init__(
        self,
        kernel: KernelBuilder,
        tile: TileShape,
        arguments: Sequence[Index],
        images: tuple[IRValue, IRValue],
        workspace: IRValue,
    ) -> None:
        self._kernel, self._tile, self._workspace = kernel, tile, workspace
        self._source_pointer, self._destination_pointer = images
        self.panels = Panels(*arguments[:5])
        self._source, self._destination = Image(*arguments[5:15]), Image(*arguments[15:25])
        self.partition, self._scratch = Partition(*arguments[25:32]), Scratch(*arguments[32:])
        self._patch_table = allocate_table(kernel, MAX_MATRIX_ROWS * _DESTINATION_SLOTS.stop)
        self.packed = get_packed_weights(kernel, workspace)
        self.matrix_stride = get_matrix_stride(tile)
        self._source_stride = get_source_stride(self.partition)

    def offset_pointer(self, pointer: IRValue, offset: IndexLike) -> IRValue:
        return offset_pointer(self._kernel, pointer, self._tile.element_type, offset)

    def emit_tasks(self, body: Callable[[Index, Index], object]) -> None:
        """Emit `body(first_unit, stop_unit)` for each task, with its scratch memory set up."""
        kernel, scratch, partition = self._kernel, self._scratch, self.partition

        def emit_task(task: Index) -> None:
            self._flag = offset_pointer(kernel, self._workspace, "i64", task)
            kernel.emit_store(make_literal(0, "i64"), self._flag)
            self.zero_pixel = self.offset_pointer(self.packed, scratch.start + task * scratch.size)
            self.discarded_pixel, self._products, self.grads, self._sources = (
                self.offset_pointer(self.zero_pixel, offset) for offset in scratch[2:]
            )
            emit_zero_fill(kernel, self._tile, self.zero_pixel, scratch.discarded_pixel)
            body(*(partition.unit_count * (task + i) // partition.task_count for i in range(2)))

        emit_range(kernel, *get_task_range(kernel), 1, emit_task)

    def emit_unless_flagged(self) -> AbstractContextManager[None]:
        """Skip the block if this task's flag is set, because its results would be recomputed."""
        return self._kernel.emit_if(load_int64(self._kernel, self._flag, 0).is_equal(0))

    def fill_patch_table(
        self, start: Index, count: Index, depth_tap: Index, outside_destination: IRValue
    ) -> None:
        """Store the addresses of the pixels of `count` patches, from patch `start`."""
        kernel, source, destination = self._kernel, self._source, self._destination
        row_count, row_size = (destination.height + 1) // 2, (destination.width + 1) // 2

        def emit_row(row: Index) -> None:
            plane, y, first = row // row_count, row % row_count * 2, row * row_size
            sample, z = plane // destination.depth, plane % destination.depth
            source_rows = self._locate_rows(
                source, self._source_pointer, sample, z + depth_tap, y, 4
            )
            destination_rows = self._locate_rows(
                destination, self._destination_pointer, sample, z, y, 2
            )

            def emit_patch(column: Index) -> None:
                slots, x = self._locate_patch(first - start + column), column * 2
                pixels = [
                    *self._locate_pixels(source, source_rows, x, self.zero_pixel),
                    *self._locate_pixels(destination, destination_rows, x, outside_destination),
                ]
                for slot, pixel in enumerate(pixels):
                    kernel.emit_store(pixel, slots, slot)

            columns = (start - first).maximum(0), (start + count - first).minimum(row_size)
            emit_range(kernel, *columns, 1, emit_patch)

        rows = start // row_size, divide_rounding_up(start + count, row_size)
        emit_range(kernel, *rows, 1, emit_row)

    def _is_in_range(self, index: Index, size: Index) -> IRValue:
        return self._kernel.emit_binary("icmp ult", index.value, size.value)

    def _locate_rows(
        self, image: Image, pointer: IRValue, sample: Index, z: Index, y: Index, count: int
    ) -> list[tuple[IRValue, Index]]:
        """Return the address and the width of `count` rows. A row of padding has width 0."""
        kernel, z, rows = self._kernel, z - image.padding_front, []
        plane = sample * image.batch_stride + z * image.depth_stride
        width = kernel.emit_select(self._is_in_range(z, image.depth), image.width.value, 0)
        for row in (y - image.padding_top + i for i in range(count)):
            row_width = kernel.emit_select(self._is_in_range(row, image.height), width, 0)
            address = self.offset_pointer(pointer, plane + row * image.row_stride)
            rows.append((address, Index(kernel, row_width)))
        return rows

    def _locate_pixels(
        self, image: Image, rows: Sequence[tuple[IRValue, Index]], x: Index, outside: IRValue
    ) -> list[IRValue]:
        """Return the addresses of a square of pixels, with `outside` for those in the padding."""
        columns = [x - image.padding_left + i for i in range(len(rows))]
        return [
            self._kernel.emit_select(
                self._is_in_range(column, width),
                self.offset_pointer(address, column * image.column_stride),
                outside,
            )
            for address, width in rows
            for column in columns
        ]

    def _locate_patch(self, patch: Index) -> IRValue:
        offset = patch * _DESTINATION_SLOTS.stop
        return offset_pointer(self._kernel, self._patch_table, "ptr", offset)

    def load_pixel_pointers(self, patch: Index, slots: range = _DESTINATION_SLOTS) -> list[IRValue]:
        table = self._locate_patch(patch)
        return [self._kernel.emit_load(table, "ptr", slot) for slot in slots]

    def transform_vectors(
        self, function: Callable[..., list[Expr]], pointers: Sequence[IRValue], offset: IndexLike
    ) -> list[IRValue]:
        vectors = [load_vector(self._kernel, self._tile, pointer, offset) for pointer in pointers]
        return emit_elementwise(self._kernel, function, *vectors)

    def transform_sources(
        self, count: Index, first_channel: Extent, channel_count: Index, first_column: Extent
    ) -> None:
        """Fill the source matrices, a row for each patch. `channel_count` is at least a vector."""
        kernel, lane_count = self._kernel, self._tile.lane_count

        def emit_patch(patch: Index) -> None:
            row_offset = patch * self.partition.source_width + first_column
            row = self.offset_pointer(self._sources, row_offset)

            def emit_vector(start: Index) -> None:
                channel = start.minimum(channel_count - lane_count)
                pixels = self.load_pixel_pointers(patch, _SOURCE_SLOTS)
                pointer = self.offset_pointer(row, channel)
                self._prefetch_pixels(patch, pixels, first_channel, channel)
                for x in self.transform_vectors(transform_source, pixels, channel + first_channel):
                    kernel.emit_store(x, pointer)
                    pointer = self.offset_pointer(pointer, self._source_stride)

            emit_range(kernel, 0, channel_count, lane_count, emit_vector)

        emit_range(kernel, 0, count, 1, emit_patch)

    def _prefetch_pixels(
        self, patch: Index, sources: Sequence[IRValue], first_channel: Extent, channel: Index
    ) -> None:
        """Prefetch the patch's destination, and the source that the patch below it adds."""
        for pixel in self.load_pixel_pointers(patch):
            self._kernel.emit_prefetch(self.offset_pointer(pixel, channel))
        offset = channel + first_channel + self._source.row_stride * 2
        for pixel in (*sources[10:12], *sources[14:]):
            self._kernel.emit_prefetch(self.offset_pointer(pixel, offset))

    def multiply_matrices(
        self, rows: tuple[Index, Extent], terms: tuple[Index, Extent], rhs: IRValue, stride: Extent
    ) -> None:
        """Fill the product matrices with the source matrices times the panels at `rhs`.

        `rows` and `terms` are the size and the stride of the two axes of a source matrix. It has
        at least a tile of rows.
        """
        kernel, tile = self._kernel, self._tile
        row_count, row_stride = rows

        def emit_matrix(matrix: Index) -> None:
            lhs = self.offset_pointer(self._sources, matrix * self._source_stride)
            panel = self.offset_pointer(rhs, matrix * stride)
            products = self.offset_pointer(self._products, matrix * self.matrix_stride)

            def emit_tile(start: Index) -> None:
                start = start.minimum(row_count - tile.row_count)
                pointers = [self.offset_pointer(lhs, start * row_stride)]
                while len(pointers) < tile.row_count:
                    pointers.append(self.offset_pointer(pointers[-1], row_stride))
                # LLVM would otherwise recompute these sums in each iteration.
                pointers = [kernel.emit_instruction(f"freeze {x}", "ptr") for x in pointers]
                sums = emit_product_loop(kernel, tile, pointers, panel, [(*terms, 1)])
                destination = self.offset_pointer(products, start * tile.width)
                for i, vector in enumerate(sums):
                    kernel.emit_store(vector, destination, i * tile.lane_count)

            emit_range(kernel, 0, row_count, tile.row_count, emit_tile)

        emit_range(kernel, 0, MATRIX_COUNT, 1, emit_matrix)

    def emit_vectors(
        self, start: IndexLike, stop: Index, body: Callable[[Index, Index, Index], None]
    ) -> None:
        """Emit `body(row, vector, offset)` for some rows of a matrix that is a panel wide."""
        kernel, tile = self._kernel, self._tile

        def emit_row(row: Index) -> None:
            def emit_vector(vector: Index) -> None:
                body(row, vector, row * tile.width + vector * tile.lane_count)

            emit_range(kernel, 0, tile.vector_count, 1, emit_vector)

        emit_range(kernel, start, stop, 1, emit_row)

    def transform_products(
        self, function: Callable[..., list[Expr]], offset: Index
    ) -> list[IRValue]:
        """Return `function` of the product matrices at `offset`, and flag non-finite results."""
        kernel, first = self._kernel, self.offset_pointer(self._products, offset)
        pointers = [self.offset_pointer(first, i * self.matrix_stride) for i in range(MATRIX_COUNT)]
        results = self.transform_vectors(function, pointers, 0)
        total = reduce(partial(kernel.emit_binary, "fadd"), results)
        difference = kernel.emit_binary("fsub", total, total)
        is_nan = kernel.emit_binary("fcmp uno", difference, difference)
        with kernel.emit_if(
            kernel.emit_intrinsic("vector.reduce.or", is_nan, scalar_result_type="i1")
        ):
            kernel.emit_store(make_literal(1, "i64"), self._flag)
        return results
