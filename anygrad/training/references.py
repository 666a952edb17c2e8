"""Finds the objects that a user's function or dataset refers to."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

from anygrad.core.stack_frames import is_library_module
from anygrad.core.tensor import Tensor
from anygrad.nn import Module

_MAX_DEPTH = 6
_MAX_CONTAINER_ITEMS = 64


def find_referenced(roots: Iterable[Any], cls: Any) -> list[Any]:
    """Return the instances of `cls` that `roots` reach, in breadth-first order.

    References are attributes, container items, and the closures and globals of the user's code.
    """
    instances, level = [], list(roots)
    visited: dict[int, Any] = {}
    for _ in range(_MAX_DEPTH):
        next_level: list[Any] = []
        for obj in level:
            if id(obj) in visited:
                continue
            visited[id(obj)] = obj
            if isinstance(obj, cls):
                instances.append(obj)
            else:
                next_level.extend(_list_references(obj))
        level = next_level
    return instances


def _list_references(obj: Any) -> Iterator[Any]:
    if isinstance(obj, dict | list | tuple):
        yield from islice(obj.values() if isinstance(obj, dict) else obj, _MAX_CONTAINER_ITEMS)
    elif isinstance(obj, partial):
        yield from (obj.func, *obj.args, *obj.keywords.values())
    elif isinstance(obj, MethodType):
        yield from (obj.__self__, obj.__func__)
    elif isinstance(obj, FunctionType):
        for cell in obj.__closure__ or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                yield cell.cell_contents
        if not is_library_module(str(obj.__module__)):
            yield from obj.__defaults__ or ()
            yield from map(obj.__globals__.get, obj.__code__.co_names)
    elif not (isinstance(obj, Tensor | type) or inspect.ismodule(obj)):
        yield from getattr(obj, "__dict__", {}).values()
        if not is_library_module(type(obj).__module__):
            names = ["forward"] if isinstance(obj, Module) else ["__call__", "__getitem__"]
            yield from (getattr(type(obj), name, None) for name in [*names, "__iter__"])
