from functools import partial

import numpy as np
import pytest

import anygrad
import anygrad.nn.functional as F
from anygrad import nn


def compute_mean_output(output, target):
    return output.mean()


def compute_accuracy(loss_fn, outputs, targets):
    """Repeat the rows, so that later batches run the compiled step."""
    data = tuple(np.concatenate([column] * 5) for column in (outputs, targets))
    scores = anygrad.evaluate(
        nn.Sequential(), loss_fn, data, batch_size=len(outputs), metrics="accuracy"
    )
    return scores["accuracy"]


LOGITS, PROBABILITIES, BINARY_TARGETS = (
    np.array([0.2, -1, 3, -2]),
    np.array([0.6, 0.3, 0.9, 0.1]),
    [1.0, 0, 0, 0],
)
SCORES, LABELS = np.array([[3.0, 1, 2], [0, 1, 2], [-1, -3, -2], [0, 5, 1]]), np.array([0, 2, 0, 2])

ACCURACY_CASES = {
    "binary logits": (F.binary_cross_entropy_with_logits, LOGITS[:, None], np.c_[BINARY_TARGETS]),
    "flat logits": (compute_mean_output, LOGITS, np.array(BINARY_TARGETS, bool)),
    "a column and flat labels": (
        compute_mean_output,
        LOGITS[:, None],
        np.array(BINARY_TARGETS, int),
    ),
    "probabilities": (nn.BCELoss(), PROBABILITIES[:, None], np.c_[BINARY_TARGETS]),
    "probabilities, partial": (
        partial(F.binary_cross_entropy, reduction="sum"),
        PROBABILITIES,
        BINARY_TARGETS,
    ),
    "least squares": (F.mse_loss, PROBABILITIES, BINARY_TARGETS),
    "several labels a row": (
        nn.BCEWithLogitsLoss(),
        LOGITS.reshape(2, 2),
        np.reshape(BINARY_TARGETS, (2, 2)),
    ),
    "labels": (F.cross_entropy, SCORES, LABELS),
    "a column of labels": (compute_mean_output, SCORES, LABELS[:, None]),
    "one-hot": (F.cross_entropy, SCORES, np.eye(3)[LABELS]),
    "smoothed": (F.cross_entropy, SCORES, np.eye(3)[LABELS] * 0.7 + 0.1),
    "a sequence": (F.cross_entropy, SCORES.T[None], LABELS[None]),
}


@pytest.mark.parametrize("case", ACCURACY_CASES.values(), ids=ACCURACY_CASES)
def test_accuracy_supports_each_output_format(case):
    assert compute_accuracy(*case) == 0.75


def test_accuracy_supports_single_row_batches():
    assert compute_accuracy(F.cross_entropy, SCORES[:1], LABELS[:1]) == 1
    assert compute_accuracy(compute_mean_output, np.array([[-1.0]]), np.array([1])) == 0


@pytest.mark.parametrize(
    ("outputs", "targets", "message"),
    [
        (SCORES, [0, 1, 2, -100], "labels from 0 to 2"),
        (SCORES, [1, 2, 3, 1], "labels from 0 to 2"),
        (SCORES, np.ones((4, 3)), "one-hot rows"),
        (SCORES, np.ones((4, 2)), r"shape \(4, 3\) and a target of shape \(4, 2\)"),
        (LOGITS, np.ones((4, 2)), r"shape \(4,\) and a target of shape \(4, 2\)"),
        (LOGITS, LABELS, "between 0 and 1"),
    ],
)
def test_accuracy_rejects_invalid_targets(outputs, targets, message):
    with pytest.raises(ValueError, match=message):
        compute_accuracy(compute_mean_output, outputs, targets)
