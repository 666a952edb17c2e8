"""Plans convolutions that have one input channel in each group.

All three ops are correlations of arrays with equal channel counts. With a channel multiplier, the
input is first repeated, or its gradient is summed afterwards, through the workspace.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from anygrad.backend import Shape
from anygrad.backend.extern import ConvolutionOptions, ExternOp, TensorSpec
from anygrad.compiler.ir.strides import find_largest_divisor, get_contiguous_strides
from anygrad_numpy.codegen.ir_builder import LLVM_TYPES
from anygrad_numpy.kernels.convolution_regions import iter_adjoint_phases
from anygrad_numpy.kernels.depthwise_emitters import (
    SEGMENT_WIDTH,
    WORKSPACE,
    Axis,
    TileConfig,
    emit_correlation,
    emit_weight_grad_partials,
)
from anygrad_numpy.kernels.depthwise_layout import emit_strided_sum, emit_weight_grad_total
from anygrad_numpy.kernels.plans import KernelLaunch, KernelPlan

if TYPE_CHECKING:
    from anygrad_numpy.codegen.jit import CpuInfo

_ITEM_SIZES = {"float32": 4, "float64": 8}
_RESULT = 2  # The index of the result among the pointers.
_MAX_UNROLLED_TAPS = 7  # With a tile of 8 sums and a source vector, they fill 16 registers.
_TILE_WIDTHS = (8, 7, 6, 4, 1)  # Each divides `SEGMENT_WIDTH`.
_WEIGHT_GRAD_TILE_WIDTH = 4
_MIN_SPLIT_CHANNELS = 128
_MIN_TASK_COUNT = 32  # With fewer blocks of rows, the channels are split too.
_MIN_BLOCK_PIXELS = 256  # Amortises clearing and adding a task's partial sums.
_MAX_BLOCK_ITEMS = 512  # Bounds the rounding error of a partial sum.
_TARGET_BLOCK_COUNT = 64
_MAX_PARTIAL_SUM_COUNT = 2**24  # Fewer blocks are used if the weight is large.


def is_depthwise(op: ExternOp, shapes: tuple[Shape, ...]) -> bool:
    """Return whether the convolution `op` has several groups, of one input channel each."""
    weight_shape = op.result_shapes[0] if op.name == "convolution_weight_grad" else shapes[1]
    return weight_shape[-1] == 1 and cast(ConvolutionOptions, op.options).groups > 1


def make_plan(
    op: ExternOp, operands: tuple[TensorSpec, ...], cpu: CpuInfo, thread_count: int
) -> KernelPlan:
    (shape,), dtype = op.result_shapes, operands[0].dtype
    result = TensorSpec(shape, get_contiguous_strides(shape), dtype)
    channel_count = shape[-1] if op.name == "convolution" else operands[0].shape[-1]
    planner = _Planner(cast(ConvolutionOptions, op.options), dtype, channel_count, cpu)
    if op.name == "convolution":
        planner.add_output(operands[0], operands[1], result)
    elif op.name == "convolution_input_grad":
        planner.add_input_grad(operands[0], operands[1], result)
    else:
        planner.add_weight_grad(operands[0], operands[1], result)
    workspace_bytes = planner.workspace_size * _ITEM_SIZES[dtype]
    return KernelPlan(tuple(planner.launches), (result,), workspace_bytes)


def _count_items(shape: Shape) -> int:
    """Return the number of work items for an output whose batch and spatial sizes are `shape`."""
    return math.prod(shape[:-1]) * max(shape[-1] // SEGMENT_WIDTH, 1)


def _split_into_phases(axis: Axis) -> list[tuple[Axis, int, int]]:
    """Return the adjoint of `axis` as correlations of stride 1, with output and weight offsets."""
    phases = []
    for pixels, taps, origin, output_index, tap_index in iter_adjoint_phases(
        axis.source_size, axis.tap_count, axis.stride, axis.dilation, -axis.origin
    ):
        adjoint = Axis(
            output_size=pixels.size,
            source_size=axis.output_size,
            tap_count=taps.size,
            origin=origin,
            stride=1,
            dilation=taps.source_step,
            output_stride=axis.source_stride * pixels.other_step,
            source_stride=axis.output_stride,
            weight_stride=axis.weight_stride * taps.other_step,
        )
        phases.append((adjoint, output_index * axis.source_stride, tap_index * axis.weight_stride))
    return phases


class _Planner:
    """Collects launches and their workspace. Sizes and offsets count elements."""

    def __init__(
        self, options: ConvolutionOptions, dtype: str, channel_count: int, cpu: CpuInfo
    ) -> None:
        self.launches: list[KernelLaunch] = []
        self.workspace_size = 0
        self._options, self._channel_count = options, channel_count
        self._multiplier = channel_count // options.groups
        self._element_type = LLVM_TYPES[dtype]
        register_lanes = cpu.vector_bytes // _ITEM_SIZES[dtype]
        self._lane_count = min(register_lanes, 1 << channel_count.bit_length() - 1)

    def add_output(self, x: TensorSpec, weight: TensorSpec, output: TensorSpec) -> None:
        self._add_weight_packing(weight)
        x, source_index, source_offset = self._repeat_channels(x, 0)
        axes = self._make_axes(x, output, weight.shape[1:-1], self._channel_count)
        self._add_correlation(axes, (source_offset, 0, 0), source_index, _RESULT)

    def add_input_grad(self, grad: TensorSpec, weight: TensorSpec, result: TensorSpec) -> None:
        self._add_weight_packing(weight)
        output, output_index, start = result, _RESULT, 0
        if self._multiplier > 1:
            output, output_index, start = self._allocate_repeated(result)
        axes = self._make_axes(output, grad, weight.shape[1:-1], self._channel_count)
        for phases in itertools.product(*map(_split_into_phases, axes)):
            phase_axes, output_offsets, weight_offsets = zip(*phases, strict=True)
            offsets = (0, start + sum(output_offsets), sum(weight_offsets))
            self._add_correlation(phase_axes, offsets, 0, output_index)
        if self._multiplier > 1:
            strides = (*output.strides[:-1], self._multiplier)
            self._add_strided_sum(
                result.shape, strides, (WORKSPACE, start), (_RESULT, 0), self._multiplier
            )

    def add_weight_grad(self, grad: TensorSpec, x: TensorSpec, result: TensorSpec) -> None:
        channel_count, lane_count = self._channel_count, self._lane_count
        vector_count, tap_count = -(-channel_count // lane_count), math.prod(result.shape[1:])
        item_count = _count_items(grad.shape[:-1])
        target_count = min(
            _TARGET_BLOCK_COUNT, -(-_MAX_PARTIAL_SUM_COUNT // (tap_count * channel_count))
        )
        block_item_count = max(
            -(-_MIN_BLOCK_PIXELS // min(grad.shape[-2], SEGMENT_WIDTH)),
            min(-(-item_count // target_count), _MAX_BLOCK_ITEMS),
        )
        block_count = -(-item_count // block_item_count)
        channel_block_count = min(
            -(-channel_count // _MIN_SPLIT_CHANNELS), max(_MIN_TASK_COUNT // block_count, 1)
        )
        block_channel_count = -(-vector_count // channel_block_count) * lane_count
        channel_block_count = -(-channel_count // block_channel_count)
        partial_size = tap_count * block_channel_count
        block_stride = channel_block_count * partial_size
        self._allocate(block_count * block_stride)

        x, source_index, source_offset = self._repeat_channels(x, 1)
        axes = self._make_axes(x, grad, result.shape[1:-1], block_channel_count)
        config = self._make_config(axes[-1], _WEIGHT_GRAD_TILE_WIDTH, source_index, 0)
        blocking = (item_count, block_item_count, block_channel_count, partial_size)
        self.launches.append(
            KernelLaunch(
                emit_weight_grad_partials,
                (config,),
                (*blocking, channel_count, source_offset, 0, 0, *itertools.chain(*axes)),
                block_count * channel_block_count,
                self._estimate_cycles(axes),
            )
        )
        partial_layout = (block_channel_count, partial_size, block_stride, block_count)
        self.launches.append(
            KernelLaunch(
                emit_weight_grad_total,
                (self._element_type, lane_count),
                (channel_count, tap_count, *partial_layout),
                channel_count // lane_count,
                vector_count * tap_count * (3 * block_count + lane_count),
            )
        )

    def _allocate(self, size: int) -> int:
        """Return the offset of `size` new workspace elements, aligned to a cache line."""
        offset = self.workspace_size
        self.workspace_size += size + -size % 16
        return offset

    def _allocate_repeated(self, x: TensorSpec) -> tuple[TensorSpec, int, int]:
        """Return the layout, pointer index and offset of `x` with the output's channel count."""
        shape = (*x.shape[:-1], self._channel_count)
        spec = TensorSpec(shape, get_contiguous_strides(shape), x.dtype)
        return spec, WORKSPACE, self._allocate(math.prod(shape))

    def _repeat_channels(self, x: TensorSpec, index: int) -> tuple[TensorSpec, int, int]:
        """Return operand `index` as `_allocate_repeated` does, with each channel repeated."""
        if self._multiplier == 1:
            return x, index, 0
        repeated, _, offset = self._allocate_repeated(x)
        shape, strides = (*x.shape, self._multiplier), (*x.strides, 0)
        self._add_strided_sum(shape, strides, (index, 0), (WORKSPACE, offset))
        return repeated, WORKSPACE, offset

    def _add_weight_packing(self, weight: TensorSpec) -> None:
        """Copy the weight to the start of the workspace, as `(*kernel, channels)`."""
        shape, strides = ((*x[1:-1], x[0]) for x in (weight.shape, weight.strides))
        offset = self._allocate(math.prod(shape))
        self._add_strided_sum(shape, strides, (1, 0), (WORKSPACE, offset))

    def _add_strided_sum(
        self,
        shape: Shape,
        strides: Shape,
        source: tuple[int, int],
        result: tuple[int, int],
        term_count: int = 1,
    ) -> None:
        """`source` and `result` are pairs of a pointer index and an offset."""
        layout = itertools.chain(*zip(shape, strides, strict=True))
        self.launches.append(
            KernelLaunch(
                emit_strided_sum,
                (self._element_type, source[0], result[0], term_count == 1),
                (source[1], result[1], term_count, *layout),
                math.prod(shape[:-2]),
                math.prod(shape) * term_count,
            )
        )

    def _make_axes(
        self, x: TensorSpec, output: TensorSpec, kernel_shape: Shape, tap_stride: int
    ) -> list[Axis]:
        """Return the batch and spatial axes of the forward convolution."""
        options = self._options
        fields = (
            output.shape[:-1],
            x.shape[:-1],
            (1, *kernel_shape),
            (0, *[-padding for padding in options.padding_before]),
            (1, *options.stride),
            (1, *options.dilation),
            output.strides[:-1],
            x.strides[:-1],
            (0, *get_contiguous_strides((*kernel_shape, tap_stride))[:-1]),
        )
        return [Axis(*values) for values in zip(*fields, strict=True)]

    def _make_config(
        self, axis: Axis, tile_width: int, source_index: int, output_index: int
    ) -> TileConfig:
        has_overlap = axis.dilation == 1 and axis.stride <= 2
        tap_count = find_largest_divisor(axis.tap_count, _MAX_UNROLLED_TAPS if has_overlap else 1)
        last_column = (
            axis.origin
            + (axis.output_size - 1) * axis.stride
            + (axis.tap_count - 1) * axis.dilation
        )
        padding = max(-axis.origin, last_column + 1 - axis.source_size, 0)
        return TileConfig(
            self._element_type,
            self._lane_count,
            tile_width,
            tap_count,
            axis.stride if tap_count > 1 else 0,
            tap_count != axis.tap_count,
            min(padding, tile_width + tap_count),
            source_index,
            output_index,
        )

    def _estimate_cycles(self, axes: Sequence[Axis]) -> int:
        vector_count = math.prod(axis.output_size for axis in axes) * self._channel_count
        return vector_count // self._lane_count * (4 + math.prod(x.tap_count for x in axes) // 2)

    def _add_correlation(
        self, axes: Sequence[Axis], offsets: Shape, source_index: int, output_index: int
    ) -> None:
        """`offsets` are those of the source, the output and the packed weights."""
        width = axes[-1].output_size
        tile_width = min(
            (size for size in _TILE_WIDTHS if size <= width),
            key=lambda size: -(-width // size) * (size + 2),
        )
        self.launches.append(
            KernelLaunch(
                emit_correlation,
                (self._make_config(axes[-1], tile_width, source_index, output_index),),
                (self._channel_count, *offsets, *itertools.chain(*axes)),
                _count_items(tuple(axis.output_size for axis in axes)),
                self._estimate_cycles(axes),
            )
        )
