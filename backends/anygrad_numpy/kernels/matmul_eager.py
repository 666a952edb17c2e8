"""Routes large eager matmuls to the `matmul` kernels.

BLAS's threads spin after each call, and would compete with the workers that run the other kernels.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from anygrad.backend import Array, Shape
from anygrad.backend.extern import ExternOp
from anygrad.core.context import disable_tracing
from anygrad_numpy.kernels import eager

MIN_MAC_COUNT = 460_000
"""OpenBLAS uses one thread for fewer multiply-adds, and has less overhead for each call."""

_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


def try_matmul(*operands: Array) -> Array | None:
    """Return `lhs @ rhs` or `lhs @ rhs + bias`, or None if no kernel supports the operands."""
    op = _make_op(*[(x.shape, x.dtype) for x in operands])
    if op is None or not eager.supports_extern(op, operands):
        return None
    return eager.run_extern(op, operands)[0]


@lru_cache(4096)
def _make_op(*operands: tuple[Shape, np.dtype[np.generic]]) -> ExternOp | None:
    """Return the op, or None for vectors, mixed dtypes and shapes that NumPy must reject."""
    (lhs, dtype), (rhs, _), *bias = operands
    if dtype not in _DTYPES or any(other != dtype for _, other in operands):
        return None
    if min(len(lhs), len(rhs)) < 2 or lhs[-1] != rhs[-2] or (bias and bias[0][0] != rhs[-1:]):
        return None
    try:
        with disable_tracing():
            batch_shape = np.broadcast_shapes(lhs[:-2], rhs[:-2])
    except ValueError:
        return None
    return ExternOp("matmul", (), ((*batch_shape, lhs[-2], rhs[-1]),))
