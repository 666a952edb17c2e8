"""Sums rows into a zeroed matrix at given row indices, as the gradient of an embedding does.

Each task owns a range of result rows and scans all indices, so the rows are added in input order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from anygrad.backend import Array, Shape
from anygrad.backend.extern import ExternOp, TensorSpec
from anygrad_numpy.kernels import eager
from anygrad_numpy.kernels.plans import KernelLaunch, KernelPlan

if TYPE_CHECKING:
    from anygrad_numpy.codegen.ir_builder import IRValue
    from anygrad_numpy.codegen.jit import CpuInfo
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder
    from anygrad_numpy.kernels.index import Index

MIN_NUMEL = 2**14
_ELEMENT_TYPES = {"float32": "float", "float64": "double"}


def try_sum_rows(values: Array, index: Array, row_count: int) -> Array | None:
    """Return `xp.scatter(values, index, row_count, 0, "sum")` from a kernel, or None."""
    if values.size < MIN_NUMEL or values.ndim < 2 or not row_count:
        return None
    operands = values.reshape(len(values), -1), index.astype(np.int64, copy=False)
    op = ExternOp("scatter", (), ((row_count, operands[0].shape[1]),))
    if not eager.supports_extern(op, operands):
        return None
    return eager.run_extern(op, operands)[0].reshape(row_count, *values.shape[1:])


def supports_op(op: ExternOp, shapes: tuple[Shape, ...], dtype: str) -> bool:
    return dtype in _ELEMENT_TYPES


def get_dim_order(op: ExternOp, ndim: int) -> Shape:
    return tuple(range(ndim))


def can_read(op: ExternOp, index: int, operand: TensorSpec) -> bool:
    return operand.strides[-1] == 1


def make_plan(
    op: ExternOp, operands: tuple[TensorSpec, ...], cpu: CpuInfo, thread_count: int
) -> KernelPlan:
    (index_count, width), (row_stride, _), dtype = operands[0]
    row_count = op.result_shapes[0][0]
    launch = KernelLaunch(
        _emit_scatter,
        (_ELEMENT_TYPES[dtype],),
        (index_count, width, row_stride),
        row_count,
        (index_count + row_count) * width // 4,
    )
    strides = (width if row_count > 1 else 0, int(width > 1))
    return KernelPlan((launch,), (TensorSpec((row_count, width), strides, dtype),))


def _emit_scatter(
    kernel: KernelBuilder,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    element_type: str,
) -> None:
    from anygrad_numpy.codegen.ir_builder import make_literal
    from anygrad_numpy.kernels.index import Index, emit_range

    values, indices, result, _ = pointers
    index_count, width, row_stride = arguments
    begin, end = Index(kernel, kernel.begin), Index(kernel, kernel.end)
    lane_count = kernel.cpu.vector_bytes // (4 if element_type == "float" else 8)

    def emit_vector_loop(size: Index, body: Callable[[Index, int], None]) -> None:
        vector_stop = size // lane_count * lane_count
        emit_range(kernel, 0, vector_stop, lane_count, lambda i: body(i, lane_count))
        emit_range(kernel, vector_stop, size, 1, lambda i: body(i, 1))

    def store_zeros(i: Index, count: int) -> None:
        zeros = kernel.emit_splat(make_literal(0, element_type), count)
        kernel.emit_store(zeros, result, (begin * width + i).value)

    def add_row(source_row: Index) -> None:
        row = Index(kernel, kernel.emit_load(indices, "i64", source_row.value))

        def add_lanes(i: Index, count: int) -> None:
            addend = kernel.emit_load(source, element_type, i.value, count)
            total = kernel.emit_load(target, element_type, i.value, count)
            kernel.emit_store(kernel.emit_binary("fadd", total, addend), target, i.value)

        with kernel.emit_if(kernel.emit_binary("and", row >= begin, row < end)):
            source = kernel.emit_gep(values, element_type, (source_row * row_stride).value)
            target = kernel.emit_gep(result, element_type, (row * width).value)
            emit_vector_loop(width, add_lanes)

    emit_vector_loop((end - begin) * width, store_zeros)
    emit_range(kernel, 0, index_count, 1, add_row)
