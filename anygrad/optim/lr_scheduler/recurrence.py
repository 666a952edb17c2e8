"""The base class of schedules that compute each rate from the previous one."""

from __future__ import annotations

import math
import weakref
from typing import NamedTuple

from anygrad.optim.lr_scheduler.base import LRScheduler
from anygrad.optim.optimizer import Optimizer


class _ResumeRecord(NamedTuple):
    """The schedulers that have resumed on one optimizer, and its rates before and after."""

    schedulers: list[weakref.ref[RecurrentScheduler]]
    restored_rates: list[float]
    resumed_rates: list[float]


_resume_records: weakref.WeakKeyDictionary[Optimizer, _ResumeRecord] = weakref.WeakKeyDictionary()


class RecurrentScheduler(LRScheduler):
    """Applies `_compute_next_lr` to the optimizer's rates, exactly once for each epoch."""

    def _compute_next_lr(self, rate: float, epoch: int, group_index: int) -> float:
        """Return the rate of a parameter group at `epoch`, given its `rate` at `epoch - 1`."""
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        rates, epoch = self.get_last_lr(), self.last_epoch
        if epoch == self._applied_epoch:
            return rates
        if self._is_initial and epoch:
            return self._compute_resumed_rates(rates)
        return [self._compute_next_lr(rate, epoch, index) for index, rate in enumerate(rates)]

    def _compute_resumed_rates(self, rates: list[float]) -> list[float]:
        """Return the rates at `last_epoch`, given the `rates` of a restored optimizer.

        The factors of chained schedulers multiply, so the result is computed again from the
        restored rates together with those that have just resumed at the same epoch.
        """
        schedulers, record = [self], _resume_records.get(self.optimizer)
        if record is not None and record.resumed_rates == rates:
            alive = filter(None, [reference() for reference in record.schedulers])
            if chained := [other for other in alive if other.last_epoch == self.last_epoch]:
                schedulers, rates = [*chained, self], record.restored_rates
        resumed = [_compute_resumed_lr(schedulers, rate, index) for index, rate in enumerate(rates)]
        references = list(map(weakref.ref, schedulers))
        _resume_records[self.optimizer] = _ResumeRecord(references, rates, resumed)
        return resumed


def _compute_resumed_lr(
    schedulers: list[RecurrentScheduler], restored_rate: float, group_index: int
) -> float:
    """Return the rate of a parameter group at the `last_epoch` of `schedulers`.

    An optimizer that was saved before `scheduler.step()` has the schedule's previous rate, and a
    new one has `initial_lr`. Any other `restored_rate` is kept: it already includes this epoch's
    step, and any manual change.
    """
    initial = previous = scheduled = schedulers[-1].base_lrs[group_index]
    for epoch in range(int(schedulers[-1].last_epoch) + 1):
        previous = scheduled
        for scheduler in schedulers:
            scheduled = scheduler._compute_next_lr(scheduled, epoch, group_index)
    is_stale = restored_rate == initial or math.isclose(restored_rate, previous, rel_tol=1e-12)
    return scheduled if is_stale else restored_rate
