"""The metrics that are selected by name, against scikit-learn."""

from functools import partial

import numpy as np
import pytest

import anygrad
import anygrad.nn.functional as F
from anygrad import evaluate, fit, nn, optim
from anygrad.training import accumulators
from anygrad.tuning import diagnose

sklearn_metrics = pytest.importorskip("sklearn.metrics")

RANDOM = np.random.default_rng(0)
ROW_COUNT = 41
SCORES = RANDOM.normal(size=(ROW_COUNT, 4)).round(1).astype(np.float32)  # Rounded, for ties.
LABELS = RANDOM.integers(0, 4, ROW_COUNT)
MULTILABEL = (RANDOM.random((ROW_COUNT, 4)) < 0.3).astype(np.float32)
WEIGHTS = RANDOM.integers(0, 4, ROW_COUNT) * 0.7
BINARY = MULTILABEL[:, 0]
CLASSIFICATION = ["f1", "precision", "recall", "auc"]

parametrize_weights = pytest.mark.parametrize(
    "weights", [None, WEIGHTS], ids=["unweighted", "weighted"]
)


def compute_softmax(scores):
    exponentials = np.exp(scores.astype(np.float64))
    return exponentials / exponentials.sum(1, keepdims=True)


def compute_expected(actual, predicted, scores, weights, average):
    options = {"sample_weight": weights, "average": average, "zero_division": 0}
    values = {
        name: getattr(sklearn_metrics, f"{name}_score")(actual, predicted, **options)
        for name in ("f1", "precision", "recall")
    }
    auc = sklearn_metrics.roc_auc_score(actual, scores, sample_weight=weights, multi_class="ovr")
    return values | {"auc": auc}


def assert_metrics(expected, loss_fn, output, target, weights=None, batch_sizes=(1, 8, 64)):
    for batch_size in batch_sizes:
        options = {"batch_size": batch_size, "sample_weight": weights, "metrics": list(expected)}
        actual = evaluate(nn.Identity(), loss_fn, (output, target), **options)
        del actual["loss"]
        assert actual == pytest.approx(expected, rel=1e-9, nan_ok=True)


@parametrize_weights
def test_binary_metrics_match_sklearn(weights, execution_mode):
    expected = compute_expected(BINARY, SCORES[:, 0] > 0, SCORES[:, 0], weights, "binary")
    assert_metrics(expected, nn.BCEWithLogitsLoss(), SCORES[:, :1], BINARY[:, None], weights)


def test_two_logits_score_the_positive_class():
    margins = SCORES[:, 1].astype(np.float64) - SCORES[:, 0]
    expected = compute_expected(BINARY, margins > 0, margins, None, "binary")
    assert_metrics(expected, F.cross_entropy, SCORES[:, :2], BINARY.astype(int), batch_sizes=[8])


@parametrize_weights
@pytest.mark.parametrize("target", [LABELS, np.eye(4)[LABELS]], ids=["labels", "one-hot"])
def test_multiclass_metrics_match_sklearn(target, weights):
    expected = compute_expected(LABELS, SCORES.argmax(1), compute_softmax(SCORES), weights, "macro")
    assert_metrics(expected, F.cross_entropy, SCORES, target, weights, batch_sizes=[8])


@parametrize_weights
@pytest.mark.parametrize(
    "loss_fn",
    [nn.BCEWithLogitsLoss(), lambda output, target: (output.sigmoid() - target).square().mean()],
    ids=["built-in", "function"],
)
def test_multilabel_metrics_match_sklearn(loss_fn, weights):
    expected = compute_expected(MULTILABEL, SCORES > 0, SCORES, weights, "macro")
    assert_metrics(expected, loss_fn, SCORES, MULTILABEL, weights, batch_sizes=[8])


def test_macro_average_excludes_absent_classes():
    scores = np.c_[SCORES, np.full(ROW_COUNT, -99, np.float32)]
    expected = compute_expected(LABELS, SCORES.argmax(1), compute_softmax(SCORES), None, "macro")
    assert_metrics(expected, F.cross_entropy, scores, LABELS, batch_sizes=[64])


@pytest.mark.parametrize("ignore_index", [-100, 4])
def test_sequence_metrics_exclude_ignore_index(ignore_index):
    valid_mask = np.arange(40) % 3 > 0
    labels, scores = LABELS[:40][valid_mask], SCORES[:40][valid_mask]
    weights, predicted = np.repeat(WEIGHTS[:20], 2)[valid_mask], scores.argmax(1)
    expected = compute_expected(labels, predicted, compute_softmax(scores), weights, "macro")
    expected["accuracy"] = np.average(labels == predicted, weights=weights)
    output = SCORES[:40].reshape(20, 2, 4).transpose(0, 2, 1)
    target = np.where(valid_mask, LABELS[:40], ignore_index).reshape(20, 2)
    loss_fn = partial(F.cross_entropy, ignore_index=ignore_index)
    assert_metrics(expected, loss_fn, output, target, WEIGHTS[:20], batch_sizes=[3])


