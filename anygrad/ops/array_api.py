"""The array API functions whose names or parameters differ from PyTorch's."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from anygrad import ops
from anygrad.backend import DeviceLike, DType, Shape
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor, normalize_dim
from anygrad.ops import reductions
from anygrad.ops.convert import Operand, cast_tensor, convert_to_tensor
from anygrad.ops.creation import Sizes
from anygrad.ops.shape import normalize_dims

__all__ = [
    "asarray", "astype", "zeros", "ones", "empty", "full", "arange", "linspace", "eye", "meshgrid",
    "tril", "triu", "equal", "bitwise_invert", "positive", "sign", "clip", "take",
    "take_along_axis", "matrix_transpose", "tensordot", "vecdot", "broadcast_arrays",
    "broadcast_to", "concat", "expand_dims", "squeeze", "flip", "permute_dims", "repeat", "reshape",
    "roll", "unstack", "nonzero", "unique_values", "unique_counts", "unique_inverse", "unique_all",
    "argsort", "sort", "sum", "mean", "max", "min", "all", "any", "prod", "var", "std",
    "count_nonzero", "cumulative_sum", "cumulative_prod", "diff",
]  # fmt: skip

Axes: TypeAlias = int | Shape | None

_REDUCTION_DOCSTRING = """Return {description} along `axis`.

Args:
    x: The input tensor.
    axis: The axis or axes to reduce; None reduces all, and an empty tuple reduces none.
    keepdims: Whether to keep each reduced axis with size 1.{extra_args}

Returns:
    The reduced tensor.
"""
_DTYPE_ARG = "\n    dtype: The dtype to cast `x` to first, if any."
_CORRECTION_ARG = "\n    correction: The value subtracted from the element count; 0 by default."
_CUMULATIVE_DOCSTRING = """Return the cumulative {description} along `axis`.

Args:
    x: The input tensor.
    axis: The axis to scan; it may be None only for a 1-d tensor.
    dtype: The dtype to cast `x` to first, if any.
    include_initial: Whether to prepend the initial value {initial}.

Returns:
    A tensor with the shape of `x`, one longer along `axis` if `include_initial`.

Raises:
    ShapeError: If `axis` is None and `x` is not 1-d.
