"""Sorting, top-k selection and binary search."""

from __future__ import annotations

from anygrad.backend import dtypes
from anygrad.core.errors import ShapeError
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor, normalize_dim
from anygrad.ops.convert import Operand, cast_tensor, convert_operand, wrap_numbers
from anygrad.ops.indexing import gather_unchecked
from anygrad.ops.reductions import ValuesAndIndices, to_sortable_dtype
from anygrad.ops.scalars import promote_for_comparison

__all__ = ["sort", "argsort", "topk", "searchsorted", "bucketize", "msort"]

_argsort = Op("argsort", lambda xp, x, *, axis: xp.argsort(x, axis=axis, stable=True))


def argsort(
    input: Operand, dim: int = -1, descending: bool = False, stable: bool | None = False
) -> Tensor:
    """Return the indices that sort `input` along `dim`. NaN is the largest value.

    Args:
        input: The input tensor.
        dim: The dimension to operate along.
        descending: Whether to sort in descending order.
        stable: Ignored; the sort is always stable.

    Returns:
        An int64 tensor with the shape of `input`.
    """
    x = to_sortable_dtype(convert_operand(input).detach())
    axis = normalize_dim(dim, x.ndim)
    if not x.ndim or not x.numel():
        return x.new_zeros(x._shape, dtype=dtypes.int64)
    if descending:
        return x._shape[axis] - 1 - _argsort(x.flip(axis), axis=axis).flip(axis)
    return _argsort(x, axis=axis)


def _gather_with_indices(x: Tensor, dim: int, index: Tensor) -> ValuesAndIndices:
    return ValuesAndIndices(gather_unchecked(x, normalize_dim(dim, x.ndim), index), index)


def sort(
    input: Operand, dim: int = -1, descending: bool = False, stable: bool | None = False
) -> ValuesAndIndices:
    """Sort `input` along `dim`. NaN is the largest value.

    Args:
        input: The input tensor.
        dim: The dimension to operate along.
        descending: Whether to sort in descending order.
        stable: Ignored; the sort is always stable.

    Returns:
        A named tuple `(values, indices)`.
    """
    x = convert_operand(input)
    return _gather_with_indices(x, dim, argsort(x, dim, descending))


def msort(input: Operand) -> Tensor:
    """Sort `input` along dimension 0.

    Args:
        input: The input tensor.

    Returns:
        The sorted values.
    """
    return sort(input, 0).values


def topk(
    input: Operand, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """Select the `k` largest elements along `dim`. Ties are in index order.

    Args:
        input: The input tensor.
        k: The number of elements.
        dim: The dimension to operate along.
        largest: If False, select the smallest elements.
        sorted: Ignored; the result is always sorted.

    Returns:
        A named tuple `(values, indices)`.

    Raises:
        ShapeError: If `k` is negative or exceeds the size of `dim`.
    """
    x = convert_operand(input)
    if not 0 <= k <= (x.size(dim) if x.ndim else 1):
        raise ShapeError(f"topk: k={k} is out of range for dimension {dim} of shape {x._shape}")
    order = argsort(x, dim, largest)
    return _gather_with_indices(x, dim, order.narrow(dim, 0, k).clone() if x.ndim else order)


def searchsorted(
    sorted_sequence: Operand,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Operand = None,
) -> Tensor:
    """Return the insertion indices that keep `sorted_sequence` sorted.

    Args:
        sorted_sequence: A tensor that is ascending along its last dimension; either 1-d or with the
            leading dimensions of `input`.
        input: The values to search for.
        out_int32: Whether to return int32 instead of int64.
        right: Whether to return the index after equal elements instead of before them.
        side: `"left"` or `"right"`, as an alternative to `right`.
        sorter: The indices that sort an unsorted `sorted_sequence`, or None.

    Returns:
        An integer tensor with the shape of `input`.

    Raises:
        ShapeError: If the leading dimensions differ.
        ValueError: If `side` is unknown or conflicts with `right`.
    """
    if side not in (None, "left", "right") or (right and side == "left"):
        raise ValueError(
            "side must be None, 'left' or 'right', and not 'left' if right=True; got "
            f"side={side!r} and right={right}"
        )
    operands = promote_for_comparison("searchsorted", sorted_sequence, input)
    sequence, x = map(to_sortable_dtype, wrap_numbers(operands))
    if not sequence.ndim or (sequence.ndim > 1 and sequence._shape[:-1] != x._shape[:-1]):
        raise ShapeError(
            "searchsorted requires a sorted_sequence that is 1-d or has the leading dimensions of "
            f"input, got sorted_sequence of shape {sequence._shape} and input of shape {x._shape}"
        )
    sequence = sequence.detach() if sorter is None else sequence.detach().gather(-1, sorter)
    keys, size = x.flatten() if sequence.ndim == 1 else x, sequence._shape[-1]
    # Binary search on all keys at once: the array API's `searchsorted` has no batch dimensions.
    index = keys.new_zeros(keys._shape, dtype=dtypes.int64)
    for bit in reversed(range(size.bit_length())):
        candidate = (index + 2**bit).clamp_max(size)
        entry = gather_unchecked(sequence, sequence.ndim - 1, candidate - 1)
        is_before = entry <= keys if right or side == "right" else entry < keys
        index = candidate.where(is_before | keys.isnan(), index)
    return cast_tensor(index.reshape(x._shape), dtypes.int32 if out_int32 else dtypes.int64)


def bucketize(
    input: Operand, boundaries: Operand, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """Return the index of the bucket of each element.

    Args:
        input: The input tensor.
        boundaries: The bucket boundaries, as an ascending 1-d tensor.
        out_int32: Whether to return int32 instead of int64.
        right: Whether an element equal to a boundary belongs to the bucket above it.

    Returns:
        An integer tensor with the shape of `input`.

    Raises:
        ShapeError: If `boundaries` is not 1-d.
    """
    if (boundary_tensor := convert_operand(boundaries)).ndim != 1:
        raise ShapeError(f"bucketize requires 1-d boundaries, got shape {boundary_tensor._shape}")
    return searchsorted(boundary_tensor, input, out_int32=out_int32, right=right)
