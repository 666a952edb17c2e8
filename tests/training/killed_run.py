"""A run with every stateful option. As a script, it kills itself at a given save or row read."""

import os
import random
import signal
import sys
import traceback

import numpy as np

import anygrad
from anygrad import nn, optim
from anygrad.utils.data import DataLoader, Dataset

X = np.random.default_rng(0).normal(size=(20, 3))
Y = X @ [[1.0], [-2.0], [0.5]]


def is_in_loader():
    frames = traceback.walk_stack(None)
    return any(frame.f_code is DataLoader.__iter__.__code__ for frame, _ in frames)


class NoisyDataset(Dataset):
    """Draws from NumPy and from Python. `on_read` is called for each row that a loader reads."""

    def __init__(self, on_read=None):
        self.on_read = on_read

    def __getitem__(self, index):
        if self.on_read and is_in_loader():
            self.on_read()
        return X[index] + np.random.normal(0, 0.1), Y[index] + random.gauss(0, 0.1)

    def __len__(self):
        return len(X)


def make_training_objects(seed=0, width=4, lr=0.05, dropout=0.2):
    for set_seed in (anygrad.manual_seed, np.random.seed, random.seed):
        set_seed(seed)
    layers = nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(dropout), nn.Linear(width, 1)
    model = nn.Sequential(*layers).double()
    optimizer = optim.Adam(model.parameters(), l1=1e-3)
    return model, optimizer, optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=18)


def run_fit(
    path, model, optimizer, scheduler, data=None, loss_fn=nn.functional.mse_loss, **options
):
    """Return the history and the model's state, as one array."""
    defaults = {"epochs": 4, "batch_size": 5, "validation_split": 0.25, "patience": 3, "ema": 0.7}
    options = defaults | {"scheduler": scheduler, "clip_norm": 1, "checkpoint": path} | options
    history = anygrad.fit(model, loss_fn, optimizer, data or NoisyDataset(), **options)
    state = [x.numpy().ravel() for x in model.state_dict().values()]
    return np.concatenate([[history.best_epoch], *history.values(), *state])


def trigger_on_call(call_number, action):
    calls = iter(range(1, sys.maxsize))
    return lambda *args: next(calls) == call_number and action(*args)


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    path, kill_point, call_number = sys.argv[1], sys.argv[2], int(sys.argv[3])

    def truncate_and_kill(file):
        os.ftruncate(file, os.fstat(file).st_size // 2)
        kill_process()

    if kill_point == "save":
        os.fsync = trigger_on_call(call_number, truncate_and_kill)
    run_fit(
        path,
        *make_training_objects(),
        NoisyDataset(trigger_on_call(call_number, kill_process) if kill_point == "row" else None),
    )
