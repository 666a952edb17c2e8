"""What layers save on the tape, and how later mutations affect their gradients."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from support import compile_with_warmup, to_numpy

import anygrad
from anygrad import func, nn
from anygrad.autograd import grad
from anygrad.nn import functional as F
from anygrad.nn.functional import fused_attention
from anygrad.utils.checkpoint import checkpoint


def enable_attention_recomputation(monkeypatch):
    monkeypatch.setattr(fused_attention, "MIN_RECOMPUTED_SCORE_COUNT", 0)


def make_mask_with_empty_row(x):
    return anygrad.arange(x.shape[-2]).unsqueeze(1) > anygrad.arange(x.shape[-2])


# Each takes an input of shape (N, C, L, E), and a vector of E.
LAYERS = {
    "gelu": lambda x, w: F.gelu(x),
    "tanh gelu": lambda x, w: F.gelu(x, "tanh"),
    "silu and dropout": lambda x, w: F.dropout(F.silu(x), 0.25),
    "layer norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "rms norm": lambda x, w: F.rms_norm(x, w.shape, w),
    "group norm": lambda x, w: F.group_norm(x, 1, w[:2], w[2:4]),
    "causal attention": lambda x, w: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "masked attention": lambda x, w: F.scaled_dot_product_attention(
        x, x, x, make_mask_with_empty_row(x), 0.25
    ),
    "grouped convolution": lambda x, w: F.conv2d(
        x, (w[:2, None] * w[:1]).reshape(2, 1, 1, 1).expand(2, 1, 3, 3), padding=1, groups=2
    ),
}


def make_loss_function(layer):
    def compute_loss(x, w):
        anygrad.manual_seed(1)
        return (LAYERS[layer](x, w) @ w).sin().sum()

    return compute_loss


def make_inputs(*shape):
    return anygrad.randn(shape, requires_grad=True), anygrad.randn(shape[-1], requires_grad=True)


def assert_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(to_numpy(a), to_numpy(b), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("layer", ["causal attention", "masked attention"])
def test_attention_recomputation_preserves_derivatives(layer, monkeypatch):
    loss, (x, w) = make_loss_function(layer), make_inputs(2, 2, 3, 4)

    def compute_derivatives():
        first = grad(loss(x, w), (x, w), create_graph=True)
        second = grad(sum(g.square().sum() for g in first), (x, w))
        batch = anygrad.stack([x, x + 1]).detach()
        per_example_grads = func.vmap(func.grad(loss), (0, None), randomness="same")(batch, w)
        tangent = func.jvp(loss, (x, w), (x.cos(), w.cos()))[1]
        return *grad(loss(x, w), (x, w)), *first, *second, per_example_grads, tangent

    expected = compute_derivatives()
    enable_attention_recomputation(monkeypatch)
    assert_close(compute_derivatives(), expected)


@pytest.mark.backends("numpy")
@pytest.mark.parametrize(
    ("layer", "copy_count"),
    [
        ("gelu", 1),
        ("silu and dropout", 1.25),
        ("layer norm", 1),
        ("rms norm", 1),
        ("group norm", 1),
        ("causal attention", 1),
        ("grouped convolution", 1),
    ],
)
def test_layer_saves_at_most_the_expected_number_of_input_copies(layer, copy_count, monkeypatch):
    enable_attention_recomputation(monkeypatch)
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    loss, (x, w) = make_loss_function(layer), make_inputs(4, 2, 256, 64)
    loss(x, w)
    tracemalloc.start()
    try:
        result = loss(x, w)
        saved_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert result.requires_grad
    assert saved_bytes / to_numpy(x).nbytes < copy_count + 0.2


def test_saved_inputs_are_freed_after_backward():
    x, w = make_inputs(3, 4)
    hidden = x + 1
    result, storage = F.layer_norm(F.gelu(hidden), (4,), w, w), weakref.ref(hidden._storage)
    del hidden
    gc.disable()
    try:
        (result @ w).sum().backward()
        assert storage() is None
    finally:
        gc.enable()
    assert_close(grad((result.detach() @ w).sum(), w), [result.sum(0)])


def test_mutated_result_is_saved_with_its_new_values():
    x, w = make_inputs(3, 4)
    versioned, raw = F.gelu(x).add_(1), F.gelu(x)
    raw.array[...] = 2.0
    for result in (versioned, raw):
        assert_close(grad((result @ w).sum(), w), [result.sum(0)])


WRITES = {
    "recorded": lambda x: x.mul_(2),
    "through a detached alias": lambda x: x.detach().add_(1.0),
    "through a view": lambda x: x.data[0].zero_(),
    "raw": lambda x: x.array.__setitem__(..., 2.0),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("layer", ["silu and dropout", "rms norm", "causal attention"])
def test_mutating_a_layer_input_preserves_downstream_gradients(layer, write, monkeypatch):
    enable_attention_recomputation(monkeypatch)
    (x, w), head = make_inputs(2, 2, 3, 4), anygrad.ones(4, requires_grad=True)
    result = LAYERS[layer](hidden := x + 1, w)
    loss = (result @ head).sum()
    WRITES[write](hidden)
    assert_close(grad(loss, head), [result.sum((0, 1, 2))])


def test_compiled_mutation_of_a_norm_input_invalidates_only_its_gradient():
    double = anygrad.compile(lambda x: x.mul_(2).sum(), fullgraph=True)
    for _ in range(4):
        double(anygrad.ones(3, 4))
    x, w = make_inputs(3, 4)
    result = F.rms_norm(x, (4,))
    loss = (result @ w).sum()
    double(x.detach())
    assert_close(grad(loss, w, retain_graph=True), [result.sum(0)])
    with pytest.raises(RuntimeError, match="changed in place"):
        grad(loss, x)


def test_updating_norm_parameters_preserves_downstream_gradients():
    (x, head), norm = make_inputs(8, 4), nn.BatchNorm1d(4)
    optimizer = anygrad.optim.SGD(norm.parameters(), 0.1)
    for _ in range(8):  # Enough iterations for the update to be compiled.
        result = norm(x)
        loss = (result @ head).sum()
        loss.backward(retain_graph=True, inputs=list(norm.parameters()))
        optimizer.step()
        assert_close(grad(loss, head), [result.sum(0)])


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("dtype", [bool, np.float32])
@pytest.mark.parametrize("shape", [(3, 3), (2, 2, 3, 3)])
def test_overwriting_the_attention_mask_before_backward_preserves_gradients(
    shape, dtype, monkeypatch
):
    enable_attention_recomputation(monkeypatch)
    (x, _), mask = make_inputs(2, 2, 3, 4), np.tril(np.ones(shape, dtype))
    losses = [
        F.scaled_dot_product_attention(x, x, x, anygrad.from_numpy(mask)).sin().sum()
        for _ in range(2)
    ]
    expected = grad(losses[0], x)
    mask[...] = 1
    assert_close(grad(losses[1], x), expected)


def test_dropout_preserves_dtype_with_a_numpy_probability():
    assert F.dropout(anygrad.ones(3), np.float64(0.5)).dtype is anygrad.float32


def test_checkpoint_detects_mutation_of_its_input():
    hidden = F.gelu(anygrad.randn(3, requires_grad=True))
    loss = checkpoint(anygrad.sin, hidden).sum()
    hidden.detach().add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


@pytest.mark.parametrize("layer", ["tanh gelu", "layer norm", "group norm", "causal attention"])
def test_layer_in_a_compiled_function_gives_eager_gradients(layer, monkeypatch):
    enable_attention_recomputation(monkeypatch)

    def compute_loss(hidden, w):
        return (LAYERS[layer](hidden * w, w) @ w).sin().sum()

    step = anygrad.compile(compute_loss, fullgraph=True)
    for _ in range(4):
        x, w = make_inputs(2, 2, 3, 4)
        assert_close(*(grad(f(F.gelu(x), w), (x, w)) for f in (step, compute_loss)))


@pytest.mark.parametrize("activation", [nn.GELU(), nn.GELU("tanh"), nn.SiLU()])
def test_gated_activation_derivative_saturates_for_large_inputs(activation):
    def compute_derivative(x):
        return grad(activation(x).sum(), x)[0]

    x = anygrad.tensor([-1e30, -200.0, 0.0, 200.0, 1e30], requires_grad=True)
    assert (
        compute_derivative(x).tolist()
        == compile_with_warmup(compute_derivative)(x).tolist()
        == [0, 0, 0.5, 1, 1]
    )
