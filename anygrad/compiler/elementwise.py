"""Traces an elementwise array function to scalar expressions, which serve every shape."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from anygrad.backend import DType, Namespace, dtypes
from anygrad.backend.array_operators import OperatorMixin
from anygrad.compiler.ir.expr import (
    ELEMENTWISE_OPS,
    Expr,
    apply_op,
    cast_expr,
    make_constant,
)

SUPPORTED_DTYPES = (dtypes.float32, dtypes.float64, dtypes.bool)
_BOOL_OPS = frozenset({"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert"})


class NotElementwiseError(TypeError):
    """The traced function has no equivalent `ElementwiseProgram`."""


@dataclass(frozen=True, eq=False)
class ElementwiseProgram:
    """Computes `results` from one element of each of `arrays`, and from float64 `scalars`."""

    arrays: tuple[Expr, ...]
    scalars: tuple[Expr, ...]
    results: tuple[Expr, ...]


class ElementNamespace(Namespace):
    """The elementwise functions of the array API, on operands that need no type promotion."""

    float32, float64, bool = SUPPORTED_DTYPES

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name not in ELEMENTWISE_OPS:
            raise AttributeError(f"{name} is not an elementwise function")
        return partial(self._apply_op, name)

    def copy(self, x: Element) -> Element:
        return Element(self, x.expr)

    def erf(self, x: Element) -> Element:
        return self._apply_op("erf", x)

    def astype(self, x: Element, dtype: DType) -> Element:
        if dtype not in SUPPORTED_DTYPES:
            raise NotElementwiseError(f"the dtype {dtype} is not supported")
        return Element(self, cast_expr(x.expr, dtype))

    def to_element(self, operand: Any) -> Element:
        if type(operand) is Element:
            return operand
        if type(operand) not in (int, float):
            raise NotElementwiseError(f"an operand of type {type(operand)} is not supported")
        return Element(self, make_constant(operand, dtypes.float64), is_weak=True)

    def _apply_op(self, op: str, *operands: Any) -> Element:
        elements = list(map(self.to_element, operands))
        conditions, values = (elements[:1], elements[1:]) if op == "where" else ([], elements)
        is_weak = all(x.is_weak for x in elements)
        operand_dtypes = {x.dtype for x in values if is_weak or not x.is_weak}
        if len(operand_dtypes) != 1 or any(x.dtype is not dtypes.bool for x in conditions):
            raise NotElementwiseError(f"the operands of {op} need type promotion")
        (dtype,) = operand_dtypes
        if (op in _BOOL_OPS) != (dtype is dtypes.bool) or any(
            x.dtype.kind is not dtype.kind for x in values
        ):
            raise NotElementwiseError(f"{op} is not supported on {dtype}")
        args = [
            make_constant(x.expr.data, dtype) if x.expr.op == "constant" and x.is_weak
            else cast_expr(x.expr, dtype)
            for x in values
        ]  # fmt: skip
        return Element(self, apply_op(op, *(x.expr for x in conditions), *args), is_weak)


class Element(OperatorMixin):
    """One element of an array, or a Python number if `is_weak`, which adopts an array's dtype."""

    __slots__ = ("xp", "expr", "dtype", "is_weak")

    def __init__(self, xp: ElementNamespace, expr: Expr, is_weak: bool = False) -> None:
        self.xp, self.expr, self.dtype, self.is_weak = xp, expr, expr.dtype, is_weak

    def __bool__(self) -> bool:
        raise NotElementwiseError("the function branches on a run-time value")


def make_array_input(index: int, dtype: DType) -> Expr:
    return Expr("element", dtype, (), index)


def make_scalar_input(index: int) -> Expr:
    return Expr("scalar", dtypes.float64, (), index)


class ArgumentSpec(NamedTuple):
    """An array of `dtype`, a run-time float if `value_type` is float, or the constant `value`."""

    value_type: type
    dtype: DType | None = None
    value: Hashable = None


def trace_elementwise(
    function: Callable[..., Any], specs: Sequence[ArgumentSpec]
) -> tuple[ElementwiseProgram, bool] | None:
    """Return the program of `function(xp, *args)`, and whether the function returns a tuple.

    Return None if `function` is not elementwise, or returns one of its arguments.
    """
    xp = ElementNamespace()
    arrays: list[Expr] = []
    scalars: list[Expr] = []
    args: list[Any] = []
    for spec in specs:
        if spec.dtype is not None:
            arrays.append(make_array_input(len(arrays), spec.dtype))
            args.append(Element(xp, arrays[-1]))
        elif spec.value_type is float:
            scalars.append(make_scalar_input(len(scalars)))
            args.append(Element(xp, scalars[-1], is_weak=True))
        else:
            args.append(spec.value)
    if any(x.dtype not in SUPPORTED_DTYPES for x in arrays):
        return None
    try:
        returned = function(xp, *args)
    except (AttributeError, TypeError):  # An `Element` has no shape, and cannot be indexed.
        return None
    results = returned if type(returned) is tuple else (returned,)
    argument_ids = set(map(id, args))
    if any(type(x) is not Element or x.is_weak or id(x) in argument_ids for x in results):
        return None
    program = ElementwiseProgram(tuple(arrays), tuple(scalars), tuple(x.expr for x in results))
    return program, type(returned) is tuple
