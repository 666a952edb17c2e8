"""Autocast state and global settings, summarized in one token so that one guard checks them all."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import astuple

from anygrad.backend import DType, dtypes
from anygrad.backend.config import settings

_lock = threading.Lock()


class AutocastState:
    """The autocast dtype of each device type. Obtain instances from `get_autocast_state`."""

    __slots__ = ("dtypes", "config_token", "_tokens_by_config")
    config_token: object
    """A token that is the same object whenever the global settings are equal."""

    def __init__(self, dtypes_by_device: Mapping[str, DType]) -> None:
        self.dtypes = dict(dtypes_by_device)
        self._tokens_by_config: dict[tuple[object, ...], object] = {}
        self.refresh_config_token()

    def refresh_config_token(self) -> None:
        config = (dtypes.DEFAULT_DTYPES[dtypes.Kind.FLOAT], *astuple(settings))
        self.config_token = self._tokens_by_config.setdefault(config, object())


_states: dict[frozenset[tuple[str, DType]], AutocastState] = {}


def get_autocast_state(dtypes_by_device: Mapping[str, DType]) -> AutocastState:
    """Return the interned state for `dtypes_by_device`."""
    key = frozenset(dtypes_by_device.items())
    with _lock:
        return _states.get(key) or _states.setdefault(key, AutocastState(dtypes_by_device))


def notify_config_change() -> None:
    """Refresh every config token. Call this after changing `settings` or the default dtype."""
    with _lock:
        for state in _states.values():
            state.refresh_config_token()


NO_AUTOCAST = get_autocast_state({})
