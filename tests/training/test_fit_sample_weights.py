"""Sample and class weights, against the rows repeated that many times."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import to_numpy

import anygrad
import anygrad.nn.functional as F
from anygrad import evaluate, fit, nn, optim
from anygrad.utils.data import DataLoader, Subset, TensorDataset

RANDOM = np.random.default_rng(0)
X, REGRESSION_TARGETS = RANDOM.normal(size=(2, 6, 3))
LABELS, COUNTS = np.array([0, 0, 0, 1, 2, 2]), np.array([1, 3, 0, 2, 1, 4])
ONE_HOT = np.eye(3)[LABELS]

LOSSES = {
    "mse": (lambda: F.mse_loss, REGRESSION_TARGETS),
    "summed": (lambda: nn.L1Loss(reduction="sum"), REGRESSION_TARGETS),
    "own": (
        lambda: lambda output, target: (output - target).cosh().log().mean(),
        REGRESSION_TARGETS,
    ),
    "squeezed": (
        lambda: lambda out, y: F.l1_loss(out[:, :1].squeeze(), y),
        REGRESSION_TARGETS[:, 0],
    ),
    "labels": (lambda: F.cross_entropy, LABELS),
    "classes": (lambda: nn.CrossEntropyLoss(np.array([1, 5, 2.0]), label_smoothing=0.1), LABELS),
    "ignored": (lambda: partial(F.nll_loss, ignore_index=1), LABELS),
    "probabilities": (lambda: nn.CrossEntropyLoss(np.array([1, 5, 2.0])), ONE_HOT),
    "logits": (lambda: nn.BCEWithLogitsLoss(pos_weight=np.array([1, 5, 2.0])), ONE_HOT),
    "bce": (
        lambda: lambda output, target: F.binary_cross_entropy(output.sigmoid(), target),
        ONE_HOT,
    ),
    "huber": (nn.HuberLoss, REGRESSION_TARGETS),
    "smooth": (nn.SmoothL1Loss, REGRESSION_TARGETS),
    "kl": (lambda: nn.KLDivLoss(reduction="batchmean"), ONE_HOT),
    "poisson": (nn.PoissonNLLLoss, ONE_HOT),
    "soft margin": (nn.SoftMarginLoss, 2 * ONE_HOT - 1),
    "hinge": (nn.HingeEmbeddingLoss, 2 * ONE_HOT - 1),
    "multi margin": (nn.MultiMarginLoss, LABELS),
    "multilabel": (nn.MultiLabelSoftMarginLoss, ONE_HOT),
    "multilabel margin": (
        nn.MultiLabelMarginLoss,
        np.pad(LABELS[:, None] + 1, [(0, 0), (0, 2)]) - 1,
    ),
}


def run_fit(loss_fn, data, epochs=4, lr=0.1, **options):
    anygrad.manual_seed(0)
    model = nn.Linear(3, 3)
    optimizer = optim.SGD(model.parameters(), lr=lr)
    history = fit(model, loss_fn, optimizer, data, epochs=epochs, shuffle=False, **options)
    return np.concatenate([to_numpy(model.weight).ravel(), *history.values()])


def repeat_rows(targets, counts=COUNTS):
    return np.repeat(X, counts, axis=0), np.repeat(targets, counts, axis=0)


@pytest.mark.parametrize("name", LOSSES)
def test_sample_weight_equals_repeating_rows(name):
    make, targets = LOSSES[name]
    weighted = run_fit(make(), (X, targets), sample_weight=COUNTS)
    assert_allclose(weighted, run_fit(make(), repeat_rows(targets)), rtol=1e-4, atol=1e-6)


def test_weighted_metrics_are_independent_of_batch_size():
    model, metrics = nn.Linear(3, 3), {"accuracy": "accuracy", "nll": F.nll_loss}
    score = partial(evaluate, model, F.cross_entropy, metrics=metrics)
    expected = score(repeat_rows(LABELS))
    dataset = Subset(TensorDataset(X[::-1], LABELS[::-1]), range(5, -1, -1))
    for data, size in [((X, LABELS), 1), (dataset, 4), ([dataset[i] for i in range(6)], 4)]:
        assert score(data, sample_weight=COUNTS / 7, batch_size=size) == pytest.approx(expected)


def test_sample_weight_applies_to_a_single_row_batch():
    options = {"epochs": 1, "batch_size": 1}
    weighted = run_fit(F.mse_loss, (X[:2], REGRESSION_TARGETS[:2]), sample_weight=[5, 0], **options)
    assert_allclose(
        weighted, run_fit(F.mse_loss, (X[:1], REGRESSION_TARGETS[:1]), lr=0.2, **options), rtol=1e-5
    )


@pytest.mark.parametrize("targets", [LABELS, ONE_HOT], ids=["labels", "one-hot"])
def test_class_weight_equals_repeating_rows(targets):
    expected = run_fit(F.cross_entropy, repeat_rows(targets, np.array([2, 6, 3])[LABELS]), epochs=2)
    loader = DataLoader(TensorDataset(X, targets), 6)
    for data, weights in [
        ((X, targets), "balanced"),
        ((X, targets), {1: 3, 2: 1.5}),
        (loader, "balanced"),
        (loader, [2, 6, 3]),
    ]:
        actual = run_fit(F.cross_entropy, data, epochs=2, class_weight=weights)
        assert_allclose(actual, expected, rtol=1e-5)


def test_sample_and_class_weights_multiply_in_training_and_validation():
    data = repeat_rows(LABELS, COUNTS * np.array([1, 2, 3])[LABELS])
    rows = anygrad.training.rows_of((X, LABELS), sample_weight=COUNTS)
    actual = run_fit(F.cross_entropy, rows, validation_data=rows, class_weight=[1, 2, 3])
    assert_allclose(actual, run_fit(F.cross_entropy, data, validation_data=data), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"loss_fn": lambda a, b: F.cross_entropy(a, b).exp()},
            "not the mean of its per-row values",
        ),
        (
            {"metrics": {"worst": lambda a, b: a.max()}},
            "cannot apply sample or class weights to 'worst'",
        ),
        ({"metrics": {"third": lambda a, b: a.reshape(3, 6).mean()}}, "over single rows"),
        ({"sample_weight": COUNTS[:5]}, "each of the 6 rows"),
        ({"sample_weight": -COUNTS}, "non-negative, got -1.0 in row 0"),
        ({"sample_weight": 0 * COUNTS}, "is 0 for all"),
        ({"class_weight": "even"}, "'balanced'"),
        ({"class_weight": {"cat": 2}}, "keys must be integer labels"),
        ({"class_weight": {7: 2}}, "not in the targets"),
        ({"class_weight": [1, 2]}, "has 2 entries"),
        ({"class_weight": [1, -2, 1]}, "non-negative"),
        ({"class_weight": [0, 0, 0]}, "0 for all"),
        ({"class_weight": "balanced", "data": (X, REGRESSION_TARGETS)}, "requires integer labels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_weights_raise_before_any_update(options, message):
    before = to_numpy((model := nn.Linear(3, 3)).weight)
    defaults = {"loss_fn": F.cross_entropy, "data": (X, LABELS), "sample_weight": COUNTS}
    with pytest.raises(ValueError, match=message):
        fit(model, optimizer=optim.SGD(model.parameters()), **defaults | options)
    assert_allclose(to_numpy(model.weight), before, rtol=0)


@pytest.mark.parametrize("weights", [None, np.array([0, 0, 1, 2, 3, 1])], ids=["plain", "weighted"])
@pytest.mark.parametrize("name", ["classes", "ignored"])
def test_label_weighted_loss_is_independent_of_batch_size(name, weights):
    model, loss_fn = nn.Linear(3, 3), LOSSES[name][0]()
    x, labels = repeat_rows(LABELS, 1 if weights is None else weights)
    expected = pytest.approx(loss_fn(model(x), labels).item(), rel=1e-5)
    options = {"sample_weight": weights, "metrics": {"again": loss_fn}}
    for size in (1, 4):
        actual = evaluate(model, loss_fn, (X, LABELS), batch_size=size, **options)
        assert actual == {"loss": expected, "again": expected}
    optimizer = optim.SGD(model.parameters(), lr=0)
    assert fit(model, loss_fn, optimizer, (X, LABELS), batch_size=2, **options)["loss"] == [
        expected
    ]


def test_mean_loss_excludes_padding():
    scores, labels = anygrad.randn(3, 5, 2), anygrad.tensor([[1, 4], [2, -100], [-100, -100]])
    actual = evaluate(nn.Identity(), F.cross_entropy, (scores, labels), batch_size=1)
    assert actual["loss"] == pytest.approx(F.cross_entropy(scores, labels).item())
    assert evaluate(nn.Identity(), F.cross_entropy, (scores[2:], labels[2:])) == {"loss": 0}
