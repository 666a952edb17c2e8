import inspect

import numpy as np
import pytest

import anygrad
from anygrad import nn
from anygrad.utils import data
from anygrad.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)


class StreamDataset(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        yield from self.examples


def collect_batches(loader):
    return [batch.tolist() for batch in loader]


def test_dataloader_signature_matches_pytorch():
    actual, expected = (
        [(p.name, p.kind, p.default) for p in inspect.signature(x.DataLoader).parameters.values()]
        for x in (data, pytest.importorskip("torch").utils.data)
    )
    assert actual == expected


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": [4, -1, 0], "batch_size": 2},
        {"sampler": RandomSampler(range(5), num_samples=12), "batch_size": 5, "drop_last": True},
        {"sampler": RandomSampler(range(5), True, 7), "batch_size": 3},
        {"sampler": SubsetRandomSampler(np.array([1, 3, 4])), "batch_size": 2},
        {"sampler": WeightedRandomSampler([1, 2, 3, 0, 1], 9), "batch_size": 4},
        {"batch_sampler": [[0], [3, 1, 1]]},
        {"batch_sampler": BatchSampler(range(5), 2, True)},
    ],
)
def test_gather_fast_path_supports_every_sampler(options):
    tensors = Subset(TensorDataset(np.arange(0, 100, 10)), [9, 7, 5, 3, 1])
    gathered = [x.tolist() for (x,) in DataLoader(tensors, **options)]
    anygrad.manual_seed(0)
    loader = DataLoader([90, 70, 50, 30, 10], **options)
    assert gathered == collect_batches(loader) and len(loader) == len(gathered) > 0


def test_tensor_dataset_batches_bypass_getitem(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda *args: pytest.fail("read a row"))
    for options in ({"shuffle": True, "num_workers": 2}, {"sampler": [2, 1, 0]}):
        assert len(list(DataLoader(TensorDataset(np.arange(3)), 2, **options))) == 2


def test_random_sampler_without_replacement_yields_full_permutations():
    indices = list(RandomSampler(range(5), num_samples=12))
    assert sorted(indices[:5]) == sorted(indices[5:10]) == [0, 1, 2, 3, 4] and len(indices) == 12
    assert sorted(SubsetRandomSampler(anygrad.tensor([7, 2, 5]))) == [2, 5, 7]


@pytest.mark.backends("numpy")
def test_weighted_sampler_frequencies_match_weights():
    weights, probabilities = [0, 2, 0, 6, 0], pytest.approx([0, 0.25, 0, 0.75], abs=0.05)
    assert np.bincount(list(WeightedRandomSampler(weights, 4000))) / 4000 == probabilities
    pairs = [list(WeightedRandomSampler(weights, 2, replacement=False)) for _ in range(1000)]
    assert all(sorted(pair) == [1, 3] for pair in pairs)
    assert np.bincount([pair[0] for pair in pairs]) / 1000 == probabilities


def test_adding_datasets_concatenates_them():
    concatenated = ConcatDataset([[0, 1], [], [2]]) + Subset(range(9), [3, 4])
    assert (len(concatenated), concatenated[-1], list(concatenated)) == (5, 4, [0, 1, 2, 3, 4])
    assert list(StreamDataset([0, 1]) + StreamDataset([2])) == [0, 1, 2]


@pytest.mark.parametrize("num_workers", [0, 3])
def test_iterable_dataset_is_read_once_in_order(num_workers):
    def read_batches(*args, **options):
        return collect_batches(
            DataLoader(StreamDataset(np.arange(5)), *args, num_workers=num_workers, **options)
        )

    assert read_batches(2) == [[0, 1], [2, 3], [4]]
    assert read_batches(2, drop_last=True) == [[0, 1], [2, 3]]
    assert read_batches(None) == [0, 1, 2, 3, 4]
    assert read_batches(9, drop_last=True) == []


def test_loader_calls_collate_fn_and_getitems():
    class BatchedDataset:
        def __getitem__(self, index):
            return np.array(index)

        def __getitems__(self, indices):
            return [-index for index in indices]

    assert list(DataLoader(BatchedDataset(), 2, sampler=[1, 2, 3], collate_fn=sum)) == [-3, -3]
    assert collect_batches(DataLoader(BatchedDataset(), None, sampler=[[1, 2], [3]])) == [
        [1, 2],
        [3],
    ]


def test_fit_accepts_an_iterable_dataset_and_rejects_an_exhausted_one(capsys):
    examples = [(np.float32([x]), np.float32([2 * x])) for x in (1, -1, 2)]
    model = nn.Linear(1, 1)
    arguments = model, nn.MSELoss(), anygrad.optim.SGD(model.parameters(), lr=0.2)
    history = anygrad.fit(*arguments, StreamDataset(examples), epochs=20, progress=True)
    assert history["loss"][-1] < 1e-4 and "step 20" in capsys.readouterr().err
    with pytest.raises(ValueError, match="no batch"):
        anygrad.fit(*arguments, StreamDataset(iter(examples)), epochs=2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: DataLoader([1], shuffle=True, sampler=[0]), ValueError, "remove shuffle"),
        (
            lambda: DataLoader([1], 2, batch_sampler=[[0]]),
            ValueError,
            "mutually exclusive with batch_size",
        ),
        (lambda: DataLoader([1], None, drop_last=True), ValueError, "drop_last"),
        (
            lambda: DataLoader(StreamDataset([1]), shuffle=True),
            ValueError,
            "does not support shuffle",
        ),
        (lambda: DataLoader(iter([1])), TypeError, "IterableDataset"),
        (lambda: DataLoader([1], num_workers=-1), ValueError, "num_workers"),
        (lambda: DataLoader([1], prefetch_factor=0), ValueError, "prefetch_factor"),
        (lambda: DataLoader([1], timeout=5), ValueError, "timeout"),
        (lambda: setattr(DataLoader([1]), "batch_size", 2), ValueError, "batch_size is read-only"),
        (lambda: len(DataLoader(StreamDataset([1]))), TypeError, "StreamDataset"),
        (lambda: list(DataLoader([np.ones(1), np.ones(2)], 2)), ValueError, "collate_fn"),
        (lambda: list(DataLoader([[1], [1, 2]], 2)), ValueError, "collate_fn"),
        (lambda: list(DataLoader([None])), TypeError, "NoneType"),
        (lambda: list(DataLoader(TensorDataset([1]), sampler=[1])), IndexError, "index 1"),
        (lambda: list(DataLoader(TensorDataset([1]), sampler=[0.5])), IndexError, "integer"),
        (lambda: ConcatDataset([[1]])[1], IndexError, "index 1"),
        (lambda: ConcatDataset([StreamDataset([1])]), TypeError, "ChainDataset"),
        (lambda: WeightedRandomSampler([1, -1], 1), ValueError, "0 or more"),
        (lambda: WeightedRandomSampler([1, 0], 2, False), ValueError, "1 weights are above 0"),
    ],
)
def test_invalid_loader_arguments_raise_descriptive_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
