"""A scheduler driven by a monitored metric."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import SupportsFloat

from anygrad.core.context import abort_trace
from anygrad.optim.lr_scheduler.base import LRScheduler, broadcast_to_groups
from anygrad.optim.optimizer import Optimizer
from anygrad.optim.param_groups import check_non_negative


class ReduceLROnPlateau(LRScheduler):
    """Reduces the learning rate when a metric stops improving.

    Args:
        optimizer: The optimizer whose learning rates are set.
        mode: `"min"` if a lower metric is better, or `"max"`.
        factor: The factor, in [0, 1), by which the learning rate is multiplied.
        patience: The number of steps without improvement allowed before a reduction.
        threshold: The minimum change that counts as an improvement.
        threshold_mode: `"rel"` to scale `threshold` by the best metric's magnitude, or `"abs"`.
        cooldown: The number of steps after a reduction that do not count against `patience`.
        min_lr: The lower bound on the learning rate, or one per parameter group.
        eps: A reduction no larger than this is skipped.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
        eps: float = 1e-8,
    ) -> None:
        self._check_argument(mode in ("min", "max"), "mode 'min' or 'max'", mode)
        self._check_argument(
            threshold_mode in ("rel", "abs"), "threshold_mode 'rel' or 'abs'", threshold_mode
        )
        self._check_argument(0 <= factor < 1, "a factor in [0, 1)", factor)
        options = {"patience": patience, "threshold": threshold, "cooldown": cooldown, "eps": eps}
        for name, option in options.items():
            self._check_argument(option >= 0, f"{name} >= 0", option)
        self.optimizer, self.mode, self.factor, self.patience = optimizer, mode, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.eps = cooldown, eps
        self.min_lrs = broadcast_to_groups(optimizer, min_lr, "min_lr")
        for rate in self.min_lrs:
            check_non_negative("min_lr", rate)
        self.default_min_lr = None if isinstance(min_lr, Sequence) else min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    @property
    def in_cooldown(self) -> bool:
        """Whether the cooldown after a reduction is in progress."""
        return self.cooldown_counter > 0

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        """Record a metric, and reduce the learning rates if it has plateaued.

        Args:
            metrics: The latest value of the monitored metric.
        """
        abort_trace("calls ReduceLROnPlateau.step(); call it outside the compiled function")
        current = float(metrics)
        if self.default_min_lr is not None:  # A group may have been added.
            self.min_lrs = [self.default_min_lr] * len(self.optimizer.param_groups)
        self._check_rates(self.min_lrs)
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._is_improvement(current):
            self.best, self.num_bad_epochs = current, 0
        if self.in_cooldown:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self._set_rates(list(map(self._compute_reduced_lr, self.get_last_lr(), self.min_lrs)))
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0

    def _is_improvement(self, value: float) -> bool:
        is_relative = self.threshold_mode == "rel" and math.isfinite(self.best)
        margin = self.threshold * abs(self.best) if is_relative else self.threshold
        return value < self.best - margin if self.mode == "min" else value > self.best + margin

    def _compute_reduced_lr(self, rate: float, min_lr: float) -> float:
        reduced_lr = max(rate * self.factor, min_lr)
        return reduced_lr if rate - reduced_lr > self.eps else rate
