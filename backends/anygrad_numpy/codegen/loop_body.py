"""Emits a loop's expressions for one iteration, or for one iteration per vector lane."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from anygrad.backend import Shape
from anygrad.compiler.ir.expr import (
    EXPENSIVE_OPS,
    AffineIndex,
    Expr,
    cast_expr,
    find_reduction_invariants,
    toposort_exprs,
)
from anygrad.compiler.ir.schedule import Loop
from anygrad.compiler.scheduling.decompositions import (
    COMMON_DECOMPOSITIONS,
    MAX_FLOAT32_REDUCTION_SIZE,
    apply_reduce_op,
    get_accumulator_dtype,
    make_decomposer,
)
from anygrad_numpy.codegen import scalar_ops
from anygrad_numpy.codegen.ir_builder import (
    LLVM_TYPES,
    IntOperand,
    IRValue,
    get_storage_type,
    make_constant_vector,
    make_literal,
)
from anygrad_numpy.codegen.kernel_builder import KernelBuilder
from anygrad_numpy.codegen.vector_math import MATH_DECOMPOSITIONS

MAX_SIBLING_REDUCTIONS = 4  # Their accumulators must fit in the registers.
_MIN_LONG_CHAIN_LENGTH = 16
_CACHE_LINE_BYTES = 64
_PREFETCH_ROW_COUNT = 8
_MIN_PREFETCHED_SIZE = 2**16
_LIBM_OPS = (EXPENSIVE_OPS | {"fmod"}) - {"sqrt", "divide", "copysign"}


class VectorRange(NamedTuple):
    start: IntOperand
    stop: IntOperand
    lane_count: int


def split_into_vector_ranges(
    length: int, max_lane_count: int, register_lanes: int
) -> list[VectorRange]:
    """Split an axis into multi-register vectors, single-register vectors and a remainder.

    LLVM scalarizes a multi-register vector unless its lane count is a power of two.
    """
    ranges, start = [], 0
    for lane_count in (min(max_lane_count, 1 << length.bit_length() - 1), register_lanes):
        if min(max_lane_count, register_lanes) <= lane_count <= min(length - start, max_lane_count):
            ranges.append(VectorRange(start, length - (length - start) % lane_count, lane_count))
            start = length - (length - start) % lane_count
    if start < length:
        ranges.append(VectorRange(start, length, length - start))
    return ranges


def has_long_dependency_chain(subexpressions: Sequence[Expr]) -> bool:
    """Return whether the body is bound by latency, as a polynomial is, and has no scalar code."""
    depths: dict[Expr, int] = {}
    for expr in subexpressions:
        is_gather = expr.op == "load" and len(expr.args) > 1
        if is_gather or expr.op in _LIBM_OPS or expr.op.endswith("_where"):
            return False
        is_leaf = expr.op in ("load", "reduce") or not expr.is_loop_variant
        depths[expr] = 0 if is_leaf else 1 + max((depths[x] for x in expr.args), default=0)
    return max(depths.values(), default=0) >= _MIN_LONG_CHAIN_LENGTH


def get_reduction_unroll_factor(subexpressions: Sequence[Expr]) -> int:
    """Return the number of registers in each accumulator. Several hide the latency of an update."""
    op_count = sum(x.depends_on_reduction_index for x in subexpressions)
    if op_count < 12 or has_long_dependency_chain(subexpressions):
        return 4
    return 2 if op_count < 20 else 1


def group_sibling_reductions(loop: Loop) -> dict[Expr, list[Expr]]:
    """Map each reduction to those that are accumulated with it, in one pass over their domain."""
    depths: dict[Expr, int] = {}  # Reductions of equal depth cannot depend on each other.
    groups: dict[tuple[Shape, int, bool], list[Expr]] = defaultdict(list)
    siblings = {}
    for expr in loop.subexpressions if loop.reductions else ():
        depths[expr] = max((depths[x] for x in expr.args), default=0) + (expr.op == "reduce")
        if expr.op == "reduce" and expr.data.nonzeros:
            siblings[expr] = [expr]
        elif expr.op == "reduce":
            # A loop-invariant reduction is emitted before the loop, where no index is known.
            key = expr.data.shape, depths[expr], expr.is_loop_variant
            siblings[expr] = groups[key]
            groups[key].append(expr)
            if len(groups[key]) == MAX_SIBLING_REDUCTIONS:
                del groups[key]
    return siblings


@dataclass
class LoopBodyEmitter:
    """The current loop and reduction indices, and the values already emitted for them."""

    kernel: KernelBuilder
    decompose: Callable[[Expr], Expr]
    register_lanes: int
    loop_indices: Sequence[IntOperand]
    reduction_indices: Sequence[IntOperand] = ()
    lane_count: int = 1
    vectorizes_reduction: bool = False
    value_cache: dict[Expr, IRValue] = field(default_factory=dict)
    sibling_reductions: Mapping[Expr, Sequence[Expr]] = field(default_factory=dict)

    @staticmethod
    def from_loop(kernel: KernelBuilder, loop: Loop) -> LoopBodyEmitter:
        float_sizes = [
            x.dtype.itemsize
            for x in loop.subexpressions
            if x.dtype.is_floating_point and x.is_loop_variant
        ]
        lane_count = kernel.cpu.vector_bytes // max(float_sizes, default=4)
        return LoopBodyEmitter(
            kernel,
            make_decomposer({**COMMON_DECOMPOSITIONS, **MATH_DECOMPOSITIONS}),
            lane_count,
            [0] * len(loop.shape),
        )

    def copy_at_indices(
        self, loop_indices: Sequence[IntOperand], lane_count: int
    ) -> LoopBodyEmitter:
        return replace(
            self,
            loop_indices=loop_indices,
            lane_count=lane_count,
            value_cache=dict(self.value_cache),
        )

    def emit_value(self, expr: Expr) -> IRValue:
        for subexpr in toposort_exprs([expr], self.value_cache, closed=("load", "reduce")):
            if subexpr not in self.value_cache:  # An earlier reduction may have hoisted it.
                self.value_cache[subexpr] = self._emit_expression(subexpr)
        return self.value_cache[expr]

    def emit_reduce_op(self, reduce_op: str, accumulator: Expr, element: Expr) -> IRValue:
        return self.emit_value(self.decompose(apply_reduce_op(reduce_op, accumulator, element)))

    def emit_address(self, load: Expr) -> tuple[IRValue, IRValue, int]:
        """Return the base pointer, offset and contiguous lane count of `load`.

        For a gather, the offset is a vector with one entry per lane, and the count is 1.
        """
        affine = load.args[0].data
        base = self.kernel.get_pointer(load.data, affine.offset)
        first_index, lane_stride = self._emit_first_lane_index(affine._replace(offset=0))
        for indirect_offset in load.args[1:]:
            first_index = self.kernel.emit_binary(
                "add", first_index, self.emit_value(indirect_offset)
            )
        if lane_stride == 1 and first_index.lane_count == 1:
            return base, first_index, self.lane_count
        return base, self._emit_lane_indices(first_index, lane_stride), 1

    def emit_prefetch(self, load: Expr, distance: int = 0) -> None:
        """Prefetch `distance` elements past `load`, if it reads a contiguous vector."""
        base, offset, lane_count = self.emit_address(load)
        line_size = _CACHE_LINE_BYTES // load.dtype.itemsize
        for lane in range(0, lane_count if lane_count > 1 else 0, line_size):
            index = self.kernel.emit_affine_index(distance + lane, (offset, 1))
            self.kernel.emit_prefetch(
                self.kernel.emit_gep(base, get_storage_type(load.dtype), index)
            )

    def _emit_expression(self, expr: Expr) -> IRValue:
        kernel, element_type = self.kernel, LLVM_TYPES[expr.dtype.name]
        if expr.op == "constant":
            return make_literal(expr.data, element_type)
        if expr.op == "scalar":
            return kernel.load_scalar(expr.data, element_type)
        if expr.op == "index":
            return self._emit_lane_indices(*self._emit_first_lane_index(expr.data))
        if expr.op == "load":
            base, offset, lane_count = self.emit_address(expr)
            loaded = kernel.emit_load(base, get_storage_type(expr.dtype), offset, lane_count)
            return kernel.emit_binary("icmp ne", loaded, 0) if element_type == "i1" else loaded
        if expr.op == "reduce":
            siblings = self.sibling_reductions[expr]
            results = _ReductionEmitter(self, siblings).emit_reductions()
            self.value_cache.update(zip(siblings, results, strict=True))
            return self.value_cache[expr]
        return scalar_ops.emit_scalar_op(kernel, expr, [self.value_cache[arg] for arg in expr.args])

    def _emit_first_lane_index(self, affine: AffineIndex) -> tuple[IRValue, int]:
        """Return the value of `affine` in lane 0, and its stride between lanes."""
        terms = [
            *zip(self.loop_indices, affine.strides, strict=True),
            *zip(self.reduction_indices, affine.inner, strict=False),
        ]
        strides = affine.inner if self.vectorizes_reduction else affine.strides
        lane_stride = strides[-1] if strides and self.lane_count > 1 else 0
        return self.kernel.emit_affine_index(affine.offset, *terms), lane_stride

    def _emit_lane_indices(self, first_index: IRValue, lane_stride: int) -> IRValue:
        if not lane_stride:
            return first_index
        return self.kernel.emit_binary(
            "add",
            first_index,
            make_constant_vector([lane * lane_stride for lane in range(self.lane_count)], "i64"),
        )


class _ReductionEmitter:
    """Emits one loop for reductions over the same domain, with an accumulator for each."""

    def __init__(self, body_emitter: LoopBodyEmitter, exprs: Sequence[Expr]) -> None:
        self._body_emitter, self._kernel, self._exprs = body_emitter, body_emitter.kernel, exprs
        self._shape, self._nonzeros = exprs[0].data.shape, exprs[0].data.nonzeros
        self._vectorizes_reduction = body_emitter.lane_count == 1 and self._nonzeros is None
        self._max_lane_count = body_emitter.register_lanes * get_reduction_unroll_factor(
            toposort_exprs(exprs)
        )
        lane_count = min(self._max_lane_count, self._shape[-1]) if self._vectorizes_reduction else 1
        term_count = math.prod(self._shape) // lane_count
        self._accumulators = [
            Expr(
                "accumulator",
                get_accumulator_dtype(x, term_count, MAX_FLOAT32_REDUCTION_SIZE),
                (),
                i,
            )
            for i, x in enumerate(exprs)
        ]

    def emit_reductions(self) -> list[IRValue]:
        kernel, body_emitter = self._kernel, self._body_emitter
        for expr in self._exprs:
            for invariant in find_reduction_invariants(expr):
                body_emitter.emit_value(invariant)
        if self._vectorizes_reduction:
            results = self._emit_vectorized_reductions()
        elif self._nonzeros is not None:
            results = self._emit_sparse_reduction()
        else:
            identities = self._emit_identities(body_emitter.lane_count)
            results = kernel.emit_loop_nest(self._shape, [], self._emit_accumulation, identities)
        return [
            result if accumulator.dtype is x.dtype else kernel.emit_cast("fptrunc", result, "float")
            for x, accumulator, result in zip(self._exprs, self._accumulators, results, strict=True)
        ]

    def _emit_identities(self, lane_count: int) -> list[IRValue]:
        return [
            self._kernel.emit_splat(
                make_literal(x.data.identity, LLVM_TYPES[accumulator.dtype.name]), lane_count
            )
            for x, accumulator in zip(self._exprs, self._accumulators, strict=True)
        ]

    def _emit_accumulation(
        self,
        indices: Sequence[IntOperand],
        *partial_results: IRValue,
        nonzero: IRValue | None = None,
    ) -> list[IRValue]:
        value_cache = dict(self._body_emitter.value_cache)
        value_cache.update(zip(self._accumulators, partial_results, strict=True))
        if nonzero is not None:
            value_cache[Expr("nonzero", self._exprs[0].dtype)] = nonzero
        emitter = replace(
            self._body_emitter,
            reduction_indices=indices,
            lane_count=partial_results[0].lane_count,
            vectorizes_reduction=self._vectorizes_reduction,
            value_cache=value_cache,
        )
        if not self._vectorizes_reduction and self._nonzeros is None:
            self._prefetch_rows(emitter)
        return [
            emitter.emit_reduce_op(
                x.data.reduce_op, accumulator, cast_expr(x.args[0], accumulator.dtype)
            )
            for x, accumulator in zip(self._exprs, self._accumulators, strict=True)
        ]

    def _prefetch_rows(self, emitter: LoopBodyEmitter) -> None:
        """Prefetch later rows of a column reduction. The hardware stops at each page boundary."""
        if math.prod(self._shape) < 4 * _PREFETCH_ROW_COUNT:
            return
        for load in toposort_exprs([x.args[0] for x in self._exprs], closed=("reduce",)):
            if load.op == "load" and load.depends_on_reduction_index and not load.args[1:]:
                row_stride = load.args[0].data.inner[-1]
                is_large = load.data.size >= _MIN_PREFETCHED_SIZE
                if is_large and row_stride * load.dtype.itemsize >= _CACHE_LINE_BYTES:
                    emitter.emit_prefetch(load, _PREFETCH_ROW_COUNT * row_stride)

    def _emit_sparse_reduction(self) -> Sequence[IRValue]:
        (expr,) = self._exprs
        kernel, row = self._kernel, self._body_emitter.emit_value(expr.args[1])
        row_ranges, col_indices, values = map(kernel.get_pointer, self._nonzeros)
        start, stop = (
            kernel.load_index(row_ranges, kernel.emit_affine_index(i, (row, 2))) for i in (0, 1)
        )

        def accumulate_nonzero(i: IRValue, partial_result: IRValue) -> list[IRValue]:
            return self._emit_accumulation(
                [kernel.load_index(col_indices, i)],
                partial_result,
                nonzero=kernel.emit_load(values, LLVM_TYPES[expr.dtype.name], i),
            )

        identities = self._emit_identities(self._body_emitter.lane_count)
        return kernel.emit_loop(start, stop, 1, accumulate_nonzero, identities)

    def _emit_vectorized_reductions(self) -> Sequence[IRValue]:
        kernel, count = self._kernel, len(self._exprs)
        vector_ranges = split_into_vector_ranges(
            self._shape[-1], self._max_lane_count, self._body_emitter.register_lanes
        )

        def accumulate_row(indices: Sequence[IntOperand], *vectors: IRValue) -> list[IRValue]:
            return [
                vector
                for i, vector_range in enumerate(vector_ranges)
                for vector in kernel.emit_loop(
                    *vector_range,
                    lambda column, *values: self._emit_accumulation([*indices, column], *values),
                    vectors[i * count : (i + 1) * count],
                )
            ]

        identities = [x for r in vector_ranges for x in self._emit_identities(r.lane_count)]
        vectors = kernel.emit_loop_nest(self._shape[:-1], [], accumulate_row, identities)
        return [self._reduce_lanes(i, vectors[i::count]) for i in range(count)]

    def _reduce_lanes(self, index: int, vectors: Sequence[IRValue]) -> IRValue:
        """Return reduction `index`, from its partial results in the lanes of `vectors`."""
        kernel, accumulator = self._kernel, self._accumulators[index]
        other = Expr("other_accumulator", accumulator.dtype)

        def combine_values(a: IRValue, b: IRValue) -> IRValue:
            emitter = replace(self._body_emitter, value_cache={accumulator: a, other: b})
            return emitter.emit_reduce_op(self._exprs[index].data.reduce_op, accumulator, other)

        result = identity = self._emit_identities(1)[index]
        for vector in vectors:
            while vector.lane_count > 1:
                half = 1 << (vector.lane_count - 1).bit_length() - 1
                padding = kernel.emit_splat(identity, vector.lane_count)
                vector = combine_values(
                    *(kernel.emit_shuffle(vector, padding, range(i, i + half)) for i in (0, half))
                )
            result = combine_values(result, vector)
        return result
