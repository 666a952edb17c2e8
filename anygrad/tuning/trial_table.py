"""The base class of the results of `sweep`, `learning_curve` and `bias_variance`."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from anygrad.core.stack_frames import find_user_frame
from anygrad.training import NonFiniteLossError
from anygrad.training.history import VALIDATION_PREFIX
from anygrad.training.table_export import import_pandas, write_csv
from anygrad.tuning.param_grid import Options, format_label, format_options, is_number
from anygrad.tuning.scoring import compute_standard_error
from anygrad.tuning.study import Study
from anygrad.tuning.trials import DIVERGED, Trial, TrialResult, run_trials

_INTERRUPTED = "interrupted"


class TrialWarning(UserWarning):
    """Warns that some trials failed or did not run, and that the result excludes them."""


class TrialTable:
    """The results of several trials per configuration, aggregated into a table.

    Attributes:
        table: One dict per configuration.
        trials: `trials[i]` holds the results of the finished trials of `table[i]`.
        seed: The seed that reproduces the table.
        interrupted: Whether Ctrl-C stopped the run.
    """

    table: list[dict[str, Any]]

    def __init__(
        self, study: Study, configs: Sequence[Options], trials: Sequence[Sequence[Trial]]
    ) -> None:
        """Run all trials. `trials[i]` belongs to `configs[i]`."""
        results = run_trials(study, [trial for group in trials for trial in group])
        if not results:
            raise KeyboardInterrupt
        self.seed, self._configs, self._study = study.seed, configs, study
        self.interrupted = len(results) < sum(map(len, trials))
        remaining = iter(results)
        self.trials = [list(islice(remaining, len(group))) for group in trials]
        self._failures = [
            next((result.failure for result in group_results if result.failure), None)
            or (_INTERRUPTED if len(group_results) < len(group) else None)
            for group_results, group in zip(self.trials, trials, strict=True)
        ]
        self._report_failures(len(results))

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `table` as CSV. Text that a spreadsheet would evaluate is prefixed with `'`.

        Args:
            path: The file to write.
        """
        rows = ([_to_csv_cell(value) for value in row.values()] for row in self.table)
        write_csv(path, self.table[0], rows)

    def to_pandas(self) -> Any:
        """Convert `table` to a dataframe.

        Returns:
            A `pandas.DataFrame` with one row per configuration.

        Raises:
            ImportError: If pandas is not installed.
        """
        return import_pandas().DataFrame(self.table)

    def _report_failures(self, finished_count: int) -> None:
        failure_messages = [
            f"{format_options(options) or 'a trial'} ({failure})"
            for options, failure in zip(self._configs, self._failures, strict=True)
            if failure not in (None, _INTERRUPTED)
        ]
        if all(failure == DIVERGED for failure in self._failures):
            raise NonFiniteLossError(
                "the loss became infinite or NaN in every configuration; lower the learning rate, "
                "or check the data for NaN, infinite or very large values"
            )
        if len(failure_messages) == len(self._failures):
            raise RuntimeError(
                f"every configuration had a failed trial: {'; '.join(failure_messages)}"
            )
        if failure_messages:
            emit_trial_warning(
                f"excluded configurations with a failed trial: {'; '.join(failure_messages)}"
            )
        if self.interrupted:
            emit_trial_warning(
                f"interrupted: the result has the {finished_count} trials that had finished"
            )

    def _build_table(
        self, columns: Sequence[str], compute_columns: Callable[[list[TrialResult]], dict[str, Any]]
    ) -> None:
        """Set `table`. A failed configuration gets NaN, because a partial mean is biased."""
        self.table = []
        for options, trials, failure in zip(
            self._configs, self.trials, self._failures, strict=True
        ):
            values = dict.fromkeys(columns, math.nan) | ({} if failure else compute_columns(trials))
            self.table.append({**options, **values, "failure": failure})

    def _format_table(self, notes: Sequence[str] = ()) -> str:
        names = [name for name in self.table[0] if name != "failure"]
        rows = [names, *([_format_cell(row[name]) for name in names] for row in self.table)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        notes = notes or [""] * len(self.table)
        suffixes = [
            "",
            *(failure or note for failure, note in zip(self._failures, notes, strict=True)),
        ]
        return "\n".join(
            "  ".join([*map(str.rjust, row, widths), suffix.partition("\n")[0][:60]]).rstrip()
            for row, suffix in zip(rows, suffixes, strict=True)
        )


def emit_trial_warning(message: str) -> None:
    warnings.warn(message, TrialWarning, stacklevel=find_user_frame()[1])


def get_score_columns(study: Study) -> list[str]:
    names = ["loss", *study.metrics]
    return [
        *(prefix + name for name in names for prefix in ("", VALIDATION_PREFIX)),
        "standard_error",
    ]


def compute_mean_scores(study: Study, trials: Sequence[TrialResult]) -> dict[str, Any]:
    """Return the `get_score_columns` values. With several folds, they give the standard error."""
    means = {name: fmean(result.values[name] for result in trials) for name in trials[0].values}
    scores = [result.values[study.score.name] for result in trials]
    error = compute_standard_error(scores) if len(trials) > 1 else trials[0].standard_error
    return means | {"standard_error": error}


def reject_reserved_names(options: Iterable[str], columns: Iterable[str]) -> None:
    reserved_names = {"failure", *columns}
    for name in options:
        if name in reserved_names:
            raise ValueError(
                f"grid option {name!r} conflicts with a result column; rename the option"
            )


def _to_csv_cell(value: Any) -> Any:
    return value if value is None or is_number(value) else format_label(value)


def _format_cell(value: Any) -> str:
    if isinstance(value, float) and math.isnan(value):
        return "-"
    text = format_label(value)
    return text if text.isprintable() else repr(text)
