"""Scalar expression IR: the hash-consed DAG that a loop evaluates in each iteration."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from anygrad.backend import DType, Shape, dtypes
from anygrad.backend.array_operators import OperatorMixin
from anygrad.compiler.ir.ops import Tag, select_ops

PREDICATE_OPS = select_ops(Tag.PREDICATE)
EXPENSIVE_OPS = select_ops(Tag.EXPENSIVE)
ELEMENTWISE_OPS = select_ops(Tag.SCALAR)


@dataclass(eq=False)
class Buffer:
    """A graph input or output, identified by `argument_index`, or a temporary in the arena."""

    dtype: DType
    size: int
    role: Literal["input", "output", "temporary"] = "temporary"
    argument_index: int = 0
    has_disjoint_writers: bool = False  # If True, its writers may run in any order.
    source_location: str = ""  # The user's line that computes its contents, for the profiler.


class AffineIndex(NamedTuple):
    """An integer that is affine in the loop indices and the enclosing reduction's indices.

    Its value is `offset + dot(strides, loop_indices) + dot(inner, reduction_indices)`.
    """

    offset: int
    strides: Shape
    inner: Shape = ()


class CsrBuffers(NamedTuple):
    """The column indices and values of a matrix's non-zeros, grouped by row."""

    row_ranges: Buffer  # Each row's start and end index in `col_indices` and `values`.
    col_indices: Buffer
    values: Buffer


class Reduction(NamedTuple):
    reduce_op: str
    identity: float
    shape: Shape
    nonzeros: CsrBuffers | None = None  # If set, reduce over these non-zeros only.


class ScalarNamespace:
    """Builds expressions under the array API's names, so array code also works on `Expr`."""

    float32, float64 = dtypes.float32, dtypes.float64

    def __getattr__(self, op: str) -> Callable[..., Expr]:
        return partial(apply_op, op)


class Expr(OperatorMixin):
    """A scalar op on other expressions. Instances are interned, so compare them with `is`.

    | op | args | data |
    |---|---|---|
    | `constant` | | the value |
    | `scalar` | | its index in `Graph.scalars` |
    | `index` | | an `AffineIndex` |
    | `load` | an `index`, and optionally an indirect offset | the `Buffer` |
    | `reduce` | the element to reduce | a `Reduction` |
    | `nonzero` | | |

    A reduction with `CsrBuffers` takes the row index as a second argument, and its element uses
    `nonzero` for the current non-zero value. If the CSR data comes from a dense matrix and the
    target has `can_retry=False`, it takes two more: a flag that selects the dense fallback, and
    the load of the dense matrix element.
    """

    __slots__ = (
        "op",
        "dtype",
        "args",
        "data",
        "cost",
        "code_size",
        "is_loop_variant",
        "depends_on_reduction_index",
        "__weakref__",
    )
    __hash__ = object.__hash__
    xp = ScalarNamespace()
    _intern_table: ClassVar[weakref.WeakValueDictionary[Any, Expr]] = weakref.WeakValueDictionary()
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    data: Any
    cost: int  # Estimated cost of recomputing it in one iteration.
    code_size: int  # Estimated instruction count. Unlike `cost`, it includes loop invariants.
    is_loop_variant: bool
    depends_on_reduction_index: bool

    if TYPE_CHECKING:

        def _binary(self, other: Expr | float) -> Expr: ...
        def _unary(self) -> Expr: ...

        __add__ = __sub__ = __rsub__ = __mul__ = __truediv__ = __lt__ = __le__ = _binary
        __gt__ = __ge__ = __and__ = __or__ = __xor__ = _binary
        __eq__ = __ne__ = _binary  # type: ignore[assignment]
        __neg__ = __invert__ = _unary

    def __new__(cls, op: str, dtype: DType, args: tuple[Expr, ...] = (), data: Any = None) -> Expr:
        key = (op, dtype, *map(id, args), repr(data) if op == "constant" else data)
        if (self := cls._intern_table.get(key)) is None:
            self = super().__new__(cls)
            self.op, self.dtype, self.args, self.data = op, dtype, args, data
            is_reduction_leaf = bool(data.inner) if op == "index" else op == "nonzero"
            self.depends_on_reduction_index = op != "reduce" and (
                is_reduction_leaf or any(x.depends_on_reduction_index for x in args)
            )
            self.is_loop_variant = (
                any(x.is_loop_variant for x in args)
                or is_reduction_leaf
                or (op == "index" and any(data.strides))
            )
            if op == "cast" and (dtype.is_half or args[0].dtype.is_half):
                op_cost = 0  # Cheaper than the memory traffic of storing its input or output.
            elif op in EXPENSIVE_OPS:
                op_cost = 10
            elif args and (self.is_loop_variant or op == "load"):
                op_cost = 1
            else:
                op_cost = 0
            self.cost = op_cost + sum(x.cost for x in args) if self.is_loop_variant else 0
            self.code_size = max(op_cost, 1) + sum(x.code_size for x in args) if args else 0
            cls._intern_table[key] = self
        return self


