"""Training with GradScaler equals unscaled training without the batches that overflowed."""

import math

import numpy as np
import pytest
from support import to_numpy

import anygrad
from anygrad import nn, optim

pytestmark = pytest.mark.backends("numpy", "cupy")

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1),
    "momentum": lambda p: optim.SGD(p, 0.1, momentum=0.9, dampening=0.5, weight_decay=0.1),
    "adamw": lambda p: optim.AdamW(p, 0.1, l1=0.01),
    "adagrad": lambda p: optim.Adagrad(p, 0.1, lr_decay=0.1, initial_accumulator_value=1.0),
}
OVERFLOWS = [True, True, False, False, False, False, True, False, False, False, False, True]


def make_scaler(**options):
    return anygrad.amp.GradScaler(anygrad.get_default_device().type, **options)


def train_model(name, mode, scaler, overflows):
    anygrad.manual_seed(0)
    model, x = nn.Linear(4, 2), anygrad.randn(8, 4)
    optimizer = OPTIMIZERS[name](model.parameters())

    @mode
    def train_step(x):
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    for overflow in overflows:
        train_step(x * (math.inf if overflow else 1.0))
    return model, optimizer


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    "mode", [lambda step: step, anygrad.compile(fullgraph=True)], ids=["eager", "compiled"]
)
def test_scaler_skips_steps_that_overflow(name, mode):
    scaler = make_scaler(growth_interval=3)
    model, optimizer = train_model(name, mode, scaler, OVERFLOWS)
    expected_model, _ = train_model(
        name, lambda step: step, make_scaler(enabled=False), [False] * 8
    )
    for actual, expected in zip(model.parameters(), expected_model.parameters(), strict=True):
        np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), atol=1e-6)
    assert scaler.get_scale() == 2.0 ** (16 - 4 + 2)
    assert all(state.get("step", 8) == 8 for state in optimizer.state.values())


def test_scaler_state_dict_round_trips():
    first, second = make_scaler(init_scale=8.0, growth_interval=5), make_scaler()
    train_model("sgd", lambda step: step, first, [True, False, False])
    second.load_state_dict(first.state_dict())
    assert second.state_dict() == {
        "scale": 4.0, "growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 5,
        "_growth_tracker": 2,
    }  # fmt: skip


def test_scaler_rejects_calls_out_of_order():
    scaler, weight = make_scaler(), anygrad.ones(2, requires_grad=True)
    optimizer = optim.SGD([weight], 0.5)
    with pytest.raises(RuntimeError, match="no step"):
        scaler.update()
    with pytest.raises(RuntimeError, match="backward"):
        scaler.step(optimizer)
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match=r"call update\(\)"):
            call(optimizer)
    assert weight.tolist() == [0.5, 0.5]
