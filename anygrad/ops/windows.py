"""Sliding windows and their adjoint, on which convolution and pooling are built."""

from __future__ import annotations

from anygrad.core.errors import ShapeError
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor, normalize_dim
from anygrad.ops.convert import Operand, convert_operand
from anygrad.ops.shape import make_read_only_view

_windows = Op(
    "windows",
    lambda xp, x, *, axis, size, step, dilation: xp.copy(xp.windows(x, axis, size, step, dilation)),
    lambda xp, grad, shape, axis, step, dilation: xp.overlap_add(
        grad, axis, shape[axis], step, dilation
    ),
)
_overlap_add = Op(
    "overlap_add",
    lambda xp, x, *, axis, length, step, dilation: xp.overlap_add(x, axis, length, step, dilation),
    lambda xp, grad, shape, axis, step, dilation: xp.windows(grad, axis, shape[-1], step, dilation),
)


def _count_windows(length: int, size: int, step: int, dilation: int) -> int:
    if min(size, step, dilation) < 1:
        raise ValueError(
            f"window size, step and dilation must be positive, got size={size}, step={step} and "
            f"dilation={dilation}"
        )
    span = dilation * (size - 1) + 1
    if span > length:
        raise ShapeError(
            f"a window that spans {span} elements does not fit a dimension of size {length}; "
            "reduce the window size or dilation"
        )
    return (length - span) // step + 1


def extract_windows(x: Tensor, axis: int, size: int, step: int, dilation: int) -> Tensor:
    """Return sliding windows: `axis` indexes the windows, and a new last axis their elements."""
    axis = normalize_dim(axis, x.ndim)
    _count_windows(x._shape[axis], size, step, dilation)
    return _windows(x, axis=axis, size=size, step=step, dilation=dilation)


def overlap_add(x: Tensor, axis: int, length: int, step: int, dilation: int) -> Tensor:
    """Sum the windows `x` into an `axis` of size `length`; the adjoint of `extract_windows`."""
    axis = normalize_dim(axis, x.ndim - 1)
    if (count := _count_windows(length, x._shape[-1], step, dilation)) != x._shape[axis]:
        raise ShapeError(
            f"overlap_add expected {count} windows for length={length}, got {x._shape[axis]}"
        )
    return _overlap_add(x, axis=axis, length=length, step=step, dilation=dilation)


def unfold(input: Operand, dimension: int, size: int, step: int) -> Tensor:
    """Extract sliding windows along `dimension`.

    Args:
        input: The input tensor.
        dimension: The dimension to slide along. In the result it indexes the windows.
        size: The window size, which becomes the size of a new last dimension.
        step: The stride between windows.

    Returns:
        A read-only copy.

    Raises:
        ValueError: If `step` is not positive or `size` is negative.
        ShapeError: If `size` exceeds the size of `dimension`.
    """
    x = convert_operand(input)
    if not x.ndim:
        return unfold(x[None], dimension, size, step)[0]
    if not size:
        axis = normalize_dim(dimension, x.ndim)
        count = _count_windows(x._shape[axis] + 1, 1, step, 1)
        return x.flatten()[:0].reshape(*x._shape[:axis], count, *x._shape[axis + 1 :], 0)
    return make_read_only_view(extract_windows(x, dimension, size, step, 1))
