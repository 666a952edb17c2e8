"""Sparse tensor construction and sparse-dense matmul."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import DeviceLike, DType, Shape, SparseLayout
from anygrad.core.errors import ShapeError
from anygrad.core.op import Op
from anygrad.core.sparse import HostCsr, SparseTensor
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import (
    Operand,
    as_float,
    cast_tensor,
    convert_operand,
    convert_to_tensor,
    upcast_half,
)
from anygrad.ops.shape import reshape

__all__ = ["sparse_coo_tensor", "sparse_csr_tensor"]

sparse_product = Op(
    "matmul",
    lambda xp, dense, row_ranges, col_indices, values, *, layout: xp.sparse_product(
        dense, row_ranges, col_indices, values, layout
    ),
    lambda xp, grad, row_ranges, col_indices, values, layout: xp.sparse_product(
        grad, row_ranges, col_indices, values, layout.to_transposed()
    ),
    allocates=True,
)


def multiply_sparse_dense(sparse: SparseTensor, dense: Tensor) -> Tensor:
    """Return `sparse @ dense` for a 1-d or 2-d `dense`. The caller checks the contraction size."""
    if dense.ndim > 2:
        raise ShapeError(
            f"sparse matmul requires a 1-d or 2-d dense operand, got shape {dense._shape}"
        )
    matrix = upcast_half(dense if dense.ndim == 2 else reshape(dense, len(dense), 1))
    layout = SparseLayout(sparse._shape[-1], sparse._capacity)
    values = upcast_half(sparse._values)
    product = sparse_product(matrix, sparse._row_ranges, sparse._col_indices, values, layout=layout)
    shape = sparse._shape[:-1] + dense._shape[1:]
    return cast_tensor(product if product._shape == shape else reshape(product, shape), dense.dtype)


def sparse_coo_tensor(
    indices: Operand,
    values: Operand,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> SparseTensor:
    """Create a sparse tensor from coordinates. Values with equal coordinates are summed.

    Args:
        indices: The row and column indices with shape `(2, n)`, or `(1, n)` for a vector.
        values: The `n` stored values.
        size: The shape; by default the smallest that contains the indices.
        dtype: The dtype; by default that of floating-point `values`, else the default float dtype.
        device: The device of the result; None selects the default.

    Returns:
        A sparse tensor in CSR layout.

    Raises:
        ShapeError: If `indices` and `values` do not have these shapes.
        IndexError: If an index is out of range for `size`.
        RuntimeError: If `values` requires a gradient.
    """
    coordinates, value_tensor = (
        _to_index_array(indices, "indices"),
        _to_float_values(values, dtype, device),
    )
    if (
        coordinates.ndim != 2
        or len(coordinates) not in (1, 2)
        or value_tensor._shape != coordinates.shape[1:]
    ):
        raise ShapeError(
            "sparse_coo_tensor requires n values and indices of shape (2, n), or (1, n) for a "
            f"vector; got values of shape {value_tensor._shape} and indices of shape "
            f"{coordinates.shape}"
        )
    shape: Shape = tuple(
        (coordinates.max(axis=1, initial=-1) + 1).tolist() if size is None else size
    )
    if (
        len(shape) != len(coordinates)
        or ((coordinates < 0) | (np.array(shape) <= coordinates.T).T).any()
    ):
        raise IndexError(f"an index is out of range for a sparse tensor of size {shape}")
    flat_indices, inverse_indices = np.unique(
        np.ravel_multi_index(tuple(coordinates), shape), return_inverse=True
    )
    rows, columns = np.divmod(flat_indices, max(shape[-1], 1))
    sums = np.bincount(
        inverse_indices, value_tensor._to_host_array().astype(np.float64), len(flat_indices)
    )
    row_lengths = np.bincount(rows, minlength=math.prod(shape[:-1]))
    return SparseTensor(
        HostCsr(row_lengths, columns, sums), shape, value_tensor.dtype, value_tensor.backend
    )


def sparse_csr_tensor(
    crow_indices: Operand,
    col_indices: Operand,
    values: Operand,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> SparseTensor:
    """Create a sparse matrix whose row `i` has `values[crow_indices[i] : crow_indices[i + 1]]`.

    Args:
        crow_indices: The offset of each row in `values`, followed by `n`.
        col_indices: The column of each value.
        values: The `n` stored values.
        size: The shape; by default the smallest that contains the indices.
        dtype: The dtype; by default that of floating-point `values`, else the default float dtype.
        device: The device of the result; None selects the default.

    Returns:
        A sparse tensor in CSR layout.

    Raises:
        ValueError: If `crow_indices` is not non-decreasing from 0 to `n`, or does not match `size`.
        IndexError: If a column index is out of range for `size`.
        RuntimeError: If `values` requires a gradient.
    """
    row_offsets = _to_index_array(crow_indices, "crow_indices")
    columns = _to_index_array(col_indices, "col_indices")
    has_valid_endpoints = (
        row_offsets.ndim == columns.ndim == 1
        and row_offsets[:1] == 0
        and row_offsets[-1] == len(columns)
    )
    if (
        not has_valid_endpoints
        or (np.diff(row_offsets) < 0).any()
        or (size and size[0] != len(row_offsets) - 1)
    ):
        raise ValueError(
            "crow_indices must be non-decreasing from 0 to the number of values, with one element "
            f"more than the row count; got crow_indices of shape {row_offsets.shape}, col_indices "
            f"of shape {columns.shape} and size={size}"
        )
    rows = np.repeat(np.arange(len(row_offsets) - 1), np.diff(row_offsets))
    size = size or (len(row_offsets) - 1, int(columns.max(initial=-1)) + 1)
    return sparse_coo_tensor(np.stack([rows, columns]), values, size, dtype=dtype, device=device)


def to_sparse(input: Tensor) -> SparseTensor:
    """Convert a matrix or a vector to a sparse tensor of its nonzero elements.

    Args:
        input: The input tensor.

    Returns:
        A floating-point sparse tensor in CSR layout.

    Raises:
        ShapeError: If `input` has more than 2 dimensions.
        RuntimeError: If `input` requires a gradient.
    """
    value_tensor = _to_float_values(input, None, None)
    dense = np.atleast_1d(value_tensor._to_host_array())
    coordinates = np.nonzero(dense)
    options: dict[str, Any] = {"dtype": value_tensor.dtype, "device": value_tensor.backend}
    return sparse_coo_tensor(
        np.stack(coordinates), dense[coordinates], value_tensor._shape, **options
    )


def _to_index_array(indices: Operand, name: str) -> NDArray[np.int64]:
    array = convert_operand(indices)._to_host_array()
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, got {array.dtype}")
    return array.astype(np.int64)


def _to_float_values(values: Operand, dtype: DType | None, device: DeviceLike) -> Tensor:
    value_tensor = convert_to_tensor(values, dtype, device, copy=False)
    if value_tensor.requires_grad:
        raise RuntimeError(
            "sparse tensors do not support gradients, but values has requires_grad=True; use "
            ".detach() first"
        )
    return value_tensor if dtype else as_float(value_tensor)
