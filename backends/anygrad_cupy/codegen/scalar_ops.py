"""C++ for the basic elementwise ops."""

from __future__ import annotations

from collections.abc import Sequence

from anygrad.backend import dtypes
from anygrad.compiler.ir.expr import Expr

_OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "quotient": "/", "less": "<",
    "less_equal": "<=", "equal": "==", "not_equal": "!=", "bitwise_and": "&", "bitwise_or": "|",
    "bitwise_xor": "^",
}  # fmt: skip
_FUNCTIONS = {"abs": "fabs", "round": "rint"}  # Other ops have the same name in C.


def format_scalar_op(expr: Expr, args: Sequence[str]) -> str:
    """Return a C++ expression for `expr` on `args`, implicitly convertible to `expr.dtype`."""
    op, operand_dtype = expr.op, expr.args[-1].dtype
    if op in _OPERATORS:
        return f"{args[0]} {_OPERATORS[op]} {args[1]}"
    if op == "where":
        return f"{args[0]} ? {args[1]} : {args[2]}"
    if op == "negative":
        return f"-{args[0]}"
    if op == "cast" and (operand_dtype.is_half or expr.dtype.is_half):
        args = [f"(float){args[0]}"]
    if op == "cast":  # Through int64, so that a negative float wraps in uint8 as it does eagerly.
        return f"(long long){args[0]}" if operand_dtype.kind > expr.dtype.kind else args[0]
    if op == "fmod" and not operand_dtype.is_floating_point:
        return f"{args[0]} % {args[1]}"
    suffix = "f" if operand_dtype is dtypes.float32 else ""
    return f"{_FUNCTIONS.get(op, op)}{suffix}({', '.join(args)})"
