"""The backward pass and the parameter update of a training step."""

from __future__ import annotations

from collections.abc import Callable

from anygrad.core.tensor import Tensor
from anygrad.nn import Module
from anygrad.nn.utils import clip_grad_norm_
from anygrad.ops.convert import is_number
from anygrad.ops.indexing import check_condition
from anygrad.optim import Optimizer
from anygrad.training.ema import WeightEma
from anygrad.training.epoch_runner import NonFiniteLossError, UpdateFunction
from anygrad.training.lr_schedule import LRSchedule
from anygrad.training.model_state import get_optimizer_parameters


def check_optimizer(optimizer: Optimizer, model: Module) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be an Optimizer, got {type(optimizer).__name__}; "
            "the argument order is fit(model, loss_fn, optimizer, data)"
        )
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
    if trainable and trainable.isdisjoint(get_optimizer_parameters(optimizer)):
        raise ValueError(
            "optimizer contains none of the model's trainable parameters; construct it from "
            "model.parameters()"
        )


def make_update_function(
    optimizer: Optimizer,
    clip_norm: float | None,
    ema: WeightEma | None,
    schedule: LRSchedule | None,
) -> UpdateFunction:
    """Return the function that runs backward, clipping, and the optimizer, EMA and scheduler."""
    if clip_norm is not None and not (is_number(clip_norm) and clip_norm > 0):
        raise ValueError(f"clip_norm must be a positive number, got {clip_norm!r}")
    scheduler = schedule.scheduler if schedule and schedule.is_per_batch else None

    def update_parameters(loss: Tensor, after_backward: Callable[[], None] | None) -> None:
        optimizer.zero_grad()
        loss.backward()
        if after_backward is not None:
            after_backward()
        if clip_norm is not None:
            norm = clip_grad_norm_(get_optimizer_parameters(optimizer), clip_norm)
            check_condition(norm.isfinite(), NonFiniteLossError("the gradient is not finite"))
        optimizer.step()
        if ema is not None:
            ema.update_averages()
        if scheduler is not None:
            scheduler.step()

    return update_parameters
