"""Dropout of elements or of entire channels."""

from __future__ import annotations

from anygrad.backend import Array, Namespace, dtypes
from anygrad.core.errors import ShapeError
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor
from anygrad.nn.functional.activations import SELU_ALPHA, SELU_SCALE
from anygrad.nn.functional.im2col import make_rank_variants
from anygrad.ops import rand
from anygrad.ops.convert import Operand, convert_operand
from anygrad.ops.mutation import make_inplace_method
from anygrad.ops.random import use_rank_local_rng

__all__ = [
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
]


def _apply_dropout_mask(xp: Namespace, x: Array, keep_mask: Array, gain: float) -> Array:
    return x * (xp.astype(keep_mask, x.dtype) * gain)


_dropout_op = Op(
    "dropout",
    _apply_dropout_mask,
    lambda xp, grad, keep_mask, gain: _apply_dropout_mask(xp, grad, keep_mask, gain),
    is_pointwise=True,
)


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must be between 0 and 1, got {p}")


def _apply_dropout(
    x: Tensor,
    mask_ndim: int,
    p: float,
    training: bool,
    inplace: bool,
    is_alpha_dropout: bool = False,
) -> Tensor:
    """Apply dropout with a mask that varies over the first `mask_ndim` dimensions of `x`."""
    check_probability(p)
    if not training or p == 0:
        return x
    if not x.is_floating_point():
        raise TypeError(f"dropout requires a floating-point input, got {x.dtype}; use .float()")
    shape = x._shape[:mask_ndim] + (1,) * (x.ndim - mask_ndim)
    with use_rank_local_rng():
        keep_mask = rand(shape, dtype=dtypes.float32, device=x.backend) >= p
    if not is_alpha_dropout or p == 1:
        gain = 1 / (1 - float(p)) if p < 1 else 0.0
        if inplace:
            return make_inplace_method(_dropout_op.__call__)(x, keep_mask, gain)
        return _dropout_op(x, keep_mask, gain)
    keep_mask = keep_mask.to(x.dtype)
    saturation_value = -SELU_ALPHA * SELU_SCALE
    gain = ((1 - p) * (1 + p * saturation_value**2)) ** -0.5
    scale, shift = keep_mask * gain, (1 - p - keep_mask) * (gain * saturation_value)
    return x.mul_(scale).add_(shift) if inplace else x * scale + shift


def dropout(input: Operand, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the others by `1 / (1 - p)`.

    Args:
        input: The input tensor.
        p: The probability of dropping.
        training: Whether to apply dropout; if False, `input` is returned unchanged.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ValueError: If `p` is outside `[0, 1]`.
        TypeError: If dropout is applied to a tensor that is not floating-point.
    """
    x = convert_operand(input)
    return _apply_dropout(x, x.ndim, p, training, inplace)


def apply_channel_dropout(
    rank: int, input: Operand, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Zero each channel with probability `p`, and scale the others by `1 / (1 - p)`.

    Args:
        input: Shape `(N, C, *sizes)` or `(C, *sizes)`. As in PyTorch, the 2-D variant always treats
            dimension 0 as the batch.
        p: The probability of dropping.
        training: Whether to apply dropout; if False, `input` is returned unchanged.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ShapeError: If `input` has an unsupported number of dimensions.
        ValueError: If `p` is outside `[0, 1]`.
        TypeError: If dropout is applied to a tensor that is not floating-point.
    """
    x = convert_operand(input)
    if x.ndim not in ((2, 3, 4) if rank == 2 else (rank + 1, rank + 2)):
        raise ShapeError(f"dropout{rank}d needs {rank + 2} dimensions, got shape {x._shape}")
    return _apply_dropout(x, 2 if rank == 2 else x.ndim - rank, p, training, inplace)


dropout1d, dropout2d, dropout3d = make_rank_variants(apply_channel_dropout, "dropout{}d")


def alpha_dropout(
    input: Operand, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Set random elements to SELU's saturation value, preserving zero mean and unit variance.

    Args:
        input: The input tensor.
        p: The probability of dropping.
        training: Whether to apply dropout; if False, `input` is returned unchanged.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ValueError: If `p` is outside `[0, 1]`.
        TypeError: If dropout is applied to a tensor that is not floating-point.
    """
    x = convert_operand(input)
    return _apply_dropout(x, x.ndim, p, training, inplace, is_alpha_dropout=True)


def feature_alpha_dropout(
    input: Operand, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Apply `alpha_dropout` to entire channels.

    Args:
        input: Shape `(N, C, ...)`.
        p: The probability of dropping.
        training: Whether to apply dropout; if False, `input` is returned unchanged.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ValueError: If `p` is outside `[0, 1]`.
        TypeError: If dropout is applied to a tensor that is not floating-point.
    """
    return _apply_dropout(convert_operand(input), 2, p, training, inplace, is_alpha_dropout=True)
