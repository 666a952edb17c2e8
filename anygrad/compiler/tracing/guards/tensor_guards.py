"""Guards on the tensors that existed before a call: their metadata and their aliasing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from anygrad.backend import Array, Backend
from anygrad.compiler.python_codegen import GlobalsTable, format_tuple
from anygrad.compiler.tracing.guards.base import Guard
from anygrad.compiler.tracing.guards.watchpoints import Addresses, get_pointer_addresses
from anygrad.compiler.tracing.trace import FastTensorGuard
from anygrad.compiler.tracing.tracer import ExternalTensor, InputAlias, Tracer
from anygrad.core.op import Node
from anygrad.core.storage import Storage

_ALIASING_SOURCE_NAME = "which tensors share memory"


def build_tensor_guards(external: ExternalTensor, globals_table: GlobalsTable) -> list[Guard]:
    source_name, tensor = external.source_name, external.tensor
    layout_addresses: Addresses = ()
    history_addresses: Addresses = ()
    # The tests of a typical parameter or buffer compare only these slots.
    if not (external.is_dynamic or external.view_ops or tensor._array is None):
        layout_addresses = get_pointer_addresses(tensor, "_array")
        if tensor._base is None and not isinstance(external.grad_target, Node):
            history_addresses = get_pointer_addresses(tensor, "_requires_grad", "_node")
    return [
        Guard(
            _emit_layout_test(external, globals_table),
            f"the shape, dtype, layout or device of {source_name}",
            is_layout_guard=external.is_dynamic,
            addresses=layout_addresses,
        ),
        Guard(
            _emit_autograd_test(external, globals_table),
            f"whether {source_name} requires a gradient",
            addresses=history_addresses,
        ),
    ]


def _emit_layout_test(external: ExternalTensor, globals_table: GlobalsTable) -> str:
    """Return the layout test, which for an argument also binds `<variable>_array`."""
    source, storage, view_ops = external.source, external.storage, external.view_ops
    bind = globals_table.bind_object
    if not external.is_dynamic:
        if view_ops or external.tensor._array is None:
            return (
                f"{source}._storage is {bind(storage)} and {source}._view_ops is {bind(view_ops)}"
            )
        return f"{source}._array is {bind(storage.array)}"
    backend, array = storage.backend, storage.get_view_array(view_ops)
    array_binding = (
        f"{source}_array := {source}.array if {source}._array is None else {source}._array"
    )
    expressions = [
        f"{source}._storage.backend is {bind(backend)}",
        f"{source}._storage.dtype is {bind(storage.dtype)}",
        f"{source}._shape == {tuple(array.shape)}",
    ]
    if backend.get_strides(array) is not None:
        expressions.append(f"({array_binding}).strides == {tuple(array.strides)}")
    else:  # This decides whether `reshape` gives a view or a copy.
        expressions.append(f"({array_binding}) is not None")
        expressions.append(f"{source}.is_contiguous() is {external.tensor.is_contiguous()}")
    return " and ".join(expressions)


def _emit_autograd_test(external: ExternalTensor, globals_table: GlobalsTable) -> str:
    source, grad_target = external.source, external.grad_target
    if isinstance(grad_target, Node):
        if external.is_dynamic:
            return f"type({source}._get_grad_target()) is {globals_table.bind_object(Node)}"
        return f"{source}._get_grad_target() is {globals_table.bind_object(grad_target)}"
    if external.is_dynamic and grad_target is None:
        is_constant_base = f"{source}._base is None and not {source}._requires_grad"
        return f"{is_constant_base} or {source}._get_grad_target() is None"
    if external.is_dynamic or external.tensor._base is not None:
        return f"{source}._get_grad_target() is {'None' if grad_target is None else source}"
    if grad_target is None:
        return f"not {source}._requires_grad"
    return f"{source}._requires_grad and {source}._node is None"


def build_identity_guards(tracer: Tracer, code_compares_identity: bool) -> list[Guard]:
    """Guard that distinct tensor arguments stay distinct, if their identity is observable."""
    dynamic_inputs = [
        external for external in tracer.external_tensors.values() if external.is_dynamic
    ]
    is_observable = code_compares_identity or any(
        external.grad_target is not None or id(external.tensor) in tracer.grads_written
        for external in dynamic_inputs
    )
    if not dynamic_inputs or not is_observable:
        return []
    static_ids = frozenset(
        key for key, external in tracer.external_tensors.items() if not external.is_dynamic
    )
    ids = ", ".join(f"id({external.source})" for external in dynamic_inputs)
    expression = (
        f"len({{{ids}}} - {tracer.globals_table.bind_value(static_ids)}) == {len(dynamic_inputs)}"
    )
    return [Guard(expression, _ALIASING_SOURCE_NAME)]


def are_inputs_disjoint(aliases: Sequence[InputAlias]) -> bool:
    written = [alias.storage for alias in aliases if alias.is_written]
    return are_storages_disjoint(
        written, [alias.storage for alias in aliases if not alias.is_written]
    )


def build_aliasing_guards(
    aliases: Sequence[InputAlias], globals_table: GlobalsTable
) -> list[Guard]:
    """Guard that each mutated input is disjoint from all other inputs, as the graph assumes."""
    dynamic_inputs = [alias for alias in aliases if alias.variable is not None]
    written = [alias for alias in aliases if alias.is_written]
    if not dynamic_inputs or not written:
        return []
    read = [alias for alias in aliases if not alias.is_written]
    arguments = (
        f"{_emit_storage_tuple(written, globals_table)}, {_emit_storage_tuple(read, globals_table)}"
    )
    expression = f"{globals_table.bind_object(are_storages_disjoint)}({arguments})"
    if not are_inputs_disjoint(aliases):
        expression = f"not {expression}"
    elif not any(alias.is_written for alias in dynamic_inputs):
        # Fast path for a step that mutates no argument: compare the memory owners.
        owners = globals_table.bind_value(
            frozenset(id(_get_memory_owner(alias.storage.array)) for alias in written)
        )
        owner_test = " and ".join(
            f"id({_emit_memory_owner(alias)}) not in {owners}" for alias in dynamic_inputs
        )
        expression = f"({owner_test}) or {expression}"
    return [Guard(expression, _ALIASING_SOURCE_NAME, is_layout_guard=True)]


def build_fast_tensor_guard(
    tracer: Tracer, aliases: Sequence[InputAlias], backend: Backend
) -> FastTensorGuard | None:
    """Return one check that replaces the layout guards, if the call mutates no argument."""
    dynamic_inputs = [
        external for external in tracer.external_tensors.values() if external.is_dynamic
    ]
    written = [alias for alias in aliases if alias.is_written]
    if (
        not dynamic_inputs
        or any(alias.variable for alias in written)
        or not are_inputs_disjoint(aliases)
    ):
        return None
    if any(x.tensor._array is None or x.storage.backend is not backend for x in dynamic_inputs):
        return None
    arrays = [external.storage.get_view_array(external.view_ops) for external in dynamic_inputs]
    check = backend.build_layout_check(arrays, [alias.storage.array for alias in written])
    return check and FastTensorGuard(check, [external.source for external in dynamic_inputs])


def are_storages_disjoint(written: Sequence[Storage], read: Sequence[Storage]) -> bool:
    """Return whether no storage in `written` shares memory with any other storage."""
    storages = [*written, *read]
    owners = [_get_memory_owner(storage.array) for storage in storages]
    counts = Counter(map(id, owners))
    for i, (storage, owner) in enumerate(zip(storages, owners, strict=True)):
        has_foreign_owner = type(owner) is not type(storage.array)
        if counts[id(owner)] > 1 or has_foreign_owner:
            others = storages[:i] + storages[i + 1 :] if i < len(written) else written
            if any(_may_share_memory(storage, other) for other in others):
                return False
    return True


def _may_share_memory(a: Storage, b: Storage) -> bool:
    return a.array is b.array or (a.backend is b.backend and a.backend.overlaps(a.array, b.array))


def _get_memory_owner(array: Array) -> Any:
    """Return the object that owns the memory of `array`."""
    base = getattr(array, "base", None)
    return array if base is None else base


def _emit_memory_owner(alias: InputAlias) -> str:
    """Return `_get_memory_owner` of an argument's storage as an inlined expression."""
    array = f"{alias.variable}._storage.array"
    if not hasattr(alias.storage.array, "base"):
        return array
    return f"{array} if (owner := {array}.base) is None else owner"


def _emit_storage_tuple(aliases: Sequence[InputAlias], globals_table: GlobalsTable) -> str:
    return format_tuple(
        f"{alias.variable}._storage" if alias.variable else globals_table.bind_object(alias.storage)
        for alias in aliases
    )
