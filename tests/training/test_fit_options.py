"""Splits, early stopping, schedules, clipping, averaging, penalties, callbacks and Ctrl-C."""

import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import to_numpy

import anygrad
import anygrad.nn.functional as F
from anygrad import evaluate, fit, nn, optim
from anygrad.optim.lr_scheduler import LinearLR, OneCycleLR, ReduceLROnPlateau, StepLR
from anygrad.training import NonFiniteLossError, interrupts, predict, rows_of
from anygrad.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

X = np.random.default_rng(0).normal(size=(12, 3))
Y = X @ [[1.0], [-2.0], [0.5]]


def make_linear_model():
    model = nn.Linear(3, 1, bias=False)
    model.weight.assign(np.zeros((1, 3)))
    return model


def run_fit(model, data=(X, Y), lr=0.1, optimizer=None, schedule=None, **options):
    optimizer = optimizer or optim.SGD(model.parameters(), lr=lr)
    if schedule is not None:
        options["scheduler"] = schedule(optimizer)
    return fit(model, F.mse_loss, optimizer, data, **{"shuffle": False} | options)


def run_reference_sgd(rates, clip=np.inf):
    """Return the weights after each SGD step, on batches of 4 rows."""
    w, trajectory = np.zeros((1, 3)), []
    for step, rate in enumerate(rates):
        x, y = (rows[step % 3 * 4 :][:4] for rows in (X, Y))
        grad = (x @ w.T - y).T @ x / 2
        trajectory.append(w := w - rate * grad * min(1, clip / np.linalg.norm(grad)))
    return np.array(trajectory)


def test_split_is_shuffled_disjoint_and_seed_independent():
    rows = rows_of((np.zeros((100, 1)), np.arange(100)))
    training, held_out = (part.targets() for part in rows.split(0.2))
    anygrad.manual_seed(7)
    assert_array_equal(rows.split(0.2)[1].targets(), held_out)
    assert len(held_out) == 20 and sorted([*training, *held_out]) == list(range(100))
    assert held_out.min() < 25 and held_out.max() > 75


def test_validation_split_excludes_held_out_rows_from_training():
    training, held_out = (part.indices for part in rows_of((X, Y)).split(0.25))
    expected = run_fit(
        make_linear_model(),
        (X[training], Y[training]),
        validation_data=(X[held_out], Y[held_out]),
        epochs=2,
    )
    for data in [(X, Y), TensorDataset(X, Y), list(zip(*TensorDataset(X, Y).tensors, strict=True))]:
        assert run_fit(make_linear_model(), data, validation_split=0.25, epochs=2) == expected


def test_rows_take_composes():
    reversed_dataset = Subset(TensorDataset(X, Y), range(11, -1, -1))
    for rows in (rows_of((X, Y)).take(range(11, -1, -1)), rows_of(reversed_dataset)):
        taken = rows.take([0, 5, 5, 2]).take([3, 1, 2])
        assert_allclose(taken.targets(), Y[[9, 6, 6]], rtol=1e-6)
        loss = evaluate(make_linear_model(), F.mse_loss, taken)["loss"]
        assert loss == pytest.approx(np.mean(Y[[9, 6, 6]] ** 2))


def test_early_stopping_restores_the_best_weights_and_buffers():
    model, states = nn.Sequential(nn.BatchNorm1d(3), make_linear_model()), []

    def record_state(history):
        states.append({name: to_numpy(x) for name, x in model.state_dict().items()})

    options = {"validation_data": (X, Y / 2), "patience": 2, "callbacks": record_state}
    history = run_fit(model, lr=0.05, epochs=50, **options)
    assert 1 < history.best_epoch == np.argmin(history["val_loss"]) + 1 == history.epochs - 2
    for name, x in model.state_dict().items():
        assert_array_equal(to_numpy(x), states[history.best_epoch - 1][name])


def test_single_row_last_batch_is_dropped_for_batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(3), make_linear_model())
    run_fit(model, validation_split=0.25, batch_size=4, shuffle=True)
    assert model[0].num_batches_tracked.item() == 2


def test_monitor_without_patience_runs_all_epochs_and_restores_the_best():
    model, metrics = (
        make_linear_model(),
        {"closeness": lambda output, target: -(output - target).abs()},
    )
    options = {"validation_data": (X, Y / 2), "monitor": "val_closeness", "mode": "max"}
    history = run_fit(model, lr=0.3, epochs=8, metrics=metrics, **options)
    assert history.best_epoch == np.argmax(history["val_closeness"]) + 1 < history.epochs == 8
    assert evaluate(model, F.l1_loss, (X, Y / 2))["loss"] == pytest.approx(
        -max(history["val_closeness"])
    )


def test_divergence_restores_the_best_weights():
    model = make_linear_model()
    with pytest.raises(NonFiniteLossError) as caught:
        run_fit(model, lr=1e4, epochs=50, validation_data=(X, Y), monitor="val_loss")
    best = min(caught.value.history["val_loss"])
    assert evaluate(model, F.mse_loss, (X, Y))["loss"] == pytest.approx(best)


