"""Indexed reads and writes. Basic indexing returns views; advanced indexing gathers copies."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np

from anygrad.backend import Bounds, Shape, dtypes
from anygrad.backend.dtypes import Kind
from anygrad.core.errors import ShapeError
from anygrad.core.op import Op, apply_view_op, dispatch_op
from anygrad.core.tensor import Tensor, normalize_dim
from anygrad.core.views import Reshape
from anygrad.ops.convert import (
    Operand,
    cast_tensor,
    check_bounds,
    convert_operand,
    is_number,
    make_full_tensor,
    move_tensor,
    upcast_half,
)
from anygrad.ops.creation import arange
from anygrad.ops.mutation import convert_like, copy_, make_inplace_method
from anygrad.ops.shape import broadcast_shapes, expand, permute, reshape, slice_tensor, stack

__all__ = ["gather", "index_select", "masked_select", "nonzero", "take_along_dim", "argwhere"]

take = Op(
    "take",
    lambda xp, x, index, *, axis: xp.take(x, index, axis=axis),
    lambda xp, grad, index, shape, axis: xp.scatter(grad, index, shape[axis], axis, "sum"),
)
scatter_sum = Op(
    "scatter",
    lambda xp, x, index, *, size, axis: xp.scatter(x, index, size, axis, "sum"),
    lambda xp, grad, index, axis: xp.take(grad, index, axis=axis),
)
_scatter_max = Op("scatter", lambda xp, x, index, *, size: xp.scatter(x, index, size, 0, "max"))


def check_integer_bounds(values: Tensor, bounds: Bounds) -> Tensor:
    """Return the integer `values` as int64, or raise the error of `bounds` if one is outside it.

    The caller must index with the result. A compiled function runs the same check, and mutates no
    state if it fails.
    """
    if values.dtype.kind is not Kind.INTEGER:
        raise TypeError(f"indices and labels must be integers, got {values.dtype}; use .long()")
    return check_bounds(cast_tensor(values, dtypes.int64), bounds=bounds)


def check_condition(condition: Tensor, error: Exception) -> None:
    """Raise `error` unless all of `condition` is true. Compiled functions repeat the check."""
    message = str(error).replace("{", "{{").replace("}", "}}")
    check_bounds(cast_tensor(~condition, dtypes.int64), bounds=Bounds(0, 1, message, type(error)))


def normalize_indices(index: Tensor, axis: int, size: int, allow_negative: bool = False) -> Tensor:
    """Check `index` against `size`, and return it as non-negative int64."""
    message = f"index {{}} is out of range for dimension {axis} of size {size}"
    index = check_integer_bounds(index, Bounds(-size if allow_negative else 0, size, message))
    return index + (index < 0) * size if allow_negative else index


def make_axis_indices(x: Tensor, axis: int) -> Tensor:
    """Return `arange(x.shape[axis])` in a shape that broadcasts against `x` along `axis`."""
    shape = x._shape[axis : axis + 1] + (1,) * (x.ndim - axis - 1)
    return reshape(arange(math.prod(shape), device=x.backend), shape)


@dataclass
class AdvancedIndex:
    """A view whose indexed dimensions are adjacent, and a flat index into those dimensions."""

    view: Tensor
    axis: int
    indexed_dim_count: int
    index: Tensor

    @staticmethod
    def from_indices(view: Tensor, indices: dict[int, Tensor]) -> AdvancedIndex:
        axes = sorted(indices)
        broadcast_shapes(*(index.shape for index in indices.values()))
        flat_index = indices[axes[0]]
        for axis in axes[1:]:
            flat_index = flat_index * view._shape[axis] + indices[axis]
        if axes[-1] - axes[0] < len(axes):
            return AdvancedIndex(view, axes[0], len(axes), flat_index)
        other_axes = [axis for axis in range(view.ndim) if axis not in indices]
        return AdvancedIndex(permute(view, axes + other_axes), 0, len(axes), flat_index)

    @staticmethod
    def from_gather_index(name: str, x: Tensor, axis: int, index: Tensor) -> AdvancedIndex:
        """Select `index` along `axis`, and each element's own coordinate along the other axes."""
        if index.ndim != x.ndim or any(
            index._shape[i] > x._shape[i] for i in range(x.ndim) if i != axis
        ):
            raise ShapeError(
                f"{name} requires an index with the rank of input and no larger size outside dim "
                f"{axis}, got an index of shape {index._shape} for input of shape {x._shape}"
            )
        axis_indices = {i: make_axis_indices(index, i) for i in range(x.ndim) if i != axis}
        return AdvancedIndex.from_indices(x, axis_indices | {axis: index})

    def _replace_indexed_dims(self, *sizes: int) -> Shape:
        shape = self.view._shape
        return (*shape[: self.axis], *sizes, *shape[self.axis + self.indexed_dim_count :])

    @property
    def shape(self) -> Shape:
        return self._replace_indexed_dims(*self.index._shape)

    @property
    def _indexed_numel(self) -> int:
        return math.prod(self.view._shape[self.axis : self.axis + self.indexed_dim_count])

    def gather_values(self) -> Tensor:
        source = (
            self.view
            if self.indexed_dim_count == 1
            else reshape(self.view, self._replace_indexed_dims(self._indexed_numel))
        )
        if self.index.ndim == 1:
            return take(source, self.index, axis=self.axis)
        return reshape(take(source, self.index.flatten(), axis=self.axis), self.shape)

    def scatter_add_values(self, value: Tensor) -> Tensor:
        """Return zeros in the shape of the view, with each value added at its index."""
        values = reshape(
            _broadcast_value(value, self.shape), self._replace_indexed_dims(self.index.numel())
        )
        # A GPU has no atomic add for the narrow dtypes.
        upcast = (
            upcast_half(values) if values.is_floating_point() else cast_tensor(values, dtypes.int64)
        )
        sums = scatter_sum(upcast, self.index.flatten(), size=self._indexed_numel, axis=self.axis)
        return reshape(cast_tensor(sums, value.dtype), self.view._shape)

    def scatter_values(self, value: Tensor) -> None:
        """Write `value` in place. For a duplicate index, the last value is stored.

        Only the stored value receives a gradient.
        """
        count = self.index.numel()
        values = reshape(_broadcast_value(value, self.shape), self._replace_indexed_dims(count))
        if not count:
            return
        write_order = arange(1, count + 1, device=value.backend)
        last_write = _scatter_max(write_order, self.index.flatten(), size=self._indexed_numel)
        written = reshape(
            take(values, (last_write - 1).clamp_min(0), axis=self.axis), self.view._shape
        )
        trailing = (1,) * (self.view.ndim - self.axis - self.indexed_dim_count)
        mask = reshape(
            last_write > 0,
            self.view._shape[self.axis : self.axis + self.indexed_dim_count] + trailing,
        )
        copy_(self.view, written.where(mask, self.view))


