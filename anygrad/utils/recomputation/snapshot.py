"""The state of storages, tensors and modules at the time when a function first used them."""

from __future__ import annotations

import operator
from collections import deque
from typing import Any

from anygrad.core.context import TracerProtocol
from anygrad.core.storage import Storage
from anygrad.core.symbolic_scalars import TrackedDict
from anygrad.core.tensor import Tensor

_TENSOR_FIELDS = ("_storage", "_view_ops", "_array", "_shape", "_requires_grad", "_node", "_base")


class Snapshot:
    """Each `save_` method keeps only the first state that it is given for an object."""

    def __init__(self) -> None:
        self._storages: dict[Storage, tuple[Storage, int]] = {}  # A copy, and the version.
        self._fields: dict[int, tuple[object, dict[str, Any]]] = {}
        self._containers: dict[int, tuple[Any, list[Any] | None]] = {}

    def save_storage(self, storage: Storage, tracer: TracerProtocol) -> None:
        if storage not in self._storages:
            backend = storage.backend
            values = backend.call(tracer.get_namespace(backend).copy, tracer.read_view(storage, ()))
            self._storages[storage] = tracer.create_storage(backend, values), storage.version

    def save_tensor(self, tensor: Tensor) -> None:
        """Save which memory `tensor` refers to, and its autograd history, but not its values."""
        self._save_fields(tensor, _TENSOR_FIELDS)
        if tensor._base is not None:
            self._save_fields(tensor._base, ("grad_target",))

    def _save_fields(self, obj: object, names: Any) -> None:
        if id(obj) not in self._fields:
            self._fields[id(obj)] = obj, {name: getattr(obj, name) for name in names}

    def save_container(self, container: Any) -> None:
        """Save the items of a list, dict, set or deque, and of those nested in it."""
        if id(container) in self._containers or isinstance(container, TrackedDict):
            return
        items = _list_items(container)
        self._containers[id(container)] = container, None if isinstance(container, tuple) else items
        for item in items:
            if isinstance(item, list | dict | set | deque | tuple):
                self.save_container(item)

    def exclude_container(self, container: Any) -> None:
        """Never save or restore `container`, unless it is saved already."""
        self._containers.setdefault(id(container), (container, None))

    def restore_state(self, tracer: TracerProtocol, undo: Snapshot | None = None) -> None:
        """Restore the saved state, after saving the current state in `undo`."""
        if undo is not None:
            self._save_current_state(undo, tracer)
        for storage, (copy, version) in self._storages.items():
            tracer.write_view(storage, (), tracer.read_view(copy, ()))
            storage.version = version
        for obj, fields in self._fields.values():
            for name, value in fields.items():
                setattr(obj, name, value)
        for container, items in self._containers.values():
            if items is not None:
                _replace_items(container, items)

    def _save_current_state(self, undo: Snapshot, tracer: TracerProtocol) -> None:
        for storage in self._storages:
            undo.save_storage(storage, tracer)
        for obj, fields in self._fields.values():
            undo._save_fields(obj, fields)
        for container, items in self._containers.values():
            if items is not None:
                undo.save_container(container)


def _list_items(container: Any) -> list[Any]:
    """Return the items of `container`; for a dict, its keys followed by its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _replace_items(container: Any, items: list[Any]) -> None:
    current = _list_items(container)
    if len(current) == len(items) and all(map(operator.is_, current, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
