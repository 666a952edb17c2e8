"""The kernel that evaluates an `ElementwiseProgram` on broadcast and strided operands.

The iteration space is a stack of matrices, whose columns are contiguous in the results. A task is
one tile of one matrix.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from anygrad.backend import DType, Shape, dtypes
from anygrad.backend.extern import TensorSpec
from anygrad.compiler.elementwise import ElementwiseProgram
from anygrad.compiler.ir.expr import EXPENSIVE_OPS, Expr, toposort_exprs
from anygrad.compiler.ir.strides import coalesce_dims, get_contiguous_strides, get_dim_order
from anygrad_numpy.codegen.ir_builder import (
    IRBuilder,
    IRValue,
    get_storage_type,
    make_constant_vector,
)
from anygrad_numpy.kernels.index import Index, emit_range
from anygrad_numpy.kernels.plans import KernelLaunch, KernelPlan
from anygrad_numpy.kernels.vectors import emit_elementwise

if TYPE_CHECKING:
    from anygrad_numpy.codegen.jit import CpuInfo
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder

_AXIS_COUNT = 5  # After coalescing: three outer axes, the rows and the columns.
_TILE_SIZE = 4096
_TRANSPOSED_TILE_COLUMNS = 32  # Each column of a transposed operand occupies one cache line.
_MIN_COST_TO_UNROLL, _MIN_COLUMNS_TO_UNROLL = 8, 256
_ERF_COST, _EXPENSIVE_OP_COST = 24, 4


def estimate_cost(program: ElementwiseProgram) -> int:
    """Return the work for one element, in units of one NumPy addition."""
    ops = [expr.op for expr in toposort_exprs(program.results) if expr.args]
    costs = dict.fromkeys([*EXPENSIVE_OPS, "where", "maximum", "minimum"], _EXPENSIVE_OP_COST)
    costs["erf"] = _ERF_COST
    return max(sum(costs.get(op, 1) for op in ops), 1)


def choose_dim_order(shape: Shape, operands: Sequence[TensorSpec]) -> Shape:
    """Return the results' memory order: that of the first float operand that is not broadcast."""
    dense_operands = [
        x
        for x in operands
        if all(stride or size == 1 for size, stride in zip(shape, x.strides, strict=True))
    ]
    if not dense_operands:
        return tuple(range(len(shape)))
    return get_dim_order(shape, min(dense_operands, key=lambda x: x.dtype == "bool").strides)


