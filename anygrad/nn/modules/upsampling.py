"""Resampling and padding modules. `nn.functional` defines the functions."""

from __future__ import annotations

from collections.abc import Sequence

from anygrad.core.tensor import Tensor
from anygrad.nn import functional as F
from anygrad.nn.modules.layer import Layer
from anygrad.ops.convert import Operand
from anygrad.ops.creation import Sizes, parse_sizes

__all__ = [
    "Upsample", "UpsamplingNearest2d", "UpsamplingBilinear2d", "PixelShuffle", "PixelUnshuffle",
    "ConstantPad1d", "ConstantPad2d", "ConstantPad3d", "ZeroPad1d", "ZeroPad2d", "ZeroPad3d",
    "ReflectionPad1d", "ReflectionPad2d", "ReflectionPad3d", "ReplicationPad1d", "ReplicationPad2d",
    "ReplicationPad3d", "CircularPad1d", "CircularPad2d", "CircularPad3d",
]  # fmt: skip


class Upsample(Layer):
    """Resample the spatial dimensions to `size`, or by `scale_factor`.

    The module form of `functional.interpolate`.

    Args:
        size: The output sizes.
        scale_factor: The ratio of output size to input size, as one number or one per dimension.
        mode: `"nearest"`, `"nearest-exact"`, `"area"`, `"linear"`, `"bilinear"`, `"bicubic"` or
            `"trilinear"`.
        align_corners: Whether the centers of the corner samples coincide; linear and cubic modes
            only.
        recompute_scale_factor: Whether to derive the scale from the rounded output sizes.
    """

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.interpolate`.

        Args:
            input: Shape `(N, C, *sizes)`, with 1 to 3 spatial dimensions.

        Returns:
            A new tensor of shape `(N, C, *output_sizes)`.

        Raises:
            ValueError: If the options are invalid or incompatible.
            ShapeError: If the number of spatial dimensions does not match `mode`.
            TypeError: If `mode` requires a floating-point input.
        """
        options = (self.mode, self.align_corners, self.recompute_scale_factor)
        return F.interpolate(input, self.size, self.scale_factor, *options)


class UpsamplingNearest2d(Upsample):
    """`Upsample` with `mode="nearest"`.

    Args:
        size: The output sizes.
        scale_factor: The ratio of output size to input size, as one number or one per dimension.
    """

    def __init__(
        self, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None
    ) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """`Upsample` with `mode="bilinear"` and `align_corners=True`.

    Args:
        size: The output sizes.
        scale_factor: The ratio of output size to input size, as one number or one per dimension.
    """

    def __init__(
        self, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None
    ) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)


class PixelShuffle(Layer):
    """Rearrange `(..., C * r * r, H, W)` to `(..., C, H * r, W * r)`.

    The module form of `functional.pixel_shuffle`.

    Args:
        upscale_factor: The factor `r`.
    """

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.pixel_shuffle`.

        Args:
            input: The input tensor.

        Returns:
            The rearranged copy.

        Raises:
            ShapeError: If the shape of `input` does not have this form.
        """
        return F.pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Layer):
    """Rearrange `(..., C, H * r, W * r)` to `(..., C * r * r, H, W)`.

    The module form of `functional.pixel_unshuffle`.

    Args:
        downscale_factor: The factor `r`.
    """

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = downscale_factor

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.pixel_unshuffle`.

        Args:
            input: The input tensor.

        Returns:
            The rearranged copy.

        Raises:
            ShapeError: If the shape of `input` does not have this form.
        """
        return F.pixel_unshuffle(input, self.downscale_factor)


class _Pad(Layer):
    """The base class of modules that pad the last `_rank` dimensions."""

    _rank: int
    _mode = "constant"
    value = 0.0

    def __init__(self, padding: Sizes) -> None:
        amounts = parse_sizes((padding,))
        self.padding = amounts * (2 * self._rank) if len(amounts) == 1 else amounts

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.pad`.

        Args:
            input: The input tensor.

        Returns:
            A new padded tensor.
        """
        return F.pad(input, self.padding, self._mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(_ConstantPad):
    """Pad the last dimension with a constant.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
        value: The fill value.
    """

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """Pad the last two dimensions with a constant.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
        value: The fill value.
    """

    _rank = 2


class ConstantPad3d(_ConstantPad):
    """Pad the last three dimensions with a constant.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
        value: The fill value.
    """

    _rank = 3


class ZeroPad1d(_Pad):
    """Pad the last dimension with zeros.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
    """

    _rank = 1


class ZeroPad2d(_Pad):
    """Pad the last two dimensions with zeros.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
    """

    _rank = 2


class ZeroPad3d(_Pad):
    """Pad the last three dimensions with zeros.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
    """

    _rank = 3


class ReflectionPad1d(_Pad):
    """Pad the last dimension by reflection.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
    """

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pad the last two dimensions by reflection.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
    """

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pad the last three dimensions by reflection.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
    """

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pad the last dimension by replicating the edge values.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
    """

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pad the last two dimensions by replicating the edge values.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
    """

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pad the last three dimensions by replicating the edge values.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
    """

    _rank, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pad the last dimension circularly.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
    """

    _rank, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pad the last two dimensions circularly.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
    """

    _rank, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pad the last three dimensions circularly.

    Args:
        padding: One amount for all sides, or `(before, after, ...)` starting at the last dimension.
    """

    _rank, _mode = 3, "circular"
