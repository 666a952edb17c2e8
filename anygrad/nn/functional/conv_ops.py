"""Convolution and its two gradients on arrays, as im2col and a matmul or as an extern call.

The two `Op`s have PyTorch's shapes. In the functions that they call the channels come last: an
input is `(N, *sizes, C)` and a weight `(out, *kernel, C / groups)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from anygrad.backend import Array, Namespace, Shape
from anygrad.backend.extern import ConvolutionOptions, ExternOp
from anygrad.core.op import Op
from anygrad.nn.functional.im2col import WindowSpec, col2im, im2col


def _get_window_specs(kernel: Shape, options: ConvolutionOptions) -> list[WindowSpec]:
    stride, dilation, before, after, _ = options
    return list(map(WindowSpec, kernel, stride, dilation, before, after))


def _to_input_matrix(xp: Namespace, x: Array, kernel: Shape, options: ConvolutionOptions) -> Array:
    """Return a row for each window of `x`, with a leading group axis if there are several."""
    groups, row_axes = options.groups, range(x.ndim - 1)
    if groups > 1:
        x = xp.reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
    channel_axis = x.ndim - 1
    x = im2col(xp, x, _get_window_specs(kernel, options), 1)
    group_axes = range(len(row_axes), channel_axis)
    kernel_axes = range(channel_axis + 1, x.ndim)
    x = xp.permute_dims(x, (*group_axes, *row_axes, *kernel_axes, channel_axis))
    row_count = math.prod(x.shape[len(group_axes) : channel_axis])
    column_count = math.prod(x.shape[channel_axis:])
    return xp.reshape(x, (*x.shape[: len(group_axes)], row_count, column_count))


def _to_weight_matrix(xp: Namespace, w: Array, groups: int) -> Array:
    matrix_shape = w.shape[0] // groups, math.prod(w.shape[1:])
    return xp.reshape(w, matrix_shape if groups == 1 else (groups, *matrix_shape))


def _to_output_matrix(xp: Namespace, y: Array, groups: int) -> Array:
    row_count, channel_count = math.prod(y.shape[:-1]), y.shape[-1]
    if groups == 1:  # A 2-D matmul is faster than a batched matmul with batch size 1.
        return xp.reshape(y, (row_count, channel_count))
    return xp.permute_dims(xp.reshape(y, (row_count, groups, channel_count // groups)), (1, 0, 2))


def compute_output(
    xp: Namespace, x: Array, w: Array, shape: Shape, options: ConvolutionOptions
) -> Array:
    columns = _to_input_matrix(xp, x, w.shape[1:-1], options)
    y = xp.matmul(columns, _to_weight_matrix(xp, w, options.groups).mT)
    return xp.reshape(y if options.groups == 1 else xp.permute_dims(y, (1, 0, 2)), shape)


def compute_weight_grad(
    xp: Namespace, grad: Array, x: Array, shape: Shape, options: ConvolutionOptions
) -> Array:
    columns = _to_input_matrix(xp, x, shape[1:-1], options)
    return xp.reshape(xp.matmul(columns.mT, _to_output_matrix(xp, grad, options.groups)).mT, shape)


def compute_input_grad(
    xp: Namespace, grad: Array, w: Array, shape: Shape, options: ConvolutionOptions
) -> Array:
    kernel, groups = w.shape[1:-1], options.groups
    window_specs, rank = _get_window_specs(kernel, options), len(kernel)
    if groups == 1 and max(options.stride) == 1:
        # This is a convolution with the flipped kernel, which gathers and needs no col2im.
        kernel_axes = tuple(range(1, rank + 1))
        flipped = xp.permute_dims(xp.flip(w, axis=kernel_axes), (rank + 1, *kernel_axes, 0))
        options = options._replace(
            padding_before=tuple(spec.dilated_size - 1 - spec.before for spec in window_specs),
            padding_after=tuple(spec.dilated_size - 1 - spec.after for spec in window_specs),
        )
        return compute_output(xp, grad, flipped, shape, options)
    columns = xp.matmul(_to_output_matrix(xp, grad, groups), _to_weight_matrix(xp, w, groups))
    x = xp.reshape(columns, (groups, *grad.shape[:-1], *w.shape[1:]))
    x = xp.permute_dims(x, (*range(1, rank + 2), 0, x.ndim - 1, *range(rank + 2, x.ndim - 1)))
    return xp.reshape(col2im(xp, x, window_specs, 1, shape[1:-1]), shape)


DECOMPOSITIONS: dict[str, Callable[..., Array]] = {
    "convolution": compute_output,
    "convolution_input_grad": compute_input_grad,
    "convolution_weight_grad": compute_weight_grad,
}


def _to_channels_last(xp: Namespace, x: Array) -> Array:
    return xp.permute_dims(x, (0, *range(2, x.ndim), 1))


def _to_channels_first(xp: Namespace, x: Array) -> Array:
    return xp.permute_dims(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def _try_run_extern(xp: Namespace, op: ExternOp, a: Array, b: Array) -> Array | None:
    """Return the result of `op`, or None if there is no kernel. 16-bit operands may be upcast."""
    if xp.supports_extern(op, a, b):
        return xp.get_result(xp.extern(op, a, b), 0)
    if getattr(a.dtype, "name", None) not in ("float16", "bfloat16"):
        return None
    zero = xp.zeros((), dtype=xp.float32)
    if not xp.supports_extern(op, *(xp.broadcast_to(zero, x.shape) for x in (a, b))):
        return None
    results = xp.extern(op, xp.astype(a, xp.float32), xp.astype(b, xp.float32))
    return xp.astype(xp.get_result(results, 0), a.dtype)


def _run_channels_first(
    xp: Namespace, name: str, a: Array, b: Array, shape: Shape, options: ConvolutionOptions
) -> Array:
    """Run the op `name` on operands, and for a result `shape`, with channels on axis 1."""
    a, b = _to_channels_last(xp, a), _to_channels_last(xp, b)
    op = ExternOp(name, options, ((shape[0], *shape[2:], shape[1]),))
    if (result := _try_run_extern(xp, op, a, b)) is None:
        result = DECOMPOSITIONS[name](xp, a, b, op.result_shapes[0], options)
    return _to_channels_first(xp, result)


convolution = Op(
    "convolution",
    lambda xp, x, w, *, output_shape, options: _run_channels_first(
        xp, "convolution", x, w, output_shape, options
    ),
    lambda xp, grad, w, shape, options: _run_channels_first(
        xp, "convolution_input_grad", grad, w, shape, options
    ),
    lambda xp, grad, x, shape, options: _run_channels_first(
        xp, "convolution_weight_grad", grad, x, shape, options
    ),
    allocates=True,
)
transposed_convolution = Op(
    "transposed convolution",
    lambda xp, x, w, *, output_shape, options: _run_channels_first(
        xp, "convolution_input_grad", x, w, output_shape, options
    ),
    lambda xp, grad, w, shape, options: _run_channels_first(
        xp, "convolution", grad, w, shape, options
    ),
    lambda xp, grad, x, shape, options: _run_channels_first(
        xp, "convolution_weight_grad", x, grad, shape, options
    ),
    allocates=True,
)
