"""The linear algebra primitives: the array API's solvers, and the matrix exponential."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from anygrad.backend.base import Backend
    from anygrad.backend.namespace import Array, Namespace

_TAYLOR_DEGREE = 18  # 1 / 19! is below the precision of float64.


def call_solver(backend: Backend, name: str, *matrices: Array, **options: Any) -> tuple[Array, ...]:
    """Return a success flag for each matrix, followed by the results of `linalg.<name>`.

    The batch axes of `matrices` are broadcast. If any factorization fails, every flag is false and
    the results are those of an identity matrix. It does not raise, so that a compiled step can
    report the failure through a bounds check.
    """
    xp, batch_shape = backend.xp, np.broadcast_shapes(*(x.shape[:-2] for x in matrices))
    first, *others = (xp.broadcast_to(x, (*batch_shape, *x.shape[-2:])) for x in matrices)
    try:
        returned, is_solved = backend.call_linalg(name, first, *others, **options), True
    except np.linalg.LinAlgError:
        identity = xp.broadcast_to(xp.eye(*first.shape[-2:], dtype=first.dtype), first.shape)
        returned, is_solved = backend.call_linalg(name, identity, *others, **options), False
    results = returned if isinstance(returned, tuple) else (returned,)
    return xp.full(batch_shape, is_solved, dtype=xp.bool), *map(xp.copy, results)


def compute_matrix_exp(xp: Namespace, x: Array) -> Array:
    """Sum the Taylor series of `x / 2**s`, whose norm is at most 1, and square it `s` times."""
    if not x.size:
        return xp.copy(x)
    row_sums = xp.sum(xp.where(xp.isfinite(x), xp.abs(x), 0.0), axis=-1, keepdims=True)
    norms = xp.clip(xp.max(row_sums, axis=-2, keepdims=True), 1.0, 2.0**1023)
    squaring_counts = xp.ceil(xp.log2(norms))
    scaled = x / 2.0**squaring_counts
    result = identity = xp.eye(x.shape[-1], dtype=x.dtype)
    for degree in range(_TAYLOR_DEGREE, 0, -1):
        result = identity + scaled @ result / degree
    for index in range(int(xp.max(squaring_counts))):
        result = xp.where(squaring_counts > index, result @ result, result)
    return result
