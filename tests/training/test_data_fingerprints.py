"""A checkpoint is rejected if the dataset returns other rows, however it stores them."""

import random

import numpy as np
import pytest

import anygrad
import anygrad.nn.functional as F
from anygrad import fit, nn, optim
from anygrad.serialization import CheckpointError
from anygrad.training.data import dataset_fingerprint, hashing
from anygrad.training.data.preparation import prepare_data
from anygrad.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

X = np.linspace(-1, 1, 12).tolist()


@pytest.fixture(autouse=True)
def disable_compile(monkeypatch):
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")


class FunctionDataset(Dataset):
    def __init__(self, read_row):
        self.read_row = read_row

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return tuple(np.float32([value]) for value in self.read_row(index))


class ListStream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (tuple(np.float32([value]) for value in row) for row in self.rows)


def make_rows(slope):
    return [(x, slope * x) for x in X]


def make_frame_dataset(slope):
    frame = pytest.importorskip("pandas").DataFrame(make_rows(slope))
    return FunctionDataset(lambda index: frame.iloc[index])


def make_augmented_dataset(slope, draw_noise):
    return FunctionDataset(lambda index: (X[index] + draw_noise() / 100, slope * X[index]))


def make_own_generator_dataset(slope):
    generator = np.random.default_rng()
    return FunctionDataset(lambda index: np.array(make_rows(slope)[index]) + generator.random())


DATASETS = {
    "frame": make_frame_dataset,
    "list": lambda slope: FunctionDataset(make_rows(slope).__getitem__),
    "dict": lambda slope: FunctionDataset(dict(enumerate(make_rows(slope))).get),
    "last row": lambda slope: FunctionDataset([*make_rows(1)[:-1], (1, slope)].__getitem__),
    "loader": lambda slope: DataLoader(FunctionDataset(make_rows(slope).__getitem__), 4),
    "stream": lambda slope: ListStream(make_rows(slope)),
    "global generators": lambda slope: make_augmented_dataset(
        slope, lambda: np.random.rand() + random.random() + anygrad.rand(()).item()
    ),
    "own generator": make_own_generator_dataset,
    "system entropy": lambda slope: make_augmented_dataset(slope, random.SystemRandom().random),
}


def run_fit(data, checkpoint, epochs):
    model = nn.Linear(1, 1)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    return fit(model, F.mse_loss, optimizer, data, epochs=epochs, checkpoint=checkpoint)


@pytest.mark.parametrize("make_dataset", DATASETS.values(), ids=DATASETS)
def test_checkpoint_resumes_only_on_the_same_rows(make_dataset, tmp_path):
    path = tmp_path / "run"
    first = run_fit(make_dataset(1), path, epochs=1)
    assert run_fit(make_dataset(1), path, epochs=2)["loss"][:1] == first["loss"]
    with pytest.raises(CheckpointError, match="content of the training data was"):
        run_fit(make_dataset(-5), path, epochs=3)


def test_fingerprint_leaves_every_generator_unchanged(tmp_path):
    def run_seeded(checkpoint):
        for set_seed in (anygrad.manual_seed, np.random.seed, random.seed):
            set_seed(3)
        owned = [np.random.default_rng(1), np.random.RandomState(1), random.Random(1)]
        sources = [*owned, np.random, random]
        dataset = make_augmented_dataset(1, lambda: sum(each.random() for each in sources))
        return run_fit(dataset, checkpoint, epochs=2)

    assert run_seeded(tmp_path / "run") == run_seeded(None)


def test_fingerprint_does_not_consume_an_iterator(tmp_path):
    histories = []
    for checkpoint in (tmp_path / "run", None):
        anygrad.manual_seed(0)
        histories.append(run_fit(ListStream(iter(make_rows(1))), checkpoint, epochs=1))
    assert histories[0] == histories[1]


@pytest.mark.parametrize("uses_tensors", [False, True])
def test_checkpoint_compares_the_results_of_collate_fn(uses_tensors, tmp_path):
    dataset = TensorDataset(np.float32(X)) if uses_tensors else X

    def run_with_slope(slope, epochs):
        def collate_rows(rows):
            inputs = anygrad.tensor([[float(row if dataset is X else row[0])] for row in rows])
            return inputs + anygrad.randn(len(rows), 1), slope * inputs

        model, loader = nn.Linear(1, 1), DataLoader(dataset, 4, collate_fn=collate_rows)
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        return fit(model, F.mse_loss, optimizer, loader, epochs=epochs, checkpoint=tmp_path / "run")

    first = run_with_slope(1, 1)
    with pytest.raises(CheckpointError, match="content of the training data"):
        run_with_slope(-5, 2)
    assert run_with_slope(1, 2)["loss"][:1] == first["loss"]


@pytest.mark.parametrize("container", ["frame", "dict"])
def test_change_to_a_row_outside_the_sample_is_detected(container, monkeypatch):
    pandas = pytest.importorskip("pandas")
    monkeypatch.setattr(dataset_fingerprint, "_MAX_ROW_COUNT", 2)

    def compute_hash(changed_value):
        columns = {"x": np.array([*X[:5], changed_value, *X[6:]])}
        dataset = FunctionDataset(lambda index: (dataset.table["x"][index], 0))
        dataset.table = pandas.DataFrame(columns) if container == "frame" else columns
        return dataset_fingerprint.hash_loader_rows(DataLoader(Subset(dataset, range(len(X)))))

    assert compute_hash(1.0) == compute_hash(1.0) != compute_hash(2.0)


def test_weighted_dataset_keeps_its_version_1_hash():
    dataset = FunctionDataset(make_rows(1).__getitem__)
    options = {"world_size": 1, "batch_size": 4, "sample_weight": np.arange(12.0)}
    source = prepare_data(nn.Linear(1, 1), dataset, "fit", **options).source
    expected = hashing.compute_hash(["_WithWeights", "FunctionDataset", np.arange(12.0)])
    assert hashing.describe_data(source) == f"12 rows with the digest {expected}"
