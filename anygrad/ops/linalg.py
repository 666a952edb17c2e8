"""Matrix functions composed from matmuls and factorizations."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from anygrad.backend import Array, DType, Namespace
from anygrad.core.errors import ShapeError
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor
from anygrad.ops import blas, reductions
from anygrad.ops.convert import (
    Operand,
    attach_surrogate_grad,
    cast_tensor,
    convert_operand,
    convert_operands,
)
from anygrad.ops.creation import Sizes
from anygrad.ops.linalg_solvers import (
    det,
    eigh,
    inv,
    is_above_rank_tolerance,
    make_identity_like,
    pinv,
    slogdet,
    solve,
    svd,
    symmetrize_triangle,
    wrap_matrix_function,
)
from anygrad.ops.manipulation import atleast_1d
from anygrad.ops.reductions import require_float_tensor
from anygrad.ops.shape import cat, normalize_dims

__all__ = [
    "inverse", "pinverse", "det", "slogdet", "logdet", "matrix_power", "matrix_exp",
    "cholesky_solve", "cholesky_inverse",
]  # fmt: skip

inverse = inv


def pinverse(input: Operand, rcond: float = 1e-15) -> Tensor:
    """Return the Moore-Penrose pseudoinverse.

    Args:
        input: A matrix or a batch of matrices.
        rcond: The cutoff for singular values, relative to the largest.

    Returns:
        A tensor with the shape of `input.mT`.
    """
    return pinv(input, rtol=rcond)


def logdet(input: Operand) -> Tensor:
    """Return the natural logarithm of the determinant.

    Args:
        input: A matrix or a batch of matrices.

    Returns:
        One value for each matrix; NaN for a negative determinant.

    Raises:
        ShapeError: If the matrices are not square.
    """
    sign, log_abs_det = slogdet(input)
    return log_abs_det.masked_fill(sign < 0, math.nan)


def svdvals(A: Operand) -> Tensor:
    """Return the singular values.

    Args:
        A: A matrix or a batch of matrices.

    Returns:
        A tensor of shape `(..., min(m, n))`, in descending order.
    """
    return svd(A, full_matrices=False).S


def eigvalsh(A: Operand, UPLO: str = "L") -> Tensor:
    """Return the eigenvalues of a symmetric matrix.

    Args:
        A: A matrix or a batch of matrices.
        UPLO: `"L"` to read the lower triangle, or `"U"` to read the upper.

    Returns:
        A tensor of shape `(..., n)`, in ascending order.

    Raises:
        ShapeError: If the matrices are not square.
    """
    return eigh(A, UPLO).eigenvalues


def matrix_rank(
    A: Operand, *, atol: Operand = None, rtol: Operand = None, hermitian: bool = False
) -> Tensor:
    """Return the number of singular values above both tolerances.

    Args:
        A: A matrix or a batch of matrices.
        atol: The absolute tolerance; 0 by default.
        rtol: The tolerance relative to the largest singular value; by default `eps * max(m, n)`, or
            0 if `atol` is positive.
        hermitian: Whether to treat `A` as symmetric and read only its lower triangle.

    Returns:
        One int64 value for each matrix.
    """
    x = convert_operand(A).detach()
    return is_above_rank_tolerance(
        x, svdvals(symmetrize_triangle(x) if hermitian else x), atol, rtol
    ).sum(-1)


def matrix_power(input: Operand, n: int) -> Tensor:
    """Raise a square matrix to an integer power.

    Args:
        input: A matrix or a batch of matrices.
        n: The exponent; a negative value inverts the matrix.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ShapeError: If the matrices are not square.
        LinAlgError: If `n` is negative and a matrix is singular.
    """
    x = convert_operand(input)
    if x.ndim < 2 or x.size(-1) != x.size(-2):
        raise ShapeError(f"matrix_power requires square matrices, got shape {x._shape}")
    if n < 0:
        return matrix_power(inv(x), -n)
    if n < 2:
        return x.clone() if n else x.masked_fill(True, 0) + make_identity_like(x)
    power = matrix_power(x @ x, n // 2)
    return power @ x if n % 2 else power


def _compute_matrix_exp_vjp(xp: Namespace, grad: Array, x: Array) -> Array:
    """Return the upper right block of the exponential of `[[x.mT, grad], [0, x.mT]]`."""
    # That block is linear in `grad`. A large `grad` would add squarings, which lose precision.
    scale = xp.sum(xp.abs(grad), axis=(-2, -1), keepdims=True) + 1.0
    rows = [(x.mT, grad / scale), (xp.zeros_like(x), x.mT)]
    exponential = xp.matrix_exp(xp.concat([xp.concat(row, axis=-1) for row in rows], axis=-2))
    key = [slice(0, size, 1) for size in x.shape[:-1]]
    return xp.get_slice(exponential, (*key, slice(x.shape[-1], 2 * x.shape[-1], 1))) * scale


_matrix_exp = Op("matrix_exp", lambda xp, x: xp.matrix_exp(x), _compute_matrix_exp_vjp)


@wrap_matrix_function(square=True)
def matrix_exp(A: Tensor) -> Tensor:
    """Return the matrix exponential, computed by a Taylor series with scaling and squaring.

    Args:
        A: A matrix or a batch of matrices.

    Returns:
        A tensor with the shape of `A`.

    Raises:
        ShapeError: If the matrices are not square.
    """
    return _matrix_exp(A)


def multi_dot(tensors: Sequence[Operand]) -> Tensor:
    """Multiply matrices from left to right.

    Args:
        tensors: The matrices; the first and the last may be vectors.

    Returns:
        The matrix product.

    Raises:
        ValueError: If there are fewer than two tensors.
    """
    if len(tensors) < 2:
        raise ValueError(f"multi_dot requires at least two tensors, got {len(tensors)}")
    return functools.reduce(blas.matmul, convert_operands(*tensors))


def _solve_matrix_rhs(a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    if b.ndim < 2:
        raise ShapeError(
            f"the right-hand side must be a matrix, got shape {b._shape}; use .unsqueeze(-1)"
        )
    # The leading dimensions prevent `solve` from treating `b` as a batch of vectors.
    return solve(a, b.reshape((1,) * (a.ndim - b.ndim) + b._shape), left=left)


def solve_triangular(
    A: Operand, B: Operand, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """Solve `A @ X = B` for a triangular `A`.

    Args:
        A: A matrix or a batch of matrices.
        B: The right-hand side.
        upper: Whether to read the upper triangle of `A` instead of the lower.
        left: If False, solve `X @ A = B`.
        unitriangular: Whether to treat the diagonal of `A` as ones.

    Returns:
        The solution `X`.

    Raises:
        ShapeError: If `B` is not a matrix that matches `A`.
        LinAlgError: If `A` is singular.
    """
    a, b = convert_operands(A, B)
    triangle = a.triu(int(unitriangular)) if upper else a.tril(-int(unitriangular))
    return _solve_matrix_rhs(
        triangle + make_identity_like(a) if unitriangular else triangle, b, left
    )


def cholesky_solve(input: Operand, input2: Operand, upper: bool = False) -> Tensor:
    """Solve `A @ X = input`, given the Cholesky factor of `A`.

    Args:
        input: The right-hand side.
        input2: The Cholesky factor of `A`.
        upper: Whether the Cholesky factor is upper triangular.

    Returns:
        The solution `X`.

    Raises:
        ShapeError: If `input` is not a matrix that matches `input2`.
    """
    b, lower = convert_operands(input, input2)
    lower = lower.mT if upper else lower
    # As in PyTorch, both triangles receive a gradient.
    factor = attach_surrogate_grad(lower, lower.tril()).double()
    return cast_tensor(_solve_matrix_rhs(factor @ factor.mT, b), lower.dtype)


def cholesky_inverse(input: Operand, upper: bool = False) -> Tensor:
    """Invert a positive definite matrix, given its Cholesky factor.

    Args:
        input: The Cholesky factor.
        upper: Whether the Cholesky factor is upper triangular.

    Returns:
        A tensor with the shape of `input`.
    """
    x = convert_operand(input)
    return cholesky_solve(make_identity_like(x), x, upper)


class LstsqResult(NamedTuple):
    """The result of `lstsq`.

    Attributes:
        solution: The least-squares solution.
        residuals: The squared residual norm of each column, or an empty tensor.
        rank: The rank of `A`, or an empty tensor.
        singular_values: The singular values of `A`, or an empty tensor.
    """

    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def lstsq(
    A: Operand, B: Operand, rcond: float | None = None, *, driver: str | None = None
) -> LstsqResult:
    """Return the minimum-norm `X` that minimizes `norm(A @ X - B)`.

    Args:
        A: A matrix or a batch of matrices.
        B: The right-hand side.
        rcond: The cutoff for singular values, relative to the largest.
        driver: None, `"gels"`, `"gelsy"`, `"gelsd"` or `"gelss"`. It only determines which optional
            results are empty.

    Returns:
        A named tuple `(solution, residuals, rank, singular_values)`.

    Raises:
        ValueError: If `driver` is unknown.
    """
    if driver not in (None, "gels", "gelsy", "gelsd", "gelss"):
        raise ValueError(f"driver must be 'gels', 'gelsy', 'gelsd' or 'gelss', got {driver!r}")
    a, b = convert_operands(A, B)
    is_vector = b.ndim == 1 or b._shape == a._shape[:-1]
    b = b.unsqueeze(-1) if is_vector else b
    solution, empty = pinv(a, rtol=rcond) @ b, a.new_zeros(0)
    rank = matrix_rank(a, rtol=rcond)
    has_residuals = driver not in (None, "gelsy") and a.size(-2) > a.size(-1)
    return LstsqResult(
        solution.squeeze(-1) if is_vector else solution,
        (a @ solution - b).square().sum(-2) if has_residuals else empty,
        empty.long() if driver == "gels" else rank,
        svdvals(a.detach()) if driver in ("gelsd", "gelss") else empty,
    )


def vector_norm(
    x: Operand,
    ord: float = 2,
    dim: Sizes | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """Return the vector norm of order `ord`.

    Args:
        x: The input tensor.
        ord: The order of the norm.
        dim: The dimension or dimensions to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        dtype: The dtype to cast the input to first, if any.

    Returns:
        The norms, with `dim` reduced.

    Raises:
        TypeError: If the input is not floating point.
    """
    return reductions.norm(x, ord, dim, keepdim, dtype=dtype)


def matrix_norm(
    A: Operand,
    ord: float | str = "fro",
    dim: Sizes = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """Return a matrix norm, by default the Frobenius norm.

    Args:
        A: A matrix or a batch of matrices.
        ord: `"fro"`, `"nuc"`, ±1, ±2 or ±inf.
        dim: The row and column dimensions.
        keepdim: Whether to keep each reduced dimension with size 1.
        dtype: The dtype to cast the input to first, if any.

    Returns:
        The norms, with `dim` reduced.

    Raises:
        ShapeError: If `dim` does not specify two dimensions.
        ValueError: If `ord` is unknown.
    """
    x = require_float_tensor("matrix_norm", A, dtype)
    if len(axes := normalize_dims(dim, x.ndim)) != 2:
        raise ShapeError(
            f"matrix_norm requires dim to specify two dimensions of shape {x._shape}, got dim={dim}"
        )
    if ord == "fro":
        return vector_norm(x, 2, axes, keepdim)
    matrices = x.movedim(axes, (-2, -1))
    if ord in ("nuc", 2, -2):
        magnitudes = svdvals(matrices)
    elif ord in (1, -1, math.inf, -math.inf):
        magnitudes = matrices.abs().sum(-2 if ord in (1, -1) else -1)
    else:
        raise ValueError(f"ord must be 'fro', 'nuc', ±1, ±2 or ±inf for a matrix norm, got {ord!r}")
    if isinstance(ord, str) or (ord > 0 and not magnitudes.size(-1)):
        result = magnitudes.sum(-1)
    else:
        result = magnitudes.amax(-1) if ord > 0 else magnitudes.amin(-1)
    return result[..., None, None].movedim((-2, -1), axes) if keepdim else result


def norm(
    A: Operand,
    ord: float | str | None = None,
    dim: Sizes | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """Return `vector_norm` over one dimension, or `matrix_norm` over two.

    Args:
        A: The input tensor.
        ord: The order of the norm; None gives the Euclidean norm over any number of dimensions.
        dim: The dimension or dimensions to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        dtype: The dtype to cast the input to first, if any.

    Returns:
        The norms, with `dim` reduced.

    Raises:
        ShapeError: If `ord` is given and `dim` has an invalid number of dimensions for it.
    """
    x = convert_operand(A)
    axes = range(x.ndim) if dim is None else normalize_dims(dim, x.ndim)
    if ord is None or (len(axes) == 1 and not isinstance(ord, str)):
        return reductions.norm(x, ord, dim, keepdim, dtype=dtype)
    return matrix_norm(x, ord, axes, keepdim, dtype=dtype)


def cond(A: Operand, p: float | str | None = None) -> Tensor:
    """Return the condition number.

    Args:
        A: A matrix or a batch of matrices.
        p: The order of the matrix norm; 2 by default.

    Returns:
        One value for each matrix.
    """
    if p is None or p in (2, -2):
        values = svdvals(A)
        if not values.size(-1):
            return values.sum(-1)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    x = convert_operand(A)
    is_singular = slogdet(x.detach()).sign == 0
    invertible = make_identity_like(x).where(is_singular[..., None, None], x)
    return (matrix_norm(x, p) * matrix_norm(inv(invertible), p)).masked_fill(is_singular, math.inf)


def cross(input: Operand, other: Operand, *, dim: int = -1) -> Tensor:
    """Return the cross product of the 3-vectors along `dim`.

    Args:
        input: The first operand.
        other: The second operand.
        dim: The dimension to operate along.

    Returns:
        A tensor with the broadcast shape.

    Raises:
        ShapeError: If the ranks differ, or `dim` does not have size 3 in both operands.
    """
    return blas.cross(input, other, dim)


def vecdot(x: Operand, y: Operand, *, dim: int = -1) -> Tensor:
    """Return the dot products of the vectors along `dim`.

    Args:
        x: The first operand.
        y: The second operand.
        dim: The dimension to operate along.

    Returns:
        A tensor with the broadcast shape, without `dim`.
    """
    return Tensor.mul(x, y).sum(dim)


def diagonal(A: Operand, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Return a diagonal of each matrix in `A`, as the last dimension.

    Args:
        A: A matrix or a batch of matrices.
        offset: The diagonal offset; positive is above the main diagonal.
        dim1: The row dimension.
        dim2: The column dimension.

    Returns:
        A view if `dim1` and `dim2` are adjacent in memory, and otherwise a read-only copy.
    """
    return convert_operand(A).diagonal(offset, dim1, dim2)


def vander(x: Operand, N: int | None = None) -> Tensor:
    """Return the Vandermonde matrix, with the powers 0 to `N - 1` of each element.

    Args:
        x: The input tensor.
        N: The number of columns; `x.shape[-1]` by default.

    Returns:
        A tensor of shape `(*x.shape, N)`.
    """
    column = atleast_1d(x).unsqueeze(-1)
    count = column.size(-2) if N is None else N
    factors = cat([column.new_ones(column._shape), column.expand(*column._shape[:-1], count)], -1)
    return factors[..., :count].cumprod(-1)