def test_schedulers_step_each_epoch_or_each_batch():
    for interval, rates in [(None, np.repeat([0.1, 0.05], 3)), ("batch", 0.1 / 2 ** np.arange(6))]:
        model, options = (
            make_linear_model(),
            {"batch_size": 4, "epochs": 2, "scheduler_interval": interval},
        )
        history = run_fit(model, schedule=lambda o: StepLR(o, 1, 0.5), **options)
        assert history["lr"] == pytest.approx(rates[::3])
        assert_allclose(to_numpy(model.weight), run_reference_sgd(rates)[-1], rtol=1e-5)


def test_one_cycle_steps_each_batch():
    optimizer = optim.SGD((model := make_linear_model()).parameters())
    scheduler = OneCycleLR(optimizer, 0.1, total_steps=9)
    run_fit(model, optimizer=optimizer, scheduler=scheduler, epochs=3, batch_size=4)
    assert scheduler.last_epoch == 9


def test_step_with_all_options_compiles_as_one_graph():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    scheduler = optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4)
    options = {"sample_weight": np.arange(12), "class_weight": "balanced", "metrics": "accuracy"}
    options |= {"scheduler": scheduler, "scheduler_interval": "batch", "ema": 0.5, "clip_norm": 1}
    data = X, (Y[:, 0] > 0).astype(int)
    history = fit(model, F.cross_entropy, optimizer, data, epochs=3, batch_size=4, **options)
    assert history["lr"] == pytest.approx(0.05 + 0.05 * np.cos(np.pi * np.array([0, 3, 2]) / 4))


def test_reduce_lr_on_plateau_monitors_the_validation_loss():
    options = {"validation_data": (X, -Y), "epochs": 4}
    history = run_fit(
        make_linear_model(), schedule=lambda o: ReduceLROnPlateau(o, patience=0), **options
    )
    assert history["lr"] == pytest.approx([0.1, 0.1, 0.01, 0.001])


def test_clip_norm_matches_reference_sgd():
    run_fit(model := make_linear_model(), batch_size=4, epochs=2, clip_norm=0.5)
    assert_allclose(to_numpy(model.weight), run_reference_sgd([0.1] * 6, clip=0.5)[-1], rtol=1e-4)


def test_ema_weights_are_used_for_validation_but_not_training():
    options = {"batch_size": 4, "epochs": 3, "validation_data": (X, Y)}
    history = run_fit(model := make_linear_model(), ema=0.8, **options)
    mean = np.average(run_reference_sgd([0.1] * 9), axis=0, weights=0.8 ** np.arange(9)[::-1])
    assert_allclose(to_numpy(model.weight), mean, rtol=1e-5)
    assert history["val_loss"][-1] == pytest.approx(np.mean((X @ mean.T - Y) ** 2), rel=1e-4)
    assert history["loss"] == pytest.approx(
        run_fit(make_linear_model(), **options)["loss"], rel=1e-5
    )


def test_ema_averages_buffers():
    run_fit(
        model := nn.Sequential(nn.BatchNorm1d(3, momentum=1), make_linear_model()),
        ema=0.5,
        batch_size=2,
    )
    expected = np.average(X.reshape(6, 2, 3).mean(1), axis=0, weights=0.5 ** np.arange(6)[::-1])
    assert_allclose(to_numpy(model[0].running_mean), expected, atol=1e-6)


def test_penalty_is_recorded_separately_from_the_loss():
    optimizer = optim.SGD(
        (model := make_linear_model()).parameters(), lr=0.1, weight_decay=0.5, l1=0.1
    )
    history = run_fit(model, optimizer=optimizer, epochs=5, validation_data=(X, Y))
    w = to_numpy(model.weight)
    assert history["penalty"][-1] == pytest.approx(0.25 * (w**2).sum() + 0.1 * abs(w).sum())
    assert history["val_loss"][-1] == pytest.approx(np.mean((X @ w.T - Y) ** 2), rel=1e-5)


def test_callback_can_enable_a_penalty_and_stop_training():
    optimizer = optim.SGD((model := make_linear_model()).parameters(), lr=0.1)
    callbacks = [lambda h: optimizer.param_groups[0].update(l1=0.1), lambda h: h.epochs == 3, len]
    history = run_fit(model, optimizer=optimizer, epochs=9, callbacks=callbacks)
    assert [penalty > 0 for penalty in history["penalty"]] == [False, True, True]


class InterruptingSGD(optim.SGD):
    """Raises SIGINT between the two parameter updates of its second step."""

    update_count, signal_count = 0, 2

    def update(self, *args):
        super().update(*args)
        self.update_count += 1
        for _ in range(self.signal_count if self.update_count == 3 else 0):
            signal.raise_signal(signal.SIGINT)


