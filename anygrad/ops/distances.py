"""Pairwise distances and norm constraints."""

from __future__ import annotations

from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor, normalize_dim
from anygrad.ops.arithmetic import sub
from anygrad.ops.convert import Operand, cast_tensor, convert_operand, convert_operands
from anygrad.ops.reductions import norm, norm_root

__all__ = ["dist", "cdist", "renorm"]

_MATMUL_COMPUTE_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist")
_DIRECT_COMPUTE_MODE, _MAX_DIRECT_ROW_COUNT = "donot_use_mm_for_euclid_dist", 25


def dist(input: Operand, other: Operand, p: float = 2) -> Tensor:
    """Return the `p`-norm of `input - other`.

    Args:
        input: The input tensor.
        other: The second operand, a tensor or a number.
        p: The order of the norm.

    Returns:
        A 0-d tensor.
    """
    return norm(sub(input, other), p)


def cdist(
    x1: Operand,
    x2: Operand,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """Return the `p`-norm distance between each row of `x1` and each row of `x2`.

    Args:
        x1: A tensor of shape `(..., n, d)`.
        x2: A tensor of shape `(..., m, d)`.
        p: The order of the norm.
        compute_mode: `"donot_use_mm_for_euclid_dist"` always subtracts the rows. The default and
            `"use_mm_for_euclid_dist"` use a matmul if `p` is 2 and `n` or `m` exceeds 25.

    Returns:
        A tensor of shape `(..., n, m)`.

    Raises:
        ShapeError: If the operands do not have these shapes.
        ValueError: If `p` is negative or `compute_mode` is unknown.
    """
    a, b = convert_operands(x1, x2)
    if min(a.ndim, b.ndim) < 2 or a.size(-1) != b.size(-1):
        raise ShapeError(
            "cdist requires x1 and x2 with at least 2 dimensions and equal last dimensions, got "
            f"shapes {a._shape} and {b._shape}"
        )
    if p < 0 or compute_mode not in (*_MATMUL_COMPUTE_MODES, _DIRECT_COMPUTE_MODE):
        raise ValueError(
            "cdist requires p >= 0 and compute_mode in "
            f"{(*_MATMUL_COMPUTE_MODES, _DIRECT_COMPUTE_MODE)}, got p={p} and "
            f"compute_mode={compute_mode!r}"
        )
    if (
        p != 2
        or compute_mode == _DIRECT_COMPUTE_MODE
        or max(a.size(-2), b.size(-2)) <= _MAX_DIRECT_ROW_COUNT
    ):
        return norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)
    # A matmul uses far less memory than all pairwise differences, but it has catastrophic
    # cancellation, so it runs in float64.
    x, y = a.double(), b.double()
    squares = x.square().sum(-1, True) + y.square().sum(-1).unsqueeze(-2) - 2 * (x @ y.mT)
    return cast_tensor(norm_root(squares.clamp_min(0), p=2), a.dtype)


def renorm(input: Operand, p: float, dim: int, maxnorm: float) -> Tensor:
    """Rescale each slice along `dim` whose `p`-norm exceeds `maxnorm`.

    Args:
        input: The input tensor.
        p: The order of the norm.
        dim: The dimension that indexes the slices.
        maxnorm: The maximum norm of a slice.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ValueError: If `input` has fewer than 2 dimensions, `p <= 0` or `maxnorm < 0`.
    """
    x = convert_operand(input)
    if x.ndim < 2 or p <= 0 or maxnorm < 0:
        raise ValueError(
            f"renorm requires at least 2 dimensions, p > 0 and maxnorm >= 0, got shape {x._shape}, "
            f"p={p} and maxnorm={maxnorm}"
        )
    norms = norm(x, p, [axis for axis in range(x.ndim) if axis != normalize_dim(dim, x.ndim)], True)
    return x * (maxnorm / (norms + 1e-7)).where(norms > maxnorm, 1)
