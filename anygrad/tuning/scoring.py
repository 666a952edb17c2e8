"""Evaluation of a trained model as in `fit`, and the standard error of its validation score."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from anygrad.core.grad_mode import no_grad
from anygrad.ops import as_tensor
from anygrad.training import Rows
from anygrad.training.class_weights import ClassWeights
from anygrad.training.data.indexed_dataset import get_reference_tensor
from anygrad.training.data.loaders import make_batch_source
from anygrad.training.epoch_runner import EpochRunner
from anygrad.training.history import VALIDATION_PREFIX
from anygrad.training.interrupts import InterruptHandler
from anygrad.training.modes import find_root_modules, use_eval_mode
from anygrad.tuning.builder import BuildResult
from anygrad.tuning.study import Study

# A loss function reduces a batch to a scalar, so the variance is estimated from blocks of rows.
# With 32 blocks, the relative error of the standard error is about 1/8.
_BLOCK_COUNT = 32
# Tracing costs as much as several eager batches, and each batch size needs two traces.
_MAX_EAGER_BATCH_COUNT = 32


class Scorer:
    """Evaluates a trained model. Any class weights are computed from the `training` rows."""

    def __init__(self, study: Study, build_result: BuildResult, training: Rows) -> None:
        self._study, self._model = study, build_result.model
        self._batch_size = build_result.fit_options.get("batch_size")
        self._device = get_reference_tensor(build_result.model).backend
        self._class_weights = None
        if (class_weight := build_result.fit_options.get("class_weight")) is not None:
            batch_source = make_batch_source(training, self._model, None, shuffle=False)
            self._class_weights = ClassWeights(class_weight, batch_source, self._device)

    def compute_values(self, rows: Rows) -> dict[str, float]:
        """Return the loss and the metrics of `rows`."""
        with self._open_epoch_runner([rows]) as (runner, (batches,)):
            return runner.run_epoch(batches, InterruptHandler())

    def compute_standard_error(self, rows: Rows) -> float:
        """Return the standard error of the study's score on `rows`, which must be shuffled."""
        name = self._study.score.name.removeprefix(VALIDATION_PREFIX)
        weights = np.ones(len(rows)) if (row_weights := rows.weights()) is None else row_weights
        loss_weights = weights
        if self._class_weights is not None:
            targets = as_tensor(rows.targets(), device=self._device)
            loss_weights = weights * self._class_weights(targets).numpy(force=True)
        weights = loss_weights if name == "loss" else weights
        weighted_indices = np.flatnonzero(weights)
        blocks = np.array_split(weighted_indices, min(_BLOCK_COUNT, len(weighted_indices)))
        blocks = [block for block in blocks if loss_weights[block].any()]
        with self._open_epoch_runner(map(rows.take, blocks)) as (runner, batch_iterators):
            states = [
                runner.accumulate_batches(batches, InterruptHandler())
                for batches in batch_iterators
            ]
            if name not in states[0].accumulated:
                means = [runner.compute_value(name, [state]) for state in states]
                return compute_standard_error(means, [weights[block].sum() for block in blocks])
            if len(states) < 2:
                return math.nan
            # The jackknife, since a score that is not a mean may be undefined on one block.
            estimates = [
                runner.compute_value(name, states[:index] + states[index + 1 :])
                for index in range(len(states))
            ]
        return compute_standard_error(estimates) * (len(estimates) - 1)

    @contextmanager
    def _open_epoch_runner(
        self, subsets: Iterable[Rows]
    ) -> Iterator[tuple[EpochRunner, list[Iterator[Any]]]]:
        """Yield one evaluation `EpochRunner` for all `subsets`, and a batch iterator for each."""
        model, study = self._model, self._study
        batch_sources = [
            make_batch_source(rows, model, self._batch_size, shuffle=False) for rows in subsets
        ]
        should_compile = (
            sum(len(batch_source.loader) for batch_source in batch_sources) > _MAX_EAGER_BATCH_COUNT
        )
        runner = EpochRunner(
            model,
            study.loss_fn,
            study.metrics,
            batch_sources[0],
            self._class_weights,
            compiles=should_compile,
        )
        roots = find_root_modules(model, [study.loss_fn, *study.metrics.values()])
        with use_eval_mode(roots), no_grad():
            yield runner, [iter(batch_source.loader) for batch_source in batch_sources]


def compute_standard_error(
    values: Sequence[float], weights: Sequence[float] | None = None
) -> float:
    """Return the standard error of the weighted mean, or NaN with fewer than 2 finite `values`.

    Non-finite values are skipped: a block whose labels are all ignored has a NaN mean.
    """
    is_finite = np.isfinite(values)
    if (count := int(is_finite.sum())) < 2:
        return math.nan
    finite = np.asarray(values)[is_finite]
    normalized_weights = np.ones(count) if weights is None else np.asarray(weights)[is_finite]
    normalized_weights = normalized_weights / normalized_weights.sum()
    return math.hypot(*normalized_weights * (finite - normalized_weights @ finite)) * math.sqrt(
        count / (count - 1)
    )
