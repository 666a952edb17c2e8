"""The CuPy backend for one GPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import cupy
import cupyx
from numpy.linalg import LinAlgError
from numpy.typing import NDArray

from anygrad.backend import Array, Backend, BackendUnavailableError, Device
from anygrad.backend.base import IGNORE_FP_ERRORS_CONTEXT, MemoryStats
from anygrad.backend.collectives import Collectives
from anygrad.backend.weight_layout import prefers_column_major
from anygrad.compiler.executable import Executable, UnsupportedGraphError
from anygrad.compiler.ir.graph import Graph, GraphNode
from anygrad_cupy import memory
from anygrad_cupy.compatibility import check_installation
from anygrad_cupy.host_to_device import HostToDeviceCopier
from anygrad_cupy.namespace import CUPY_VERSION, CupyNamespace

if TYPE_CHECKING:
    from anygrad_cupy.runtime.cuda_graph import GpuRuntime

T = TypeVar("T")
_MAX_SAMPLE_INTERVAL = 255
_LINALG_ERROR_MESSAGES = {
    "inv": "Singular matrix",
    "solve": "Singular matrix",
    "cholesky": "Matrix is not positive definite",
    "eigh": "Eigenvalues did not converge",
    "svd": "SVD did not converge",
}


class CupyBackend(Backend):
    """The backend of device `cuda:{index}`."""

    name = "cupy"
    accumulates_bfloat16_in_float32 = True

    def __init__(self, index: int) -> None:
        # Do not make the device current here: that creates a CUDA context of hundreds of megabytes,
        # and `cuda.device_count` constructs a backend for every GPU in every rank.
        try:
            device_count = cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise BackendUnavailableError(
                f"the cupy backend found no usable NVIDIA GPU ({error}). "
                "Check the driver with nvidia-smi, or use the numpy backend"
            ) from error
        if index >= device_count:
            raise BackendUnavailableError(
                f"device cuda:{index} does not exist; index must be less than the GPU count, "
                f"{device_count}"
            )
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        capability = properties["major"], properties["minor"]
        check_installation(CUPY_VERSION, cupy.cuda.nvrtc.getVersion()[0], capability)
        self._compute_capability_major = properties["major"]
        self.sm_count = properties["multiProcessorCount"]
        self.index, self._is_multi_gpu = index, device_count > 1
        self._runtime: GpuRuntime | None = None
        self._host_to_device_copier = HostToDeviceCopier()
        memory.track_peaks()
        is_ampere_or_later = self._compute_capability_major >= 8
        self.supports_bfloat16_matmul = is_ampere_or_later
        super().__init__(CupyNamespace(has_tf32=is_ampere_or_later), Device("cuda", index))

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        # Ignore floating-point errors: NumPy converts Python scalars, and warns if one overflows.
        try:
            if not self._is_multi_gpu or cupy.cuda.runtime.getDevice() == self.index:
                return IGNORE_FP_ERRORS_CONTEXT.copy().run(function, *args, **kwargs)
            with cupy.cuda.Device(self.index):
                return IGNORE_FP_ERRORS_CONTEXT.copy().run(function, *args, **kwargs)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise memory.make_out_of_memory_error(error) from None

    def to_host(self, array: Array) -> NDArray[Any]:
        copy_to_host = partial(
            self.call, array.get, order="A" if prefers_column_major(array.shape) else "C"
        )
        if not array.size:  # An empty copy does not synchronize.
            return copy_to_host()
        return self._wait_and_check_errors(copy_to_host)

    def from_host(self, array: NDArray[Any]) -> Array:
        if not array.ndim:  # CuPy would drop the sign of -0.0.
            return self.call(cupy.full, (), array.item(), array.dtype)
        order = "K" if prefers_column_major(array.shape) else "C"
        return self.call(self._host_to_device_copier.copy_to_device, array, order)

    def set_item(self, target: Array, key: Any, value: Array) -> None:
        # Between contiguous arrays CuPy calls memcpy, which allows no overlap.
        target[key] = value.copy() if self.overlaps(target, value) else value

    def overlaps(self, a: Array, b: Array) -> bool:
        return a.size > 0 and a.data.mem is b.data.mem

    def get_strides(self, array: Array) -> tuple[int, ...]:
        return tuple(stride // array.itemsize for stride in array.strides)

    def to_weight_layout(self, array: Array) -> Array:
        return self.call(cupy.asfortranarray, array) if prefers_column_major(array.shape) else array

    def synchronize(self) -> None:
        self._wait_and_check_errors(cupy.cuda.Device(self.index).synchronize)

    def call_linalg(self, name: str, *arrays: Array, **options: Any) -> Any:
        with cupyx.errstate(linalg="raise"):  # By default CuPy ignores a failed factorization.
            try:
                return super().call_linalg(name, *arrays, **options)
            except LinAlgError as error:  # CuPy's message contains only the solver status.
                raise LinAlgError(_LINALG_ERROR_MESSAGES.get(name, str(error))) from None

    def get_memory_stats(self) -> MemoryStats:
        self.call(self._host_to_device_copier.release_buffers)
        used, reserved = self.call(memory.pool.used_bytes), self.call(memory.pool.total_bytes)
        return MemoryStats(used, max(used, memory.peak_bytes[self.index]), reserved)

    def reset_peak_memory(self) -> None:
        self.call(self._host_to_device_copier.release_buffers)
        memory.peak_bytes[self.index] = self.call(memory.pool.used_bytes)

    def collectives(self, communicator: Any) -> Collectives:
        from anygrad_cupy.nccl import NcclCollectives  # Loads NCCL.

        return NcclCollectives(self, communicator)

    def release_memory(self) -> None:
        self.call(self._host_to_device_copier.release_buffers)
        self.call(memory.pool.free_all_blocks)

    def _wait_and_check_errors(self, wait: Callable[[], T]) -> T:
        """Call `wait` to synchronize, then raise any asynchronous error of a compiled step."""
        if self._runtime is None:
            return wait()
        return self._runtime.error_state.wait_and_check_errors(wait)

    def compile(self, graph: Graph) -> Executable:
        if os.environ.get("ANYGRAD_CUDA_GRAPH") != "1":
            raise UnsupportedGraphError("CuPy unless ANYGRAD_CUDA_GRAPH is 1")
        if self._compute_capability_major < 7:  # The kernels' arguments are `__grid_constant__`.
            raise UnsupportedGraphError(
                f"compute capability {self._compute_capability_major}.x; 7.0 (Volta) is the minimum"
            )
        from anygrad_cupy.runtime.cuda_graph import GpuRuntime
        from anygrad_cupy.runtime.executable import CudaGraphExecutable
        from anygrad_cupy.runtime.partitioned_executable import compile_with_partitioning

        runtime = self._runtime = self._runtime or self.call(GpuRuntime, self, self.sm_count)

        def build_executable(graph: Graph, sparse_inputs: Collection[GraphNode]) -> Executable:
            executable = self.call(CudaGraphExecutable, graph, runtime, sparse_inputs)
            if self._is_multi_gpu:
                executable.run = partial(self.call, executable.run)
            return executable

        return compile_with_partitioning(graph, build_executable, _MAX_SAMPLE_INTERVAL)
