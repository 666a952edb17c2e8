"""Print how long `import anygrad` takes, and the memory usage over many training steps.

Resident memory is read from /proc, so this needs Linux.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
from itertools import chain, islice, repeat
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "backends"))

from bench.anygrad_adapter import AnygradAdapter
from bench.memory import get_resident_bytes
from bench.run import make_child_environment
from bench.workloads import WORKLOADS, Workload

WARMUP_STEP_COUNT = 200  # Tracing, code generation and allocator growth are not leaks.
SAMPLE_COUNT = 4
IMPORT_TIMING_SCRIPT = (
    "from time import perf_counter as now; t = now(); import {}; print(now() - t)"
)


def measure_import_seconds(module: str) -> float:
    command = [sys.executable, "-c", IMPORT_TIMING_SCRIPT.format(module)]
    durations = [
        float(subprocess.check_output(command, env=make_child_environment())) for _ in range(5)
    ]
    return statistics.median(durations)


def sample_memory_usage(
    adapter: AnygradAdapter, mode: str, workload: Workload, sample_interval: int
) -> dict[str, list[int]]:
    """Return the bytes in use after warm-up, and then every `sample_interval` steps."""
    adapter.release_memory()
    training = adapter.prepare_training(mode, workload)
    batches = chain.from_iterable(map(training.batches, repeat(None)))
    samples: dict[str, list[int]] = {}
    for step_count in (WARMUP_STEP_COUNT, *[sample_interval] * SAMPLE_COUNT):
        for batch in islice(batches, step_count):
            training.step(*batch)
        training.synchronize()
        samples.setdefault("resident", []).append(get_resident_bytes())
        if (pool_bytes := adapter.get_peak_bytes()) is not None:
            samples.setdefault("GPU pool", []).append(pool_bytes)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["numpy", "cupy"], default="numpy")
    parser.add_argument("--workload", choices=WORKLOADS, default="tabular")
    parser.add_argument("--steps", type=int, default=10_000)
    options = parser.parse_args()
    sample_interval, remainder = divmod(options.steps, SAMPLE_COUNT)
    if sample_interval < 1 or remainder:
        parser.error(f"--steps must be a positive multiple of {SAMPLE_COUNT}, got {options.steps}")
    adapter = AnygradAdapter(options.backend)

    for module in ("anygrad", "numpy"):
        print(f"- `import {module}`: {measure_import_seconds(module):.3f} s")
    step_headers = " | ".join(
        f"{sample_interval * sample_index:,}" for sample_index in range(SAMPLE_COUNT + 1)
    )
    print(f"\n| MiB after this many more steps of {options.workload} | {step_headers} | Growth |")
    print("| --- |" + " ---: |" * (SAMPLE_COUNT + 2))
    for mode in ("compiled", "eager"):
        for memory_type, sizes in sample_memory_usage(
            adapter, mode, WORKLOADS[options.workload], sample_interval
        ).items():
            cells = " | ".join(f"{size / 2**20:.2f}" for size in (*sizes, sizes[-1] - sizes[0]))
            print(f"| {mode}, {memory_type} | {cells} |")


if __name__ == "__main__":
    main()
