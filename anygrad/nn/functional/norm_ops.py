"""The forward and backward functions that all normalization layers share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anygrad.backend import Array, Namespace, Shape
from anygrad.core.op import Op
from anygrad.nn.functional.composite_op import CompositeOp


class NormOptions(NamedTuple):
    """The statistics reduce `spatial_axes` and `feature_axes`.

    The weight and the bias are reshaped to `parameter_shape`, which broadcasts them along
    `spatial_axes` and `batch_axes`.
    """

    spatial_axes: Shape
    feature_axes: Shape
    batch_axes: Shape
    parameter_shape: Shape
    eps: float
    subtracts_mean: bool = True


def _sum_axes(xp: Namespace, x: Array, axes: Shape) -> Array:
    return xp.sum(x, axis=axes, keepdims=True) if axes else x


def _multiply_optional(x: Array, weight: Array | None) -> Array:
    return x if weight is None else x * weight


def _count_elements(x: Array, options: NormOptions) -> float:
    return float(math.prod([x.shape[i] for i in options.spatial_axes + options.feature_axes]))


def _compute_mean(xp: Namespace, x: Array, options: NormOptions) -> Array:
    total = _sum_axes(xp, _sum_axes(xp, x, options.spatial_axes), options.feature_axes)
    return total / _count_elements(x, options)


def _expand_groups(xp: Namespace, statistic: Array, x: Array, options: NormOptions) -> Array:
    """Repeat a statistic for each channel of its group, so that loops vectorize over channels."""
    if not (options.spatial_axes and options.feature_axes):
        return statistic
    shape = tuple([1 if i in options.spatial_axes else size for i, size in enumerate(x.shape)])
    return xp.broadcast_to(statistic, shape)


def _compute_norm(
    xp: Namespace, x: Array, weight: Array | None, bias: Array | None, options: NormOptions
) -> tuple[Array, ...]:
    """Return the output, the variance, the reciprocal standard deviation and, if used, the mean."""
    means = [_compute_mean(xp, x, options)] if options.subtracts_mean else []
    centered = x - _expand_groups(xp, means[0], x, options) if means else x
    variance = _compute_mean(xp, centered * centered, options)
    scale = 1.0 / xp.sqrt(variance + options.eps)
    output = centered * _multiply_optional(_expand_groups(xp, scale, x, options), weight)
    return output if bias is None else output + bias, variance, scale, *means


def _compute_norm_grads(
    xp: Namespace,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    options: NormOptions,
    indices: tuple[int, ...],
    grad: Array,
    variance: Array,
    scale: Array,
    mean: Array | None = None,
) -> tuple[Array, ...]:
    count, grads = _count_elements(x, options), []
    centered = x if mean is None else x - _expand_groups(xp, mean, x, options)
    # The gradients of the input and of the parameters share these two sums.
    grad_sum = _sum_axes(xp, grad, options.spatial_axes)
    product_sum = _sum_axes(xp, grad * centered, options.spatial_axes)
    if 0 in indices:
        if options.spatial_axes or weight is None:
            slope_terms = _multiply_optional(product_sum, weight)
        else:  # `product_sum` has the size of `x`, so a second use would make a compiler store it.
            slope_terms = grad * weight * centered
        slope = _sum_axes(xp, slope_terms, options.feature_axes)
        correction = centered * _expand_groups(xp, slope * (scale * scale / count), x, options)
        if mean is not None:
            offset = _sum_axes(xp, _multiply_optional(grad_sum, weight), options.feature_axes)
            correction = correction + _expand_groups(xp, offset / count, x, options)
        difference = _multiply_optional(grad, weight) - correction
        grads.append(difference * _expand_groups(xp, scale, x, options))
    if 1 in indices:
        grads.append(_sum_axes(xp, product_sum * scale, options.batch_axes))
    if 2 in indices:
        grads.append(_sum_axes(xp, grad_sum, options.batch_axes))
    return tuple(grads)


def _compute_affine(
    xp: Namespace, x: Array, mean: Array, gain: Array, bias: Array | None, options: NormOptions
) -> tuple[Array]:
    output = (x - mean) * gain
    return (output if bias is None else output + bias,)


def _compute_affine_grads(
    xp: Namespace,
    x: Array,
    mean: Array,
    gain: Array,
    bias: Array | None,
    options: NormOptions,
    indices: tuple[int, ...],
    grad: Array,
) -> tuple[Array, ...]:
    axes = options.batch_axes + options.spatial_axes
    grad_functions = (
        lambda: grad * gain,
        lambda: -_sum_axes(xp, grad, axes) * gain,
        lambda: _sum_axes(xp, grad * (x - mean), axes),
        lambda: _sum_axes(xp, grad, axes),
    )
    return tuple([grad_functions[index]() for index in indices])


def _run_fused(
    xp: Namespace,
    function: Callable[..., Any],
    x: Array,
    parameters: Sequence[Array | None],
    options: NormOptions,
    *args: Any,
) -> Any:
    reshaped = [v if v is None else xp.reshape(v, options.parameter_shape) for v in parameters]
    return xp.fuse_reductions(function, x, *reshaped, options, *args)


def _run_fused_backward(
    xp: Namespace, function: Callable[..., Any], operand_count: int, args: Sequence[Any]
) -> list[Array]:
    (x, *parameters), (options, indices, *rest) = args[:operand_count], args[operand_count:]
    grads = _run_fused(xp, function, x, parameters, options, indices, *rest)
    return [
        xp.reshape(grad, args[i].shape) if i else grad
        for i, grad in zip(indices, grads, strict=True)
    ]


def _run_norm(xp: Namespace, *args: Any) -> Any:
    return _run_fused(xp, _compute_norm, args[0], args[1:-1], args[-1])


def _run_norm_grads(xp: Namespace, *args: Any) -> Any:
    return _run_fused_backward(xp, _compute_norm_grads, 3, args)


def _run_affine(xp: Namespace, *args: Any) -> Any:
    return _run_fused(xp, _compute_affine, args[0], args[1:-1], args[-1])


def _run_affine_grads(xp: Namespace, *args: Any) -> Any:
    return _run_fused_backward(xp, _compute_affine_grads, 4, args)


def _compute_running_average(
    xp: Namespace, running: Array, statistic: Array, momentum: Array | float, correction: float
) -> Array:
    """`statistic` has one row for the batch, or one for each sample, whose mean is used."""
    row_count = statistic.shape[0]
    total = xp.reshape(_sum_axes(xp, statistic, (0,) if row_count > 1 else ()), running.shape)
    return running * (1.0 - momentum) + total * (momentum * (correction / row_count))


running_average_op = Op("running average", _compute_running_average)
NORM_OPS = {
    name: CompositeOp(name, _run_norm, _run_norm_grads)
    for name in ("batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm")
}
"""They normalize with the statistics of the input."""
AFFINE_OPS = {
    name: CompositeOp(name, _run_affine, _run_affine_grads)
    for name in ("batch_norm", "instance_norm")
}
"""They normalize with the running statistics."""
