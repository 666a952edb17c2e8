"""The ops of the losses that take integer class labels."""

from __future__ import annotations

from typing import Any

from anygrad.backend import Array, Namespace
from anygrad.core.op import Op
from anygrad.nn.functional.composite_op import CompositeOp
from anygrad.nn.functional.dense import make_label_bounds


def _insert_class_axis(xp: Namespace, x: Array, axis: int) -> Array:
    return xp.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _check_labels(
    xp: Namespace, labels: Array, axis: int, class_count: int, ignore_index: int
) -> Array:
    """Return `labels` with a class axis of size 1, and with -1 instead of `ignore_index`."""
    labels = _insert_class_axis(xp, labels, axis)
    is_valid = labels != ignore_index
    labels = xp.check(xp.where(is_valid, labels, 0), make_label_bounds(class_count))
    return xp.where(is_valid, labels, -1)


def _make_class_indices(xp: Namespace, class_count: int, axis: int, ndim: int) -> Array:
    return xp.reshape(xp.arange(class_count), (class_count,) + (1,) * (ndim - axis - 1))


def _compute_label_mask(
    xp: Namespace, labels: Array, *, axis: int, class_count: int, ignore_index: int
) -> Array:
    """Return a one-hot mask. Unlike a gather, it fuses with softmax and needs no scatter VJP."""
    labels = _check_labels(xp, labels, axis, class_count, ignore_index)
    return labels == _make_class_indices(xp, class_count, axis, labels.ndim)


def _compute_mean_row_weight(xp: Namespace, label_weights: Array, *, row_count: int) -> Array:
    """Return the mean weight per row, or 1 if all labels are ignored, so that the loss is 0."""
    total = xp.sum(label_weights, axis=tuple(range(label_weights.ndim)), keepdims=False)
    return xp.where(total != 0.0, total / float(row_count), 1.0)


def _count_valid_labels(xp: Namespace, labels: Array, dtype: Any, ignore_index: int) -> Array:
    is_valid = xp.astype(labels != ignore_index, dtype)
    return xp.maximum(xp.sum(is_valid, axis=tuple(range(labels.ndim)), keepdims=False), 1.0)


label_mean_op = Op(
    "nll_loss",
    lambda xp, losses, labels, *, ignore_index: (
        xp.sum(losses, axis=tuple(range(losses.ndim)), keepdims=False)
        / _count_valid_labels(xp, labels, losses.dtype, ignore_index)
    ),
    lambda xp, grad, labels, shape, ignore_index: xp.broadcast_to(
        grad / _count_valid_labels(xp, labels, grad.dtype, ignore_index), shape
    ),
)
label_mask_op = Op("class labels", _compute_label_mask)
nll_op = Op(
    "nll_loss",
    lambda xp, x, label_mask, *, axis: (
        -xp.sum(xp.mask(x, label_mask), axis=(axis,), keepdims=False)
    ),
    lambda xp, grad, label_mask, axis: xp.mask(_insert_class_axis(xp, -grad, axis), label_mask),
)
mean_row_weight_op = Op(
    "nll_loss",
    _compute_mean_row_weight,
    lambda xp, grad, shape, row_count: xp.broadcast_to(grad / float(row_count), shape),
)


def _multiply_by_targets(
    xp: Namespace, values: Array, is_label: Array, axis: int, smoothing: float
) -> Array:
    """Multiply by the smoothed one-hot targets. Without smoothing, `0 * inf` is 0."""
    selected = xp.mask(values, is_label)
    if not smoothing:
        return selected
    return selected * (1.0 - smoothing) + values * (smoothing / is_label.shape[axis])


def _compute_row_losses(
    xp: Namespace,
    x: Array,
    weight: Array | None,
    labels: Array,
    classes: Array,
    axis: int,
    smoothing: float,
) -> tuple[Array, ...]:
    """Return the losses, the shifted logits, their log-sums, and with `weight` the target sums."""
    shifted, is_label = x - xp.max(x, axis=(axis,), keepdims=True), labels == classes
    log_sum = xp.log(xp.sum(xp.exp(shifted), axis=(axis,), keepdims=True))
    terms = log_sum - shifted if weight is None else (log_sum - shifted) * weight
    losses, *target_sums = (
        xp.sum(
            _multiply_by_targets(xp, values, is_label, axis, smoothing), axis=(axis,), keepdims=True
        )
        for values in ([terms] if weight is None else [terms, weight])
    )
    return xp.mask(losses, labels >= 0) if smoothing else losses, shifted, log_sum, *target_sums


def _compute_row_loss_grads(
    xp: Namespace,
    shifted: Array,
    weight: Array | None,
    labels: Array,
    classes: Array,
    axis: int,
    smoothing: float,
    indices: tuple[int, ...],
    grad: Array,
    log_sum: Array,
    target_sum: Array | None = None,
) -> tuple[Array, ...]:
    grad, is_label = xp.mask(grad, labels >= 0), labels == classes
    log_p, grads = shifted - log_sum, []
    if 0 in indices:
        row_grad, class_grad = (
            (grad, grad) if weight is None else (grad * target_sum, grad * weight)
        )
        target_term = _multiply_by_targets(xp, class_grad, is_label, axis, smoothing)
        grads.append(xp.exp(log_p) * row_grad - target_term)
    if 1 in indices:
        terms = _multiply_by_targets(xp, grad * log_p, is_label, axis, smoothing)
        other_axes = tuple(i for i in range(shifted.ndim) if i != axis)
        grads.append(-(xp.sum(terms, axis=other_axes, keepdims=True) if other_axes else terms))
    return tuple(grads)


def _compute_cross_entropy(
    xp: Namespace,
    x: Array,
    weight: Array | None,
    labels: Array,
    axis: int,
    ignore_index: int,
    smoothing: float,
) -> tuple[Array, ...]:
    checked_labels = _check_labels(xp, labels, axis, x.shape[axis], ignore_index)
    classes = _make_class_indices(xp, x.shape[axis], axis, x.ndim)
    losses, shifted, *statistics = xp.fuse_reductions(
        _compute_row_losses, x, weight, checked_labels, classes, axis, smoothing
    )
    return xp.reshape(losses, labels.shape), shifted, checked_labels, *statistics


def _compute_cross_entropy_grads(
    xp: Namespace,
    x: Array,
    weight: Array | None,
    labels: Array,
    axis: int,
    ignore_index: int,
    smoothing: float,
    indices: tuple[int, ...],
    grad: Array,
    shifted: Array,
    checked_labels: Array,
    *statistics: Array,
) -> tuple[Array, ...]:
    classes = _make_class_indices(xp, x.shape[axis], axis, x.ndim)
    operands = (shifted, weight, checked_labels, classes, axis, smoothing)
    grad = _insert_class_axis(xp, grad, axis)
    return tuple(xp.fuse_reductions(_compute_row_loss_grads, *operands, indices, grad, *statistics))


cross_entropy_op = CompositeOp(
    "cross_entropy", _compute_cross_entropy, _compute_cross_entropy_grads, saves_input=False
)
