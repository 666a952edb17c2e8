"""Grid search: train each configuration, select one, and refit it on all rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from anygrad.nn import Module
from anygrad.regularization import sparsity
from anygrad.training import History, Rows
from anygrad.training.data.indexed_dataset import Data
from anygrad.training.metrics import Metric
from anygrad.training.plotting import PlotOptions
from anygrad.tuning.builder import BuildFunction
from anygrad.tuning.param_grid import Grid, Options, expand_grid, format_options
from anygrad.tuning.plotting import OptionAxis, draw_option_curves, draw_scores
from anygrad.tuning.selection import (
    SelectionRule,
    check_rule,
    find_lowest_error,
    find_simplest_config,
)
from anygrad.tuning.splits import Folds
from anygrad.tuning.study import Study
from anygrad.tuning.trial_table import (
    TrialTable,
    compute_mean_scores,
    emit_trial_warning,
    get_score_columns,
    reject_reserved_names,
)
from anygrad.tuning.trials import Trial, TrialResult
from anygrad.utils.data.sampler import validate_positive_int

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MODEL_COLUMNS = ("best_epoch", "nonzeros", "weight_norm")
_MAX_BACKGROUND_PATHS = 500


def sweep(
    build: BuildFunction,
    loss_fn: Metric,
    data: Data,
    grid: Grid,
    *,
    folds: Folds | None = None,
    score: str | None = None,
    rule: SelectionRule = "best",
    complexity: Callable[[Options], Any] | None = None,
    refit: bool = True,
    seed: int | None = None,
    **fit_options: Any,
) -> Sweep:
    """Train each configuration of `grid`, select one by validation score, and refit it on `data`.

    All configurations use the same splits, initialization seed and shuffles. One that diverges is
    excluded with a `TrialWarning`. Ctrl-C returns the finished trials without a refit.

    Args:
        build: Takes a configuration's options as keywords and returns a new `(model, optimizer)`,
            optionally with a scheduler or a dict of `fit` arguments. It also receives `epochs`,
            `batch_size` and `steps_per_epoch` if it declares them.
        loss_fn: The training loss.
        data: As for `fit`, except a `DataLoader` or an `IterableDataset`.
        grid: A dict of lists, expanded to their Cartesian product, or a list of dicts. An option
            that `build` does not declare may be a parameter of `fit`, such as `batch_size`.
        folds: A fold count, or pairs of training and validation indices. By default, the trials use
            `validation_data`, or hold out `validation_split` (0.2). Splits are stratified by class.
        score: The loss or metric to select by. Defaults to `monitor` if given, else `"loss"`. A
            custom metric also requires `mode="min"` or `mode="max"`.
        rule: `"best"`, or `"one_se"` for the simplest within one standard error of the best.
        complexity: Maps a configuration to a sort key that is lowest for the simplest. Defaults to
            the non-zero weight count, with ties broken by the weight norm.
        refit: Whether to train the selected configuration on all of `data`, for the mean of its
            trials' best epochs.
        seed: The seed for the splits and the trials. By default, drawn from anygrad's generator.
        **fit_options: Other arguments of `fit`, applied to every trial.

    Returns:
        A `Sweep` with one table row per configuration.

    Raises:
        TypeError: If `build`, `grid` or `data` has the wrong type, or an option is unknown.
        ValueError: If arguments are invalid or conflict, or `build` reuses trainable tensors.
        NonFiniteLossError: If every configuration diverges.
        RuntimeError: If every configuration has a failed trial.
    """
    configs = expand_grid(grid)
    check_rule(rule)
    if complexity is not None and rule != "one_se":
        raise ValueError(
            f"complexity requires rule='one_se', got rule={rule!r}; "
            "change rule, or remove complexity"
        )
    complexities = None if complexity is None else _validate_complexities(map(complexity, configs))
    study = Study(
        build, loss_fn, data, configs[0], folds=folds, score=score, seed=seed, **fit_options
    )
    result = Sweep(study, configs, rule, complexities)
    if refit and not result.interrupted:
        try:
            result.refit()
        except KeyboardInterrupt:
            result.interrupted = True
            emit_trial_warning(
                "interrupted during the refit: the result has every trial but no model; "
                "call .refit()"
            )
        except Exception as error:
            emit_trial_warning(
                f"the refit failed, so the result has no model; {type(error).__name__}: {error}"
            )
    return result


class Sweep(TrialTable):
    """The result of `sweep`. Its `repr` is a table.

    Attributes:
        table: One dict per configuration, with its options and its means over the folds.
            `"standard_error"` is the standard error of `score`.
        score: The name of the validation column that selects the configuration.
    """

    def __init__(
        self,
        study: Study,
        configs: Sequence[Options],
        rule: SelectionRule,
        complexities: Sequence[Any] | None,
    ) -> None:
        columns = [*get_score_columns(study), *_MODEL_COLUMNS]
        reject_reserved_names(configs[0], columns)
        first_split, *other_splits = study.splits
        trials = [
            [
                Trial(options, first_split, observe=_get_feature_strengths),
                *(Trial(options, split) for split in other_splits),
            ]
            for options in configs
        ]
        super().__init__(study, configs, trials)
        self._build_table(columns, partial(_compute_trial_means, study))
        self.score = study.score.name
        self._refit_result: tuple[Module, History] | None = None

        sign = 1 if study.score.mode == "min" else -1
        errors = [sign * row[self.score] for row in self.table]
        self._best_index = self._selected_index = best_index = find_lowest_error(errors)
        if rule == "one_se" and best_index is not None:
            margin = self.table[best_index]["standard_error"]
            if math.isnan(margin):
                emit_trial_warning(
                    "rule='one_se' requires a standard error, but there are too few validation "
                    "rows to estimate one; falling back to rule='best'"
                )
            else:
                complexity_keys = complexities or [
                    (row["nonzeros"], row["weight_norm"]) for row in self.table
                ]
                self._selected_index = find_simplest_config(
                    errors, errors[best_index] + margin, complexity_keys
                )

    @property
    def index(self) -> int:
        """The index of the selected row of `table`."""
        if self._selected_index is None:
            raise RuntimeError(f"no configuration finished with a finite {self.score}; see .trials")
        return self._selected_index

    @property
    def options(self) -> dict[str, Any]:
        """The selected configuration."""
        return dict(self._configs[self.index])

    @property
    def model(self) -> Module:
        """The model of the selected configuration, refitted on all rows."""
        return self._require_refit()[0]

    @property
    def refit_history(self) -> History:
        """The training history of `model`, which has no validation values."""
        return self._require_refit()[1]

    def history(self, index: int | None = None, fold: int = 0) -> History:
        """Return the training history of one trial.

        Args:
            index: The row of `table`. Defaults to the selected row.
            fold: The index of the fold.

        Returns:
            A new `History`.

        Raises:
            IndexError: If `index` or `fold` is out of range.
        """
        trial = self.trials[self.index if index is None else index][fold]
        history = History(trial.history)
        history.best_epoch, history._input_scales = trial.best_epoch, trial.input_scales
        return history

    def refit(self, index: int | None = None) -> Module:
        """Train one configuration on all rows, and select it.

        Args:
            index: The row of `table`. Defaults to the selected row.

        Returns:
            The trained model, which `model` then also returns.

        Raises:
            ValueError: If a trial of that configuration failed or was interrupted.
        """
        index = self.index if index is None else range(len(self.table))[index]
        row, options = self.table[index], self._configs[index]
        if row["failure"]:
            raise ValueError(f"cannot refit {format_options(options)}: {row['failure']}")
        self._refit_result = self._study.refit_model(options, row["best_epoch"])
        self._selected_index = index
        return self.model

    def plot(
        self, name: str | None = None, *, over: str | None = None, **options: Unpack[PlotOptions]
    ) -> Axes:
        """Plot the validation curve, with a vertical line at the selected configuration.

        Args:
            name: The loss or metric to plot. Defaults to `score`, which has a standard error band.
            over: The option on the x-axis. Defaults to the first one that varies.
            **options: `log`, `title`, `path` and `ax`, as for `History.plot`.

        Returns:
            The matplotlib axes.

        Raises:
            ValueError: If the trials did not measure `name`, or `over` is not an option.
        """
        axis = OptionAxis(self._configs, over)
        return draw_scores(
            axis,
            self.table,
            name,
            self.score,
            lambda ax: self._mark_selected_config(ax, axis),
            **options,
        )

    def plot_path(
        self,
        feature_names: Iterable[Hashable] | None = None,
        *,
        over: str | None = None,
        top: int = 10,
        **options: Unpack[PlotOptions],
    ) -> Axes:
        """Plot the regularization path: each input feature's weight, or weight norm, by option.

        It shows the first layer in the first fold, with the other options at their selected values.

        Args:
            feature_names: One name per input feature. Defaults to the dataframe's column names.
            over: The option on the x-axis. Defaults to the first one that varies.
            top: The number of features to label, ranked by relative magnitude along the path.
            **options: `log`, `title`, `path` and `ax`, as for `History.plot`.

        Returns:
            The matplotlib axes.

        Raises:
            ValueError: If the feature counts of the models or of `feature_names` differ.
        """
        axis = OptionAxis(self._configs, over)
        group = next(indices for indices in axis.groups.values() if self.index in indices)
        strengths_by_config = {
            index: self.trials[index][0].observed
            for index in group
            if self.trials[index] and self.trials[index][0].observed
        }
        feature_counts = {len(strengths) for strengths in strengths_by_config.values()}
        if len(feature_counts) != 1:
            raise ValueError(
                "plot_path requires every model to have weights and the same number of input "
                f"features, got feature counts {sorted(feature_counts)}"
            )
        feature_count = feature_counts.pop()
        paths = np.full((len(self.table), feature_count), np.nan)
        paths[list(strengths_by_config)] = list(strengths_by_config.values())
        names = list(
            self._get_feature_names(feature_count) if feature_names is None else feature_names
        )
        if len(names) != feature_count:
            raise ValueError(
                f"feature_names has {len(names)} items, "
                f"but the model has {feature_count} input features"
            )

        # Normalize per configuration, so that the weakest penalty does not dominate the ranking.
        magnitudes = np.abs(paths[list(strengths_by_config)])
        relative_magnitudes = magnitudes / np.maximum(
            magnitudes.max(1, keepdims=True), np.finfo(float).tiny
        )
        ranked_features = np.argsort(-relative_magnitudes.sum(0), kind="stable")
        top = validate_positive_int("top", top)
        curve_groups: dict[str, Any] = {}
        for feature in ranked_features[:top]:
            label = str(names[feature])
            if label in curve_groups:
                label = f"{label} ({feature})"
            curve_groups[label] = group, {"": paths[:, feature]}

        def draw_background(ax: Axes) -> None:
            background_paths = paths[group][:, ranked_features[top : top + _MAX_BACKGROUND_PATHS]]
            ax.plot(axis.coordinates[group], background_paths, color="0.8", linewidth=0.5, zorder=1)
            self._mark_selected_config(ax, axis)

        quantity = "weight" if (paths < 0).any() else "weight magnitude"
        return draw_option_curves(axis, curve_groups, quantity, decorate=draw_background, **options)

    def _get_feature_names(self, feature_count: int) -> Iterable[Hashable]:
        names = self._study.rows.feature_names
        return names if names and len(names) == feature_count else range(feature_count)

    def _mark_selected_config(self, ax: Axes, axis: OptionAxis) -> None:
        if self._selected_index is not None:
            ax.axvline(
                axis.coordinates[self._selected_index], color="0.4", linestyle=":", linewidth=1
            )

    def _require_refit(self) -> tuple[Module, History]:
        if self._refit_result is None:
            raise RuntimeError(
                "this sweep has no model, since no refit has finished; call .refit()"
            )
        return self._refit_result

    def __repr__(self) -> str:
        splits = self._study.splits
        split_label = (
            f"{len(splits)} folds" if len(splits) > 1 else f"{len(splits[0].validation):,} rows"
        )
        lines = [f"Sweep by {self.score} on {split_label}"]
        notes = {self._best_index: "best", self._selected_index: "chosen"}
        lines.append(self._format_table([notes.get(index, "") for index in range(len(self.table))]))
        if self._refit_result is not None:
            label = format_options(self.options) or "the model"
            lines.append(
                f"Refitted {label} on {len(self._study.rows):,} rows, "
                f"to epoch {self.refit_history.epochs}"
            )
        return "\n".join(lines)


def _get_feature_strengths(model: Module, validation: Rows) -> list[float] | None:
    return sparsity(model).strengths if Module.weights(model) else None


def _compute_trial_means(study: Study, trials: Sequence[TrialResult]) -> dict[str, Any]:
    return compute_mean_scores(study, trials) | {
        "best_epoch": math.floor(fmean(trial.best_epoch for trial in trials) + 0.5),
        "nonzeros": round(fmean(trial.nonzeros for trial in trials)),
        "weight_norm": fmean(trial.weight_norm for trial in trials),
    }


def _validate_complexities(complexities: Iterable[Any]) -> list[Any]:
    """Return `complexities` as a list, and check before training that they can be ordered."""
    values = list(complexities)
    try:
        sorted(values * 2)  # Doubled, so that a single value is also compared.
    except TypeError as error:
        raise TypeError(f"complexity must return values that can be ordered: {error}") from None
    return values
