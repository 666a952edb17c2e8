"""The calling convention of generated kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from anygrad.compiler.ir.expr import Buffer
from anygrad_numpy.codegen.ir_builder import IRBuilder, IRValue, make_literal

if TYPE_CHECKING:
    from anygrad_numpy.codegen.jit import CpuInfo


class BufferRef(NamedTuple):
    """An element of `buffer`, or the graph scalar at index `offset` if `buffer` is None."""

    buffer: Buffer | None
    offset: int


ERROR_FLAG = BufferRef(None, -1)  # The word before the scalars. A kernel sets it to abort the call.


class KernelBuilder(IRBuilder):
    """Builds a function `(pointers, begin, end)` that runs a range of independent tasks.

    The kernel loads its addresses from `pointers`, in the order of `buffer_refs`, so that identical
    layers and time steps share code.
    """

    begin, end = IRValue("%begin", "i64"), IRValue("%end", "i64")

    def __init__(self, cpu: CpuInfo) -> None:
        super().__init__()
        self.cpu = cpu
        self.buffer_refs: dict[BufferRef, IRValue] = {}
        self.task_count = 1
        self.estimated_cycles = 0  # Determines whether to run on several threads.

    def get_pointer(self, buffer: Buffer | None, offset: int = 0) -> IRValue:
        return self.buffer_refs.setdefault(
            BufferRef(buffer, offset), IRValue(f"%p{len(self.buffer_refs)}", "ptr")
        )

    def load_scalar(self, index: int, element_type: str) -> IRValue:
        return self.emit_load(self.get_pointer(None, index), element_type)

    def set_error_flag(self) -> None:
        self.emit_store(make_literal(1, "i64"), self.get_pointer(*ERROR_FLAG))

    def format_body(self) -> str:
        loads = [
            f"  %at{i} = getelementptr ptr, ptr %pointers, i64 {i}\n  %p{i} = load ptr, ptr %at{i}"
            for i in range(len(self.buffer_refs))
        ]
        return "\n".join([self.lines[0], *loads, *self.lines[1:], "  ret void"])
