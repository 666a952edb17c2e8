"""Matrix multiplication and related products."""

from __future__ import annotations

import math
import operator

from anygrad.backend import Array, Namespace, dtypes
from anygrad.core.autocast_state import NO_AUTOCAST
from anygrad.core.context import context
from anygrad.core.errors import ShapeError
from anygrad.core.op import ArrayFunction, Op
from anygrad.core.sparse import SparseTensor
from anygrad.core.tensor import Tensor
from anygrad.ops.autocast_policy import autocast_operands
from anygrad.ops.convert import Operand, are_same_float_type, convert_operands
from anygrad.ops.shape import expand, reshape, squeeze, unsqueeze
from anygrad.ops.sparse import multiply_sparse_dense

__all__ = [
    "matmul", "mm", "bmm", "mv", "dot", "outer", "vdot", "ger", "addmm", "addmv", "addr", "baddbmm",
    "addbmm", "kron", "cross",
]  # fmt: skip

_matmul = Op(
    "matmul",
    lambda xp, a, b: xp.matmul(a, b),
    lambda xp, grad, b: xp.matmul(grad, b.mT),
    lambda xp, grad, a: xp.matmul(a.mT, grad),
    allocates=True,
)


def _compute_linear(xp: Namespace, x: Array, weight: Array, bias: Array) -> Array:
    return xp.matmul(x, weight.mT) if bias is None else xp.matmul_add(x, weight.mT, bias)


def _make_linear_op(weight_vjp: ArrayFunction) -> Op:
    return Op(
        "linear",
        _compute_linear,
        lambda xp, grad, weight: xp.matmul(grad, weight),
        weight_vjp,
        lambda xp, grad: xp.sum(grad, axis=(0,), keepdims=False),
        allocates=True,
    )


# The weight gradient has the weight's memory layout, so the optimizer update reads both
# contiguously.
_linear_row_major = _make_linear_op(lambda xp, grad, x: xp.matmul(grad.mT, x))
_linear_column_major = _make_linear_op(lambda xp, grad, x: xp.matmul(x.mT, grad).mT)


def _prepare_matmul_operands(name: str, *values: Operand) -> list[Tensor]:
    tensors = convert_operands(*values)
    return _check_same_dtype(name, tensors if tensors[0].is_sparse else autocast_operands(tensors))


def _check_same_dtype(name: str, tensors: list[Tensor]) -> list[Tensor]:
    dtype = tensors[0]._storage.dtype
    for tensor in tensors:
        if tensor._storage.dtype is not dtype or dtype is dtypes.bool:
            raise TypeError(
                f"{name} requires operands of one numeric dtype, got {dtype} and {tensor.dtype}; "
                "convert with .float() or .to(dtype)"
            )
    return tensors


def _flatten_batch_dims(x: Tensor) -> Tensor:
    return reshape(x, math.prod(x._shape[:-1]), x._shape[-1])


def matmul(input: Operand, other: Operand) -> Tensor:
    """Return `input @ other`, with NumPy's rules for vectors and batch dimensions.

    Args:
        input: The left operand, dense or sparse.
        other: The right operand.

    Returns:
        The matrix product.

    Raises:
        ShapeError: If an operand is 0-d, or the contraction or batch sizes do not match.
        TypeError: If the dtypes differ or are bool.
    """
    a, b = _prepare_matmul_operands("matmul", input, other)
    if not a.ndim or not b.ndim or a._shape[-1] != b._shape[max(-2, -b.ndim)]:
        raise ShapeError(
            f"matmul cannot multiply shapes {a._shape} and {b._shape}; both operands must be at "
            "least 1-d, with equal contraction sizes"
        )
    if type(a) is SparseTensor:
        return multiply_sparse_dense(a, b)
    if b.ndim == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if a.ndim == 1:
        return squeeze(_matmul(unsqueeze(a, 0), b), -2)
    if a.ndim > 2 and b.ndim == 2:  # One large matmul is faster than a batch of small ones.
        return reshape(_matmul(_flatten_batch_dims(a), b), *a._shape[:-1], b._shape[1])
    return _matmul(a, b)


