"""Guards on the items of containers and raw arrays."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np

from anygrad.compiler.tracing.guards import base
from anygrad.compiler.tracing.guards.base import is_constant
from anygrad.compiler.tracing.guards.bytecode_analysis import (
    APPEND_ONLY,
    SIZE,
    SIZE_ONLY,
    AccessedKeys,
    AppendedItem,
)
from anygrad.compiler.tracing.guards.introspection import ABSENT
from anygrad.compiler.tracing.guards.slots import Slot
from anygrad.compiler.tracing.guards.visitors.base import GuardBuilderBase, ListSnapshot
from anygrad.compiler.tracing.scalars import is_symbolic
from anygrad.core.symbolic_scalars import TrackedDict

MAX_RAW_ELEMENTS = 2**16
"""A raw array is compared on each call. Above this size, that costs more than compiling saves."""


def visit_items(builder: GuardBuilderBase, obj: Any, source_name: str, keys: AccessedKeys) -> None:
    if not issubclass(type(obj), tuple | frozenset | set | list | deque | dict):
        return
    name = builder.globals_table.bind_object(obj)
    if obj is sys.modules and keys is None:
        builder.mark_unsupported("can read any module, through sys.modules", source_name)
    elif keys == SIZE_ONLY:
        builder.guard_length(obj, source_name)
    elif keys == APPEND_ONLY and type(obj) is list:
        builder.append_only_lists[id(obj)] = ListSnapshot(obj, len(obj), source_name)
    elif isinstance(obj, TrackedDict):
        _visit_tracked_dict(builder, obj, source_name)
    elif isinstance(obj, dict):
        _visit_dict(builder, obj, source_name, keys)
    elif isinstance(obj, tuple | frozenset):
        for i, item in enumerate(obj):
            builder.enqueue_objects(f"{source_name}[{i}]", item)
    elif isinstance(obj, set) or all(map(is_constant, obj)):
        _guard_same_items(builder, obj, source_name)
        builder.enqueue_objects(
            source_name, *(x for x in obj if not is_constant(x) or base.has_mutable_members(x))
        )
    else:
        builder.guard_length(obj, source_name)
        for i, item in enumerate(obj):
            builder.guard_value(f"{name}[{i}]", item, f"{source_name}[{i}]")


def visit_array(builder: GuardBuilderBase, obj: Any, source_name: str, keys: AccessedKeys) -> None:
    is_on_host = isinstance(obj, np.ndarray | np.generic) or not hasattr(obj, "__dlpack__")
    if keys == SIZE_ONLY:
        builder.guard_snapshot(_get_shape_and_dtype, obj, source_name)
    elif is_on_host and np.size(obj) <= MAX_RAW_ELEMENTS:
        builder.guard_snapshot(base.snapshot_array, obj, source_name)
        if (values := np.asarray(obj)).dtype.hasobject:
            builder.enqueue_objects(source_name, *(x for x in values.flat if not is_constant(x)))
    else:
        builder.mark_unsupported(
            f"reads the raw array {source_name}; convert it to a tensor", source_name
        )


def _guard_same_items(builder: GuardBuilderBase, items: Collection[Any], source_name: str) -> None:
    bind = builder.globals_table.bind_object
    identity = [*map(base.get_identity, items)]
    expected = builder.globals_table.add_global([*items], identity)
    builder.add_guard(f"{bind(base.has_same_items)}({bind(items)}, {expected})", source_name)


def _visit_tracked_dict(builder: GuardBuilderBase, obj: TrackedDict, source_name: str) -> None:
    builder.tracked_dicts.append(obj)
    keys = builder.globals_table.bind_value(set(obj))
    builder.add_guard(
        f"dict.keys({builder.globals_table.bind_object(obj)}) == {keys}",
        source_name,
        is_version_gated=True,
    )
    entries = {key: value for key, value in dict.items(obj) if not is_symbolic(value)}
    _guard_entries(builder, obj, entries, source_name)


def _visit_dict(builder: GuardBuilderBase, obj: Any, source_name: str, keys: AccessedKeys) -> None:
    name = builder.globals_table.bind_object(obj)
    entries = dict(dict.items(obj))
    append_only_keys: set[Any] = set()
    if keys is not None and SIZE not in keys:
        read_keys = {key for key in keys if type(key) is not AppendedItem}
        append_only_keys = {key.key for key in keys if type(key) is AppendedItem} - read_keys
        entries = {
            key: entries.get(key, ABSENT) for key in sorted(read_keys | append_only_keys, key=repr)
        }
    elif entries and all(map(is_constant, entries)):
        builder.add_guard(
            f"tuple({name}) == {builder.globals_table.bind_value(tuple(obj))}", source_name
        )
    else:  # By identity, since comparing keys that are tensors would compute.
        _guard_same_items(builder, obj, source_name)
    _guard_entries(builder, obj, entries, source_name, append_only_keys)


def _guard_entries(
    builder: GuardBuilderBase,
    owner: Any,
    entries: dict[Any, Any],
    source_name: str,
    append_only_keys: Collection[Any] = (),
) -> None:
    bind = builder.globals_table.bind_object
    for key, value in entries.items():
        if is_constant(key) and base.has_mutable_members(key):
            builder.enqueue_objects(f"a key of {source_name}", key)
        if is_constant(key):
            key_source, path = builder.globals_table.emit_literal(key), f"{source_name}[{key!r}]"
        else:
            key_source, path = bind(key), f"{source_name}[...]"
            builder.enqueue_objects(path, key)
        if type(owner) is dict and value is not ABSENT:
            source = f"{bind(owner)}[{key_source}]"
        else:  # Bypass any `__getitem__` or `__missing__` of a subclass.
            source = f"{bind(dict.get)}({bind(owner)}, {key_source}, {bind(ABSENT)})"
        if value is ABSENT or builder.register_slot(Slot(owner, key), value, path):
            keys = APPEND_ONLY if key in append_only_keys else None
            builder.guard_value(source, value, path, keys, isinstance(owner, TrackedDict))


def _get_shape_and_dtype(obj: Any) -> Any:
    return np.shape(obj), getattr(obj, "dtype", None)
