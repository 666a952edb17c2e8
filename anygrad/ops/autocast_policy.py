"""The autocast policy: matmuls run in half precision, and numerically sensitive ops in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from anygrad.backend import dtypes
from anygrad.core.autocast_state import NO_AUTOCAST
from anygrad.core.context import context
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import cast_tensor, upcast_half

P = ParamSpec("P")
R = TypeVar("R")

# As in PyTorch, autocast on these device types also runs softmax, sums, norms and elementwise
# functions with a large derivative in float32.
FLOAT32_AUTOCAST_DEVICES = {"cuda"}


def autocast_operands(tensors: list[Tensor]) -> list[Tensor]:
    """Cast the operands of a matmul to the autocast dtype. float64 operands are unchanged."""
    if not (dtype_by_device := context.autocast.dtypes):
        return tensors
    return [
        cast_tensor(x, dtype_by_device.get(x.device.type, x.dtype))
        if x.is_floating_point() and x.dtype is not dtypes.float64
        else x
        for x in tensors
    ]


def autocast_to_float32(x: Tensor) -> Tensor:
    """Upcast a half `x` if autocast is enabled on its device in `FLOAT32_AUTOCAST_DEVICES`."""
    if x._storage.dtype.is_half and (device_type := x.device.type) in FLOAT32_AUTOCAST_DEVICES:
        return upcast_half(x) if device_type in context.autocast.dtypes else x
    return x


def run_in_float32(function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` to upcast half arguments under autocast, and to disable autocast inside.

    Unlike `autocast_to_float32`, this applies on every device type.
    """

    @functools.wraps(function)
    def call_in_float32(*args: Any, **kwargs: Any) -> R:
        outer_state = context.autocast
        if outer_state is NO_AUTOCAST:
            return function(*args, **kwargs)

        def upcast_argument(x: Any) -> Any:
            return (
                upcast_half(x)
                if isinstance(x, Tensor) and x.device.type in outer_state.dtypes
                else x
            )

        context.autocast = NO_AUTOCAST
        try:
            return function(
                *map(upcast_argument, args),
                **{name: upcast_argument(x) for name, x in kwargs.items()},
            )
        finally:
            context.autocast = outer_state

    return call_in_float32