def linear(input: Operand, weight: Operand, bias: Operand = None) -> Tensor:
    """Return `input @ weight.T + bias`.

    Args:
        input: A tensor of shape `(..., in_features)`.
        weight: A tensor of shape `(out_features, in_features)` or `(in_features,)`.
        bias: A tensor of shape `(out_features,)`, or None.

    Returns:
        A tensor of shape `(..., out_features)`, or `(...)` for a 1-d `weight`.

    Raises:
        ShapeError: If the last dimensions of `input` and `weight` differ.
        TypeError: If the dtypes differ or are bool.
    """
    x, w, b = input, weight, bias
    if context.autocast is not NO_AUTOCAST or not (
        are_same_float_type(x, w) and (b is None or are_same_float_type(x, b))
    ):
        if b is None:
            x, w = _prepare_matmul_operands("linear", x, w)
        else:
            x, w, b = _prepare_matmul_operands("linear", x, w, b)
    if not x._shape or not 1 <= len(w._shape) <= 2 or x._shape[-1] != w._shape[-1]:
        raise ShapeError(
            f"linear got an input of shape {x._shape} for a weight of shape {w._shape}; the "
            "input's last dimension must equal in_features, the weight's last dimension"
        )
    if len(w._shape) == 1 or x.is_sparse or (b is not None and b._shape != w._shape[:1]):
        product = matmul(x, w.t())
        return product if b is None else product + b
    strides = getattr(w._array, "strides", None)
    op = _linear_column_major if strides and strides[0] < strides[1] else _linear_row_major
    if len(x._shape) == 2:
        return op(x, w, b)
    return reshape(op(_flatten_batch_dims(x), w, b), *x._shape[:-1], len(w))


def _check_operand_ranks(
    name: str, input: Operand, other: Operand, ranks: tuple[int, int]
) -> list[Tensor]:
    a, b = convert_operands(input, other)
    if (a.ndim, b.ndim) != ranks or (a.ndim == 3 and len(a) != len(b)):
        raise ShapeError(
            f"{name} requires a {ranks[0]}-d and a {ranks[1]}-d operand (with equal batch sizes if "
            f"3-d), got shapes {a._shape} and {b._shape}; see matmul for broadcasting"
        )
    return [a, b]


def mm(input: Operand, mat2: Operand) -> Tensor:
    """Multiply two matrices.

    Args:
        input: A tensor of shape `(n, k)`.
        mat2: A tensor of shape `(k, m)`.

    Returns:
        A tensor of shape `(n, m)`.

    Raises:
        ShapeError: If the operands do not have these shapes.
    """
    return matmul(*_check_operand_ranks("mm", input, mat2, (2, 2)))


def bmm(input: Operand, mat2: Operand) -> Tensor:
    """Multiply two batches of matrices.

    Args:
        input: A tensor of shape `(b, n, k)`.
        mat2: A tensor of shape `(b, k, m)`.

    Returns:
        A tensor of shape `(b, n, m)`.

    Raises:
        ShapeError: If the operands do not have these shapes.
    """
    return matmul(*_check_operand_ranks("bmm", input, mat2, (3, 3)))


def mv(input: Operand, vec: Operand) -> Tensor:
    """Multiply a matrix by a vector.

    Args:
        input: A tensor of shape `(n, k)`.
        vec: A tensor of shape `(k,)`.

    Returns:
        A tensor of shape `(n,)`.

    Raises:
        ShapeError: If the operands do not have these shapes.
    """
    return matmul(*_check_operand_ranks("mv", input, vec, (2, 1)))


def dot(input: Operand, other: Operand) -> Tensor:
    """Return the dot product of two vectors.

    Args:
        input: A tensor of shape `(k,)`.
        other: A tensor of shape `(k,)`.

    Returns:
        A 0-d tensor.

    Raises:
        ShapeError: If the operands do not have these shapes.
    """
    return matmul(*_check_operand_ranks("dot", input, other, (1, 1)))


vdot = dot


def outer(input: Operand, vec2: Operand) -> Tensor:
    """Return the outer product of two vectors.

    Args:
        input: A tensor of shape `(n,)`.
        vec2: A tensor of shape `(m,)`.

    Returns:
        A tensor of shape `(n, m)`.

    Raises:
        ShapeError: If an operand is not 1-d.
    """
    a, b = _check_operand_ranks("outer", input, vec2, (1, 1))
    return unsqueeze(a, 1) * b


ger = outer


def _add_scaled_product(
    name: str, input: Operand, product: Tensor, beta: float, alpha: float
) -> Tensor:
    """Return `beta * input + alpha * product`. If `beta` is 0, NaN in `input` is ignored."""
    product, x = _prepare_matmul_operands(name, product, input)
    x = expand(x, product._shape)
    if beta != 1:
        x = x * beta if beta else x.masked_fill(True, 0)
    return x.add(product, alpha=alpha)


