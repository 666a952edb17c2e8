"""Outputs whose rows are not on axis 0, or whose row axis a `squeeze()` has dropped."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import to_numpy

import anygrad
import anygrad.nn.functional as F
from anygrad import evaluate, fit, nn, optim, predict
from anygrad.core.errors import ShapeError
from anygrad.utils.data import DataLoader

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(9, 3)).astype(np.float32)
SEQUENCES = RANDOM.normal(size=(8, 4, 2)).astype(np.float32)


class Lambda(nn.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("batch_size", [1, 3, 4, 8])
@pytest.mark.parametrize("layer_count", [1, 4])
def test_predict_concatenates_a_recurrent_state_along_its_row_axis(layer_count, batch_size):
    model = nn.GRU(2, 3, layer_count, batch_first=True)
    actual = predict(model, SEQUENCES, batch_size=batch_size)
    assert actual[1].shape == (layer_count, 8, 3)
    for part, expected in zip(actual, model(anygrad.tensor(SEQUENCES)), strict=True):
        assert_allclose(to_numpy(part), to_numpy(expected), atol=1e-6)


OUTPUT_FUNCTIONS = {
    "squeezed": lambda x: x.squeeze(),
    "squeezed column": lambda x: x[:, :1].squeeze(),
    "transposed": lambda x: x.T,
    "flattened": lambda x: x.reshape(-1),
    "constant": lambda x: anygrad.arange(2.0),
}


@pytest.mark.parametrize("batch_size", [1, 3, 4])
@pytest.mark.parametrize("function", OUTPUT_FUNCTIONS.values(), ids=OUTPUT_FUNCTIONS)
def test_predict_equals_one_call_on_all_rows(function, batch_size):
    actual = predict(Lambda(function), X, batch_size=batch_size)
    assert actual.tolist() == function(anygrad.tensor(X)).tolist()


def test_predict_keeps_the_row_axis_of_one_squeezed_row():
    assert predict(Lambda(anygrad.squeeze), X[:1]).shape == (1, 3)
    assert predict(Lambda(anygrad.squeeze), X[:1, :1]).shape == (1,)


@pytest.mark.parametrize(
    "make_model",
    [lambda: nn.GRU(2, 3), lambda: Lambda(lambda x: x.mean(0)), lambda: Lambda(anygrad.sum)],
    ids=["time-major", "mean over rows", "scalar"],
)
def test_predict_rejects_an_output_without_a_row_axis(make_model):
    with pytest.raises(ShapeError, match="no unique row axis"):
        predict(make_model(), SEQUENCES, batch_size=4)


@pytest.mark.parametrize(
    ("loss_fn", "target"),
    [
        (F.mse_loss, -X),
        (F.cross_entropy, X.argmin(1)),
        (lambda output, target: -output.gather(1, target[:, None]).mean(), X.argmin(1)),
    ],
    ids=["regression", "classification", "function"],
)
def test_fit_supports_a_squeezed_single_row_batch(loss_fn, target, execution_mode):
    model = nn.Sequential(nn.Linear(3, 3), Lambda(anygrad.squeeze))
    expected = pytest.approx(loss_fn(model(X), anygrad.tensor(target)).item(), rel=1e-5)
    optimizer = optim.SGD(model.parameters(), lr=0)
    assert fit(model, loss_fn, optimizer, (X, target), batch_size=4)["loss"] == [expected]
    assert evaluate(model, loss_fn, (X, target), batch_size=1)["loss"] == expected


def test_predict_concatenates_numpy_outputs():
    actual = predict(Lambda(lambda x: x.numpy(force=True)), X, batch_size=4)
    assert_allclose(to_numpy(actual), X)


def test_predict_rejects_python_numbers_that_differ_between_batches():
    with pytest.raises(TypeError, match="differ between batches"):
        predict(Lambda(lambda x: (x, x[:, 0].tolist())), X, batch_size=3)
    assert predict(Lambda(lambda x: (x, 0.5)), X, batch_size=3)[1] == 0.5


def test_metric_finds_the_row_axis_when_sequence_length_equals_batch_size():
    def compute_error(output, target):
        return (output.transpose(0, 1) - 2 * target).abs().max()

    model, data = Lambda(lambda x: x.transpose(0, 1)), (SEQUENCES, SEQUENCES)
    actual = evaluate(model, compute_error, data, batch_size=4, metrics={"error": compute_error})
    assert actual == pytest.approx(dict.fromkeys(["loss", "error"], abs(SEQUENCES).max()))


@pytest.mark.parametrize("batch_size", [2, 3, 4])
def test_evaluate_supports_a_flattened_time_major_output(batch_size):
    def flatten_steps(x):
        return x.transpose(0, 1).reshape(-1, 2)

    def compute_errors(output, target):
        return (output - 2 * flatten_steps(target)).abs()

    metrics = {
        "root": lambda o, y: compute_errors(o, y).mean().sqrt(),
        "maximum": lambda o, y: compute_errors(o, y).max(),
    }
    options = {"batch_size": batch_size, "metrics": metrics}
    model, data = Lambda(flatten_steps), (SEQUENCES, SEQUENCES)
    actual = evaluate(model, lambda o, y: compute_errors(o, y).mean(), data, **options)
    errors = abs(SEQUENCES)
    expected = {"loss": errors.mean(), "root": errors.mean() ** 0.5, "maximum": errors.max()}
    assert actual == pytest.approx(expected, rel=1e-5)


FLATTENING_FUNCTIONS = {
    "time-major": lambda x: x.transpose(0, 1).reshape(-1, 2),
    "time-major vector": lambda x: x.transpose(0, 1).reshape(-1),
    "time-major columns": lambda x: x.transpose(0, 1).reshape(-1, 2).T,
    "time-major indices": lambda x: x.transpose(0, 1).argmax(2).reshape(-1),
    "batch-major": lambda x: x.reshape(-1, 2),
    "repeated rows": lambda x: x[:, 0].repeat_interleave(3, 0),
}


@pytest.mark.parametrize("batch_size", [1, 3, 4, 8])
@pytest.mark.parametrize("function", FLATTENING_FUNCTIONS.values(), ids=FLATTENING_FUNCTIONS)
def test_predict_of_a_flattened_output_equals_one_call_on_all_rows(function, batch_size):
    actual = predict(Lambda(function), SEQUENCES, batch_size=batch_size)
    assert actual.tolist() == function(anygrad.tensor(SEQUENCES)).tolist()


def test_predict_rejects_a_flattened_output_of_unknown_order():
    model = Lambda(lambda x: x.reshape(-1, 2) + anygrad.randn(4 * len(x), 2))
    with pytest.raises(ShapeError, match="cannot determine the row order"):
        predict(model, SEQUENCES, batch_size=4)


def test_predict_concatenates_ragged_flattened_outputs_only_if_batch_major():
    inputs = [SEQUENCES[:4], SEQUENCES[4:, :3]]
    loader = DataLoader([(x, np.zeros(4)) for x in inputs], batch_size=None)
    actual = predict(Lambda(FLATTENING_FUNCTIONS["batch-major"]), loader)
    assert actual.tolist() == np.concatenate([x.reshape(-1, 2) for x in inputs]).tolist()
    with pytest.raises(ShapeError, match="time-major"):
        predict(Lambda(FLATTENING_FUNCTIONS["time-major"]), loader)


def test_predict_rejects_a_flattened_output_whose_probed_rows_are_constant():
    inputs = np.zeros((64, 4, 2), np.float32)
    inputs[40, 1] = 1
    with pytest.raises(ShapeError, match="both the batch-major and a time-major order"):
        predict(Lambda(FLATTENING_FUNCTIONS["time-major"]), inputs, batch_size=16)
