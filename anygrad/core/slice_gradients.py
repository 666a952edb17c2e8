"""Accumulation of the gradients of many slices of one tensor, in time linear in their size."""

from __future__ import annotations

import functools
import math
import operator
from typing import TypeAlias

from anygrad.backend import Array, Namespace, Shape
from anygrad.core.views import Slice

Region: TypeAlias = tuple[range, ...]


class SliceGradAccumulator:
    """Buffers the gradients of slices of a tensor of `shape`."""

    def __init__(self, shape: Shape) -> None:
        self._shape, self._buffered_numel = shape, 0
        self._slice_grads: list[tuple[Slice, Array]] = []

    def add_slice_grad(self, view_op: Slice, grad: Array) -> None:
        self._slice_grads.append((view_op, grad))
        self._buffered_numel += math.prod(view_op.shape)

    @property
    def should_flush(self) -> bool:
        """Whether the buffered gradients use over four times the memory of their sum."""
        return self._buffered_numel > 4 * math.prod(self._shape)

    def sum_grads(self, xp: Namespace) -> Array:
        slice_grads = [
            (view_op, grad) for view_op, grad in self._slice_grads if 0 not in view_op.shape
        ]
        if len(slice_grads) < 2:
            view_op, grad = (slice_grads or self._slice_grads)[0]
            return view_op.compute_base_grad(xp, grad, self._shape)
        blocks = []
        for view_op, grad in slice_grads:
            region = tuple(map(_to_index_range, view_op.key, self._shape))
            blocks.append((region, xp.reshape(grad, tuple(map(len, region)))))
        return _sum_blocks(xp, blocks, self._shape, 0)


def _to_index_range(item: int | slice, size: int) -> range:
    return range(size)[item] if isinstance(item, slice) else range(item, item + 1)


def _sum_blocks(
    xp: Namespace, blocks: list[tuple[Region, Array]], shape: Shape, axis: int
) -> Array:
    """Sum `blocks`, whose regions are equal before `axis`, zero-padded to `shape[axis:]`."""
    if axis == len(shape):
        return functools.reduce(operator.add, (block for _, block in blocks))
    rows: dict[range, list[tuple[Region, Array]]] = {}
    for region, block in blocks:
        rows.setdefault(region[axis], []).append((region, block))
    layers: list[list[tuple[range, Array]]] = []  # Within a layer, no two rows overlap.
    for index_range in sorted(rows, key=lambda index_range: index_range[0]):
        layer = next((layer for layer in layers if layer[-1][0][-1] < index_range[0]), [])
        if not layer:
            layers.append(layer)
        layer.append((index_range, _sum_blocks(xp, rows[index_range], shape, axis + 1)))
    return functools.reduce(
        operator.add, (_concat_with_zero_padding(xp, rows, axis, shape[axis]) for rows in layers)
    )


def _concat_with_zero_padding(
    xp: Namespace, rows: list[tuple[range, Array]], axis: int, size: int
) -> Array:
    """Concatenate the sorted `rows` along `axis`, and fill the gaps up to `size` with zeros."""
    first_row, segments, end = rows[0][1], [], 0

    def make_zeros(length: int) -> Array:
        return xp.zeros(
            (*first_row.shape[:axis], length, *first_row.shape[axis + 1 :]), dtype=first_row.dtype
        )

    for index_range, row in rows:
        if index_range[0] > end:
            segments.append(make_zeros(index_range[0] - end))
        end = index_range[-1] + 1
        if end - index_range[0] > len(index_range):
            key = [slice(0, length, 1) for length in row.shape]
            key[axis] = slice(0, end - index_range[0], index_range.step)
            row = xp.set_slice(make_zeros(end - index_range[0]), row, tuple(key))
        segments.append(row)
    if end < size:
        segments.append(make_zeros(size - end))
    return segments[0] if len(segments) == 1 else xp.concat(segments, axis=axis)
