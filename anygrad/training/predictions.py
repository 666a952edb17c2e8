"""Converts a classifier's output and its target to predicted and actual classes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.ops import full_like
from anygrad.ops.indexing import check_condition
from anygrad.training.rng_state import RngState


class Predictions(NamedTuple):
    """`predicted` and `actual` have one shape: booleans per output, or else class indices.

    `valid_mask` is False at ignored labels, and None if no label can be ignored.
    """

    predicted: Tensor
    actual: Tensor
    is_multiclass: bool
    valid_mask: Tensor | None = None


@dataclass(frozen=True)
class OutputFormat:
    """What the loss function implies about the model's output.

    `threshold` is 0 for logits and 0.5 for probabilities. With `is_multilabel`, each output is a
    separate binary decision.
    """

    threshold: float
    is_multilabel: bool
    ignore_index: int | None

    def decode_predictions(self, metric_name: str, output: Tensor, target: Tensor) -> Predictions:
        if self.is_multilabel or output.ndim < 2 or output.shape[1] == 1:
            require_same_elements(metric_name, output, output, target)
            is_valid = (target >= 0) & (target <= 1)
            check_condition(
                is_valid, _make_target_error(metric_name, "binary targets between 0 and 1")
            )
            return Predictions(output > self.threshold, (target > 0.5).reshape(output.shape), False)
        predicted, class_count = output.argmax(1), output.shape[1]
        if target.shape == output.shape:
            expected = "one-hot rows or probabilities, or a binary cross-entropy loss"
            check_condition(
                _is_probability_distribution(target), _make_target_error(metric_name, expected)
            )
            return Predictions(predicted, target.float().argmax(1), True)
        require_same_elements(metric_name, output, predicted, target)
        labels = target.reshape(predicted.shape)
        actual = labels.long()
        is_valid = (actual >= 0) & (actual < class_count) & (actual == labels)
        valid_mask = None if self.ignore_index is None else actual != self.ignore_index
        check_condition(
            is_valid if valid_mask is None else is_valid | ~valid_mask,
            _make_target_error(metric_name, f"labels from 0 to {class_count - 1}"),
        )
        return Predictions(predicted, actual, True, valid_mask)


def infer_threshold(loss_fn: Callable[..., Any], output: Tensor, target: Tensor) -> float:
    """Return 0 if `loss_fn` takes logits, and 0.5 if it takes estimates of the target.

    For a target of 0, only a loss on logits is lower at an output of -1 than at 0.
    """
    at_zero, below_zero = (_probe_loss(loss_fn, output, target, value, 0) for value in (0, -1))
    if at_zero == below_zero or math.isnan(at_zero):
        is_in_unit_range = output.numel() == target.numel() and output.equal(output.clamp(0, 1))
        return 0.5 if is_in_unit_range else 0.0
    return 0.0 if below_zero < at_zero else 0.5


def is_multilabel_loss(loss_fn: Callable[..., Any], output: Tensor, target: Tensor) -> bool:
    """Return whether `target` is not one-hot, and `loss_fn` rewards raising all outputs at once."""
    if (
        output.shape != target.shape
        or output.ndim < 2
        or _is_probability_distribution(target).all()
    ):
        return False
    low, high = (_probe_loss(loss_fn, output, target, value, 1) for value in (0.25, 0.75))
    return high < low and not math.isclose(high, low, rel_tol=1e-2)


def _probe_loss(
    loss_fn: Callable[..., Any], output: Tensor, target: Tensor, output_value: float, label: int
) -> float:
    """Return the loss of a constant output and target, or NaN if `loss_fn` rejects them."""
    try:
        with RngState([]).preserve_state():
            return float(loss_fn(full_like(output, output_value), full_like(target, label)))
    except Exception:
        return math.nan


def _is_probability_distribution(target: Tensor) -> Tensor:
    return (target.float().sum(1) - 1).abs() < 0.01


def require_same_elements(metric_name: str, output: Tensor, values: Tensor, target: Tensor) -> None:
    if values.squeeze().shape != target.squeeze().shape:
        raise ShapeError(
            f"{metric_name} got an output of shape {tuple(output.shape)} and a target of shape "
            f"{tuple(target.shape)}; expected one target per prediction"
        )


def _make_target_error(metric_name: str, expected: str) -> ValueError:
    return ValueError(
        f"{metric_name} requires {expected}; for other targets, pass a metric function"
    )
