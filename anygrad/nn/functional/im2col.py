"""im2col and col2im for any number of spatial dimensions.

They take a namespace, so they serve both arrays and, with `TensorNamespace`, tensors. Callers store
the channels innermost, so that copies read long contiguous runs.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Array, Namespace, Shape
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import convert_operand
from anygrad.ops.creation import Sizes, parse_sizes

P = ParamSpec("P")
R = TypeVar("R")


def make_rank_variants(
    function: Callable[Concatenate[int, P], R], name: str
) -> list[Callable[P, R]]:
    """Return `function` with `rank` bound to 1, 2 and 3, named `name.format(rank)`.

    The variants share the docstring of `function`, which therefore omits `rank`.
    """
    variants: list[Callable[P, R]] = [partial(function, rank) for rank in (1, 2, 3)]
    for rank, variant in enumerate(variants, 1):
        variant.__name__, variant.__doc__ = name.format(rank), function.__doc__
        variant.__module__ = function.__module__
    return variants


def expand_to_rank(name: str, value: Sizes, rank: int, minimum: int) -> Shape:
    """Return the argument `name`, given as one integer or `rank` integers, as `rank` integers."""
    sizes = parse_sizes((value,))
    if len(sizes) not in (1, rank) or min(sizes) < minimum:
        raise ValueError(
            f"{name} must be an integer or a sequence of {rank} integers, each at least "
            f"{minimum}, got {value}"
        )
    return sizes * (rank // len(sizes))


class WindowSpec(NamedTuple):
    """Evenly spaced windows on one axis, which is first padded by `before` and `after`."""

    size: int
    stride: int
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def dilated_size(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def count_windows(self, length: int) -> int:
        max_start = self.before + length + self.after - self.dilated_size
        if max_start < 0:
            raise ShapeError(
                f"the dilated kernel size {self.dilated_size} exceeds the input size {length} "
                f"with padding {(self.before, self.after)}; use a larger input or more padding"
            )
        return max_start // self.stride + 1

    def compute_covered_length(self, count: int) -> int:
        """Return the padded length that `count` windows cover."""
        return (count - 1) * self.stride + self.dilated_size

    def compute_bounds(self, length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the start and stop index of each window, relative to the unpadded axis."""
        starts = np.arange(self.count_windows(length)) * self.stride - self.before
        return starts, starts + self.dilated_size

    def extract_windows(self, xp: Namespace, x: Array, axis: int) -> Array:
        """Return the windows of the padded `x` along `axis`, with their elements on a last axis."""
        return xp.windows(x, axis, self.size, self.stride, self.dilation)


class AdaptiveWindowSpec(NamedTuple):
    """`window_count` windows of unequal sizes. Shorter windows are padded."""

    window_count: int
    before: int = 0
    after: int = 1

    def compute_bounds(self, length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        boundaries = np.arange(self.window_count + 1) * length
        return boundaries[:-1] // self.window_count, -(-boundaries[1:] // self.window_count)

    def extract_windows(self, xp: Namespace, x: Tensor, axis: int) -> Tensor:
        length = x._shape[axis] - self.after
        starts, stops = (bounds[:, None] for bounds in self.compute_bounds(length))
        indices = starts + np.arange(np.max(stops - starts, initial=1))
        flat_indices = convert_operand(np.where(indices < stops, indices, length).ravel(), x)
        elements: Tensor = xp.take(x, flat_indices, axis)
        return elements.unflatten(axis, indices.shape).movedim(axis + 1, -1)


def make_window_specs(
    rank: int, kernel_size: Sizes, stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> list[WindowSpec]:
    """Return one `WindowSpec` per spatial dimension for PyTorch's window arguments."""
    sizes = expand_to_rank("kernel_size", kernel_size, rank, 1)
    strides = expand_to_rank("stride", stride, rank, 1)
    dilations = expand_to_rank("dilation", dilation, rank, 1)
    if not isinstance(padding, str):
        before = after = expand_to_rank("padding", padding, rank, 0)
    elif padding == "valid":
        before = after = (0,) * rank
    elif padding == "same" and max(strides) == 1:
        total_paddings = [d * (n - 1) for n, d in zip(sizes, dilations, strict=True)]
        before = tuple(total // 2 for total in total_paddings)
        after = tuple(map(operator.sub, total_paddings, before))
    else:
        raise ValueError(
            f"padding must be integers, 'valid', or 'same' with stride=1; got padding={padding!r} "
            f"and stride={stride}"
        )
    return list(map(WindowSpec, sizes, strides, dilations, before, after))


def check_spatial_input(name: str, x: Tensor, rank: int) -> None:
    if x.ndim not in (rank + 1, rank + 2) or 0 in x._shape[-rank:]:
        axes = "L" if rank == 1 else ", ".join("DHW"[-rank:])
        raise ShapeError(
            f"{name} requires an input of shape (N, C, {axes}) or (C, {axes}) with non-zero "
            f"spatial sizes, got {x._shape}"
        )


def _pad_axes(
    xp: Namespace,
    x: Array,
    pad_widths: Sequence[tuple[int, int]],
    first_axis: int,
    fill_value: float = 0,
) -> Array:
    """Pad consecutive axes from `first_axis` by `(before, after)`. A negative amount crops."""
    amounts = dict(enumerate(pad_widths, first_axis))
    shape, source_slices, target_slices = [], [], []
    for axis, size in enumerate(x.shape):
        before, after = amounts.get(axis, (0, 0))
        start = max(-before, 0)
        stop = max(size + min(after, 0), start)
        shape.append(before + size + after)
        source_slices.append(slice(start, stop, 1))
        target_slices.append(slice(start + before, stop + before, 1))
    cropped_shape = tuple(key.stop - key.start for key in source_slices)
    if 0 in cropped_shape:
        return xp.full(tuple(shape), fill_value, dtype=x.dtype)
    if cropped_shape != x.shape:
        x = xp.get_slice(x, tuple(source_slices))
    if cropped_shape == tuple(shape):
        return x
    return xp.set_slice(xp.full(tuple(shape), fill_value, dtype=x.dtype), x, tuple(target_slices))


def im2col(
    xp: Namespace,
    x: Array,
    window_specs: Sequence[WindowSpec | AdaptiveWindowSpec],
    first_axis: int,
    fill_value: float = 0,
) -> Array:
    """Replace the axes from `first_axis` by the window counts, and append the kernel's axes."""
    pad_widths = [(spec.before, spec.after) for spec in window_specs]
    x = _pad_axes(xp, x, pad_widths, first_axis, fill_value)
    for axis, spec in enumerate(window_specs, first_axis):
        x = spec.extract_windows(xp, x, axis)
    return x


def col2im(
    xp: Namespace, x: Array, window_specs: Sequence[WindowSpec], first_axis: int, sizes: Shape
) -> Array:
    """Sum the windows into axes of `sizes`, from `first_axis`. This is the adjoint of `im2col`."""
    pad_widths: list[tuple[int, int]] = []
    for i, spec in reversed(list(enumerate(window_specs))):
        length = spec.compute_covered_length(x.shape[first_axis + i])
        x = xp.overlap_add(x, first_axis + i, length, spec.stride, spec.dilation)
        pad_widths.insert(0, (-spec.before, spec.before + sizes[i] - length))
    return _pad_axes(xp, x, pad_widths, first_axis)
