"""Checks that distributed sweeps match the same sweeps in a single process."""

import os
import signal
import warnings

import numpy as np
from check_runner import assert_raises, run_checks

import anygrad
from anygrad import distributed as dist, nn, optim
from anygrad.nn import functional as F
from anygrad.tuning import TrialWarning, bias_variance, learning_curve, sweep

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
DATA, GRID = (X, X[:, :1] * 2), {"lr": [0.01, 0.03, 0.1, 0.2]}


def build_model(lr=0.1):
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    return model, optim.SGD(model.parameters(), lr)


def assert_matches_single_process(run_search):
    anygrad.manual_seed(dist.get_rank())
    actual = run_search()
    anygrad.manual_seed(0)
    with dist.alone():
        expected = run_search()
    np.testing.assert_equal(actual.table, expected.table)
    return actual, expected


def check_sweep_matches_single_process(rank, world_size):
    epochs = []
    actual, expected = assert_matches_single_process(
        lambda: sweep(build_model, F.mse_loss, DATA, GRID, callbacks=epochs.append)
    )
    assert len(epochs) == (len(range(rank, 4, world_size)) + 1) + (4 + 1)
    assert actual.model[0].weight.tolist() == expected.model[0].weight.tolist()


def check_learning_curve_and_bias_variance_match_single_process(rank, world_size):
    assert_matches_single_process(
        lambda: learning_curve(build_model, F.mse_loss, DATA, sizes=[10, 20])
    )
    assert_matches_single_process(lambda: bias_variance(build_model, F.mse_loss, DATA, resamples=4))


def check_trial_failure_reaches_all_ranks(rank, world_size):
    with warnings.catch_warnings(action="ignore", category=TrialWarning):
        result, _ = assert_matches_single_process(
            lambda: sweep(build_model, F.mse_loss, DATA, {"lr": [0.1, -1]})
        )
    assert result.table[1]["failure"].startswith("ValueError")
    with assert_raises(RuntimeError if rank else ValueError, "lr"):
        sweep(build_model, F.mse_loss, DATA, {"lr": [-1, 0.1]})


def check_mismatched_arguments_raise(rank, world_size):
    with assert_raises(dist.DistError, "trial 2 is {'lr': 0}"):
        sweep(build_model, F.mse_loss, DATA, {"lr": [0.1, rank]})
    with assert_raises(dist.DistError, "data is 40 rows"):
        sweep(build_model, F.mse_loss, (X + rank, DATA[1]), GRID)

    class OffsetDataset:
        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            return X[index] + rank, DATA[1][index]

    with assert_raises(dist.DistError, "the content of the data"):
        sweep(build_model, F.mse_loss, OffsetDataset(), GRID)


def check_sigint_on_one_rank_interrupts_all_ranks(rank, world_size):
    callbacks = [lambda history: os.kill(os.getpid(), signal.SIGINT)] if rank == 1 else []
    with warnings.catch_warnings(action="ignore", category=TrialWarning):
        result = sweep(build_model, F.mse_loss, DATA, GRID, callbacks=callbacks)
    assert result.interrupted and list(map(len, result.trials)) == [1, 0, 0, 0]


run_checks(globals())
