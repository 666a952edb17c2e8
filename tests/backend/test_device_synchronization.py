"""A training step transfers nothing to or from its device, except for bounds checks."""

import collections
import sys

import pytest
from support import COMPILE_WARMUP_CALL_COUNT

import anygrad
from anygrad import nn, optim
from anygrad.backend import resolve_backend
from anygrad.nn import functional as F
from anygrad.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.backends("strict")
BATCH_COUNT = 4


@pytest.fixture
def count_transfers(monkeypatch):
    """Return a function that runs a callable and counts its host-device transfers."""
    device, transfer_counts = resolve_backend(None), collections.Counter()

    def patch_with_counter(owner, name):
        original = getattr(owner, name)

        def count_call(*args, **kwargs):
            caller = sys._getframe(1)
            if not caller.f_globals.get("__name__", "").startswith("array_api_strict"):
                transfer_counts["check" if caller.f_code.co_name == "check" else name] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, count_call)

    for name in ("__bool__", "__int__", "__float__", "__index__"):
        patch_with_counter(device.array_type, name)
    for name in ("to_host", "from_host"):
        patch_with_counter(type(device), name)
    patch_with_counter(device.xp, "nonzero")

    def run_and_count(function):
        transfer_counts.clear()
        function()
        return collections.Counter(transfer_counts)

    return run_and_count


class LastState(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


def make_mlp():
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)
    return nn.Sequential(*layers), anygrad.randn(2, 4)


def make_cnn():
    layers = nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers), anygrad.randn(2, 1, 2, 2)


def make_transformer():
    block = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(5, 4), block, nn.Flatten()), anygrad.randint(5, (2, 3))


def make_lstm():
    layers = nn.Embedding(5, 4), LastState(4, 3, batch_first=True)
    return nn.Sequential(*layers), anygrad.randint(5, (2, 3))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    # One bounds check for the labels, and one for any token indices.
    ("make_model", "optimizer_name", "check_count"),
    [
        (make_mlp, "SGD", 1),
        (make_cnn, "AdamW", 1),
        (make_transformer, "AdamW", 2),
        (make_lstm, "SGD", 2),
    ],
)
def test_step_synchronizes_only_for_bounds_checks(
    make_model, optimizer_name, check_count, is_compiled, count_transfers
):
    (model, x), labels = make_model(), anygrad.tensor([0, 2])
    optimizer = getattr(optim, optimizer_name)(model.parameters(), 0.01, weight_decay=0.01)

    def train_step():
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    run_step = anygrad.compile(train_step, fullgraph=True) if is_compiled else train_step
    counts = [
        count_transfers(run_step) for _ in range(COMPILE_WARMUP_CALL_COUNT if is_compiled else 2)
    ]
    assert counts[-1] == {"check": check_count}


def test_shuffled_epoch_uploads_its_permutation_once(count_transfers):
    loader = DataLoader(TensorDataset(anygrad.randn(2 * BATCH_COUNT, 3)), 2, shuffle=True)
    assert count_transfers(lambda: list(loader)) == {"from_host": 1}


def test_fit_synchronizes_once_per_batch_to_check_the_loss(count_transfers):
    def count_epoch_transfers(batch_count):
        model = nn.Linear(3, 1)
        data = (anygrad.randn(batch_count, 3), anygrad.randn(batch_count, 1))
        optimizer = optim.AdamW(model.parameters())
        return count_transfers(
            lambda: anygrad.fit(model, F.mse_loss, optimizer, data, batch_size=1, progress=False)
        )

    assert count_epoch_transfers(COMPILE_WARMUP_CALL_COUNT + BATCH_COUNT) - count_epoch_transfers(
        COMPILE_WARMUP_CALL_COUNT
    ) == {"check": BATCH_COUNT}
