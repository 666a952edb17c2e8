"""Comparisons with closed forms. One SGD step sets `Mean` to `shrink` times the target mean."""

import itertools

import numpy as np
import pytest

import anygrad
import anygrad.nn.functional as F
from anygrad import nn, optim
from anygrad.tuning import bias_variance, learning_curve

numpy_only = pytest.mark.backends("numpy")


class Mean(nn.Module):
    def __init__(self, output_count):
        super().__init__()
        self.value = nn.Parameter(anygrad.zeros(output_count))

    def forward(self, x):
        return x * self.value


def build_mean_model(shrink=1.0, output_count=1):
    model = Mean(output_count)
    return model, optim.SGD(model.parameters(), lr=shrink / 2)


def make_constant_input_dataset(targets):
    targets = np.array(targets)
    return np.ones((len(targets), 1)), targets[:, None] if targets.dtype == float else targets


def enumerate_bootstrap_samples(row_count):
    return list(itertools.product(range(row_count), repeat=row_count))


def test_squared_error_decomposition_matches_closed_form():
    training, validation = np.array([1.0, 5.0]), np.array([2.0, 4.0])
    result = bias_variance(
        build_mean_model,
        F.mse_loss,
        make_constant_input_dataset(training),
        {"shrink": [1.0, 0.5]},
        validation_data=make_constant_input_dataset(validation),
        resamples=enumerate_bootstrap_samples(2),
    )
    assert result.error == "squared"
    for row in result.table:
        variance = row["shrink"] ** 2 * training.var() / 2
        bias = ((row["shrink"] * training.mean() - validation) ** 2).mean()
        assert row["error"] == pytest.approx(bias + variance)
        assert row["variance"] == pytest.approx(variance * 4 / 3)
        assert row["bias"] + row["variance"] == pytest.approx(row["error"])


@numpy_only
def test_bootstrap_estimates_variance_of_sample_mean(monkeypatch):
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    training, resamples = np.arange(10.0), 100
    data, validation = make_constant_input_dataset(training), make_constant_input_dataset([3.5])
    (row,) = bias_variance(
        build_mean_model, F.mse_loss, data, validation_data=validation, resamples=100
    ).table
    variance = training.var() / 10
    assert abs(row["variance"] - variance) < 3 * variance * (2 / resamples) ** 0.5
    assert abs(row["bias"] - 1) < 3 * 2 * (variance / resamples) ** 0.5


@numpy_only
def test_zero_one_decomposition_matches_closed_form(monkeypatch):
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    (row,) = bias_variance(
        build_mean_model,
        F.mse_loss,
        make_constant_input_dataset([1.0, 1.0, 0.0]),
        metrics="accuracy",
        validation_data=make_constant_input_dataset([1.0, 1.0, 1.0, 0.0]),
        resamples=enumerate_bootstrap_samples(3),
    ).table
    disagreement_rate = (1 / 3) ** 3 + 3 * (1 / 3) ** 2 * (2 / 3)
    assert row == pytest.approx(
        {
            "bias": 1 / 4,
            "variance": disagreement_rate,
            "net_variance": disagreement_rate * (3 / 4 - 1 / 4),
            "error": 3 / 4 * disagreement_rate + 1 / 4 * (1 - disagreement_rate),
            "failure": None,
        }
    )


@pytest.mark.parametrize("encode", [lambda labels: labels, lambda labels: np.eye(3)[labels]])
def test_tied_vote_averages_bias_over_modal_classes(encode):
    (x, labels), (validation_x, validation_labels) = (
        make_constant_input_dataset([0, 1, 2]),
        make_constant_input_dataset([0, 0]),
    )
    result = bias_variance(
        lambda: build_mean_model(output_count=3),
        F.cross_entropy,
        (x, encode(labels)),
        validation_data=(validation_x, encode(validation_labels)),
        resamples=[[0], [1], [2]],
    )
    (row,) = result.table
    assert result.error == "zero_one"
    assert (row["bias"], row["variance"], row["error"]) == pytest.approx((2 / 3, 2 / 3, 2 / 3))


@numpy_only
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resamples": 1}, "at least 2"),
        ({"resamples": [[0], [1]]}, "need validation_data"),
        ({"folds": 2}, "does not accept folds"),
        ({"error": "absolute"}, "'zero_one'"),
        ({"error": "squared"}, "an output for each target"),
    ],
)
def test_bias_variance_rejects_invalid_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bias_variance(
            lambda: build_mean_model(output_count=2),
            F.cross_entropy,
            make_constant_input_dataset([0, 1] * 5),
            **options,
        )


def test_learning_curve_subsets_are_stratified():
    data = make_constant_input_dataset([1.0] * 200 + [0.0] * 600)
    options = {"sizes": [1.0, 4, 0.5], "folds": 2, "batch_size": 400}
    curve = learning_curve(build_mean_model, F.mse_loss, data, {"shrink": 1.0}, **options)
    assert [row["rows"] for row in curve.table] == [4, 200, 400]
    for row in curve.table:
        assert (row["loss"], row["val_loss"]) == pytest.approx((3 / 16, 3 / 16))
    assert curve.more_data_helps is False and "curves have converged" in repr(curve)


@numpy_only
def test_undertrained_or_noisy_learning_curve_is_inconclusive():
    slow = learning_curve(
        build_mean_model,
        F.mse_loss,
        make_constant_input_dataset([1.0] * 20),
        {"shrink": 0.1},
        batch_size=2,
    )
    assert slow.more_data_helps is None and "more epochs" in repr(slow)
    noisy = learning_curve(
        build_mean_model, F.mse_loss, make_constant_input_dataset([1.0] * 10 + [0.0] * 30)
    )
    assert noisy.more_data_helps is None and "too noisy" in repr(noisy)


@numpy_only
def test_more_data_helps_is_true_for_overparameterized_model():
    x = np.random.default_rng(0).standard_normal((100, 60))

    def build_model():
        model = nn.Linear(60, 1)
        return model, optim.SGD(model.parameters(), lr=0.05)

    def compute_curve(sizes):
        options = {"epochs": 20, "batch_size": 50, "folds": 2, "seed": 0}
        return learning_curve(
            build_model, F.mse_loss, (x, x.sum(1, keepdims=True)), sizes=sizes, **options
        )

    assert compute_curve([25, 50]).more_data_helps is True
    assert compute_curve([49, 50]).more_data_helps is compute_curve([50]).more_data_helps is None
    for sizes in ([51], [0], [1.5], []):
        with pytest.raises(ValueError, match="size"):
            compute_curve(sizes)


@numpy_only
def test_learning_curve_and_decomposition_plots_match_tables(tmp_path):
    pytest.importorskip("matplotlib")
    data = make_constant_input_dataset(np.linspace(0, 1, 20))
    curve = learning_curve(build_mean_model, F.mse_loss, data)
    ax = curve.plot(path=tmp_path / "curve.png")
    expected = [[row["rows"], row["val_loss"]] for row in curve.table]
    assert ax.lines[1].get_xydata().tolist() == expected and ax.get_xscale() == "log"
    decomposition = bias_variance(
        build_mean_model, F.mse_loss, data, {"shrink": [1.0, 0.5]}, resamples=2
    )
    ax = decomposition.plot(path=tmp_path / "parts.png")
    expected = [[row["shrink"], row["variance"]] for row in decomposition.table[::-1]]
    assert ax.lines[1].get_xydata().tolist() == expected and "2 resamples" in repr(decomposition)
    assert len(list(tmp_path.glob("*.png"))) == 2
