"""CPU-specific properties of generated code: precision, memory bounds, threads and targets."""

import math
import multiprocessing
import threading

import llvmlite.binding as llvm
import numpy as np
import pytest
from support import compile_with_warmup, to_numpy

import anygrad
from anygrad import nn
from anygrad.nn import functional as F
from anygrad_numpy.codegen import command_list, compiled_plan, executable, jit

pytestmark = pytest.mark.backends("numpy")


def test_long_float32_sum_is_accurate():
    x = anygrad.full((3_000_001, 3), 0.1)
    for total in compile_with_warmup(lambda x: [x.sum(0), x.sum() / 3])(x):
        np.testing.assert_allclose(to_numpy(total), 300_000.1, rtol=1e-5)


def train_model(seed, step_count=8, width=203, row_count=67):
    rng = np.random.default_rng(seed)
    model = nn.Sequential(nn.Linear(531, width), nn.GELU(), nn.Linear(width, 7))
    for parameter in model.parameters():
        parameter.assign(rng.normal(0, 0.05, parameter.shape))
    optimizer = anygrad.optim.Adam(model.parameters())

    @anygrad.compile(fullgraph=True)
    def train_step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    for step_index in range(step_count):
        x = rng.random((row_count, 531)) * (
            rng.random((row_count, 531)) < (0.02, 1)[step_index % 2]
        )
        train_step(anygrad.Tensor(x), anygrad.tensor(rng.integers(7, size=row_count)))
    return to_numpy(model[0].weight)


def test_kernels_have_no_out_of_bounds_writes_or_uninitialized_reads(monkeypatch):
    expected, arenas = train_model(0), []

    def allocate_poisoned_arena(size):
        arenas.append(np.full(size + 8192, 0xFF, np.uint8))  # All bits set is a NaN.
        return arenas[-1][4096:-4096]

    monkeypatch.setattr(executable, "allocate_arena", allocate_poisoned_arena)
    np.testing.assert_array_equal(train_model(0), expected)
    assert len(arenas) == 2
    assert all((arena[:4096] == 0xFF).all() and (arena[-4096:] == 0xFF).all() for arena in arenas)


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (67, 131)])
def test_inplace_update_writes_only_inside_its_view(shape):
    base = anygrad.full((shape[0] + 2, shape[1] + 40), math.nan)
    view = base[1:-1, 20:-20].zero_()
    compile_with_warmup(lambda x: x.add_(x.sum(0) * 0 + (x @ x.T).sum() * 0 + 1))(view)
    assert (view == 5).all()
    assert base.isfinite().sum() == view.numel()


def test_concurrent_training_matches_sequential_training():
    results = {}
    threads = [
        threading.Thread(target=lambda s=s: results.update({s: train_model(s, 30)})) for s in (1, 2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in (1, 2):
        np.testing.assert_array_equal(results[seed], train_model(seed, 30))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_training_in_a_forked_child_matches_the_parent():
    expected = train_model(3)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(train_model(3), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "cpu",
    [
        jit.CpuInfo("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 16, 32),
        jit.CpuInfo("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma", 32, 16),
    ],
    ids=["Arm", "AVX2"],
)
def test_kernels_cross_compile_with_fma_instructions(cpu, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(cpu.triple)
    target_machine = target.create_target_machine(cpu.name, cpu.features)
    assembly, compile_module = [], jit.compile_module
    patched_cpu = jit.get_host_cpu()._replace(
        vector_bytes=cpu.vector_bytes, register_count=cpu.register_count
    )

    def compile_for_host_and_target(text, host, **options):
        if "@kernel0" in text:
            assembly.append(target_machine.emit_assembly(llvm.parse_assembly(text)))
        return compile_module(text, host, **options)

    monkeypatch.setattr(jit, "get_host_cpu", lambda: patched_cpu)
    monkeypatch.setattr(command_list, "_live_kernels", {})
    monkeypatch.setattr(compiled_plan, "_MAX_CACHED_GRAPH_NODES", 0)
    monkeypatch.setattr(jit, "compile_module", compile_for_host_and_target)
    train_model(0, step_count=5)
    assert any(("fmla" if cpu.vector_bytes == 16 else "vfmadd") in text for text in assembly)
