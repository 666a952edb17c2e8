"""Hooks, custom gradients, transforms and other features compile or fall back to eager."""

import logging
from types import SimpleNamespace

import pytest
from compiler.compile_helpers import (
    BATCH_SHAPES,
    assert_falls_back,
    assert_matches_eager,
    call_with_random_inputs,
    make_small_model,
    make_training_step,
)

import anygrad
from anygrad import nn, optim
from anygrad.func import grad, vmap
from anygrad.nn import functional as F
from anygrad.utils.checkpoint import checkpoint


def make_sgd_step(model):
    return make_training_step(model, optim.SGD(model.parameters(), 0.1))


def make_gradient_reversal(config):
    class Reversal(anygrad.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0] * -config.scale

    return Reversal


@assert_matches_eager
def test_added_changed_and_removed_forward_hook_matches_eager(compile):
    model, config = make_small_model(), SimpleNamespace(scale=2.0)
    step = compile(make_sgd_step(model))
    yield from call_with_random_inputs(step, *BATCH_SHAPES, call_count=4)
    handle = model[0].register_forward_hook(lambda module, args, output: output * config.scale)
    yield from call_with_random_inputs(step, *BATCH_SHAPES, call_count=4)
    config.scale = 0.5
    yield from call_with_random_inputs(step, *BATCH_SHAPES, call_count=4)
    handle.remove()
    yield from call_with_random_inputs(step, *BATCH_SHAPES, call_count=4)


@assert_matches_eager
def test_forward_hook_that_stores_activations(compile):
    model, activations = make_small_model(), {}
    step = compile(make_sgd_step(model))
    yield from call_with_random_inputs(step, *BATCH_SHAPES, call_count=4)
    model[0].register_forward_hook(lambda module, args, output: activations.update(first=output))
    for _ in call_with_random_inputs(step, *BATCH_SHAPES):
        yield activations


@assert_falls_back("hook")
def test_parameter_hook_falls_back(compile):
    model = make_small_model()
    step = compile(make_sgd_step(model))
    yield from call_with_random_inputs(step, *BATCH_SHAPES, call_count=4)
    with model[0].weight.register_hook(lambda grad: grad * 5):
        yield from call_with_random_inputs(step, *BATCH_SHAPES)
    yield from call_with_random_inputs(step, *BATCH_SHAPES)


@assert_matches_eager
def test_output_hook_matches_eager(compile):
    model = compile(make_small_model())
    for output in call_with_random_inputs(model, (4, 3)):
        output.register_hook(lambda grad: grad * 5)
        output.sum().backward()
        yield model[0].weight.grad


@assert_matches_eager
def test_custom_function_inside_a_step_matches_eager(compile):
    config, w = SimpleNamespace(scale=2.0), anygrad.randn(3, requires_grad=True)
    function = make_gradient_reversal(config)
    step = compile(lambda x: anygrad.autograd.grad(function.apply(w * x).sum(), w))
    for config.scale in (2.0, 3.0):
        yield from call_with_random_inputs(step, 3)


@assert_falls_back("backward")
def test_custom_function_in_an_output_graph_falls_back(compile):
    w = anygrad.randn(3, requires_grad=True)
    function = make_gradient_reversal(SimpleNamespace(scale=2.0))
    for result in call_with_random_inputs(compile(lambda x: function.apply(w * x)), 3):
        yield anygrad.autograd.grad(result.sum(), w)


@pytest.mark.parametrize("is_outermost", [True, False])
@assert_matches_eager
def test_vmap_of_grad_matches_eager(compile, is_outermost):
    config = SimpleNamespace(scale=2.0)
    grad_function = grad(lambda x: (x * config.scale).sin().sum())
    if is_outermost:
        step = compile(vmap(grad_function))
    else:
        yield from call_with_random_inputs(grad_function := compile(grad_function), 3)
        step = vmap(grad_function)
    for config.scale in (2.0, 3.0):
        yield from call_with_random_inputs(step, (4, 3))


@assert_matches_eager
def test_grad_of_a_compiled_function_matches_eager(compile):
    yield from call_with_random_inputs(grad(compile(lambda x: x.sin().sum())), 3)


@assert_matches_eager
def test_checkpointing_clipping_and_batch_norm_match_eager(compile):
    model = make_small_model(nn.Dropout(0.2))
    norm = nn.BatchNorm1d(2)
    optimizer = optim.SGD(model.parameters(), 0.1)

    @compile
    def step(x, y):
        optimizer.zero_grad()
        F.mse_loss(norm(checkpoint(model, x)), y).backward()
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return grad_norm

    for training in (True, False):
        norm.train(training)
        yield from call_with_random_inputs(step, *BATCH_SHAPES)
    yield model.state_dict(), norm.state_dict()


@assert_matches_eager
def test_default_dtype_is_guarded(compile):
    step = compile(lambda: anygrad.ones(2) / 3)
    yield from call_with_random_inputs(step)
    anygrad.set_default_dtype(anygrad.float64)
    try:
        yield from call_with_random_inputs(step)
    finally:
        anygrad.set_default_dtype(anygrad.float32)


@assert_matches_eager
def test_disabled_logger_call_compiles(compile):
    logger = logging.getLogger(__name__)
    yield from call_with_random_inputs(compile(lambda x: logger.debug("a step") or x + 1), 3)
