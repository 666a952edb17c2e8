"""Vectorizes large loops, so that each thread loads and stores up to 16 bytes at once.

A loop is unrolled along its contiguous axis, which is its last loop or reduction axis.
Accesses at consecutive, aligned offsets are then grouped.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from anygrad.backend import Shape
from anygrad.compiler.ir.expr import AffineIndex, Expr, make_index, make_reindexer, make_rewriter
from anygrad.compiler.ir.schedule import Loop
from anygrad_cupy.codegen.cost_model import floor_power_of_two
from anygrad_cupy.codegen.loop_features import LoopFeatures
from anygrad_cupy.codegen.reduction_config import is_inner_reduction
from anygrad_cupy.codegen.subkernel import VECTOR_BYTES, RuntimeArgs

MIN_ELEMENT_COUNT = 2**19  # A smaller loop is latency-bound, and needs all its threads.
MIN_OUTPUTS_PER_COLUMN_REDUCTION = 1024
_MAX_WIDTH = 8


class VectorizedLoop(NamedTuple):
    """An unrolled loop, with the features and block shape that select its configuration."""

    loop: Loop
    features: LoopFeatures
    block_shape: Shape


def try_vectorize_loop(
    loop: Loop, features: LoopFeatures, block_shape: Shape, runtime_args: RuntimeArgs
) -> VectorizedLoop | None:
    """Return `loop` unrolled, or None if it is small or no access would become a vector."""
    reductions = loop.reductions
    reduction_size = max((math.prod(x.data.shape) for x in reductions), default=1)
    if loop.size * reduction_size < MIN_ELEMENT_COUNT or loop.checks:
        return None
    if any(store.reduce_op for store in loop.stores) or any(x.data.nonzeros for x in reductions):
        return None
    along_reduction = bool(reductions) and is_inner_reduction(features)
    extents = [x.data.shape[-1] for x in reductions] if along_reduction else block_shape[-1:]
    width = math.gcd(_choose_width(loop, along_reduction), *extents)
    if reductions and not along_reduction:  # Keep enough outputs for one block per SM.
        width = min(width, floor_power_of_two(loop.size // MIN_OUTPUTS_PER_COLUMN_REDUCTION))
    if width == 1:
        return None
    features = features._replace(vector_width=width)
    if along_reduction:
        loop = loop.rewrite_exprs(make_rewriter(lambda x: _unroll_reduction(x, width)))
        features = features._replace(
            reductions=tuple(
                x._replace(element_count=x.element_count // width) for x in features.reductions
            )
        )
    else:
        loop = _unroll_loop(loop, width)
        features, block_shape = (
            features._replace(shape=loop.shape),
            (*block_shape[:-1], block_shape[-1] // width),
        )
    has_vectors = bool(group_accesses(_list_accesses(loop), runtime_args))
    return (
        VectorizedLoop(loop, features._replace(matmul_operands=()), block_shape)
        if has_vectors
        else None
    )


def _list_accesses(loop: Loop) -> list[Expr]:
    return [
        *(x for x in loop.subexpressions if x.op == "load"),
        *(store.destination for store in loop.stores),
    ]


def _choose_width(loop: Loop, along_reduction: bool) -> int:
    """Return the lane count at which the widest large, contiguous access takes 16 bytes."""
    contiguous = []
    for access in _list_accesses(loop):
        affine_index = access.args[0].data
        strides = affine_index.inner if along_reduction else affine_index.strides
        if strides[-1:] == (1,):
            contiguous.append(access.data)
    max_size = max((buffer.size for buffer in contiguous), default=0)
    item_sizes = [buffer.dtype.itemsize for buffer in contiguous if 4 * buffer.size >= max_size]
    return min(VECTOR_BYTES // max(item_sizes, default=VECTOR_BYTES), _MAX_WIDTH)


def _scale_last_stride(strides: Shape, width: int) -> Shape:
    return (*strides[:-1], strides[-1] * width)


def _unroll_loop(loop: Loop, width: int) -> Loop:
    def select_lane(lane: int) -> Loop:
        def reindex(a: AffineIndex) -> tuple[int, Shape, Shape]:
            return a.offset + lane * a.strides[-1], _scale_last_stride(a.strides, width), a.inner

        return loop.rewrite_exprs(make_reindexer(reindex))

    stores = [store for lane in range(width) for store in select_lane(lane).stores]
    return Loop((*loop.shape[:-1], loop.shape[-1] // width), stores)


def _unroll_reduction(reduction: Expr, width: int) -> Expr:
    """Return a reduction in which each element combines `width` consecutive elements pairwise."""
    if reduction.op != "reduce":
        return reduction

    def select_lane(expr: Expr, lane: int, cache: dict[Expr, Expr]) -> Expr:
        # A nested reduction does not depend on the reduction index, so it is unchanged.
        if expr.depends_on_reduction_index and expr not in cache:
            if expr.op == "index":
                offset, strides, inner = expr.data
                cache[expr] = make_index(
                    offset + lane * inner[-1], strides, _scale_last_stride(inner, width)
                )
            else:
                args = tuple(select_lane(arg, lane, cache) for arg in expr.args)
                cache[expr] = Expr(expr.op, expr.dtype, args, expr.data)
        return cache.get(expr, expr)

    reduce_op, _, shape, _ = reduction.data
    elements = [select_lane(reduction.args[0], lane, {}) for lane in range(width)]
    while len(elements) > 1:
        elements = list(map(getattr(Expr.xp, reduce_op), elements[::2], elements[1::2]))
    data = reduction.data._replace(shape=(*shape[:-1], shape[-1] // width))
    return Expr("reduce", reduction.dtype, (elements[0],), data)


def group_accesses(accesses: Iterable[Expr], runtime_args: RuntimeArgs) -> list[list[Expr]]:
    """Return the `load` expressions among `accesses` that form aligned vectors, lane by lane."""
    remaining = {x: None for x in accesses if len(x.args) == 1 and runtime_args.is_aligned(x.data)}
    groups = []
    for first in sorted(remaining, key=lambda x: x.args[0].data.offset):
        offset, strides, inner = first.args[0].data
        width = math.gcd(VECTOR_BYTES // first.dtype.itemsize, offset, *strides, *inner)
        while width > 1:
            lanes = [
                Expr("load", first.dtype, (make_index(offset + lane, strides, inner),), first.data)
                for lane in range(width)
            ]
            if all(lane in remaining for lane in lanes):
                groups.append(lanes)
                for lane in lanes:
                    del remaining[lane]
                break
            width //= 2
    return groups
