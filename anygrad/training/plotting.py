"""Plots training curves with matplotlib, which is imported on first use."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Labels are user-supplied: a `$` must not start mathtext.
PLAIN_TEXT_OPTIONS: dict[str, Any] = {"parse_math": False, "usetex": False}
_FIGURE_OPTIONS: dict[str, Any] = {"figsize": (6.4, 4), "layout": "constrained"}


class PlotOptions(TypedDict, total=False):
    """The keyword arguments of `draw_curves`."""

    log: bool
    title: str | None
    path: str | os.PathLike[str] | None
    ax: Axes | None


def draw_curves(
    runs: Mapping[str, Mapping[str, Sequence[float]]],
    *,
    log: bool = False,
    title: str | None = None,
    path: str | os.PathLike[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each run's curves against the epoch, on `ax` or a new figure, and save it to `path`."""
    ax = ax or create_axes(for_screen=path is None)
    names = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    # The last name is usually the validation curve, so it gets the thick solid line.
    line_styles = dict(zip(reversed(names), cycle(["-", "--", ":", "-."])))
    lines, labels = [], []
    for run, curves in runs.items():
        color = None
        for name, values in curves.items():
            epochs, marker = range(1, len(values) + 1), "o" if len(values) == 1 else ""
            (line,) = ax.plot(
                epochs, values, color=color, linestyle=line_styles[name], marker=marker
            )
            line.set_linewidth(2 if name == names[-1] else 1)
            color = line.get_color() if len(runs) > 1 else None
            lines.append(line)
            labels.append(f"{run}: {name}" if run and len(names) > 1 else run or name)

    for text in ax.legend(lines, labels, frameon=False).get_texts():
        text.set(**PLAIN_TEXT_OPTIONS)
    if title is not None:
        ax.set_title(title, **PLAIN_TEXT_OPTIONS)
    if log:
        ax.set_yscale("log")
    ax.set_xlabel("epoch")
    ax.set_ylabel(_get_y_label(names), **PLAIN_TEXT_OPTIONS)
    ax.locator_params("x", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    if path is not None:
        ax.figure.figure.savefig(path, dpi=150)  # The outermost, if `ax` is in a subfigure.
    return ax


def _get_y_label(names: list[str]) -> str:
    """Return the y-axis label, such as "loss" for "training loss" and "validation loss"."""
    if len(names) == 1:
        return names[0]
    return ", ".join(dict.fromkeys(name.rpartition(" ")[2] for name in names))


def create_axes(for_screen: bool) -> Axes:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plotting requires matplotlib; run `pip install matplotlib`") from error
    if not for_screen:
        # Without pyplot, the figure requires no display and need not be closed.
        return Figure(**_FIGURE_OPTIONS).add_subplot()
    from matplotlib import pyplot

    return pyplot.figure(**_FIGURE_OPTIONS).add_subplot()
