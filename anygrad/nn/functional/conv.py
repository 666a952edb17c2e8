"""Convolutions, `unfold` and `fold`: PyTorch's signatures and argument validation."""

from __future__ import annotations

import math

from anygrad.backend import Shape
from anygrad.backend.extern import ConvolutionOptions
from anygrad.core.errors import ShapeError
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor
from anygrad.nn.functional.conv_ops import convolution, transposed_convolution
from anygrad.nn.functional.im2col import (
    WindowSpec,
    check_spatial_input,
    col2im,
    expand_to_rank,
    im2col,
    make_rank_variants,
    make_window_specs,
)
from anygrad.nn.functional.padding import pad_axes
from anygrad.ops.autocast_policy import autocast_operands
from anygrad.ops.convert import Operand, convert_operand, convert_operands
from anygrad.ops.creation import Sizes
from anygrad.ops.tensor_namespace import TensorNamespace

__all__ = [
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "unfold", "fold",
]  # fmt: skip


def _prepare_operands(
    name: str, rank: int, input: Operand, weight: Operand, groups: int
) -> list[Tensor]:
    """Return the validated input and weight."""
    x, w = autocast_operands(convert_operands(input, weight))
    if w.ndim != rank + 2 or groups < 1 or len(w) % groups:
        raise ShapeError(
            f"{name} requires a weight with {rank + 2} dimensions and a first dimension divisible "
            f"by groups={groups}, got shape {w._shape}"
        )
    if x.dtype is not w.dtype:
        raise TypeError(
            f"{name} got an input of {x.dtype} for a weight of {w.dtype}; "
            "convert with .float() or .to(dtype)"
        )
    channel_count = len(w) if "transpose" in name else w._shape[1] * groups
    check_spatial_input(name, x, rank)
    if x._shape[-rank - 1] != channel_count:
        raise ShapeError(
            f"{name} with a weight of shape {w._shape} needs {channel_count} input channels, but "
            f"the input of shape {x._shape} has {x._shape[-rank - 1]}; the channel dimension "
            "must precede the spatial dimensions"
        )
    return [x, w]


def _apply_convolution(
    op: Op, x: Tensor, w: Tensor, window_specs: list[WindowSpec], groups: int, sizes: Shape
) -> Tensor:
    """Call `op`, adding a batch axis if `x` has none. `sizes` is the unbatched output shape."""
    _, *geometry = zip(*window_specs, strict=True)
    stride, dilation, before, after = geometry
    options = ConvolutionOptions(stride, dilation, before, after, groups)
    if x.ndim == w.ndim:
        return op(x, w, output_shape=(len(x), *sizes), options=options)
    return op(x.unsqueeze(0), w, output_shape=(1, *sizes), options=options).squeeze(0)


def _add_bias(y: Tensor, bias: Operand, rank: int) -> Tensor:
    if bias is None:
        return y
    (addend,) = autocast_operands([convert_operand(bias, y)])
    channel_count = y._shape[-rank - 1]
    if addend._shape != (channel_count,):
        raise ShapeError(f"expected a bias of shape {(channel_count,)}, got {addend._shape}")
    return y + addend.reshape(channel_count, *[1] * rank)


def apply_conv_nd(
    rank: int,
    input: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    mode: str = "constant",
) -> Tensor:
    """Compute a convolution (cross-correlation) over the spatial dimensions.

    Args:
        input: Shape `(N, in_channels, *sizes)` or `(in_channels, *sizes)`.
        weight: Shape `(out_channels, in_channels / groups, *kernel_size)`.
        bias: Shape `(out_channels,)`, or None.
        stride: The distance between consecutive windows.
        padding: The padding on both sides of each spatial dimension, `"valid"`, or `"same"` (stride
            1 only).
        dilation: The spacing between kernel elements.
        groups: The number of independent channel groups.
        mode: The padding mode, as in `pad`.

    Returns:
        A tensor of shape `(N, out_channels, *output_sizes)`, without `N` for an unbatched input.

    Raises:
        ShapeError: If the shapes are incompatible, or the kernel exceeds the padded input.
        TypeError: If `input` and `weight` have different dtypes.
        ValueError: If `stride`, `padding` or `dilation` is invalid.
    """
    x, w = _prepare_operands(f"conv{rank}d", rank, input, weight, groups)
    window_specs = make_window_specs(rank, w._shape[2:], stride, padding, dilation)
    window_counts = tuple(map(WindowSpec.count_windows, window_specs, x._shape[-rank:]))
    if mode != "constant":
        pad_widths = [(spec.before, spec.after) for spec in window_specs]
        x = x.movedim(-rank - 1, -1)  # The padded copy then has the kernels' memory order.
        x = pad_axes(x, dict(enumerate(pad_widths, x.ndim - rank - 1)), mode).movedim(-1, -rank - 1)
        window_specs = [window._replace(before=0, after=0) for window in window_specs]
    y = _apply_convolution(convolution, x, w, window_specs, groups, (len(w), *window_counts))
    return _add_bias(y, bias, rank)


