"""Classification of modules as library or user code, and lookup of the calling user frame."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from types import FrameType

_ANYGRAD_PACKAGES = {"anygrad", "anygrad_numpy", "anygrad_cupy", "anygrad_strict"}
_DEPENDENCY_PACKAGES = {
    "numpy", "cupy", "cupyx", "cupy_backends", "cuda", "pandas", "llvmlite", "ml_dtypes",
    "array_api_compat", "array_api_extra", "array_api_strict",
    "ipykernel", "IPython", "jupyter_client", "tornado", "traitlets", "zmq",  # Notebook output.
}  # fmt: skip


def is_anygrad_module(module: str) -> bool:
    return module.partition(".")[0] in _ANYGRAD_PACKAGES


@lru_cache(maxsize=1024)
def is_library_module(module: str) -> bool:
    """Return whether `module` is library code, whose globals are assumed to be constant."""
    package = module.partition(".")[0]
    if package.startswith("namedtuple_"):  # The globals of a generated `__new__`.
        return True
    if package not in sys.stdlib_module_names:
        return package in _ANYGRAD_PACKAGES or package in _DEPENDENCY_PACKAGES
    # A user module, such as a local statistics.py, may shadow the standard library.
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return not path.endswith(".py") or path.startswith(os.path.dirname(os.__file__))


def find_user_frame() -> tuple[FrameType | None, int]:
    """Return the innermost non-library frame, and its `stacklevel` relative to the caller."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and is_library_module(str(frame.f_globals.get("__name__"))):
        frame, level = frame.f_back, level + 1
    return frame, level


def get_user_source_location() -> str:
    frame = find_user_frame()[0]
    return "<unknown location>" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
