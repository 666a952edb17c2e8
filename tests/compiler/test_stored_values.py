"""Each compiled call repeats the stores and appends of the traced call."""

import gc
import weakref
from collections import defaultdict
from types import SimpleNamespace

import pytest
from compiler.compile_helpers import (
    BATCH_SHAPES,
    assert_falls_back,
    assert_matches_eager,
    call_with_random_inputs,
    get_call_counts,
    make_small_model,
)

import anygrad
from anygrad import nn

CALL_COUNT = 9
LAST_VALUE = None


class RunningState:
    mean = None


class LayerWithAuxiliaryLoss(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        self.auxiliary_loss = y.square().mean()
        return y


@assert_matches_eager
def test_training_step_stores_and_appends_its_loss(compile):
    model = make_small_model(LayerWithAuxiliaryLoss(5, 5))
    model.losses, history = [], {"loss": [], "lr": []}
    optimizer = anygrad.optim.Adam(model.parameters(), lr=0.1)
    scheduler = anygrad.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    @compile
    def train_step(x, y):
        model.zero_grad()
        loss = nn.functional.mse_loss(model(x), y) + model[2].auxiliary_loss
        loss.backward()
        optimizer.step()
        model.last_loss = loss
        model.losses.append(loss.detach())
        history["loss"].append(loss)
        history["lr"].append(optimizer.param_groups[0]["lr"])

    for _ in call_with_random_inputs(train_step, *BATCH_SHAPES, call_count=CALL_COUNT):
        scheduler.step()
        assert history["loss"][-1] is model.last_loss
        yield model.last_loss, model[2].auxiliary_loss, model.losses, history


@pytest.mark.parametrize("is_returned", [False, True])
@assert_matches_eager
def test_appending_a_tensor_to_a_list(compile, is_returned):
    history = []

    @compile
    def append_doubled(x):
        history.append(y := x * 2)
        history.append((1, [x]))
        return y if is_returned else None

    yield list(call_with_random_inputs(append_doubled, 3)), history
    history.clear()
    yield list(call_with_random_inputs(append_doubled, 3)), history


@assert_matches_eager
def test_state_is_read_before_it_is_rebound(compile):
    state, entries, total = RunningState(), defaultdict(float), anygrad.zeros(3)

    @compile
    def update_state(x):
        global LAST_VALUE
        nonlocal total
        previous, LAST_VALUE = LAST_VALUE, (x + 1, [x])
        state.mean = x if state.mean is None else 0.9 * state.mean + x
        entries["sum"] += x
        total = total + state.mean
        return previous

    for external_change in (
        lambda: globals().update(LAST_VALUE=None),
        lambda: setattr(state, "mean", None),
        lambda: setattr(state, "mean", anygrad.ones(2, 3)),
        lambda: setattr(state, "__dict__", {"mean": total}),
        entries.clear,
        lambda: state.mean.zero_(),
    ):
        external_change()
        for previous in call_with_random_inputs(update_state, 3, call_count=CALL_COUNT):
            yield previous, state.mean, dict(entries), total


@assert_matches_eager
def test_stored_tensor_can_be_differentiated_after_the_call(compile):
    layer = LayerWithAuxiliaryLoss(3, 2)
    for y in call_with_random_inputs(compile(layer), (4, 3), call_count=CALL_COUNT):
        (y.sum() + layer.auxiliary_loss).backward()
        yield layer.weight.grad


@assert_matches_eager
def test_stored_list_is_the_returned_list(compile):
    state = SimpleNamespace()

    @compile
    def collect_values(x):
        state.values = []
        state.values.append(x * 2)
        return state.values

    for values in call_with_random_inputs(collect_values, 3, call_count=CALL_COUNT):
        yield values, values is state.values


@pytest.mark.parametrize("read", [len, sum, lambda history: history[0]])
@assert_falls_back("changes alias.items")
def test_appending_to_a_list_that_is_read_falls_back(compile, read):
    history = []
    alias = SimpleNamespace(items=history)

    @compile
    def append_and_read(x):
        history.append(x * 2)
        return x + read(alias.items)

    yield from call_with_random_inputs(append_and_read, 3, call_count=CALL_COUNT)


@assert_falls_back("changes aliases")
def test_appending_to_a_dict_item_that_an_alias_reads_falls_back(compile):
    history = {0: []}
    aliases = [history]

    @compile
    def append_and_read(x):
        history[0].append(x * 2)
        return x + len(aliases[0][0])

    yield from call_with_random_inputs(append_and_read, 3, call_count=CALL_COUNT)


@assert_matches_eager
def test_appending_to_a_defaultdict_item(compile):
    history = defaultdict(list)
    step = compile(lambda x: history["loss"].append(x * 2))
    for _ in range(2):
        yield list(call_with_random_inputs(step, 3)), dict(history)
        history.clear()


@pytest.mark.parametrize("aliased_index", range(3))
@assert_matches_eager
def test_argument_that_aliases_a_mutated_container_sees_the_mutation(compile, aliased_index):
    def make_containers():
        return [[], {"value": anygrad.randn(3)}, SimpleNamespace(value=anygrad.randn(3))]

    history, entries, state = containers = make_containers()

    @compile
    def store_and_read(x, other_history, other_entries, other_state):
        history.append(x)
        entries["value"], state.value = x * 2, x * 3
        return len(other_history) + other_entries["value"] + other_state.value

    for _ in range(CALL_COUNT):
        yield store_and_read(anygrad.randn(3), *make_containers())
    history.clear()
    arguments = make_containers()
    arguments[aliased_index] = containers[aliased_index]
    yield store_and_read(anygrad.randn(3), *arguments)


@assert_matches_eager
def test_store_of_the_current_list_is_repeated_for_an_equal_list(compile):
    state, shared_values = SimpleNamespace(values=None), [anygrad.randn(3)]

    @compile
    def store_shared_values(x):
        state.values = shared_values
        return x * 2

    for _ in range(2):
        state.values = None
        yield from call_with_random_inputs(store_shared_values, 3)
    state.values = list(shared_values)
    yield store_shared_values(anygrad.randn(3)), state.values is shared_values


@assert_falls_back("stores a SimpleNamespace that contains itself")
def test_storing_a_reference_cycle_falls_back(compile):
    nodes = []

    @compile
    def append_node(x):
        nodes.append(node := SimpleNamespace(value=x * 2))
        node.parent = node

    for _ in call_with_random_inputs(append_node, 3):
        yield nodes[-1].value, nodes[-1].parent is nodes[-1]


@assert_matches_eager
def test_stored_hyperparameter_is_a_float(compile):
    state, records = SimpleNamespace(), []
    optimizer = anygrad.optim.SGD([nn.Parameter(anygrad.ones(3))], lr=0.1)

    @compile
    def store_learning_rate(x):
        learning_rate = optimizer.param_groups[0]["lr"]
        state.logs = {"loss": x * 2, "lr": learning_rate}
        records.append(SimpleNamespace(lr=learning_rate))

    for _ in call_with_random_inputs(store_learning_rate, 3, call_count=CALL_COUNT):
        yield state.logs, records[-1].lr


def test_compiled_function_does_not_keep_stored_tensors_alive():
    state = SimpleNamespace()

    @anygrad.compile(fullgraph=True)
    def store_doubled(x):
        state.value = x * 2

    references = [
        weakref.ref(state.value)
        for _ in call_with_random_inputs(store_doubled, 3, call_count=CALL_COUNT)
    ]
    gc.collect()
    assert [reference() for reference in references[:-1]] == [None] * (CALL_COUNT - 1)
    assert get_call_counts(store_doubled) == (CALL_COUNT - 4, 4)
