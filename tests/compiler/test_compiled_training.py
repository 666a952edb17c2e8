"""Parameters, optimizers, schedules, gradients and random numbers in a compiled step."""

import contextlib
import copy
import pickle

import pytest
from compiler.compile_helpers import (
    BATCH_SHAPES,
    assert_falls_back,
    assert_matches_eager,
    call_with_random_inputs,
    get_call_counts,
    make_small_model,
    make_training_step,
)
from support import to_numpy

import anygrad
from anygrad import nn, optim
from anygrad.nn import functional as F
from anygrad.optim.lr_scheduler import LambdaLR, StepLR

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1, weight_decay=0.1),
    "nesterov": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, l1=0.01),
    "adamw": lambda p: optim.AdamW(p, 0.01, amsgrad=True),
}


def get_grads(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("name", OPTIMIZERS)
@assert_matches_eager
def test_training_matches_eager_after_assign_and_load_state_dict(compile, name):
    model = make_small_model()
    optimizer = OPTIMIZERS[name](model.parameters())
    step = compile(make_training_step(model, optimizer))
    yield from call_with_random_inputs(step, *BATCH_SHAPES)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    yield saved, get_grads(model)
    model[0].bias.assign(1.0)
    yield from call_with_random_inputs(step, *BATCH_SHAPES, call_count=2)
    model.load_state_dict(saved[0])
    yield from call_with_random_inputs(step, *BATCH_SHAPES, call_count=2)
    optimizer.load_state_dict(saved[1])
    yield from call_with_random_inputs(step, *BATCH_SHAPES)
    yield model.state_dict(), optimizer.state_dict()


CHANGES = {
    "eval": lambda model, optimizer: model.eval(),
    "one layer's eval": lambda model, optimizer: model[2].eval(),
    "rate of dropout": lambda model, optimizer: setattr(model[2], "p", 0.1),
    "swap": lambda model, optimizer: model.__setitem__(1, nn.ReLU()),
    "append": lambda model, optimizer: model.append(nn.Sigmoid()),
    "freeze": lambda model, optimizer: model[0].requires_grad_(False),
    "no bias": lambda model, optimizer: setattr(model[0], "bias", None),
    "new weight": lambda m, optimizer: setattr(m[0], "weight", nn.Parameter(anygrad.ones(5, 3))),
    "new data": lambda model, optimizer: setattr(model[0].bias, "data", anygrad.ones(5)),
    "instance forward": lambda model, optimizer: setattr(model[1], "forward", anygrad.sin),
    "decay on": lambda model, optimizer: optimizer.param_groups[0].update(weight_decay=0.5),
    "momentum on": lambda model, optimizer: optimizer.param_groups[0].update(momentum=0.5),
    "maximize": lambda model, optimizer: optimizer.param_groups[0].update(maximize=True),
    "new group": lambda model, optimizer: optimizer.add_param_group({"params": model[3].weight}),
    "removed parameter": lambda model, optimizer: optimizer.param_groups[0]["params"].pop(),
}


@pytest.mark.parametrize("name", CHANGES)
@assert_matches_eager
def test_model_or_optimizer_change_between_calls_matches_eager(compile, name):
    model = make_small_model(nn.Dropout(0.5))
    optimizer = optim.SGD(model[0].parameters(), 0.1)
    eager_step = make_training_step(model, optimizer)
    step = compile(lambda x, y: model.zero_grad() or eager_step(x, y))
    yield from call_with_random_inputs(step, *BATCH_SHAPES, call_count=4)
    CHANGES[name](model, optimizer)
    yield from call_with_random_inputs(step, *BATCH_SHAPES, call_count=5)
    yield model.state_dict(), get_grads(model)


@assert_matches_eager
def test_grad_mode_and_parameter_dtype_are_guarded(compile):
    model = make_small_model()
    step = compile(lambda x: model(x.to(model[0].weight.dtype)))
    for mode in (anygrad.enable_grad, anygrad.no_grad, anygrad.enable_grad):
        with mode():
            yield from call_with_random_inputs(step, (4, 3), call_count=4)
    model.double()
    yield from call_with_random_inputs(step, (4, 3))


@assert_matches_eager
def test_steps_that_set_the_training_mode_match_eager(compile):
    model = make_small_model(nn.Dropout(0.5))
    eager_step = make_training_step(model, optim.Adam(model.parameters()))
    train_step = compile(lambda x, y: model.train() and eager_step(x, y))
    predict = compile(anygrad.no_grad()(lambda x: model.eval()(x)))
    for _ in range(3):
        yield from call_with_random_inputs(train_step, *BATCH_SHAPES, call_count=4)
        yield from call_with_random_inputs(predict, (4, 3), call_count=4)


@assert_matches_eager
def test_freezing_inside_the_step_matches_eager(compile):
    model = make_small_model()
    eager_step = make_training_step(model, optim.SGD(model.parameters(), 0.1))

    @compile
    def step(x, y):
        model[0].requires_grad_(False)
        eager_step(x, y)
        model[0].requires_grad_(True)
        return eager_step(x, y)

    yield from call_with_random_inputs(step, *BATCH_SHAPES)
    yield model.state_dict(), [p.requires_grad for p in model.parameters()]


@pytest.mark.parametrize("is_inside", [False, True])
def test_scheduler_causes_no_retrace(is_inside):
    weight = anygrad.zeros((), requires_grad=True)
    optimizer = optim.SGD([weight], lr=1.0)
    scheduler = LambdaLR(optimizer, lambda epoch: epoch)

    @anygrad.compile(fullgraph=True)
    def step():
        optimizer.zero_grad()
        (-weight).backward()
        optimizer.step()
        learning_rate = optimizer.param_groups[0]["lr"]
        if is_inside:
            scheduler.step()
        return learning_rate

    for call_index in range(30):
        learning_rate = step()
        assert (type(learning_rate), learning_rate) == (float, call_index)
        if not is_inside:
            scheduler.step()
    assert (weight.item(), scheduler.last_epoch, get_call_counts(step)) == (435, 30, (28, 2))


@assert_matches_eager
def test_two_optimizers_with_schedulers_match_eager(compile):
    models = [make_small_model(nn.Dropout()), make_small_model(nn.Dropout())]
    optimizers = [optim.Adam(model.parameters(), 0.01) for model in models]
    schedulers = [StepLR(optimizer, 2, 0.5) for optimizer in optimizers]

    @compile
    def step(x, y):
        for model, optimizer, scheduler in zip(models, optimizers, schedulers, strict=True):
            make_training_step(model, optimizer)(x, y)
            scheduler.step()

    yield from call_with_random_inputs(step, *BATCH_SHAPES, call_count=8)
    yield [model.state_dict() for model in models], [s.get_last_lr() for s in schedulers]


@assert_falls_back("after scheduler.step")
def test_scheduler_step_before_the_optimizer_falls_back(compile):
    model = make_small_model()
    optimizer = optim.SGD(model.parameters(), 0.1)
    scheduler, eager_step = StepLR(optimizer, 2, 0.5), make_training_step(model, optimizer)
    yield from call_with_random_inputs(
        compile(lambda x, y: scheduler.step() or eager_step(x, y)), *BATCH_SHAPES
    )


@assert_matches_eager
def test_branch_on_a_decaying_learning_rate_matches_eager(compile):
    model = make_small_model()
    optimizer = optim.SGD(model.parameters(), 0.1)
    eager_step = make_training_step(model, optimizer)

    @compile
    def step(x, y):
        for group in optimizer.param_groups:
            group["lr"] = max(group["lr"] * 0.8, 0.03)
        return eager_step(x, y), {"lr": group["lr"]}

    yield from call_with_random_inputs(step, *BATCH_SHAPES, call_count=12)


def subtract_in_place(p):
    with anygrad.no_grad():
        p -= 0.1 * p.grad
        p.grad.zero_()


def subtract_from_data(p):
    p.data -= 0.1 * p.grad.data
    p.grad = None


def add_to_data(p):
    p.data.add_(p.grad, alpha=-0.1)
    p.grad.data.zero_()


@pytest.mark.parametrize("apply_update", [subtract_in_place, subtract_from_data, add_to_data])
@pytest.mark.parametrize("is_argument", [False, True])
@assert_matches_eager
def test_manual_parameter_update_matches_eager(compile, apply_update, is_argument):
    w, b = anygrad.randn(3, 2, requires_grad=True), anygrad.zeros(2, requires_grad=True)

    def train_step(w, b, x, y):
        loss = ((x @ w + b - y) ** 2).mean()
        loss.backward()
        apply_update(w), apply_update(b)
        return loss

    step = compile(train_step if is_argument else lambda x, y: train_step(w, b, x, y))
    yield from call_with_random_inputs(
        (lambda x, y: step(w, b, x, y)) if is_argument else step, *BATCH_SHAPES
    )
    yield w, b, w.grad, b.grad


@assert_matches_eager
def test_pytorch_style_optimizer_matches_eager(compile):
    class Averaging(optim.Optimizer):
        @anygrad.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    if not state:
                        state["step"], state["sum"] = 0, anygrad.zeros_like(p)
                    state["step"] += 1
                    p -= group["lr"] * state["sum"].add_(p.grad) / state["step"] ** 0.5

    model = make_small_model()
    step = compile(make_training_step(model, Averaging(model.parameters(), {"lr": 0.1})))
    yield from call_with_random_inputs(step, *BATCH_SHAPES)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("is_inside", [False, True])
@assert_matches_eager
def test_gradient_accumulation_matches_eager(compile, set_to_none, is_inside):
    model = make_small_model()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.5)

    def apply_update():
        optimizer.step()
        optimizer.zero_grad(set_to_none)

    @compile
    def step(x, y, should_update):
        F.mse_loss(model(x), y).backward()
        if should_update:
            apply_update()

    for call_index in range(15):
        step(*map(anygrad.randn, BATCH_SHAPES), is_inside and call_index % 3 == 2)
        if call_index % 3 == 2 and not is_inside:
            apply_update()
        if call_index % 4 == 0:
            yield get_grads(model)
    yield model.state_dict()


