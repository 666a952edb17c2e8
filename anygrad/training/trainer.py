"""The per-epoch logic and the state of one `fit` run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from anygrad.compiler import compile
from anygrad.core.grad_mode import no_grad
from anygrad.core.tensor import Tensor
from anygrad.nn import Module
from anygrad.optim import Optimizer
from anygrad.training.data.column_names import ColumnSchema
from anygrad.training.data.samplers import get_sampler
from anygrad.training.early_stopping import EarlyStopping
from anygrad.training.ema import WeightEma
from anygrad.training.epoch_runner import EpochRunner, NonFiniteLossError
from anygrad.training.history import VALIDATION_PREFIX, History
from anygrad.training.interrupts import InterruptHandler
from anygrad.training.lr_schedule import LRSchedule
from anygrad.training.model_state import ModelState
from anygrad.training.modes import TrainingModes
from anygrad.training.progress import ProgressBar
from anygrad.training.rng_state import RngState
from anygrad.training.rollback import EpochSnapshot, list_buffers, restore_tensors

if TYPE_CHECKING:
    from anygrad.training.strategy import SingleProcessStrategy

Callback: TypeAlias = Callable[[History], object]

_NULL_CONTEXT = nullcontext()


@dataclass
class Trainer:
    """The components of a run. Between epochs, `state_dict` is sufficient to resume it."""

    model: Module
    optimizer: Optimizer
    columns: ColumnSchema
    training_runner: EpochRunner
    validation_runner: EpochRunner | None
    schedule: LRSchedule | None
    ema: WeightEma | None
    early_stopping: EarlyStopping | None
    callbacks: Sequence[Callback]
    modes: TrainingModes
    history: History = field(default_factory=History)
    has_stopped: bool = False
    _snapshot: EpochSnapshot | None = None

    def run_epoch(
        self, bar: ProgressBar, interrupts: InterruptHandler, strategy: SingleProcessStrategy
    ) -> None:
        """Run one epoch. The model must be in training mode with grad enabled, and remains so."""
        epoch = self.history.epochs + 1
        learning_rate = (
            {} if self.schedule is None else {"lr": self.optimizer.param_groups[0]["lr"]}
        )
        if hasattr(sampler := get_sampler(self.training_runner.batch_source.loader), "set_epoch"):
            sampler.set_epoch(epoch - 1)
        modules = self.modes.modules
        self._snapshot = EpochSnapshot(modules, self.optimizer, self.ema, self.schedule)
        self.training_runner.set_restored_buffers(self._snapshot.buffers)
        try:
            values = self.training_runner.run_epoch(
                bar.track_batches(epoch, self.training_runner.iter_batches()), interrupts
            )
        except NonFiniteLossError:
            raise self._make_divergence_error("training") from None
        strategy.on_train_steps_end()
        if error := self.roll_back_if_corrupt(strategy.all_reduce_flag):
            raise error
        self.history._input_scales = self.history._input_scales or self.training_runner.input_scales
        if epoch == 1:
            self.columns.set_model_attributes(self.model)
        penalty = self._compute_penalty()
        if self.validation_runner is not None or self.early_stopping is not None:
            with self._use_eval_weights():
                values |= self._run_validation(interrupts)
                self.has_stopped = (
                    self.early_stopping is not None
                    and self.early_stopping.record_epoch(epoch, values)
                )
        self.history.append(values | penalty | learning_rate)
        bar.show_metrics(values)
        if self.schedule is not None:
            self.schedule.on_epoch_end(values)
        if self.callbacks:
            with self.modes.track_callbacks():
                for callback in self.callbacks:
                    should_stop = callback(self.history)
                    self.has_stopped |= isinstance(should_stop, bool | np.bool_) and bool(
                        should_stop
                    )

    def roll_back_if_corrupt(
        self, reduce_all: Callable[[bool], bool] = bool
    ) -> NonFiniteLossError | None:
        """Undo this epoch's steps if they left non-finite state, and return the error for that."""
        # Every rank calls `reduce_all`, though Ctrl-C may stop one before its next snapshot.
        is_finite = reduce_all(self._snapshot is None or self._snapshot.is_state_finite())
        snapshot, self._snapshot = self._snapshot, None
        if is_finite or snapshot is None:
            return None
        snapshot.restore_state()
        error = NonFiniteLossError(
            "a weight, a buffer or the optimizer's state became infinite or NaN in epoch "
            f"{self.history.epochs + 1}, so fit stopped and restored them to the start of that "
            "epoch; lower the learning rate, or check the training data for NaN, infinite or "
            "very large values"
        )
        error.history = self.history
        return error

    def _use_eval_weights(self) -> AbstractContextManager[None]:
        return _NULL_CONTEXT if self.ema is None else self.ema.use_averaged_weights()

    def _run_validation(self, interrupts: InterruptHandler) -> dict[str, float]:
        if self.validation_runner is None:
            return {}
        with self.modes.use_eval_mode(), no_grad():
            values = self.validation_runner.run_epoch(
                self.validation_runner.iter_batches(), interrupts
            )
        if not math.isfinite(values["loss"]):
            raise self._make_divergence_error("validation")
        return {VALIDATION_PREFIX + name: value for name, value in values.items()}

    def _compute_penalty(self) -> dict[str, Any]:
        """Return the current penalty, once any epoch has had one; otherwise an empty dict."""
        if "penalty" not in self.history:
            if not any(map(_has_penalty, self.optimizer.param_groups)):
                return {}
            if self.history.epochs:
                self.history.add("penalty", [0.0] * self.history.epochs)
        return {"penalty": self._compiled_penalty()}

    @cached_property
    def _compiled_penalty(self) -> Callable[[], Tensor]:
        return compile(self.optimizer.penalty)

    def _make_divergence_error(self, phase: str) -> NonFiniteLossError:
        error = NonFiniteLossError(
            f"the {phase} loss became infinite or NaN in epoch {self.history.epochs + 1}, so fit "
            f"stopped; lower the learning rate, or check the {phase} data for NaN, infinite or "
            "very large values"
        )
        error.history = self.history
        return error

    def load_final_weights(self) -> None:
        """Load the best weights into the model if they are tracked, and otherwise the EMA."""
        if self.history.epochs or self.history.interrupted:
            self.columns.set_model_attributes(self.model)
        if self.early_stopping is not None and self.early_stopping.best_epoch:
            self.early_stopping.restore_best_weights()
            self.history.best_epoch = self.early_stopping.best_epoch
        elif self.ema is not None:
            self.ema.copy_to_model()

    def get_stateful_components(self) -> dict[str, Any]:
        """Return the components by their checkpoint keys, which must not change."""
        runners = filter(None, (self.training_runner, self.validation_runner))
        components = {
            "optimizer": self.optimizer,  # First: only its `load_state_dict` can still raise.
            "weights": ModelState(self.model, self.optimizer),
            "scheduler": self.schedule and self.schedule.scheduler,
            "ema": self.ema,
            "best": self.early_stopping,
            "random": RngState(runner.batch_source.loader for runner in runners),
        }
        components |= self.get_stateful_callbacks()
        return {name: component for name, component in components.items() if component is not None}

    def get_stateful_callbacks(self) -> dict[str, Any]:
        stateful = (callback for callback in self.callbacks if hasattr(callback, "load_state_dict"))
        return {f"callback {i}": callback for i, callback in enumerate(stateful)}

    def state_dict(self) -> dict[str, Any]:
        frozen = [name for name, x in self.model.named_parameters() if not x.requires_grad]
        state = {
            "history": dict(self.history),
            "has_stopped": self.has_stopped,
            "frozen": frozen,
            "modes": self.modes.state_dict(),
            "loss buffers": self._get_loss_buffers(),
            "input scales": self.history._input_scales,
        }
        return state | {
            name: component.state_dict()
            for name, component in self.get_stateful_components().items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, component in self.get_stateful_components().items():
            component.load_state_dict(state[name])
        for name, parameter in self.model.named_parameters():  # A callback may have changed it.
            parameter.requires_grad = name not in state["frozen"]
        self.history, self.has_stopped = History(state["history"]), state["has_stopped"]
        self.columns.set_model_attributes(self.model)
        # A version 1 checkpoint lacks the entries below.
        self.history._input_scales = state.get("input scales")
        self.modes.load_state_dict(state.get("modes", {}))
        if saved_buffers := state.get("loss buffers"):
            restore_tensors(self._get_loss_buffers(), saved_buffers)

    def _get_loss_buffers(self) -> list[Tensor]:
        loss_fn = self.training_runner.loss_fn
        buffers = list_buffers(loss_fn.modules() if isinstance(loss_fn, Module) else ())
        return [buffer for _, _, buffer in buffers]


def validate_callbacks(callbacks: Callback | Iterable[Callback]) -> list[Callback]:
    callback_list = [callbacks] if callable(callbacks) else list(callbacks)
    for callback in callback_list:
        if not callable(callback):
            raise TypeError(
                f"each of callbacks must be a function of the history, got {callback!r}"
            )
    return callback_list


def _has_penalty(group: dict[str, Any]) -> bool:
    """Return whether `group` has a penalty. `dict.get` skips `TrackedDict`'s overhead."""
    get = dict.get
    has_coupled_decay = get(group, "weight_decay") and not get(group, "decoupled_weight_decay")
    return bool(has_coupled_decay or get(group, "l1") or get(group, "group_lasso"))
