"""Slots: the locations in Python objects where a call can store a tensor."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from types import CellType
from typing import Any, NamedTuple

from anygrad.compiler.python_codegen import GlobalsTable
from anygrad.compiler.tracing.guards.base import get_identity
from anygrad.compiler.tracing.guards.introspection import ABSENT

_OWNER_TYPES = (dict, OrderedDict, defaultdict, CellType)


class Slot(NamedTuple):
    """A closure cell, or the entry `key` of a dict, which may hold attributes or globals."""

    owner: Any
    key: Any = None

    @property
    def identity(self) -> Hashable:
        """A key for this slot that does not keep `owner` alive."""
        return id(self.owner), get_identity(self.key)

    @property
    def is_assignable(self) -> bool:
        """Whether an assignment runs no Python code."""
        return type(self.owner) in _OWNER_TYPES

    def get_value(self) -> Any:
        """Return the value, or `ABSENT` if it has been deleted."""
        if type(self.owner) is not CellType:
            return dict.get(self.owner, self.key, ABSENT)
        try:
            return self.owner.cell_contents
        except ValueError:
            return ABSENT

    def set_value(self, value: Any) -> None:
        if type(self.owner) is CellType:
            self.owner.cell_contents = value
        else:
            self.owner[self.key] = value

    def emit_target(self, globals_table: GlobalsTable) -> str:
        """Return the source of the slot as the target of an assignment."""
        owner = globals_table.bind_object(self.owner)
        if type(self.owner) is CellType:
            return f"{owner}.cell_contents"
        return f"{owner}[{globals_table.add_global(self.key, get_identity(self.key))}]"

    def emit_read(self, globals_table: GlobalsTable) -> str:
        if type(self.owner) is defaultdict:  # Indexing would insert a missing key.
            return f"{globals_table.add_global(self, self.identity)}.get_value()"
        return self.emit_target(globals_table)


class SlotSnapshot(NamedTuple):
    slot: Slot
    value: Any
    source_name: str
