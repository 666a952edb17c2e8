"""Resolves losses and metrics by name, and determines how each one reduces over rows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from anygrad import nn
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.nn import functional as F
from anygrad.training.builtin_metrics import (
    BUILTIN_METRICS,
    BuiltinMetric,
    is_classification_metric,
)
from anygrad.training.history import VALIDATION_PREFIX
from anygrad.training.predictions import OutputFormat, infer_threshold, is_multilabel_loss
from anygrad.training.references import find_referenced
from anygrad.training.row_analysis import (
    Reduction,
    RowAnalysis,
    analyze_on_many_rows,
    infer_interleaving,
)
from anygrad.training.row_batches import RowBatch
from anygrad.training.row_sums import can_compute_row_sums

Metric: TypeAlias = Callable[[Any, Tensor], Any]
Metrics: TypeAlias = str | Metric | Iterable[str | Metric] | Mapping[str, str | Metric]
NamedMetrics: TypeAlias = Mapping[str, Metric | BuiltinMetric]

_RESERVED_NAMES = ("loss", "penalty", "lr", "epoch")
BINARY_LOSSES = (
    F.binary_cross_entropy, nn.BCELoss, F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss,
)  # fmt: skip
_MULTILABEL_LOSSES = (*BINARY_LOSSES, F.multilabel_soft_margin_loss, nn.MultiLabelSoftMarginLoss)
# Under these the output estimates the target. Under the other built-in losses it is a logit.
_ESTIMATE_LOSSES = (
    F.binary_cross_entropy, nn.BCELoss, F.mse_loss, nn.MSELoss, F.l1_loss, nn.L1Loss, F.huber_loss,
    nn.HuberLoss, F.smooth_l1_loss, nn.SmoothL1Loss, F.gaussian_nll_loss, nn.GaussianNLLLoss,
)  # fmt: skip

_SOFTMAX_LOSSES = (F.cross_entropy, nn.CrossEntropyLoss)
_LABEL_LOSSES = (*_SOFTMAX_LOSSES, F.nll_loss, nn.NLLLoss)


class MetricSpec:
    """A loss or a metric, and how it reduces over rows.

    The attributes are computed in advance, since a `getattr` in the step would make `compile` add
    many guards. If `requires_analysis`, `analyze_first_batch` completes them.
    """

    def __init__(self, name: str, function: Any, loss_fn: Metric) -> None:
        self.name, self.function, self._loss_fn = name, function, loss_fn
        self.is_loss = name == "loss"
        self.has_sum_reduction = has_sum_reduction(function)
        self.is_built_in = is_built_in(function)
        self.label_options = None
        if matches_any_loss(function, _LABEL_LOSSES):
            defaults = {"weight": None, "ignore_index": -100}
            self.label_options = {k: _get_option(function, k, v) for k, v in defaults.items()}
        self.is_softmax = self.is_built_in and matches_any_loss(function, _SOFTMAX_LOSSES)
        is_mean = _get_option(function, "reduction", "mean") == "mean"
        self.averages_labels = self.label_options is not None and self.is_built_in and is_mean

        self.builtin = function if isinstance(function, BuiltinMetric) else None
        self.output_format = infer_output_format(loss_fn)
        if self.builtin is None:
            self.requires_analysis = not (self.is_built_in or self.has_sum_reduction)
        else:
            self.requires_analysis = is_classification_metric(function) and not is_built_in(loss_fn)
        # Whether it is evaluated on the outputs of the whole epoch, and if so, in chunks.
        self.requires_outputs = self.is_reducible = self.is_interleaved = False
        self.row_axes: list[int | None] = []
        self.pairwise_bytes = 0.0
        # The `__dict__` and the name of each buffer that a call of `function` may update.
        roots = [] if self.is_built_in else find_referenced([function], nn.Module)
        modules = dict.fromkeys(module for root in roots for module in root.modules())
        self.buffer_slots = [(vars(x), key) for x in modules for key in x._buffer_is_saved]

    def analyze_first_batch(self, batch: RowBatch, is_training: bool, is_weighted: bool) -> None:
        """Infer how a custom function reduces rows, or the output format of a custom loss."""
        if self.builtin is not None:
            self.output_format = infer_output_format(self._loss_fn, batch.get_arguments())
            return
        layouts = (
            replace(layout, is_interleaved=infer_interleaving(self.function, layout))
            for layout in batch.list_layouts()
        )
        analyze = RowAnalysis if self.is_loss else analyze_on_many_rows
        # A sequence may be as long as the batch. The function raises if the wrong axis is resized.
        attempts = ((layout, analyze(self.function, layout)) for layout in layouts)
        batch, analysis = next(attempts)
        if not analysis.is_defined:
            batch, analysis = next((x for x in attempts if x[1].is_defined), (batch, analysis))
        self.row_axes, self.pairwise_bytes = batch.row_axes, analysis.pairwise_bytes
        self.is_interleaved = batch.is_interleaved
        self.is_reducible = can_compute_row_sums(analysis)
        if analysis.reduction is Reduction.MEAN:
            return
        if is_weighted and not self.is_reducible and batch.row_count == 1:
            raise ValueError(
                f"cannot apply sample or class weights to {self.name!r}: its traced graph is not "
                "composed of sums over rows, and a batch of one row cannot verify it; use a "
                "larger batch_size"
            )
        self.requires_outputs = self.is_reducible or not is_weighted
        if self.is_loss:
            # Training minimises the loss of each batch. A loss on pairs of rows, such as a
            # contrastive one, has a scale that depends on the batch size.
            self.has_sum_reduction = analysis.reduction is Reduction.SUM
            is_per_batch = is_training or analysis.pairwise_bytes or not analysis.is_defined
            self.requires_outputs &= not (self.has_sum_reduction or is_per_batch)
        elif not analysis.is_defined:
            self._validate_function(batch)

    def _validate_function(self, batch: RowBatch) -> None:
        """Raise before the first update, unless the error may be due to the batch's few rows."""
        try:
            self.function(*batch.get_arguments())
        except (ValueError, ArithmeticError, IndexError) as error:
            if isinstance(error, ShapeError):
                raise


