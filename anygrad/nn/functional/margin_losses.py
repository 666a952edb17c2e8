"""Margin-based losses on scores and distances."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from anygrad import ops
from anygrad.backend import Bounds
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.nn.functional.activations import logsigmoid
from anygrad.nn.functional.dense import one_hot
from anygrad.nn.functional.distances import pairwise_distance
from anygrad.nn.functional.losses import (
    apply_class_weights,
    apply_reduction,
    binary_cross_entropy_with_logits,
    prepare_loss_operands,
)
from anygrad.ops.autocast_policy import run_in_float32
from anygrad.ops.convert import Operand, convert_operand, convert_operands
from anygrad.ops.indexing import check_integer_bounds

__all__ = [
    "soft_margin_loss", "multilabel_soft_margin_loss", "hinge_embedding_loss",
    "margin_ranking_loss", "cosine_embedding_loss", "triplet_margin_loss",
    "triplet_margin_with_distance_loss", "multi_margin_loss", "multilabel_margin_loss",
]  # fmt: skip


@run_in_float32
def soft_margin_loss(input: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """Compute the logistic loss `log(1 + exp(-target * input))`.

    Args:
        input: The input tensor.
        target: Labels of 1 or -1, one per loss element.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ShapeError: If the shapes are incompatible.
    """
    x, y = prepare_loss_operands("soft_margin_loss", input, target)
    return apply_reduction(-logsigmoid(x * y), reduction)


@run_in_float32
def multilabel_soft_margin_loss(
    input: Operand, target: Operand, weight: Operand = None, *, reduction: str = "mean"
) -> Tensor:
    """Compute binary cross-entropy on logits, averaged over the classes of each row.

    Args:
        input: Logits of shape `(N, C)`.
        target: Targets in `[0, 1]` with the shape of `input`.
        weight: Weights that broadcast to the shape of `input`.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ShapeError: If the shapes are incompatible.
    """
    x, y = prepare_loss_operands("multilabel_soft_margin_loss", input, target)
    losses = binary_cross_entropy_with_logits(x, y, weight, reduction="none")
    return apply_reduction(losses.mean(-1), reduction)


@run_in_float32
def hinge_embedding_loss(
    input: Operand, target: Operand, margin: float = 1.0, *, reduction: str = "mean"
) -> Tensor:
    """Compute `input` where `target` is 1, and `max(0, margin - input)` where it is -1.

    Args:
        input: The input tensor.
        target: Labels of 1 or -1, one per loss element.
        margin: The margin of the hinge.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ShapeError: If the shapes are incompatible.
    """
    x, y = prepare_loss_operands("hinge_embedding_loss", input, target)
    return apply_reduction(
        x.where(y != -1, 0.0) + (margin - x).clamp_min(0).where(y != 1, 0.0), reduction
    )


@run_in_float32
def margin_ranking_loss(
    input1: Operand, input2: Operand, target: Operand, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """Compute `max(0, margin - target * (input1 - input2))`.

    Args:
        input1: The first input.
        input2: The second input, with the shape of `input1`.
        target: Labels of 1 or -1, one per loss element.
        margin: The margin of the hinge.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ShapeError: If the shapes are incompatible.
    """
    a, b = prepare_loss_operands("margin_ranking_loss", input1, input2)
    difference, y = prepare_loss_operands("margin_ranking_loss", a - b, target)
    return apply_reduction((margin - y * difference).clamp_min(0), reduction)


@run_in_float32
def cosine_embedding_loss(
    input1: Operand, input2: Operand, target: Operand, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """Compute `1 - cosine` where `target` is 1, and `max(0, cosine - margin)` where it is -1.

    Args:
        input1: Vectors of shape `(N, D)` or `(D,)`.
        input2: The second input, with the shape of `input1`.
        target: Labels of 1 or -1, one per loss element.
        margin: The margin of the hinge.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ShapeError: If the shapes are incompatible.
    """
    a, b = convert_operands(input1, input2)
    squared_norm_product = (a.square().sum(-1) + 1e-12) * (b.square().sum(-1) + 1e-12)
    cosine, y = (a * b).sum(-1) / squared_norm_product.sqrt(), convert_operand(target, a)
    cosine, y = prepare_loss_operands(
        "cosine_embedding_loss", cosine, y.reshape(()) if y._shape == (1,) else y
    )
    losses = (1 - cosine).where(y == 1, 0.0) + (cosine - margin).clamp_min(0).where(y == -1, 0.0)
    return apply_reduction(losses, reduction)


def triplet_margin_with_distance_loss(
    anchor: Operand,
    positive: Operand,
    negative: Operand,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """Compute `max(0, margin + d(anchor, positive) - d(anchor, negative))`.

    Args:
        anchor: The anchor samples.
        positive: The samples that should be close to `anchor`.
        negative: The samples that should be far from `anchor`.
        distance_function: The distance `d`; None selects `pairwise_distance`.
        margin: The margin of the hinge.
        swap: Whether to use `d(positive, negative)` where it is less than `d(anchor, negative)`.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ValueError: If `margin` is not positive.
        ShapeError: If the inputs differ in their number of dimensions.
    """
    if margin <= 0:
        raise ValueError(f"margin must be positive, got {margin}")
    a, p, n = convert_operands(anchor, positive, negative)
    if not a.ndim == p.ndim == n.ndim:
        raise ShapeError(
            "anchor, positive and negative must have the same number of dimensions, got shapes "
            f"{a._shape}, {p._shape} and {n._shape}"
        )
    distance = pairwise_distance if distance_function is None else distance_function
    negative_distance = ops.minimum(distance(a, n), distance(p, n)) if swap else distance(a, n)
    return apply_reduction((margin + distance(a, p) - negative_distance).clamp_min(0), reduction)


@run_in_float32
def triplet_margin_loss(
    anchor: Operand,
    positive: Operand,
    negative: Operand,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """Compute `max(0, margin + d(anchor, positive) - d(anchor, negative))` for a `p`-norm `d`.

    Args:
        anchor: The anchor samples.
        positive: The samples that should be close to `anchor`.
        negative: The samples that should be far from `anchor`.
        margin: The margin of the hinge.
        p: The order of the norm.
        eps: The offset added to each difference.
        swap: Whether to use `d(positive, negative)` where it is less than `d(anchor, negative)`.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ValueError: If `margin` is not positive.
        ShapeError: If the inputs differ in their number of dimensions.
    """
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=partial(pairwise_distance, p=p, eps=eps),
        margin=margin,
        swap=swap,
        reduction=reduction,
    )


def _prepare_scores(name: str, input: Operand) -> Tensor:
    x = convert_operand(input)
    if x.ndim > 2 or not x.is_floating_point():
        raise ShapeError(
            f"{name} requires a floating-point input of shape (N, C), got dtype {x.dtype} and "
            f"shape {x._shape}"
        )
    return x if x.ndim else x.unsqueeze(0)


@run_in_float32
def multi_margin_loss(
    input: Operand,
    target: Operand,
    p: int = 1,
    margin: float = 1.0,
    weight: Operand = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """Compute the multi-class hinge loss.

    The loss of a row `x` is the sum of `max(0, margin - x[label] + x[i]) ** p` over `i != label`,
    divided by `C`.

    Args:
        input: Scores of shape `(N, C)` or `(C,)`.
        target: One integer label per row.
        p: The exponent, 1 or 2.
        margin: The margin of the hinge.
        weight: One weight per class.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        ValueError: If `p` is not 1 or 2.
        IndexError: If a label is out of range.
        ShapeError: If the shapes are incompatible.
    """
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, got {p}")
    x = _prepare_scores("multi_margin_loss", input)
    labels = convert_operand(target, x)
    if labels.ndim > 1 or labels.numel() != (len(x) if x.ndim == 2 else 1):
        raise ShapeError(
            f"target must have one label per row of the input of shape {x._shape}, got shape "
            f"{labels._shape}"
        )
    is_label = one_hot(labels, x._shape[-1]).bool()
    hinges = (margin - x.where(is_label, 0.0).sum(-1, True) + x).relu().masked_fill(is_label, 0.0)
    row_weights = apply_class_weights(is_label.to(x.dtype), weight, is_label.ndim - 1).sum(-1)
    return apply_reduction((hinges**p).mean(-1) * row_weights, reduction)


@run_in_float32
def multilabel_margin_loss(input: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """Compute the multi-class hinge loss for several labels per row.

    Args:
        input: Scores of shape `(N, C)` or `(C,)`.
        target: Integer labels with the shape of `input`; the first -1 terminates a row.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is `"none"`.

    Raises:
        IndexError: If a label is out of range.
        ShapeError: If the shapes are incompatible.
    """
    x = _prepare_scores("multilabel_margin_loss", input)
    labels, class_count = convert_operand(target, x), x._shape[-1]
    if (labels._shape or (1,)) != x._shape:
        raise ShapeError(f"target must have the input's shape {x._shape}, got {labels._shape}")
    message = f"class label {{}} is out of range: use 0 to {class_count - 1}, and -1 to end a row"
    labels = check_integer_bounds(labels.reshape(x._shape), Bounds(-1, class_count, message))
    classes = ops.arange(class_count, device=x.backend)
    valid_labels = labels.where(classes < classes.where(labels < 0, class_count).amin(-1, True), -1)
    label_counts = (valid_labels.unsqueeze(-1) == classes).sum(-2)
    pair_counts = label_counts.unsqueeze(-1) * (label_counts == 0).unsqueeze(-2)
    hinges = (1 - x.unsqueeze(-1) + x.unsqueeze(-2)).relu().where(pair_counts > 0, 0.0)
    return apply_reduction((hinges * pair_counts).sum((-2, -1)) / class_count, reduction)
