"""Normalization modules. `nn.functional` defines the functions."""

from __future__ import annotations

from anygrad.backend import DeviceLike, DType, dtypes
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.nn import functional as F
from anygrad.nn.functional.normalization import check_groups
from anygrad.nn.modules.layer import Layer
from anygrad.nn.parameter import Parameter
from anygrad.ops import ones, zeros
from anygrad.ops.convert import Operand, convert_operand, upcast_half
from anygrad.ops.creation import Sizes, parse_sizes

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "InstanceNorm1d", "InstanceNorm2d",
    "InstanceNorm3d", "LayerNorm", "GroupNorm", "RMSNorm", "LocalResponseNorm",
]  # fmt: skip


class _Norm(Layer):
    """A normalization followed by an optional learnable scale and shift."""

    def __init__(
        self, shape: Sizes, affine: bool, bias: bool, device: DeviceLike, dtype: DType | None
    ) -> None:
        self.weight = Parameter(ones(shape, device=device, dtype=dtype)) if affine else None
        self.bias = Parameter(zeros(shape, device=device, dtype=dtype)) if affine and bias else None

    def reset_parameters(self) -> None:
        """Set the scale to 1 and the shift to 0."""
        for parameter, initial_value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                parameter.assign(initial_value)


class LayerNorm(_Norm):
    """Normalize over the trailing dimensions to zero mean and unit variance.

    Args:
        normalized_shape: The sizes of the trailing dimensions to normalize over.
        eps: The offset added to the variance.
        elementwise_affine: Whether to apply a learnable elementwise affine transform.
        bias: Whether the affine transform includes a shift.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape = parse_sizes((normalized_shape,))
        self.eps, self.elementwise_affine = eps, elementwise_affine
        super().__init__(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.layer_norm`.

        Args:
            input: Shape `(..., *normalized_shape)`.

        Returns:
            A tensor with the shape of the input.
        """
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """Divide by the root mean square over the trailing dimensions.

    Args:
        normalized_shape: The sizes of the trailing dimensions to normalize over.
        eps: The offset added to the mean square; None selects the machine epsilon.
        elementwise_affine: Whether to apply a learnable elementwise scale.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape = parse_sizes((normalized_shape,))
        self.eps, self.elementwise_affine = eps, elementwise_affine
        super().__init__(self.normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, x: Operand) -> Tensor:
        """Apply `functional.rms_norm`.

        Args:
            x: Shape `(..., *normalized_shape)`.

        Returns:
            A tensor with the shape of the input.
        """
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    """Normalize each group of channels of each sample.

    Args:
        num_groups: The number of channel groups.
        num_channels: The number of channels.
        eps: The offset added to the variance.
        affine: Whether to apply a learnable scale and shift per channel.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
        bias: Whether the affine transform includes a shift.

    Raises:
        ShapeError: If `num_groups` does not divide `num_channels`.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        check_groups(num_channels, num_groups)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        super().__init__(num_channels, affine, bias, device, dtype)

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.group_norm`.

        Args:
            input: Shape `(N, num_channels, ...)`.

        Returns:
            A tensor with the shape of the input.
        """
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LocalResponseNorm(Layer):
    """Divide by `(k + alpha * m) ** beta`, where `m` is the mean square of adjacent channels.

    The module form of `functional.local_response_norm`.

    Args:
        size: The number of channels in each window.
        alpha: The scale of the mean square.
        beta: The exponent.
        k: The additive constant.
    """

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.size, self.alpha, self.beta = size, alpha, beta
        self.k = k

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.local_response_norm`.

        Args:
            input: Shape `(N, C, ...)`, with at least 3 dimensions.

        Returns:
            A tensor with the shape of `input`.

        Raises:
            ValueError: If `size` is not positive.
        """
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


class _RunningNorm(_Norm):
    """A per-channel normalization with optional running statistics for evaluation mode.

    The statistics stay float32 in a half-precision layer, where small updates would be lost to
    rounding and the variance could overflow.
    """

    _ndims: tuple[int, ...]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        super().__init__(num_features, affine, bias, device, dtype)
        for name, initial_value in (
            ("running_mean", upcast_half(zeros(num_features, device=device, dtype=dtype))),
            ("running_var", upcast_half(ones(num_features, device=device, dtype=dtype))),
            ("num_batches_tracked", zeros((), device=device, dtype=dtypes.int64)),
        ):
            self.register_buffer(name, initial_value if track_running_stats else None)

    def _get_buffer_dtype(self, name: str, dtype: DType) -> DType:
        is_statistic = name in ("running_mean", "running_var")
        return dtypes.float32 if dtype.is_half and is_statistic else dtype

    def reset_running_stats(self) -> None:
        """Set the running mean and the batch count to 0, and the running variance to 1."""
        for name, buffer in self.named_buffers(recurse=False):
            if name in ("running_mean", "running_var", "num_batches_tracked"):
                buffer.assign(1 if name == "running_var" else 0)

    def reset_parameters(self) -> None:
        """Reset the running statistics, the scale and the shift."""
        self.reset_running_stats()
        super().reset_parameters()

    def _validate_input(self, input: Operand) -> Tensor:
        x = convert_operand(input, self.weight)
        if x.ndim not in self._ndims:
            raise ShapeError(
                f"{type(self).__name__} needs an input with {' or '.join(map(str, self._ndims))} "
                f"dimensions, got shape {x._shape}"
            )
        return x


class _BatchNorm(_RunningNorm):
    """Normalize each channel over the batch. `momentum=None` weights all batches equally."""

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.batch_norm`.

        Args:
            input: Shape `(N, num_features, ...)`.

        Returns:
            A tensor with the shape of the input.

        Raises:
            ShapeError: If `input` has an incompatible shape.
        """
        x, mean, variance = self._validate_input(input), self.running_mean, self.running_var
        batch_count = (
            self.num_batches_tracked if self.training and self.track_running_stats else None
        )
        if self.training and not self.track_running_stats:
            mean = variance = None
        momentum: float | Tensor = self.momentum or 0.0
        if self.momentum is None and batch_count is not None:
            momentum = 1 / (batch_count + 1).double()
        use_batch_stats = self.training or mean is None
        result = F.batch_norm(
            x, mean, variance, self.weight, self.bias, use_batch_stats, momentum, self.eps
        )
        if batch_count is not None:
            batch_count.add_(1)
        return result


