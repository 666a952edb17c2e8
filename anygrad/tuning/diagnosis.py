"""Classification of a training history as high bias, high variance, both or neither."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal, TypeAlias

from anygrad.training.builtin_metrics import BUILTIN_METRICS
from anygrad.training.history import VALIDATION_PREFIX, History
from anygrad.training.input_scales import InputScales
from anygrad.tuning.error_scale import ERROR_RATE_NAMES, ErrorScale, select_metric

Verdict: TypeAlias = Literal["high bias", "high variance", "both", "neither", "cannot tell"]

_BIAS_REMEDIES = ("add features", "use a larger model", "weaken the penalty")
_VARIANCE_REMEDIES = (
    "get more data",
    "use fewer features",
    "use a smaller model",
    "strengthen the penalty",
)
# A loss below this fraction of its initial value is rounding error.
_NEGLIGIBLE_LOSS_RATIO = 1e-7
_MAX_COLUMNS_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The result of `diagnose`.

    Attributes:
        metric: The name of the loss or metric that was analyzed.
        epoch: The 1-based epoch at which the errors were read.
        evidence: The sentences that support the verdict.
        remedies: The suggested changes.
        high_bias: Whether `bias` exceeds `tolerance`, or None if unknown.
        high_variance: Whether `variance` exceeds `tolerance`, or None if unknown.
        bias: The training error minus the attainable error, or None if unknown.
        variance: The validation error minus the training error, or None if unknown.
        tolerance: The largest gap that is not reported as high.
    """

    metric: str
    epoch: int
    evidence: tuple[str, ...]
    remedies: tuple[str, ...]
    high_bias: bool | None = None
    high_variance: bool | None = None
    bias: float | None = None
    variance: float | None = None
    tolerance: float | None = None

    @property
    def verdict(self) -> Verdict:
        """One of "high bias", "high variance", "both", "neither" and "cannot tell"."""
        if self.high_bias:
            return "both" if self.high_variance else "high bias"
        if self.high_variance:
            return "high variance"
        return "cannot tell" if None in (self.high_bias, self.high_variance) else "neither"

    def __repr__(self) -> str:
        headings = {"both": "high bias and high variance", "neither": "neither bias nor variance"}
        heading = headings.get(self.verdict, self.verdict)
        if self.verdict in ("high bias", "high variance") and (
            None in (self.high_bias, self.high_variance)
        ):
            heading += f", and {'variance' if self.high_bias else 'bias'} unknown"
        lines = list(self.evidence)
        if self.remedies:
            lines.append(f"Try: {'; '.join(self.remedies)}.")
        indented = (
            textwrap.fill(line, 88, initial_indent="- ", subsequent_indent="  ") for line in lines
        )
        return "\n".join([f"Diagnosis: {heading}", *indented])


