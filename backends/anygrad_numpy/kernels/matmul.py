"""The kernel family of `matmul`: `lhs @ rhs`, with broadcast batch axes and an optional bias.

The operands are `lhs`, `rhs` and, optionally, a vector that is added to each row of the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from anygrad.backend import Shape
from anygrad.backend.extern import ExternOp, TensorSpec
from anygrad.compiler.ir.strides import coalesce_dims, get_contiguous_strides
from anygrad_numpy.kernels import matmul_packed, matmul_skinny
from anygrad_numpy.kernels.matmul_tasks import MatmulArguments, MatmulConfig, emit_split_sum
from anygrad_numpy.kernels.plans import KernelLaunch, KernelPlan

if TYPE_CHECKING:
    from anygrad_numpy.codegen.jit import CpuInfo

_ITEMSIZES = {"float32": 4, "float64": 8}
_MIN_BATCH_NDIM = 2  # Fewer batch axes are padded to this count, so that they share a kernel.
_MAX_PACKED_TASK_DEPTH = 2**15  # Longer contractions are split, and summed in float64.
_MIN_SPLIT_DEPTH = 256
_MAX_SUBDIVISIONS_PER_THREAD = 2
# Estimated costs, in cycles.
_CYCLES_PER_PACKED_BYTE = 0.08
_CYCLES_PER_PARTIAL_RESULT_BYTE = 0.15
_CYCLES_PER_TASK = 300


def supports_op(op: ExternOp, shapes: tuple[Shape, ...], dtype: str) -> bool:
    return dtype in _ITEMSIZES and all(map(math.prod, shapes))


def get_dim_order(op: ExternOp, ndim: int) -> Shape:
    return tuple(range(ndim))


def can_read(op: ExternOp, index: int, operand: TensorSpec) -> bool:
    axes = zip(operand.shape[-2:], operand.strides[-2:], strict=True)
    return any(size == 1 or stride == 1 for size, stride in axes)


def make_plan(
    op: ExternOp, operands: tuple[TensorSpec, ...], cpu: CpuInfo, thread_count: int
) -> KernelPlan:
    (lhs, rhs, *bias), (shape,) = operands, op.result_shapes
    itemsize, result_size = _ITEMSIZES[lhs.dtype], math.prod(shape)
    is_skinny = min(shape[-2:]) <= matmul_skinny.MAX_ROW_COUNT
    is_transposed = is_skinny and shape[-1] < shape[-2]
    if is_transposed:
        lhs, rhs = _transpose_matrix(rhs), _transpose_matrix(lhs)
    batch_axes = _get_batch_axes(shape[:-2], lhs, rhs)
    row_count, (depth, column_count) = lhs.shape[-2], rhs.shape[-2:]
    partitioner = _Partitioner(
        (row_count, column_count, depth), math.prod(shape[:-2]), is_skinny, itemsize, cpu
    )
    task_shape = partitioner.choose_task_shape(thread_count)
    arguments = MatmulArguments(
        row_count,
        column_count,
        depth,
        lhs_row_stride=lhs.strides[-2],
        lhs_depth_stride=lhs.strides[-1],
        rhs_depth_stride=rhs.strides[-2],
        rhs_column_stride=rhs.strides[-1],
        is_lhs_row_major=int(_is_row_major(lhs)),
        is_rhs_row_major=int(_is_row_major(rhs)),
        is_transposed=int(is_transposed),
        task_row_count=task_shape[0],
        task_column_count=task_shape[1],
        task_depth=task_shape[2],
        block_depth=_get_block_depth(task_shape[2]),
    )
    task_count = partitioner.count_tasks(task_shape)
    launch = KernelLaunch(
        matmul_skinny.emit_skinny_matmul if is_skinny else matmul_packed.emit_packed_matmul,
        (MatmulConfig(lhs.dtype, bool(bias)),),
        (*arguments, *(x for axis in batch_axes for x in axis)),
        task_count,
        int(task_count * partitioner.estimate_task_cycles(task_shape)),
    )
    results = (TensorSpec(shape, get_contiguous_strides(shape), lhs.dtype),)
    if (split_count := _divide_up(depth, task_shape[2])) == 1:
        return KernelPlan((launch,), results)
    workspace_bytes = split_count * result_size * itemsize
    split_sum = KernelLaunch(
        emit_split_sum,
        (lhs.dtype,),
        (result_size, split_count),
        _divide_up(result_size * itemsize, cpu.vector_bytes),
        int(workspace_bytes * _CYCLES_PER_PARTIAL_RESULT_BYTE),
    )
    return KernelPlan((launch, split_sum), results, workspace_bytes)


def _divide_up(size: int, divisor: int) -> int:
    return -(-size // divisor)


def _transpose_matrix(x: TensorSpec) -> TensorSpec:
    shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (x.shape, x.strides))
    return TensorSpec(shape, strides, x.dtype)


def _is_row_major(x: TensorSpec) -> bool:
    """Return whether to read a readable matrix by rows. If not, its columns are contiguous."""
    return x.strides[-1] == 1 or (x.shape[-1] == 1 and x.strides[-2] != 1)


def _get_batch_axes(shape: Shape, lhs: TensorSpec, rhs: TensorSpec) -> list[Shape]:
    """Return the size, the stride in `lhs` and the stride in `rhs` of each merged batch axis."""
    strides = [(0,) * (len(shape) + 2 - len(x.shape)) + x.strides[:-2] for x in (lhs, rhs)]
    sizes, axes = coalesce_dims(shape, strides)
    merged = [(size, strides[0][i], strides[1][i]) for size, i in zip(sizes, axes, strict=True)]
    return [*[(1, 0, 0)] * (_MIN_BATCH_NDIM - len(merged)), *merged]


def _get_block_depth(task_depth: int) -> int:
    """Return the depth of the fewest equal packed blocks that cover `task_depth`."""
    block_count = _divide_up(task_depth, matmul_packed.MAX_BLOCK_DEPTH)
    return min(_divide_up(task_depth, 8 * block_count) * 8, task_depth)


class _Partitioner:
    """Divides a matmul into equal tasks. Shapes are `(row_count, column_count, depth)`."""

    def __init__(
        self, shape: Shape, batch_size: int, is_skinny: bool, itemsize: int, cpu: CpuInfo
    ) -> None:
        self._shape, self._batch_size, self._is_skinny = shape, batch_size, is_skinny
        self._itemsize, self._lane_count = itemsize, cpu.vector_bytes // itemsize
        self._tile_height, self._tile_width = matmul_packed.get_tile_shape(cpu, itemsize)

    def choose_task_shape(self, thread_count: int) -> Shape:
        """Return the shape that finishes soonest. Each task packs its own operands."""

        def estimate_cycles(task_shape: Shape) -> float:
            round_count = _divide_up(self.count_tasks(task_shape), thread_count)
            return round_count * self.estimate_task_cycles(task_shape)

        return min(self._list_task_shapes(thread_count), key=estimate_cycles)

    def count_tasks(self, task_shape: Shape) -> int:
        return self._batch_size * math.prod(map(_divide_up, self._shape, task_shape))

    def estimate_task_cycles(self, task_shape: Shape) -> float:
        row_count, column_count, depth = task_shape
        vector_count = _divide_up(column_count, self._lane_count)
        cycles = _CYCLES_PER_TASK + row_count * vector_count * depth / 2
        cycles += (row_count + column_count) * depth * self._itemsize * _CYCLES_PER_PACKED_BYTE
        if depth < self._shape[2]:
            cycles += row_count * column_count * self._itemsize * _CYCLES_PER_PARTIAL_RESULT_BYTE
        return cycles

    def _list_task_shapes(self, thread_count: int) -> Iterator[Shape]:
        """Yield the largest shapes that fit the kernel's buffers, and their subdivisions."""
        row_count, column_count, depth = self._shape
        max_factor = 1 if thread_count == 1 else thread_count * _MAX_SUBDIVISIONS_PER_THREAD
        max_depth = matmul_skinny.MAX_TASK_DEPTH if self._is_skinny else _MAX_PACKED_TASK_DEPTH
        min_splits = _divide_up(depth, max_depth)
        max_depth_factor = max(min(thread_count, depth // _MIN_SPLIT_DEPTH), 1)
        for depth_factor in (n for n in range(1, max_depth_factor + 1) if thread_count % n == 0):
            task_depth = _divide_up(depth, _divide_up(min_splits, depth_factor) * depth_factor)
            min_column_parts = _divide_up(column_count, self._get_max_column_count(task_depth))
            for column_factor in range(1, max_factor // depth_factor + 1):
                column_parts = min_column_parts + column_factor - 1
                task_columns = _get_part_size(column_count, column_parts, self._tile_width)
                for row_parts in range(1, max_factor // (depth_factor * column_factor) + 1):
                    task_rows = _get_part_size(row_count, row_parts, self._tile_height * 2 // 3)
                    yield task_rows, task_columns, task_depth

    def _get_max_column_count(self, task_depth: int) -> int:
        if self._is_skinny:
            return matmul_skinny.MAX_TASK_COLUMN_COUNT
        panel_bytes = _get_block_depth(task_depth) * self._tile_width * self._itemsize
        column_count = matmul_packed.RHS_BLOCK_BYTES // panel_bytes * self._tile_width
        return min(column_count, matmul_packed.MAX_TASK_COLUMN_COUNT)


def _get_part_size(size: int, part_count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` of which `part_count` cover `size`, or `size`."""
    return min(_divide_up(size, part_count * multiple) * multiple, size)
