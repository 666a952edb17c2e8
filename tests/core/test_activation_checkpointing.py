import copy
import random
import threading
import weakref

import numpy as np
import pytest
from support import to_numpy

import anygrad
from anygrad import autograd, func, nn
from anygrad.utils.checkpoint import checkpoint, checkpoint_sequential


def train_model(run_model, wrap=lambda train_step: train_step):
    anygrad.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 2), nn.Dropout())
    optimizer, x = anygrad.optim.SGD(model.parameters(), lr=0.1), anygrad.randn(4, 3)

    @wrap
    def train_step():
        optimizer.zero_grad()
        loss = (run_model(model, x) + anygrad.rand(2)).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return [train_step().item() for _ in range(6)]


@pytest.mark.parametrize(
    "run_model",
    [
        checkpoint,
        lambda model, x: checkpoint_sequential(model, 2, x),
        lambda model, x: checkpoint(checkpoint, model, x, use_reentrant=False),
    ],
)
def test_checkpoint_preserves_training_results_and_rng_stream(run_model):
    expected = train_model(lambda model, x: model(x))
    assert train_model(run_model) == expected
    np.testing.assert_allclose(
        train_model(run_model, anygrad.compile(fullgraph=True)), expected, rtol=1e-5
    )


def test_activations_are_freed_and_recomputed_once():
    hidden = []

    def run_block(pair, scale):
        h = (pair[0] * pair[1]).exp()
        hidden.append(weakref.ref(h._storage))
        return {"a": h * h * scale, "b": h + 1, "input": pair[0], "name": "x"}

    x = anygrad.zeros(1, requires_grad=True)
    out = checkpoint(run_block, [x, anygrad.ones(1)], scale=3)
    assert hidden[0]() is None and out["input"] is x and out["name"] == "x"
    (out["a"] + out["b"]).backward()
    assert (x.grad.item(), len(hidden)) == (7, 2)


def test_checkpoint_supports_closures_double_backward_and_transforms():
    x, w = (anygrad.rand(2, dtype=anygrad.float64, requires_grad=True) for _ in range(2))

    def compute_loss(x, w, call=lambda f, x: f(x)):
        shared = w.sin()
        return call(lambda x: (x * shared * w).tanh(), x).square().sum()

    def compute_checkpointed_loss(x, w):
        return compute_loss(x, w, checkpoint)

    assert autograd.gradcheck(compute_checkpointed_loss, (x, w)) and autograd.gradgradcheck(
        compute_checkpointed_loss, (x, w)
    )
    for transform in (
        func.hessian,
        lambda f: func.vmap(func.grad(f)),
        lambda f: func.grad(lambda x, w: func.grad(f)(x, w).sum(), 1),
    ):
        actual, expected = (
            transform(f)(x.detach(), w.detach()) for f in (compute_checkpointed_loss, compute_loss)
        )
        np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), rtol=1e-12)


def test_recomputation_with_changed_tensors_raises():
    layer, x = nn.Linear(1, 1), anygrad.ones(1)
    for mutate in (lambda: x.add_(1), lambda: layer.weight.assign(2)):
        y = checkpoint(layer, x)
        mutate()
        with pytest.raises(RuntimeError, match="changed in place"):
            y.backward()
    y = checkpoint(lambda x: layer(x), x)
    layer = nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="other tensors"):
        y.backward()


def test_recomputation_under_vmap_reproduces_per_example_dropout():
    x, w = anygrad.ones(4, 8), anygrad.ones(8, requires_grad=True)
    dropout = nn.Dropout()
    y = func.vmap(lambda v: checkpoint(lambda v: dropout(v * w), v), randomness="different")(x)
    y.sum().backward()
    assert w.grad.tolist() == y.sum(0).tolist() and y[0].tolist() != y[1].tolist()


class Counter(nn.Module):
    """A layer that updates every kind of state, each of which scales its output."""

    def __init__(self):
        self.register_buffer("in_place", anygrad.zeros(()))
        self.register_buffer("rebound", anygrad.zeros(()))
        self.register_buffer("replaced_data", anygrad.zeros(()))
        self.call_count, self.history = 0, {"sizes": []}

    def forward(self, x):
        self.in_place += 1
        self.rebound = self.rebound + 1
        self.replaced_data.data = self.replaced_data + 1
        self.call_count += 1
        self.history["sizes"].append(len(x))
        scale = self.in_place + self.rebound + self.replaced_data
        return (x * scale / (self.call_count + len(self.history["sizes"]) + 5)).sin()


