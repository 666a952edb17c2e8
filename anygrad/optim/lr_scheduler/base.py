"""The scheduler base class: step counters, learning-rate updates and serialization."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from anygrad.core.context import register_side_effect
from anygrad.core.symbolic_scalars import TrackedDict
from anygrad.core.tensor import Tensor
from anygrad.nn.utils.scalars import check_scalar
from anygrad.optim.optimizer import Optimizer
from anygrad.optim.param_groups import ParamGroup, check_non_negative


def get_param_groups(optimizer: Optimizer) -> list[ParamGroup]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an Optimizer, got {type(optimizer).__name__}")
    return optimizer.param_groups


def broadcast_to_groups(optimizer: Optimizer, value: Any, name: str) -> list[Any]:
    """Return one value of the argument `name` per group, repeating a non-sequence `value`."""
    group_count = len(get_param_groups(optimizer))
    values = list(value) if isinstance(value, Sequence) else [value] * group_count
    if len(values) != group_count:
        raise ValueError(
            f"{name} has {len(values)} values for {group_count} parameter groups; "
            "pass one value, or one per group"
        )
    return values


def _make_counter_property(name: str) -> Any:
    """Return a property backed by `_counters`, whose changes do not recompile a step."""
    return property(
        lambda self: self._counters[name],
        lambda self, value: self._counters.__setitem__(name, value),
    )


class LRScheduler:
    """Base class of learning-rate schedulers. A subclass defines `get_lr`.

    Each group's `lr` is set to the result of `get_lr`, on construction and at each `step`.

    Args:
        optimizer: The optimizer whose learning rates are set.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        TypeError: If `optimizer` is not an `Optimizer`.
        ValueError: If `last_epoch` is invalid, or is not -1 and a group has no `"initial_lr"`.
    """

    last_epoch: int = _make_counter_property("last_epoch")
    _step_count: int = _make_counter_property("_step_count")
    _is_initial = False
    _applied_epoch: int | None = None  # The `last_epoch` for which the rates were last set.
    _excluded_state_keys: ClassVar[tuple[str, ...]] = (
        "optimizer", "_last_lr", "_counters", "_is_initial", "_applied_epoch",
    )  # fmt: skip

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        groups = get_param_groups(optimizer)
        self._check_last_epoch(last_epoch)
        if last_epoch != -1 and any("initial_lr" not in group for group in groups):
            raise ValueError(
                f"last_epoch={last_epoch} requires 'initial_lr' in every parameter group; "
                "load the optimizer's state first"
            )
        self.optimizer = optimizer
        for group in groups:
            rate = group["lr"]  # A tensor is copied, since it may be changed in place.
            group.setdefault("initial_lr", rate.clone() if isinstance(rate, Tensor) else rate)
        self.base_lrs = [group["initial_lr"] for group in groups]
        self._run_initial_step(last_epoch)

    @cached_property
    def _counters(self) -> TrackedDict:
        return TrackedDict(last_epoch=0, _step_count=0)

    def _check_argument(self, is_valid: bool, requirement: str, *values: Any) -> None:
        if not is_valid:
            actual = " and ".join(map(repr, values))
            raise ValueError(f"{type(self).__name__} requires {requirement}, got {actual}")

    def _check_last_epoch(self, last_epoch: int) -> None:
        is_valid = last_epoch >= -1 and last_epoch % 1 == 0
        self._check_argument(is_valid, "an integer last_epoch >= -1", last_epoch)

    def get_lr(self) -> list[float]:
        """Return the learning rate of each parameter group at `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr()")

    def get_last_lr(self) -> list[float]:
        """Return the current learning rate of each parameter group."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self, epoch: float | None = None) -> None:
        """Increment `last_epoch` and set the learning rates.

        Args:
            epoch: Must be None.

        Raises:
            TypeError: If `epoch` is given.
            ValueError: If a new rate is negative, or the number of parameter groups has changed.
        """
        if epoch is not None:
            raise TypeError(
                f"{type(self).__name__}.step does not support epoch, got {epoch!r}; "
                "call step() without arguments"
            )
        register_side_effect(self._advance_epoch)

    def _run_initial_step(self, last_epoch: int = -1, is_initial: bool = True) -> None:
        """Run the first step, starting from the optimizer's current learning rates."""
        self.last_epoch, self._step_count, self._is_initial = last_epoch, 0, is_initial
        self.step()
        self._is_initial = False

    def _restart_schedule(self) -> None:
        """Restart at step 0, when a `SequentialLR` switches to this scheduler."""
        self._run_initial_step(is_initial=False)

    def _advance_epoch(self) -> None:
        previous = self.last_epoch, self._step_count, self._applied_epoch
        self.last_epoch, self._step_count, self._applied_epoch = (
            previous[0] + 1,
            previous[1] + 1,
            None,
        )
        try:
            self._set_rates(self.get_lr())
        except Exception:
            self.last_epoch, self._step_count, self._applied_epoch = previous
            raise

    def _check_rates(self, rates: Sequence[float]) -> None:
        if len(rates) != (group_count := len(self.optimizer.param_groups)):
            raise ValueError(
                f"the scheduler has {len(rates)} learning rates for {group_count} parameter "
                "groups; construct the scheduler after adding every group"
            )
        for rate in rates:
            check_scalar("lr", rate)
            check_non_negative("lr", rate)

    def _set_rates(self, rates: Sequence[float]) -> None:
        self._check_rates(rates)
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        self._applied_epoch = self.last_epoch

    def state_dict(self) -> dict[str, Any]:
        """Return the scheduler's attributes and current learning rates, without the optimizer."""
        attributes = {
            k: copy.copy(v) for k, v in vars(self).items() if k not in self._excluded_state_keys
        }
        return attributes | dict(self._counters) | {"_last_lr": self.get_last_lr()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the scheduler and its learning rates. On failure, nothing changes.

        Args:
            state_dict: The result of `state_dict()`.

        Raises:
            ValueError: If a key is missing, or the number of parameter groups differs.
        """
        self._check_state(state_dict)
        attributes = {
            k: copy.copy(v) for k, v in state_dict.items() if k not in self._excluded_state_keys
        }
        self._counters.update({name: attributes.pop(name) for name in list(self._counters)})
        vars(self).update(attributes)
        self._set_rates(state_dict["_last_lr"])

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        if missing := sorted(self.state_dict().keys() - state_dict.keys()):
            raise ValueError(
                f"state_dict is missing the keys {missing}; "
                f"pass a state saved by {type(self).__name__}"
            )
        self._check_rates(state_dict["_last_lr"])
