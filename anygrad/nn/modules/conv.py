"""Convolution modules. `nn.functional` defines the functions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygrad.backend import DeviceLike, DType, Shape
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.nn import functional as F
from anygrad.nn.functional.conv import apply_conv_nd, apply_conv_transpose_nd
from anygrad.nn.functional.im2col import expand_to_rank, make_window_specs
from anygrad.nn.functional.normalization import check_groups
from anygrad.nn.modules.layer import Layer
from anygrad.nn.modules.linear import reset_affine_parameters
from anygrad.nn.modules.module import Module
from anygrad.nn.parameter import Parameter
from anygrad.ops import zeros
from anygrad.ops.convert import Operand, convert_operand
from anygrad.ops.creation import Sizes

__all__ = [
    "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "Unfold",
    "Fold",
]  # fmt: skip

_PADDING_MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "replicate",
    "circular": "circular",
}
_REPR_DEFAULTS = {
    "padding": 0,
    "dilation": 1,
    "output_padding": 0,
    "groups": 1,
    "padding_mode": "zeros",
}


class _ConvNd(Module):
    _rank: int
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        check_groups(in_channels, groups)
        check_groups(out_channels, groups)
        if padding_mode not in _PADDING_MODES:
            raise ValueError(
                f"padding_mode must be one of {tuple(_PADDING_MODES)}, got {padding_mode!r}"
            )
        window_specs = make_window_specs(self._rank, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.dilation, before, _ = zip(*window_specs, strict=True)
        self.padding: Shape | str = padding if isinstance(padding, str) else before
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.padding_mode = padding_mode
        self.output_padding: Shape = (0,) * self._rank
        if self.transposed:
            channel_shape = (in_channels, out_channels // groups)
        else:
            channel_shape = (out_channels, in_channels // groups)
        weight = zeros(*channel_shape, *self.kernel_size, device=device, dtype=dtype)
        self.weight = Parameter(weight)
        self.bias = Parameter(weight.new_zeros(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sample the parameters uniformly within `1 / sqrt(fan_in)` of zero."""
        reset_affine_parameters(self.weight, self.bias, math.prod(self.weight.shape[1:]))

    def extra_repr(self) -> str:
        """Return the sizes and the non-default options, for `repr`."""
        non_default_options = [
            f", {name}={getattr(self, name)}"
            for name, default in _REPR_DEFAULTS.items()
            if getattr(self, name) not in (default, (default,) * self._rank)
        ]
        if self.bias is None:
            non_default_options.append(", bias=False")
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}{''.join(non_default_options)}"
        )


class _Conv(_ConvNd):
    """A convolution. `weight` is `(out_channels, in_channels / groups, *kernel_size)`."""

    def forward(self, input: Operand) -> Tensor:
        """Apply the convolution.

        Args:
            input: Shape `(N, in_channels, *sizes)` or `(in_channels, *sizes)`.

        Returns:
            A tensor with `out_channels` channels.

        Raises:
            ShapeError: If `input` has an incompatible shape.
        """
        geometry = (self.stride, self.padding, self.dilation, self.groups)
        mode = _PADDING_MODES[self.padding_mode]
        return apply_conv_nd(self._rank, input, self.weight, self.bias, *geometry, mode=mode)


class Conv1d(_Conv):
    """Compute a convolution (cross-correlation) over the spatial dimensions.

    The module form of `functional.conv1d`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows.
        padding: The padding on both sides of each spatial dimension, `"valid"`, or `"same"` (stride
            1 only).
        dilation: The spacing between kernel elements.
        groups: The number of independent channel groups.
        bias: Whether to add a learnable bias.
        padding_mode: `"zeros"`, or for a non-transposed convolution `"reflect"`, `"replicate"` or
            `"circular"`.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    _rank = 1


class Conv2d(_Conv):
    """Compute a convolution (cross-correlation) over the spatial dimensions.

    The module form of `functional.conv2d`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows.
        padding: The padding on both sides of each spatial dimension, `"valid"`, or `"same"` (stride
            1 only).
        dilation: The spacing between kernel elements.
        groups: The number of independent channel groups.
        bias: Whether to add a learnable bias.
        padding_mode: `"zeros"`, or for a non-transposed convolution `"reflect"`, `"replicate"` or
            `"circular"`.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    _rank = 2


