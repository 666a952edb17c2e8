"""The progress bar of a training run."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


class ProgressBar:
    """Counts the training steps of all epochs. With `show=None`, it appears only on a terminal."""

    def __init__(
        self, epochs: int, completed_epochs: int, steps_per_epoch: int | None, show: bool | None
    ) -> None:
        self._epochs = epochs
        self._bar = None
        if show or (show is None and sys.stderr is not None and sys.stderr.isatty()):
            from tqdm import tqdm

            bar_format = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
            if steps_per_epoch is None:
                bar_format = "{desc} step {n_fmt} {elapsed}{postfix}"
            total = steps_per_epoch and epochs * steps_per_epoch
            self._bar = tqdm(
                total=total,
                initial=completed_epochs * (steps_per_epoch or 0),
                bar_format=bar_format,
            )

    def track_batches(self, epoch: int, loader: Iterable[Any]) -> Iterator[Any]:
        """Return an iterator over `loader` that advances the bar, if there is one."""
        if self._bar is None:
            return iter(loader)
        self._bar.set_description_str(f"epoch {epoch}/{self._epochs}", refresh=False)
        return _iter_with_progress(loader, self._bar)

    def show_metrics(self, values: Mapping[str, float]) -> None:
        if self._bar is not None:
            self._bar.set_postfix(values, refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _iter_with_progress(batches: Iterable[Any], bar: Any) -> Iterator[Any]:
    for batch in batches:
        yield batch
        bar.update()
