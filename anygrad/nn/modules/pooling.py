"""Pooling modules. `nn.functional` defines the functions."""

from __future__ import annotations

from anygrad.core.tensor import Tensor
from anygrad.nn.functional.pooling import (
    OutputSize,
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    max_pool,
)
from anygrad.nn.modules.layer import Layer
from anygrad.ops.convert import Operand
from anygrad.ops.creation import Sizes

__all__ = [
    "MaxPool1d", "MaxPool2d", "MaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d",
    "AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AdaptiveMaxPool3d", "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d", "AdaptiveAvgPool3d",
]  # fmt: skip


class _MaxPool(Layer):
    _rank: int

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Operand) -> Tensor:
        """Apply max pooling.

        Args:
            input: Shape `(N, C, *sizes)` or `(C, *sizes)`.

        Returns:
            The pooled tensor, or `(pooled, indices)` if `return_indices` is True.

        Raises:
            ShapeError: If `input` has an invalid shape.
            ValueError: If a size argument is invalid.
        """
        geometry = (self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
        return max_pool(self._rank, input, *geometry, self.return_indices)


class MaxPool1d(_MaxPool):
    """Compute the maximum of each window.

    The module form of `functional.max_pool1d`.

    Args:
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows; None selects `kernel_size`.
        padding: The padding on both sides, at most half of `kernel_size`.
        dilation: The spacing between kernel elements.
        return_indices: Whether to also return the index of each maximum in the flattened channel.
        ceil_mode: Whether to include a last window that extends past the padded input.
    """

    _rank = 1


class MaxPool2d(_MaxPool):
    """Compute the maximum of each window.

    The module form of `functional.max_pool2d`.

    Args:
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows; None selects `kernel_size`.
        padding: The padding on both sides, at most half of `kernel_size`.
        dilation: The spacing between kernel elements.
        return_indices: Whether to also return the index of each maximum in the flattened channel.
        ceil_mode: Whether to include a last window that extends past the padded input.
    """

    _rank = 2


class MaxPool3d(_MaxPool):
    """Compute the maximum of each window.

    The module form of `functional.max_pool3d`.

    Args:
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows; None selects `kernel_size`.
        padding: The padding on both sides, at most half of `kernel_size`.
        dilation: The spacing between kernel elements.
        return_indices: Whether to also return the index of each maximum in the flattened channel.
        ceil_mode: Whether to include a last window that extends past the padded input.
    """

    _rank = 3


class _AvgPool(Layer):
    _rank: int

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Operand) -> Tensor:
        """Apply average pooling.

        Args:
            input: Shape `(N, C, *sizes)` or `(C, *sizes)`.

        Returns:
            The pooled tensor.

        Raises:
            TypeError: If `input` is not floating-point.
            ShapeError: If `input` has an invalid shape.
            ValueError: If a size argument is invalid.
        """
        geometry = (self.kernel_size, self.stride, self.padding, self.ceil_mode)
        return avg_pool(self._rank, input, *geometry, self.count_include_pad, self.divisor_override)


class AvgPool1d(_AvgPool):
    """Compute the mean of each window.

    The module form of `functional.avg_pool1d`.

    Args:
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows; None selects `kernel_size`.
        padding: The padding on both sides, at most half of `kernel_size`.
        ceil_mode: Whether to include a last window that extends past the padded input.
        count_include_pad: Whether padded elements count toward the divisor.
        divisor_override: A non-zero divisor to use instead of the element count.
    """

    _rank = 1


class AvgPool2d(_AvgPool):
    """Compute the mean of each window.

    The module form of `functional.avg_pool2d`.

    Args:
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows; None selects `kernel_size`.
        padding: The padding on both sides, at most half of `kernel_size`.
        ceil_mode: Whether to include a last window that extends past the padded input.
        count_include_pad: Whether padded elements count toward the divisor.
        divisor_override: A non-zero divisor to use instead of the element count.
    """

    _rank = 2


class AvgPool3d(_AvgPool):
    """Compute the mean of each window.

    The module form of `functional.avg_pool3d`.

    Args:
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows; None selects `kernel_size`.
        padding: The padding on both sides, at most half of `kernel_size`.
        ceil_mode: Whether to include a last window that extends past the padded input.
        count_include_pad: Whether padded elements count toward the divisor.
        divisor_override: A non-zero divisor to use instead of the element count.
    """

    _rank = 3


class _AdaptiveMaxPool(Layer):
    _rank: int

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Operand) -> Tensor:
        """Apply max pooling.

        Args:
            input: Shape `(N, C, *sizes)` or `(C, *sizes)`.

        Returns:
            The pooled tensor, or `(pooled, indices)` if `return_indices` is True.

        Raises:
            ShapeError: If `input` has an invalid shape.
            ValueError: If a size argument is invalid.
        """
        return adaptive_max_pool(self._rank, input, self.output_size, self.return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Compute the maximum of each window, with windows that produce `output_size`.

    The module form of `functional.adaptive_max_pool1d`.

    Args:
        output_size: The output size, as one integer or one per spatial dimension; None keeps the
            input size.
        return_indices: Whether to also return the index of each maximum in the flattened channel.
    """

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Compute the maximum of each window, with windows that produce `output_size`.

    The module form of `functional.adaptive_max_pool2d`.

    Args:
        output_size: The output size, as one integer or one per spatial dimension; None keeps the
            input size.
        return_indices: Whether to also return the index of each maximum in the flattened channel.
    """

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Compute the maximum of each window, with windows that produce `output_size`.

    The module form of `functional.adaptive_max_pool3d`.

    Args:
        output_size: The output size, as one integer or one per spatial dimension; None keeps the
            input size.
        return_indices: Whether to also return the index of each maximum in the flattened channel.
    """

    _rank = 3


class _AdaptiveAvgPool(Layer):
    _rank: int

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, input: Operand) -> Tensor:
        """Apply average pooling.

        Args:
            input: Shape `(N, C, *sizes)` or `(C, *sizes)`.

        Returns:
            The pooled tensor.

        Raises:
            TypeError: If `input` is not floating-point.
            ShapeError: If `input` has an invalid shape.
            ValueError: If a size argument is invalid.
        """
        return adaptive_avg_pool(self._rank, input, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Compute the mean of each window, with windows that produce `output_size`.

    The module form of `functional.adaptive_avg_pool1d`.

    Args:
        output_size: The output size, as one integer or one per spatial dimension; None keeps the
            input size.
    """

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Compute the mean of each window, with windows that produce `output_size`.

    The module form of `functional.adaptive_avg_pool2d`.

    Args:
        output_size: The output size, as one integer or one per spatial dimension; None keeps the
            input size.
    """

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Compute the mean of each window, with windows that produce `output_size`.

    The module form of `functional.adaptive_avg_pool3d`.

    Args:
        output_size: The output size, as one integer or one per spatial dimension; None keeps the
            input size.
    """

    _rank = 3
