"""Scalar operands that may be out of range for the promoted dtype.

Promotion gives a number or a 0-d tensor the dtype of the other operand. These functions prevent
that conversion from wrapping an integer, or from rounding a finite float to infinity or zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

import numpy as np

from anygrad.backend import Array, Backend, DType, Namespace, dtypes
from anygrad.backend.dtypes import Kind
from anygrad.backend.ranges import INTEGER_RANGES
from anygrad.core.op import Op
from anygrad.core.symbolic_scalars import SymScalar
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import (
    FULL_PRECISION_DTYPES,
    Operand,
    are_same_float_type,
    cast_operands,
    cast_tensor,
    convert_to_tensor,
    get_number_kind,
    is_number,
    make_full_tensor,
    resolve_operands,
    result_type,
)

P = ParamSpec("P")

# A range rank is the index here of the narrowest float dtype whose range covers an operand.
_FLOATS_BY_RANGE = (dtypes.float16, dtypes.float32, dtypes.float64)
_RANGE_RANKS = dict.fromkeys(dtypes.DTYPES_BY_NAME.values(), 0) | {
    dtypes.int32: 1, dtypes.int64: 1, dtypes.bfloat16: 1, dtypes.float32: 1, dtypes.float64: 2,
}  # fmt: skip
_FLOAT16_MIN, _FLOAT16_MAX = 2.0**-24, 65504.0  # The magnitudes that are finite and not zero.
_FLOAT32_MIN, _FLOAT32_MAX = 2.0**-149, (2 - 2.0**-23) * 2.0**127


def is_float_with_number(tensor: Operand, number: Operand) -> bool:
    """Return whether a float32 or float64 `tensor` needs no promotion with `number`."""
    return (
        (type(number) is float or type(number) is int)
        and isinstance(tensor, Tensor)
        and tensor._storage.dtype in FULL_PRECISION_DTYPES
        and (_FLOAT32_MIN <= abs(number) <= _FLOAT32_MAX or not number)
    )


def _get_range_rank(value: Any) -> int:
    if isinstance(value, Tensor):
        return _RANGE_RANKS[value._storage.dtype]
    if type(value) is SymScalar:  # It may have another value in the next compiled call.
        return 1
    if not is_number(value):  # An array or a list is converted to the other operand's dtype.
        return int(isinstance(value, np.ndarray | list | tuple))
    magnitude = abs(value if type(value) is int else float(value))
    if _FLOAT16_MIN <= magnitude <= _FLOAT16_MAX or not 0 < magnitude < math.inf:
        return 0
    return 1 if _FLOAT32_MIN <= magnitude <= _FLOAT32_MAX else 2


def _find_wider_float(values: Iterable[Any]) -> DType | None:
    """Return a dtype whose range covers `values`, if that of a float tensor among them does not."""
    required_rank, narrowest_rank = 0, len(_FLOATS_BY_RANGE)
    for value in values:
        rank = _get_range_rank(value)
        if rank > required_rank:
            required_rank = rank
        if rank < narrowest_rank and isinstance(value, Tensor) and value.is_floating_point():
            narrowest_rank = rank
    return _FLOATS_BY_RANGE[required_rank] if required_rank > narrowest_rank else None


def _convert_scalar_array(value: Any, other: Any) -> Any:
    """Convert a 0-d NumPy array to a tensor of its own dtype, if `other` decides the promotion."""
    if type(value) is np.ndarray and not value.ndim and isinstance(other, Tensor) and other._shape:
        return convert_to_tensor(value, None, other.backend, copy=True)
    return value


def widen_for_scalars(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Make float arithmetic run in a dtype that covers its operands, and round only its result."""

    @functools.wraps(function)
    def call_with_upcast(*args: Any, **kwargs: Any) -> Tensor:
        values = (*args, *kwargs.values())
        if (wide_dtype := _find_wider_float(values)) is None:
            return function(*args, **kwargs)
        dtype = result_type(*(x for x in values if isinstance(x, Tensor)))
        if _RANGE_RANKS[dtype] >= _RANGE_RANKS[wide_dtype]:
            return function(*args, **kwargs)

        def upcast_argument(value: Any) -> Any:
            return cast_tensor(value, wide_dtype) if isinstance(value, Tensor) else value

        wide_kwargs = {name: upcast_argument(value) for name, value in kwargs.items()}
        return cast_tensor(function(*map(upcast_argument, args), **wide_kwargs), dtype)

    return call_with_upcast


