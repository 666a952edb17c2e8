"""Fuses loops with row-local dependencies, as in softmax, attention or a recurrence.

Each thread block runs all the loops on its own rows, so a block barrier replaces a kernel launch.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from anygrad.backend import Shape
from anygrad.compiler.ir.expr import AffineIndex, Buffer, Expr, toposort_exprs
from anygrad.compiler.ir.schedule import BoundsCheck, BufferUser, Loop, mutates_inputs
from anygrad.compiler.ir.strides import compute_reshape_strides
from anygrad.compiler.scheduling.fusion import compute_dependencies
from anygrad_cupy.codegen.cost_model import LAUNCH_CYCLES, KernelCost, sum_sequential_costs
from anygrad_cupy.codegen.loop_features import LoopFeatures, compute_loop_features
from anygrad_cupy.codegen.loops import select_loop_config

_MAX_DISTINCT_LOOPS = 20  # Compile time is superlinear in this count.
_MAX_ACCESS_COUNT = 800  # Each access takes a kernel argument.
_MAX_CACHED_BYTES = 2**17  # Half of an SM's L1 cache.
_MIN_RECURRENCE_LENGTH = 4


@dataclass(eq=False)
class BlockFusedLoops:
    """Loops that run sequentially, each partitioned equally among `block_count` thread blocks."""

    loops: list[Loop]
    block_count: int

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for loop in self.loops for buffer in loop.reads]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for loop in self.loops for buffer in loop.writes]

    @property
    def checks(self) -> list[BoundsCheck]:
        return [check for loop in self.loops for check in loop.checks]


class _Access(NamedTuple):
    shape: Shape
    affine_index: AffineIndex | None  # None for a data-dependent index.
    reduction_shape: Shape
    is_store: bool


class _FusionGroup(NamedTuple):
    """Schedule nodes that run in one launch."""

    node_indices: tuple[int, ...]
    cycles: int
    costs_by_block_count: dict[int, KernelCost]  # Only block counts that are race-free.
    loop_features: frozenset[LoopFeatures]
    accesses: dict[Buffer, list[_Access]]


def fuse_row_local_loops(nodes: Sequence[BufferUser]) -> list[BufferUser]:
    """Return `nodes` sorted by dependency level, with fused loops replaced by `BlockFusedLoops`.

    A loop fuses only with its dependencies at the highest level, so fusion creates no cycle.
    """
    # An input mutation must follow every bounds check, so it is never fused.
    features_by_loop = {
        x: compute_loop_features(x) for x in nodes if type(x) is Loop and not mutates_inputs(x)
    }
    recurrent_loops = _find_recurrent_loops(features_by_loop)
    levels: list[int] = []
    groups: list[_FusionGroup] = []  # The group of each node.
    for index, dependencies in enumerate(compute_dependencies(nodes)):
        max_level = max((levels[i] for i in dependencies), default=-1)
        producers = _deduplicate_groups([groups[i] for i in dependencies if levels[i] == max_level])
        if (node := nodes[index]) in features_by_loop:
            singleton = _make_singleton_group(
                index, node, features_by_loop[node], node in recurrent_loops
            )
        else:
            singleton = _FusionGroup((index,), 0, {}, frozenset(), {})
        merged = _try_merge_groups(producers, singleton) if producers else None
        levels.append(max_level + 1 if merged is None else max_level)
        groups.append(singleton)
        if merged is not None:
            for i in merged.node_indices:
                groups[i] = merged
    loops_by_index = {index: x for index, x in enumerate(nodes) if type(x) is Loop}
    return [
        BlockFusedLoops(
            [loops_by_index[i] for i in group.node_indices],
            _select_min_cost(group.costs_by_block_count).block_count,
        )
        if len(group.node_indices) > 1
        else nodes[group.node_indices[0]]
        for group in sorted(
            _deduplicate_groups(groups), key=lambda group: levels[group.node_indices[0]]
        )
    ]


def get_block_shape(shape: Shape, block_count: int) -> Shape | None:
    """Return the piece of `shape` that one block iterates over, or None if not rectangular."""
    block_shape = []
    for size in shape:
        if size % block_count and block_count % size:
            return None
        block_shape.append(max(size // block_count, 1))
        block_count = max(block_count // size, 1)
    return tuple(block_shape)


def _deduplicate_groups(groups: list[_FusionGroup]) -> list[_FusionGroup]:
    return list({group.node_indices[0]: group for group in groups}.values())


def _select_min_cost(costs_by_block_count: dict[int, KernelCost]) -> KernelCost:
    return min(costs_by_block_count.values(), key=lambda cost: cost.total_cycles)


def _find_recurrent_loops(features_by_loop: dict[Loop, LoopFeatures]) -> set[Loop]:
    """Return the matmul loops of recurrences whose weights fit in an SM's L1 cache."""
    uses = [
        (loop, (features, buffer))
        for loop, features in features_by_loop.items()
        for buffer in set(loop.reads)
        if features.matmul_operands and buffer.size * buffer.dtype.itemsize <= _MAX_CACHED_BYTES
    ]
    counts = Counter(use for _, use in uses)
    return {loop for loop, use in uses if counts[use] >= _MIN_RECURRENCE_LENGTH}