"""


def asarray(
    obj: Any, /, *, dtype: DType | None = None, device: DeviceLike = None, copy: bool | None = None
) -> Tensor:
    """Convert `obj` to a tensor.

    Args:
        obj: A tensor, an array, a number or a nested sequence.
        dtype: The dtype of the result; None infers it from `obj`.
        device: The device of the result; None selects the default.
        copy: True always copies, False never copies, and None copies only if required.

    Returns:
        The converted tensor.

    Raises:
        ValueError: If `copy` is False and the conversion requires a copy.
    """
    result = convert_to_tensor(obj, dtype, device, copy=bool(copy))
    if copy is False and result is not obj and result.array is not obj:
        raise ValueError(
            "asarray cannot convert obj without a copy, but copy=False; remove copy=False"
        )
    return result


def astype(x: Tensor, dtype: DType, /, *, copy: bool = True, device: DeviceLike = None) -> Tensor:
    """Cast `x` to `dtype`.

    Args:
        x: The input tensor.
        dtype: The target dtype.
        copy: Whether to copy even if the dtype and device are unchanged.
        device: The target device; None keeps that of `x`.

    Returns:
        The cast tensor.
    """
    return x.to(device, dtype, copy=copy)


def zeros(shape: Sizes, **options: Any) -> Tensor:
    """Create a tensor of zeros.

    Args:
        shape: The shape of the result.
        **options: `dtype` and `device`.

    Returns:
        The new tensor.
    """
    return ops.zeros(shape, **options)


def ones(shape: Sizes, **options: Any) -> Tensor:
    """Create a tensor of ones.

    Args:
        shape: The shape of the result.
        **options: `dtype` and `device`.

    Returns:
        The new tensor.
    """
    return ops.ones(shape, **options)


def empty(shape: Sizes, **options: Any) -> Tensor:
    """Create a tensor. It is filled with zeros, so that results are deterministic.

    Args:
        shape: The shape of the result.
        **options: `dtype` and `device`.

    Returns:
        The new tensor.
    """
    return ops.empty(shape, **options)


def full(shape: Sizes, fill_value: float, **options: Any) -> Tensor:
    """Create a tensor filled with `fill_value`.

    Args:
        shape: The shape of the result.
        fill_value: The value of every element.
        **options: `dtype` and `device`.

    Returns:
        The new tensor.
    """
    return ops.full(shape, fill_value, **options)


def arange(start: float, /, stop: float | None = None, step: float = 1, **options: Any) -> Tensor:
    """Create the values in `[start, stop)` with spacing `step`.

    Args:
        start: The first value, or the exclusive end if `stop` is None.
        stop: The exclusive end.
        step: The spacing.
        **options: `dtype` and `device`.

    Returns:
        A 1-d tensor; empty if `stop - start` and `step` differ in sign.
    """
    if stop is None:
        start, stop = 0, start
    return ops.arange(
        start, stop if (stop - start) * step > 0 else start + 0 * stop, step, **options
    )


def linspace(
    start: float, stop: float, /, num: int, *, endpoint: bool = True, **options: Any
) -> Tensor:
    """Create `num` evenly spaced values from `start` to `stop`.

    Args:
        start: The first value.
        stop: The end of the interval.
        num: The number of values.
        endpoint: Whether to include `stop`.
        **options: `dtype` and `device`.

    Returns:
        A 1-d tensor.
    """
    return ops.linspace(start, stop, num if endpoint else num + 1, **options)[:num]


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> Tensor:
    """Create a matrix with ones on diagonal `k` and zeros elsewhere.

    Args:
        n_rows: The number of rows.
        n_cols: The number of columns; `n_rows` by default.
        k: The diagonal offset; positive is above the main diagonal.
        dtype: The dtype of the result; None selects the default.
        device: The device of the result; None selects the default.

    Returns:
        The new tensor.
    """
    ones_matrix = ops.ones(n_rows, n_rows if n_cols is None else n_cols, dtype=dtype, device=device)
    return ops.tril(ops.triu(ones_matrix, k), k)


def meshgrid(*arrays: Tensor, indexing: Literal["xy", "ij"] = "xy") -> list[Tensor]:
    """Create coordinate grids from 1-d tensors.

    Args:
        *arrays: The coordinates along each axis.
        indexing: `"ij"` for matrix order, or `"xy"` to swap the first two axes.

    Returns:
        One grid for each input.
    """
    return list(ops.meshgrid(*arrays, indexing=indexing))


def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Return a copy of `x` with zeros above diagonal `k`.

    Args:
        x: The input tensor.
        k: The diagonal offset; positive is above the main diagonal.

    Returns:
        A tensor with the shape of `x`.
    """
    return ops.tril(x, k)


def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Return a copy of `x` with zeros below diagonal `k`.

    Args:
        x: The input tensor.
        k: The diagonal offset; positive is above the main diagonal.

    Returns:
        A tensor with the shape of `x`.
    """
    return ops.triu(x, k)


def equal(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `x1 == x2`, elementwise.

    Args:
        x1: The first operand.
        x2: The second operand.

    Returns:
        A bool tensor with the broadcast shape.
    """
    return ops.eq(x1, x2)


def bitwise_invert(x: Tensor, /) -> Tensor:
    """Return `~x`, elementwise.

    Args:
        x: A bool or integer tensor.

    Returns:
        A tensor with the shape of `x`.
    """
    return ~x


def positive(x: Tensor, /) -> Tensor:
    """Return `+x`, as a copy.

    Args:
        x: The input tensor.

    Returns:
        A tensor with the shape of `x`.
    """
    return x.clone()


def sign(x: Tensor, /) -> Tensor:
    """Return -1, 0 or 1 for the sign of each element, and NaN for NaN.

    Args:
        x: The input tensor.

    Returns:
        A tensor with the shape of `x`.
    """
    return ops.where(ops.isnan(x), x.detach(), ops.sign(x))


