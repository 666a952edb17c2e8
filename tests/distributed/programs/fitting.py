"""Distributed `fit`, compared with single-process `fit`."""

import io
import os
import signal
import tempfile
import warnings
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
from check_runner import assert_raises, run_checks

import anygrad
from anygrad import distributed as dist, nn, optim
from anygrad.compiler import CompileWarning
from anygrad.distributed import DistError
from anygrad.distributed.communicator import GroupCommunicator
from anygrad.nn import functional as F
from anygrad.nn.parallel import DistributedDataParallel as DDP
from anygrad.serialization import CheckpointError
from anygrad.training import NonFiniteLossError
from anygrad.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

# In batches of 8, the last has one row, and three ranks get unequal shards of the others.
random = np.random.default_rng(0)
X = random.normal(size=(41, 5)).astype(np.float32)
Y, WEIGHTS = random.integers(0, 3, 41), random.integers(0, 4, 41) * 1.5
SOME_IGNORED = np.where(random.random(41) < 0.5, -100, Y)


class Net(nn.Module):
    def __init__(self, *middle):
        self.layers = nn.Sequential(nn.Linear(5, 6), *middle, nn.Tanh(), nn.Linear(6, 3))
        self.idle = nn.Linear(2, 2)

    def forward(self, x):
        return self.layers(x)


class Stream(IterableDataset):
    def __init__(self, rows=range(41)):
        self.rows = rows

    def __iter__(self):
        return ((X[i], Y[i]) for i in self.rows)


class ListDataset:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def run_fit(data=(X, Y), loss=F.cross_entropy, seed=0, make_model=Net, schedule=None, **options):
    anygrad.manual_seed(seed)
    model = make_model()
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    if not isinstance(data, DataLoader):
        options = {"batch_size": 8} | options
    options = {"epochs": 2, "scheduler": schedule and schedule(optimizer)} | options
    return model, anygrad.fit(model, loss, optimizer, data, **options)


def flatten_state(model):
    return np.concatenate([np.ravel(x.tolist()) for x in model.state_dict().values()])


def assert_equal_on_all_ranks(value):
    dist.all_gather_object(actual := [None] * dist.get_world_size(), value)
    assert all(each == value for each in actual), actual


def assert_runs_match(actual, expected):
    np.testing.assert_allclose(flatten_state(actual[0]), flatten_state(expected[0]), atol=1e-5)
    assert list(actual[1]) == list(expected[1]) and actual[1].best_epoch == expected[1].best_epoch
    for name, curve in actual[1].items():
        np.testing.assert_allclose(curve, expected[1][name], rtol=1e-5, err_msg=name)
    assert_equal_on_all_ranks((flatten_state(actual[0]).tolist(), dict(actual[1])))


def run_single_process_fit(*arguments, **options):
    """Run the reference eagerly, to avoid compiling it on each rank."""
    with dist.alone(), patch.dict(os.environ, ANYGRAD_COMPILE="0"):
        return run_fit(*arguments, **options)


def assert_matches_single_process(*arguments, **options):
    distributed_run = run_fit(*arguments, seed=dist.get_rank(), **options)
    assert_runs_match(distributed_run, run_single_process_fit(*arguments, **options))


def make_dataset():
    return TensorDataset(anygrad.tensor(X), anygrad.tensor(Y))


def check_options(rank, world_size):
    cycle = partial(optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=12)
    assert_matches_single_process(
        validation_data=(X[:9], Y[:9]), metrics="accuracy", clip_norm=0.3, ema=0.8, schedule=cycle
    )


def check_weights(rank, world_size):
    weights = {"sample_weight": WEIGHTS, "class_weight": "balanced"}
    assert_matches_single_process(validation_split=0.2, metrics="accuracy", **weights)
    assert_matches_single_process(loss=nn.CrossEntropyLoss(reduction="sum"), **weights)


def check_ignored_labels(rank, world_size):
    loss = nn.CrossEntropyLoss(anygrad.tensor([1.0, 2.0, 0.5]))
    assert_matches_single_process((X, SOME_IGNORED), validation_split=0.3)
    assert_matches_single_process(
        (X, SOME_IGNORED), loss, sample_weight=WEIGHTS, metrics=F.cross_entropy
    )


