"""`fit` rounds neither targets nor averages to a 16-bit model's dtype."""

import numpy as np
import pytest

import anygrad
import anygrad.nn.functional as F
from anygrad import evaluate, fit, nn, optim, predict

pytestmark = pytest.mark.backends("numpy", "cupy")


def test_float_label_column_keeps_its_class(execution_mode):
    frame = pytest.importorskip("pandas").DataFrame({"x": np.ones(20), "label": 257.0})
    model = nn.Linear(1, 300).bfloat16()
    optimizer = optim.SGD(model.parameters(), lr=1)
    fit(model, F.cross_entropy, optimizer, frame, target="label", batch_size=4)
    assert predict(model, frame).argmax(1).tolist() == [257] * 20


def test_regression_target_is_not_rounded():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    model.weight.assign(256)
    data = np.ones((2, 1)), np.full((2, 1), 257.0)
    assert evaluate(model, F.l1_loss, data, metrics="rmse") == {"loss": 1, "rmse": 1}


def test_embedding_index_that_would_be_rounded_is_an_error():
    frame = pytest.importorskip("pandas").DataFrame({"item": [3, 257], "price": [0.1, 0.2]})
    model = nn.Sequential(nn.Embedding(300, 2)).bfloat16()
    model.feature_names_in_ = list(frame)
    with pytest.raises(ValueError, match="column 'item' of the input may hold Embedding indices"):
        predict(model, frame)


@pytest.mark.parametrize("dtype", [anygrad.bfloat16, anygrad.float16])
def test_ema_accumulates_updates_below_half_precision_resolution(dtype, execution_mode):
    model = nn.Linear(1, 1, bias=False).to(dtype)
    model.weight.assign(1)
    data, optimizer = (np.ones((300, 1)),) * 2, optim.SGD(model.parameters(), lr=0)
    options = {"batch_size": 1, "epochs": 2, "ema": 0.999}
    fit(
        model, F.mse_loss, optimizer, data, callbacks=lambda _: model.weight.assign(1.25), **options
    )
    expected = np.average(np.repeat([1, 1.25], 300), weights=0.999 ** np.arange(600)[::-1])
    assert model.weight.item() == anygrad.tensor(expected).to(dtype).item()
