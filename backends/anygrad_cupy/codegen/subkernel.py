"""Subkernels: the C++ that one thread block runs for one node. Independent ones share a launch."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from anygrad.backend import Array, DType, dtypes
from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.graph import Graph
from anygrad.compiler.ir.schedule import BufferUser
from anygrad_cupy.codegen.cost_model import KernelCost

VECTOR_BYTES = 16
C_TYPES = {
    "bool": "bool", "uint8": "unsigned char", "int8": "signed char", "int16": "short",
    "int32": "int", "int64": "long long", "float32": "float", "float64": "double",
    "float16": "Half", "bfloat16": "BFloat",
}  # fmt: skip


class Address(NamedTuple):
    buffer: Buffer
    offset: int = 0  # In elements.


KernelArg: TypeAlias = Address | str | int
"""A kernel argument: a buffer address, the name of a runtime-provided value, or an integer."""

RUNTIME_ARGS, STATUS = "runtime_args", "status"


class RuntimeArgs(NamedTuple):
    """The arguments that change between calls: the call id, dynamic addresses, then scalars.

    The first kernel receives them as arguments, and stores them in global memory for the others.
    """

    argument_slots: dict[tuple[str, int], int]
    first_scalar_slot: int
    size: int
    aligned_inputs: frozenset[int]  # Inputs whose static address is 16-byte aligned.

    @staticmethod
    def from_graph(graph: Graph, get_address: Callable[[Array], int]) -> RuntimeArgs:
        static_arrays = [graph.get_static_array(x.node) for x in graph.inputs]
        dynamic_buffers = [("input", i) for i, array in enumerate(static_arrays) if array is None]
        dynamic_buffers += [("output", i) for i in range(len(graph.outputs))]
        slots = {buffer: slot for slot, buffer in enumerate(dynamic_buffers, 1)}
        aligned_inputs = frozenset(
            index
            for index, array in enumerate(static_arrays)
            if array is not None and get_address(array) % VECTOR_BYTES == 0
        )
        return RuntimeArgs(
            slots,
            1 + len(dynamic_buffers),
            1 + len(dynamic_buffers) + len(graph.scalars),
            aligned_inputs,
        )

    def is_aligned(self, buffer: Buffer) -> bool:
        """Return whether `buffer` starts at a multiple of `VECTOR_BYTES` in every call."""
        return buffer.role != "input" or buffer.argument_index in self.aligned_inputs

    def get_argument_slot(self, buffer: Buffer) -> int | None:
        return self.argument_slots.get((buffer.role, buffer.argument_index))


class SubKernel:
    """The code and arguments of one node. Subkernels with equal `code` share it in a kernel.

    The code may use the C++ variables `block`, `static_args`, `runtime_args` and `shared_memory`.
    """

    def __init__(self, runtime_args: RuntimeArgs, description: str) -> None:
        self.runtime_args, self.description = runtime_args, description
        self._pointers: dict[tuple[Buffer, int], str] = {}
        self._prologue: list[str] = []
        self.lines: list[str] = []
        self.args: list[KernelArg] = []
        self.nodes: list[BufferUser] = []  # The schedule nodes that it computes.
        self.cost = KernelCost(1, 1)
        self.tile_bytes = 0  # Shared memory for matmul tiles; 0 if untiled.

    def add_argument(self, arg: KernelArg) -> str:
        self.args.append(arg)
        return f"static_args[{len(self.args) - 1}]"

    def get_pointer(self, buffer: Buffer, offset: int = 0) -> str:
        """Return a C++ pointer. `offset` is an argument, so that RNN time steps share code."""
        if (buffer, offset) not in self._pointers:
            name, c_type = f"b{len(self._pointers)}", C_TYPES[buffer.dtype.name]
            if (slot := self.runtime_args.get_argument_slot(buffer)) is None:
                address = f"as_global<{c_type}>({self.add_argument(Address(buffer, offset))})"
            else:
                base = f"as_global<{c_type}>(runtime_args[{self.add_argument(slot)}])"
                address = f"{base} + {self.add_argument(offset)}"
            self._prologue.append(f"{c_type}* const {name} = {address};")
            self._pointers[buffer, offset] = name
        return self._pointers[buffer, offset]

    def load_scalar(self, index: int, dtype: DType) -> str:
        bits = f"runtime_args[{self.add_argument(self.runtime_args.first_scalar_slot + index)}]"
        return f"__longlong_as_double({bits})" if dtype.is_floating_point else bits

    @cached_property
    def code(self) -> str:
        return "\n".join([*self._prologue, *self.lines])


@runtime_checkable
class KernelNode(BufferUser, Protocol):
    """A node that emits its own kernel, such as a sort or a step of a sparse conversion."""

    @property
    def description(self) -> str: ...
    def emit_kernel(self, subkernel: SubKernel) -> None: ...


def format_literal(value: Any, dtype: DType) -> str:
    if not dtype.is_floating_point:
        return (
            f"({C_TYPES[dtype.name]})({int(value) % 2**64}ull)"
            if value < 0
            else f"({C_TYPES[dtype.name]}){int(value)}"
        )
    with np.errstate(over="ignore"):
        number = float(np.dtype(dtype.name).type(value))
    if dtype.is_half:
        return f"{C_TYPES[dtype.name]}({format_literal(number, dtypes.float32)})"
    if math.isfinite(number):
        return f"({number!r}{'f' if dtype is dtypes.float32 else ''})"
    # NVRTC has no INFINITY or NAN without headers.
    (bits,) = struct.unpack("q", struct.pack("d", number))
    return f"({C_TYPES[dtype.name]})__longlong_as_double({bits}ll)"
