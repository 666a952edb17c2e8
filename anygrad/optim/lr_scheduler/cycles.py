"""Cyclic learning-rate schedulers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from anygrad.core.context import abort_trace
from anygrad.optim.lr_scheduler.base import LRScheduler, broadcast_to_groups
from anygrad.optim.optimizer import Optimizer
from anygrad.optim.param_groups import ParamGroup

_ANNEAL_FUNCTIONS: dict[str, Callable[[float], float]] = {
    "cos": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
}


def _anneal_value(start: float, end: float, progress: float, strategy: str) -> float:
    return end + (start - end) * _ANNEAL_FUNCTIONS[strategy](progress)


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine annealing that restarts from the initial learning rate after each period (SGDR).

    Args:
        optimizer: The optimizer whose learning rates are set.
        T_0: The number of steps in the first period.
        T_mult: The factor, 1 or more, by which each period is longer than the previous one.
        eta_min: The minimum learning rate.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self._check_argument(T_0 >= 1 and T_mult >= 1, "T_0 >= 1 and T_mult >= 1", T_0, T_mult)
        self._check_argument(eta_min >= 0, "eta_min >= 0", eta_min)
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        self.T_i, self.T_cur = T_0, 0.0
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        progress = self.T_cur / self.T_i
        return [_anneal_value(rate, self.eta_min, progress, "cos") for rate in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Advance by one step, or move to `epoch`.

        Args:
            epoch: The possibly fractional epoch to move to. Passing it prevents compilation.

        Raises:
            ValueError: If `epoch` is negative or not finite.
        """
        if epoch is None:
            super().step()
        else:
            self._check_argument(0 <= epoch < math.inf, "a finite epoch >= 0", epoch)
            abort_trace("passes epoch to scheduler.step(); call it outside the compiled function")
            self._set_epoch(epoch)

    def _advance_epoch(self) -> None:
        self._set_epoch(self.last_epoch + 1 + self.T_cur % 1)

    def _set_epoch(self, epoch: float) -> None:
        self._check_rates(self.base_lrs)
        self.T_i, self.T_cur = self.T_0, epoch % self.T_0 if self.T_mult == 1 else epoch
        while self.T_cur >= self.T_i:
            self.T_i, self.T_cur = self.T_i * self.T_mult, self.T_cur - self.T_i
        self.last_epoch, self._step_count = math.floor(epoch), self._step_count + 1
        self._set_rates(self.get_lr())


class OneCycleLR(LRScheduler):
    """The 1cycle policy: warm up to `max_lr`, then anneal. Call `step` after every batch.

    Args:
        optimizer: The optimizer whose learning rates are set.
        max_lr: The peak learning rate, or one per parameter group.
        total_steps: The length of the cycle. Defaults to `epochs * steps_per_epoch`.
        epochs: The number of epochs, if `total_steps` is None.
        steps_per_epoch: The number of steps per epoch, if `total_steps` is None.
        pct_start: The fraction of the cycle in which the learning rate increases.
        anneal_strategy: The interpolation curve, `"cos"` or `"linear"`.
        cycle_momentum: Whether `momentum`, or `betas[0]`, varies inversely to the learning rate.
        base_momentum: The momentum at the peak learning rate, or one per group.
        max_momentum: The momentum at the start and the end, or one per group.
        div_factor: The initial learning rate is `max_lr / div_factor`.
        final_div_factor: The final learning rate is the initial one divided by this.
        three_phase: Whether to return symmetrically to the initial rate before the final phase.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        ValueError: If an argument is out of range, or `optimizer` has no momentum to cycle.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        counts: list[Any] = [epochs, steps_per_epoch] if total_steps is None else [total_steps]
        are_counts = all(count is not None and count >= 1 and count % 1 == 0 for count in counts)
        self._check_argument(
            are_counts, "a positive integer total_steps, or epochs and steps_per_epoch", *counts
        )
        max_pct_start = 0.5 if three_phase else 1
        self._check_argument(
            0 <= pct_start <= max_pct_start, f"a pct_start in [0, {max_pct_start}]", pct_start
        )
        self._check_argument(
            anneal_strategy in _ANNEAL_FUNCTIONS,
            "anneal_strategy 'cos' or 'linear'",
            anneal_strategy,
        )
        divisors = div_factor, final_div_factor
        self._check_argument(
            min(divisors) > 0, "div_factor and final_div_factor above 0", *divisors
        )
        max_lrs = broadcast_to_groups(optimizer, max_lr, "max_lr")
        self._check_argument(min(max_lrs) >= 0, "max_lr >= 0", max_lr)
        base_momenta = broadcast_to_groups(optimizer, base_momentum, "base_momentum")
        max_momenta = broadcast_to_groups(optimizer, max_momentum, "max_momentum")
        if cycle_momentum and not {"momentum", "betas"} & optimizer.defaults.keys():
            raise ValueError(
                "cycle_momentum=True requires an optimizer with momentum or betas, "
                f"got {type(optimizer).__name__}; pass cycle_momentum=False"
            )

        self.total_steps, self._anneal_func_type = math.prod(counts), anneal_strategy
        self.cycle_momentum, self.use_beta1 = cycle_momentum, "betas" in optimizer.defaults
        peak_step = pct_start * self.total_steps - 1
        boundaries = [(0, "initial_lr", "max_momentum"), (peak_step, "max_lr", "base_momentum")]
        if three_phase:
            boundaries.append((2 * peak_step, "initial_lr", "max_momentum"))
        # The phase boundaries, as (step, lr key, momentum key). The name is a `state_dict` key.
        self._turns = [*boundaries, (self.total_steps - 1, "min_lr", "max_momentum")]
        if last_epoch == -1:
            for group, peak_lr, low_momentum, high_momentum in zip(
                optimizer.param_groups, max_lrs, base_momenta, max_momenta, strict=True
            ):
                initial_lr = peak_lr / div_factor
                group.update(
                    initial_lr=initial_lr, max_lr=peak_lr, min_lr=initial_lr / final_div_factor
                )
                if cycle_momentum:
                    group.update(base_momentum=low_momentum, max_momentum=high_momentum)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(
                f"OneCycleLR was stepped {self.last_epoch} times, but total_steps is "
                f"{self.total_steps}; call step() once per batch, or increase total_steps"
            )
        self._check_rates(self.base_lrs)
        return [
            self._compute_annealed_value(group, column=1) for group in self.optimizer.param_groups
        ]

    def _compute_annealed_value(self, group: ParamGroup, column: int) -> float:
        """Interpolate the lr (`column=1`) or momentum (`column=2`) within the current phase."""
        step, boundaries = self.last_epoch, self._turns
        index = next(
            (i for i in range(1, len(boundaries)) if step <= boundaries[i][0]), len(boundaries) - 1
        )
        start, end = boundaries[index - 1], boundaries[index]
        progress = (step - start[0]) / (end[0] - start[0]) if end[0] > start[0] else 1
        value = _anneal_value(
            group[start[column]], group[end[column]], progress, self._anneal_func_type
        )
        return max(value, 0.0)  # The step after the last batch overshoots.

    def _set_rates(self, rates: Sequence[float]) -> None:
        super()._set_rates(rates)
        if not self.cycle_momentum:
            return
        for group in self.optimizer.param_groups:
            momentum = self._compute_annealed_value(group, column=2)
            if self.use_beta1:
                group["betas"] = (momentum, group["betas"][1])
            else:
                group["momentum"] = momentum
