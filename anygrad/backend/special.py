"""Special functions that the array API lacks, from elementwise functions that it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

_ERF_SATURATION_THRESHOLD = 6.0  # Beyond this, erfc is below the spacing of doubles at 1.


def evaluate_polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Evaluate a polynomial by Horner's rule. `coefficients[0]` is the constant term."""
    result = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def fit_polynomial(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> list[float]:
    """Return the coefficients that interpolate `function` at Chebyshev points of `[low, high]`."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef))


def erf(xp: Any, x: Any) -> Any:
    taylor_coefficients, tail_coefficients = _compute_erf_coefficients(x.dtype == xp.float64)
    magnitude = xp.minimum(xp.abs(x), _ERF_SATURATION_THRESHOLD)
    tail_value = 1.0 - xp.exp(-magnitude * magnitude) * evaluate_polynomial(
        1.0 / (magnitude + 2.0) - 0.25, tail_coefficients
    )
    return xp.where(
        magnitude < 1.0,
        x * evaluate_polynomial(x * x, taylor_coefficients),
        xp.where(x < 0.0, -tail_value, tail_value),
    )


@cache
def _compute_erf_coefficients(is_double: bool) -> tuple[list[float], list[float]]:
    def compute_scaled_erfc(t: float) -> float:
        x = 1 / (t + 0.25) - 2
        return math.erfc(x) * math.exp(x * x)

    taylor = [
        2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1))
        for n in range(18 if is_double else 10)
    ]
    return taylor, fit_polynomial(
        compute_scaled_erfc,
        1 / (_ERF_SATURATION_THRESHOLD + 2) - 0.25,
        1 / 3 - 0.25,
        15 if is_double else 7,
    )
