"""The emulator detects each kind of injected error, and accepts the corrected kernel."""

import ctypes

import numpy as np
import pytest
from gpu.emulated_gpu import Extent, compile_for_host, emulate_gpu, require_compiler, run_kernel
from support import compile_with_warmup

import anygrad
from anygrad_cupy.codegen.subkernel import SubKernel

pytestmark = pytest.mark.backends("numpy")

KERNEL = """
struct KernelArgs { float* x; };
struct alignas(16) Float4 { float at[4]; };
extern "C" __global__ void kernel(const KernelArgs params) {
    __shared__ alignas(16) float tile[256], other[256];
    float* const x = params.x;
    const int t = threadIdx.x, i = blockIdx.x * 256 + t;
    BODY
}
LAUNCHER(kernel)
"""
INTER_BLOCK_RACE = "race between blocks"
GLOBAL_RACE = "race within a block"
SHARED_RACE = "race in shared"
OUT_OF_BOUNDS, DIVERGENT_BARRIER = "access out of bounds", "not all threads reach"

# The expected error, a kernel template, and an incorrect and a correct value for its `?`.
ERROR_CASES = {
    "write-write between blocks": (INTER_BLOCK_RACE, "x[?] = 1;", "t", "i"),
    "read after write between blocks": (
        INTER_BLOCK_RACE,
        "if (i == 256) x[?] = 1; tile[t] = x[i];",
        "0",
        "256",
    ),
    "write after read between blocks": (
        INTER_BLOCK_RACE,
        "if (i == 0) x[?] = 1; tile[t] = x[i];",
        "256",
        "0",
    ),
    "store among atomics": (GLOBAL_RACE, "if (t) atomicAdd(x + 2, 1.f); else x[?] = 1;", "2", "i"),
    "write-write between threads": (GLOBAL_RACE, "x[?] = 1;", "i / 2", "i"),
    "in-place read of next element": (
        GLOBAL_RACE,
        "float v = x[i | 1]; ?; x[i] = v;",
        "",
        "__syncthreads()",
    ),
    "in-place read of previous element": (
        GLOBAL_RACE,
        "float v = x[i & ~1]; ?; x[i] = v;",
        "",
        "__syncthreads()",
    ),
    "global read before barrier": (
        GLOBAL_RACE,
        "x[i] = 1; ?; tile[t] = x[i ^ 1];",
        "",
        "__syncthreads()",
    ),
    "shared read before barrier": (
        SHARED_RACE,
        "tile[t] = 1; ?; x[i] = tile[t ^ 1];",
        "",
        "__syncwarp()",
    ),
    "shared write before barrier": (
        SHARED_RACE,
        "x[i] = tile[0]; ?; tile[t] = 1;",
        "",
        "__syncthreads()",
    ),
    "warp barrier across warps": (
        SHARED_RACE,
        "tile[t] = 1; __syncwarp(); x[i] = tile[t ^ ?];",
        "32",
        "16",
    ),
    "a shuffle as a barrier": (
        SHARED_RACE,
        "tile[t] = 1; ?; x[i] = tile[t ^ 1];",
        "__shfl_sync(~0u, 0, 0)",
        "__syncwarp()",
    ),
    "an early return": (DIVERGENT_BARRIER, "if (? < 256) return; __syncthreads();", "i + 1", "i"),
    "divergent shuffle": (DIVERGENT_BARRIER, "if (t < ?) __shfl_sync(~0u, 0, 0);", "16", "32"),
    "mismatched barriers": (
        "different barriers",
        "if (i < ?) __syncthreads(); else __syncthreads();",
        "128",
        "256",
    ),
    "misaligned vector load": (
        "misaligned",
        "Float4 v = *(Float4*)(x + ?); tile[t] = v.at[0];",
        "2",
        "4",
    ),
    "misaligned vector store": (
        "misaligned",
        "if (!t) *(Float4*)(tile + ?) = *(Float4*)x;",
        "2",
        "4",
    ),
    "past the end": (OUT_OF_BOUNDS, "x[i + ?] = 1;", "1", "0"),
    "before the start": (OUT_OF_BOUNDS, "tile[t] = x[i - ?];", "1", "0"),
    "across the end": (
        OUT_OF_BOUNDS,
        "struct Float2 { float a, b; } v = *(Float2*)(x + ?);",
        "511",
        "510",
    ),
    "past shared memory": (OUT_OF_BOUNDS, "float* p = tile; x[i] = p[?];", "512", "255"),
    "past a shared array": ("array's bounds", "x[i] = tile[t + ?] + other[t];", "1", "0"),
}


def run_kernel_body(body):
    """Run `body` in two blocks, on an array with one element per thread, and return the array."""
    require_compiler()
    x, library = np.zeros(512, np.float32), compile_for_host(KERNEL.replace("BODY", body))
    run_kernel(library, "kernel", 2, (ctypes.c_longlong * 1)(x.ctypes.data), [Extent.from_array(x)])
    return x


@pytest.mark.parametrize(
    ("message", "body", "incorrect", "correct"), ERROR_CASES.values(), ids=ERROR_CASES
)
def test_emulator_detects_an_injected_error(message, body, incorrect, correct):
    with pytest.raises(AssertionError, match=message):
        run_kernel_body(body.replace("?", incorrect))
    run_kernel_body(body.replace("?", correct))


def test_redundant_loads_by_excess_threads_are_not_a_race():
    x = run_kernel_body("const float v = x[min(i, 299)]; if (i < 300) x[i] = v + 1;")
    assert x.tolist() == [1] * 300 + [0] * 212


def test_shared_memory_is_poisoned_before_each_block():
    assert np.isnan(run_kernel_body("x[i] = tile[t]; tile[t] = 1;")).all()


@pytest.mark.parametrize("role", ["input", "temporary", "output"])
def test_out_of_bounds_access_in_a_compiled_step_is_detected(role, monkeypatch):
    def get_shifted_pointer(subkernel, buffer, offset=0, get_pointer=SubKernel.get_pointer):
        return get_pointer(subkernel, buffer, offset + (buffer.role == role))

    emulate_gpu(monkeypatch)
    monkeypatch.setattr(SubKernel, "get_pointer", get_shifted_pointer)
    with pytest.raises(AssertionError, match=OUT_OF_BOUNDS):
        compile_with_warmup(lambda x: x.cumsum(0).sin())(anygrad.ones(5))
