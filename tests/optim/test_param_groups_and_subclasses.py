from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anygrad
from anygrad import Tensor, nn, optim


def make_parameters(count=2):
    """Return `count` parameters with the value 2 and a gradient of 1."""
    parameters = [nn.Parameter(Tensor([2])) for _ in range(count)]
    sum(parameters).backward()
    return parameters


def get_values(tensors):
    return [tensor.item() for tensor in tensors]


class CustomStepOptimizer(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        with anygrad.no_grad():
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    state["count"] = state.get("count", 0) + 1
                    p -= group["lr"] / state["count"] * p.grad


class UpdateOnlyOptimizer(optim.Optimizer):
    def update(self, parameter, grad, group):
        parameter -= group["lr"] * grad


def test_param_group_inherits_default_options():
    a, b, c = make_parameters(3)
    groups = [{"params": a, "weight_decay": 0.5, "name": "a"}, {"params": [b], "lr": 0.5}]
    optimizer = optim.SGD(groups, lr=0.1)
    optimizer.add_param_group({"params": iter([c])})
    optimizer.step()
    assert get_values([a, b, c]) == pytest.approx([1.8, 1.5, 1.9])
    assert optimizer.param_groups[0]["name"] == "a"


def test_sgd_accepts_named_parameters_tensor_lr_and_closure():
    layer = nn.Linear(1, 1)
    optimizer = optim.SGD(layer.named_parameters(), lr=anygrad.tensor(0.5))
    before = layer.bias.item()

    def compute_loss():
        layer.bias.sum().backward()
        return "loss"

    with anygrad.no_grad():
        assert optimizer.step(compute_loss) == "loss"
    assert layer.bias.item() == pytest.approx(before - 0.5)
    optimizer.zero_grad(set_to_none=False)
    assert (layer.bias.grad.item(), layer.weight.grad) == (0, None)


def test_adam_counts_steps_for_each_parameter():
    a, b = make_parameters()
    optimizer, grad, b.grad = optim.Adam([a, b], lr=0.1), b.grad, None
    optimizer.step()
    b.grad = grad
    optimizer.step()
    assert get_values([a, b]) == pytest.approx([1.8, 1.9])


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_subclass_can_override_step(is_compiled):
    (p,) = make_parameters(1)
    optimizer = CustomStepOptimizer([p], lr=0.1)

    def train_step():
        optimizer.zero_grad()
        (p * 3).sum().backward()
        optimizer.step()

    run_step = anygrad.compile(train_step, fullgraph=True) if is_compiled else train_step
    for _ in range(8):
        run_step()
    assert_allclose(p.item(), 2 - 0.3 * sum(1 / np.arange(1, 9)), rtol=1e-6)
    assert optimizer.state_dict()["state"] == {0: {"count": 8}}


def test_subclass_with_update_inherits_weight_decay():
    (p,) = make_parameters(1)
    UpdateOnlyOptimizer([{"params": p, "weight_decay": 0.5}], {"lr": 0.1}).step()
    assert p.item() == pytest.approx(1.8)


def test_subclass_with_step_size_inherits_all_penalties():
    class StepSizeOptimizer(UpdateOnlyOptimizer):
        def step_size(self, parameter, group):
            return group["lr"]

    a, b = make_parameters()
    groups = [{"params": a, "l1": 1, "group_lasso": 2}, {"params": b, "max_norm": 0.5}]
    StepSizeOptimizer(groups, {"lr": 0.1}).step()
    assert get_values([a, b]) == pytest.approx([1.6, 0.5])


def test_adamw_stays_decoupled_after_loading_adam_state():
    a, b = make_parameters()
    optimizer = optim.AdamW([a])
    optimizer.load_state_dict(optim.Adam([b], lr=0.1, weight_decay=0.5).state_dict())
    optimizer.step()
    assert a.item() == pytest.approx(1.8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: optim.SGD([]), ValueError, "no parameters"),
        (lambda p: optim.SGD(nn.Linear(1, 1)), TypeError, r"Linear; pass model.parameters\(\)"),
        (lambda p: optim.SGD(nn.Linear(1, 1).parameters), TypeError, r"parameters\(\)"),
        (lambda p: optim.SGD({p}), TypeError, "order"),
        (lambda p: optim.SGD([(p, p)]), TypeError, "tuple"),
        (lambda p: optim.SGD([p * 2]), ValueError, "non-leaf"),
        (lambda p: optim.SGD([{"params": p}, {"params": p}]), ValueError, "two groups"),
        (lambda p: optim.SGD([{"lr": 1}]), ValueError, "'params'"),
        (lambda p: optim.SGD([{"params": p, "learning_rate": 1}]), ValueError, "'lr'"),
        (lambda p: optim.SGD([{"params": p, "betas": (0, 0)}]), ValueError, "no option 'betas'"),
        (lambda p: optim.Adam([{"params": p, "momentum": 0.9}]), ValueError, "no option"),
        (lambda p: optim.SGD(p, lr="1e-3"), TypeError, "string"),
        (lambda p: optim.SGD(p, lr=float("nan")), ValueError, "lr"),
        (lambda p: optim.SGD(p, lr=np.float32(-1)), ValueError, "lr"),
        (lambda p: optim.SGD(p, lr=anygrad.tensor(-1.0)), ValueError, "lr"),
        (lambda p: optim.SGD(p, l1=-1), ValueError, "l1"),
        (lambda p: optim.SGD(p, group_lasso=-1), ValueError, "group_lasso"),
        (lambda p: optim.SGD(p, max_norm=0), ValueError, "above 0, or None"),
        (lambda p: optim.SGD(p, max_norm=float("nan")), ValueError, "above 0, or None"),
        (lambda p: optim.SGD(p, group_lasso=1, group_lasso_dim="units"), TypeError, "0 the units"),
        (lambda p: optim.SGD(anygrad.ones(2, 2), max_norm=1, max_norm_dim=2), ValueError, "dim 2"),
        (lambda p: optim.AdamW(p, lasso=1), TypeError, "AdamW.*'lasso'.*group_lasso"),
        (lambda p: optim.SGD([{"params": p, "maxnorm": 1}]), ValueError, "'max_norm'"),
        (lambda p: optim.SGD(p, momentum=1, group_lasso=1), ValueError, "below 1"),
        (
            lambda p: CustomStepOptimizer([{"params": p, "max_norm": 1}], 1),
            ValueError,
            "support max_norm",
        ),
        (
            lambda p: UpdateOnlyOptimizer([{"params": p, "group_lasso": 1}], {}),
            ValueError,
            "support group_lasso",
        ),
        (lambda p: optim.SGD(p, nesterov=True), ValueError, "momentum"),
        (lambda p: optim.SGD(p, momentum=1, l1=1), ValueError, "below 1"),
        (lambda p: optim.Adam(p, betas=(0.9, 1)), ValueError, "betas"),
        (lambda p: optim.Adam(p, betas=0.9), TypeError, "betas must be a sequence"),
        (lambda p: optim.Adam(p, betas=(anygrad.zeros(2), 0.9)), ValueError, "each of betas"),
        (lambda p: optim.SGD(p, lr=None), TypeError, "lr must be a number"),
        (lambda p: nn.utils.clip_grad_norm_(p, anygrad.ones(2)), ValueError, "max_norm"),
        (lambda p: nn.utils.clip_grad_value_(p, np.ones(2)), ValueError, "clip_value"),
        (lambda p: anygrad.amp.GradScaler("cpu").update(0.0), ValueError, "new_scale"),
        (lambda p: optim.Adamax(p, betas=(1, 0.9)), ValueError, "betas"),
        (lambda p: optim.RMSprop(p, alpha=1.5), ValueError, "alpha"),
        (lambda p: optim.RMSprop(p, momentum=1, l1=1), ValueError, "below 1"),
        (lambda p: optim.Adadelta(p, rho=-0.1), ValueError, "rho"),
        (lambda p: optim.Adagrad(p, lr_decay=-1), ValueError, "lr_decay"),
        (lambda p: optim.Adagrad(p, initial_accumulator_value=-1), ValueError, "initial_acc"),
        (lambda p: CustomStepOptimizer([{"params": p, "l1": 1}], 1), ValueError, "support l1"),
        (
            lambda p: UpdateOnlyOptimizer([{"params": p, "l1": 1}], {"lr": 1}),
            ValueError,
            "support l1",
        ),
        (
            lambda p: UpdateOnlyOptimizer([{"params": p, "weight_deacy": 1}], {}),
            ValueError,
            "weight_decay",
        ),
    ],
)
def test_invalid_optimizer_arguments_raise_descriptive_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(*make_parameters(1))


