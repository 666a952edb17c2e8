"""Arithmetic on shapes and strides."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygrad.backend import Shape


def get_contiguous_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Return the strides of a dense array whose axes are laid out in `order`, outermost first."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = stride if shape[axis] > 1 else 0
        stride *= shape[axis]
    return tuple(strides)


def get_dim_order(shape: Shape, strides: Shape) -> Shape:
    """Return the axes in memory order, from outermost to innermost."""
    return tuple(
        sorted(range(len(shape)), key=lambda i: -abs(strides[i]) if shape[i] > 1 else -math.inf)
    )


def compute_reshape_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Return the strides of a view with `new_shape`, or None if the reshape needs a copy."""
    groups: list[list[int]] = []  # The size and stride of each group of coalesced axes.
    for size, stride in zip(shape, strides, strict=True):
        if size > 1 and groups and groups[-1][1] == size * stride:
            groups[-1] = [groups[-1][0] * size, stride]
        elif size > 1:
            groups.append([size, stride])
    new_strides = []
    for size in new_shape:
        if size == 1:
            new_strides.append(0)
            continue
        if groups[0][0] % size:
            return None
        groups[0][0] //= size
        new_strides.append(groups[0][0] * groups[0][1])
        if groups[0][0] == 1:
            del groups[0]
    return tuple(new_strides)


def coalesce_dims(shape: Shape, all_strides: Sequence[Shape]) -> tuple[Shape, list[int]]:
    """Merge the adjacent axes that can be merged in every entry of `all_strides`.

    Return the merged shape, and the last original axis of each merged axis.
    """
    sizes: list[int] = []
    last_axes: list[int] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if last_axes and all(
            strides[last_axes[-1]] == size * strides[axis] for strides in all_strides
        ):
            sizes[-1], last_axes[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            last_axes.append(axis)
    return tuple(sizes), last_axes


def zero_singleton_strides(shape: Shape, strides: Shape) -> Shape:
    """Return `strides` with 0 for each axis of size 1."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))


def compute_slice_layout(
    offset: int, strides: Shape, key: Sequence[int | slice], shape: Shape
) -> tuple[int, Shape]:
    """Return the offset and strides after indexing with `key`. `shape` is the result's shape."""
    pairs = list(zip(key, strides, strict=True))
    offset += sum(
        (item if isinstance(item, int) else item.start) * stride for item, stride in pairs
    )
    slice_strides = tuple(item.step * stride for item, stride in pairs if isinstance(item, slice))
    return offset, zero_singleton_strides(shape, slice_strides)


def find_largest_divisor(length: int, limit: int) -> int:
    """Return the largest divisor of `length` that is at most `limit`, or 1 if there is none."""
    return next(n for n in range(max(min(limit, length), 1), 0, -1) if length % n == 0)
