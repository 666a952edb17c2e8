from collections import namedtuple

import numpy as np
import pytest

import anygrad
from anygrad import Tensor
from anygrad.utils.data import DataLoader, Subset, TensorDataset, default_collate, random_split


def make_dataset(row_count=10):
    return TensorDataset(np.arange(row_count * 2.0).reshape(row_count, 2), np.arange(row_count))


def collect_labels(loader):
    return [y.tolist() for _, y in loader]


def make_generator(seed=1):
    return anygrad.Generator().manual_seed(seed)


def test_batches_are_ordered_and_on_the_dataset_device():
    loader = DataLoader(make_dataset(5), 2, num_workers=2, pin_memory=True)
    assert (len(loader), collect_labels(loader)) == (3, [[0, 1], [2, 3], [4]])
    x, y = next(iter(loader))
    assert (x.tolist(), x.dtype, y.dtype) == ([[0, 1], [2, 3]], anygrad.float32, anygrad.int64)
    assert x.device == y.device == anygrad.ones(1).device
    loader = DataLoader(make_dataset(5), 2, drop_last=True)
    assert (len(loader), collect_labels(loader)) == (2, [[0, 1], [2, 3]])


def test_shuffle_gives_a_new_seeded_permutation_per_epoch():
    loader = DataLoader(make_dataset(), 10, shuffle=True)
    first, second = collect_labels(loader), collect_labels(loader)
    assert first != second and sorted(*first) == sorted(*second) == list(range(10))
    anygrad.manual_seed(0)
    assert (
        collect_labels(DataLoader(make_dataset(), 10, shuffle=True, generator=make_generator()))
        != first
    )
    assert collect_labels(loader) == first


def test_gather_fast_path_matches_default_collate():
    dataset = Subset(Subset(make_dataset(), anygrad.tensor([9, 3, -3, 1, 0, 3])), range(1, 6))
    gathered, collated = (
        [[x.tolist() for x in batch] for batch in loader]
        for loader in (
            DataLoader(dataset, 2, True, collate_fn=collate, generator=make_generator())
            for collate in (None, lambda examples: default_collate(examples))
        )
    )
    assert gathered == collated
    assert sorted(label for _, y in gathered for label in y) == [0, 1, 3, 3, 7]


def test_tensor_dataset_does_not_alias_batches_or_source_arrays():
    raw = np.ones((2, 1), np.float32)
    dataset = TensorDataset(raw)
    raw[:] = 5
    next(iter(DataLoader(dataset, 2)))[0].zero_()
    assert dataset.tensors[0].tolist() == [[1], [1]]


def test_tensor_dataset_casts_float_arrays_to_the_tensor_dtype():
    dataset = TensorDataset(anygrad.ones(2, dtype=anygrad.float64), np.float32([1, 2]))
    assert [x.dtype for x in dataset[0]] == [anygrad.float64] * 2


def test_loader_calls_an_overridden_getitem():
    class DoubledDataset(TensorDataset):
        def __getitem__(self, index):
            return [x * 2 for x in super().__getitem__(index)]

    assert collect_labels(
        DataLoader(Subset(DoubledDataset(*make_dataset().tensors), [4, 1]), 2)
    ) == [[8, 2]]


def test_subset_accepts_mapping_keys_as_indices():
    dataset = {"a": (0, 1), 70: (0, 2), "c": (0, 3)}
    assert collect_labels(DataLoader(Subset(dataset, ["c", 70]), 2)) == [[3, 2]]


def test_default_collate_preserves_nested_structure():
    Pair = namedtuple("Pair", "tensor number")
    examples = [{"pair": Pair(Tensor([i]), i), "raw": np.float32([i]), "text": "a"} for i in (1, 2)]
    (batch,) = DataLoader(examples, 2)
    assert (batch["pair"].tensor.tolist(), batch["pair"].number.tolist()) == ([[1], [2]], [1, 2])
    assert (batch["raw"].dtype, batch["text"]) == (anygrad.float32, ["a", "a"])


@pytest.mark.parametrize("library", ["anygrad", "torch"])
@pytest.mark.parametrize(
    ("lengths", "sizes"),
    [([7, 4], [7, 4]), ([0.8, 0.2], [9, 2]), ([0.3, 0.3, 0.4], [4, 3, 4]), ([1.0], [11])],
)
def test_random_split_partitions_with_pytorch_sizes(library, lengths, sizes):
    subsets = pytest.importorskip(library).utils.data.random_split(range(11), lengths)
    assert [len(subset) for subset in subsets] == sizes
    assert sorted(row for subset in subsets for row in subset) == list(range(11))


def test_random_split_is_determined_by_generator():
    a, b, c = (
        random_split(make_dataset(), [5, 5], make_generator(seed))[0].indices for seed in (1, 1, 2)
    )
    assert a == b != c


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TensorDataset(np.ones(3), np.ones(2)), ValueError, r"\(3,\), \(2,\)"),
        (lambda: TensorDataset(), ValueError, "rows"),
        (lambda: DataLoader(make_dataset(0)), ValueError, "empty"),
        (lambda: DataLoader(make_dataset(), 0), ValueError, "batch_size"),
        (lambda: DataLoader(make_dataset(), 2.0), ValueError, "batch_size"),
        (
            lambda: collect_labels(DataLoader(Subset(make_dataset(), [0, 10]))),
            IndexError,
            "index 10",
        ),
        (lambda: Subset(make_dataset(), np.arange(10) > 4), TypeError, "mask"),
        (lambda: random_split(make_dataset(), [5, 4]), ValueError, "dataset length 10"),
        (lambda: random_split(make_dataset(), [11, -1]), ValueError, "dataset length 10"),
        (lambda: random_split(make_dataset(), [2.5, 8.5]), ValueError, "dataset length 10"),
    ],
)
def test_invalid_dataset_arguments_raise_descriptive_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
