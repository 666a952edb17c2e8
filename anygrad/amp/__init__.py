"""Automatic mixed precision: autocast and loss scaling."""

from functools import partial

from anygrad import cuda
from anygrad.amp.autocast_mode import autocast, is_autocast_available
from anygrad.amp.grad_scaler import GradScaler
from anygrad.backend import DType
from anygrad.ops.module_aliases import register_module_alias

__all__ = ["autocast", "is_autocast_available", "GradScaler"]


def _make_cuda_autocast(
    enabled: bool = True, dtype: DType | None = None, cache_enabled: bool = True
) -> autocast:
    """Return `autocast("cuda", dtype, enabled)`. `cache_enabled` is ignored."""
    return autocast("cuda", dtype, enabled)


# `cuda.amp` is PyTorch's legacy path.
vars(cuda)["amp"] = register_module_alias(
    "cuda.amp", autocast=_make_cuda_autocast, GradScaler=partial(GradScaler, "cuda")
)
