"""Runs the segments of a plan one kernel at a time, for the profiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from anygrad.compiler.profiler import KernelTiming
from anygrad.core.context import context
from anygrad_numpy.codegen.compiled_plan import CompiledPlan
from anygrad_numpy.codegen.runtime import get_runtime


def time_command_list(compiled_plan: CompiledPlan, index: int, arrays: Sequence[Any]) -> bool:
    """Run segment `index` on `arrays`, and return whether a bounds check failed."""
    runtime = get_runtime()
    for node, command_list in compiled_plan.split_segment(index):
        if command_list.is_parallel:
            runtime.resize_thread_pool()
        if time_kernel(runtime.run, (command_list.commands, *arrays[1:]), node):
            return True
    return False


def time_kernel(run: Callable[[Any], Any], arrays: Sequence[Any], node: Any = None) -> Any:
    """Return `run(arrays)`, and record its time. A fallback's node is `arrays[0]`."""
    start = perf_counter()
    result = run(arrays)
    seconds = max(perf_counter() - start, 1e-9)
    if context.kernel_timings is not None:
        context.kernel_timings.append(KernelTiming(node or arrays[0], seconds))
    return result
