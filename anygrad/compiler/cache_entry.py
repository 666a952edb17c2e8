"""Generates one straight-line Python function from a trace: guards, executable, outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any

from anygrad.backend import Backend
from anygrad.compiler.executable import Executable
from anygrad.compiler.interpreter import compile_graph
from anygrad.compiler.python_codegen import compile_function, format_tuple
from anygrad.compiler.tracing.guards.watchpoints import WatchedCondition, Watchpoints
from anygrad.compiler.tracing.trace import ScalarMutation, Trace
from anygrad.core.context import disable_tracing
from anygrad.core.storage import Storage
from anygrad.core.symbolic_scalars import RandomState, random_state_lock
from anygrad.core.tensor import DeferredGrad, Tensor, wrap_storage


class CallStatus(Enum):
    """What `CacheEntry.call` returns when it has no result."""

    GUARD_FAILED = "a guard failed"
    RUN_EAGER = "call the eager function"


class CacheEntry:
    """A compiled trace. `call(args, kwargs)` returns the function's result or a `CallStatus`."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.executable = None if trace.unsupported_reason else compile_graph(trace.graph)
        # Versions only increase, so this sum changes whenever a `TrackedDict` is mutated.
        self._version_sum = " + ".join(
            f"tracked{i}.version" for i in range(len(trace.tracked_dicts))
        )
        mutations = [] if self.executable is None else trace.scalar_mutations
        self._rng_mutations = [
            mutation for mutation in mutations if isinstance(mutation.owner, RandomState)
        ]
        self._other_mutations = [
            mutation for mutation in mutations if not isinstance(mutation.owner, RandomState)
        ]
        body = self._emit_guard_checks() + (
            ["return RUN_EAGER"]
            if self.executable is None
            else self._emit_execution(self.executable)
        )
        namespace = trace.globals_table.objects | {"seen_version": -1}
        namespace |= {
            f"tracked{i}": tracked_dict for i, tracked_dict in enumerate(trace.tracked_dicts)
        }
        namespace |= {"GUARD_FAILED": CallStatus.GUARD_FAILED, "RUN_EAGER": CallStatus.RUN_EAGER}
        if self.executable is not None:
            namespace |= self._build_runtime_globals(self.executable)
            exec("\n".join(trace.setup), namespace)
        # Bound as defaults: as globals they would form a reference cycle with the shared globals.
        namespace["refresh_scalars"] = compile_function(
            "refresh_scalars", "", self._emit_refresh_body(), namespace
        )
        namespace["update_counters"] = compile_function(
            "update_counters", "", self._emit_scalar_updates(trace.counter_lines), namespace
        )
        self.call: Callable[[Any, Any], Any]
        parameters = "args, kwargs, refresh=refresh_scalars, update=update_counters"
        self.call = compile_function("compiled_call", parameters, body, namespace)
        del namespace["refresh_scalars"], namespace["update_counters"]

    def _emit_guard_checks(self) -> list[str]:
        version_test = self._version_sum and f"{self._version_sum} == seen_version"
        guards = [g for g in self.trace.guards if not (g.is_version_gated or g.addresses)]
        expressions = [guard.expression for guard in guards if not guard.is_layout_guard]
        expressions += self._emit_watched_tests()
        if layout_test := " and ".join(
            f"({guard.expression})" for guard in guards if guard.is_layout_guard
        ):
            expressions.append(f"{self._emit_fast_tensor_guard()} or {layout_test}")
        if version_test:
            counter_update = " and update()" if self.trace.counter_lines else ""
            expressions.append(f"{version_test}{counter_update} or refresh()")
        checks = [f"if not ({expression}): return GUARD_FAILED" for expression in expressions]
        if self._rng_mutations:
            # Reserve the random numbers before the executable runs, since it releases the GIL.
            reservation = [
                *([checks.pop()] if version_test else []),
                f"before = {self._emit_reads(self._rng_mutations)}",
                *self._emit_writes(self._rng_mutations),
                f"after = {self._emit_reads(self._rng_mutations)}",
            ]
            checks += ["with random_state_lock:", *(f"    {line}" for line in reservation)]
        return [
            "global seen_version",
            "try:",
            *(f"    {line}" for line in checks),
            "except Exception:",
            "    return GUARD_FAILED",
        ]

    def _emit_watched_tests(self) -> list[str]:
        """Return the tests for definition guards, and for guards that have addresses."""
        trace, globals_table = self.trace, self.trace.globals_table
        conditions = [guard.condition for guard in trace.definition_guards]
        namespace = dict(globals_table.objects)
        conditions += [
            WatchedCondition(eval(f"lambda: {guard.expression}", namespace), guard.addresses)
            for guard in trace.guards
            if guard.addresses
        ]
        expressions = [
            f"{globals_table.bind_object(predicate)}()"
            for predicate, addresses in conditions
            if not addresses
        ]
        if len(expressions) < len(conditions):
            watchpoints, bind = Watchpoints(conditions), globals_table.bind_object
            words = f"{bind(watchpoints.memory)}[{bind(watchpoints.indices)}]"
            expressions.append(
                f"{bind(watchpoints.snapshot)} == {words} or {bind(watchpoints)}.revalidate()"
            )
        return expressions

    def _emit_fast_tensor_guard(self) -> str:
        if (fast_guard := self.trace.fast_tensor_guard) is None:
            return "False"
        bind, backend = self.trace.globals_table.bind_object, self.trace.graph.backend
        devices = [f"{x}._storage.backend is {bind(backend)}" for x in fast_guard.variables]
        arrays = (f"({x}_array := {x}._array)" for x in fast_guard.variables)
        arguments = format_tuple([*map(bind, fast_guard.check.leading_args), *arrays])
        call = f"{bind(fast_guard.check.has_mismatch)}({arguments})"
        return " and ".join([*devices, f"not {call}"])

    def _emit_refresh_body(self) -> list[str]:
        """Return the lines that run only after other code has changed a `TrackedDict`."""
        expressions = [guard.expression for guard in self.trace.guards if guard.is_version_gated]
        lines = ["global seen_version"]
        lines += [f"if not ({expression}): return False" for expression in expressions]
        epilogue = [f"seen_version = {self._version_sum or 0}"]
        return self._emit_scalar_updates([*lines, *self.trace.scalar_lines], epilogue)

    def _emit_scalar_updates(self, lines: list[str], epilogue: Sequence[str] = ()) -> list[str]:
        lines = [*(f"global {name}" for name in self.trace.scalar_variables), *lines]
        if self.executable is not None:
            scalars = self.trace.graph.scalars
            lines.append(f"set_scalars{format_tuple(node.args[0] for node in scalars)}")
        return [*lines, *epilogue, "return True"]

    def _emit_reads(self, mutations: list[ScalarMutation]) -> str:
        bind, literal = self.trace.globals_table.bind_object, self.trace.globals_table.emit_literal
        return format_tuple(
            f"get_item({bind(owner)}, {literal(key)})" for owner, key, _ in mutations
        )

    def _emit_writes(self, mutations: list[ScalarMutation]) -> list[str]:
        globals_table, lines = self.trace.globals_table, []
        for owner, key, source in mutations:
            set_item = globals_table.add_global(dict.__setitem__.__get__(owner), id(owner))
            lines += [
                f"{set_item}({globals_table.emit_literal(key)}, {source})",
                f"{globals_table.bind_object(owner)}.version += 1",
            ]
        # `update_counters` covers these writes, so they need no refresh.
        tracked_ids = set(map(id, self.trace.tracked_dicts))
        if write_count := sum(id(mutation.owner) in tracked_ids for mutation in mutations):
            lines.append(f"seen_version += {write_count}")
        return lines

    def _emit_execution(self, executable: Executable) -> list[str]:
        trace, mutations = self.trace, self._other_mutations
        fallback_source = (
            "cancel_reservation(before, after)" if self._rng_mutations else "RUN_EAGER"
        )
        lines = executable.emit_call(
            trace.globals_table, trace.dynamic_input_sources, fallback_source
        )
        if mutations and executable.has_async_errors:
            lines.append(f"on_failure(restore, *{self._emit_reads(mutations)})")
        lines += self._emit_writes(mutations)
        lines += trace.epilogue
        lines += [f"side_effect{i}()" for i in range(len(trace.side_effects))]
        return [*lines, f"return {trace.result}"]

    def _build_runtime_globals(self, executable: Executable) -> dict[str, Any]:
        trace, graph = self.trace, self.trace.graph
        namespace: dict[str, Any] = {
            "set_scalars": executable.set_scalars,
            "on_failure": executable.on_failure,
            "restore": partial(_restore_scalars, self._other_mutations),
            "cancel_reservation": partial(_cancel_reservation, self._rng_mutations),
            "random_state_lock": random_state_lock,
            "get_item": dict.get,
        }
        for i in range(len(graph.lazy_grads)):
            namespace[f"deferred{i}"] = DeferredGrad(
                partial(_fetch_lazy_grad, executable, i, graph.backend)
            )
        return namespace | {
            f"side_effect{i}": side_effect for i, side_effect in enumerate(trace.side_effects)
        }


def _fetch_lazy_grad(executable: Executable, index: int, backend: Backend) -> Tensor | None:
    with disable_tracing():  # This may compile code, which an active trace must not capture.
        array = executable.fetch_lazy_grad(index)
    return None if array is None else wrap_storage(Storage(array, backend))


def _restore_scalars(mutations: list[ScalarMutation], *values: Any) -> None:
    with disable_tracing():
        for mutation, value in zip(mutations, values, strict=True):
            mutation.owner[mutation.key] = value


def _cancel_reservation(
    mutations: list[ScalarMutation], old_values: tuple[int, ...], new_values: tuple[int, ...]
) -> CallStatus:
    """Let the eager call draw the reserved numbers, unless another thread has drawn since."""
    with random_state_lock:
        if tuple(mutation.owner[mutation.key] for mutation in mutations) == new_values:
            _restore_scalars(mutations, *old_values)
    return CallStatus.RUN_EAGER
