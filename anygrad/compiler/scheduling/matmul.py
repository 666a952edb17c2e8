"""Lowers a matmul to a reduction, a `Matmul` node, or a sparse reduction over CSR data."""

from __future__ import annotations

import itertools
import math
import operator
from typing import NamedTuple

from anygrad.backend import Bounds, DType, Shape, SparseLayout, dtypes
from anygrad.backend.extern import ExternOp
from anygrad.compiler.ir.expr import (
    Buffer,
    CsrBuffers,
    Expr,
    Reduction,
    cast_expr,
    make_constant,
    make_index,
    upcast_half_expr,
)
from anygrad.compiler.ir.schedule import CsrToCsc, DenseToCsr, Matmul, View
from anygrad.compiler.ir.strides import (
    coalesce_dims,
    compute_reshape_strides,
    get_contiguous_strides,
    zero_singleton_strides,
)
from anygrad.compiler.scheduling.builder import Pointwise, ScheduleBuilder, allocate_temporary

_ALL_FINITE = Bounds(
    0, 1, "a sparse matmul requires a finite dense operand, but it contains inf or NaN"
)


class _Axis(NamedTuple):
    size: int
    stride: int


class _OperandLayout(NamedTuple):
    """A matmul operand whose row and K dimensions may each span several axes of `view`."""

    view: View
    row_axes: list[_Axis]
    k_axes: list[_Axis]

    @property
    def k_shape(self) -> Shape:
        return tuple(axis.size for axis in self.k_axes)

    def compute_k_strides(self, shape: Shape) -> Shape | None:
        """Return the strides of K reshaped to `shape`, or None if that needs a copy."""
        return compute_reshape_strides(
            self.k_shape, tuple(axis.stride for axis in self.k_axes), shape
        )


