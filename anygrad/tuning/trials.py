"""Execution of independent trials, with one model in memory at a time on each rank."""

from __future__ import annotations

import gc
import math
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from anygrad.core.grad_mode import no_grad
from anygrad.distributed.coordinator import GroupCoordinator, alone
from anygrad.nn import Module
from anygrad.ops.convert import upcast_half
from anygrad.training import NonFiniteLossError, Rows
from anygrad.training.data.hashing import compute_hash
from anygrad.training.history import VALIDATION_PREFIX
from anygrad.training.input_scales import InputScales
from anygrad.training.interrupts import InterruptHandler
from anygrad.training.run_fingerprint import format_value
from anygrad.tuning.builder import SharedModelError
from anygrad.tuning.param_grid import Options, format_options
from anygrad.tuning.scoring import Scorer
from anygrad.tuning.seeds import use_seed
from anygrad.tuning.splits import Split
from anygrad.tuning.study import Study

DIVERGED = "diverged"


@dataclass(frozen=True, eq=False)
class Trial:
    """One model to train. Trials with equal `seed_index` share initial weights and shuffles.

    `observe` maps the trained model and the validation rows to `TrialResult.observed`.
    """

    options: Options
    split: Split
    seed_index: int = 0
    observe: Callable[[Module, Rows], Any] | None = None


@dataclass(frozen=True)
class TrialResult:
    """The result of one trial. It holds only numbers, strings, lists and dicts.

    `values` has the loss and metrics of the final weights on the training rows and, with the prefix
    `val_`, on the validation rows. It is empty if `failure` is set.
    """

    history: dict[str, list[float]] = field(default_factory=dict, repr=False)
    best_epoch: int = 0
    values: dict[str, float] = field(default_factory=dict)
    standard_error: float = math.nan
    """The standard error of the validation score. Computed only if the study has one split."""
    nonzeros: int = 0
    weight_norm: float = math.nan
    observed: Any = field(default=None, repr=False)
    failure: str | None = None
    input_scales: InputScales | None = field(default=None, repr=False)


class _TrialOutcome(NamedTuple):
    """`has_raised` excludes divergence. `is_fatal` means that every trial would raise."""

    result: TrialResult
    has_raised: bool = False
    is_fatal: bool = False


def run_trials(study: Study, trials: Sequence[Trial]) -> list[TrialResult]:
    """Return the result of each trial in order, or of the finished ones after Ctrl-C.

    A result depends only on the study and the trial, so trials are assigned to ranks round-robin.
    Divergence sets `failure`. Another exception does so after a trial has succeeded, and propagates
    before that.
    """
    coordinator = GroupCoordinator.get_active()
    rank, world_size = (coordinator.rank, coordinator.world_size) if coordinator else (0, 1)
    if coordinator is not None:
        _require_same_trials(coordinator, study, trials)
    results: list[TrialResult] = []
    outcomes: deque[_TrialOutcome | None] = deque()
    error: Exception | None = None
    try:
        for index, trial in enumerate(_add_progress_bar(trials, study.progress)):
            if not outcomes:
                local_trial = trials[index + rank] if index + rank < len(trials) else None
                outcome, error = _try_run_trial(study, local_trial, is_first=index == 0)
                outcomes.extend(
                    _gather_outcomes(coordinator, outcome) if coordinator else [outcome]
                )
            if (outcome := outcomes.popleft()) is None:
                break
            if outcome.is_fatal or (
                outcome.has_raised and all(result.failure for result in results)
            ):
                if error is None or index % world_size != rank:
                    error = RuntimeError(
                        f"rank {index % world_size} raised {outcome.result.failure}"
                    )
                error.add_note(f"in the trial of {format_options(trial.options) or 'build()'}")
                raise error
            results.append(outcome.result)
            if error is not None and not outcomes:
                error = None
                gc.collect()  # The traceback referenced the model in a cycle.
    except KeyboardInterrupt as interrupt:
        if coordinator is not None:
            with coordinator.disable_timeout():
                coordinator.propagate_interrupt(interrupt)
    return results


