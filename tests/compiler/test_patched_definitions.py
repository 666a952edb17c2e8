"""A compiled function detects patched functions and classes, anygrad's own included."""

import builtins
import contextlib
import gc
import math
import weakref
from unittest import mock

import numpy as np
import pytest
from compiler.compile_helpers import (
    BATCH_SHAPES,
    assert_falls_back,
    assert_matches_eager,
    call_with_random_inputs,
    get_call_counts,
    get_explanation,
    make_training_step,
)

import anygrad
from anygrad import nn, optim
from anygrad.compiler.tracing.guards import definitions, watchpoints
from anygrad.nn import functional as F


def create_model():
    return nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2))


def patch_with_double(owner, name):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: original(*args, **kwargs) * 2)


@contextlib.contextmanager
def replace_field(owner, name, value):
    original = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, original)


PATCHES = {
    "layer_class": lambda model: replace_field(model[1], "__class__", nn.Tanh),
    "functional": lambda model: patch_with_double(F, "relu"),
    "functional_by_builtin": lambda model: mock.patch.object(F, "relu", F.silu),
    "functional_by_layer": lambda model: mock.patch.object(anygrad, "tanh", nn.LeakyReLU(0.5)),
    "module_dict": lambda model: mock.patch.dict(vars(F), relu=F.silu),
    "function_in_layer": lambda model: patch_with_double(F, "linear"),
    "top_level_function": lambda model: patch_with_double(anygrad, "tanh"),
    "forward": lambda model: patch_with_double(nn.Linear, "forward"),
    "forward_code": lambda model: replace_field(
        nn.Linear.forward, "__code__", (lambda self, input: input @ self.weight.T).__code__
    ),
    "instance_forward": lambda model: patch_with_double(model[0], "forward"),
    "inherited_call": lambda model: patch_with_double(nn.Linear, "__call__"),
    "base_call": lambda model: patch_with_double(nn.Module, "__call__"),
    "tensor_method": lambda model: patch_with_double(anygrad.Tensor, "exp"),
    "tensor_operator": lambda model: patch_with_double(anygrad.Tensor, "__sub__"),
    "parameter_method": lambda model: patch_with_double(nn.Parameter, "sum"),
    "layer_constructor": lambda model: mock.patch.object(nn, "Sigmoid", nn.Tanh),
    "math": lambda model: patch_with_double(math, "cbrt"),
    "numpy": lambda model: patch_with_double(np, "hypot"),
    "builtin": lambda model: patch_with_double(builtins, "ord"),
    "shadowed_builtin": lambda model: mock.patch.dict(globals(), ord=len),
}


@pytest.mark.parametrize("name", PATCHES)
@assert_matches_eager
def test_applying_and_removing_a_patch_matches_eager(compile, name):
    model, x = create_model(), anygrad.randn(4, 3)

    @compile
    def step(x):
        hidden = anygrad.tanh(F.relu(model(x))).exp() - model[0].bias.sum()
        return nn.Sigmoid()(hidden) * math.cbrt(2) * float(np.hypot(1, 2)) * ord("a")

    before = [step(x) for _ in range(4)]
    with PATCHES[name](model):
        patched = [step(x) for _ in range(4)]
    assert not anygrad.allclose(before[0], patched[0])
    yield before, patched, step(x)


@assert_matches_eager
def test_state_of_a_patch_is_guarded(compile):
    model, scales, forward = create_model(), [2], nn.Linear.forward
    step = compile(lambda x: model(x))
    with mock.patch.object(nn.Linear, "forward", lambda self, x: forward(self, x) * scales[0]):
        for scales[0] in (2, 3):
            yield from call_with_random_inputs(step, (4, 3))


@assert_falls_back("functional.linear")
def test_mock_receives_every_call(compile):
    model = create_model()
    step = compile(lambda x: model(x))
    yield from call_with_random_inputs(step, (4, 3))
    with mock.patch.object(F, "linear", wraps=F.linear) as spy:
        yield from call_with_random_inputs(step, (4, 3))
    yield spy.call_count


@assert_matches_eager
def test_compiled_step_runs_a_patched_update(compile):
    model = create_model()
    step = compile(make_training_step(model, optim.SGD(model.parameters(), lr=0.1)))
    yield from call_with_random_inputs(step, *BATCH_SHAPES)
    with mock.patch.object(optim.SGD, "update", lambda self, p, grad, group: p.add_(grad)):
        yield from call_with_random_inputs(step, *BATCH_SHAPES, call_count=3)
    yield model.state_dict()


