"""Rules for selecting one configuration of a sweep."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

SelectionRule: TypeAlias = Literal["best", "one_se"]


def check_rule(rule: str) -> None:
    if rule not in ("best", "one_se"):
        raise ValueError(
            "rule must be 'best', or 'one_se' for the simplest configuration within one standard "
            f"error of the best; got {rule!r}"
        )


def find_lowest_error(errors: Sequence[float]) -> int | None:
    """Return the index of the first minimal finite error, or None if no error is finite."""
    finite_indices = [index for index, error in enumerate(errors) if math.isfinite(error)]
    return min(finite_indices, key=errors.__getitem__, default=None)


def find_simplest_config(
    errors: Sequence[float], max_error: float, complexities: Sequence[Any]
) -> int:
    """Return the index of the lowest complexity with error <= `max_error`; ties go by error."""
    candidates = [index for index, error in enumerate(errors) if -math.inf < error <= max_error]
    return min(candidates, key=lambda index: (complexities[index], errors[index]))