class MatmulLowering:
    def __init__(self, builder: ScheduleBuilder) -> None:
        self._builder, self._target = builder, builder.target
        self._copies: dict[View, View] = {}
        # Maps each buffer that is a plain copy to its source.
        self.copy_sources: dict[Buffer, View] = {}
        self._seen_operands: set[View] = set()
        self._csr_conversions: dict[View, DenseToCsr] = {}
        self._csc_buffers: dict[CsrBuffers, CsrBuffers] = {}

    def lower_dense_matmul(
        self, lhs: View, rhs: View, shape: Shape, order: Shape | None
    ) -> Pointwise:
        a, b = _broadcast_batch_dims(lhs, shape[:-2]), _broadcast_batch_dims(rhs, shape[:-2])
        dtype, k_size = a.buffer.dtype, a.shape[-1]
        out = allocate_temporary(shape, dtype, order if len(shape) == 2 else None)
        has_im2col_operand = self._is_im2col_copy(a) or self._is_im2col_copy(b)
        if k_size > 1 and self._target.should_tile_matmul(Matmul(a, b, out), has_im2col_operand):
            return self._lower_tiled_matmul(Matmul(a, b, out))
        if (
            k_size == 1
            or not dtype.is_floating_point
            or self._target.should_lower_to_reduction(Matmul(a, b, out))
        ):
            a_load = a._replace(strides=(*a.strides[:-1], 0, a.strides[-1])).make_load()
            b_load = b._replace(
                strides=(*b.strides[:-2], 0, b.strides[-1], b.strides[-2])
            ).make_load()
            products = Pointwise(
                (*shape, k_size), upcast_half_expr(a_load) * upcast_half_expr(b_load)
            )
            result = self._builder.add_reduction(
                products, (len(shape),), "add", shape, order or tuple(range(len(shape)))
            )
            return Pointwise(shape, cast_expr(result.expr, dtype))
        matmul = Matmul(a, b, out).to_row_major()
        if self._target.should_call_extern_matmul(matmul):
            view = self._call_extern_matmul(matmul)
            return Pointwise.from_view(view if matmul.out is out else view.transpose_matrix())
        max_k_block = self._target.get_max_k_block(matmul) or k_size
        split_candidates = range(-(-k_size // max_k_block), 4 * k_size // max_k_block + 1)
        split_count = next((n for n in split_candidates if k_size % n == 0), split_candidates.start)
        if split_count > 1 and split_count * out.buffer.size <= lhs.buffer.size + rhs.buffer.size:
            block_size = -(-k_size // split_count)
            return self._split_k(matmul, block_size, is_transposed=matmul.out is not out)
        matmul.lhs = self._legalize_operand(matmul, matmul.lhs, is_rhs=False)
        matmul.rhs = self._legalize_operand(matmul, matmul.rhs, is_rhs=True)
        self._builder.nodes.append(matmul)
        return Pointwise.from_view(out)

    def _call_extern_matmul(self, matmul: Matmul) -> View:
        op = ExternOp("matmul", (), (matmul.out.shape,))
        operands = tuple(
            view if self._target.can_extern_read(op, index, view) else self._copy_operand(view)
            for index, view in enumerate((matmul.lhs, matmul.rhs))
        )
        call = self._target.make_extern_call(op, operands)
        self._builder.nodes.append(call)
        return call.results[0]

    def _is_im2col_copy(self, operand: View) -> bool:
        """Return whether `operand` is in a copy more than twice the size of its source."""
        source = self.copy_sources.get(operand.buffer)
        return source is not None and operand.buffer.size > 2 * source.buffer.size

    def _lower_tiled_matmul(self, matmul: Matmul) -> Pointwise:
        """Lower `matmul` to a reduction that reads copy sources whose K shapes match."""
        out, batch = matmul.out, matmul.out.shape[:-2]
        lhs, rhs, k_shape = next(
            (lhs, rhs, k_shape)
            for lhs in self._list_operand_layouts(matmul.lhs)
            for rhs in self._list_operand_layouts(matmul.rhs.transpose_matrix())
            for k_shape in (lhs.k_shape, rhs.k_shape)
            if lhs.compute_k_strides(k_shape) and rhs.compute_k_strides(k_shape)
        )
        is_column_major = out.strides[-1] != 1
        outer, inner = (rhs, lhs) if is_column_major else (lhs, rhs)
        output_shape = (*batch, *(axis.size for x in (outer, inner) for axis in x.row_axes))
        shape = (*output_shape, *k_shape)

        def load_operand(layout: _OperandLayout) -> Expr:
            k_strides = layout.compute_k_strides(k_shape) or ()
            row_strides = [
                axis.stride if x is layout else 0 for x in (outer, inner) for axis in x.row_axes
            ]
            strides = (*layout.view.strides[: len(batch)], *row_strides, *k_strides)
            return upcast_half_expr(
                layout.view._replace(strides=zero_singleton_strides(shape, strides)).make_load()
            )

        products = Pointwise(shape, load_operand(lhs) * load_operand(rhs))
        axes = tuple(range(len(shape)))
        output_axes, reduced_axes = axes[: len(output_shape)], axes[len(output_shape) :]
        split_count = self._target.get_split_k_count(matmul)
        result = self._builder.add_reduction(
            products, reduced_axes, "add", output_shape, output_axes, split_count
        )
        sums = self._builder.realize_value(result)._replace(shape=out.shape, strides=out.strides)
        return Pointwise(out.shape, cast_expr(sums.make_load(), out.buffer.dtype))

    def _list_operand_layouts(self, operand: View) -> list[_OperandLayout]:
        """Return the rows-by-K layouts of `operand`: its copy source, if usable, then itself."""
        row_axis, k_axis = map(_Axis, operand.shape[-2:], operand.strides[-2:])
        layouts = [_OperandLayout(operand, [row_axis], [k_axis])]
        source = self.copy_sources.get(operand.buffer)
        if source is not None and len(operand.shape) == 2:
            groups = _split_row_and_k_axes(source, operand)
            if groups:
                layouts.insert(0, _OperandLayout(source, *groups))
        return layouts

    def _split_k(self, matmul: Matmul, block_size: int, is_transposed: bool) -> Pointwise:
        """Sum the products of blocks of `block_size` elements of K, and that of the remainder."""
        shape = matmul.out.shape

        def multiply_blocks(first_block: int, count: int, size: int) -> Expr:
            lhs, rhs = (
                View(
                    x.buffer,
                    x.offset + first_block * block_size * x.strides[-1],
                    (count, *x.shape[:-1], size),
                    zero_singleton_strides(
                        (count, *x.shape[:-1], size), (block_size * x.strides[-1], *x.strides)
                    ),
                )
                for x in (matmul.lhs, matmul.rhs.transpose_matrix())
            )
            products = self.lower_dense_matmul(lhs, rhs.transpose_matrix(), (count, *shape), None)
            return self._builder.add_reduction(products, (0,), "add", shape).expr

        full_block_count, remainder = divmod(matmul.lhs.shape[-1], block_size)
        total = multiply_blocks(0, full_block_count, block_size)
        if remainder:
            total += multiply_blocks(full_block_count, 1, remainder)
        result = self._builder.realize_value(Pointwise(shape, total))
        return Pointwise.from_view(result.transpose_matrix() if is_transposed else result)

    def _legalize_operand(self, matmul: Matmul, operand: View, is_rhs: bool) -> View:
        is_transposed_again = is_rhs and operand.strides[-1] != 1 and operand in self._seen_operands
        self._seen_operands.add(operand)
        if is_transposed_again and self._target.prefers_row_major_rhs:
            return self._copy_operand(operand)
        if self._target.can_read_operand(matmul, operand, is_rhs):
            return operand
        # The backward pass often needs the transpose of an operand that the forward pass copied.
        if (transposed_copy := self._copies.get(operand.transpose_matrix())) is not None:
            candidate = transposed_copy.transpose_matrix()
            if self._target.can_read_operand(matmul, candidate, is_rhs):
                return candidate
        return self._copy_operand(operand)

    def _copy_operand(self, operand: View) -> View:
        if operand not in self._copies:
            is_broadcast = not any(operand.strides[:-2])  # One matrix is broadcast over the batch.
            shape = (
                (1,) * (len(operand.shape) - 2) + operand.shape[-2:]
                if is_broadcast
                else operand.shape
            )
            self._copies[operand] = self._builder.copy_to_buffer(
                Pointwise(shape, operand.make_load())
            )._replace(shape=operand.shape)
        return self._copies[operand]

    def lower_sparse_matmul(self, csr: CsrBuffers, layout: SparseLayout, dense: View) -> Pointwise:
        """Lower `csr @ dense`, or `csr.T @ dense` if `layout.is_transposed`."""
        shape = (csr.row_ranges.size // 2, layout.width)
        if not layout.is_transposed:
            return self._reduce_over_nonzeros(csr, shape[0], self._to_row_major(dense), 0)
        if csr not in self._csc_buffers:
            self._csc_buffers[csr] = _allocate_csr_buffers(
                layout.width, layout.capacity, csr.values.dtype
            )
            self._builder.nodes.append(CsrToCsc(csr, self._csc_buffers[csr], shape))
        return self._reduce_over_nonzeros(
            self._csc_buffers[csr], shape[1], self._to_row_major(dense), 0
        )

    def lower_zero_skipping_matmul(self, sparse: View, dense: View, axis: int) -> Pointwise:
        """Lower `sparse @ dense` by converting `sparse` to CSR. `axis=1` transposes the result."""
        dense, dense_fallback = self._to_row_major(dense), []
        is_nonfinite = Pointwise(
            dense.shape, cast_expr(~Expr.xp.isfinite(dense.make_load()), dtypes.int32)
        )
        if self._target.can_retry:
            self._builder.add_bounds_check(is_nonfinite, _ALL_FINITE)
        else:
            flag = self._builder.copy_to_buffer(
                Pointwise((), make_constant(0, dtypes.int32))
            ).buffer
            flag_load = Expr("load", flag.dtype, (make_index(0, (0, 0)),), flag)
            self._builder.add_scatter_reduce(is_nonfinite, flag_load, "maximum")
            shape = (sparse.shape[0], dense.shape[1])
            index = _make_sparse_loop_index(
                shape, axis, sparse.offset, sparse.strides[0], 0, sparse.strides[1]
            )
            dense_fallback = [flag_load, Expr("load", dense.buffer.dtype, (index,), sparse.buffer)]
        return self._reduce_over_nonzeros(
            self._convert_to_csr(sparse), sparse.shape[0], dense, axis, *dense_fallback
        )

    def _to_row_major(self, dense: View) -> View:
        if dense.shape[1] > 1 and dense.strides[1] != 1:
            return self._builder.copy_to_buffer(Pointwise.from_view(dense))
        return dense

    def _reduce_over_nonzeros(
        self, csr: CsrBuffers, row_count: int, dense: View, axis: int, *dense_fallback: Expr
    ) -> Pointwise:
        """For each row of `csr`, sum the rows of `dense` that it selects, times its values."""
        dtype, shape = dense.buffer.dtype, (row_count, dense.shape[1])
        index = _make_sparse_loop_index(
            shape, axis, dense.offset, 0, dense.strides[1], dense.strides[0]
        )
        element = Expr("nonzero", dtype) * Expr("load", dtype, (index,), dense.buffer)
        args = (element, _make_sparse_loop_index(shape, axis, 0, 1, 0), *dense_fallback)
        reduction = Expr("reduce", dtype, args, Reduction("add", 0, dense.shape[:1], csr))
        result = Pointwise(shape[::-1] if axis else shape, reduction)
        return Pointwise.from_view(self._builder.copy_to_buffer(result, (axis, 1 - axis)))

    def _convert_to_csr(self, sparse: View) -> CsrBuffers:
        matrix = sparse if sparse.strides[1] == 1 else sparse.transpose_matrix()
        if matrix not in self._csr_conversions:
            self._csr_conversions[matrix] = DenseToCsr(matrix, self._allocate_csr(matrix))
            self._builder.nodes.append(self._csr_conversions[matrix])
        conversion = self._csr_conversions[matrix]
        if matrix is sparse:
            return conversion.csr
        conversion.csc = conversion.csc or self._allocate_csr(sparse)
        return conversion.csc

    def _allocate_csr(self, sparse: View) -> CsrBuffers:
        return _allocate_csr_buffers(
            sparse.shape[0], self._target.get_csr_capacity(*sparse.shape), sparse.buffer.dtype
        )


def _allocate_csr_buffers(row_count: int, capacity: int, dtype: DType) -> CsrBuffers:
    row_ranges = Buffer(dtypes.int32, 2 * row_count)
    return CsrBuffers(row_ranges, Buffer(dtypes.int32, capacity), Buffer(dtype, capacity))


def _make_sparse_loop_index(
    shape: Shape,
    axis: int,
    offset: int,
    row_stride: int,
    column_stride: int,
    reduction_stride: int = 0,
) -> Expr:
    """Return an index for a loop over `shape` (rows, columns), transposed if `axis` is 1."""
    strides = zero_singleton_strides(shape, (row_stride, column_stride))
    return make_index(offset, strides[::-1] if axis else strides, (reduction_stride,))


def _split_row_and_k_axes(source: View, matrix: View) -> list[list[_Axis]] | None:
    """Return the axes of `source` that form each axis of `matrix`.

    Return None unless `matrix` is a complete, contiguous copy of `source`.
    """
    is_transposed = matrix.strides == get_contiguous_strides(matrix.shape, (1, 0))
    if math.prod(matrix.shape) != matrix.buffer.size or not (
        is_transposed or matrix.strides == get_contiguous_strides(matrix.shape)
    ):
        return None
    cumulative_sizes = list(itertools.accumulate(source.shape, operator.mul))
    outer_size = matrix.shape[1 if is_transposed else 0]
    if outer_size not in cumulative_sizes:
        return None
    boundary, groups = cumulative_sizes.index(outer_size) + 1, []
    for axis_slice in (slice(None, boundary), slice(boundary, None)):
        sizes, last_axes = coalesce_dims(source.shape[axis_slice], [source.strides[axis_slice]])
        strides = source.strides[axis_slice]
        groups.append(
            [_Axis(size, strides[axis]) for size, axis in zip(sizes, last_axes, strict=True)]
        )
    return groups[::-1] if is_transposed else groups


def _broadcast_batch_dims(view: View, batch: Shape) -> View:
    strides = (0,) * (len(batch) + 2 - len(view.shape)) + view.strides
    return view._replace(shape=batch + view.shape[-2:], strides=strides)