SCALAR_OPTIONS = {
    "SGD": ["lr", "momentum", "dampening", "weight_decay", "l1", "group_lasso", "max_norm"],
    "Adam": ["lr", "eps"],
    "Adamax": ["lr", "eps"],
    "Adagrad": ["lr", "lr_decay", "eps", "initial_accumulator_value"],
    "Adadelta": ["lr", "rho", "eps"],
    "RMSprop": ["lr", "alpha", "eps", "momentum"],
}


@pytest.mark.parametrize("make_vector", [anygrad.tensor, np.array, list, tuple])
@pytest.mark.parametrize("name", SCALAR_OPTIONS)
def test_a_vector_hyperparameter_is_rejected(name, make_vector):
    vector, weight = make_vector([0.1, 0.2]), nn.Parameter(anygrad.ones(2))
    weight.grad = anygrad.ones(2)
    for option in SCALAR_OPTIONS[name]:
        with pytest.raises((TypeError, ValueError), match=f"{option} must be a number"):
            getattr(optim, name)([weight], **{option: vector})
        optimizer = getattr(optim, name)([weight])
        with pytest.raises((TypeError, ValueError), match=f"{option} must be a number"):
            optimizer.param_groups[0][option] = vector
            optimizer.step()
    assert weight.tolist() == [1, 1]


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("destination", ["cpu", anygrad.float64], ids=str)
def test_state_moves_to_the_parameter_device_and_dtype(destination, is_compiled):
    layer = nn.Linear(1, 1)
    optimizer = optim.SGD(layer.parameters(), lr=0.125, momentum=0.5)
    layer.bias.assign(0)

    def train_step():
        optimizer.zero_grad()
        layer.bias.sum().backward()
        optimizer.step()

    run_step = anygrad.compile(train_step, fullgraph=True) if is_compiled else train_step
    for count in range(12):
        if count == 6:
            layer.to(destination)
        run_step()
    velocity = optimizer.state[layer.bias]["momentum_buffer"]
    assert (velocity.dtype, velocity.device) == (layer.bias.dtype, layer.bias.device)
    assert layer.bias.item() == -0.125 * sum(2 - 0.5**count for count in range(12))


