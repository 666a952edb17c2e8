"""Fuses loops over the same iteration space, so that intermediate values stay in registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from anygrad.compiler.ir.expr import Buffer, Expr, make_rewriter
from anygrad.compiler.ir.schedule import (
    BufferUser,
    Collective,
    FallbackCall,
    Loop,
    ScheduleNode,
    may_fail,
    mutates_inputs,
)

_MAX_FUSED_EXPR_COUNT = 250


def compute_dependencies(nodes: Sequence[BufferUser]) -> list[set[int]]:
    """Return, for each node, the indices of the earlier nodes that must run before it."""
    writers: dict[Buffer, list[int]] = defaultdict(list)
    readers: dict[Buffer, list[int]] = defaultdict(list)
    fallible_indices: list[int] = []
    dependencies = []
    for index, node in enumerate(nodes):
        reads, writes = node.reads, node.writes
        overwritten = [buffer for buffer in writes if not buffer.has_disjoint_writers]
        predecessors = {other for buffer in reads + overwritten for other in writers[buffer]}
        predecessors.update(*(readers.pop(buffer, ()) for buffer in writes))
        is_irreversible = mutates_inputs(node) or isinstance(node, Collective)
        dependencies.append(
            predecessors.union(fallible_indices) if is_irreversible else predecessors
        )
        for buffer in reads:
            readers[buffer].append(index)
        for buffer in writes:
            writers[buffer] = [*writers[buffer], index] if buffer.has_disjoint_writers else [index]
        if may_fail(node) or isinstance(node, FallbackCall):  # A fallback call may raise.
            fallible_indices.append(index)
    return dependencies


def fuse_loops(
    nodes: Sequence[ScheduleNode], persistent_buffers: Collection[Buffer]
) -> list[ScheduleNode]:
    """Sink each loop into its first dependent, then hoist each into its last dependency.

    No dependency path passes through a node between such a pair, so fusing it cannot form a cycle.
    """
    slots: list[ScheduleNode | None] = list(nodes)
    dependencies = compute_dependencies(nodes)
    dependents: list[set[int]] = [set() for _ in nodes]
    for index, predecessors in enumerate(dependencies):
        for other in predecessors:
            dependents[other].add(index)

    def try_fuse_into(source: int, destination: int) -> None:
        first, second = slots[min(source, destination)], slots[max(source, destination)]
        if (
            isinstance(first, Loop)
            and isinstance(second, Loop)
            and (loop := _try_fuse_loops(first, second))
        ):
            slots[source], slots[destination] = None, loop
            for edges, reverse_edges in ((dependencies, dependents), (dependents, dependencies)):
                for other in edges[source]:
                    reverse_edges[other].discard(source)
                    reverse_edges[other].add(destination)
                edges[destination] |= edges[source]
            for edges in (dependencies, dependents):
                edges[destination] -= {source, destination}
                edges[source] = set()

    for index in range(len(slots)):
        if dependents[index]:
            try_fuse_into(index, min(dependents[index]))
    for index in range(len(slots)):
        if dependencies[index]:
            try_fuse_into(index, max(dependencies[index]))
    return eliminate_dead_stores([node for node in slots if node is not None], persistent_buffers)


def hoist_input_mutations(nodes: Sequence[ScheduleNode]) -> list[ScheduleNode]:
    """Move each input mutation to directly after its last dependency.

    The gradient is then still in cache, and the buffers it was computed from are freed earlier.
    """
    sort_keys: list[tuple[int, ...]] = []
    for index, (node, dependencies) in enumerate(
        zip(nodes, compute_dependencies(nodes), strict=True)
    ):
        prefix = (
            max((sort_keys[i] for i in dependencies), default=(-1,)) if mutates_inputs(node) else ()
        )
        sort_keys.append((*prefix, index))
    return [nodes[key[-1]] for key in sorted(sort_keys)]


def eliminate_dead_stores(
    nodes: Sequence[ScheduleNode], persistent_buffers: Collection[Buffer]
) -> list[ScheduleNode]:
    live_buffers, result = set(persistent_buffers), []
    for node in reversed(nodes):
        live_mask = [b in live_buffers or b.role != "temporary" for b in node.writes]
        if isinstance(node, Loop):
            node = Loop(
                node.shape,
                [s for s, is_live in zip(node.stores, live_mask, strict=True) if is_live],
                node.checks,
            )
        if any(live_mask) or may_fail(node) or _has_side_effects(node):
            live_buffers.update(node.reads)
            result.append(node)
    return result[::-1]


def _has_side_effects(node: ScheduleNode) -> bool:
    return isinstance(node, FallbackCall) and node.op in ("exchange", "check")


def _try_fuse_loops(first: Loop, second: Loop) -> Loop | None:
    if (
        first.size != second.size
        or len(first.subexpressions) + len(second.subexpressions) > _MAX_FUSED_EXPR_COUNT
    ):
        return None
    if any(store.reduce_op for loop in (first, second) for store in loop.stores):
        return None
    if any(map(may_fail, (first, second))) and any(map(mutates_inputs, (first, second))):
        return None
    for shape in dict.fromkeys((second.shape, first.shape)):
        a, b = first.try_reshape(shape), second.try_reshape(shape)
        if (
            a
            and b
            and _has_pointwise_dependency(a, b)
            and _has_pointwise_dependency(b, a)
            and not set(a.writes) & set(b.writes)
        ):
            b = _forward_stores(a, b)
            return Loop(shape, [*a.stores, *b.stores], [*a.checks, *b.checks])
    return None


def _has_pointwise_dependency(writer: Loop, reader: Loop) -> bool:
    """Return whether each iteration of `reader` loads only that iteration's stores in `writer`."""
    buffers, destinations = set(writer.writes), {store.destination for store in writer.stores}
    return all(
        x in destinations for x in reader.subexpressions if x.op == "load" and x.data in buffers
    )


def _forward_stores(writer: Loop, reader: Loop) -> Loop:
    stored_values: dict[Expr, Expr] = {store.destination: store.value for store in writer.stores}
    return reader.rewrite_exprs(make_rewriter(lambda expr: stored_values.get(expr, expr)))
