"""The compiled step's speed-ups over the fastest peer, as a bar chart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from bench.report import Result, compare_results, format_ratio
from bench.workloads import SpeedupTarget

BAR_COLOR, TEXT_COLOR = "#4c8fd1", "#333333"


def draw_chart(
    results: Sequence[Result], targets: Mapping[str, SpeedupTarget], hardware: str
) -> Figure:
    speedups = {
        name: group.compute_speedup(result)
        for name, group in compare_results(results).items()
        for result in group.results
        if result.framework == "anygrad compiled"
    }
    figure = Figure(figsize=(7.5, 1.4 + 0.34 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(speedups), [value or 0 for value in speedups.values()], 0.62, color=BAR_COLOR)
    for row, value in enumerate(speedups.values()):
        # Labels go outside the axes, so that target markers cannot overlap them.
        axes.text(
            1.01,
            row,
            format_ratio(value) or "none",
            va="center",
            transform=axes.get_yaxis_transform(),
        )
    axes.axvline(1, color=TEXT_COLOR, linewidth=0.9, linestyle="--", label="fastest peer")
    if targets_by_row := {
        row: targets[n].compiled for row, n in enumerate(speedups) if n in targets
    }:
        axes.scatter(
            list(targets_by_row.values()),
            list(targets_by_row),
            22,
            TEXT_COLOR,
            marker="D",
            label="target",
        )
    axes.set_ylim(len(speedups) - 0.5, -0.5)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_axisbelow(True)
    axes.grid(axis="x", color="#e6e6e6")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title("A compiled training step: speed-up over the fastest peer", fontweight="bold")
    axes.set_xlabel(hardware, fontsize=9, color=TEXT_COLOR, parse_math=False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure
