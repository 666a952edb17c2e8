"""A call that cannot be compiled returns the eager result, and warns once with the source line."""

import datetime
import itertools
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from compiler.compile_helpers import (
    BATCH_SHAPES,
    WARMUP_CALL_COUNT,
    assert_falls_back,
    call_with_random_inputs,
    make_small_model,
    make_training_step,
)

import anygrad

COUNT = 0


@pytest.mark.parametrize(
    "read_value",
    [
        lambda x: x.sum().item(), lambda x: 1 if x.sum() > 0 else 2, lambda x: x.tolist()[0],
        lambda x: float(x.numpy()[0]), lambda x: len(f"{x[0]:.3f}"), lambda x: len(str(x)),
        lambda x: x[x > 0].sum(), lambda x: len(x.nonzero()), lambda x: math.sin(x[0]),
    ],
)  # fmt: skip
@assert_falls_back("reads a tensor's values|depends on values")
def test_reading_a_tensor_value_in_python_falls_back(compile, read_value):
    state = anygrad.zeros(3)

    @compile
    def step(x):
        state.add_(x)
        return state.mul_(0.5) * read_value(x)

    yield from call_with_random_inputs(step, 3)


@assert_falls_back("reads a tensor's values")
def test_item_in_a_training_step_falls_back(compile):
    model = make_small_model()
    eager_step = make_training_step(model, anygrad.optim.Adam(model.parameters()))

    @compile
    def step(x, y):
        loss = eager_step(x, y)
        return loss.item()  # reported

    yield from call_with_random_inputs(step, *BATCH_SHAPES)
    yield model.state_dict()


@pytest.mark.parametrize("source", ["numpy", "generator", "legacy", "python"])
@assert_falls_back("draws from")
def test_external_random_generator_falls_back(compile, source):
    np.random.seed(0), random.seed(0)
    rng, legacy = np.random.default_rng(0), np.random.RandomState(0)
    draw_random = {
        "numpy": lambda: np.random.rand(),
        "generator": lambda: rng.random(),
        "legacy": lambda: legacy.rand(),
        "python": lambda: random.random(),
    }[source]
    yield from call_with_random_inputs(
        compile(lambda x: x * 2 if draw_random() < 0.9 else x), 3, call_count=30
    )


@assert_falls_back("operating system")
def test_unseeded_generator_falls_back(compile):
    np.random.default_rng()

    @compile
    def step(x):
        return x * (np.random.default_rng().random() < 2)  # reported

    yield from call_with_random_inputs(step, 3)


@pytest.mark.parametrize("read_clock", [lambda: time.time(), lambda: datetime.datetime.now().year])
@assert_falls_back("reads the clock")
def test_reading_the_clock_falls_back(compile, read_clock):
    yield from call_with_random_inputs(compile(lambda x: x * (read_clock() > 0)), 3)


@assert_falls_back("reads a file")
def test_reading_a_file_falls_back(compile, tmp_path):
    path = tmp_path / "scale"
    step = compile(lambda x: x * float(path.read_text()))
    for text in "23":
        path.write_text(text)
        yield from call_with_random_inputs(step, 3)