@assert_matches_eager
def test_retained_gradients_and_results_are_never_overwritten(compile):
    model = make_small_model()
    step = compile(make_training_step(model, optim.SGD(model.parameters(), 0.1)))
    yield [(loss, get_grads(model)) for loss in call_with_random_inputs(step, *BATCH_SHAPES)]


@assert_matches_eager
def test_lazy_gradient_is_correct_after_its_inputs_change(compile):
    model = make_small_model()
    optimizer = optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
    step = compile(make_training_step(model, optimizer))
    for _ in range(5):
        x, y = map(anygrad.randn, BATCH_SHAPES)
        step(x, y)
    x.zero_(), model[2].weight.assign(3.0), optimizer.param_groups[0].update(lr=7.0)
    yield get_grads(model)
    assert model[0].weight.grad is model[0].weight.grad


@assert_matches_eager
def test_separately_compiled_backward_and_update_match_eager(compile):
    model = make_small_model()
    optimizer = optim.Adam(model.parameters(), 0.01)
    backward = compile(lambda x, y: model.zero_grad() or F.mse_loss(model(x), y).backward())
    apply_update = compile(optimizer.step)
    for _ in call_with_random_inputs(backward, *BATCH_SHAPES, call_count=7):
        model[0].weight.grad.mul_(0.5)
        apply_update()
    yield model.state_dict()