def test_single_class_targets_give_zero_f1_and_nan_auc():
    expected = {"f1": 0, "precision": 0, "recall": 0, "auc": np.nan}
    assert_metrics(expected, nn.BCEWithLogitsLoss(), -abs(SCORES[:, 0]), 0 * BINARY, None, [64])


@parametrize_weights
@pytest.mark.parametrize("columns", [0, slice(None)], ids=["one output", "four outputs"])
def test_regression_metrics_match_sklearn(columns, weights):
    output, target = SCORES[:, columns] + 1e6, (SCORES + MULTILABEL)[:, columns] + 1e6
    arguments = target.astype(np.float64), output.astype(np.float64)
    expected = {
        "rmse": sklearn_metrics.root_mean_squared_error(*arguments, sample_weight=weights),
        "mae": sklearn_metrics.mean_absolute_error(*arguments, sample_weight=weights),
        "r2": sklearn_metrics.r2_score(*arguments, sample_weight=weights),
    }
    assert_metrics(expected, F.mse_loss, output, target, weights, batch_sizes=[1, 8])


def test_r2_of_a_constant_target_is_zero_or_one():
    target = np.full(ROW_COUNT, 0.1)
    assert_metrics({"r2": 1}, F.mse_loss, target, target, WEIGHTS, batch_sizes=[16])
    assert_metrics({"r2": 0}, F.mse_loss, target + 1, target, WEIGHTS, batch_sizes=[16])


def test_only_auc_retains_rows(monkeypatch):
    monkeypatch.setattr(accumulators, "MAX_RETAINED_BYTES", 100)
    monkeypatch.setattr(accumulators, "_MAX_PENDING_BATCH_COUNT", 2)
    arguments = nn.BCEWithLogitsLoss(), SCORES[:, 0], BINARY
    expected = {"f1": sklearn_metrics.f1_score(BINARY, SCORES[:, 0] > 0)}
    assert_metrics(expected, *arguments, batch_sizes=[8])
    with pytest.raises(ValueError, match="limit of 100 bytes"):
        assert_metrics({"auc": 0}, *arguments)


@pytest.mark.parametrize(
    ("name", "select_best"),
    [*((name, np.argmax) for name in [*CLASSIFICATION, "r2"]), ("rmse", np.argmin)],
)
def test_monitor_and_diagnose_infer_the_metric_mode(name, select_best, monkeypatch):
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    model, data = nn.Linear(4, 1), (SCORES, (SCORES[:, :1] > 0) * 1.0)
    options = {"validation_data": data, "metrics": name, "monitor": f"val_{name}", "epochs": 4}
    history = fit(model, F.mse_loss, optim.SGD(model.parameters(), lr=0.1), data, **options)
    assert history.best_epoch == select_best(history[f"val_{name}"]) + 1 > 1
    assert diagnose(history, metric=name).metric == name


PROBABILITY_LOSSES = {
    "huber": nn.HuberLoss(),
    "smooth l1": F.smooth_l1_loss,
    "squared error": lambda p, y: (p - y).square().mean(),
    "wrapped": lambda p, y: F.binary_cross_entropy(p, y),
    "log loss": lambda p, y: -(y * (p + 1e-7).log() + (1 - y) * (1 - p + 1e-7).log()).mean(),
    "dice": lambda p, y: 1 - 2 * (p * y).sum() / (p.sum() + y.sum()),
}


@pytest.mark.parametrize("loss_fn", PROBABILITY_LOSSES.values(), ids=PROBABILITY_LOSSES)
def test_probabilities_are_thresholded_at_one_half(loss_fn):
    output, target = np.tile([0.1, 0.9, 0.3, 0.6], 6), np.tile([0.0, 1], 12)
    assert_metrics({"accuracy": 1, "f1": 1}, loss_fn, output, target, batch_sizes=[4])


def test_logits_between_zero_and_one_are_thresholded_at_zero():
    def compute_loss(output, target):
        return F.binary_cross_entropy_with_logits(output, target, pos_weight=anygrad.tensor(9.0))

    assert_metrics({"accuracy": 1}, compute_loss, np.array([0.1, 0.4]), np.ones(2), batch_sizes=[2])


@pytest.mark.backends("numpy")
def test_totals_are_accurate_over_ten_million_rows():
    output, target = np.full(10**7, 0.1, np.float32), np.zeros(10**7, np.float32)
    metrics = {"rmse": "rmse", "mae": "mae", "custom": lambda a, b: (a - b).mean()}
    actual = evaluate(nn.Identity(), F.l1_loss, (output, target), batch_size=4000, metrics=metrics)
    assert actual == pytest.approx(dict.fromkeys(actual, 0.1), rel=1e-6)
