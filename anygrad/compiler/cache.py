"""The cache of one compiled function: decides when to trace, compile or fall back to eager."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from anygrad.compiler.cache_entry import CacheEntry
from anygrad.compiler.interrupts import call_interruptibly
from anygrad.compiler.profiler import KernelTiming, format_profile
from anygrad.compiler.tracing.capture import TraceHistory, trace_call
from anygrad.compiler.tracing.guards.base import find_failed_guard
from anygrad.compiler.tracing.guards.definitions import find_changed_definition
from anygrad.compiler.tracing.guards.trace_rules import find_user_frame
from anygrad.compiler.tracing.trace import Trace
from anygrad.compiler.tracing.tracer import CompileError
from anygrad.core.context import context

MAX_CACHE_ENTRIES = 16
_MAX_CONSECUTIVE_MISSES = MAX_CACHE_ENTRIES + 2
_MAX_RECOMPILE_BUDGET = 64
_HITS_PER_RECOMPILE = 20
_MAX_PROFILED_CALLS = 8


class CompileWarning(UserWarning):
    """A compiled function falls back to eager execution, so it is correct but no faster."""


class CompileStats(NamedTuple):
    """The result of `get_stats` on a compiled function.

    Attributes:
        compiled_call_count: The calls that ran compiled code.
        trace_count: The calls that ran eagerly while they were traced.
        entry_count: The specializations in the cache.
    """

    compiled_call_count: int
    trace_count: int
    entry_count: int


class CompileCache:
    """The cache entries of one function.

    A trace is a candidate until a second trace with the same guards matches it.
    """

    def __init__(
        self, function: Callable[..., Any], fullgraph: bool, disabled_reason: str | None
    ) -> None:
        self.function, self.fullgraph = function, fullgraph
        self.entries: list[CacheEntry] = []  # Newest first.
        self.hit_count = 0  # Calls that ran compiled code.
        # Compiled calls share a workspace, which `del` of this key locks. Python handles signals
        # after a call, so with `pop` or a lock an interrupt could come before the `try` block.
        self.workspace_lock = {"free": True}
        self.disabled_reason = disabled_reason  # Why no more calls are traced.
        self._candidates: deque[Trace] = deque(maxlen=MAX_CACHE_ENTRIES)
        self._history = TraceHistory()
        self._log: deque[str] = deque(maxlen=2 * MAX_CACHE_ENTRIES)
        self._trace_count = self._consecutive_miss_count = self._hit_count_at_last_miss = 0
        self._recompile_budget: float = _MAX_RECOMPILE_BUDGET
        self._last_side_effect_reason: str | None = None
        self._unsupported_reasons: set[str] = set()
        self._has_warned = False

    def handle_miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Trace or eagerly run a call that matches no cache entry, and return its result."""
        if self.disabled_reason is None:
            cause = self._get_miss_reason(args, kwargs)
            if self._has_recompile_budget():
                budget = (self._consecutive_miss_count, self._recompile_budget)
                try:
                    return self._trace_call(args, kwargs, cause)
                except KeyboardInterrupt:  # An interrupted trace must not count toward a limit.
                    self._consecutive_miss_count, self._recompile_budget = budget
                    self._last_side_effect_reason = None
                    raise
            self._disable_compilation(f"it exceeded the recompile limit; the last cause: {cause}")
        return self.function(*args, **kwargs)

    def _get_miss_reason(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        if not self._candidates and not self.entries:
            return "no earlier trace is cached" if self._trace_count else "the first call"
        latest_trace = self._candidates[0] if self._candidates else self.entries[0].trace
        if guard := find_failed_guard(
            latest_trace.guards, latest_trace.globals_table, args=args, kwargs=kwargs
        ):
            return f"{guard.source_name} changed"
        if source_name := find_changed_definition(latest_trace.definition_guards):
            return f"{source_name} changed"
        if self._candidates and self._consecutive_miss_count < _MAX_CONSECUTIVE_MISSES:
            return "two recordings must agree"
        return "a hyperparameter or a counter changed, and is used other than in arithmetic"

    def _has_recompile_budget(self) -> bool:
        recent_hits = self.hit_count - self._hit_count_at_last_miss
        self._hit_count_at_last_miss = self.hit_count
        if recent_hits:
            self._consecutive_miss_count, self._last_side_effect_reason = 0, None
        earned_budget = recent_hits / _HITS_PER_RECOMPILE
        self._recompile_budget = min(self._recompile_budget + earned_budget, _MAX_RECOMPILE_BUDGET)
        return (
            self._consecutive_miss_count < _MAX_CONSECUTIVE_MISSES and self._recompile_budget >= 1
        )

    def _trace_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], cause: str) -> Any:
        result, trace = call_interruptibly(
            partial(trace_call, self.function, args, kwargs, self._history, self.fullgraph)
        )
        self._trace_count += 1
        self._consecutive_miss_count += 1
        self._recompile_budget -= 1
        self._log.append(f"recording {self._trace_count}: {cause}")
        if trace.is_complete:
            call_interruptibly(partial(self._update_cache, trace))
        return result

    def _update_cache(self, trace: Trace) -> None:
        matching_trace, side_effect_reason = (
            self._pop_matching_trace(trace),
            trace.side_effect_reason,
        )
        if (
            matching_trace is not None
            and matching_trace.is_reason_tentative
            and trace.unsupported_reason is None
        ):
            matching_trace = None
        if trace.unsupported_reason is not None:
            if (
                not trace.is_reason_tentative
                or trace.unsupported_reason in self._unsupported_reasons
            ):
                self._report_fallback(trace.unsupported_reason)
            self._unsupported_reasons.add(trace.unsupported_reason)
        elif (
            matching_trace is not None
            and side_effect_reason is None
            and (location := trace.find_divergence(matching_trace))
        ):
            side_effect_reason = (
                f"{location} traces differently on each call, with no guard failure"
            )
        # A side effect that occurs once may be initialization, but not one that repeats.
        if side_effect_reason is not None and side_effect_reason == self._last_side_effect_reason:
            self._disable_compilation(side_effect_reason)
        elif (
            matching_trace is not None
            and side_effect_reason is None
            and trace.unsupported_reason == matching_trace.unsupported_reason
        ):
            self.entries[:] = [CacheEntry(trace), *self.entries][:MAX_CACHE_ENTRIES]
            self._consecutive_miss_count = 0
        elif trace.side_effect_reason is None and not trace.is_setup:
            self._candidates.appendleft(trace)
        self._last_side_effect_reason = None if trace.is_setup else side_effect_reason

    def _pop_matching_trace(self, trace: Trace) -> Trace | None:
        for index, candidate in enumerate(self._candidates):
            if trace.has_same_guards(candidate):
                del self._candidates[index]
                return candidate
        return None

    def _disable_compilation(self, reason: str) -> None:
        self._report_fallback(reason)
        self.disabled_reason = reason
        self._candidates.clear()

    def _report_fallback(self, reason: str) -> None:
        if self.fullgraph:
            raise CompileError(f"cannot compile with fullgraph=True: {reason}")
        self._log.append(f"eager: {reason}")
        if not self._has_warned:
            self._has_warned = True
            name = getattr(self.function, "__name__", type(self.function).__name__)
            message = f"{name} runs eagerly: {reason}"
            warnings.warn(message, CompileWarning, stacklevel=find_user_frame()[1])

    def get_stats(self) -> CompileStats:
        return CompileStats(self.hit_count, self._trace_count, len(self.entries))

    def profile_call(self, call: Callable[[], object]) -> str:
        """Repeat `call` until it hits this cache, and return the profile of that call."""
        hit_count, outer_timings = self.hit_count, context.kernel_timings
        for _ in range(_MAX_PROFILED_CALLS):
            timings: list[KernelTiming] = []
            try:
                context.kernel_timings, start = timings, perf_counter()
                call()
            finally:
                context.kernel_timings = outer_timings
            if self.hit_count > hit_count:
                self.entries[0].trace.graph.backend.synchronize()
                return format_profile(timings, perf_counter() - start)
            if self.disabled_reason is not None:
                break
        reason = self.disabled_reason or next(reversed(self._log), "it is inside another trace")
        raise CompileError(
            "profile requires a compiled call, but the function runs eagerly: "
            f"{reason.removeprefix('eager: ')}"
        )

    def describe_entries(self) -> str:
        lines = [f"{self.hit_count} calls replayed, {self._trace_count} recorded", *self._log]
        if self.disabled_reason is not None:
            lines.append(f"Compilation is disabled: {self.disabled_reason}")
        for number, entry in enumerate(reversed(self.entries), 1):
            trace = entry.trace
            lines += ["", f"Version {number}"]
            if entry.executable is None:
                lines.append(f"Runs eagerly: {trace.unsupported_reason}")
            else:
                lines += _format_section("Graph", trace.graph_lines)
                lines += _format_section(
                    "Kernels", entry.executable.describe_kernels().splitlines()
                )
            source_names = dict.fromkeys(guard.source_name for guard in trace.guards)
            lines += _format_section(
                "Guards", [*source_names, "the functions and classes that it uses"]
            )
        return "\n".join(lines)


def _format_section(title: str, lines: list[str]) -> list[str]:
    return [f"{title}:", *(f"  {line}" for line in lines)]
