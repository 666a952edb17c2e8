"""The state of one traversal, and the operations that every visitor uses."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Collection, Container, Hashable
from types import BuiltinMethodType
from typing import Any, NamedTuple

from anygrad.compiler.python_codegen import GlobalsTable
from anygrad.compiler.tracing.guards import base, purity
from anygrad.compiler.tracing.guards.base import Guard, is_constant
from anygrad.compiler.tracing.guards.bytecode_analysis import (
    AccessedKeys,
    NameUsage,
    merge_name_usage,
)
from anygrad.compiler.tracing.guards.definitions import DefinitionGuardBuilder
from anygrad.compiler.tracing.guards.executed_code import ExecutedCode
from anygrad.compiler.tracing.guards.slots import Slot, SlotSnapshot
from anygrad.compiler.tracing.guards.watchpoints import Addresses, get_length_addresses
from anygrad.core.symbolic_scalars import TrackedDict


class UnsupportedReason(NamedTuple):
    """The reason why a value cannot be guarded."""

    reason: str
    source_name: str


class ListSnapshot(NamedTuple):
    items: list[Any]
    length: int
    source_name: str


class GuardBuilderBase:
    """Collects guards, and queues the objects that they lead to.

    A slot whose identity is in `dynamic_slot_ids` is collected instead of guarded.
    """

    def __init__(
        self,
        globals_table: GlobalsTable,
        executed_code: ExecutedCode,
        name_usage: NameUsage,
        used_tensor_ids: Collection[int],
        dynamic_slot_ids: Container[Hashable],
    ) -> None:
        self.globals_table, self.executed_code, self.used_tensor_ids = (
            globals_table,
            executed_code,
            used_tensor_ids,
        )
        self.name_usage, self.library_name_usage = name_usage, executed_code.analyze_library_code()
        self.combined_name_usage = merge_name_usage([name_usage, self.library_name_usage])
        self.combined_name_usage.uses_reflection = name_usage.uses_reflection
        self.guards: list[Guard] = []
        self.tracked_dicts: list[TrackedDict] = []
        self.unsupported_reason: UnsupportedReason | None = None
        self.queue: deque[tuple[Any, str, AccessedKeys]] = deque()
        self.visited_classes: set[tuple[int, int]] = set()
        self.visited_code_ids: set[int] = set()
        self.static_slots: list[SlotSnapshot] = []
        self.dynamic_slots: dict[Hashable, SlotSnapshot] = {}
        self.append_only_lists: dict[int, ListSnapshot] = {}
        self._dynamic_slot_ids = dynamic_slot_ids
        self._guarded_sources: set[str] = set()
        self.definitions = DefinitionGuardBuilder(executed_code, name_usage, self.queue.append)

    def add_guard(
        self,
        expression: str,
        source_name: str,
        is_version_gated: bool = False,
        addresses: Addresses = (),
    ) -> None:
        self.guards.append(Guard(expression, source_name, is_version_gated, addresses=addresses))

    def mark_unsupported(self, reason: str, source_name: str) -> None:
        self.unsupported_reason = self.unsupported_reason or UnsupportedReason(reason, source_name)

    def enqueue_objects(self, source_name: str, *objects: Any) -> None:
        """Queue `objects` for a visit, without a guard: their references are immutable."""
        self.queue += [(obj, source_name, None) for obj in objects]

    def guard_value(
        self,
        source: str,
        value: Any,
        source_name: str,
        keys: AccessedKeys = None,
        is_version_gated: bool = False,
        addresses: Addresses = (),
    ) -> None:
        """Guard that the expression `source` still evaluates to `value`, and queue `value`."""
        if source in self._guarded_sources:
            if not is_constant(value):  # Another name for it may access other keys.
                self.queue.append((value, source_name, keys))
            return
        self._guarded_sources.add(source)
        if is_constant(value):
            self.add_guard(
                base.emit_equality_test(self.globals_table, source, value),
                source_name,
                is_version_gated,
                addresses,
            )
            if base.has_mutable_members(value):
                self.enqueue_objects(source_name, value)
        else:
            self.add_guard(
                f"{source} is {self.globals_table.bind_object(value)}",
                source_name,
                is_version_gated,
                addresses,
            )
            self.queue.append((value, source_name, keys))

    def register_slot(self, slot: Slot, value: Any, source_name: str) -> bool:
        """Record that `slot` holds `value`. Return whether it is static, and so needs a guard."""
        if not slot.is_assignable:
            return True
        snapshot = SlotSnapshot(slot, value, source_name)
        if self._dynamic_slot_ids and slot.identity in self._dynamic_slot_ids:
            self.dynamic_slots.setdefault(slot.identity, snapshot)
            return False
        self.static_slots.append(snapshot)
        return True

    def guard_snapshot(
        self, take_snapshot: Callable[[Any], Any], obj: Any, source_name: str
    ) -> None:
        bind = self.globals_table.bind_object
        call = f"{bind(take_snapshot)}({bind(obj)})"
        self.add_guard(
            f"{call} == {self.globals_table.emit_literal(take_snapshot(obj))}", source_name
        )

    def guard_length(self, container: Collection[Any], source_name: str) -> None:
        expression = f"len({self.globals_table.bind_object(container)}) == {len(container)}"
        self.add_guard(expression, source_name, addresses=get_length_addresses(container))

    def enqueue_callback(self, source_name: str, callback: Any) -> None:
        """Queue a callable that C code may call. A call from C to C raises no profile event."""
        self.enqueue_objects(source_name, callback)
        if not isinstance(callback, BuiltinMethodType) or base.is_random_generator(
            callback.__self__
        ):
            return
        if reason := purity.describe_impurity(purity.get_qualified_name(callback)):
            self.mark_unsupported(reason, source_name)


def get_last_name(source_name: str) -> str:
    """Return the variable or attribute that `source_name` ends with, or "" for an item."""
    return re.split(r"\W", source_name)[-1]
