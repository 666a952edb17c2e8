"""Stochastic weight averaging (SWA) and exponential moving averages (EMA) of a model."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from anygrad.backend import DeviceLike, dtypes
from anygrad.core.grad_mode import no_grad
from anygrad.core.symbolic_scalars import TrackedDict
from anygrad.core.tensor import Tensor
from anygrad.nn.modules.module import Module
from anygrad.nn.modules.normalization import _BatchNorm
from anygrad.ops import zeros
from anygrad.ops.convert import Operand, convert_operand, upcast_half
from anygrad.optim.lr_scheduler.base import broadcast_to_groups
from anygrad.optim.lr_scheduler.recurrence import RecurrentScheduler
from anygrad.optim.master_weights import read_master_weight, store_master_weight
from anygrad.optim.optimizer import Optimizer
from anygrad.optim.param_groups import check_non_negative
from anygrad.optim.state import cast_factor

__all__ = [
    "AveragedModel", "SWALR", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn",
    "get_swa_multi_avg_fn", "update_bn",
]  # fmt: skip

_MASTER_PREFIX = "master_weights."

AvgFn: TypeAlias = Callable[[Tensor, Tensor, Any], Tensor]
"""Maps an average, a new value and the number of values averaged so far to the new average."""
MultiAvgFn: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]
"""Like `AvgFn`, for lists of tensors and in place."""


def lerp_average(mean: Tensor, value: Tensor, weight: Tensor | float) -> Tensor:
    """Return `mean + weight * (value - mean)`, preserving a constant infinity, as in a mask."""
    difference = (value - mean).where(value != mean, 0)
    is_float32 = difference.dtype is dtypes.float32
    return mean + difference * (cast_factor(weight, difference) if is_float32 else weight)


def get_ema_avg_fn(decay: float = 0.999) -> AvgFn:
    """Return an `avg_fn` that computes `decay * average + (1 - decay) * value`.

    Args:
        decay: The weight of the previous average, in [0, 1].

    Raises:
        ValueError: If `decay` is out of range.
    """
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be between 0 and 1, got {decay}")
    return lambda mean, value, count: lerp_average(mean, value, 1 - decay)


def get_swa_avg_fn() -> AvgFn:
    """Return an `avg_fn` that computes the arithmetic mean of all values."""

    def compute_average(mean: Tensor, value: Tensor, count: Any) -> Tensor:
        sample_count = count.double() if isinstance(count, Tensor) else count
        return lerp_average(mean, value, 1 / (sample_count + 1))

    return compute_average


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAvgFn:
    """Return a `multi_avg_fn` that updates exponential moving averages in place.

    Args:
        decay: The weight of the previous average, in [0, 1].

    Raises:
        ValueError: If `decay` is out of range.
    """
    return _make_multi_avg_fn(get_ema_avg_fn(decay))


def get_swa_multi_avg_fn() -> MultiAvgFn:
    """Return a `multi_avg_fn` that updates arithmetic means in place."""
    return _make_multi_avg_fn(get_swa_avg_fn())


def _make_multi_avg_fn(avg_fn: AvgFn) -> MultiAvgFn:
    @no_grad()
    def update_averages(means: Sequence[Tensor], values: Sequence[Tensor], count: Any) -> None:
        for mean, value in zip(means, values, strict=True):
            mean.copy_(avg_fn(mean, value, count))

    return update_averages


class AveragedModel(Module):
    """Holds a copy of `model`, as `module`, whose parameters are running averages.

    A 16-bit tensor's average accumulates in float32, and `module` holds it rounded.

    Args:
        model: The model to copy.
        device: The device of the copy. Defaults to that of `model`.
        avg_fn: Maps `(average, value, count)` to the new average. Defaults to the arithmetic mean.
        multi_avg_fn: Like `avg_fn`, but updates a list of averages in place.
        use_buffers: Whether to average the buffers instead of copying them.

    Raises:
        ValueError: If both `avg_fn` and `multi_avg_fn` are given.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: DeviceLike = None,
        avg_fn: AvgFn | None = None,
        multi_avg_fn: MultiAvgFn | None = None,
        use_buffers: bool = False,
    ) -> None:
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("pass avg_fn or multi_avg_fn, but not both")
        self.module = copy.deepcopy(model).to(device)
        backend = next((parameter.backend for parameter in self.module.parameters()), device)
        self.register_buffer("n_averaged", zeros((), dtype=dtypes.int64, device=backend))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers
        # Keyed by name in `module`. They are not buffers, which `half()` would convert.
        self._master_weights: dict[str, Tensor] = TrackedDict()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return `self.module(*args, **kwargs)`."""
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Add the current values of `model` to the averages.

        It reads no value on the host, so it can run in a compiled step.

        Args:
            model: A model with the same parameter and buffer shapes as `module`.

        Raises:
            ValueError: If the shapes differ.
        """
        named_tensors = self._get_named_tensors()
        targets, sources = list(named_tensors.values()), [*model.parameters(), *model.buffers()]
        if [x.shape for x in targets] != [x.shape for x in sources]:
            raise ValueError(
                "the parameter and buffer shapes of model do not match those of the averaged "
                "model; pass the model that AveragedModel was constructed from"
            )
        values = [
            value.detach().to(mean.backend) for mean, value in zip(targets, sources, strict=True)
        ]
        averaged_count = len(targets) if self.use_buffers else len(list(self.module.parameters()))
        averaged = list(named_tensors.items())[:averaged_count]
        means = [
            read_master_weight(x, self._master_weights.get(name)) if x.dtype.is_half else x.detach()
            for name, x in averaged
        ]
        samples = [upcast_half(value) for value in values[:averaged_count]]
        update_averages = self.multi_avg_fn or _make_multi_avg_fn(self.avg_fn or get_swa_avg_fn())
        update_averages(means, samples, self.n_averaged)
        for (name, tensor), mean, sample in zip(averaged, means, samples, strict=True):
            tensor.copy_(result := mean.where(self.n_averaged > 0, sample))
            if tensor.dtype.is_half:
                store_master_weight(self._master_weights, name, result.float())
            else:
                self._master_weights.pop(name, None)
        for tensor, value in zip(targets[averaged_count:], values[averaged_count:], strict=True):
            tensor.copy_(value)
        self.n_averaged.add_(1)

    def _get_named_tensors(self) -> dict[str, Tensor]:
        return dict([*self.module.named_parameters(), *self.module.named_buffers()])

    def _get_optional_state(self) -> dict[str, Tensor]:
        return {_MASTER_PREFIX + name: master for name, master in self._master_weights.items()}

    def _extract_optional_state(self, state: dict[str, Operand], prefix: str) -> dict[str, Tensor]:
        masters = {}
        for name, tensor in self._get_named_tensors().items():
            saved = state.pop(prefix + _MASTER_PREFIX + name, None)
            if saved is not None and tensor.dtype.is_half:
                masters[name] = convert_operand(saved).to(tensor.backend, dtypes.float32, copy=True)
        return masters

    def _set_optional_state(self, state: dict[str, Tensor]) -> None:
        self._master_weights.clear()
        self._master_weights.update(state)


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: DeviceLike = None) -> None:
    """Recompute the running statistics of batch normalization layers in one pass over the data.

    Args:
        loader: The batches. The first item of a list or tuple batch is the input.
        model: The model to update. Its training modes and momenta are restored afterwards.
        device: If given, the device to which each input is moved.
    """
    momenta = {
        module: module.momentum for module in model.modules() if isinstance(module, _BatchNorm)
    }
    if not momenta:
        return
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.train()
        for layer in momenta:
            layer.reset_running_stats()
            layer.momentum = None
        for batch in loader:
            x = batch[0] if isinstance(batch, list | tuple) else batch
            model(x if device is None else x.to(device))
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        model.train(modes[0][1])  # A subclass may override `train`.
        for module, is_training in modes:
            module.training = is_training


