"""Plots against a hyperparameter, styled like the per-epoch plots of `History`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from anygrad.training.history import VALIDATION_PREFIX
from anygrad.training.plotting import PLAIN_TEXT_OPTIONS, PlotOptions, create_axes, draw_curves
from anygrad.tuning.param_grid import Options, format_label, format_options, is_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class OptionAxis:
    """The x-coordinate of each configuration, from its option `over`.

    `groups` maps each combination of the other options to configuration indices, sorted by x.
    """

    def __init__(self, configs: Sequence[Options], over: str | None) -> None:
        names = list(configs[0])
        varying_names = [
            name for name in names if len({repr(config[name]) for config in configs}) > 1
        ]
        if over is None and not names:
            raise ValueError("there is no option to plot against; pass a non-empty grid")
        self.name = (varying_names or names)[0] if over is None else over
        if self.name not in names:
            raise ValueError(f"over must be one of the options {names}, got {over!r}")
        values = [config[self.name] for config in configs]
        self._ticks: dict[str, str] = {}
        if not all(is_number(value) and np.isfinite(value) for value in values):
            self._ticks = {repr(value): format_label(value) for value in values}
            values = [list(self._ticks).index(repr(value)) for value in values]
        self.coordinates = np.array(values, float)
        self.groups: dict[str, list[int]] = {}
        for index in np.argsort(self.coordinates, kind="stable").tolist():
            other_options = {
                name: configs[index][name] for name in varying_names if name != self.name
            }
            self.groups.setdefault(format_options(other_options), []).append(index)

    def configure_axes(self, ax: Axes) -> None:
        positive = np.unique(self.coordinates[self.coordinates > 0])
        is_log_scale = _is_log_spaced(positive)
        if self._ticks:
            ax.set_xticks(range(len(self._ticks)), list(self._ticks.values()), **PLAIN_TEXT_OPTIONS)
        elif is_log_scale and self.coordinates.min() > 0:
            ax.set_xscale("log")
        elif is_log_scale:  # A log scale cannot show an option value of 0.
            ax.set_xscale(
                "symlog", linthresh=10 ** np.floor(np.log10(positive.min())), linscale=0.5
            )
        elif (self.coordinates % 1).any():
            ax.set_xscale("linear")  # Reset the locator to allow non-integer ticks.
        ax.set_xlabel(self.name, **PLAIN_TEXT_OPTIONS)


def _is_log_spaced(values: NDArray[Any]) -> bool:
    """Return whether sorted `values` span a decade and are more evenly spaced on a log scale."""
    if len(values) < 2 or values[-1] < 10 * values[0]:
        return False
    linear_gaps, log_gaps = np.diff(values), np.diff(np.log(values))
    return bool(log_gaps.max() / log_gaps.sum() <= linear_gaps.max() / linear_gaps.sum())


def draw_option_curves(
    axis: OptionAxis,
    curve_groups: Mapping[str, tuple[list[int], Mapping[str, Any]]],
    quantity: str,
    *,
    band_half_widths: Sequence[float] | None = None,
    decorate: Callable[[Axes], object] | None = None,
    **options: Unpack[PlotOptions],
) -> Axes:
    """Draw `curve_groups` against `axis`, with `quantity` as the y-label.

    Each group has its configuration indices and, per curve name, a value for every configuration.
    `band_half_widths` adds a band around the last curve of each group.
    """
    path = options.pop("path", None)
    curves = {
        label: {
            name: np.asarray(values, float)[indices].tolist()
            for name, values in values_by_name.items()
        }
        for label, (indices, values_by_name) in curve_groups.items()
    }
    options["ax"] = ax = options.get("ax") or create_axes(for_screen=path is None)
    existing_line_count = len(ax.lines)
    draw_curves(curves, **options)
    lines, bands = iter(ax.lines[existing_line_count:]), []
    for indices, values_by_name in curve_groups.values():
        for _, line in zip(values_by_name, lines, strict=False):
            line.set(xdata=axis.coordinates[indices], marker="o", markersize=3)
        bands.append((line, indices))
    ax.relim()
    if band_half_widths is not None:
        for line, indices in bands:
            x, y = map(np.asarray, line.get_data())
            width = np.asarray(band_half_widths)[indices]
            ax.fill_between(x, y - width, y + width, color=line.get_color(), alpha=0.2, linewidth=0)
    axis.configure_axes(ax)
    ax.set_ylabel(quantity, **PLAIN_TEXT_OPTIONS)
    if len(curve_groups) > 1 and (
        legend := ax.get_legend()
    ):  # Inside, it would overlap the curves.
        legend.set(loc="upper left", bbox_to_anchor=(1, 1))
    if decorate is not None:
        decorate(ax)
    ax.autoscale_view()
    if path is not None:
        ax.figure.figure.savefig(path, dpi=150)
    return ax


def draw_scores(
    axis: OptionAxis,
    table: Sequence[Mapping[str, Any]],
    name: str | None,
    score: str,
    decorate: Callable[[Axes], object] | None = None,
    **options: Unpack[PlotOptions],
) -> Axes:
    """Draw the training and validation values of `name`, with a standard error band for `score`."""
    name = (name or score).removeprefix(VALIDATION_PREFIX)
    if VALIDATION_PREFIX + name not in table[0]:
        measured_names = [
            column.removeprefix(VALIDATION_PREFIX)
            for column in table[0]
            if column.startswith(VALIDATION_PREFIX)
        ]
        raise ValueError(f"name must be one of the measured values {measured_names}, got {name!r}")
    column_by_label = {"training": name, "validation": VALIDATION_PREFIX + name}
    values_by_name = {
        label: [row[column] for row in table] for label, column in column_by_label.items()
    }
    curve_groups = {label: (indices, values_by_name) for label, indices in axis.groups.items()}
    is_score = VALIDATION_PREFIX + name == score
    band_half_widths = [row["standard_error"] for row in table] if is_score else None
    return draw_option_curves(
        axis, curve_groups, name, band_half_widths=band_half_widths, decorate=decorate, **options
    )
