"""Checkpoints of `fit`: killed runs match uninterrupted ones, and other files are rejected."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anygrad
from anygrad import nn, optim
from anygrad.serialization import CheckpointError
from anygrad.utils.data import DataLoader, TensorDataset

SCRIPT = str(Path(__file__).with_name("killed_run.py"))
X, Y, NoisyDataset, make_training_objects, run_fit, trigger_on_call = map(
    runpy.run_path(SCRIPT).get,
    ["X", "Y", "NoisyDataset", "make_training_objects", "run_fit", "trigger_on_call"],
)


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "runs" / "run.safetensors"


@pytest.fixture
def disable_compile(monkeypatch):
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")


def raise_interrupt(*args):
    raise KeyboardInterrupt


@pytest.mark.backends("numpy")
@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize(
    ("kills", "saved_epochs"),
    [(["save 1"], 0), (["row 28", "save 3"], 3), (["row 58"], 2)],
    ids=["first save", "training and a save", "validation"],
)
def test_killed_run_resumes_bitwise_identically(
    disable_compile, checkpoint_path, kills, saved_epochs
):
    for kill in kills:
        command = [sys.executable, SCRIPT, checkpoint_path, *kill.split()]
        process = subprocess.run(command, env=os.environ | {"ANYGRAD_BACKEND": "numpy"})
        assert process.returncode == -signal.SIGKILL
    assert saved_epochs == (
        checkpoint_path.exists() and len(anygrad.load(checkpoint_path)["state"]["history"]["loss"])
    )
    # The seed differs, so equal results must come from the checkpoint.
    assert_array_equal(
        run_fit(checkpoint_path, *make_training_objects(seed=saved_epochs)),
        run_fit(None, *make_training_objects()),
    )


def test_compiled_run_resumes_with_the_interrupted_objects(checkpoint_path):
    expected, objects = run_fit(None, *make_training_objects()), make_training_objects()
    assert len(
        run_fit(checkpoint_path, *objects, NoisyDataset(trigger_on_call(52, raise_interrupt)))
    ) < len(expected)
    assert_allclose(run_fit(checkpoint_path, *objects), expected, atol=1e-6)


def test_finished_run_is_restored_and_can_be_extended(disable_compile, checkpoint_path):
    finished = run_fit(checkpoint_path, *make_training_objects(), epochs=2)
    assert_array_equal(
        run_fit(
            checkpoint_path, *make_training_objects(1), NoisyDataset(raise_interrupt), epochs=2
        ),
        finished,
    )
    assert_array_equal(
        run_fit(checkpoint_path, *make_training_objects(2), epochs=3),
        run_fit(None, *make_training_objects(), epochs=3),
    )


def test_resume_restores_loader_rng_scheduler_and_callbacks(disable_compile, checkpoint_path):
    class Freezer:
        calls = 0

        def __init__(self, model):
            self.model = model

        def __call__(self, history):
            self.calls += 1
            if self.calls in (1, 3):
                self.model[0].requires_grad_(self.calls == 3)

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    def run_with_callback(checkpoint_path, epochs):
        model, generator = make_training_objects()[0], anygrad.Generator().manual_seed(3)
        optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        loader = DataLoader(TensorDataset(anygrad.tensor(X), Y), 5, True, generator=generator)
        options = {"validation_split": None, "patience": None, "callbacks": Freezer(model)}
        return run_fit(
            checkpoint_path, model, optimizer, scheduler, loader, epochs=epochs, **options
        )

    run_with_callback(checkpoint_path, 2)
    assert_array_equal(run_with_callback(checkpoint_path, 4), run_with_callback(None, 4))


def test_early_stopped_run_does_not_continue_on_resume(disable_compile, checkpoint_path):
    stopped = run_fit(checkpoint_path, *make_training_objects(), callbacks=lambda history: True)
    assert_array_equal(run_fit(checkpoint_path, *make_training_objects(1)), stopped)


@pytest.mark.backends("numpy")
@pytest.mark.parametrize(
    ("object_options", "options", "message"),
    [
        ({"width": 5}, {}, r"model's 0.weight was .*\(4, 3\).* now .*\(5, 3\)"),
        ({"dropout": 0.5}, {}, "layer 2 was Dropout"),
        ({"lr": 0.5}, {}, "max_lr of parameter group 0 was 0.05 and is now 0.5"),
        ({}, {"data": (X, -Y)}, "training data was"),
        ({}, {"data": (X[::-1], Y[::-1])}, "training data was"),
        ({}, {"sample_weight": np.arange(20)}, "training data was"),
        ({}, {"validation_split": 0.5}, "validation data was 5 rows"),
        ({}, {"batch_size": 15}, "batch_size was 5 and is now 15"),
        ({}, {"shuffle": False}, "order of rows"),
        ({}, {"loss_fn": nn.L1Loss()}, "loss was mse_loss and is now L1Loss"),
        ({}, {"ema": None}, "ema was 0.7 and is now None"),
        ({}, {"epochs": 1}, "completed 2 epochs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_resume_rejects_the_checkpoint_of_a_different_run(
    disable_compile, checkpoint_path, object_options, options, message
):
    run_fit(checkpoint_path, *make_training_objects(), (X, Y), epochs=2)
    content, objects = checkpoint_path.read_bytes(), make_training_objects(1, **object_options)
    before = objects[0][0].weight.tolist()
    with pytest.raises(CheckpointError, match=message):
        run_fit(checkpoint_path, *objects, **{"data": (X, Y)} | options)
    assert checkpoint_path.read_bytes() == content and objects[0][0].weight.tolist() == before


def test_sparse_fingerprint_includes_column_indices(disable_compile, checkpoint_path):
    csr = pytest.importorskip("scipy.sparse").csr_matrix
    one_hot = np.eye(3)[np.arange(20) % 3]
    for _ in range(2):
        run_fit(checkpoint_path, *make_training_objects(), (csr(one_hot), Y), epochs=1)
    with pytest.raises(CheckpointError, match="training data was"):
        run_fit(checkpoint_path, *make_training_objects(), (csr(one_hot[:, ::-1]), Y))


def test_dataset_fingerprint_includes_array_attributes(disable_compile, checkpoint_path):
    dataset = NoisyDataset()
    dataset.labels = Y
    run_fit(checkpoint_path, *make_training_objects(), dataset, epochs=1)
    dataset.labels = -Y
    with pytest.raises(CheckpointError, match="training data was"):
        run_fit(checkpoint_path, *make_training_objects(), dataset)


@pytest.mark.backends("numpy")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda checkpoint_path: checkpoint_path.write_text("my notes"), "not a fit checkpoint"),
        (lambda checkpoint_path: checkpoint_path.touch(), "not a fit checkpoint"),
        (
            lambda checkpoint_path: anygrad.save(nn.Linear(1, 1).state_dict(), checkpoint_path),
            "not a fit checkpoint",
        ),
        (
            lambda checkpoint_path: anygrad.save(
                {"kind": "anygrad.fit", "version": 3}, checkpoint_path
            ),
            "version 3",
        ),
        (
            lambda checkpoint_path: anygrad.save(
                {"kind": "anygrad.fit", "version": 2}, checkpoint_path
            ),
            "lacks",
        ),
    ],
    ids=["text", "empty", "weights", "newer", "incomplete"],
)
def test_fit_never_overwrites_an_unrelated_file(tmp_path, write, message):
    write(checkpoint_path := tmp_path / "file")
    content = checkpoint_path.read_bytes()
    with pytest.raises(CheckpointError, match=message):
        run_fit(checkpoint_path, *make_training_objects())
    assert checkpoint_path.read_bytes() == content
