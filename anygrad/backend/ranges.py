"""The values that each dtype can hold."""

from __future__ import annotations

import math

import numpy as np

from anygrad.backend.dtypes import DTYPES_BY_NAME, DType, Kind, bfloat16, float16, float32

INTEGER_RANGES = {
    dtype: (int(np.iinfo(name).min), int(np.iinfo(name).max))
    for name, dtype in DTYPES_BY_NAME.items()
    if dtype.kind is Kind.INTEGER
}
# The smallest magnitude that rounds to infinity.
FLOAT_OVERFLOW_THRESHOLDS = {
    float16: 65520.0,
    bfloat16: (2 - 2.0**-8) * 2.0**127,
    float32: (2 - 2.0**-24) * 2.0**127,
}


def make_float_overflow_error(value: object, dtype: DType) -> OverflowError:
    return OverflowError(
        f"{value} is out of range for {dtype}; use a wider dtype, an infinity, "
        "or the min or max of finfo(tensor.dtype)"
    )


def check_float_range(value: float, dtype: DType) -> None:
    """Raise `OverflowError` if the finite `value` rounds to infinity in the float `dtype`."""
    threshold = FLOAT_OVERFLOW_THRESHOLDS[dtype]
    if threshold <= value < math.inf or -math.inf < value <= -threshold:
        raise make_float_overflow_error(value, dtype)


def check_integer_range(value: int, dtype: DType) -> None:
    """Raise `OverflowError` unless the integer `dtype` can hold `value`."""
    low, high = INTEGER_RANGES[dtype]
    if not low <= value <= high:
        raise OverflowError(
            f"{value} is out of range for {dtype} ({low} to {high}); use a wider dtype"
        )