@assert_falls_back("another thread")
def test_submitting_to_another_thread_falls_back(compile):
    state = anygrad.zeros(3)

    @compile
    def step(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(state.add_, 1).result()  # reported
        return x + state

    yield from call_with_random_inputs(step, 3)


@assert_falls_back("changes count")
def test_mutating_a_closure_variable_falls_back(compile):
    count = 0

    @compile
    def step(x):
        nonlocal count
        count += 1  # reported
        return x

    yield list(call_with_random_inputs(step, 3)), count


@assert_falls_back("changes COUNT")
def test_mutating_a_global_falls_back(compile, monkeypatch):
    monkeypatch.setitem(globals(), "COUNT", 0)

    @compile
    def step(x):
        global COUNT
        COUNT += 1  # reported
        return x * (COUNT > 4)

    yield list(call_with_random_inputs(step, 3)), COUNT


@assert_falls_back("changes .*is_odd")
def test_toggling_an_attribute_falls_back(compile):
    state = SimpleNamespace(is_odd=False)

    @compile
    def step(x):
        state.is_odd = not state.is_odd  # reported
        return x * state.is_odd

    yield from call_with_random_inputs(step, 3, call_count=10)


@assert_falls_back("can draw from counter")
def test_advancing_an_iterator_falls_back(compile):
    counter = itertools.count()

    @compile
    def step(x):
        return x * (next(counter) > 4)  # reported

    yield from call_with_random_inputs(step, 3, call_count=8)


@pytest.mark.parametrize("make_pair", [lambda a, b: [a, b], lambda a, b: {0: a, 1: b}])
@assert_falls_back("changes argument 0")
def test_replacing_items_of_an_argument_falls_back(compile, make_pair):
    @compile
    def replace_pair_items(pair):
        pair[0], pair[1] = pair[1], pair[0] + 1
        return pair[1]

    pair = make_pair(anygrad.zeros(3), anygrad.ones(3))
    for _ in range(WARMUP_CALL_COUNT):
        yield replace_pair_items(pair), pair


@assert_falls_back("changes the attributes of argument 0")
def test_setting_an_attribute_of_an_argument_falls_back(compile):
    @compile
    def step(x):
        x.doubled = x * 2  # reported
        return x.doubled

    for _ in range(WARMUP_CALL_COUNT):
        yield step(x := anygrad.randn(3)), x.doubled


@assert_falls_back(r"replaces the \.data of w")
def test_replacing_tensor_data_falls_back(compile):
    w = anygrad.ones(3, requires_grad=True)

    @compile
    def step(x):
        w.data = w.data - x  # reported

    for _ in call_with_random_inputs(step, 3):
        yield w


@assert_falls_back("before the call")
def test_backward_through_an_external_graph_falls_back(compile):
    w = anygrad.ones(3, requires_grad=True)

    @compile
    def step(hidden):
        hidden.square().sum().backward()  # reported

    for _ in range(WARMUP_CALL_COUNT):
        step(w * anygrad.randn(3))
        yield w.grad


@assert_falls_back("changes the autograd history of argument 0")
def test_differentiable_mutation_of_an_argument_falls_back(compile):
    w = anygrad.ones(3, requires_grad=True)
    step = compile(lambda x: x.mul_(w))
    for result in call_with_random_inputs(step, 3):
        yield anygrad.autograd.grad(result.sum(), w)


@assert_falls_back("catches an error")
def test_catching_an_index_error_falls_back(compile):
    table = anygrad.arange(3)

    @compile
    def step(index):
        try:
            return table[index]  # reported
        except IndexError:
            return -index

    yield [step(anygrad.tensor([index])) for index in (7, 7, 7, 7, 1, 7)]


@assert_falls_back("returns or stores a Holder")
def test_returning_an_unknown_class_falls_back(compile):
    class Holder:
        def __init__(self, value):
            self.value = value

    yield [
        holder.value
        for holder in list(call_with_random_inputs(compile(lambda x: Holder(x + 1)), 3))
    ]


@assert_falls_back("recompile limit; the last cause: argument 1 changed")
def test_constantly_changing_python_argument_falls_back(compile):
    step = compile(lambda x, call_index: x * call_index)
    yield [step(anygrad.ones(2), call_index) for call_index in range(25)]


@assert_falls_back("recompile limit; the last cause: a hyperparameter")
def test_specializing_on_a_changing_learning_rate_falls_back(compile):
    group = anygrad.optim.SGD([anygrad.ones(1, requires_grad=True)]).param_groups[0]
    step = compile(lambda x: x * math.sqrt(group["lr"]))
    for group["lr"] in range(25):
        yield step(anygrad.ones(2))
