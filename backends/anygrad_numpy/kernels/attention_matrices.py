"""Emits the operations on small strided matrices from which the attention kernels are built.

A panel is a matrix whose rows are one vector wide. The loops are subroutines, so a kernel compiles
each of them once, however often it calls it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec

from anygrad_numpy.codegen.ir_builder import IRBuilder, IRValue, make_literal
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range, to_operand
from anygrad_numpy.kernels.vectors import (
    add_outer_product,
    emit_lane_mask,
    load_masked,
    store_masked,
    transpose_groups,
)

P = ParamSpec("P")
_UNROLL_COUNT = 4


class PanelFormat(NamedTuple):
    element_type: str
    width: int  # The lanes of several registers. LLVM splits such a vector.
    tile_height: int  # The even number of panel rows that a matmul accumulates in registers.

    def make_vector(self, value: float) -> IRValue:
        literal = make_literal(value, self.element_type)
        return IRValue(f"splat ({literal})", self.element_type, self.width)


@dataclass(frozen=True)
class Matrix:
    builder: IRBuilder
    pointer: IRValue
    element_type: str
    row_stride: IndexLike
    column_stride: IndexLike = 1

    def get_address(self, row: IndexLike, column: IndexLike = 0) -> IRValue:
        address = self.pointer
        for index, stride in ((row, self.row_stride), (column, self.column_stride)):
            if index != 0:
                offset = to_operand(index * stride)
                address = self.builder.emit_gep(address, self.element_type, offset)
        return address

    def slice_from(self, row: IndexLike, column: IndexLike = 0) -> Matrix:
        return replace(self, pointer=self.get_address(row, column))

    def transpose(self) -> Matrix:
        return replace(self, row_stride=self.column_stride, column_stride=self.row_stride)

    def load(self, row: IndexLike, column: IndexLike = 0, lane_count: int = 1) -> IRValue:
        address = self.get_address(row, column)
        return self.builder.emit_load(address, self.element_type, 0, lane_count)

    def load_partial(
        self, row: IndexLike, column: IndexLike, lane_count: int, mask: IRValue | None
    ) -> IRValue:
        """Load the lanes of `mask`, or all `lane_count` lanes if it is None."""
        if mask is None:
            return self.load(row, column, lane_count)
        return load_masked(self.builder, self.get_address(row, column), self.element_type, mask)

    def store(self, value: IRValue, row: IndexLike, column: IndexLike = 0) -> None:
        self.builder.emit_store(value, self.get_address(row, column))


def _define_subroutine(
    emit: Callable[Concatenate[IRBuilder, PanelFormat, P], None],
) -> Callable[Concatenate[IRBuilder, PanelFormat, P], None]:
    """Make `emit` emit a call. Its arguments become run-time parameters, except unit strides."""

    @wraps(emit)
    def emit_call(builder: IRBuilder, panel_format: PanelFormat, *args: Any) -> None:
        callee, values = IRBuilder(), []
        parameters: list[IRValue] = []
        name_parts = ["attention", emit.__name__, *map(str, panel_format)]

        def pass_argument(arg: Any) -> Any:
            if isinstance(arg, Matrix):
                pointer = pass_argument(arg.pointer)
                strides = [
                    x if x == 1 else pass_argument(x) for x in (arg.row_stride, arg.column_stride)
                ]
                name_parts.extend([arg.element_type, *("1" if x == 1 else "n" for x in strides)])
                return Matrix(callee, pointer, arg.element_type, *strides)
            values.append(builder.broadcast_operands(to_operand(arg))[0])
            parameters.append(values[-1]._replace(name=f"%a{len(values)}"))
            return parameters[-1] if isinstance(arg, IRValue) else Index(callee, parameters[-1])

        emit_body: Callable[..., None] = emit
        emit_body(callee, panel_format, *map(pass_argument, args))
        name = ".".join(name_parts)
        header = f"define internal void @{name}({', '.join(map(str, parameters))}) nounwind {{"
        definition = "\n".join([header, *callee.lines, "  ret void", "}"])
        builder.declarations |= {**callee.declarations, definition: None}
        builder.emit_statement(f"call void @{name}({', '.join(map(str, values))})")

    return emit_call  # type: ignore[return-value]


def to_index(builder: IRBuilder, index: IndexLike) -> Index:
    return index if isinstance(index, Index) else Index(builder, make_literal(index, "i64"))


@_define_subroutine
def multiply_panel(
    builder: IRBuilder,
    panel_format: PanelFormat,
    lhs: Matrix,
    rhs: Matrix,
    out: Matrix,
    row_count: Index,
    depth: Index,
    accumulates: IndexLike,
) -> None:
    """Store `lhs @ rhs` in the panel `out`, or add it if `accumulates` is 1.

    An odd `row_count` is rounded up, so `lhs` and `out` must have a row of padding.
    """
    width, max_height = panel_format.width, panel_format.tile_height

    def emit_tile(height: int, first_row: Index) -> None:
        lhs_tile, out_tile = lhs.slice_from(first_row), out.slice_from(first_row)

        def add_products(step_count: int, k: Index, *sums: IRValue) -> Sequence[IRValue]:
            columns, rows = lhs_tile.slice_from(0, k), rhs.slice_from(k)
            totals: Sequence[IRValue] = sums
            for step in range(step_count):
                scalars = [columns.load(row, step) for row in range(height)]
                totals = add_outer_product(builder, scalars, [rows.load(step, 0, width)], totals)
            return totals

        sums: Sequence[IRValue] = [panel_format.make_vector(0)] * height
        unrolled_depth = depth // _UNROLL_COUNT * _UNROLL_COUNT if height == max_height else 0
        add_unrolled = partial(add_products, _UNROLL_COUNT)
        sums = emit_range(builder, 0, unrolled_depth, _UNROLL_COUNT, add_unrolled, sums)
        sums = emit_range(builder, unrolled_depth, depth, 1, partial(add_products, 1), sums)
        with builder.emit_if(to_index(builder, accumulates).is_equal(0)):
            for row, total in enumerate(sums):
                out_tile.store(total, row)
        with builder.emit_if(to_index(builder, accumulates).is_equal(1)):
            for row, total in enumerate(sums):
                out_tile.store(
                    builder.emit_binary("fadd", out_tile.load(row, 0, width), total), row
                )

    # Two rows cannot hide the FMA latency, so prefer two tiles of 4 rows to one of 6 and one of 2.
    even_count = (row_count + 1) // 2 * 2
    has_short_tail = (even_count % max_height).is_equal(2)
    tail_length = Index(builder, builder.emit_select(has_short_tail, max_height, 0))
    tall_stop = (even_count // max_height * max_height - tail_length).maximum(0)
    medium_stop = tall_stop + (even_count - tall_stop) // 4 * 4
    emit_range(builder, 0, tall_stop, max_height, partial(emit_tile, max_height))
    emit_range(builder, tall_stop, medium_stop, 4, partial(emit_tile, 4))
    emit_range(builder, medium_stop, even_count, 2, partial(emit_tile, 2))


def scale_or_convert(builder: IRBuilder, x: IRValue, factor: IRValue) -> IRValue:
    """Return `x * factor`, or for a boolean mask 0 where it is true and `-inf` elsewhere."""
    if x.element_type != "i8":
        return builder.emit_binary("fmul", x, factor)
    choices = (make_literal(value, factor.element_type) for value in (0, -math.inf))
    return builder.emit_select(builder.emit_binary("icmp ne", x, 0), *choices)


@_define_subroutine
def copy_transposed(
    builder: IRBuilder,
    panel_format: PanelFormat,
    source: Matrix,
    out: Matrix,
    row_count: Index,
    column_count: Index,
    factor: IRValue,
) -> None:
    """Store `scale_or_convert(source[i, j], factor)` in `out[j, i]`."""
    tile_width = 4 if panel_format.element_type == "float" else 2
    tile_height = 2 * tile_width
    has_dense_rows = to_index(builder, source.column_stride).is_equal(1)
    has_tile = builder.emit_binary("and", row_count >= tile_height, column_count >= tile_width)
    is_tiled = builder.emit_binary("and", has_dense_rows, has_tile)
    tiled_rows = Index(builder, builder.emit_select(is_tiled, row_count.value, 0))

    def copy_tile(row: Index, column: Index) -> None:
        tile, out_tile = source.slice_from(row, column), out.slice_from(column, row)
        rows = [tile.load(i, 0, tile_width) for i in range(tile_height)]
        for i, vector in enumerate(transpose_groups(builder, rows)):
            out_tile.store(scale_or_convert(builder, vector, factor), i)

    def copy_element(row: Index, column: Index) -> None:
        out.store(scale_or_convert(builder, source.load(row, column), factor), column, row)

    def copy_tiles(row: Index) -> None:
        """Copy one row of tiles. The last tile on each axis overlaps its predecessor."""
        row, last_column = row.minimum(row_count - tile_height), column_count - tile_width
        emit_range(
            builder, 0, column_count, tile_width, lambda j: copy_tile(row, j.minimum(last_column))
        )

    def copy_row(row: Index) -> None:
        emit_range(builder, 0, column_count, 1, partial(copy_element, row))

    emit_range(builder, 0, tiled_rows, tile_height, copy_tiles)
    emit_range(builder, tiled_rows, row_count, 1, copy_row)


def zero_panel(builder: IRBuilder, panel_format: PanelFormat, panel: Matrix, height: Index) -> None:
    emit_range(builder, 0, height, 1, lambda row: panel.store(panel_format.make_vector(0), row))


def _iterate_vectors(
    builder: IRBuilder,
    width: int,
    row_count: Index,
    column_count: Index,
    visit: Callable[[Index, Index, IRValue | None], None],
) -> None:
    """Emit `visit(row, column, mask)` for each vector. Only a partial vector has a lane mask."""
    tail_start = column_count // width * width
    mask = emit_lane_mask(builder, column_count - tail_start, width)

    def visit_row(row: Index) -> None:
        emit_range(builder, 0, tail_start, width, lambda column: visit(row, column, None))
        with builder.emit_if(tail_start < column_count):
            visit(row, tail_start, mask)

    emit_range(builder, 0, row_count, 1, visit_row)


@_define_subroutine
def pack_rows(
    builder: IRBuilder,
    panel_format: PanelFormat,
    source: Matrix,
    out: Matrix,
    row_count: Index,
    column_count: Index,
) -> None:
    """Copy `source` to `out`, and pad each row with zeros to a multiple of the panel width."""
    width = panel_format.width

    def copy_vector(row: Index, column: Index, mask: IRValue | None) -> None:
        out.store(source.load_partial(row, column, width, mask), row, column)

    _iterate_vectors(builder, width, row_count, column_count, copy_vector)


@_define_subroutine
def unpack_rows(
    builder: IRBuilder,
    panel_format: PanelFormat,
    source: Matrix,
    out: Matrix,
    row_count: Index,
    column_count: Index,
    accumulates: IndexLike,
) -> None:
    """Copy the padded rows of `source` to `out`, or add them if `accumulates` is 1."""
    width = panel_format.width

    def copy_vector(is_sum: bool, row: Index, column: Index, mask: IRValue | None) -> None:
        vector, address = source.load(row, column, width), out.get_address(row, column)
        if is_sum:
            vector = builder.emit_binary("fadd", out.load_partial(row, column, width, mask), vector)
        if mask is None:
            builder.emit_store(vector, address)
        else:
            store_masked(builder, vector, address, mask)

    for is_sum in (False, True):
        with builder.emit_if(to_index(builder, accumulates).is_equal(int(is_sum))):
            _iterate_vectors(builder, width, row_count, column_count, partial(copy_vector, is_sum))
