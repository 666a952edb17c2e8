"""Every scheduler matches PyTorch, compiles, and resumes from its saved state."""

import io
import math

import pytest
from numpy.testing import assert_allclose

import anygrad

SCHEDULES = {
    "step": lambda schedulers, optimizer: schedulers.StepLR(optimizer, 7, 0.8),
    "multi-step": lambda schedulers, optimizer: schedulers.MultiStepLR(
        optimizer, [0, 60, 10, 10], 0.5
    ),
    "exponential": lambda schedulers, optimizer: schedulers.ExponentialLR(optimizer, 0.97),
    "constant": lambda schedulers, optimizer: schedulers.ConstantLR(optimizer, total_iters=30),
    "linear": lambda schedulers, optimizer: schedulers.LinearLR(optimizer, 0.1, 0.7, 60),
    "polynomial": lambda schedulers, optimizer: schedulers.PolynomialLR(optimizer, 80, 2),
    "cosine": lambda schedulers, optimizer: schedulers.CosineAnnealingLR(optimizer, 30, 0.001),
    "restarts": lambda schedulers, optimizer: schedulers.CosineAnnealingWarmRestarts(
        optimizer, 7, 2, 0.001
    ),
    "equal restarts": lambda schedulers, optimizer: schedulers.CosineAnnealingWarmRestarts(
        optimizer, 12
    ),
    "lambda": lambda schedulers, optimizer: schedulers.LambdaLR(
        optimizer, lambda step: 1 / (1 + step)
    ),
    "multiplicative": lambda schedulers, optimizer: schedulers.MultiplicativeLR(
        optimizer, lambda step: 0.9 + step / 1000
    ),
    "one-cycle": lambda schedulers, optimizer: schedulers.OneCycleLR(optimizer, [0.1, 0.3], 100),
    "three phases": lambda schedulers, optimizer: schedulers.OneCycleLR(
        optimizer, 0.1, epochs=4, steps_per_epoch=26, anneal_strategy="linear", three_phase=True
    ),
    "fixed momentum": lambda schedulers, optimizer: schedulers.OneCycleLR(
        optimizer, 0.1, 100, pct_start=0.0, cycle_momentum=False
    ),
    "sequential": lambda schedulers, optimizer: schedulers.SequentialLR(
        optimizer,
        [
            schedulers.LinearLR(optimizer, 0.1, 1, 20),
            schedulers.CosineAnnealingLR(optimizer, 40),
            schedulers.LambdaLR(optimizer, lambda step: 0.9**step),
            schedulers.ConstantLR(optimizer),
            schedulers.CosineAnnealingWarmRestarts(optimizer, 4),
        ],
        [10, 45, 70, 80],
    ),
    "chained": lambda schedulers, optimizer: schedulers.ChainedScheduler(
        [
            schedulers.LinearLR(optimizer),
            schedulers.CosineAnnealingLR(optimizer, 100),
            schedulers.StepLR(optimizer, 30),
        ]
    ),
}
SCHEDULES_WITH_STEP_ARGUMENTS = {
    "plateau": lambda schedulers, optimizer: schedulers.ReduceLROnPlateau(
        optimizer, patience=3, factor=0.5, cooldown=2, min_lr=0.01
    ),
    "plateau, max": lambda schedulers, optimizer: schedulers.ReduceLROnPlateau(
        optimizer, "max", 0.3, 1, 0.1, "abs", eps=1e-4
    ),
    "fractional epochs": lambda schedulers, optimizer: schedulers.CosineAnnealingWarmRestarts(
        optimizer, 2, 3
    ),
}
STEP_ARGUMENTS = {
    "plateau": lambda step_index: [2 + math.sin(step_index) - step_index / 50],
    "plateau, max": lambda step_index: [math.sin(step_index) + step_index / 50],
    "fractional epochs": lambda step_index: [step_index / 4],
}


class TrainingRun:
    def __init__(self, name, library=anygrad, optimizer="SGD"):
        self.name = name
        self.a, self.b = (library.ones(1, dtype=library.float64, requires_grad=True) for _ in "ab")
        groups = [{"params": [self.a]}, {"params": [self.b], "lr": 0.2}]
        options = {"momentum": 0.5} if optimizer == "SGD" else {}
        self.optimizer = getattr(library.optim, optimizer)(groups, lr=0.05, **options)
        self.scheduler = (SCHEDULES | SCHEDULES_WITH_STEP_ARGUMENTS)[name](
            library.optim.lr_scheduler, self.optimizer
        )

    def run_step(self, *arguments):
        self.optimizer.zero_grad()
        (self.a + self.b).sum().backward()
        self.optimizer.step()
        self.scheduler.step(*arguments)

    def get_options(self):
        groups = self.optimizer.param_groups
        return [x for g in groups for x in (g["lr"], *g.get("betas", [g.get("momentum")]))]

    def iter_trajectory(self, step_indices, step=None):
        for step_index in step_indices:
            (step or self.run_step)(
                *STEP_ARGUMENTS.get(self.name, lambda step_index: [])(step_index)
            )
            yield [self.a.item(), self.b.item(), *self.get_options()]


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("name", SCHEDULES | SCHEDULES_WITH_STEP_ARGUMENTS)
def test_scheduler_matches_pytorch(name, optimizer):
    actual, expected = (
        TrainingRun(name, x, optimizer) for x in (anygrad, pytest.importorskip("torch"))
    )
    assert_allclose(
        list(actual.iter_trajectory(range(100))),
        list(expected.iter_trajectory(range(100))),
        rtol=0,
        atol=1e-12,
    )


@pytest.mark.parametrize("name", SCHEDULES)
def test_scheduler_in_a_compiled_step_matches_eager(name, capsys):
    run = TrainingRun(name)

    def train_step():
        print("tracing")
        run.run_step()

    compiled_trajectory = list(
        run.iter_trajectory(range(100), anygrad.compile(train_step, fullgraph=True))
    )
    assert_allclose(
        compiled_trajectory, list(TrainingRun(name).iter_trajectory(range(100))), rtol=0, atol=1e-12
    )
    assert capsys.readouterr().out.count("tracing") <= 3


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("name", SCHEDULES | SCHEDULES_WITH_STEP_ARGUMENTS)
def test_load_state_dict_restores_lr_and_momentum(name):
    original, restored, file = TrainingRun(name), TrainingRun(name), io.BytesIO()
    list(original.iter_trajectory(range(40)))
    anygrad.save(original.scheduler.state_dict(), file)
    restored.scheduler.load_state_dict(anygrad.load(io.BytesIO(file.getvalue())))
    assert restored.get_options() == original.get_options()
    for actual, expected in zip(
        restored.iter_trajectory(range(40, 100)),
        original.iter_trajectory(range(40, 100)),
        strict=True,
    ):
        assert actual[2:] == expected[2:]
