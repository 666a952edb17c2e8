"""Schedulers composed of other schedulers."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from anygrad.optim.lr_scheduler.base import LRScheduler, get_param_groups
from anygrad.optim.lr_scheduler.plateau import ReduceLROnPlateau
from anygrad.optim.optimizer import Optimizer


class _CompositeScheduler(LRScheduler):
    _excluded_state_keys = (*LRScheduler._excluded_state_keys, "_schedulers")

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        children = list(schedulers)
        self._check_argument(len(children) > 0, "at least one scheduler", children)
        for scheduler in children:
            is_valid = isinstance(scheduler, LRScheduler) and not isinstance(
                scheduler, ReduceLROnPlateau
            )
            self._check_argument(
                is_valid, "schedulers that step without a metric", type(scheduler).__name__
            )
        self.optimizer, self._schedulers = optimizer or children[0].optimizer, children
        get_param_groups(self.optimizer)
        if any(scheduler.optimizer is not self.optimizer for scheduler in children):
            raise ValueError(
                f"{type(self).__name__} requires all schedulers to use the same optimizer"
            )
        self.last_epoch = 0

    def _restart_schedule(self) -> None:
        self._set_rates([group["initial_lr"] for group in self.optimizer.param_groups])
        self._run_initial_step()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for scheduler, saved in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler.load_state_dict(saved)

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        super()._check_state(state_dict)
        count, saved_states = len(self._schedulers), state_dict["_schedulers"]
        self._check_argument(
            len(saved_states) == count, f"a state_dict with {count} schedulers", len(saved_states)
        )
        for scheduler, saved in zip(self._schedulers, saved_states, strict=True):
            scheduler._check_state(saved)


class SequentialLR(_CompositeScheduler):
    """Runs several schedulers in sequence, switching at each milestone.

    Args:
        optimizer: The optimizer whose learning rates are set.
        schedulers: The schedulers, all of `optimizer`. `ReduceLROnPlateau` is not supported.
        milestones: The ascending steps at which each scheduler after the first starts.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        ValueError: If `schedulers` or `milestones` is invalid.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        super().__init__(schedulers, optimizer)
        self._check_last_epoch(last_epoch)
        self._milestones = list(milestones)
        count = len(self._schedulers) - 1
        is_valid = len(self._milestones) == count and self._milestones == sorted(milestones)
        self._check_argument(is_valid, f"{count} milestones in ascending order", milestones)
        self._restart_schedule()  # Constructing each scheduler changed the learning rates.
        for _ in range(last_epoch + 1):
            self._advance_epoch()

    def _get_scheduler_index(self, step: int) -> int:
        return bisect_right(self._milestones, step)

    def _run_initial_step(self, last_epoch: int = -1, is_initial: bool = True) -> None:
        self.last_epoch = 0
        self._schedulers[self._get_scheduler_index(0)]._run_initial_step()

    def _advance_epoch(self) -> None:
        index = self._get_scheduler_index(self.last_epoch + 1)
        if index == self._get_scheduler_index(self.last_epoch):
            self._schedulers[index].step()
        else:
            self._schedulers[index]._restart_schedule()
        self.last_epoch += 1


class ChainedScheduler(_CompositeScheduler):
    """Steps several schedulers, in order, at each step.

    Args:
        schedulers: The schedulers, all of one optimizer. `ReduceLROnPlateau` is not supported.
        optimizer: Their optimizer. Defaults to that of the first scheduler.

    Raises:
        ValueError: If `schedulers` is empty or invalid.
    """

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(schedulers, optimizer)

    def _run_initial_step(self, last_epoch: int = -1, is_initial: bool = True) -> None:
        self.last_epoch = 0
        for scheduler in self._schedulers:
            scheduler._run_initial_step()

    def _advance_epoch(self) -> None:
        for scheduler in self._schedulers:
            scheduler.step()
        self.last_epoch += 1
