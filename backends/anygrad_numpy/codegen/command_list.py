"""Compiled kernels and the command buffer that calls them without returning to Python."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anygrad.backend import dtypes
from anygrad.backend.extern import ExternOp
from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.schedule import (
    CsrToCsc,
    DenseToCsr,
    ExternCall,
    Loop,
    Matmul,
    RandomFill,
    ScheduleNode,
    View,
)
from anygrad_numpy.codegen import jit
from anygrad_numpy.codegen.extern_kernels import get_extern_kernel
from anygrad_numpy.codegen.kernel_builder import BufferRef, KernelBuilder
from anygrad_numpy.codegen.kernel_key import compute_kernel_key
from anygrad_numpy.codegen.loops import emit_loop_kernel
from anygrad_numpy.codegen.matmul import MatmulEmitter
from anygrad_numpy.codegen.philox import emit_random_fill
from anygrad_numpy.codegen.sparse import emit_csr_to_csc, emit_dense_to_csr
from anygrad_numpy.kernels.plans import KernelPlan

_MIN_CHUNK_CYCLES = 10_000
_CHUNKS_PER_THREAD = 4
_ATTRIBUTES = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'

_KernelCache: TypeAlias = dict[Hashable, tuple[list[KernelBuilder], dict[BufferRef, int]]]


@dataclass
class _CompiledKernel:
    address: int
    engine: Any  # Owns the code.


_live_kernels: weakref.WeakValueDictionary[Any, _CompiledKernel] = weakref.WeakValueDictionary()


class _KernelCall(NamedTuple):
    kernel: KernelBuilder
    buffer_refs: list[BufferRef]
    task_count: int
    estimated_cycles: int
    arguments: tuple[int | float, ...] | None = None  # Those of an extern kernel.
    table: tuple[int, ...] = ()


class CommandList:
    """A sequence of kernel calls, encoded in `commands` for `Runtime.run`.

    Each command has the kernel's address, task count, chunk count and pointer count. For each
    pointer, an array index and a byte offset from `locate_buffer` follow. A zero terminates the
    list. The arguments of the extern kernels come after it.
    """

    def __init__(
        self,
        nodes: Sequence[ScheduleNode],
        locate_buffer: Callable[[BufferRef], tuple[int, int]],
        thread_count: int,
    ) -> None:
        self._locate_buffer = locate_buffer
        kernel_cache: _KernelCache = {}
        calls = [call for node in nodes for call in _get_kernel_calls(node, kernel_cache)]
        self._compiled_kernels = compile_kernels([call.kernel for call in calls])
        self.estimated_cycles = sum(call.estimated_cycles for call in calls)
        self.is_parallel = False
        self._words: list[int] = []
        self._argument_slots: dict[int, _KernelCall] = {}
        words = self._words
        self._encode_commands(calls, thread_count)
        words.append(0)
        for slot, call in self._argument_slots.items():
            words[slot] = 8 * len(words)
            words += [
                int(np.float64(x).view(np.int64)) if type(x) is float else int(x)
                for x in call.arguments or ()
            ]
            words += call.table
        self.commands = np.array(words, np.int64)
        words.clear()
        self._argument_slots.clear()

    def _encode_commands(self, calls: list[_KernelCall], thread_count: int) -> None:
        for call in calls:
            chunk_count = _get_chunk_count(call, thread_count)
            self.is_parallel |= chunk_count > 1
            pointer_count = len(call.buffer_refs) + (call.arguments is not None)
            address = self._compiled_kernels[call.kernel].address
            self._words += [address, call.task_count, chunk_count, pointer_count]
            if call.arguments is not None:
                self._words += [0, 0]  # A pointer into `commands`, whose offset is set later.
                self._argument_slots[len(self._words) - 1] = call
            self._words += [word for ref in call.buffer_refs for word in self._locate_buffer(ref)]


def make_standalone_commands(
    op: ExternOp, plan: KernelPlan, operand_count: int, thread_count: int
) -> CommandList:
    """Return commands to run on `(commands, error_flag, *operands, *results, workspace)`."""
    buffers = [
        Buffer(dtypes.uint8, 0, "input", index)
        for index in range(operand_count + len(plan.results) + 1)
    ]
    views = tuple(View(buffer, 0, (), ()) for buffer in buffers[:-1])
    call = ExternCall(op, views, (), buffers[-1], plan)
    indices = {BufferRef(buffer, 0): index for index, buffer in enumerate(buffers)}
    return CommandList([call], lambda ref: (2 + indices[ref], 0), thread_count)


def _get_chunk_count(call: _KernelCall, thread_count: int) -> int:
    """Return the chunk count. Several chunks per thread balance the load if one starts late."""
    max_count = min(
        call.estimated_cycles // _MIN_CHUNK_CYCLES,
        call.task_count,
        thread_count * _CHUNKS_PER_THREAD,
        2**16 - 1,
    )
    if thread_count == 1:
        return 1
    return max_count if max_count < thread_count else max_count // thread_count * thread_count


def _get_kernel_calls(node: ScheduleNode, kernel_cache: _KernelCache) -> list[_KernelCall]:
    """Return the kernels of `node` and their arguments. Nodes with equal keys share kernels."""
    if isinstance(node, ExternCall):
        refs = [BufferRef(view.buffer, view.offset) for view in (*node.operands, *node.results)]
        refs.append(BufferRef(node.workspace, 0))
        return [
            _KernelCall(
                get_extern_kernel(launch, len(refs), jit.get_host_cpu()),
                refs,
                launch.task_count,
                launch.estimated_cycles,
                launch.arguments,
                launch.table,
            )
            for launch in node.kernel.launches
        ]
    key, buffer_refs = compute_kernel_key(node)
    if key not in kernel_cache:
        kernel_cache[key] = _emit_kernels(node), buffer_refs
    kernels, ref_indices = kernel_cache[key]
    # Map the references of the node that the kernels were emitted for to those of this node.
    node_refs = list(buffer_refs)
    ref_map = {ref: node_refs[index] for ref, index in ref_indices.items()}
    return [
        _KernelCall(
            kernel,
            [ref_map.get(ref, ref) for ref in kernel.buffer_refs],
            kernel.task_count,
            kernel.estimated_cycles,
        )
        for kernel in kernels
    ]


def _emit_kernels(node: ScheduleNode) -> list[KernelBuilder]:
    kernel, csc_kernel = KernelBuilder(jit.get_host_cpu()), KernelBuilder(jit.get_host_cpu())
    if isinstance(node, Loop):
        emit_loop_kernel(kernel, node)
    elif isinstance(node, Matmul):
        MatmulEmitter(kernel, node).emit_kernel()
    elif isinstance(node, RandomFill):
        emit_random_fill(kernel, node)
    elif isinstance(node, CsrToCsc):
        emit_csr_to_csc(kernel, node)
    elif isinstance(node, DenseToCsr):
        emit_dense_to_csr(kernel, node)
        if node.csc is not None:
            emit_csr_to_csc(csc_kernel, CsrToCsc(node.csr, node.csc, node.matrix.shape))
            return [kernel, csc_kernel]
    return [kernel]


def compile_kernels(
    kernels: Sequence[KernelBuilder], is_process_specific: bool = False
) -> dict[KernelBuilder, _CompiledKernel]:
    """Return machine code for each kernel, compiling only those not in `_live_kernels`."""
    bodies = {kernel: kernel.format_body() for kernel in dict.fromkeys(kernels)}
    compiled = {body: _live_kernels.get(body) for body in bodies.values()}
    names = {
        body: f"kernel{i}" for i, body in enumerate(b for b in compiled if compiled[b] is None)
    }
    if names:
        declarations = dict.fromkeys(line for kernel in bodies for line in kernel.declarations)
        definitions = (
            f"define void @{name}(ptr %pointers, i64 %begin, i64 %end) {_ATTRIBUTES} {{\n{body}\n}}"
            for body, name in names.items()
        )
        text = "\n".join([*declarations, *definitions])
        engine = jit.compile_module(
            text, jit.get_host_cpu(), is_process_specific=is_process_specific
        )
        for body, name in names.items():
            compiled[body] = _live_kernels[body] = _CompiledKernel(
                engine.get_function_address(name), engine
            )
    return {kernel: code for kernel, body in bodies.items() if (code := compiled[body])}
