"""Early stopping: tracks the monitored value, and keeps the weights of the best epoch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from anygrad.ops.convert import is_number
from anygrad.training.builtin_metrics import BuiltinMetric
from anygrad.training.history import VALIDATION_PREFIX
from anygrad.training.metrics import NamedMetrics, is_built_in
from anygrad.training.model_state import ModelState


@dataclass(frozen=True)
class Monitor:
    """The name of a history entry, and whether to minimize (`"min"`) or maximize (`"max"`) it."""

    name: str
    mode: str

    @classmethod
    def from_options(
        cls, name: str | None, mode: str | None, metrics: NamedMetrics, validates: bool
    ) -> Monitor:
        names = ["loss", *metrics]
        if validates:
            names += [VALIDATION_PREFIX + metric_name for metric_name in names]
        if name is None:
            name = VALIDATION_PREFIX + "loss" if validates else "loss"
        if name not in names:
            hint = "" if validates else f"; {VALIDATION_PREFIX}* names require validation data"
            raise ValueError(f"cannot monitor {name!r}: expected one of {names}{hint}")
        if mode is None:
            metric = metrics.get(name.removeprefix(VALIDATION_PREFIX))
            if not (metric is None or isinstance(metric, BuiltinMetric) or is_built_in(metric)):
                raise ValueError(
                    f"mode is required for the custom metric {name!r}, got None; pass mode='max' "
                    "or mode='min'"
                )
            mode = metric.mode if isinstance(metric, BuiltinMetric) else "min"
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', got {mode!r}")
        return cls(name, mode)


class EarlyStopping:
    """Tracks the best epoch and a copy of its weights. The earliest epoch wins a tie."""

    def __init__(self, model_state: ModelState, monitor: Monitor, patience: int | None) -> None:
        if patience is not None and not (is_number(patience) and patience >= 0):
            raise ValueError(f"patience must be a non-negative number of epochs, got {patience!r}")
        self._model_state, self._monitor, self._patience = model_state, monitor, patience
        self.best_epoch, self._best_cost = 0, math.inf
        self._best_weights: dict[str, Any] = {}

    def record_epoch(self, epoch: int, values: Mapping[str, float]) -> bool:
        """Save the current weights if `values` are the best so far. Return whether to stop."""
        cost = values[self._monitor.name] * (1 if self._monitor.mode == "min" else -1)
        if cost < self._best_cost:
            self.best_epoch, self._best_cost = epoch, cost
            self._best_weights = self._model_state.clone_tensors()
            return False
        return self._patience is not None and epoch - self.best_epoch >= self._patience

    def restore_best_weights(self) -> None:
        self._model_state.assign_tensors(self._best_weights)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.best_epoch, "cost": self._best_cost, "weights": self._best_weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best_epoch, self._best_cost = state["epoch"], state["cost"]
        self._best_weights = state["weights"]
