"""Plans the `rnn` and `rnn_backward` ops: pack the weights, and then run the time loop."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, cast

from anygrad.backend import Shape
from anygrad.backend.extern import ExternOp, TensorSpec
from anygrad.backend.extern_rnn import RnnOptions, get_rnn_signature
from anygrad.compiler.ir.strides import get_contiguous_strides
from anygrad_numpy.kernels.plans import KernelLaunch, KernelPlan
from anygrad_numpy.kernels.rnn_loop import SCRATCH_STATE_COUNT, LoopArguments, emit_loop_kernel
from anygrad_numpy.kernels.rnn_matmul import (
    MAX_TILE_ROW_COUNT,
    VectorFormat,
    emit_pack_kernel,
    round_up,
)

if TYPE_CHECKING:
    from anygrad_numpy.codegen.jit import CpuInfo

_ELEMENT_FORMATS = {"float32": ("float", 4), "float64": ("double", 8)}
_MAX_SINGLE_STEP_WEIGHT_SIZE = 2**16  # Above this, packing costs more than one step gains.
_CYCLES_PER_GATE = 4


def supports_op(op: ExternOp, shapes: tuple[Shape, ...], dtype: str) -> bool:
    (row_count, _), (batch_size, _) = op.result_shapes[:2]
    if row_count == batch_size and math.prod(shapes[0]) > _MAX_SINGLE_STEP_WEIGHT_SIZE:
        return False
    return dtype in _ELEMENT_FORMATS and row_count > 0


def get_dim_order(op: ExternOp, ndim: int) -> Shape:
    return tuple(range(ndim))


def can_read(op: ExternOp, index: int, operand: TensorSpec) -> bool:
    return operand.strides == get_contiguous_strides(operand.shape)


def make_plan(
    op: ExternOp, operands: tuple[TensorSpec, ...], cpu: CpuInfo, thread_count: int
) -> KernelPlan:
    options, dtype = cast(RnnOptions, op.options), operands[0].dtype
    operand_names, _ = get_rnn_signature(op.name, options)
    shapes = {name: x.shape for name, x in zip(operand_names, operands, strict=True)}
    element_type, item_size = _ELEMENT_FORMATS[dtype]
    lane_count = cpu.vector_bytes // item_size
    # NEON has 32 narrow registers and up to four FMA units, which need a wider tile.
    panel_width = lane_count * (4 if (cpu.vector_bytes, cpu.register_count) == (16, 32) else 2)
    vector_format, is_forward = (
        VectorFormat(element_type, lane_count, panel_width),
        op.name == "rnn",
    )

    launches, offsets = [], [0]
    for index in range(1 + options.has_projection):
        shape = operands[index].shape
        k_size, column_count = shape[::-1] if is_forward else shape
        padded_column_count = round_up(column_count, panel_width)
        size = round_up(k_size, lane_count) * padded_column_count
        config, arguments = (index, is_forward, vector_format), (k_size, column_count, offsets[-1])
        panel_count = padded_column_count // panel_width
        launches.append(KernelLaunch(emit_pack_kernel, config, arguments, panel_count, size // 2))
        offsets.append(offsets[-1] + size)

    (row_count, _), (batch_size, output_size) = op.result_shapes[:2]
    gate_size = shapes["weight_hh"][0]
    hidden_size = shapes["weight_hr"][1] if options.has_projection else output_size
    padded_hidden_size = round_up(hidden_size, panel_width)
    scratch_stride = SCRATCH_STATE_COUNT * padded_hidden_size + round_up(gate_size, panel_width)
    task_count = min(thread_count, batch_size)
    if options.is_packed:  # The first rows have the most steps, so smaller tasks balance better.
        task_count = max(task_count, min(2 * thread_count, batch_size // MAX_TILE_ROW_COUNT))
    loop_arguments = LoopArguments(
        task_count,
        batch_size,
        step_count=shapes["step_offsets"][0] - 1 if options.is_packed else row_count // batch_size,
        is_descending=int(options.is_reversed == is_forward),
        hidden_size=hidden_size,
        output_size=output_size,
        weight_hr_offset=offsets[1],
        scratch_offset=offsets[-1],
        scratch_stride=scratch_stride,
        padded_hidden_size=padded_hidden_size,
    )
    # The direction is a run-time argument, so both directions share their code.
    loop_config = op.name, options._replace(is_reversed=False), vector_format
    cycles = row_count * (offsets[-1] // (2 * lane_count) + gate_size * _CYCLES_PER_GATE)
    launches.append(KernelLaunch(emit_loop_kernel, loop_config, loop_arguments, task_count, cycles))
    results = tuple(TensorSpec(x, get_contiguous_strides(x), dtype) for x in op.result_shapes)
    workspace_size = offsets[-1] + batch_size * scratch_stride
    return KernelPlan(tuple(launches), results, workspace_size * item_size)
