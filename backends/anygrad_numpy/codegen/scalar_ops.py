"""Emits the LLVM instructions for primitive elementwise ops."""

from __future__ import annotations

from collections.abc import Sequence

from anygrad.backend import DType, dtypes
from anygrad.compiler.ir.expr import Expr
from anygrad_numpy.codegen.ir_builder import LLVM_TYPES, IRBuilder, IRValue

# For floats, signed integers and unsigned integers.
_BINARY_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "fmod": ("frem", "srem", "urem"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "bitwise_and": ("", "and", "and"),
    "bitwise_or": ("", "or", "or"),
    "bitwise_xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
}
_INTRINSICS = {
    "abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc",
    "round": "rint", "fma": "fmuladd", "copysign": "copysign",
}  # fmt: skip


def emit_scalar_op(builder: IRBuilder, expr: Expr, args: Sequence[IRValue]) -> IRValue:
    op, source = expr.op, expr.args[-1].dtype
    if op in _BINARY_INSTRUCTIONS:
        return builder.emit_binary(_BINARY_INSTRUCTIONS[op][_get_type_class(source)], *args)
    if op == "where":
        return builder.emit_select(*args)
    if op == "cast":
        return _emit_cast(builder, args[0], source, expr.dtype)
    if op == "bitcast":
        return builder.emit_cast("bitcast", args[0], LLVM_TYPES[expr.dtype.name])
    if op == "negative":
        return builder.emit_instruction(f"fneg {args[0]}", args[0].element_type, args[0].lane_count)
    if op in _INTRINSICS:
        return builder.emit_intrinsic(_INTRINSICS[op], *builder.broadcast_operands(*args))
    if op.endswith("_where"):
        return _emit_slow_path(builder, op.removesuffix("_where"), *args)
    return _emit_libm_call(builder, op, *args)


def _emit_slow_path(
    builder: IRBuilder, op: str, mask: IRValue, x: IRValue, fast_result: IRValue
) -> IRValue:
    """Return libm's `op(x)` in the lanes of `mask`, else `fast_result`.

    The libm call is skipped if no lane of `mask` is set.
    """
    is_any_set = (
        builder.emit_intrinsic("vector.reduce.or", mask, scalar_result_type="i1")
        if mask.lane_count > 1
        else mask
    )

    def emit_fixup(_: IRValue, result: IRValue) -> list[IRValue]:
        return [builder.emit_select(mask, _emit_libm_call(builder, op, x), result)]

    return builder.emit_loop(
        0, builder.emit_cast("zext", is_any_set, "i64"), 1, emit_fixup, [fast_result]
    )[0]


def _emit_libm_call(builder: IRBuilder, op: str, *args: IRValue) -> IRValue:
    function = f"{op}f" if args[-1].element_type == "float" else op
    return builder.scalarize_call(
        lambda *xs: builder.emit_call(function, xs, xs[0].element_type),
        *builder.broadcast_operands(*args),
    )


def _get_type_class(dtype: DType) -> int:
    """Return 0 for a float, 1 for a signed integer, and 2 for an unsigned integer or bool."""
    if dtype.is_floating_point:
        return 0
    return 2 if dtype in (dtypes.bool, dtypes.uint8) else 1


def _emit_cast(builder: IRBuilder, x: IRValue, source: DType, target: DType) -> IRValue:
    element_type = LLVM_TYPES[target.name]
    is_widening = source is dtypes.bool or target.itemsize > source.itemsize
    if target.is_floating_point:
        return builder.emit_cast(
            ("fpext" if is_widening else "fptrunc", "sitofp", "uitofp")[_get_type_class(source)],
            x,
            element_type,
        )
    if source.is_floating_point:
        integer = builder.emit_cast("fptosi", x, "i64")  # Poison if out of range, so freeze it.
        frozen = builder.emit_instruction(f"freeze {integer}", "i64", x.lane_count)
        return _emit_cast(builder, frozen, dtypes.int64, target)
    if x.element_type == element_type:
        return x
    return builder.emit_cast(
        ("", "sext", "zext")[_get_type_class(source)] if is_widening else "trunc", x, element_type
    )
