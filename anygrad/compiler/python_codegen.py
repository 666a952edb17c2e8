"""Utilities for generating Python source."""

from __future__ import annotations

import keyword
import math
import weakref
from collections.abc import Iterable
from typing import Any


class GlobalsTable:
    """The globals of generated code. User text is always bound to a name, never inlined."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.fingerprint: list[Any] = []  # Equal for two tables that bind equivalent objects.
        self._names: dict[int, str] = {}

    def bind_object(self, obj: Any) -> str:
        """Return the name that is bound to `obj`, by identity."""
        if id(obj) not in self._names:
            self._names[id(obj)] = self.add_global(obj, id(obj))
        return self._names[id(obj)]

    def bind_weakly(self, obj: Any) -> None:
        """Make `bind_object(obj)` dereference a weak reference, unless `obj` is already bound."""
        if id(obj) not in self._names:
            self._names[id(obj)] = f"{self.add_global(weakref.ref(obj), id(obj))}()"

    def is_weak(self, obj: Any) -> bool:
        return self.bind_object(obj).endswith("()")

    def emit_literal(self, value: Any) -> str:
        """Return an expression for `value`, which is identified by equality."""
        if (
            value is None
            or type(value) in (bool, int)
            or (type(value) is float and math.isfinite(value))
        ):
            return f"({value!r})" if repr(value).startswith("-") else repr(value)
        return self.bind_value(value)

    def bind_value(self, value: Any) -> str:
        """Return a new name for `value`, which is identified by equality."""
        return self.add_global(
            value, (type(value), repr(value) if isinstance(value, float) else value)
        )

    def emit_attribute(self, owner: str, name: str) -> str:
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return f"{owner}.{name}"
        return f"getattr({owner}, {self.emit_literal(name)})"

    def add_global(self, obj: Any, identity: Any) -> str:
        """Return a new name for `obj`. Objects with an equal `identity` are interchangeable."""
        name = f"k{len(self.objects)}"
        self.objects[name] = obj
        self.fingerprint.append(identity)
        return name


def format_tuple(items: Iterable[str]) -> str:
    """Return the source of a tuple expression or assignment target."""
    return f"({''.join(f'{item}, ' for item in items)})"


def compile_function(name: str, parameters: str, body: list[str], namespace: dict[str, Any]) -> Any:
    """Return the function with the source lines `body`, and `namespace` as its globals."""
    source = "\n    ".join([f"def {name}({parameters}):", *(body or ["pass"])])
    namespace["__name__"] = __name__  # So that the tracer treats this code as library code.
    exec(compile(source, f"<anygrad {name}>", "exec"), namespace)
    return namespace.pop(name)  # In its own globals, it would form a reference cycle.
