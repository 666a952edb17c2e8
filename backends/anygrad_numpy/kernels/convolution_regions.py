"""Splits the pixels of a convolution into regions that each use one set of kernel taps.

No tap of a region reads the padding or a zero that a stride inserts, so the kernels need no
bounds checks and no padded copy. The source is the array that the windows slide over, and the
destination has one pixel for each window. For the input gradient, the source is the output
gradient.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anygrad.backend import Shape
from anygrad.backend.extern import ConvolutionOptions, TensorSpec

BOX_RANK = 4  # Three spatial axes, and the batch or the channels.
_MIN_INNER_LOOP_SIZE = 8


class Convolution(NamedTuple):
    """The operands of one op by role. `is_adjoint` marks the input gradient."""

    source: TensorSpec
    weight: TensorSpec
    destination: TensorSpec
    options: ConvolutionOptions
    is_adjoint: bool

    @property
    def channel_count(self) -> int:
        """The number of source channels in a group."""
        return self.source.shape[-1] // self.options.groups

    @property
    def column_count(self) -> int:
        """The number of destination channels in a group."""
        return self.destination.shape[-1] // self.options.groups

    @property
    def kernel_shape(self) -> Shape:
        return self.weight.shape[1:-1]

    @property
    def row_count(self) -> int:
        """The number of rows of a group's weight matrix, one for each tap and channel."""
        return math.prod(self.kernel_shape) * self.channel_count


class Axis(NamedTuple):
    """A loop that advances the source and one other array. Steps count elements."""

    size: int
    source_step: int
    other_step: int


class Region(NamedTuple):
    """Pixels and the taps that they share. Offsets are those of the first pixel and tap."""

    pixels: tuple[Axis, ...]  # Its other array is the destination.
    taps: tuple[Axis, ...]  # With the channels. Its other array is the weight matrix, in rows.
    source_offset: int
    destination_offset: int
    first_row: int

    @property
    def pixel_count(self) -> int:
        return math.prod(axis.size for axis in self.pixels)

    @property
    def row_count(self) -> int:
        return math.prod(axis.size for axis in self.taps)


class Segment(NamedTuple):
    """One spatial axis of a region, in indices along that axis."""

    pixels: Axis
    taps: Axis
    source_index: int
    destination_index: int
    tap_index: int


def make_regions(convolution: Convolution) -> list[Region]:
    source, _, destination, _, _ = convolution
    kernel_shape, channel_count = convolution.kernel_shape, convolution.channel_count
    segments_by_axis = []
    for axis in range(len(kernel_shape)):
        source_stride = source.strides[axis + 1]
        destination_stride = destination.strides[axis + 1]
        row_stride = math.prod(kernel_shape[axis + 1 :]) * channel_count
        segments_by_axis.append(
            [
                Region(
                    (_scale_axis(segment.pixels, source_stride, destination_stride),),
                    (_scale_axis(segment.taps, source_stride, row_stride),),
                    segment.source_index * source_stride,
                    segment.destination_index * destination_stride,
                    segment.tap_index * row_stride,
                )
                for phase in _iter_phases(convolution, axis)
                for segment in _split_at_padding(phase, source.shape[axis + 1])
            ]
        )
    batch = Axis(source.shape[0], source.strides[0], destination.strides[0])
    channels = Axis(channel_count, source.strides[-1], 1)
    return [
        Region(
            _coalesce_axes([batch, *(x.pixels[0] for x in segments)]),
            _order_tap_axes(_coalesce_axes([*(x.taps[0] for x in segments), channels])),
            sum(x.source_offset for x in segments),
            sum(x.destination_offset for x in segments),
            sum(x.first_row for x in segments),
        )
        for segments in itertools.product(*segments_by_axis)
    ]


def _scale_axis(axis: Axis, source_stride: int, other_stride: int) -> Axis:
    return Axis(axis.size, axis.source_step * source_stride, axis.other_step * other_stride)


def _iter_phases(convolution: Convolution, axis: int) -> Iterator[Segment]:
    """Yield the segments of `axis` for an unbounded source. Source steps are positive."""
    options, size = convolution.options, convolution.destination.shape[axis + 1]
    stride, dilation = options.stride[axis], options.dilation[axis]
    padding, kernel_size = options.padding_before[axis], convolution.kernel_shape[axis]
    if convolution.is_adjoint:
        yield from iter_adjoint_phases(size, kernel_size, stride, dilation, padding)
    else:
        yield Segment(Axis(size, stride, 1), Axis(kernel_size, dilation, 1), -padding, 0, 0)


def iter_adjoint_phases(
    size: int, kernel_size: int, stride: int, dilation: int, padding: int
) -> Iterator[Segment]:
    """Yield the input gradient along an axis of `size`, as correlations of stride 1.

    The indices that are congruent modulo `stride` receive the same taps.
    """
    divisor = math.gcd(stride, dilation)
    for phase in range(min(stride, size)):
        taps = [i for i in range(kernel_size) if (phase + padding - i * dilation) % stride == 0]
        last_tap = max(taps, default=0)
        yield Segment(
            Axis(len(range(phase, size, stride)), 1, stride),
            Axis(len(taps), dilation // divisor, -stride // divisor),
            (phase + padding - last_tap * dilation) // stride,
            phase,
            last_tap,
        )


def _split_at_padding(segment: Segment, source_size: int) -> Iterator[Segment]:
    """Split `segment` wherever a tap enters or leaves `range(source_size)`."""
    pixels, taps = segment.pixels, segment.taps
    boundaries = {0, pixels.size}
    for tap, edge in itertools.product(range(taps.size), (0, source_size)):
        distance = edge - segment.source_index - tap * taps.source_step
        boundaries.add(min(max(-(-distance // pixels.source_step), 0), pixels.size))
    for start, stop in itertools.pairwise(sorted(boundaries)):
        source_index = segment.source_index + start * pixels.source_step
        first_tap = max(-(source_index // taps.source_step), 0)
        stop_tap = min(-((source_index - source_size) // taps.source_step), taps.size)
        yield Segment(
            pixels._replace(size=stop - start),
            taps._replace(size=max(stop_tap - first_tap, 0)),
            source_index + first_tap * taps.source_step,
            segment.destination_index + start * pixels.other_step,
            segment.tap_index + first_tap * taps.other_step,
        )


def _order_tap_axes(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Make the longest axis the innermost loop, if there are too few channels to fill one."""
    if axes[-1].size >= _MIN_INNER_LOOP_SIZE:
        return axes
    return tuple(sorted(axes, key=lambda axis: axis.size))


def _coalesce_axes(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """Merge adjacent axes where possible, and prepend axes of size 1 up to `BOX_RANK`."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1][1:] == (axis.size * axis.source_step, axis.size * axis.other_step):
            merged[-1] = axis._replace(size=merged[-1].size * axis.size)
        elif axis.size != 1:
            merged.append(axis)
    return (*[Axis(1, 0, 0)] * (BOX_RANK - len(merged)), *merged)
