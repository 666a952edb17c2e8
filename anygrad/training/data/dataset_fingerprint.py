"""Hashes the rows that a dataset returns, to detect a mismatch between runs or ranks."""

from __future__ import annotations

import hashlib
import queue
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import islice
from typing import Any

import numpy as np

from anygrad.core import pytree
from anygrad.core.tensor import Tensor
from anygrad.training.data import dataframes
from anygrad.training.data.hashing import compute_hash
from anygrad.training.references import find_referenced
from anygrad.training.rng_state import use_fixed_seeds
from anygrad.utils.data import DataLoader, Dataset, IterableDataset, default_collate
from anygrad.utils.data.gather import can_gather_batches

_MAX_ROW_COUNT = 8192
_MAX_SAMPLE_BYTES = 2**26
_REREAD_ROW_COUNT = 128

# Checkpoint format constants: these strings are stored, and compared on resume.
_TENSOR_DATASET_FINGERPRINT = "that of its tensors"
_UNKNOWN_FINGERPRINT = "unknown"
_FINGERPRINT_FORMAT = "rows with the hash {}"


def hash_loader_rows(loader: DataLoader[Any], read_iterable: bool = True) -> str:
    """Hash evenly spaced rows of `loader.dataset`, or an iterable's first rows, with fixed seeds.

    An item that differs between two reads depends on an RNG that cannot be seeded, and is excluded.
    An `IterableDataset` is read only if `read_iterable` is true.
    """
    dataset = loader.dataset
    if can_gather_batches(dataset) and loader.collate_fn is default_collate:
        return _TENSOR_DATASET_FINGERPRINT  # `describe_data` hashes the full tensors.
    if isinstance(dataset, IterableDataset):
        # Reading from an iterator or a queue would consume rows of the first epoch.
        if not read_iterable or find_referenced([dataset], (Iterator, queue.Queue)):
            return _UNKNOWN_FINGERPRINT
        indices = None
    elif hasattr(dataset, "__len__"):
        indices = _choose_indices(loader)
    else:
        indices = list(range(_REREAD_ROW_COUNT))
    rows = _hash_rows(loader, indices, _MAX_ROW_COUNT if indices else _REREAD_ROW_COUNT)
    random_indices = {
        item_index
        for first, second in zip(rows, _hash_rows(loader, indices, _REREAD_ROW_COUNT), strict=False)
        for item_index in first
        if first[item_index] != second.get(item_index)
    }
    hashes = [
        row[item_index] for row in rows for item_index in row if item_index not in random_indices
    ]
    if indices and hasattr(dataset, "__len__") and len(indices) < len(dataset):
        hashes.append(compute_hash(_iter_row_arrays(dataset)))
    return _FINGERPRINT_FORMAT.format(hashlib.sha256("".join(hashes).encode()).hexdigest()[:16])


def _iter_row_arrays(dataset: Any) -> Iterator[Any]:
    """Yield each DataFrame column and per-row array of `dataset`, to cover the unsampled rows."""
    for name, value in getattr(dataset, "__dict__", {}).items():
        is_small_container = isinstance(value, dict | list | tuple) and len(value) < len(dataset)
        for leaf in pytree.tree_leaves(value) if is_small_container else [value]:
            is_array = isinstance(leaf, Tensor) or type(leaf) is np.ndarray  # Not a memory map.
            if isinstance(leaf, Dataset):
                if name in ("dataset", "datasets") and hasattr(leaf, "__len__"):
                    yield from _iter_row_arrays(leaf)
            elif dataframes.is_dataframe(leaf):
                yield from (column for _, column in leaf.items())
            elif dataframes.is_pandas(leaf) or (is_array and leaf.shape[:1] == (len(dataset),)):
                yield leaf


def _choose_indices(loader: DataLoader[Any]) -> list[int]:
    dataset: Any = loader.dataset
    with use_fixed_seeds(dataset, loader.collate_fn):
        row_bytes = sum(map(_count_bytes, _list_values(_list_items(loader, _read_row(dataset, 0)))))
    count = max(2, min(_MAX_ROW_COUNT, _MAX_SAMPLE_BYTES // max(1, row_bytes)))
    return np.linspace(0, len(dataset) - 1, min(count, len(dataset))).round().astype(int).tolist()


def _hash_rows(
    loader: DataLoader[Any], indices: list[int] | None, count: int
) -> list[dict[int, str]]:
    """Return a hash for each item of each of the first `count` rows."""
    dataset: Any = loader.dataset
    with use_fixed_seeds(dataset, loader.collate_fn):
        rows = dataset if indices is None else (_read_row(dataset, index) for index in indices)
        return [
            {
                item_index: compute_hash(_list_values(value))
                for item_index, value in enumerate(_list_items(loader, row))
            }
            for row in islice(rows, count)
        ]


def _list_items(loader: DataLoader[Any], row: Any) -> list[Any]:
    """Return the items of `row`, and then those that a custom `collate_fn` makes from it."""
    samples = [row]
    if loader.collate_fn is not default_collate:
        with suppress(Exception):  # It may reject a batch of one row.
            samples.append(loader.collate_fn(row if loader.batch_sampler is None else [row]))
    return [item for x in samples for item in (x if isinstance(x, list | tuple) else [x])]


def _read_row(dataset: Any, index: int) -> Any:
    try:
        return dataset[index]
    except Exception:  # The sampler may never use this key. If it does, `fit` raises.
        return ()


def _list_values(item: Any) -> list[Any]:
    values: list[Any] = []
    for leaf in pytree.tree_leaves(item):
        if is_dataclass(leaf):
            values += _list_values(getattr(leaf, "__dict__", {}))
        elif dataframes.is_pandas(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype == object):
            values += _list_values(np.asarray(leaf).tolist())
        else:
            values.append(leaf)
    return values


def _count_bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    return np.asarray(value).nbytes
