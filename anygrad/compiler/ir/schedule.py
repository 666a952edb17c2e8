"""Schedule IR: the nodes of a plan, as plain data for the code generators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias

from anygrad.backend import Array, Backend, Bounds, Shape, dtypes
from anygrad.backend.extern import ExternOp, TensorSpec
from anygrad.compiler.ir.expr import (
    Buffer,
    CsrBuffers,
    Expr,
    collect_affine_indices,
    make_index,
    make_reindexer,
    toposort_exprs,
)
from anygrad.compiler.ir.strides import coalesce_dims, compute_reshape_strides


class View(NamedTuple):
    """A strided array in a buffer. `offset` and `strides` are in elements."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.strides, self.buffer.dtype.name)

    def make_load(self) -> Expr:
        return Expr(
            "load", self.buffer.dtype, (make_index(self.offset, self.strides),), self.buffer
        )

    def transpose_matrix(self) -> View:
        def swap_last_two(axes: Shape) -> Shape:
            return (*axes[:-2], axes[-1], axes[-2])

        return self._replace(shape=swap_last_two(self.shape), strides=swap_last_two(self.strides))


class Store(NamedTuple):
    destination: Expr  # The `load` expression of the element that is written.
    value: Expr
    reduce_op: str | None = None  # If set, combines `value` with the destination (scatter).


class BoundsCheck(NamedTuple):
    value: Expr
    bounds: Bounds


@dataclass(eq=False)
class Loop:
    """A loop nest over `shape`. Each iteration computes all values before any check or store."""

    shape: Shape
    stores: Sequence[Store] = ()
    checks: Sequence[BoundsCheck] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def subexpressions(self) -> list[Expr]:
        """Every expression that the loop evaluates, in topological order."""
        roots = [x for store in self.stores for x in (*store.destination.args, store.value)]
        return toposort_exprs([*roots, *(check.value for check in self.checks)])

    @property
    def reductions(self) -> list[Expr]:
        return [expr for expr in self.subexpressions if expr.op == "reduce"]

    @property
    def reads(self) -> list[Buffer]:
        csr_buffers = [b for x in self.reductions for b in x.data.nonzeros or ()]
        return [expr.data for expr in self.subexpressions if expr.op == "load"] + csr_buffers

    @property
    def writes(self) -> list[Buffer]:
        return [store.destination.data for store in self.stores]

    def rewrite_exprs(self, rewrite: Callable[[Expr], Expr], shape: Shape | None = None) -> Loop:
        return Loop(
            self.shape if shape is None else shape,
            [Store(rewrite(s.destination), rewrite(s.value), s.reduce_op) for s in self.stores],
            [BoundsCheck(rewrite(check.value), check.bounds) for check in self.checks],
        )

    def select_axes(self, axes: Sequence[int], shape: Shape) -> Loop:
        """Return a loop over `shape` whose indices keep only the strides of `axes`, in order."""
        reindex = make_reindexer(lambda a: (a.offset, tuple(a.strides[i] for i in axes), a.inner))
        return self.rewrite_exprs(reindex, shape)

    def try_reshape(self, shape: Shape) -> Loop | None:
        if shape == self.shape:
            return self
        strides = {
            a.strides: compute_reshape_strides(self.shape, a.strides, shape)
            for a in collect_affine_indices(self.subexpressions)
        }
        if None in strides.values():
            return None
        return self.rewrite_exprs(
            make_reindexer(lambda a: (a.offset, strides[a.strides], a.inner)), shape
        )

    def coalesce_axes(self) -> Loop:
        shape, axes = coalesce_dims(
            self.shape, [a.strides for a in collect_affine_indices(self.subexpressions)]
        )
        return self.select_axes(axes, shape)


@dataclass(eq=False)
class Matmul:
    """`out = lhs @ rhs`, all with the same batch axes. In a plan, `out` has contiguous rows."""

    lhs: View
    rhs: View
    out: View

    @property
    def reads(self) -> list[Buffer]:
        return [self.lhs.buffer, self.rhs.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer]

    @property
    def mac_count(self) -> int:
        return math.prod(self.out.shape) * self.lhs.shape[-1]

    def to_row_major(self) -> Matmul:
        """Return an equivalent matmul whose `out` has contiguous rows, transposing if needed."""
        if self.out.strides[-1] == 1:
            return self
        return Matmul(
            self.rhs.transpose_matrix(), self.lhs.transpose_matrix(), self.out.transpose_matrix()
        )


@dataclass(eq=False)
class RandomFill:
    """Fills `out` with uniform random numbers."""

    out: Buffer
    key: Expr
    counter: Expr

    @property
    def reads(self) -> list[Buffer]:
        return []

    @property
    def writes(self) -> list[Buffer]:
        return [self.out]


