import pickle

import pytest

import anygrad
from anygrad import optim
from anygrad.optim.lr_scheduler import (
    ChainedScheduler,
    ConstantLR,
    CosineAnnealingLR,
    LambdaLR,
    LinearLR,
    LRScheduler,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    SequentialLR,
    StepLR,
)

SCHEDULES = [
    ("StepLR", (2, 0.5), [1, 1, 0.5, 0.5, 0.25, 0.25, 0.125, 0.125]),
    ("LambdaLR", (lambda step: 1 / (step + 1),), [1 / n for n in range(1, 9)]),
    ("LambdaLR", ([lambda step: step / 8] * 2,), [n / 8 for n in range(8)]),
    ("MultiStepLR", ([2, 5, 5], 0.5), [1, 1, 0.5, 0.5, 0.5, 0.125, 0.125, 0.125]),
    ("ConstantLR", (0.25, 5), [0.25] * 5 + [1] * 3),
]
parametrize_schedules = pytest.mark.parametrize(("name", "arguments", "factors"), SCHEDULES)


def make_two_group_optimizer(library=anygrad):
    a, b = (library.zeros(1, requires_grad=True) for _ in range(2))
    return library.optim.SGD([{"params": [a]}, {"params": [b], "lr": 4.0}], lr=1.0)


