import random
import threading

import numpy as np
import pytest

import anygrad
from anygrad import nn
from anygrad.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

RANDOM_FUNCTIONS = {
    "anygrad": lambda: anygrad.rand(()).item(),
    "numpy": np.random.rand,
    "python": random.random,
}


class RecordingDataset(Dataset):
    def __init__(self, make_example=lambda index: index):
        self.make_example, self.read_indices = make_example, []

    def __getitem__(self, index):
        self.read_indices.append(index)
        return self.make_example(index)

    def __len__(self):
        return 12


def seed_all(seed):
    for set_seed in (anygrad.manual_seed, np.random.seed, random.seed):
        set_seed(seed)


def get_loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("anygrad-loader")]


@pytest.fixture(autouse=True)
def assert_no_thread_leak():
    yield
    assert not get_loader_threads()


def test_worker_prefetches_prefetch_factor_batches():
    has_read = threading.Event()
    dataset = RecordingDataset(lambda index: index == 4 and bool(has_read.set()))
    batches = iter(DataLoader(dataset, num_workers=2, prefetch_factor=3))
    next(batches), next(batches)
    assert has_read.wait(30) and dataset.read_indices == [0, 1, 2, 3, 4]


def test_early_break_reads_deterministically_and_joins_the_thread():
    dataset = RecordingDataset()
    for batch in DataLoader(dataset, num_workers=4):
        if batch.item() == 2:
            break
    assert not get_loader_threads() and dataset.read_indices == [0, 1, 2, 3, 4]


def test_worker_exception_propagates_in_batch_order():
    actual = []
    with pytest.raises(ZeroDivisionError):
        for batch in DataLoader(RecordingDataset(lambda index: 6 // (3 - index)), num_workers=2):
            actual.append(batch.item())
    assert actual == [2, 3, 6]


def test_exception_in_fit_joins_the_worker_thread():
    model = nn.Linear(1, 1)
    dataset = RecordingDataset(lambda index: (np.ones(1 + index // 3, np.float32), np.float32([0])))
    loader, optimizer = DataLoader(dataset, num_workers=1), anygrad.optim.SGD(model.parameters())
    with pytest.raises(ValueError) as exc_info:
        anygrad.fit(model, nn.MSELoss(), optimizer, loader)
    assert exc_info.traceback and not get_loader_threads()


@pytest.mark.parametrize("rng_name", [None, *RANDOM_FUNCTIONS])
def test_num_workers_does_not_change_random_sequences(rng_name):
    def collect_batches(num_workers):
        seed_all(1)
        loader = DataLoader(
            RecordingDataset(lambda i: i + (RANDOM_FUNCTIONS[rng_name]() if rng_name else 0)),
            2,
            True,
            num_workers=num_workers,
        )
        return [
            (x.tolist(), [f() for f in RANDOM_FUNCTIONS.values()]) for _ in range(2) for x in loader
        ]

    assert collect_batches(3) == collect_batches(0)


@pytest.mark.parametrize("rng_name", RANDOM_FUNCTIONS)
def test_rng_use_in_later_batches_is_independent_of_thread_timing(rng_name):
    def collect_samples(dataset_samples_first):
        seed_all(1)
        dataset_sampled, loop_sampled = threading.Event(), threading.Event()

        def make_example(index):
            if index != 2:
                return 0.0
            if not dataset_samples_first and get_loader_threads():
                assert loop_sampled.wait(30)
            value = RANDOM_FUNCTIONS[rng_name]()
            dataset_sampled.set()
            return value

        actual = []
        for index, batch in enumerate(DataLoader(RecordingDataset(make_example), num_workers=1)):
            if index == 1 and dataset_samples_first and get_loader_threads():
                assert dataset_sampled.wait(30)
            actual += [batch.item(), RANDOM_FUNCTIONS[rng_name]()]
            if index == 1:
                loop_sampled.set()
        return actual

    assert collect_samples(True) == collect_samples(False)


def test_worker_rng_is_reseeded_per_epoch():
    loader = DataLoader(
        RecordingDataset(lambda i: RANDOM_FUNCTIONS["anygrad"]() if i else 0.0), num_workers=1
    )
    assert len({x.item() for _ in range(2) for x in loader}) == 23


def test_worker_inherits_backend_and_grad_mode():
    w = anygrad.ones(1, requires_grad=True)
    with anygrad.use_backend("numpy"), anygrad.no_grad():
        batches = list(DataLoader(RecordingDataset(lambda i: (w * 2, i)), 4, num_workers=1))
    assert [(x.requires_grad, str(i.device)) for x, i in batches] == [(False, "cpu")] * 3


def test_worker_sharded_iterable_dataset_yields_all_examples():
    class ShardedDataset(IterableDataset):
        def __iter__(self):
            for index in range(6):
                if index % get_worker_info().num_workers == get_worker_info().id:
                    yield index

    assert [x.item() for x in DataLoader(ShardedDataset(), num_workers=3)] == list(range(6))
    assert get_worker_info() is None


@pytest.mark.parametrize("is_persistent", [False, True])
def test_worker_init_fn_seeds_the_dataset_and_not_the_caller(is_persistent):
    calls = []

    def seed_worker(worker_id):
        calls.append(worker_id)
        np.random.seed(anygrad.initial_seed() % 2**32)

    def run_two_epochs(numpy_seed):
        anygrad.manual_seed(0)
        np.random.seed(numpy_seed)
        loader = DataLoader(
            RecordingDataset(lambda index: np.random.rand()),
            4,
            num_workers=2,
            worker_init_fn=seed_worker,
            persistent_workers=is_persistent,
        )
        samples = [x for _ in range(2) for batch in loader for x in batch.tolist()]
        assert np.random.rand() == np.random.RandomState(numpy_seed).rand()
        return samples

    samples = run_two_epochs(1)
    assert calls == [0] * (1 if is_persistent else 2)
    assert len(set(samples)) == 24 and samples == run_two_epochs(2)
