"""Conversion of a loss or metric to an error, and the default tolerance for differences."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from anygrad.training.history import VALIDATION_PREFIX

ERROR_RATE_NAMES = ("error", "error_rate")
# The absolute lower bound on the tolerance for a difference between error rates.
_MIN_RATE_TOLERANCE = 0.02
_RELATIVE_RATE_TOLERANCE, _RELATIVE_LOSS_TOLERANCE = 0.1, 0.15


@dataclass(frozen=True)
class ErrorScale:
    """The unit and direction of the values of the metric `name`."""

    name: str
    is_rate: bool
    is_score: bool
    """Whether higher is better, with a maximum of 1, as for accuracy. The error is `1 - value`."""

    @staticmethod
    def from_values(name: str, values: Iterable[float], is_score: bool) -> ErrorScale:
        values = list(values)
        if is_score and (max_value := max(values, default=0)) > 1 + 1e-6:
            raise ValueError(
                f"metric {name!r} has the value {max_value:g}, but mode='max' requires at most 1; "
                "pass fractions, not percentages, or choose another metric"
            )
        is_fraction = not any(value < 0 or value > 1 for value in values)
        return ErrorScale(name, is_score or (name in ERROR_RATE_NAMES and is_fraction), is_score)

    @property
    def label(self) -> str:
        if self.is_rate:
            return "error" if self.name in ("accuracy", *ERROR_RATE_NAMES) else f"1 - {self.name}"
        return self.name

    def to_error(self, value: float) -> float:
        return 1 - value if self.is_score else value

    def get_tolerance(self, error: float) -> float:
        """Return the largest difference that is negligible relative to `error`."""
        if self.is_rate:
            return max(_MIN_RATE_TOLERANCE, _RELATIVE_RATE_TOLERANCE * error)
        return _RELATIVE_LOSS_TOLERANCE * error

    def format_error(self, error: float) -> str:
        return f"{error:.1%}" if self.is_rate else f"{error:.3g}"


def select_metric(names: Iterable[str]) -> str | None:
    """Return the metric to diagnose. Rates are preferred, because a loss's scale is arbitrary."""
    base_names = {name.removeprefix(VALIDATION_PREFIX) for name in names}
    return next(
        (name for name in (*ERROR_RATE_NAMES, "accuracy", "loss") if name in base_names), None
    )
