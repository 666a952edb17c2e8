"""An eager `step()` runs as multi-tensor kernels, with identical results."""

import copy
import gc
import math
import os
import pickle
import weakref

import numpy as np
import pytest
from support import to_numpy

import anygrad
from anygrad import nn, optim
from anygrad.backend.config import settings
from anygrad.core.errors import ShapeError
from anygrad.optim import update_tracing
from anygrad_numpy.codegen import jit

pytestmark = pytest.mark.backends("numpy")

CONFIGS = [
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "l1": 0.01, "maximize": True}),
    ("SGD", {"momentum": 0.5, "dampening": 0.1}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1, "l1": 0.01}),
    ("AdamW", {}),
    ("Adamax", {}),
    ("Adagrad", {"lr_decay": 0.1}),
    ("Adadelta", {}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
]


def count_fused_parameters(optimizer):
    """Return how many parameters the last step updated with a kernel."""
    plan = optimizer._fused_update._plan
    return 0 if plan is None else len(plan._fused_parameters)


def train_model(name, options, dtype=anygrad.float32):
    """Train for 40 steps, mutating parameters, gradients and options between them."""
    anygrad.manual_seed(0)
    model = nn.Sequential(nn.Linear(600, 7), nn.Tanh(), nn.Linear(7, 3)).to(dtype)
    optimizer, results = getattr(optim, name)(model.parameters(), lr=0.01, **options), []
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    compiled_step_count = 0
    for step in range(40):
        optimizer.zero_grad(set_to_none=step < 30)
        model(anygrad.randn(5, 600, dtype=dtype)).square().mean().backward()
        if step == 8:
            saved = optimizer.state_dict()
        elif step == 12:
            model[2].bias.grad = None
        elif step == 16:
            optimizer.load_state_dict(saved)
        elif step == 20:
            model[0].bias.requires_grad_(False)
        elif step == 24:
            model[2].weight.data = model[2].weight.data * 0.5
        elif step == 28:
            optimizer.param_groups = [copy.copy(optimizer.param_groups[0])]
            optimizer.param_groups[0]["weight_decay"] = 0.3
        elif step == 38:
            model[2].bias.grad[:2] = anygrad.tensor([np.inf, 1e-42])
        optimizer.step()
        scheduler.step()
        results += map(to_numpy, model.parameters())
        compiled_step_count += count_fused_parameters(optimizer) > 0
    return results, compiled_step_count


@pytest.mark.backends("numpy", "cupy")
@pytest.mark.parametrize("dtype", [anygrad.float32, anygrad.float64])
@pytest.mark.parametrize(("name", "options"), CONFIGS)
def test_compiled_update_is_bitwise_identical_to_eager(name, options, dtype, monkeypatch):
    if anygrad.ones(1).is_cuda and os.environ.get("ANYGRAD_CUDA_EXPERIMENTAL") != "1":
        pytest.skip("this backend fuses no eager update")
    actual, compiled_step_count = train_model(name, options, dtype)
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    expected, eager_hit_count = train_model(name, options, dtype)
    assert compiled_step_count > 5 and eager_hit_count == 0
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)


@pytest.mark.parametrize("options", [{"max_norm": 0.1}, {"group_lasso": 0.1, "group_lasso_dim": 0}])
def test_update_with_a_reduction_is_not_compiled(options):
    assert train_model("SGD", options)[1] == 0


def make_parameter(array):
    parameter = nn.Parameter(anygrad.zeros(array.shape))
    parameter.data = anygrad.from_numpy(array)
    return parameter


