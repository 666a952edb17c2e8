"""Emits the vectorized kernel of a fused loop.

One axis is vectorized: the loop's last axis, or else the last axis of each reduction in it. The
remainder of that axis uses shorter vectors, so there are no masked or out-of-bounds accesses.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygrad.compiler.ir.expr import Expr, make_reindexer, toposort_exprs
from anygrad.compiler.ir.schedule import Loop, Store
from anygrad_numpy.codegen.ir_builder import IntOperand, IRValue
from anygrad_numpy.codegen.kernel_builder import KernelBuilder
from anygrad_numpy.codegen.loop_body import (
    LoopBodyEmitter,
    VectorRange,
    get_reduction_unroll_factor,
    group_sibling_reductions,
    has_long_dependency_chain,
    split_into_vector_ranges,
)

_MIN_TASK_COUNT = 16
_MIN_COMPUTE_BOUND_SIZE = 2**14
_MAX_UNROLLED_AXIS_SIZE = 3
_MAX_GATHERED_ROW_SIZE = 24


def emit_loop_kernel(kernel: KernelBuilder, loop: Loop) -> None:
    loop = loop if loop.shape else loop.try_reshape((1,)) or loop
    emitter = LoopBodyEmitter.from_loop(kernel, loop)
    loop = loop.rewrite_exprs(emitter.decompose)
    if _should_unroll_last_axis(loop, emitter.register_lanes):
        loop = _unroll_last_axis(loop)
        emitter = emitter.copy_at_indices([0] * len(loop.shape), 1)
    emitter.sibling_reductions = group_sibling_reductions(loop)
    for expr in loop.subexpressions:
        if not expr.is_loop_variant and expr.op != "index":
            emitter.emit_value(expr)
    *outer_shape, last_size = loop.shape
    main_range, *remainder_ranges = split_into_vector_ranges(
        last_size, _choose_vector_width(loop, emitter), emitter.register_lanes
    )

    def emit_vector_range(indices: Sequence[IntOperand], vector_range: VectorRange) -> None:
        kernel.emit_loop(
            *vector_range,
            lambda i: _emit_loop_body(
                loop, emitter.copy_at_indices([*indices, i], vector_range.lane_count)
            ),
        )

    def emit_row(indices: Sequence[IntOperand]) -> None:
        for vector_range in (main_range, *remainder_ranges):
            emit_vector_range(indices, vector_range)

    def emit_task(task: IRValue) -> None:
        indices = kernel.unravel_index(task, outer_shape[:parallel_axis_count])
        kernel.emit_loop_nest(outer_shape[parallel_axis_count:], indices, emit_row)

    if outer_shape:
        counts = (math.prod(outer_shape[:n]) for n in range(1, len(outer_shape)))
        parallel_axis_count = 1 + sum(count < _MIN_TASK_COUNT for count in counts)
        kernel.task_count = math.prod(outer_shape[:parallel_axis_count])
        kernel.emit_loop(kernel.begin, kernel.end, 1, emit_task)
    else:
        kernel.task_count = last_size // main_range.lane_count
        start, stop = (
            kernel.emit_affine_index(0, (task, main_range.lane_count))
            for task in (kernel.begin, kernel.end)
        )
        emit_vector_range([], VectorRange(start, stop, main_range.lane_count))
        with kernel.emit_if(kernel.emit_binary("icmp eq", kernel.end, kernel.task_count)):
            for vector_range in remainder_ranges:
                emit_vector_range([], vector_range)
    # A scatter stays on one thread, because two threads could update the same element.
    if not any(store.reduce_op for store in loop.stores):
        reduction_size = sum(
            math.prod(x.data.shape) // (16 if x.data.nonzeros else 1) for x in loop.reductions
        )
        kernel.estimated_cycles = (
            loop.size * (len(loop.subexpressions) + 4 * reduction_size) // emitter.register_lanes
        )


def _is_compute_bound(loop: Loop, iteration_count: int) -> bool:
    """Return whether `loop` has enough arithmetic to pay for longer code and strided accesses."""
    is_large = iteration_count >= _MIN_COMPUTE_BOUND_SIZE
    return is_large and has_long_dependency_chain(loop.subexpressions)


def _should_unroll_last_axis(loop: Loop, register_lanes: int) -> bool:
    """Return whether the last axis leaves most lanes empty, and the previous axis fills them."""
    return (
        len(loop.shape) > 1
        and loop.shape[-1] <= min(_MAX_UNROLLED_AXIS_SIZE, register_lanes // 2)
        and loop.shape[-2] >= register_lanes
        and not (loop.reductions or loop.checks or any(store.reduce_op for store in loop.stores))
        and _is_compute_bound(loop, loop.size)
    )


def _unroll_last_axis(loop: Loop) -> Loop:
    """Return `loop` without its last axis, and with a copy of its stores for each index of it."""

    def make_stores(index: int) -> Sequence[Store]:
        reindex = make_reindexer(lambda a: (a.offset + index * a.strides[-1], a.strides[:-1]))
        return loop.rewrite_exprs(reindex).stores

    return Loop(loop.shape[:-1], [x for index in range(loop.shape[-1]) for x in make_stores(index)])


def _choose_vector_width(loop: Loop, emitter: LoopBodyEmitter) -> int:
    """Return the lane count for the loop's last axis. If 1, reductions are vectorized instead."""
    if any(store.reduce_op and _may_alias_across_lanes(store.destination) for store in loop.stores):
        return 1
    if row_indices := [x.args[1] for x in loop.reductions if x.data.nonzeros]:
        # Use enough lanes to traverse each CSR row only once or twice.
        sparse_lane_count = emitter.register_lanes * emitter.kernel.cpu.register_count // 2
        return 1 if any(map(_depends_on_last_axis, row_indices)) else sparse_lane_count
    if not loop.reductions:
        return emitter.register_lanes * (4 if _should_interleave(loop) else 1)
    load_indices = [
        x.args[0].data
        for x in loop.subexpressions
        if x.op == "load" and x.args[0].depends_on_reduction_index
    ]
    loop_gather_count = sum(a.strides[-1] not in (0, 1) for a in load_indices)
    reduction_gather_count = sum(a.inner[-1] not in (0, 1) for a in load_indices)
    reduction_size = max(x.data.shape[-1] for x in loop.reductions)
    if loop_gather_count and _should_gather_rows(loop, loop_gather_count, emitter.register_lanes):
        return 2 * emitter.register_lanes
    if (reduction_gather_count, -min(reduction_size, 8)) < (
        loop_gather_count,
        -min(loop.shape[-1], 8),
    ):
        return 1
    return emitter.register_lanes * get_reduction_unroll_factor(loop.subexpressions)


