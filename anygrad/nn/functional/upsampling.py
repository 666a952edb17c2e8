"""Resampling of signals, images and volumes.

The source indices and their weights depend only on sizes, so they are computed on the host.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.nn.functional.fused_pooling import AxisTaps, compute_window_sums
from anygrad.nn.functional.im2col import expand_to_rank
from anygrad.nn.functional.pooling import adaptive_avg_pool
from anygrad.ops.convert import Operand, cast_tensor, convert_operand, upcast_half
from anygrad.ops.creation import Sizes
from anygrad.ops.indexing import take

__all__ = ["interpolate", "pixel_shuffle", "pixel_unshuffle"]

_RANK_BY_INTERPOLATING_MODE = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = ("nearest", "nearest-exact", "area", *_RANK_BY_INTERPOLATING_MODE)


def _evaluate_cubic_kernel(distance: NDArray[Any], a: float) -> NDArray[Any]:
    """Evaluate the cubic convolution kernel of Keys (1981) with coefficient `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance < 1, near, np.where(distance < 2, far, 0.0))


class _ResampledAxis(NamedTuple):
    """An axis of `length` samples. `scale` is the input distance between adjacent outputs."""

    length: int
    output_size: int
    scale: float
    mode: str
    align_corners: bool
    antialias: bool

    @property
    def is_nearest(self) -> bool:
        return self.mode not in _RANK_BY_INTERPOLATING_MODE

    @property
    def is_identity(self) -> bool:
        is_linear = not self.is_nearest and (self.antialias or self.mode != "bicubic")
        return self.output_size == self.length and is_linear

    def compute_samples(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the input indices and their weights, both of shape `(taps, output_size)`."""
        length, size, scale, mode, align_corners, antialias = self
        if self.is_identity:
            return np.arange(size)[None], np.ones((1, size))
        if self.is_nearest:
            # Use float32, so that a coordinate on the boundary of two samples rounds as in PyTorch.
            offset = 0.5 if mode == "nearest-exact" else 0.0
            coordinates = (np.arange(size, dtype=np.float32) + offset) * np.float32(scale)
            return np.minimum(coordinates.astype(np.int64), length - 1)[None], np.ones((1, size))
        if align_corners:
            scale = (length - 1) / (size - 1) if size > 1 else 0.0
        offset = 0.0 if align_corners and not antialias else 0.5
        centers = (np.arange(size) + offset) * scale - offset
        kernel_scale = max(scale, 1.0) if antialias else 1.0
        radius = math.ceil((2 if mode == "bicubic" else 1) * kernel_scale)
        indices = np.floor(centers).astype(np.int64) + np.arange(1 - radius, 1 + radius)[:, None]
        distance = np.abs(indices - centers) / kernel_scale
        weights = (
            _evaluate_cubic_kernel(distance, -0.5 if antialias else -0.75)
            if mode == "bicubic"
            else (1 - distance).clip(0)
        )
        if antialias:  # Exclude out-of-range samples. Without `antialias`, the edge is replicated.
            weights = weights * ((indices >= 0) & (indices < length))
            weights = weights / weights.sum(0)
        return indices.clip(0, length - 1), weights

    def make_taps(self) -> AxisTaps:
        indices, weights = self.compute_samples()
        output_indices = np.arange(self.output_size).repeat(len(indices))
        return AxisTaps(
            output_indices, indices.T.ravel(), weights.T.ravel(), np.ones(self.output_size)
        )

    def resample_tensor(self, x: Tensor, dim: int) -> Tensor:
        if self.is_identity:
            return x
        indices, weights = self.compute_samples()
        repeat_count = self.output_size // self.length
        if self.is_nearest and np.array_equal(
            indices[0], np.arange(self.length).repeat(repeat_count)
        ):
            # The gradient of a repeat is a sum, which is faster than the scatter of a gather.
            shape = (*x._shape[: dim + 1], repeat_count, *x._shape[dim + 1 :])
            return x.unsqueeze(dim + 1).expand(shape).clone().flatten(dim, dim + 1)
        samples = take(x, convert_operand(indices.ravel(), x), axis=dim)
        if self.is_nearest:
            return samples
        sample_weights = convert_operand(
            weights.reshape(*indices.shape, *[1] * (x.ndim - dim - 1)), x
        )
        return (samples.unflatten(dim, indices.shape) * sample_weights).sum(dim)


def _resample_axes(axes: Sequence[_ResampledAxis], x: Tensor) -> Tensor:
    result = upcast_half(x)
    for dim, axis in reversed(list(enumerate(axes, 2))):
        result = axis.resample_tensor(result, dim)
    return x.clone() if result is x else cast_tensor(result, x.dtype)


def _compute_sizes_and_scales(
    input_sizes: Sequence[int],
    size: Sizes | None,
    scale_factor: float | Sequence[float] | None,
    recompute: bool | None,
) -> tuple[Sequence[int], Sequence[float]]:
    """Return the output sizes, and the input distance between adjacent output samples."""
    if (size is None) == (scale_factor is None) or (size is not None and recompute):
        raise ValueError(
            "interpolate requires either size or scale_factor, and recompute_scale_factor "
            f"requires scale_factor; got size={size}, scale_factor={scale_factor} and "
            f"recompute_scale_factor={recompute}"
        )
    if size is None:
        factors = np.ravel(np.asarray(scale_factor)).tolist()
        if len(factors) == 1:
            factors *= len(input_sizes)
        size = [math.floor(n * factor) for n, factor in zip(input_sizes, factors, strict=False)]
        if len(factors) != len(input_sizes) or min(size) < 1:
            raise ValueError(
                f"scale_factor={scale_factor} is invalid for the spatial sizes "
                f"{tuple(input_sizes)}; pass one factor or one per dimension, such that each "
                "output size is at least 1"
            )
        if not recompute:
            return size, [1 / factor for factor in factors]
    sizes = expand_to_rank("size", size, len(input_sizes), 1)
    return sizes, [
        input_size / output_size for input_size, output_size in zip(input_sizes, sizes, strict=True)
    ]


def interpolate(
    input: Operand,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resample the spatial dimensions to `size`, or by `scale_factor`.

    Args:
        input: Shape `(N, C, *sizes)`, with 1 to 3 spatial dimensions.
        size: The output sizes.
        scale_factor: The ratio of output size to input size, as one number or one per dimension.
        mode: `"nearest"`, `"nearest-exact"`, `"area"`, `"linear"`, `"bilinear"`, `"bicubic"` or
            `"trilinear"`.
        align_corners: Whether the centers of the corner samples coincide; linear and cubic modes
            only.
        recompute_scale_factor: Whether to derive the scale from the rounded output sizes.
        antialias: Whether to low-pass filter when downsampling; `"bilinear"` and `"bicubic"` only.

    Returns:
        A new tensor of shape `(N, C, *output_sizes)`.

    Raises:
        ValueError: If the options are invalid or incompatible.
        ShapeError: If the number of spatial dimensions does not match `mode`.
        TypeError: If `mode` requires a floating-point input.
    """
    x = convert_operand(input)
    rank, is_interpolating = x.ndim - 2, mode in _RANK_BY_INTERPOLATING_MODE
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, got {mode!r}")
    expected_rank = _RANK_BY_INTERPOLATING_MODE.get(mode)
    if rank not in (1, 2, 3) or expected_rank not in (None, rank) or 0 in x._shape[2:]:
        raise ShapeError(
            f"mode={mode!r} requires an input of shape (N, C, ...) with "
            f"{expected_rank or '1 to 3'} spatial dimensions, got shape {x._shape}"
        )
    if align_corners is not None and not is_interpolating:
        raise ValueError(
            f"align_corners={align_corners} requires a mode in "
            f"{tuple(_RANK_BY_INTERPOLATING_MODE)}, got mode={mode!r}"
        )
    if antialias and mode not in ("bilinear", "bicubic"):
        raise ValueError(f"antialias=True requires mode 'bilinear' or 'bicubic', got mode={mode!r}")
    if is_interpolating and not x.is_floating_point():
        raise TypeError(
            f"mode={mode!r} requires a floating-point input, got {x.dtype}; use .float()"
        )
    sizes, scales = _compute_sizes_and_scales(
        x._shape[2:], size, scale_factor, recompute_scale_factor
    )
    if mode == "area":
        return adaptive_avg_pool(rank, x, sizes)
    axes = [
        _ResampledAxis(length, output_size, scale, mode, bool(align_corners), antialias)
        for length, output_size, scale in zip(x._shape[2:], sizes, scales, strict=True)
    ]
    return compute_window_sums(x, axes, _resample_axes)


def pixel_shuffle(input: Operand, upscale_factor: int) -> Tensor:
    """Rearrange `(..., C * r * r, H, W)` to `(..., C, H * r, W * r)`.

    Args:
        input: The input tensor.
        upscale_factor: The factor `r`.

    Returns:
        The rearranged copy.

    Raises:
        ShapeError: If the shape of `input` does not have this form.
    """
    x, r = convert_operand(input), upscale_factor
    if x.ndim < 3 or r < 1 or x._shape[-3] % (r * r):
        raise ShapeError(
            f"upscale_factor={r} requires an input of shape (..., C * {r * r}, H, W), got "
            f"{x._shape}"
        )
    *batch, channels, height, width = x._shape
    blocks = x.reshape(*batch, channels // (r * r), r, r, height, width).movedim((-4, -3), (-3, -1))
    return blocks.clone().reshape(*batch, channels // (r * r), height * r, width * r)


def pixel_unshuffle(input: Operand, downscale_factor: int) -> Tensor:
    """Rearrange `(..., C, H * r, W * r)` to `(..., C * r * r, H, W)`.

    Args:
        input: The input tensor.
        downscale_factor: The factor `r`.

    Returns:
        The rearranged copy.

    Raises:
        ShapeError: If the shape of `input` does not have this form.
    """
    x, r = convert_operand(input), downscale_factor
    if x.ndim < 3 or r < 1 or x._shape[-2] % r or x._shape[-1] % r:
        raise ShapeError(
            f"downscale_factor={r} requires an input of shape (..., C, H * {r}, W * {r}), got "
            f"{x._shape}"
        )
    *batch, channels, height, width = x._shape
    blocks = x.reshape(*batch, channels, height // r, r, width // r, r).movedim((-3, -1), (-4, -3))
    return blocks.clone().reshape(*batch, channels * r * r, height // r, width // r)
