"""Losses for regression and classification."""

from __future__ import annotations

import math

from anygrad.backend import Array, Namespace
from anygrad.backend.dtypes import Kind
from anygrad.core.errors import ShapeError
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor
from anygrad.nn.functional.activations import compute_sigmoid, logsigmoid
from anygrad.nn.functional.label_ops import (
    cross_entropy_op,
    label_mask_op,
    label_mean_op,
    mean_row_weight_op,
    nll_op,
)
from anygrad.ops.autocast_policy import run_in_float32
from anygrad.ops.convert import (
    Operand,
    are_same_float_type,
    cast_tensor,
    convert_operand,
    convert_operands,
    promote_to_tensors,
    upcast_half,
)
from anygrad.ops.indexing import check_condition, take

__all__ = [
    "mse_loss", "l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits", "nll_loss",
    "cross_entropy", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss",
    "gaussian_nll_loss",
]  # fmt: skip


def apply_reduction(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if reduction == "mean":
        return losses.mean()
    return losses.sum() if reduction == "sum" else losses


def prepare_loss_operands(name: str, input: Operand, target: Operand) -> list[Tensor]:
    """Return the operands of an elementwise loss, promoted to one floating-point dtype.

    Unequal shapes are rejected: broadcasting `(N, 1)` with `(N,)` would compare all pairs of rows.
    """
    x, y = promote_to_tensors(name, input, target, min_kind=Kind.FLOAT)
    if y._shape not in (x._shape, ()):
        raise ShapeError(
            f"{name} got an input of shape {x._shape} and a target of shape {y._shape}; "
            "make them equal, with target.reshape(input.shape) for example"
        )
    return [x, y]


def _broadcast_weight(weight: Operand, like: Tensor) -> Tensor:
    """Return `weight` expanded to the shape of `like`."""
    weights = convert_operand(weight, like).to(like.dtype)
    try:
        return weights.expand(like.shape)
    except ShapeError:
        raise ShapeError(
            f"weights of shape {weights._shape} do not broadcast to the input shape "
            f"{like._shape}; for one weight per row, use weight.unsqueeze(1)"
        ) from None


def _apply_weight(losses: Tensor, weight: Operand) -> Tensor:
    return losses if weight is None else losses * _broadcast_weight(weight, losses)


def _apply_weighted_reduction(losses: Tensor, weight: Operand, reduction: str) -> Tensor:
    """Weight and reduce `losses`. The mean divides by the total weight instead of the count."""
    result = apply_reduction(_apply_weight(losses, weight), reduction)
    is_weighted_mean = weight is not None and reduction == "mean"
    return result / _broadcast_weight(weight, losses).mean() if is_weighted_mean else result


def _compute_mean_squared_error(xp: Namespace, x: Array, y: Array, count: float) -> Array:
    error = x - y
    return xp.sum(error * error, axis=tuple(range(x.ndim)), keepdims=False) / count


# One op instead of three, whose dispatch overhead would equal the cost of a small model.
_mean_squared_error = Op(
    "mse_loss",
    _compute_mean_squared_error,
    lambda xp, grad, x, y, count: xp.chain(grad * (2.0 / count), x - y),
    lambda xp, grad, x, y, count: xp.chain(grad * (2.0 / count), y - x),
)


@run_in_float32
def mse_loss(
    input: Operand, target: Operand, *, reduction: str = "mean", weight: Operand = None
) -> Tensor:
    """Compute the squared error `(input - target) ** 2`.

    Args:
        input: The predictions.
        target: The targets, with the shape of `input`, or a scalar.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
        weight: Elementwise weights; the mean then divides by their sum.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ShapeError: If the shapes are incompatible.
    """
    is_unweighted_mean = (
        reduction == "mean" and weight is None and are_same_float_type(input, target)
    )
    if is_unweighted_mean and input._shape == target._shape and (count := math.prod(input._shape)):
        return _mean_squared_error(input, target, float(count))
    x, y = prepare_loss_operands("mse_loss", input, target)
    return _apply_weighted_reduction((x - y).square(), weight, reduction)


@run_in_float32
def l1_loss(
    input: Operand, target: Operand, *, reduction: str = "mean", weight: Operand = None
) -> Tensor:
    """Compute the absolute error `abs(input - target)`.

    Args:
        input: The predictions.
        target: The targets, with the shape of `input`, or a scalar.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
        weight: Elementwise weights; the mean then divides by their sum.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ShapeError: If the shapes are incompatible.
    """
    x, y = prepare_loss_operands("l1_loss", input, target)
    return _apply_weighted_reduction((x - y).abs(), weight, reduction)


def _compute_huber_loss(error: Tensor, delta: float) -> Tensor:
    clamped = error.clamp(-delta, delta)
    return clamped * (error - clamped * 0.5)


@run_in_float32
def huber_loss(
    input: Operand,
    target: Operand,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Operand = None,
) -> Tensor:
    """Compute half the squared error up to an error of `delta`, and a linear loss beyond it.

    Args:
        input: The predictions.
        target: The targets, with the shape of `input`, or a scalar.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
        delta: The error at which the loss becomes linear.
        weight: Elementwise weights that broadcast to the shape of `input`.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ValueError: If `delta` is not positive.
        ShapeError: If the shapes are incompatible.
    """
    if delta <= 0:
        raise ValueError(f"delta must be positive, got {delta}")
    x, y = prepare_loss_operands("huber_loss", input, target)
    return apply_reduction(_apply_weight(_compute_huber_loss(x - y, delta), weight), reduction)


@run_in_float32
def smooth_l1_loss(
    input: Operand, target: Operand, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """Compute the Huber loss with `delta=beta`, divided by `beta`.

    Args:
        input: The predictions.
        target: The targets, with the shape of `input`, or a scalar.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
        beta: The error at which the loss becomes linear; 0 gives the L1 loss.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ValueError: If `beta` is negative.
        ShapeError: If the shapes are incompatible.
    """
    if beta < 0:
        raise ValueError(f"beta must be non-negative, got {beta}")
    x, y = prepare_loss_operands("smooth_l1_loss", input, target)
    return apply_reduction(
        _compute_huber_loss(x - y, beta) / beta if beta else (x - y).abs(), reduction
    )


@run_in_float32
def kl_div(
    input: Operand, target: Operand, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """Compute the Kullback-Leibler terms `target * (log(target) - input)`.

    Args:
        input: Log-probabilities.
        target: Probabilities with the shape of `input`.
        reduction: `"mean"`, `"sum"`, `"none"`, or `"batchmean"`, which gives the mean KL divergence
            per sample.
        log_target: Whether `target` contains log-probabilities.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ShapeError: If the shapes are incompatible.
    """
    log_q, y = prepare_loss_operands("kl_div", input, target)
    p, log_p = (y.exp(), y) if log_target else (y, y.log())
    log_ratio = log_p - log_q
    losses = p * log_ratio.where(
        (p != 0) | log_ratio.isfinite() | log_q.isnan(), 0.0
    )  # Define 0 * log(0) as 0.
    if reduction == "batchmean":
        mean = upcast_half(losses).sum() / (len(losses) if losses.ndim else 1)
        return mean.to(losses.dtype)
    return apply_reduction(losses, reduction)


@run_in_float32
def poisson_nll_loss(
    input: Operand,
    target: Operand,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    """Compute the negative log-likelihood of a Poisson distribution.

    Args:
        input: The predicted rates, or their logarithms.
        target: The targets, with the shape of `input`, or a scalar.
        log_input: Whether the predictions are log-rates.
        full: Whether to add Stirling's approximation of `log(target!)`.
        eps: The offset added to a rate before its logarithm is taken.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ShapeError: If the shapes are incompatible.
    """
    x, y = prepare_loss_operands("poisson_nll_loss", input, target)
    losses = x.exp() - y * x if log_input else x - y * (x + eps).log()
    if full:
        n = y.clamp_min(1)
        losses = losses + (n * n.log() - n + (n * math.tau).log() * 0.5).where(y > 1, 0.0)
    return apply_reduction(losses, reduction)


@run_in_float32
def gaussian_nll_loss(
    input: Operand,
    target: Operand,
    var: Operand,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Compute the negative log-likelihood of a normal distribution.

    Args:
        input: The predicted means.
        target: The targets, which broadcast to the shape of `input`.
        var: The predicted variances; the last dimension of `input` may be omitted.
        full: Whether to add the constant `log(2 * pi) / 2`.
        eps: The lower bound of the variance.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ValueError: If `var` has a negative element.
        ShapeError: If the shapes are incompatible.
    """
    x, y, variance = promote_to_tensors(
        "gaussian_nll_loss", input, target, var, min_kind=Kind.FLOAT
    )
    if variance.ndim and variance._shape == x._shape[:-1]:
        variance = variance.unsqueeze(-1)
    for name, other in (("target", y), ("var", variance)):
        sizes = zip(x._shape[::-1], other._shape[::-1], strict=False)
        if other.ndim > x.ndim or any(n not in (1, size) for size, n in sizes):
            raise ShapeError(
                f"gaussian_nll_loss got an input of shape {x._shape} and a {name} of shape "
                f"{other._shape}; make them equal, or use size 1 for a broadcast dimension"
            )
    check_condition(
        ~(variance < 0),
        ValueError(
            "gaussian_nll_loss got a negative var; apply softplus to var to make it positive"
        ),
    )
    # The clamp passes the gradient through, so that a variance below `eps` can increase.
    variance = variance.where(variance >= eps, variance - variance.detach() + eps)
    losses = (variance.log() + (x - y).square() / variance) * 0.5
    return apply_reduction(losses + math.log(math.tau) / 2 if full else losses, reduction)


def _compute_clamped_logs(xp: Namespace, p: Array) -> tuple[Array, Array]:
    """Return `log(p)` and `log(1 - p)`, clamped at -100 as in PyTorch to keep the loss finite."""
    return xp.maximum(xp.log(p), -100.0), xp.maximum(xp.log1p(-p), -100.0)


def _compute_bce(xp: Namespace, p: Array, y: Array) -> Array:
    log_p, log_one_minus_p = _compute_clamped_logs(xp, p)
    return (y - 1.0) * log_one_minus_p - y * log_p


def _compute_bce_target_grad(xp: Namespace, grad: Array, p: Array) -> Array:
    log_p, log_one_minus_p = _compute_clamped_logs(xp, p)
    return grad * (log_one_minus_p - log_p)


_bce = Op(
    "binary_cross_entropy",
    _compute_bce,
    lambda xp, grad, p, y: grad * (p - y) / xp.maximum(p * (1.0 - p), 1e-12),
    _compute_bce_target_grad,
)
_bce_with_logits = Op(
    "binary_cross_entropy_with_logits",
    # The large terms cancel first, which preserves the precision of a small loss.
    lambda xp, x, y: xp.maximum(x, 0.0) - x * y + xp.log1p(xp.exp(-xp.abs(x))),
    lambda xp, grad, x, y: grad * (compute_sigmoid(xp, x) - y),
    lambda xp, grad, x: -grad * x,
)


@run_in_float32
def binary_cross_entropy(
    input: Operand, target: Operand, weight: Operand = None, *, reduction: str = "mean"
) -> Tensor:
    """Compute `-(target * log(input) + (1 - target) * log(1 - input))`.

    Args:
        input: The predicted probabilities.
        target: The targets, with the shape of `input`, or a scalar.
        weight: Elementwise weights that broadcast to the shape of `input`.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ValueError: If `input` or `target` has an element outside `[0, 1]`.
        ShapeError: If the shapes are incompatible.
    """
    p, y = prepare_loss_operands("binary_cross_entropy", input, target)
    range_error = ValueError(
        "binary_cross_entropy requires inputs and targets between 0 and 1; for logits use "
        "binary_cross_entropy_with_logits"
    )
    check_condition((p >= 0) & (p <= 1) & (y >= 0) & (y <= 1), range_error)
    return apply_reduction(_apply_weight(_bce(p, y), weight), reduction)


@run_in_float32
def binary_cross_entropy_with_logits(
    input: Operand,
    target: Operand,
    weight: Operand = None,
    *,
    reduction: str = "mean",
    pos_weight: Operand = None,
) -> Tensor:
    """Compute `binary_cross_entropy` of `sigmoid(input)` without overflow.

    Args:
        input: The logits.
        target: The targets, with the shape of `input`, or a scalar.
        weight: Elementwise weights that broadcast to the shape of `input`.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
        pos_weight: Weights of the positive term, which broadcast to the shape of `input`.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ShapeError: If the shapes are incompatible.
    """
    x, y = prepare_loss_operands("binary_cross_entropy_with_logits", input, target)
    losses = _bce_with_logits(x, y)
    if pos_weight is not None:
        losses = losses - (_broadcast_weight(pos_weight, x) - 1) * y * logsigmoid(x)
    return apply_reduction(_apply_weight(losses, weight), reduction)


def _get_class_axis(name: str, x: Tensor) -> int:
    if not x.ndim or not x.is_floating_point():
        raise ShapeError(
            f"{name} requires a floating-point input of shape (N, C), got dtype {x.dtype} and "
            f"shape {x._shape}"
        )
    return min(x.ndim - 1, 1)


def _reshape_class_weights(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """Reshape the per-class `values` to broadcast against `x` along `axis`."""
    if values._shape != (x._shape[axis],):
        raise ShapeError(
            f"weight must have one element for each of {x._shape[axis]} classes, got shape "
            f"{values._shape}"
        )
    return values.reshape(len(values), *[1] * (x.ndim - axis - 1))


def apply_class_weights(values: Tensor, weight: Operand, axis: int) -> Tensor:
    if weight is None:
        return values
    return values * _reshape_class_weights(
        convert_operand(weight, values).to(values.dtype), values, axis
    )


def _validate_labels(name: str, x: Tensor, labels: Tensor, axis: int) -> Tensor:
    label_shape = x._shape[:axis] + x._shape[axis + 1 :]
    if labels._shape != label_shape:
        raise ShapeError(
            f"{name} got an input of shape {x._shape}, which requires integer labels of shape "
            f"{label_shape}, but target has shape {labels._shape}; reshape target, or pass "
            "one-hot rows as floats to cross_entropy"
        )
    if labels.dtype.kind is not Kind.INTEGER:
        raise TypeError(f"{name} needs integer class labels, got {labels.dtype}; use .long()")
    return labels.long()


def _compute_label_loss(
    name: str,
    x: Tensor,
    labels: Tensor,
    weight: Operand,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    """Return the loss of the logits `x`, or for `nll_loss` of the log-probabilities `x`."""
    axis, upcast = _get_class_axis(name, x), upcast_half(x)
    labels = _validate_labels(name, x, labels, axis)
    weights = None
    if weight is not None:
        weights = _reshape_class_weights(convert_operand(weight, x).to(upcast.dtype), x, axis)
    if name == "cross_entropy" and x.numel():
        losses = cross_entropy_op(upcast, weights, labels, axis, ignore_index, float(smoothing))[0]
    else:
        is_label = label_mask_op(
            labels, axis=axis, class_count=x._shape[axis], ignore_index=ignore_index
        )
        losses = nll_op(upcast if weights is None else upcast * weights, is_label, axis=axis)
    if reduction != "mean" or not labels.numel():
        return cast_tensor(apply_reduction(losses, reduction), x.dtype)
    if weights is None or not weights.numel():
        return cast_tensor(label_mean_op(losses, labels, ignore_index=ignore_index), x.dtype)
    # The ops above check the labels, but a compiled step may index with them first.
    indices = labels.clamp(0, len(weights) - 1).flatten()
    row_weights = take(weights.flatten(), indices, axis=0).reshape(labels._shape)
    mean_weight = mean_row_weight_op(
        row_weights.where(labels != ignore_index, 0.0), row_count=labels.numel()
    )
    return cast_tensor(losses.mean() / mean_weight, x.dtype)


@run_in_float32
def nll_loss(
    input: Operand,
    target: Operand,
    weight: Operand = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Compute the negative log-probability of each class label.

    Args:
        input: Log-probabilities of shape `(N, C, ...)` or `(C,)`.
        target: Integer labels, with the shape of `input` without `C`.
        weight: One weight per class; with labels, the mean divides by their total weight.
        ignore_index: A label that contributes no loss. If all labels are ignored, the mean is 0.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ShapeError: If the shapes are incompatible.
        TypeError: If the labels are not integers.
        IndexError: If a label is out of range.
    """
    log_p, labels = convert_operands(input, target)
    return _compute_label_loss("nll_loss", log_p, labels, weight, ignore_index, reduction)


@run_in_float32
def cross_entropy(
    input: Operand,
    target: Operand,
    weight: Operand = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute the cross-entropy between logits and class labels or probabilities.

    Args:
        input: Logits of shape `(N, C, ...)` or `(C,)`.
        target: Integer labels of shape `(N, ...)`, or probabilities with the shape of `input`.
        weight: One weight per class; with labels, the mean divides by their total weight.
        ignore_index: A label that contributes no loss. If all labels are ignored, the mean is 0.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
        label_smoothing: The weight of the uniform distribution that is mixed into `target`.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ValueError: If `label_smoothing` is outside `[0, 1]`, or a non-negative `ignore_index` is
            combined with probabilities.
        ShapeError: If the shapes are incompatible.
        TypeError: If the labels are not integers.
        IndexError: If a label is out of range.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    x, y = convert_operands(input, target)
    axis = _get_class_axis("cross_entropy", x)
    if y._shape != x._shape or not y.is_floating_point():
        return _compute_label_loss(
            "cross_entropy", x, y, weight, ignore_index, reduction, label_smoothing
        )
    if ignore_index >= 0:
        raise ValueError(
            f"ignore_index={ignore_index} requires class labels, but target contains "
            "probabilities; remove ignore_index"
        )
    if label_smoothing:
        y = y * (1 - label_smoothing) + label_smoothing / x._shape[axis]
    log_p = x.log_softmax(axis)
    # Define 0 * log(0) as 0, for classes with zero probability.
    terms = y * log_p.masked_fill((y == 0) & log_p.isinf(), 0.0)
    return apply_reduction(-apply_class_weights(terms, weight, axis).sum(axis), reduction)
