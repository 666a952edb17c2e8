"""Anomaly detection: a slow mode in which backward raises on a NaN and reports its source line."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextlib import ContextDecorator
from typing import Any

from anygrad.core.context import abort_trace
from anygrad.core.hooks import invalidate_compiled_backward
from anygrad.core.stack_frames import get_user_source_location
from anygrad.core.storage import Storage
from anygrad.core.tensor import Tensor

is_enabled = False
_checks_nan = True
_nan_origins: weakref.WeakKeyDictionary[Storage, str] = weakref.WeakKeyDictionary()


def is_anomaly_enabled() -> bool:
    """Return whether anomaly detection is enabled."""
    return is_enabled


def _set_anomaly_mode(mode: bool, check_nan: bool) -> tuple[bool, bool]:
    """Set the process-wide mode, and return the previous `(mode, check_nan)`."""
    global is_enabled, _checks_nan
    previous = is_enabled, _checks_nan
    is_enabled, _checks_nan = bool(mode), bool(check_nan)
    if previous != (is_enabled, _checks_nan):
        invalidate_compiled_backward()
    return previous


class detect_anomaly(ContextDecorator):
    """Context manager and decorator under which backward raises on a NaN output or gradient.

    The `RuntimeError` names the op and the source line that produced the NaN. The mode is
    process-wide, and compiled functions run eagerly under it.

    Args:
        check_nan: Whether to check for NaNs.
    """

    def __init__(self, check_nan: bool = True) -> None:
        self._check_nan = check_nan
        self._previous_modes: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        self._previous_modes.append(_set_anomaly_mode(True, self._check_nan))

    def __exit__(self, *exception: object) -> None:
        _set_anomaly_mode(*self._previous_modes.pop())


class set_detect_anomaly:
    """Set anomaly detection immediately. As a context manager, restore the previous mode on exit.

    Args:
        mode: Whether to enable anomaly detection.
        check_nan: Whether to check for NaNs.
    """

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._previous_mode = _set_anomaly_mode(mode, check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _set_anomaly_mode(*self._previous_mode)


def track_nan_origin(name: str, results: Iterable[Tensor], operands: Iterable[Any]) -> str:
    """Record the origin of each NaN in `results`, and return the op's name and source location.

    This never raises, because a later op may mask the NaN.
    """
    location = f"{name} at {get_user_source_location()}"
    for result in filter(_has_nan, results):
        nan_storages = [x._storage for x in operands if isinstance(x, Tensor) and _has_nan(x)]
        origins = [_nan_origins[storage] for storage in nan_storages if storage in _nan_origins]
        verb = "received" if nan_storages else "produced"
        _nan_origins[result._storage] = origins[0] if origins else f"{location} {verb} a NaN"
    return location


def check_output(output: Tensor) -> None:
    if _has_nan(output):
        origin = _nan_origins.get(output._storage, "it predates anomaly detection")
        raise RuntimeError(f"the tensor to differentiate contains a NaN: {origin}")


def check_gradient(grad: Tensor, location: str) -> None:
    if _has_nan(grad):
        raise RuntimeError(f"the gradient of {location} produced a NaN")


def _has_nan(tensor: Tensor) -> bool:
    abort_trace("detects anomalies")
    if not _checks_nan or not tensor.is_floating_point():
        return False
    xp, values = tensor.backend.xp, tensor._storage.get_physical_array(tensor._view_ops)
    return tensor.backend.call(lambda: bool(xp.any(xp.isnan(values))))