def promote_for_comparison(
    name: str, input: Operand, other: Operand, min_kind: Kind = Kind.INTEGER
) -> list[Any]:
    """Promote two operands to a dtype in which both are in range. Numbers may stay numbers."""
    if are_same_float_type(input, other):
        return [input, other]
    if is_float_with_number(input, other):
        return [input, float(other)]
    values = _convert_scalar_array(input, other), _convert_scalar_array(other, input)
    operands, dtype, backend = resolve_operands(name, values, min_kind)
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if dtype.kind is Kind.INTEGER:
        return _promote_integers(operands, backend)
    if not any(x.is_floating_point() for x in tensors):
        # float32 cannot hold every int32, so it would make unequal values compare equal.
        if any(map(_get_range_rank, operands)):
            dtype = dtypes.float64
    elif (wide_dtype := _find_wider_float(operands)) is not None and (
        _RANGE_RANKS[wide_dtype] > _RANGE_RANKS[dtype]
    ):
        operands = [_round_scalar(x, dtype, wide_dtype, backend) for x in operands]
        dtype = wide_dtype
    return cast_operands(operands, dtype, backend)


def _promote_integers(operands: list[Any], backend: Backend) -> list[Any]:
    tensor_dtypes = [x.dtype for x in operands if isinstance(x, Tensor)]
    dtype = functools.reduce(dtypes.promote_types, tensor_dtypes)
    if dtype is dtypes.bool:
        dtype = dtypes.int64
    for index, value in enumerate(operands):
        if type(value) is SymScalar:
            dtype = dtypes.int64
        elif not isinstance(value, Tensor) and not _is_in_range(int(value), dtype):
            dtype = dtypes.int64
            if not _is_in_range(int(value), dtype):
                dtype, operands[index] = dtypes.float64, math.inf if value > 0 else -math.inf
    return cast_operands(operands, dtype, backend)


def _is_in_range(value: int, dtype: DType) -> bool:
    low, high = INTEGER_RANGES[dtype]
    return low <= value <= high


def _select_in_range(xp: Namespace, rounded: Array, exact: Array) -> Array:
    return xp.where(xp.isfinite(rounded) & (rounded != 0.0), rounded, exact)


_select = Op("compare", _select_in_range)


def _round_scalar(value: Any, dtype: DType, wide_dtype: DType, backend: Backend) -> Tensor:
    """Round a scalar to `dtype` unless that gives infinity or zero; return it in `wide_dtype`.

    The rounding keeps `x == 0.1` true for an `x` that was created from 0.1.
    """
    if not isinstance(value, Tensor):
        value = make_full_tensor(backend, (), value, wide_dtype)
    elif value._shape:
        return value
    exact = cast_tensor(value.detach(), wide_dtype)
    return _select(cast_tensor(cast_tensor(exact, dtype), wide_dtype), exact)


def saturate_bound(bound: Operand, input: Operand, *, is_upper: bool) -> Operand:
    """Limit a scalar `bound` that excludes no value of the integer `input` to its dtype's range."""
    if not isinstance(input, Tensor) or input._storage.dtype not in INTEGER_RANGES:
        return bound
    low, high = INTEGER_RANGES[input.dtype]
    limit = high if is_upper else low
    if is_number(bound) and get_number_kind(bound) is Kind.INTEGER:
        return min(bound, limit) if is_upper else max(bound, limit)
    if not isinstance(bound, Tensor) or bound._shape or not input._shape:
        return bound
    if bound.dtype not in INTEGER_RANGES or bound.dtype is input.dtype:
        return bound
    int64_bound = cast_tensor(bound, dtypes.int64)
    return int64_bound.clamp_max(limit) if is_upper else int64_bound.clamp_min(limit)
