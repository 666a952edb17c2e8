"""What the matmul kernels share: their arguments, and the part of the product that a task owns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from anygrad_numpy.codegen.ir_builder import LLVM_TYPES, IRValue, make_literal
from anygrad_numpy.codegen.kernel_builder import KernelBuilder
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range, to_operand
from anygrad_numpy.kernels.vectors import emit_lane_mask, load_masked, store_masked

Integer = TypeVar("Integer", int, Index)


class MatmulConfig(NamedTuple):
    """What the code of a matmul kernel depends on, apart from the number of batch axes."""

    dtype: str
    has_bias: bool


class MatmulArguments(NamedTuple, Generic[Integer]):
    """The run-time arguments. The size and two operand strides of each batch axis follow them.

    If `is_transposed` is 1, they describe `out.T = rhs.T @ lhs.T`. If `task_depth < depth`, the
    tasks write one partial result for each split of the contraction to the workspace.
    """

    row_count: Integer
    column_count: Integer
    depth: Integer  # The length of the contraction.
    lhs_row_stride: Integer
    lhs_depth_stride: Integer
    rhs_depth_stride: Integer
    rhs_column_stride: Integer
    is_lhs_row_major: Integer  # If 0, the operand's columns are contiguous instead.
    is_rhs_row_major: Integer
    is_transposed: Integer
    task_row_count: Integer
    task_column_count: Integer
    task_depth: Integer
    block_depth: Integer  # The depth of a packed block.


class MatmulTask(NamedTuple):
    """The addresses and extents of one task. `bias` applies only if `adds_bias` is true."""

    lhs: IRValue
    rhs: IRValue
    out: IRValue
    bias: IRValue
    adds_bias: IRValue
    row_count: Index
    column_count: Index
    depth: Index


class VectorMemory:
    """Emits the memory accesses of a kernel, for one element type."""

    def __init__(self, kernel: KernelBuilder, dtype: str) -> None:
        self.kernel, self.element_type = kernel, LLVM_TYPES[dtype]
        self.itemsize = 4 if dtype == "float32" else 8
        self.lane_count = kernel.cpu.vector_bytes // self.itemsize
        self.zero = make_literal(0, self.element_type)
        self.zeros = kernel.emit_splat(self.zero, self.lane_count)

    def allocate_on_stack(self, size: int) -> IRValue:
        """Return the address of `size` elements. Call this before emitting any loop."""
        instruction = f"alloca {self.element_type}, i64 {size}, align 64"
        return self.kernel.emit_instruction(instruction, "ptr")

    def offset_pointer(self, pointer: IRValue, offset: IndexLike) -> IRValue:
        return self.kernel.emit_gep(pointer, self.element_type, to_operand(offset))

    def load_scalar(self, pointer: IRValue, offset: IndexLike) -> IRValue:
        return self.kernel.emit_load(pointer, self.element_type, to_operand(offset))

    def load_vector(
        self, pointer: IRValue, offset: IndexLike, mask: IRValue | None = None
    ) -> IRValue:
        if mask is None:
            index = to_operand(offset)
            return self.kernel.emit_load(pointer, self.element_type, index, self.lane_count)
        address = self.offset_pointer(pointer, offset)
        return load_masked(self.kernel, address, self.element_type, mask)

    def store_value(
        self, value: IRValue, pointer: IRValue, offset: IndexLike, mask: IRValue | None = None
    ) -> None:
        if mask is None:
            self.kernel.emit_store(value, pointer, to_operand(offset))
        else:
            store_masked(self.kernel, value, self.offset_pointer(pointer, offset), mask)

    def make_mask(self, count: Index) -> IRValue:
        return emit_lane_mask(self.kernel, count, self.lane_count)

    def emit_vector_range(
        self,
        count: Index,
        body: Callable[..., Sequence[IRValue] | None],
        carried: Sequence[IRValue] = (),
    ) -> Sequence[IRValue]:
        """Emit `body(start, mask, *carried)` for each vector. Only the last may have a mask."""
        step = self.lane_count
        full_count = count // step * step
        carried = emit_range(
            self.kernel, 0, full_count, step, lambda i, *xs: body(i, None, *xs), carried
        )
        return emit_range(
            self.kernel,
            full_count,
            count,
            step,
            lambda i, *xs: body(i, self.make_mask(count - i), *xs),
            carried,
        )


def emit_tasks(
    memory: VectorMemory,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    config: MatmulConfig,
    emit_task: Callable[[MatmulArguments[Index], MatmulTask], None],
) -> None:
    """Emit the loop over tasks, whose axes are the split, the batch, the rows and the columns."""
    kernel, field_count = memory.kernel, len(MatmulArguments._fields)
    sizes = MatmulArguments(*arguments[:field_count])
    batch_axes = [arguments[i : i + 3] for i in range(field_count, len(arguments), 3)]
    is_transposed = sizes.is_transposed > 0
    lhs = kernel.emit_select(is_transposed, pointers[1], pointers[0])
    rhs = kernel.emit_select(is_transposed, pointers[0], pointers[1])
    out = kernel.emit_select(sizes.task_depth < sizes.depth, pointers[-1], pointers[-2])
    out_row_stride, out_column_stride = get_out_strides(sizes)

    def split_axis(index: Index, size: Index, step: Index) -> tuple[Index, Index, Index]:
        """Return the index on the outer axes, and the start and length on this one."""
        count = (size + step - 1) // step
        start = index % count * step
        return index // count, start, step.minimum(size - start)

    def decode_task(index: Index) -> None:
        index, column, column_count = split_axis(index, sizes.column_count, sizes.task_column_count)
        index, row, row_count = split_axis(index, sizes.row_count, sizes.task_row_count)
        out_offset = index * sizes.row_count * sizes.column_count
        out_offset += row * out_row_stride + column * out_column_stride
        lhs_offset, rhs_offset = row * sizes.lhs_row_stride, column * sizes.rhs_column_stride
        for size, lhs_stride, rhs_stride in reversed(batch_axes):
            index, batch_index = index // size, index % size
            lhs_offset += batch_index * lhs_stride
            rhs_offset += batch_index * rhs_stride
        depth_start = index * sizes.task_depth
        bias_offset = Index(kernel, kernel.emit_select(is_transposed, row.value, column.value))
        task = MatmulTask(
            memory.offset_pointer(lhs, lhs_offset + depth_start * sizes.lhs_depth_stride),
            memory.offset_pointer(rhs, rhs_offset + depth_start * sizes.rhs_depth_stride),
            memory.offset_pointer(out, out_offset),
            memory.offset_pointer(pointers[2], bias_offset),
            index.is_equal(0) if config.has_bias else make_literal(0, "i1"),
            row_count,
            column_count,
            sizes.task_depth.minimum(sizes.depth - depth_start),
        )
        emit_task(sizes, task)

    emit_range(kernel, Index(kernel, kernel.begin), Index(kernel, kernel.end), 1, decode_task)


def get_out_strides(sizes: MatmulArguments[Index]) -> tuple[Index, Index]:
    """Return the row stride and the column stride of the result, as the tasks see it."""
    kernel, is_transposed = sizes.row_count.builder, sizes.is_transposed > 0
    return (
        Index(kernel, kernel.emit_select(is_transposed, 1, sizes.column_count.value)),
        Index(kernel, kernel.emit_select(is_transposed, sizes.row_count.value, 1)),
    )


def emit_split_sum(
    kernel: KernelBuilder, pointers: Sequence[IRValue], arguments: Sequence[Index], dtype: str
) -> None:
    """Emit the float64 sum of the partial results. A task is one vector of the result."""
    memory, (out, partial_results), (size, split_count) = (
        VectorMemory(kernel, dtype),
        pointers[-2:],
        arguments,
    )
    start = Index(kernel, kernel.begin) * memory.lane_count
    stop = size.minimum(Index(kernel, kernel.end) * memory.lane_count)
    is_double = memory.element_type == "double"
    zeros = kernel.emit_splat(make_literal(0, "double"), memory.lane_count)

    def sum_vector(offset: Index, mask: IRValue | None) -> None:
        def add_split(split: Index, total: IRValue) -> list[IRValue]:
            term = memory.load_vector(partial_results, split * size + start + offset, mask)
            term = term if is_double else kernel.emit_cast("fpext", term, "double")
            return [kernel.emit_binary("fadd", total, term)]

        (total,) = emit_range(kernel, 0, split_count, 1, add_split, [zeros])
        total = total if is_double else kernel.emit_cast("fptrunc", total, "float")
        memory.store_value(total, out, start + offset, mask)

    memory.emit_vector_range(stop - start, sum_vector)
