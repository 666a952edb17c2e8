"""Max pooling and average pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anygrad import ops
from anygrad.backend import Array, Namespace, Shape, dtypes
from anygrad.core.context import context
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor
from anygrad.nn.functional.fused_pooling import AxisTaps, compute_window_sums, try_fused_max_pool
from anygrad.nn.functional.im2col import (
    AdaptiveWindowSpec,
    WindowSpec,
    check_spatial_input,
    expand_to_rank,
    im2col,
    make_rank_variants,
    make_window_specs,
)
from anygrad.ops.convert import Operand, cast_tensor, convert_operand, upcast_half
from anygrad.ops.creation import Sizes
from anygrad.ops.tensor_namespace import TensorNamespace

__all__ = [
    "max_pool1d", "max_pool2d", "max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d", "adaptive_avg_pool1d",
    "adaptive_avg_pool2d", "adaptive_avg_pool3d",
]  # fmt: skip

OutputSize: TypeAlias = int | Sequence[int | None] | None


class _PoolingAxis(NamedTuple):
    """The windows on an axis of `length`. `counted_padding` counts toward the divisor."""

    spec: WindowSpec | AdaptiveWindowSpec
    length: int
    counted_padding: int = 0
    divisor: int | None = None

    @property
    def output_size(self) -> int:
        spec = self.spec
        return (
            spec.count_windows(self.length) if isinstance(spec, WindowSpec) else spec.window_count
        )

    def compute_divisors(self) -> NDArray[np.int64]:
        (starts, stops), padding = self.spec.compute_bounds(self.length), self.counted_padding
        if self.divisor is not None:
            return np.full(len(starts), self.divisor)
        return np.minimum(stops, self.length + padding) - np.maximum(starts, -padding)

    def make_taps(self) -> AxisTaps:
        starts, stops = (bounds[:, None] for bounds in self.spec.compute_bounds(self.length))
        dilation = self.spec.dilation if isinstance(self.spec, WindowSpec) else 1
        indices = starts + np.arange(0, np.max(stops - starts), dilation)
        is_inside = (indices >= 0) & (indices < np.minimum(stops, self.length))
        output_indices = is_inside.nonzero()[0]
        weights = np.ones(len(output_indices))
        return AxisTaps(output_indices, indices[is_inside], weights, self.compute_divisors())


def _should_fuse_reduction(axes: Sequence[_PoolingAxis]) -> bool:
    """Return whether the windows are a view in a trace. Unlike a kernel, their reduction fuses."""
    return context.tracer is not None and all(
        isinstance(spec, WindowSpec)
        and spec == WindowSpec(spec.size, spec.size)
        and length % spec.size == 0
        for spec, length, _, _ in axes
    )


def _compute_window_max(xp: Namespace, elements: Array, kernel_axes: Shape) -> Array:
    return xp.max(elements, axis=kernel_axes, keepdims=False)


def _find_first_max_index(
    xp: Namespace, elements: Array, maximum: Array, reverse_indices: Array, kernel_axes: Shape
) -> Array:
    is_maximum = (elements == maximum) | (elements != elements)
    return _compute_window_max(
        xp, xp.astype(is_maximum, reverse_indices.dtype) * reverse_indices, kernel_axes
    )


def _compute_max_pool_grad(
    xp: Namespace, grad: Array, reverse_indices: Array, first_index: Array
) -> Array:
    return xp.mask(grad, reverse_indices == first_index)


_window_max_op = Op("max_pool", _compute_window_max)
_first_max_index_op = Op("max_pool", _find_first_max_index)
_max_pool_op = Op(
    "max_pool",
    lambda xp, elements, maximum, reverse_indices, first_index: (
        maximum + 0
    ),  # A copy in the same memory order.
    _compute_max_pool_grad,
)


def _extract_kernel_elements(
    x: Tensor, window_specs: Sequence[WindowSpec | AdaptiveWindowSpec], fill_value: float
) -> Tensor:
    """Rearrange `(..., *sizes, C)` to `(*kernel_size, ..., C, *window_counts)`.

    The pooled result broadcasts against this layout.
    """
    rank, xp = len(window_specs), TensorNamespace(x.backend)
    columns: Tensor = im2col(xp, x, window_specs, x.ndim - rank - 1, fill_value)
    return columns.movedim([*range(-rank, 0), -rank - 1], [*range(rank), -rank - 1])


def _compute_max_pool(
    x: Tensor, window_specs: Sequence[WindowSpec | AdaptiveWindowSpec], return_indices: bool
) -> Any:
    """Return the window maxima. As in PyTorch, the first of tied values gets index and gradient."""
    kernel_axes, sizes = tuple(range(len(window_specs))), x._shape[-len(window_specs) :]
    axes = list(map(_PoolingAxis, window_specs, sizes))
    if not _should_fuse_reduction(axes) and (results := try_fused_max_pool(x, axes)):
        return (results[0], results[1].long()) if return_indices else results[0]
    x = x.movedim(-len(sizes) - 1, -1)
    elements = _extract_kernel_elements(
        x, window_specs, -math.inf if x.is_floating_point() else int(np.iinfo(x.dtype.name).min)
    )
    maximum = _window_max_op(elements, kernel_axes=kernel_axes)
    if not return_indices and not elements.requires_grad:
        return maximum
    # The indices descend to 1, so a max reduction selects the first one. Padding has index 0.
    spatial_numel = math.prod(sizes)
    descending_indices = spatial_numel - ops.arange(
        spatial_numel, dtype=dtypes.int32, device=x.backend
    )
    reverse_indices = _extract_kernel_elements(
        descending_indices.reshape(*[1] * (x.ndim - len(sizes) - 1), *sizes, 1), window_specs, 0
    )
    first_index = _first_max_index_op(elements, maximum, reverse_indices, kernel_axes=kernel_axes)
    result = _max_pool_op(elements, maximum, reverse_indices, first_index)
    return (result, (spatial_numel - first_index).long()) if return_indices else result


def _compute_avg_pool(
    name: str,
    x: Tensor,
    window_specs: Sequence[WindowSpec | AdaptiveWindowSpec],
    counted_padding: Sequence[int],
    divisor: int | None = None,
) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"{name} requires a floating-point input, got {x.dtype}; use .float()")
    rank = len(window_specs)
    divisors = [divisor, *[None if divisor is None else 1] * (rank - 1)]
    axes = list(map(_PoolingAxis, window_specs, x._shape[-rank:], counted_padding, divisors))
    if _should_fuse_reduction(axes):
        return _average_windows(axes, x)
    return compute_window_sums(x, axes, _average_windows)


def _average_windows(axes: Sequence[_PoolingAxis], x: Tensor) -> Tensor:
    """Return the window means of `x`, whose channels precede its spatial dimensions."""
    channels_last = upcast_half(x).movedim(-len(axes) - 1, -1)
    elements = _extract_kernel_elements(channels_last, [axis.spec for axis in axes], 0)
    window_sums = elements.sum(tuple(range(len(axes))))
    divisors = functools.reduce(np.multiply.outer, [axis.compute_divisors() for axis in axes])
    if (divisors == divisors.flat[0]).all():
        return cast_tensor(window_sums / int(divisors.flat[0]), x.dtype)
    return cast_tensor(window_sums / convert_operand(divisors.astype(float), window_sums), x.dtype)


def _convert_input(name: str, input: Operand, rank: int) -> Tensor:
    x = convert_operand(input)
    check_spatial_input(name, x, rank)
    return x


def _make_pooling_windows(
    x: Tensor,
    rank: int,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[WindowSpec]:
    resolved_stride = kernel_size if stride is None or stride in ((), []) else stride
    window_specs = make_window_specs(
        rank, kernel_size, resolved_stride, expand_to_rank("padding", padding, rank, 0), dilation
    )
    if any(spec.before > spec.size // 2 for spec in window_specs):
        raise ValueError(
            f"padding must be at most half of kernel_size, got padding={padding} and "
            f"kernel_size={kernel_size}"
        )
    if ceil_mode:
        window_specs = list(map(_apply_ceil_mode, window_specs, x._shape[-rank:]))
    for spec, length in zip(window_specs, x._shape[-rank:], strict=True):
        spec.count_windows(length)  # Raises if the kernel exceeds the padded input.
    return window_specs


def _apply_ceil_mode(spec: WindowSpec, length: int) -> WindowSpec:
    """Return `spec` with padding for a partial last window, if that starts inside the input."""
    count = spec._replace(after=spec.after + spec.stride - 1).count_windows(length)
    if (count - 1) * spec.stride >= spec.before + length:
        count -= 1
    return spec._replace(
        after=max(spec.after, spec.compute_covered_length(count) - spec.before - length)
    )


def _make_adaptive_windows(
    x: Tensor, rank: int, output_size: OutputSize
) -> list[WindowSpec | AdaptiveWindowSpec]:
    lengths = x._shape[-rank:]
    output_sizes = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    if len(output_sizes) != rank or any(count is not None and count < 1 for count in output_sizes):
        raise ValueError(
            f"output_size must be a positive integer or a sequence of {rank} positive integers, "
            f"got {output_size}"
        )
    pairs = [(length, count or length) for length, count in zip(lengths, output_sizes, strict=True)]
    return [
        AdaptiveWindowSpec(count) if n % count else WindowSpec(n // count, n // count)
        for n, count in pairs
    ]


def max_pool(
    rank: int,
    input: Operand,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """Compute the maximum of each window.

    Args:
        input: Shape `(N, C, *sizes)` or `(C, *sizes)`.
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows; None selects `kernel_size`.
        padding: The padding on both sides, at most half of `kernel_size`.
        dilation: The spacing between kernel elements.
        ceil_mode: Whether to include a last window that extends past the padded input.
        return_indices: Whether to also return the index of each maximum in the flattened channel.

    Returns:
        The pooled tensor, or `(pooled, indices)` if `return_indices` is True.

    Raises:
        ShapeError: If `input` has an invalid shape.
        ValueError: If a size argument is invalid.
    """
    x = _convert_input(f"max_pool{rank}d", input, rank)
    window_specs = _make_pooling_windows(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
    return _compute_max_pool(x, window_specs, return_indices)


def avg_pool(
    rank: int,
    input: Operand,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Compute the mean of each window.

    Args:
        input: Shape `(N, C, *sizes)` or `(C, *sizes)`.
        kernel_size: The window size, as one integer or one per spatial dimension.
        stride: The distance between consecutive windows; None selects `kernel_size`.
        padding: The padding on both sides, at most half of `kernel_size`.
        ceil_mode: Whether to include a last window that extends past the padded input.
        count_include_pad: Whether padded elements count toward the divisor.
        divisor_override: A non-zero divisor to use instead of the element count.

    Returns:
        The pooled tensor.

    Raises:
        TypeError: If `input` is not floating-point.
        ShapeError: If `input` has an invalid shape.
        ValueError: If a size argument is invalid.
    """
    if divisor_override == 0:
        raise ValueError(
            "divisor_override must be non-zero, got 0; pass None to divide by the window size"
        )
    name = f"avg_pool{rank}d"
    x = _convert_input(name, input, rank)
    window_specs = _make_pooling_windows(x, rank, kernel_size, stride, padding, 1, ceil_mode)
    counted_padding = [spec.before if count_include_pad else 0 for spec in window_specs]
    return _compute_avg_pool(name, x, window_specs, counted_padding, divisor_override)


