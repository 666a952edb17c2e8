"""Reads the contents of Python objects without running their code."""

from __future__ import annotations

import array
import functools
import gc
import inspect
import threading
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

ABSENT = object()
LRU_CACHE_TYPE = type(functools.cache(len))
DICT_VIEW_TYPES: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))

_STRUCTURAL_FIELDS = ("__dict__", "__class__", "__weakref__", "__mro__", "__annotations__")


def is_array_like(obj: Any) -> bool:
    is_buffer = isinstance(obj, array.array | bytearray | memoryview)
    return is_buffer or any(hasattr(type(obj), name) for name in ("__array__", "__dlpack__"))


def get_member_function(member: Any) -> FunctionType | None:
    """Return the function of a method, a static or class method, or a property."""
    if issubclass(type(member), property):
        member = member.fget
    elif type(member) in (staticmethod, classmethod):
        member = member.__func__
    return member if type(member) is FunctionType else None


def get_closure_cells(function: FunctionType) -> dict[str, CellType]:
    """Return the variables that `function` has captured, except those not yet assigned."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if gc.get_referents(cell) and name != "__class__"}


def get_instance_dict(obj: Any) -> dict[str, Any]:
    has_dict = type(obj).__dictoffset__ or issubclass(type(obj), threading.local)
    return vars(obj) if has_dict else {}  # Otherwise `vars` would call `__getattr__`.


def get_slot_values(obj: Any) -> dict[str, Any]:
    """Return the value of each slot of `obj`, or `ABSENT` for one that is not set."""
    return {
        name: value
        for base in type(obj).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
        # An unset slot that a subclass overrides is unused, as in Python 3.13's `pathlib.Path`.
        if (value := _read_descriptor(member, obj)) is not ABSENT
        or inspect.getattr_static(type(obj), name) is member
    }


def get_c_fields(obj: Any, names: set[str]) -> dict[str, Any]:
    """Return those of the attributes `names` that a C base class stores, such as `__name__`."""
    fields = {}
    for base in type(obj).__mro__:
        if "__slots__" not in vars(base):
            for name in sorted((vars(base).keys() & names).difference(_STRUCTURAL_FIELDS)):
                member = inspect.getattr_static(type(obj), name, None)
                if isinstance(member, MemberDescriptorType | GetSetDescriptorType):
                    fields[name] = _read_descriptor(member, obj)
    return fields


def _read_descriptor(descriptor: Any, obj: Any) -> Any:
    try:
        return descriptor.__get__(obj)
    except (AttributeError, TypeError, ValueError):  # An empty cell raises ValueError.
        return ABSENT


def get_cache_dict(wrapper: Any) -> dict[Any, Any]:
    """Return the dict of a `functools.lru_cache` wrapper, which changes with its entries."""
    return [x for x in gc.get_referents(wrapper) if type(x) is dict and x is not vars(wrapper)][-1]


def get_cache_entries(wrapper: Any) -> dict[Any, Any]:
    """Return the results that a `functools.lru_cache` wrapper holds, by key."""
    cache = get_cache_dict(wrapper)
    if wrapper.cache_info().maxsize is None:
        return cache
    # The dict's values are list nodes. The wrapper reports each node's key and result first.
    internal_ids = {id(type(obj)) for obj in (wrapper, *cache.values())}
    referents = [x for x in gc.get_referents(wrapper) if id(x) not in internal_ids]
    return dict(zip(referents[: 2 * len(cache) : 2], referents[1::2], strict=False))
