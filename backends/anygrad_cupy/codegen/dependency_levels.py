"""Groups schedule nodes into dependency levels. The nodes of one level are independent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from anygrad.backend import Shape
from anygrad.compiler.ir.expr import Buffer, Expr
from anygrad.compiler.ir.schedule import BufferUser, ExternCall, Loop, Matmul, mutates_inputs
from anygrad.compiler.scheduling.fusion import compute_dependencies
from anygrad_cupy.codegen.loop_features import compute_loop_features

_MAX_SMALL_BUFFER_SIZE = 2**18
_MAX_FUSED_EXPR_COUNT = 160
_MAX_FUSED_REDUCTION_COUNT = 4

# The shape of a loop, the shapes of its reductions, and one of its loads.
_LoadKey: TypeAlias = tuple[Shape, frozenset[Shape], Expr]


def assign_dependency_levels(
    nodes: Sequence[BufferUser], persistent_buffers: set[Buffer]
) -> list[list[BufferUser]]:
    """Group `nodes` by their earliest level, unless a later one saves memory or a launch."""
    dependencies = compute_dependencies(nodes)
    node_levels: list[int] = []
    for predecessors in dependencies:
        node_levels.append(1 + max((node_levels[i] for i in predecessors), default=-1))
    level_count = max(node_levels, default=-1) + 1
    next_use_levels = [level_count] * len(nodes)
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        has_small_inputs = all(
            b.size <= _MAX_SMALL_BUFFER_SIZE or b.role != "temporary" or b in persistent_buffers
            for b in node.reads
        )
        is_sink = next_use_levels[index] == level_count
        if (
            not isinstance(node, Matmul | ExternCall)
            and has_small_inputs
            and (is_sink or (not dependencies[index] and node.writes))
        ):
            node_levels[index] = next_use_levels[index] - 1
        for i in dependencies[index]:
            next_use_levels[i] = min(next_use_levels[i], node_levels[index])
    levels: list[list[BufferUser]] = [[] for _ in range(level_count)]
    for node, level in zip(nodes, node_levels, strict=True):
        levels[level].append(node)
    return levels


def fuse_horizontally(level: Sequence[BufferUser]) -> list[BufferUser]:
    """Merge the loops of `level` that load a large buffer with the same access pattern."""
    result: list[BufferUser] = []
    loads: dict[_LoadKey, int] = {}  # By key, the index in `result` of its last loop.
    for node in level:
        keys = _list_large_loads(node)
        for index in dict.fromkeys(loads[key] for key in keys if key in loads):
            earlier = result[index]
            assert isinstance(earlier, Loop) and isinstance(node, Loop)  # Only loops have keys.
            fused = Loop(node.shape, [*earlier.stores, *node.stores])
            is_small = len(fused.subexpressions) <= _MAX_FUSED_EXPR_COUNT
            if is_small and len(fused.reductions) <= _MAX_FUSED_REDUCTION_COUNT:
                result[index] = fused
                break
        else:
            index = len(result)
            result.append(node)
        loads |= dict.fromkeys(keys, index)
    return result


def _list_large_loads(node: BufferUser) -> list[_LoadKey]:
    """Return a key for each large load of `node`, or no keys if `node` cannot be fused."""
    if type(node) is not Loop or node.checks or mutates_inputs(node):
        return []
    loads = [
        x
        for x in node.subexpressions
        if x.op == "load" and x.data.size > 2 * _MAX_SMALL_BUFFER_SIZE
    ]
    if not loads or any(store.reduce_op for store in node.stores):
        return []
    features = compute_loop_features(node)
    is_matmul = bool(features.matmul_operands) and all(
        operand.free_axes for operand in features.matmul_operands
    )
    if is_matmul or any(x.is_sparse for x in features.reductions):
        return []
    reduction_shapes = frozenset(x.data.shape for x in node.reductions)
    return [(node.shape, reduction_shapes, load) for load in loads]
