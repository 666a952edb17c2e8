"""Dynamic loss scaling, which prevents gradient underflow in float16."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, overload

from anygrad import cuda, ops
from anygrad.amp.conditional_step import can_roll_back_step, step_if_finite
from anygrad.backend import Backend, Device, dtypes, resolve_backend
from anygrad.core.context import context, disable_tracing
from anygrad.core.grad_mode import no_grad
from anygrad.core.tensor import Tensor
from anygrad.nn.utils.scalars import check_scalar
from anygrad.ops.indexing import check_condition
from anygrad.ops.mutation import convert_like
from anygrad.optim import Optimizer


class GradScaler:
    """Dynamic loss scaler for mixed-precision training.

    Call `scaler.scale(loss).backward()`, `scaler.step(optimizer)` and `scaler.update()` in each
    iteration. A step whose gradients overflowed is skipped. A compiled function must contain all
    three calls, and makes these decisions on the device.

    Args:
        device: The device of the scale. `"cuda"` without a GPU warns and disables the scaler.
        init_scale: The initial scale, finite and above 0.
        growth_factor: The factor, above 1, applied after `growth_interval` finite steps.
        backoff_factor: The factor, in (0, 1), applied after an overflow.
        growth_interval: The number of consecutive finite steps before the scale grows.
        enabled: If False, nothing is scaled and `step` only calls `optimizer.step`.

    Raises:
        ValueError: If an option is out of range.
    """

    def __init__(
        self,
        device: str | Device = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and Device(device).type == "cuda" and not cuda.is_available():
            warnings.warn(
                f"GradScaler is disabled: device={device!r}, but CUDA is not available; "
                "pass device='cpu' or enabled=False",
                stacklevel=2,
            )
            enabled = False
        self._enabled = enabled
        self._set_options(init_scale, growth_factor, backoff_factor, growth_interval)
        # Whether a gradient has overflowed since the last `update`.
        self._found_inf_by_optimizer: dict[Optimizer, Tensor] = {}
        self._stepped_optimizers: list[Optimizer] = []
        with disable_tracing():
            backend = resolve_backend(device if enabled else "cpu")
            self._scale = ops.full((), init_scale, dtype=dtypes.float32, device=backend)
            self._growth_tracker = ops.zeros((), dtype=dtypes.int64, device=backend)

    def _set_options(
        self, scale: float, growth_factor: float, backoff_factor: float, growth_interval: int
    ) -> None:
        if not (
            0 < scale < math.inf
            and growth_factor > 1
            and 0 < backoff_factor < 1
            and growth_interval >= 1
        ):
            raise ValueError(
                "GradScaler requires 0 < scale < inf, growth_factor > 1, 0 < backoff_factor < 1 "
                f"and growth_interval >= 1, got scale={scale}, growth_factor={growth_factor}, "
                f"backoff_factor={backoff_factor}, growth_interval={growth_interval}"
            )
        self._growth_factor, self._backoff_factor, self._growth_interval = (
            growth_factor,
            backoff_factor,
            growth_interval,
        )

    @overload
    def scale(self, outputs: Tensor) -> Tensor: ...
    @overload
    def scale(self, outputs: Iterable[Tensor]) -> Any: ...
    def scale(self, outputs: Any) -> Any:
        """Multiply by the current scale.

        Args:
            outputs: A tensor, or an iterable of tensors.

        Returns:
            The scaled tensor, or a list, tuple or iterator of them.

        Raises:
            TypeError: If `outputs` contains anything but tensors.
        """
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            return outputs * self._scale.to(outputs.backend)
        if isinstance(outputs, str) or not isinstance(outputs, Iterable):
            raise TypeError(
                f"outputs must be a tensor or an iterable of tensors, got {type(outputs).__name__}"
            )
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    @no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale in place, for example before clipping them.

        `step` calls this method if it has not been called since the last `update`.

        Args:
            optimizer: The optimizer whose gradients are unscaled.

        Raises:
            RuntimeError: If the gradients are already unscaled, or there are none.
            ValueError: If a gradient is float16.
        """
        if not self._enabled:
            return
        if optimizer in self._found_inf_by_optimizer:
            raise RuntimeError(
                "the gradients of optimizer are already unscaled; call update() before "
                "the next unscale_()"
            )
        all_grads = (p.grad for group in optimizer.param_groups for p in group["params"])
        grads = [grad for grad in all_grads if grad is not None]
        if not grads:
            raise RuntimeError(
                "no parameter of optimizer has a gradient; call scale(loss).backward() first"
            )
        if any(grad.dtype is dtypes.float16 for grad in grads):
            raise ValueError("cannot unscale float16 gradients; keep the parameters in float32")
        scale_backend: Backend = self._scale.backend
        inverse_scale = self._scale.reciprocal()
        flags = [
            (~grad.mul_(inverse_scale.to(grad.backend)).isfinite()).any().to(scale_backend)
            for grad in grads
        ]
        self._found_inf_by_optimizer[optimizer] = functools.reduce(operator.or_, flags)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients, and call `optimizer.step` if all of them are finite.

        Args:
            optimizer: The optimizer to step.
            *args: Passed to `optimizer.step`.
            **kwargs: Passed to `optimizer.step`.

        Returns:
            The result of `optimizer.step`, or None if the step is skipped.

        Raises:
            RuntimeError: If a closure is passed, or `optimizer` has stepped since the last
                `update`.
        """
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError(
                "GradScaler.step does not support closure; call scale(loss).backward(), "
                "then step(optimizer)"
            )
        if optimizer in self._stepped_optimizers:
            raise RuntimeError(
                "step() was already called for optimizer; call update() before the next step()"
            )
        if optimizer not in self._found_inf_by_optimizer:
            self.unscale_(optimizer)
        self._stepped_optimizers.append(optimizer)
        if context.tracer is not None and not (args or kwargs) and can_roll_back_step(optimizer):
            step_if_finite(optimizer, self._found_inf_by_optimizer[optimizer])
            return None
        if self._found_inf_by_optimizer[optimizer].item():
            return None
        return optimizer.step(*args, **kwargs)

    @no_grad()
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Grow or back off the scale, according to the steps since the last update.

        Args:
            new_scale: If given, the value to set the scale to instead.

        Raises:
            ValueError: If `new_scale` is not a positive, finite scalar.
            RuntimeError: If `new_scale` is None and no step was recorded.
        """
        if not self._enabled:
            return
        if new_scale is not None:
            check_scalar("new_scale", new_scale)
            scale = convert_like(new_scale, self._scale).reshape(())
            is_valid = (scale > 0) & scale.isfinite()
            check_condition(is_valid, ValueError("new_scale must be above 0 and finite in float32"))
            self._scale.copy_(scale)
        elif not self._found_inf_by_optimizer:
            raise RuntimeError(
                "no step was recorded since the last update(); call step(optimizer) first, "
                "or pass new_scale"
            )
        else:
            found_inf = functools.reduce(operator.or_, self._found_inf_by_optimizer.values())
            finite_step_count, grown_scale = (
                self._growth_tracker + 1,
                self._scale * self._growth_factor,
            )
            should_grow = finite_step_count >= self._growth_interval
            next_scale = grown_scale.where(should_grow & grown_scale.isfinite(), self._scale)
            self._scale.copy_((self._scale * self._backoff_factor).where(found_inf, next_scale))
            self._growth_tracker.copy_(finite_step_count.masked_fill(found_inf | should_grow, 0))
        self._found_inf_by_optimizer.clear()
        self._stepped_optimizers.clear()

    def is_enabled(self) -> bool:
        """Return whether loss scaling is enabled."""
        return self._enabled

    def get_scale(self) -> float:
        """Return the current scale, or 1.0 if the scaler is disabled."""
        return self._scale.item() if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        """Return the factor by which the scale grows."""
        return self._growth_factor

    def get_backoff_factor(self) -> float:
        """Return the factor applied to the scale after an overflow."""
        return self._backoff_factor

    def get_growth_interval(self) -> int:
        """Return the number of consecutive finite steps after which the scale grows."""
        return self._growth_interval

    def state_dict(self) -> dict[str, Any]:
        """Return the scale, the options and the growth tracker; `{}` if the scaler is disabled."""
        if not self._enabled:
            return {}
        return {
            "scale": self.get_scale(),
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "_growth_tracker": self._growth_tracker.item(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the scale, the options and the growth tracker, if the scaler is enabled.

        Args:
            state_dict: The result of `state_dict()`.

        Raises:
            ValueError: If a key is missing or a value is out of range.
        """
        if not self._enabled:
            return
        names = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")
        if missing_keys := [name for name in names if name not in state_dict]:
            raise ValueError(
                f"state_dict is missing the keys {missing_keys}; "
                "pass the state_dict() of an enabled GradScaler"
            )
        *options, growth_tracker = (state_dict[name] for name in names)
        growth_tracker = operator.index(growth_tracker)
        self._set_options(*options)
        self._scale.copy_(options[0])
        self._growth_tracker.copy_(growth_tracker)
