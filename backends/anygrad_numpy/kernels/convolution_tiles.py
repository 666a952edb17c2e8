"""The register tile, the weight layout and the workspace that the convolution kernels share.

A group's weight matrix has a row for each tap and source channel, and a column for each
destination channel. It is stored in panels of `TileShape.width` columns. A vector that would
extend past the last column is moved back to end there, so that no access needs a mask.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from anygrad_numpy.codegen.ir_builder import LLVM_TYPES, IRBuilder, IRValue, make_literal
from anygrad_numpy.kernels.convolution_regions import Convolution
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range, to_operand

if TYPE_CHECKING:
    from anygrad_numpy.codegen.jit import CpuInfo
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder

Extent: TypeAlias = Any  # An `int` in a plan, and an `Index` in a kernel.

MAX_TILE_ROWS = 8  # Each row's address takes a general-purpose register.
_MAX_TILE_VECTORS = 4
_MIN_POWER_OF_TWO_LANES = 8
_PIPELINED_FMA_COUNT = 10  # A tile with fewer accumulators is bound by latency or by loads.
_UNROLL_FACTOR = 4
# The workspace starts with one int64 flag for each task of a Winograd kernel.
FLAG_BYTES = 4096
MAX_FLAG_COUNT = FLAG_BYTES // 8


class TileShape(NamedTuple):
    element_type: str
    lane_count: int
    vector_count: int
    row_count: int

    @property
    def width(self) -> int:
        return self.lane_count * self.vector_count

    @property
    def item_size(self) -> int:
        return 4 if self.element_type == "float" else 8


class Panels(NamedTuple):
    """The extents of the packed weight matrices."""

    group_count: Extent
    panels_per_group: Extent
    channel_count: Extent
    column_count: Extent
    row_count: Extent

    @property
    def panel_count(self) -> Extent:
        return self.group_count * self.panels_per_group


def divide_rounding_up(dividend: Extent, divisor: Extent) -> Extent:
    return (dividend + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def get_target_task_count(thread_count: int) -> int:
    """Return how many tasks balance the load, for kernels in which each task has a fixed cost."""
    return 1 if thread_count == 1 else 2 * thread_count


def choose_tile_shape(convolution: Convolution, cpu: CpuInfo) -> TileShape:
    """Return the tile that covers the columns in the fewest cycles."""
    dtype, column_count = convolution.source.dtype, convolution.column_count
    lane_count = min(cpu.vector_bytes // (4 if dtype == "float32" else 8), column_count)
    if lane_count > _MIN_POWER_OF_TWO_LANES:
        lane_count = 1 << (lane_count.bit_length() - 1)

    def make_tile(vector_count: int) -> TileShape:
        row_count = min((cpu.register_count - 1) // vector_count - 1, MAX_TILE_ROWS)
        return TileShape(LLVM_TYPES[dtype], lane_count, vector_count, row_count)

    def estimate_cost(tile: TileShape) -> tuple[float, int]:
        cycles = max(tile.row_count * tile.vector_count, _PIPELINED_FMA_COUNT)
        panel_count = divide_rounding_up(column_count, tile.width)
        return panel_count * cycles / tile.row_count, abs(tile.row_count - 6)

    tiles = map(make_tile, range(1, _MAX_TILE_VECTORS + 1))
    return min((tile for tile in tiles if tile.row_count >= 4), key=estimate_cost)


def make_panels(convolution: Convolution, tile: TileShape) -> Panels:
    return Panels(
        convolution.options.groups,
        divide_rounding_up(convolution.column_count, tile.width),
        convolution.channel_count,
        convolution.column_count,
        convolution.row_count,
    )


def offset_pointer(
    kernel: IRBuilder, pointer: IRValue, element_type: str, offset: IndexLike
) -> IRValue:
    return kernel.emit_gep(pointer, element_type, to_operand(offset))


def load_int64(kernel: IRBuilder, table: IRValue, index: IndexLike) -> Index:
    return Index(kernel, kernel.emit_load(table, "i64", to_operand(index)))


def load_vector(kernel: IRBuilder, tile: TileShape, pointer: IRValue, offset: IndexLike) -> IRValue:
    return kernel.emit_load(pointer, tile.element_type, to_operand(offset), tile.lane_count)


def make_zero_vector(kernel: IRBuilder, tile: TileShape) -> IRValue:
    return kernel.emit_splat(make_literal(0, tile.element_type), tile.lane_count)


def make_zero_tile(kernel: IRBuilder, tile: TileShape) -> list[IRValue]:
    return [make_zero_vector(kernel, tile)] * (tile.row_count * tile.vector_count)


def emit_zero_fill(kernel: IRBuilder, tile: TileShape, pointer: IRValue, size: Index) -> None:
    """Zero `size` elements, which must be a multiple of the lane count."""
    zeros = make_zero_vector(kernel, tile)
    emit_range(
        kernel, 0, size, tile.lane_count, lambda i: kernel.emit_store(zeros, pointer, i.value)
    )


def allocate_table(kernel: IRBuilder, word_count: int) -> IRValue:
    """Return stack memory. It must be allocated before the kernel's first branch."""
    return kernel.emit_instruction(f"alloca i64, i64 {word_count}, align 64", "ptr")


