"""Autocast: half-precision matmuls and convolutions with float32 parameters."""

from __future__ import annotations

import threading
from contextlib import ContextDecorator

from anygrad.backend import DType, dtypes
from anygrad.core.autocast_state import AutocastState, get_autocast_state
from anygrad.core.context import context

_DEFAULT_DTYPES = {"cuda": dtypes.float16, "cpu": dtypes.bfloat16}


class _AutocastStack(threading.local):
    def __init__(self) -> None:
        self.states: list[AutocastState] = []


_autocast_stack = _AutocastStack()


def is_autocast_available(device_type: str) -> bool:
    """Return whether autocast supports `device_type`, which is true of `"cuda"` and `"cpu"`."""
    return device_type in _DEFAULT_DTYPES


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Return whether autocast is enabled for `device_type` in this thread."""
    return device_type in context.autocast.dtypes


def get_autocast_dtype(device_type: str) -> DType:
    """Return the dtype that autocast uses on a device type.

    Args:
        device_type: `"cuda"` or `"cpu"`.

    Returns:
        The active dtype, or the default if autocast is disabled: float16 for `"cuda"` and bfloat16
        for `"cpu"`.

    Raises:
        ValueError: If `device_type` is not supported.
    """
    if not is_autocast_available(device_type):
        raise ValueError(f"autocast: device_type must be 'cuda' or 'cpu', got {device_type!r}")
    return context.autocast.dtypes.get(device_type, _DEFAULT_DTYPES[device_type])


class autocast(ContextDecorator):
    """Context manager and decorator that runs matmuls and convolutions in `dtype`.

    It applies to the current thread. Wrap the forward pass and the loss; the backward pass uses the
    dtypes of the forward pass.

    Args:
        device_type: `"cuda"` or `"cpu"`.
        dtype: float16, bfloat16 or float32. Defaults to `get_autocast_dtype(device_type)`.
        enabled: If False, disable autocast for `device_type` inside the block.
        cache_enabled: Ignored; accepted for compatibility with PyTorch.

    Raises:
        ValueError: If `device_type` is not supported.
        TypeError: If `dtype` is not supported.
    """

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        self.device, self.fast_dtype = device_type, None
        if enabled:
            default_dtype = get_autocast_dtype(device_type)
            self.fast_dtype = default_dtype if dtype is None else dtypes.as_dtype(dtype)
            if not (self.fast_dtype.is_half or self.fast_dtype is dtypes.float32):
                raise TypeError(
                    f"autocast: dtype must be float16, bfloat16 or float32, got {dtype!r}"
                )

    def __enter__(self) -> autocast:
        dtype_by_device = {**context.autocast.dtypes, self.device: self.fast_dtype}
        _autocast_stack.states.append(context.autocast)
        context.autocast = get_autocast_state(
            {k: v for k, v in dtype_by_device.items() if v is not None}
        )
        return self

    def __exit__(self, *exc_info: object) -> None:
        context.autocast = _autocast_stack.states.pop()