def addmm(
    input: Operand, mat1: Operand, mat2: Operand, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Return `beta * input + alpha * (mat1 @ mat2)`.

    Args:
        input: The addend, broadcast to the shape of the product.
        mat1: A tensor of shape `(n, k)`.
        mat2: A tensor of shape `(k, m)`.
        beta: The multiplier of `input`; if 0, NaN and infinity in `input` are ignored.
        alpha: The multiplier of the product.

    Returns:
        A tensor of shape `(n, m)`.

    Raises:
        ShapeError: If the operands do not have these shapes.
    """
    return _add_scaled_product("addmm", input, mm(mat1, mat2), beta, alpha)


def addmv(
    input: Operand, mat: Operand, vec: Operand, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Return `beta * input + alpha * (mat @ vec)`.

    Args:
        input: The addend, broadcast to the shape of the product.
        mat: A tensor of shape `(n, k)`.
        vec: A tensor of shape `(k,)`.
        beta: The multiplier of `input`; if 0, NaN and infinity in `input` are ignored.
        alpha: The multiplier of the product.

    Returns:
        A tensor of shape `(n,)`.

    Raises:
        ShapeError: If the operands do not have these shapes.
    """
    return _add_scaled_product("addmv", input, mv(mat, vec), beta, alpha)


def addr(
    input: Operand, vec1: Operand, vec2: Operand, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Return `beta * input + alpha * outer(vec1, vec2)`.

    Args:
        input: The addend, broadcast to the shape of the product.
        vec1: A tensor of shape `(n,)`.
        vec2: A tensor of shape `(m,)`.
        beta: The multiplier of `input`; if 0, NaN and infinity in `input` are ignored.
        alpha: The multiplier of the product.

    Returns:
        A tensor of shape `(n, m)`.

    Raises:
        ShapeError: If the operands do not have these shapes.
    """
    return _add_scaled_product("addr", input, outer(vec1, vec2), beta, alpha)


def baddbmm(
    input: Operand, batch1: Operand, batch2: Operand, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Return `beta * input + alpha * (batch1 @ batch2)`.

    Args:
        input: The addend, broadcast to the shape of the product.
        batch1: A tensor of shape `(b, n, k)`.
        batch2: A tensor of shape `(b, k, m)`.
        beta: The multiplier of `input`; if 0, NaN and infinity in `input` are ignored.
        alpha: The multiplier of the product.

    Returns:
        A tensor of shape `(b, n, m)`.

    Raises:
        ShapeError: If the operands do not have these shapes.
    """
    return _add_scaled_product("baddbmm", input, bmm(batch1, batch2), beta, alpha)


def addbmm(
    input: Operand, batch1: Operand, batch2: Operand, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Return `beta * input + alpha * (batch1 @ batch2).sum(0)`.

    Args:
        input: The addend, broadcast to the shape of the product.
        batch1: A tensor of shape `(b, n, k)`.
        batch2: A tensor of shape `(b, k, m)`.
        beta: The multiplier of `input`; if 0, NaN and infinity in `input` are ignored.
        alpha: The multiplier of the product.

    Returns:
        A tensor of shape `(n, m)`.

    Raises:
        ShapeError: If the operands do not have these shapes.
    """
    return _add_scaled_product("addbmm", input, bmm(batch1, batch2).sum(0), beta, alpha)


def kron(input: Operand, other: Operand) -> Tensor:
    """Return the Kronecker product.

    Args:
        input: The first operand.
        other: The second operand.

    Returns:
        A tensor whose sizes are the products of the operands' sizes.
    """
    a, b = convert_operands(input, other)
    a_shape, b_shape = ((1,) * (max(a.ndim, b.ndim) - x.ndim) + x._shape for x in (a, b))
    blocks = reshape(a, [n for size in a_shape for n in (size, 1)])
    product = blocks * reshape(b, [n for size in b_shape for n in (1, size)])
    return reshape(product, list(map(operator.mul, a_shape, b_shape)))


def cross(input: Operand, other: Operand, dim: int | None = None) -> Tensor:
    """Return the cross product of the 3-vectors along `dim`.

    Args:
        input: The first operand.
        other: The second operand.
        dim: The vector dimension; by default the first of size 3.

    Returns:
        A tensor with the broadcast shape.

    Raises:
        ShapeError: If the ranks differ, or `dim` does not have size 3 in both operands.
    """
    a, b = _check_same_dtype("cross", convert_operands(input, other))
    if dim is None:
        dim = a._shape.index(3) if 3 in a._shape else -1
    if a.ndim != b.ndim or not a.ndim or not a.size(dim) == b.size(dim) == 3:
        raise ShapeError(
            f"cross requires operands of equal rank with size 3 on dim={dim}, got shapes "
            f"{a._shape} and {b._shape}"
        )
    return (a * b.roll(-1, dim) - a.roll(-1, dim) * b).roll(-1, dim)
