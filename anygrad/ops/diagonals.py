"""Diagonals and triangular parts of matrices."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from anygrad.backend import dtypes
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import Operand, convert_operand, convert_to_tensor, promote_operands
from anygrad.ops.creation import CreationOptions, ResolvedOptions, arange, parse_shape
from anygrad.ops.shape import can_view, make_read_only_view, movedim, reshape

__all__ = [
    "tril", "triu", "tril_indices", "triu_indices", "diagonal", "diag", "diag_embed", "diagflat",
    "trace", "block_diag",
]  # fmt: skip


def _make_diagonal_offsets(name: str, x: Tensor) -> Tensor:
    """Return `column - row` for each element of the last two dimensions of `x`."""
    if x.ndim < 2:
        raise ShapeError(f"{name} requires a matrix or a batch of matrices, got shape {x._shape}")
    rows, columns = (arange(size, device=x.backend) for size in x._shape[-2:])
    return columns - rows[:, None]


def tril(input: Operand, diagonal: int = 0) -> Tensor:
    """Return a copy of `input` with zeros above a diagonal.

    Args:
        input: The input tensor.
        diagonal: The diagonal offset; positive is above the main diagonal.

    Returns:
        The lower triangular part of each matrix.

    Raises:
        ShapeError: If `input` has fewer than 2 dimensions.
    """
    x = convert_operand(input)
    return x.masked_fill(_make_diagonal_offsets("tril", x) > diagonal, 0)


def triu(input: Operand, diagonal: int = 0) -> Tensor:
    """Return a copy of `input` with zeros below a diagonal.

    Args:
        input: The input tensor.
        diagonal: The diagonal offset; positive is above the main diagonal.

    Returns:
        The upper triangular part of each matrix.

    Raises:
        ShapeError: If `input` has fewer than 2 dimensions.
    """
    x = convert_operand(input)
    return x.masked_fill(_make_diagonal_offsets("triu", x) < diagonal, 0)


def _make_triangle_indices(
    compute_indices: Callable[..., Any], row: int, col: int, offset: int, options: CreationOptions
) -> Tensor:
    """Compute the indices on the host, so that they are a constant in a compiled function."""
    resolved = ResolvedOptions(options, dtypes.int64)
    row_count, column_count = parse_shape((row, col))
    indices = np.stack(compute_indices(row_count, operator.index(offset), column_count))
    return resolved.finalize_tensor(
        convert_to_tensor(indices, resolved.dtype, resolved.backend, copy=False)
    )


def tril_indices(row: int, col: int, offset: int = 0, **options: Unpack[CreationOptions]) -> Tensor:
    """Return the indices of the lower triangle of a matrix, in row-major order.

    Args:
        row: The number of rows.
        col: The number of columns.
        offset: The diagonal offset; positive is above the main diagonal.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        A tensor of shape `(2, n)` with the row and column indices, int64 by default.
    """
    return _make_triangle_indices(np.tril_indices, row, col, offset, options)


def triu_indices(row: int, col: int, offset: int = 0, **options: Unpack[CreationOptions]) -> Tensor:
    """Return the indices of the upper triangle of a matrix, in row-major order.

    Args:
        row: The number of rows.
        col: The number of columns.
        offset: The diagonal offset; positive is above the main diagonal.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        A tensor of shape `(2, n)` with the row and column indices, int64 by default.
    """
    return _make_triangle_indices(np.triu_indices, row, col, offset, options)


def diagonal(input: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Return a diagonal of each matrix in `input`, as the last dimension.

    Args:
        input: The input tensor.
        offset: The diagonal offset; positive is above the main diagonal.
        dim1: The row dimension.
        dim2: The column dimension.

    Returns:
        A view if `dim1` and `dim2` are adjacent in memory, and otherwise a read-only copy.

    Raises:
        ShapeError: If `input` has fewer than 2 dimensions.
    """
    x = convert_operand(input)
    if x.ndim < 2:
        raise ShapeError(f"diagonal requires at least 2 dimensions, got shape {x._shape}")
    x = movedim(x, (dim1, dim2), (-2, -1))
    flat_shape = (*x._shape[:-2], x._shape[-2] * x._shape[-1])
    if not can_view(x, flat_shape):
        x, offset = x.mT, -offset
    rows, columns = x._shape[-2:]
    row, column = max(-offset, 0), max(offset, 0)
    start, count = row * columns + column, max(min(rows - row, columns - column), 0)
    result = reshape(x, flat_shape)[..., start : start + count * (columns + 1) : columns + 1]
    return result if result._storage is x._storage else make_read_only_view(result)


