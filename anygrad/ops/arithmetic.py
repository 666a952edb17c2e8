"""Binary and ternary arithmetic, with broadcasting and type promotion."""

from __future__ import annotations

import math
from typing import Any, Literal

from anygrad.backend import Array, Namespace, dtypes
from anygrad.backend.dtypes import Kind
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor
from anygrad.ops.autocast_policy import autocast_to_float32
from anygrad.ops.convert import (
    Operand,
    are_same_float_type,
    cast_tensor,
    promote_operands,
    promote_to_tensors,
    upcast_half,
)
from anygrad.ops.indexing import check_condition
from anygrad.ops.scalars import is_float_with_number, saturate_bound, widen_for_scalars

__all__ = [
    "add", "sub", "mul", "div", "floor_divide", "remainder", "pow", "maximum", "minimum", "clamp",
    "clip", "clamp_min", "clamp_max", "lerp", "addcmul", "addcdiv", "subtract", "multiply",
    "divide",
]  # fmt: skip

_add = Op(
    "add", lambda xp, a, b: a + b, lambda xp, grad: grad, lambda xp, grad: grad, is_pointwise=True
)
_sub = Op(
    "sub", lambda xp, a, b: a - b, lambda xp, grad: grad, lambda xp, grad: -grad, is_pointwise=True
)
_mul = Op(
    "mul",
    lambda xp, a, b: a * b,
    lambda xp, grad, b: xp.chain(grad, b),
    lambda xp, grad, a: xp.chain(grad, a),
    is_pointwise=True,
)
_mul_scalar = Op(
    "mul",
    lambda xp, x, factor: x * factor,
    lambda xp, grad, factor: grad * factor,
    is_pointwise=True,
)
_div = Op(
    "div",
    lambda xp, a, b: a / b,
    lambda xp, grad, b: xp.chain(grad, 1.0 / b),
    lambda xp, grad, a, b: xp.chain(grad, -(a / b) / b),
    is_pointwise=True,
)
_div_scalar = Op(
    "div",
    lambda xp, x, divisor: x / divisor,
    lambda xp, grad, divisor: grad / divisor,
    is_pointwise=True,
)
_floor_divide = Op("floor_divide", lambda xp, a, b: xp.floor_divide(a, b))
_remainder = Op(
    "remainder",
    lambda xp, a, b: xp.remainder(a, b),
    lambda xp, grad: grad,
    lambda xp, grad, a, b: -grad * xp.floor_divide(a, b),
)


_add_scaled = Op(
    "add",
    # This operand order lets NumPy reuse the temporary array.
    lambda xp, a, b, alpha: b * alpha + a,
    lambda xp, grad: grad,
    lambda xp, grad, alpha: grad * alpha,
    is_pointwise=True,
)


