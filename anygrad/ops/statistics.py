"""Order statistics, moments, and their variants that ignore NaN."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, overload

from anygrad.backend import DType, dtypes
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor, normalize_dim
from anygrad.ops.convert import (
    Operand,
    as_float,
    attach_surrogate_grad,
    cast_tensor,
    convert_operand,
    upcast_half,
)
from anygrad.ops.creation import Sizes
from anygrad.ops.indexing import check_condition, gather_unchecked
from anygrad.ops.reductions import ValuesAndIndices, require_float_tensor, std, var
from anygrad.ops.sorting import argsort, searchsorted, sort

__all__ = [
    "aminmax", "nansum", "nanmean", "var_mean", "std_mean", "kthvalue", "median", "nanmedian",
    "mode", "quantile", "nanquantile", "cov", "corrcoef",
]  # fmt: skip


class AminmaxResult(NamedTuple):
    """The result of `aminmax`.

    Attributes:
        min: The minimum values.
        max: The maximum values.
    """

    min: Tensor
    max: Tensor


def aminmax(input: Operand, *, dim: int | None = None, keepdim: bool = False) -> AminmaxResult:
    """Return the minimum and the maximum along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.

    Returns:
        A named tuple `(min, max)`.

    Raises:
        ShapeError: If a reduced dimension is empty.
    """
    x = convert_operand(input)
    return AminmaxResult(x.amin(dim, keepdim), x.amax(dim, keepdim))


def nansum(
    input: Operand, dim: Sizes | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """Return the sum along `dim`, ignoring NaN.

    Args:
        input: The input tensor.
        dim: The dimension or dimensions to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        dtype: The dtype to cast the input to first, if any.

    Returns:
        The reduced tensor.
    """
    x = convert_operand(input)
    return x.masked_fill(x.isnan(), 0).sum(dim, keepdim, dtype=dtype)


def nanmean(
    input: Operand, dim: Sizes | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """Return the mean along `dim`, ignoring NaN.

    Args:
        input: The input tensor.
        dim: The dimension or dimensions to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        dtype: The dtype to cast the input to first, if any.

    Returns:
        The reduced tensor.

    Raises:
        TypeError: If the input, after the cast to `dtype`, is not floating point.
    """
    x = require_float_tensor("nanmean", input, dtype)
    total = nansum(x, dim, keepdim, dtype=dtypes.promote_types(x.dtype, dtypes.float32))
    return cast_tensor(total / (x == x).sum(dim, keepdim), x.dtype)


def _compute_mean_from_var_args(
    input: Operand, dim: Any = None, unbiased: Any = None, keepdim: bool = False, **kwargs: Any
) -> Tensor:
    kwargs.pop("correction", None)
    return convert_operand(input).mean(None if isinstance(dim, bool) else dim, keepdim, **kwargs)


def var_mean(input: Operand, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """Return the variance and the mean over the same dimensions.

    Args:
        input: The input tensor.
        *args: The positional arguments of `var`: `dim`, `unbiased` and `keepdim`.
        **options: The keyword arguments of `var`, such as `correction`.

    Returns:
        A tuple `(variance, mean)`.
    """
    return var(input, *args, **options), _compute_mean_from_var_args(input, *args, **options)


def std_mean(input: Operand, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """Return the standard deviation and the mean over the same dimensions.

    Args:
        input: The input tensor.
        *args: The positional arguments of `var`: `dim`, `unbiased` and `keepdim`.
        **options: The keyword arguments of `var`, such as `correction`.

    Returns:
        A tuple `(std, mean)`.
    """
    return std(input, *args, **options), _compute_mean_from_var_args(input, *args, **options)


def _move_dim_last(name: str, x: Tensor, dim: int) -> Tensor:
    """Move `dim` to the last axis, and raise if it is empty."""
    rows = x.movedim(dim, -1) if x.ndim else x.unsqueeze(normalize_dim(dim, 0))
    if not rows.size(-1):
        raise ShapeError(f"{name} cannot reduce an empty dimension, got shape {x._shape}")
    return rows


def _gather_reduction_result(x: Tensor, dim: int, keepdim: bool, index: Tensor) -> ValuesAndIndices:
    """Gather one element along `dim`. `index` has the layout of `_move_dim_last(x)`."""
    axis = normalize_dim(dim, x.ndim)
    index = index.movedim(-1, axis).contiguous() if x.ndim else index[0]
    values = gather_unchecked(x, axis, index)
    return ValuesAndIndices(*(y if keepdim else y.squeeze(axis) for y in (values, index)))


def kthvalue(input: Operand, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """Select the `k`th smallest element along `dim`.

    Args:
        input: The input tensor.
        k: The rank, starting at 1.
        dim: The dimension to reduce.
        keepdim: Whether to keep each reduced dimension with size 1.

    Returns:
        A named tuple `(values, indices)`.

    Raises:
        ShapeError: If `k` is out of range.
    """
    x = convert_operand(input)
    rows = _move_dim_last("kthvalue", x, dim)
    if not 1 <= k <= rows.size(-1):
        raise ShapeError(f"kthvalue requires k from 1 to {rows.size(-1)}, got k={k}")
    return _gather_reduction_result(x, dim, keepdim, argsort(rows)[..., k - 1 : k])


def _compute_median(x: Tensor, dim: int | None, keepdim: bool, skips_nan: bool) -> Any:
    if dim is None:
        if not x.numel():
            return as_float(x).sum() * math.nan
        value = _compute_median(x.detach().flatten(), 0, False, skips_nan).values
        if not x.requires_grad:
            return value
        is_tie = (x == value) | (x.isnan() & value.isnan())
        return attach_surrogate_grad(upcast_half(x).where(is_tie, 0).sum() / is_tie.sum(), value)
    rows = _move_dim_last("median", x, dim)
    count = (rows == rows).sum(-1, True)
    rank = (count - 1).clamp_min(0) // 2
    if not skips_nan:
        rank = rank.where(count == rows.size(-1), count)  # The first NaN, if there is one.
    return _gather_reduction_result(
        x, dim, keepdim, gather_unchecked(argsort(rows), rows.ndim - 1, rank)
    )


@overload
def median(input: Operand) -> Tensor: ...
@overload
def median(input: Operand, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
def median(input: Operand, dim: int | None = None, keepdim: bool = False) -> Any:
    """Return the median; for an even count, the lower middle value. NaN propagates.

    Args:
        input: The input tensor.
        dim: The dimension to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.

    Returns:
        A 0-d tensor if `dim` is None, and otherwise a named tuple `(values, indices)`.

    Raises:
        ShapeError: If `dim` is given and empty.
    """
    return _compute_median(convert_operand(input), dim, keepdim, skips_nan=False)


@overload
def nanmedian(input: Operand) -> Tensor: ...
@overload
def nanmedian(input: Operand, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
def nanmedian(input: Operand, dim: int | None = None, keepdim: bool = False) -> Any:
    """Like `median`, but ignore NaN.

    Args:
        input: The input tensor.
        dim: The dimension to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.

    Returns:
        A 0-d tensor if `dim` is None, and otherwise a named tuple `(values, indices)`.

    Raises:
        ShapeError: If `dim` is given and empty.
    """
    return _compute_median(convert_operand(input), dim, keepdim, skips_nan=True)


def mode(input: Operand, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """Select the most frequent value along `dim`; on a tie, the smallest.

    Args:
        input: The input tensor.
        dim: The dimension to reduce.
        keepdim: Whether to keep each reduced dimension with size 1.

    Returns:
        A named tuple `(values, indices)`, with the index of the last occurrence.

    Raises:
        ShapeError: If `dim` is empty.
    """
    x = convert_operand(input)
    values, order = sort(_move_dim_last("mode", x, dim).detach())
    starts, ends = searchsorted(values, values), searchsorted(values, values, right=True)
    last = gather_unchecked(ends, ends.ndim - 1, (ends - starts).argmax(-1, True)) - 1
    return _gather_reduction_result(x, dim, keepdim, gather_unchecked(order, order.ndim - 1, last))


_INTERPOLATION_MODES = ("linear", "lower", "higher", "nearest", "midpoint")


def _compute_quantile(
    input: Operand, q: Operand, dim: int | None, keepdim: bool, interpolation: str, skips_nan: bool
) -> Tensor:
    if interpolation not in _INTERPOLATION_MODES:
        raise ValueError(
            f"interpolation must be one of {_INTERPOLATION_MODES}, got {interpolation!r}"
        )
    x = require_float_tensor("quantile", input)
    quantiles = convert_operand(q, x)
    if quantiles.ndim > 1:
        raise ShapeError(f"quantile requires a 0-d or 1-d q, got shape {quantiles._shape}")
    check_condition(
        (quantiles >= 0) & (quantiles <= 1), ValueError("quantile requires q in [0, 1]")
    )
    rows = sort(_move_dim_last("quantile", x.flatten() if dim is None else x, dim or 0)).values
    count, size = (rows == rows).sum(-1, True), rows.size(-1)
    rank_dtype = dtypes.promote_types(x.dtype, dtypes.float32 if size <= 2**24 else dtypes.float64)
    rank = cast_tensor(quantiles.flatten(), rank_dtype) * (count - 1).clamp_min(0)
    if not skips_nan:
        rank = rank.masked_fill(count < size, size - 1)  # NaN is sorted last.

    def gather_at_rank(integer_rank: Tensor) -> Tensor:
        return gather_unchecked(rows, rows.ndim - 1, integer_rank.long().clamp(0, size - 1))

    if interpolation in ("linear", "midpoint"):
        weight = cast_tensor(rank - rank.floor(), x.dtype) if interpolation == "linear" else 0.5
        result = gather_at_rank(rank.floor()).lerp(gather_at_rank(rank.ceil()), weight)
    else:
        rounding = {"lower": Tensor.floor, "higher": Tensor.ceil}.get(interpolation, Tensor.round)
        result = gather_at_rank(rounding(rank))
    shape = x.detach().sum(dim, keepdim)._shape
    return result.movedim(-1, 0).reshape((*quantiles._shape, *shape))


def quantile(
    input: Operand,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """Return the `q`th quantiles along `dim`. NaN propagates.

    Args:
        input: The input tensor.
        q: A number or a 1-d tensor of quantiles in `[0, 1]`.
        dim: The dimension to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        interpolation: `"linear"`, `"lower"`, `"higher"`, `"nearest"` or `"midpoint"`.

    Returns:
        The reduced tensor, with a leading dimension for a 1-d `q`.

    Raises:
        ValueError: If `q` is outside `[0, 1]` or `interpolation` is unknown.
        ShapeError: If `q` has more than 1 dimension or `dim` is empty.
    """
    return _compute_quantile(input, q, dim, keepdim, interpolation, skips_nan=False)


def nanquantile(
    input: Operand,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """Like `quantile`, but ignore NaN.

    Args:
        input: The input tensor.
        q: A number or a 1-d tensor of quantiles in `[0, 1]`.
        dim: The dimension to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        interpolation: `"linear"`, `"lower"`, `"higher"`, `"nearest"` or `"midpoint"`.

    Returns:
        The reduced tensor, with a leading dimension for a 1-d `q`.

    Raises:
        ValueError: If `q` is outside `[0, 1]` or `interpolation` is unknown.
        ShapeError: If `q` has more than 1 dimension or `dim` is empty.
    """
    return _compute_quantile(input, q, dim, keepdim, interpolation, skips_nan=True)


def cov(
    input: Operand, *, correction: int = 1, fweights: Operand = None, aweights: Operand = None
) -> Tensor:
    """Return the covariance matrix of the rows.

    Args:
        input: One row for each variable and one column for each observation.
        correction: The value subtracted from the observation count in the divisor.
        fweights: The frequency of each observation, or None.
        aweights: The relative weight of each observation, or None.

    Returns:
        A square matrix, or a 0-d tensor for one variable.

    Raises:
        ShapeError: If `input` has more than 2 dimensions, or the weights do not match its columns.
        ValueError: If a weight is negative.
    """
    samples = as_float(input)
    x = upcast_half(samples)
    if x.ndim > 2:
        raise ShapeError(f"cov requires at most 2 dimensions, got shape {x._shape}")
    x = x if x.ndim == 2 else x.reshape(1, x.numel())
    frequency_weights, analytic_weights = (
        x.new_ones(x.size(1)) if w is None else cast_tensor(convert_operand(w, x), x.dtype)
        for w in (fweights, aweights)
    )
    if not frequency_weights._shape == analytic_weights._shape == x._shape[1:]:
        raise ShapeError(
            f"cov requires fweights and aweights of shape ({x.size(1)},), got "
            f"{frequency_weights._shape} and {analytic_weights._shape}"
        )
    check_condition(
        (frequency_weights >= 0) & (analytic_weights >= 0),
        ValueError("cov requires fweights >= 0 and aweights >= 0"),
    )
    weights = frequency_weights * analytic_weights
    weight_sum = weights.sum()
    centered = x - (x * weights).sum(1, True) / weight_sum
    degrees_of_freedom = weight_sum - correction * (
        1 if aweights is None else weights @ analytic_weights / weight_sum
    )
    return cast_tensor(
        (centered * weights) @ centered.T / degrees_of_freedom.clamp_min(0), samples.dtype
    ).squeeze()


def corrcoef(input: Operand) -> Tensor:
    """Return the Pearson correlation matrix of the rows.

    Args:
        input: One row for each variable and one column for each observation.

    Returns:
        A square matrix, or a 0-d tensor for one variable.

    Raises:
        ShapeError: If `input` has more than 2 dimensions.
    """
    x = as_float(input)
    covariance = cov(upcast_half(x))
    if not covariance.ndim:
        return cast_tensor(covariance / covariance, x.dtype)
    stddev = covariance.diagonal().sqrt()
    return cast_tensor((covariance / stddev[:, None] / stddev).clamp(-1, 1), x.dtype)
