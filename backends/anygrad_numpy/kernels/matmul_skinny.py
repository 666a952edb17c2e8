"""The matmul kernels for an `lhs` of a few rows. They read `rhs` once, without packing it."""

from __future__ import annotations

from collections.abc import Sequence

from anygrad_numpy.codegen.ir_builder import IRValue
from anygrad_numpy.codegen.kernel_builder import KernelBuilder
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range
from anygrad_numpy.kernels.matmul_tasks import (
    MatmulArguments,
    MatmulConfig,
    MatmulTask,
    VectorMemory,
    emit_tasks,
    get_out_strides,
)

MAX_ROW_COUNT = 4
MAX_TASK_COLUMN_COUNT = 1024
MAX_TASK_DEPTH = 4096
_STREAM_COUNT = 8  # The rows or columns of `rhs` that are read together.


def emit_skinny_matmul(
    kernel: KernelBuilder,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    config: MatmulConfig,
) -> None:
    memory = VectorMemory(kernel, config.dtype)
    emit_tasks(memory, pointers, arguments, config, _SkinnyMatmulEmitter(memory, config).emit_task)


class _SkinnyMatmulEmitter:
    def __init__(self, memory: VectorMemory, config: MatmulConfig) -> None:
        self._memory, self._kernel, self._config = memory, memory.kernel, config
        self._sums = memory.allocate_on_stack(MAX_ROW_COUNT * MAX_TASK_COLUMN_COUNT)
        self._packed_lhs = memory.allocate_on_stack(MAX_ROW_COUNT * MAX_TASK_DEPTH)

    def emit_task(self, sizes: MatmulArguments[Index], task: MatmulTask) -> None:
        with self._kernel.emit_if(sizes.is_rhs_row_major > 0):
            self._sum_scaled_rows(sizes, task)
        with self._kernel.emit_if(sizes.is_rhs_row_major.is_equal(0)):
            self._compute_dot_products(sizes, task)
        self._store_sums(sizes, task)

    def _locate_sums(self, row: Index) -> IRValue:
        return self._memory.offset_pointer(self._sums, row * MAX_TASK_COLUMN_COUNT)

    def _sum_scaled_rows(self, sizes: MatmulArguments[Index], task: MatmulTask) -> None:
        memory, kernel = self._memory, self._kernel

        def clear_row(row: Index) -> None:
            def clear_vector(column: Index) -> None:
                memory.store_value(memory.zeros, self._locate_sums(row), column)

            emit_range(kernel, 0, task.column_count, memory.lane_count, clear_vector)

        def add_rows(first_k: Index, stream_count: int) -> None:
            ks = [first_k + i for i in range(stream_count)]
            rhs_rows = [memory.offset_pointer(task.rhs, k * sizes.rhs_depth_stride) for k in ks]

            def update_row(row: Index) -> None:
                lhs = memory.offset_pointer(task.lhs, row * sizes.lhs_row_stride)
                scalars = [memory.load_scalar(lhs, k * sizes.lhs_depth_stride) for k in ks]
                scales = [kernel.emit_splat(x, memory.lane_count) for x in scalars]
                sums = self._locate_sums(row)

                def update_vector(column: Index, mask: IRValue | None) -> None:
                    total = memory.zeros
                    for scale, rhs_row in zip(scales, rhs_rows, strict=True):
                        vector = memory.load_vector(rhs_row, column, mask)
                        total = kernel.emit_intrinsic("fmuladd", scale, vector, total)
                    total = kernel.emit_binary("fadd", total, memory.load_vector(sums, column))
                    memory.store_value(total, sums, column)

                memory.emit_vector_range(task.column_count, update_vector)

            emit_range(kernel, 0, task.row_count, 1, update_row)

        grouped_depth = task.depth // _STREAM_COUNT * _STREAM_COUNT
        emit_range(kernel, 0, task.row_count, 1, clear_row)
        emit_range(kernel, 0, grouped_depth, _STREAM_COUNT, lambda k: add_rows(k, _STREAM_COUNT))
        emit_range(kernel, grouped_depth, task.depth, 1, lambda k: add_rows(k, 1))

    def _pack_lhs(self, sizes: MatmulArguments[Index], task: MatmulTask) -> tuple[IRValue, Index]:
        """Return the address and row stride of `lhs`, or of a copy whose rows are contiguous."""
        memory, kernel = self._memory, self._kernel

        def copy_row(row: Index) -> None:
            def copy_element(k: Index) -> None:
                offset = row * sizes.lhs_row_stride + k * sizes.lhs_depth_stride
                value = memory.load_scalar(task.lhs, offset)
                memory.store_value(value, self._packed_lhs, row * MAX_TASK_DEPTH + k)

            emit_range(kernel, 0, task.depth, 1, copy_element)

        is_strided = kernel.emit_binary("icmp ne", sizes.lhs_depth_stride.value, 1)
        with kernel.emit_if(is_strided):
            emit_range(kernel, 0, task.row_count, 1, copy_row)
        row_stride = kernel.emit_select(is_strided, MAX_TASK_DEPTH, sizes.lhs_row_stride.value)
        return kernel.emit_select(is_strided, self._packed_lhs, task.lhs), Index(kernel, row_stride)

    def _compute_dot_products(self, sizes: MatmulArguments[Index], task: MatmulTask) -> None:
        memory, kernel = self._memory, self._kernel
        lhs, lhs_row_stride = self._pack_lhs(sizes, task)

        def multiply_columns(first_column: Index, stream_count: int) -> None:
            rhs_columns = [
                memory.offset_pointer(task.rhs, (first_column + i) * sizes.rhs_column_stride)
                for i in range(stream_count)
            ]

            def multiply_row(row: Index) -> None:
                lhs_row = memory.offset_pointer(lhs, row * lhs_row_stride)

                def add_products(k: Index, mask: IRValue | None, *sums: IRValue) -> list[IRValue]:
                    vector = memory.load_vector(lhs_row, k, mask)
                    return [
                        kernel.emit_intrinsic(
                            "fmuladd", vector, memory.load_vector(column, k, mask), total
                        )
                        for column, total in zip(rhs_columns, sums, strict=True)
                    ]

                sums = memory.emit_vector_range(
                    task.depth, add_products, [memory.zeros] * stream_count
                )
                totals = self._sum_lanes(sums)
                memory.store_value(totals, self._locate_sums(row), first_column)

            emit_range(kernel, 0, task.row_count, 1, multiply_row)

        count = _STREAM_COUNT
        grouped_count = task.column_count // count * count
        emit_range(kernel, 0, grouped_count, count, lambda i: multiply_columns(i, count))
        emit_range(kernel, grouped_count, task.column_count, 1, lambda i: multiply_columns(i, 1))

    def _sum_lanes(self, vectors: Sequence[IRValue]) -> IRValue:
        """Return a value whose lane `i` is the sum of the lanes of `vectors[i]`."""
        kernel, result_lane_count = self._kernel, len(vectors)

        def add_adjacent_lanes(a: IRValue, b: IRValue, count: int) -> IRValue:
            halves = (kernel.emit_shuffle(a, b, range(start, count, 2)) for start in (0, 1))
            return kernel.emit_binary("fadd", *halves)

        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            if vectors[0].lane_count * len(vectors) > result_lane_count:
                vectors = [add_adjacent_lanes(a, b, 2 * a.lane_count) for a, b in pairs]
            else:
                vectors = [kernel.emit_shuffle(a, b, range(2 * a.lane_count)) for a, b in pairs]
        (total,) = vectors
        while total.lane_count > result_lane_count:
            total = add_adjacent_lanes(total, total, total.lane_count)
        return total

    def _store_sums(self, sizes: MatmulArguments[Index], task: MatmulTask) -> None:
        memory, kernel = self._memory, self._kernel
        row_stride, column_stride = get_out_strides(sizes)

        def load_bias(row: Index, column: Index) -> IRValue:
            index = kernel.emit_select(sizes.is_transposed > 0, row.value, column.value)
            bias = memory.load_scalar(task.bias, Index(kernel, index))
            return kernel.emit_select(task.adds_bias, bias, memory.zero)

        def store_row(row: Index) -> None:
            def store_element(column: Index) -> None:
                total = memory.load_scalar(self._locate_sums(row), column)
                if self._config.has_bias:
                    total = kernel.emit_binary("fadd", total, load_bias(row, column))
                offset: IndexLike = row * row_stride + column * column_stride
                memory.store_value(total, task.out, offset)

            emit_range(kernel, 0, task.column_count, 1, store_element)

        emit_range(kernel, 0, task.row_count, 1, store_row)