def _should_gather_rows(loop: Loop, gather_count: int, register_lanes: int) -> bool:
    """Return whether each lane should reduce one short row, such as the logits of a pixel."""
    row_size = max(math.prod(x.data.shape) for x in loop.reductions)
    max_row_size = 3 * register_lanes if gather_count == 1 else register_lanes - 1
    return (
        row_size <= min(max_row_size, _MAX_GATHERED_ROW_SIZE)
        and loop.shape[-1] >= 2 * register_lanes
        and _is_compute_bound(loop, loop.size * row_size)
    )


def _should_interleave(loop: Loop) -> bool:
    """Return whether to evaluate several vectors at once, which hides latency but adds code."""
    accesses = [*loop.subexpressions, *(store.destination for store in loop.stores)]
    return (
        _is_compute_bound(loop, loop.size)
        and all(x.args[0].data.strides[-1] in (0, 1) for x in accesses if x.op == "load")
        and not any(store.reduce_op for store in loop.stores)
    )


def _may_alias_across_lanes(destination: Expr) -> bool:
    """Return whether two consecutive iterations of the last axis may store to one element."""
    affine, *indirect = destination.args
    return not _depends_on_last_axis(affine) or any(map(_depends_on_last_axis, indirect))


def _depends_on_last_axis(expr: Expr) -> bool:
    return any(x.op == "index" and x.data.strides[-1] for x in toposort_exprs([expr]))


def _emit_prefetches(loop: Loop, emitter: LoopBodyEmitter) -> None:
    """Prefetch the weights and their optimizer state, to overlap with the sparse reduction."""
    for load in loop.subexpressions:
        if load.op == "load" and not load.depends_on_reduction_index and not load.args[1:]:
            emitter.emit_prefetch(load)


def _emit_loop_body(loop: Loop, emitter: LoopBodyEmitter) -> None:
    """Emit all values of one iteration, followed by its bounds checks and stores."""
    kernel = emitter.kernel
    if emitter.lane_count > 1 and any(x.data.nonzeros for x in loop.reductions):
        _emit_prefetches(loop, emitter)
    values = [
        emitter.emit_reduce_op(s.reduce_op, s.destination, s.value)
        if s.reduce_op
        else emitter.emit_value(s.value)
        for s in loop.stores
    ]
    for value, bounds in loop.checks:
        is_out_of_bounds = emitter.emit_value(
            emitter.decompose((value < bounds.low) | (value >= bounds.high))
        )
        if is_out_of_bounds.lane_count > 1:
            is_out_of_bounds = kernel.emit_intrinsic(
                "vector.reduce.or", is_out_of_bounds, scalar_result_type="i1"
            )
        with kernel.emit_if(is_out_of_bounds):
            kernel.set_error_flag()
    addresses = [emitter.emit_address(store.destination) for store in loop.stores]
    for stored, (base, offset, _) in zip(values, addresses, strict=True):
        stored = kernel.emit_cast("zext", stored, "i8") if stored.element_type == "i1" else stored
        kernel.emit_store(kernel.emit_splat(stored, emitter.lane_count), base, offset)
