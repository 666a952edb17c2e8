"""Cache keys under which nodes that differ only in their buffers share a kernel."""

from __future__ import annotations

from collections.abc import Hashable

from anygrad.compiler.ir.expr import Buffer, Expr
from anygrad.compiler.ir.schedule import Loop, Matmul, ScheduleNode
from anygrad_numpy.codegen.kernel_builder import BufferRef


def compute_kernel_key(node: ScheduleNode) -> tuple[Hashable, dict[BufferRef, int]]:
    """Return the key that determines the code of `node`, and an index for each `BufferRef`."""
    ref_indices: dict[BufferRef, int] = {}
    expr_ids: dict[Expr, int] = {}
    expr_keys: list[Hashable] = []

    def intern_ref(buffer: Buffer | None, offset: int) -> int:
        return ref_indices.setdefault(BufferRef(buffer, offset), len(ref_indices))

    def intern_expr(expr: Expr) -> int:
        if expr not in expr_ids:
            args, data = expr.args, repr(expr.data) if expr.op == "constant" else expr.data
            if expr.op == "load":
                args, data = (
                    args[1:],
                    (intern_ref(expr.data, args[0].data.offset), args[0].data[1:]),
                )
            elif expr.op == "scalar":
                data = intern_ref(None, expr.data)
            expr_keys.append((expr.op, expr.dtype, data, *map(intern_expr, args)))
            expr_ids[expr] = len(expr_keys)
        return expr_ids[expr]

    if isinstance(node, Matmul):
        views = (node.lhs, node.rhs, node.out)
        layouts = [
            (intern_ref(v.buffer, v.offset), v.buffer.dtype, v.shape, v.strides) for v in views
        ]
        return tuple(layouts), ref_indices
    if isinstance(node, Loop) and not any(x.data.nonzeros for x in node.reductions):
        stores = tuple(
            (intern_expr(s.destination), intern_expr(s.value), s.reduce_op) for s in node.stores
        )
        checks = tuple((intern_expr(check.value), check.bounds[:2]) for check in node.checks)
        return (node.shape, stores, checks, *expr_keys), ref_indices
    return node, ref_indices
