"""Vector building blocks of the kernels: partial vectors, register tiles and elementwise maths."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anygrad.backend import dtypes
from anygrad.compiler.ir.expr import Expr, toposort_exprs
from anygrad.compiler.scheduling.decompositions import COMMON_DECOMPOSITIONS, make_decomposer
from anygrad_numpy.codegen.ir_builder import (
    LLVM_TYPES,
    IRBuilder,
    IRValue,
    make_constant_vector,
    make_literal,
)
from anygrad_numpy.codegen.scalar_ops import emit_scalar_op
from anygrad_numpy.codegen.vector_math import MATH_DECOMPOSITIONS
from anygrad_numpy.kernels.index import Index

_DTYPES = {"float": dtypes.float32, "double": dtypes.float64, "i1": dtypes.bool}


def emit_lane_mask(builder: IRBuilder, count: Index, lane_count: int) -> IRValue:
    """Return a mask of the first `count` lanes. `count` may be negative or above `lane_count`."""
    limit = builder.emit_cast("trunc", count.maximum(0).minimum(lane_count).value, "i32")
    return builder.emit_binary("icmp slt", make_constant_vector(range(lane_count), "i32"), limit)


def _format_masked_suffix(element_type: str, lane_count: int) -> str:
    return f"v{lane_count}{'f32' if element_type == 'float' else 'f64'}.p0"


def load_masked(builder: IRBuilder, address: IRValue, element_type: str, mask: IRValue) -> IRValue:
    """Load the lanes of `mask` and give 0 in the others, whose memory is not accessed."""
    zeros = builder.emit_splat(make_literal(0, element_type), mask.lane_count)
    name = f"llvm.masked.load.{_format_masked_suffix(element_type, mask.lane_count)}"
    args = [address, make_literal(1, "i32"), mask, zeros]
    return builder.emit_call(name, args, element_type, mask.lane_count)


def store_masked(builder: IRBuilder, vector: IRValue, address: IRValue, mask: IRValue) -> None:
    name = f"llvm.masked.store.{_format_masked_suffix(vector.element_type, mask.lane_count)}"
    builder.declarations[f"declare void @{name}({vector.type}, ptr, i32, {mask.type})"] = None
    builder.emit_statement(f"call void @{name}({vector}, {address}, i32 1, {mask})")


def add_outer_product(
    builder: IRBuilder, column: Sequence[IRValue], row: Sequence[IRValue], sums: Sequence[IRValue]
) -> list[IRValue]:
    """Return `sums + column * row`, for scalars `column`, vectors `row` and a row-major tile."""
    accumulators, results = iter(sums), []
    for scalar in column:
        splat = builder.emit_splat(scalar, row[0].lane_count)
        results += [builder.emit_intrinsic("fmuladd", splat, x, next(accumulators)) for x in row]
    return results


def transpose_groups(builder: IRBuilder, groups: Sequence[IRValue]) -> list[IRValue]:
    """Return vectors such that lane `j` of vector `i` is lane `i` of `groups[j]`."""
    size, lane_count = groups[0].lane_count, len(groups)
    vectors = []
    for i in range(size):
        parts = list(groups[i::size])
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [builder.emit_shuffle(a, b, range(2 * a.lane_count)) for a, b in pairs]
        vectors += parts
    # Interleaving the two halves log2(size) times transposes each square of `size` lanes.
    half = size // 2
    masks = [
        [i // size * size + start + i % size // 2 + i % 2 * lane_count for i in range(lane_count)]
        for start in (0, half)
    ]
    for _ in range(size.bit_length() - 1):
        vectors = [
            builder.emit_shuffle(vectors[i], vectors[i + half], mask)
            for i in range(half)
            for mask in masks
        ]
    return vectors


def emit_elementwise(
    builder: IRBuilder, function: Callable[..., Sequence[Expr]], *operands: IRValue
) -> list[IRValue]:
    """Emit `function(xp, *operands)`, written against the array API, on scalars or vectors."""
    leaves = [Expr("operand", _DTYPES[x.element_type], (), i) for i, x in enumerate(operands)]
    decompose = make_decomposer({**COMMON_DECOMPOSITIONS, **MATH_DECOMPOSITIONS})
    results = [decompose(result) for result in function(Expr.xp, *leaves)]
    lane_count = max(x.lane_count for x in operands)
    values = {
        leaf: builder.emit_splat(x, lane_count) for leaf, x in zip(leaves, operands, strict=True)
    }
    for expr in toposort_exprs(results, values):
        if expr.op == "constant":
            literal = make_literal(expr.data, LLVM_TYPES[expr.dtype.name])
            values[expr] = builder.emit_splat(literal, lane_count)
        else:
            values[expr] = emit_scalar_op(builder, expr, [values[arg] for arg in expr.args])
    return [values[result] for result in results]