def adaptive_max_pool(
    rank: int, input: Operand, output_size: OutputSize, return_indices: bool = False
) -> Tensor:
    """Compute the maximum of each window, with windows that produce `output_size`.

    Args:
        input: Shape `(N, C, *sizes)` or `(C, *sizes)`.
        output_size: The output size, as one integer or one per spatial dimension; None keeps the
            input size.
        return_indices: Whether to also return the index of each maximum in the flattened channel.

    Returns:
        The pooled tensor, or `(pooled, indices)` if `return_indices` is True.

    Raises:
        ShapeError: If `input` has an invalid shape.
        ValueError: If a size argument is invalid.
    """
    x = _convert_input(f"adaptive_max_pool{rank}d", input, rank)
    return _compute_max_pool(x, _make_adaptive_windows(x, rank, output_size), return_indices)


def adaptive_avg_pool(rank: int, input: Operand, output_size: OutputSize) -> Tensor:
    """Compute the mean of each window, with windows that produce `output_size`.

    Args:
        input: Shape `(N, C, *sizes)` or `(C, *sizes)`.
        output_size: The output size, as one integer or one per spatial dimension; None keeps the
            input size.

    Returns:
        The pooled tensor.

    Raises:
        TypeError: If `input` is not floating-point.
        ShapeError: If `input` has an invalid shape.
        ValueError: If a size argument is invalid.
    """
    name = f"adaptive_avg_pool{rank}d"
    x = _convert_input(name, input, rank)
    return _compute_avg_pool(name, x, _make_adaptive_windows(x, rank, output_size), [0] * rank)


max_pool1d, max_pool2d, max_pool3d = make_rank_variants(max_pool, "max_pool{}d")
avg_pool1d, avg_pool2d, avg_pool3d = make_rank_variants(avg_pool, "avg_pool{}d")
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = make_rank_variants(
    adaptive_max_pool, "adaptive_max_pool{}d"
)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = make_rank_variants(
    adaptive_avg_pool, "adaptive_avg_pool{}d"
)
