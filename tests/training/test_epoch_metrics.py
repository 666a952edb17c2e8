"""Custom metrics and validation losses equal their value on all rows of an epoch."""

from dataclasses import dataclass

import numpy as np
import pytest

import anygrad
import anygrad.nn.functional as F
from anygrad import evaluate, fit, nn, optim
from anygrad.training import accumulators
from anygrad.tuning import learning_curve, sweep
from anygrad.utils.data import DataLoader

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.normal(size=(26, 3)).astype(np.float32)
LABELS = RANDOM.integers(0, 3, 26)
COUNTS = RANDOM.integers(0, 3, 26)


def compute_f1(output, target):
    predicted, actual = output[:, 0] > 0, target.reshape(-1) == 1
    return 2 * (predicted & actual).sum() / (predicted.sum() + actual.sum())


def compute_rmse(output, target):
    return F.mse_loss(output[:, 0], target.float().reshape(-1)).sqrt()


MEANS = {
    "accuracy": lambda o, y: (o.argmax(1) == y).float().mean(),
    "per row": lambda o, y: o.argmax(-1) == y,
    "top 2": lambda o, y: (o.topk(2, 1).indices == y[:, None]).any(1).float().mean(),
    "gather": lambda o, y: -o.log_softmax(1).gather(1, y[:, None]).mean(),
    "indexed": lambda o, y: o[anygrad.arange(len(y)), y].mean(),
    "divided by len": lambda o, y: 100 * (o.std(1) * y).sum() / len(y),
    "affine": lambda o, y: 1 - F.huber_loss(o, anygrad.ones_like(o)) + o.t().reshape(-1).mean(),
    "column means": lambda o, y: (o @ anygrad.ones(3, 2)).mean(0).sum(),
    "stacked": lambda o, y: anygrad.stack([o[:, 0], y.float()]).amax(0).mean(),
    "constant": lambda o, y: 0.1,
}
FUNCTIONS_OF_SUMS = {
    "f1": compute_f1,
    "rmse": compute_rmse,
    "count": lambda o, y: (o.argmax(1) == y).sum(),
    "perplexity": lambda o, y: F.cross_entropy(o, y, ignore_index=0).exp(),
    "product of means": lambda o, y: o.mean() * y.float().mean(),
    "per class": lambda o, y: (o.abs() * F.one_hot(y, 3)).sum(0) / (o.abs().sum(0) + 1),
    "guarded": lambda o, y: (o.sum() / y.sum()).where(y.sum() > 0, 0.0),
}
OPAQUE_FUNCTIONS = {
    "maximum": lambda o, y: o.max(),
    "median": lambda o, y: o[:, 0].median(),
    "variance": lambda o, y: o.var(0).mean(),
    "differences": lambda o, y: (o[1:] - o[:-1]).abs().mean(),
    "flipped": lambda o, y: (o.flip(0) * o).mean(),
    "cumulative": lambda o, y: o.cumsum(0).mean(),
    "softmax over rows": lambda o, y: (o.softmax(0)[:, 0] * y).mean(),
    "row index": lambda o, y: (anygrad.arange(len(y)) * y).float().mean(),
    "other row": lambda o, y: o[y].mean(),
    "previous row": lambda o, y: (o[anygrad.arange(len(y)) - 1] * o).mean(),
    "mixed by reshape": lambda o, y: o.reshape(3, -1).amax(0).mean(),
    "scaled by len": lambda o, y: (o * len(y)).mean(),
    "pairs": lambda o, y: (o @ o.T).relu().mean(),
    "mask": lambda o, y: o[y == 1].mean(),
    "numpy": lambda o, y: float(np.quantile(o.numpy(), 0.3)),
}


def compute_on_all_rows(function, scores=SCORES, labels=LABELS):
    value = function(anygrad.tensor(scores), anygrad.tensor(labels))
    return float(value if isinstance(value, float) else value.double().mean())


