"""Emits the vectorized loop nests of a traced reduction function."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from anygrad.compiler.ir.expr import Expr
from anygrad.compiler.scheduling.decompositions import apply_reduce_op
from anygrad_numpy.codegen.ir_builder import LLVM_TYPES, IRValue, make_literal
from anygrad_numpy.codegen.kernel_builder import KernelBuilder
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range, to_operand
from anygrad_numpy.kernels.reduction_tracing import replace_exprs
from anygrad_numpy.kernels.vectors import (
    emit_elementwise,
    emit_lane_mask,
    load_masked,
    store_masked,
)

# The number of terms that a lane accumulates in a register, before it adds them to the float64
# accumulator in memory. Each row of a column block is a separate memory stream.
_ROW_BLOCK_TERMS, _COLUMN_BLOCK_TERMS = 32, 8
_UNROLL_FACTOR = 2
_IDENTITIES = {"add": 0.0, "maximum": -math.inf}


class BufferAccess(NamedTuple):
    """`has_stride` has an entry for the task index and each loop. The last stride is 0 or 1."""

    pointer_index: int
    element_type: str
    has_stride: tuple[bool, ...]


class LoopNest(NamedTuple):
    """The part of a loop nest that is independent of its extents.

    Its run-time arguments are the loop sizes, the offset and non-zero outer strides of each access,
    and the scalars.
    """

    exprs: tuple[Expr, ...]  # The reductions, then the stores.
    reduce_ops: tuple[str | None, ...]
    leaves: tuple[Expr, ...]  # The buffers, then the scalars.
    accesses: tuple[BufferAccess, ...]  # One for each of `exprs`, then one for each buffer leaf.
    is_tiled: tuple[bool, ...]  # For each loop.
    is_full_size: bool  # If False, it has no unrolled loop, which halves its code.


def emit_loop_nests(
    kernel: KernelBuilder, pointers: Sequence[IRValue], arguments: Sequence[Any], *nests: LoopNest
) -> None:
    """Emit a kernel whose tasks each run all of `nests` on one tile."""
    size, tile_size, *nest_arguments = arguments

    def emit_task(task: Index) -> None:
        remaining_arguments = iter(nest_arguments)
        tile_extent = (size - task * tile_size).minimum(tile_size)
        for nest in nests:
            _NestEmitter(kernel, nest, pointers, remaining_arguments, task, tile_extent).emit_nest()

    emit_range(kernel, Index(kernel, kernel.begin), Index(kernel, kernel.end), 1, emit_task)


class _Lanes(NamedTuple):
    """The `lane_count` columns from `start`, or those of them in `mask`."""

    start: IndexLike
    lane_count: int
    mask: IRValue | None = None


class _NestEmitter:
    def __init__(
        self,
        kernel: KernelBuilder,
        nest: LoopNest,
        pointers: Sequence[IRValue],
        arguments: Iterator[Any],
        task: Index,
        tile_extent: Index,
    ) -> None:
        self._kernel, self._nest = kernel, nest
        sizes = [next(arguments) for _ in nest.is_tiled]
        self._sizes: list[Index] = [
            tile_extent if is_tiled else size
            for size, is_tiled in zip(sizes, nest.is_tiled, strict=True)
        ]
        self._bases: list[IRValue] = []
        self._strides: list[list[Index | None]] = []
        for pointer_index, element_type, has_stride in nest.accesses:
            offset = next(arguments)
            task_stride, *strides = [next(arguments) if x else None for x in has_stride[:-1]]
            offset = offset if task_stride is None else offset + task * task_stride
            self._bases.append(kernel.emit_gep(pointers[pointer_index], element_type, offset.value))
            self._strides.append(strides)
        self._scalars = [next(arguments) for leaf in nest.leaves if leaf.op == "scalar"]
        self._reduce_ops = [reduce_op for reduce_op in nest.reduce_ops if reduce_op]
        self._lane_count = kernel.cpu.vector_bytes // nest.exprs[0].dtype.itemsize
        self._keeps_columns = bool(self._reduce_ops) and nest.accesses[0].has_stride[-1]

    def emit_nest(self) -> None:
        self._emit_outer_loop(0, self._bases, 0)

    def _advance_pointers(self, pointers: list[IRValue], axis: int, index: Index) -> list[IRValue]:
        return [
            pointer
            if (stride := strides[axis]) is None
            else self._kernel.emit_gep(pointer, access.element_type, (index * stride).value)
            for pointer, strides, access in zip(
                pointers, self._strides, self._nest.accesses, strict=True
            )
        ]

    def _emit_outer_loop(self, axis: int, pointers: list[IRValue], progress: IndexLike) -> None:
        """`progress` is the sum of the reduced indices, so 0 at an accumulator's first use."""
        if axis == len(self._sizes) - 1 - self._keeps_columns:
            emit_inner = self._emit_column_blocks if self._keeps_columns else self._emit_row
            emit_inner(pointers, progress)
            return

        def emit_body(index: Index) -> None:
            is_reduced = self._strides[0][axis] is None
            self._emit_outer_loop(
                axis + 1,
                self._advance_pointers(pointers, axis, index),
                index + progress if is_reduced else progress,
            )

        emit_range(self._kernel, 0, self._sizes[axis], 1, emit_body)

    def _emit_vector_loops(
        self,
        start: IndexLike,
        stop: Index,
        body: Callable[..., Sequence[IRValue] | None],
        has_accumulators: bool = False,
    ) -> Sequence[IRValue]:
        """Emit `body(lanes, *accumulators)` in an unrolled loop, and then in a masked loop."""
        kernel, lane_count = self._kernel, self._lane_count
        unrolled_count = lane_count * (_UNROLL_FACTOR if self._nest.is_full_size else 1)
        accumulators = self._make_identities(unrolled_count) if has_accumulators else ()
        if self._nest.is_full_size:
            unrolled_stop = stop // unrolled_count * unrolled_count
            accumulators = emit_range(
                kernel,
                start,
                unrolled_stop,
                unrolled_count,
                lambda i, *values: body(_Lanes(i, unrolled_count), *values),
                accumulators,
            )
            start, accumulators = unrolled_stop, self._fold_lanes(accumulators, lane_count)

        def emit_masked_body(i: Index, *values: IRValue) -> Sequence[IRValue] | None:
            mask = emit_lane_mask(kernel, stop - i, lane_count)
            return body(_Lanes(i, lane_count, mask), *values)

        return emit_range(kernel, start, stop, lane_count, emit_masked_body, accumulators)

    def _emit_row(self, pointers: list[IRValue], progress: IndexLike) -> None:
        """Emit the innermost loop, when it has no reductions or all of them reduce it."""
        size, block_size = self._sizes[-1], _ROW_BLOCK_TERMS * _UNROLL_FACTOR * self._lane_count

        def emit_body(lanes: _Lanes, *accumulators: IRValue) -> list[IRValue]:
            return self._emit_element(pointers, lanes, accumulators)

        def emit_block(start: Index) -> None:
            stop = (start + block_size).minimum(size)
            totals = self._fold_lanes(self._emit_vector_loops(start, stop, emit_body, True), 1)
            self._flush_totals(pointers, _Lanes(0, 1), totals, start + progress)

        if self._reduce_ops:
            emit_range(self._kernel, 0, size, block_size, emit_block)
        else:
            self._emit_vector_loops(0, size, emit_body)

    def _emit_column_blocks(self, pointers: list[IRValue], progress: IndexLike) -> None:
        """Emit the two innermost loops, when the reductions reduce only the outer one."""
        kernel, row_axis = self._kernel, len(self._sizes) - 2

        def emit_block(start: Index) -> None:
            stop = (start + _COLUMN_BLOCK_TERMS).minimum(self._sizes[row_axis])

            def emit_columns(lanes: _Lanes) -> None:
                def emit_body(row: Index, *accumulators: IRValue) -> list[IRValue]:
                    row_pointers = self._advance_pointers(pointers, row_axis, row)
                    if self._nest.is_full_size:
                        self._prefetch_next_block(row_pointers, lanes)
                    return self._emit_element(row_pointers, lanes, accumulators)

                identities = self._make_identities(lanes.lane_count)
                totals = emit_range(kernel, start, stop, 1, emit_body, identities)
                self._flush_totals(pointers, lanes, totals, start + progress)

            self._emit_vector_loops(0, self._sizes[-1], emit_columns)

        emit_range(kernel, 0, self._sizes[row_axis], _COLUMN_BLOCK_TERMS, emit_block)

    def _prefetch_next_block(self, pointers: list[IRValue], lanes: _Lanes) -> None:
        """Prefetch in software, because a column block does not read memory sequentially."""
        kernel = self._kernel
        for pointer, strides, (_, element_type, has_stride) in zip(
            pointers, self._strides, self._nest.accesses, strict=True
        ):
            if has_stride[-1] and (row_stride := strides[-1]) is not None:
                offset = row_stride * _COLUMN_BLOCK_TERMS + lanes.start
                kernel.emit_prefetch(kernel.emit_gep(pointer, element_type, offset.value))

    def _make_identities(self, lane_count: int) -> Sequence[IRValue]:
        return [
            self._kernel.emit_splat(
                make_literal(_IDENTITIES[reduce_op], LLVM_TYPES[expr.dtype.name]), lane_count
            )
            for reduce_op, expr in zip(self._reduce_ops, self._nest.exprs, strict=False)
        ]

    def _combine_values(self, reduce_op: str, a: IRValue, b: IRValue) -> IRValue:
        return emit_elementwise(
            self._kernel, lambda xp, x, y: [apply_reduce_op(reduce_op, x, y)], a, b
        )[0]

    def _fold_lanes(self, accumulators: Sequence[IRValue], lane_count: int) -> list[IRValue]:
        """Reduce each accumulator to `lane_count` lanes, by combining its halves."""
        results = []
        for reduce_op, x in zip(self._reduce_ops, accumulators, strict=False):
            while (half := x.lane_count // 2) >= lane_count:
                halves = [self._kernel.emit_shuffle(x, x, range(i, i + half)) for i in (0, half)]
                x = self._combine_values(reduce_op, *halves)
            results.append(x)
        return results

    def _emit_element(
        self, pointers: list[IRValue], lanes: _Lanes, accumulators: Sequence[IRValue]
    ) -> list[IRValue]:
        """Evaluate the expressions on `lanes`, emit the stores and return the new accumulators."""
        kernel, nest = self._kernel, self._nest
        loads = [
            self._load_lanes(pointers, i, lanes) for i in range(len(nest.exprs), len(pointers))
        ]

        def compute_values(xp: Any, *operands: Expr) -> list[Expr]:
            values = replace_exprs(nest.exprs, dict(zip(nest.leaves, operands, strict=False)))
            for i, accumulator in enumerate(operands[len(nest.leaves) :]):
                values[i] = apply_reduce_op(self._reduce_ops[i], accumulator, values[i])
            return values

        values = emit_elementwise(kernel, compute_values, *loads, *self._scalars, *accumulators)
        for i in range(len(accumulators), len(values)):
            self._store_lanes(pointers, i, lanes, values[i])
        return [
            new if lanes.mask is None else kernel.emit_select(lanes.mask, new, old)
            for new, old in zip(values, accumulators, strict=False)
        ]

    def _flush_totals(
        self, pointers: list[IRValue], lanes: _Lanes, totals: Sequence[IRValue], progress: Index
    ) -> None:
        """Combine `totals` into the accumulators in memory, which are unset if `progress` is 0."""
        kernel, is_first = self._kernel, progress.is_equal(0)
        for i, (reduce_op, total) in enumerate(zip(self._reduce_ops, totals, strict=True)):
            previous = self._load_lanes(pointers, i, lanes)
            if total.element_type != previous.element_type:
                total = kernel.emit_cast("fpext", total, previous.element_type)
            combined = self._combine_values(reduce_op, previous, total)
            self._store_lanes(pointers, i, lanes, kernel.emit_select(is_first, total, combined))

    def _load_lanes(self, pointers: list[IRValue], index: int, lanes: _Lanes) -> IRValue:
        kernel, (_, element_type, has_stride) = self._kernel, self._nest.accesses[index]
        if not has_stride[-1]:
            return kernel.emit_splat(
                kernel.emit_load(pointers[index], element_type), lanes.lane_count
            )
        address = kernel.emit_gep(pointers[index], element_type, to_operand(lanes.start))
        if lanes.mask is None:
            return kernel.emit_load(address, element_type, 0, lanes.lane_count)
        return load_masked(kernel, address, element_type, lanes.mask)

    def _store_lanes(
        self, pointers: list[IRValue], index: int, lanes: _Lanes, value: IRValue
    ) -> None:
        address = self._kernel.emit_gep(
            pointers[index], value.element_type, to_operand(lanes.start)
        )
        if lanes.mask is None:
            self._kernel.emit_store(value, address)
        else:
            store_masked(self._kernel, value, address, lanes.mask)
