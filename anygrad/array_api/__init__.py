"""The array API on tensors: what `Tensor.__array_namespace__()` returns."""

from math import e, inf, nan, pi

from anygrad.array_api import linalg
from anygrad.array_api.exchange import from_dlpack
from anygrad.array_api.inspection import NamespaceInfo as __array_namespace_info__
from anygrad.array_api.inspection import can_cast, finfo, iinfo, isdtype, result_type
from anygrad.backend.dtypes import bool, float16, float32, float64, int8, int16, int32, int64, uint8
from anygrad.ops import (
    abs,
    acos,
    acosh,
    add,
    argmax,
    argmin,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    broadcast_shapes,
    ceil,
    copysign,
    cos,
    cosh,
    divide,
    empty_like,
    exp,
    expm1,
    floor,
    floor_divide,
    full_like,
    greater,
    greater_equal,
    hypot,
    isfinite,
    isin,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    matmul,
    maximum,
    minimum,
    moveaxis,
    multiply,
    negative,
    not_equal,
    ones_like,
    pow,
    reciprocal,
    remainder,
    round,
    searchsorted,
    signbit,
    sin,
    sinh,
    sqrt,
    square,
    stack,
    subtract,
    tan,
    tanh,
    tile,
    trunc,
    where,
    zeros_like,
)  # fmt: skip
from anygrad.ops.standard import *

newaxis = None
real = conj = positive  # noqa: F405
_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
__array_api_version__ = _VERSIONS[-1]
