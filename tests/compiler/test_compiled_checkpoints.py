"""`checkpoint` in a compiled step: the size of the arena, and the gradients."""

import numpy as np
import pytest
from gpu.emulated_cudnn import emulate_cudnn
from gpu.emulated_gpu import make_launch_plan
from support import to_numpy, verify_compiled_graphs

import anygrad
from anygrad import nn
from anygrad.compiler.tracing.function_tracing import trace_function
from anygrad.utils.checkpoint import checkpoint
from anygrad_cupy.codegen import dependency_levels
from anygrad_numpy.codegen.compiled_plan import CompiledPlan


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def make_dense_block():
    return Residual(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))


def make_convolution_block():
    return Residual(
        nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.25),
        nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(),
    )  # fmt: skip


def make_transformer_block():
    return nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)


BLOCKS = {
    "dense": (make_dense_block, (1024, 16)),
    "convolution": (make_convolution_block, (8, 8, 16, 16)),
    "transformer": (make_transformer_block, (16, 32, 16)),
}


def call_directly(block, x):
    return block(x)


def make_step(name, depth, call_block, returns_grads):
    anygrad.manual_seed(0)
    make_block, shape = BLOCKS[name]
    model = nn.ModuleList(make_block() for _ in range(depth))
    optimizer = anygrad.optim.SGD(model.parameters(), lr=0.1)

    def run_step(x):
        for block in model:
            x = call_block(block, x)
        loss = x.sin().mean()
        if returns_grads:
            return anygrad.autograd.grad(loss, list(model.parameters()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run_step, anygrad.randn(shape), model


@pytest.mark.backends("numpy")
@pytest.mark.parametrize(
    ("name", "target", "returns_grads"),
    [
        *((name, "cpu", False) for name in BLOCKS),
        ("dense", "cpu", True),
        ("dense", "gpu", False),
    ],
)
def test_sixteen_checkpointed_blocks_halve_the_arena(name, target, returns_grads, monkeypatch):
    if target == "gpu":
        emulate_cudnn(monkeypatch)
        # Schedule the activations as those of a large model are scheduled.
        monkeypatch.setattr(dependency_levels, "_MAX_SMALL_BUFFER_SIZE", 2**12)

    def measure_arena(call_block):
        run_step, x, _ = make_step(name, 16, call_block, returns_grads)
        graph = trace_function(run_step, [x])
        plan = make_launch_plan(graph) if target == "gpu" else CompiledPlan(graph, ())
        return plan.arena.size

    assert measure_arena(checkpoint) <= 0.5 * measure_arena(call_directly)


def call_with_nested_checkpoints(block, x):
    return checkpoint(lambda x: checkpoint(block, x.tanh()).tanh(), x)


@pytest.mark.parametrize(
    ("name", "call_block"),
    [*((name, checkpoint) for name in BLOCKS), ("dense", call_with_nested_checkpoints)],
)
def test_compiled_checkpoints_train_as_eager_ones(name, call_block, monkeypatch):
    verify_compiled_graphs(monkeypatch)
    results = []
    for wrap in (anygrad.compile(fullgraph=True), lambda function: function):
        run_step, x, model = make_step(name, 2, call_block, returns_grads=False)
        run_step = wrap(run_step)
        results.append([*(run_step(x[:3]) for _ in range(5)), *model.state_dict().values()])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), rtol=1e-4, atol=1e-5)
