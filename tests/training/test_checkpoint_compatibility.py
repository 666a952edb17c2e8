"""Checkpoints of format version 1 must still resume."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import anygrad
from anygrad import nn, optim
from anygrad.serialization import CheckpointError

X = np.arange(24.0).reshape(8, 3) % 5


class Scaled(nn.Module):
    def forward(self, x):
        return x / 2

    def extra_repr(self):
        return f"by {object()}"


def run_fit_with_scheduler(path, epochs):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), Scaled(), nn.Linear(2, 1, bias=False))
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.25)
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    options = {"scheduler": optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "checkpoint": path}
    return anygrad.fit(model, nn.MSELoss(), optimizer, (X, X[:, :1]), epochs=epochs, **options)


def test_version_1_checkpoint_with_custom_layer_resumes(tmp_path):
    path = shutil.copy(Path(__file__).with_name("run_in_format_1.bin"), tmp_path)
    assert run_fit_with_scheduler(path, 4)["loss"] == pytest.approx(
        run_fit_with_scheduler(None, 4)["loss"], rel=1e-5
    )


VERSION_1 = runpy.run_path(str(Path(__file__).with_name("version_1_runs.py")))


@pytest.mark.parametrize("name", VERSION_1["RUN_OPTIONS"])
def test_version_1_checkpoint_resumes(name, tmp_path, monkeypatch, backend):
    if name == "bfloat16" and backend == "strict":
        pytest.skip("the strict backend has no bfloat16")
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    if name == "frame":
        pytest.importorskip("pandas")
    run_fit = VERSION_1["run_fit"]
    path = shutil.copy(VERSION_1["CHECKPOINT_DIRECTORY"] / f"{name}.bin", tmp_path)
    saved_history = anygrad.load(path)["state"]["history"]
    run_fit(name, path, epochs=3, seed=1)
    model, history = run_fit(name, path, epochs=4, seed=2)  # From the file's upgraded version.
    expected_model, expected_history = run_fit(name, None, epochs=4)

    assert anygrad.load(path)["version"] == 2
    assert {key: history[key][:2] for key in history} == saved_history
    # The two saved bfloat16 epochs rounded the optimizer's state and the targets to 8 bits.
    tolerance = 0.05 if name == "bfloat16" else 1e-4
    for key in history:
        assert history[key][2:] == pytest.approx(expected_history[key][2:], rel=tolerance)
    for actual, expected in zip(model.parameters(), expected_model.parameters(), strict=True):
        np.testing.assert_allclose(actual.tolist(), expected.tolist(), atol=tolerance)


def test_version_1_checkpoint_rejects_different_data(tmp_path):
    path = shutil.copy(VERSION_1["CHECKPOINT_DIRECTORY"] / "weights.bin", tmp_path)
    with pytest.raises(CheckpointError, match="training data was"):
        VERSION_1["run_fit"]("arrays", path, epochs=4)