def assert_values_on_all_rows(metrics, batch_size):
    options = {"batch_size": batch_size, "metrics": metrics}
    actual = evaluate(nn.Identity(), F.cross_entropy, (SCORES, LABELS), **options)
    functions = {"loss": F.cross_entropy, **metrics}
    expected = {name: compute_on_all_rows(function) for name, function in functions.items()}
    assert actual == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.fixture
def disable_retention(monkeypatch):
    monkeypatch.setattr(accumulators, "MAX_RETAINED_BYTES", 0)
    monkeypatch.setattr(accumulators, "_MAX_PENDING_BYTES", 150)


@pytest.mark.parametrize("batch_size", [1, 5])
def test_metrics_equal_their_value_on_all_rows(batch_size, execution_mode):
    assert_values_on_all_rows(MEANS | FUNCTIONS_OF_SUMS | OPAQUE_FUNCTIONS, batch_size)


def test_mean_metrics_retain_no_outputs(monkeypatch):
    monkeypatch.delattr(accumulators.OutputAccumulator, "add_batch")
    assert_values_on_all_rows(MEANS, 13)


def test_functions_of_sums_are_reduced_in_chunks(disable_retention):
    assert_values_on_all_rows(FUNCTIONS_OF_SUMS, 5)


@pytest.mark.parametrize("name", ["median", "numpy"])
def test_metric_raises_above_the_retention_limit(name, disable_retention):
    with pytest.raises(ValueError, match=f"'{name}' is not a mean over rows.*limit of 0 bytes"):
        assert_values_on_all_rows({name: OPAQUE_FUNCTIONS[name]}, 5)


@pytest.mark.parametrize("batch_size", [1, 5])
def test_sample_weight_repeats_rows_in_a_function_of_sums(batch_size):
    options = {"batch_size": batch_size, "metrics": FUNCTIONS_OF_SUMS, "sample_weight": COUNTS}
    actual = evaluate(nn.Identity(), F.cross_entropy, (SCORES, LABELS), **options)
    repeated = np.repeat(SCORES, COUNTS, 0), np.repeat(LABELS, COUNTS)
    for name, function in FUNCTIONS_OF_SUMS.items():
        assert actual[name] == pytest.approx(compute_on_all_rows(function, *repeated), rel=1e-5)


def make_identity():
    model = nn.Linear(3, 3, bias=False)
    model.weight.assign(np.eye(3))
    return model, optim.SGD(model.parameters(), lr=0)


@pytest.mark.parametrize("batch_size", [8, 32, 256])
def test_fit_computes_f1_of_rare_positives_on_all_rows(batch_size, execution_mode):
    random = np.random.default_rng(1)
    labels = (random.random(2000) < 0.03).astype(np.int64)
    scores = (random.normal(size=(2000, 3)) + 4 * labels[:, None] - 2.5).astype(np.float32)
    model, optimizer = make_identity()
    options = {"validation_data": (scores, labels), "batch_size": batch_size, "metrics": compute_f1}
    history = fit(model, F.cross_entropy, optimizer, (scores, labels), **options)
    expected = pytest.approx([compute_on_all_rows(compute_f1, scores, labels)])
    assert history["compute_f1"] == expected and history["val_compute_f1"] == expected