def infer_output_format(loss_fn: Metric, example: tuple[Any, Tensor] | None = None) -> OutputFormat:
    """Return how to read the model's output. A user's `loss_fn` is tested on `example`."""
    threshold = 0.5 if matches_any_loss(loss_fn, _ESTIMATE_LOSSES) else 0.0
    is_multilabel = matches_any_loss(loss_fn, _MULTILABEL_LOSSES)
    if example is not None and not is_built_in(loss_fn) and isinstance(example[0], Tensor):
        threshold = infer_threshold(loss_fn, *example)
        is_multilabel = is_multilabel or is_multilabel_loss(loss_fn, *example)
    has_labels = matches_any_loss(loss_fn, _LABEL_LOSSES)
    ignore_index = _get_option(loss_fn, "ignore_index", -100) if has_labels else None
    return OutputFormat(threshold, is_multilabel, ignore_index)


def resolve_metrics(metrics: Metrics, loss_fn: Metric) -> NamedMetrics:
    """Return each metric as a function or a `BuiltinMetric`, keyed by its history name."""
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (output, target), got {loss_fn!r}")
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        metric_list = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
        pairs = [(get_metric_name(metric), metric) for metric in metric_list]
    named_metrics: dict[str, Metric | BuiltinMetric] = {}
    for name, metric in pairs:
        if name in named_metrics or name in _RESERVED_NAMES or name.startswith(VALIDATION_PREFIX):
            raise ValueError(
                f"metric name {name!r} is reserved or duplicated; pass unique names with "
                f"metrics={{name: function}}"
            )
        resolved = BUILTIN_METRICS.get(metric) if isinstance(metric, str) else metric
        if not (isinstance(resolved, BuiltinMetric) or callable(resolved)):
            raise ValueError(
                f"unknown metric {metric!r}; use {', '.join(map(repr, BUILTIN_METRICS))} "
                "or a function of (output, target)"
            )
        named_metrics[name] = resolved
    return named_metrics


def has_sum_reduction(function: Metric) -> bool:
    """Return whether `function` declares `reduction="sum"`."""
    return _get_option(function, "reduction") == "sum"


def _get_option(function: Metric, name: str, default: Any = None) -> Any:
    """Return an attribute of a loss module, or a keyword of a `functools.partial`."""
    return getattr(function, "keywords", {}).get(name, getattr(function, name, default))


def matches_any_loss(function: Metric, losses: Collection[Any]) -> bool:
    """Return whether `function` is in `losses`, or is a `partial` or an instance of one."""
    return any(
        candidate in losses for candidate in (_unwrap_partial(function), *type(function).__mro__)
    )


def is_built_in(function: Any) -> bool:
    return getattr(_unwrap_partial(function), "__module__", "").startswith("anygrad.nn.")


def _unwrap_partial(function: Any) -> Any:
    return function.func if isinstance(function, partial) else function


def get_metric_name(metric: str | Metric) -> str:
    if isinstance(metric, str):
        return metric
    return getattr(_unwrap_partial(metric), "__name__", type(metric).__name__)
