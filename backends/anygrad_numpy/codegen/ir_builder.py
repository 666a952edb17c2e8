"""Builds the LLVM IR text of one function."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anygrad.backend import DType

LLVM_TYPES = {
    "bool": "i1", "uint8": "i8", "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64",
    "float32": "float", "float64": "double",
}  # fmt: skip


class IRValue(NamedTuple):
    """A scalar, or a vector of any lane count. LLVM legalizes vectors for the target."""

    name: str
    element_type: str
    lane_count: int = 1

    @property
    def type(self) -> str:
        return format_vector_type(self.element_type, self.lane_count)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


IntOperand: TypeAlias = IRValue | int


def format_vector_type(element_type: str, lane_count: int) -> str:
    return element_type if lane_count == 1 else f"<{lane_count} x {element_type}>"


def make_literal(value: Any, element_type: str) -> IRValue:
    if element_type not in ("float", "double"):
        return IRValue(str(int(value)), element_type)
    with np.errstate(over="ignore"):
        rounded = float(np.float32(value)) if element_type == "float" else value
    return IRValue(f"0x{struct.pack('>d', rounded).hex()}", element_type)


def make_constant_vector(values: Sequence[int], element_type: str) -> IRValue:
    return IRValue(
        f"<{', '.join(f'{element_type} {value}' for value in values)}>", element_type, len(values)
    )


def get_storage_type(dtype: DType) -> str:
    return "i8" if dtype.name == "bool" else LLVM_TYPES[dtype.name]


class IRBuilder:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.lines = ["entry:"]
        self._block = "entry"
        self._name_count = 0

    def _make_name(self) -> str:
        self._name_count += 1
        return f"x{self._name_count}"

    def emit_statement(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def emit_instruction(self, instruction: str, element_type: str, lane_count: int = 1) -> IRValue:
        result = IRValue(f"%{self._make_name()}", element_type, lane_count)
        self.emit_statement(f"{result.name} = {instruction}")
        return result

    def emit_call(
        self, function: str, args: Sequence[IRValue], element_type: str, lane_count: int = 1
    ) -> IRValue:
        result_type = format_vector_type(element_type, lane_count)
        self.declarations[
            f"declare {result_type} @{function}({', '.join(x.type for x in args)})"
        ] = None
        return self.emit_instruction(
            f"call {result_type} @{function}({', '.join(map(str, args))})", element_type, lane_count
        )

    def emit_intrinsic(
        self, name: str, *args: IRValue, scalar_result_type: str | None = None
    ) -> IRValue:
        """Call the intrinsic `name`, overloaded on the type of `args[0]`.

        The result has that type, or `scalar_result_type` if it is given.
        """
        first = args[0]
        element_type = {"float": "f32", "double": "f64"}.get(first.element_type, first.element_type)
        suffix = element_type if first.lane_count == 1 else f"v{first.lane_count}{element_type}"
        result = (
            (scalar_result_type, 1)
            if scalar_result_type
            else (first.element_type, first.lane_count)
        )
        return self.emit_call(f"llvm.{name}.{suffix}", args, *result)

    def emit_splat(self, x: IRValue, lane_count: int) -> IRValue:
        if x.lane_count == lane_count:
            return x
        vector_type = format_vector_type(x.element_type, lane_count)
        if not x.name.startswith("%"):
            return IRValue(f"splat ({x})", x.element_type, lane_count)
        inserted = self.emit_instruction(
            f"insertelement {vector_type} poison, {x}, i32 0", x.element_type, lane_count
        )
        return self.emit_instruction(
            f"shufflevector {inserted}, {vector_type} poison, <{lane_count} x i32> zeroinitializer",
            x.element_type,
            lane_count,
        )

    def emit_shuffle(self, a: IRValue, b: IRValue, mask: Sequence[int]) -> IRValue:
        if len(mask) == 1:
            return self.emit_instruction(f"extractelement {a}, i32 {mask[0]}", a.element_type)
        return self.emit_instruction(
            f"shufflevector {a}, {b}, {make_constant_vector(mask, 'i32')}",
            a.element_type,
            len(mask),
        )

    def broadcast_operands(self, *operands: IntOperand) -> list[IRValue]:
        """Splat `operands` to one lane count. Python integers take the other operands' type."""
        ir_values = [x for x in operands if isinstance(x, IRValue)] or [make_literal(0, "i64")]
        lane_count, element_type = max(x.lane_count for x in ir_values), ir_values[-1].element_type
        return [
            self.emit_splat(
                x if isinstance(x, IRValue) else make_literal(x, element_type), lane_count
            )
            for x in operands
        ]

    def emit_binary(self, instruction: str, a: IntOperand, b: IntOperand) -> IRValue:
        x, y = self.broadcast_operands(a, b)
        element_type = "i1" if "cmp " in instruction else x.element_type
        return self.emit_instruction(f"{instruction} {x}, {y.name}", element_type, x.lane_count)

    def emit_select(self, condition: IRValue, a: IntOperand, b: IntOperand) -> IRValue:
        mask, x, y = self.broadcast_operands(condition, *self.broadcast_operands(a, b))
        return self.emit_instruction(f"select {mask}, {x}, {y}", x.element_type, x.lane_count)

    def emit_cast(self, instruction: str, x: IRValue, element_type: str) -> IRValue:
        return self.emit_instruction(
            f"{instruction} {x} to {format_vector_type(element_type, x.lane_count)}",
            element_type,
            x.lane_count,
        )

    def emit_affine_index(self, offset: IntOperand, *terms: tuple[IntOperand, int]) -> IRValue:
        """Return `offset` plus the sum of `index * stride` over the pairs in `terms`."""
        total = offset
        for index, stride in terms:
            if isinstance(index, int) and isinstance(total, int):
                total += index * stride
            elif stride:
                term = index if stride == 1 else self.emit_binary("mul", index, stride)
                total = term if total == 0 else self.emit_binary("add", total, term)
        return self.broadcast_operands(total)[0]

    def emit_gep(self, base: IRValue, element_type: str, offset: IntOperand) -> IRValue:
        (index,) = self.broadcast_operands(offset)
        return self.emit_instruction(
            f"getelementptr {element_type}, {base}, {index}", "ptr", index.lane_count
        )

    def emit_load(
        self, base: IRValue, element_type: str, offset: IntOperand = 0, lane_count: int = 1
    ) -> IRValue:
        """Load `lane_count` consecutive elements at `offset`, or gather if `offset` is a vector."""
        address = self.emit_gep(base, element_type, offset)
        if address.lane_count == 1:
            return self.emit_instruction(
                f"load {format_vector_type(element_type, lane_count)}, {address}, align 1",
                element_type,
                lane_count,
            )
        return self.scalarize_call(lambda pointer: self.emit_load(pointer, element_type), address)

    def emit_store(self, value: IRValue, base: IRValue, offset: IntOperand = 0) -> None:
        address = self.emit_gep(base, value.element_type, offset)
        if address.lane_count == 1:
            self.emit_statement(f"store {value}, {address}, align 1")
            return
        for lane in range(address.lane_count):
            self.emit_store(
                self.emit_shuffle(value, value, [lane]), self.emit_shuffle(address, address, [lane])
            )

    def load_index(self, base: IRValue, i: IntOperand) -> IRValue:
        """Load element `i` of the int32 array at `base`, sign-extended to i64."""
        return self.emit_cast("sext", self.emit_load(base, "i32", i), "i64")

    def unravel_index(self, flat_index: IntOperand, shape: Sequence[int]) -> list[IntOperand]:
        indices: list[IntOperand] = []
        for size in shape[:0:-1]:
            indices.insert(0, self.emit_binary("urem", flat_index, size))
            flat_index = self.emit_binary("udiv", flat_index, size)
        return [flat_index, *indices][: len(shape)]

    def emit_prefetch(self, pointer: IRValue) -> None:
        self.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        self.emit_statement(f"call void @llvm.prefetch.p0({pointer}, i32 0, i32 3, i32 1)")

    def scalarize_call(self, function: Callable[..., IRValue], *args: IRValue) -> IRValue:
        lane_count = args[0].lane_count
        if lane_count == 1:
            return function(*args)
        results = [
            function(*(self.emit_shuffle(x, x, [lane]) for x in args)) for lane in range(lane_count)
        ]
        vector = IRValue("poison", results[0].element_type, lane_count)
        for lane, result in enumerate(results):
            vector = self.emit_instruction(
                f"insertelement {vector}, {result}, i32 {lane}", vector.element_type, lane_count
            )
        return vector

    def _start_block(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block

    @contextmanager
    def emit_if(self, condition: IRValue) -> Iterator[None]:
        then_block, exit_block = self._make_name(), self._make_name()
        self.emit_statement(f"br {condition}, label %{then_block}, label %{exit_block}")
        self._start_block(then_block)
        yield
        self.emit_statement(f"br label %{exit_block}")
        self._start_block(exit_block)

    def emit_loop(
        self,
        start: IntOperand,
        stop: IntOperand,
        step: int,
        body: Callable[..., Sequence[IRValue] | None],
        carried: Sequence[IRValue] = (),
    ) -> Sequence[IRValue]:
        """Emit `for i in range(start, stop, step): carried = body(i, *carried)`.

        Return the final loop-carried values.
        """
        start_value, stop_value = self.broadcast_operands(start, stop)
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            return carried if stop <= start else body(start_value, *carried) or ()
        preheader = self._block
        header = self._make_name()
        body_block = self._make_name()
        exit_block = self._make_name()
        self.emit_statement(f"br label %{header}")
        self._start_block(header)
        initial, first_phi_line = [start_value, *carried], len(self.lines)
        counter, *current = (
            self.emit_instruction("phi", x.element_type, x.lane_count) for x in initial
        )
        is_in_range = self.emit_binary("icmp slt", counter, stop_value)
        self.emit_statement(f"br {is_in_range}, label %{body_block}, label %{exit_block}")
        self._start_block(body_block)
        next_values = list(body(counter, *current) or ())
        next_values.insert(0, self.emit_binary("add nsw", counter, step))
        for i, (old, new) in enumerate(zip(initial, next_values, strict=True)):
            self.lines[first_phi_line + i] += (
                f" {old.type} [{old.name}, %{preheader}], [{new.name}, %{self._block}]"
            )
        self.emit_statement(f"br label %{header}")
        self._start_block(exit_block)
        return current

    def emit_loop_nest(
        self,
        shape: Sequence[int],
        indices: Sequence[IntOperand],
        body: Callable[..., Sequence[IRValue] | None],
        carried: Sequence[IRValue] = (),
    ) -> Sequence[IRValue]:
        """Emit a loop for each axis of `shape`. `body` receives `indices` plus their counters."""
        if not shape:
            return body(indices, *carried) or ()
        return self.emit_loop(
            0,
            shape[0],
            1,
            lambda i, *values: self.emit_loop_nest(shape[1:], [*indices, i], body, values),
            carried,
        )
