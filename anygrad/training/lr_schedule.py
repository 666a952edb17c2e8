"""Steps a learning rate scheduler per batch or per epoch."""

from __future__ import annotations

from collections.abc import Mapping

from anygrad.optim import Optimizer
from anygrad.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau
from anygrad.training.early_stopping import Monitor


class LRSchedule:
    """A scheduler, its step interval, and the monitored value for `ReduceLROnPlateau`."""

    def __init__(
        self, scheduler: LRScheduler, interval: str | None, optimizer: Optimizer, monitor: Monitor
    ) -> None:
        if not isinstance(scheduler, LRScheduler):
            raise TypeError(
                "scheduler must be an optim.lr_scheduler.LRScheduler, got "
                f"{type(scheduler).__name__}"
            )
        if scheduler.optimizer is not optimizer:
            raise ValueError(
                "scheduler.optimizer is not the optimizer passed to fit; construct the scheduler "
                "with that optimizer"
            )
        if interval not in (None, "batch", "epoch"):
            raise ValueError(f"scheduler_interval must be 'batch' or 'epoch', got {interval!r}")
        self.scheduler, self._monitor = scheduler, monitor
        self.is_per_batch = _has_one_cycle(scheduler) if interval is None else interval == "batch"
        if isinstance(scheduler, ReduceLROnPlateau):
            if self.is_per_batch:
                raise ValueError(
                    "scheduler_interval='batch' is invalid for ReduceLROnPlateau, which requires "
                    "an epoch's value; use 'epoch'"
                )
            if scheduler.mode != monitor.mode:
                raise ValueError(
                    f"ReduceLROnPlateau has mode={scheduler.mode!r}, but monitor={monitor.name!r} "
                    f"has mode={monitor.mode!r}; change the scheduler's mode, or the monitor"
                )

    def check_remaining_steps(self, epochs: int, steps_per_epoch: int | None) -> None:
        """Raise before training if a `OneCycleLR` has fewer steps left than the run requires."""
        scheduler = self.scheduler
        step_count = epochs * (steps_per_epoch or 0) if self.is_per_batch else epochs
        if isinstance(scheduler, OneCycleLR) and (
            step_count > (remaining_steps := scheduler.total_steps - scheduler.last_epoch)
        ):
            raise ValueError(
                f"OneCycleLR has {remaining_steps} steps remaining, but this run requires "
                f"{step_count}; construct it with total_steps={step_count}"
            )

    def on_epoch_end(self, values: Mapping[str, float]) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(values[self._monitor.name])
        elif not self.is_per_batch:
            self.scheduler.step()


def _has_one_cycle(scheduler: LRScheduler) -> bool:
    children = getattr(scheduler, "_schedulers", ())
    return isinstance(scheduler, OneCycleLR) or any(map(_has_one_cycle, children))
