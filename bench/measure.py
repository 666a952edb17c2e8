"""Time one library, in a subprocess that `run.py` starts: `python -m bench.measure < REQUEST`.

Results are appended to a JSON Lines file, so that a crash loses no completed job: first the
library's environment, then one `Result` for each job.
"""

from __future__ import annotations

import json
import pkgutil
import statistics
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict, replace
from time import perf_counter
from typing import Any

from bench.frameworks import FRAMEWORKS, LIBRARIES, LibraryAdapter, TrainingSetup
from bench.memory import PeakMemoryTracker
from bench.report import Result
from bench.workloads import Workload

# Enough for every framework to run compiled at every batch size, including the last partial batch.
CHECKED_EPOCH_COUNT = 4
MIN_RUN_COUNT = 3


def run_first_steps(training: TrainingSetup) -> tuple[list[float], float]:
    """Return the losses of the first epochs, and the seconds until the sixth loss was read."""
    losses, elapsed = [], []
    training.synchronize()
    start = perf_counter()
    for seed in range(CHECKED_EPOCH_COUNT):
        for batch in training.batches(seed):
            losses.append(training.step(*batch).item())
            elapsed.append(perf_counter() - start)
    return losses, elapsed[5]


def time_epochs(training: TrainingSetup, epoch_count: int) -> float:
    step, batches = training.step, training.batches
    training.synchronize()
    start = perf_counter()
    for _ in range(epoch_count):
        for batch in batches(None):
            step(*batch)
    training.synchronize()
    return perf_counter() - start


def measure_epoch_seconds(training: TrainingSetup, seconds: float) -> float:
    """Return the median epoch time over `seconds` of runs that each amortize synchronization."""
    epoch_count = 1
    while time_epochs(training, epoch_count) < seconds / 20:
        epoch_count *= 2
    durations: list[float] = []
    while len(durations) < MIN_RUN_COUNT or sum(durations) < seconds:
        durations.append(time_epochs(training, epoch_count))
    return statistics.median(durations) / epoch_count


def measure_workload(
    adapter: LibraryAdapter, framework: str, name: str, workload: Workload, seconds: float
) -> Result:
    memory = PeakMemoryTracker()
    training = adapter.prepare_training(FRAMEWORKS[framework].mode, workload)
    memory.reset_peak()  # Data generation makes copies that would mask the step's peak.
    losses, sixth_step_seconds = run_first_steps(training)
    warmup_peak = memory.get_peak_growth()
    memory.reset_peak()
    step_seconds = measure_epoch_seconds(training, seconds) / workload.steps_per_epoch
    steady_peak = memory.get_peak_growth()
    result = Result(
        framework, name, losses, step_seconds, sixth_step_seconds, adapter.get_peak_bytes()
    )
    result = replace(result, loss_tolerance=workload.loss_tolerance)
    if warmup_peak is None or steady_peak is None:
        return result
    peak = max(warmup_peak, steady_peak)
    return replace(
        result,
        resident_bytes=peak,
        steady_bytes=steady_peak,
        process_bytes=memory.baseline_bytes + peak,
    )


def serve_jobs(
    measure_job: Callable[[LibraryAdapter, str, str], Result],
    library_name: str,
    backend: str,
    jobs: list[list[str]],
    path: str,
) -> None:
    adapter: LibraryAdapter = pkgutil.resolve_name(LIBRARIES[library_name])(backend)
    with open(path, "w", buffering=1) as file:
        print(json.dumps(adapter.describe_environment()), file=file)
        for framework, name in jobs:
            start = perf_counter()
            try:
                result = measure_job(adapter, framework, name)
            except Exception as error:
                traceback.print_exc()
                result = Result(framework, name, error=f"{type(error).__name__}: {error}")
            print(json.dumps(asdict(result)), file=file)
            adapter.release_memory()
            print(f"{framework}, {name}: took {perf_counter() - start:.1f} s", file=sys.stderr)


def main(workloads: dict[str, dict[str, Any]], seconds: float, **request: Any) -> None:
    def measure_job(adapter: LibraryAdapter, framework: str, name: str) -> Result:
        workload = Workload(**workloads[name] | {"widths": tuple(workloads[name]["widths"])})
        return measure_workload(adapter, framework, name, workload, seconds)

    serve_jobs(measure_job, **request)


if __name__ == "__main__":
    main(**json.load(sys.stdin))
