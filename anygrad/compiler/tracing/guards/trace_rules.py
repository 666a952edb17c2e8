"""Trace rules: how the guard builder treats the code of each module."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from anygrad.core.stack_frames import (
    find_user_frame,
    get_user_source_location,
    is_anygrad_module,
    is_library_module,
)

__all__ = [
    "find_user_frame", "get_module_name", "get_user_source_location", "has_guarded_instance_state",
    "holds_device_handles", "is_analyzed_as_user_code", "is_anygrad_module", "is_library_module",
    "is_pure_module",
]  # fmt: skip

_STATEFUL_MODULES = (
    "anygrad.nn", "anygrad.optim", "anygrad.utils", "anygrad.func", "anygrad.distributed",
    "anygrad.distributions", "anygrad.ops.random", "collections", "weakref",
)  # fmt: skip
_USER_CODE_MODULES = ("anygrad.models", "anygrad.training")
_PURE_PACKAGES = {
    "abc", "builtins", "collections", "contextlib", "copy", "copyreg", "dataclasses", "enum",
    "fractions", "functools", "importlib", "inspect", "json", "numbers", "operator", "re",
    "reprlib", "statistics", "string", "textwrap", "types", "typing", "warnings", "_weakrefset",
    "numpy", "pandas", "ml_dtypes", "array_api_compat", "array_api_extra", "array_api_strict",
}  # fmt: skip


@lru_cache(maxsize=1024)
def has_guarded_instance_state(module: str) -> bool:
    """Return whether a library module's code reads state from instances of its own classes."""
    return any(module == name or module.startswith(f"{name}.") for name in _STATEFUL_MODULES)


@lru_cache(maxsize=1024)
def is_pure_module(module: str) -> bool:
    """Return whether the globals of `module` are constants and caches, which need no guard.

    Its calls of C functions are still checked. Any other module, even of the standard library,
    is analysed like user code when user code calls it.
    """
    package = module.partition(".")[0]
    if package == "einops" or package.startswith("namedtuple_"):
        return True
    return package in _PURE_PACKAGES and is_library_module(module)


def is_analyzed_as_user_code(module: str) -> bool:
    """Return whether an anygrad module reads state from any object, as user code does."""
    return module.startswith(_USER_CODE_MODULES)


def holds_device_handles(module: str) -> bool:
    """Return whether a module's objects hold communicators or streams, which the graph covers."""
    return module.startswith(("anygrad.distributed", "anygrad.backend", "anygrad_"))


def get_module_name(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__"))
