"""Comparisons, logical and bitwise functions, and conditional selection."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, overload

from anygrad.backend import dtypes
from anygrad.backend.dtypes import Kind
from anygrad.backend.ranges import make_float_overflow_error
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import (
    Operand,
    cast_tensor,
    convert_operand,
    convert_operands,
    get_number_kind,
    is_number,
    make_full_tensor,
    move_tensor,
    promote_operands,
    promote_to_tensors,
    wrap_numbers,
)
from anygrad.ops.indexing import check_condition, nonzero
from anygrad.ops.mutation import convert_like
from anygrad.ops.scalars import promote_for_comparison

__all__ = [
    "eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not",
    "logical_and", "logical_or", "logical_xor", "logical_not", "where", "masked_fill", "isclose",
    "allclose", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal",
    "bitwise_left_shift", "bitwise_right_shift",
]  # fmt: skip


Binary: TypeAlias = Callable[[Operand, Operand], Tensor]


_COMPARISON_DOCSTRING = """Return `input {symbol} other`, elementwise.

Args:
    input: The first operand, a tensor or a number.
    other: The second operand, a tensor or a number.

Returns:
    A bool tensor with the broadcast shape.
"""
_BITWISE_DOCSTRING = """Return the bitwise {description}, elementwise.

Args:
    *inputs: The bool or integer operands: one for NOT, and otherwise two.

Returns:
    A tensor with the broadcast shape and the promoted dtype.

Raises:
    TypeError: If an operand is floating point.
"""
_LOGICAL_DOCSTRING = """Return the logical {description}, elementwise. Nonzero values are true.

Args:
    *inputs: The operands: one for NOT, and otherwise two.

Returns:
    A bool tensor with the broadcast shape.
"""
_SHIFT_DOCSTRING = """Return `input {symbol} other`, elementwise.

Args:
    input: The integers to shift.
    other: The shift counts, in bits.

Returns:
    A tensor with the broadcast shape and the promoted dtype.

Raises:
    TypeError: If an operand is floating point.
    ValueError: If a shift count is negative.
