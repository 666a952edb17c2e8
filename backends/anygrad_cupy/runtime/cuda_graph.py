"""Allocation, kernel compilation, graph capture and launch on one GPU."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from operator import attrgetter
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from anygrad.backend import Array, Backend, Shape
from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.schedule import ExternCall, View
from anygrad_cupy.codegen.cost_model import THREADS_PER_BLOCK, ceil_div
from anygrad_cupy.codegen.gemm import Gemm
from anygrad_cupy.codegen.launch_plan import KernelLaunch, LaunchPlan
from anygrad_cupy.codegen.preamble import NVRTC_OPTIONS, PREAMBLE
from anygrad_cupy.codegen.stream_scheduling import enqueue_launches
from anygrad_cupy.cudnn.calls import CudnnCall
from anygrad_cupy.memory import make_out_of_memory_error
from anygrad_cupy.runtime.cublas import WORKSPACE_BYTES, Cublas
from anygrad_cupy.runtime.device_errors import DeviceErrorState
from anygrad_cupy.runtime.executable import KernelArgArray

_KERNELS_PER_MODULE = 3


def _check_driver_result(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"CUDA driver call failed with {result[0].name}")
    return result[1:]


class GpuRuntime:
    """The `Runtime` of a real GPU. Call it inside `backend.call`, which sets the current device."""

    get_address: Callable[[Array], int] = attrgetter("data.ptr")

    def __init__(self, backend: Backend, sm_count: int) -> None:
        self._backend, self.sm_count = backend, sm_count
        self._capture_lock = threading.Lock()
        self._workspaces: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        cuda = cupy.cuda.runtime
        self.has_old_driver = cuda.driverGetVersion() < 12010
        # With unified addressing, pinned memory has the same address on the device.
        report_address = cuda.hostAlloc(24, cuda.hostAllocPortable | cuda.hostAllocMapped)
        ctypes.memset(report_address, 0, 24)
        self._status = cupy.array([0, report_address], np.int64)
        self.status_address = self._status.data.ptr
        error_report: Any = (ctypes.c_longlong * 3).from_address(report_address)
        self.error_state = DeviceErrorState(error_report, self._clear_error_flag)

    def _clear_error_flag(self) -> None:
        self._status.device.synchronize()
        self._backend.call(self._status[:1].fill, 0)
        self._status.device.synchronize()

    def allocate_array(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        try:
            return cupy.ndarray(shape, dtype)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise make_out_of_memory_error(error) from None

    def make_view(self, memory: Array, byte_offset: int, view: View) -> Array:
        dtype = np.dtype(view.buffer.dtype.name)
        strides = [stride * dtype.itemsize for stride in view.strides]
        return cupy.ndarray(
            view.shape, dtype, memory.data + byte_offset + view.offset * dtype.itemsize, strides
        )

    def copy_to_device(self, target: Array, values: NDArray[Any]) -> None:
        target[...] = cupy.asarray(values)

    def synchronize_stream(self) -> None:
        self._backend.call(lambda: cupy.cuda.get_current_stream().synchronize())

    def find_cudnn_plan(self, call: CudnnCall) -> Any:
        return self._backend.xp.cudnn.library.find_plan(call)

    @cached_property
    def _cublas(self) -> Cublas:
        return Cublas()

    def _compile_kernels(self, sources: dict[str, str]) -> dict[str, Any]:
        """Return the kernels by name, from CuPy's disk cache or compiled by NVRTC in parallel."""

        def compile_module(names: list[str]) -> list[Any]:
            module = cupy.RawModule(
                code="\n".join([PREAMBLE, *map(sources.__getitem__, names)]), options=NVRTC_OPTIONS
            )
            return [module.get_function(name).kernel for name in names]

        def compile_on_device(names: list[str]) -> list[Any]:
            self._status.device.use()  # A new thread has no context yet.
            return compile_module(names)

        names = list(sources)
        module_count = min(ceil_div(len(names), _KERNELS_PER_MODULE), os.cpu_count() or 1)
        groups = [names[i::module_count] for i in range(module_count)]
        with ThreadPoolExecutor(module_count) as pool:
            kernel_groups = list(pool.map(compile_on_device, groups))
        return {
            name: kernel
            for pair in zip(groups, kernel_groups, strict=True)
            for name, kernel in zip(*pair, strict=True)
        }

    def prepare_launch(
        self,
        plan: LaunchPlan,
        launch_args: dict[int, KernelArgArray],
        get_address: Callable[[Buffer], int],
    ) -> Callable[[], None]:
        kernels = self._compile_kernels(plan.sources)
        calls = {
            index: _KernelCall(kernels[launch.name], launch.block_count, launch_args[index])
            for index, launch in enumerate(plan.launches)
            if isinstance(launch, KernelLaunch)
        }
        if len(plan.launches) == 1:  # A graph would only add launch overhead.
            return calls[0].launch_kernel
        streams = {
            stream_index: cupy.cuda.Stream(non_blocking=True)
            for stream_index in {assignment.stream for assignment in plan.stream_assignments}
        }
        with self._capture_lock:
            has_gemms = any(isinstance(launch, Gemm) for launch in plan.launches)
            # Create both before the capture, because creating them allocates device memory.
            cublas = self._cublas if has_gemms else None
            workspace = self._get_workspace() if has_gemms else None

            def enqueue_launch(index: int, stream: Any) -> None:
                if isinstance(launch := plan.launches[index], KernelLaunch):
                    calls[index].launch_kernel(stream.ptr)
                elif isinstance(launch, ExternCall):
                    addresses = [
                        get_address(view.buffer) + view.offset * view.buffer.dtype.itemsize
                        for view in (*launch.operands, *launch.results)
                    ]
                    cudnn = self._backend.xp.cudnn.library
                    cudnn.execute_plan(
                        launch.kernel, addresses, get_address(launch.workspace), stream.ptr
                    )
                else:
                    assert cublas is not None and workspace is not None
                    cublas.set_stream_and_workspace(stream.ptr, workspace.data.ptr)
                    cublas.launch_gemm(launch, get_address)

            streams[0].begin_capture()
            try:
                enqueue_launches(plan.stream_assignments, streams, enqueue_launch)
            finally:
                graph = streams[0].end_capture()
        return _GraphCall(graph, calls[0], (kernels, workspace, plan)).launch_graph

    def _get_workspace(self) -> Array:
        """Return the cuBLAS workspace of the current stream, whose graphs run serially."""
        stream = cupy.cuda.get_current_stream().ptr
        if (workspace := self._workspaces.get(stream)) is None:
            workspace = self._workspaces[stream] = self.allocate_array(
                (WORKSPACE_BYTES,), np.dtype("u1")
            )
        return workspace


