"""Skips the guards on rarely changed state, by comparing the memory words that they depend on.

A step depends on hundreds of functions and methods, and testing each would take longer than a
small step does. CPython changes a dict's version tag on every write (from 3.14, a dict watcher
counts writes instead), so one word covers a whole module or class, and one NumPy gather reads
all such words. Each offset is found by a test at import. A guard whose offset is unknown has no
addresses, and is evaluated on every call.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from types import CellType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anygrad.core.stack_frames import is_anygrad_module
from anygrad.core.tensor import Tensor

Addresses: TypeAlias = tuple[int, ...]

_WORD_SIZE = ctypes.sizeof(ctypes.c_size_t)
_COUNTER_START = 12345
_TENSOR_SLOTS = ("_array", "_requires_grad", "_node")


class WatchedCondition(NamedTuple):
    """A condition that cannot become false unless a word at one of `addresses` changes.

    `predicate` must keep the owners of those words alive.
    """

    predicate: Callable[[], bool]
    addresses: Addresses


def _read_words(obj: object, size: int) -> list[int]:
    if sys.implementation.name != "cpython":
        return []
    return list((ctypes.c_size_t * (size // _WORD_SIZE)).from_address(id(obj)))


def _find_pointer_offset(obj: object, attribute: str) -> int | None:
    words, pointer = _read_words(obj, type(obj).__basicsize__), id(getattr(obj, attribute))
    return words.index(pointer) * _WORD_SIZE if words.count(pointer) == 1 else None


def _get_underlying_dict(namespace: Mapping[str, Any]) -> object:
    return namespace if isinstance(namespace, dict) else gc.get_referents(namespace)[0]


def _find_version_offset() -> int | None:
    """Return the offset of `ma_version_tag`, which Python 3.14 has removed."""
    cls: Any = type("Probe", (), {"member": 0})
    namespace, offset = _get_underlying_dict(vars(cls)), object.__basicsize__ + _WORD_SIZE
    versions = set()
    for value in (1, 0, 1):
        cls.member = value
        versions.update(_read_words(namespace, offset + _WORD_SIZE)[-1:])
    return offset if len(versions) == 3 else None


class _DictWatcher:
    """Counts the writes to a group of dicts, as a replacement for their version tags."""

    def __init__(self) -> None:
        # The callback runs no Python code, so a signal cannot interrupt it.
        self._counter = itertools.count(_COUNTER_START)
        self._callback = ctypes.PYFUNCTYPE(ctypes.c_int)(self._counter.__next__)
        words = _read_words(self._counter, type(self._counter).__basicsize__)
        self._address = id(self._counter) + words.index(_COUNTER_START) * _WORD_SIZE
        self._watcher_id = ctypes.pythonapi.PyDict_AddWatcher(self._callback)
        atexit.register(self._close)  # Before modules, and with them the callback, are destroyed.

    def watch(self, namespace: object) -> int:
        """Return the address of a word that each write to `namespace` changes."""
        ctypes.pythonapi.PyDict_Watch(self._watcher_id, ctypes.py_object(namespace))
        return self._address

    def _close(self) -> None:
        ctypes.pythonapi.PyDict_ClearWatcher(self._watcher_id)


@cache
def _get_dict_watcher(is_for_anygrad: bool) -> _DictWatcher:
    """Return one of two watchers, so that a write to a user class does not revalidate anygrad."""
    return _DictWatcher()


def _probe_function(positional: int = 0, *, keyword: int = 0) -> None:
    """A function with both kinds of default."""


def _create_probe_tensor() -> Tensor:
    tensor = object.__new__(Tensor)
    for slot in _TENSOR_SLOTS:
        setattr(tensor, slot, object())
    return tensor


_VERSION_OFFSET = _find_version_offset()
_HAS_DICT_WATCHERS = sys.implementation.name == "cpython" and sys.version_info >= (3, 14)
_HAS_LENGTH_FIELD = all(
    _read_words(container, object.__basicsize__ + _WORD_SIZE)[-1:] == [len(container)]
    for container in ([None] * 5, dict.fromkeys(range(7)))
)
_POINTER_OFFSETS = {
    attribute: _find_pointer_offset(obj, attribute)
    for obj, attributes in (
        (object(), ["__class__"]),
        (WatchedCondition, ["__mro__"]),
        (CellType(object()), ["cell_contents"]),
        (_probe_function, ["__code__", "__defaults__", "__kwdefaults__"]),
        (_create_probe_tensor(), _TENSOR_SLOTS),
    )
    for attribute in attributes
}


def get_version_addresses(namespace: Mapping[Any, Any]) -> Addresses:
    """Return the address of a word that each write to a dict, or to a class's `vars`, changes."""
    target = _get_underlying_dict(namespace)
    if _VERSION_OFFSET is not None:
        return (id(target) + _VERSION_OFFSET,)
    # A watcher must not run while an exception is set, as it could when a plain dict is freed.
    module = namespace.get("__name__" if target is namespace else "__module__")
    if _HAS_DICT_WATCHERS and isinstance(module, str):
        return (_get_dict_watcher(is_anygrad_module(module)).watch(target),)
    return ()


def read_version(namespace: Mapping[Any, Any]) -> int | None:
    """Return a number that each write to `namespace` changes, or None if there is none."""
    addresses = get_version_addresses(namespace)
    return ctypes.c_size_t.from_address(addresses[0]).value if addresses else None


def get_pointer_addresses(obj: object, *attributes: str) -> Addresses:
    """Return the addresses of C fields, such as `__code__`, for a guard on their identity."""
    offsets = [x for x in map(_POINTER_OFFSETS.__getitem__, attributes) if x is not None]
    return tuple(id(obj) + offset for offset in offsets) if len(offsets) == len(attributes) else ()


def get_length_addresses(container: object) -> Addresses:
    """Return the address of the length of a list or a dict."""
    is_known = _HAS_LENGTH_FIELD and type(container) in (list, dict)
    return (id(container) + object.__basicsize__,) if is_known else ()


class Watchpoints:
    """The conditions hold if `snapshot == memory[indices]`, or else `revalidate()`."""

    __slots__ = ("memory", "indices", "snapshot", "_conditions")

    def __init__(self, conditions: Iterable[WatchedCondition]) -> None:
        by_address: dict[int, list[Callable[[], bool]]] = {}
        for condition in conditions:
            for address in condition.addresses:
                by_address.setdefault(address, []).append(condition.predicate)
        addresses = sorted(by_address)
        self._conditions = [by_address[address] for address in addresses]
        self.indices = (np.array(addresses, np.intp) - addresses[0]) // _WORD_SIZE
        # Only the words at `indices` are valid, so `memory` must never be printed or copied.
        first_word = memoryview((ctypes.c_size_t * 1).from_address(addresses[0]))
        self.memory = np.lib.stride_tricks.as_strided(
            np.frombuffer(first_word, np.uintp), (self.indices[-1] + 1,), writeable=False
        )
        self.snapshot = bytearray()  # Compares itself with an array's buffer, with no copy.

    def revalidate(self) -> bool:
        """Evaluate the conditions whose words have changed, and take a snapshot if they hold."""
        words = self.memory[self.indices]
        previous = np.frombuffer(bytes(self.snapshot), np.uintp) if self.snapshot else ~words
        for index in np.flatnonzero(words != previous).tolist():
            if not all(predicate() for predicate in self._conditions[index]):
                return False
        self.snapshot[:] = words.tobytes()
        return True