def diag_embed(input: Operand, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Create matrices with the last dimension of `input` on a diagonal.

    Args:
        input: The input tensor.
        offset: The diagonal offset; positive is above the main diagonal.
        dim1: The row dimension.
        dim2: The column dimension.

    Returns:
        A tensor with one more dimension than `input`.

    Raises:
        ShapeError: If `input` is 0-d.
    """
    x = convert_operand(input)
    if not x.ndim:
        raise ShapeError("diag_embed requires at least 1 dimension, got a 0-d tensor")
    size = x._shape[-1] + abs(offset)
    result = x.new_zeros(*x._shape[:-1], size, size)
    diagonal(result, offset, -2, -1).copy_(x)
    return movedim(result, (-2, -1), (dim1, dim2)).contiguous()


def diagflat(input: Operand, offset: int = 0) -> Tensor:
    """Create a matrix with the flattened `input` on a diagonal.

    Args:
        input: The input tensor.
        offset: The diagonal offset; positive is above the main diagonal.

    Returns:
        A square matrix.
    """
    return diag_embed(convert_operand(input).flatten(), offset)


def diag(input: Operand, diagonal: int = 0) -> Tensor:
    """Create a diagonal matrix from a vector, or copy the diagonal of a matrix.

    Args:
        input: The input tensor.
        diagonal: The diagonal offset; positive is above the main diagonal.

    Returns:
        A square matrix for a 1-d `input`, or a vector for a 2-d one.

    Raises:
        ShapeError: If `input` is neither 1-d nor 2-d.
    """
    x = convert_operand(input)
    if x.ndim not in (1, 2):
        raise ShapeError(f"diag requires a 1-d or 2-d input, got shape {x._shape}")
    return diag_embed(x, diagonal) if x.ndim == 1 else x.diagonal(diagonal).clone()


def trace(input: Operand) -> Tensor:
    """Return the sum of the main diagonal of a matrix.

    Args:
        input: The input tensor.

    Returns:
        A 0-d tensor.

    Raises:
        ShapeError: If `input` is not 2-d.
    """
    x = convert_operand(input)
    if x.ndim != 2:
        raise ShapeError(f"trace requires a 2-d input, got shape {x._shape}")
    return diagonal(x).sum()


def block_diag(*tensors: Operand) -> Tensor:
    """Create a block-diagonal matrix.

    Args:
        *tensors: The blocks; a 0-d or 1-d tensor is one row.

    Returns:
        A matrix with the promoted dtype.

    Raises:
        ShapeError: If a block has more than 2 dimensions.
    """
    blocks = [
        x if x.ndim > 1 else reshape(x, 1, x.numel())
        for x in promote_operands("block_diag", *tensors)
    ]
    if any(x.ndim != 2 for x in blocks):
        raise ShapeError(
            "block_diag requires tensors with at most 2 dimensions, got shapes "
            f"{[x._shape for x in blocks]}"
        )
    result = blocks[0].new_zeros([sum(x._shape[axis] for x in blocks) for axis in (0, 1)])
    remaining = result
    for block in blocks:
        rows, columns = block._shape
        remaining[:rows, :columns] = block
        remaining = remaining[rows:, columns:]
    return result