def make_constant(value: Any, dtype: DType) -> Expr:
    return Expr("constant", dtype, (), (bool, int, float)[dtype.kind](value))


def make_index(offset: int, strides: Shape, inner: Shape = ()) -> Expr:
    return Expr(
        "index", dtypes.int64, (), AffineIndex(offset, strides, inner if any(inner) else ())
    )


def cast_expr(x: Expr, dtype: DType) -> Expr:
    if x.dtype is dtype:
        return x
    is_upcast = x.op == "cast" and x.dtype is dtypes.float32 and x.args[0].dtype.is_half
    if is_upcast and x.args[0].dtype is dtype:
        return x.args[0]
    return x != 0 if dtype is dtypes.bool else Expr("cast", dtype, (x,))


def upcast_half_expr(x: Expr) -> Expr:
    """Cast a half-precision `x` to float32, in which all arithmetic on it is done."""
    return cast_expr(x, dtypes.float32) if x.dtype.is_half else x


def apply_op(op: str, *operands: Any) -> Expr:
    """Apply `op` to expressions of one dtype. Python numbers are converted to that dtype."""
    condition, values = (operands[:1], operands[1:]) if op == "where" else ((), operands)
    dtype = next(x.dtype for x in values if type(x) is Expr)
    args = tuple(x if type(x) is Expr else make_constant(x, dtype) for x in values)
    if op == "multiply":
        for operand, other in (args, args[::-1]):
            if operand.op == "constant" and operand.data == 1:
                return other
    if op == "add" and _is_negative_zero(args[1]):  # Unlike x + 0.0, x + -0.0 is bitwise x.
        return args[0]
    return Expr(op, dtypes.bool if op in PREDICATE_OPS else dtype, (*condition, *args))


def _is_negative_zero(x: Expr) -> bool:
    x = x.args[0] if x.op == "cast" else x
    return x.op == "constant" and repr(x.data) == "-0.0"


def toposort_exprs(
    roots: Iterable[Expr], known: Container[Expr] = frozenset(), closed: Container[str] = ()
) -> list[Expr]:
    """Return the distinct subexpressions of `roots` in post-order.

    Expressions in `known` are skipped, and ops in `closed` are treated as leaves. The traversal is
    iterative, because fused polynomial approximations exceed the recursion limit.
    """
    visited: dict[Expr, None] = {}
    stack: list[tuple[Expr, Iterator[Expr]]] = []
    pending = iter(roots)
    while True:
        for expr in pending:
            if expr not in visited and expr not in known:
                if expr.args and expr.op not in closed:
                    stack.append((expr, pending))
                    pending = iter(expr.args)
                    break
                visited[expr] = None
        else:
            if not stack:
                return list(visited)
            expr, pending = stack.pop()
            visited[expr] = None


def find_reduction_invariants(reduction: Expr) -> list[Expr]:
    """Return the subexpressions that can be hoisted out of the loop of `reduction`."""
    users = [
        reduction,
        *(
            subexpr
            for subexpr in toposort_exprs(reduction.args)
            if subexpr.depends_on_reduction_index
        ),
    ]
    return [
        x
        for user in users
        for x in user.args
        if not x.depends_on_reduction_index and x.op != "index"
    ]


def make_rewriter(transform: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """Return a memoized function that applies `transform` to each subexpression, bottom-up."""
    rewritten: dict[Expr, Expr] = {}

    def rewrite(expr: Expr) -> Expr:
        for subexpr in toposort_exprs([expr], rewritten):
            args = tuple([rewritten[arg] for arg in subexpr.args])
            rewritten[subexpr] = transform(
                Expr(subexpr.op, subexpr.dtype, args, subexpr.data) if args else subexpr
            )
        return rewritten[expr]

    return rewrite


def make_reindexer(transform: Callable[[AffineIndex], tuple[Any, ...]]) -> Callable[[Expr], Expr]:
    """Return a rewriter that applies `transform` to every `AffineIndex` in an expression."""
    return make_rewriter(
        lambda expr: make_index(*transform(expr.data)) if expr.op == "index" else expr
    )


def collect_affine_indices(roots: Iterable[Expr]) -> list[AffineIndex]:
    return [expr.data for expr in toposort_exprs(roots) if expr.op == "index"]


def is_contiguous_reduction(element: Expr) -> bool:
    """Return whether the innermost reduction axis has stride 1 in any index of `element`."""
    return any(affine.inner[-1:] == (1,) for affine in collect_affine_indices([element]))
