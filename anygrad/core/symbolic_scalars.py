"""Symbolic Python scalars, which may change between compiled calls without a recompilation."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from anygrad.core.context import ScalarTracerProtocol, context


def get_concrete_value(value: Any) -> Any:
    """Return `value` with each `SymScalar` replaced by its current value."""
    if type(value) is tuple:
        return tuple(map(get_concrete_value, value))
    return value.value if type(value) is SymScalar else value


class SymScalar:
    """A number read from a `TrackedDict` during tracing.

    Arithmetic on it is traced, and evaluated again on each call. Any other use adds a guard.
    """

    __slots__ = ("value", "name", "scalar_tracer", "__weakref__")

    def __init__(self, value: float, name: str, scalar_tracer: ScalarTracerProtocol) -> None:
        self.value, self.name, self.scalar_tracer = value, name, scalar_tracer

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # So that `isinstance(lr, float)` is also true during tracing.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.specialize(), name)

    def specialize(self) -> Any:
        """Return the concrete value, and guard the trace on it."""
        self.scalar_tracer.guard_result("{}", (self,), self.value)
        return self.value

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self.value), (self.specialize(),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.specialize(), dtype)


def _make_operator_method(
    function: Callable[..., Any], template: str, is_reflected: bool = False
) -> Any:
    def apply_operator(self: SymScalar, *others: Any) -> Any:
        if any(isinstance(other, np.generic) for other in others):
            arguments = (self.specialize(), *others)
            return function(*(reversed(arguments) if is_reflected else arguments))
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        value = function(*get_concrete_value(operands))
        if type(value) in (int, float):
            return self.scalar_tracer.trace_arithmetic(template, operands, value)
        self.scalar_tracer.guard_result(template, operands, value)
        return value

    return apply_operator


def _make_specializing_method(function: Callable[..., Any]) -> Any:
    return lambda self, *args: function(self.specialize(), *args)


_ARITHMETIC_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
}  # fmt: skip
_COMPARISON_OPERATORS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "ge": ">=", "gt": ">"}
_CONVERSIONS: dict[str, Callable[..., Any]] = {
    "float": float, "int": int, "index": operator.index, "round": round, "hash": hash,
    "repr": repr, "str": str, "format": format, "divmod": divmod,
    "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc,
}  # fmt: skip

for _name, _symbol in (_ARITHMETIC_OPERATORS | _COMPARISON_OPERATORS).items():
    setattr(
        SymScalar,
        f"__{_name}__",
        _make_operator_method(getattr(operator, _name), f"{{}} {_symbol} {{}}"),
    )
for _name, _symbol in _ARITHMETIC_OPERATORS.items():
    setattr(
        SymScalar,
        f"__r{_name}__",
        _make_operator_method(getattr(operator, _name), f"{{}} {_symbol} {{}}", True),
    )
for _name, _template in {"neg": "-{}", "pos": "+{}", "abs": "abs({})"}.items():
    setattr(SymScalar, f"__{_name}__", _make_operator_method(getattr(operator, _name), _template))
for _name, _function in _CONVERSIONS.items():
    setattr(SymScalar, f"__{_name}__", _make_specializing_method(_function))
SymScalar.__bool__ = _make_operator_method(bool, "bool({})")  # type: ignore[attr-defined]


class TrackedDict(dict[Any, Any]):
    """A dict of hyperparameters or counters, whose numbers are inputs of compiled functions.

    During tracing, reading a number (or a tuple of numbers) returns a `SymScalar`, and every
    compiled call repeats each write of a number.
    """

    __slots__ = ("version", "__weakref__")
    version: int  # Incremented on mutation, so that a compiled call need not read every entry.

    def __new__(cls, *args: Any, **kwargs: Any) -> TrackedDict:
        self = super().__new__(cls)
        self.version = 0
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.update(*args, **kwargs)

    def __getitem__(self, key: Hashable) -> Any:
        value = dict.__getitem__(self, key)
        tracer = context.tracer
        return value if tracer is None else tracer.scalar_tracer.read_scalar(self, key, value)

    def __setitem__(self, key: Hashable, value: Any) -> None:
        if isinstance(value, np.generic):
            value = value.item()
        if context.tracer is not None:
            context.tracer.scalar_tracer.write_scalar(self, key, value)
        dict.__setitem__(self, key, get_concrete_value(value))
        self.version += 1

    def __delitem__(self, key: Hashable) -> None:
        dict.__delitem__(self, key)
        self.version += 1

    def __iter__(self) -> Iterator[Any]:
        return dict.__iter__(self)  # Defining this makes `dict(self)` go through `__getitem__`.

    def __ior__(self, other: Any) -> TrackedDict:  # type: ignore[misc]
        self.update(other)
        return self

    def get(self, key: Hashable, default: Any = None) -> Any:
        return self[key] if key in self else default

    def setdefault(self, key: Hashable, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def copy(self) -> dict[Any, Any]:
        return dict(self)

    # dict's own versions of these would bypass the methods above.
    items, values = Mapping.items, Mapping.values  # type: ignore[assignment]
    update, clear = MutableMapping.update, MutableMapping.clear
    popitem = MutableMapping.popitem

    def pop(self, key: Hashable, *default: Any) -> Any:
        if key not in self:
            return dict.pop(self, key, *default)
        value = self[key]
        del self[key]
        return value


class RandomState(TrackedDict):
    """A generator's key and counter. Hold `random_state_lock` across each read-modify-write."""

    __slots__ = ()


random_state_lock = threading.RLock()