@assert_matches_eager
def test_gradient_penalty_matches_eager(compile):
    model = make_small_model()

    @compile
    def step(x):
        model.zero_grad()
        (gradient,) = anygrad.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        gradient.square().sum().backward()
        return x, x.grad

    for result in call_with_random_inputs(step, (4, 3)):
        yield result, get_grads(model)


@assert_matches_eager
def test_compiled_module_supports_the_module_interface(compile):
    inner = compile(make_small_model(nn.Dropout(0.5))).to(anygrad.float32)
    model = nn.Sequential(inner, nn.Tanh())
    step = make_training_step(model, optim.SGD(model.parameters(), 0.1))
    yield from call_with_random_inputs(step, *BATCH_SHAPES)
    model.eval()
    yield from call_with_random_inputs(step, *BATCH_SHAPES)
    inner[2].training, inner.description = True, 3
    yield from call_with_random_inputs(step, *BATCH_SHAPES)
    yield model.state_dict(), isinstance(inner, nn.Sequential), len(inner), inner.description
    for model_copy in (copy.deepcopy(inner), pickle.loads(pickle.dumps(inner))):
        model_copy[0].weight.assign(0.0)
        yield from call_with_random_inputs(model_copy, (4, 3), call_count=4)
    yield from call_with_random_inputs(inner, (4, 3), call_count=1)


@assert_matches_eager
def test_compiled_module_forwards_attribute_assignment(compile):
    layer = compile(nn.Dropout(0.5))
    for layer.p in (0.5, 0.1):
        yield from call_with_random_inputs(layer, 30)


