"""The kernel family of `convolution` and its two gradients."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, cast

from anygrad.backend import Shape
from anygrad.backend.extern import ConvolutionOptions, ExternOp, TensorSpec
from anygrad.compiler.ir.strides import get_contiguous_strides
from anygrad_numpy.kernels import convolution_winograd as winograd, depthwise
from anygrad_numpy.kernels.convolution_direct import make_direct_grad_launch, make_direct_launch
from anygrad_numpy.kernels.convolution_regions import BOX_RANK, Convolution
from anygrad_numpy.kernels.convolution_tiles import (
    FLAG_BYTES,
    TileShape,
    choose_tile_shape,
    get_target_task_count,
    make_panels,
)
from anygrad_numpy.kernels.convolution_weights import make_pack_launch, make_unpack_launch
from anygrad_numpy.kernels.plans import KernelPlan

if TYPE_CHECKING:
    from anygrad_numpy.codegen.jit import CpuInfo

_MAX_ROW_COUNT = 2**16  # The products of one window are summed sequentially.
_MAX_TAP_COUNT = 2**12  # It bounds the number of regions.
_MAX_STRIDED_CHANNELS = 4
_MAX_PIXELS_PER_SPLIT = 2**14
_MIN_PIXELS_PER_SPLIT = 256
_MAX_SPLIT_BYTES = 2**26


def supports_op(op: ExternOp, shapes: tuple[Shape, ...], dtype: str) -> bool:
    all_shapes = (*shapes, *op.result_shapes)
    if dtype not in ("float32", "float64") or any(0 in shape for shape in all_shapes):
        return False
    if depthwise.is_depthwise(op, shapes):
        return True
    output_count, *kernel_shape, input_count = all_shapes[2 if _is_weight_grad(op) else 1]
    tap_count = math.prod(kernel_shape)
    channel_count = max(input_count, output_count // _get_options(op).groups)
    return (
        len(kernel_shape) < BOX_RANK
        and tap_count <= _MAX_TAP_COUNT
        and tap_count * channel_count <= _MAX_ROW_COUNT
    )


def get_dim_order(op: ExternOp, ndim: int) -> Shape:
    """Return row-major order, which stores the channels innermost."""
    return tuple(range(ndim))


def can_read(op: ExternOp, index: int, operand: TensorSpec) -> bool:
    """Return whether `operand` is the weight, has contiguous channels, or is a narrow source."""
    is_weight = index == 1 and not _is_weight_grad(op)
    if is_weight or operand.shape[-1] == 1 or operand.strides[-1] == 1:
        return True
    is_source = index == _is_weight_grad(op)
    return is_source and _get_options(op).groups == 1 and operand.shape[-1] <= _MAX_STRIDED_CHANNELS


def make_plan(
    op: ExternOp, operands: tuple[TensorSpec, ...], cpu: CpuInfo, thread_count: int
) -> KernelPlan:
    if depthwise.is_depthwise(op, tuple(x.shape for x in operands)):
        return depthwise.make_plan(op, operands, cpu, thread_count)
    (shape,), options, dtype = op.result_shapes, _get_options(op), operands[0].dtype
    if _is_weight_grad(op):
        # A parameter's memory order, so that the optimizer reads both arrays sequentially.
        order = (0, len(shape) - 1, *range(1, len(shape) - 1))
        weight = TensorSpec(shape, get_contiguous_strides(shape, order), dtype)
        convolution = Convolution(operands[1], weight, operands[0], options, is_adjoint=False)
        return _make_grad_plan(convolution, choose_tile_shape(convolution, cpu), thread_count)
    destination = TensorSpec(shape, get_contiguous_strides(shape), dtype)
    is_adjoint = op.name == "convolution_input_grad"
    convolution = Convolution(operands[0], operands[1], destination, options, is_adjoint)
    return _make_image_plan(convolution, choose_tile_shape(convolution, cpu), thread_count)


def _is_weight_grad(op: ExternOp) -> bool:
    return op.name == "convolution_weight_grad"


def _get_options(op: ExternOp) -> ConvolutionOptions:
    return cast(ConvolutionOptions, op.options)


def _count_packed_bytes(convolution: Convolution, tile: TileShape) -> int:
    panel_count: int = make_panels(convolution, tile).panel_count
    return panel_count * convolution.row_count * tile.width * tile.item_size


def _make_image_plan(convolution: Convolution, tile: TileShape, thread_count: int) -> KernelPlan:
    """Return the plan of the output or of the input gradient."""
    launches, flag_count, byte_count = [], 0, _count_packed_bytes(convolution, tile)
    if winograd.is_winograd_faster(convolution):
        launch, byte_count = winograd.make_winograd_launch(convolution, tile, thread_count)
        launches = [make_pack_launch(convolution, tile, 0, winograd.WEIGHT_TRANSFORM), launch]
        flag_count = launch.task_count
    launches.append(make_pack_launch(convolution, tile, flag_count))
    launches.append(make_direct_launch(convolution, tile, flag_count))
    return KernelPlan(tuple(launches), (convolution.destination,), FLAG_BYTES + byte_count)


def _make_grad_plan(convolution: Convolution, tile: TileShape, thread_count: int) -> KernelPlan:
    """Return the plan of the weight gradient. Its sum is split for accuracy and parallelism."""
    pixel_count = math.prod(convolution.destination.shape[:-1])
    packed_bytes = _count_packed_bytes(convolution, tile)
    max_split_count = max(_MAX_SPLIT_BYTES // packed_bytes, 1)
    split_count = min(-(-pixel_count // _MAX_PIXELS_PER_SPLIT), max_split_count)
    if winograd.is_winograd_faster(convolution):
        launch, byte_count, split_count = winograd.make_winograd_grad_launch(
            convolution, tile, thread_count, split_count
        )
        launches, flag_count = [launch], launch.task_count
    else:
        task_count = get_target_task_count(thread_count)
        parallel_count = -(-task_count // make_panels(convolution, tile).panel_count)
        split_count = max(split_count, min(parallel_count, pixel_count // _MIN_PIXELS_PER_SPLIT))
        launches, flag_count, byte_count = [], 0, split_count * packed_bytes
    launches.append(
        make_direct_grad_launch(convolution, tile, thread_count, split_count, flag_count)
    )
    launches.append(make_unpack_launch(convolution, tile, split_count))
    return KernelPlan(tuple(launches), (convolution.weight,), FLAG_BYTES + byte_count)
