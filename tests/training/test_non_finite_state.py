"""After any failure, `fit` leaves finite weights, buffers and optimizer state."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anygrad
import anygrad.nn.functional as F
from anygrad import fit, nn, optim
from anygrad.compiler import CompileWarning
from anygrad.training import NonFiniteLossError
from anygrad.utils.data import TensorDataset

X = np.random.default_rng(0).normal(size=(24, 2))
Y = (X[:, :1] > 0) * 1.0

pytestmark = pytest.mark.usefixtures("execution_mode")


def make_dataset(row, value):
    inputs = X.copy()
    inputs[row, 0] = value
    return TensorDataset(inputs, Y)


def make_run(layer):
    anygrad.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), layer, nn.Linear(2, 1), nn.Sigmoid())
    return model, optim.Adam(model.parameters(), lr=0.01)


def run_fit(model, optimizer, data, loss_fn=F.mse_loss, **options):
    return fit(model, loss_fn, optimizer, data, batch_size=4, shuffle=False, **options)


def flatten_state(model, optimizer):
    entries = [value for state in optimizer.state.values() for value in state.values()]
    values = [*model.state_dict().values(), *entries, optimizer.param_groups[0]["lr"]]
    return np.concatenate([np.ravel(anygrad.as_tensor(value).tolist()) for value in values])


@pytest.mark.parametrize("row", [5, 21], ids=["tracing", "compiled"])
@pytest.mark.parametrize(
    ("loss_fn", "error"), [(F.mse_loss, NonFiniteLossError), (F.binary_cross_entropy, ValueError)]
)
def test_failed_batch_changes_no_buffer(loss_fn, error, row):
    actual, expected = make_run(nn.BatchNorm1d(2)), make_run(nn.BatchNorm1d(2))
    for model, _ in (actual, expected):
        model[0].bias.requires_grad = False  # Its gradient is rounding error, which Adam magnifies.
    with pytest.raises(error):
        run_fit(*actual, make_dataset(row, np.nan), loss_fn)
    run_fit(*expected, (X[: row - 1], Y[: row - 1]), loss_fn)
    assert_allclose(flatten_state(*actual), flatten_state(*expected), atol=1e-5)


CORRUPTIONS = {
    "gradient in the last batch": (nn.Tanh, 23, np.inf),
    "gradient in an earlier batch": (nn.Tanh, 9, np.inf),
    "running variance": (lambda: nn.BatchNorm1d(2), 23, 1e30),
}


@pytest.mark.parametrize(("make_layer", "row", "value"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_non_finite_state_is_rolled_back(make_layer, row, value):
    model, optimizer = make_run(make_layer())
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=12)
    run_fit(model, optimizer, (X, Y), scheduler=scheduler)
    expected = flatten_state(model, optimizer)
    with pytest.raises(NonFiniteLossError, match="restored them to the start of that epoch"):
        run_fit(model, optimizer, make_dataset(row, value), scheduler=scheduler, ema=0.5)
    assert_allclose(flatten_state(model, optimizer), expected, rtol=0, equal_nan=False)
    assert scheduler.last_epoch == 6


def test_overflow_of_a_second_moment_is_an_error():
    model = nn.Linear(2, 1)
    optimizer = optim.Adam(model.parameters())
    with pytest.raises(NonFiniteLossError, match="optimizer's state"):
        run_fit(model, optimizer, make_dataset(23, 1e30), F.l1_loss)
    assert not optimizer.state


def test_other_error_after_a_corrupt_step_rolls_back():
    class FailingDataset:
        rows = make_dataset(19, np.inf)

        def __len__(self):
            return 24

        def __getitem__(self, index):
            if index == 20:
                raise OSError("cannot read row 20")
            return self.rows[index]

    model, optimizer = make_run(nn.Tanh())
    with pytest.raises(OSError, match="cannot read row 20"):
        run_fit(model, optimizer, FailingDataset())
    assert np.isfinite(flatten_state(model, optimizer)).all()


def test_initially_infinite_values_are_allowed():
    model, optimizer = make_run(nn.Tanh())
    model.register_buffer("mask", anygrad.tensor([0, -np.inf]).expand(3, 2))
    model[0].bias.assign([0, np.inf])
    assert run_fit(model, optimizer, (X, Y), epochs=2).epochs == 2


class CachingLayer(nn.Module):
    def __init__(self, initial, compute_cache):
        super().__init__()
        self.register_buffer("cache", initial)
        self.compute_cache = compute_cache

    def forward(self, x):
        self.cache = self.compute_cache(x.detach())
        return x


@pytest.mark.parametrize("row", [5, 21], ids=["tracing", "compiled"])
def test_failed_batch_restores_a_rebound_buffer(row):
    model, optimizer = make_run(CachingLayer(anygrad.zeros(2), lambda x: x.mean(0)))
    with pytest.raises(NonFiniteLossError):
        run_fit(model, optimizer, make_dataset(row, np.nan))
    expected = make_run(CachingLayer(anygrad.zeros(2), lambda x: x.mean(0)))
    run_fit(*expected, (X[: row - 1], Y[: row - 1]))
    assert_allclose(flatten_state(model, optimizer), flatten_state(*expected), atol=1e-5)


def test_rebound_buffer_does_not_exceed_the_recompile_limit():
    model, optimizer = make_run(CachingLayer(anygrad.zeros(2), lambda x: x.mean(0)))
    with warnings.catch_warnings(action="error", category=CompileWarning):
        assert run_fit(model, optimizer, (X[:8], Y[:8]), epochs=20).epochs == 20


def test_buffer_that_starts_as_none_is_not_left_nan():
    model, optimizer = make_run(CachingLayer(None, lambda x: x.mean(0)))
    with pytest.raises(NonFiniteLossError):
        run_fit(model, optimizer, make_dataset(9, np.nan))
    assert model[1].cache is None


@pytest.mark.parametrize("is_unset", [False, True])
def test_rebuilt_mask_may_be_infinite(is_unset):
    initial = None if is_unset else anygrad.zeros(1, 1)
    model, optimizer = make_run(
        CachingLayer(initial, lambda x: x.new_full((4, 4), -np.inf).triu(1))
    )
    assert run_fit(model, optimizer, make_dataset(0, 0.0), epochs=2).epochs == 2
