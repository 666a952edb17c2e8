"""Traces Python scalar arithmetic on hyperparameters and counters."""

from __future__ import annotations

import gc
import re
import weakref
from collections.abc import Callable, Hashable
from types import FunctionType, ModuleType
from typing import Any

from anygrad.compiler.python_codegen import GlobalsTable, format_tuple
from anygrad.core.context import abort_trace
from anygrad.core.symbolic_scalars import SymScalar, TrackedDict
from anygrad.core.tensor import Tensor


def is_symbolic(value: Any) -> bool:
    """Return whether a `TrackedDict` yields `value` as symbolic scalars, which need no guard."""
    if type(value) is tuple:
        return bool(value) and all(map(is_symbolic, value))
    return type(value) in (float, SymScalar) or (type(value) is int and -(2**63) <= value < 2**63)


class ScalarTracer:
    """Emits Python lines that recompute each symbol, and return False if a branch changes."""

    def __init__(self, globals_table: GlobalsTable) -> None:
        self.globals_table = globals_table
        self.lines: list[str] = []
        self.variables: dict[str, str] = {}  # Keyed by source expression.
        self._conditions: dict[str, None] = {}
        self._key_names: dict[Hashable, str] = {}
        self._reads: dict[tuple[int, Hashable], str] = {}
        self._step_count_names: dict[int, str] = {}  # Keyed by the traced value.
        self._duplicate_step_counts: dict[str, str] = {}  # Maps a name to the first of its value.
        self.sources: dict[int, TrackedDict] = {}
        self._mutations: dict[tuple[int, Hashable], tuple[TrackedDict, Any]] = {}
        self.side_effects: list[Callable[[], None]] = []
        self._side_effect_dict_ids: set[int] = set()
        self.symbols: list[weakref.ref[SymScalar]] = []
        self.has_new_state = False
        self.is_active = True

    def read_scalar(self, owner: TrackedDict, key: Hashable, value: Any) -> Any:
        if not is_symbolic(value):
            return value
        if id(owner) in self._side_effect_dict_ids:
            abort_trace("reads a hyperparameter after scheduler.step(); step the scheduler last")
        if (id(owner), key) in self._mutations:
            written = self._mutations[id(owner), key][1]
            # If another thread has drawn since, this call must continue after that draw.
            is_stale = type(written) is SymScalar and written.value != value
            return self._make_symbol(written.name, value) if is_stale else written
        self.sources[id(owner)] = owner
        bind = self.globals_table.bind_object
        if key not in self._key_names:
            self._key_names[key] = self.globals_table.bind_value(key)
        key_source = self._key_names[key]
        source = self._reads[id(owner), key] = f"{bind(dict.get)}({bind(owner)}, {key_source})"
        if key == "step" and type(value) is int:
            return self._trace_step_count(source, value)
        return self._trace_entry(source, value)

    def _trace_step_count(self, source: str, value: int) -> SymScalar:
        """Give equal step counts one symbol, so that a call computes each bias correction once."""
        name = self._bind_variable(source)
        first_name = self._step_count_names.setdefault(value, name)
        if name != first_name:
            self._duplicate_step_counts[name] = first_name
        self._add_condition(f"type({name}) is int and {name} == {first_name}")
        return self._make_symbol(first_name, value)

    def _trace_entry(self, source: str, value: Any) -> Any:
        name = self._bind_variable(source)
        self._add_condition(f"type({name}) is {type(value).__name__}")
        if type(value) is not tuple:
            return self._make_symbol(name, value)
        self._add_condition(f"len({name}) == {len(value)}")
        return tuple(self._trace_entry(f"{name}[{i}]", item) for i, item in enumerate(value))

    def write_scalar(self, owner: TrackedDict, key: Hashable, value: Any) -> None:
        if id(owner) in self._side_effect_dict_ids:
            abort_trace("sets a hyperparameter after scheduler.step(); step the scheduler last")
        if is_symbolic(value):
            self._mutations[id(owner), key] = (owner, value)
        else:  # The guards detect this mutation.
            self._mutations.pop((id(owner), key), None)
            self.has_new_state |= key not in owner

    def find_counter_dependent_lines(self) -> list[str]:
        """Return the lines that depend on an entry that the call mutates, such as a step count."""
        new_values = {
            self.variables[self._reads[entry]]: self.emit_value(value)
            for entry, (_, value) in self._mutations.items()
            if entry in self._reads
        }
        # Equal step counts that receive the same value stay equal, and need not be read again.
        redundant_names = {
            name
            for name, first_name in self._duplicate_step_counts.items()
            if name in new_values and new_values[name] == new_values.get(first_name)
        }
        dependent_names, lines = set(new_values), []
        for line in self.lines:
            names = re.findall(r"\bn\d+", line)
            if not dependent_names.isdisjoint(names) and redundant_names.isdisjoint(names):
                lines.append(line)
                if line.startswith("n"):  # An assignment, whose target is now dependent too.
                    dependent_names.add(names[0])
        return lines

    def pop_mutations(self) -> list[tuple[TrackedDict, Hashable, Any]]:
        mutations, self._mutations = self._mutations, {}
        return [(owner, key, value) for (_, key), (owner, value) in mutations.items()]

    def add_side_effect(self, action: Callable[[], None]) -> None:
        """Register `action`, which a compiled call runs last.

        Any later access to a `TrackedDict` that `action` can mutate aborts the trace.
        """
        self.side_effects.append(action)
        self._side_effect_dict_ids |= _find_reachable_tracked_dicts(
            getattr(action, "__self__", action)
        )

    def trace_arithmetic(self, template: str, operands: tuple[Any, ...], value: Any) -> Any:
        if not self.is_active:
            return value
        return self._make_symbol(
            self._bind_variable(template.format(*map(self.emit_value, operands))), value
        )

    def guard_result(self, template: str, operands: tuple[Any, ...], value: Any) -> None:
        if self.is_active:
            expression = template.format(*map(self.emit_value, operands))
            if isinstance(value, bool):
                self._add_condition(expression if value else f"not ({expression})")
            else:
                self._add_condition(f"{expression} == {self.globals_table.emit_literal(value)}")

    def emit_value(self, value: Any) -> str:
        if type(value) is tuple:
            return format_tuple(map(self.emit_value, value))
        if type(value) is SymScalar:
            return (
                value.name
                if value.scalar_tracer is self
                else self.globals_table.emit_literal(value.value)
            )
        return self.globals_table.emit_literal(value)

    def _bind_variable(self, source: str) -> str:
        if source not in self.variables:
            self.variables[source] = name = f"n{len(self.variables)}"
            self.lines.append(f"{name} = {source}")
        return self.variables[source]

    def _add_condition(self, expression: str) -> None:
        if expression not in self._conditions:
            self._conditions[expression] = None
            self.lines.append(f"if not ({expression}): return False")

    def _make_symbol(self, name: str, value: Any) -> SymScalar:
        symbol = SymScalar(value, name, self)
        self.symbols.append(weakref.ref(symbol))
        return symbol


def _find_reachable_tracked_dicts(root: object) -> set[int]:
    """Return the id of each `TrackedDict` that `root` reaches through items and attributes."""
    visited_ids, dict_ids, stack = set(), set(), [root]
    while stack:
        obj = stack.pop()
        if id(obj) in visited_ids or isinstance(obj, Tensor | type | ModuleType):
            continue
        visited_ids.add(id(obj))
        if isinstance(obj, TrackedDict):
            dict_ids.add(id(obj))
        if not isinstance(obj, FunctionType):  # A function's globals reach most objects.
            stack += gc.get_referents(obj)
    return dict_ids
