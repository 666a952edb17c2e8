"""Arena allocation of a compiled step's temporaries, and its effect on the last gradients."""

import itertools

import numpy as np
import pytest
from support import to_numpy

import anygrad
from anygrad import nn
from anygrad.backend import dtypes
from anygrad.compiler.config import config
from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.schedule import FallbackCall, View
from anygrad.compiler.scheduling.memory_planning import ALIGNMENT, Arena
from anygrad.nn import functional as F
from anygrad_numpy.codegen import compiled_plan, executable


def make_schedule_node(written, *read):
    views = [View(buffer, 0, (), ()) for buffer in (written, *read)]
    return FallbackCall("any", tuple(views[1:]), {}, views[0])


@pytest.mark.backends("numpy")
@pytest.mark.parametrize(("max_group_size", "max_overhead"), [(120, 1.1), (50, 2)])
def test_buffers_with_overlapping_live_ranges_are_disjoint(
    max_group_size, max_overhead, monkeypatch
):
    monkeypatch.setattr(config, "max_packing_group_size", max_group_size)
    rng = np.random.default_rng(0)
    buffers = [Buffer(dtypes.uint8, int(size)) for size in rng.integers(1, 5000, 120)]
    ends = np.minimum(np.arange(120) + rng.geometric(0.1, 120), 119)
    levels = [
        [make_schedule_node(buffer, *(buffers[i] for i in range(level) if ends[i] == level))]
        for level, buffer in enumerate(buffers)
    ]
    arena = Arena(levels, [])
    for (i, a), (j, b) in itertools.combinations(enumerate(buffers), 2):
        start, other = arena.offsets[a], arena.offsets[b]
        assert ends[i] < j or start + a.size <= other or other + b.size <= start
    live_bytes = (
        sum(b.size + ALIGNMENT for i, b in enumerate(buffers) if i <= t <= ends[i])
        for t in range(120)
    )
    assert arena.size < max_overhead * max(live_bytes)


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("may_stop_early", [False, True])
def test_gradient_memory_is_reused_before_its_first_write(may_stop_early):
    constant, early, intermediate, gradient = (Buffer(dtypes.uint8, 1000) for _ in range(4))
    levels = [
        [make_schedule_node(early)],
        [make_schedule_node(intermediate, early)],
        [make_schedule_node(gradient, intermediate, constant)],
    ]
    offsets = Arena(levels, [constant, gradient], may_stop_early).offsets
    assert (offsets[gradient] != offsets[early]) is may_stop_early
    assert list(offsets.values()).count(offsets[constant]) == 1


@pytest.mark.backends("numpy", "strict")
@pytest.mark.parametrize("labels_depend_on_the_model", [False, True])
def test_invalid_label_preserves_the_last_gradients(labels_depend_on_the_model):
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))

    def step(x, y):
        logits = model(x)
        loss = F.cross_entropy(
            logits, y + logits.isnan().sum(1) if labels_depend_on_the_model else y
        )
        model.zero_grad()
        loss.backward()

    x, y = anygrad.randn(16, 16), anygrad.arange(16)
    step(x, y)
    expected_grads = [to_numpy(p.grad) for p in model.parameters()]
    compiled_step = anygrad.compile(step, fullgraph=True)
    for _ in range(4):
        compiled_step(x, y)
    with pytest.raises(IndexError):
        compiled_step(x * 2, y + 1)
    for parameter, expected in zip(model.parameters(), expected_grads, strict=True):
        np.testing.assert_allclose(to_numpy(parameter.grad), expected, atol=1e-6)


@pytest.mark.backends("numpy")
def test_interrupted_call_clears_clobbered_gradients(monkeypatch):
    # The sort then stands for a collective op, which splits the step but is not expected to fail.
    monkeypatch.setattr(compiled_plan, "FallbackCall", None)
    monkeypatch.setattr(compiled_plan, "_MAX_CACHED_GRAPH_NODES", 0)
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)), anygrad.randn(16, 16)

    @anygrad.compile(fullgraph=True)
    def step():
        model.zero_grad()
        model(x.sort().values).square().sum().backward()

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    step()
    expected = to_numpy(model[0].weight.grad)
    for _ in range(3):
        step()
    with monkeypatch.context() as patches:
        patches.setattr(executable.NativeExecutable, "_make_view", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            step()
    assert all(parameter.grad is None for parameter in model.parameters())
    step()
    np.testing.assert_allclose(to_numpy(model[0].weight.grad), expected, rtol=1e-5, atol=1e-5)
