"""The interface of a compiled graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anygrad.backend import Array
from anygrad.compiler.python_codegen import GlobalsTable


class UnsupportedGraphError(Exception):
    """A code generator does not support the graph, so `GraphInterpreter` runs it."""


class Executable:
    """A graph, ready to run. A backend's code generator returns a subclass."""

    run: Callable[..., Sequence[Array] | None]
    """Takes the dynamic-address inputs. Returns the outputs, or None if a bounds check fails."""

    has_async_errors = False
    """Whether a failed bounds check is raised asynchronously. If so, `on_failure` is required."""

    def emit_call(
        self, globals_table: GlobalsTable, inputs: Sequence[str], fallback: str
    ) -> list[str]:
        """Return lines that assign `run(*inputs)` to `out`, or return `fallback` if it fails."""
        call = f"out = {globals_table.bind_object(self.run)}({', '.join(inputs)})"
        return [call, f"if out is None: return {fallback}"]

    def set_scalars(self, *values: float) -> None:
        """Set the values of the graph's scalar inputs for all later calls."""
        raise NotImplementedError

    def fetch_lazy_grad(self, index: int) -> Array | None:
        """Return a copy of the last call's lazy gradient `index`.

        Return None if a failed call has clobbered it.
        """
        raise NotImplementedError

    def on_failure(self, undo: Callable[..., None], *args: Any) -> None:
        """Call `undo(*args)` if the last call fails asynchronously, without any update."""
        raise NotImplementedError

    def describe_kernels(self) -> str:
        raise NotImplementedError