def test_subclass_state_in_a_wider_dtype_is_preserved():
    (p,) = make_parameters(1)
    optimizer = UpdateOnlyOptimizer([p], {"lr": 0.1})
    optimizer.state[p]["master"] = master = p.detach().double()
    optimizer.step()
    assert optimizer.state[p]["master"] is master


@pytest.mark.parametrize(
    "names",
    list(permutations(["SGD", "Adam", "Adamax", "RMSprop", "Adagrad", "Adadelta"], 2)),
    ids=str,
)
def test_load_state_dict_rejects_another_optimizer_type(names):
    source, optimizer = (getattr(optim, name)(make_parameters()) for name in names)
    with pytest.raises(ValueError, match=names[1]):
        optimizer.load_state_dict(source.state_dict())


def test_invalid_option_edit_aborts_the_step_before_any_update():
    parameters = make_parameters()
    optimizer = optim.Adam([{"params": p} for p in parameters])
    optimizer.param_groups[1]["betas"] = [1.5, 0.9]
    with pytest.raises(ValueError, match="betas"):
        optimizer.step()
    assert get_values(parameters) == [2, 2] and not optimizer.state


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (lambda saved: saved.pop("state"), "optimizer.state_dict"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), r"\[1\].*\[2\]"),
        (lambda saved: saved["param_groups"][0].update(momentum=0.9), "no option"),
        (lambda saved: saved["param_groups"][0].update(eps=-1), "eps"),
        (lambda saved: saved["state"][1].update(exp_avg=np.ones(3)), r"exp_avg.*\(3,\)"),
        (lambda saved: saved["state"][1].update(max_exp_avg_sq=np.ones(3)), "max_exp_avg_sq"),
    ],
)
def test_failed_load_state_dict_leaves_the_optimizer_unchanged(corrupt_state, message):
    source, optimizer = optim.Adam(make_parameters(), lr=0.5), optim.Adam(make_parameters())
    source.step()
    saved, before = source.state_dict(), optimizer.state_dict()
    corrupt_state(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.state_dict() == before
