"""Optimizer state, master weights and averages for float16 and bfloat16 parameters."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import eager_and_compiled

import anygrad
from anygrad import bfloat16, float16, float32, nn, optim
from anygrad.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

pytestmark = pytest.mark.backends("numpy", "cupy")
parametrize_half_dtypes = pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)


@pytest.fixture(params=["eager", "compiled"])
def wrap_step(request):
    if request.param == "eager":
        return lambda step: step
    return lambda step: anygrad.compile(step, fullgraph=True)


class CustomMomentum(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.scales = dict.fromkeys(self.param_groups[0]["params"], 0.5)

    def update(self, parameter, grad, group):
        state = self.state[parameter]
        if not state:
            state["velocity"] = anygrad.zeros_like(parameter)
        state["velocity"].mul_(0.999).add_(grad, alpha=0.01)
        parameter -= group["lr"] * self.scales[parameter] * state["velocity"]


OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, 1e-3, weight_decay=0.1),
    "momentum": lambda p: optim.SGD(p, 1e-4, momentum=0.99, nesterov=True),
    "penalties": lambda p: optim.SGD(p, 1e-3, l1=0.1, group_lasso=0.1, max_norm=1.2),
    "Adam": lambda p: optim.Adam(p, 1e-4, amsgrad=True),
    "AdamW": lambda p: optim.AdamW(p, 1e-4, weight_decay=1.0),
    "Adamax": lambda p: optim.Adamax(p, 1e-4),
    "Adagrad": lambda p: optim.Adagrad(p, 1e-3),
    "Adadelta": lambda p: optim.Adadelta(p, 0.1, l1=0.01),
    "RMSprop": lambda p: optim.RMSprop(p, 1e-4, centered=True, momentum=0.5),
    "subclass": lambda p: CustomMomentum(p, 1e-2),
}


def make_parameter(values, grad, dtype):
    parameter = nn.Parameter(anygrad.tensor(values).to(dtype))
    parameter.grad = anygrad.tensor(grad).to(dtype)
    return parameter


def make_matrix(dtype):
    """Return a parameter whose values and gradient are exact in both 16-bit dtypes."""
    return make_parameter([[1.0, -1.0], [0.5, 0.25]], [[0.0, 2.0**-14], [0.25, -0.5]], dtype)


def run_steps(step, count):
    for _ in range(count):
        step()


def save_and_load(state):
    file = io.BytesIO()
    anygrad.save(state, file)
    return anygrad.load(io.BytesIO(file.getvalue()))


def test_adam_does_not_underflow_on_small_float16_gradients(wrap_step):
    weight = make_parameter([1.0, 1.0], [0, 1e-4], float16)
    step = wrap_step(optim.Adam([weight], lr=0.01).step)
    for count in range(1, 7):
        step()
        assert weight.tolist() == np.float16([1, 1 - 0.01 * count]).tolist()


def test_adam_accumulates_updates_below_bfloat16_resolution(wrap_step):
    weight = make_parameter([1.0], [1.0], bfloat16)
    run_steps(wrap_step(optim.Adam([weight], lr=0.001).step), 200)
    assert weight.item() == anygrad.tensor(0.8).bfloat16().item()


def test_adam_second_moment_decays_in_bfloat16(wrap_step):
    weight = make_parameter([1.0], [1.0], bfloat16)
    optimizer = optim.Adam([weight])
    optimizer.step()
    initial = optimizer.state[weight]["exp_avg_sq"].item()
    weight.grad.zero_()
    run_steps(wrap_step(optimizer.step), 999)
    assert optimizer.state[weight]["exp_avg_sq"].item() / initial == pytest.approx(0.368, abs=1e-3)


@parametrize_half_dtypes
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_equals_float32_training_rounded(name, dtype, wrap_step):
    weight, reference = make_matrix(dtype), make_matrix(float32)
    optimizer, reference_optimizer = OPTIMIZERS[name]([weight]), OPTIMIZERS[name]([reference])
    run_steps(wrap_step(optimizer.step), 30)
    run_steps(reference_optimizer.step, 30)
    assert weight.dtype == dtype and weight.tolist() == reference.to(dtype).tolist()
    assert weight.tolist() != make_matrix(dtype).tolist()
    for key, expected in reference_optimizer.state[reference].items():
        if key != "step":
            actual = optimizer.state[weight][key]
            assert actual.dtype == float32
            assert_allclose(actual.tolist(), expected.tolist(), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda layer: layer.weight.assign(0.5),
        lambda layer: layer.weight.data.clamp_(max=0.5),
        lambda layer: layer.load_state_dict({"weight": anygrad.full((1, 1), 0.5)}),
        lambda layer: setattr(layer.weight, "data", anygrad.full((1, 1), 0.5).bfloat16()),
        lambda layer: layer.weight.array.fill(0.5),
    ],
    ids=["assign", "clamp_", "load_state_dict", "data", "array"],
)
def test_an_overwritten_parameter_replaces_its_master_weight(overwrite, wrap_step):
    layer = nn.Linear(1, 1, bias=False, dtype=bfloat16)
    layer.weight.assign(1).grad = anygrad.ones_like(layer.weight)
    step = wrap_step(optim.SGD(layer.parameters(), lr=2.0**-12).step)
    run_steps(step, 7)
    overwrite(layer)
    run_steps(step, 16)
    assert layer.weight.item() == 0.5 - 2.0**-8


def test_clamping_after_each_step_keeps_small_updates(wrap_step):
    weight = make_parameter([1.0, 1.0], [1.0, -1.0], bfloat16)
    optimizer = optim.SGD([weight], lr=2.0**-10)

    def step_and_clamp():
        optimizer.step()
        weight.data.clamp_(-1, 1)

    run_steps(wrap_step(step_and_clamp), 64)
    assert weight.tolist() == [1 - 2.0**-4, 1]


def test_state_stays_float32_across_dtype_conversions(wrap_step):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.assign(1).grad = anygrad.ones_like(layer.weight)
    optimizer = optim.Adam(layer.parameters(), lr=2.0**-10)
    step, expected = wrap_step(optimizer.step), 1
    for dtype in (float32, bfloat16, float16, float32, bfloat16):
        layer.to(dtype)
        run_steps(step, 8)
        expected -= 2.0**-7
        assert layer.weight.item() == pytest.approx(expected, abs=1e-6)
        state = optimizer.state[layer.weight]
        assert state["exp_avg"].dtype == float32
        assert ("_master_weight" in state) == (dtype != float32)


@parametrize_half_dtypes
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resuming_from_a_file_is_bitwise_exact(name, dtype):
    weight, resumed_weight = make_matrix(dtype), make_matrix(dtype)
    optimizer, resumed = OPTIMIZERS[name]([weight]), OPTIMIZERS[name]([resumed_weight])
    run_steps(optimizer.step, 5)
    saved = save_and_load({"weight": weight.detach(), "optimizer": optimizer.state_dict()})
    resumed.load_state_dict(saved["optimizer"])
    resumed_weight.assign(saved["weight"])
    run_steps(optimizer.step, 5)
    run_steps(resumed.step, 5)
    assert resumed_weight.tolist() == weight.tolist()
    for key, expected in optimizer.state[weight].items():
        actual = resumed.state[resumed_weight][key]
        assert actual == expected if key == "step" else actual.tolist() == expected.tolist()


def test_float16_state_in_format_version_1_resumes():
    """The file holds three Adam steps of this model, with float16 state and no master weights."""
    saved, results = anygrad.load(Path(__file__).with_name("float16_state_v1.bin")), []
    assert saved["optimizer"]["state"][0]["exp_avg"].dtype == float16
    for dtype in (float16, float32):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(dtype)
        optimizer, average = optim.Adam(model.parameters()), AveragedModel(model)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        objects = {"model": model, "optimizer": optimizer, "average": average}
        for name, obj in (objects | {"scheduler": scheduler}).items():
            obj.load_state_dict(saved[name])
        weight = model[0].weight
        weight.grad = anygrad.ones_like(weight)
        optimizer.step()
        scheduler.step()
        average.update_parameters(model)
        assert optimizer.state[weight]["step"] == 4 and scheduler.get_last_lr() == [0.0025]
        assert optimizer.state[weight]["exp_avg"].dtype == float32
        assert_allclose(
            average.module[0].weight.tolist(),
            (saved["average"]["module.0.weight"].float() * 0.75 + weight / 4).tolist(),
            atol=1e-3,
        )
        results.append(weight.half().tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize("state_dtype", [float16, float32], ids=str)
def test_a_custom_step_reloads_its_state_without_rounding(state_dtype):
    weight = make_parameter([1.0], [1.0], float16)
    optimizer = optim.Optimizer([weight], {})
    optimizer.state[weight]["exp_avg"] = expected = anygrad.tensor([0.1]).to(state_dtype)
    optimizer.load_state_dict(optimizer.state_dict())
    actual = optimizer.state[weight]["exp_avg"]
    assert (actual.dtype, actual.item()) == (state_dtype, expected.item())


def test_state_that_a_subclass_preallocates_becomes_float32(wrap_step):
    weight, reference = make_matrix(bfloat16), make_matrix(float32)
    optimizer = CustomMomentum([weight], 0.01)
    optimizer.state[weight]["velocity"] = anygrad.zeros_like(weight)
    run_steps(wrap_step(optimizer.step), 30)
    run_steps(CustomMomentum([reference], 0.01).step, 30)
    assert optimizer.state[weight]["velocity"].dtype == float32
    assert weight.tolist() == reference.bfloat16().tolist()


def test_a_failed_update_leaves_the_parameter_unchanged():
    class FailingOptimizer(optim.Optimizer):
        def update(self, parameter, grad, group):
            parameter -= grad
            raise ArithmeticError

    weight = make_parameter([1.0], [1.0], bfloat16)
    with pytest.raises(ArithmeticError):
        FailingOptimizer([weight], {}).step()
    assert (weight.dtype, weight.item()) == (bfloat16, 1)


def test_grad_scaler_skips_the_master_weight_update_on_overflow(wrap_step):
    weight = make_parameter([1.0], [0.0], bfloat16)
    optimizer = optim.Adam([weight], lr=2.0**-10)
    scaler = anygrad.amp.GradScaler(weight.device)

    def train_step(x):
        optimizer.zero_grad()
        scaler.scale((weight * x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    step = wrap_step(train_step)
    for index in range(24):
        step(anygrad.tensor([1.0 if index % 3 else np.inf]))
    assert weight.item() == 1 - 2.0**-6
    assert optimizer.state[weight]["_master_weight"].item() == pytest.approx(1 - 2.0**-6)


@eager_and_compiled
def test_clip_factor_below_the_float16_range_does_not_underflow(mode):
    weight = make_parameter([0.0, 0.0], [0.0, 0.0], float16)

    def clip_gradient(grad):
        weight.grad = grad.clone()
        nn.utils.clip_grad_norm_(weight, 0.001)
        return weight.grad

    actual = mode(clip_gradient)(anygrad.tensor([48000.0, 64000.0]).half())
    assert actual.tolist() == np.float16([0.0006, 0.0008]).tolist()


@parametrize_half_dtypes
@pytest.mark.parametrize(
    "options",
    [{}, {"avg_fn": get_ema_avg_fn(0.999)}, {"multi_avg_fn": get_ema_multi_avg_fn(0.999)}],
    ids=["swa", "ema", "multi_ema"],
)
def test_averaged_model_equals_the_float32_average_rounded(options, dtype, wrap_step):
    results = []
    for model_dtype in (dtype, float32):
        model = nn.Linear(1, 1, bias=False, dtype=model_dtype)
        average = AveragedModel(model, **options)
        update = wrap_step(average.update_parameters)
        for index in range(400):
            model.weight.assign(1.0 if index < 300 else 1.25)
            update(model)
        results.append(average(anygrad.ones(1, dtype=model_dtype)).to(dtype).item())
    assert results[0] == results[1] > 1.02


def test_averaged_model_resumes_bitwise_exactly(wrap_step):
    model = nn.Linear(4, 4, dtype=bfloat16)
    average, resumed = AveragedModel(model), AveragedModel(model)
    updates = [wrap_step(averaged_model.update_parameters) for averaged_model in (average, resumed)]
    for index in range(14):
        if index == 7:
            resumed.load_state_dict(save_and_load(average.state_dict()))
        for update in updates[: 1 if index == 0 else 2]:
            update(model)
        model.weight.assign(anygrad.randn(4, 4))
    expected = {key: x.tolist() for key, x in average.state_dict().items()}
    assert {key: x.tolist() for key, x in resumed.state_dict().items()} == expected
    AveragedModel(model).float().load_state_dict(average.state_dict())


@parametrize_half_dtypes
@pytest.mark.parametrize("momentum", [0.01, None])
def test_batch_norm_running_statistics_equal_those_of_float32(momentum, dtype, wrap_step):
    layers = [
        nn.BatchNorm1d(1, momentum=momentum, dtype=dtype),
        nn.BatchNorm1d(1, momentum=momentum).to(dtype),
        nn.BatchNorm1d(1, momentum=momentum),
    ]
    for layer in layers:
        forward = wrap_step(anygrad.no_grad()(layer))
        x = anygrad.tensor([[-256.0], [512.0]], dtype=layer.weight.dtype)
        for index in range(100):
            forward(x * 2 if index % 2 else x)
        assert layer.eval()(x).dtype == x.dtype
    *actual, expected = ([x.running_mean.item(), x.running_var.item()] for x in layers)
    assert_allclose(actual, [expected] * 2, rtol=1e-6)


def test_update_bn_restores_the_mode_of_each_submodule():
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout().eval())
    optim.swa_utils.update_bn([anygrad.randn(4, 1)], model)
    assert [module.training for module in model.modules()] == [True, True, False]


@parametrize_half_dtypes
def test_nested_average_restores_its_master_weights(dtype):
    model = nn.Linear(2, 2).to(dtype)
    parent, restored = (
        nn.ModuleDict({"ema": AveragedModel(model, avg_fn=get_ema_avg_fn(0.9999))})
        for _ in range(2)
    )
    for value in (1, 2, 2):
        model.weight.assign(value)
        parent["ema"].update_parameters(model)
    state = parent.state_dict()
    assert not any(restored.load_state_dict(state))
    key = "ema.master_weights.weight"
    assert_allclose(restored.state_dict()[key].tolist(), 2 - 0.9999**2, rtol=1e-6)

    restored.load_state_dict({n: x for n, x in state.items() if "master_weights" not in n})
    assert key not in restored.state_dict()


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adamax", "Adagrad", "RMSprop", "Adadelta"])
def test_compiled_scaler_step_computes_no_float64_array(name):
    model = nn.Linear(7, 5)
    optimizer = getattr(optim, name)(model.parameters(), lr=0.01, l1=0.01)
    scaler, average = anygrad.amp.GradScaler(model.weight.device), AveragedModel(model)

    def train_step(x):
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        average.update_parameters(model)

    compiled = anygrad.compile(train_step, fullgraph=True)
    for _ in range(5):
        compiled(anygrad.ones(3, 7))
    graph = compiled.explain()
    assert re.search(r"float32\[5, ?7\]", graph)
    assert not re.search(r"float64\[\d", graph)
