"""Splits a long reduction into partial reductions over blocks, which can run in parallel."""

from __future__ import annotations

import math
from typing import NamedTuple

from anygrad.backend import Shape
from anygrad.compiler.ir.expr import AffineIndex, Buffer, Expr, make_index, make_reindexer
from anygrad.compiler.ir.schedule import Loop, Store, View
from anygrad.compiler.ir.shapes import replace_item
from anygrad.compiler.ir.strides import find_largest_divisor, get_contiguous_strides

# Equal blocks need one loop, not two, so they are used unless they are this many times too few.
_MAX_PARALLELISM_LOSS = 4


class SplitReduction(NamedTuple):
    loops: list[Loop]  # They store the partial results.
    total: Expr  # Reduces the partial results.


def _select_block_size(length: int, max_block_count: int) -> int:
    """Return the block size that splits `length` into at most `max_block_count` blocks.

    If it does not divide `length`, the last block is the remainder.
    """
    max_block_count = max(min(max_block_count, length), 1)
    divisor = find_largest_divisor(length, max_block_count)
    is_sufficient = divisor > max(max_block_count // _MAX_PARALLELISM_LOSS, 1)
    return -(-length // (divisor if is_sufficient else max_block_count))


def split_reduction(
    reduction: Expr, loop_shape: Shape, max_block_count: int, block_axis: int = 0
) -> SplitReduction:
    """Split the dense `reduction`, in a loop over `loop_shape`, along one of its reduced axes.

    That is the outermost axis, or the longest if the outermost is too short. The blocks form a new
    loop axis at index `block_axis`. If there is nothing to split, `total` is `reduction`.
    """
    shape, dtype = reduction.data.shape, reduction.dtype
    axis = 0 if shape[0] * _MAX_PARALLELISM_LOSS > max_block_count else shape.index(max(shape))
    block_size = _select_block_size(shape[axis], max_block_count)
    full_block_count, remainder = divmod(shape[axis], block_size)
    block_count = full_block_count + bool(remainder)
    if block_count in (1, math.prod(shape)):
        return SplitReduction([], reduction)

    def insert_block_axis(items: Shape, item: int) -> Shape:
        return (*items[:block_axis], item, *items[block_axis:])

    def make_reduction(element: Expr, reduced_shape: Shape) -> Expr:
        return Expr("reduce", dtype, (element,), reduction.data._replace(shape=reduced_shape))

    partials_shape = insert_block_axis(loop_shape, block_count)
    strides = get_contiguous_strides(partials_shape)
    buffer = Buffer(dtype, math.prod(partials_shape), has_disjoint_writers=bool(remainder))

    def make_block_loop(first_block: int, count: int, size: int) -> Loop:
        def reindex_block(a: AffineIndex) -> tuple[int, Shape, Shape]:
            stride = a.inner[axis] * block_size if a.inner else 0
            return a.offset + first_block * stride, insert_block_axis(a.strides, stride), a.inner

        element = make_reindexer(reindex_block)(*reduction.args)
        value = make_reduction(element, replace_item(shape, axis, size))
        offset = first_block * strides[block_axis]
        view = View(buffer, offset, insert_block_axis(loop_shape, count), strides)
        axes = [i for i, length in enumerate(view.shape) if length > 1]
        loop = Loop(view.shape, [Store(view.make_load(), value)])
        return loop.select_axes(axes, tuple(view.shape[i] for i in axes))

    loops = [make_block_loop(0, full_block_count, block_size)]
    if remainder:
        loops.append(make_block_loop(full_block_count, 1, remainder))
    loop_strides = (*strides[:block_axis], *strides[block_axis + 1 :])
    load = Expr("load", dtype, (make_index(0, loop_strides, (strides[block_axis],)),), buffer)
    return SplitReduction(loops, make_reduction(load, (block_count,)))
