"""Python's operators for array-like classes, as calls of their namespace."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide",
    "floordiv": "floor_divide", "mod": "remainder", "pow": "pow", "matmul": "matmul",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "neg": "negative",
    "invert": "bitwise_invert", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal", "eq": "equal", "ne": "not_equal",
}  # fmt: skip


class OperatorMixin:
    """Implements array operators as calls of the instance's `xp` namespace."""

    __slots__ = ()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _make_operator(function_name: str, is_reflected: bool) -> Callable[..., Any]:
    if is_reflected:
        return lambda self, *other: getattr(self.xp, function_name)(*other, self)
    return lambda self, *other: getattr(self.xp, function_name)(self, *other)


for _name, _function in _OPERATORS.items():
    setattr(OperatorMixin, f"__{_name}__", _make_operator(_function, is_reflected=False))
    setattr(OperatorMixin, f"__r{_name}__", _make_operator(_function, is_reflected=True))
