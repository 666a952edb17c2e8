"""Learning curves: the validation score as a function of the training set size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Unpack

from anygrad.training.data.indexed_dataset import Data
from anygrad.training.history import VALIDATION_PREFIX
from anygrad.training.metrics import Metric
from anygrad.training.plotting import PlotOptions
from anygrad.tuning.builder import BuildFunction
from anygrad.tuning.error_scale import ErrorScale
from anygrad.tuning.param_grid import Options, is_number
from anygrad.tuning.plotting import OptionAxis, draw_scores
from anygrad.tuning.splits import Folds, Split, make_stratified_order
from anygrad.tuning.study import Study
from anygrad.tuning.trial_table import TrialTable, compute_mean_scores, get_score_columns
from anygrad.tuning.trials import Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_SIZE_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0)


def learning_curve(
    build: BuildFunction,
    loss_fn: Metric,
    data: Data,
    options: Options | None = None,
    *,
    sizes: Iterable[float] | None = None,
    folds: Folds | None = None,
    score: str | None = None,
    seed: int | None = None,
    **fit_options: Any,
) -> LearningCurve:
    """Train one configuration on nested subsets of the training rows, with fixed validation rows.

    Args:
        build: The function that returns a new `(model, optimizer)`, as for `sweep`.
        loss_fn: The training loss.
        data: The dataset, as for `sweep`.
        options: The configuration, such as `Sweep.options`.
        sizes: Row counts, or float fractions of the training rows. Defaults to 1/16, 1/8, 1/4, 1/2
            and 1.
        folds: A fold count, or pairs of training and validation indices, as for `sweep`.
        score: The loss or metric to analyze, as for `sweep`.
        seed: The seed for the splits and the trials.
        **fit_options: Arguments of `fit`, applied to every trial.

    Returns:
        A `LearningCurve` with one table row per size.

    Raises:
        ValueError: If `sizes` is empty or has an item out of range.
    """
    options = dict(options or {})
    study = Study(build, loss_fn, data, options, folds=folds, score=score, seed=seed, **fit_options)
    max_row_count = min(len(split.training) for split in study.splits)
    row_counts = sorted(
        {
            _to_row_count(size, max_row_count)
            for size in (_DEFAULT_SIZE_FRACTIONS if sizes is None else sizes)
        }
    )
    if not row_counts:
        raise ValueError("sizes is empty; pass at least one row count or fraction")
    return LearningCurve(study, options, row_counts)


class LearningCurve(TrialTable):
    """The result of `learning_curve`.

    Attributes:
        table: One dict per size, with the training row count (`"rows"`) and the mean scores.
        score: The name of the validation column that `more_data_helps` analyzes.
    """

    def __init__(self, study: Study, options: Options, row_counts: Sequence[int]) -> None:
        stratified_splits = [
            Split(training[make_stratified_order(study.classes[training], study.rng)], validation)
            for training, validation in study.splits
        ]
        trials = [
            [
                Trial(options, Split(training[:row_count], validation))
                for training, validation in stratified_splits
            ]
            for row_count in row_counts
        ]
        super().__init__(study, [{"rows": row_count} for row_count in row_counts], trials)
        self._build_table(get_score_columns(study), partial(compute_mean_scores, study))
        self.score = study.score.name

    @property
    def more_data_helps(self) -> bool | None:
        """Whether the validation score still improves with more rows, or None if inconclusive.

        True if the last doubling gained more than one standard error. False if it gained less and
        the train-validation gap is within tolerance. Noise or too few epochs can give None.
        """
        return self._analyze_trend()[0]

    def plot(self, name: str | None = None, **options: Unpack[PlotOptions]) -> Axes:
        """Plot the training and validation values against the training row count.

        Args:
            name: The loss or metric to plot. Defaults to `score`, which has a standard error band.
            **options: `log`, `title`, `path` and `ax`, as for `History.plot`.

        Returns:
            The matplotlib axes.

        Raises:
            ValueError: If the trials did not measure `name`.
        """
        return draw_scores(
            OptionAxis(self._configs, "rows"), self.table, name, self.score, **options
        )

    def _analyze_trend(self) -> tuple[bool | None, str]:
        rows = [row for row in self.table if math.isfinite(row[self.score])]
        if len(rows) < 2 or math.isnan(standard_error := rows[-1]["standard_error"]):
            return None, "Cannot tell without two finished sizes and a standard error."
        last_row, name = rows[-1], self.score.removeprefix(VALIDATION_PREFIX)
        half_size_row = min(
            rows[:-1], key=lambda row: abs(math.log(2 * row["rows"] / last_row["rows"]))
        )
        sign = 1 if self._study.score.mode == "min" else -1
        gain = sign * (half_size_row[self.score] - last_row[self.score])
        gap = sign * (last_row[self.score] - last_row[name])
        summary = (
            f"From {half_size_row['rows']:,} to {last_row['rows']:,} rows, {self.score} went from "
            f"{half_size_row[self.score]:.4g} to {last_row[self.score]:.4g} "
            f"(standard error {standard_error:.2g}); training has {last_row[name]:.4g}."
        )
        tolerance = standard_error
        # A maximized score above 1 cannot be converted to an error.
        if sign == 1 or max(last_row[name], last_row[self.score]) <= 1:
            scale = ErrorScale.from_values(
                name, [last_row[name], last_row[self.score]], is_score=sign == -1
            )
            tolerance = abs(scale.get_tolerance(scale.to_error(last_row[self.score])))
        # Training error should rise with the row count. If it fell, the extra steps caused it.
        if sign * (half_size_row[name] - last_row[name]) > tolerance and gap <= max(
            tolerance, standard_error
        ):
            return None, f"{summary}\nCannot tell: training improved too, so use more epochs."
        if gain > standard_error:
            return True, f"{summary}\nMore data should help."
        if standard_error > tolerance:
            return (
                None,
                f"{summary}\nCannot tell: the validation score is too noisy; use more folds.",
            )
        if gap <= tolerance:
            return False, f"{summary}\nMore data is unlikely to help: the curves have converged."
        return None, f"{summary}\nCannot tell: a gap remains, but the gain is within the noise."

    def __repr__(self) -> str:
        return f"{self._format_table()}\n{self._analyze_trend()[1]}"


def _to_row_count(size: Any, max_row_count: int) -> int:
    if is_number(size) and isinstance(size, Integral) and 1 <= int(size) <= max_row_count:
        return int(size)
    if is_number(size) and 0 < size <= 1:
        return max(1, round(float(size) * max_row_count))
    raise ValueError(
        f"each item of sizes must be an integer from 1 to {max_row_count}, the training row count, "
        f"or a fraction in (0, 1], got {size!r}"
    )