def apply_conv_transpose_nd(
    rank: int,
    input: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Compute a transposed convolution, the adjoint of a convolution.

    Args:
        input: Shape `(N, in_channels, *sizes)` or `(in_channels, *sizes)`.
        weight: Shape `(in_channels, out_channels / groups, *kernel_size)`.
        bias: Shape `(out_channels,)`, or None.
        stride: The distance between consecutive windows.
        padding: The amount cropped from both sides of each output dimension.
        output_padding: The size added to the end of each output dimension; it must be less than
            `stride` or `dilation`.
        groups: The number of independent channel groups.
        dilation: The spacing between kernel elements.

    Returns:
        A tensor of shape `(N, out_channels, *output_sizes)`, without `N` for an unbatched input.

    Raises:
        ValueError: If `output_padding` is too large.
        ShapeError: If the shapes are incompatible, or the kernel exceeds the padded input.
        TypeError: If `input` and `weight` have different dtypes.
        ValueError: If `stride`, `padding` or `dilation` is invalid.
    """
    name = f"conv_transpose{rank}d"
    x, w = _prepare_operands(name, rank, input, weight, groups)
    window_specs = make_window_specs(
        rank, w._shape[2:], stride, expand_to_rank("padding", padding, rank, 0), dilation
    )
    output_paddings, sizes = expand_to_rank("output_padding", output_padding, rank, 0), []
    for spec, count, extra_padding in zip(
        window_specs, x._shape[-rank:], output_paddings, strict=True
    ):
        if extra_padding >= max(spec.stride, spec.dilation):
            raise ValueError(
                f"output_padding must be less than the stride or the dilation, got {output_padding}"
            )
        sizes.append(spec.compute_covered_length(count) - spec.before - spec.after + extra_padding)
    if min(sizes) < 1:
        raise ShapeError(
            f"{name} with padding={padding} gives non-positive output sizes {sizes}; reduce padding"
        )
    # The corresponding forward convolution has the same windows, with the trailing padding reduced
    # by `output_padding`.
    adjoint_specs = [
        spec._replace(after=spec.after - extra_padding)
        for spec, extra_padding in zip(window_specs, output_paddings, strict=True)
    ]
    shape = (w._shape[1] * groups, *sizes)
    y = _apply_convolution(transposed_convolution, x, w, adjoint_specs, groups, shape)
    return _add_bias(y, bias, rank)


conv1d, conv2d, conv3d = make_rank_variants(apply_conv_nd, "conv{}d")
conv_transpose1d, conv_transpose2d, conv_transpose3d = make_rank_variants(
    apply_conv_transpose_nd, "conv_transpose{}d"
)


def unfold(
    input: Operand, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """Extract the sliding windows of an image as columns (im2col).

    Args:
        input: Shape `(N, C, H, W)` or `(C, H, W)`.
        kernel_size: The window size, as one integer or one per spatial dimension.
        dilation: The spacing between kernel elements.
        padding: The padding added to both sides of each spatial dimension.
        stride: The distance between consecutive windows.

    Returns:
        A tensor of shape `(N, C * prod(kernel_size), L)` for `L` windows, without `N` for an
        unbatched input.

    Raises:
        ShapeError: If `input` is not 3-D or 4-D, or the kernel exceeds the padded input.
    """
    x = convert_operand(input)
    check_spatial_input("unfold", x, 2)
    window_specs = make_window_specs(2, kernel_size, stride, padding, dilation)
    row_count, column_count = map(WindowSpec.count_windows, window_specs, x._shape[-2:])
    columns: Tensor = im2col(TensorNamespace(x.backend), x, window_specs, x.ndim - 2)
    *batch, channel_count, _, _, height, width = columns._shape
    permuted = columns.movedim((-4, -3), (-2, -1)).clone()
    return permuted.reshape(*batch, channel_count * height * width, row_count * column_count)


def fold(
    input: Operand,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """Sum columns into their windows of an image (col2im), the adjoint of `unfold`.

    Args:
        input: Shape `(N, C * prod(kernel_size), L)` for `L` windows; `N` is optional.
        output_size: The height and width of the image.
        kernel_size: The window size, as one integer or one per spatial dimension.
        dilation: The spacing between kernel elements.
        padding: The padding added to both sides of each spatial dimension.
        stride: The distance between consecutive windows.

    Returns:
        A tensor of shape `(N, C, *output_size)`, without `N` for an unbatched input.

    Raises:
        ShapeError: If the shape of `input` does not match the windows.
    """
    x, window_specs = (
        convert_operand(input),
        make_window_specs(2, kernel_size, stride, padding, dilation),
    )
    sizes, kernel = (
        expand_to_rank("output_size", output_size, 2, 1),
        [spec.size for spec in window_specs],
    )
    window_counts = [
        spec.count_windows(size) for spec, size in zip(window_specs, sizes, strict=True)
    ]
    kernel_numel, window_count = math.prod(kernel), math.prod(window_counts)
    if x.ndim not in (2, 3) or x._shape[-2] % kernel_numel or x._shape[-1] != window_count:
        raise ShapeError(
            f"fold needs an input of shape (N, C * {kernel_numel}, {window_count}), got {x._shape}"
        )
    permuted = x.reshape(*x._shape[:-2], x._shape[-2] // kernel_numel, *kernel, *window_counts)
    columns = permuted.movedim((-2, -1), (-4, -3))
    image: Tensor = col2im(TensorNamespace(x.backend), columns, window_specs, x.ndim - 1, sizes)
    return image.contiguous()
