"""The arguments and results of a compiled function."""

import collections
import dataclasses
import types

import numpy as np
import pytest
from compiler.compile_helpers import (
    WARMUP_CALL_COUNT,
    assert_falls_back,
    assert_matches_eager,
    call_with_random_inputs,
    make_small_model,
)

import anygrad

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: object
    y: object


VIEWS = {
    "whole": lambda t: t,
    "transposed": lambda t: t.T,
    "rows": lambda t: t[1:],
    "other rows": lambda t: t[:-1],
    "strided": lambda t: t[::2, 1::2],
    "flattened copy": lambda t: t.T.reshape(-1),
    "element": lambda t: t[1, 2],
    "empty": lambda t: t[:0],
}


@assert_matches_eager
def test_alternating_shapes_dtypes_and_layouts_match_eager(compile):
    step = compile(lambda x: x * 2 + x.sum())
    transforms = [
        *VIEWS.values(),
        lambda t: t.double(),
        lambda t: t.long(),
        lambda t: t[0].expand(4, 4),
    ]
    for _ in range(3):
        yield [step(transform(anygrad.randn(4, 4) * 5)) for transform in transforms]


@pytest.mark.parametrize("write", [lambda x: x.mul_(2), lambda x: x.reshape(-1)[:1].add_(1)])
@assert_matches_eager
def test_mutating_a_view_argument_updates_its_base(compile, write):
    step = compile(write)
    for _ in range(3):
        for view in VIEWS.values():
            base = anygrad.randn(4, 4)
            yield step(view(base)), base


@assert_matches_eager
def test_mutation_invalidates_saved_tensors_as_in_eager(compile):
    state, w = anygrad.ones(3), anygrad.ones(3, requires_grad=True)
    step = compile(lambda x: (x.add_(1), state.add_(1)))
    for _ in range(WARMUP_CALL_COUNT):
        x = anygrad.ones(3)
        losses = [(w * x).sum(), (w * state).sum()]
        yield step(x)
        for loss in losses:
            with pytest.raises(RuntimeError, match="changed in place"):
                loss.backward()


@assert_matches_eager
def test_aliased_arguments_and_state_match_eager(compile):
    state = anygrad.ones(3)

    @compile
    def step(a, b):
        a.add_(1)
        state.mul_(0.5)
        return a * b + state

    for _ in range(3):
        x, y = anygrad.randn(3), anygrad.randn(3)
        for pair in [(x, y), (x, x), (x, x.detach()), (x, state), (state, y), (x, state.detach())]:
            yield step(*pair), x, y, state


@assert_matches_eager
def test_argument_identity_is_guarded(compile):
    step = compile(lambda a, b: a + 1 if a is b else a - b)
    yield from call_with_random_inputs(step, 3, 3)
    yield from call_with_random_inputs(lambda x: step(x, x), 3)


@assert_falls_back("memory that two of its tensors share")
def test_overlapping_arguments_fall_back(compile):
    step = compile(lambda a, b: a.add_(1) * b)
    yield from call_with_random_inputs(step, 3, 3)
    for _ in range(25):
        base = anygrad.randn(4)
        yield step(base[1:], base[:-1]), base
    yield from call_with_random_inputs(step, 3, 3)


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("wrap", [anygrad.from_numpy, lambda array: array])
@assert_falls_back("memory that two of its tensors share")
def test_argument_that_aliases_mutated_state_falls_back(compile, wrap):
    state = anygrad.ones(3)
    step = compile(lambda x: state.add_(1) * x)
    yield [step(wrap(np.ones(3, np.float32))) for _ in range(WARMUP_CALL_COUNT)]
    yield [step(wrap(state.numpy())) for _ in range(WARMUP_CALL_COUNT)]


@assert_matches_eager
def test_parameter_passed_as_an_argument_matches_eager(compile):
    w = anygrad.randn(3, requires_grad=True)
    step = compile(lambda a, b: (a * b * w).sum().backward())
    for _ in range(3):
        x, y = (anygrad.randn(3, requires_grad=True) for _ in range(2))
        for pair in [(x, y), (x, x), (w, y)]:
            w.grad = x.grad = y.grad = None
            step(*pair)
            yield w.grad, x.grad, y.grad


@assert_matches_eager
def test_swapping_state_tensors_matches_eager(compile):
    a, b = anygrad.randn(3, 3), anygrad.randn(3, 3)

    @compile
    def step():
        old = a.clone()
        a.copy_(b.T)
        b.copy_(old + 1)
        return old

    yield list(call_with_random_inputs(step)), a, b


CONTAINERS = {
    "tuple": (lambda x, y: (x, y), lambda b: b[0] - b[1]),
    "list": (lambda x, y: [x, [y, 2]], lambda b: b[0] - b[1][0] * b[1][1]),
    "dict": (lambda x, y: {"x": x, 1: (y,)}, lambda b: b["x"] - b[1][0]),
    "ordered": (lambda x, y: collections.OrderedDict(x=x, y=y), lambda b: b["x"] - b["y"]),
    "named": (Pair, lambda b: b.x - b.y),
    "dataclass": (Batch, lambda b: b.x - b.y),
    "namespace": (lambda x, y: types.SimpleNamespace(x=x, y=y), lambda b: b.x - b.y),
}


