"""Builds the list of schedule nodes, and realizes `Pointwise` values in buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anygrad.backend import Bounds, DType, Shape
from anygrad.compiler.ir.expr import (
    Buffer,
    Expr,
    Reduction,
    cast_expr,
    collect_affine_indices,
    is_contiguous_reduction,
    make_constant,
    make_reindexer,
    upcast_half_expr,
)
from anygrad.compiler.ir.schedule import BoundsCheck, Loop, ScheduleNode, Store, View
from anygrad.compiler.ir.strides import (
    coalesce_dims,
    compute_reshape_strides,
    get_contiguous_strides,
    get_dim_order,
)
from anygrad.compiler.scheduling.reduction_splitting import split_reduction
from anygrad.compiler.scheduling.target import Target

_MIN_INNERMOST_SIZE = 8


class Pointwise(NamedTuple):
    """An unrealized array: the expression for its element at each index of `shape`.

    An axis of size 1 always has stride 0, so broadcasting along it changes no index.
    """

    shape: Shape
    expr: Expr

    @staticmethod
    def from_view(view: View) -> Pointwise:
        return Pointwise(view.shape, view.make_load())

    @property
    def dim_order(self) -> Shape:
        """The memory order of the first array that is read without broadcasting.

        If there is none, the order is row-major, unless that makes a short axis the innermost.
        """
        indices = collect_affine_indices([self.expr])
        for affine in indices:
            if all(
                stride or size == 1 for size, stride in zip(self.shape, affine.strides, strict=True)
            ):
                return get_dim_order(self.shape, affine.strides)
        axes = range(len(self.shape))
        contiguous_axes = [
            i
            for i in axes
            if self.shape[i] >= _MIN_INNERMOST_SIZE and any(a.strides[i] == 1 for a in indices)
        ]
        if contiguous_axes and self.shape[-1] < _MIN_INNERMOST_SIZE:
            return (*(i for i in axes if i != contiguous_axes[-1]), contiguous_axes[-1])
        return tuple(axes)


def allocate_temporary(shape: Shape, dtype: DType, order: Shape | None = None) -> View:
    return View(Buffer(dtype, math.prod(shape)), 0, shape, get_contiguous_strides(shape, order))


class ScheduleBuilder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.nodes: list[ScheduleNode] = []

    def add_loop(self, loop: Loop, order: Sequence[int]) -> None:
        if loop.size:
            axes = [axis for axis in order if loop.shape[axis] > 1]
            self.nodes.append(loop.select_axes(axes, tuple(loop.shape[axis] for axis in axes)))

    def copy_to_view(self, value: Pointwise, destination: View) -> View:
        self.add_loop(
            Loop(value.shape, [Store(destination.make_load(), value.expr)]),
            get_dim_order(destination.shape, destination.strides),
        )
        return destination

    def copy_to_buffer(self, value: Pointwise, order: Shape | None = None) -> View:
        return self.copy_to_view(value, allocate_temporary(value.shape, value.expr.dtype, order))

    def realize_value(self, value: Pointwise, order: Shape | None = None) -> View:
        """Return a view of `value`, after storing it in a new buffer unless it is a plain load."""
        shape, expr = value
        if expr.op == "load" and len(expr.args) == 1:
            return View(expr.data, expr.args[0].data.offset, shape, expr.args[0].data.strides)
        return self.copy_to_buffer(value, order or value.dim_order)

    def add_bounds_check(self, value: Pointwise, bounds: Bounds) -> None:
        self.add_loop(Loop(value.shape, (), [BoundsCheck(value.expr, bounds)]), value.dim_order)

    def add_scatter_reduce(self, value: Pointwise, destination: Expr, reduce_op: str) -> None:
        """Combine each element of `value` into the element that `destination` addresses."""
        self.add_loop(
            Loop(value.shape, [Store(destination, value.expr, reduce_op)]), range(len(value.shape))
        )

    def add_reduction(
        self,
        value: Pointwise,
        axes: Shape,
        reduce_op: str,
        shape: Shape,
        order: Shape | None = None,
        split_count: int = 1,
    ) -> Pointwise:
        """Return `value` reduced over `axes`. The result has `shape`, which may omit those axes.

        It is split into at most `split_count` blocks, or the target's count if that is larger.
        """
        if (dtype := value.expr.dtype).is_half:
            upcast = Pointwise(value.shape, upcast_half_expr(value.expr))
            float32_result = self.add_reduction(upcast, axes, reduce_op, shape, order, split_count)
            return Pointwise(shape, cast_expr(float32_result.expr, dtype))
        identity = _get_reduction_identity(reduce_op, dtype)
        if not math.prod(value.shape):
            return Pointwise(shape, make_constant(identity, value.expr.dtype))
        output_axes = [axis for axis in range(len(value.shape)) if axis not in axes]
        reduced_axes = [axis for axis in value.dim_order if axis in axes]

        def select_items(values: Shape, indices: Sequence[int]) -> Shape:
            return tuple(values[axis] for axis in indices)

        all_strides = [
            select_items(affine.strides, reduced_axes)
            for affine in collect_affine_indices([value.expr])
        ]
        reduction_shape, last_axes = coalesce_dims(
            select_items(value.shape, reduced_axes), all_strides
        )
        element = make_reindexer(
            lambda a: (
                a.offset,
                compute_reshape_strides(
                    select_items(value.shape, output_axes),
                    select_items(a.strides, output_axes),
                    shape,
                ),
                select_items(select_items(a.strides, reduced_axes), last_axes),
            )
        )(value.expr)
        if not reduction_shape:
            return Pointwise(shape, element)
        target_split_count = self.target.get_reduction_split_count(
            math.prod(shape), math.prod(reduction_shape), is_contiguous_reduction(element)
        )
        reduction = Expr(
            "reduce", element.dtype, (element,), Reduction(reduce_op, identity, reduction_shape)
        )
        loops, total = split_reduction(reduction, shape, max(split_count, target_split_count))
        self.nodes += loops
        return Pointwise.from_view(self.realize_value(Pointwise(shape, total), order))


def _get_reduction_identity(reduce_op: str, dtype: DType) -> Any:
    if reduce_op not in ("maximum", "minimum"):
        return int(reduce_op == "multiply")
    if dtype.is_floating_point:
        return -math.inf if reduce_op == "maximum" else math.inf
    return int(np.iinfo(dtype.name).min if reduce_op == "maximum" else np.iinfo(dtype.name).max)
