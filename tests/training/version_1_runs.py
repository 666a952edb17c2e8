"""The runs whose checkpoints are in `version_1_checkpoints`.

Commit 3b5256e wrote those files, by running this script with that checkout on PYTHONPATH.
"""

from pathlib import Path

import numpy as np

import anygrad
import anygrad.nn.functional as F
from anygrad import nn, optim
from anygrad.utils.data import DataLoader, Dataset

CHECKPOINT_DIRECTORY = Path(__file__).with_name("version_1_checkpoints")
SAVED_EPOCH_COUNT = 2

X = (np.arange(48.0).reshape(16, 3) * 7 % 11 - 5) / 4
Y = X @ [[1.0], [-0.3], [0.7]]
LABELS = (Y[:, 0] > 0).astype(np.int64)


class ListDataset(Dataset):
    def __init__(self):
        self.rows = list(zip(X.astype(np.float32), Y.astype(np.float32), strict=True))

    def __getitem__(self, index):
        return self.rows[index]

    def __len__(self):
        return len(self.rows)


# The version 1 checkpoints store this function's name.
def largest_error(output, target):
    return (output - target).abs().max()


def make_frame():
    import pandas as pd

    return pd.DataFrame(X, columns=list("abc")).assign(y=Y[:, 0])


RUN_OPTIONS = {
    "arrays": lambda optimizer: {},
    "dataset": lambda optimizer: {"data": ListDataset(), "validation_split": 0.25},
    "loader": lambda optimizer: {"data": DataLoader(ListDataset(), 4, shuffle=True)},
    "frame": lambda optimizer: {"data": make_frame(), "target": "y", "validation_split": 0.25},
    "metrics": lambda optimizer: {
        "data": (X, LABELS[:, None] * 1.0),
        "loss_fn": nn.BCEWithLogitsLoss(),
        "metrics": ["accuracy", F.l1_loss, largest_error],
    },
    "weights": lambda optimizer: {"sample_weight": np.arange(16) % 3},
    "scheduler": lambda optimizer: {
        "scheduler": optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=16)
    },
    "plateau": lambda optimizer: {
        "scheduler": optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
    },
    "early_stopping": lambda optimizer: {"validation_data": (X, -Y), "patience": 2},
    "ema": lambda optimizer: {"ema": 0.7, "validation_split": 0.25},
    "bfloat16": lambda optimizer: {"ema": 0.7, "validation_split": 0.25},
}


def run_fit(name, checkpoint, epochs, seed=0):
    anygrad.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2), nn.Linear(2, 1))
    if name == "bfloat16":
        model.bfloat16()
    optimizer = optim.Adam(model.parameters(), lr=0.02)
    options = {"data": (X, Y), "loss_fn": F.mse_loss, "batch_size": 4}
    options |= RUN_OPTIONS[name](optimizer)
    history = anygrad.fit(
        model, optimizer=optimizer, epochs=epochs, checkpoint=checkpoint, **options
    )
    return model, history


if __name__ == "__main__":
    for run_name in RUN_OPTIONS:
        run_fit(run_name, CHECKPOINT_DIRECTORY / f"{run_name}.bin", SAVED_EPOCH_COUNT)
