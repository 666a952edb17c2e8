"""Less common binary elementwise functions."""

from __future__ import annotations

import math

from anygrad.backend import Array, Namespace
from anygrad.backend.dtypes import Kind
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor
from anygrad.ops.arithmetic import div, promote_division_operands, sub
from anygrad.ops.convert import Operand, as_float, cast_tensor, promote_to_tensors
from anygrad.ops.elementwise import signbit
from anygrad.ops.scalars import widen_for_scalars

__all__ = [
    "true_divide", "rsub", "fmod", "fmax", "fmin", "atan2", "arctan2", "hypot", "copysign",
    "heaviside", "logaddexp", "logaddexp2", "xlogy",
]  # fmt: skip


def _promote_to_floats(name: str, input: Operand, other: Operand) -> list[Tensor]:
    return promote_to_tensors(name, input, other, min_kind=Kind.FLOAT)


def true_divide(input: Operand, other: Operand) -> Tensor:
    """Return `input / other` in floating point.

    Args:
        input: The dividend.
        other: The divisor.

    Returns:
        A floating-point tensor with the broadcast shape.
    """
    return div(input, other)


def rsub(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    """Return `other - alpha * input`.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.
        alpha: The multiplier of `input`.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.
    """
    return sub(other, input, alpha=alpha)


@widen_for_scalars
def fmod(input: Operand, other: Operand) -> Tensor:
    """Return the remainder with the sign of `input`, like C's `fmod`.

    Args:
        input: The dividend.
        other: The divisor.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.

    Raises:
        ZeroDivisionError: If an integer division has a zero divisor.
    """
    a, b = promote_division_operands("fmod", input, other)
    if not a.is_floating_point():
        return a - div(a, b, rounding_mode="trunc") * b
    return (-(-a % b.abs())).where(a < 0, a % b.abs())


def fmax(input: Operand, other: Operand) -> Tensor:
    """Return the elementwise maximum, ignoring NaN unless both operands are NaN.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.
    """
    a, b = promote_to_tensors("fmax", input, other)
    return a.where((a >= b) | b.isnan(), b)


def fmin(input: Operand, other: Operand) -> Tensor:
    """Return the elementwise minimum, ignoring NaN unless both operands are NaN.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.
    """
    a, b = promote_to_tensors("fmin", input, other)
    return a.where((a <= b) | b.isnan(), b)


def _compute_atan2_vjp(xp: Namespace, grad: Array, numerator: Array, a: Array, b: Array) -> Array:
    squared_norm = a * a + b * b
    return xp.chain(grad, xp.where(squared_norm == 0.0, 0.0, numerator / squared_norm))


_atan2 = Op(
    "atan2",
    lambda xp, a, b: xp.atan2(a, b),
    lambda xp, grad, a, b: _compute_atan2_vjp(xp, grad, b, a, b),
    lambda xp, grad, a, b: _compute_atan2_vjp(xp, grad, -a, a, b),
)
_hypot = Op(
    "hypot",
    lambda xp, a, b: xp.hypot(a, b),
    lambda xp, grad, a, out: xp.chain(grad, a / out),
    lambda xp, grad, b, out: xp.chain(grad, b / out),
)


@widen_for_scalars
def atan2(input: Operand, other: Operand) -> Tensor:
    """Return the angle of the point `(other, input)`, in radians.

    Args:
        input: The y coordinate.
        other: The x coordinate.

    Returns:
        A floating-point tensor with the broadcast shape.
    """
    return _atan2(*_promote_to_floats("atan2", input, other))


arctan2 = atan2


@widen_for_scalars
def hypot(input: Operand, other: Operand) -> Tensor:
    """Return `sqrt(input**2 + other**2)`.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.

    Returns:
        A floating-point tensor with the broadcast shape.
    """
    return _hypot(*_promote_to_floats("hypot", input, other))


def copysign(input: Operand, other: Operand) -> Tensor:
    """Return the magnitude of `input` with the sign of `other`.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.

    Returns:
        A floating-point tensor with the broadcast shape.
    """
    a, b = _promote_to_floats("copysign", input, other)
    return (-a.abs()).where(signbit(b), a.abs())


def heaviside(input: Operand, values: Operand) -> Tensor:
    """Return the step function: 0 where `input < 0`, 1 where `input > 0`, else `values`.

    Args:
        input: The first operand, a tensor or a number.
        values: The result where `input` is zero.

    Returns:
        A tensor with the broadcast shape and the promoted dtype.
    """
    a, b = promote_to_tensors("heaviside", input, values)
    return b.detach().where(a == 0, cast_tensor(a > 0, a.dtype))


def _compute_logaddexp(xp: Namespace, a: Array, b: Array) -> Array:
    difference = xp.where(a == b, 0.0, xp.abs(a - b))  # inf - inf would be NaN.
    return xp.maximum(a, b) + xp.log1p(xp.exp(-difference))


def _compute_logaddexp_vjp(xp: Namespace, grad: Array, operand: Array, result: Array) -> Array:
    difference = operand - xp.where(result == -math.inf, 0.0, result)
    return xp.chain(grad, xp.exp(xp.where(operand == math.inf, 0.0, difference)))


_logaddexp = Op(
    "logaddexp",
    _compute_logaddexp,
    lambda xp, grad, a, out: _compute_logaddexp_vjp(xp, grad, a, out),
    lambda xp, grad, b, out: _compute_logaddexp_vjp(xp, grad, b, out),
    is_pointwise=True,
)


@widen_for_scalars
def logaddexp(input: Operand, other: Operand) -> Tensor:
    """Return `log(exp(input) + exp(other))`, without overflow.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.

    Returns:
        A floating-point tensor with the broadcast shape.
    """
    a, b = _promote_to_floats("logaddexp", input, other)
    return cast_tensor(_logaddexp(a, b), a.dtype)  # NumPy's `where` upcasts bfloat16.


@widen_for_scalars
def logaddexp2(input: Operand, other: Operand) -> Tensor:
    """Return `log2(2**input + 2**other)`, without overflow.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.

    Returns:
        A floating-point tensor with the broadcast shape.
    """
    a, b = _promote_to_floats("logaddexp2", input, other)
    return logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


def _multiply_by_log(factor: Tensor, logarithm: Tensor, argument: Tensor) -> Tensor:
    """Return `factor * logarithm`, or zero where `factor` is zero and `argument` is not NaN."""
    is_zero = (factor == 0) & ~logarithm.isfinite() & ~argument.isnan()
    return factor * logarithm.masked_fill(is_zero, 0)


@widen_for_scalars
def xlogy(input: Operand, other: Operand) -> Tensor:
    """Return `input * log(other)`, or zero where `input` is zero and `other` is not NaN.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.

    Returns:
        A floating-point tensor with the broadcast shape.
    """
    a, b = _promote_to_floats("xlogy", input, other)
    return _multiply_by_log(a, b.log(), b)


@widen_for_scalars
def xlog1py(input: Operand, other: Operand) -> Tensor:
    """Return `input * log1p(other)`, or zero where `input` is zero and `other` is not NaN.

    Args:
        input: The first operand, a tensor or a number.
        other: The second operand, a tensor or a number.

    Returns:
        A floating-point tensor with the broadcast shape.
    """
    a, b = _promote_to_floats("xlog1py", input, other)
    return _multiply_by_log(a, b.log1p(), b)


def entr(input: Operand) -> Tensor:
    """Return the entropy term `-input * log(input)`: 0 at zero, and `-inf` below zero.

    Args:
        input: The input tensor.

    Returns:
        A floating-point tensor with the shape of `input`.
    """
    x = as_float(input)
    return (-xlogy(x, x)).masked_fill(x < 0, -math.inf)
