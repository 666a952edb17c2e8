"""Chainable schedulers, which compute each learning rate from the previous one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from anygrad.optim.lr_scheduler.recurrence import RecurrentScheduler
from anygrad.optim.optimizer import Optimizer


class _FactorScheduler(RecurrentScheduler):
    def _compute_factor(self, epoch: int) -> float:
        """Return the ratio of the rate at `epoch` to the rate at `epoch - 1`."""
        raise NotImplementedError

    def _compute_next_lr(self, rate: float, epoch: int, group_index: int) -> float:
        factor = self._compute_factor(epoch)
        return rate if factor == 1 else rate * factor

    def _restart_schedule(self) -> None:
        self._set_rates(self.base_lrs)
        self._run_initial_step()


class StepLR(_FactorScheduler):
    """Multiplies the learning rate by `gamma` every `step_size` steps.

    Args:
        optimizer: The optimizer whose learning rates are set.
        step_size: The number of steps between decays, a positive integer.
        gamma: The multiplicative decay factor, 0 or more.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self._check_argument(
            step_size >= 1 and gamma >= 0, "step_size >= 1 and gamma >= 0", step_size, gamma
        )
        self._check_argument(not step_size % 1 > 0, "an integer step_size", step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _compute_factor(self, epoch: int) -> float:
        return self.gamma if epoch > 0 and epoch % self.step_size == 0 else 1


class MultiStepLR(_FactorScheduler):
    """Multiplies the learning rate by `gamma` at each milestone.

    Args:
        optimizer: The optimizer whose learning rates are set.
        milestones: The integer steps at which to decay. A repeated step decays repeatedly.
        gamma: The multiplicative decay factor, 0 or more.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        ValueError: If a milestone is not an integer, or `gamma` is negative.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        steps = list(milestones)
        self._check_argument(all(step == int(step) for step in steps), "integer milestones", steps)
        self._check_argument(gamma >= 0, "gamma >= 0", gamma)
        self.milestones, self.gamma = Counter(map(int, steps)), gamma
        super().__init__(optimizer, last_epoch)

    def _compute_factor(self, epoch: int) -> float:
        return self.gamma ** self.milestones.get(epoch, 0)


class ExponentialLR(_FactorScheduler):
    """Multiplies the learning rate by `gamma` at every step.

    Args:
        optimizer: The optimizer whose learning rates are set.
        gamma: The multiplicative decay factor, 0 or more.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        ValueError: If `gamma` is negative.
    """

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self._check_argument(gamma >= 0, "gamma >= 0", gamma)
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _compute_factor(self, epoch: int) -> float:
        return self.gamma if epoch else 1


class ConstantLR(_FactorScheduler):
    """Scales the learning rate by `factor` for the first `total_iters` steps.

    Args:
        optimizer: The optimizer whose learning rates are set.
        factor: The scale, in [0, 1].
        total_iters: The number of steps for which `factor` applies.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._check_argument(0 <= factor <= 1, "a factor in [0, 1]", factor)
        self._check_argument(total_iters >= 0, "total_iters >= 0", total_iters)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _compute_next_lr(self, rate: float, epoch: int, group_index: int) -> float:
        if epoch == math.ceil(self.total_iters) > 0:
            return rate * (1 / self.factor) if self.factor else self.base_lrs[group_index]
        return rate * self.factor if epoch == 0 < self.total_iters else rate


class LinearLR(_FactorScheduler):
    """Scales the learning rate by a linearly interpolated factor.

    Args:
        optimizer: The optimizer whose learning rates are set.
        start_factor: The factor at step 0, in (0, 1].
        end_factor: The factor from step `total_iters` on, in [0, 1].
        total_iters: The number of steps of the interpolation.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._check_argument(0 < start_factor <= 1, "a start_factor in (0, 1]", start_factor)
        self._check_argument(0 <= end_factor <= 1, "an end_factor in [0, 1]", end_factor)
        self._check_argument(total_iters >= 0, "total_iters >= 0", total_iters)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _compute_factor(self, epoch: int) -> float:
        if epoch == 0:
            return self._interpolate_factor(0)
        if epoch - 1 >= self.total_iters:
            return 1
        return self._interpolate_factor(epoch) / self._interpolate_factor(epoch - 1)

    def _interpolate_factor(self, step: int) -> float:
        progress = step / self.total_iters if step < self.total_iters else 1
        return self.start_factor * (1 - progress) + self.end_factor * progress


class PolynomialLR(_FactorScheduler):
    """Scales the learning rate by `(1 - step / total_iters) ** power`.

    Args:
        optimizer: The optimizer whose learning rates are set.
        total_iters: The step at which the decay ends.
        power: The exponent, 0 or more.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        ValueError: If an argument is negative.
    """

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self._check_argument(power >= 0, "power >= 0", power)
        self._check_argument(total_iters >= 0, "total_iters >= 0", total_iters)
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _compute_factor(self, epoch: int) -> float:
        remaining = self.total_iters - epoch
        if epoch == 0 or remaining <= -1:
            return 1
        return (max(remaining, 0) / (remaining + 1)) ** self.power


class CosineAnnealingLR(_FactorScheduler):
    """Anneals the learning rate to `eta_min` along half a cosine period.

    Args:
        optimizer: The optimizer whose learning rates are set.
        T_max: The step at which the rate reaches `eta_min`. It increases again afterwards.
        eta_min: The minimum learning rate.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self._check_argument(
            T_max > 0 and eta_min >= 0, "T_max > 0 and eta_min >= 0", T_max, eta_min
        )
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _compute_next_lr(self, rate: float, epoch: int, group_index: int) -> float:
        if epoch == 0:
            return rate
        previous, current = (
            (1 + math.cos(math.pi * step / self.T_max)) / 2 for step in (epoch - 1, epoch)
        )
        if previous == 0:  # The ratio is undefined at the minimum.
            return rate + (self.base_lrs[group_index] - self.eta_min) * current
        return self.eta_min + (rate - self.eta_min) * current / previous