class _KernelCall:
    def __init__(self, kernel: Any, block_count: int, args: KernelArgArray) -> None:
        self._kernel, self._args = kernel, args
        self._args_pointer = ctypes.c_void_p(ctypes.addressof(args))
        self.function, self.block_count = driver.CUfunction(kernel.ptr), block_count
        self.arguments = ctypes.addressof(self._args_pointer)

    def launch_kernel(self, stream: int | None = None) -> None:
        stream_pointer = cupy.cuda.get_current_stream().ptr if stream is None else stream
        _check_driver_result(
            driver.cuLaunchKernel(
                self.function,
                self.block_count,
                1,
                1,
                THREADS_PER_BLOCK,
                1,
                1,
                0,
                stream_pointer,
                self.arguments,
                0,
            )
        )


class _GraphCall:
    """A captured graph whose first kernel's arguments are updated before each launch."""

    def __init__(self, graph: Any, first_kernel: _KernelCall, keep_alive: object) -> None:
        self._graph, self._first_kernel = graph, first_kernel
        self._keep_alive = keep_alive  # A CUDA graph holds no references to its resources.
        self._executable = driver.CUgraphExec(graph.graphExec)
        (self._node,), _ = _check_driver_result(
            driver.cuGraphGetRootNodes(driver.CUgraph(graph.graph), 1)
        )
        self._parameters = parameters = driver.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = first_kernel.function, first_kernel.arguments
        parameters.gridDimX = first_kernel.block_count
        parameters.gridDimY = 1
        parameters.gridDimZ = 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = THREADS_PER_BLOCK, 1, 1

    def launch_graph(self) -> None:
        # This does not affect launches that are already enqueued.
        _check_driver_result(
            driver.cuGraphExecKernelNodeSetParams(self._executable, self._node, self._parameters)
        )
        self._graph.launch()
