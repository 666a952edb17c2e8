"""Inverses, determinants and factorizations, computed in float64 by the backend's solvers.

The solvers return values only, and an op then attaches the gradient. Several factors pass through
that op packed into one matrix, because its VJP rule requires all of them.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from anygrad.backend import Array, Namespace, dtypes
from anygrad.core.context import context
from anygrad.core.errors import ShapeError
from anygrad.core.op import Op
from anygrad.core.storage import make_storage
from anygrad.core.tensor import Tensor, wrap_storage
from anygrad.ops.convert import Operand, attach_surrogate_grad, cast_tensor, convert_operand
from anygrad.ops.creation import eye
from anygrad.ops.indexing import check_condition
from anygrad.ops.reductions import require_float_tensor
from anygrad.ops.shape import cat

P = ParamSpec("P")
R = TypeVar("R")

_FAILURE_MESSAGES = {
    "inv": "singular matrix",
    "solve": "singular matrix",
    "cholesky": "matrix is not positive definite",
    "eigh": "eigenvalues did not converge",
    "svd": "svd did not converge",
}


class LinAlgError(RuntimeError):
    """Raised if a matrix is singular, is not positive definite, or cannot be factorized."""


class SlogdetResult(NamedTuple):
    """The result of `slogdet`.

    Attributes:
        sign: The sign of the determinant: -1, 0 or 1.
        logabsdet: The natural logarithm of its absolute value.
    """

    sign: Tensor
    logabsdet: Tensor


class EighResult(NamedTuple):
    """The result of `eigh`.

    Attributes:
        eigenvalues: The eigenvalues, in ascending order.
        eigenvectors: The corresponding eigenvectors, as columns.
    """

    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    """The result of `svd`.

    Attributes:
        U: The left singular vectors, as columns.
        S: The singular values, in descending order.
        Vh: The right singular vectors, as rows.
    """

    U: Tensor
    S: Tensor
    Vh: Tensor


class QRResult(NamedTuple):
    """The result of `qr`: `Q` has orthonormal columns, and `R` is upper triangular."""

    Q: Tensor
    R: Tensor


def _call_solver(name: str, *tensors: Tensor, **options: Any) -> list[Tensor]:
    """Call the array API's `linalg.<name>` and return its outputs, without a gradient."""
    backend, tracer = tensors[0].backend, context.tracer
    xp = backend.xp if tracer is None else tracer.get_namespace(backend)
    arrays = backend.call(xp.call_solver, name, *(x._read_array() for x in tensors), **options)
    is_solved, *results = (wrap_storage(make_storage(backend, array)) for array in arrays)
    check_condition(is_solved, LinAlgError(f"{name}: {_FAILURE_MESSAGES.get(name, 'failed')}"))
    return results


def wrap_matrix_function(
    *, square: bool
) -> Callable[[Callable[Concatenate[Tensor, P], R]], Callable[Concatenate[Operand, P], R]]:
    """Return a decorator that validates `A`, casts it to float64, and casts the results back."""

    def decorate_function(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call_in_float64(A: Operand, *args: Any, **options: Any) -> Any:
            x, name = require_float_tensor(function.__name__, A), function.__name__
            if x.ndim < 2 or (square and x.size(-1) != x.size(-2)):
                expected = "square matrices" if square else "matrices"
                raise ShapeError(
                    f"{name} requires one or a batch of {expected}, got shape {x._shape}"
                )

            def restore_dtype(y: Tensor) -> Tensor:
                return cast_tensor(y, x.dtype).contiguous() if y.is_floating_point() else y

            result = function(cast_tensor(x, dtypes.float64), *args, **options)
            if isinstance(result, Tensor):
                return restore_dtype(result)
            return type(result)(*map(restore_dtype, result))

        return call_in_float64

    return decorate_function


def make_identity_like(x: Tensor) -> Tensor:
    """Return the identity matrix with the last size, dtype and device of `x`."""
    return eye(x.size(-1), dtype=x.dtype, device=x.backend)


def _split_row_blocks(xp: Namespace, packed: Array, *sizes: int) -> list[Array]:
    """Split `packed` into blocks whose row counts are `sizes`."""
    full_key = [slice(0, size, 1) for size in packed.shape]
    return [
        xp.get_slice(packed, (*full_key[:-2], slice(start, stop, 1), full_key[-1]))
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))
    ]


def _make_diagonal_offsets(xp: Namespace, n: int) -> Array:
    return xp.arange(n) - xp.reshape(xp.arange(n), (n, 1))


