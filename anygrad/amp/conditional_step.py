"""An optimizer step predicated on a device flag, so that it compiles without a host sync."""

from __future__ import annotations

from typing import Any

from anygrad import ops
from anygrad.backend import dtypes
from anygrad.core.context import disable_tracing
from anygrad.core.grad_mode import no_grad
from anygrad.core.tensor import Tensor
from anygrad.optim import Optimizer


def can_roll_back_step(optimizer: Optimizer) -> bool:
    """Return whether a step changes only tensors, and step counts that can become tensors."""
    return type(optimizer).step is Optimizer.step and all(
        isinstance(value, Tensor) or name == "step"
        for state in dict.values(optimizer.state)
        for name, value in dict.items(state)
    )


@no_grad()
def step_if_finite(optimizer: Optimizer, found_inf: Tensor) -> None:
    """Run `optimizer.step()`, then restore the parameters and state if `found_inf` is true."""
    parameters = [
        parameter
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad and parameter.grad is not None
    ]
    optimizer._move_state(parameters)  # Before the snapshot, which would restore old dtypes.
    _move_step_counts_to_device(optimizer, parameters)
    entries = {p: _get_state_entries(optimizer, p) for p in parameters}
    snapshot = {x: x.clone() for p in parameters for x in (p, *entries[p].values())}
    optimizer.step()
    for parameter in parameters:
        should_skip = found_inf.to(parameter.backend)
        parameter.copy_(snapshot[parameter].where(should_skip, parameter))
        for name, updated in _get_state_entries(optimizer, parameter).items():
            state = optimizer.state[parameter]
            if (previous := entries[parameter].get(name)) is not None:
                state[name] = previous.copy_(snapshot[previous].where(should_skip, updated))
                continue
            with disable_tracing():  # A call that creates state is never cached.
                if found_inf.item():
                    del state[name]
    _move_step_counts_to_device(optimizer, parameters)


def _get_state_entries(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    return dict(dict.items(dict.get(optimizer.state, parameter, {})))


def _move_step_counts_to_device(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    for parameter in parameters:
        if isinstance(count := _get_state_entries(optimizer, parameter).get("step"), int | float):
            with disable_tracing():
                counter = ops.full((), count, dtype=dtypes.float64, device=parameter.backend)
            del optimizer.state[parameter]["step"]  # `compile` then treats it as new state.
            optimizer.state[parameter]["step"] = counter
