"""Compares training that resumes from a checkpoint with uninterrupted training."""

import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import to_numpy

import anygrad
from anygrad import nn, optim
from anygrad.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from anygrad.utils.data import DataLoader, TensorDataset

OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "l1": 1e-4},
    "AdamW": {"amsgrad": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {"lr_decay": 0.1},
    "Adadelta": {"l1": 1e-4},
    "Adamax": {},
}
INPUT_SIZE = 2048  # Large enough that the NumPy backend stores the first weight column-major.


class TrainingRun:
    def __init__(self, name, seed, is_compiled=False):
        anygrad.manual_seed(0)
        rows = (anygrad.randn(12, size, dtype=anygrad.float64) for size in (INPUT_SIZE, 1))
        self.loader = DataLoader(TensorDataset(*rows), 2, shuffle=True)
        anygrad.manual_seed(seed)
        model = nn.Sequential(nn.Linear(INPUT_SIZE, 4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 1))
        optimizer = getattr(optim, name)(model.double().parameters(), lr=0.01, **OPTIMIZERS[name])
        schedulers = [LinearLR(optimizer), CosineAnnealingLR(optimizer, 10)]
        scheduler = SequentialLR(optimizer, schedulers, [8])
        self.components = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

        def train_step(x, y):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()

        self.step = anygrad.compile(train_step, fullgraph=True) if is_compiled else train_step

    def train_epoch(self):
        for batch in self.loader:
            self.step(*batch)
        return to_numpy(self.components["model"][0].weight)

    def save_state(self, path):
        state = {name: component.state_dict() for name, component in self.components.items()}
        anygrad.save(state | {"random": anygrad.get_rng_state()}, path)

    def load_state(self, path):
        state = anygrad.load(path)
        for name, component in self.components.items():
            component.load_state_dict(state[name])
        anygrad.set_rng_state(state["random"])
        return self


def run_uninterrupted(name, path, is_compiled=False):
    training = TrainingRun(name, 1, is_compiled)
    training.train_epoch()
    training.save_state(path)
    return training, training.train_epoch()


@pytest.mark.backends("numpy", "strict")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resumed_eager_training_is_bitwise_identical(name, tmp_path):
    _, expected = run_uninterrupted(name, tmp_path / "run")
    assert_array_equal(TrainingRun(name, 2).load_state(tmp_path / "run").train_epoch(), expected)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_resumed_compiled_training_matches_within_rounding_error(name, tmp_path):
    training, expected = run_uninterrupted(name, tmp_path / "run", is_compiled=True)
    for resumed in (training, TrainingRun(name, 2, is_compiled=True), TrainingRun(name, 2)):
        assert_allclose(
            resumed.load_state(tmp_path / "run").train_epoch(), expected, rtol=0, atol=1e-12
        )


@pytest.mark.backends("strict", "cupy")
def test_training_resumes_on_another_backend(tmp_path):
    _, expected = run_uninterrupted("AdamW", tmp_path / "run")
    with anygrad.use_backend("numpy"):
        resumed = TrainingRun("AdamW", 2).load_state(tmp_path / "run").train_epoch()
    assert_allclose(resumed, expected, rtol=0, atol=1e-12)