def _divide_by_spectral_gaps(xp: Namespace, x: Array, row: Array) -> Array:
    """Divide `x - x.mT` by the pairwise differences of `row`.

    Repeated values in `row` give a non-finite result only where the numerator is nonzero.
    """
    return xp.chain(
        x - x.mT, xp.where(_make_diagonal_offsets(xp, x.shape[-1]) == 0, 0.0, 1.0 / (row - row.mT))
    )


def _check_solution_finite(name: str, result: Tensor, *inputs: Tensor) -> Tensor:
    """Raise if finite `inputs` gave a non-finite `result`: GPU solvers do not raise if singular."""
    is_valid = result.isfinite().all()
    for x in inputs:
        is_valid = is_valid | ~x.isfinite().all()
    check_condition(is_valid, LinAlgError(f"{name}: singular matrix"))
    return result


_inv = Op(
    "inv",
    lambda xp, x, value: xp.copy(value),
    lambda xp, grad, out: -(out.mT @ grad @ out.mT),
)
_solve = Op(
    "solve",
    lambda xp, a, b, inverse, value: xp.copy(value),
    lambda xp, grad, inverse, out: -(inverse.mT @ grad @ out.mT),
    lambda xp, grad, inverse: inverse.mT @ grad,
)
_log_det = Op(
    "slogdet",
    lambda xp, x, inverse, value: xp.copy(value),
    lambda xp, grad, inverse: xp.chain(xp.reshape(grad, (*grad.shape, 1, 1)), inverse.mT),
)


@wrap_matrix_function(square=True)
def inv(A: Tensor) -> Tensor:
    """Return the inverse of a square matrix.

    Args:
        A: A matrix or a batch of matrices.

    Returns:
        A tensor with the shape of `A`.

    Raises:
        ShapeError: If the matrices are not square.
        LinAlgError: If a matrix is singular.
    """
    return _inv(A, _check_solution_finite("inv", *_call_solver("inv", A), A))


@wrap_matrix_function(square=True)
def solve(A: Tensor, B: Operand, *, left: bool = True) -> Tensor:
    """Solve `A @ X = B` for a square `A`.

    Args:
        A: A matrix or a batch of matrices.
        B: The right-hand side: matrices or vectors.
        left: If False, solve `X @ A = B`.

    Returns:
        The solution `X`.

    Raises:
        ShapeError: If `A` is not square or `B` does not match it.
        LinAlgError: If a matrix is singular.
    """
    b = cast_tensor(convert_operand(B, A), A.dtype)
    if not left:
        return solve(A.mT, b.mT).mT
    if b.ndim == 1 or b._shape == A._shape[:-1]:
        return solve(A, b.unsqueeze(-1).expand(*A._shape[:-2], -1, 1)).squeeze(-1)
    if not b.ndim or b.size(-2) != A.size(-1):
        raise ShapeError(
            f"solve requires B with as many rows as A, got A of shape {A._shape} and B of shape "
            f"{b._shape}"
        )
    value = _check_solution_finite("solve", *_call_solver("solve", A, b), A, b)
    return _solve(A, b, inv(A), value) if A.requires_grad or b.requires_grad else value


@wrap_matrix_function(square=True)
def slogdet(A: Tensor) -> SlogdetResult:
    """Return the sign of the determinant and the logarithm of its absolute value.

    Args:
        A: A matrix or a batch of matrices.

    Returns:
        A named tuple `(sign, logabsdet)`.

    Raises:
        ShapeError: If the matrices are not square.
    """
    sign, log_abs_det = _call_solver("slogdet", A)
    if A.requires_grad:
        is_singular = (sign == 0)[..., None, None]
        inverse = inv(make_identity_like(A).where(is_singular, A)).masked_fill(
            is_singular, math.nan
        )
        log_abs_det = _log_det(A, inverse, log_abs_det)
    return SlogdetResult(sign, log_abs_det)


@wrap_matrix_function(square=True)
def det(A: Tensor) -> Tensor:
    """Return the determinant.

    Args:
        A: A matrix or a batch of matrices.

    Returns:
        One value for each matrix.

    Raises:
        ShapeError: If the matrices are not square.
    """
    sign, log_abs_det = slogdet(A)
    if not A.requires_grad:
        return sign * log_abs_det.exp()
    # A singular matrix has no inverse, so its gradient is computed from the SVD.
    left_vectors, values, right_vectors = svd(A)
    det_from_svd = slogdet((left_vectors @ right_vectors).detach()).sign * values.prod(-1)
    return attach_surrogate_grad(
        det_from_svd.where(sign == 0, sign * log_abs_det.exp()), sign * log_abs_det.exp()
    )