def test_sweep_and_learning_curve_score_all_rows():
    def build_model(threshold):
        model = nn.Linear(1, 1)
        model.weight.assign(1), model.bias.assign(-threshold)
        return model, optim.SGD(model.parameters(), lr=0)

    # In batches of 2, the threshold that finds a positive in most batches has the higher mean F1.
    inputs = np.tile([[2.0], [2], [2], [2], [0.5], [0.5], [0.5], [0.5], [0.5], [0.5]], (4, 1))
    targets = np.tile([[1.0], [1], [1], [1], [1], [0], [0], [0], [0], [0]], (4, 1))
    data, loss_fn = (inputs, targets), F.binary_cross_entropy_with_logits
    options = {"validation_data": data, "batch_size": 2, "seed": 0}
    for metric, mode in (("f1", None), (compute_f1, "max")):
        options |= {"metrics": {"f1": metric}, "score": "f1", "mode": mode}
        result = sweep(build_model, loss_fn, data, {"threshold": [0, 1]}, refit=False, **options)
        assert [row["val_f1"] for row in result.table] == pytest.approx([2 / 3, 8 / 9])
        assert result.options == {"threshold": 1}
        assert 0.03 < result.table[1]["standard_error"] < 0.08  # The delta method gives 0.055.
    curve = learning_curve(build_model, loss_fn, data, {"threshold": 1}, sizes=[1.0], **options)
    assert curve.table[0]["f1"] == pytest.approx(8 / 9)


@pytest.mark.parametrize(
    "loss_fn", [compute_rmse, OPAQUE_FUNCTIONS["variance"]], ids=["rmse", "variance"]
)
def test_validation_loss_equals_its_value_on_all_rows(loss_fn):
    (model, optimizer), data = make_identity(), (SCORES, LABELS)
    history = fit(model, loss_fn, optimizer, data, validation_data=data, batch_size=4, epochs=2)
    assert history["val_loss"] == pytest.approx([compute_on_all_rows(loss_fn)] * 2, rel=1e-5)


def test_summed_loss_function_is_reported_per_row():
    (model, optimizer), data = make_identity(), (SCORES, LABELS)
    history = fit(model, lambda o, y: o.square().sum(), optimizer, data, validation_data=data)
    assert [*history.values()] == [pytest.approx([(SCORES**2).sum() / 26])] * 2


def test_masked_loss_on_ragged_batches_averages_over_tokens():
    labels = np.where(COUNTS > 0, LABELS, -100)
    slices = [slice(0, 4), slice(4, 16), slice(16, 26)]
    batches = [
        (SCORES[row_slice].reshape(2, -1, 3), labels[row_slice].reshape(2, -1))
        for row_slice in slices
    ]

    def compute_loss(output, target):
        return F.cross_entropy(output.reshape(-1, 3), target.reshape(-1))

    actual = evaluate(nn.Identity(), compute_loss, DataLoader(batches, batch_size=None))["loss"]
    assert actual == pytest.approx(compute_on_all_rows(F.cross_entropy, SCORES, labels))


def test_batch_dependent_loss_is_averaged_over_batches():
    class Encoder(nn.Module):
        def forward(self, x):
            self.penalty.copy_(x.square().mean())
            return x

    (model := Encoder()).register_buffer("penalty", anygrad.zeros(()))
    halves = [(SCORES[:13], LABELS[:13]), (SCORES[13:], LABELS[13:])]
    for loss_fn in [
        lambda o, y: compute_rmse(o, y) + model.penalty,
        lambda o, y: F.cross_entropy(o @ o.T, anygrad.arange(len(o))),
    ]:
        expected = [compute_on_all_rows(lambda o, y, f=loss_fn: f(model(o), y), *x) for x in halves]
        actual = evaluate(model, loss_fn, (SCORES, LABELS), batch_size=13)["loss"]
        assert actual == pytest.approx(np.mean(expected))
    options = {"batch_size": 10, "metrics": {"stored": lambda o, y: model.penalty.item()}}
    actual = evaluate(model, F.cross_entropy, (SCORES, LABELS), **options)["stored"]
    assert actual == pytest.approx(np.mean(SCORES**2))


def test_loss_that_cannot_be_evaluated_on_all_rows_raises():
    def compute_maximum(output, target):
        return output.reshape(min(len(output), 13), 3).max()

    with pytest.raises(ValueError, match=r"'loss' is not a mean over rows.*all batches failed"):
        evaluate(nn.Identity(), compute_maximum, (SCORES, LABELS), batch_size=13)


