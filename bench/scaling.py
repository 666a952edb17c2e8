"""Measure a compiled step's time and memory at 10x the batch size, depth or sequence length."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.report import Result, describe_failure, format_markdown, format_mebibytes, format_ratio
from bench.run import describe_host, parse_common_options, run_workloads, write_report
from bench.workloads import WORKLOADS, Workload

SCALE_FACTOR = 10
# With all four blocks, the three larger GPTs would take minutes.
BASE_WORKLOADS = WORKLOADS | {"gpt": replace(WORKLOADS["gpt"], blocks=1)}
AXES = {
    "tabular": ("batch", "depth"),
    "mlp": ("batch", "depth"),
    "cnn": ("batch",),
    "gpt": ("batch", "depth", "sequence"),
    "lstm": ("batch", "sequence"),
}
METRIC_COLUMNS: dict[str, tuple[str, Callable[..., str]]] = {
    "µs a step": ("step_seconds", lambda seconds: f"{seconds * 1e6:,.1f}"),
    "Compiling, s": ("sixth_step_seconds", "{:.2f}".format),
    "Step MiB": ("steady_bytes", format_mebibytes),
    "Peak MiB": ("resident_bytes", format_mebibytes),
}
LEGEND = """\
Parentheses show the ratio to the first row (gpt has one block), with OVER if it exceeds Work.
Work is the ratio of dense matmul multiply-adds, or 10 if that is larger. Compiling is the time to
the sixth step, including tracing. Memory is resident, relative to the baseline before the model and
its data were built: Step excludes compilation, and Peak includes it. Each model runs in a separate
process, in which ridge runs first to trigger lazy initialization."""


def scale_workload(workload: Workload, axis: str) -> Workload:
    if axis == "batch":
        return replace(workload, batch_size=SCALE_FACTOR * workload.batch_size)
    if axis == "sequence":
        return replace(workload, tokens=SCALE_FACTOR * workload.tokens)
    if workload.heads:
        return replace(workload, blocks=SCALE_FACTOR * workload.blocks)
    inputs, *hidden, outputs = workload.widths
    # A deep stack without normalisation diverges at the shallow one's learning rate.
    return replace(
        workload, widths=(inputs, *hidden * SCALE_FACTOR, outputs), lr=workload.lr / SCALE_FACTOR**2
    )


def format_row(result: Result, base: Result, work_ratio: float | None) -> dict[str, str]:
    if failure := describe_failure(result, result):
        return {"Results": failure}
    cells = {"Work": format_ratio(work_ratio)}
    for column, (field, format_value) in METRIC_COLUMNS.items():
        value, base_value = getattr(result, field), getattr(base, field)
        cells[column] = format_value(value)
        if work_ratio and value and base_value:
            growth = value / base_value
            suffix = ", OVER" if growth > work_ratio else ""
            cells[column] += f" ({format_ratio(growth)}{suffix})"
    return cells


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=AXES, default=list(AXES))
    options = parse_common_options(parser, arguments, ["anygrad"])
    environment = describe_host()
    results: list[Result] = []

    def measure_workload(name: str, workload: Workload) -> Result:
        workloads = {"ridge": WORKLOADS["ridge"], name: workload}
        jobs = [("anygrad compiled", workload_name) for workload_name in workloads]
        job_results, library_environment = run_workloads(
            "anygrad", "numpy", jobs, workloads, options.seconds, options.timeout
        )
        environment.update(library_environment)
        results.append(job_results[-1])
        return job_results[-1]

    rows = []
    for name in dict.fromkeys(options.workloads):
        base = measure_workload(name, BASE_WORKLOADS[name])
        rows.append({"Workload": name, "Ten times the": "", **format_row(base, base, None)})
        for axis in AXES[name]:
            scaled = scale_workload(BASE_WORKLOADS[name], axis)
            work_ratio = max(scaled.mac_count / BASE_WORKLOADS[name].mac_count, SCALE_FACTOR)
            cells = format_row(measure_workload(f"{name}, {axis}", scaled), base, work_ratio)
            rows.append({"Workload": name, "Ten times the": axis, **cells})
    return write_report(format_markdown(environment, rows, LEGEND), results, options.output)


if __name__ == "__main__":
    sys.exit(main())