def get_lrs(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def iter_lrs(scheduler, step_count):
    for _ in range(step_count):
        assert scheduler.get_last_lr() == get_lrs(scheduler.optimizer)
        yield get_lrs(scheduler.optimizer)
        scheduler.optimizer.step()
        scheduler.step()


@parametrize_schedules
@pytest.mark.parametrize("library", ["anygrad", "torch"])
def test_lrs_match_expected_values_after_resuming_from_last_epoch(
    library, name, arguments, factors
):
    library = pytest.importorskip(library)
    schedule, optimizer = (
        getattr(library.optim.lr_scheduler, name),
        make_two_group_optimizer(library),
    )
    first = list(iter_lrs(schedule(optimizer, *arguments), 3))
    rest = list(iter_lrs(schedule(optimizer, *arguments, last_epoch=2), 5))
    assert first + rest == [[factor, 4 * factor] for factor in factors]


@parametrize_schedules
def test_load_state_dict_restores_lrs(name, arguments, factors):
    original, restored = (
        getattr(optim.lr_scheduler, name)(make_two_group_optimizer(), *arguments) for _ in range(2)
    )
    first = list(iter_lrs(original, 3))
    restored.load_state_dict(pickle.loads(pickle.dumps(original.state_dict())))
    assert first + list(iter_lrs(restored, 5)) == [[factor, 4 * factor] for factor in factors]


@parametrize_schedules
@pytest.mark.parametrize("is_inside", [False, True], ids=["outside", "inside"])
def test_compiled_step_uses_the_scheduled_lr(name, arguments, factors, is_inside):
    optimizer = make_two_group_optimizer()
    scheduler = getattr(optim.lr_scheduler, name)(optimizer, *arguments)
    (w,) = optimizer.param_groups[0]["params"]

    def train_step():
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()
        if is_inside:
            scheduler.step()

    compiled_step = anygrad.compile(train_step, fullgraph=True)
    for count in range(1, 9):
        compiled_step()
        if not is_inside:
            scheduler.step()
        assert w.item() == pytest.approx(-sum(factors[:count]))


def test_subclass_can_read_step_count():
    class Warmup(optim.lr_scheduler._LRScheduler):
        def get_lr(self):
            return [rate * min(self._step_count / 4, 1) for rate in self.base_lrs]

    scheduler = Warmup(make_two_group_optimizer())
    assert isinstance(scheduler, LRScheduler)
    assert [first for first, _ in iter_lrs(scheduler, 5)] == [0.25, 0.5, 0.75, 1, 1]


@pytest.mark.parametrize(
    ("make_scheduler", "expected"),
    [
        (lambda o: CosineAnnealingLR(o, 2), [1, 0.5, 0, 0.5, 1]),
        (lambda o: LinearLR(o, 0.3, 0, 3), [0.3, 0.2, 0.1, 0, 0]),
        (lambda o: LinearLR(o, total_iters=0), [1, 1]),
        (lambda o: ConstantLR(o, 0, 2), [0, 0, 1]),
        (
            lambda o: OneCycleLR(o, 3, 4, pct_start=0.25, anneal_strategy="linear", div_factor=1e9),
            [3, 2, 1, 0],
        ),
        (lambda o: SequentialLR(o, [LinearLR(o), StepLR(o, 1, 0.5)], [0]), [1, 0.5]),
        (
            lambda o: SequentialLR(o, [ConstantLR(o), StepLR(o, 1, 0.5)], [1], last_epoch=1),
            [0.5, 0.25],
        ),
        (
            lambda o: SequentialLR(
                o,
                [ConstantLR(o, 0.1), ChainedScheduler([StepLR(o, 1, 0.5), ConstantLR(o, 0.5, 2)])],
                [1],
            ),
            [0.1, 0.5, 0.25, 0.25],
        ),
    ],
)
def test_lrs_match_expected_values_in_edge_cases(make_scheduler, expected):
    scheduler = make_scheduler(make_two_group_optimizer())
    assert [first for first, _ in iter_lrs(scheduler, len(expected))] == pytest.approx(expected)


def test_one_cycle_raises_after_total_steps():
    scheduler = OneCycleLR(make_two_group_optimizer(), 1, epochs=2, steps_per_epoch=5)
    list(iter_lrs(scheduler, 10))
    with pytest.raises(ValueError, match="11 times, but total_steps is 10"):
        scheduler.step()


def test_reduce_lr_on_plateau_reduces_after_patience_is_exceeded():
    scheduler = ReduceLROnPlateau(make_two_group_optimizer(), factor=0.5, patience=1, min_lr=[0, 3])
    actual = []
    for loss in [3, 2, 2, 2, 1, float("nan"), 1]:
        scheduler.step(anygrad.tensor(loss))
        actual.append(scheduler.get_last_lr())
    assert actual == [[1, 4]] * 3 + [[0.5, 3]] * 3 + [[0.25, 3]]
    with pytest.raises(RuntimeError, match="outside the compiled function"):
        anygrad.compile(lambda: scheduler.step(1.0), fullgraph=True)()


@pytest.mark.parametrize(
    ("mode", "metrics", "expected"),
    [
        ("min", [-5] * 4, 0.1),
        ("max", [-5] * 4, 0.1),
        ("min", [-5, -4.9999, -4.9998, -5.0001], 0.1),
        ("max", [-5, -5.0001, -5.0002, -4.9999], 0.1),
        ("min", [-5, -6, -7, -8], 1),
        ("max", [-8, -7, -6, -5], 1),
        ("min", [0] * 4, 0.1),
    ],
)
def test_plateau_threshold_is_relative_to_the_metric_magnitude(mode, metrics, expected):
    scheduler = ReduceLROnPlateau(make_two_group_optimizer(), mode, patience=2)
    for metric in metrics:
        scheduler.step(metric)
    assert scheduler.get_last_lr()[0] == expected


def test_sequential_lr_is_unchanged_when_a_child_state_is_rejected():
    a, b = make_two_group_optimizer(), make_two_group_optimizer()
    source = SequentialLR(a, [StepLR(a, 1), StepLR(a, 2)], [3])
    scheduler = SequentialLR(b, [StepLR(b, 5), LinearLR(b)], [4])
    source.step()
    before = scheduler.state_dict()
    with pytest.raises(ValueError, match="LinearLR"):
        scheduler.load_state_dict(source.state_dict())
    assert scheduler.state_dict() == before


def test_lambda_lr_saves_callable_object_attributes():
    class Decay:
        def __init__(self, gamma):
            self.gamma = gamma

        def __call__(self, step):
            return self.gamma**step

    scheduler = LambdaLR(make_two_group_optimizer(), Decay(0.9))
    scheduler.load_state_dict(LambdaLR(make_two_group_optimizer(), Decay(0.5)).state_dict())
    scheduler.step()
    assert scheduler.get_last_lr() == [0.5, 2]


def test_negative_lr_raises_and_leaves_the_scheduler_unchanged():
    scheduler = LambdaLR(
        make_two_group_optimizer(), [lambda step: 0.5**step, lambda step: 1 - 2 * step]
    )
    with pytest.raises(ValueError, match="lr must be 0 or more"):
        scheduler.step()
    assert (scheduler.get_last_lr(), scheduler.last_epoch) == ([1, 4], 0)


def test_lambda_lr_rejects_a_group_added_after_construction():
    scheduler = LambdaLR(make_two_group_optimizer(), lambda step: 1)
    scheduler.optimizer.add_param_group({"params": []})
    with pytest.raises(ValueError, match="after adding every group"):
        scheduler.step()


@pytest.mark.parametrize(
    ("make_scheduler", "error", "message"),
    [
        (lambda o: StepLR(o, 2.5), ValueError, "integer step_size"),
        (lambda o: StepLR(o, 1, last_epoch=-2), ValueError, "last_epoch >= -1"),
        (lambda o: LinearLR(o, total_iters=-1), ValueError, "total_iters >= 0"),
        (lambda o: LambdaLR(o, lambda step: anygrad.ones(2)), ValueError, "one-element"),
        (lambda o: ReduceLROnPlateau(o, patience=-1), ValueError, "patience >= 0"),
        (lambda o: ReduceLROnPlateau(o, threshold=-1), ValueError, "threshold >= 0"),
        (lambda o: ReduceLROnPlateau(o, min_lr=anygrad.ones(2)), ValueError, "min_lr"),
        (lambda o: StepLR(o, 0), ValueError, "step_size"),
        (lambda o: StepLR(o, 1, last_epoch=3), ValueError, "optimizer's state"),
        (lambda o: LambdaLR(o, [abs]), ValueError, "lr_lambda has 1 values for 2"),
        (lambda o: LambdaLR(o, 0.5), ValueError, "callable lr_lambda"),
        (lambda o: StepLR(o, 1).step(0.3), TypeError, "does not support epoch"),
        (lambda o: MultiStepLR(o, [7.5]), ValueError, "integer milestones"),
        (lambda o: CosineAnnealingLR(o, 0), ValueError, "T_max > 0"),
        (lambda o: LinearLR(o, 0), ValueError, "start_factor"),
        (lambda o: OneCycleLR(o, 1, epochs=3), ValueError, "steps_per_epoch"),
        (lambda o: OneCycleLR(o, [1], 9), ValueError, "max_lr has 1 values for 2"),
        (
            lambda o: OneCycleLR(optim.Adagrad(o.param_groups[0]["params"]), 1, 9),
            ValueError,
            "cycle_momentum=False",
        ),
        (lambda o: ReduceLROnPlateau(o, "least"), ValueError, "'min' or 'max'"),
        (
            lambda o: SequentialLR(o, [StepLR(o, 1)], [3]),
            ValueError,
            "0 milestones in ascending order",
        ),
        (
            lambda o: SequentialLR(o, [StepLR(make_two_group_optimizer(), 1)], []),
            ValueError,
            "same optimizer",
        ),
        (lambda o: ChainedScheduler([ReduceLROnPlateau(o)]), ValueError, "without a metric"),
        (lambda o: LambdaLR([], abs), TypeError, "optimizer"),
        (
            lambda o: StepLR(o, 1).load_state_dict(LambdaLR(o, abs).state_dict()),
            ValueError,
            "gamma",
        ),
    ],
)
def test_invalid_scheduler_arguments_raise_descriptive_errors(make_scheduler, error, message):
    with pytest.raises(error, match=message):
        make_scheduler(make_two_group_optimizer())