def symmetrize_triangle(x: Tensor, upper: bool = False) -> Tensor:
    """Mirror one triangle of `x` into a symmetric matrix. As in PyTorch, its VJP is symmetric."""
    triangle = (x.mT if upper else x).detach()
    return attach_surrogate_grad((x + x.mT) / 2, triangle.tril() + triangle.tril(-1).mT)


def _compute_cholesky_vjp(xp: Namespace, grad: Array, out: Array) -> Array:
    n = out.shape[-1]
    (factor, inverse) = _split_row_blocks(xp, out, n, n)
    (factor_grad, inverse_grad) = _split_row_blocks(xp, grad, n, n)
    product = factor.mT @ (factor_grad - inverse.mT @ inverse_grad @ inverse.mT)
    offsets = _make_diagonal_offsets(xp, n)
    return (
        inverse.mT @ xp.where(offsets == 0, 0.5 * product, xp.mask(product, offsets < 0)) @ inverse
    )


def _compute_eigh_vjp(xp: Namespace, grad: Array, out: Array) -> Array:
    n = out.shape[-1]
    (values, vectors) = _split_row_blocks(xp, out, 1, n)
    (values_grad, vectors_grad) = _split_row_blocks(xp, grad, 1, n)
    rotation_grad = 0.5 * _divide_by_spectral_gaps(xp, vectors.mT @ vectors_grad, values)
    return (vectors @ rotation_grad + vectors * values_grad) @ vectors.mT


def _compute_svd_vjp(xp: Namespace, grad: Array, out: Array, shape: tuple[int, ...]) -> Array:
    m, n = shape[-2:]
    (u, s, v) = _split_row_blocks(xp, out, m, 1, n)
    (u_grad, s_grad, v_grad) = _split_row_blocks(xp, grad, m, 1, n)
    projected_u_grad, projected_v_grad = u.mT @ u_grad, v.mT @ v_grad
    rotation_grad = _divide_by_spectral_gaps(
        xp, projected_u_grad, s * s
    ) * s + s.mT * _divide_by_spectral_gaps(xp, projected_v_grad, s * s)
    input_grad = (u @ rotation_grad + u * s_grad) @ v.mT
    if m > n:
        return input_grad + xp.chain(u_grad - u @ projected_u_grad, 1.0 / s) @ v.mT
    return (
        input_grad + u @ xp.chain(v_grad - v @ projected_v_grad, 1.0 / s).mT
        if n > m
        else input_grad
    )


def _compute_pinv_vjp(xp: Namespace, grad: Array, x: Array, out: Array) -> Array:
    left, right = grad.mT @ out @ out.mT, out.mT @ out @ grad.mT
    return left - x @ (out @ left) + right - right @ out @ x - out.mT @ grad @ out.mT


_cholesky = Op("cholesky", lambda xp, x, value: xp.copy(value), _compute_cholesky_vjp)
_eigh = Op("eigh", lambda xp, x, value: xp.copy(value), _compute_eigh_vjp)
_svd = Op("svd", lambda xp, x, value: xp.copy(value), _compute_svd_vjp)
_pinv = Op("pinv", lambda xp, x, value: xp.copy(value), _compute_pinv_vjp)


@wrap_matrix_function(square=True)
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """Return the lower triangular `L` with `A = L @ L.mT`, for a positive definite `A`.

    Args:
        A: A matrix or a batch of matrices.
        upper: Whether to read the upper triangle of `A` and return `L.mT`.

    Returns:
        A tensor with the shape of `A`.

    Raises:
        ShapeError: If the matrices are not square.
        LinAlgError: If a matrix is not positive definite.
    """
    x = symmetrize_triangle(A, upper)
    (factor,) = _call_solver("cholesky", x)
    check_condition(
        factor.diagonal(0, -2, -1) > 0, LinAlgError("cholesky: matrix is not positive definite")
    )
    if x.requires_grad:
        factor = _cholesky(x, cat([factor, inv(factor)], -2))[..., : x.size(-1), :]
    return factor.mT if upper else factor


def _get_pivot_signs(vectors: Tensor) -> Tensor:
    """Return the sign of each column's largest-magnitude element, to normalize solver outputs."""
    if not vectors.size(-2):
        return vectors.new_ones(())
    return vectors.gather(-2, vectors.abs().argmax(-2, True)).sign()


@wrap_matrix_function(square=True)
def eigh(A: Tensor, UPLO: str = "L") -> EighResult:
    """Return the eigenvalues and eigenvectors of a symmetric matrix.

    The eigenvalues are ascending. The largest-magnitude element of each eigenvector is positive.

    Args:
        A: A matrix or a batch of matrices.
        UPLO: `"L"` to read the lower triangle, or `"U"` to read the upper.

    Returns:
        A named tuple `(eigenvalues, eigenvectors)`.

    Raises:
        ShapeError: If the matrices are not square.
        ValueError: If `UPLO` is unknown.
    """
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', got {UPLO!r}")
    x = symmetrize_triangle(A, UPLO.upper() == "U")
    values, vectors = _call_solver("eigh", x)
    packed = _eigh(x, cat([values.unsqueeze(-2), vectors * _get_pivot_signs(vectors)], -2))
    return EighResult(packed[..., 0, :], packed[..., 1:, :])