def diagnose(
    history: Mapping[str, Iterable[float] | float],
    attainable_error: float | None = None,
    *,
    metric: str | None = None,
    mode: Literal["min", "max"] | None = None,
    tolerance: float | None = None,
) -> Diagnosis:
    """Classify a training run as high bias or high variance, with evidence and remedies.

    Args:
        history: A `History`, or a dict such as `{"error": 0.15, "val_error": 0.16}`. It is read at
            `best_epoch`, the epoch whose weights the model holds.
        attainable_error: The lowest error of any model: an error rate (also if the metric is
            accuracy) or a loss value. Without it, high bias can be excluded but not confirmed.
        metric: The value to analyze. Defaults to an error rate, else accuracy, else the loss.
        mode: For a custom metric, `"min"` if lower is better, or `"max"` if 1 is best.
        tolerance: The largest gap that is not high. For a rate, the default is the larger of 0.02
            and 10% of the validation error. For a loss, it is 15% of the validation loss.

    Returns:
        A `Diagnosis`.

    Raises:
        TypeError: If `history` is not a mapping.
        ValueError: If `history` is empty or lacks `metric`, `mode` is required but missing, or a
            value is out of range.
    """
    for argument, value in (("attainable_error", attainable_error), ("tolerance", tolerance)):
        if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
            raise ValueError(f"{argument} must be a finite number, got {value!r}")
    if tolerance is not None and tolerance < 0:
        raise ValueError(f"tolerance must be non-negative, got {tolerance}")
    parsed_history = _as_history(history)
    name = (
        select_metric(parsed_history) if metric is None else metric.removeprefix(VALIDATION_PREFIX)
    )
    if name is None or name not in parsed_history:
        available_names = [key for key in parsed_history if not key.startswith(VALIDATION_PREFIX)]
        raise ValueError(
            f"history has no training values for {name or 'an error, accuracy or loss'!r}; "
            f"choose metric= from {available_names}"
        )
    if mode is None and isinstance(history, History) and name in BUILTIN_METRICS:
        mode = BUILTIN_METRICS[name].mode
    curves = parsed_history[name], parsed_history.get(VALIDATION_PREFIX + name, [])
    scale = ErrorScale.from_values(name, [*curves[0], *curves[1]], _is_higher_better(name, mode))
    if scale.is_rate and attainable_error is not None and not 0 <= attainable_error <= 1:
        raise ValueError(
            f"attainable_error must be a fraction from 0 to 1 for metric {name!r}, "
            f"got {attainable_error}; for a value of the loss, pass metric='loss'"
        )
    training, validation = ([scale.to_error(value) for value in curve] for curve in curves)
    epoch = parsed_history.best_epoch
    result = _compute_diagnosis(
        scale, training[:epoch], validation[:epoch], attainable_error, tolerance
    )
    if parsed_history._input_scales and result.high_bias is not False:
        return _add_scale_finding(result, parsed_history._input_scales)
    return result


def _add_scale_finding(diagnosis: Diagnosis, scales: InputScales) -> Diagnosis:
    """Prepend the finding on unscaled inputs, which cause underfitting at any model size."""
    columns = [f"{name} (up to {magnitude:.3g})" for name, magnitude in scales.items()]
    column_list = ", ".join(columns[:_MAX_COLUMNS_SHOWN])
    if (remaining_count := len(columns) - _MAX_COLUMNS_SHOWN) > 0:
        column_list += f" and {remaining_count} more"
    evidence = (
        f"The scale of these input columns is far from 1: {column_list}. Unless the model rescales "
        "them, that alone can keep the training error high."
    )
    remedy = "standardise the input columns to a common scale (mean 0, standard deviation 1)"
    return replace(
        diagnosis, evidence=(evidence, *diagnosis.evidence), remedies=(remedy, *diagnosis.remedies)
    )


def _is_higher_better(name: str, mode: str | None) -> bool:
    if mode in ("min", "max"):
        return mode == "max"
    if mode is None and (name == "accuracy" or name.endswith(("loss", "error", *ERROR_RATE_NAMES))):
        return name == "accuracy"
    raise ValueError(
        f"metric {name!r} requires mode='max' (higher is better) or mode='min', got mode={mode!r}"
    )


def _as_history(history: Mapping[str, Iterable[float] | float]) -> History:
    if not isinstance(history, Mapping):
        raise TypeError(
            "history must be a History or a dict such as {'error': 0.15, 'val_error': 0.16}, "
            f"got {type(history).__name__}"
        )
    if not isinstance(history, History):
        history = History(
            {
                name: values if isinstance(values, Iterable) else [values]
                for name, values in history.items()
            }
        )
    if not history.epochs:
        raise ValueError("history is empty; train for at least one epoch")
    return history


