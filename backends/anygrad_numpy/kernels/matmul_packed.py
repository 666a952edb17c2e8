"""The cache-blocked matmul kernel, which packs both operands on each thread's stack.

A block of `rhs` stays in the L2 cache as panels one tile wide. A few rows of `lhs` stay in the L1
cache while they are multiplied by each panel. Packing makes the speed independent of the strides.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from anygrad_numpy.codegen.ir_builder import IRValue
from anygrad_numpy.codegen.kernel_builder import KernelBuilder
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range
from anygrad_numpy.kernels.matmul_packing import MatrixPacker
from anygrad_numpy.kernels.matmul_tasks import (
    MatmulArguments,
    MatmulConfig,
    MatmulTask,
    VectorMemory,
    emit_tasks,
)
from anygrad_numpy.kernels.vectors import add_outer_product

if TYPE_CHECKING:
    from anygrad_numpy.codegen.jit import CpuInfo

MAX_BLOCK_DEPTH = 256
RHS_BLOCK_BYTES = 256 * 1024
MAX_TASK_COLUMN_COUNT = 1024
_LHS_BLOCK_ROW_COUNT = 24
_UNROLL_COUNT = 4
_CACHE_LINE_BYTES = 64


def get_tile_shape(cpu: CpuInfo, itemsize: int) -> tuple[int, int]:
    """Return the rows and columns of the tile that fills three quarters of the registers."""
    return cpu.register_count * 3 // 8, 2 * cpu.vector_bytes // itemsize


class _StridedRows(NamedTuple):
    pointer: IRValue
    stride: Index


def emit_packed_matmul(
    kernel: KernelBuilder,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    config: MatmulConfig,
) -> None:
    memory = VectorMemory(kernel, config.dtype)
    emit_tasks(memory, pointers, arguments, config, _PackedMatmulEmitter(memory, config).emit_task)


class _PackedMatmulEmitter:
    def __init__(self, memory: VectorMemory, config: MatmulConfig) -> None:
        self._memory, self._kernel, self._config = memory, memory.kernel, config
        self._tile_height, self._tile_width = get_tile_shape(memory.kernel.cpu, memory.itemsize)
        # One cache line of padding maps consecutive rows and panels to different cache sets.
        self._line_size = _CACHE_LINE_BYTES // memory.itemsize
        self._lhs_stride = MAX_BLOCK_DEPTH + self._line_size
        max_panel_count = MAX_TASK_COLUMN_COUNT // self._tile_width
        self._packed_lhs = memory.allocate_on_stack(_LHS_BLOCK_ROW_COUNT * self._lhs_stride)
        self._packed_rhs = memory.allocate_on_stack(
            RHS_BLOCK_BYTES // memory.itemsize + max_panel_count * self._line_size
        )
        self._bias = memory.allocate_on_stack(MAX_TASK_COLUMN_COUNT)
        self._edge_tile = memory.allocate_on_stack(self._tile_height * self._tile_width)

    def emit_task(self, sizes: MatmulArguments[Index], task: MatmulTask) -> None:
        memory, kernel = self._memory, self._kernel
        bias_count = Index(kernel, kernel.emit_select(task.adds_bias, task.column_count.value, 0))

        def copy_bias(column: Index) -> None:
            bias = memory.zeros
            if self._config.has_bias:
                bias = memory.load_vector(task.bias, column, memory.make_mask(bias_count - column))
            memory.store_value(bias, self._bias, column)

        def multiply_depth_block(block_index: Index) -> None:
            start = block_index * sizes.block_depth
            block = task._replace(
                lhs=memory.offset_pointer(task.lhs, start * sizes.lhs_depth_stride),
                rhs=memory.offset_pointer(task.rhs, start * sizes.rhs_depth_stride),
                depth=sizes.block_depth.minimum(task.depth - start),
            )
            # The first block adds its product to the bias, and the others to the result so far.
            is_first = block_index.is_equal(0)
            addend = _StridedRows(
                kernel.emit_select(is_first, self._bias, task.out),
                Index(kernel, kernel.emit_select(is_first, 0, sizes.column_count.value)),
            )
            self._multiply_block(sizes, block, addend)

        emit_range(kernel, 0, task.column_count, memory.lane_count, copy_bias)
        block_count = (task.depth + sizes.block_depth - 1) // sizes.block_depth
        emit_range(kernel, 0, block_count, 1, multiply_depth_block)

    def _multiply_block(
        self, sizes: MatmulArguments[Index], block: MatmulTask, addend: _StridedRows
    ) -> None:
        memory, kernel, width = self._memory, self._kernel, self._tile_width
        panel_stride = block.depth * width + self._line_size
        # Tiles have 3 or 2 units of rows, which together cover any count from 2 units up.
        row_unit, out = self._tile_height // 3, _StridedRows(block.out, sizes.column_count)

        def locate_rhs(k: Index, column: Index) -> IRValue:
            offset = column // width * panel_stride + column % width + k * width
            return memory.offset_pointer(self._packed_rhs, offset)

        def locate_lhs(row: Index, k: IndexLike) -> IRValue:
            return memory.offset_pointer(self._packed_lhs, row * self._lhs_stride + k)

        def multiply_rows(first_row: Index) -> None:
            row_count = (block.row_count - first_row).minimum(_LHS_BLOCK_ROW_COUNT)
            unit_count = ((row_count + (row_unit - 1)) // row_unit).maximum(2)
            padded_count = unit_count * row_unit
            short_start = padded_count - unit_count * 2 % 3 * (2 * row_unit)
            lhs = memory.offset_pointer(block.lhs, first_row * sizes.lhs_row_stride)
            packer = MatrixPacker(memory, locate_lhs, self._lhs_stride, row_count, padded_count)
            strides = (sizes.lhs_row_stride, sizes.lhs_depth_stride)
            packer.pack_matrix(lhs, strides, sizes.is_lhs_row_major, block.depth)

            next_lhs = memory.offset_pointer(lhs, _LHS_BLOCK_ROW_COUNT * sizes.lhs_row_stride)
            next_lhs = kernel.emit_select(
                first_row + row_count < block.row_count,
                next_lhs,
                memory.offset_pointer(block.lhs, block.depth * sizes.lhs_depth_stride),
            )

            def emit_tile_rows(start: IndexLike, stop: Index, height: int) -> None:
                def emit_tile_row(row: Index) -> None:
                    origin = first_row + row
                    tile_row = block._replace(lhs=locate_lhs(row, 0), row_count=row_count - row)
                    rows = [
                        x._replace(pointer=memory.offset_pointer(x.pointer, origin * x.stride))
                        for x in (addend, out)
                    ]
                    first_tile = row // self._tile_height * (block.column_count // width)
                    prefetch = partial(self._locate_prefetch, sizes, next_lhs, first_tile)
                    self._multiply_panels(tile_row, height, panel_stride, prefetch, *rows)

                emit_range(kernel, start, stop, height, emit_tile_row)

            emit_tile_rows(0, short_start, 3 * row_unit)
            emit_tile_rows(short_start, padded_count, 2 * row_unit)

        packer = MatrixPacker(memory, locate_rhs, width, block.depth, block.depth)
        strides = (sizes.rhs_depth_stride, sizes.rhs_column_stride)
        packer.pack_matrix(block.rhs, strides, sizes.is_rhs_row_major, block.column_count)
        emit_range(kernel, 0, block.row_count, _LHS_BLOCK_ROW_COUNT, multiply_rows)

    def _locate_prefetch(
        self, sizes: MatmulArguments[Index], next_lhs: IRValue, first_tile: Index, column: Index
    ) -> _StridedRows:
        """Return the part of the next `lhs` block that a tile prefetches, and its depth stride.

        A tile prefetches at every `_UNROLL_COUNT`-th depth. That covers one row of a row-major
        block, and `_UNROLL_COUNT` tiles cover one cache line of rows of a column-major block.
        """
        tile_index, last_row = first_tile + column // self._tile_width, _LHS_BLOCK_ROW_COUNT - 1
        row_offset = tile_index.minimum(last_row) * sizes.lhs_row_stride
        line_offset = tile_index % _UNROLL_COUNT * sizes.lhs_depth_stride
        line_offset += (tile_index // _UNROLL_COUNT * self._line_size).minimum(last_row)
        row, line = (self._memory.offset_pointer(next_lhs, x) for x in (row_offset, line_offset))
        address = self._kernel.emit_select(sizes.is_lhs_row_major > 0, row, line)
        return _StridedRows(address, sizes.lhs_depth_stride)

    def _multiply_panels(
        self,
        tile_row: MatmulTask,
        height: int,
        panel_stride: Index,
        locate_prefetch: Callable[[Index], _StridedRows],
        addend: _StridedRows,
        out: _StridedRows,
    ) -> None:
        """Emit one row of tiles. The last tile is one vector wide if that covers the columns."""
        memory, width, lane_count = self._memory, self._tile_width, self._memory.lane_count
        narrow_start = (tile_row.column_count + (lane_count - 1)) // width * width

        def emit_tile(column: Index, vector_count: int) -> None:
            tile = tile_row._replace(
                rhs=memory.offset_pointer(self._packed_rhs, column // width * panel_stride),
                column_count=tile_row.column_count - column,
            )
            tile_addend, tile_out = (
                x._replace(pointer=memory.offset_pointer(x.pointer, column)) for x in (addend, out)
            )
            for row in range(height):
                address = memory.offset_pointer(tile_out.pointer, out.stride * row + (width - 1))
                self._kernel.emit_prefetch(address)
            sums = self._multiply_tile(tile, height, vector_count, locate_prefetch(column))
            self._store_tile(tile, sums, vector_count, tile_addend, tile_out)

        emit_range(self._kernel, 0, narrow_start, width, lambda column: emit_tile(column, 2))
        with self._kernel.emit_if(narrow_start < tile_row.column_count):
            emit_tile(narrow_start, 1)

    def _multiply_tile(
        self, tile: MatmulTask, height: int, vector_count: int, prefetch: _StridedRows
    ) -> Sequence[IRValue]:
        memory, kernel = self._memory, self._kernel

        def add_products(step_count: int, k: Index, *initial: IRValue) -> Sequence[IRValue]:
            lhs = memory.offset_pointer(tile.lhs, k)
            rhs, sums = memory.offset_pointer(tile.rhs, k * self._tile_width), list(initial)
            if step_count > 1:
                kernel.emit_prefetch(memory.offset_pointer(prefetch.pointer, k * prefetch.stride))
            for step in range(step_count):
                row = [
                    memory.load_vector(rhs, step * self._tile_width + i * memory.lane_count)
                    for i in range(vector_count)
                ]
                column = [
                    memory.load_scalar(lhs, i * self._lhs_stride + step) for i in range(height)
                ]
                sums = add_outer_product(kernel, column, row, sums)
            return sums

        sums: Sequence[IRValue] = [memory.zeros] * (height * vector_count)
        start: IndexLike = 0
        if (height, vector_count) == (self._tile_height, 2):
            start = tile.depth // _UNROLL_COUNT * _UNROLL_COUNT
            sums = emit_range(
                kernel, 0, start, _UNROLL_COUNT, lambda *xs: add_products(_UNROLL_COUNT, *xs), sums
            )
        return emit_range(kernel, start, tile.depth, 1, lambda *xs: add_products(1, *xs), sums)

    def _store_tile(
        self,
        tile: MatmulTask,
        sums: Sequence[IRValue],
        vector_count: int,
        addend: _StridedRows,
        out: _StridedRows,
    ) -> None:
        """Store `addend + sums` in `out`. A tile that crosses an edge goes through the stack."""
        memory, kernel, lane_count = self._memory, self._kernel, self._memory.lane_count
        height, width = len(sums) // vector_count, vector_count * lane_count

        def add_addend(
            total: IRValue, row: IndexLike, column: IndexLike, mask: IRValue | None = None
        ) -> IRValue:
            previous = memory.load_vector(addend.pointer, addend.stride * row + column, mask)
            return kernel.emit_binary("fadd", total, previous)

        def store_edge_vector(column: Index) -> None:
            mask = memory.make_mask(tile.column_count - column)

            def store_row(row: Index) -> None:
                total = memory.load_vector(self._edge_tile, row * width + column)
                total = add_addend(total, row, column, mask)
                memory.store_value(total, out.pointer, out.stride * row + column, mask)

            emit_range(kernel, 0, tile.row_count.minimum(height), 1, store_row)

        is_edge = kernel.emit_binary("or", tile.row_count < height, tile.column_count < width)
        with kernel.emit_if(kernel.emit_binary("xor", is_edge, 1)):
            # All loads come first: one that follows a store 4 KiB away would wait for that store.
            origins = list(itertools.product(range(height), range(0, width, lane_count)))
            totals = [add_addend(x, *origin) for x, origin in zip(sums, origins, strict=True)]
            for total, (row, column) in zip(totals, origins, strict=True):
                memory.store_value(total, out.pointer, out.stride * row + column)
        with kernel.emit_if(is_edge):
            for i, total in enumerate(sums):
                memory.store_value(total, self._edge_tile, i * lane_count)
            emit_range(kernel, 0, width, lane_count, store_edge_vector)
