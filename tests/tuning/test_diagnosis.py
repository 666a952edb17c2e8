import math

import pytest

from anygrad import History
from anygrad.tuning import diagnose

pytestmark = pytest.mark.backends("numpy")

CASES = [
    (0.15, 0.16, "high bias"),
    (0.01, 0.11, "high variance"),
    (0.15, 0.30, "both"),
]


@pytest.mark.parametrize(("training", "validation", "verdict"), [*CASES, (0.005, 0.01, "neither")])
def test_error_rate_and_accuracy_give_the_same_verdict(training, validation, verdict):
    errors = diagnose({"error": training, "val_error": validation}, 0)
    accuracies = {"accuracy": [1 - training], "val_accuracy": [1 - validation]}
    scores = diagnose(History(accuracies | {"loss": [9], "val_loss": [1]}), 0)
    assert errors.verdict == scores.verdict == verdict
    for diagnosis in (errors, scores):
        assert (diagnosis.bias, diagnosis.variance) == pytest.approx(
            (training, validation - training)
        )
        assert f"{training:.1%}" in repr(diagnosis) and f"{validation:.1%}" in repr(diagnosis)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize(("training", "validation", "verdict"), CASES)
def test_verdict_is_invariant_to_loss_scale(training, validation, verdict, unit):
    assert diagnose({"loss": training * unit, "val_loss": validation * unit}, 0).verdict == verdict


def test_bias_is_relative_to_attainable_error():
    assert diagnose({"error": 0.15, "val_error": 0.16}, 0.14).verdict == "neither"
    assert diagnose({"error": 0.15, "val_error": 0.30}, 0.14).verdict == "high variance"
    assert diagnose({"error": 0.01, "val_error": 0.30}, 0.14).verdict == "high variance"


def test_remedies_match_the_verdict():
    bias, variance, both = (
        diagnose({"error": training, "val_error": validation}, 0)
        for training, validation, _ in CASES
    )
    assert bias.remedies == ("add features", "use a larger model", "weaken the penalty")
    assert variance.remedies == (
        "get more data", "use fewer features", "use a smaller model", "strengthen the penalty",
    )  # fmt: skip
    assert both.remedies[:4] == (*bias.remedies, "get more data")
    assert "strengthen the penalty" not in both.remedies


@pytest.mark.parametrize(
    ("training", "validation", "verdict", "high_bias"),
    [
        (0.15, 0.16, "cannot tell", None),
        (0.15, 0.30, "high variance", None),
        (0.01, 0.11, "high variance", False),
        (0.005, 0.01, "neither", False),
    ],
)
def test_high_bias_requires_attainable_error(training, validation, verdict, high_bias):
    diagnosis = diagnose({"error": training, "val_error": validation})
    assert (diagnosis.verdict, diagnosis.high_bias) == (verdict, high_bias)
    assert ("attainable_error" in repr(diagnosis)) == (high_bias is None)


@pytest.mark.parametrize(
    ("history", "attainable_error", "reason"),
    [
        ({"loss": 0.1}, 0.1, "without validation"),
        ({"loss": [1, math.nan], "val_loss": [1, 1]}, 0, "diverged"),
        ({"loss": -3.0, "val_loss": -1.0}, None, "negative"),
        ({"accuracy": 0.85, "val_accuracy": 0.84}, 0.95, "not an accuracy"),
    ],
)
def test_inconclusive_verdict_reports_its_reason(history, attainable_error, reason):
    diagnosis = diagnose(history, attainable_error)
    assert diagnosis.verdict == "cannot tell" and reason in " ".join(diagnosis.evidence)


def test_explicit_tolerance_is_an_inclusive_threshold():
    history = {"error": 0.001, "val_error": 0.011}
    assert diagnose(history, 0).verdict == diagnose(history, 0, tolerance=0.01).verdict == "neither"
    assert diagnose(history, 0, tolerance=0.005).verdict == "high variance"
    assert diagnose({"loss": -3.0, "val_loss": -1.0}, -3, tolerance=1).verdict == "high variance"


def test_rounding_error_is_not_reported_as_variance():
    assert diagnose({"loss": [1, 1e-14], "val_loss": [1, 9e-14]}).verdict == "neither"


def test_diagnose_reads_errors_at_best_epoch():
    history = History({"loss": [0.5, 0.3, 0.01], "val_loss": [0.5, 0.31, 0.7]})
    last = diagnose(history, 0.28)
    assert (last.verdict, last.epoch) == ("high variance", 3)
    assert "stop early" in last.remedies[0] and "0.31, at epoch 2" in repr(last)
    history.best_epoch = 2
    assert diagnose(history, 0.28).verdict == "neither"


def test_decreasing_training_error_recommends_more_epochs():
    falling, flat = [0.5, 0.4, 0.3, 0.2], [0.5, 0.2, 0.2, 0.2]
    assert diagnose({"error": falling, "val_error": falling}, 0).remedies[0] == "train for longer"
    assert "train for longer" not in diagnose({"error": flat, "val_error": flat}, 0).remedies


def test_custom_metric_requires_mode():
    history = {"f1": 0.99, "val_f1": 0.8}
    with pytest.raises(ValueError, match="mode='max'"):
        diagnose(history, metric="f1")
    assert diagnose(history, metric="val_f1", mode="max").verdict == "high variance"


@pytest.mark.parametrize(
    ("history", "options", "message"),
    [
        (History(), {}, "empty"),
        ({"f1": 1}, {}, "choose metric="),
        ({"accuracy": 85, "val_accuracy": 84}, {}, "not percentages"),
        ({"error": 0.1}, {"attainable_error": 5}, "fraction"),
        ({"error": 0.1}, {"attainable_error": math.nan}, "finite"),
        ({"error": 0.1}, {"tolerance": -1}, "non-negative"),
    ],
)
def test_diagnose_rejects_invalid_arguments(history, options, message):
    with pytest.raises(ValueError, match=message):
        diagnose(history, **options)
