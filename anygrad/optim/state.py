"""Per-parameter optimizer state."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import Any, TypeAlias

from anygrad.backend.dtypes import float32
from anygrad.core.context import context
from anygrad.core.symbolic_scalars import TrackedDict
from anygrad.core.tensor import Tensor
from anygrad.ops import zeros_like
from anygrad.ops.convert import cast_tensor, convert_operand, upcast_half
from anygrad.optim.master_weights import MASTER_WEIGHT

State: TypeAlias = TrackedDict

_PARAMETER_SHAPED_KEYS = frozenset({
    "momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg",
    "grad_avg", "acc_delta", "sum", "l1_credit_above", "l1_credit_below", "l1_scale",
    MASTER_WEIGHT,
})  # fmt: skip
# All but "group_lasso_spent" have one element per slice.
_GROUP_LASSO_KEYS = frozenset(
    {"group_lasso_spent", "group_lasso_budget", "group_lasso_power", "group_lasso_norm"}
)
_BUILT_IN_TENSOR_KEYS = _PARAMETER_SHAPED_KEYS | _GROUP_LASSO_KEYS


class ParameterStates(TrackedDict):
    """Maps each parameter to its state, which is created empty on first access."""

    __slots__ = ()

    def __missing__(self, parameter: Hashable) -> State:
        self[parameter] = state = TrackedDict()
        return state


def get_or_create_buffer(state: State, name: str, parameter: Tensor) -> Tensor:
    """Return `state[name]`, initializing it to `zeros_like(parameter)` if it is missing."""
    if name not in state:
        state[name] = zeros_like(parameter)
    return state[name]


def increment_step(state: State) -> int:
    state["step"] = step = state.get("step", 0) + 1
    return step


def cast_factor(factor: Any, parameter: Tensor) -> Any:
    """Convert a 0-d `factor` to the dtype of `parameter`, and return a number unchanged.

    Under a compiled `GradScaler` the step count is a float64 tensor. A factor derived from it
    would make the arithmetic on the whole parameter run in float64.
    """
    return cast_tensor(factor, parameter.dtype) if isinstance(factor, Tensor) else factor


def move_state_to_parameter(state: State, parameter: Tensor) -> None:
    """Convert or move `state`, if `parameter` has been converted or moved since the last step."""
    backend, is_half = parameter._storage.backend, parameter._storage.dtype.is_half
    dtype = float32 if is_half else parameter._storage.dtype
    if not is_half and MASTER_WEIGHT in state:
        del state[MASTER_WEIGHT]
    for name, value in dict.items(state):
        if not isinstance(value, Tensor):
            continue
        is_on_other_device = value._storage.backend is not backend and (
            value._shape == parameter._shape or name in _GROUP_LASSO_KEYS
        )
        # A subclass's own entries keep their dtype, unless both they and `parameter` are 16-bit.
        has_other_dtype = value._storage.dtype is not dtype and (
            name in _BUILT_IN_TENSOR_KEYS or (is_half and value._storage.dtype.is_half)
        )
        if is_on_other_device or has_other_dtype:
            # This conversion runs once, so it must stay out of the trace of a compiled step.
            tracer, context.tracer = context.tracer, None
            try:
                state[name] = copy_state_entry(name, value, parameter)
            finally:
                context.tracer = tracer


def copy_state_entry(name: str, value: Any, parameter: Tensor, upcasts_half: bool = True) -> Any:
    """Copy a state entry to the device, dtype and memory order of `parameter`.

    The entries of a 16-bit parameter become float32. With `upcasts_half=False`, only those that
    are wider than 16 bits do.
    """
    if value is None or not (hasattr(value, "shape") or name in _PARAMETER_SHAPED_KEYS):
        return copy.deepcopy(value)
    if name == "step":
        return int(value)
    is_saved_in_half = isinstance(value, Tensor) and value.dtype.is_half
    template = parameter if is_saved_in_half and not upcasts_half else upcast_half(parameter)
    tensor = convert_operand(value, template)
    if tensor.shape == parameter.shape and tensor.is_floating_point():
        return zeros_like(template).copy_(tensor)
    if name in _PARAMETER_SHAPED_KEYS or name == "group_lasso_spent":
        raise ValueError(
            f"state_dict entry {name!r} has shape {tuple(tensor.shape)}, but its parameter has "
            f"shape {tuple(parameter.shape)}; load a state saved for the same model"
        )
    is_upcast = upcasts_half and is_saved_in_half and parameter.dtype.is_half
    dtype = template.dtype if name in _GROUP_LASSO_KEYS or is_upcast else tensor.dtype
    return tensor.to(parameter.backend, dtype, copy=True)
