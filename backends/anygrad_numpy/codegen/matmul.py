"""A register-tiled matmul for static shapes. Large matmuls use `kernels.matmul` instead."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

from anygrad.backend.config import settings
from anygrad.compiler.ir.schedule import Matmul, View
from anygrad_numpy.codegen.ir_builder import LLVM_TYPES, IntOperand, IRValue, make_literal
from anygrad_numpy.codegen.kernel_builder import KernelBuilder

MAX_PANEL_K = 1536  # The largest K for which a packed panel fits the L2 cache and the stack.
_LARGE_STRIDE_BYTES = 1024  # Rows with this stride map to few cache sets, and conflict.
_MIN_ROWS_FOR_PACKING = 32
_PREFETCH_DISTANCE = 12
_MAX_FLOAT32_CONTRACTION_SIZE, _K_BLOCK_SIZE = 4096, 512


class MatmulEmitter:
    """Emits a kernel whose task is one tile of `out`, held in registers for the whole K loop.

    Consecutive tasks share one column panel of `rhs`. If the layout of `rhs` is inefficient, each
    thread first packs that panel into contiguous rows on its stack.
    """

    def __init__(self, kernel: KernelBuilder, matmul: Matmul) -> None:
        self._kernel, self._matmul = kernel, matmul
        cpu, dtype = kernel.cpu, matmul.out.buffer.dtype
        self._row_count, self._column_count = matmul.out.shape[-2:]
        self._contraction_size = matmul.lhs.shape[-1]
        self._element_type = LLVM_TYPES[dtype.name]
        self._lane_count = cpu.vector_bytes // dtype.itemsize
        vectors_per_row = _get_balanced_tile_size(
            -(-self._column_count // self._lane_count), cpu.register_count // 8
        )
        self._tile_width = vectors_per_row * self._lane_count
        self._tile_height = _get_balanced_tile_size(
            self._row_count, min(12, cpu.register_count * 3 // 4 // vectors_per_row)
        )
        self._itemsize = dtype.itemsize
        has_slow_layout = (
            abs(matmul.rhs.strides[-2]) * dtype.itemsize >= _LARGE_STRIDE_BYTES
            or self._column_count % self._lane_count
        )
        benefits_from_packing = (
            has_slow_layout
            and self._row_count >= _MIN_ROWS_FOR_PACKING
            and self._contraction_size <= MAX_PANEL_K
        )
        self._packs_rhs = bool(benefits_from_packing) or matmul.rhs.strides[-1] != 1

    def emit_kernel(self) -> None:
        kernel = self._kernel
        matmul = self._matmul
        height = self._tile_height
        width = self._tile_width
        row_block_count, panel_count = self._get_row_block_count(), -(-self._column_count // width)
        tiles_per_block = -(-self._row_count // (height * row_block_count))
        task_shape = (
            math.prod(matmul.out.shape[:-2]),
            row_block_count,
            panel_count,
            tiles_per_block,
        )
        panel_size = self._contraction_size * width if self._packs_rhs else 0
        packed_panel = kernel.emit_instruction(
            f"alloca {self._element_type}, i64 {panel_size}, align 64", "ptr"
        )

        def emit_task(task_index: IRValue, packed_panel_index: IRValue) -> list[IRValue]:
            batch_index, row_block, tile_column, tile_row = kernel.unravel_index(
                task_index, task_shape
            )
            panel_index = kernel.emit_affine_index(tile_column, (batch_index, panel_count))
            tile_row = kernel.emit_affine_index(tile_row, (row_block, tiles_per_block))
            # The last tile overlaps the previous one, so only one tile height is needed.
            first_row = kernel.emit_intrinsic(
                "umin",
                *kernel.broadcast_operands(
                    kernel.emit_affine_index(0, (tile_row, height)), self._row_count - height
                ),
            )
            first_column = kernel.emit_affine_index(0, (tile_column, width))
            a, b, out = (
                self._emit_tile_address(view, batch_index, *origin)
                for view, origin in (
                    (matmul.lhs, (first_row, 0)),
                    (matmul.rhs, (0, first_column)),
                    (matmul.out, (first_row, first_column)),
                )
            )
            full_panel_count, remainder = divmod(self._column_count, width)
            for column_count, comparison in (
                (width if full_panel_count else 0, "icmp ult"),
                (remainder, "icmp eq"),
            ):
                if not column_count:
                    continue
                with kernel.emit_if(kernel.emit_binary(comparison, tile_column, full_panel_count)):
                    if self._packs_rhs:
                        is_stale = kernel.emit_binary("icmp ne", panel_index, packed_panel_index)
                        with kernel.emit_if(is_stale):
                            self._pack_panel(b, packed_panel, column_count)
                    panel = packed_panel if self._packs_rhs else b
                    self._emit_microkernel(a, panel, out, column_count)
            return [panel_index]

        kernel.task_count = math.prod(task_shape)
        kernel.estimated_cycles = matmul.mac_count // min(self._lane_count, self._column_count) // 2
        kernel.emit_loop(kernel.begin, kernel.end, 1, emit_task, [make_literal(-1, "i64")])

    def _get_row_block_count(self) -> int:
        """Return the number of row blocks, which form the outermost task dimension of a matrix.

        Loop kernels are also partitioned by rows, so each thread finds most data in its own cache.
        """
        lhs_size, rhs_size, out_size = (
            math.prod(x.shape[-2:]) for x in (self._matmul.lhs, self._matmul.rhs, self._matmul.out)
        )
        if math.prod(self._matmul.out.shape[:-2]) > 1 or lhs_size + out_size <= rhs_size:
            return 1
        return max(min(settings.thread_count, self._row_count // (4 * self._tile_height)), 1)

    def _emit_tile_address(
        self, view: View, batch_index: IntOperand, row: IntOperand, column: IntOperand
    ) -> IRValue:
        kernel = self._kernel
        indices = [*kernel.unravel_index(batch_index, self._matmul.out.shape[:-2]), row, column]
        offset = kernel.emit_affine_index(0, *zip(indices, view.strides, strict=True))
        return kernel.emit_gep(
            kernel.get_pointer(view.buffer, view.offset), self._element_type, offset
        )

    def _emit_microkernel(self, a: IRValue, b: IRValue, out: IRValue, column_count: int) -> None:
        kernel, element_type, matmul = self._kernel, self._element_type, self._matmul
        b_stride = self._tile_width if self._packs_rhs else matmul.rhs.strides[-2]
        a_row_stride, a_k_stride = matmul.lhs.strides[-2:]
        store_lanes = {
            column: min(self._lane_count, column_count - column)
            for column in range(0, column_count, self._lane_count)
        }
        load_lanes = (
            dict.fromkeys(store_lanes, self._lane_count) if self._packs_rhs else store_lanes
        )
        tile_offsets = [(row, column) for row in range(self._tile_height) for column in store_lanes]

        def add_outer_product(k: IRValue, *sums: IRValue) -> list[IRValue]:
            b_row = {
                j: kernel.emit_load(b, element_type, kernel.emit_affine_index(j, (k, b_stride)), n)
                for j, n in load_lanes.items()
            }
            a_column = kernel.emit_gep(
                a, element_type, kernel.emit_affine_index(0, (k, a_k_stride))
            )
            # The hardware prefetcher does not follow such large strides.
            if a_k_stride * self._itemsize >= _LARGE_STRIDE_BYTES:
                kernel.emit_prefetch(
                    kernel.emit_gep(a_column, element_type, _PREFETCH_DISTANCE * a_k_stride)
                )
            load_a_element = cache(
                lambda row: kernel.emit_load(a_column, element_type, row * a_row_stride)
            )
            return [
                kernel.emit_intrinsic(
                    "fmuladd",
                    kernel.emit_splat(load_a_element(row), accumulator.lane_count),
                    b_row[column],
                    accumulator,
                )
                for (row, column), accumulator in zip(tile_offsets, sums, strict=True)
            ]

        zeros = [
            kernel.emit_splat(make_literal(0, element_type), load_lanes[column])
            for _, column in tile_offsets
        ]
        sums = self._emit_contraction(add_outer_product, zeros)
        for (row, column), accumulator in zip(tile_offsets, sums, strict=True):
            if accumulator.lane_count > store_lanes[column]:
                accumulator = kernel.emit_shuffle(
                    accumulator, accumulator, range(store_lanes[column])
                )
            kernel.emit_store(accumulator, out, row * matmul.out.strides[-2] + column)

    def _emit_contraction(
        self, add_outer_product: Callable[..., list[IRValue]], zeros: list[IRValue]
    ) -> Sequence[IRValue]:
        """Emit the loop over K, and return the tile's sums.

        A long float32 contraction is split into blocks, whose sums are accumulated in float64.
        """
        kernel, k_size = self._kernel, self._contraction_size
        if self._element_type != "float" or k_size <= _MAX_FLOAT32_CONTRACTION_SIZE:
            return kernel.emit_loop(0, k_size, 1, add_outer_product, zeros)

        def add_block(start: IRValue, *accumulators: IRValue) -> list[IRValue]:
            stop = kernel.emit_binary("add", start, _K_BLOCK_SIZE)
            stop = kernel.emit_intrinsic("umin", *kernel.broadcast_operands(stop, k_size))
            sums = kernel.emit_loop(start, stop, 1, add_outer_product, zeros)
            return [
                kernel.emit_binary(
                    "fadd", accumulator, kernel.emit_cast("fpext", block_sum, "double")
                )
                for accumulator, block_sum in zip(accumulators, sums, strict=True)
            ]

        float64_zeros = [
            kernel.emit_splat(make_literal(0, "double"), zero.lane_count) for zero in zeros
        ]
        accumulators = kernel.emit_loop(0, k_size, _K_BLOCK_SIZE, add_block, float64_zeros)
        return [kernel.emit_cast("fptrunc", accumulator, "float") for accumulator in accumulators]

    def _round_up_to_lanes(self, column_count: int) -> int:
        return -(-column_count // self._lane_count) * self._lane_count

    def _pack_panel(self, b: IRValue, panel: IRValue, column_count: int) -> None:
        kernel, element_type, lane_count = self._kernel, self._element_type, self._lane_count
        row_stride, column_stride = self._matmul.rhs.strides[-2:]

        def copy_row(k: IRValue) -> None:
            row = self._pad_vector(
                kernel.emit_load(
                    b, element_type, kernel.emit_affine_index(0, (k, row_stride)), column_count
                ),
                self._round_up_to_lanes(column_count),
            )
            kernel.emit_store(row, panel, kernel.emit_affine_index(0, (k, self._tile_width)))

        def transpose_blocks(first_column: IRValue) -> None:
            # Out-of-range columns repeat the last one, and the last block overlaps the previous
            # one.
            last_column = make_literal(column_count - 1, "i64")
            block_k = min(lane_count, self._contraction_size)
            columns = (
                kernel.emit_intrinsic(
                    "umin", kernel.emit_binary("add", first_column, i), last_column
                )
                for i in range(lane_count)
            )
            starts = [
                kernel.emit_gep(
                    b, element_type, kernel.emit_affine_index(0, (column, column_stride))
                )
                for column in columns
            ]

            def transpose_block(k: IRValue) -> None:
                k = kernel.emit_intrinsic(
                    "umin", k, make_literal(self._contraction_size - block_k, "i64")
                )
                block = [
                    self._pad_vector(kernel.emit_load(start, element_type, k, block_k), lane_count)
                    for start in starts
                ]
                for i, row in enumerate(self._transpose_block(block)[:block_k]):
                    kernel.emit_store(
                        row,
                        panel,
                        kernel.emit_affine_index(
                            i * self._tile_width, (k, self._tile_width), (first_column, 1)
                        ),
                    )

            kernel.emit_loop(0, self._contraction_size, lane_count, transpose_block)

        if column_stride == 1:
            kernel.emit_loop(0, self._contraction_size, 1, copy_row)
        else:
            kernel.emit_loop(0, column_count, lane_count, transpose_blocks)

    def _pad_vector(self, vector: IRValue, lane_count: int) -> IRValue:
        if vector.lane_count in (1, lane_count):
            return self._kernel.emit_splat(vector, lane_count)
        return self._kernel.emit_shuffle(
            vector, vector, [min(i, vector.lane_count - 1) for i in range(lane_count)]
        )

    def _transpose_block(self, rows: Sequence[IRValue]) -> Sequence[IRValue]:
        """Transpose an n-by-n block by interleaving its two halves log2(n) times."""
        size, half = len(rows), len(rows) // 2
        masks = [[start + i // 2 + i % 2 * size for i in range(size)] for start in (0, half)]
        for _ in range(size.bit_length() - 1):
            rows = [
                self._kernel.emit_shuffle(rows[i], rows[i + half], mask)
                for i in range(half)
                for mask in masks
            ]
        return rows


def _get_balanced_tile_size(size: int, limit: int) -> int:
    """Return the tile size that covers `size` with the fewest equal tiles of at most `limit`."""
    return -(-size // -(-size // limit))