def make_pointwise_plan(
    program: ElementwiseProgram, operands: Sequence[TensorSpec], order: Shape, cpu: CpuInfo
) -> KernelPlan | None:
    """Return the launch for `operands` of one shape, or None if they have too many axes.

    The kernel's pointers are `operands`, an array of the scalars, and the results in `order`.
    """
    shape = operands[0].shape
    result_strides = get_contiguous_strides(shape, order)
    ordered_strides = [
        tuple(strides[axis] for axis in order)
        for strides in [*(x.strides for x in operands), result_strides]
    ]
    sizes, last_axes = coalesce_dims(tuple(shape[axis] for axis in order), ordered_strides)
    if len(sizes) > _AXIS_COUNT:
        return None
    # Each axis is its size, and its strides in the operands and in the results.
    axes = [(1, (0,) * len(ordered_strides))] * (_AXIS_COUNT - len(sizes)) + [
        (size, tuple(strides[axis] for strides in ordered_strides))
        for size, axis in zip(sizes, last_axes, strict=True)
    ]
    column_count, column_strides = axes[-1]
    tile_columns = min(column_count, _TILE_SIZE)
    for operand_index, column_stride in enumerate(column_strides):
        distances = [abs(strides[operand_index]) or math.inf for _, strides in axes[:-1]]
        if min(distances) < abs(column_stride):  # The operand is transposed.
            axes.insert(-1, axes.pop(distances.index(min(distances))))
            tile_columns = min(column_count, _TRANSPOSED_TILE_COLUMNS)
            break
    tile_rows = _TILE_SIZE // tile_columns
    tile_counts = [size for size, _ in axes[:-2]]
    tile_counts += [-(-axes[-2][0] // tile_rows), -(-column_count // tile_columns)]
    itemsize = max(x.dtype.itemsize for x in program.arrays + program.results)
    # Independent vectors in each iteration hide the latency of a polynomial.
    cost = estimate_cost(program)
    vector_count = (
        4 if cost >= _MIN_COST_TO_UNROLL and tile_columns >= _MIN_COLUMNS_TO_UNROLL else 2
    )
    lane_count = min(
        vector_count * cpu.vector_bytes // itemsize, 1 << tile_columns.bit_length() - 1
    )
    constant_strides = tuple(stride if stride in (0, 1) else None for stride in column_strides)
    launch = KernelLaunch(
        _emit_tiles,
        (program, constant_strides, lane_count),
        (
            *(axes[-2][0], column_count, tile_rows, tile_columns, *tile_counts),
            *(stride for _, strides in axes for stride in strides),
        ),
        math.prod(tile_counts),
        math.prod(shape) * (cost + 2 * len(ordered_strides)) // 8,
    )
    results = tuple(TensorSpec(shape, result_strides, x.dtype.name) for x in program.results)
    return KernelPlan((launch,), results)


def _emit_tiles(
    kernel: KernelBuilder,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    program: ElementwiseProgram,
    constant_strides: tuple[int | None, ...],
    lane_count: int,
) -> None:
    """`constant_strides` has each array's column stride if it is 0 or 1, and otherwise None."""
    operand_count = len(program.arrays)
    row_count, column_count, tile_rows, tile_columns, *remaining = arguments
    tile_counts, all_strides = remaining[:_AXIS_COUNT], remaining[_AXIS_COUNT:]
    strides = [all_strides[i :: operand_count + 1] for i in range(operand_count + 1)]
    emit_program = make_program_emitter(kernel, program, pointers[operand_count])

    def load_operand(index: int, row_offset: Index, column: Index) -> IRValue:
        dtype, stride = program.arrays[index].dtype, constant_strides[index]
        if stride == 0:
            element = _load_values(kernel, pointers[index], dtype, row_offset.value, 1)
            return kernel.emit_splat(element, lane_count)
        if stride == 1:
            offset = (row_offset + column).value
            return _load_values(kernel, pointers[index], dtype, offset, lane_count)
        offset = (row_offset + column * strides[index][-1]).value
        address = kernel.emit_gep(pointers[index], get_storage_type(dtype), offset)
        return _gather_values(kernel, address, dtype, strides[index][-1], lane_count)

    def emit_task(task: Index) -> None:
        indices: list[Index] = []
        for count in tile_counts[:0:-1]:
            indices.insert(0, task % count)
            task //= count
        *outer_indices, row_tile, column_tile = task, *indices
        matrix_offsets = [
            sum(map(Index.__mul__, outer_indices[1:], x[1:]), outer_indices[0] * x[0])
            for x in strides
        ]
        first_row, first_column = row_tile * tile_rows, column_tile * tile_columns
        column_end = (first_column + tile_columns).minimum(column_count)

        def emit_row(row: Index) -> None:
            row_offsets = [a + row * b[-2] for a, b in zip(matrix_offsets, strides, strict=True)]

            def emit_vector(column: Index) -> None:
                # The last vector overlaps its predecessor, and stores the same values again.
                column = column.minimum(column_count - lane_count)
                values = [load_operand(i, row_offsets[i], column) for i in range(operand_count)]
                results = emit_program(values)
                for result, pointer in zip(results, pointers[operand_count + 1 : -1], strict=True):
                    if result.element_type == "i1":
                        result = kernel.emit_cast("zext", result, "i8")
                    kernel.emit_store(result, pointer, (row_offsets[-1] + column).value)

            emit_range(kernel, first_column, column_end, lane_count, emit_vector)

        emit_range(kernel, first_row, (first_row + tile_rows).minimum(row_count), 1, emit_row)

    emit_range(kernel, Index(kernel, kernel.begin), Index(kernel, kernel.end), 1, emit_task)


def make_program_emitter(
    builder: IRBuilder, program: ElementwiseProgram, scalar_array: IRValue
) -> Callable[[Sequence[IRValue]], list[IRValue]]:
    """Emit the loop invariants of `program`, and return a function that emits the remainder."""
    variants = set(program.arrays)
    invariants: dict[Expr, None] = {}
    for expr in toposort_exprs(program.results):
        if not variants.isdisjoint(expr.args):
            variants.add(expr)
            invariants |= {x: None for x in expr.args if x not in variants and x.op != "constant"}
    scalars = [builder.emit_load(scalar_array, "double", i) for i in range(len(program.scalars))]
    invariant_values = (
        _emit_exprs(builder, [*invariants], program.scalars, scalars) if scalars else []
    )
    inputs = [*program.arrays, *(invariants if scalars else ())]
    return lambda values: _emit_exprs(
        builder, program.results, inputs, [*values, *invariant_values]
    )


def _emit_exprs(
    builder: IRBuilder, roots: Sequence[Expr], inputs: Sequence[Expr], values: Sequence[IRValue]
) -> list[IRValue]:
    """Emit `roots`, given the `values` of their subexpressions `inputs`."""

    def substitute_inputs(xp: object, *operands: Expr) -> list[Expr]:
        exprs = dict(zip(inputs, operands, strict=True))
        for expr in toposort_exprs(roots, exprs):
            exprs[expr] = Expr(expr.op, expr.dtype, tuple(exprs[x] for x in expr.args), expr.data)
        return [exprs[root] for root in roots]

    return emit_elementwise(builder, substitute_inputs, *values)


def _load_values(
    builder: IRBuilder, base: IRValue, dtype: DType, offset: IRValue, lane_count: int
) -> IRValue:
    values = builder.emit_load(base, get_storage_type(dtype), offset, lane_count)
    return builder.emit_binary("icmp ne", values, 0) if dtype is dtypes.bool else values


def _gather_values(
    builder: IRBuilder, base: IRValue, dtype: DType, stride: Index, lane_count: int
) -> IRValue:
    """Load each lane with scalar address arithmetic, which beats a hardware gather."""
    values = builder.scalarize_call(
        lambda lane: builder.emit_load(
            base, get_storage_type(dtype), (stride * Index(builder, lane)).value
        ),
        make_constant_vector(range(lane_count), "i64"),
    )
    return builder.emit_binary("icmp ne", values, 0) if dtype is dtypes.bool else values
