"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from anygrad import ops
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import Operand, convert_operand, make_fill
from anygrad.ops.indexing import take
from anygrad.ops.shape import slice_tensor

__all__ = ["pad"]

PADDING_MODES = ("constant", "reflect", "replicate", "circular")


def pad(
    input: Operand, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Pad or crop the trailing dimensions.

    Args:
        input: The input tensor.
        pad: `(before, after, ...)` pairs, starting at the last dimension; negative amounts crop.
        mode: `"constant"`, `"reflect"`, `"replicate"` or `"circular"`.
        value: The fill value for `"constant"`; None selects 0.

    Returns:
        A new padded tensor.

    Raises:
        ShapeError: If `pad` has an invalid length, or an amount is too large for its dimension.
        ValueError: If `mode` is unknown, or a non-zero `value` is combined with another mode.
    """
    x = convert_operand(input)
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ShapeError(
            f"pad must have 2 entries per padded dimension, and at most {2 * x.ndim} for an input "
            f"of shape {x._shape}, got {tuple(pad)}"
        )
    if mode not in PADDING_MODES:
        raise ValueError(f"mode must be one of {PADDING_MODES}, got {mode!r}")
    if value and mode != "constant":
        raise ValueError(f"value={value} requires mode='constant', got mode={mode!r}")
    pad_widths = {x.ndim - 1 - i // 2: (pad[i], pad[i + 1]) for i in range(0, len(pad), 2)}
    result = pad_axes(x, pad_widths, mode, value or 0)
    return x.clone() if result is x else result


def pad_axes(
    x: Tensor, pad_widths: Mapping[int, tuple[int, int]], mode: str = "constant", value: float = 0
) -> Tensor:
    """Return `x` with each axis in `pad_widths` padded by `(before, after)`; `x` if all are 0."""
    pad_widths = {axis: amounts for axis, amounts in pad_widths.items() if any(amounts)}
    for axis, amounts in pad_widths.items():
        if x._shape[axis] + sum(amounts) < 0:
            raise ShapeError(
                f"padding {amounts} crops more than the size {x._shape[axis]} of dimension {axis}"
            )
    if mode == "constant":
        return _pad_with_constant(x, pad_widths, value) if pad_widths else x
    for axis, (before, after) in pad_widths.items():
        x = take(x, _compute_source_indices(x, x._shape[axis], before, after, mode), axis=axis)
    return x


def _pad_with_constant(
    x: Tensor, pad_widths: Mapping[int, tuple[int, int]], value: float
) -> Tensor:
    shape, source_slices, target_slices = [], [], []
    for axis, size in enumerate(x._shape):
        before, after = pad_widths.get(axis, (0, 0))
        start, stop = max(-before, 0), size + min(after, 0)
        shape.append(before + size + after)
        source_slices.append(slice(start, max(start, stop)))
        target_slices.append(slice(start + before, max(start, stop) + before))
    result = make_fill(x.backend, tuple(shape), value, x.dtype)
    slice_tensor(result, target_slices).copy_(slice_tensor(x, source_slices))
    return result


def _compute_source_indices(x: Tensor, size: int, before: int, after: int, mode: str) -> Tensor:
    """Return the input index that each index of the padded axis reads."""
    start, cropped_size = max(-before, 0), size + min(before, 0) + min(after, 0)
    max_padding = {"reflect": size - 1, "circular": cropped_size}.get(mode)
    if not size or (max_padding is not None and max(before, after) > max_padding):
        raise ShapeError(
            f"a dimension of size {size} is too short for mode={mode!r} with padding "
            f"{(before, after)}; reduce the padding, or use mode='constant'"
        )
    indices = ops.arange(before + size + after, device=x.backend) - before
    if mode == "reflect":
        return size - 1 - (size - 1 - indices.abs()).abs()
    if mode == "replicate":
        return indices.clamp(0, size - 1)
    return (indices - start) % max(cropped_size, 1) + start
