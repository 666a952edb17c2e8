"""Passes that reduce the memory traffic of consecutive loops, before they are fused.

Together they turn the backward pass of a norm and its activation into two passes over memory: one
for all the sums, and one for the input gradient.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from anygrad.backend import Shape
from anygrad.compiler.ir.expr import (
    EXPENSIVE_OPS,
    AffineIndex,
    Buffer,
    Expr,
    make_reindexer,
    make_rewriter,
)
from anygrad.compiler.ir.schedule import Loop, ScheduleNode, Store, mutates_inputs
from anygrad.compiler.ir.strides import get_contiguous_strides
from anygrad.compiler.scheduling.builder import allocate_temporary
from anygrad.compiler.scheduling.fusion import compute_dependencies
from anygrad.compiler.scheduling.reduction_splitting import split_reduction
from anygrad_numpy.codegen.loop_body import MAX_SIBLING_REDUCTIONS

_MIN_ELEMENT_COUNT = 2**15  # Smaller arrays stay in a core's own cache.
_MIN_VECTORIZED_SIZE = 32
_MIN_REUSE_COUNT = 16
_MIN_BLOCK_ROWS = 64
_MIN_BLOCK_COUNT = 4
_MAX_SIBLING_DISTANCE = 32
_MAX_EXPR_COUNT = 120
_OPS_PER_BYTE = 2.5  # The vector instructions that take as long as streaming a byte in each lane.
_EXPENSIVE_OP_COST = 20


def reduce_memory_traffic(
    nodes: Sequence[ScheduleNode], persistent_buffers: Collection[Buffer]
) -> list[ScheduleNode]:
    """Apply the passes to each run of loops, so that no live range grows across another node."""
    access_counts = Counter(b for node in nodes for b in (*set(node.reads), *node.writes))
    access_counts.update(list(persistent_buffers))
    result: list[ScheduleNode] = []
    for is_loop, group in itertools.groupby(nodes, lambda node: isinstance(node, Loop)):
        if not is_loop:
            result += group
            continue
        loops = [node for node in group if isinstance(node, Loop)]
        run_counts = Counter(b for loop in loops for b in (*set(loop.reads), *loop.writes))
        local_buffers = {
            buffer
            for buffer, count in run_counts.items()
            if count == access_counts[buffer] and buffer.role == "temporary"
        }
        for rewrite_loop in (_expand_grouped_operands, _split_column_reduction):
            loops = [part for loop in loops for part in rewrite_loop(loop)]
        result += _inline_producers(_merge_sibling_reductions(loops), local_buffers)
    return result


def _count_iterations(loop: Loop) -> int:
    return loop.size * max((math.prod(x.data.shape) for x in loop.reductions), default=1)


def _get_reduction_shape(loop: Loop) -> Shape | None:
    """Return the one shape of the dense reductions in `loop`, `()` if it has none, else None."""
    shapes = {None if x.data.nonzeros else x.data.shape for x in loop.reductions} or {()}
    return shapes.pop() if len(shapes) == 1 else None


def _is_large_plain_loop(loop: Loop) -> bool:
    is_plain = not loop.checks and not any(store.reduce_op for store in loop.stores)
    return is_plain and _count_iterations(loop) >= _MIN_ELEMENT_COUNT and not mutates_inputs(loop)


def _expand_grouped_operands(loop: Loop) -> list[Loop]:
    """Repeat small operands along a short last axis, so that it merges with the previous axis.

    The statistics of a group norm are such operands: they limit a vector to one group's channels.
    """
    if (
        len(loop.shape) < 2
        or loop.shape[-1] >= _MIN_VECTORIZED_SIZE
        or not _is_large_plain_loop(loop)
    ):
        return [loop]
    indices = [
        x
        for x in loop.subexpressions
        if x.op == "index" and x.data.strides[-2] != loop.shape[-1] * x.data.strides[-1]
    ]
    copies, replacements = [], {}
    for index in indices:
        _, strides, inner = index.data
        shape = (
            *(n if x else 1 for n, x in zip(loop.shape[:-1], strides, strict=False)),
            loop.shape[-1],
        )
        if strides[-1] or inner or math.prod(shape) * _MIN_REUSE_COUNT > _count_iterations(loop):
            return [loop]
        for load in loop.subexpressions:
            if load.op == "load" and len(load.args) == 1 and load.args[0] is index:
                replacements[load] = allocate_temporary(shape, load.dtype).make_load()
                copies.append(Loop(shape, [Store(replacements[load], load)]).coalesce_axes())
    return (
        [*copies, loop.rewrite_exprs(make_rewriter(lambda x: replacements.get(x, x)))]
        if copies
        else [loop]
    )


def _get_largest_load_index(loop: Loop) -> AffineIndex | None:
    loads = [x for x in loop.subexpressions if x.op == "load" and x.depends_on_reduction_index]
    return max(loads, key=lambda x: x.data.size).args[0].data if loads else None


def _is_column_reduction(loop: Loop) -> bool:
    """Return whether the largest array that `loop` reduces is contiguous along the loop's axis."""
    index = _get_largest_load_index(loop)
    return index is not None and bool(index.inner) and index.strides[-1:] == (1,)