def check_custom_losses(rank, world_size):
    targets = X[:, 0] > 0
    assert_matches_single_process(
        (X[:35], targets[:35].astype(np.float32)),
        lambda output, y: F.binary_cross_entropy_with_logits(output[:, :1].squeeze(), y),
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        summed = run_fit(loss=lambda output, y: output.square().sum() / 100, epochs=1)
    assert_runs_match(
        summed, run_single_process_fit(loss=lambda output, y: output.square().sum() / 100, epochs=1)
    )
    assert not caught
    with warnings.catch_warnings(record=True, action="always") as caught:
        run_fit(loss=lambda output, y: output.square().sum().sqrt(), epochs=1)
    assert ["not a mean over rows" in str(each.message) for each in caught] == [True] * (not rank)


def check_epoch_metrics(rank, world_size):
    functions = {
        "median": lambda output, y: output[:, 0].median(),
        "differences": lambda output, y: (output[1:] - output[:-1]).abs().mean(),
    }
    metrics = {"f1": "f1", "auc": "auc", "root": lambda output, y: output.square().mean().sqrt()}
    assert_matches_single_process(validation_data=(X[:30], Y[:30]), metrics=metrics | functions)
    # One validation batch, so that only rank 0 gets any.
    assert_matches_single_process(
        validation_data=(X[:7], Y[:7]), metrics=metrics, sample_weight=WEIGHTS
    )


def check_non_finite_weights(rank, world_size):
    inputs, model = X[:40].copy(), Net()
    inputs[-1, 0] = np.inf
    with assert_raises(NonFiniteLossError, "restored them"):
        run_fit(TensorDataset(inputs, Y[:40]), make_model=lambda: model, shuffle=False)
    assert np.isfinite(flatten_state(model)).all()
    assert_equal_on_all_ranks(flatten_state(model).tolist())


def check_layer_used_by_one_rank(rank, world_size):
    class Branching(Net):
        def forward(self, x):
            is_rare = x[:, :1] > 1.5
            return self.layers(x) + (self.idle(x[:, :2])[:, :1] * is_rare if is_rare.any() else 0)

    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        assert_matches_single_process(make_model=Branching)


def check_unwrapped_ddp_module(rank, world_size):
    def make_unwrapped_module():
        wrappers.append(DDP(Net()))
        wrappers[0](anygrad.tensor(X))
        return wrappers[0].module

    wrappers = []
    assert_runs_match(
        run_fit(make_model=make_unwrapped_module, batch_size=7),
        run_single_process_fit(batch_size=7),
    )


def check_sparse_input_and_dataframes(rank, world_size):
    if find_spec("scipy"):
        from scipy.sparse import csr_array

        assert_matches_single_process((csr_array(X * (X > 0)), Y))
    if find_spec("pandas"):
        import pandas as pd

        frame = pd.DataFrame(X, columns=list("abcde")).assign(y=Y)
        wrapped = run_fit(frame, target="y", make_model=lambda: DDP(Net(), bucket_cap_mb=1e-4))
        assert_runs_match(wrapped, run_single_process_fit(frame, target="y"))
        assert wrapped[0].module.feature_names_in_ == list("abcde")
        assert anygrad.predict(wrapped[0], frame).shape == (41, 3)


def check_loaders_and_streams(rank, world_size):
    def make_loader(seed):
        return DataLoader(make_dataset(), 8, True, generator=anygrad.Generator().manual_seed(seed))

    assert_runs_match(run_fit(make_loader(rank)), run_single_process_fit(make_loader(0)))
    assert_matches_single_process(Stream(), validation_data=Stream(range(11)))

    def make_sharded_loader(batch_size):
        return DataLoader(make_dataset(), batch_size, sampler=DistributedSampler(make_dataset()))

    distributed_run = run_fit(
        sharded_loader := make_sharded_loader(4), validation_data=make_sharded_loader(4)
    )
    with dist.alone():  # So that the samplers see one rank.
        single_process_run = run_single_process_fit(
            make_sharded_loader(4 * world_size), validation_data=make_sharded_loader(4 * world_size)
        )
    assert_runs_match(distributed_run, single_process_run)
    assert sharded_loader.sampler.epoch == 1

    if rank == 0:
        actual, expected = (
            anygrad.evaluate(single_process_run[0], F.cross_entropy, d)
            for d in (sharded_loader, (X, Y))
        )
        np.testing.assert_allclose(actual["loss"], expected["loss"], rtol=1e-5)
        with assert_raises(ValueError, "shuffles"):
            anygrad.predict(single_process_run[0], sharded_loader)


def check_rank_mismatches_raise(rank, world_size):
    with assert_raises(DistError, "training data is 41 rows .* on rank 0, but 40 rows"):
        run_fit((X[rank:], Y[rank:]))
    with assert_raises(DistError, "content of the training data"):
        run_fit(ListDataset(list(zip(X * (1 + rank), Y, strict=True))))
    with assert_raises(DistError, "epochs is 1 on rank 0, but 2 on rank 1"):
        run_fit(epochs=1 + rank)
    with assert_raises(DistError, "same model"):
        run_fit(make_model=lambda: Net(*[nn.ReLU()] * rank))
    shows_rank = type("Placed", (nn.Identity,), {"extra_repr": lambda self: f"on {rank}"})
    assert run_fit(make_model=lambda: Net(shows_rank()))[1].epochs == 2
    with assert_raises(DistError, "differs between ranks in batch 1"):
        run_fit(Stream(range(rank, 41, world_size)))
    with assert_raises(DistError, "differs between ranks in length"):
        run_fit(Stream(range(8 if rank else 16)))
    with assert_raises(DistError, "sampler must yield the same indices"):
        run_fit(DataLoader(make_dataset(), 8, sampler=range(rank, 41, world_size)))
    with assert_raises(DistError, "callback that changes"):
        model = Net()
        run_fit(
            make_model=lambda: model, callbacks=[lambda _: model.idle.requires_grad_(False)] * rank
        )
    with dist.alone(), assert_raises(DistError, "works alone"):
        DDP(Net())


def check_compiled_step_runs_one_collective(rank, world_size):
    forwards, calls, check_collective_matches = (
        io.StringIO(),
        [],
        GroupCommunicator.check_collective_matches,
    )

    class PrintingNet(Net):
        def forward(self, x):
            print("ran")
            return self.layers(x)

    GroupCommunicator.check_collective_matches = lambda self, call: (
        calls.append(call) or check_collective_matches(self, call)
    )
    with redirect_stdout(forwards):
        run_fit((X[:40], Y[:40]), make_model=PrintingNet, epochs=4)
    GroupCommunicator.check_collective_matches = check_collective_matches
    assert forwards.getvalue().count("ran") <= 4
    steps = [i for i, call in enumerate(calls) if call.startswith("all-reduce fit gradients")]
    assert len(steps) == 20 and steps[4] - steps[0] == 4


def check_dropout_and_batch_norm(rank, world_size):
    def make_model():
        return Net(nn.BatchNorm1d(6), nn.Dropout())

    model, history = run_fit(
        (X[:35], Y[:35]), make_model=make_model, ema=0.5, validation_data=(X, Y)
    )
    assert_equal_on_all_ranks(
        (flatten_state(model).tolist(), dict(history), anygrad.rand(2).tolist())
    )
    actual = anygrad.evaluate(model, F.cross_entropy, (X, Y))["loss"]
    np.testing.assert_allclose(actual, history["val_loss"][-1], rtol=1e-5)

    class Masked(Net):
        def forward(self, x):
            self.mask.copy_(F.dropout(anygrad.ones(64)))
            return self.layers(x)

    (model := Masked()).register_buffer("mask", anygrad.zeros(64))
    run_fit(make_model=lambda: DDP(model, broadcast_buffers=False))
    dist.all_gather_object(masks := [None] * world_size, tuple(model.mask.tolist()))
    assert len(set(masks)) == world_size


def check_stopping(rank, world_size):
    assert_matches_single_process(validation_split=0.3, patience=1, epochs=30)
    is_last = rank == world_size - 1
    stop = [lambda history: history.epochs == 2] if is_last else []
    assert_runs_match(run_fit(epochs=9, callbacks=stop), run_single_process_fit())

    class FaultyDataset:
        """Applies `fault` to one row on the last rank, in the third epoch."""

        def __init__(self, fault):
            self.fault, self.reads, self.epoch = fault, 0, 1

        def start_next_epoch(self, history):
            self.epoch += 1

        def __len__(self):
            return 36

        def __getitem__(self, i):
            self.reads += self.epoch == 3
            is_due = is_last and self.reads == 8
            return (self.fault(X[i]) if is_due else X[i]), Y[i]

    def send_sigint(x):
        os.kill(os.getpid(), signal.SIGINT)
        return x

    faulty_dataset = FaultyDataset(send_sigint)
    model, history = run_fit(
        faulty_dataset, epochs=9, batch_size=6, callbacks=faulty_dataset.start_next_epoch
    )
    assert history.interrupted and history.epochs == 2
    assert_equal_on_all_ranks(flatten_state(model).tolist())

    model, faulty_dataset = Net(nn.BatchNorm1d(6)), FaultyDataset(lambda x: x * np.nan)
    options = {"epochs": 9, "batch_size": 6, "callbacks": faulty_dataset.start_next_epoch}
    with assert_raises(NonFiniteLossError, "in epoch 3"):
        run_fit(faulty_dataset, make_model=lambda: model, **options)
    assert np.isfinite(flatten_state(model)).all()
    assert_equal_on_all_ranks(flatten_state(model).tolist())


def check_only_rank_zero_saves_and_prints(rank, world_size):
    options = {"validation_split": 0.2, "ema": 0.7, "monitor": "val_loss"}
    with tempfile.TemporaryDirectory() as directory:  # Different on each rank.
        path = Path(directory, "run.safetensors")
        with redirect_stderr(stderr := io.StringIO()):
            run_fit(
                epochs=1, checkpoint=path, progress=True, make_model=lambda: DDP(Net()), **options
            )
        assert path.exists() == bool(stderr.getvalue()) == (rank == 0)
        with assert_raises(CheckpointError, "ema was 0.7"):
            run_fit(checkpoint=path, **options | {"ema": 0.5})
        if rank == 0:
            run_single_process_fit(epochs=2, checkpoint=path, **options)
        resumed = run_fit(epochs=3, checkpoint=path, seed=7 + rank, **options)
        assert_runs_match(resumed, run_single_process_fit(epochs=3, **options))


def check_resuming_with_a_callback_on_one_rank(rank, world_size):
    class Counter:
        count = 0

        def __call__(self, history):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    class Logger(Counter):
        def __call__(self, history):
            self.count += 10

    with tempfile.TemporaryDirectory() as directory:
        for epochs in (1, 2):
            callbacks = [Logger(), Counter()] if rank == 0 else [Counter()]
            run_fit(epochs=epochs, callbacks=callbacks, checkpoint=Path(directory, "run"))
    assert callbacks[-1].count == 2


run_checks(globals())
