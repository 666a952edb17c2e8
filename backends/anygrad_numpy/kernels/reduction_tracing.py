"""Traces a function of elementwise ops and reductions to a list of buffer assignments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anygrad.backend import DType, Namespace, Shape, dtypes
from anygrad.backend.array_operators import OperatorMixin
from anygrad.backend.extern import TensorSpec
from anygrad.compiler.ir.expr import (
    ELEMENTWISE_OPS,
    Expr,
    apply_op,
    cast_expr,
    make_rewriter,
    toposort_exprs,
)

# Every buffer has a floating-point type. An integer operand is loaded as its bit pattern.
STORAGE_DTYPES = {
    "float32": dtypes.float32, "float64": dtypes.float64,
    "int32": dtypes.float32, "int64": dtypes.float64,
}  # fmt: skip


class BufferSpec(NamedTuple):
    shape: Shape
    dtype: DType


class Assignment(NamedTuple):
    """Evaluates `expr` over `shape`, and stores it in buffer `target` or reduces it into `target`.

    The leaves of `expr` are `buffer` and `scalar` nodes, whose data is an index, and constants.
    """

    target: int
    expr: Expr
    shape: Shape
    reduce_op: str | None = None  # "add" or "maximum".

    def find_source_buffers(self) -> list[int]:
        return [x.data for x in toposort_exprs([self.expr]) if x.op == "buffer"]


class Program(NamedTuple):
    """Assignments in dependency order. All shapes have one rank, and the operands come first."""

    buffers: list[BufferSpec]
    scalars: list[float]
    assignments: list[Assignment]
    result_buffers: list[int]
    returns_tuple: bool


class _SymbolicArray(OperatorMixin):
    __slots__ = ("xp", "expr", "shape", "ndim", "dtype")

    def __init__(self, xp: _SymbolicNamespace, expr: Expr, shape: Shape) -> None:
        self.xp, self.expr, self.shape = xp, expr, shape
        self.ndim, self.dtype = len(shape), expr.dtype


class _SymbolicNamespace(Namespace):
    """Inlines elementwise ops. A value is stored when it is reduced, broadcast or returned."""

    def __init__(self) -> None:
        self.buffers: list[BufferSpec] = []
        self.scalars: list[float] = []
        self.assignments: list[Assignment] = []
        self._stored_values: dict[tuple[Expr, Shape], Expr] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in ELEMENTWISE_OPS:
            raise AttributeError(f"fuse_reductions does not support xp.{name}")
        return partial(self._apply_elementwise, name)

    def add_buffer(self, shape: Shape, dtype: DType) -> Expr:
        self.buffers.append(BufferSpec(shape, dtype))
        return Expr("buffer", dtype, (), len(self.buffers) - 1)

    def add_assignment(self, x: _SymbolicArray) -> Expr:
        buffer = self.add_buffer(x.shape, x.dtype)
        self.assignments.append(Assignment(buffer.data, x.expr, x.shape))
        return buffer

    def store_value(self, x: _SymbolicArray) -> Expr:
        if (x.expr, x.shape) not in self._stored_values:
            self._stored_values[x.expr, x.shape] = self.add_assignment(x)
        return self._stored_values[x.expr, x.shape]

    def _broadcast_value(self, x: _SymbolicArray, shape: Shape) -> Expr:
        """Return an expression for `x` that repeats no floating-point arithmetic over `shape`."""
        is_load = x.expr.op == "buffer" and self.buffers[x.expr.data].shape == x.shape
        if x.shape == shape or is_load or not x.dtype.is_floating_point:
            return x.expr
        return self.store_value(x)

    def _apply_elementwise(self, name: str, *operands: Any) -> _SymbolicArray:
        arrays = [x for x in operands if type(x) is _SymbolicArray]
        shape, dtype = np.broadcast_shapes(*(x.shape for x in arrays)), arrays[-1].dtype
        args = []
        for operand in operands:
            if type(operand) is _SymbolicArray:
                args.append(self._broadcast_value(operand, shape))
            elif dtype.is_floating_point:  # A run-time value, so that all shapes share a kernel.
                args.append(cast_expr(Expr("scalar", dtypes.float64, (), len(self.scalars)), dtype))
                self.scalars.append(float(operand))
            else:
                args.append(operand)
        return _SymbolicArray(self, apply_op(name, *args), shape)

    def _reduce(
        self, reduce_op: str, accumulator_dtype: DType, x: _SymbolicArray, axes: Shape
    ) -> _SymbolicArray:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if shape == x.shape:
            return x
        accumulator = self.add_buffer(shape, accumulator_dtype)
        self.assignments.append(Assignment(accumulator.data, x.expr, x.shape, reduce_op))
        return _SymbolicArray(self, cast_expr(accumulator, x.dtype), shape)

    def sum(self, x: _SymbolicArray, *, axis: Shape, keepdims: bool) -> _SymbolicArray:
        assert keepdims
        return self._reduce("add", dtypes.float64, x, axis)

    def max(self, x: _SymbolicArray, *, axis: Shape, keepdims: bool) -> _SymbolicArray:
        assert keepdims
        return self._reduce("maximum", x.dtype, x, axis)

    def astype(self, x: _SymbolicArray, dtype: DType) -> _SymbolicArray:
        return _SymbolicArray(self, cast_expr(x.expr, dtype), x.shape)

    def broadcast_to(self, x: _SymbolicArray, shape: Shape) -> _SymbolicArray:
        return _SymbolicArray(self, self._broadcast_value(x, shape), shape)


def trace_program(function: Callable[..., Any], args: Sequence[Any], ndim: int) -> Program:
    """Trace `function(xp, *args)`. Each `TensorSpec` in `args` becomes an array of rank `ndim`."""
    xp = _SymbolicNamespace()

    def trace_operand(spec: TensorSpec) -> _SymbolicArray:
        shape = (1,) * (ndim - len(spec.shape)) + spec.shape
        expr, dtype = (
            xp.add_buffer(shape, STORAGE_DTYPES[spec.dtype]),
            dtypes.DTYPES_BY_NAME[spec.dtype],
        )
        return _SymbolicArray(
            xp, expr if expr.dtype is dtype else Expr("bitcast", dtype, (expr,)), shape
        )

    returned = function(xp, *[trace_operand(x) if type(x) is TensorSpec else x for x in args])
    result_buffers: list[int] = []
    for result in returned if type(returned) is tuple else (returned,):
        buffer = xp.store_value(result).data
        result_buffers.append(
            xp.add_assignment(result).data if buffer in result_buffers else buffer
        )
    assignments = _reuse_exponentials(xp.assignments, result_buffers)
    return Program(xp.buffers, xp.scalars, assignments, result_buffers, type(returned) is tuple)


def _reuse_exponentials(assignments: list[Assignment], results: list[int]) -> list[Assignment]:
    """Keep an `exp` that a reduction computes in the buffer of a result that also needs it."""
    reduced_exprs: set[tuple[Expr, Shape]] = set()
    rewritten = []
    for assignment in assignments:
        target, expr, shape, reduce_op = assignment
        exponentials = [x for x in toposort_exprs([expr]) if x.op == "exp"]
        shared = [x for x in exponentials if (x, shape) in reduced_exprs and x.dtype is expr.dtype]
        if reduce_op:
            reduced_exprs.update((x, shape) for x in exponentials)
        elif shared and target in results:
            rewritten.append(Assignment(target, shared[0], shape))
            expr = replace_exprs([expr], {shared[0]: Expr("buffer", expr.dtype, (), target)})[0]
        rewritten.append(assignment._replace(expr=expr))
    return rewritten


def replace_exprs(roots: Sequence[Expr], replacements: dict[Expr, Expr]) -> list[Expr]:
    return list(map(make_rewriter(lambda expr: replacements.get(expr, expr)), roots))
