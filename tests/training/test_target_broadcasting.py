"""An output of `(N, 1)` and a target of `(N,)` must not broadcast silently."""

import numpy as np
import pytest

import anygrad
import anygrad.nn.functional as F
from anygrad import fit, nn, optim, predict
from anygrad.regularization import l2

X = np.random.default_rng(0).normal(size=(40, 3))
Y = X[:, 0]


def run_fit(model, loss_fn, targets):
    return fit(model, loss_fn, optim.SGD(model.parameters()), (X, targets), epochs=3, batch_size=8)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Flatten(0)], ids=["column", "vector"])
def test_broadcasting_loss_warns(last):
    model = nn.Sequential(nn.Linear(3, 1), last)
    targets = Y if isinstance(last, nn.Identity) else Y[:, None]
    with pytest.warns(UserWarning, match="loss_fn broadcasts") as caught:
        run_fit(model, lambda output, y: (output.sigmoid() - y).square().mean(), targets)
    assert caught[0].filename == __file__


def test_row_aligned_loss_does_not_warn():
    model = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 8), nn.Linear(8, 1))  # As wide as a batch.
    for loss_fn in (
        lambda output, y: F.mse_loss(output.squeeze(1), y) + l2(model, 0.1),
        lambda output, y: (output - y[:, None]).abs().mean(),
    ):
        assert run_fit(model, loss_fn, Y).epochs == 3


def test_predict_rejects_a_one_dimensional_sparse_input():
    with pytest.raises(TypeError, match="one sparse row"):
        predict(nn.Linear(3, 1), anygrad.tensor(X).to_sparse()[0])