def add(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    """Return `input + alpha * other`.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.
        alpha: The multiplier of `other`.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.
    """
    if are_same_float_type(input, other):
        if type(alpha) is int and alpha == 1:
            return _add(input, other)
        if type(alpha) is float and 0.0 < abs(alpha) < math.inf:
            return _add_scaled(input, other, alpha)
    elif type(alpha) is int and alpha == 1:
        if is_float_with_number(input, other):
            return _add(input, float(other))
        if is_float_with_number(other, input):
            return _add(float(input), other)
    return _promote_and_add(input, other, alpha)


@widen_for_scalars
def _promote_and_add(input: Operand, other: Operand, alpha: float) -> Tensor:
    a, b = _promote_addends("add", input, other, alpha)
    return a | b if _is_boolean(a, b) else _add(a, b)


def sub(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    """Return `input - alpha * other`.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.
        alpha: The multiplier of `other`.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.

    Raises:
        TypeError: If both operands are bool.
    """
    if type(alpha) is int and alpha == 1:
        if are_same_float_type(input, other):
            return _sub(input, other)
        if is_float_with_number(input, other):
            return _sub(input, float(other))
        if is_float_with_number(other, input):
            return _sub(float(input), other)
    return _promote_and_sub(input, other, alpha)


@widen_for_scalars
def _promote_and_sub(input: Operand, other: Operand, alpha: float) -> Tensor:
    a, b = _promote_addends("sub", input, other, alpha)
    if _is_boolean(a, b):
        raise TypeError(
            "sub does not support two bool operands; use ^ or ~, or convert them with .float()"
        )
    return _sub(a, b)


def mul(input: Operand, other: Operand) -> Tensor:
    """Return `input * other`, elementwise.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.
    """
    if are_same_float_type(input, other):
        return _mul(input, other)
    if is_float_with_number(input, other):
        return _apply_scalar_op(_mul_scalar, _mul, input, float(other))
    if is_float_with_number(other, input):
        return _apply_scalar_op(_mul_scalar, _mul, other, float(input))
    return _promote_and_mul(input, other)


@widen_for_scalars
def _promote_and_mul(input: Operand, other: Operand) -> Tensor:
    a, b = promote_operands("mul", input, other)
    if not isinstance(a, Tensor):
        a, b = b, a
    if _is_boolean(a, b):
        return a & b
    return _mul(a, b) if isinstance(b, Tensor) else _apply_scalar_op(_mul_scalar, _mul, a, b)


def div(
    input: Operand, other: Operand, *, rounding_mode: Literal["floor", "trunc"] | None = None
) -> Tensor:
    """Return `input / other`, optionally rounded.

    Args:
        input: The dividend.
        other: The divisor.
        rounding_mode: None for true division, `"trunc"` to round toward zero, or `"floor"` to round
            down.

    Returns:
        The quotient; floating point if `rounding_mode` is None.

    Raises:
        ValueError: If `rounding_mode` is unknown.
        ZeroDivisionError: If a rounded integer division has a zero divisor.
    """
    if rounding_mode is None:
        if are_same_float_type(input, other):
            return _div(input, other)
        if is_float_with_number(input, other):
            return _apply_scalar_op(_div_scalar, _div, input, float(other))
    return _promote_and_div(input, other, rounding_mode)


@widen_for_scalars
def _promote_and_div(input: Operand, other: Operand, rounding_mode: str | None) -> Tensor:
    if rounding_mode is None:
        a, b = promote_operands("div", input, other, min_kind=Kind.FLOAT)
        return _div(a, b) if isinstance(b, Tensor) else _apply_scalar_op(_div_scalar, _div, a, b)
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode != "trunc":
        raise ValueError(f"rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}")
    a, b = promote_to_tensors("div", input, other)
    if a.is_floating_point():
        return (a / b).trunc()
    quotient = floor_divide(a, b)
    return quotient + ((quotient < 0) & (a % b != 0))


def _apply_scalar_op(scalar_op: Op, tensor_op: Op, x: Tensor, number: Any) -> Tensor:
    """Multiply or divide `x` by `number`.

    The VJP of `scalar_op` does not preserve a zero gradient if the derivative is not finite, so a
    `number` that is zero or not finite uses `tensor_op`.
    """
    if x._storage.dtype.is_half:  # `number` may be out of range for a half dtype.
        return cast_tensor(_apply_scalar_op(scalar_op, tensor_op, upcast_half(x), number), x.dtype)
    if type(number) is float and not 0.0 < abs(number) < math.inf:
        return tensor_op(*promote_to_tensors(tensor_op.name, x, number))
    return scalar_op(x, number)


@widen_for_scalars
def floor_divide(input: Operand, other: Operand) -> Tensor:
    """Return `input / other`, rounded down.

    Args:
        input: The dividend.
        other: The divisor.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.

    Raises:
        ZeroDivisionError: If an integer division has a zero divisor.
    """
    return _floor_divide(*promote_division_operands("floor_divide", input, other))


@widen_for_scalars
def remainder(input: Operand, other: Operand) -> Tensor:
    """Return the remainder with the sign of `other`, like Python's `%`.

    Args:
        input: The dividend.
        other: The divisor.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.

    Raises:
        ZeroDivisionError: If an integer division has a zero divisor.
    """
    return _remainder(*promote_division_operands("remainder", input, other))


def promote_division_operands(name: str, input: Operand, other: Operand) -> tuple[Tensor, Tensor]:
    """Promote both operands to tensors, and check that an integer divisor is nonzero."""
    a, b = promote_to_tensors(name, input, other, min_kind=Kind.INTEGER)
    if not a.is_floating_point() and not (type(other) is int and other):
        check_condition(b != 0, ZeroDivisionError(f"{name}: integer division by zero"))
    return a, b


def _compute_scalar_power(xp: Namespace, x: Array, exponent: Any) -> Array:
    if exponent in (0.5, -0.5):
        return xp.sqrt(x) if exponent > 0 else 1.0 / xp.sqrt(x)
    if exponent == 1:
        return xp.copy(x)
    if exponent == 2:
        return x * x
    if exponent == 3:
        return x * x * x
    if exponent == 4:
        return (x * x) * (x * x)
    return x**exponent


_constant_pow = Op(
    "pow",
    _compute_scalar_power,
    lambda xp, grad, x, exponent: (
        xp.chain(grad, exponent * _compute_scalar_power(xp, x, exponent - 1))
        if exponent
        else xp.zeros_like(grad)
    ),
    is_pointwise=True,
)
_pow = Op(
    "pow",
    lambda xp, a, b: a**b,
    lambda xp, grad, a, b: xp.chain(grad, xp.where(b == 0.0, 0.0, b * a ** (b - 1.0))),
    lambda xp, grad, a, b, out: xp.chain(
        grad, out * xp.log(xp.where((a == 0.0) & (b >= 0.0), 1.0, a))
    ),
)


def pow(input: Operand, exponent: Operand) -> Tensor:
    """Return `input ** exponent`, elementwise.

    Args:
        input: The base, a tensor or a number.
        exponent: The exponent, a tensor or a number.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.

    Raises:
        ValueError: If the operands are integers and an exponent is negative.
    """
    if is_float_with_number(input, exponent):
        # A kernel can branch on an integer, which is a constant, but not on a float.
        return _constant_pow(input, int(exponent) if exponent in (2, 3, 4) else float(exponent))
    operands = (input, exponent)
    return _promote_and_pow(
        *(autocast_to_float32(x) if isinstance(x, Tensor) else x for x in operands)
    )


@widen_for_scalars
def _promote_and_pow(input: Operand, exponent: Operand) -> Tensor:
    a, b = promote_operands("pow", input, exponent, min_kind=Kind.INTEGER)
    negative_exponent_error = ValueError(
        "pow: an integer input does not support a negative exponent; convert input with .float()"
    )
    if not isinstance(b, Tensor):
        if not a.is_floating_point() and b < 0:
            raise negative_exponent_error
        return _constant_pow(a, b)
    a, b = promote_to_tensors("pow", a, b)
    if not b.is_floating_point():
        check_condition(b >= 0, negative_exponent_error)
    return _pow(a, b)


def _split_grad_on_ties(xp: Namespace, grad: Array, is_unselected: Array, is_tie: Array) -> Array:
    return xp.where(is_unselected, 0.0, xp.where(is_tie, grad * 0.5, grad))


_maximum = Op(
    "maximum",
    lambda xp, a, b: xp.maximum(a, b),
    lambda xp, grad, a, b: _split_grad_on_ties(xp, grad, a < b, a == b),
    lambda xp, grad, a, b: _split_grad_on_ties(xp, grad, b < a, a == b),
    is_pointwise=True,
)
_minimum = Op(
    "minimum",
    lambda xp, a, b: xp.minimum(a, b),
    lambda xp, grad, a, b: _split_grad_on_ties(xp, grad, a > b, a == b),
    lambda xp, grad, a, b: _split_grad_on_ties(xp, grad, b > a, a == b),
    is_pointwise=True,
)
_clamp_min = Op(
    "clamp",
    lambda xp, x, bound: xp.maximum(x, bound),
    lambda xp, grad, x, bound: xp.mask(grad, x >= bound),
    lambda xp, grad, x, bound: xp.mask(grad, x < bound),
    is_pointwise=True,
)
_clamp_max = Op(
    "clamp",
    lambda xp, x, bound: xp.minimum(x, bound),
    lambda xp, grad, x, bound: xp.mask(grad, x <= bound),
    lambda xp, grad, x, bound: xp.mask(grad, x > bound),
    is_pointwise=True,
)


def _saturate_pair(a: Operand, b: Operand, *, is_upper: bool) -> tuple[Operand, Operand]:
    return saturate_bound(a, b, is_upper=is_upper), saturate_bound(b, a, is_upper=is_upper)


def maximum(input: Operand, other: Operand) -> Tensor:
    """Return the elementwise maximum. Equal operands each receive half of the gradient.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.
    """
    a, b = promote_operands("maximum", *_saturate_pair(input, other, is_upper=False))
    return a | b if _is_boolean(a, b) else _maximum(a, b)


def minimum(input: Operand, other: Operand) -> Tensor:
    """Return the elementwise minimum. Equal operands each receive half of the gradient.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.
    """
    a, b = promote_operands("minimum", *_saturate_pair(input, other, is_upper=True))
    return a & b if _is_boolean(a, b) else _minimum(a, b)


def clamp_min(input: Operand, min: Operand) -> Tensor:
    """Replace each element below `min` with `min`.

    Args:
        input: The input tensor.
        min: The lower bound, a tensor or a number.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.
    """
    bound = saturate_bound(min, input, is_upper=False)
    return _clamp_min(*promote_operands("clamp", input, bound, min_kind=Kind.INTEGER))


def clamp_max(input: Operand, max: Operand) -> Tensor:
    """Replace each element above `max` with `max`.

    Args:
        input: The input tensor.
        max: The upper bound, a tensor or a number.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.
    """
    bound = saturate_bound(max, input, is_upper=True)
    return _clamp_max(*promote_operands("clamp", input, bound, min_kind=Kind.INTEGER))


def clamp(input: Operand, min: Operand = None, max: Operand = None) -> Tensor:
    """Clamp each element to `[min, max]`.

    Args:
        input: The input tensor.
        min: The lower bound, or None.
        max: The upper bound, or None. It takes precedence where `min > max`.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.

    Raises:
        ValueError: If both bounds are None.
    """
    if min is None and max is None:
        raise ValueError("clamp requires min or max, but both are None; pass at least one bound")
    result = input if min is None else clamp_min(input, min)
    return result if max is None else clamp_max(result, max)


clip, subtract, multiply, divide = clamp, sub, mul, div


@widen_for_scalars
def lerp(input: Operand, end: Operand, weight: Operand) -> Tensor:
    """Return the linear interpolation `input + weight * (end - input)`.

    Args:
        input: The value at `weight=0`.
        end: The value at `weight=1`.
        weight: The interpolation weight, a tensor or a number.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.
    """
    input, end, weight = promote_operands("lerp", input, end, weight)
    return add(input, sub(end, input) * weight)


@widen_for_scalars
def addcmul(input: Operand, tensor1: Operand, tensor2: Operand, *, value: float = 1) -> Tensor:
    """Return `input + value * tensor1 * tensor2`.

    Args:
        input: The input tensor.
        tensor1: The first factor.
        tensor2: The second factor.
        value: The multiplier of the product.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.
    """
    input, tensor1, tensor2 = promote_to_tensors("addcmul", input, tensor1, tensor2)
    return add(input, tensor1 * tensor2, alpha=value)


@widen_for_scalars
def addcdiv(input: Operand, tensor1: Operand, tensor2: Operand, *, value: float = 1) -> Tensor:
    """Return `input + value * tensor1 / tensor2`.

    Args:
        input: The input tensor.
        tensor1: The dividend.
        tensor2: The divisor.
        value: The multiplier of the quotient.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.
    """
    input, tensor1, tensor2 = promote_to_tensors("addcdiv", input, tensor1, tensor2)
    return add(input, tensor1 / tensor2, alpha=value)


def _promote_addends(name: str, input: Operand, other: Operand, alpha: Any) -> list[Any]:
    """Return `input` and `alpha * other`, with the product computed in the promoted dtype."""
    operands = promote_operands(name, input, other)
    if type(alpha) is int and alpha == 1:
        return operands
    return promote_operands(name, operands[0], operands[1] * alpha)


def _is_boolean(a: Any, b: Any) -> bool:
    return (a if isinstance(a, Tensor) else b)._storage.dtype is dtypes.bool