class BatchNorm1d(_BatchNorm):
    """Normalize each channel over the batch and the spatial dimensions.

    The module form of `functional.batch_norm`, for `(N, C)` or `(N, C, L)` inputs.

    Args:
        num_features: The number of channels.
        eps: The offset added to the variance.
        momentum: The weight of the new statistics in the running statistics. None selects a
            cumulative average in batch norm, and no update in instance norm.
        affine: Whether to apply a learnable scale and shift per channel.
        track_running_stats: Whether to keep running statistics, and use them in evaluation mode.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
        bias: Whether the affine transform includes a shift.
    """

    _ndims = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalize each channel over the batch and the spatial dimensions.

    The module form of `functional.batch_norm`, for images.

    Args:
        num_features: The number of channels.
        eps: The offset added to the variance.
        momentum: The weight of the new statistics in the running statistics. None selects a
            cumulative average in batch norm, and no update in instance norm.
        affine: Whether to apply a learnable scale and shift per channel.
        track_running_stats: Whether to keep running statistics, and use them in evaluation mode.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
        bias: Whether the affine transform includes a shift.
    """

    _ndims = (4,)


class BatchNorm3d(_BatchNorm):
    """Normalize each channel over the batch and the spatial dimensions.

    The module form of `functional.batch_norm`, for volumes.

    Args:
        num_features: The number of channels.
        eps: The offset added to the variance.
        momentum: The weight of the new statistics in the running statistics. None selects a
            cumulative average in batch norm, and no update in instance norm.
        affine: Whether to apply a learnable scale and shift per channel.
        track_running_stats: Whether to keep running statistics, and use them in evaluation mode.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
        bias: Whether the affine transform includes a shift.
    """

    _ndims = (5,)


class _InstanceNorm(_RunningNorm):
    """Normalize each channel of each sample."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.instance_norm`.

        Args:
            input: Shape `(N, num_features, *sizes)` or `(num_features, *sizes)`.

        Returns:
            A tensor with the shape of the input.

        Raises:
            ShapeError: If `input` has an incompatible shape.
        """
        x = self._validate_input(input)
        is_batched = x.ndim == self._ndims[1]
        result = F.instance_norm(
            x if is_batched else x.unsqueeze(0),
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or not self.track_running_stats,
            self.momentum or 0.0,
            self.eps,
        )
        return result if is_batched else result.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    """Normalize each channel of each sample over the spatial dimensions.

    The module form of `functional.instance_norm`, for sequences.

    Args:
        num_features: The number of channels.
        eps: The offset added to the variance.
        momentum: The weight of the new statistics in the running statistics. None selects a
            cumulative average in batch norm, and no update in instance norm.
        affine: Whether to apply a learnable scale and shift per channel.
        track_running_stats: Whether to keep running statistics, and use them in evaluation mode.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
        bias: Whether the affine transform includes a shift.
    """

    _ndims = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Normalize each channel of each sample over the spatial dimensions.

    The module form of `functional.instance_norm`, for images.

    Args:
        num_features: The number of channels.
        eps: The offset added to the variance.
        momentum: The weight of the new statistics in the running statistics. None selects a
            cumulative average in batch norm, and no update in instance norm.
        affine: Whether to apply a learnable scale and shift per channel.
        track_running_stats: Whether to keep running statistics, and use them in evaluation mode.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
        bias: Whether the affine transform includes a shift.
    """

    _ndims = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Normalize each channel of each sample over the spatial dimensions.

    The module form of `functional.instance_norm`, for volumes.

    Args:
        num_features: The number of channels.
        eps: The offset added to the variance.
        momentum: The weight of the new statistics in the running statistics. None selects a
            cumulative average in batch norm, and no update in instance norm.
        affine: Whether to apply a learnable scale and shift per channel.
        track_running_stats: Whether to keep running statistics, and use them in evaluation mode.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
        bias: Whether the affine transform includes a shift.
    """

    _ndims = (4, 5)
