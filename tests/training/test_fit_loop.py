import sys
from functools import partial

import numpy as np
import pytest
from support import to_numpy

import anygrad
import anygrad.nn.functional as F
from anygrad import evaluate, fit, nn, optim
from anygrad.training import NonFiniteLossError
from anygrad.utils.data import DataLoader, Subset, TensorDataset

X = np.random.default_rng(0).normal(size=(11, 3))
Y = X @ [[1.0], [-2.0], [0.5]] + 0.25


def make_linear_model():
    model = nn.Linear(3, 1, bias=False)
    model.weight.assign(np.zeros((1, 3)))
    return model


def run_fit(model, data=(X, Y), loss_fn=F.mse_loss, lr=0.1, **options):
    return fit(model, loss_fn, optim.SGD(model.parameters(), lr=lr), data, **options)


def run_reference_sgd(epochs, batch_size):
    """Return the weights and history of `run_fit(..., shuffle=False)`, computed in NumPy."""
    w, curves = np.zeros((3, 1)), {"loss": [], "l1_loss": [], "val_loss": [], "val_l1_loss": []}
    for _ in range(epochs):
        errors = []
        for start in range(0, len(X), batch_size):
            x, y = X[start : start + batch_size], Y[start : start + batch_size]
            errors.append(x @ w - y)
            w = w - 0.1 * 2 * x.T @ errors[-1] / len(x)
        for prefix, error in [("", np.concatenate(errors)), ("val_", X[:5] @ w - Y[:5])]:
            curves[prefix + "loss"].append(np.mean(error**2))
            curves[prefix + "l1_loss"].append(np.mean(abs(error)))
    return w.T, curves


def test_weights_and_row_weighted_means_match_gradient_descent():
    model = make_linear_model()
    options = {"epochs": 6, "batch_size": 4, "shuffle": False, "metrics": [F.l1_loss]}
    history = run_fit(model, validation_data=(X[:5], Y[:5]), **options)
    weight, curves = run_reference_sgd(6, 4)
    assert list(history) == list(curves)
    np.testing.assert_allclose(list(history.values()), list(curves.values()), rtol=1e-4)
    np.testing.assert_allclose(to_numpy(model.weight), weight, rtol=1e-5)


DATA_FORMATS = {
    "tensors": lambda: (anygrad.Tensor(X), anygrad.Tensor(Y)),
    "list of arrays": lambda: [X, Y],
    "nested lists": lambda: (X.tolist(), Y.tolist()),
    "dataset": lambda: TensorDataset(X, Y),
    "subset": lambda: Subset(TensorDataset(X[::-1], Y[::-1]), range(10, -1, -1)),
    "examples": lambda: list(zip(X.astype("float32"), Y.astype("float32"), strict=True)),
    "loader": lambda: DataLoader(TensorDataset(X, Y), batch_size=4),
}


@pytest.mark.parametrize("form", DATA_FORMATS.values(), ids=DATA_FORMATS)
def test_fit_accepts_each_data_format(form):
    history = run_fit(make_linear_model(), form(), epochs=2, batch_size=4, shuffle=False)
    assert history["loss"] == pytest.approx(run_reference_sgd(2, 4)[1]["loss"], rel=1e-4)


def test_arrays_are_converted_to_the_model_dtype_and_device():
    model = make_linear_model().to("cpu", anygrad.float64)
    history = run_fit(model, batch_size=4, shuffle=False)
    assert history["loss"] == pytest.approx(run_reference_sgd(1, 4)[1]["loss"], rel=1e-12)


def test_evaluate_passes_multiple_inputs():
    class Difference(nn.Module):
        def forward(self, a, b):
            return a - b

    assert evaluate(Difference(), F.l1_loss, (Y + 3, Y, 0 * Y))["loss"] == pytest.approx(3)


def test_batches_are_shuffled_by_default_from_the_seed():
    def compute_losses(seed):
        anygrad.manual_seed(seed)
        return run_fit(make_linear_model(), batch_size=4)["loss"]

    assert compute_losses(1) == compute_losses(1) != compute_losses(2)


def test_mean_loss_excludes_dropped_rows():
    make_loader = DataLoader(TensorDataset(X, Y), batch_size=4, drop_last=True)
    assert evaluate(make_linear_model(), F.mse_loss, make_loader)["loss"] == pytest.approx(
        np.mean(Y[:8] ** 2)
    )


@pytest.mark.parametrize(
    "loss_fn", [nn.MSELoss(reduction="sum"), partial(F.mse_loss, reduction="sum")]
)
def test_sum_reduction_loss_is_reported_per_row(loss_fn):
    assert evaluate(make_linear_model(), loss_fn, (X, Y), batch_size=4)["loss"] == pytest.approx(
        np.mean(Y**2)
    )


def test_loss_total_keeps_small_terms_after_a_large_one():
    targets = np.array([[2.0**25]] + [[1.0]] * 10)
    scores = evaluate(make_linear_model(), F.l1_loss, (X, targets), batch_size=1)
    assert scores["loss"] == (2**25 + 10) / 11


def test_totals_are_copied_to_host_once_per_epoch(monkeypatch):
    data, reads, read = TensorDataset(X, Y), [], anygrad.Tensor._to_host_array
    monkeypatch.setattr(
        anygrad.Tensor, "_to_host_array", lambda x: reads.append(x.shape) or read(x)
    )
    run_fit(make_linear_model(), data, epochs=2, batch_size=1, shuffle=False, validation_data=data)
    assert reads == [(4,)] * 4