class Conv3d(_Conv):
    """Compute a convolution (cross-correlation) over the spatial dimensions.

    The module form of `functional.conv3d`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows.
        padding: The padding on both sides of each spatial dimension, `"valid"`, or `"same"` (stride
            1 only).
        dilation: The spacing between kernel elements.
        groups: The number of independent channel groups.
        bias: Whether to add a learnable bias.
        padding_mode: `"zeros"`, or for a non-transposed convolution `"reflect"`, `"replicate"` or
            `"circular"`.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    _rank = 3


class _ConvTranspose(_ConvNd):
    """A transposed convolution. `weight`: `(in_channels, out_channels / groups, *kernel_size)`."""

    transposed = True
    padding: Shape

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        if padding_mode != "zeros" or isinstance(padding, str):
            raise ValueError(
                "a transposed convolution requires integer padding and padding_mode='zeros', got "
                f"padding={padding!r} and padding_mode={padding_mode!r}"
            )
        geometry = (kernel_size, stride, padding, dilation, groups)
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        self.output_padding = expand_to_rank("output_padding", output_padding, self._rank, 0)

    def forward(self, input: Operand, output_size: Sequence[int] | None = None) -> Tensor:
        """Apply the transposed convolution.

        Args:
            input: Shape `(N, in_channels, *sizes)` or `(in_channels, *sizes)`.
            output_size: The spatial sizes or the full shape of the output; overrides
                `output_padding`.

        Returns:
            A tensor with `out_channels` channels.

        Raises:
            ShapeError: If `input` has an incompatible shape, or `output_size` is out of range.
        """
        x = convert_operand(input, self.weight)
        output_padding = (
            self.output_padding
            if output_size is None
            else self._compute_output_padding(x, output_size)
        )
        geometry = (self.stride, self.padding, output_padding, self.groups, self.dilation)
        return apply_conv_transpose_nd(self._rank, x, self.weight, self.bias, *geometry)

    def _compute_output_padding(self, x: Tensor, output_size: Sequence[int]) -> Shape:
        rank = self._rank
        if len(output_size) not in (rank, x.ndim):
            raise ShapeError(f"output_size needs {rank} or {x.ndim} sizes, got {output_size}")
        window_specs = make_window_specs(
            rank, self.kernel_size, self.stride, self.padding, self.dilation
        )
        output_paddings = []
        for spec, input_size, size in zip(
            window_specs, x._shape[-rank:], output_size[-rank:], strict=True
        ):
            min_size = spec.compute_covered_length(input_size) - spec.before - spec.after
            if not min_size <= size < min_size + spec.stride:
                raise ShapeError(
                    f"output_size must be from {min_size} to {min_size + spec.stride - 1} for an "
                    f"input size of {input_size}, got {size}"
                )
            output_paddings.append(size - min_size)
        return tuple(output_paddings)


class ConvTranspose1d(_ConvTranspose):
    """Compute a transposed convolution, the adjoint of a convolution.

    The module form of `functional.conv_transpose1d`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows.
        padding: The amount cropped from both sides of each output dimension.
        output_padding: The size added to the end of each output dimension; it must be less than
            `stride` or `dilation`.
        groups: The number of independent channel groups.
        bias: Whether to add a learnable bias.
        dilation: The spacing between kernel elements.
        padding_mode: `"zeros"`, or for a non-transposed convolution `"reflect"`, `"replicate"` or
            `"circular"`.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """Compute a transposed convolution, the adjoint of a convolution.

    The module form of `functional.conv_transpose2d`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows.
        padding: The amount cropped from both sides of each output dimension.
        output_padding: The size added to the end of each output dimension; it must be less than
            `stride` or `dilation`.
        groups: The number of independent channel groups.
        bias: Whether to add a learnable bias.
        dilation: The spacing between kernel elements.
        padding_mode: `"zeros"`, or for a non-transposed convolution `"reflect"`, `"replicate"` or
            `"circular"`.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """Compute a transposed convolution, the adjoint of a convolution.

    The module form of `functional.conv_transpose3d`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows.
        padding: The amount cropped from both sides of each output dimension.
        output_padding: The size added to the end of each output dimension; it must be less than
            `stride` or `dilation`.
        groups: The number of independent channel groups.
        bias: Whether to add a learnable bias.
        dilation: The spacing between kernel elements.
        padding_mode: `"zeros"`, or for a non-transposed convolution `"reflect"`, `"replicate"` or
            `"circular"`.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    _rank = 3


class Unfold(Layer):
    """Extract the sliding windows of an image as columns (im2col).

    The module form of `functional.unfold`.

    Args:
        kernel_size: The window size, as one integer or one per spatial dimension.
        dilation: The spacing between kernel elements.
        padding: The padding added to both sides of each spatial dimension.
        stride: The distance between consecutive windows.
    """

    def __init__(
        self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        self.kernel_size, self.dilation = kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.unfold`.

        Args:
            input: Shape `(N, C, H, W)` or `(C, H, W)`.

        Returns:
            A tensor of shape `(N, C * prod(kernel_size), L)` for `L` windows, without `N` for an
            unbatched input.

        Raises:
            ShapeError: If `input` is not 3-D or 4-D, or the kernel exceeds the padded input.
        """
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Layer):
    """Sum columns into their windows of an image (col2im), the adjoint of `unfold`.

    The module form of `functional.fold`.

    Args:
        output_size: The height and width of the image.
        kernel_size: The window size, as one integer or one per spatial dimension.
        dilation: The spacing between kernel elements.
        padding: The padding added to both sides of each spatial dimension.
        stride: The distance between consecutive windows.
    """

    def __init__(
        self,
        output_size: Sizes,
        kernel_size: Sizes,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        stride: Sizes = 1,
    ) -> None:
        self.output_size, self.kernel_size, self.dilation = output_size, kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.fold`.

        Args:
            input: Shape `(N, C * prod(kernel_size), L)` for `L` windows; `N` is optional.

        Returns:
            A tensor of shape `(N, C, *output_size)`, without `N` for an unbatched input.

        Raises:
            ShapeError: If the shape of `input` does not match the windows.
        """
        geometry = (self.kernel_size, self.dilation, self.padding, self.stride)
        return F.fold(input, self.output_size, *geometry)
