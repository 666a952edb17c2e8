"""Runs a CUDA launch plan on the host, with the same source, arguments and arena.

A launch fails the test on a data race, a divergent barrier or an out-of-bounds access.
"""

import atexit
import collections
import ctypes
import functools
import math
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from gpu import emulated_cudnn
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.schedule import ExternCall
from anygrad_cupy.codegen.launch_plan import KernelLaunch, LaunchPlan
from anygrad_cupy.codegen.preamble import PREAMBLE
from anygrad_cupy.codegen.stream_scheduling import enqueue_launches
from anygrad_cupy.codegen.subkernel import Address
from anygrad_cupy.codegen.target import GpuTarget
from anygrad_cupy.runtime.device_errors import DeviceErrorState
from anygrad_cupy.runtime.executable import CudaGraphExecutable
from anygrad_cupy.runtime.partitioned_executable import compile_with_partitioning
from anygrad_numpy import NumpyBackend

POISON = 0xFF  # All one bits is a NaN, which exposes a read of uninitialized memory.
SOURCE_DIRECTORY = Path(__file__).parent
COMPILER_FLAGS = (
    "-std=c++17 -w -pipe -fPIC -fwrapv -ffp-contract=off -fno-strict-aliasing -fno-exceptions"
)
SANITIZER_FLAGS = "-fsanitize=thread,bounds", "--param=tsan-instrument-func-entry-exit=0"


def require_compiler():
    if not shutil.which("g++"):
        pytest.skip("the emulator requires g++")


def run_gxx(*arguments, source=None):
    subprocess.run(
        ["g++", *COMPILER_FLAGS.split(), *arguments], input=source, text=True, check=True
    )


@functools.cache
def prepare_build_directory():
    """Return a directory with the precompiled header and the thread scheduler library."""
    directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, directory)
    run_gxx(
        *SANITIZER_FLAGS,
        "-xc++-header",
        SOURCE_DIRECTORY / "on_host.h",
        "-o",
        directory / "on_host.h.gch",
    )
    run_gxx("-O2", "-shared", SOURCE_DIRECTORY / "host_threads.cpp", "-o", directory / "threads.so")
    return directory


@functools.cache
def compile_for_host(source):
    directory = prepare_build_directory()
    library = directory / f"{uuid.uuid4()}.so"  # The dynamic loader caches libraries by path.
    source_flags = "-include", directory / "on_host.h", "-xc++", "-", "-xnone"
    link_flags = "-shared", "-nostdlib", "-fno-gnu-unique", directory / "threads.so", "-lm", "-lgcc"
    run_gxx(*SANITIZER_FLAGS, *source_flags, *link_flags, "-o", library, source=source)
    return ctypes.PyDLL(library)  # PyDLL holds the GIL, as all launches share the coroutines.


class Extent(NamedTuple):
    """A byte range that a launch may access."""

    start: int
    end: int
    element_size: int

    @staticmethod
    def from_array(array):
        return Extent(*byte_bounds(array), array.itemsize)


def merge_extents(extents):
    """Return `extents` sorted and disjoint for the sanitizer. Views and arena buffers overlap."""
    result = []
    for start, end, size in sorted(x for x in extents if x.start < x.end):
        if result and start < (last := result[-1]).end:
            result[-1] = Extent(last.start, max(end, last.end), min(size, last.element_size))
        else:
            result.append(Extent(start, end, size))
    return result


def run_kernel(library, name, block_count, args, extents):
    launcher = getattr(library, f"launch_{name}")
    launcher.restype = ctypes.c_char_p
    error = launcher(block_count, args, np.array([*merge_extents(extents), (0, 0, 0)]).tobytes())
    assert not error, f"{name}, {error.decode()}"