"""


def _make_comparison_function(compare: Callable[[Any, Any], Any], symbol: str) -> Binary:
    op = Op(compare.__name__, lambda xp, a, b: compare(a, b))

    def compare_operands(input: Operand, other: Operand) -> Tensor:
        return op(*promote_for_comparison(op.name, input, other))

    compare_operands.__name__ = op.name
    compare_operands.__doc__ = _COMPARISON_DOCSTRING.format(symbol=symbol)
    return compare_operands


def _make_bitwise_function(array_op: Callable[..., Any], description: str) -> Callable[..., Tensor]:
    op = Op(f"bitwise {array_op.__name__.rstrip('_')}", lambda xp, *arrays: array_op(*arrays))

    def apply_bitwise_op(*inputs: Operand) -> Tensor:
        operands = promote_operands(op.name, *inputs)
        for x in operands:
            if isinstance(x, Tensor) and x.is_floating_point():
                raise TypeError(
                    f"{op.name} requires bool or integer operands, got {x.dtype}; compare the "
                    "floats first"
                )
        return op(*operands)

    apply_bitwise_op.__name__ = f"bitwise_{description.lower()}"
    apply_bitwise_op.__doc__ = _BITWISE_DOCSTRING.format(description=description)
    return apply_bitwise_op


def _make_logical_function(
    bitwise_function: Callable[..., Tensor], description: str
) -> Callable[..., Tensor]:
    def apply_logical_op(*inputs: Operand) -> Tensor:
        return bitwise_function(*(cast_tensor(x, dtypes.bool) for x in convert_operands(*inputs)))

    apply_logical_op.__name__ = f"logical_{description.lower()}"
    apply_logical_op.__doc__ = _LOGICAL_DOCSTRING.format(description=description)
    return apply_logical_op


eq = _make_comparison_function(operator.eq, "==")
ne = _make_comparison_function(operator.ne, "!=")
lt = _make_comparison_function(operator.lt, "<")
le = _make_comparison_function(operator.le, "<=")
gt = _make_comparison_function(operator.gt, ">")
ge = _make_comparison_function(operator.ge, ">=")
not_equal, less, less_equal, greater, greater_equal = ne, lt, le, gt, ge
bitwise_and = _make_bitwise_function(operator.and_, "AND")
bitwise_or = _make_bitwise_function(operator.or_, "OR")
bitwise_xor = _make_bitwise_function(operator.xor, "XOR")
bitwise_not = _make_bitwise_function(operator.invert, "NOT")
logical_and = _make_logical_function(bitwise_and, "AND")
logical_or = _make_logical_function(bitwise_or, "OR")
logical_xor = _make_logical_function(bitwise_xor, "XOR")
logical_not = _make_logical_function(bitwise_not, "NOT")


def _make_shift_function(name: str, symbol: str) -> Binary:
    op = Op(name, lambda xp, a, b: getattr(xp, name)(a, b))

    def shift_bits(input: Operand, other: Operand) -> Tensor:
        a, b = promote_to_tensors(name, input, other, min_kind=Kind.INTEGER)
        if a.is_floating_point():
            raise TypeError(f"{name} requires integer operands, got {a.dtype}; use .long()")
        check_condition(
            b >= 0, ValueError(f"{name} requires other >= 0, got a negative shift count")
        )
        return op(a, b)

    shift_bits.__name__ = name
    shift_bits.__doc__ = _SHIFT_DOCSTRING.format(symbol=symbol)
    return shift_bits


bitwise_left_shift = _make_shift_function("bitwise_left_shift", "<<")
bitwise_right_shift = _make_shift_function("bitwise_right_shift", ">>")

_where = Op(
    "where",
    lambda xp, condition, a, b: xp.where(condition, a, b),
    None,
    lambda xp, grad, condition: xp.mask(grad, condition),
    lambda xp, grad, condition: xp.mask(grad, ~condition),
    is_pointwise=True,
)


@overload
def where(condition: Operand) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Operand, input: Operand, other: Operand) -> Tensor: ...
def where(condition: Operand, input: Operand = None, other: Operand = None) -> Any:
    """Select `input` where `condition` is true, and `other` elsewhere.

    Args:
        condition: A bool tensor.
        input: The values where `condition` is true, a tensor or a number.
        other: The values where `condition` is false, a tensor or a number.

    Returns:
        A tensor with the broadcast shape, or `nonzero(condition, as_tuple=True)` if `input` and
        `other` are both None.

    Raises:
        TypeError: If `input` and `other` are given and `condition` is not bool.
    """
    if input is None and other is None:
        return nonzero(condition, as_tuple=True)
    condition = convert_operand(
        condition, next((x for x in (input, other) if isinstance(x, Tensor)), None)
    )
    if condition.dtype is not dtypes.bool:
        raise TypeError(
            f"a mask or condition must be boolean, got {condition.dtype}; use .bool() or a "
            "comparison"
        )
    if not isinstance(input, Tensor) and not isinstance(other, Tensor):
        if is_number(input):
            dtype = dtypes.DEFAULT_DTYPES[get_number_kind(input)]
            input = make_full_tensor(condition.backend, (), input, dtype)
        else:
            input = move_tensor(convert_operand(input), condition.backend)
    return _where(condition, *promote_to_tensors("where", input, other))


def masked_fill(input: Operand, mask: Operand, value: Operand) -> Tensor:
    """Return a copy of `input` with `value` where `mask` is true.

    Args:
        input: The input tensor.
        mask: A bool tensor that broadcasts with `input`.
        value: The fill value, a number or a tensor.

    Returns:
        A tensor with the dtype of `input`.

    Raises:
        TypeError: If `mask` is not bool.
        OverflowError: If `value` is out of range for the dtype of `input`.
    """
    x = convert_operand(input)
    fill = convert_like(value, x)
    if isinstance(value, Tensor) and x.dtype.is_half and value.dtype is not x.dtype:
        is_in_range = fill.isfinite() | ~move_tensor(value, x.backend).isfinite()
        check_condition(is_in_range, make_float_overflow_error("masked_fill's value", x.dtype))
    return where(mask, fill, x)


def isclose(
    input: Operand, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Return `abs(input - other) <= atol + rtol * abs(other)`, elementwise.

    Args:
        input: The first operand.
        other: The second operand, a tensor or a number.
        rtol: The tolerance relative to `other`.
        atol: The absolute tolerance.
        equal_nan: Whether two NaN values are considered close.

    Returns:
        A bool tensor with the broadcast shape.
    """
    a, b = wrap_numbers(promote_for_comparison("isclose", input, other, Kind.FLOAT))
    difference = (a - b).abs()
    is_close = (a == b) | (difference.isfinite() & (difference <= b.abs() * rtol + atol))
    return is_close | (a.isnan() & b.isnan()) if equal_nan else is_close


def allclose(
    input: Operand, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Return whether `isclose` is true for every element.

    Args:
        input: The first operand.
        other: The second operand, a tensor or a number.
        rtol: The tolerance relative to `other`.
        atol: The absolute tolerance.
        equal_nan: Whether two NaN values are considered close.

    Returns:
        A Python bool.
    """
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Operand, other: Operand) -> bool:
    """Return whether two tensors have the same shape and values.

    Args:
        input: The first operand.
        other: The second operand.

    Returns:
        A Python bool.
    """
    a, b = convert_operands(input, other)
    return a.shape == b.shape and bool((a == b).all())
