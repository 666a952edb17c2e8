"""Every kernel of every benchmark workload compiles with NVRTC, which requires no driver."""

import dataclasses
import itertools
from pathlib import Path

import pytest
from gpu import emulated_cudnn
from gpu.emulated_gpu import make_launch_plan
from gpu.nvrtc import assert_compiles
from support import compile_with_warmup

import anygrad
from anygrad.compiler.ir.schedule import ExternCall
from anygrad.compiler.passes.zero_skipping import find_sparse_candidates
from anygrad.ops import autocast_policy
from anygrad.optim.update_tracing import get_update_trace
from anygrad_cupy.codegen.launch_plan import KernelLaunch
from anygrad_cupy.codegen.preamble import NVRTC_OPTIONS, PREAMBLE
from anygrad_cupy.codegen.subkernel import C_TYPES
from anygrad_numpy import NumpyBackend
from bench.anygrad_adapter import AnygradAdapter
from bench.workloads import WORKLOADS

pytestmark = pytest.mark.backends("numpy")

# Tracing runs a step on the CPU. These smaller sizes produce the same kinds of kernel.
REDUCED_SIZES = {
    "resnet18": {"widths": (3, 64, 64, 128, 10), "batch_size": 16},
    "resnet18-fp32": {"widths": (3, 64, 64, 10), "batch_size": 40},
    "mobilenet": {"widths": (3, 32, 64, 128, 10), "batch_size": 64},
    "gpt-10m": {"blocks": 1, "batch_size": 8},
    "gpt2": {"widths": (1024, 256, 1024), "heads": 4, "blocks": 1, "batch_size": 1},
    "lstm-lm": {"widths": (1000, 650, 1000), "tokens": 5},
}


def build_launch_plans(name, monkeypatch):
    graphs = []
    monkeypatch.setattr(NumpyBackend, "compile", lambda _, graph: graphs.append(graph))
    workload = WORKLOADS[name]
    if not workload.runs_on_cpu:
        workload = dataclasses.replace(workload, **REDUCED_SIZES[name])
        monkeypatch.setenv("ANYGRAD_CUDA_EXPERIMENTAL", "1")
        monkeypatch.setattr(autocast_policy, "FLOAT32_AUTOCAST_DEVICES", {"cpu"})
    emulated_cudnn.emulate_cudnn(monkeypatch)
    training = AnygradAdapter("numpy").prepare_training("compiled", workload)
    batch = next(iter(training.batches(0)))
    while not graphs:
        training.step(*batch)
    sparse_input_sets = {(), tuple(find_sparse_candidates(graphs[0]))}
    return [
        make_launch_plan(graphs[0], sparse_inputs)
        for sparse_inputs in sorted(sparse_input_sets, key=len)
    ]


@pytest.mark.parametrize("name", [name for name in WORKLOADS if not name.endswith("-cpu")])
def test_workload_kernels_compile(name, monkeypatch):
    for plan in build_launch_plans(name, monkeypatch):
        assert_compiles("\n".join([PREAMBLE, *plan.sources.values()]), NVRTC_OPTIONS)
        if WORKLOADS[name].uses_bfloat16:
            assert_no_im2col_or_score_buffer(plan, WORKLOADS[name].tokens)


def assert_no_im2col_or_score_buffer(plan, token_count):
    """Assert that no buffer exceeds cuDNN's largest operand, or the widest activation."""
    calls = [launch for launch in plan.launches if isinstance(launch, ExternCall)]
    largest_operand = max(buffer.size for call in calls for buffer in call.reads)
    assert max(buffer.size for buffer in plan.arena.offsets) <= largest_operand * (
        4 if token_count else 1
    )


