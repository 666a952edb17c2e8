"""The state shared by all trials of a search, and the training of one trial."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from anygrad.distributed.coordinator import GroupCoordinator, alone
from anygrad.nn import Module
from anygrad.optim.lr_scheduler import ReduceLROnPlateau
from anygrad.training import History, Rows, fit
from anygrad.training.data.column_names import ColumnSchema
from anygrad.training.data.dataframes import has_custom_index
from anygrad.training.data.dataset_fingerprint import hash_loader_rows
from anygrad.training.data.hashing import describe_rows
from anygrad.training.data.indexed_dataset import Data, is_iterable_data
from anygrad.training.data.loaders import read_validation_data
from anygrad.training.early_stopping import Monitor
from anygrad.training.history import VALIDATION_PREFIX
from anygrad.training.metrics import Metric, resolve_metrics
from anygrad.training.run_fingerprint import format_value
from anygrad.training.trainer import validate_callbacks
from anygrad.tuning.builder import BuildFunction, BuildResult, TrialBuilder
from anygrad.tuning.param_grid import Options
from anygrad.tuning.seeds import resolve_seed, seed_generators, use_seed
from anygrad.tuning.splits import (
    DEFAULT_VALIDATION_SPLIT,
    Folds,
    Split,
    get_class_indices,
    make_folds,
    make_holdout_split,
)
from anygrad.utils.data import DataLoader


class Study:
    """The data, splits, seed, build function and score that a set of trials shares.

    Validation indices refer to `validation_rows`, which is `rows` unless `validation_data` is
    given. Equal arguments with an explicit seed give an equal study in any process.
    """

    def __init__(
        self,
        build: BuildFunction,
        loss_fn: Metric,
        data: Data,
        option_names: Iterable[str],
        *,
        folds: Folds | None = None,
        score: str | None = None,
        seed: int | None = None,
        validation_split: float | None = None,
        validation_data: Data = None,
        target: Any = None,
        sample_weight: Any = None,
        mode: str | None = None,
        progress: bool | None = None,
        **fit_options: Any,
    ) -> None:
        split_options = {
            "folds": folds,
            "validation_split": validation_split,
            "validation_data": validation_data,
        }
        passed_names = [name for name, value in split_options.items() if value is not None]
        if len(passed_names) > 1:
            raise ValueError(
                "pass at most one of folds, validation_split and validation_data, "
                f"got {' and '.join(passed_names)}"
            )
        if is_iterable_data(data) or is_iterable_data(validation_data):
            raise TypeError(
                "data and validation_data must support indexing, but got a DataLoader or an "
                "IterableDataset; pass arrays, a dataframe or a map-style dataset (such as "
                "loader.dataset), and batch_size="
            )
        coordinator = GroupCoordinator.get_active()
        self.loss_fn = loss_fn
        self.progress = False if coordinator and coordinator.rank else progress
        self.metrics = resolve_metrics(fit_options.get("metrics", ()), loss_fn)
        self.builder = TrialBuilder(build, fit_options | {"metrics": self.metrics}, option_names)

        name = (score or fit_options.get("monitor") or "loss").removeprefix(VALIDATION_PREFIX)
        self.score = Monitor.from_options(
            VALIDATION_PREFIX + name, mode, self.metrics, validates=True
        )
        if name == "loss" and "class_weight" in self.builder.fit_option_names:
            raise ValueError(
                "grid varies class_weight, so the validation losses cannot be compared; "
                "choose a metric with score="
            )

        self.rows = self.validation_rows = ColumnSchema().read_rows(data, target, sample_weight)
        if validation_data is not None:
            columns = ColumnSchema.from_rows(self.rows)
            self.validation_rows = read_validation_data(
                validation_data, columns, target, sample_weight
            )
        self.seed = resolve_seed(seed)
        if coordinator is not None:
            self.seed = coordinator.all_gather_object(self.seed, "start the trials")[0]
        self._shared_options = {"loss": loss_fn, "score": repr(self.score), **fit_options}
        self._shared_options.pop("callbacks", None)
        self.rng = np.random.default_rng(self.seed)
        with use_seed(self.seed):  # A dataset's __getitem__ may use the global generators.
            self.classes = get_class_indices(self.rows.targets())
        if validation_data is not None:
            split = Split(
                np.arange(len(self.rows)), self.rng.permutation(len(self.validation_rows))
            )
            self.splits = [split]
        elif folds is not None:
            self.splits = make_folds(self.classes, folds, self.rng, has_custom_index(data))
        else:
            fraction = DEFAULT_VALIDATION_SPLIT if validation_split is None else validation_split
            self.splits = [make_holdout_split(self.classes, fraction, self.rng)]

    def compute_fingerprint(self) -> dict[str, str]:
        """Return the values that must match on all ranks that share the trials."""
        fingerprint: dict[str, str] = {}
        for name, rows in (("data", self.rows), ("validation data", self.validation_rows)):
            if not fingerprint or rows is not self.rows:
                fingerprint[name] = describe_rows(rows)
                if rows.source is not None:
                    fingerprint[f"the content of the {name}"] = hash_loader_rows(
                        DataLoader(rows.source)
                    )
        return fingerprint | {
            name: format_value(value) for name, value in self._shared_options.items()
        }

    def build_model(self, options: Options, row_count: int, seed_index: int = 0) -> BuildResult:
        """Build a new model. The initial weights are determined by `seed` and `seed_index`."""
        with alone(), use_seed(self.seed, seed_index):
            return self.builder(options, row_count)

    def train_model(
        self, build_result: BuildResult, rows: Rows, validation: Rows | None, seed_index: int = 0
    ) -> History:
        """Call `fit`, and re-raise an interrupt. `seed` and `seed_index` determine the batches."""
        options = dict(build_result.fit_options)
        monitor = options.get("monitor")
        if monitor and monitor.removeprefix(VALIDATION_PREFIX) == self.score.name.removeprefix(
            VALIDATION_PREFIX
        ):
            options["mode"] = self.score.mode

        # Reseed every epoch. Otherwise the shuffles would depend on how many random numbers
        # dropout consumed, and so on the model size.
        def seed_next_epoch(history: History) -> None:
            seed_generators(self.seed, seed_index, history.epochs + 1)

        options["callbacks"] = [*validate_callbacks(options.get("callbacks", ())), seed_next_epoch]
        with alone(), use_seed(self.seed, seed_index, 1):
            history = fit(
                build_result.model,
                self.loss_fn,
                build_result.optimizer,
                rows,
                validation_data=validation,
                progress=self.progress if validation is None else False,
                **options,
            )
        if history.interrupted:
            raise KeyboardInterrupt
        return history

    def refit_model(self, options: Options, epochs: int) -> tuple[Module, History]:
        """Train on all rows for `epochs`.

        `build` receives the original epoch count, so a schedule is the same as in the trials.
        """
        build_result = self.build_model(options, len(self.rows))
        fit_options = build_result.fit_options
        fit_options |= {"epochs": epochs, "patience": None}
        monitor = fit_options.pop("monitor", None)
        if monitor and isinstance(fit_options.get("scheduler"), ReduceLROnPlateau):
            fit_options["monitor"] = monitor.removeprefix(VALIDATION_PREFIX)
        # Callbacks may read `val_` entries, so validate on the training rows if there are any.
        validation_rows = self.rows if fit_options.get("callbacks") else None
        history = self.train_model(build_result, self.rows, validation_rows)
        training_history = History(
            {name: history[name] for name in history if not name.startswith(VALIDATION_PREFIX)}
        )
        training_history.best_epoch, training_history._input_scales = (
            history.best_epoch,
            history._input_scales,
        )
        return build_result.model, training_history
