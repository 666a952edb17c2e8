"""The backend's CuPy and cuBLAS calls, tested against fakes with the documented semantics."""

import ast
import collections
import inspect
import pkgutil
import random
import re
import types
from pathlib import Path

import numpy as np
import pytest

import anygrad
import anygrad_cupy
from anygrad.backend import dtypes
from anygrad.compiler.ir.schedule import Matmul
from anygrad.compiler.scheduling.builder import allocate_temporary
from anygrad_cupy.codegen.gemm import as_gemm

pytest.importorskip("cupy")
pytestmark = pytest.mark.backends("numpy")


class FakeStream:
    """Defers its operations. Like CuPy's pool, it reuses a freed block for its next array."""

    def __init__(self, gpu):
        self.gpu, self.pending_ops, self.free_blocks = gpu, collections.deque(), []
        gpu.streams.append(self)

    def __enter__(self):
        self.previous_stream, self.gpu.current = self.gpu.current, self

    def __exit__(self, *error):
        self.gpu.current = self.previous_stream

    @property
    def done(self):
        return not self.pending_ops

    def enqueue_op(self, action=lambda: None, event=(True,)):
        self.pending_ops.append((event, action))

    def record(self):
        event = []
        self.enqueue_op(lambda: event.append(True))
        return event

    def wait_event(self, event):
        self.enqueue_op(event=event)

    def run_next_op(self):
        is_ready = bool(self.pending_ops and self.pending_ops[0][0])
        if is_ready:
            self.pending_ops.popleft()[1]()
        return is_ready


class FakeArray:
    def __init__(self, gpu, source):
        self.gpu, self.stream = gpu, gpu.current
        self.block = block = self.stream.free_blocks.pop() if self.stream.free_blocks else [None]
        self.stream.enqueue_op(lambda: block.__setitem__(0, source[0]))

    def copy(self, order):
        return FakeArray(self.gpu, self.block)

    def __del__(self):
        self.stream.free_blocks.append(self.block)


@pytest.fixture
def gpu(monkeypatch):
    from anygrad_cupy import host_to_device

    gpu = types.SimpleNamespace(streams=[], array=lambda host, order: FakeArray(gpu, host))
    gpu.current, copy_stream = FakeStream(gpu), FakeStream(gpu)
    gpu.cuda = types.SimpleNamespace(
        Stream=lambda non_blocking: copy_stream, get_current_stream=lambda: gpu.current
    )
    monkeypatch.setattr(host_to_device, "cupy", gpu)
    gpu.copier = host_to_device.HostToDeviceCopier()
    return gpu


def copy_batch(gpu, batch_index, received):
    block = gpu.copier.copy_to_device(np.full(2**16, batch_index), "C").block
    gpu.current.enqueue_op(lambda: received.append(block[0]))


@pytest.mark.parametrize("copy_probability", [0.1, 0.5, 0.9])
def test_staged_copies_are_correct_under_any_stream_interleaving(gpu, copy_probability):
    rng, received = random.Random(0), []
    for batch_index in range(200):
        copy_batch(gpu, batch_index, received)
        if batch_index % 17 == 0:
            gpu.copier.release_buffers()
        for _ in range(rng.randrange(12)):
            gpu.streams[rng.random() < copy_probability].run_next_op()
    while any(stream.run_next_op() for stream in gpu.streams[::-1]):
        pass
    assert received == list(range(200))


def test_host_to_device_copy_overlaps_the_previous_step(gpu):
    compute_stream, copy_stream = gpu.streams
    compute_stream.enqueue_op(event=[])  # An unfinished compute step.
    for batch_index in range(2):
        copy_batch(gpu, batch_index, [])
    assert not copy_stream.done
    while copy_stream.run_next_op():
        pass
    assert copy_stream.done


@pytest.mark.parametrize(
    ("name", "cause"),
    [("inv", "Singular"), ("solve", "Singular"), ("cholesky", "not positive definite")],
)
def test_linalg_error_message_names_the_cause(name, cause, monkeypatch):
    from anygrad.backend import Backend
    from anygrad_cupy import CupyBackend

    def raise_solver_error(*args):
        raise np.linalg.LinAlgError("Error reported by getrf in cuSOLVER. devInfo = [2].")

    monkeypatch.setattr(Backend, "call_linalg", raise_solver_error)
    with pytest.raises(np.linalg.LinAlgError, match=cause):
        object.__new__(CupyBackend).call_linalg(name)