@pytest.mark.parametrize("container_type", CONTAINERS)
@assert_matches_eager
def test_container_arguments_and_results_match_eager(compile, container_type):
    make_container, read_container = CONTAINERS[container_type]
    step = compile(lambda batch: make_container(read_container(batch), read_container(batch) * 3))
    results = list(call_with_random_inputs(lambda x, y: step(make_container(x, y)), 3, 3))
    yield [(type(result), read_container(result)) for result in results]


@assert_matches_eager
def test_keyword_arguments_and_constant_results_match_eager(compile):
    step = compile(
        lambda x, self=1, *, shift=0: ([x * self + shift, None], "text", x.shape, x.dtype)
    )
    for _ in range(3):
        x = anygrad.randn(3)
        yield step(x), step(x, 2), step(x, self=3), step(shift=x, x=x + 1), step(x, shift=2)


@pytest.mark.parametrize("container_type", ["tuple", "list", "dict", "named"])
@assert_matches_eager
def test_raw_arrays_are_inputs(compile, container_type):
    make_container, read_container = CONTAINERS[container_type]
    w, rng = anygrad.ones(3), np.random.default_rng(0)

    @compile
    def step(batch, raw):
        items = batch.values() if container_type == "dict" else batch
        first = next(iter(items))
        return w * first + anygrad.tensor(raw) + (first - w) * len(raw) * raw.shape[0]

    for _ in range(WARMUP_CALL_COUNT):
        batch = make_container(rng.random(3), rng.random(3))
        yield step(batch, rng.integers(9, size=3)), read_container(batch), batch


@assert_falls_back("raw array argument")
def test_numpy_operation_on_a_raw_argument_falls_back(compile):
    @compile
    def step(raw):
        return anygrad.tensor(np.sqrt(raw) + raw[0]), raw  # reported

    yield [step(np.full(3, float(call_index))) for call_index in range(WARMUP_CALL_COUNT)]


@assert_matches_eager
def test_output_aliasing_matches_eager(compile):
    state = anygrad.zeros(4)

    @compile
    def make_aliased_outputs(x):
        y = x + state
        return x, x[1:], state[:2], y, y, y[::2], y.clone(), x.clone(), anygrad.zeros(2)

    for _ in range(WARMUP_CALL_COUNT):
        x = anygrad.randn(5)[1:]
        results = make_aliased_outputs(x)
        yield results[0] is x, results[3] is results[4]
        for result in results:
            result.add_(1)
        yield results, x, state


@assert_matches_eager
def test_backward_through_results_in_reverse_order_matches_eager(compile):
    model = make_small_model(anygrad.nn.Dropout(0.3))

    @compile
    def forward(x):
        y = anygrad.cat([model(x), x[:, :1]], 1).log_softmax(1) + 1
        y[0] *= 2
        return y[:, 1:], y.amax(1)

    sources = [anygrad.randn(4, 3, requires_grad=True) for _ in range(WARMUP_CALL_COUNT)]
    for sliced, maximum in reversed([forward(source * 2) for source in sources]):
        (sliced.square().sum() + maximum.sum()).backward()
    yield [x.grad for x in (*sources, *model.parameters())]


@assert_matches_eager
def test_second_derivatives_through_a_result_match_eager(compile):
    step = compile(lambda x: (x.exp() * x).sum())
    for _ in range(WARMUP_CALL_COUNT):
        x = anygrad.randn(3, requires_grad=True)
        (gradient,) = anygrad.autograd.grad(step(x), x, create_graph=True)
        yield anygrad.autograd.grad(gradient.sum(), x)


@assert_matches_eager
def test_freed_or_mutated_graph_raises_as_in_eager(compile):
    w = anygrad.ones(3, requires_grad=True)

    @compile
    def step(x):
        freed_loss = (w * x).sum()
        freed_loss.backward()
        stale_loss = (w * w).sum()
        w.data.add_(1)
        return freed_loss, stale_loss

    for freed_loss, stale_loss in call_with_random_inputs(step, 3):
        with pytest.raises(RuntimeError, match="freed"):
            freed_loss.backward()
        with pytest.raises(RuntimeError, match="changed in place"):
            stale_loss.backward()
        yield freed_loss, stale_loss, w.grad


@assert_matches_eager
def test_view_created_under_no_grad_rejects_in_place_ops(compile):
    w = anygrad.ones(3, requires_grad=True)
    step = compile(anygrad.no_grad()(lambda: w[1:]))
    for view in call_with_random_inputs(step):
        with pytest.raises(RuntimeError, match="made under no_grad"):
            view.add_(1)
        yield view


@assert_matches_eager
def test_backward_through_a_recurrent_hidden_state_matches_eager(compile):
    w = anygrad.randn(3, 3, requires_grad=True)
    cell, hidden = compile(lambda h, x: (h @ w + x).tanh()), anygrad.zeros(3)
    for _ in range(WARMUP_CALL_COUNT):
        hidden = cell(hidden, anygrad.randn(3))
    hidden.sum().backward()
    yield w.grad
