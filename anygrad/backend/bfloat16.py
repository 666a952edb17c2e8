"""bfloat16, which NumPy and CuPy both take from the optional package ml_dtypes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from anygrad.backend.namespace import Array, Namespace


@cache
def import_ml_dtypes() -> ModuleType:
    """Import and return ml_dtypes, which registers the dtype name "bfloat16" with NumPy."""
    try:
        import ml_dtypes
    except ImportError as error:
        raise TypeError(
            "bfloat16 requires the package ml_dtypes, 0.7 or later; install it"
        ) from error
    # Before 0.7, a Python float upcast bfloat16. CuPy also uses NumPy's promotion rules.
    if (np.ones(1, ml_dtypes.bfloat16) * 0.1).dtype != ml_dtypes.bfloat16:
        raise TypeError(
            f"bfloat16 requires ml_dtypes 0.7 or later, got {ml_dtypes.__version__}; upgrade it"
        )
    return ml_dtypes


def install_float32_accumulation(xp: Namespace, *names: str) -> None:
    """Make the functions `names` accumulate bfloat16 in float32; in bfloat16, 256 + 1 == 256."""

    def wrap_function(function: Callable[..., Array]) -> Callable[..., Array]:
        def call_in_float32(x: Array, *args: Any, **options: Any) -> Array:
            if x.dtype != bfloat16:
                return function(x, *args, **options)
            float32_args = [y for y in args if getattr(y, "dtype", None) == xp.float32]
            result = function(xp.astype(x, xp.float32), *args, **options)
            return result if float32_args else xp.astype(result, bfloat16)

        return call_in_float32

    bfloat16 = np.dtype(import_ml_dtypes().bfloat16)
    vars(xp).update({name: wrap_function(getattr(xp, name)) for name in names})