def iter_ast_nodes(package):
    for path in Path(package.__file__).parent.rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_bytes()))


def test_cupy_has_every_name_that_the_backend_uses():
    paths = {
        ast.unparse(node) for node in iter_ast_nodes(anygrad_cupy) if type(node) is ast.Attribute
    }
    names = {path for path in paths if re.fullmatch(r"cupyx?(\.\w+)+", path)}
    assert "cupy.cuda.Stream" in names
    for name in names:
        pkgutil.resolve_name(name.replace(".", ":", 1))


def test_namespace_override_signatures_accept_every_call_site():
    from anygrad_cupy.namespace import CupyNamespace

    overrides = {
        name: inspect.signature(f) for name, f in vars(CupyNamespace).items() if callable(f)
    }
    called = set()
    for node in iter_ast_nodes(anygrad):
        match node:
            case ast.Call(ast.Attribute(ast.Name("xp"), name), args, keywords) if name in overrides:
                bind = (
                    overrides[name].bind_partial
                    if ast.Starred in map(type, args)
                    else overrides[name].bind
                )
                bind("self", *args, **{keyword.arg: None for keyword in keywords})
                called.add(name)
    assert called >= {"cumulative_sum", "reshape", "scatter"}


def test_backend_construction_creates_no_cuda_context(monkeypatch):
    import cupy

    from anygrad_cupy import backend, memory

    for name in ("Device", "Stream"):
        monkeypatch.delattr(cupy.cuda, name)
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 2)
    properties = [{"major": major, "minor": 5, "multiProcessorCount": 40} for major in (7, 8)]
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", properties.__getitem__)
    monkeypatch.setattr(memory, "track_peaks", lambda: None)
    monkeypatch.setattr(backend.CupyNamespace, "empty", staticmethod(np.empty), raising=False)
    assert [backend.CupyBackend(index).supports_bfloat16_matmul for index in (0, 1)] == [
        False,
        True,
    ]


def capture_gemm_args(operand):
    """Return the cuBLAS arguments of `operand @ operand.mT`, with every buffer at address 1000."""
    from anygrad_cupy.runtime.cublas import Cublas

    out = allocate_temporary((*operand.shape[:-1], operand.shape[-2]), dtypes.float32)
    cublas, calls = object.__new__(Cublas), []
    cublas._handle, cublas._call_library = "handle", lambda *args: calls.append(args)
    cublas.launch_gemm(
        as_gemm(Matmul(operand, operand.transpose_matrix(), out)), lambda buffer: 1000
    )
    referents = [getattr(argument, "_obj", argument) for argument in calls[0]]
    return [getattr(x, "value", x) for x in referents]


def test_unbatched_and_strided_gemms_pass_the_expected_cublas_args():
    assert capture_gemm_args(allocate_temporary((8, 4), dtypes.float32)) == [
        "cublasGemmEx", "handle", 1, 0, 8, 8, 4,
        1.0, 1000, 0, 4, 1000, 0, 4, 0.0, 1000, 0, 8, 68, -1,
    ]  # fmt: skip
    assert capture_gemm_args(allocate_temporary((3, 8, 4), dtypes.float32)) == [
        "cublasGemmStridedBatchedEx", "handle", 1, 0, 8, 8, 4,
        1.0, 1000, 0, 4, 32, 1000, 0, 4, 32, 0.0, 1000, 0, 8, 64, 3, 68, -1,
    ]  # fmt: skip


def test_pointer_array_gemm_passes_the_expected_cublas_args():
    assert capture_gemm_args(allocate_temporary((2, 3, 8, 4), dtypes.float32, (0, 2, 1, 3))) == [
        "cublasGemmBatchedEx", "handle", 1, 0, 8, 8, 4,  # Transposes, m, n and k.
        1.0, 1000, 0, 12, 1048, 0, 12,  # Alpha; pointers, dtype, leading dimension of a and b.
        0.0, 1096, 0, 8, 6, 68, -1,  # Beta, c, batch count, compute type and algorithm.
    ]  # fmt: skip
