"""Unique values, histograms and membership tests."""

from __future__ import annotations

from typing import Any, overload

from anygrad.backend import dtypes
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import Operand, cast_tensor, convert_operand, wrap_numbers
from anygrad.ops.indexing import check_condition
from anygrad.ops.scalars import promote_for_comparison
from anygrad.ops.shape import cat
from anygrad.ops.sorting import argsort, searchsorted, sort

__all__ = ["unique", "unique_consecutive", "bincount", "histc", "isin"]


def _compute_unique(
    input: Operand, dim: int | None, should_sort: bool, return_inverse: bool, return_counts: bool
) -> Any:
    x = convert_operand(input).detach()
    items = x.flatten() if dim is None or not x.ndim else x.movedim(dim, 0)
    rows = items.unsqueeze(-1).flatten(1)
    order = rows.new_ones(len(rows), dtype=dtypes.int64).cumsum(0) - 1
    if should_sort:
        # Lexicographic order: stable sorts, from the last key to the first.
        for column in reversed(rows.unbind(1)):
            order = order[argsort(column[order])]
    rows = rows[order]
    is_group_start = cat([order[:1] >= 0, (rows[1:] != rows[:-1]).any(1)])
    group_ids = is_group_start.cumsum(0) - 1
    values = items[order[is_group_start]]
    results = [values.movedim(0, dim or 0).contiguous()]
    if return_inverse:
        inverse = group_ids[argsort(order)]
        results.append(inverse.reshape(x._shape) if dim is None else inverse)
    if return_counts:
        results.append(bincount(group_ids))
    return tuple(results) if return_inverse or return_counts else results[0]


@overload
def unique(input: Operand, sorted: bool = True, *, dim: int | None = None) -> Tensor: ...
@overload
def unique(
    input: Operand,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any: ...
def unique(
    input: Operand,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Return the unique values, or the unique slices along `dim`, in ascending order.

    Args:
        input: The input tensor.
        sorted: Ignored; the result is always sorted.
        return_inverse: Whether to also return the index into the result of each input element.
        return_counts: Whether to also return the number of occurrences of each result.
        dim: The dimension whose slices to compare; None flattens `input`.

    Returns:
        The values, or a tuple of the values and the requested inverse indices and counts.
    """
    return _compute_unique(input, dim, True, return_inverse, return_counts)


def unique_consecutive(
    input: Operand,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Remove consecutive duplicate values, or consecutive duplicate slices along `dim`.

    Args:
        input: The input tensor.
        return_inverse: Whether to also return the index into the result of each input element.
        return_counts: Whether to also return the number of occurrences of each result.
        dim: The dimension whose slices to compare; None flattens `input`.

    Returns:
        The values, or a tuple of the values and the requested inverse indices and counts.
    """
    return _compute_unique(input, dim, False, return_inverse, return_counts)


def bincount(input: Operand, weights: Operand = None, minlength: int = 0) -> Tensor:
    """Count the occurrences of each non-negative integer.

    Args:
        input: A 1-d tensor of non-negative integers.
        weights: One weight for each element, to sum instead of counting; or None.
        minlength: The minimum number of bins.

    Returns:
        A 1-d tensor of length `max(input.max() + 1, minlength)`.

    Raises:
        ShapeError: If `input` is not 1-d.
        ValueError: If an element is negative.
    """
    x = convert_operand(input)
    if x.ndim != 1:
        raise ShapeError(f"bincount requires a 1-d input, got shape {x._shape}; use .flatten()")
    check_condition(x >= 0, ValueError("bincount requires input >= 0, got a negative value"))
    weight_tensor = (
        x.new_ones(len(x), dtype=dtypes.int64) if weights is None else convert_operand(weights, x)
    )
    if weights is not None and weight_tensor.dtype is not dtypes.float32:
        weight_tensor = cast_tensor(weight_tensor, dtypes.float64)
    size = max(int(x.max()) + 1 if len(x) else 0, minlength)
    return weight_tensor.new_zeros(size).index_add(0, x, weight_tensor)


def histc(input: Operand, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Return a histogram with equal-width bins. Elements outside the range are ignored.

    Args:
        input: The input tensor.
        bins: The number of bins.
        min: The lower end of the range.
        max: The upper end of the range; if it equals `min`, the range of `input` is used.

    Returns:
        The counts, with the dtype of `input`.

    Raises:
        ValueError: If `bins < 1`, `min > max`, or the range is not finite.
    """
    x = convert_operand(input).detach().flatten()
    if bins < 1 or min > max:
        raise ValueError(
            f"histc requires bins > 0 and min <= max, got bins={bins}, min={min} and max={max}"
        )
    low, high = x.new_full((), min, dtype=float), x.new_full((), max, dtype=float)
    if min == max and len(x):
        low, high = x.min().double(), x.max().double()
    low, high = low - (low == high).double(), high + (low == high).double()
    check_condition(
        (high - low).isfinite(),
        ValueError("histc requires a finite range; pass finite min and max"),
    )
    is_inside = (x >= low) & (x <= high)
    bin_index = ((x.double() - low) * bins / (high - low)).where(is_inside, 0).long()
    counts = bin_index.new_zeros(bins).index_add(0, bin_index.clamp(0, bins - 1), is_inside.long())
    return cast_tensor(counts, x.dtype)


def isin(
    elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Return whether each of `elements` occurs in `test_elements`.

    Args:
        elements: The values to search for.
        test_elements: The values to search in.
        assume_unique: Ignored; accepted for PyTorch compatibility.
        invert: Whether to negate the result.

    Returns:
        A bool tensor with the shape of `elements`.
    """
    x, test_values = wrap_numbers(promote_for_comparison("isin", elements, test_elements))
    sorted_values = sort(test_values.detach().flatten()).values
    is_member = searchsorted(sorted_values, x, right=True) > searchsorted(sorted_values, x)
    return ~is_member if invert else is_member