@pytest.mark.parametrize("thread_count", [1, 3])
def test_kernel_handles_odd_sizes_and_layouts_within_bounds(monkeypatch, thread_count):
    monkeypatch.setattr(settings, "thread_count", thread_count)

    def train_parameters():
        rng = np.random.default_rng(0)
        memory, parameters, start = rng.standard_normal(300_000, np.float32), [], 1
        for shape in [(), (0, 3), (7,), (9, 1), (33, 31, 5, 3), (523, 501)]:
            array = memory[start : start + math.prod(shape)].reshape(shape)
            parameters.append(make_parameter(array.T))
            start += array.size + 3  # The gaps are guard zones.
        optimizer = optim.AdamW(parameters, lr=0.1)
        for step in range(4):
            for x in parameters:
                grad = np.asarray(rng.standard_normal(x.shape, np.float32), order="CF"[step % 2])
                x.grad = anygrad.from_numpy(grad) if step < 3 else anygrad.ones(()).expand(x.shape)
            optimizer.step()
        return memory, count_fused_parameters(optimizer)

    actual, fused_count = train_parameters()
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    np.testing.assert_array_equal(actual, train_parameters()[0])
    assert fused_count == 6


def test_parameters_with_overlapping_memory_are_updated_in_order():
    memory = np.zeros(40, np.float32)
    parameters = [make_parameter(memory[:30]), make_parameter(memory[10:])]
    optimizer = optim.SGD(parameters, lr=1.0)
    for x in parameters:
        x.grad = anygrad.ones(30)
    for _ in range(4):
        optimizer.step()
    assert memory.tolist() == [-4] * 10 + [-8] * 20 + [-4] * 10
    assert count_fused_parameters(optimizer) == 0


def test_tied_parameters_in_different_groups_are_updated_in_order():
    first, second, other = (nn.Parameter(anygrad.ones(1, 1)) for _ in range(3))
    second.data = first.data
    groups = [{"params": [first], "max_norm": 1.0}, {"params": [second, other]}]
    optimizer = optim.SGD(groups, lr=1.0)
    for x in (first, second, other):
        x.grad = -anygrad.ones(1, 1)
    for _ in range(4):
        optimizer.step()
    assert first.item() == 2 and count_fused_parameters(optimizer) == 1


def test_changing_set_of_gradients_compiles_one_kernel(monkeypatch):
    parameters = [nn.Parameter(anygrad.zeros(2**18 + index)) for index in range(3)]
    optimizer = optim.SGD(parameters, lr=1.0)
    for updated in parameters:
        optimizer.zero_grad()
        updated.grad = anygrad.ones_like(updated)
        optimizer.step()
        assert count_fused_parameters(optimizer) == 1
        monkeypatch.setattr(jit, "compile_module", None)
    assert anygrad.cat(parameters).unique().tolist() == [-1]


def test_changing_set_of_small_gradients_builds_no_plan():
    parameters = [nn.Parameter(anygrad.zeros(1)) for _ in range(2)]
    optimizer = optim.SGD(parameters)
    for updated in parameters * 3:
        optimizer.zero_grad()
        updated.grad = anygrad.ones(1)
        optimizer.step()
        assert count_fused_parameters(optimizer) == 0


def test_kernel_follows_the_thread_count(monkeypatch):
    weight = nn.Parameter(anygrad.zeros(2**18))
    optimizer, weight.grad = optim.SGD([weight]), anygrad.ones(2**18)
    for thread_count in (1, 3):
        monkeypatch.setattr(settings, "thread_count", thread_count)
        optimizer.step()
        (bucket,) = optimizer._fused_update._plan._buckets
        assert bucket.kernel._commands.is_parallel == (thread_count > 1)


def test_half_parameter_and_tensor_option_run_beside_a_kernel():
    half, full, other = (nn.Parameter(anygrad.ones(3)) for _ in range(3))
    half.data, lr = half.data.half(), anygrad.tensor(0.5)
    optimizer = optim.SGD([{"params": [half, full]}, {"params": [other], "lr": lr}], lr=2.0**-13)
    for x in (half, full, other):
        x.grad = anygrad.ones_like(x)
    for _ in range(8):
        optimizer.step()
        lr *= 0.5
    assert half.tolist() == full.tolist() == [1 - 2.0**-10] * 3
    assert other.tolist() == [2.0**-8] * 3 and count_fused_parameters(optimizer) == 1


