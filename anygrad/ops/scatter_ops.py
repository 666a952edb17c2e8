"""Scatter ops, which write or reduce values at given indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from anygrad.backend import dtypes
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor, normalize_dim
from anygrad.ops.convert import (
    Operand,
    attach_surrogate_grad,
    cast_tensor,
    clone,
    convert_operand,
    is_number,
    upcast_half,
)
from anygrad.ops.creation import arange, ones_like
from anygrad.ops.indexing import (
    AdvancedIndex,
    check_condition,
    normalize_indices,
    parse_advanced_index,
)
from anygrad.ops.mutation import convert_like
from anygrad.ops.reductions import upcast_to_float64
from anygrad.ops.scans import compute_associative_scan
from anygrad.ops.shape import broadcast_tensors, cat, expand, slice_tensor
from anygrad.ops.sorting import sort

__all__ = [
    "scatter", "scatter_add", "index_add", "scatter_reduce", "index_copy",
    "index_fill", "index_put", "masked_scatter",
]  # fmt: skip

_REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


def _convert_source(name: str, x: Tensor, source: Operand) -> Tensor:
    if isinstance(source, Tensor) and source.ndim and source.dtype is not x.dtype:
        raise TypeError(
            f"{name} requires a source with the dtype of input ({x.dtype}), got {source.dtype}; "
            "use .to(dtype)"
        )
    return convert_like(source, x)


def _prepare_element_scatter(
    name: str, x: Tensor, dim: int, index: Operand, src: Operand
) -> tuple[AdvancedIndex, Tensor]:
    """Return the elements of `x` that a `gather`-style `index` selects, and their new values."""
    x, index_tensor = _unsqueeze_scalar(x), _unsqueeze_scalar(convert_operand(index, x))
    axis = normalize_dim(dim, x.ndim)
    if not index_tensor.numel():
        index_tensor = index_tensor.reshape((0,) * x.ndim)
    destination = AdvancedIndex.from_gather_index(
        name, x, axis, normalize_indices(index_tensor, axis, x._shape[axis])
    )
    values = _convert_source(name, x, src)
    if is_number(src) or not index_tensor.numel():
        return destination, expand(
            values if is_number(src) else values.flatten()[:0], index_tensor._shape
        )
    values = _unsqueeze_scalar(values)
    if values.ndim != index_tensor.ndim or any(
        index_size > size
        for index_size, size in zip(index_tensor._shape, values._shape, strict=True)
    ):
        raise ShapeError(
            f"{name}: index of shape {index_tensor._shape} exceeds src of shape {values._shape} in "
            "size, or differs in rank"
        )
    return destination, slice_tensor(values, [slice(size) for size in index_tensor._shape])


def _prepare_slice_scatter(
    name: str, x: Tensor, dim: int, index: Operand, source: Operand
) -> tuple[AdvancedIndex, Tensor]:
    """Return the slices of `x` that an `index_select`-style `index` selects, and their values."""
    x, index_tensor, values = (
        _unsqueeze_scalar(x),
        convert_operand(index, x),
        _convert_source(name, x, source),
    )
    axis = normalize_dim(dim, x.ndim)
    destination = AdvancedIndex.from_indices(
        x, {axis: normalize_indices(index_tensor.flatten(), axis, x._shape[axis])}
    )
    if index_tensor.ndim > 1 or _unsqueeze_scalar(values)._shape != destination.shape:
        raise ShapeError(
            f"{name} requires a 0-d or 1-d index and a source of shape {destination.shape} for "
            f"dim={dim}, got index of shape {index_tensor._shape} and source of shape "
            f"{values._shape}"
        )
    return destination, expand(values, destination.shape)


def _unsqueeze_scalar(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


def _reduce_segments(
    x: Tensor, target: Tensor, values: Tensor, reduce_op: Callable[..., Tensor]
) -> Tensor:
    """Copy the 1-d `x`, and write to each `target` index the reduction of its `values`."""
    target, order = sort(target)
    result = clone(x)
    # The last write to each index is stored, and it holds the reduction of the whole segment.
    result[target] = compute_associative_scan(values[order], 0, reduce_op, segment_ids=target)
    return result


def _compute_scatter_reduce(
    destination: AdvancedIndex, values: Tensor, reduce: str, include_self: bool
) -> Tensor:
    """Reduce `values` into the flattened `destination.view`, in float32 or wider for floats."""
    if reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {_REDUCTIONS}, got {reduce!r}")
    x = upcast_half(destination.view.flatten())
    all_indices = arange(len(x), device=x.backend)
    target = (
        replace(destination, view=all_indices.reshape(destination.view._shape))
        .gather_values()
        .flatten()
    )
    values = upcast_half(values.flatten())
    if include_self:
        target, values = cat([all_indices, target]), cat([x, values])
    scatter_add_values = AdvancedIndex.from_indices(x, {0: target}).scatter_add_values
    count = scatter_add_values(ones_like(target))
    if reduce == "prod":
        return _reduce_segments(upcast_to_float64(x), target, upcast_to_float64(values), Tensor.mul)
    if reduce in ("amax", "amin"):
        reduce_op = Tensor.maximum if reduce == "amax" else Tensor.minimum
        result = _reduce_segments(x.detach(), target, values.detach(), reduce_op)
        if values.requires_grad:  # Tied values share the gradient equally.
            is_tie = values == result[target]
            tie_mean = scatter_add_values(values.where(is_tie, 0)) / scatter_add_values(
                is_tie.long()
            ).clamp_min(1)
            result = attach_surrogate_grad(tie_mean, result)
    else:
        result = scatter_add_values(values)
        if reduce == "mean":
            rounding_mode: Any = None if x.is_floating_point() else "floor"
            result = cast_tensor(
                result.div(count.clamp_min(1), rounding_mode=rounding_mode), x.dtype
            )
    return result.where(count > 0, x)


def scatter(
    input: Operand,
    dim: int,
    index: Operand,
    src: Operand = None,
    *,
    value: Operand = None,
    reduce: str | None = None,
) -> Tensor:
    """Return a copy with `result[index[i, j], j] = src[i, j]` for `dim=0`.

    For a duplicate index, the last value is stored.

    Args:
        input: The input tensor.
        dim: The dimension to operate along.
        index: A tensor of non-negative integers with the rank of `input`.
        src: The values, at least as large as `index` in each dimension, or a number.
        value: An alternative name for `src`.
        reduce: None to overwrite, `"add"` or `"multiply"`.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        IndexError: If an index is out of range.
        ShapeError: If `index` does not match `input` or `src`.
        ValueError: If `reduce` is unknown.
    """
    src = value if src is None else src
    if reduce is not None:
        if reduce not in ("add", "multiply"):
            raise ValueError(f"reduce must be 'add' or 'multiply', got {reduce!r}")
        return scatter_reduce(input, dim, index, src, "sum" if reduce == "add" else "prod")
    result = clone(input)
    AdvancedIndex.scatter_values(*_prepare_element_scatter("scatter", result, dim, index, src))
    return result


def scatter_reduce(
    input: Operand,
    dim: int,
    index: Operand,
    src: Operand,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    """Like `scatter`, but reduce all values that have the same destination.

    Args:
        input: The input tensor.
        dim: The dimension to operate along.
        index: A tensor of non-negative integers with the rank of `input`.
        src: The values, at least as large as `index` in each dimension, or a number.
        reduce: `"sum"`, `"prod"`, `"mean"`, `"amax"` or `"amin"`.
        include_self: Whether the element of `input` is included in the reduction.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        IndexError: If an index is out of range.
        ShapeError: If `index` does not match `input` or `src`.
        ValueError: If `reduce` is unknown.
    """
    x = convert_operand(input)
    destination, values = _prepare_element_scatter("scatter_reduce", x, dim, index, src)
    result = _compute_scatter_reduce(destination, values, reduce, include_self)
    return cast_tensor(result, x.dtype).reshape(x._shape)


def scatter_add(input: Operand, dim: int, index: Operand, src: Operand) -> Tensor:
    """Like `scatter`, but add each value to its destination.

    Args:
        input: The input tensor.
        dim: The dimension to operate along.
        index: A tensor of non-negative integers with the rank of `input`.
        src: The values, at least as large as `index` in each dimension, or a number.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        IndexError: If an index is out of range.
        ShapeError: If `index` does not match `input` or `src`.
    """
    x = convert_operand(input)
    destination, values = _prepare_element_scatter("scatter_add", x, dim, index, src)
    return x + destination.scatter_add_values(values).reshape(x._shape)


def index_add(
    input: Operand, dim: int, index: Operand, source: Operand, *, alpha: float = 1
) -> Tensor:
    """Return a copy with the slices of `alpha * source` added at `index` along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension to operate along.
        index: A 0-d or 1-d tensor of non-negative integers.
        source: The slices, one for each index, with the dtype of `input`.
        alpha: The multiplier of `source`.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        IndexError: If an index is out of range.
        ShapeError: If `source` does not match `input` and `index`.
    """
    x = convert_operand(input)
    destination, values = _prepare_slice_scatter("index_add", x, dim, index, source)
    return x.add(destination.scatter_add_values(values).reshape(x._shape), alpha=alpha)


def index_copy(input: Operand, dim: int, index: Operand, source: Operand) -> Tensor:
    """Return a copy with the slices of `source` written at `index` along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension to operate along.
        index: A 0-d or 1-d tensor of non-negative integers.
        source: The slices, one for each index, with the dtype of `input`.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        IndexError: If an index is out of range.
        ShapeError: If `source` does not match `input` and `index`.
    """
    result = clone(input)
    AdvancedIndex.scatter_values(*_prepare_slice_scatter("index_copy", result, dim, index, source))
    return result


def index_fill(input: Operand, dim: int, index: Operand, value: Operand) -> Tensor:
    """Return a copy with the slices at `index` along `dim` set to `value`.

    Args:
        input: The input tensor.
        dim: The dimension to operate along.
        index: The integer indices; negative values count from the end.
        value: A number or a 0-d tensor.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        IndexError: If an index is out of range.
    """
    result = clone(input)
    fill = convert_like(value, result)
    _unsqueeze_scalar(result).movedim(dim, 0)[convert_operand(index, result).flatten()] = fill
    return result


def index_put(
    input: Operand, indices: Sequence[Operand], values: Operand, accumulate: bool = False
) -> Tensor:
    """Return a copy with `result[indices] = values`.

    Args:
        input: The input tensor.
        indices: The index tensors of the leading dimensions.
        values: The values, broadcast to the shape of `input[indices]`.
        accumulate: Whether to add the values instead, including those of duplicate indices.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        IndexError: If an index is out of range.
    """
    result, key = clone(input), tuple(indices)
    if not accumulate:
        result[key] = values
    elif (destination := parse_advanced_index(result, key)) is None:
        result[key] += values
    else:
        destination.view.add_(destination.scatter_add_values(convert_like(values, result)))
    return result


def masked_scatter(input: Operand, mask: Operand, source: Operand) -> Tensor:
    """Return a copy with consecutive elements of `source` where `mask` is true.

    Args:
        input: The input tensor.
        mask: A bool tensor that broadcasts with `input`.
        source: The values, read in row-major order.

    Returns:
        A tensor with the broadcast shape.

    Raises:
        ShapeError: If `source` has fewer elements than `mask` selects.
    """
    x = convert_operand(input)
    x, mask_tensor = broadcast_tensors(x, convert_operand(mask, x))
    values = _convert_source("masked_scatter", x, source).flatten()
    source_index = cast_tensor(mask_tensor, dtypes.bool).flatten().cumsum(0).reshape(x._shape)
    check_condition(
        source_index <= len(values),
        ShapeError(
            "masked_scatter requires one source element for each true element of mask, but "
            f"source has only {len(values)} values"
        ),
    )
    return (
        cat([x.new_zeros(1), values])[source_index.flatten()]
        .reshape(x._shape)
        .where(mask_tensor, x)
    )