def test_fit_accepts_a_compiled_module():
    data = (anygrad.randn(40, 3), anygrad.randn(40, 2))
    models = [model := make_small_model(), anygrad.compile(copy.deepcopy(model))]
    for model in models:
        optimizer = optim.SGD(model.parameters(), 0.1)
        anygrad.fit(model, F.mse_loss, optimizer, data, batch_size=4, shuffle=False)
    assert to_numpy(models[1][0].weight) == pytest.approx(to_numpy(models[0][0].weight), abs=1e-5)


@assert_matches_eager
def test_compiled_method_specializes_on_each_instance(compile):
    class Scaler(nn.Module):
        def __init__(self, scale):
            self.scale, self.layer = scale, nn.Linear(3, 2)

        @compile
        def forward(self, x):
            return self.layer(x) * self.scale

    models = [Scaler(2), Scaler(3)]
    for call_index in range(7):
        yield [model(anygrad.randn(4, 3)) for model in models]
        models[0].scale = 2 + (call_index > 3)


@assert_matches_eager
def test_random_numbers_advance_and_depend_on_the_seed(compile):
    generator = anygrad.Generator().manual_seed(5)
    step = compile(
        lambda: (anygrad.randn(3), anygrad.rand(5, generator=generator), anygrad.randperm(6))
    )
    for seed in (1, 1, 2**63 + 1):
        anygrad.manual_seed(seed)
        for result in call_with_random_inputs(step, call_count=4):
            yield result, anygrad.rand(2)


@assert_matches_eager
def test_manual_seed_inside_the_step_matches_eager(compile):
    step = compile(lambda: anygrad.manual_seed(3) and anygrad.rand(3))
    for result in call_with_random_inputs(step):
        yield result, anygrad.rand(2)


@pytest.mark.parametrize("label", [-1, 2, 10**12])
@assert_matches_eager
def test_invalid_label_raises_as_in_eager_and_updates_nothing(compile, label):
    model = make_small_model()
    optimizer = optim.Adam(model.parameters(), 0.01)

    @compile
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    valid_labels, invalid_labels, x = (
        anygrad.tensor([0, 1, 1]),
        anygrad.tensor([0, label, 1]),
        anygrad.randn(3, 3),
    )
    for _ in range(2):
        yield [step(x, valid_labels) for _ in range(5)]
        with pytest.raises(IndexError, match=str(label)) as error:
            step(x, invalid_labels).item()  # A GPU reports it at the next read.
        yield str(error.value), model.state_dict(), optimizer.state_dict()


@assert_matches_eager
def test_out_of_range_index_writes_nothing(compile):
    table = anygrad.zeros(4)

    @compile
    def step(index):
        table[index] += 1
        return table.sum()

    for index in (0, 1, -1, 3, 4, -5, 2):
        with pytest.raises(IndexError) if index in (4, -5) else contextlib.nullcontext():
            step(anygrad.tensor([index])).item()
        yield table


def test_compiled_function_follows_equal_step_counts_with_different_increments():
    weights = [anygrad.ones(1, requires_grad=True) for _ in range(2)]
    states = [anygrad.optim.Adam(weights).state[weight] for weight in weights]
    for state, step in zip(states, (0, 6), strict=True):
        state["step"] = step

    def increment_steps(x):
        states[0]["step"] += 3
        states[1]["step"] += 1
        return x * states[0]["step"] + states[1]["step"]

    compiled = anygrad.compile(increment_steps)
    for index in range(1, 9):
        assert compiled(anygrad.ones(())).item() == 4 * index + 6


def test_compiled_adam_follows_step_counts_that_diverge():
    def train_weights(compile):
        weights = [anygrad.ones(2, requires_grad=True) for _ in range(2)]
        optimizer = anygrad.optim.Adam(weights, lr=0.1)

        def run_step(weight_count):
            optimizer.zero_grad()
            sum(weight.square().sum() for weight in weights[:weight_count]).backward()
            optimizer.step()

        compiled_step = compile(run_step)
        for index in range(12):
            run_step(1) if index == 6 else compiled_step(2)
        return anygrad.cat(weights), [optimizer.state[weight]["step"] for weight in weights]

    (actual, step_counts), (expected, _) = map(train_weights, (anygrad.compile, lambda f: f))
    assert step_counts == [12, 11] and anygrad.allclose(actual, expected)
