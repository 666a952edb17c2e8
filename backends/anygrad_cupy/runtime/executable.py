"""The executable that runs a traced graph as one CUDA graph launch."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Array, Shape
from anygrad.compiler.executable import Executable, UnsupportedGraphError
from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.graph import Graph, GraphNode
from anygrad.compiler.ir.schedule import View
from anygrad_cupy.codegen.gemm import Gemm
from anygrad_cupy.codegen.launch_plan import KernelLaunch, LaunchPlan, PlanTarget
from anygrad_cupy.codegen.subkernel import RUNTIME_ARGS, STATUS, Address, KernelArg

KernelArgArray = ctypes.Array[ctypes.c_longlong]


class Runtime(PlanTarget, Protocol):
    """The device interface of `CudaGraphExecutable`. Tests implement it on the host."""

    status_address: int
    has_old_driver: bool  # Before CUDA 12.1, kernel arguments are limited to 4 KB.

    def allocate_array(self, shape: Shape, dtype: np.dtype[Any]) -> Array: ...
    def make_view(self, memory: Array, byte_offset: int, view: View) -> Array: ...
    def copy_to_device(self, target: Array, values: NDArray[Any]) -> None: ...
    def synchronize_stream(self) -> None: ...
    def prepare_launch(
        self,
        plan: LaunchPlan,
        launch_args: dict[int, KernelArgArray],
        get_address: Callable[[Buffer], int],
    ) -> Callable[[], None]:
        """Return a function that enqueues the launches. Each call rereads `launch_args[0]`."""
        ...


class CudaGraphExecutable(Executable):
    has_async_errors = True

    def __init__(
        self, graph: Graph, runtime: Runtime, sparse_inputs: Collection[GraphNode] = ()
    ) -> None:
        self._graph, self._runtime, self._error_state = graph, runtime, runtime.error_state
        self.launch_plan = plan = LaunchPlan(graph, sparse_inputs, runtime)
        max_arg_count = max(len(x.args) for x in plan.launches if isinstance(x, KernelLaunch))
        if runtime.has_old_driver and 8 * max_arg_count > 4096:
            raise UnsupportedGraphError(
                f"{8 * max_arg_count} bytes of kernel arguments; a driver older than CUDA 12.1 "
                "allows at most 4096"
            )
        self._arena_memory = runtime.allocate_array((plan.arena.size,), np.dtype(np.uint8))
        for buffer, values in plan.plan.constants.items():
            self._fill_buffer(buffer, values)
        for gemm in plan.launches:
            if isinstance(gemm, Gemm) and (pointer_array := gemm.pointer_array) is not None:
                addresses = [
                    x.compute_addresses(self._get_address(x.buffer))
                    for x in (gemm.a, gemm.b, gemm.c)
                ]
                self._fill_buffer(pointer_array, np.concatenate(addresses))
        launch_args = {
            index: (ctypes.c_longlong * len(launch.args))(*map(self._resolve_argument, launch.args))
            for index, launch in enumerate(plan.launches)
            if isinstance(launch, KernelLaunch)
        }
        self._runtime_args = launch_args[0]
        self._launch = runtime.prepare_launch(plan, launch_args, self._get_address)
        self._pack_call_args = struct.Struct("q" * plan.runtime_args.first_scalar_slot).pack_into
        self._pack_scalars = struct.Struct(graph.scalar_format).pack_into
        self._output_specs = [(node.shape, np.dtype(node.dtype.name)) for node in graph.outputs]
        # If the step mutates no input, its caller may apply updates from its results, so a failed
        # check must be raised before it returns.
        self._must_synchronize = bool(graph.bounds_checks) and not graph.input_mutations
        self._last_call_id = 0
        self.run, self.on_failure = self._launch_graph, self._error_state.on_failure  # type: ignore[method-assign]

    def _fill_buffer(self, buffer: Buffer, values: NDArray[Any]) -> None:
        self._runtime.copy_to_device(self._make_view(View(buffer, 0, (buffer.size,), (1,))), values)

    def _get_address(self, buffer: Buffer) -> int:
        if buffer.role == "temporary":
            return (
                self._runtime.get_address(self._arena_memory)
                + self.launch_plan.arena.offsets[buffer]
            )
        node = self._graph.inputs[buffer.argument_index].node
        return self._runtime.get_address(self._graph.get_static_array(node))

    def _resolve_argument(self, arg: KernelArg) -> int:
        if isinstance(arg, Address):
            return self._get_address(arg.buffer) + arg.offset * arg.buffer.dtype.itemsize
        if isinstance(arg, str):
            return {STATUS: self._runtime.status_address, RUNTIME_ARGS: 0}[arg]
        return arg

    def _make_view(self, view: View) -> Array:
        return self._runtime.make_view(
            self._arena_memory, self.launch_plan.arena.offsets[view.buffer], view
        )

    def _launch_graph(self, *arrays: Array) -> Sequence[Array] | None:
        runtime, error_state = self._runtime, self._error_state
        error_state.raise_pending_error()
        outputs = [runtime.allocate_array(shape, dtype) for shape, dtype in self._output_specs]
        error_state.call_count = self._last_call_id = error_state.call_count + 1
        self._pack_call_args(
            self._runtime_args,
            0,
            self._last_call_id,
            *map(runtime.get_address, (*arrays, *outputs)),
        )
        self._launch()
        if self._must_synchronize:
            runtime.synchronize_stream()
            if error_state.error_report[0] == self._last_call_id:
                error_state.pop_error()
                return None
            error_state.raise_pending_error()
        return outputs

    def set_scalars(self, *values: float) -> None:
        self._pack_scalars(
            self._runtime_args, 8 * self.launch_plan.runtime_args.first_scalar_slot, *values
        )

    def fetch_lazy_grad(self, index: int) -> Array | None:
        # The gradients of a batch that failed a bounds check must not reach an optimizer.
        if self._graph.bounds_checks:
            self._error_state.wait_and_check_errors(self._runtime.synchronize_stream)
        if self._last_call_id in self._error_state.aborted_calls:
            return None
        backend = self._graph.backend
        return backend.call(
            backend.xp.copy, self._make_view(self.launch_plan.plan.lazy_grads[index])
        )

    def describe_kernels(self) -> str:
        plan = self.launch_plan
        return "\n".join(
            [f"{len(plan.launches)} launches, arena of {plan.arena.size} bytes", *plan.descriptions]
        )
