"""The result of tracing a call: its guards, its graph, and the source of its compiled call."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygrad.backend.base import LayoutCheck
from anygrad.compiler.ir.graph import Graph
from anygrad.compiler.python_codegen import GlobalsTable
from anygrad.compiler.tracing.guards.base import Guard
from anygrad.compiler.tracing.guards.definitions import DefinitionGuard, find_changed_definition
from anygrad.core.symbolic_scalars import TrackedDict


class ScalarMutation(NamedTuple):
    """A scalar that the call stored, such as a step counter, and the expression for it."""

    owner: TrackedDict
    key: Any
    source: str


class FastTensorGuard(NamedTuple):
    """A backend's fast layout check on the arrays of the tensors in `variables`."""

    check: LayoutCheck
    variables: list[str]


@dataclass
class Trace:
    globals_table: GlobalsTable
    source_location: str  # Where the function is defined.
    guards: list[Guard]
    definition_guards: list[DefinitionGuard]
    fast_tensor_guard: FastTensorGuard | None

    tracked_dicts: list[TrackedDict]  # `scalar_lines` rerun only if a version of these changes.
    scalar_lines: list[str]
    counter_lines: list[str]  # The `scalar_lines` that depend on `scalar_mutations`.
    scalar_variables: list[str]
    scalar_mutations: list[ScalarMutation]
    side_effects: list[Callable[[], None]]

    graph: Graph
    graph_lines: list[str]
    dynamic_input_sources: list[str]  # The expression for each dynamic-address input.

    setup: list[str]
    epilogue: list[str]
    result: str

    unsupported_reason: str | None  # No call that passes these guards can be compiled.
    is_reason_tentative: bool  # It may be initialization, so report it only if it recurs.
    side_effect_reason: str | None  # This call cannot be compiled, but may be initialization.
    is_complete: bool  # If not, the call removed the profile hook, and guards may be missing.
    is_setup: bool  # The call initialized optimizer state.

    def has_same_guards(self, other: Trace) -> bool:
        conditions, other_conditions = self._list_conditions(), other._list_conditions()
        global_indices = {
            int(number)
            for expression in conditions
            for number in re.findall(r"\bk(\d+)", expression)
        }
        return (
            conditions == other_conditions
            and all(
                self.globals_table.fingerprint[index] == other.globals_table.fingerprint[index]
                for index in global_indices
            )
            and find_changed_definition(other.definition_guards) is None
        )

    def find_divergence(self, other: Trace) -> str | None:
        """Return the source location where two traces with the same guards differ, or None."""
        pairs = zip(self.graph.nodes, self.graph_lines, other.graph_lines, strict=False)
        for node, line, other_line in pairs:
            if line != other_line:
                return node.source_location
        return None if self._list_effects() == other._list_effects() else self.source_location

    def _list_conditions(self) -> list[str]:
        return [*(guard.expression for guard in self.guards), *self.scalar_lines]

    def _list_effects(self) -> tuple[Any, ...]:
        mutations = [(id(owner), key, source) for owner, key, source in self.scalar_mutations]
        source = (self.graph_lines, self.setup, self.epilogue, self.result)
        return source, mutations, self.side_effects, self.globals_table.fingerprint