def _make_singleton_group(
    index: int, loop: Loop, features: LoopFeatures, is_cached: bool
) -> _FusionGroup:
    accesses = defaultdict(list)
    for load, reduction_shape, is_store in _iter_accesses(loop):
        affine_index = load.args[0].data if len(load.args) == 1 else None
        accesses[load.data].append(_Access(loop.shape, affine_index, reduction_shape, is_store))
    for reduction in loop.reductions:
        for buffer in reduction.data.nonzeros or ():
            accesses[buffer].append(_Access(loop.shape, None, (), False))
    cycles = select_loop_config(features).cost.total_cycles
    costs_by_block_count = _estimate_costs_by_block_count(features)
    if is_cached:
        costs_by_block_count = {
            block_count: cost._replace(serial_load_count=1)
            for block_count, cost in costs_by_block_count.items()
        }
    return _FusionGroup(
        (index,), cycles, costs_by_block_count, frozenset([features]), dict(accesses)
    )


@lru_cache(maxsize=1024)
def _estimate_costs_by_block_count(features: LoopFeatures) -> dict[int, KernelCost]:
    size = math.prod(features.shape)
    small_divisors = [n for n in range(1, math.isqrt(size) + 1) if size % n == 0]
    return {
        block_count: select_loop_config(features, block_shape)
        .cost.to_single_block()
        ._replace(block_count=block_count)
        for block_count in sorted({*small_divisors, *(size // n for n in small_divisors)})
        if (block_shape := get_block_shape(features.shape, block_count)) is not None
    }


def _try_merge_groups(producers: list[_FusionGroup], consumer: _FusionGroup) -> _FusionGroup | None:
    """Return the merged group, or None if it would race or be slower than separate launches."""
    groups = [*producers, consumer]
    loop_features = frozenset().union(*(group.loop_features for group in groups))
    accesses: dict[Buffer, list[_Access]] = {}
    conflicts = set()
    for group in groups:
        for buffer, group_accesses in group.accesses.items():
            earlier_accesses = accesses.get(buffer, [])
            accesses[buffer] = earlier_accesses + group_accesses
            conflicts |= {
                (a, b)
                for a in earlier_accesses
                for b in group_accesses
                if _may_conflict(buffer, a, b)
            }
    if (
        len(loop_features) > _MAX_DISTINCT_LOOPS
        or sum(map(len, accesses.values())) > _MAX_ACCESS_COUNT
    ):
        return None
    costs_by_block_count = {}
    for block_count in consumer.costs_by_block_count:
        costs = [
            group.costs_by_block_count[block_count]
            for group in groups
            if block_count in group.costs_by_block_count
        ]
        if len(costs) == len(groups) and all(
            _are_blocks_disjoint(*pair, block_count) for pair in conflicts
        ):
            costs_by_block_count[block_count] = sum_sequential_costs(costs, block_count)
    unfused_cycles = max(group.cycles for group in producers) + LAUNCH_CYCLES + consumer.cycles
    if (
        not costs_by_block_count
        or (cycles := _select_min_cost(costs_by_block_count).total_cycles) > unfused_cycles
    ):
        return None
    node_indices = tuple(sorted(i for group in groups for i in group.node_indices))
    return _FusionGroup(node_indices, cycles, costs_by_block_count, loop_features, accesses)


def _may_conflict(buffer: Buffer, a: _Access, b: _Access) -> bool:
    return a.is_store != b.is_store or (a.is_store and not buffer.has_disjoint_writers)


def _are_blocks_disjoint(a: _Access, b: _Access, block_count: int) -> bool:
    """Return whether no element is accessed by one block through `a` and another through `b`."""
    if block_count == 1:
        return True
    first, second = _compute_access_range(a, block_count), _compute_access_range(b, block_count)
    if first is None or second is None or first.block_stride != second.block_stride:
        return False
    # Two blocks `n` apart overlap if n * block_stride is in [low, high].
    low = second.low - first.high
    high = second.high - first.low
    block_stride = abs(first.block_stride)
    if not block_stride:
        return not low <= 0 <= high
    min_distance = max(-(-low // block_stride), 1 - block_count)
    max_distance = min(high // block_stride, block_count - 1)
    return min_distance > max_distance or min_distance == max_distance == 0


class _AccessRange(NamedTuple):
    """The lowest and highest element offset that block 0 accesses, and the stride per block."""

    low: int
    high: int
    block_stride: int


@lru_cache(maxsize=4096)
def _compute_access_range(access: _Access, block_count: int) -> _AccessRange | None:
    shape, affine_index, reduction_shape, _ = access
    block_shape = get_block_shape(shape, block_count)
    if affine_index is None or block_shape is None:
        return None
    if (
        strides := compute_reshape_strides(shape, affine_index.strides, (block_count, *block_shape))
    ) is None:
        return None
    dims = zip((*block_shape, *reduction_shape), (*strides[1:], *affine_index.inner), strict=True)
    extents = [(size - 1) * stride for size, stride in dims]
    low, high = (
        affine_index.offset + sum(bound(extent, 0) for extent in extents) for bound in (min, max)
    )
    return _AccessRange(low, high, strides[0])


def _iter_accesses(loop: Loop) -> Iterator[tuple[Expr, Shape, bool]]:
    """Yield `(access, reduction_shape, is_store)` for each load and store of `loop`."""
    for store in loop.stores:
        yield store.destination, (), True
    for x in loop.subexpressions:
        if x.op == "load" and not x.args[0].data.inner:
            yield x, (), False
    for reduction in loop.reductions:
        for x in toposort_exprs(reduction.args, closed=("reduce",)):
            if x.op == "load" and x.args[0].data.inner:
                yield x, reduction.data.shape, False
