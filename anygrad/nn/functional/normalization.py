"""Normalization functions, which differ in the axes that their statistics reduce over."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from anygrad.backend import Shape
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.nn.functional.im2col import WindowSpec, im2col
from anygrad.nn.functional.norm_ops import AFFINE_OPS, NORM_OPS, NormOptions, running_average_op
from anygrad.ops.autocast_policy import autocast_to_float32
from anygrad.ops.convert import Operand, cast_tensor, convert_operand, upcast_half
from anygrad.ops.creation import Sizes, parse_sizes
from anygrad.ops.mutation import convert_like
from anygrad.ops.tensor_namespace import TensorNamespace

__all__ = [
    "batch_norm", "instance_norm", "layer_norm", "group_norm", "rms_norm", "local_response_norm",
    "normalize",
]  # fmt: skip


def _require_float_input(name: str, input: Operand, min_ndim: int = 0) -> Tensor:
    x = convert_operand(input)
    if not x.is_floating_point():
        raise TypeError(f"{name} requires a floating-point input, got {x.dtype}; use .float()")
    if x.ndim < min_ndim:
        raise ShapeError(f"{name} needs at least {min_ndim} dimensions, got shape {x._shape}")
    return x


def _cast_parameter(parameter: Tensor | None, like: Tensor) -> Tensor | None:
    return None if parameter is None else cast_tensor(parameter, like.dtype)


def _apply_norm(
    name: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, options: NormOptions
) -> list[Tensor]:
    """Return the output, followed by the variance, its reciprocal square root and the mean."""
    upcast = upcast_half(x)
    output, *statistics = NORM_OPS[name](
        upcast, _cast_parameter(weight, upcast), _cast_parameter(bias, upcast), options
    )
    return [cast_tensor(output, x.dtype), *statistics]


def _convert_channel_vectors(name: str, x: Tensor, *vectors: Operand) -> list[Tensor | None]:
    """Return the per-channel `vectors` as 1-D tensors."""
    tensors = [None if vector is None else convert_operand(vector, x) for vector in vectors]
    for vector in tensors:
        if vector is not None and vector.numel() != x._shape[1]:
            raise ShapeError(
                f"{name} has parameters or statistics for {vector.numel()} channels, but "
                f"dimension 1 of the input shape {x._shape} has size {x._shape[1]}"
            )
    return [
        vector if vector is None or vector.ndim == 1 else vector.flatten() for vector in tensors
    ]


def _update_running_statistic(
    running: Tensor, statistic: Tensor, momentum: float | Tensor, correction: float
) -> None:
    previous = upcast_half(running)
    if type(momentum) is not float:
        momentum = convert_like(momentum, previous)
    statistic = cast_tensor(statistic, previous.dtype)
    running.assign(running_average_op(previous, statistic, momentum, correction))


def _normalize_channels(
    name: str,
    x: Tensor,
    batch_axes: Shape,
    vectors: Sequence[Operand],
    use_input_stats: bool,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """Normalize over `batch_axes` and the spatial axes, or with the running statistics."""
    running_mean, running_var, weight, bias = _convert_channel_vectors(name, x, *vectors)
    axes = (*batch_axes, *range(2, x.ndim))
    parameter_shape = (x._shape[1], *[1] * (x.ndim - 2))
    options = NormOptions(axes, (), () if batch_axes else (0,), parameter_shape, float(eps))
    if not use_input_stats:
        if running_mean is None or running_var is None:
            raise ValueError(
                f"{name} requires running_mean and running_var in evaluation mode, got None"
            )
        scale = (upcast_half(running_var) + eps).rsqrt()
        gain = scale if weight is None else scale * weight
        upcast = upcast_half(x)
        # The mean is copied, because a training call may update it before this backward pass.
        vectors = [_cast_parameter(v, upcast) for v in (running_mean.clone(), gain, bias)]
        return cast_tensor(AFFINE_OPS[name](upcast, *vectors, options)[0], x.dtype)
    count = math.prod(x._shape[axis] for axis in axes)
    if count == 1:
        advice = "pass drop_last=True to the DataLoader" if batch_axes else "use larger inputs"
        raise ValueError(
            f"{name} needs more than one value per channel in training mode, got an input of "
            f"shape {x._shape}; {advice}, or call .eval()"
        )
    result, variance, _, mean = _apply_norm(name, x, weight, bias, options)
    for running, statistic, correction in (
        (running_mean, mean, 1.0),
        (running_var, variance, count / (count - 1)),
    ):
        if running is not None and x.numel():
            _update_running_statistic(running, statistic, momentum, correction)
    return result


def batch_norm(
    input: Operand,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Operand = None,
    bias: Operand = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel over the batch and the spatial dimensions.

    Args:
        input: Shape `(N, C, ...)`.
        running_mean: The running mean per channel, or None; updated in place.
        running_var: The running variance per channel, or None; updated in place.
        weight: The scale per channel, or None.
        bias: The shift per channel, or None.
        training: Whether to use the batch statistics, and update the running statistics.
        momentum: The weight of the new statistics in the running statistics.
        eps: The offset added to the variance.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ValueError: If input statistics would cover one value per channel, or required running
            statistics are None.
        ShapeError: If a per-channel tensor does not have `C` elements.
        TypeError: If `input` is not floating-point.
    """
    x = convert_operand(input)
    if x._shape == (0,):  # PyTorch accepts `tensor([])` as an empty batch of any shape.
        return x.clone()
    x = _require_float_input("batch_norm", x, 2)
    vectors = (running_mean, running_var, weight, bias)
    return _normalize_channels("batch_norm", x, (0,), vectors, training, momentum, eps)


