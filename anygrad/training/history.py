"""The loss and metric values of a training run, per epoch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from anygrad.training.input_scales import InputScales
from anygrad.training.plotting import PlotOptions, draw_curves
from anygrad.training.table_export import import_pandas, write_csv

if TYPE_CHECKING:
    from matplotlib.axes import Axes

VALIDATION_PREFIX = "val_"
"""The prefix of the names of validation values."""

_REPR_EDGE_EPOCH_COUNT = 5


class History(Mapping[str, list[float]]):
    """A mapping from each name to its value in every epoch: `history["val_loss"][-1]`.

    Args:
        values: The initial values of each name, one per epoch.

    Raises:
        ValueError: If the names have different numbers of values.
    """

    interrupted = False
    """Whether Ctrl-C ended the run."""
    _best_epoch: int | None = None
    _input_scales: InputScales | None = None

    def __init__(self, values: Mapping[str, Iterable[float]] | None = None) -> None:
        self._values = {name: list(map(float, curve)) for name, curve in (values or {}).items()}
        lengths = {name: len(curve) for name, curve in self._values.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"each name in values must have one value per epoch, got the lengths {lengths}"
            )

    def __getitem__(self, name: str) -> list[float]:
        if name not in self._values:
            raise KeyError(f"the history has no {name!r}; its keys are {list(self)}")
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    @property
    def epochs(self) -> int:
        """The number of completed epochs."""
        return max(map(len, self._values.values()), default=0)

    @property
    def best_epoch(self) -> int:
        """The 1-based epoch whose weights the model holds: the last, unless `fit` restored one."""
        return self._best_epoch or self.epochs

    @best_epoch.setter
    def best_epoch(self, epoch: int) -> None:
        self._best_epoch = epoch

    def append(self, values: Mapping[str, float]) -> None:
        """Append one epoch.

        Args:
            values: A number or a one-element tensor for each name.

        Raises:
            ValueError: If the names differ from those of earlier epochs.
        """
        if self._values and values.keys() != self._values.keys():
            raise ValueError(f"values must have the keys {list(self)}, got {list(values)}")
        numbers = {name: float(value) for name, value in values.items()}
        for name, number in numbers.items():
            self._values.setdefault(name, []).append(number)

    def add(self, name: str, values: Iterable[float]) -> None:
        """Add or replace the values of one name.

        Args:
            name: The key.
            values: One value per completed epoch.

        Raises:
            ValueError: If the number of values differs from that of the other names.
        """
        self._values = History({**self, name: values})._values

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write a CSV file with one row per epoch.

        A name that a spreadsheet would evaluate as a formula is prefixed with `'`.

        Args:
            path: The output file.
        """
        epochs = range(1, self.epochs + 1)
        write_csv(path, ["epoch", *self], zip(epochs, *self.values(), strict=True))

    def to_pandas(self) -> Any:
        """Convert the history to a DataFrame.

        Returns:
            One column per name, indexed by the 1-based epoch.

        Raises:
            ImportError: If pandas is not installed.
        """
        pandas = import_pandas()
        return pandas.DataFrame(self._values, pandas.RangeIndex(1, self.epochs + 1, name="epoch"))

    def plot(self, *names: str, **options: Unpack[PlotOptions]) -> Axes:
        """Plot values against the epoch.

        Args:
            *names: The keys to plot; by default, the training and validation loss.
            **options: `log` (logarithmic y axis), `title`, `path` (an image file to save) and `ax`
                (existing axes).

        Returns:
            The matplotlib axes.

        Raises:
            KeyError: If a name is not in the history.
            ValueError: If the history is empty.
            ImportError: If matplotlib is not installed.
        """
        return History.compare({"": self}, *names, **options)

    @staticmethod
    def compare(runs: Mapping[str, History], *names: str, **options: Unpack[PlotOptions]) -> Axes:
        """Plot several histories on the same axes, with one color per run.

        Args:
            runs: The histories, by label.
            *names: The keys to plot; by default, the training and validation loss.
            **options: As in `plot`.

        Returns:
            The matplotlib axes.

        Raises:
            TypeError: If `runs` is not a mapping.
            KeyError: If a name is not in every history.
            ValueError: If `runs` or one of its histories is empty.
            ImportError: If matplotlib is not installed.
        """
        if not isinstance(runs, Mapping):
            raise TypeError(f"runs must be a mapping {{label: history}}, got {type(runs).__name__}")
        if not runs or not all(history.epochs for history in runs.values()):
            raise ValueError(
                "runs must be non-empty with at least one epoch each, got the epoch counts "
                f"{[history.epochs for history in runs.values()]}"
            )
        curves = {
            str(label): {
                run._format_label(name): run[name] for name in names or run._get_default_names()
            }
            for label, run in runs.items()
        }
        return draw_curves(curves, **options)

    def _get_default_names(self) -> list[str]:
        return [name for name in ("loss", VALIDATION_PREFIX + "loss") if name in self] or list(self)

    def _format_label(self, name: str) -> str:
        if name.startswith(VALIDATION_PREFIX):
            return f"validation {name.removeprefix(VALIDATION_PREFIX)}"
        return f"training {name}" if VALIDATION_PREFIX + name in self else name

    def __repr__(self) -> str:
        if not self.epochs:
            return "History()"
        rows = [
            [str(epoch), *(f"{value:#.4g}" for value in values)]
            for epoch, values in enumerate(zip(*self.values(), strict=True), 1)
        ]
        if len(rows) > 2 * _REPR_EDGE_EPOCH_COUNT + 1:
            rows[_REPR_EDGE_EPOCH_COUNT:-_REPR_EDGE_EPOCH_COUNT] = [["..."] * len(rows[0])]
        rows.insert(0, ["epoch", *self])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)
