"""Each epoch's factor is applied once, under `last_epoch` and under `get_lr`."""

import pytest

import anygrad
from anygrad import optim
from anygrad.optim import lr_scheduler, swa_utils

EPOCH_COUNT = 9
SCHEDULERS = {
    lr_scheduler.StepLR: (2, 0.5),
    lr_scheduler.MultiStepLR: ([0, 3, 3, 6], 0.5),
    lr_scheduler.ExponentialLR: (0.9,),
    lr_scheduler.ConstantLR: (0.25, 4),
    lr_scheduler.LinearLR: (0.1, 1.0, 5),
    lr_scheduler.PolynomialLR: (7, 2),
    lr_scheduler.CosineAnnealingLR: (4, 0.01),
    lr_scheduler.CosineAnnealingWarmRestarts: (2, 2),
    lr_scheduler.LambdaLR: (lambda epoch: 1 / (epoch + 1),),
    lr_scheduler.MultiplicativeLR: (lambda epoch: 1 - epoch / 20,),
    lr_scheduler.OneCycleLR: (2.0, EPOCH_COUNT),
    swa_utils.SWALR: (0.05, 5),
}
parametrize_schedulers = pytest.mark.parametrize("cls", SCHEDULERS, ids=lambda cls: cls.__name__)


def make_optimizer(state=None):
    optimizer = optim.SGD([anygrad.zeros(1, requires_grad=True)], lr=1.0)
    if state is not None:
        optimizer.load_state_dict(state)
    return optimizer


def run_schedulers(optimizer, schedulers, epoch_count):
    """Return the optimizer's state and its rate at the start of each epoch."""
    states = []
    for _ in range(epoch_count):
        states.append(optimizer.state_dict())
        for scheduler in schedulers:
            scheduler.step()
    return states, [state["param_groups"][0]["lr"] for state in states]


def test_step_lr_resumed_after_four_epochs():
    optimizer = make_optimizer()
    run_schedulers(optimizer, [lr_scheduler.StepLR(optimizer, 2, 0.5)], 4)
    resumed = lr_scheduler.StepLR(make_optimizer(optimizer.state_dict()), 2, 0.5, last_epoch=3)
    assert resumed.get_last_lr() == [0.25]


@parametrize_schedulers
@pytest.mark.parametrize("is_saved_before_step", [False, True])
def test_resuming_at_any_epoch_continues_the_schedule(cls, is_saved_before_step):
    optimizer = make_optimizer()
    states, expected = run_schedulers(optimizer, [cls(optimizer, *SCHEDULERS[cls])], EPOCH_COUNT)
    for epoch in range(1, EPOCH_COUNT):
        optimizer = make_optimizer(states[epoch - is_saved_before_step])
        scheduler = cls(optimizer, *SCHEDULERS[cls], last_epoch=epoch - 1)
        _, actual = run_schedulers(optimizer, [scheduler], EPOCH_COUNT - epoch)
        assert actual == pytest.approx(expected[epoch:])


def test_resuming_with_only_initial_lr_computes_the_rate():
    optimizer = make_optimizer()
    optimizer.param_groups[0]["initial_lr"] = 1.0
    assert lr_scheduler.StepLR(optimizer, 2, 0.5, last_epoch=6).get_last_lr() == [0.125]


def test_resuming_keeps_a_manually_changed_rate():
    optimizer = make_optimizer()
    optimizer.param_groups[0].update(initial_lr=1.0, lr=0.3)
    assert lr_scheduler.StepLR(optimizer, 2, 0.5, last_epoch=3).get_last_lr() == [0.3]


@pytest.mark.parametrize("is_saved_before_step", [False, True])
@pytest.mark.parametrize(
    "other", [lr_scheduler.ConstantLR, lr_scheduler.ExponentialLR, lr_scheduler.LinearLR]
)
def test_chained_schedulers_resume_together(other, is_saved_before_step):
    def make_schedulers(optimizer, last_epoch=-1):
        classes = (lr_scheduler.StepLR, other)
        return [cls(optimizer, *SCHEDULERS[cls], last_epoch=last_epoch) for cls in classes]

    optimizer = make_optimizer()
    states, expected = run_schedulers(optimizer, make_schedulers(optimizer), EPOCH_COUNT)
    for epoch in range(1, EPOCH_COUNT):
        optimizer = make_optimizer(states[epoch - is_saved_before_step])
        schedulers = make_schedulers(optimizer, epoch - 1)
        _, actual = run_schedulers(optimizer, schedulers, EPOCH_COUNT - epoch)
        assert actual == pytest.approx(expected[epoch:])


def test_get_lr_on_a_milestone_returns_the_current_rate():
    scheduler = lr_scheduler.MultiStepLR(make_optimizer(), [1], 0.1)
    scheduler.step()
    assert scheduler.get_lr() == [0.1]


@parametrize_schedulers
def test_get_lr_outside_step_returns_the_current_rates(cls):
    scheduler, restored = (cls(make_optimizer(), *SCHEDULERS[cls]) for _ in range(2))
    for _ in range(EPOCH_COUNT):
        assert scheduler.get_lr() == scheduler.get_last_lr()
        scheduler.step()
        restored.load_state_dict(scheduler.state_dict())
        assert restored.get_lr() == scheduler.get_last_lr()


def test_a_subclass_can_call_the_inherited_get_lr():
    class ClampedStepLR(lr_scheduler.StepLR):
        def get_lr(self):
            return [max(rate, 0.2) for rate in super().get_lr()]

    optimizer = make_optimizer()
    _, actual = run_schedulers(optimizer, [ClampedStepLR(optimizer, 1, 0.5)], 5)
    assert actual == [1, 0.5, 0.25, 0.2, 0.2]