def run_gemm(gemm, get_address, get_extent):
    """Run a column-major batched GEMM, strided or with a pointer array, as cuBLAS documents."""
    matrices = gemm.a, gemm.b, gemm.c
    if gemm.pointer_array is None:
        itemsize = gemm.c.buffer.dtype.itemsize
        batch_indices = np.arange(gemm.batch_count)
        starts = [
            get_address(x.buffer) + (x.offset + batch_indices * x.batch_stride) * itemsize
            for x in matrices
        ]
    else:
        pointer_array = (ctypes.c_longlong * gemm.pointer_array.size).from_address(
            get_address(gemm.pointer_array)
        )
        starts = np.reshape(pointer_array, (3, gemm.batch_count))
        assert not (starts % 16).any()

    def map_operand(matrix, start, rows, columns):
        rows, columns = (columns, rows) if matrix.is_transposed else (rows, columns)
        assert matrix.leading_dimension >= rows
        dtype = np.dtype(matrix.buffer.dtype.name)
        first_element = np.frombuffer(
            (ctypes.c_char * dtype.itemsize).from_address(int(start)), dtype
        )
        strides = np.array([1, matrix.leading_dimension]) * dtype.itemsize
        bits = first_element.view(f"u{dtype.itemsize}")  # as_strided would lose the dtype bfloat16.
        stored = as_strided(bits, (rows, columns), strides).view(dtype)
        accessed, allocated = Extent.from_array(stored), get_extent(matrix.buffer)
        assert allocated.start <= accessed.start and accessed.end <= allocated.end
        return stored.mT if matrix.is_transposed else stored

    for addresses in zip(*starts, strict=True):
        a, b, c = map(
            map_operand, matrices, addresses, (gemm.m, gemm.k, gemm.m), (gemm.k, gemm.n, gemm.n)
        )
        if a.itemsize == 2:
            a, b = a.astype(np.float32), b.astype(np.float32)
        with np.errstate(all="ignore"):
            c[...] = a @ b


class CapturingStream:
    """Models CUDA stream capture: an event is the set of the stream's latest launches."""

    def __init__(self):
        self.last_launches = frozenset()

    def record(self):
        return self.last_launches

    def wait_event(self, event):
        self.last_launches |= event


def capture_dependencies(plan):
    """Return the predecessors of each launch in the captured graph."""
    streams, predecessors = collections.defaultdict(CapturingStream), []

    def enqueue_launch(index, stream):
        predecessors.append(stream.last_launches)
        stream.last_launches = frozenset([index])

    enqueue_launches(plan.stream_assignments, streams, enqueue_launch)
    assert [i for i, launch_predecessors in enumerate(predecessors) if not launch_predecessors] == [
        0
    ], "launch 0 must be the only root"
    assert len(streams[0].last_launches.union(*predecessors)) == len(predecessors), (
        "a stream is not joined to stream 0"
    )
    return predecessors


def find_adversarial_order(predecessors):
    """Return the topological order that always runs the ready launch with the highest index."""
    scheduled = {}
    while len(scheduled) < len(predecessors):
        scheduled[
            max(
                i
                for i, x in enumerate(predecessors)
                if i not in scheduled and x <= scheduled.keys()
            )
        ] = None
    return list(scheduled)


class HostStatus:
    """The device's error flag, and the host memory for its error report."""

    def __init__(self):
        report = np.zeros(3, np.int64)
        flag = np.array([0, report.ctypes.data])
        self.address = flag.ctypes.data
        self.extents = [Extent.from_array(flag), Extent.from_array(report)]
        self.error_state = DeviceErrorState(memoryview(report), lambda: flag[:1].fill(0))


