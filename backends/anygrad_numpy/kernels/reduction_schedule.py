"""Turns the assignments of a traced reduction function into loop nests and kernel launches.

One axis is partitioned into tiles, and a task runs consecutive loop nests on its tile while the
tile is in cache. A reduction over that axis writes one partial result per task. A serial launch
combines them in task order, so the result does not depend on the thread count.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from anygrad.backend import DType, Shape
from anygrad.backend.extern import TensorSpec
from anygrad.compiler.ir.expr import Expr, toposort_exprs
from anygrad.compiler.ir.strides import coalesce_dims, get_contiguous_strides
from anygrad_numpy.codegen.ir_builder import LLVM_TYPES
from anygrad_numpy.kernels.plans import KernelLaunch, KernelPlan
from anygrad_numpy.kernels.reduction_codegen import BufferAccess, LoopNest, emit_loop_nests
from anygrad_numpy.kernels.reduction_tracing import Assignment, Program

_MIN_TILE_NUMEL = 2**13
_MIN_CONTIGUOUS_NUMEL = 1024  # Shorter runs of memory defeat the hardware prefetcher.
_MIN_NUMEL_PER_PARTIAL = 32  # Bounds the serial work of combining partial results.
_SUFFICIENT_TASK_COUNT, _MAX_PARTIAL_COUNT = 16, 128
_CACHE_LINE_BYTES = 64
_ELEMENTS_PER_CYCLE = 2
_TASK_AXIS = 0  # A leading axis that only partial results have.


class _Buffer(NamedTuple):
    pointer_index: int
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType


class _Partition(NamedTuple):
    axis: int
    size: int
    tile_size: int

    @property
    def task_count(self) -> int:
        return -(-self.size // self.tile_size)


def make_reduction_plan(
    program: Program, operands: Sequence[TensorSpec], order: Shape
) -> KernelPlan:
    """Return the launches of `program`. `order` is the memory order of the loops and results."""
    results = tuple(
        TensorSpec(shape, get_contiguous_strides(shape, order), dtype.name)
        for shape, dtype in map(program.buffers.__getitem__, program.result_buffers)
    )
    scheduler = _Scheduler(program, operands, order)
    return KernelPlan(scheduler.make_launches(), results, scheduler.workspace_bytes)


class _Scheduler:
    """Works on coalesced axes in memory order, after `_TASK_AXIS`."""

    def __init__(self, program: Program, operands: Sequence[TensorSpec], order: Shape) -> None:
        self._scalars, self.workspace_bytes = program.scalars, 0
        self._workspace_pointer = len(operands) + len(program.result_buffers)
        shapes = [x.shape for x in program.buffers] + [x.shape for x in program.assignments]
        strides = [(0,) * (len(order) - len(x.strides)) + x.strides for x in operands]
        strides += [get_contiguous_strides(shape, order) for shape in shapes]
        sizes, last_axes = coalesce_dims(
            tuple(max(shape[axis] for shape in shapes) for axis in order),
            [tuple(x[axis] for axis in order) for x in strides],
        )
        self._shape, axes = (1, *sizes), [order[axis] for axis in last_axes]

        def coalesce_shape(shape: Shape) -> Shape:
            return (
                1,
                *(min(shape[i] - 1, 1) * (n - 1) + 1 for i, n in zip(axes, sizes, strict=True)),
            )

        self._buffers: list[_Buffer] = []
        for index, (original_shape, dtype) in enumerate(program.buffers):
            shape = coalesce_shape(original_shape)
            if index < len(operands):
                operand_strides = (0, *(strides[index][axis] for axis in axes))
                self._buffers.append(_Buffer(index, 0, shape, operand_strides, dtype))
            elif index in program.result_buffers:
                pointer = len(operands) + program.result_buffers.index(index)
                self._buffers.append(
                    _Buffer(pointer, 0, shape, get_contiguous_strides(shape), dtype)
                )
            else:
                self._allocate_temporary(shape, dtype)
        assignments = [x._replace(shape=coalesce_shape(x.shape)) for x in program.assignments]
        self._partition = self._choose_partition(assignments)
        self._assignments = [y for x in assignments for y in self._split_reduction(x)]

    def _allocate_temporary(self, shape: Shape, dtype: DType, copy_count: int = 1) -> None:
        """Append a workspace buffer, with `copy_count` copies along `_TASK_AXIS`."""
        line_count = -(-math.prod(shape[1:]) * dtype.itemsize // _CACHE_LINE_BYTES)
        task_stride = line_count * _CACHE_LINE_BYTES // dtype.itemsize if shape[0] > 1 else 0
        strides = (task_stride, *get_contiguous_strides(shape[1:]))
        offset = self.workspace_bytes // dtype.itemsize
        self._buffers.append(_Buffer(self._workspace_pointer, offset, shape, strides, dtype))
        self.workspace_bytes += copy_count * line_count * _CACHE_LINE_BYTES

    def _is_reduced(self, assignment: Assignment, axis: int) -> bool:
        return assignment.shape[axis] > self._buffers[assignment.target].shape[axis]

    def _choose_partition(self, assignments: list[Assignment]) -> _Partition:
        """Prefer enough tasks, then an axis that no reduction crosses, then an outer axis."""
        numel, candidates = math.prod(self._shape), []
        for axis, size in list(enumerate(self._shape))[1:]:
            partial_numel = max(
                math.prod(self._buffers[x.target].shape) * self._is_reduced(x, axis)
                for x in assignments
            )
            tile_size = max(
                max(_MIN_TILE_NUMEL, _MIN_NUMEL_PER_PARTIAL * partial_numel) * size / numel,
                _MIN_CONTIGUOUS_NUMEL / math.prod(self._shape[axis + 1 :]),
                size / _MAX_PARTIAL_COUNT if partial_numel else 1,
            )
            # A power of two is a whole number of vectors, if the axis is the innermost.
            partition = _Partition(axis, size, 2 ** math.ceil(math.log2(max(tile_size, 1))))
            score = min(partition.task_count, _SUFFICIENT_TASK_COUNT), not partial_numel, -axis
            candidates.append((score, partition))
        return max(candidates)[1]

    def _split_reduction(self, assignment: Assignment) -> list[Assignment]:
        """Split a reduction over the partitioned axis into a partial and a final reduction."""
        if not self._is_reduced(assignment, self._partition.axis):
            return [assignment]
        target, task_count = self._buffers[assignment.target], self._partition.task_count
        shape = (2, *target.shape[1:])  # `_make_loop_nest` substitutes the task count.
        partials = Expr("buffer", target.dtype, (), len(self._buffers))
        self._allocate_temporary(shape, target.dtype, task_count)
        return [
            assignment._replace(target=partials.data),
            assignment._replace(expr=partials, shape=shape),
        ]

    def _group_assignments(self) -> dict[int, list[list[Assignment]]]:
        """Return the loop nests of each launch. Launches with an odd number are partitioned."""
        positions: dict[int, tuple[int, int]] = {}  # The launch and the depth of a buffer's writer.
        groups: dict[tuple[int, int, Shape], list[Assignment]] = {}
        for assignment in self._assignments:
            sources = [positions.get(i, (0, 0)) for i in assignment.find_source_buffers()]
            launch, depth = max(sources, default=(0, 0))
            if launch % 2 != (assignment.shape[self._partition.axis] > 1):
                launch, depth = launch + 1, 0
            positions[assignment.target] = launch, depth + 1
            groups.setdefault((launch, depth, assignment.shape), []).append(assignment)
        launches: dict[int, list[list[Assignment]]] = {}
        for key in sorted(groups, key=lambda key: key[:2]):
            # The reductions of a loop nest share their axes. Stores join the first loop nest.
            by_shape: dict[Shape, list[Assignment]] = {}
            for assignment in (x for x in groups[key] if x.reduce_op):
                by_shape.setdefault(self._buffers[assignment.target].shape, []).append(assignment)
            nests = list(by_shape.values()) or [[]]
            nests[0] += [x for x in groups[key] if not x.reduce_op]
            launches.setdefault(key[0], []).extend(nests)
        return launches

    def make_launches(self) -> tuple[KernelLaunch, ...]:
        launches, partition = [], self._partition
        for number, groups in self._group_assignments().items():
            arguments: list[int | float] = [partition.size, partition.tile_size]
            nests = tuple(self._make_loop_nest(group, arguments) for group in groups)
            cycles = sum(math.prod(group[0].shape) for group in groups) // _ELEMENTS_PER_CYCLE
            task_count = partition.task_count if number % 2 else 1
            launches.append(
                KernelLaunch(emit_loop_nests, nests, tuple(arguments), task_count, cycles)
            )
        return tuple(launches)

    def _make_loop_nest(self, group: list[Assignment], arguments: list[int | float]) -> LoopNest:
        """Return the structure of the loop nest, and append its run-time `arguments`."""
        first, partition = group[0], self._partition
        leaves = [x for x in toposort_exprs(x.expr for x in group) if x.op in ("buffer", "scalar")]
        indices = [x.target for x in group] + [x.data for x in leaves if x.op == "buffer"]
        buffers = [self._buffers[index] for index in indices]
        # These strides keep the two axes with substituted sizes from being coalesced.
        separators = [
            tuple(int(axis == fixed_axis) for axis in range(len(first.shape)))
            for fixed_axis in (_TASK_AXIS, partition.axis)
        ]
        sizes, axes = coalesce_dims(first.shape, [*separators, *(x.strides for x in buffers)])
        loops = [
            (
                axis,
                partition.task_count if axis == _TASK_AXIS else size,
                [x.strides[axis] for x in buffers],
            )
            for axis, size in zip(axes, sizes, strict=True)
        ]
        if not loops or not set(loops[-1][2]) <= {0, 1}:
            loops.append((-1, 1, [0] * len(buffers)))
        if first.reduce_op and loops[-1][2][0]:
            # Move the innermost reduced axis next to the vectorized axis.
            reduced_index = max(i for i, loop in enumerate(loops) if not loop[2][0])
            loops.insert(len(loops) - 2, loops.pop(reduced_index))
        arguments += [size for _, size, _ in loops]
        accesses = []
        is_partitioned = first.shape[partition.axis] > 1
        for i, buffer in enumerate(buffers):
            task_stride = (
                buffer.strides[_TASK_AXIS] + partition.tile_size * buffer.strides[partition.axis]
            )
            strides = [task_stride * is_partitioned, *(loop[2][i] for loop in loops)]
            arguments += [buffer.offset, *filter(None, strides[:-1])]
            element_type = LLVM_TYPES[buffer.dtype.name]
            accesses.append(
                BufferAccess(buffer.pointer_index, element_type, tuple(map(bool, strides)))
            )
        arguments += [self._scalars[x.data] for x in leaves if x.op == "scalar"]
        return LoopNest(
            tuple(x.expr for x in group),
            tuple(x.reduce_op for x in group),
            tuple(sorted(leaves, key=lambda leaf: leaf.op == "scalar")),
            tuple(accesses),
            tuple(axis == partition.axis for axis, _, _ in loops),
            is_full_size=first.shape == self._shape,
        )