def test_step_invalidates_a_saved_parameter():
    optimizer, weight = make_warmed_up_optimizer()
    loss = weight.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_step_rejects_a_grad_whose_shape_was_replaced():
    optimizer, weight = make_warmed_up_optimizer()
    weight.grad.data = anygrad.ones(2)
    with pytest.raises(ShapeError):
        optimizer.step()


def test_eager_and_compiled_steps_share_the_step_count():
    weight = nn.Parameter(anygrad.ones(3))
    optimizer, weight.grad = optim.Adam([weight], lr=0.5), anygrad.ones(3)
    compiled_step = anygrad.compile(optimizer.step, fullgraph=True)
    for step in ([compiled_step] * 4 + [optimizer.step] * 4) * 3:
        step()
    assert optimizer.state[weight]["step"] == 24 and count_fused_parameters(optimizer) == 1
    assert weight.tolist() == pytest.approx([-11] * 3)


def make_warmed_up_optimizer():
    weight = nn.Parameter(anygrad.ones(3))
    optimizer, weight.grad = optim.SGD([weight], lr=1.0), anygrad.ones(3)
    for _ in range(6):
        optimizer.step()
    return optimizer, weight


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copied_optimizer_updates_only_copied_parameters(duplicate):
    optimizer, weight = make_warmed_up_optimizer()
    copied_optimizer, copied_weight = duplicate((optimizer, weight))
    copied_weight.grad = anygrad.ones(3)
    copied_optimizer.step()
    assert (weight.tolist(), copied_weight.tolist()) == ([-5] * 3, [-6] * 3)


def test_unreferenced_optimizer_frees_parameters_without_gc():
    gc.disable()
    try:
        storage = weakref.ref(make_warmed_up_optimizer()[1]._storage)
        assert storage() is None
    finally:
        gc.enable()


def test_compiled_step_rejects_an_invalid_option():
    optimizer, weight = make_warmed_up_optimizer()
    optimizer.param_groups[0]["nesterov"] = True
    with pytest.raises(ValueError, match="nesterov"):
        optimizer.step()
    assert weight.tolist() == [-5] * 3


def test_step_is_correct_after_grad_stops_aliasing_the_parameter():
    weight = nn.Parameter(anygrad.ones(1))
    optimizer = optim.SGD([weight], lr=0.5)
    for _ in range(6):
        weight.grad = weight.detach()
        optimizer.step()
    weight.grad = anygrad.ones(1)
    optimizer.step()
    assert (weight.item(), weight.grad.item()) == (0.5**6 - 0.5, 1)


@pytest.mark.parametrize("step_count", [1, 6])
def test_compile_cache_releases_replaced_storages(step_count):
    (optimizer, weight), storages = make_warmed_up_optimizer(), []
    for _ in range(8):
        storages.append(weakref.ref(weight._storage))
        weight.data = weight.data.clone()
        for _ in range(step_count):
            optimizer.step()
    assert [storage() for storage in storages] == [None] * 8


def test_one_kernel_serves_every_optimizer_size_and_learning_rate(monkeypatch):
    def train_parameters(count):
        parameters = [nn.Parameter(anygrad.ones(size + 1)) for size in range(count)]
        optimizer = optim.Adam(parameters, l1=0.01)
        for x in parameters:
            x.grad = anygrad.ones_like(x)
        for step in range(5):
            optimizer.param_groups[0]["lr"] = 1 / (count + step)
            optimizer.step()
        assert count_fused_parameters(optimizer) == count
        return optimizer  # It keeps the machine code alive.

    optimizers = [train_parameters(1)]
    monkeypatch.setattr(jit, "compile_module", None)
    monkeypatch.setattr(update_tracing, "_trace_update", None)
    optimizers += map(train_parameters, [2] * 40 + [100])


@pytest.mark.filterwarnings("ignore:The profile module is deprecated")
def test_step_compiles_under_the_pure_python_profiler():
    import profile  # Python 3.15 warns on import.

    optimizer, weight = profile.Profile().runcall(make_warmed_up_optimizer)
    assert count_fused_parameters(optimizer) and weight.tolist() == [-5] * 3
