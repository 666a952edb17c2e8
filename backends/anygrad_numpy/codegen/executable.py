"""Runs a graph as native code, with NumPy fallbacks for some nodes."""

from __future__ import annotations

import struct
from collections.abc import Collection, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from anygrad.backend import Array
from anygrad.compiler.executable import Executable
from anygrad.compiler.ir.graph import Graph, GraphNode
from anygrad.compiler.ir.schedule import View, describe_node
from anygrad.compiler.python_codegen import GlobalsTable, compile_function, format_tuple
from anygrad.core.context import context
from anygrad_numpy.codegen.command_list import CommandList
from anygrad_numpy.codegen.compiled_plan import get_compiled_plan
from anygrad_numpy.codegen.kernel_builder import BufferRef
from anygrad_numpy.codegen.runtime import get_runtime
from anygrad_numpy.codegen.target import is_python_fallback
from anygrad_numpy.codegen.timing import time_command_list, time_kernel
from anygrad_numpy.memory import allocate_arena


class NativeExecutable(Executable):
    """A compiled plan, bound to its static-address inputs and to its own arena."""

    def __init__(self, graph: Graph, sparse_inputs: Collection[GraphNode] = ()) -> None:
        self._graph, self._runtime = graph, get_runtime()
        self._compiled_plan = get_compiled_plan(graph, sparse_inputs)
        self._plan = self._compiled_plan.plan
        self._memory = allocate_arena(self._compiled_plan.arena.size)
        self._scalars = np.zeros(1 + len(graph.scalars))
        pack_into = struct.Struct(graph.scalar_format).pack_into
        # Unlike a method, it adds no Python call to each step.
        self.set_scalars = partial(pack_into, self._scalars.data, 8)  # type: ignore[method-assign]
        self._grad_state = SimpleNamespace(is_valid=True)
        for buffer, array in self._plan.constants.items():
            self._make_view(View(buffer, 0, (buffer.size,), (1,)))[...] = array
        self.run = self._compile_run_function()

    def _make_view(self, view: View, arrays: Sequence[Array] = ()) -> Array:
        index, byte_offset = self._compiled_plan.locate_buffer(BufferRef(view.buffer, view.offset))
        dtype = np.dtype(view.buffer.dtype.name)
        strides = [stride * dtype.itemsize for stride in view.strides]
        if view.buffer.role == "temporary":
            return np.ndarray(view.shape, dtype, self._memory, byte_offset, strides)
        return as_strided(as_strided(arrays[index], (2,), (byte_offset,))[1:], view.shape, strides)

    def _run_python_fallback(self, arrays: Sequence[Array]) -> None:
        """Run the schedule node `arrays[0]`, which is passed instead of a command buffer."""
        arrays[0].run_call(self._graph.backend, lambda view: self._make_view(view, arrays))

    def _compile_run_function(self) -> Any:
        globals_table = GlobalsTable()
        inputs = [f"x{i}" for i in range(len(self._graph.dynamic_inputs))]
        body = [*self.emit_call(globals_table, inputs, "None"), "return out"]
        return compile_function("run", ", ".join(inputs), body, globals_table.objects)

    def emit_call(
        self, globals_table: GlobalsTable, inputs: Sequence[str], failure_result: str
    ) -> list[str]:
        graph, runtime, dynamic_inputs = self._graph, self._runtime, iter(inputs)
        inputs = [
            next(dynamic_inputs) if array is None else globals_table.bind_object(array)
            for array in (graph.get_static_array(x.node) for x in graph.inputs)
        ]
        outputs = [f"y{i}" for i in range(len(graph.outputs))]
        arrays = [
            globals_table.bind_object(self._scalars),
            globals_table.bind_object(self._memory),
            *inputs,
            *outputs,
        ]
        empty = globals_table.bind_object(np.empty)
        body = []
        for name, node in zip(outputs, graph.outputs, strict=True):
            dtype = globals_table.bind_object(np.dtype(node.dtype.name))
            body.append(f"{name} = {empty}({node.shape}, {dtype})")
        compiled_plan = self._compiled_plan
        valid_flag = f"{globals_table.bind_object(self._grad_state)}.is_valid"
        timings = f"{globals_table.bind_object(context)}.kernel_timings"
        for index, segment in enumerate(compiled_plan.segments):
            if compiled_plan.may_clobber_grads and index == compiled_plan.check_segment_count:
                body.append(f"{valid_flag} = False")
            function: Any
            if isinstance(segment, CommandList):
                timed_function = partial(time_command_list, compiled_plan, index)
                globals_table.bind_object(segment)  # Keeps the machine code alive as long as `run`.
                function = runtime.get_run_function(segment.estimated_cycles)
                if segment.is_parallel:
                    body.append(f"{globals_table.bind_object(runtime)}.resize_thread_pool()")
            else:
                function = self._run_python_fallback
                timed_function = partial(time_kernel, function)
            program = segment.commands if isinstance(segment, CommandList) else segment
            arguments = format_tuple([globals_table.bind_object(program), *arrays])
            untimed, timed = map(globals_table.bind_object, (function, timed_function))
            callee = f"{untimed} if {timings} is None else {timed}"
            body.append(f"if ({callee})({arguments}): return {failure_result}")
        if compiled_plan.may_clobber_grads:
            body.append(f"{valid_flag} = True")
        return [*body, f"out = {format_tuple(outputs)}"]

    def fetch_lazy_grad(self, index: int) -> Array | None:
        view = self._plan.lazy_grads[index]
        is_deferred = view.buffer in self._plan.deferred_loops
        if not self._grad_state.is_valid and (
            is_deferred or not self._compiled_plan.may_stop_early
        ):
            return None
        if is_deferred:
            commands = self._compiled_plan.get_deferred_commands(view.buffer).commands
            self._runtime.run((commands, self._scalars, self._memory))
        return self._graph.backend.xp.copy(self._make_view(view))

    def describe_kernels(self) -> str:
        return "\n".join(
            f"{'NumPy' if is_python_fallback(node) else 'native'} {describe_node(node)}"
            for node in self._plan.nodes
        )
