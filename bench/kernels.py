"""Profile a compiled step: `python -m bench.kernels [--cold | --routes] [WORKLOAD ...]`.

By default, print each kernel's time from PyTorch's profiler, which captures every kernel of the
process, and then the launch plan that defines those kernel names. With `--cold`, print the time to
the sixth step in a new process with empty kernel caches. With `--routes`, print the step time under
each of `PLAN_VARIANTS`, which shows whether the GPU scheduler's thresholds suit this GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import math
import os
import sys
import tempfile
from typing import Any
from unittest import mock

from anygrad_cupy.codegen import gemm, launch_plan, vectorization
from anygrad_cupy.codegen.target import GpuTarget
from bench.anygrad_adapter import AnygradAdapter
from bench.measure import measure_epoch_seconds, run_first_steps, time_epochs
from bench.run import DEFAULT_SECONDS, DEFAULT_TIMEOUT, get_default_workloads, run_workloads
from bench.workloads import WORKLOADS

PROFILED_EPOCH_COUNT = 5
PLAN_VARIANTS: dict[str, Any] = {
    "As planned": contextlib.nullcontext(),
    "cuBLAS from 2²³": mock.patch.multiple(
        GpuTarget, min_cublas_float32_mac_count=2**23, max_implicit_gemm_channels=0
    ),
    "Tiles below 2³⁰": mock.patch.object(GpuTarget, "min_cublas_float32_mac_count", 2**30),
    "No block fusion": mock.patch.object(launch_plan, "fuse_row_local_loops", list),
    "One stream": mock.patch.object(
        launch_plan,
        "compute_predecessors",
        lambda accesses, _: [[i - 1] for i in range(len(accesses))],
    ),
    "No pointer arrays": mock.patch.object(gemm, "POINTER_ARRAY_ALIGNMENT", 2**62),
    "No vectors": mock.patch.object(vectorization, "MIN_ELEMENT_COUNT", math.inf),
}


def time_cold_start(name: str, backend: str) -> bool:
    """Print one table row, and return whether the workload succeeded."""
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        mock.patch.dict(os.environ, CUPY_CACHE_DIR=cache_directory, CUDA_CACHE_DISABLE="1"),
    ):
        jobs, workloads = [("anygrad compiled", name)], {name: WORKLOADS[name]}
        (result,), _ = run_workloads(
            "anygrad", backend, jobs, workloads, 0, DEFAULT_TIMEOUT[backend]
        )
    print(f"| {name} | {result.error or f'{result.sixth_step_seconds:.2f}'} |", flush=True)
    return not result.error


def time_plan_variants(name: str, backend: str) -> None:
    adapter, workload, cells = AnygradAdapter(backend), WORKLOADS[name], [name]
    for variant_patch in PLAN_VARIANTS.values():
        with variant_patch:
            training = adapter.prepare_training("compiled", workload)
            run_first_steps(training)
            seconds = (
                measure_epoch_seconds(training, DEFAULT_SECONDS[backend]) / workload.steps_per_epoch
            )
        cells.append(f"{seconds * 1e6:,.1f}")
        del training
        adapter.release_memory()
    print("|", " | ".join(cells), "|", flush=True)


def profile_kernels(name: str, backend: str) -> None:
    from torch import profiler

    adapter, workload = AnygradAdapter(backend), WORKLOADS[name]
    training = adapter.prepare_training("compiled", workload)
    run_first_steps(training)
    activity = profiler.ProfilerActivity.CUDA if adapter.on_gpu else profiler.ProfilerActivity.CPU
    with profiler.profile(activities=[activity]) as profile:
        time_epochs(training, PROFILED_EPOCH_COUNT)
    step_count = PROFILED_EPOCH_COUNT * workload.steps_per_epoch
    kernels = [event for event in profile.key_averages() if event.self_device_time_total]
    print(f"## {name}\n\n| Kernel | Launches a step | Microseconds a step |\n|---|--:|--:|")
    for kernel in sorted(kernels, key=lambda event: -event.self_device_time_total):
        microseconds = kernel.self_device_time_total / step_count
        print(f"| `{kernel.key[:80]}` | {kernel.count / step_count:g} | {microseconds:.1f} |")
    with contextlib.redirect_stdout(io.StringIO()):
        explanation = training.step.explain()  # type: ignore[attr-defined]
    for specialization in explanation.split("Kernels:")[1:]:
        print(f"\n```{specialization.partition('Guards:')[0]}```\n", flush=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="default: all enabled for the backend")
    parser.add_argument("--backend", choices=DEFAULT_SECONDS, default="cupy")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--cold", action="store_true")
    modes.add_argument("--routes", action="store_true")
    options = parser.parse_args(arguments)
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(
            f"unknown workloads: {', '.join(sorted(unknown))}; choose from {list(WORKLOADS)}"
        )
    names = options.workloads or get_default_workloads(options.backend)
    if options.cold:
        print("| Workload | Sixth step with empty caches, s |\n|---|--:|")
        return sum(not time_cold_start(name, options.backend) for name in names)
    if options.routes:
        print(
            "| Microseconds a step |",
            " | ".join(PLAN_VARIANTS),
            f"|\n|---|{'--:|' * len(PLAN_VARIANTS)}",
        )
    for name in names:
        (time_plan_variants if options.routes else profile_kernels)(name, options.backend)
    return 0


if __name__ == "__main__":
    sys.exit(main())