class Noise(nn.Module):
    def __init__(self):
        self.generator = anygrad.Generator().manual_seed(1)

    def forward(self, x):
        return x * anygrad.randn(x.shape, generator=self.generator)


STATEFUL_LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(3),
    "cumulative batch norm": lambda: nn.BatchNorm1d(3, momentum=None),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
    "generator": Noise,
    "counter": Counter,
}


def train_stateful_layer(make_layer, run_model, wrap=lambda train_step: train_step):
    """Return the state after five steps, each of which calls the model twice."""
    anygrad.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), make_layer(), nn.Tanh())
    optimizer, x = anygrad.optim.SGD(model.parameters(), lr=0.1), anygrad.randn(4, 3)

    @wrap
    def train_step():
        optimizer.zero_grad()
        (run_model(model, run_model(model, x)) - x).square().mean().backward()
        optimizer.step()

    for _ in range(5):
        train_step()
    counts = (
        getattr(model[1], "call_count", 0),
        len(getattr(model[1], "history", {}).get("sizes", "")),
    )
    return np.concatenate([*(to_numpy(x).ravel() for x in model.state_dict().values()), counts])


@pytest.mark.parametrize("name", STATEFUL_LAYERS)
def test_layer_state_is_updated_once_and_gradients_match(name):
    make_layer = STATEFUL_LAYERS[name]
    expected = train_stateful_layer(make_layer, lambda model, x: model(x))
    for run_model in (checkpoint, lambda model, x: checkpoint(checkpoint, model.forward, x)):
        np.testing.assert_allclose(
            train_stateful_layer(make_layer, run_model), expected, 1e-5, 1e-6
        )
    if name != "counter":  # A step that changes Python state does not compile.
        actual = train_stateful_layer(make_layer, checkpoint, anygrad.compile(fullgraph=True))
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)


@pytest.mark.parametrize("wrap", [lambda train_step: train_step, anygrad.compile(fullgraph=True)])
def test_module_mode_and_generator_may_change_before_backward(wrap):
    dropout, generator = nn.Dropout(), anygrad.Generator().manual_seed(0)

    @wrap
    def train_step(x):
        y = checkpoint(lambda x: dropout(x) * anygrad.rand(16, generator=generator), x)
        dropout.eval(), anygrad.rand(1, generator=generator)
        (grad,) = autograd.grad(y.sum(), x)
        assert not dropout.training
        dropout.train()
        return y.detach(), grad

    for _ in range(5):
        output, grad = train_step(anygrad.ones(16, requires_grad=True))
        np.testing.assert_allclose(to_numpy(grad), to_numpy(output), 1e-6)


def test_replaced_attributes_and_data_do_not_change_the_gradient():
    layer, x = nn.Linear(1, 1), anygrad.ones(1, requires_grad=True)
    expected = layer.weight.item()
    y = checkpoint(layer, x)
    layer.weight.data = anygrad.zeros(1, 1)
    layer.weight = replacement = nn.Parameter(anygrad.ones(1, 1))
    y.backward()
    assert x.grad.item() == expected and layer.weight is replacement


