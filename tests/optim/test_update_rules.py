"""Each optimizer's trajectory matches a NumPy reference implementation and PyTorch."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import to_numpy

import anygrad
from anygrad import optim

INITIAL_WEIGHT, CENTER = np.random.default_rng(0).normal(size=(2, 2, 3))
CONFIGS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.3, "dampening": 0.5}),
    ("SGD", {"lr": 0.05, "momentum": 0.9}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 1, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.2}),
    ("Adam", {"lr": 0.05, "betas": (0.0, 0.8), "amsgrad": True, "maximize": True}),
    ("Adam", {"lr": 0.05, "weight_decay": 0.2, "decoupled_weight_decay": True}),
    ("AdamW", {"lr": 0.05}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.5, "amsgrad": True, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "eps": 0.01, "momentum": 0.5, "weight_decay": 0.1}),
    ("RMSprop", {"alpha": 0.9, "eps": 0.01, "centered": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.3, "lr_decay": 0.1, "initial_accumulator_value": 2, "weight_decay": 0.1}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.7, "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("Adamax", {}),
    ("Adamax", {"lr": 0.05, "betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.2}),
]
DEFAULTS = {
    "AdamW": {"weight_decay": 0.01},
    "RMSprop": {"lr": 0.01},
    "Adagrad": {"lr": 0.01, "eps": 1e-10},
    "Adadelta": {"lr": 1, "eps": 1e-6},
    "Adamax": {"lr": 0.002},
}
parametrize_configs = pytest.mark.parametrize(("name", "options"), CONFIGS, ids=str)


def make_weight_and_optimizer(name, options, library=anygrad):
    w = library.tensor(INITIAL_WEIGHT, requires_grad=True)
    return w, getattr(library.optim, name)([w], **options)


def compute_trajectory(
    w, optimizer, step_indices, library=anygrad, wrap=lambda train_step: train_step
):
    @wrap
    def train_step(target):
        optimizer.zero_grad()
        (w - target).cos().sum().backward()
        optimizer.step()

    trajectory = []
    for step_index in step_indices:
        train_step(library.tensor(CENTER + np.sin(step_index)))
        trajectory.append(w.tolist())
    return trajectory


def iter_reference_trajectory(name, options):
    get_option = (DEFAULTS.get(name, {}) | options).get
    lr, decay, eps = get_option("lr", 1e-3), get_option("weight_decay", 0), get_option("eps", 1e-8)
    momentum, (beta1, beta2) = get_option("momentum", 0), get_option("betas", (0.9, 0.999))
    w, mean, square, running_max, accumulator = (
        INITIAL_WEIGHT,
        0,
        get_option("initial_accumulator_value", 0),
        0,
        0,
    )
    for t in range(1, 101):
        grad = np.sin(w - CENTER - np.sin(t - 1)) * (1 if get_option("maximize") else -1)
        if name == "AdamW" or get_option("decoupled_weight_decay"):
            w = w * (1 - lr * decay)
        else:
            grad = grad + decay * w
        if name == "SGD":
            uses_raw_grad = t == 1 or not momentum
            mean = (
                grad if uses_raw_grad else momentum * mean + (1 - get_option("dampening", 0)) * grad
            )
            w = w - lr * (grad + momentum * mean if get_option("nesterov") else mean)
        elif name == "RMSprop":
            alpha = get_option("alpha", 0.99)
            mean, square = alpha * mean + (1 - alpha) * grad, alpha * square + (1 - alpha) * grad**2
            denominator = np.sqrt(square - mean**2 if get_option("centered") else square) + eps
            accumulator = momentum * accumulator + grad / denominator
            w = w - lr * accumulator
        elif name == "Adagrad":
            square = square + grad**2
            w = w - lr / (1 + (t - 1) * get_option("lr_decay", 0)) * grad / (np.sqrt(square) + eps)
        elif name == "Adadelta":
            rho = get_option("rho", 0.9)
            square = rho * square + (1 - rho) * grad**2
            delta = np.sqrt((accumulator + eps) / (square + eps)) * grad
            w, accumulator = w - lr * delta, rho * accumulator + (1 - rho) * delta**2
        elif name == "Adamax":
            mean, running_max = (
                beta1 * mean + (1 - beta1) * grad,
                np.maximum(beta2 * running_max, abs(grad) + eps),
            )
            w = w - lr * mean / (1 - beta1**t) / running_max
        else:
            mean, square = beta1 * mean + (1 - beta1) * grad, beta2 * square + (1 - beta2) * grad**2
            running_max = np.maximum(running_max, square) if get_option("amsgrad") else square
            denominator = np.sqrt(running_max / (1 - beta2**t)) + eps
            w = w - lr * mean / (1 - beta1**t) / denominator
        yield w


@parametrize_configs
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_100_steps_match_the_numpy_reference(name, options, is_compiled):
    def wrap_step(step):
        return anygrad.compile(step, fullgraph=True) if is_compiled else step

    trajectory = compute_trajectory(
        *make_weight_and_optimizer(name, options), range(100), wrap=wrap_step
    )
    assert_allclose(trajectory, list(iter_reference_trajectory(name, options)), rtol=0, atol=1e-12)


@parametrize_configs
def test_trajectory_matches_pytorch_and_resumes_from_its_state_dict(name, options):
    torch = pytest.importorskip("torch")
    torch_w, torch_optimizer = make_weight_and_optimizer(name, options, torch)
    first = compute_trajectory(torch_w, torch_optimizer, range(100), torch)
    assert_allclose(
        compute_trajectory(*make_weight_and_optimizer(name, options), range(100)),
        first,
        rtol=0,
        atol=1e-12,
    )
    w, optimizer = make_weight_and_optimizer(name, {})
    w.assign(torch_w.detach().numpy())
    optimizer.load_state_dict(torch_optimizer.state_dict())
    rest = compute_trajectory(torch_w, torch_optimizer, range(5), torch)
    assert_allclose(compute_trajectory(w, optimizer, range(5)), rest, rtol=0, atol=1e-12)


@parametrize_configs
def test_state_dict_is_a_snapshot_that_resumes_exactly(name, options):
    w, optimizer = make_weight_and_optimizer(name, options | {"l1": 0.3})
    compute_trajectory(w, optimizer, range(3))
    saved_w, saved = to_numpy(w), optimizer.state_dict()
    copies = [copy.deepcopy((w, optimizer)), pickle.loads(pickle.dumps((w, optimizer)))]
    expected = compute_trajectory(w, optimizer, range(3))
    for resumed_w, resumed in (make_weight_and_optimizer(name, {}), (w, optimizer)):
        resumed_w.assign(saved_w)
        resumed.load_state_dict(saved)
        copies.append((resumed_w, resumed))
    for pair in copies:
        assert compute_trajectory(*pair, range(3)) == expected


@pytest.mark.parametrize(("name", "options"), [CONFIGS[3], CONFIGS[6]], ids=str)
def test_compiled_step_uses_edited_options_and_loaded_state(name, options):
    def iter_weights(wrap):
        w, optimizer = make_weight_and_optimizer(name, options)
        group = optimizer.param_groups[0]

        @wrap
        def train_step():
            optimizer.zero_grad()
            w.cos().sum().backward()
            optimizer.step()

        initial_state = optimizer.state_dict()
        edits = {"lr": np.float32(0.02), "weight_decay": 0, "l1": 0.1, "maximize": True}
        for key, value in edits.items():
            for _ in range(5):
                train_step()
                yield w.tolist()
            saved, group[key] = optimizer.state_dict(), value
        for state in (saved, saved, initial_state):
            optimizer.load_state_dict(state)
            for _ in range(5):
                train_step()
                yield w.tolist()

    actual = list(iter_weights(lambda step: anygrad.compile(step, fullgraph=True)))
    assert_allclose(actual, list(iter_weights(lambda step: step)), rtol=0, atol=1e-12)


@parametrize_configs
def test_step_preserves_grad_and_dtype(name, options):
    w = anygrad.Tensor(2.0 * np.ones(()), requires_grad=True)
    optimizer = getattr(optim, name)(w, l1=0.1, **options)
    w.grad = anygrad.tensor(1.0)
    optimizer.step()
    optimizer.step()
    assert (w.grad.item(), w.dtype, w.is_leaf) == (1, anygrad.float32, True)
    assert w.item() != 2
