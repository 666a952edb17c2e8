"""Process-wide settings that affect how backends compute."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from anygrad.backend.cpus import count_usable_cpus

_MAX_DEFAULT_THREAD_COUNT = 16
# Each eager kernel call tests this variable, and `os.environ.get` raises two exceptions if it is
# unset. So read the dict behind `os.environ`.
_ENCODED_ENVIRON = vars(os.environ)["_data"]
_COMPILE_KEY, _DISABLED_VALUE = os.environ.encodekey("ANYGRAD_COMPILE"), os.environ.encodevalue("0")


def _get_default_thread_count() -> int:
    """Return `OMP_NUM_THREADS`, which BLAS also uses, or else the capped usable CPU count."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested):
        return int(requested)
    return min(count_usable_cpus(), _MAX_DEFAULT_THREAD_COUNT)


@dataclass
class Settings:
    """The process-wide settings.

    After a change, call `anygrad.core.autocast_state.notify_config_change` to update the guards of
    compiled functions.
    """

    matmul_precision: str = "highest"
    is_deterministic: bool = False
    thread_count: int = field(default_factory=_get_default_thread_count)

    @property
    def is_compile_enabled(self) -> bool:
        return _ENCODED_ENVIRON.get(_COMPILE_KEY) != _DISABLED_VALUE

    @property
    def is_tf32_allowed(self) -> bool:
        return self.matmul_precision != "highest"


settings = Settings()