def get_launch_table(kernel: KernelBuilder, arguments: Sequence[Index]) -> IRValue:
    return kernel.emit_gep(kernel.get_pointer(None, 0), "i64", len(arguments))


def get_task_range(kernel: KernelBuilder) -> tuple[Index, Index]:
    return Index(kernel, kernel.begin), Index(kernel, kernel.end)


def get_packed_weights(kernel: IRBuilder, workspace: IRValue) -> IRValue:
    return kernel.emit_gep(workspace, "i8", FLAG_BYTES)


def get_vector_column(tile: TileShape, panels: Panels, panel: Index, vector: IndexLike) -> Index:
    """Return the first column of `vector` in its group. `panel` counts within the group."""
    column = panel * tile.width + vector * tile.lane_count
    return column.minimum(panels.column_count - tile.lane_count)


def emit_if_flagged(
    kernel: IRBuilder, workspace: IRValue, flag_count: Index
) -> AbstractContextManager[None]:
    """Run the block if `flag_count` is 0, or if one of that many flags is set."""

    def add_flag(index: Index, is_set: IRValue) -> list[IRValue]:
        return [kernel.emit_binary("or", is_set, load_int64(kernel, workspace, index) > 0)]

    (is_set,) = emit_range(kernel, 0, flag_count, 1, add_flag, [flag_count.is_equal(0)])
    return kernel.emit_if(is_set)


def emit_blocked_range(
    kernel: IRBuilder, size: Index, block_size: int, body: Callable[[Index, Index], None]
) -> None:
    """Emit `body(start, count)` for consecutive blocks of `range(size)`."""
    emit_range(kernel, 0, size, block_size, lambda i: body(i, (size - i).minimum(block_size)))


def emit_unrolled_loop(
    kernel: IRBuilder,
    count: Index,
    body: Callable[..., Sequence[IRValue]],
    carried: Sequence[IRValue],
) -> Sequence[IRValue]:
    """Emit `count` times `carried = body(*carried)`. A shorter loop's exit is predicted better."""

    def repeat_body(_: Index, *values: IRValue) -> Sequence[IRValue]:
        results: Sequence[IRValue] = values
        for _iteration in range(_UNROLL_FACTOR):
            results = body(*results)
        return results

    carried = emit_range(kernel, 0, count // _UNROLL_FACTOR, 1, repeat_body, carried)
    return emit_range(kernel, 0, count % _UNROLL_FACTOR, 1, lambda _, *x: body(*x), carried)


def accumulate_tile(
    kernel: IRBuilder,
    tile: TileShape,
    row_pointers: Sequence[IRValue],
    row_offset: Index,
    panel_row: IRValue,
    sums: Sequence[IRValue],
) -> list[IRValue]:
    """Return `sums` plus the outer product of the scalars at `row_offset` and `panel_row`."""
    vector_offsets = range(0, tile.width, tile.lane_count)
    vectors = [load_vector(kernel, tile, panel_row, i) for i in vector_offsets]
    accumulators, results = iter(sums), []
    for pointer in row_pointers:
        scalar = kernel.emit_load(pointer, tile.element_type, row_offset.value)
        splat = kernel.emit_splat(scalar, tile.lane_count)
        results += [kernel.emit_intrinsic("fmuladd", splat, x, next(accumulators)) for x in vectors]
    return results


def emit_product_loop(
    kernel: IRBuilder,
    tile: TileShape,
    rows: Sequence[IRValue],
    panel: IRValue,
    axes: Sequence[Sequence[Extent]],
) -> Sequence[IRValue]:
    """Return the product of `rows` and `panel`, summed over the loop nest `axes`.

    Each axis is its size, its step in `rows` and its step in the rows of `panel`. The offsets are
    loop-carried, because LLVM does not strength-reduce a product of two variables.
    """

    def emit_axis(
        depth: int, offset: IRValue, pointer: IRValue, sums: Sequence[IRValue]
    ) -> Sequence[IRValue]:
        if depth == len(axes):
            return accumulate_tile(kernel, tile, rows, Index(kernel, offset), pointer, sums)
        size, row_step, panel_step = axes[depth]
        pointer_step = panel_step * tile.width

        def emit_step(offset: IRValue, pointer: IRValue, *sums: IRValue) -> list[IRValue]:
            results = emit_axis(depth + 1, offset, pointer, sums)
            next_pointer = offset_pointer(kernel, pointer, tile.element_type, pointer_step)
            return [(Index(kernel, offset) + row_step).value, next_pointer, *results]

        carried = [offset, pointer, *sums]
        if depth == len(axes) - 1:
            return emit_unrolled_loop(kernel, size, emit_step, carried)[2:]
        return emit_range(kernel, 0, size, 1, lambda _, *x: emit_step(*x), carried)[2:]

    return emit_axis(0, make_literal(0, "i64"), panel, make_zero_tile(kernel, tile))
