"""Element types, and PyTorch's type promotion rule."""

from __future__ import annotations

import builtins
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from anygrad.backend.bfloat16 import import_ml_dtypes


class Kind(IntEnum):
    BOOL = 0
    INTEGER = 1
    FLOAT = 2


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. Each is a singleton, so compare them with `is`."""

    name: str
    kind: Kind
    itemsize: int
    is_half: builtins.bool = False
    is_floating_point: builtins.bool = field(init=False)  # A field, since every op reads it.

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_floating_point", self.kind is Kind.FLOAT)

    def __repr__(self) -> str:
        return f"anygrad.{self.name}"

    def __reduce__(self) -> str:
        return self.name


bool = DType("bool", Kind.BOOL, 1)
uint8 = DType("uint8", Kind.INTEGER, 1)
int8 = DType("int8", Kind.INTEGER, 1)
int16 = DType("int16", Kind.INTEGER, 2)
int32 = DType("int32", Kind.INTEGER, 4)
int64 = DType("int64", Kind.INTEGER, 8)
float16 = DType("float16", Kind.FLOAT, 2, is_half=True)
bfloat16 = DType("bfloat16", Kind.FLOAT, 2, is_half=True)
float32 = DType("float32", Kind.FLOAT, 4)
float64 = DType("float64", Kind.FLOAT, 8)

FLOAT_DTYPES = (float16, bfloat16, float32, float64)
DTYPES_BY_NAME = {d.name: d for d in (bool, uint8, int8, int16, int32, int64, *FLOAT_DTYPES)}
DEFAULT_DTYPES = {Kind.BOOL: bool, Kind.INTEGER: int64, Kind.FLOAT: float32}
_PYTHON_TYPES = {builtins.bool: bool, int: int64, float: float64}


def promote_types(a: DType, b: DType) -> DType:
    """Return the smallest dtype of the higher kind (bool, integer, float) that holds both.

    Args:
        a: A dtype.
        b: Another dtype.
    """
    if {a, b} == {uint8, int8}:
        return int16
    if a.is_half and b.is_half and a is not b:
        return float32
    return max(a, b, key=lambda dtype: (dtype.kind, dtype.itemsize))


def as_dtype(value: Any) -> DType:
    """Convert a `dtype=` argument: an anygrad dtype, or `bool`, `int` or `float`."""
    if isinstance(value, DType):
        return value
    if value in _PYTHON_TYPES:
        return _PYTHON_TYPES[value]
    raise TypeError(f"dtype must be an anygrad dtype such as anygrad.float32, got {value!r}")


def get_finfo(dtype: DType) -> Any:
    """Return NumPy's `finfo` for a floating-point `dtype`."""
    return (import_ml_dtypes() if dtype is bfloat16 else np).finfo(dtype.name)


def from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.name not in DTYPES_BY_NAME:
        raise TypeError(
            f"cannot make a tensor from values of type {dtype}; "
            f"convert them to one of {', '.join(DTYPES_BY_NAME)}"
        )
    return DTYPES_BY_NAME[dtype.name]