@pytest.fixture
def eager_with_sigint_handler(monkeypatch):
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_sigint_finishes_the_step_and_returns_the_history(eager_with_sigint_handler):
    model, expected = nn.Linear(3, 1).eval(), nn.Linear(3, 1)
    expected.load_state_dict(model.state_dict())
    history = run_fit(model, optimizer=InterruptingSGD(model.parameters(), lr=0.1), epochs=9)
    assert history.interrupted and history.epochs == 1 and not model.training
    assert not run_fit(expected, epochs=2).interrupted
    for actual_parameter, expected_parameter in zip(
        model.parameters(), expected.parameters(), strict=True
    ):
        assert_array_equal(to_numpy(actual_parameter), to_numpy(expected_parameter))


def test_second_sigint_raises_after_the_grace_period(eager_with_sigint_handler, monkeypatch):
    monkeypatch.setattr(interrupts, "_GRACE_PERIOD_SECONDS", -1)
    model = nn.Linear(3, 1)
    with pytest.raises(KeyboardInterrupt):
        run_fit(model, optimizer=InterruptingSGD(model.parameters(), lr=0.1), epochs=9)


def test_sigint_interrupts_a_blocked_iterable_dataset(eager_with_sigint_handler):
    class BlockingDataset(IterableDataset):
        def __iter__(self):
            yield from TensorDataset(X, Y)
            signal.raise_signal(signal.SIGINT)
            raise AssertionError("SIGINT did not interrupt the dataset")

    history = run_fit(model := make_linear_model(), BlockingDataset(), batch_size=4)
    assert history.interrupted and not history.epochs
    assert_allclose(to_numpy(model.weight), run_reference_sgd([0.1] * 3)[-1], rtol=1e-5)


def test_predict_accepts_each_data_format():
    model = nn.Sequential(make_linear_model(), nn.Dropout())
    model[0].weight.assign(np.array([[1.0, -2.0, 0.5]]))
    dataset, weighted = TensorDataset(X, Y), rows_of((X, Y), sample_weight=np.ones(12))
    for data in (X, X.tolist(), (X,), dataset, TensorDataset(X), DataLoader(dataset, 5), weighted):
        output = predict(model, data, batch_size=5)
        assert_allclose(to_numpy(output), Y, atol=1e-6)
        assert not output.requires_grad and model.training
    with pytest.raises(ValueError, match="shuffles"):
        predict(model, DataLoader(dataset, shuffle=True))


def test_predict_preserves_the_output_structure():
    class StructuredModel(nn.Module):
        def forward(self, a, b):
            return {"sum": a + b, "pair": (a, b)}

    output = predict(StructuredModel(), (Y, 2 * Y), batch_size=5)
    assert_allclose(to_numpy(output["sum"]), to_numpy(output["pair"][0]) * 3, rtol=1e-6)
    assert output["sum"].shape == (12, 1)


def test_sparse_input_matches_dense_input():
    matrix = pytest.importorskip("scipy.sparse").csr_matrix(counts := (X > 0).astype(int))
    options = {"validation_split": 0.25, "sample_weight": np.arange(12), "epochs": 5}
    history = run_fit(model := make_linear_model(), (matrix, Y), **options)
    expected = run_fit(make_linear_model(), (counts * 1.0, Y), **options)
    assert_allclose(list(history.values()), list(expected.values()), rtol=1e-5)
    assert_allclose(to_numpy(predict(model, matrix)), counts @ to_numpy(model.weight).T, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_split": 1}, "between 0 and 1"),
        ({"validation_split": 0.99}, "leaves none"),
        ({"validation_split": 0.5, "validation_data": (X, Y)}, "not both"),
        ({"validation_data": (X, Y, Y)}, "validation_data has 3"),
        ({"patience": 2}, "pass validation_split"),
        ({"patience": -1, "monitor": "loss"}, "non-negative"),
        ({"monitor": "val_loss"}, "require validation data"),
        ({"monitor": "f", "metrics": {"f": lambda a, b: a}}, "mode='max'"),
        ({"mode": "max"}, "requires monitor"),
        ({"ema": 1}, "between 0 and 1"),
        ({"clip_norm": 0}, "positive number"),
        ({"callbacks": [3]}, "function of the history"),
        ({"scheduler_interval": "batch"}, "requires a scheduler"),
        (
            {"schedule": lambda o: LinearLR(optim.SGD(make_linear_model().parameters()))},
            "not the optimizer passed",
        ),
        ({"schedule": lambda o: ReduceLROnPlateau(o, "max")}, "has mode='min'"),
        ({"schedule": lambda o: OneCycleLR(o, 1, 4), "batch_size": 2}, "total_steps=6"),
        ({"metrics": {"penalty": F.l1_loss}}, "is reserved"),
        ({"target": "y"}, "columns of a DataFrame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_options_raise_before_any_update(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_fit(model := make_linear_model(), **options)
    assert model.weight.tolist() == [[0, 0, 0]]


def test_validation_split_rejects_a_data_loader():
    with pytest.raises(TypeError, match="is not indexable"):
        run_fit(make_linear_model(), DataLoader(TensorDataset(X, Y)), validation_split=0.5)
