"""Lowers the ops that change only the indices of an expression."""

from __future__ import annotations

from typing import Any

from anygrad.backend import Shape
from anygrad.compiler.ir.expr import collect_affine_indices, make_reindexer
from anygrad.compiler.ir.graph import GraphNode, skip_view_ops
from anygrad.compiler.ir.shapes import normalize_axes, replace_item
from anygrad.compiler.ir.strides import (
    compute_reshape_strides,
    compute_slice_layout,
    get_contiguous_strides,
    zero_singleton_strides,
)
from anygrad.compiler.scheduling.builder import Pointwise
from anygrad.compiler.scheduling.lowering.context import LoweringContext, register_lowering


@register_lowering("permute_dims")
def _lower_permute_dims(
    context: LoweringContext, node: GraphNode, x: GraphNode, axes: Shape
) -> Pointwise:
    permute = make_reindexer(lambda a: (a.offset, tuple(a.strides[axis] for axis in axes)))
    return Pointwise(node.shape, permute(context.pointwise_values[x].expr))


@register_lowering("get_slice")
def _lower_get_slice(
    context: LoweringContext, node: GraphNode, x: GraphNode, key: Any
) -> Pointwise:
    apply_slice = make_reindexer(
        lambda a: compute_slice_layout(a.offset, a.strides, key, node.shape)
    )
    pointwise = Pointwise(node.shape, apply_slice(context.pointwise_values[x].expr))
    if x in context.inplace_nodes:  # The next `set_slice` overwrites the buffer of `x`.
        return Pointwise.from_view(context.builder.copy_to_buffer(pointwise))
    return pointwise


@register_lowering("flip")
def _lower_flip(context: LoweringContext, node: GraphNode, x: GraphNode, axis: Any) -> Pointwise:
    axes = normalize_axes(axis, len(x.shape))
    key = [
        slice(n - 1, None, -1) if i in axes else slice(0, None, 1) for i, n in enumerate(x.shape)
    ]
    return _lower_get_slice(context, node, x, key)


@register_lowering("reshape")
def _lower_reshape(
    context: LoweringContext, node: GraphNode, x: GraphNode, shape: Shape
) -> Pointwise:
    pointwise = context.pointwise_values[x]
    if any(
        compute_reshape_strides(x.shape, a.strides, node.shape) is None
        for a in collect_affine_indices([pointwise.expr])
    ):
        original = context.pointwise_values[skip_view_ops(x, ("after",))]
        if original.expr.op == "load" and len(original.expr.args) == 1:
            copy = context.builder.copy_to_buffer(pointwise)
            source = context.builder.realize_value(original)
            context.matmul_lowering.copy_sources[copy.buffer] = source
        else:
            order = pointwise.dim_order
            strides = get_contiguous_strides(x.shape, order)
            keeps_order = compute_reshape_strides(x.shape, strides, node.shape) is not None
            copy = context.builder.copy_to_buffer(pointwise, order if keeps_order else None)
        pointwise = Pointwise.from_view(copy)
    reshape = make_reindexer(
        lambda a: (a.offset, compute_reshape_strides(x.shape, a.strides, node.shape))
    )
    return Pointwise(node.shape, reshape(pointwise.expr))


@register_lowering("windows")
def _lower_windows(
    context: LoweringContext,
    node: GraphNode,
    x: GraphNode,
    axis: int,
    size: int,
    step: int,
    dilation: int,
) -> Pointwise:
    def compute_window_strides(strides: Shape) -> Shape:
        stride = strides[axis]
        return zero_singleton_strides(
            node.shape, (*replace_item(strides, axis, stride * step), stride * dilation)
        )

    return Pointwise(
        node.shape,
        make_reindexer(lambda a: (a.offset, compute_window_strides(a.strides)))(
            context.realize_if_expensive(x)
        ),
    )
