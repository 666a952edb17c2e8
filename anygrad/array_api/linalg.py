"""The array API's `linalg` extension."""

from __future__ import annotations

from anygrad.array_api.promotion import add_promotion, matmul, promote_pair, tensordot, vecdot
from anygrad.backend import DType
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.ops import blas, linalg, linalg_solvers
from anygrad.ops.array_api import Axes, matrix_transpose
from anygrad.ops.linalg import diagonal, eigvalsh, matrix_power, matrix_rank, svdvals
from anygrad.ops.linalg_solvers import cholesky, det, eigh, inv, pinv, qr, slogdet, svd
from anygrad.ops.shape import broadcast_tensors

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "matmul", "matrix_norm",
    "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr", "slogdet", "solve",
    "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip

outer = add_promotion(blas.outer)


def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """Return the cross product of 3-element vectors, with broadcasting.

    Args:
        x1: The left operand.
        x2: The right operand.
        axis: The axis that holds the vectors.

    Raises:
        ValueError: If an operand's size on `axis` is not 3.
    """
    if x1.size(axis) != 3 or x2.size(axis) != 3:
        raise ShapeError(f"cross requires size 3 on axis {axis}, got {x1._shape} and {x2._shape}")
    vectors = broadcast_tensors(*(x.movedim(axis, -1) for x in promote_pair(x1, x2)))
    return linalg.cross(*vectors).movedim(-1, axis)


def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """Return the norm of each matrix.

    Args:
        x: A tensor of shape `(..., M, N)`.
        keepdims: Whether to keep the two reduced axes with size 1.
        ord: The order: `"fro"`, `"nuc"`, or 1, 2 or infinity with either sign.
    """
    return linalg.matrix_norm(x, ord, keepdim=keepdims)


def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the solution of `x1 @ result == x2`.

    Args:
        x1: The coefficients, of shape `(..., M, M)`.
        x2: A vector `(M,)` or matrices `(..., M, K)`. Unlike in PyTorch, never a batch of vectors.

    Raises:
        LinAlgError: If `x1` is singular.
    """
    if 1 < x2.ndim == x1.ndim - 1:
        x2 = x2[None]
    return linalg_solvers.solve(*promote_pair(x1, x2))


def trace(x: Tensor, /, *, offset: int = 0, dtype: DType | None = None) -> Tensor:
    """Return the sum along a diagonal of each matrix.

    Args:
        x: A tensor of shape `(..., M, N)`.
        offset: The diagonal's offset. Positive values are above the main diagonal.
        dtype: The result's dtype, or None for that of `sum`.
    """
    return diagonal(x, offset=offset).sum(-1, dtype=dtype)


def vector_norm(
    x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """Return the vector norm over `axis`.

    Args:
        x: The input tensor.
        axis: The axis or axes to reduce, or None for all.
        keepdims: Whether to keep the reduced axes with size 1.
        ord: The order of the norm.
    """
    return linalg.vector_norm(x, ord, axis, keepdims)