def _require_same_trials(
    coordinator: GroupCoordinator, study: Study, trials: Sequence[Trial]
) -> None:
    fingerprint = study.compute_fingerprint() | {"the number of trials": str(len(trials))}
    for number, trial in enumerate(trials, 1):
        split_hash = compute_hash(trial.split)
        fingerprint[f"trial {number}"] = (
            f"{format_value(trial.options)} on rows with hash {split_hash}"
        )
    requirement = (
        "every rank must pass the same data and arguments, because the trials are distributed"
    )
    coordinator.require_same_values(fingerprint, requirement, "start the trials")


def _gather_outcomes(
    coordinator: GroupCoordinator, outcome: _TrialOutcome | None
) -> list[_TrialOutcome | None]:
    """Return every rank's outcome, followed by None if any rank was interrupted while waiting."""
    with InterruptHandler() as interrupts:
        with coordinator.disable_timeout():
            outcomes = coordinator.all_gather_object(outcome, "gather the trial results")
        if any(coordinator.all_gather_object(interrupts.is_pending, "check for an interrupt")):
            outcomes.append(None)
        return outcomes


def _try_run_trial(
    study: Study, trial: Trial | None, is_first: bool
) -> tuple[_TrialOutcome | None, Exception | None]:
    """Return the outcome and any exception. The outcome is None after Ctrl-C or with no `trial`."""
    if trial is None:
        return None, None
    model_refs: list[weakref.ref[Module]] = []
    try:
        if is_first:  # An extra build detects a reused model before training modifies it.
            study.build_model(trial.options, len(trial.split.training))
        with alone():
            outcome = _TrialOutcome(_run_trial(study, trial, model_refs))
    except NonFiniteLossError as error:
        outcome = _TrialOutcome(TrialResult(dict(getattr(error, "history", {})), failure=DIVERGED))
    except KeyboardInterrupt:
        return None, None
    except Exception as error:
        result = TrialResult(failure=f"{type(error).__name__}: {error}")
        return _TrialOutcome(result, True, isinstance(error, SharedModelError)), error
    finally:
        if any(model() is not None for model in model_refs):
            gc.collect()  # Compiled steps keep the model in reference cycles.
    return outcome, None


def _run_trial(study: Study, trial: Trial, model_refs: list[weakref.ref[Module]]) -> TrialResult:
    training = study.rows.take(trial.split.training)
    validation = study.validation_rows.take(trial.split.validation)
    build_result = study.build_model(trial.options, len(training), trial.seed_index)
    model_refs.append(weakref.ref(build_result.model))
    history = study.train_model(build_result, training, validation, trial.seed_index)

    with use_seed(study.seed, trial.seed_index), no_grad():
        scorer = Scorer(study, build_result, training)
        values: dict[str, float] = {}
        # Re-evaluate: the history's training values are running means, with dropout enabled.
        for name, value in scorer.compute_values(training).items():
            validation_value = history[VALIDATION_PREFIX + name][history.best_epoch - 1]
            values |= {name: value, VALIDATION_PREFIX + name: validation_value}
        weights = [upcast_half(x).numpy().ravel("K") for x in Module.weights(build_result.model)]
        result = TrialResult(
            dict(history),
            history.best_epoch,
            values,
            nonzeros=sum(int(np.count_nonzero(weight != 0)) for weight in weights),
            weight_norm=math.sqrt(sum(np.einsum("i,i", x, x, dtype=float) for x in weights)),
            observed=trial.observe and trial.observe(build_result.model, validation),
            input_scales=history._input_scales,
        )
        if len(study.splits) > 1:
            return result
        return replace(result, standard_error=scorer.compute_standard_error(validation))


def _add_progress_bar(trials: Sequence[Trial], progress: bool | None) -> Iterable[Trial]:
    if progress or (progress is None and sys.stderr is not None and sys.stderr.isatty()):
        from tqdm import tqdm

        return tqdm(trials, unit="trial")
    return trials