def clip(x: Tensor, /, min: Operand = None, max: Operand = None) -> Tensor:
    """Clamp each element to `[min, max]`.

    Args:
        x: The input tensor.
        min: The lower bound, or None.
        max: The upper bound, or None.

    Returns:
        A tensor with the dtype of `x`.
    """
    return (
        x.clone() if min is None and max is None else cast_tensor(ops.clamp(x, min, max), x.dtype)
    )


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """Select slices of `x` along `axis`.

    Args:
        x: The input tensor.
        indices: The integer indices; negative values count from the end.
        axis: The axis to index; it may be None only for a 1-d tensor.

    Returns:
        The selected slices.

    Raises:
        ShapeError: If `axis` is None and `x` is not 1-d.
    """
    if axis is None and x.ndim != 1:
        raise ShapeError(f"take requires axis unless x is 1-d, got axis=None for shape {x._shape}")
    return x[(slice(None),) * normalize_dim(axis or 0, x.ndim) + (indices,)]


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """Gather elements of `x` along `axis`.

    Args:
        x: The input tensor.
        indices: The integer indices, with the rank of `x`; negative values count from the end.
        axis: The axis to operate along.

    Returns:
        The gathered elements.
    """
    return ops.take_along_dim(x, ops.where(indices < 0, indices + x.size(axis), indices), axis)


def matrix_transpose(x: Tensor, /) -> Tensor:
    """Swap the last two axes of `x`.

    Args:
        x: The input tensor.

    Returns:
        A view of `x`.
    """
    return x.mT


def tensordot(x1: Tensor, x2: Tensor, /, *, axes: Any = 2) -> Tensor:
    """Contract `x1` and `x2` over `axes`.

    Args:
        x1: The first operand.
        x2: The second operand.
        axes: The number of trailing axes of `x1` and leading axes of `x2`, or two lists of axes.

    Returns:
        A tensor with the remaining axes of `x1`, then those of `x2`.
    """
    return ops.tensordot(x1, x2, axes)


def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """Return the dot products of the vectors along `axis`.

    Args:
        x1: The first operand.
        x2: The second operand.
        axis: The axis to operate along.

    Returns:
        A tensor with the broadcast shape of the other axes.

    Raises:
        ShapeError: If the operands differ in size along `axis`.
    """
    if x1.size(axis) != x2.size(axis):
        raise ShapeError(
            f"vecdot requires equal sizes on axis={axis}, got shapes {x1._shape} and {x2._shape}"
        )
    products = x1.movedim(axis, -1) * x2.movedim(axis, -1)
    return cast_tensor(products.sum(-1), products.dtype)


def broadcast_arrays(*arrays: Tensor) -> list[Tensor]:
    """Broadcast tensors to a common shape.

    Args:
        *arrays: The input tensors.

    Returns:
        One view for each input.
    """
    return list(ops.broadcast_tensors(*arrays))


def broadcast_to(x: Tensor, /, shape: Shape) -> Tensor:
    """Broadcast `x` to `shape`.

    Args:
        x: The input tensor.
        shape: The shape of the result.

    Returns:
        A view of `x`.
    """
    return ops.broadcast_to(x, shape)


def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """Concatenate tensors along an existing axis.

    Args:
        arrays: The input tensors.
        axis: The axis to concatenate along; None flattens each input first.

    Returns:
        The concatenated tensor.
    """
    return ops.cat([x.flatten() for x in arrays]) if axis is None else ops.cat(arrays, axis)


def expand_dims(x: Tensor, /, axis: Sizes = 0) -> Tensor:
    """Insert axes of size 1.

    Args:
        x: The input tensor.
        axis: The index of each new axis in the result.

    Returns:
        A view of `x`.
    """
    for dim in sorted(
        normalize_dims(axis, x.ndim + (len(axis) if isinstance(axis, Sequence) else 1))
    ):
        x = x.unsqueeze(dim)
    return x


def squeeze(x: Tensor, /, axis: Sizes) -> Tensor:
    """Remove axes of size 1.

    Args:
        x: The input tensor.
        axis: The axis or axes to remove.

    Returns:
        A view of `x`.

    Raises:
        ShapeError: If one of the axes does not have size 1.
    """
    if builtins.any(x._shape[i] != 1 for i in normalize_dims(axis, x.ndim)):
        raise ShapeError(f"squeeze requires size 1 on axis={axis}, got shape {x._shape}")
    return x.squeeze(axis)


def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    """Reverse the order of the elements along `axis`.

    Args:
        x: The input tensor.
        axis: The axis or axes to reverse; None reverses all.

    Returns:
        A tensor with the shape of `x`.
    """
    return ops.flip(x, range(x.ndim) if axis is None else axis)


def permute_dims(x: Tensor, /, axes: Shape) -> Tensor:
    """Reorder the axes of `x`.

    Args:
        x: The input tensor.
        axes: A permutation of the axes.

    Returns:
        A view of `x`.
    """
    return ops.permute(x, axes)


