"""Dense to CSR conversion: one pass builds a non-zero bitmask, and a second compacts it."""

from __future__ import annotations

from dataclasses import dataclass

from anygrad.backend import dtypes
from anygrad.compiler.ir.expr import Buffer, CsrBuffers
from anygrad.compiler.ir.schedule import DenseToCsr, View
from anygrad_cupy.codegen.cost_model import WARPS_PER_BLOCK, KernelCost, ceil_div
from anygrad_cupy.codegen.subkernel import SubKernel


def get_row_capacity(row_length: int) -> int:
    """Return the maximum non-zero count of a CSR row. A row with more is read densely."""
    return max(row_length // 8, min(row_length, 64))


def _get_mask_word_count(row_length: int) -> int:
    return ceil_div(row_length, 32)


@dataclass(eq=False)
class NonzeroMask:
    """Sets one bit per non-zero of `matrix`, in both row-major and column-major 32-bit masks."""

    matrix: View
    row_masks: Buffer
    column_masks: Buffer
    description = "dense to CSR: mask non-zeros"

    @property
    def reads(self) -> list[Buffer]:
        return [self.matrix.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [self.row_masks, self.column_masks]

    def emit_kernel(self, subkernel: SubKernel) -> None:
        """Emit one warp per 32 x 32 tile."""
        (row_count, column_count), matrix = self.matrix.shape, self.matrix
        row_tiles = _get_mask_word_count(row_count)
        column_tiles = _get_mask_word_count(column_count)
        subkernel.cost = KernelCost(ceil_div(row_tiles * column_tiles, WARPS_PER_BLOCK), 8)
        subkernel.lines.append(f"""
            const int tile = block * {WARPS_PER_BLOCK} + threadIdx.x / WARP,
                lane = threadIdx.x % WARP;
            const int tile_row = tile / {column_tiles}, tile_column = tile % {column_tiles},
                column = tile_column * 32 + lane;
            unsigned column_mask = 0, row_mask = 0;
            #pragma unroll
            for (int i = 0; i < 32; ++i) {{
                const int row = min(tile_row * 32 + i, {row_count - 1});
                const int at = row * {matrix.strides[0]} + min(column, {column_count - 1});
                const bool is_set =
                    {subkernel.get_pointer(matrix.buffer)}[{matrix.offset} + at] != 0;
                column_mask |=
                    unsigned(is_set & (row == tile_row * 32 + i) & (column < {column_count})) << i;
            }}
            #pragma unroll
            for (int i = 0; i < 32; ++i) {{
                const unsigned bits = __ballot_sync(ALL_LANES, column_mask >> i & 1);
                if (i == lane) row_mask = bits;
            }}
            if (tile_row * 32 + lane < {row_count})
                {subkernel.get_pointer(self.row_masks)}[
                    (tile_row * 32 + lane) * {column_tiles} + tile_column] = row_mask;
            if (tile_row < {row_tiles} && column < {column_count})
                {subkernel.get_pointer(self.column_masks)}[
                    column * {row_tiles} + tile_row] = column_mask;
        """)


@dataclass(eq=False)
class Compaction:
    """Fills `csr` from `masks`. The range of a row that exceeds its capacity ends at -1."""

    matrix: View
    masks: Buffer
    csr: CsrBuffers
    description = "dense to CSR: compact non-zeros"

    @property
    def reads(self) -> list[Buffer]:
        return [self.matrix.buffer, self.masks]

    @property
    def writes(self) -> list[Buffer]:
        return list(self.csr)

    def emit_kernel(self, subkernel: SubKernel) -> None:
        """Emit one warp per row. Lanes interleave mask words, because non-zeros often cluster."""
        (row_count, row_length), matrix = self.matrix.shape, self.matrix
        word_count, capacity = _get_mask_word_count(row_length), get_row_capacity(row_length)
        row_ranges, col_indices, values = map(subkernel.get_pointer, self.csr)
        masks = subkernel.get_pointer(self.masks)
        subkernel.cost = KernelCost(ceil_div(row_count, WARPS_PER_BLOCK), 8)
        subkernel.lines.append(f"""
            const int warp = block * {WARPS_PER_BLOCK} + threadIdx.x / WARP,
                lane = threadIdx.x % WARP;
            const int outer_index = min(warp, {row_count - 1}),
                start = outer_index * {capacity};
            int lane_count = 0;
            #pragma unroll 8
            for (int word = lane; word < {word_count}; word += WARP)
                lane_count += __popc({masks}[outer_index * {word_count} + word]);
            int prefix_count = lane_count;
            for (int distance = 1; distance < 32; distance *= 2) {{
                const int lower_count =
                    __shfl_sync(ALL_LANES, prefix_count, (lane - distance) & 31);
                if (lane >= distance) prefix_count += lower_count;
            }}
            const int total = __shfl_sync(ALL_LANES, prefix_count, 31);
            const bool fits_capacity = warp < {row_count} && total <= {capacity};
            int next = start + prefix_count - lane_count;
            for (int word = lane; fits_capacity && word < {word_count}; word += WARP)
                for (unsigned bits = {masks}[outer_index * {word_count} + word];
                     bits; bits &= bits - 1)
                    {col_indices}[next++] = word * 32 + __ffs(bits) - 1;
            __syncwarp();
            #pragma unroll 4
            for (int k = start + lane; fits_capacity && k < start + total; k += WARP)
                {values}[k] = {subkernel.get_pointer(matrix.buffer, matrix.offset)}[
                    outer_index * {matrix.strides[0]} + {col_indices}[k] * {matrix.strides[1]}];
            if (warp < {row_count} && lane < 2)
                {row_ranges}[2 * outer_index + lane] =
                    lane == 0 ? start : fits_capacity ? start + total : -1;
        """)


def lower_dense_to_csr(node: DenseToCsr) -> list[NonzeroMask | Compaction]:
    matrix = node.matrix
    row_masks, column_masks = (
        Buffer(dtypes.int32, a * _get_mask_word_count(b))
        for a, b in (matrix.shape, matrix.shape[::-1])
    )
    passes: list[NonzeroMask | Compaction] = [
        NonzeroMask(matrix, row_masks, column_masks),
        Compaction(matrix, row_masks, node.csr),
    ]
    if node.csc is not None:
        passes.append(Compaction(matrix.transpose_matrix(), column_masks, node.csc))
    return passes
