"""Describes a matmul as the arguments of a cuBLAS GEMM."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Shape, dtypes
from anygrad.backend.config import settings
from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.schedule import Matmul, View
from anygrad.compiler.ir.strides import compute_reshape_strides

POINTER_ARRAY_ALIGNMENT = 16


class Matrix(NamedTuple):
    """A batch of column-major matrices. Offsets and strides count elements."""

    buffer: Buffer
    offset: int
    is_transposed: bool
    leading_dimension: int
    batch_shape: Shape
    batch_strides: Shape

    @property
    def batch_stride(self) -> int | None:
        """The stride between consecutive matrices, or None if it is not uniform or is negative."""
        merged = compute_reshape_strides(
            self.batch_shape, self.batch_strides, (math.prod(self.batch_shape),)
        )
        return None if merged is None or merged[0] < 0 else merged[0]

    def compute_addresses(self, base_address: int) -> NDArray[np.int64]:
        """Return the address of each matrix, given the buffer's `base_address`."""
        indices = np.indices(self.batch_shape).reshape(len(self.batch_shape), -1)
        offsets = np.array(self.batch_strides, np.int64) @ indices
        return base_address + (self.offset + offsets) * self.buffer.dtype.itemsize


class Gemm(NamedTuple):
    """`c = op(a) @ op(b)`, where `c` is `m` x `n` and `k` is the contraction size."""

    m: int
    n: int
    k: int
    batch_count: int
    a: Matrix
    b: Matrix
    c: Matrix
    allows_tf32: bool
    # For a non-uniform batch stride: the addresses of all `a`, then all `b`, then all `c` matrices.
    pointer_array: Buffer | None


def as_matrix(view: View) -> Matrix | None:
    """Return the transpose of `view` as a column-major matrix, or None if cuBLAS cannot read it."""
    *batch_shape, row_count, column_count = view.shape
    row_stride, column_stride = view.strides[-2:]
    if column_stride == 1 and row_stride >= column_count:
        return Matrix(
            view.buffer, view.offset, False, row_stride, tuple(batch_shape), view.strides[:-2]
        )
    if row_stride == 1 and column_stride >= row_count:
        return Matrix(
            view.buffer, view.offset, True, column_stride, tuple(batch_shape), view.strides[:-2]
        )
    return None


def is_aligned_for_batched_gemm(matmul: Matmul) -> bool:
    """Return whether every matrix, and any copy of it, is aligned for a pointer-array GEMM."""
    views = matmul.lhs, matmul.rhs, matmul.out
    counts = [n for x in views for n in (x.offset, *x.shape[-2:], *x.strides[:-2])]
    counts += [n for x in views for n in x.strides[-2:] if n != 1]
    return all(n * matmul.out.buffer.dtype.itemsize % POINTER_ARRAY_ALIGNMENT == 0 for n in counts)


def as_gemm(matmul: Matmul) -> Gemm:
    """Return the GEMM `out.T = rhs.T @ lhs.T`, because cuBLAS is column-major."""
    *batch_shape, row_count, column_count = matmul.out.shape
    a, b, c = map(as_matrix, (matmul.rhs, matmul.lhs, matmul.out))
    assert a is not None and b is not None and c is not None
    allows_tf32 = settings.is_tf32_allowed and c.buffer.dtype is dtypes.float32
    batch_count = math.prod(batch_shape)
    has_uniform_stride = None not in (a.batch_stride, b.batch_stride, c.batch_stride)
    pointer_array = None if has_uniform_stride else Buffer(dtypes.int64, 3 * batch_count)
    return Gemm(
        column_count,
        row_count,
        matmul.lhs.shape[-1],
        batch_count,
        a,
        b,
        c,
        allows_tf32,
        pointer_array,
    )