@pytest.mark.parametrize("is_on_instance", [False, True])
def test_eager_step_runs_a_patched_update(is_on_instance):
    weight = anygrad.zeros(2, requires_grad=True)
    weight.grad = anygrad.ones(2)
    optimizer, receivers = optim.SGD([weight], lr=1), []

    def patched_update(self, parameter, grad, group):
        receivers.append(self)
        parameter.add_(grad, alpha=10)

    def run_steps():
        for _ in range(10):
            optimizer.step()
        return weight.tolist()

    assert run_steps() == [-10, -10]
    target = (
        (optimizer, patched_update.__get__(optimizer))
        if is_on_instance
        else (optim.SGD, patched_update)
    )
    with mock.patch.object(target[0], "update", target[1]):
        assert run_steps() == [90, 90]
    assert receivers == [optimizer] * 10
    assert run_steps() == [80, 80]


def test_explain_names_the_patched_class():
    layer = nn.Linear(3, 2)
    step = anygrad.compile(lambda x: layer(x))
    list(call_with_random_inputs(step, 3))
    with patch_with_double(nn.Linear, "forward"):
        step(anygrad.ones(3))
    assert "Linear changed" in get_explanation(step)


def test_unrelated_patch_causes_no_retrace(monkeypatch):
    layer = nn.Linear(3, 2)
    step = anygrad.compile(lambda x: layer(x))
    list(call_with_random_inputs(step, 3, call_count=3))
    monkeypatch.setattr(F, "gelu", F.relu)
    monkeypatch.setattr(nn.Linear, "extra_repr", lambda self: "")
    list(call_with_random_inputs(step, 3, call_count=3))
    assert get_call_counts(step) == (4, 2)


@assert_matches_eager
def test_patch_is_detected_without_watchpoints(compile, monkeypatch):
    monkeypatch.setattr(watchpoints, "_VERSION_OFFSET", None)
    monkeypatch.setattr(watchpoints, "_HAS_DICT_WATCHERS", False)
    monkeypatch.setattr(watchpoints, "_HAS_LENGTH_FIELD", False)
    offsets = dict.fromkeys(watchpoints._POINTER_OFFSETS)
    monkeypatch.setattr(watchpoints, "_POINTER_OFFSETS", offsets)
    model = create_model()
    step = compile(lambda x: model(x))
    for name in ("forward", "layer_class"):
        yield from call_with_random_inputs(step, (4, 3), call_count=3)
        with PATCHES[name](model):
            yield from call_with_random_inputs(step, (4, 3), call_count=3)


def test_library_scan_is_reused_until_a_namespace_changes(monkeypatch):
    monkeypatch.setattr(definitions, "_scan_cache", {})
    layer = nn.Linear(3, 2)

    def trace_and_list_scans():
        list(call_with_random_inputs(anygrad.compile(lambda x: layer(x)), 3, call_count=2))
        return [scan for scan in definitions._scan_cache.values() if scan.guards]

    trace_and_list_scans()
    scans = trace_and_list_scans()
    assert scans
    assert list(map(id, trace_and_list_scans())) == list(map(id, scans))
    monkeypatch.setattr(nn.Linear, "extra_repr", lambda self: "")
    assert list(map(id, trace_and_list_scans())) != list(map(id, scans))


@assert_matches_eager
def test_function_attribute_added_after_a_cached_scan_is_guarded(compile):
    def step(x, is_scaled):
        return F.relu(x) * (F.relu.scale if is_scaled else 1)

    x, unscaled_step, scaled_step = anygrad.ones(2), compile(step), compile(step)
    yield [unscaled_step(x, False) for _ in range(4)]
    for scale in (2, 3):
        with mock.patch.object(F.relu, "scale", scale, create=True):
            yield [scaled_step(x, True) for _ in range(4)]


def test_scan_cache_does_not_keep_a_patch_alive():
    layer = nn.Linear(3, 2)
    with patch_with_double(nn.Linear, "forward"):
        reference = weakref.ref(nn.Linear.forward)
        list(call_with_random_inputs(anygrad.compile(lambda x: layer(x)), 3, call_count=3))
    gc.collect()
    assert reference() is None
