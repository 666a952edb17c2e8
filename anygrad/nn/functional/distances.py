"""Distances and similarities between vectors."""

from __future__ import annotations

import numpy as np

from anygrad import ops
from anygrad.backend.dtypes import Kind
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.nn.functional.normalization import normalize
from anygrad.ops.convert import Operand, convert_operand, promote_to_tensors
from anygrad.ops.indexing import take

__all__ = ["cosine_similarity", "pairwise_distance", "pdist"]


def cosine_similarity(x1: Operand, x2: Operand, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Compute the cosine of the angle between vectors along `dim`.

    Args:
        x1: The first vectors.
        x2: The second vectors, which broadcast against `x1`.
        dim: The vector dimension.
        eps: The lower bound of each norm.

    Returns:
        The similarities, with `dim` removed.
    """
    a, b = ops.broadcast_tensors(
        *promote_to_tensors("cosine_similarity", x1, x2, min_kind=Kind.FLOAT)
    )
    return (normalize(a, 2, dim, eps) * normalize(b, 2, dim, eps)).sum(dim)


def pairwise_distance(
    x1: Operand, x2: Operand, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """Compute the `p`-norm of `x1 - x2 + eps` along the last dimension.

    Args:
        x1: The first vectors.
        x2: The second vectors, which broadcast against `x1`.
        p: The order of the norm.
        eps: The offset added to the difference.
        keepdim: Whether to keep the last dimension with size 1.

    Returns:
        The distances.
    """
    return (ops.sub(x1, x2) + eps).norm(p, -1, keepdim)


def pdist(input: Operand, p: float = 2.0) -> Tensor:
    """Compute the distance between rows `i` and `j` for all `i < j`.

    Args:
        input: Shape `(N, M)`.
        p: The order of the norm.

    Returns:
        A vector of `N * (N - 1) / 2` distances, ordered by `(i, j)`.

    Raises:
        ShapeError: If `input` is not 2-D, or `p` is negative.
    """
    x = convert_operand(input)
    if x.ndim != 2 or p < 0:
        raise ShapeError(f"pdist needs a matrix and p >= 0, got shape {x._shape} and p={p}")
    first_rows, second_rows = (
        take(x, convert_operand(row_indices, x), axis=0)
        for row_indices in np.triu_indices(len(x), 1)
    )
    return (first_rows - second_rows).norm(p, 1)
