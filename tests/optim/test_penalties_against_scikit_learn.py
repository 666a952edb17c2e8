"""Lasso, ridge and elastic net reach scikit-learn's coefficients on its diabetes data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import to_numpy

import anygrad
from anygrad import nn, optim
from anygrad.nn import functional as F

datasets = pytest.importorskip("sklearn.datasets")
linear_model = pytest.importorskip("sklearn.linear_model")

STEP_COUNT = 3000


@pytest.mark.backends("numpy", "cupy")
@pytest.mark.parametrize("dtype", [anygrad.float32, anygrad.float64], ids=str)
@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"lr": 0.1, "momentum": 0.9}), ("Adam", {"lr": 1.0})], ids=str
)
@pytest.mark.parametrize(
    ("alpha", "l1_ratio", "zero_count"),
    [(1.0, 1.0, 3), (5.0, 1.0, 5), (0.5, 0.0, 0), (4.0, 0.9, 3)],
    ids=["lasso", "strong lasso", "ridge", "elastic net"],
)
def test_coefficients_match_scikit_learn(alpha, l1_ratio, zero_count, name, options, dtype):
    x, y = datasets.load_diabetes(return_X_y=True)
    x = x / x.std(0)
    reference = (
        linear_model.ElasticNet(alpha, l1_ratio=l1_ratio, tol=1e-12, max_iter=100_000)
        if l1_ratio
        else linear_model.Ridge(alpha * len(x))
    ).fit(x, y)
    assert np.sum(reference.coef_ == 0) == zero_count

    model = nn.Linear(10, 1, dtype=dtype)
    penalties = {"l1": alpha * l1_ratio, "weight_decay": alpha * (1 - l1_ratio)}
    groups = [{"params": model.weight, **penalties}, {"params": model.bias}]
    optimizer = getattr(optim, name)(groups, **options)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)

    @anygrad.compile(fullgraph=True)
    def train_step(x, y):
        optimizer.zero_grad()
        (F.mse_loss(model(x), y) / 2).backward()
        optimizer.step()

    batch = anygrad.tensor(x, dtype=dtype), anygrad.tensor(y[:, None], dtype=dtype)
    for _ in range(STEP_COUNT):
        train_step(*batch)
        scheduler.step()
    actual = to_numpy(model.weight)[0]
    assert_allclose(actual, reference.coef_, rtol=0, atol=2e-3)
    assert_allclose(model.bias.item(), reference.intercept_, rtol=0, atol=2e-3)
    assert list(actual == 0) == list(reference.coef_ == 0)
