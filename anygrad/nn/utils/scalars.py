"""Validation of hyperparameters that may be numbers or one-element tensors."""

from __future__ import annotations

import math
from collections.abc import Hashable
from numbers import Real
from typing import Any


def check_scalar(name: Hashable, value: Any) -> None:
    """Raise unless `value` is one number. A sequence or an array would silently broadcast."""
    if type(value) is float or isinstance(value, Real):
        return
    if not hasattr(value, "shape"):
        raise TypeError(f"{name} must be a number, got {type(value).__name__} {value!r}")
    if math.prod(value.shape) != 1:
        raise ValueError(
            f"{name} must be a number or a one-element tensor, got shape {tuple(value.shape)}"
        )
