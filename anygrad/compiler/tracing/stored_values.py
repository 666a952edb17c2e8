"""The values that a call stores in Python objects, which each compiled call stores again.

A slot that a traced call has rebound to a tensor is dynamic in later traces: its old value is an
input, like an argument, and its new value is an output. A list to which the code only appends needs
no guard, and the appended items are outputs.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from anygrad.compiler.python_codegen import format_tuple
from anygrad.compiler.tracing.array_proxy import ArrayProxy
from anygrad.compiler.tracing.dataclass_utils import is_dataclass_like
from anygrad.compiler.tracing.guards.base import Guard
from anygrad.compiler.tracing.guards.builder import GuardBuilder
from anygrad.compiler.tracing.guards.introspection import ABSENT, get_instance_dict
from anygrad.compiler.tracing.inputs import CallInputs
from anygrad.compiler.tracing.outputs import OutputCodegen, unwrap_proxies
from anygrad.core.symbolic_scalars import SymScalar
from anygrad.core.tensor import Tensor

_MAX_CONTAINER_DEPTH = 4
_PROXY_TYPES = (SymScalar, ArrayProxy)


def find_rebound_slots(initial_state: GuardBuilder) -> set[Hashable]:
    """Return the identities of the guarded slots that now hold a different tensor."""
    return {
        slot.identity
        for slot, old_value, _ in initial_state.static_slots
        if (value := slot.get_value()) is not old_value and _contains_instance(value, (Tensor,))
    }


def _contains_instance(
    value: Any, classes: tuple[type, ...], depth: int = _MAX_CONTAINER_DEPTH
) -> bool:
    if is_dataclass_like(value):
        value = get_instance_dict(value)
    if not issubclass(type(value), list | tuple | dict):
        return type(value) in classes
    items = dict.values(value) if isinstance(value, dict) else value
    return depth > 0 and any(_contains_instance(item, classes, depth - 1) for item in items)


def find_untracked_store(initial_state: GuardBuilder, final_state: GuardBuilder) -> str | None:
    """Return the name of a deleted slot, or of a list whose length before the call is unknown."""
    for slot, _, source_name in initial_state.dynamic_slots.values():
        if slot.get_value() is ABSENT:
            return source_name
    for list_id, (_, _, source_name) in final_state.append_only_lists.items():
        if list_id not in initial_state.visited_objects:
            return source_name
    return None


def emit_stores(initial_state: GuardBuilder, codegen: OutputCodegen) -> set[int]:
    """Emit the stores and appends of the call that began in `initial_state`.

    Return the ids of the dicts, cells and lists that they mutate.
    """
    globals_table, mutated_ids = codegen.globals_table, set()
    for slot, old_value, _ in initial_state.dynamic_slots.values():
        if (value := slot.get_value()) is not old_value and value is not ABSENT:
            source = codegen.emit_value(value)
            codegen.lines.append(f"{slot.emit_target(globals_table)} = {source}")
            mutated_ids.add(id(slot.owner))
    for items, old_length, _ in initial_state.append_only_lists.values():
        for index in range(old_length, len(items)):
            source = codegen.emit_value(items[index])
            codegen.lines.append(f"{globals_table.bind_object(items)}.append({source})")
            mutated_ids.add(id(items))
    return mutated_ids


def build_container_guards(
    arguments: CallInputs, final_state: GuardBuilder, mutated_ids: set[int]
) -> list[Guard]:
    """Guard the aliasing between the containers of `arguments` and the other Python state.

    Their own guards test only their contents before the call, and not their identity.
    """
    globals_table, visited_objects = final_state.globals_table, final_state.visited_objects
    expressions = [
        f"{variable} is {globals_table.bind_object(visited_objects[container_id])}"
        for container_id, variable in arguments.containers.items()
        if container_id in visited_objects
    ]
    if mutated_ids and arguments.mutable_sources:
        ids = format_tuple(f"id({source})" for source in arguments.mutable_sources)
        expressions.append(f"{globals_table.bind_value(frozenset(mutated_ids))}.isdisjoint({ids})")
    return [Guard(expression, "which containers are the same object") for expression in expressions]


def unwrap_stored_proxies(initial_state: GuardBuilder, final_state: GuardBuilder) -> None:
    """Replace the symbolic scalars and array proxies that the traced call stored or appended."""
    for slot, value, _ in (*final_state.static_slots, *final_state.dynamic_slots.values()):
        is_new = id(value) not in initial_state.visited_objects
        if is_new and _contains_instance(value, _PROXY_TYPES):
            slot.set_value(unwrap_proxies(value))
    for list_id, (items, length, _) in final_state.append_only_lists.items():
        initial = initial_state.append_only_lists.get(list_id)
        for index in range(0 if initial is None else initial.length, length):
            if _contains_instance(items[index], _PROXY_TYPES):
                items[index] = unwrap_proxies(items[index])
