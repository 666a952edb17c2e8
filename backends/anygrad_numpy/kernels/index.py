"""Run-time 64-bit integers with Python's operators, for the address arithmetic of kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from anygrad_numpy.codegen.ir_builder import IntOperand, IRBuilder, IRValue


@dataclass(frozen=True, eq=False)
class Index:
    """Each operator emits one instruction. `//` and `%` need non-negative operands."""

    builder: IRBuilder
    value: IRValue

    def _emit(self, instruction: str, lhs: IndexLike, rhs: IndexLike) -> IRValue:
        return self.builder.emit_binary(instruction, to_operand(lhs), to_operand(rhs))

    def _wrap(self, value: IRValue) -> Index:
        return Index(self.builder, value)

    def __add__(self, other: IndexLike) -> Index:
        return self if other == 0 else self._wrap(self._emit("add nsw", self, other))

    def __sub__(self, other: IndexLike) -> Index:
        return self._wrap(self._emit("sub nsw", self, other))

    def __rsub__(self, other: int) -> Index:
        return self._wrap(self._emit("sub nsw", other, self))

    def __mul__(self, other: IndexLike) -> Index:
        return self if other == 1 else self._wrap(self._emit("mul nsw", self, other))

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: IndexLike) -> Index:
        return self._wrap(self._emit("udiv", self, other))

    def __mod__(self, other: IndexLike) -> Index:
        return self._wrap(self._emit("urem", self, other))

    def __lt__(self, other: IndexLike) -> IRValue:
        return self._emit("icmp slt", self, other)

    def __le__(self, other: IndexLike) -> IRValue:
        return self._emit("icmp sle", self, other)

    def __gt__(self, other: IndexLike) -> IRValue:
        return self._emit("icmp sgt", self, other)

    def __ge__(self, other: IndexLike) -> IRValue:
        return self._emit("icmp sge", self, other)

    def is_equal(self, other: IndexLike) -> IRValue:
        return self._emit("icmp eq", self, other)

    def minimum(self, other: IndexLike) -> Index:
        return self._wrap(self.builder.emit_select(self < other, self.value, to_operand(other)))

    def maximum(self, other: IndexLike) -> Index:
        return self._wrap(self.builder.emit_select(self > other, self.value, to_operand(other)))


IndexLike: TypeAlias = Index | int


def to_operand(index: IndexLike) -> IntOperand:
    return index.value if isinstance(index, Index) else index


def emit_range(
    builder: IRBuilder,
    start: IndexLike,
    stop: IndexLike,
    step: int,
    body: Callable[..., Sequence[IRValue] | None],
    carried: Sequence[IRValue] = (),
) -> Sequence[IRValue]:
    """Emit `IRBuilder.emit_loop`, with `Index` bounds and an `Index` counter."""

    def emit_body(counter: IRValue, *values: IRValue) -> Sequence[IRValue] | None:
        return body(Index(builder, counter), *values)

    return builder.emit_loop(to_operand(start), to_operand(stop), step, emit_body, carried)