def make_ragged_batches(row_count):
    slices = [slice(0, 4), slice(4, 16), slice(16, 26)]
    return [(SCORES[x].reshape(row_count, -1, 3), LABELS[x].reshape(row_count, -1)) for x in slices]


RAGGED_LOSSES = {
    "masked mean": lambda o, y: o[y > 0].mean(),
    "maximum": lambda o, y: o.max(),
    "median": lambda o, y: (o[..., 0] * y).median(),
}


@pytest.mark.parametrize("row_count", [1, 2])
@pytest.mark.parametrize("loss_fn", RAGGED_LOSSES.values(), ids=RAGGED_LOSSES)
def test_loss_on_ragged_batches_equals_its_value_on_all_tokens(loss_fn, row_count, monkeypatch):
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")  # A boolean mask cannot be compiled.
    loader = DataLoader(make_ragged_batches(row_count), batch_size=None)
    actual = evaluate(nn.Identity(), loss_fn, loader)["loss"]
    assert actual == pytest.approx(compute_on_all_rows(loss_fn), rel=1e-5)


@pytest.mark.parametrize("row_count", [1, 2])
def test_untraceable_mean_over_ragged_rows_is_averaged_over_batches(row_count, monkeypatch):
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")

    def compute_loss(output, target):
        return output[target >= 0].square().mean()

    batches = make_ragged_batches(row_count)
    actual = evaluate(nn.Identity(), compute_loss, DataLoader(batches, batch_size=None))["loss"]
    assert actual == pytest.approx(np.mean([np.mean(x**2) for x, _ in batches]), rel=1e-5)


def test_ragged_loss_that_depends_on_sequence_boundaries_raises():
    loader = DataLoader(make_ragged_batches(2), batch_size=None)
    with pytest.raises(ValueError, match="shapes differ between batches"):
        evaluate(nn.Identity(), lambda o, y: o.sum(1).max(), loader)


def test_structured_outputs_are_concatenated_by_row():
    @dataclass
    class Output:
        scores: anygrad.Tensor
        state: dict

    class Model(nn.Module):
        def forward(self, x):
            return Output(x, {"time major": x.T})

    metrics = {
        "median": lambda o, y: o.state["time major"][0].median(),
        "f1": lambda o, y: compute_f1(o.scores, y),
    }
    options = {"batch_size": 4, "metrics": metrics}
    actual = evaluate(Model(), lambda o, y: o.scores.mean(), (SCORES, LABELS), **options)
    expected = [SCORES.mean(), *map(compute_on_all_rows, (OPAQUE_FUNCTIONS["median"], compute_f1))]
    assert list(actual.values()) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("row_count", [12, 100])
def test_metric_of_the_first_rows_is_not_a_mean_over_rows(row_count):
    data = (np.arange(128, dtype=np.float32)[:, None],) * 2
    metrics = {"first": lambda output, target: output[:row_count].mean()}
    actual = evaluate(nn.Identity(), F.mse_loss, data, batch_size=32, metrics=metrics)
    assert actual["first"] == pytest.approx((row_count - 1) / 2)


@pytest.mark.backends("numpy", "cupy")
def test_float16_sum_over_the_pass_does_not_overflow():
    data = anygrad.full((1024, 1), 10.0).half(), anygrad.zeros(1024, 1).half()
    metrics = {
        "traced": lambda o, y: ((o - y).square().sum() / len(y)).sqrt(),
        "opaque": lambda o, y: ((o - y).square().sum().item() / len(y)) ** 0.5,
    }
    actual = evaluate(nn.Identity().half(), F.mse_loss, data, metrics=metrics)
    assert actual == {"loss": 100, "traced": 10, "opaque": 10}


def test_loss_raises_above_the_retention_limit(disable_retention):
    with pytest.raises(ValueError, match=r"'loss' is not a mean over rows.*limit of 0 bytes"):
        evaluate(nn.Identity(), lambda o, y: o.median(), (SCORES, LABELS), batch_size=5)