class ScaleGradient(autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


@pytest.mark.parametrize(
    "mutate",
    [
        lambda state: state["tensor"].mul_(2),
        lambda state: state.update(tensor=anygrad.zeros(2)),
        lambda state: state["array"].fill(2),
        lambda state: state.update(number=-2),
        lambda state: state.update(factor=2),
        lambda state: state.update(detaches=True),
        lambda state: state["rng"].seed(1),
    ],
)
def test_changed_captured_value_raises(mutate):
    norm, x = nn.BatchNorm1d(2), anygrad.randn(3, 2, requires_grad=True)
    state = {"tensor": anygrad.ones(2), "array": np.ones(2), "rng": random.Random(0)}
    state |= {"number": -1, "factor": 1, "detaches": False}

    def compute_loss(x):
        h = norm(x) + state["tensor"] + state["array"] + state["number"]
        h = h + copy.copy(state["rng"]).random() + (x.detach() if state["detaches"] else x)
        return ScaleGradient.apply(h.sin(), state["factor"]).sum()

    y = checkpoint(compute_loss, x)
    mutate(state)
    with pytest.raises(RuntimeError, match="function under checkpoint"):
        y.backward()
    assert x.grad is None and norm.num_batches_tracked.item() == 1


def test_changed_captured_tensor_raises_in_a_compiled_step():
    scale = anygrad.ones(2)

    @anygrad.compile
    def train_step(x):
        y = checkpoint(lambda x: (x + scale).sin().sum(), x)
        scale.add_(1)
        y.backward()

    for _ in range(5):
        with pytest.raises(RuntimeError, match="changed in place"):
            train_step(anygrad.ones(2, requires_grad=True))


def make_cached_function():
    cache, log = {}, []

    def apply_cached_mask(x):
        if not cache:
            cache["mask"] = anygrad.ones(2, 2).tril()
        log.append(x.detach().mean() * len(log))
        return (x * cache["mask"]).sin()

    return apply_cached_mask


def compute_input_gradient(x):
    leaf = x.detach().requires_grad_()
    return autograd.grad(leaf.sin().sum(), leaf, create_graph=True)[0] * x


@pytest.mark.parametrize(
    "make_function",
    [
        make_cached_function,
        lambda: lambda x: x.relu_().sin(),
        lambda: lambda x: x[0].mul_(2).sin(),
        lambda: lambda x: anygrad.linalg.inv(x) * x.sum().item(),
        lambda: lambda x: nn.Softmax(0)(x) * anygrad.tensor([1.0, 2.0]),
        lambda: lambda x: anygrad.eye(2).to_sparse() @ x.sin(),
        lambda: func.vmap(lambda row: row.sin() * row),
        lambda: func.vmap(lambda row: checkpoint(lambda v: v.diag().inverse(), row)),
        lambda: func.vmap(lambda row: row.diag().sin()),
        lambda: anygrad.compile(anygrad.sin),
        lambda: compute_input_gradient,
    ],
)
def test_deterministic_recomputation_is_accepted(make_function):
    x = anygrad.randn(2, 2, requires_grad=True)
    expected, actual = (
        autograd.grad(run_model(make_function(), h := x * 2).sum() + h.square().sum(), x)[0]
        for run_model in (lambda function, h: function(h), checkpoint)
    )
    np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), 1e-5)


def test_backward_after_a_traced_call_gives_correct_gradients():
    layer, array = nn.Sequential(nn.Linear(2, 4), nn.Dropout()), np.ones((1, 2), np.float32)
    function = anygrad.compile(lambda x: checkpoint(layer, x))
    with pytest.warns(match="checkpoint"):
        outputs = [function(array) for _ in range(4)]
    for y in outputs:
        assert autograd.grad(y.sum(), layer[0].bias)[0].tolist() == ((y[0] != 0) * 2).tolist()


def test_functional_call_composes_with_checkpoint():
    class Wrapper(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x)

    model, x = Wrapper(nn.Linear(1, 1)), anygrad.ones(1)
    weight = model[0].weight

    def call_scaled(x):
        return func.functional_call(model, {"0.weight": model[0].weight * 3}, x)

    for y in (call_scaled(x), checkpoint(call_scaled, x)):
        assert autograd.grad(y, weight)[0].item() == 3 and model[0].weight is weight


def test_recomputation_does_not_rewind_the_rng_of_other_threads():
    samples = []

    def append_sample():
        samples.append(anygrad.rand(1).item())

    def apply_dropout_twice(x):
        y = nn.functional.dropout(x)
        thread = threading.Thread(target=append_sample)
        thread.start()
        thread.join()
        return nn.functional.dropout(y)

    x = anygrad.ones(16, requires_grad=True)
    y = checkpoint(apply_dropout_twice, x)
    y.sum().backward()
    for _ in range(8):
        append_sample()
    assert x.grad.tolist() == y.tolist() and len(set(samples)) == 10


def test_convolution_and_attention_give_the_gradients_of_a_plain_call():
    anygrad.manual_seed(0)
    convolution, x = nn.Conv2d(8, 16, 3), anygrad.randn(2, 8, 18, 18)

    def apply_block(x):
        y = convolution(x)
        return nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True)

    expected, actual = (
        autograd.grad(y.square().sum(), convolution.weight)[0]
        for y in (apply_block(x), checkpoint(apply_block, x))
    )
    np.testing.assert_array_equal(to_numpy(actual), to_numpy(expected))
