"""Simplification of long chains of view ops, so that the cost of a view stays bounded."""

from __future__ import annotations

import math
from typing import Any

from anygrad.backend import Shape
from anygrad.core import views
from anygrad.core.views import Expand, Permute, Reshape, Slice, ViewOp, ViewOps

MAX_VIEW_OP_COUNT = 8


def simplify_view_ops(storage_shape: Shape, view_ops: ViewOps, prefix_length: int) -> ViewOps:
    """Return equivalent view ops that begin with the same `prefix_length` ops.

    The suffix is rebuilt from the view's offset and strides, so its length depends only on the
    number of dimensions. If the prefix is not contiguous, only a cycle of view ops is removed.
    """
    prefix, suffix = view_ops[:prefix_length], view_ops[prefix_length:]
    base = views.make_meta_array(storage_shape, prefix)
    if not base.flags.c_contiguous:
        return (*prefix, *_remove_cycle(base, suffix))
    view = views.apply_view_ops(views.META_NAMESPACE, base, suffix)
    rebuilt = _build_strided_view_ops(base.size, _get_address(view) - _get_address(base), view)
    if rebuilt is None:
        return view_ops
    if Expand in map(type, suffix):  # It also keeps the view read-only.
        rebuilt.append(Expand(view.shape))
    return (*prefix, *rebuilt) if len(rebuilt) < len(suffix) else view_ops


def _remove_cycle(base: Any, view_ops: ViewOps) -> ViewOps:
    """Return the shortest non-empty prefix of `view_ops` that gives the same view of `base`."""
    layouts, is_expanded = [], False
    for view_op in view_ops:
        base = view_op.apply_view(views.META_NAMESPACE, base)
        is_expanded |= type(view_op) is Expand
        layouts.append((_get_address(base), base.shape, base.strides, is_expanded))
    return view_ops[: layouts.index(layouts[-1]) + 1]


def _get_address(array: Any) -> int:
    return array.__array_interface__["data"][0]


def _build_strided_view_ops(base_size: int, offset: int, view: Any) -> list[ViewOp] | None:
    """Return view ops from a contiguous base to the meta array `view`, ignoring broadcasting."""
    if not view.size:
        return [Reshape((base_size,)), Slice((0,), (slice(0, 0, 1),)), Reshape(view.shape)]
    layout = list(zip(view.shape, view.strides, strict=True))
    dims = [(size, stride) for size, stride in layout if size > 1 and stride]
    order = tuple(sorted(range(len(dims)), key=lambda axis: -dims[axis][1]))
    view_ops = _build_slices(base_size, offset, _coalesce_dims([dims[axis] for axis in order]))
    if view_ops is None:
        return None
    if order != tuple(range(len(dims))):
        view_ops.append(Reshape(tuple(dims[axis][0] for axis in order)))
        view_ops.append(Permute(tuple(size for size, _ in dims), views.invert_permutation(order)))
    return [*view_ops, Reshape(tuple(size if stride else 1 for size, stride in layout))]


def _coalesce_dims(dims: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Merge adjacent `(size, stride)` pairs that form one evenly strided dimension."""
    merged: list[tuple[int, int]] = []
    for size, stride in dims:
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return merged


def _build_slices(base_size: int, offset: int, dims: list[tuple[int, int]]) -> list[ViewOp] | None:
    """Return view ops that select `dims`, which are sorted by descending stride.

    Each dimension is split off the last axis, a contiguous block of `block_size` elements.
    """
    view_ops: list[ViewOp] = [Reshape((base_size,))]
    outer_shape: Shape = ()
    block_size = base_size
    for index, (size, stride) in enumerate(dims or [(1, 1)]):
        inner_extent = 1 + sum((n - 1) * inner_stride for n, inner_stride in dims[index + 1 :])
        span = (size - 1) * stride
        row_size = _find_largest_divisor(stride, block_size - span)
        if row_size < inner_extent:
            return None
        length = span + row_size
        start = min(offset, block_size - length)
        outer_key = tuple(slice(0, n, 1) for n in outer_shape)
        if length < block_size:
            key = (*outer_key, slice(start, start + length, 1))
            view_ops.append(Slice((*outer_shape, length), key))
        row_count = length // row_size
        view_ops.append(Reshape((*outer_shape, row_count, row_size)))
        outer_shape = (*outer_shape, size)
        if row_count > size:
            key = (*outer_key, slice(0, row_count, stride // row_size), slice(0, row_size, 1))
            view_ops.append(Slice((*outer_shape, row_size), key))
        block_size, offset = row_size, offset - start
    if block_size > 1:
        view_ops.append(Slice(outer_shape, (*(slice(0, n, 1) for n in outer_shape), offset)))
    return view_ops


def _find_largest_divisor(number: int, limit: int) -> int:
    """Return the largest divisor of `number` that is at most `limit`."""
    if number <= limit:
        return number
    small_divisors = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return max(n for n in (*small_divisors, *(number // n for n in small_divisors)) if n <= limit)
