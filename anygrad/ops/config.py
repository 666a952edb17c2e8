"""Process-wide settings and queries, under PyTorch's names."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from types import SimpleNamespace
from typing import Any, overload

from anygrad.backend import Device, DeviceLike, resolve_backend, set_backend
from anygrad.backend.config import settings
from anygrad.core.autocast_state import notify_config_change
from anygrad.core.context import abort_trace
from anygrad.core.grad_mode import F, enable_grad, is_grad_enabled, no_grad
from anygrad.ops.module_aliases import register_module_alias

__all__ = [
    "inference_mode", "set_float32_matmul_precision", "accelerator",
    "set_default_device", "get_default_device", "set_num_threads", "get_num_threads",
    "get_float32_matmul_precision",
    "use_deterministic_algorithms", "are_deterministic_algorithms_enabled",
]  # fmt: skip


@overload
def inference_mode(mode: bool = True) -> no_grad | enable_grad: ...
@overload
def inference_mode(mode: F) -> F: ...
def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    """Disable gradient recording, as a context manager or a decorator.

    This is equivalent to `no_grad`: tensors created inside have no further restrictions.

    Args:
        mode: Whether to disable recording, or the function to decorate.

    Returns:
        The context manager, or the decorated function.
    """
    if callable(mode):
        return no_grad()(mode)
    return enable_grad() if not mode and is_grad_enabled() else no_grad()


def set_default_device(device: DeviceLike) -> None:
    """Select the default backend by its device, like `set_backend`.

    Args:
        device: The device for new tensors; None selects the CPU.
    """
    set_backend(str(resolve_backend("cpu" if device is None else device).device))


def get_default_device() -> Device:
    """Return the default device.

    Returns:
        The device on which new tensors are created.
    """
    return resolve_backend(None).device


def _update_setting(name: str, value: object) -> None:
    setattr(settings, name, value)
    notify_config_change()
    abort_trace("changes a process-wide setting")


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Make GPU results reproducible between runs.

    Args:
        mode: Whether to use deterministic algorithms.
        warn_only: Ignored, because every op has a deterministic implementation.
    """
    _update_setting("is_deterministic", bool(mode))


def are_deterministic_algorithms_enabled() -> bool:
    """Return whether deterministic algorithms are enabled.

    Returns:
        The mode set by `use_deterministic_algorithms`.
    """
    return settings.is_deterministic


def get_float32_matmul_precision() -> str:
    """Return the precision of float32 matmuls.

    Returns:
        `"highest"`, `"high"` or `"medium"`.
    """
    return settings.matmul_precision


def set_float32_matmul_precision(precision: str) -> None:
    """Set the precision of float32 matmuls on a GPU.

    Args:
        precision: `"highest"` for full precision; `"high"` or `"medium"` allows rounding the
            operands to TF32 (11 significant bits).

    Raises:
        ValueError: If `precision` is unknown.
    """
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"precision must be 'highest', 'high' or 'medium', got {precision!r}")
    _update_setting("matmul_precision", precision)


class _MatmulFlags:
    @property
    def allow_tf32(self) -> bool:
        return settings.is_tf32_allowed

    @allow_tf32.setter
    def allow_tf32(self, is_allowed: bool) -> None:
        set_float32_matmul_precision("high" if is_allowed else "highest")


def set_num_threads(num: int) -> None:
    """Set the thread count of compiled functions. Eager matmuls follow `OMP_NUM_THREADS`.

    Args:
        num: The number of threads.

    Raises:
        ValueError: If `num` is not a positive integer.
    """
    if not isinstance(num, Integral) or num < 1:
        raise ValueError(f"num must be a positive integer thread count, got {num!r}")
    _update_setting("thread_count", int(num))


def get_num_threads() -> int:
    """Return the thread count of compiled functions.

    Returns:
        The number of threads.
    """
    return settings.thread_count


def _get_current_accelerator(check_available: bool = False) -> Device | None:
    """Return the accelerator device.

    Args:
        check_available: Ignored; availability is always checked.

    Returns:
        The CUDA device, or None if none is available.
    """
    return Device("cuda") if resolve_backend("auto").device.type == "cuda" else None


def _is_accelerator_available() -> bool:
    """Return whether a CUDA device is available."""
    return _get_current_accelerator() is not None


def _is_backend_supported() -> bool:
    """Return False: anygrad does not use this PyTorch backend."""
    return False


accelerator = SimpleNamespace(
    current_accelerator=_get_current_accelerator,
    is_available=_is_accelerator_available,
)

# These flags exist for PyTorch compatibility and have no effect: neither cuDNN nor Metal is used.
backends = register_module_alias(
    "backends",
    register_module_alias(
        "backends.cudnn",
        is_available=_is_backend_supported,
        enabled=False,
        benchmark=False,
        deterministic=False,
        allow_tf32=False,
    ),
    register_module_alias("backends.cuda", matmul=_MatmulFlags()),
    register_module_alias(
        "backends.mps", is_available=_is_backend_supported, is_built=_is_backend_supported
    ),
)