def repeat(x: Tensor, repeats: int | Tensor, /, *, axis: int | None = None) -> Tensor:
    """Repeat each element of `x` consecutively.

    Args:
        x: The input tensor.
        repeats: One count for all elements, or a tensor of counts.
        axis: The axis to repeat along; None flattens `x` first.

    Returns:
        The repeated elements.
    """
    return ops.repeat_interleave(x, repeats, axis)


def reshape(x: Tensor, /, shape: Shape, *, copy: bool | None = None) -> Tensor:
    """Reshape `x` to `shape`.

    Args:
        x: The input tensor.
        shape: The shape of the result.
        copy: True always copies, False never copies, and None copies only if required.

    Returns:
        A view or a copy of `x`.

    Raises:
        ShapeError: If the element counts differ, or `copy` is False and a copy is required.
    """
    return x.view(shape) if copy is False else ops.reshape(x.clone() if copy else x, shape)


def roll(x: Tensor, /, shift: Sizes, *, axis: Axes = None) -> Tensor:
    """Shift the elements cyclically along `axis`.

    Args:
        x: The input tensor.
        shift: One offset for all axes, or one for each.
        axis: The axis or axes to shift; None shifts the flattened tensor.

    Returns:
        A tensor with the shape of `x`.
    """
    if axis is None:
        return ops.roll(x, shift)
    return ops.roll(
        x, (shift,) * len(axis) if type(shift) is int and type(axis) is tuple else shift, axis
    )


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Split `x` into its slices along `axis`.

    Args:
        x: The input tensor.
        axis: The axis to operate along.

    Returns:
        One view for each index along `axis`.
    """
    return ops.unbind(x, axis)


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """Return the indices of the nonzero elements.

    Args:
        x: The input tensor.

    Returns:
        One int64 tensor for each axis.

    Raises:
        ShapeError: If `x` is 0-d.
    """
    if not x.ndim:
        raise ShapeError("nonzero requires at least one dimension, got a 0-d tensor; use x[None]")
    return ops.nonzero(x, as_tuple=True)


class UniqueCounts(NamedTuple):
    """The result of `unique_counts`.

    Attributes:
        values: The unique values, in ascending order.
        counts: The number of occurrences of each value.
    """

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The result of `unique_inverse`.

    Attributes:
        values: The unique values, in ascending order.
        inverse_indices: The index into `values` of each input element.
    """

    values: Tensor
    inverse_indices: Tensor


class UniqueAll(NamedTuple):
    """The result of `unique_all`.

    Attributes:
        values: The unique values, in ascending order.
        indices: The flat index of the first occurrence of each value.
        inverse_indices: The index into `values` of each input element.
        counts: The number of occurrences of each value.
    """

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


def unique_values(x: Tensor, /) -> Tensor:
    """Return the unique values of `x`.

    Args:
        x: The input tensor.

    Returns:
        A 1-d tensor in ascending order.
    """
    return ops.unique(x)


def unique_counts(x: Tensor, /) -> UniqueCounts:
    """Return the unique values of `x` and their counts.

    Args:
        x: The input tensor.

    Returns:
        A named tuple `(values, counts)`.
    """
    return UniqueCounts(*ops.unique(x, return_counts=True))


def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """Return the unique values of `x` and the indices that reconstruct it.

    Args:
        x: The input tensor.

    Returns:
        A named tuple `(values, inverse_indices)`.
    """
    return UniqueInverse(*ops.unique(x, return_inverse=True))


def unique_all(x: Tensor, /) -> UniqueAll:
    """Return the unique values of `x`, their first indices, inverse indices and counts.

    Args:
        x: The input tensor.

    Returns:
        A named tuple `(values, indices, inverse_indices, counts)`.
    """
    values, inverse, counts = ops.unique(x, return_inverse=True, return_counts=True)
    first_indices = argsort(inverse.flatten())[counts.cumsum(0) - counts]
    return UniqueAll(values, first_indices, inverse, counts)


