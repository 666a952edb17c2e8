"""Check that the frameworks' losses match, and format the report."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bench.frameworks import FRAMEWORKS
from bench.workloads import SpeedupTarget, Workload

# Only full-epoch workloads run past EARLY_STEPS. Adam amplifies rounding error, so that over four
# epochs PyTorch and JAX diverge by 2e-4.
EARLY_STEPS, LATE_TOLERANCE = 16, 2e-3
BASELINE = "PyTorch eager"
TEXT_COLUMNS = {"Workload", "Framework", "Losses", "Results", "Ten times the"}
LEGEND = """\
Times are medians, in float32 with TF32 off, or under bfloat16 autocast for the GPU sizes of
resnet18, mobilenet, gpt-10m and gpt2. A ratio is a speed-up, given only between frameworks whose
first losses agree. The compiled target is over the fastest peer that ran, and the eager one
over PyTorch eager. A step of imdb-epoch is a thirtieth of an epoch, with its shuffling and
batching. The sixth step is counted from the first call. anygrad's disk cache starts empty in
each process; the peers' caches are not cleared.
Peak MiB is the peak resident memory during compilation and training, minus the baseline before the
model and its data were built; Process MiB includes that baseline. A framework's first workload also
includes the time and memory of its library's lazy initialization."""


@dataclass(frozen=True)
class Result:
    framework: str
    workload: str
    losses: list[float] = field(default_factory=list)
    step_seconds: float = 0.0
    sixth_step_seconds: float = 0.0
    peak_bytes: int | None = None  # On the GPU.
    error: str | None = None
    resident_bytes: int | None = None  # Peak, minus the baseline before the model was built.
    steady_bytes: int | None = None  # The same, after compilation.
    process_bytes: int | None = None
    loss_tolerance: float = Workload.loss_tolerance

    @property
    def is_peer(self) -> bool:
        return FRAMEWORKS[self.framework].library != "anygrad"


def select_reference(results: Iterable[Result]) -> Result | None:
    """Return the reference result, preferring a peer to anygrad, and eager to compiled."""
    return min(
        (result for result in results if describe_failure(result, result) is None),
        key=lambda result: (not result.is_peer, FRAMEWORKS[result.framework].mode != "eager"),
        default=None,
    )


def describe_failure(result: Result, reference: Result | None) -> str | None:
    """Return why `result` is invalid, or None if its losses match those of `reference`."""
    if result.error is not None:
        return f"FAILED: {result.error}"
    if reference is None or not np.isfinite(result.losses).all():
        return "FAILED: a loss is not finite"
    if len(result.losses) != len(reference.losses):
        return f"DISAGREE: {len(result.losses)} steps, not {len(reference.losses)}"
    for step, (actual, expected) in enumerate(zip(result.losses, reference.losses, strict=True), 1):
        tolerance = max(reference.loss_tolerance, LATE_TOLERANCE if step > EARLY_STEPS else 0)
        if abs(actual - expected) > tolerance * abs(expected):
            return f"DISAGREE: {actual:.7g} at step {step}, not {expected:.7g}"
    return None


class Comparison:
    """The contenders' results on one workload."""

    def __init__(self, results: list[Result]) -> None:
        self.results, self.reference = results, select_reference(results)
        self.matching_results = [
            result for result in results if describe_failure(result, self.reference) is None
        ]

    def compute_speedup(self, result: Result, baseline: str | None = None) -> float | None:
        """Return the speed-up over the framework `baseline`, by default over the fastest peer."""
        times = [
            other.step_seconds
            for other in self.matching_results
            if (other.is_peer if baseline is None else other.framework == baseline)
        ]
        return (
            min(times) / result.step_seconds if times and result in self.matching_results else None
        )

    def get_status(self, result: Result) -> str:
        return describe_failure(result, self.reference) or (
            "reference" if result is self.reference else "agree"
        )


def compare_results(results: Sequence[Result]) -> dict[str, Comparison]:
    return {
        name: Comparison([result for result in results if result.workload == name])
        for name in dict.fromkeys(result.workload for result in results)
    }


def do_results_match(results: Sequence[Result]) -> bool:
    return all(
        comparison.matching_results == comparison.results
        for comparison in compare_results(results).values()
    )


def format_ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def format_mebibytes(byte_count: int | None) -> str:
    return "" if byte_count is None else f"{byte_count / 2**20:,.1f}"


def format_target(speedup: float | None, target: float) -> str:
    """Format `target`, and whether `speedup` meets it unless that is None."""
    if speedup is None:
        return f"{target:.3g}x"
    return f"{target:.3g}x, {'met' if speedup >= target else 'MISSED'}"


def format_markdown(
    environment: Mapping[str, str], rows: Sequence[Mapping[str, str]], legend: str
) -> str:
    """Return a Markdown report. Columns that are empty in every row are omitted."""
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    columns = [name for name in names if any(row.get(name) for row in rows)]
    lines = [columns, ["---" if name in TEXT_COLUMNS else "---:" for name in columns]]
    lines += [[_escape_cell(row.get(name, "")) for name in columns] for row in rows]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    header = "\n".join(f"- {name}: {value}" for name, value in environment.items())
    return f"{header}\n\n{table}\n\n{legend}\n"


def _escape_cell(text: str) -> str:
    return " ".join(text.split())[:160].replace("|", r"\|")


def render_report(
    results: Sequence[Result], environment: Mapping[str, str], targets: Mapping[str, SpeedupTarget]
) -> str:
    rows = [
        _format_row(result, comparison, targets.get(name))
        for name, comparison in compare_results(results).items()
        for result in comparison.results
    ]
    return format_markdown(environment, rows, LEGEND)


def _format_row(
    result: Result, comparison: Comparison, target: SpeedupTarget | None
) -> dict[str, str]:
    peer_speedup, baseline_speedup = (
        comparison.compute_speedup(result),
        comparison.compute_speedup(result, BASELINE),
    )
    target_cell, eager_speedup = "", None
    if result.framework == "anygrad compiled":
        target_cell = format_target(peer_speedup, target.compiled) if target else ""
        eager_speedup = comparison.compute_speedup(result, "anygrad eager")
    elif result.framework == "anygrad eager" and target:
        target_cell = format_target(baseline_speedup, target.eager)
    metric_cells = {
        "µs a step": f"{result.step_seconds * 1e6:,.1f}",
        "Over the fastest peer": format_ratio(peer_speedup),
        f"Over {BASELINE}": format_ratio(baseline_speedup),
        "Target": target_cell,
        "Over anygrad eager": format_ratio(eager_speedup),
        "Sixth step, s": f"{result.sixth_step_seconds:.2f}",
        "Peak MiB": format_mebibytes(result.resident_bytes),
        "Process MiB": format_mebibytes(result.process_bytes),
        "Peak GPU MiB": format_mebibytes(result.peak_bytes),
    }
    return {
        "Workload": result.workload,
        "Framework": result.framework,
        **(metric_cells if result.error is None else {}),
        "Losses": comparison.get_status(result),
    }