@dataclass(eq=False)
class DenseToCsr:
    """Converts `matrix`, whose rows are contiguous, to CSR, and also to CSC if `csc` is set."""

    matrix: View
    csr: CsrBuffers
    csc: CsrBuffers | None = None

    @property
    def reads(self) -> list[Buffer]:
        return [self.matrix.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [*self.csr, *(self.csc or ())]


@dataclass(eq=False)
class CsrToCsc:
    """Converts a sparse matrix of `shape` from CSR to CSC."""

    csr: CsrBuffers
    csc: CsrBuffers
    shape: Shape

    @property
    def reads(self) -> list[Buffer]:
        return list(self.csr)

    @property
    def writes(self) -> list[Buffer]:
        return list(self.csc)


@dataclass(eq=False)
class FallbackCall:
    """`out[...] = xp.<op>(*args, **options)`, for an op with no lowering. Arrays are views.

    If the op returns a tuple, `out` receives its first array, and `other_results` the rest.
    """

    op: str
    args: tuple[Any, ...]
    options: dict[str, Any]
    out: View
    other_results: tuple[View, ...] = ()

    @property
    def reads(self) -> list[Buffer]:
        return [arg.buffer for arg in self.args if isinstance(arg, View)]

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in (self.out, *self.other_results)]

    def run_call(self, backend: Backend, make_array: Callable[[View], Array]) -> None:
        """Run the op. `make_array` returns the array that aliases a view's memory."""
        args = (make_array(x) if isinstance(x, View) else x for x in self.args)
        returned = backend.call(getattr(backend.xp, self.op), *args, **self.options)
        arrays = returned if isinstance(returned, tuple) else (returned,)
        for view, array in zip((self.out, *self.other_results), arrays, strict=True):
            make_array(view)[...] = array


class Collective(FallbackCall):
    """Calls the collective op `args[-1]` on `out`, which it modifies in place."""

    def run_call(self, backend: Backend, make_array: Callable[[View], Array]) -> None:
        self.args[-1](make_array(self.out))


@dataclass(eq=False)
class ExternCall:
    """A call of a library kernel, which writes `results` and may overwrite `workspace`."""

    op: ExternOp
    operands: tuple[View, ...]
    results: tuple[View, ...]
    workspace: Buffer
    kernel: Any  # Backend-specific launch data.

    @staticmethod
    def allocate_buffers(
        op: ExternOp,
        operands: tuple[View, ...],
        result_specs: Sequence[TensorSpec],
        workspace_bytes: int,
        kernel: Any,
    ) -> ExternCall:
        """Return the call, with new temporaries for its dense results and its workspace."""
        results = tuple(
            View(Buffer(dtypes.DTYPES_BY_NAME[dtype], math.prod(shape)), 0, shape, strides)
            for shape, strides, dtype in result_specs
        )
        return ExternCall(op, operands, results, Buffer(dtypes.uint8, workspace_bytes), kernel)

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.operands]

    @property
    def writes(self) -> list[Buffer]:
        return [*(view.buffer for view in self.results), self.workspace]


ScheduleNode: TypeAlias = (
    Loop | Matmul | RandomFill | DenseToCsr | CsrToCsc | FallbackCall | ExternCall
)


class BufferUser(Protocol):
    """A `ScheduleNode`, or a node that a code generator's own passes create."""

    @property
    def reads(self) -> list[Buffer]: ...
    @property
    def writes(self) -> list[Buffer]: ...


def may_fail(node: BufferUser) -> bool:
    """Return whether `node` can set the error flag, which cancels the call's input mutations."""
    return isinstance(node, DenseToCsr) or bool(getattr(node, "checks", ()))


def mutates_inputs(node: BufferUser) -> bool:
    return any(buffer.role == "input" for buffer in node.writes)


def describe_node(node: ScheduleNode) -> str:
    if isinstance(node, Matmul):
        return f"matmul {list(node.lhs.shape)} @ {list(node.rhs.shape)}"
    if isinstance(node, RandomFill):
        return f"generate {node.out.size} random numbers"
    if isinstance(node, DenseToCsr):
        return f"convert dense {list(node.matrix.shape)} to CSR"
    if isinstance(node, CsrToCsc):
        return f"convert CSR {list(node.shape)} to CSC"
    if isinstance(node, FallbackCall):
        return f"call {node.op}"
    if isinstance(node, ExternCall):
        return f"{node.op.name} of {', '.join(str(list(x.shape)) for x in node.operands[:3])}"
    omitted_ops = ("constant", "scalar", "index", "load", "nonzero", "reduce")
    operations = list(dict.fromkeys(x.op for x in node.subexpressions if x.op not in omitted_ops))
    for reduce_op, _, shape, nonzeros in (x.data for x in node.reductions):
        domain = f"the non-zeros of {list(shape)}" if nonzeros else str(list(shape))
        operations.append(f"reduce by {reduce_op} over {domain}")
    if may_fail(node):
        operations.append("check")
    if mutates_inputs(node):
        operations.append("update in place")
    return f"loop {list(node.shape)}: {', '.join(operations) or 'copy'}"