def argsort(
    x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """Return the indices that sort `x` along `axis`.

    Args:
        x: The input tensor.
        axis: The axis to operate along.
        descending: Whether to sort in descending order.
        stable: Ignored; the sort is always stable.

    Returns:
        An int64 tensor with the shape of `x`.
    """
    return ops.argsort(x, dim=axis, descending=descending, stable=stable)


def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Return the values of `x` sorted along `axis`.

    Args:
        x: The input tensor.
        axis: The axis to operate along.
        descending: Whether to sort in descending order.
        stable: Ignored; the sort is always stable.

    Returns:
        A tensor with the shape of `x`.
    """
    return ops.sort(x, dim=axis, descending=descending, stable=stable).values


def _make_reduction_function(
    reduce: Callable[..., Tensor], description: str, extra_args: str = ""
) -> Callable[..., Tensor]:
    """Adapt `reduce(x, dim, keepdim)` to the array API.

    An empty `axis` tuple reduces no axes in the array API, but all axes in PyTorch.
    """

    def reduce_axes(
        x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, **options: Any
    ) -> Tensor:
        if axis == ():
            return reduce(x[..., None], -1, False, **options)
        return reduce(x, axis, keepdims, **options)

    reduce_axes.__doc__ = _REDUCTION_DOCSTRING.format(
        description=description, extra_args=extra_args
    )
    return reduce_axes


def _compute_prod(x: Tensor, dim: Axes, keepdim: bool, dtype: DType | None = None) -> Tensor:
    for axis in sorted(dim % x.ndim for dim in dim)[::-1] if isinstance(dim, tuple) else [dim]:
        x = ops.prod(x, axis, keepdim, dtype=dtype)
    return x


def _compute_var(x: Tensor, dim: Axes, keepdim: bool, correction: float = 0) -> Tensor:
    variance = ops.var(x, dim, keepdim=keepdim, correction=correction)
    return _mask_undefined_variance(variance, x, correction)


def _compute_std(x: Tensor, dim: Axes, keepdim: bool, correction: float = 0) -> Tensor:
    deviation = ops.std(x, dim, keepdim=keepdim, correction=correction)
    return _mask_undefined_variance(deviation, x, correction)


def _mask_undefined_variance(result: Tensor, x: Tensor, correction: float) -> Tensor:
    """Return `result`, or NaN if each of its values reduces at most `correction` elements."""
    return result if x.numel() > correction * result.numel() else result * math.nan


sum = _make_reduction_function(reductions.sum, "the sum", _DTYPE_ARG)
mean = _make_reduction_function(reductions.mean, "the mean", _DTYPE_ARG)
max = _make_reduction_function(reductions.amax, "the maximum")
min = _make_reduction_function(reductions.amin, "the minimum")
all = _make_reduction_function(reductions.all, "whether all elements are nonzero")
any = _make_reduction_function(reductions.any, "whether any element is nonzero")
prod = _make_reduction_function(_compute_prod, "the product", _DTYPE_ARG)
var = _make_reduction_function(_compute_var, "the variance", _CORRECTION_ARG)
std = _make_reduction_function(_compute_std, "the standard deviation", _CORRECTION_ARG)
count_nonzero = _make_reduction_function(
    lambda x, dim, keepdim: x.bool().sum(dim, keepdim), "the number of nonzero elements"
)


def _make_cumulative_function(name: str, initial: int, description: str) -> Callable[..., Tensor]:
    def scan_axis(
        x: Tensor,
        /,
        *,
        axis: int | None = None,
        dtype: DType | None = None,
        include_initial: bool = False,
    ) -> Tensor:
        if axis is None and x.ndim != 1:
            raise ShapeError(
                f"{name} requires axis unless x is 1-d, got axis=None for shape {x._shape}"
            )
        dim = normalize_dim(axis or 0, x.ndim)
        result: Tensor = getattr(ops, name)(x, dim, dtype=dtype)
        if not include_initial:
            return result
        initial_values = result.new_full((*x._shape[:dim], 1, *x._shape[dim + 1 :]), initial)
        return ops.cat([initial_values, result], dim)

    scan_axis.__doc__ = _CUMULATIVE_DOCSTRING.format(description=description, initial=initial)
    return scan_axis


cumulative_sum = _make_cumulative_function("cumsum", 0, "sum")
cumulative_prod = _make_cumulative_function("cumprod", 1, "product")


def diff(
    x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: Operand = None, append: Operand = None
) -> Tensor:
    """Return the `n`th forward difference along `axis`.

    Args:
        x: The input tensor.
        axis: The axis to operate along.
        n: The number of times to take the difference.
        prepend: Values to concatenate before `x` first, or None.
        append: Values to concatenate after `x` first, or None.

    Returns:
        The differences.
    """
    return ops.diff(x, n, axis, prepend, append)
