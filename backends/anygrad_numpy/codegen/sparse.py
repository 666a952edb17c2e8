"""Emits the dense-to-CSR and CSR-to-CSC conversion kernels."""

from __future__ import annotations

from collections.abc import Callable

from anygrad.compiler.ir.schedule import CsrToCsc, DenseToCsr
from anygrad_numpy.codegen.ir_builder import LLVM_TYPES, IntOperand, IRValue, make_literal
from anygrad_numpy.codegen.kernel_builder import KernelBuilder

MASK_BITS = 64
_SPECULATIVE_STORE_COUNT = 3


def get_row_capacity(column_count: int) -> int:
    """Return the capacity of a CSR row, including padding for the stores of one mask word."""
    return column_count // 4 + 2 * MASK_BITS


def emit_dense_to_csr(kernel: KernelBuilder, node: DenseToCsr) -> None:
    """Emit one task per row. A row that exceeds its fixed capacity sets the error flag."""
    matrix, element_type = node.matrix, LLVM_TYPES[node.matrix.buffer.dtype.name]
    row_count, column_count = matrix.shape
    row_ranges, col_indices, values = map(kernel.get_pointer, node.csr)
    row_capacity = get_row_capacity(column_count)

    def compress_row(row: IRValue) -> None:
        row_pointer = kernel.emit_gep(
            kernel.get_pointer(matrix.buffer),
            element_type,
            kernel.emit_affine_index(matrix.offset, (row, matrix.strides[0])),
        )
        row_start = kernel.emit_affine_index(0, (row, row_capacity))
        limit = kernel.emit_binary("add", row_start, row_capacity - MASK_BITS)

        def compress_word(
            column: IntOperand, end: IRValue, lane_count: int = MASK_BITS
        ) -> list[IRValue]:
            is_nonzero = kernel.emit_binary(
                "fcmp une",
                kernel.emit_load(row_pointer, element_type, column, lane_count),
                make_literal(0, element_type),
            )
            bits = kernel.emit_instruction(
                f"bitcast {is_nonzero} to i{lane_count}", f"i{lane_count}"
            )
            bits = bits if lane_count == MASK_BITS else kernel.emit_cast("zext", bits, "i64")
            count = kernel.emit_intrinsic("ctpop", bits)

            def store_lowest_set_bit(i: IntOperand, bits: IRValue) -> list[IRValue]:
                col_index = kernel.emit_binary(
                    "add", kernel.emit_intrinsic("cttz", bits, make_literal(0, "i1")), column
                )
                kernel.emit_store(
                    kernel.emit_cast("trunc", col_index, "i32"),
                    col_indices,
                    kernel.emit_binary("add", end, i),
                )
                return [kernel.emit_binary("and", bits, kernel.emit_binary("sub", bits, 1))]

            # A branch per bit would be mispredicted once per word. It is cheaper to store a few
            # indices unconditionally; the next word overwrites the excess.
            for i in range(_SPECULATIVE_STORE_COUNT):
                (bits,) = store_lowest_set_bit(i, bits)
            kernel.emit_loop(_SPECULATIVE_STORE_COUNT, count, 1, store_lowest_set_bit, [bits])
            return [kernel.emit_intrinsic("umin", kernel.emit_binary("add", end, count), limit)]

        (end,) = kernel.emit_loop(
            0, column_count - column_count % MASK_BITS, MASK_BITS, compress_word, [row_start]
        )
        if column_count % MASK_BITS:
            (end,) = compress_word(
                column_count - column_count % MASK_BITS, end, column_count % MASK_BITS
            )
        with kernel.emit_if(kernel.emit_binary("icmp eq", end, limit)):
            kernel.set_error_flag()
        for i, bound in enumerate((row_start, end)):
            kernel.emit_store(
                kernel.emit_cast("trunc", bound, "i32"),
                row_ranges,
                kernel.emit_affine_index(i, (row, 2)),
            )
        kernel.emit_loop(
            row_start,
            end,
            1,
            lambda i: kernel.emit_store(
                kernel.emit_load(row_pointer, element_type, kernel.load_index(col_indices, i)),
                values,
                i,
            ),
        )

    kernel.task_count, kernel.estimated_cycles = row_count, row_count * column_count // 4
    kernel.emit_loop(kernel.begin, kernel.end, 1, compress_row)


def emit_csr_to_csc(kernel: KernelBuilder, node: CsrToCsc) -> None:
    """Emit a counting sort by column. It is stable, so later sums are deterministic."""
    element_type, (row_count, column_count) = LLVM_TYPES[node.csr.values.dtype.name], node.shape
    row_ranges, col_indices, csr_values = map(kernel.get_pointer, node.csr)
    column_ranges, row_indices, csc_values = map(kernel.get_pointer, node.csc)

    def for_each_nonzero(visit: Callable[[IRValue, IRValue, IRValue], None]) -> None:
        """Call `visit(row, csr_index, csc_index)` for each non-zero, advancing its column's end."""

        def visit_row(row: IRValue) -> None:
            def visit_nonzero(i: IRValue) -> None:
                end_offset = kernel.emit_affine_index(1, (kernel.load_index(col_indices, i), 2))
                end = kernel.emit_load(column_ranges, "i32", end_offset)
                kernel.emit_store(kernel.emit_binary("add", end, 1), column_ranges, end_offset)
                visit(row, i, end)

            start, stop = (
                kernel.load_index(row_ranges, kernel.emit_affine_index(i, (row, 2))) for i in (0, 1)
            )
            kernel.emit_loop(start, stop, 1, visit_nonzero)

        kernel.emit_loop(0, row_count, 1, visit_row)

    def init_column_range(column: IRValue, prefix_sum: IRValue) -> list[IRValue]:
        count = kernel.emit_load(column_ranges, "i32", kernel.emit_affine_index(1, (column, 2)))
        kernel.emit_store(
            kernel.emit_splat(prefix_sum, 2),
            column_ranges,
            kernel.emit_affine_index(0, (column, 2)),
        )
        return [kernel.emit_binary("add", prefix_sum, count)]

    def store_nonzero(row: IRValue, i: IRValue, end: IRValue) -> None:
        kernel.emit_store(kernel.emit_cast("trunc", row, "i32"), row_indices, end)
        kernel.emit_store(kernel.emit_load(csr_values, element_type, i), csc_values, end)

    zeros = kernel.emit_splat(make_literal(0, "i32"), 2)
    kernel.emit_loop(0, 2 * column_count, 2, lambda i: kernel.emit_store(zeros, column_ranges, i))
    for_each_nonzero(lambda *_: None)
    kernel.emit_loop(0, column_count, 1, init_column_range, [make_literal(0, "i32")])
    for_each_nonzero(store_nonzero)