def _compute_diagnosis(
    scale: ErrorScale,
    training: list[float],
    validation: list[float],
    attainable_error: float | None,
    tolerance: float | None,
) -> Diagnosis:
    """Return the diagnosis for the last epoch of the `training` and `validation` errors."""
    epoch, label, format_error = len(training), scale.label, scale.format_error
    training_error = training[-1]
    final_errors = [training_error, *validation[-1:]]
    summary = f"The training {label} is {format_error(training_error)}"
    if validation:
        summary += f" and the validation {label} {format_error(validation[-1])}"
    if epoch > 1:
        summary += f", at epoch {epoch}"
    evidence = [f"{summary}."]

    def make_inconclusive_diagnosis(reason: str, remedy: str) -> Diagnosis:
        return Diagnosis(scale.name, epoch, (*evidence, reason), (remedy,))

    if not all(map(math.isfinite, final_errors)):
        return make_inconclusive_diagnosis("Training has diverged.", "lower the learning rate")
    is_signed = not scale.is_rate and min(*training, *validation, attainable_error or 0) < 0
    if tolerance is None and is_signed:
        return make_inconclusive_diagnosis(
            f"This {label} can be negative, so its magnitude gives no default tolerance.",
            "pass tolerance=, the largest acceptable gap",
        )
    if tolerance is None:
        initial_error = training[0] if math.isfinite(training[0]) else 0
        tolerance = max(
            scale.get_tolerance(max(final_errors)), _NEGLIGIBLE_LOSS_RATIO * initial_error
        )

    def exceeds_tolerance(gap: float) -> bool:
        return gap > tolerance and not math.isclose(gap, tolerance)

    def format_gap(gap: float) -> str:
        relation = "over" if exceeds_tolerance(gap) else "within"
        return f"{format_error(gap)}, {relation} the tolerance of {format_error(tolerance)}"

    remedies: list[str] = []
    bias = variance = high_bias = high_variance = None
    if attainable_error is None and not is_signed and not exceeds_tolerance(training_error):
        high_bias = False
        evidence.append(f"Bias: the training {label} is within {format_error(tolerance)} of zero.")
    elif attainable_error is None:
        evidence.append(
            f"Bias: it is high if the attainable {label} is under "
            f"{format_error(training_error - tolerance)}. Pass attainable_error= to measure it."
        )
    elif validation and exceeds_tolerance(attainable_error - validation[-1]):
        evidence.append(
            f"Bias: unknown, since the validation {label} is well below "
            f"attainable_error={attainable_error}, which must be an error, not an accuracy."
        )
    else:
        bias = training_error - attainable_error
        high_bias = exceeds_tolerance(bias)
        gap = f"above the attainable {format_error(attainable_error)} by {format_gap(bias)}"
        gap = gap if bias > 0 else f"not above the attainable {format_error(attainable_error)}"
        evidence.append(f"Bias: the training {label} is {gap}.")

    if validation:
        variance = validation[-1] - training_error
        high_variance = exceeds_tolerance(variance)
        gap = f"worse than training by {format_gap(variance)}" if variance > 0 else "no worse"
        evidence.append(f"Variance: validation is {gap}.")
        if exceeds_tolerance(-variance):
            evidence.append(
                f"The training {label} exceeds the validation {label}. It is averaged over the "
                "epoch with dropout enabled, so `evaluate` on the training rows may show less bias."
            )
        min_error = min(filter(math.isfinite, validation))
        if exceeds_tolerance(validation[-1] - min_error):
            best_epoch = validation.index(min_error) + 1
            evidence.append(
                f"The validation {label} was lowest, {format_error(min_error)}, "
                f"at epoch {best_epoch}."
            )
            remedies.append("stop early, with patience=")
    else:
        evidence.append("Variance: unknown without validation values. Pass validation_data to fit.")

    if high_bias:
        reference_epoch = min(epoch - 1, math.ceil(0.75 * epoch))
        decrease = training[reference_epoch - 1] - training_error if reference_epoch else 0
        if decrease > tolerance / 2:
            evidence.append(
                f"The training {label} is still decreasing: by {format_error(decrease)} "
                f"since epoch {reference_epoch}."
            )
            remedies.append("train for longer")
        remedies += _BIAS_REMEDIES
    if high_bias and high_variance:
        # The other variance remedies increase bias, so they are deferred.
        remedies += [
            _VARIANCE_REMEDIES[0],
            "once the bias is low, " + _format_alternatives(_VARIANCE_REMEDIES[1:]),
        ]
    elif high_variance:
        remedies += _VARIANCE_REMEDIES
    findings = high_bias, high_variance, bias, variance, tolerance
    return Diagnosis(scale.name, epoch, tuple(evidence), tuple(remedies), *findings)


def _format_alternatives(choices: tuple[str, ...]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}"
