"""Thread mapping of untiled loops.

Without reductions, each thread computes one or a few output elements. With reductions, a thread
group computes each output element: its lanes partition the reduction, and all receive the result.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from anygrad.backend import Shape
from anygrad.compiler.ir.expr import AffineIndex
from anygrad_cupy.codegen.cost_model import (
    THREADS_PER_BLOCK,
    WARP_SIZE,
    WARPS_PER_BLOCK,
    KernelCost,
    ceil_div,
    estimate_load_cycles,
    floor_power_of_two,
    get_resident_thread_count,
)
from anygrad_cupy.codegen.loop_features import LoopFeatures

MAX_ELEMENTS_PER_THREAD = 4  # So that each thread has several loads in flight.
_SCALAR_UNROLL_FACTOR = 8  # Doubled in block-fused loops, which have spare registers.
_VECTOR_UNROLL_FACTOR = 4
_MAX_LANES_PER_THREAD = 8
_MAX_ELEMENTS_IN_REGISTERS = 64
_MIN_REDUCTION_ELEMENTS_PER_THREAD = 4
_MAX_SERIAL_REDUCTION_SIZE = 16  # The cache absorbs uncoalesced loads of up to this many elements.
_FLOATS_PER_SECTOR = 8  # The granularity of a global memory transaction.


class ReductionConfig(NamedTuple):
    group_size: int
    lane_stride: int  # The difference in thread index between adjacent lanes of a group.
    elements_per_thread: int  # Output elements per thread group.
    unroll_factor: int  # Reduction elements whose loads a thread has in flight.
    cost: KernelCost


def select_reduction_config(
    features: LoopFeatures, block_shape: Shape, is_single_block: bool
) -> ReductionConfig:
    """Return the configuration for `block_shape`, on the whole GPU or else in one block."""
    output_count = math.prod(block_shape)
    thread_count = THREADS_PER_BLOCK if is_single_block else get_resident_thread_count()
    group_size = lane_stride = elements_per_thread = 1
    vector_width = features.vector_width
    if vector_width > 1:
        unroll_factor = _VECTOR_UNROLL_FACTOR
    else:
        unroll_factor = 2 * _SCALAR_UNROLL_FACTOR if is_single_block else _SCALAR_UNROLL_FACTOR
    if features.reductions:
        group_size, lane_stride = _select_thread_group(features, output_count, thread_count)
    # A group that spans warps needs barriers, which would serialize a thread's elements.
    fits_in_warp = group_size == 1 or group_size * lane_stride <= WARP_SIZE
    if is_single_block and fits_in_warp and not any(x.is_sparse for x in features.reductions):
        element_count = sum(ceil_div(x.element_count, group_size) for x in features.reductions)
        max_elements = (
            min(_MAX_ELEMENTS_IN_REGISTERS // element_count, 2 * MAX_ELEMENTS_PER_THREAD)
            if element_count
            else MAX_ELEMENTS_PER_THREAD
        )
        elements_per_thread = min(
            ceil_div(output_count * group_size, THREADS_PER_BLOCK), floor_power_of_two(max_elements)
        )
    elif not features.reductions and output_count >= 2 * MAX_ELEMENTS_PER_THREAD * thread_count:
        elements_per_thread = MAX_ELEMENTS_PER_THREAD
    if vector_width > 1:
        elements_per_thread = min(
            elements_per_thread, 1 if features.reductions else _MAX_LANES_PER_THREAD // vector_width
        )
    serial_load_count, compute_cycles = 1, elements_per_thread * estimate_pointwise_cycles(features)
    for element_count, _, (reads, op_count) in features.reductions:
        is_inner = group_size > 1 and lane_stride == 1
        load_cycles = sum(
            estimate_load_cycles(_get_innermost_stride(a.inner if is_inner else a.strides))
            * (elements_per_thread if _is_loop_variant(a, block_shape) else 1)
            for a in reads
        )
        serial_load_count += ceil_div(element_count, group_size * unroll_factor)
        compute_cycles += (
            WARPS_PER_BLOCK
            * ceil_div(element_count, group_size)
            * (load_cycles + elements_per_thread * (op_count // 8))
        )
        compute_cycles += WARPS_PER_BLOCK * elements_per_thread * group_size.bit_length()
    block_count = ceil_div(output_count * group_size, THREADS_PER_BLOCK * elements_per_thread)
    return ReductionConfig(
        group_size,
        lane_stride,
        elements_per_thread,
        unroll_factor,
        KernelCost(block_count, serial_load_count, compute_cycles),
    )


def estimate_pointwise_cycles(features: LoopFeatures) -> int:
    """Return a block's cycles to compute and store one element per thread, without reductions."""
    reads, op_count = features.body
    return WARPS_PER_BLOCK * (2 * (len(reads) + features.store_count) + op_count // 4 + 2)


def _select_thread_group(
    features: LoopFeatures, output_count: int, thread_count: int
) -> tuple[int, int]:
    """Return the group size and lane stride that coalesce loads, along the reduction or output."""
    element_count = max(x.element_count for x in features.reductions)
    if element_count <= _MAX_SERIAL_REDUCTION_SIZE and output_count >= thread_count:
        return 1, 1
    group_size = floor_power_of_two(
        min(
            element_count // _MIN_REDUCTION_ELEMENTS_PER_THREAD,
            thread_count // output_count,
            THREADS_PER_BLOCK,
        )
    )
    if is_inner_reduction(features):
        coalesced_size = WARP_SIZE if thread_count > THREADS_PER_BLOCK else _FLOATS_PER_SECTOR
        return max(group_size, floor_power_of_two(min(element_count // 2, coalesced_size))), 1
    group_size = min(
        group_size, THREADS_PER_BLOCK // floor_power_of_two(min(output_count, _FLOATS_PER_SECTOR))
    )
    return group_size, THREADS_PER_BLOCK // group_size


def is_inner_reduction(features: LoopFeatures) -> bool:
    reads = [a for x in features.reductions for a in x.body.reads]
    if not features.shape:
        return True
    if any(x.is_sparse for x in features.reductions):
        return not any(a.strides[-1] == 1 and a.inner and a.inner != (1,) for a in reads)
    return sum(_get_innermost_stride(a.inner) > 1 for a in reads) < sum(
        _get_innermost_stride(a.strides) > 1 for a in reads
    )


def _is_loop_variant(read: AffineIndex, block_shape: Shape) -> bool:
    return any(stride and size > 1 for stride, size in zip(read.strides, block_shape, strict=True))


def _get_innermost_stride(strides: Shape) -> int:
    return abs(strides[-1]) if strides else 0
