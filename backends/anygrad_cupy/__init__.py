"""The NVIDIA GPU backend: CuPy in eager mode, and one CUDA graph per compiled step."""

import os
from typing import Any


def __getattr__(name: str) -> Any:
    # Import lazily, so that `codegen` is importable without CuPy.
    if name != "CupyBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # CuPy compiles a kernel for each new op. Precompiled headers halve the compile time.
    os.environ.setdefault("CUPY_NVRTC_USE_PCH", "1")
    try:
        from anygrad_cupy.backend import CupyBackend
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error}. The cupy backend requires an NVIDIA GPU and CuPy; "
            "install 'cupy-cuda13x[ctk]' "
            "(or 'cupy-cuda12x[ctk]') and cuda-bindings, or use the numpy backend"
        ) from error
    return CupyBackend
