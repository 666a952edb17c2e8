"""`fit`, `evaluate` and `predict` keep the modes that the user has set."""

from functools import partial

import numpy as np
import pytest

import anygrad
import anygrad.nn.functional as F
from anygrad import evaluate, fit, nn, optim, predict

X = np.random.default_rng(0).normal(40, 1, size=(16, 2))
DATA = X, np.zeros((16, 1))

pytestmark = pytest.mark.usefixtures("execution_mode")


def make_model():
    return nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(1.0), nn.Linear(2, 1))


def run_fit(model, loss_fn=F.mse_loss, **options):
    options = {"epochs": 3, "batch_size": 4, "validation_data": DATA} | options
    return fit(model, loss_fn, optim.SGD(model.parameters(), lr=0), DATA, **options)


def get_flags(model):
    return [module.training for module in model.modules()]


def test_submodules_in_eval_stay_in_eval():
    model = make_model()
    model[0].eval(), model[1].eval()
    history = run_fit(model, callbacks=len)
    evaluate(model, F.mse_loss, DATA), predict(model, X)
    assert model[0].running_mean.tolist() == [0, 0]
    assert history["loss"] == pytest.approx(history["val_loss"], rel=1e-5)
    assert get_flags(model) == [True, False, False, True]


def test_fit_switches_an_eval_model_to_training_mode():
    run_fit(model := make_model().eval())
    assert model[0].num_batches_tracked.item() == 12 and not any(get_flags(model))


def test_override_of_train_is_called():
    class FrozenStatistics(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    run_fit(model := FrozenStatistics(*make_model()))
    assert model[0].num_batches_tracked.item() == 0


def test_callback_mode_change_persists_across_resume(tmp_path):
    for epochs in (2, 4):
        model = make_model()

        def freeze_layer(history, layer=model[0]):
            if history.epochs == 1:
                layer.eval()

        run_fit(model, epochs=epochs, callbacks=freeze_layer, checkpoint=tmp_path / "run")
        assert model[0].num_batches_tracked.item() == 4 and not model[0].training


def test_callback_that_evaluates_the_model_does_not_end_training_mode():
    model = nn.Sequential(nn.BatchNorm1d(2).eval(), *make_model())
    run_fit(model, callbacks=lambda history: model.eval())
    assert [model[index].num_batches_tracked.item() for index in (0, 1)] == [0, 12]


class ModeDependentLoss(nn.Module):
    def __init__(self):
        self.register_buffer("step_count", anygrad.zeros(()))

    def forward(self, output, target, offset=1):
        if self.training:
            self.step_count.add_(1)
        return (output * 0).mean() + offset + 10 * self.training


WRAPPERS = {
    "module": lambda module: module,
    "partial": lambda module: partial(module, offset=1),
    "method": lambda module: module.forward,
    "closure": lambda module: lambda output, target: module(output, target),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_loss_module_is_validated_in_eval(wrap):
    module, metric = ModeDependentLoss(), ModeDependentLoss()
    history = run_fit(model := make_model(), wrap(module), metrics={"metric": metric}, epochs=1)
    assert history == {"loss": [11], "metric": [11], "val_loss": [1], "val_metric": [1]}
    assert evaluate(model, wrap(module), DATA) == {"loss": 1}
    assert module.training and module.step_count.item() == metric.step_count.item() == 4


def test_loss_module_in_eval_stays_in_eval():
    assert run_fit(make_model(), ModeDependentLoss().eval(), epochs=1)["loss"] == [1]


def test_buffers_of_a_loss_module_resume(tmp_path):
    for epochs in (1, 2):
        module = ModeDependentLoss()
        run_fit(make_model(), module, epochs=epochs, checkpoint=tmp_path / "run")
    assert module.step_count.item() == 8


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_sample_weight_updates_loss_and_metric_buffers_once_per_step(wrap):
    module, metric = ModeDependentLoss(), ModeDependentLoss()
    run_fit(make_model(), wrap(module), metrics={"metric": metric}, sample_weight=np.arange(16))
    assert module.step_count.item() == metric.step_count.item() == 12


def test_unit_sample_weights_match_unweighted_for_a_loss_that_reads_its_buffer():
    class AnnealedLoss(nn.Module):
        def __init__(self):
            self.register_buffer("scale", anygrad.ones(()))

        def forward(self, output, target):
            loss = self.scale.clone() * F.mse_loss(output, target)
            if self.training:
                self.scale.mul_(0.5)
            return loss

    model = make_model()
    expected = run_fit(model, AnnealedLoss())["loss"]
    actual = run_fit(model, AnnealedLoss(), sample_weight=np.ones(16))["loss"]
    assert actual == pytest.approx(expected, rel=1e-5)
