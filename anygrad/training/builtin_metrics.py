"""The metrics that are selected by name. Each equals scikit-learn's on all rows of an epoch.

`summarize_batch` runs inside the compiled step. The other methods run on the host, in float64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import dtypes
from anygrad.core.tensor import Tensor
from anygrad.ops import arange, cat, stack
from anygrad.ops.convert import upcast_half
from anygrad.training.predictions import OutputFormat, require_same_elements

Summary: TypeAlias = NDArray[np.float64]


class BuiltinMetric:
    """A metric selected by name. `mode` is `"min"` if lower is better, and `"max"` otherwise."""

    def __init__(self, name: str, mode: Literal["min", "max"]) -> None:
        self.__name__, self.mode = name, mode

    def __repr__(self) -> str:
        return self.__name__

    def summarize_batch(
        self, output: Tensor, target: Tensor, weights: Tensor | None, output_format: OutputFormat
    ) -> Any:
        raise NotImplementedError


class MeanMetric(BuiltinMetric):
    """A weighted mean over elements. Its summary is their sum and their total weight."""


class SummaryMetric(BuiltinMetric):
    """A function of one array, which is merged from the summaries of the batches."""

    def merge_summaries(self, summaries: Sequence[Summary]) -> Summary:
        return np.sum(summaries, axis=0)

    def compute_value(self, summary: Summary, output_format: OutputFormat) -> float:
        raise NotImplementedError


class Accuracy(MeanMetric):
    def summarize_batch(
        self, output: Tensor, target: Tensor, weights: Tensor | None, output_format: OutputFormat
    ) -> tuple[Tensor, Tensor]:
        predicted, actual, _, valid_mask = output_format.decode_predictions(
            self.__name__, output, target
        )
        element_weights = _expand_weights(actual, weights, valid_mask)
        return (element_weights * (predicted == actual)).sum(), element_weights.sum()


class MeanAbsoluteError(MeanMetric):
    def summarize_batch(
        self, output: Tensor, target: Tensor, weights: Tensor | None, output_format: OutputFormat
    ) -> tuple[Tensor, Tensor]:
        errors, _, element_weights = _compute_errors(self.__name__, output, target, weights)
        return (errors.abs() * element_weights).sum(), element_weights.sum()


class FScore(SummaryMetric):
    """True positives divided by a weighted mean of the predicted and the actual positives.

    A `recall_weight` of 0 gives the precision, 1 the recall, and 0.5 their harmonic mean, F1.
    """

    def __init__(self, name: str, recall_weight: float) -> None:
        super().__init__(name, "max")
        self._recall_weight = recall_weight

    def summarize_batch(
        self, output: Tensor, target: Tensor, weights: Tensor | None, output_format: OutputFormat
    ) -> Tensor:
        predictions = output_format.decode_predictions(self.__name__, output, target)
        predicted, actual, is_multiclass, valid_mask = predictions
        element_weights = _expand_weights(actual, weights, valid_mask)
        if is_multiclass:
            # Of two classes, class 1 is the positive one, and the only one that is scored.
            first_class = 1 if output.shape[1] == 2 else 0
            classes = arange(first_class, output.shape[1], device=output.backend)
            predicted, actual = (x.reshape(-1, 1) == classes for x in (predicted, actual))
            element_weights, is_present = element_weights.reshape(-1, 1), predicted | actual
            if valid_mask is not None:
                is_present = is_present & valid_mask.reshape(-1, 1)
        else:
            predicted, actual, element_weights = map(
                _move_columns_last, (predicted, actual, element_weights)
            )
            is_present = actual | ~actual
        counts = [(element_weights * x).sum(0) for x in (predicted & actual, predicted, actual)]
        return stack([*counts, is_present.double().sum(0)])

    def compute_value(self, summary: Summary, output_format: OutputFormat) -> float:
        true_positives, predicted, actual, _ = summary[:, summary[-1] > 0]
        divisors = (1 - self._recall_weight) * predicted + self._recall_weight * actual
        scores = true_positives / np.where(divisors > 0, divisors, 1)
        return float(scores.mean()) if scores.size else 0.0


class RocAuc(SummaryMetric):
    """The area under the ROC curve. Its summary has a row for each prediction.

    A row is a weight, a flag for multiclass output, the scores, and then a class index or else
    one binary target for each score.
    """

    def summarize_batch(
        self, output: Tensor, target: Tensor, weights: Tensor | None, output_format: OutputFormat
    ) -> Tensor:
        _, actual, is_multiclass, valid_mask = output_format.decode_predictions(
            self.__name__, output, target
        )
        element_weights = _expand_weights(actual, weights, valid_mask)
        if is_multiclass:
            element_weights, actual = element_weights.reshape(-1, 1), actual.reshape(-1, 1)
        else:
            element_weights, actual = (
                _move_columns_last(element_weights)[:, :1],
                _move_columns_last(actual),
            )
        flags = element_weights.new_full(element_weights.shape, float(is_multiclass))
        return cat(
            [element_weights, flags, _move_columns_last(output).double(), actual.double()], 1
        )

    def merge_summaries(self, summaries: Sequence[Summary]) -> Summary:
        return np.concatenate(summaries)

    def compute_value(self, summary: Summary, output_format: OutputFormat) -> float:
        is_multiclass, summary = summary[0, 1], summary[summary[:, 0] > 0]
        weights, columns = summary[:, 0], summary[:, 2:]
        if is_multiclass:
            scores = _convert_to_class_scores(columns[:, :-1], output_format)
            first_class = 1 if scores.shape[1] == 1 else 0
            actual = columns[:, -1:] == first_class + np.arange(scores.shape[1])
        else:
            scores, actual = np.split(columns, 2, axis=1)
        areas = [
            _compute_roc_area(column, is_positive, weights)
            for column, is_positive in zip(scores.T, actual.T > 0, strict=True)
            if is_positive.any() and not is_positive.all()
        ]
        return float(np.mean(areas)) if areas else math.nan


class RootMeanSquaredError(SummaryMetric):
    def summarize_batch(
        self, output: Tensor, target: Tensor, weights: Tensor | None, output_format: OutputFormat
    ) -> Tensor:
        errors, _, element_weights = _compute_errors(self.__name__, output, target, weights)
        return stack([(errors.square() * element_weights).sum(0), element_weights.sum(0)])

    def compute_value(self, summary: Summary, output_format: OutputFormat) -> float:
        return float(np.sqrt(summary[0] / summary[1]).mean())


class RSquared(SummaryMetric):
    """R². Summaries hold each batch's mean and centered sum of squares, to avoid cancellation."""

    def summarize_batch(
        self, output: Tensor, target: Tensor, weights: Tensor | None, output_format: OutputFormat
    ) -> Tensor:
        errors, target, element_weights = _compute_errors(self.__name__, output, target, weights)
        weight, shifted = element_weights.sum(0), target - target[0]
        mean = (shifted * element_weights).sum(0) / weight.where(weight > 0, 1.0)
        residual, variation = (
            (x.square() * element_weights).sum(0) for x in (errors, shifted - mean)
        )
        row_count = weight.new_full(weight.shape, len(target))
        return stack([row_count, weight, residual, variation, target[0] + mean])

    def merge_summaries(self, summaries: Sequence[Summary]) -> Summary:
        stacked = np.stack(summaries, axis=1)
        weights, means = stacked[1], stacked[4]
        row_count, weight, residual, variation, _ = stacked.sum(1)
        reference = means[weights[:, 0].argmax()]
        mean = reference + (weights * (means - reference)).sum(0) / np.where(weight > 0, weight, 1)
        variation += (weights * (means - mean) ** 2).sum(0)
        return np.stack([row_count, weight, residual, variation, mean])

    def compute_value(self, summary: Summary, output_format: OutputFormat) -> float:
        row_count, _, residual, variation, _ = summary
        if row_count[0] < 2:
            return math.nan
        # A constant target scores 1 if it is predicted exactly, and otherwise 0.
        is_constant = variation == 0
        scores = 1 - residual / np.where(is_constant, 1, variation)
        return float(np.where(is_constant, residual == 0, scores).mean())