def _broadcast_value(value: Tensor, shape: Shape) -> Tensor:
    extra_ndim = max(value.ndim - len(shape), 0)
    if value._shape[:extra_ndim] == (1,) * extra_ndim:
        value = reshape(value, value._shape[extra_ndim:])
    return expand(value, shape)


def _normalize_key(x: Tensor, key: Any) -> list[Any]:
    """Return `key` as integers, bools, slices, None and tensors, with the ellipsis expanded."""
    items = [_normalize_key_item(x, item) for item in (key if isinstance(key, tuple) else (key,))]
    dim_count = sum(map(_count_indexed_dims, items))
    ellipses = [i for i, item in enumerate(items) if item is ...] or [len(items)]
    if dim_count > x.ndim or len(ellipses) > 1:
        raise IndexError(f"too many indices for a tensor of shape {x._shape}")
    items[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (x.ndim - dim_count)
    return items


def _normalize_key_item(x: Tensor, item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, bool | np.bool_):
        return np.bool_(item)  # Unlike `bool`, it is not an `int`.
    if is_number(item):
        return operator.index(item)
    index = convert_operand(item, x)
    if isinstance(item, list) and not item:
        index = index.long()
    if index.dtype.kind is Kind.FLOAT or index.dtype is dtypes.uint8:
        raise IndexError(
            f"an index tensor must be bool or a signed integer dtype, got {index.dtype}; use "
            ".long() or .bool()"
        )
    if not index.ndim and index.dtype is not dtypes.bool and index._storage.is_physical:
        return operator.index(index)
    return move_tensor(index, x.backend) if index.device.type == "cpu" else index


def _count_indexed_dims(item: Any) -> int:
    if item is None or item is ... or type(item) is np.bool_:
        return 0
    return item.ndim if isinstance(item, Tensor) and item.dtype is dtypes.bool else 1


def _apply_basic_indexing(x: Tensor, items: list[Any]) -> tuple[Tensor, dict[int, Tensor]]:
    """Apply the integers, slices and None in `items`; return the view and the tensors by axis."""
    key: list[int | slice] = []
    tensors, new_axes, axis = {}, [], 0
    for item in items:
        dim_count = _count_indexed_dims(item)
        if isinstance(item, Tensor):
            tensors[axis] = item if dim_count else item[None]
        elif type(item) is np.bool_:  # Selects all or none of a new axis.
            tensors[axis] = arange(int(item), device=x.backend)
        if not dim_count:
            new_axes.append(axis)
        if isinstance(item, Tensor):
            key += [slice(None)] * dim_count
        elif dim_count:
            key.append(item)
        if not isinstance(item, int):
            axis += max(dim_count, 1)
    view = x if tensors and all(item == slice(None) for item in key) else slice_tensor(x, key)
    if new_axes:
        sizes = iter(view._shape)
        view = apply_view_op(
            view, Reshape(tuple(1 if i in new_axes else next(sizes) for i in range(axis)))
        )
    for axis, mask in tensors.items():
        if mask.dtype is dtypes.bool and mask._shape != view._shape[axis : axis + mask.ndim]:
            raise IndexError(
                f"a mask of shape {mask._shape} does not match the indexed dimensions of shape "
                f"{x._shape}"
            )
    return view, tensors


def _build_advanced_index(view: Tensor, tensors: dict[int, Tensor]) -> AdvancedIndex:
    indices: dict[int, Tensor] = {}
    for axis, index in tensors.items():
        if index.dtype is dtypes.bool:
            indices.update(enumerate(nonzero(index, as_tuple=True), axis))
        else:
            indices[axis] = normalize_indices(index, axis, view._shape[axis], allow_negative=True)
    return AdvancedIndex.from_indices(view, indices)


def parse_advanced_index(x: Tensor, key: Any) -> AdvancedIndex | None:
    """Return the advanced index of `x[key]`, or None if `key` uses only basic indexing."""
    view, tensors = _apply_basic_indexing(x, _normalize_key(x, key))
    return _build_advanced_index(view, tensors) if tensors else None


def getitem(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`.

    Args:
        x: The input tensor.
        key: Integers, slices, None, an ellipsis, integer tensors or bool masks.

    Returns:
        A view for basic indexing, or a copy for advanced indexing.

    Raises:
        IndexError: If an index is out of range, or `key` does not match the shape of `x`.
    """
    view, tensors = _apply_basic_indexing(x, _normalize_key(x, key))
    return _build_advanced_index(view, tensors).gather_values() if tensors else view


def setitem(x: Tensor, key: Any, value: Operand) -> None:
    """Assign `x[key] = value`.

    Args:
        x: The tensor to write to.
        key: Integers, slices, None, an ellipsis, integer tensors or bool masks.
        value: A tensor or a number, broadcast to the shape of `x[key]`.

    Raises:
        IndexError: If an index is out of range, or `key` does not match the shape of `x`.
    """
    view, tensors = _apply_basic_indexing(x, _normalize_key(x, key))
    # As in PyTorch, an assigned number may round to infinity, while a fill value may not.
    source = (
        make_full_tensor(x.backend, (), value, x.dtype)
        if is_number(value)
        else convert_like(value, x)
    )
    if not tensors:
        copy_(view, _broadcast_value(source, view._shape))
        return
    (axis, mask), *other_indices = tensors.items()
    if mask.dtype is dtypes.bool and not other_indices and not source.ndim:
        # `masked_fill` has no data-dependent shape, so it can be compiled.
        mask = reshape(mask, mask._shape + (1,) * (view.ndim - axis - mask.ndim))
        make_inplace_method(Tensor.masked_fill)(view, mask, source)
    else:
        _build_advanced_index(view, tensors).scatter_values(source)


def index_select(input: Operand, dim: int, index: Operand) -> Tensor:
    """Select the slices of `input` at `index` along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension to operate along.
        index: A 0-d or 1-d tensor of non-negative integers.

    Returns:
        A copy whose size along `dim` is the number of indices.

    Raises:
        IndexError: If an index is out of range.
        ShapeError: If `index` has more than 1 dimension.
    """
    x = convert_operand(input)
    axis, index_tensor = normalize_dim(dim, x.ndim), convert_operand(index, x)
    if not x.ndim and index_tensor.numel() == 1:
        return index_select(x[None], 0, index_tensor)[0]
    if index_tensor.ndim > 1 or not x.ndim:
        raise ShapeError(
            "index_select requires a 0-d or 1-d index, with one element if input is 0-d, got "
            f"index of shape {index_tensor._shape} for input of shape {x._shape}"
        )
    return take(x, normalize_indices(index_tensor.flatten(), axis, x._shape[axis]), axis=axis)


def gather(input: Operand, dim: int, index: Operand) -> Tensor:
    """Gather elements along `dim`: `result[i, j] = input[index[i, j], j]` for `dim=0`.

    Args:
        input: The input tensor.
        dim: The dimension to operate along.
        index: A tensor of non-negative integers with the rank of `input`.

    Returns:
        A tensor with the shape of `index`.

    Raises:
        IndexError: If an index is out of range.
        ShapeError: If `index` has another rank, or is larger than `input` outside `dim`.
    """
    x = convert_operand(input)
    axis, index_tensor = normalize_dim(dim, x.ndim), convert_operand(index, x)
    if not index_tensor.numel():
        return reshape(x.flatten()[:0].clone(), index_tensor._shape)
    if x.ndim <= 1 and index_tensor.ndim <= 1 and 0 in (x.ndim, index_tensor.ndim):
        return reshape(gather(x.flatten(), 0, index_tensor.flatten()), index_tensor._shape)
    return gather_unchecked(
        x, axis, normalize_indices(index_tensor, axis, x._shape[axis] if x.ndim else 1)
    )


def gather_unchecked(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Like `gather`, without the bounds check on `index`."""
    if not x.ndim and not index.ndim:
        return x.clone()
    return AdvancedIndex.from_gather_index("gather", x, axis, index).gather_values()


def take_along_dim(input: Operand, indices: Operand, dim: int | None = None) -> Tensor:
    """Gather elements along `dim`, broadcasting the other dimensions.

    Args:
        input: The input tensor.
        indices: An integer tensor with the rank of `input`; negative values count from the end.
        dim: The dimension to index; None flattens both tensors.

    Returns:
        The gathered elements.

    Raises:
        IndexError: If an index is out of range.
        ShapeError: If the ranks differ or the other dimensions do not broadcast.
    """
    x = convert_operand(input)
    index_tensor = convert_operand(indices, x)
    if dim is None or not x.ndim:
        x, index_tensor, dim = x.flatten(), index_tensor.flatten(), 0
    if index_tensor.ndim != x.ndim:
        raise ShapeError(
            "take_along_dim requires indices with the rank of input, got indices of shape "
            f"{index_tensor._shape} for input of shape {x._shape}"
        )
    axis = normalize_dim(dim, x.ndim)
    shape = broadcast_shapes(
        *((*y._shape[:axis], 1, *y._shape[axis + 1 :]) for y in (x, index_tensor))
    )
    expanded_shape = (*shape[:axis], -1, *shape[axis + 1 :])
    index_tensor = normalize_indices(index_tensor, axis, x._shape[axis], allow_negative=True)
    return gather_unchecked(expand(x, expanded_shape), axis, expand(index_tensor, expanded_shape))


def argwhere(input: Operand) -> Tensor:
    """Return the indices of the nonzero elements.

    Args:
        input: The input tensor.

    Returns:
        An int64 tensor of shape `(count, input.ndim)`.
    """
    return nonzero(input)


def masked_select(input: Operand, mask: Operand) -> Tensor:
    """Select the elements of `input` where `mask` is true.

    Args:
        input: The input tensor.
        mask: A bool tensor that broadcasts with `input`.

    Returns:
        A 1-d tensor.

    Raises:
        TypeError: If `mask` is not bool.
    """
    x = convert_operand(input)
    mask_tensor = convert_operand(mask, x)
    if mask_tensor.dtype is not dtypes.bool:
        raise TypeError(
            f"mask must be boolean, got {mask_tensor.dtype}; use .bool() or a comparison"
        )
    shape = broadcast_shapes(x._shape, mask_tensor._shape)
    return expand(x, shape)[expand(mask_tensor, shape)]


@overload
def nonzero(input: Operand, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Operand, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
@overload
def nonzero(input: Operand, *, as_tuple: bool) -> Any: ...
def nonzero(input: Operand, *, as_tuple: bool = False) -> Any:
    """Return the indices of the nonzero elements.

    Args:
        input: The input tensor.
        as_tuple: Whether to return one 1-d tensor for each dimension.

    Returns:
        An int64 tensor of shape `(count, input.ndim)`, or its columns if `as_tuple`.
    """
    x = convert_operand(input)
    flat_index = dispatch_op(
        "nonzero", None, lambda xp, x: xp.copy(xp.nonzero(x)[0]), (x.flatten(),), {}
    )
    indices = unravel_flat_index(flat_index, x._shape or (1,))
    return indices if as_tuple else stack(indices, 1)[:, : x.ndim]


def unravel_flat_index(flat_index: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    """Convert a row-major `flat_index` to one index for each dimension of `shape`."""
    return tuple(
        flat_index // max(math.prod(shape[axis + 1 :]), 1) % max(size, 1)
        for axis, size in enumerate(shape)
    )
