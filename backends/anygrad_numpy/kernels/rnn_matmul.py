"""The matmul of one time step: a few rows times a weight that is packed once for all steps.

A packed weight is a sequence of panels. Each holds `panel_width` columns as a row-major matrix,
whose row count is rounded up to whole vectors. The padding holds unspecified values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from anygrad_numpy.codegen.ir_builder import IRValue, make_literal
from anygrad_numpy.codegen.kernel_builder import KernelBuilder
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range, to_operand
from anygrad_numpy.kernels.vectors import add_outer_product, emit_lane_mask, load_masked

MAX_TILE_ROW_COUNT = 6
# A tile of fewer rows spans several panels, so that its accumulators hide the latency of an FMA.
_MIN_TILE_ROW_COUNT = 4

_Size = TypeVar("_Size", int, Index)


class VectorFormat(NamedTuple):
    element_type: str
    lane_count: int
    panel_width: int


class Matrix(NamedTuple):
    """The address of a matrix whose columns are adjacent. `row_stride` counts elements."""

    pointer: IRValue
    element_type: str
    row_stride: Index
    is_cached: bool = False  # If True, each time step accesses it, so it needs no prefetch.

    def slice_from(self, row: IndexLike = 0, column: IndexLike = 0) -> Matrix:
        offset = to_operand(column if row == 0 else self.row_stride * row + column)
        builder = self.row_stride.builder
        return self._replace(pointer=builder.emit_gep(self.pointer, self.element_type, offset))


def round_up(size: _Size, multiple: int) -> _Size:
    return (size + (multiple - 1)) // multiple * multiple


def emit_pack_kernel(
    kernel: KernelBuilder,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    operand_index: int,
    is_transposed: bool,
    vector_format: VectorFormat,
) -> None:
    """Pack a row-major operand, or its transpose, into the workspace. A task is one panel."""
    element_type, lane_count, panel_width = vector_format
    k_size, column_count, workspace_offset = arguments
    weight = Matrix(
        pointers[operand_index], element_type, k_size if is_transposed else column_count
    )
    panels = Matrix(pointers[-1], element_type, round_up(k_size, lane_count) * panel_width)

    def load_vector(row: Index, column: Index) -> IRValue:
        mask = emit_lane_mask(kernel, weight.row_stride - column, lane_count)
        return load_masked(kernel, weight.slice_from(row, column).pointer, element_type, mask)

    def emit_panel(panel: Index) -> None:
        destination = panels.slice_from(panel, workspace_offset).pointer

        def emit_block(k: Index, offset: Index) -> None:
            column = panel * panel_width + offset
            if is_transposed:
                rows = [(column + i).minimum(column_count - 1) for i in range(lane_count)]
                vectors = _transpose_vectors(kernel, [load_vector(row, k) for row in rows])
            else:
                vectors = [load_vector(k, column)]
            for i, vector in enumerate(vectors):
                kernel.emit_store(vector, destination, ((k + i) * panel_width + offset).value)

        def emit_rows(k: Index) -> None:
            emit_range(kernel, 0, panel_width, lane_count, lambda offset: emit_block(k, offset))

        emit_range(kernel, 0, k_size, lane_count if is_transposed else 1, emit_rows)

    emit_range(kernel, Index(kernel, kernel.begin), Index(kernel, kernel.end), 1, emit_panel)


def _transpose_vectors(kernel: KernelBuilder, vectors: list[IRValue]) -> list[IRValue]:
    """Transpose a square matrix of row vectors, by interleaving its two halves repeatedly."""
    size, half = len(vectors), len(vectors) // 2
    lanes = [lane for i in range(size) for lane in (i, size + i)]
    for _ in range(size.bit_length() - 1):
        vectors = [
            kernel.emit_shuffle(a, b, mask)
            for a, b in zip(vectors[:half], vectors[half:], strict=True)
            for mask in (lanes[:size], lanes[size:])
        ]
    return vectors


def emit_packed_matmul(
    kernel: KernelBuilder,
    vector_format: VectorFormat,
    lhs: Matrix,
    packed_weight: IRValue,
    out: Matrix,
    sizes: tuple[Index, Index, Index],
    step: Index,
    accumulates: bool = False,
) -> None:
    """Emit `out = lhs @ weight`, or `out += lhs @ weight`, for `sizes` of `(M, K, N)` with `M > 0`.

    The rows of `out` must be padded to whole panels. An odd `step` visits the panels in reverse,
    so that it starts with those that the previous step left in the cache.
    """
    element_type, lane_count, panel_width = vector_format
    row_count, k_size, column_count = sizes
    panels = Matrix(packed_weight, element_type, round_up(k_size, lane_count) * panel_width)
    panel_count = (column_count + (panel_width - 1)) // panel_width
    tile_count = (row_count + (MAX_TILE_ROW_COUNT - 1)) // MAX_TILE_ROW_COUNT
    tile_row_count = (row_count + tile_count - 1) // tile_count
    is_even_step, last_panel = (step % 2).is_equal(0), panel_count - 1
    vector_offsets = range(0, panel_width, lane_count)
    zeros = kernel.emit_splat(make_literal(0, element_type), lane_count)

    def emit_tile(first_row: Index, height: int, panel_indices: Sequence[Index]) -> None:
        # `freeze` gives each row a register. LLVM would derive each address from the previous one.
        lhs_rows = [
            kernel.emit_instruction(f"freeze {lhs.slice_from(first_row + i).pointer}", "ptr")
            for i in range(height)
        ]
        rhs_panels = [panels.slice_from(panel).pointer for panel in panel_indices]
        destinations = [
            (out.slice_from(first_row + i, panel * panel_width).pointer, offset)
            for i in range(height)
            for panel in panel_indices
            for offset in vector_offsets
        ]

        def emit_products(k: Index, *sums: IRValue) -> list[IRValue]:
            row = [
                kernel.emit_load(panel, element_type, (k * panel_width + offset).value, lane_count)
                for panel in rhs_panels
                for offset in vector_offsets
            ]
            column = [kernel.emit_load(pointer, element_type, k.value) for pointer in lhs_rows]
            return add_outer_product(kernel, column, row, sums)

        initial_sums = [
            kernel.emit_load(pointer, element_type, offset, lane_count) if accumulates else zeros
            for pointer, offset in destinations
        ]
        sums = emit_range(kernel, 0, k_size, 1, emit_products, initial_sums)
        for vector, destination in zip(sums, destinations, strict=True):
            kernel.emit_store(vector, *destination)

    def emit_panel(counter: Index) -> None:
        panel = Index(
            kernel, kernel.emit_select(is_even_step, counter.value, (last_panel - counter).value)
        )

        def dispatch_tile(tile: Index) -> None:
            first_row = tile * tile_row_count
            actual_height = tile_row_count.minimum(row_count - first_row)
            for height in range(1, MAX_TILE_ROW_COUNT + 1):
                span = max(_MIN_TILE_ROW_COUNT // height, 1)
                with (
                    kernel.emit_if(actual_height.is_equal(height)),
                    kernel.emit_if((panel % span).is_equal(0)),
                ):
                    # A span that passes the last panel computes that panel more than once.
                    others = [(panel + i).minimum(last_panel) for i in range(1, span)]
                    emit_tile(first_row, height, [panel, *others])

        emit_range(kernel, 0, tile_count, 1, dispatch_tile)

    emit_range(kernel, 0, panel_count, 1, emit_panel)