class SWALR(RecurrentScheduler):
    """Anneals the learning rate to `swa_lr`, and then holds it constant.

    Args:
        optimizer: The optimizer whose learning rates are set.
        swa_lr: The target learning rate, or one per parameter group.
        anneal_epochs: The number of annealing steps.
        anneal_strategy: The interpolation curve, `"cos"` or `"linear"`.
        last_epoch: The index of the last completed step when resuming, or -1 to start.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        self._check_argument(
            anneal_strategy in ("cos", "linear"),
            "anneal_strategy 'cos' or 'linear'",
            anneal_strategy,
        )
        is_valid = isinstance(anneal_epochs, int) and anneal_epochs >= 0
        self._check_argument(is_valid, "an integer anneal_epochs >= 0", anneal_epochs)
        rates = broadcast_to_groups(optimizer, swa_lr, "swa_lr")
        for rate in rates:
            check_non_negative("swa_lr", rate)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _compute_remaining_fraction(self, step: int) -> float:
        """Return the fraction of the distance to `swa_lr` that remains after `step` steps."""
        progress = min(max(step / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        return (
            1 - progress
            if self._anneal_strategy == "linear"
            else (1 + math.cos(math.pi * progress)) / 2
        )

    def _compute_next_lr(self, rate: float, epoch: int, group_index: int) -> float:
        # Start from the current `rate`, which another scheduler may have set since construction.
        previous = self._compute_remaining_fraction(epoch - 1)
        current = self._compute_remaining_fraction(epoch)
        target = self.optimizer.param_groups[group_index]["swa_lr"]
        return target + (rate - target) * (current / previous if previous else 0)
