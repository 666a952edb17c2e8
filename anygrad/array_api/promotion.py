"""Binary functions with the array API's type promotion, in which 0-d arrays participate fully."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from anygrad import ops
from anygrad.backend import dtypes
from anygrad.core.tensor import Tensor
from anygrad.ops import array_api
from anygrad.ops.convert import Operand, cast_tensor

_DOCSTRING_TEMPLATE = """Return `{name}(x1, x2)`, with the array API's type promotion.

Args:
    x1: The first operand.
    x2: The second operand. Tensors of one dtype kind are cast to their common dtype.
    **options: The function's keyword arguments, if it has any.
"""


def promote_pair(x1: Operand, x2: Operand) -> tuple[Any, Any]:
    """Cast two tensors of one kind to a common dtype. The standard leaves mixed kinds undefined."""
    if isinstance(x1, Tensor) and isinstance(x2, Tensor) and x1.dtype.kind is x2.dtype.kind:
        dtype = dtypes.promote_types(x1.dtype, x2.dtype)
        return cast_tensor(x1, dtype), cast_tensor(x2, dtype)
    return x1, x2


def add_promotion(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return `function` with `promote_pair` applied to its first two arguments."""

    @functools.wraps(function)
    def call_with_promotion(x1: Operand, x2: Operand, /, **options: Any) -> Tensor:
        return function(*promote_pair(x1, x2), **options)

    call_with_promotion.__doc__ = _DOCSTRING_TEMPLATE.format(name=function.__name__)
    return call_with_promotion


def floor_divide(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `floor(x1 / x2)`, even for infinite operands, where `//` follows Python instead.

    Args:
        x1: The dividend.
        x2: The divisor.
    """
    x1, x2 = promote_pair(x1, x2)
    result = ops.floor_divide(x1, x2)
    if not result.is_floating_point():
        return result
    is_infinite = (abs(x1) == math.inf) | (abs(x2) == math.inf)
    return ops.where(is_infinite, ops.divide(x1, x2).detach(), result)


def where(condition: Tensor, x1: Operand, x2: Operand, /) -> Tensor:
    """Return `x1` where `condition` is true, and `x2` elsewhere.

    Args:
        condition: A boolean tensor.
        x1: The values for true elements.
        x2: The values for false elements.
    """
    return ops.where(condition, *promote_pair(x1, x2))


add = add_promotion(ops.add)
atan2 = add_promotion(ops.atan2)
bitwise_and = add_promotion(ops.bitwise_and)
bitwise_left_shift = add_promotion(ops.bitwise_left_shift)
bitwise_or = add_promotion(ops.bitwise_or)
bitwise_right_shift = add_promotion(ops.bitwise_right_shift)
bitwise_xor = add_promotion(ops.bitwise_xor)
copysign = add_promotion(ops.copysign)
divide = add_promotion(ops.divide)
equal = add_promotion(array_api.equal)
greater = add_promotion(ops.greater)
greater_equal = add_promotion(ops.greater_equal)
hypot = add_promotion(ops.hypot)
isin = add_promotion(ops.isin)
less = add_promotion(ops.less)
less_equal = add_promotion(ops.less_equal)
logaddexp = add_promotion(ops.logaddexp)
matmul = add_promotion(ops.matmul)
maximum = add_promotion(ops.maximum)
minimum = add_promotion(ops.minimum)
multiply = add_promotion(ops.multiply)
not_equal = add_promotion(ops.not_equal)
pow = add_promotion(ops.pow)
remainder = add_promotion(ops.remainder)
searchsorted = add_promotion(ops.searchsorted)
subtract = add_promotion(ops.subtract)
tensordot = add_promotion(array_api.tensordot)
vecdot = add_promotion(array_api.vecdot)
