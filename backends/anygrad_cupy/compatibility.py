"""Rejects CuPy and CUDA versions that import successfully but later fail or run slowly."""

from __future__ import annotations

from anygrad.backend.base import IncompatibleBackendError

# CuPy 14.0 has no int64 `add.at`, and its pool iterates over all blocks in `used_bytes`.
MIN_CUPY_VERSION = 14, 1
_MIN_CAPABILITY_FOR_CUDA_13 = 7, 5


def check_installation(
    cupy_version: tuple[int, ...], nvrtc_major: int, capability: tuple[int, int]
) -> None:
    """Raise `IncompatibleBackendError` unless the versions support compute `capability`."""
    if cupy_version < MIN_CUPY_VERSION:
        raise IncompatibleBackendError(
            "the cupy backend requires CuPy {}.{} or later, but {}.{} is installed; upgrade "
            "cupy-cuda12x or cupy-cuda13x".format(*MIN_CUPY_VERSION, *cupy_version)
        )
    if nvrtc_major >= 13 and capability < _MIN_CAPABILITY_FOR_CUDA_13:
        raise IncompatibleBackendError(
            f"CUDA {nvrtc_major} cannot compile for this GPU's compute capability, "
            f"{capability[0]}.{capability[1]}; uninstall cupy-cuda{nvrtc_major}x and install the "
            "cuda12 extra instead, or use the numpy backend"
        )