@wrap_matrix_function(square=False)
def svd(A: Tensor, full_matrices: bool = True) -> SVDResult:
    """Return the singular value decomposition `A = U @ diag(S) @ Vh`.

    The largest-magnitude element of each of the first `min(m, n)` left singular vectors is
    positive.

    Args:
        A: A matrix or a batch of matrices.
        full_matrices: Whether `U` and `Vh` are square. The extra vectors have no gradient.

    Returns:
        A named tuple `(U, S, Vh)`.

    Raises:
        ShapeError: If `A` has fewer than 2 dimensions.
    """
    (m, n), k = A._shape[-2:], min(A._shape[-2:])
    left_vectors, values, right_vectors = _call_solver("svd", A, full_matrices=full_matrices)
    signs = _get_pivot_signs(left_vectors[..., :k])
    blocks = left_vectors[..., :k] * signs, values.unsqueeze(-2), right_vectors.mT[..., :k] * signs
    u, s, v = _svd(A, cat(blocks, -2)).split([m, 1, n], -2)
    return SVDResult(
        cat([u, left_vectors[..., k:]], -1),
        s.squeeze(-2),
        cat([v.mT, right_vectors[..., k:, :]], -2),
    )


def is_above_rank_tolerance(x: Tensor, values: Tensor, atol: Operand, rtol: Operand) -> Tensor:
    """Return which singular `values` of `x` exceed both `atol` and `rtol` times the largest."""
    absolute_tolerance = values.new_tensor(0.0 if atol is None else atol)
    if rtol is None:
        rtol = (absolute_tolerance <= 0) * values.new_tensor(
            dtypes.get_finfo(x.dtype).eps * max(x._shape[-2:])
        )
    return values > absolute_tolerance[..., None].maximum(
        values.new_tensor(rtol)[..., None] * values[..., :1]
    )


def pinv(
    A: Operand, *, atol: Operand = None, rtol: Operand = None, hermitian: bool = False
) -> Tensor:
    """Return the Moore-Penrose pseudoinverse.

    Args:
        A: A matrix or a batch of matrices.
        atol: The absolute cutoff for singular values; 0 by default.
        rtol: The cutoff relative to the largest singular value; by default `eps * max(m, n)`, or 0
            if `atol` is positive.
        hermitian: Whether to treat `A` as symmetric and read only its lower triangle.

    Returns:
        A tensor with the shape of `A.mT`.
    """
    x = require_float_tensor("pinv", A)
    upcast = cast_tensor(x, dtypes.float64)
    left_vectors, values, right_vectors = svd(
        (symmetrize_triangle(upcast) if hermitian else upcast).detach(), False
    )
    scale = values.reciprocal().where(is_above_rank_tolerance(x, values, atol, rtol), 0)
    return cast_tensor(
        _pinv(upcast, (right_vectors.mT * scale.unsqueeze(-2)) @ left_vectors.mT), x.dtype
    )


@wrap_matrix_function(square=False)
def qr(A: Tensor, mode: str = "reduced") -> QRResult:
    """Return the decomposition `A = Q @ R`, with orthonormal `Q` and upper triangular `R`.

    Args:
        A: A matrix or a batch of matrices.
        mode: `"reduced"`, `"complete"` for a square `Q`, or `"r"` for an empty `Q`.

    Returns:
        A named tuple `(Q, R)`.

    Raises:
        ValueError: If `mode` is unknown.
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"mode must be 'reduced', 'complete' or 'r', got {mode!r}")
    q, r = _call_solver("qr", A, mode="complete" if mode == "complete" else "reduced")
    if A.requires_grad:
        # Up to signs, R is the Cholesky factor of the Gram matrix of the leading columns.
        k = min(A._shape[-2:])
        signs = r.diagonal(0, -2, -1).sign().unsqueeze(-2)
        basis = A[..., :k] @ inv(cholesky(A[..., :k].mT @ A[..., :k]) * signs).mT
        q = attach_surrogate_grad(cat([basis, q[..., k:]], -1), q)
        r = attach_surrogate_grad(cat([(basis.mT @ A).triu(), r[..., k:, :]], -2), r)
    return QRResult(q.new_zeros(0) if mode == "r" else q, r)