class HostRuntime:
    """The `Runtime` for one graph, whose input strides give the bounds of each input."""

    has_old_driver = False
    sm_count = 132

    def __init__(self, graph, status):
        self._graph, self._status = graph, status
        self.error_state, self.status_address = status.error_state, status.address

    def allocate_array(self, shape, dtype):
        memory = np.full(math.prod(shape) * dtype.itemsize, POISON, np.uint8)
        return memory.view(dtype).reshape(shape)

    def get_address(self, array):
        return array.ctypes.data

    def make_view(self, memory, byte_offset, view):
        dtype = np.dtype(view.buffer.dtype.name)
        strides = [stride * dtype.itemsize for stride in view.strides]
        return np.ndarray(
            view.shape, dtype, memory, byte_offset + view.offset * dtype.itemsize, strides
        )

    def copy_to_device(self, target, values):
        target[...] = values

    def synchronize_stream(self):
        pass

    def find_cudnn_plan(self, call):
        return emulated_cudnn.PLAN

    def _get_extent(self, buffer, address):
        itemsize, low, high = buffer.dtype.itemsize, 0, buffer.size - 1
        if buffer.role == "input" and buffer.size:
            entry = self._graph.inputs[buffer.argument_index]
            if entry.strides is not None:
                offsets = np.multiply(np.subtract(entry.node.shape, 1), entry.strides).tolist()
                low, high = (sum(bound(offset, 0) for offset in offsets) for bound in (min, max))
        return Extent(address + low * itemsize, address + (high + 1) * itemsize, itemsize)

    def prepare_launch(self, plan, launch_args, get_address):
        launchers = [f"LAUNCHER({name})" for name in plan.sources]
        library = compile_for_host("\n".join([PREAMBLE, *plan.sources.values(), *launchers]))
        order = find_adversarial_order(capture_dependencies(plan))

        nodes = {"input": [x.node for x in self._graph.inputs], "output": self._graph.outputs}
        dynamic_buffers = [
            Buffer(nodes[role][i].dtype, nodes[role][i].size, role, i)
            for role, i in plan.runtime_args.argument_slots
        ]

        def get_extent(buffer):
            slot = plan.runtime_args.get_argument_slot(buffer)
            return self._get_extent(
                buffer, get_address(buffer) if slot is None else launch_args[0][slot]
            )

        def run_launches():
            common_extents = [*self._status.extents, *map(get_extent, dynamic_buffers)]
            for index in order:
                if isinstance(launch := plan.launches[index], KernelLaunch):
                    arg_extents = [
                        get_extent(x.buffer) for x in launch.args if isinstance(x, Address)
                    ]
                    run_kernel(
                        library,
                        launch.name,
                        launch.block_count,
                        launch_args[index],
                        common_extents + arg_extents,
                    )
                elif isinstance(launch, ExternCall):
                    emulated_cudnn.run_extern_call(launch, get_address)
                else:
                    run_gemm(launch, get_address, get_extent)

        return run_launches


def make_launch_plan(graph, sparse_inputs=()):
    return LaunchPlan(graph, sparse_inputs, HostRuntime(graph, HostStatus()))


def lower_cublas_threshold(monkeypatch):
    """Make small matmuls use cuBLAS, because large tiled matmuls are slow to emulate."""
    monkeypatch.setattr(GpuTarget, "min_cublas_float32_mac_count", GpuTarget.min_cublas_mac_count)


def emulate_gpu(monkeypatch):
    """Make the numpy backend compile as cupy does. Return the list that collects executables."""
    require_compiler()
    status, executables = HostStatus(), []

    def compile_graph(backend, graph):
        def build_executable(graph, sparse_inputs):
            executables.append(
                CudaGraphExecutable(graph, HostRuntime(graph, status), sparse_inputs)
            )
            return executables[-1]

        return compile_with_partitioning(graph, build_executable, 255)

    def to_host(backend, array):
        return status.error_state.wait_and_check_errors(lambda: array)

    emulated_cudnn.emulate_cudnn(monkeypatch)
    monkeypatch.setattr(NumpyBackend, "compile", compile_graph)
    monkeypatch.setattr(NumpyBackend, "to_host", to_host)
    monkeypatch.setattr(NumpyBackend, "synchronize", lambda backend: to_host(backend, None))
    return executables