def test_csr_to_csc_kernels_compile(monkeypatch):
    graphs, rows, weight = [], anygrad.eye(40).to_sparse(), anygrad.ones(40, 3, requires_grad=True)
    monkeypatch.setattr(NumpyBackend, "compile", lambda _, graph: graphs.append(graph))
    compile_with_warmup(lambda rows: anygrad.autograd.grad((rows @ weight).sin().sum(), weight))(
        rows
    )
    plan = make_launch_plan(graphs[0])
    assert "  CSR to CSC: scatter non-zeros" in plan.descriptions
    assert_compiles("\n".join([PREAMBLE, *plan.sources.values()]), NVRTC_OPTIONS)


@pytest.mark.parametrize("c_type", ["float16", "bfloat16", "float", "double"])
def test_eager_kernels_compile(c_type):
    """Compile each body with CuPy's headers, in declarations like those that CuPy generates."""
    cupy = pytest.importorskip("cupy")
    from cuda.pathfinder import find_nvidia_header_directory

    from anygrad_cupy import eager_kernels

    if (toolkit := find_nvidia_header_directory("cudart")) is None:
        pytest.skip("CuPy's headers need those of the CUDA runtime")
    cupy_include = Path(cupy.__file__).parent / "_core" / "include"
    include_directories = [cupy_include, *(cupy_include / "cupy" / "_cccl").iterdir(), toolkit]
    headers = ["complex.cuh", "carray.cuh", "atomics.cuh", "float16.cuh", "bfloat16.cuh"]
    lines = [
        f"#include <cupy/{name}>" for name in headers if (cupy_include / "cupy" / name).exists()
    ]
    types = {"bool": "bool", "int64": "long long", "uint64": "unsigned long long"}
    preambles = {}
    for name, kernel in vars(eager_kernels).items():
        requires_full_precision = name in ("uniform", "segment_sum")
        if not isinstance(kernel, cupy.ElementwiseKernel) or (
            requires_full_precision and "16" in c_type
        ):
            continue
        parameters = [
            f"const {types[p.dtype.name] if p.dtype else 'T'}{'*' * p.raw} {p.name}"
            for p in kernel.in_params
        ]
        preambles.setdefault(kernel.preamble, []).append(
            f"__global__ void {kernel.name}({', '.join(parameters)}, T* out, long long i)"
            f"{{ T& y = *out; {kernel.operation}; }}"
        )
    lines += [f"typedef {c_type} T;", *preambles, *itertools.chain(*preambles.values())]
    assert_compiles(
        "\n".join(lines),
        ["--std=c++17", *(f"-I{directory}" for directory in include_directories)],
        ["sm_90"],
    )


@pytest.mark.parametrize("dtype", [anygrad.float32, anygrad.float64])
def test_optimizer_update_kernel_compiles(dtype):
    pytest.importorskip("cupy")
    from anygrad_cupy.update_kernel import get_elementwise_kernel

    weight = anygrad.ones(3, dtype=dtype, requires_grad=True)
    optimizer = anygrad.optim.Adam([weight], amsgrad=True, l1=0.1, weight_decay=0.1)
    weight.grad = anygrad.ones_like(weight)
    optimizer.step()
    group, state = optimizer.param_groups[0], optimizer.state[weight]
    kernel = get_elementwise_kernel(get_update_trace(type(optimizer), dtype, group, state).program)
    parameters = [f"const {C_TYPES[p.dtype.name]} {p.name}" for p in kernel.in_params]
    parameters += [f"{C_TYPES[p.dtype.name]}& {p.name}" for p in kernel.out_params]
    source = f"__global__ void update({', '.join(parameters)}) {{ {kernel.operation} }}"
    assert_compiles(source, NVRTC_OPTIONS)


@pytest.mark.parametrize(
    ("name", "max_launch_count"),
    [("ridge", 1), ("tabular", 2), ("mlp", 3), ("cnn", 13), ("gpt", 62), ("lstm", 15)],
)
def test_small_workloads_stay_within_their_launch_counts(name, max_launch_count, monkeypatch):
    plan, *_ = build_launch_plans(name, monkeypatch)
    assert len(plan.launches) <= max_launch_count
    assert all(isinstance(launch, KernelLaunch) for launch in plan.launches)