def test_fit_disables_dropout_in_validation_and_restores_modes():
    model = nn.Sequential(make_linear_model(), nn.Dropout(1.0)).eval()
    model[0].train().weight.assign(np.array([[1.0, -2.0, 0.5]]))
    metrics = {"recording": lambda output, target: output * 0 + output.requires_grad}
    history = run_fit(model, epochs=5, validation_data=(X, Y), metrics=metrics)
    assert history["loss"] == pytest.approx([np.mean(Y**2)] * 5)
    assert history["val_loss"] == pytest.approx([0.25**2] * 5, rel=1e-5)
    assert history["val_recording"] == [0] * 5
    assert [module.training for module in model.modules()] == [False, True, False]


def test_modes_are_restored_after_an_error():
    model = nn.Sequential(make_linear_model(), nn.Dropout().eval())
    with pytest.raises(ValueError, match="shape"):
        run_fit(model, validation_data=(X, Y[:, 0]))
    assert [module.training for module in model.modules()] == [True, True, False]
    assert anygrad.is_grad_enabled()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("row", [1, 8], ids=["tracing", "compiled"])
def test_non_finite_loss_raises_before_the_update(row, bad):
    targets, model, expected = Y.copy(), make_linear_model(), make_linear_model()
    targets[row] = bad
    with pytest.raises(NonFiniteLossError, match="training loss became infinite or NaN in epoch 1"):
        run_fit(model, TensorDataset(X, targets), batch_size=1, shuffle=False)
    run_fit(expected, (X[:row], Y[:row]), batch_size=1, shuffle=False)
    np.testing.assert_allclose(to_numpy(model.weight), to_numpy(expected.weight), rtol=1e-5)


def test_divergence_error_contains_completed_epochs():
    with pytest.raises(NonFiniteLossError, match="lower the learning rate") as caught:
        run_fit(make_linear_model(), lr=100, epochs=50)
    history = caught.value.history
    assert f"in epoch {history.epochs + 1}," in str(caught.value)
    assert history.epochs > 5 and np.isfinite(history["loss"]).all()


def test_non_finite_validation_loss_raises():
    with pytest.raises(NonFiniteLossError, match="check the validation data"):
        run_fit(make_linear_model(), validation_data=TensorDataset(X, Y * np.nan))


@pytest.mark.parametrize(
    ("progress", "is_terminal", "shows"),
    [(None, False, False), (None, True, True), (False, True, False), (True, False, True)],
)
def test_progress_bar_is_shown_on_request_or_on_a_terminal(
    capsys, monkeypatch, progress, is_terminal, shows
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    run_fit(make_linear_model(), epochs=2, validation_data=(X, Y), progress=progress)
    out, err = capsys.readouterr()
    assert not out
    assert "epoch 2/2 100%" in err and "val_loss=" in err if shows else not err


def make_loader(**options):
    return DataLoader(TensorDataset(X, Y), **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda: {"epochs": 0}, ValueError, "epochs must be a positive integer"),
        (lambda: {"epochs": 1.5}, ValueError, "epochs must be a positive integer"),
        (lambda: {"batch_size": 0}, ValueError, "batch_size must be a positive integer"),
        (lambda: {"data": (X[:0], Y[:0])}, ValueError, "empty"),
        (lambda: {"validation_data": (X[:0], Y[:0])}, ValueError, "empty"),
        (lambda: {"data": (X, Y[:5])}, ValueError, "same row count"),
        (lambda: {"data": X}, TypeError, "pair, got ndarray"),
        (lambda: {"data": iter(make_loader())}, TypeError, "pair, got generator"),
        (lambda: {"data": TensorDataset(X)}, TypeError, r"must be \(input, target\)"),
        (lambda: {"data": make_loader(), "batch_size": 4}, ValueError, "batch_size=4 conflicts"),
        (lambda: {"data": make_loader(), "shuffle": True}, ValueError, "shuffle=True conflicts"),
        (
            lambda: {"data": make_loader(batch_size=12, drop_last=True)},
            ValueError,
            "yields no batch",
        ),
        (lambda: {"loss_fn": "mse"}, TypeError, "loss_fn must be a function"),
        (lambda: {"loss_fn": lambda output, target: 1.0}, TypeError, "must return a Tensor"),
        (lambda: {"loss_fn": nn.MSELoss(reduction="none")}, ValueError, "must return a scalar"),
        (lambda: {"metrics": ["acuracy"]}, ValueError, "unknown metric 'acuracy'"),
        (lambda: {"metrics": [F.l1_loss] * 2}, ValueError, "'l1_loss' is reserved or duplicated"),
        (
            lambda: {"metrics": {"val_loss": F.l1_loss}},
            ValueError,
            "'val_loss' is reserved or duplicated",
        ),
        (lambda: {"metrics": "accuracy"}, ValueError, "targets between 0 and 1"),
    ],
)
def test_invalid_arguments_raise_before_any_update(options, error, message):
    model = make_linear_model()
    with pytest.raises(error, match=message):
        run_fit(model, **options())
    assert model.weight.tolist() == [[0, 0, 0]]


def test_fit_rejects_swapped_arguments_and_a_foreign_optimizer():
    model, optimizer = make_linear_model(), optim.SGD(make_linear_model().parameters())
    with pytest.raises(ValueError, match="none of the model's trainable parameters"):
        fit(model, F.mse_loss, optimizer, (X, Y))
    with pytest.raises(TypeError, match="argument order is"):
        fit(model, optimizer, F.mse_loss, (X, Y))
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        fit(F.mse_loss, model, optimizer, (X, Y))