def _split_column_reduction(loop: Loop) -> list[Loop]:
    """Split a reduction over many rows into one over blocks of rows, and one over the blocks.

    Each thread then reads consecutive rows, and a block's sum is short enough for float32.
    """
    if len(loop.stores) != 1 or len(loop.reductions) != 1:
        return [loop]
    (reduction,), shape = loop.reductions, _get_reduction_shape(loop)
    if reduction is not loop.stores[0].value or not shape:
        return [loop]
    if not _is_large_plain_loop(loop) or not _is_column_reduction(loop):
        return [loop]
    block_count = min(shape[0], math.prod(shape) // _MIN_BLOCK_ROWS)
    index = _get_largest_load_index(loop)
    if index is None or block_count < _MIN_BLOCK_COUNT:
        return [loop]
    axis = sum(stride > index.inner[0] for stride in index.strides[:-1])  # Keeps the memory order.
    partial_loops, total = split_reduction(reduction, loop.shape, block_count, axis)
    return [*partial_loops, Loop(loop.shape, [loop.stores[0]._replace(value=total)])]


def _merge_sibling_reductions(loops: list[Loop]) -> list[Loop]:
    """Merge independent loops that reduce over the same domain, so that they share their loads."""
    loops, index = list(loops), 0
    while index < len(loops):
        first = loops[index]
        is_candidate = _get_reduction_shape(first) and _is_large_plain_loop(first)
        window = loops[index : index + _MAX_SIBLING_DISTANCE] if is_candidate else []
        if reordered := _merge_first_sibling(window):
            loops[index : index + len(window)] = reordered
        else:
            index += 1
    return loops


def _merge_first_sibling(loops: list[Loop]) -> list[Loop] | None:
    """Merge `loops[0]` with a later loop, and move its dependents in between after the result."""
    dependent_indices = {0}
    for index, predecessors in enumerate(compute_dependencies(loops)):
        if index in dependent_indices or predecessors & dependent_indices:
            dependent_indices.add(index)
        elif _are_siblings(loops[0], loops[index]):
            return [
                *(loops[i] for i in range(index) if i not in dependent_indices),
                Loop(loops[0].shape, [*loops[0].stores, *loops[index].stores]),
                *(loops[i] for i in range(1, index) if i in dependent_indices),
                *loops[index + 1 :],
            ]
    return None


def _are_siblings(first: Loop, second: Loop) -> bool:
    return (
        first.shape == second.shape
        and _get_reduction_shape(first) == _get_reduction_shape(second)
        and _is_large_plain_loop(second)
        and len({*first.reductions, *second.reductions}) <= MAX_SIBLING_REDUCTIONS
        and len({*first.subexpressions, *second.subexpressions}) <= _MAX_EXPR_COUNT
        and _is_column_reduction(first) == _is_column_reduction(second)
    )


def _inline_producers(loops: list[Loop], local_buffers: Collection[Buffer]) -> list[Loop]:
    """Recompute a stored value in the loops that read it, where that is estimated to be faster."""
    slots = dict(enumerate(loops))
    readers: dict[Buffer, set[int]] = defaultdict(set)
    writers: dict[Buffer, list[int]] = defaultdict(list)
    for index, loop in slots.items():
        for buffer in loop.reads:
            readers[buffer].add(index)
        for buffer in loop.writes:
            writers[buffer].append(index)
    for index in reversed(range(len(loops))):
        producer = slots[index]
        if len(producer.stores) != 1 or producer.reductions or not _is_large_plain_loop(producer):
            continue
        (buffer,) = producer.writes
        consumers = {i: slots[i] for i in sorted(readers[buffer])}
        if buffer not in local_buffers or writers[buffer] != [index] or not consumers:
            continue
        if any(index <= i <= max(consumers) for x in producer.reads for i in writers[x]):
            continue
        if inlined := _inline_if_faster(producer, list(consumers.values())):
            del slots[index]
            slots.update(zip(consumers, inlined, strict=True))
            for source in producer.reads:
                readers[source] = readers[source] - {index} | consumers.keys()
    return list(slots.values())


def _inline_if_faster(producer: Loop, consumers: list[Loop]) -> list[Loop] | None:
    first = consumers[0]
    fuses_with_first = first.size == producer.size and not first.reductions
    if fuses_with_first and len(consumers) == 1:
        return None
    producer = producer.coalesce_axes()
    inlined = [loop for x in consumers if (loop := _substitute_loads(producer, x))]
    if len(inlined) < len(consumers):
        return None
    stored_cost = sum(map(_estimate_cost, (producer, *consumers)))
    if fuses_with_first:  # The fused loop only adds the store to the inlined one.
        stored_cost = _estimate_cost(inlined[0], producer.writes)
        stored_cost += sum(map(_estimate_cost, consumers[1:]))
    return inlined if sum(map(_estimate_cost, inlined)) < stored_cost else None


def _estimate_cost(loop: Loop, extra_writes: Sequence[Buffer] = ()) -> float:
    """Return the time of `loop` in instructions. Arithmetic mostly overlaps memory traffic."""
    iteration_count, has_reductions = _count_iterations(loop), bool(loop.reductions)
    byte_count = sum(
        min(buffer.size, iteration_count) * buffer.dtype.itemsize
        for buffer in (*set(loop.reads), *loop.writes, *extra_writes)
    )
    op_count = sum(
        _EXPENSIVE_OP_COST if x.op in EXPENSIVE_OPS else 1
        for x in loop.subexpressions
        if x.args and (x.depends_on_reduction_index if has_reductions else x.is_loop_variant)
    )
    return math.hypot(_OPS_PER_BYTE * byte_count, op_count * iteration_count)


def _substitute_loads(producer: Loop, consumer: Loop) -> Loop | None:
    """Return `consumer` with the value that `producer` stores in place of each load of it."""
    ((destination, value, _),) = producer.stores
    is_dense = destination.data.size == producer.size and len(destination.args) == 1
    is_dense &= destination.args[0].data == AffineIndex(0, get_contiguous_strides(producer.shape))
    has_gather = any(
        len(x.args) > 1 or x.args[0].data.strides[-1] not in (0, 1)
        for x in producer.subexpressions
        if x.op == "load"
    )
    reduction_shape = _get_reduction_shape(consumer)
    if not is_dense or has_gather or reduction_shape is None:
        return None
    replacements: dict[Expr, Expr] = {}
    for load in consumer.subexpressions:
        if load.op == "load" and load.data is destination.data:
            sizes = (*consumer.shape, *reduction_shape)
            replacement = _reindex_value(value, producer.shape, load.args[0].data, sizes)
            if replacement is None or len(load.args) > 1:
                return None
            replacements[load] = replacement
    result = consumer.rewrite_exprs(make_rewriter(lambda x: replacements.get(x, x)))
    return result if len(result.subexpressions) <= _MAX_EXPR_COUNT else None


def _reindex_value(value: Expr, shape: Shape, index: AffineIndex, sizes: Shape) -> Expr | None:
    """Return element `index` of the row-major array of `shape` that `value` defines.

    `sizes` are the extents of the loop and reduction axes of `index`. Return None if stepping along
    them carries between two axes of `shape`, because the result is then not affine.
    """
    terms = (index.offset, *index.strides, *index.inner)
    if min(terms) < 0 or max(terms) >= math.prod(shape):
        return None
    strides = get_contiguous_strides(shape)
    steps = [[term // x % size for x, size in zip(strides, shape, strict=True)] for term in terms]
    for axis, size in enumerate(shape):
        if sum((n - 1) * step[axis] for n, step in zip((2, *sizes), steps, strict=False)) >= size:
            return None

    def compose_index(affine: AffineIndex) -> tuple[int, Shape, Shape]:
        offset, *new_strides = (
            sum(a * b for a, b in zip(step, affine.strides, strict=True)) for step in steps
        )
        rank = len(index.strides)
        return affine.offset + offset, tuple(new_strides[:rank]), tuple(new_strides[rank:])

    return make_reindexer(compose_index)(value)
