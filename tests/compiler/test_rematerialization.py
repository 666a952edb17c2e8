"""Rematerialization of activations in the backward pass of a compiled step."""

import numpy as np
import pytest
from gpu.emulated_cudnn import emulate_cudnn
from gpu.emulated_gpu import emulate_gpu, make_launch_plan
from support import to_numpy

import anygrad
from anygrad import nn
from anygrad.compiler.config import config
from anygrad.compiler.passes import rematerialization
from anygrad.compiler.tracing.function_tracing import trace_function
from anygrad_cupy.codegen.target import GpuTarget


@pytest.fixture
def force_rematerialization(monkeypatch):
    monkeypatch.setattr(config, "min_remat_numel", 256)
    monkeypatch.setattr(config, "min_saved_bytes_for_remat", 0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.MultiheadAttention(8, 2, dropout=0.25, batch_first=True)

    def forward(self, x):
        return x + self.heads(x, x, x, key_padding_mask=x[..., 0] > 1, need_weights=False)[0]


class CustomActivation(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + (0.8 * (x + 0.04 * x**3)).tanh())


BLOCKS = {
    "attention": (lambda: [nn.LayerNorm(8), Attention()], (2, 48, 8)),
    "dense": (lambda: [nn.RMSNorm(32), nn.Linear(32, 32), nn.GELU(), nn.Dropout(0.25)], (40, 32)),
    "custom activation": (lambda: [nn.Linear(32, 32), CustomActivation()], (40, 32)),
    "convolution": (
        lambda: [nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()],
        (3, 4, 9, 9),
    ),
    "grouped convolution": (lambda: [nn.Conv2d(4, 4, 3, padding=1, groups=2)], (3, 4, 9, 9)),
}


def make_gradient_function(name, depth, batch_multiplier=1):
    make_layers, (row_count, *shape) = BLOCKS[name]
    model = nn.Sequential(*(layer for _ in range(depth) for layer in make_layers()))
    return (
        lambda x: anygrad.autograd.grad(model(x).sin().mean(), [x, *model.parameters()]),
        anygrad.randn(row_count * batch_multiplier, *shape, requires_grad=True),
    )


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("emulates_gpu", [False, True], ids=["native", "emulated GPU"])
@pytest.mark.usefixtures("force_rematerialization")
def test_rematerialization_preserves_gradients(name, emulates_gpu, backend, monkeypatch):
    if emulates_gpu:
        if backend != "numpy":
            pytest.skip("the emulator replaces the numpy backend's code generator")
        emulate_gpu(monkeypatch)
    compute_gradients, x = make_gradient_function(name, 2)
    results = []
    for step in (anygrad.compile(compute_gradients, fullgraph=True), compute_gradients):
        anygrad.manual_seed(1)
        results.append([step(x) for _ in range(4)][-1])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), rtol=1e-4, atol=1e-6)


@pytest.mark.backends("numpy")
@pytest.mark.parametrize(
    ("name", "max_ratio"),
    [("attention", 0.7), ("dense", 0.7), ("grouped convolution", 0.7), ("convolution", 1)],
)
@pytest.mark.usefixtures("force_rematerialization")
def test_rematerialization_shrinks_the_arena_of_a_deep_model(name, max_ratio, monkeypatch):
    emulate_cudnn(monkeypatch)  # The CPU's extern calls must not enter a GPU plan.
    # Lower the matmuls as those of a large model are lowered.
    monkeypatch.setattr(GpuTarget, "min_cublas_mac_count", 0)
    monkeypatch.setattr(GpuTarget, "min_cublas_float32_mac_count", 0)
    compute_gradients, x = make_gradient_function(name, 6, batch_multiplier=16)
    graph = trace_function(compute_gradients, [x])
    remat_size = make_launch_plan(graph).arena.size
    monkeypatch.setattr(config, "min_remat_numel", 2**30)
    baseline_size = make_launch_plan(graph).arena.size
    assert remat_size < max_ratio * baseline_size


@pytest.mark.backends("numpy")
@pytest.mark.parametrize(("reduction", "extra_matmul_count"), [("logsumexp", 1), ("amax", 0)])
@pytest.mark.usefixtures("force_rematerialization")
def test_matmul_is_not_rematerialized_if_a_gradient_needs_its_exact_value(
    reduction, extra_matmul_count
):
    graph = trace_function(
        lambda x: anygrad.autograd.grad(getattr(x @ x.mT, reduction)(-1).sum(), x),
        [anygrad.randn(2, 32, 2, requires_grad=True)],
    )
    before, after = (
        sum(node.op == "matmul" for node in version.nodes)
        for version in (graph, rematerialization.rematerialize_activations(graph).graph)
    )
    assert after - before == extra_matmul_count
