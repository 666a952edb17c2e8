"""Cumulative products, extrema and integrals along a dimension, and finite differences."""

from __future__ import annotations

import operator
from collections.abc import Callable

from anygrad.backend import DType, dtypes
from anygrad.core.tensor import Tensor, normalize_dim
from anygrad.ops.binary_ops import logaddexp
from anygrad.ops.convert import Operand, as_float, cast_tensor, clone, convert_operand
from anygrad.ops.indexing import gather_unchecked, make_axis_indices
from anygrad.ops.reductions import (
    ValuesAndIndices,
    to_accumulation_dtype,
    to_result_dtype,
    upcast_to_float64,
)
from anygrad.ops.shape import cat

__all__ = [
    "cumprod", "cummax", "cummin", "logcumsumexp", "diff", "trapezoid", "trapz",
    "cumulative_trapezoid",
]  # fmt: skip


def _get_shifted_pair(x: Tensor, axis: int, distance: int = 1) -> tuple[Tensor, Tensor]:
    """Return the views `x[:-distance]` and `x[distance:]` along `axis`."""
    count = max(x.size(axis) - distance, 0)
    return x.narrow(axis, 0, count), x.narrow(axis, x.size(axis) - count, count)


def compute_associative_scan(
    x: Tensor,
    dim: int,
    reduce_op: Callable[[Tensor, Tensor], Tensor],
    segment_ids: Tensor | None = None,
) -> Tensor:
    """Return the inclusive scan of `x` by `reduce_op`, restarted where `segment_ids` changes.

    This is the Hillis-Steele algorithm: the distance doubles in each of `log2(n)` rounds, and no
    inverse of `reduce_op` is required.
    """
    axis, distance = normalize_dim(dim, x.ndim), 1
    if not x.ndim or x.size(axis) < 2:
        return x.clone()
    while distance < x.size(axis):
        earlier, later = _get_shifted_pair(x, axis, distance)
        combined = reduce_op(earlier, later)
        if segment_ids is not None:
            combined = combined.where(
                operator.eq(*_get_shifted_pair(segment_ids, axis, distance)), later
            )
        x, distance = cat([x.narrow(axis, 0, distance), combined], axis), 2 * distance
    return x


def cumprod(input: Operand, dim: int, *, dtype: DType | None = None) -> Tensor:
    """Return the cumulative product along `dim`. Floats accumulate in float64.

    Args:
        input: The input tensor.
        dim: The dimension to scan.
        dtype: The dtype to cast the input to first, if any.

    Returns:
        A tensor with the shape of `input`.
    """
    x = to_accumulation_dtype(input, dtype)
    products = compute_associative_scan(upcast_to_float64(x), dim, Tensor.mul)
    if x.is_floating_point():
        # A partial product that overflows turns a preceding zero into NaN, although all factors
        # are finite.
        is_zero = ((products == 0).cumsum(dim) > 0) & ((~x.isfinite()).cumsum(dim) == 0)
        products = products.masked_fill(is_zero & products.isnan(), 0.0)
    return to_result_dtype(products, x, dtype)


def logcumsumexp(input: Operand, dim: int) -> Tensor:
    """Return `log(cumsum(exp(input)))` along `dim`, without overflow.

    Args:
        input: The input tensor.
        dim: The dimension to scan.

    Returns:
        A tensor with the shape of `input`.
    """
    x = as_float(input)
    return cast_tensor(compute_associative_scan(upcast_to_float64(x), dim, logaddexp), x.dtype)


def _compute_cumulative_extremum(
    x: Tensor, dim: int, extremum_op: Callable[[Tensor, Tensor], Tensor]
) -> ValuesAndIndices:
    axis = normalize_dim(dim, x.ndim)
    is_running_extremum = (x == compute_associative_scan(x.detach(), axis, extremum_op)) | x.isnan()
    index = compute_associative_scan(
        make_axis_indices(x, axis) * is_running_extremum, axis, Tensor.maximum
    )
    return ValuesAndIndices(gather_unchecked(x, axis, index), index)


def cummax(input: Operand, dim: int) -> ValuesAndIndices:
    """Return the cumulative maximum along `dim`, and its indices.

    Args:
        input: The input tensor.
        dim: The dimension to scan.

    Returns:
        A named tuple `(values, indices)`. A tie gives the last index.
    """
    return _compute_cumulative_extremum(convert_operand(input), dim, Tensor.maximum)


def cummin(input: Operand, dim: int) -> ValuesAndIndices:
    """Return the cumulative minimum along `dim`, and its indices.

    Args:
        input: The input tensor.
        dim: The dimension to scan.

    Returns:
        A named tuple `(values, indices)`. A tie gives the last index.
    """
    return _compute_cumulative_extremum(convert_operand(input), dim, Tensor.minimum)


def diff(
    input: Operand, n: int = 1, dim: int = -1, prepend: Operand = None, append: Operand = None
) -> Tensor:
    """Return the `n`th forward difference along `dim`.

    Args:
        input: The input tensor.
        n: The number of times to take the difference.
        dim: The dimension to take differences along.
        prepend: Values to concatenate before `input` first, or None.
        append: Values to concatenate after `input` first, or None.

    Returns:
        The differences; for a bool input, whether adjacent elements differ.

    Raises:
        ValueError: If `n` is negative.
    """
    if n < 0:
        raise ValueError(f"diff requires n >= 0, got n={n}")
    if not n:
        return clone(input)
    x = cat([tensor for tensor in (prepend, input, append) if tensor is not None], dim)
    for _ in range(n):
        earlier, later = _get_shifted_pair(x, dim)
        x = later != earlier if x.dtype is dtypes.bool else later - earlier
    return x


def _compute_trapezoid_areas(
    y: Operand, x: Operand, dx: float | None, dim: int
) -> tuple[Tensor, int]:
    """Return the trapezoid areas, and `dim` as a negative index, which broadcasting preserves."""
    if x is not None and dx is not None:
        raise TypeError(f"pass either x or dx, not both; got x and dx={dx}")
    heights = as_float(y)
    axis = normalize_dim(dim, heights.ndim) - heights.ndim
    means = Tensor.add(*_get_shifted_pair(heights, axis)) / 2
    if x is None:
        return means * (1 if dx is None else dx), axis
    sample_points = convert_operand(x, heights)
    if sample_points.ndim == 1:
        sample_points = sample_points.reshape(len(sample_points), *[1] * (-axis - 1))
    return means * diff(sample_points, dim=axis), axis


def trapezoid(y: Operand, x: Operand = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    """Integrate `y` along `dim` by the trapezoidal rule.

    Args:
        y: The function values.
        x: The sample points, or None for uniform spacing.
        dx: The uniform spacing; 1 by default.
        dim: The dimension to integrate along.

    Returns:
        The integrals, with `dim` reduced.

    Raises:
        TypeError: If both `x` and `dx` are given.
    """
    return Tensor.sum(*_compute_trapezoid_areas(y, x, dx, dim))


trapz = trapezoid


def cumulative_trapezoid(
    y: Operand, x: Operand = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    """Integrate `y` cumulatively along `dim` by the trapezoidal rule.

    Args:
        y: The function values.
        x: The sample points, or None for uniform spacing.
        dx: The uniform spacing; 1 by default.
        dim: The dimension to integrate along.

    Returns:
        The integrals, one element shorter than `y` along `dim`.

    Raises:
        TypeError: If both `x` and `dx` are given.
    """
    return Tensor.cumsum(*_compute_trapezoid_areas(y, x, dx, dim))
