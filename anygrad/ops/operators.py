"""The Python operators of `Tensor`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anygrad.core.tensor import Tensor
from anygrad.ops import indexing
from anygrad.ops.convert import Operand
from anygrad.ops.method_table import MethodTable

Method = Callable[..., Tensor]


def _as_method(function: Method) -> Callable[[Any], Tensor]:
    return function


def _make_reflected_operator(function: Method) -> Callable[[Any, Operand], Tensor]:
    return lambda self, other: function(other, self)


def _make_equality_operator(compare: Method) -> Callable[[Any, object], Tensor]:
    # `tensor == None` and `tensor in names` must compare by identity, not elementwise.
    return lambda self, other: (
        NotImplemented if other is None or isinstance(other, str) else compare(self, other)
    )


class Operators(MethodTable):
    """The special methods that map Python operators to tensor functions."""

    __getitem__, __setitem__ = indexing.getitem, indexing.setitem
    __neg__, __abs__, __invert__ = MethodTable.neg, MethodTable.abs, MethodTable.bitwise_not
    __pos__ = _as_method(lambda self: self)
    __add__ = MethodTable.add
    __radd__ = _make_reflected_operator(MethodTable.add)
    __iadd__ = MethodTable.add_
    __sub__ = MethodTable.sub
    __rsub__ = _make_reflected_operator(MethodTable.sub)
    __isub__ = MethodTable.sub_
    __mul__ = MethodTable.mul
    __rmul__ = _make_reflected_operator(MethodTable.mul)
    __imul__ = MethodTable.mul_
    __truediv__ = MethodTable.div
    __rtruediv__ = _make_reflected_operator(MethodTable.div)
    __itruediv__ = MethodTable.div_
    __floordiv__ = MethodTable.floor_divide
    __rfloordiv__ = _make_reflected_operator(MethodTable.floor_divide)
    __ifloordiv__ = MethodTable.floor_divide_
    __mod__ = MethodTable.remainder
    __rmod__ = _make_reflected_operator(MethodTable.remainder)
    __imod__ = MethodTable.remainder_
    __pow__ = MethodTable.pow
    __rpow__ = _make_reflected_operator(MethodTable.pow)
    __ipow__ = MethodTable.pow_
    __matmul__ = MethodTable.matmul
    __rmatmul__ = _make_reflected_operator(MethodTable.matmul)
    __and__ = MethodTable.bitwise_and
    __rand__ = _make_reflected_operator(MethodTable.bitwise_and)
    __iand__ = MethodTable.bitwise_and_
    __or__ = MethodTable.bitwise_or
    __ror__ = _make_reflected_operator(MethodTable.bitwise_or)
    __ior__ = MethodTable.bitwise_or_
    __xor__ = MethodTable.bitwise_xor
    __rxor__ = _make_reflected_operator(MethodTable.bitwise_xor)
    __ixor__ = MethodTable.bitwise_xor_
    __lshift__, __rshift__ = MethodTable.bitwise_left_shift, MethodTable.bitwise_right_shift
    __rlshift__ = _make_reflected_operator(__lshift__)
    __rrshift__ = _make_reflected_operator(__rshift__)
    __ilshift__, __irshift__ = MethodTable.bitwise_left_shift_, MethodTable.bitwise_right_shift_
    __lt__, __le__, __gt__, __ge__ = MethodTable.lt, MethodTable.le, MethodTable.gt, MethodTable.ge
    __eq__ = _make_equality_operator(MethodTable.eq)  # type: ignore[assignment]
    __ne__ = _make_equality_operator(MethodTable.ne)  # type: ignore[assignment]
    __hash__ = object.__hash__
