"""Guards: Python expressions that must be true for a trace to be valid for a call."""

from __future__ import annotations

import operator
import random
import sys
from collections.abc import Collection, Iterable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from anygrad.backend import Device
from anygrad.compiler.python_codegen import GlobalsTable
from anygrad.compiler.tracing.guards.purity import is_immutable_type
from anygrad.compiler.tracing.guards.watchpoints import Addresses

_CONSTANT_TYPES = (
    bool, int, float, complex, str, bytes, range, np.generic, Device, type(None), type(...),
)  # fmt: skip


class Guard(NamedTuple):
    expression: str
    source_name: str  # The guarded state, as the user would name it.
    is_version_gated: bool = False  # It cannot fail unless a `TrackedDict` version changes.
    is_layout_guard: bool = False  # It cannot fail if the `FastTensorGuard` passes.
    addresses: Addresses = ()  # If any, it cannot fail unless one of these memory words changes.


def find_failed_guard(
    guards: Iterable[Guard], globals_table: GlobalsTable, **variables: Any
) -> Guard | None:
    namespace = globals_table.objects | variables
    for guard in guards:
        try:
            if not eval(guard.expression, namespace):
                return guard
        except Exception:
            return guard
    return None


def is_constant(value: Any) -> bool:
    """Return whether `value` is immutable, and is neither a proxy nor a view."""
    cls = type(value)  # `isinstance` would accept a proxy's `__class__`.
    if issubclass(cls, tuple):
        return all(map(is_constant, value)) and not getattr(value, "__dict__", None)
    if cls is slice:
        return is_constant((value.start, value.stop, value.step))
    if not issubclass(cls, _CONSTANT_TYPES) or cls is np.void:  # `void` is a mutable view.
        return False
    return not cls.__dictoffset__ or issubclass(cls, Enum | Device) or not vars(value)


def has_mutable_members(value: Any) -> bool:
    """Return whether a constant is or contains an instance of a Python class, such as an enum."""
    is_python_class = not is_immutable_type(type(value)) and not isinstance(value, Device)
    return is_python_class or (type(value) is tuple and any(map(has_mutable_members, value)))


def emit_equality_test(globals_table: GlobalsTable, source: str, value: Any) -> str:
    """Return an expression that tests whether `source` still equals the constant `value`."""
    if value is None or type(value) is bool:
        return f"{source} is {value}"
    name = globals_table.bind_value(value)
    return (
        f"({source} is {name} or {globals_table.bind_object(is_same_constant)}({source}, {name}))"
    )


def is_same_constant(a: Any, b: Any) -> bool:
    """Return whether constants are interchangeable: 1 is not 1.0, nor 0.0 -0.0, but NaN is NaN."""
    if a is b or type(a) is not type(b) or not is_constant(a):
        return a is b
    if isinstance(a, tuple):
        return has_same_items(a, b)
    return repr(a) == repr(b) if isinstance(a, float | np.floating) else bool(a == b)


def get_identity(value: Any) -> Any:
    """Return a key that is equal for interchangeable values, while they are alive."""
    return (type(value), repr(value)) if is_constant(value) else id(value)


def has_same_items(a: Collection[Any], b: Collection[Any]) -> bool:
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(is_same_constant, a, b)))


def snapshot_array(obj: Any) -> Any:
    """Return a comparable snapshot of a raw array, a dataframe or a buffer."""
    array = np.asarray(obj)
    labels = [list(axis) for axis in getattr(obj, "axes", ())]
    mask = np.asarray(obj.mask).tobytes() if hasattr(type(obj), "recordmask") else None
    # The bytes of an object array are addresses, which a new object may reuse.
    contents = [*map(get_identity, array.flat)] if array.dtype.hasobject else array.tobytes()
    return array.shape, array.dtype, contents, labels, mask


def is_random_generator(obj: Any) -> bool:
    numpy_random = sys.modules.get("numpy.random")  # Slow to import.
    names = () if numpy_random is None else ("RandomState", "Generator", "BitGenerator")
    return isinstance(obj, (random.Random, *(getattr(numpy_random, name) for name in names)))


def get_generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return _to_comparable(generator.get_state(legacy=False))
    bit_generator = getattr(generator, "bit_generator", generator)
    spawn_count = getattr(bit_generator.seed_seq, "n_children_spawned", None)
    return _to_comparable(bit_generator.state), spawn_count


def _to_comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [_to_comparable(item) for item in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state
