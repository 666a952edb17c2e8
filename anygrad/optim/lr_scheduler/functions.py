"""Schedulers defined by a function of the step index."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anygrad.optim.lr_scheduler.base import LRScheduler, broadcast_to_groups
from anygrad.optim.lr_scheduler.recurrence import RecurrentScheduler
from anygrad.optim.optimizer import Optimizer


class _LambdaScheduler(LRScheduler):
    _excluded_state_keys = (*LRScheduler._excluded_state_keys, "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = broadcast_to_groups(optimizer, lr_lambda, "lr_lambda")
        self._check_argument(all(map(callable, self.lr_lambdas)), "a callable lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the state, with the attributes of callable objects but not the functions."""
        attributes = [
            None if inspect.isroutine(function) else dict(getattr(function, "__dict__", {}))
            for function in self.lr_lambdas
        ]
        return super().state_dict() | {"lr_lambdas": attributes}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for function, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if attributes:
                vars(function).update(attributes)


class LambdaLR(_LambdaScheduler):
    """Sets the learning rate to its initial value times `lr_lambda(step)`.

    Args:
        optimizer: The optimizer whose learning rates are set.
        lr_lambda: A function from the step index to a factor, or one per parameter group.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        ValueError: If `lr_lambda` is not callable, or its length is not the number of groups.
    """

    def get_lr(self) -> list[float]:
        self._check_rates(self.base_lrs)
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [rate * function(self.last_epoch) for rate, function in pairs]


class MultiplicativeLR(_LambdaScheduler, RecurrentScheduler):
    """Multiplies the learning rate by `lr_lambda(step)` at each step.

    Args:
        optimizer: The optimizer whose learning rates are set.
        lr_lambda: A function from the step index to a factor, or one per parameter group.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        ValueError: If `lr_lambda` is not callable, or its length is not the number of groups.
    """

    def get_lr(self) -> list[float]:
        self._check_rates(self.base_lrs)
        return super().get_lr()

    def _compute_next_lr(self, rate: float, epoch: int, group_index: int) -> float:
        if epoch == 0 and self._is_initial:
            return rate
        return rate * self.lr_lambdas[group_index](epoch)
