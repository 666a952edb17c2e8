"""Detects whether this process can run generated code. If not, the backend uses only NumPy."""

from __future__ import annotations

import warnings

from anygrad.core.context import disable_tracing
from anygrad.core.stack_frames import find_user_frame

_failure: str | None = None


def find_native_code_failure() -> str | None:
    """Return why no native code can be generated, or None. Warn on the first failure.

    Success is not cached, because a process can lose executable memory at any time.
    """
    global _failure
    if _failure is None:
        with disable_tracing():
            try:
                from anygrad_numpy.codegen import jit

                jit.check_host()
            except Exception as error:  # A broken llvmlite installation can raise any type.
                _failure = f"{type(error).__name__}: {error}"
                warnings.warn(
                    f"native code is unavailable ({_failure}); anygrad uses NumPy calls instead, "
                    "which is slower. Check that llvmlite imports and that the process may "
                    "allocate executable memory",
                    RuntimeWarning,
                    stacklevel=find_user_frame()[1],
                )
    return _failure
