"""Copies blocks of matmul operands into the layouts that the register tiles read."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from anygrad_numpy.codegen.ir_builder import IRValue
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range
from anygrad_numpy.kernels.matmul_tasks import VectorMemory
from anygrad_numpy.kernels.vectors import transpose_groups

_PREFETCH_ROW_DISTANCE = 8
_SHUFFLE_GROUP_BYTES = 16  # Shuffles within a group of this size are the cheapest.


class MatrixPacker(NamedTuple):
    """Copies a matrix to `locate(row, column)`, in which consecutive rows are `row_stride` apart.

    It writes `padded_row_count` rows of whole vectors. The padding is zero or repeats an element,
    because uninitialised memory could hold subnormal numbers, which are slow.
    """

    memory: VectorMemory
    locate: Callable[[Index, Index], IRValue]
    row_stride: int
    row_count: Index
    padded_row_count: Index

    def pack_matrix(
        self,
        source: IRValue,
        strides: tuple[Index, Index],
        is_row_major: Index,
        column_count: Index,
    ) -> None:
        with self.memory.kernel.emit_if(is_row_major > 0):
            self._copy_rows(source, strides[0], column_count)
        with self.memory.kernel.emit_if(is_row_major.is_equal(0)):
            self._transpose_columns(source, strides[1], column_count)

    def _copy_rows(self, source: IRValue, stride: Index, column_count: Index) -> None:
        """Pack a matrix whose rows are contiguous and `stride` apart."""
        memory, lane_count = self.memory, self.memory.lane_count
        paired_count = column_count // (2 * lane_count) * (2 * lane_count)

        def copy_row(row: Index) -> None:
            start = memory.offset_pointer(source, row.minimum(self.row_count - 1) * stride)
            later_row = memory.offset_pointer(start, stride * _PREFETCH_ROW_DISTANCE)

            def copy_pair(column: Index) -> None:
                destination = self.locate(row, column)
                memory.kernel.emit_prefetch(memory.offset_pointer(later_row, column))
                for offset in (0, lane_count):
                    vector = memory.load_vector(start, column + offset)
                    memory.store_value(vector, destination, offset)

            def copy_remainder(column: Index) -> None:
                vector = memory.load_vector(start, column, memory.make_mask(column_count - column))
                memory.store_value(vector, self.locate(row, column), 0)

            emit_range(memory.kernel, 0, paired_count, 2 * lane_count, copy_pair)
            emit_range(memory.kernel, paired_count, column_count, lane_count, copy_remainder)

        emit_range(memory.kernel, 0, self.padded_row_count, 1, copy_row)

    def _transpose_columns(self, source: IRValue, stride: Index, column_count: Index) -> None:
        """Pack a matrix whose columns are contiguous and `stride` apart."""
        memory, kernel = self.memory, self.memory.kernel
        group_size = _SHUFFLE_GROUP_BYTES // memory.itemsize
        grouped_count = self.row_count // group_size * group_size

        def transpose_vector(first_column: Index) -> None:
            def locate_column(lane: IndexLike) -> IRValue:
                column = (first_column + lane).minimum(column_count - 1)
                return memory.offset_pointer(source, column * stride)

            columns = [locate_column(lane) for lane in range(memory.lane_count)]

            def transpose_group(row: Index) -> None:
                groups = [
                    kernel.emit_load(column, memory.element_type, row.value, group_size)
                    for column in columns
                ]
                destination = self.locate(row, first_column)
                for i, vector in enumerate(transpose_groups(kernel, groups)):
                    memory.store_value(vector, destination, i * self.row_stride)

            def copy_elements(row: Index) -> None:
                destination = self.locate(row, first_column)

                def copy_element(lane: Index) -> None:
                    value = memory.load_scalar(locate_column(lane), row.minimum(self.row_count - 1))
                    memory.store_value(value, destination, lane)

                emit_range(kernel, 0, memory.lane_count, 1, copy_element)

            emit_range(kernel, 0, grouped_count, group_size, transpose_group)
            emit_range(kernel, grouped_count, self.padded_row_count, 1, copy_elements)

        emit_range(kernel, 0, column_count, memory.lane_count, transpose_vector)