def instance_norm(
    input: Operand,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Operand = None,
    bias: Operand = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of each sample over the spatial dimensions.

    Args:
        input: Shape `(N, C, ...)`.
        running_mean: The running mean per channel, or None; updated in place.
        running_var: The running variance per channel, or None; updated in place.
        weight: The scale per channel, or None.
        bias: The shift per channel, or None.
        use_input_stats: Whether to use the input statistics, and update the running statistics.
        momentum: The weight of the new statistics in the running statistics.
        eps: The offset added to the variance.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ValueError: If input statistics would cover one value per channel, or required running
            statistics are None.
        ShapeError: If a per-channel tensor does not have `C` elements.
        TypeError: If `input` is not floating-point.
    """
    x = _require_float_input("instance_norm", input, 2)
    vectors = (running_mean, running_var, weight, bias)
    return _normalize_channels("instance_norm", x, (), vectors, use_input_stats, momentum, eps)


def group_norm(
    input: Operand, num_groups: int, weight: Operand = None, bias: Operand = None, eps: float = 1e-5
) -> Tensor:
    """Normalize each group of channels of each sample.

    Args:
        input: Shape `(N, C, ...)`.
        num_groups: The number of channel groups.
        weight: The scale per channel, or None.
        bias: The shift per channel, or None.
        eps: The offset added to the variance.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ShapeError: If `num_groups` does not divide `C`, or a parameter does not have `C` elements.
        TypeError: If `input` is not floating-point.
    """
    x = autocast_to_float32(_require_float_input("group_norm", input, 2))
    check_groups(x._shape[1], num_groups)
    group_shape = (num_groups, x._shape[1] // num_groups)
    scale, shift = _convert_channel_vectors("group_norm", x, weight, bias)
    parameter_shape = (*group_shape, *[1] * (x.ndim - 2))
    options = NormOptions(tuple(range(3, x.ndim + 1)), (2,), (0,), parameter_shape, float(eps))
    groups = x.unflatten(1, group_shape)
    return _apply_norm("group_norm", groups, scale, shift, options)[0].reshape(x._shape)


def check_groups(channel_count: int, group_count: int) -> None:
    if group_count < 1 or channel_count % group_count:
        raise ShapeError(f"cannot divide {channel_count} channels into {group_count} equal groups")


def _resolve_axes_and_parameters(
    name: str, x: Tensor, normalized_shape: Sizes, *parameters: Operand
) -> tuple[Shape, list[Tensor | None]]:
    shape = parse_sizes((normalized_shape,))
    if not shape or x._shape[-len(shape) :] != shape:
        raise ShapeError(f"{name} needs an input whose shape ends in {shape}, got {x._shape}")
    tensors = [
        None if parameter is None else convert_operand(parameter, x) for parameter in parameters
    ]
    for parameter in tensors:
        if parameter is not None and parameter._shape != shape:
            raise ShapeError(f"{name} needs parameters of shape {shape}, got {parameter._shape}")
    return tuple(range(x.ndim - len(shape), x.ndim)), tensors


def layer_norm(
    input: Operand,
    normalized_shape: Sizes,
    weight: Operand = None,
    bias: Operand = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize over the trailing dimensions to zero mean and unit variance.

    Args:
        input: The input tensor.
        normalized_shape: The sizes of the trailing dimensions to normalize over.
        weight: The scale, of shape `normalized_shape`, or None.
        bias: The shift, of shape `normalized_shape`, or None.
        eps: The offset added to the variance.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ShapeError: If `input` or a parameter does not match `normalized_shape`.
        TypeError: If `input` is not floating-point.
    """
    x = autocast_to_float32(_require_float_input("layer_norm", input))
    axes, (scale, shift) = _resolve_axes_and_parameters(
        "layer_norm", x, normalized_shape, weight, bias
    )
    options = NormOptions((), axes, tuple(range(axes[0])), x._shape[axes[0] :], float(eps))
    return _apply_norm("layer_norm", x, scale, shift, options)[0]


def rms_norm(
    input: Operand, normalized_shape: Sizes, weight: Operand = None, eps: float | None = None
) -> Tensor:
    """Divide by the root mean square over the trailing dimensions.

    Args:
        input: The input tensor.
        normalized_shape: The sizes of the trailing dimensions to normalize over.
        weight: The scale, of shape `normalized_shape`, or None.
        eps: The offset added to the mean square; None selects the machine epsilon of the compute
            dtype.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ShapeError: If `input` or a parameter does not match `normalized_shape`.
        TypeError: If `input` is not floating-point.
    """
    x = _require_float_input("rms_norm", input)
    axes, (scale,) = _resolve_axes_and_parameters("rms_norm", x, normalized_shape, weight)
    if eps is None:
        eps = float(np.finfo("float32" if x.dtype.is_half else x.dtype.name).eps)
    options = NormOptions(
        (), axes, tuple(range(axes[0])), x._shape[axes[0] :], float(eps), subtracts_mean=False
    )
    return _apply_norm("rms_norm", x, scale, None, options)[0]


def local_response_norm(
    input: Operand, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Divide by `(k + alpha * m) ** beta`, where `m` is the mean square of adjacent channels.

    Args:
        input: Shape `(N, C, ...)`, with at least 3 dimensions.
        size: The number of channels in each window.
        alpha: The scale of the mean square.
        beta: The exponent.
        k: The additive constant.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ValueError: If `size` is not positive.
    """
    x = _require_float_input("local_response_norm", input, 3)
    if size < 1:
        raise ValueError(f"size must be positive, got {size}")
    window_spec = WindowSpec(size, 1, 1, size // 2, (size - 1) // 2)
    squares = upcast_half(x).square().flatten(2)
    windows: Tensor = im2col(TensorNamespace(x.backend), squares, [window_spec], 1)
    mean_square = windows.mean(-1).reshape(x._shape)
    return cast_tensor(x / (mean_square * alpha + k) ** beta, x.dtype)


def normalize(input: Operand, p: float = 2.0, dim: Sizes = 1, eps: float = 1e-12) -> Tensor:
    """Scale the vectors along `dim` to unit `p`-norm.

    Args:
        input: The input tensor.
        p: The order of the norm.
        dim: The dimension or dimensions of each vector.
        eps: The lower bound of the norm.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        TypeError: If `input` is not floating-point.
    """
    x = _require_float_input("normalize", input)
    upcast = upcast_half(x)
    return cast_tensor(upcast / upcast.norm(p, dim, True).clamp_min(eps), x.dtype)