BUILTIN_METRICS = {
    metric.__name__: metric
    for metric in (
        Accuracy("accuracy", "max"),
        FScore("f1", recall_weight=0.5),
        FScore("precision", recall_weight=0),
        FScore("recall", recall_weight=1),
        RocAuc("auc", "max"),
        RootMeanSquaredError("rmse", "min"),
        MeanAbsoluteError("mae", "min"),
        RSquared("r2", "max"),
    )
}


def is_classification_metric(metric: object) -> bool:
    return isinstance(metric, Accuracy | FScore | RocAuc)


def _expand_weights(reference: Tensor, weights: Tensor | None, valid_mask: Tensor | None) -> Tensor:
    """Return the float64 weight of each element of `like`."""
    if weights is None:
        element_weights = reference.new_ones(reference.shape, dtype=dtypes.float64)
    else:
        element_weights = (
            weights.double().reshape(-1, *[1] * (reference.ndim - 1)).expand(reference.shape)
        )
    return element_weights if valid_mask is None else element_weights * valid_mask


def _move_columns_last(values: Tensor) -> Tensor:
    """Reshape `(N, C, ...)` to `(-1, C)`, and `(N,)` to `(N, 1)`."""
    if values.ndim < 2:
        return values.reshape(-1, 1)
    return values.movedim(1, -1).reshape(-1, values.shape[1])


def _compute_errors(
    metric_name: str, output: Tensor, target: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the errors, the targets and the weights, with a column for each output of `(N, K)`."""
    require_same_elements(metric_name, output, output, target)
    shape = output.shape if output.ndim == 2 else (-1, 1)
    element_weights = _expand_weights(output, weights, None).reshape(shape)
    target = upcast_half(target).double().reshape(shape)
    return upcast_half(output).double().reshape(shape) - target, target, element_weights


def _convert_to_class_scores(output: Summary, output_format: OutputFormat) -> Summary:
    """Return each class's probability; for two classes, one score that ranks as class 1's does."""
    if output.shape[1] == 2:
        return output[:, 1:] - output[:, :1]
    if output_format.threshold or ((output >= 0).all() and np.allclose(output.sum(1), 1)):
        return output
    exponentials = np.exp(output - output.max(1, keepdims=True))
    # Sorted, so that rows which are permutations of each other give exact ties.
    return exponentials / np.sort(exponentials, 1).sum(1, keepdims=True)


def _compute_roc_area(scores: Summary, is_positive: NDArray[np.bool_], weights: Summary) -> float:
    """Return the probability that a positive outranks a negative. A tie counts as one half."""
    if np.isnan(scores).any():
        return math.nan
    ranks = np.unique(scores, return_inverse=True)[1]
    positives, negatives = (np.bincount(ranks, weights * x) for x in (is_positive, ~is_positive))
    outranked = np.cumsum(negatives) - negatives / 2
    return float((positives * outranked).sum() / (positives.sum() * negatives.sum()))
