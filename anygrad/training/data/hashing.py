"""Short hashes of data, to detect a mismatch between runs or ranks."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from anygrad.core import pytree
from anygrad.core.sparse import SparseTensor
from anygrad.core.tensor import Tensor
from anygrad.nn import Module
from anygrad.training.data.indexed_dataset import Rows, WeightedDataset
from anygrad.training.data.loaders import BatchSource
from anygrad.utils.data import ChainDataset, ConcatDataset

_HASH_CHUNK_ROW_COUNT = 1024

# Checkpoint format constants: these strings are stored or hashed, and compared on resume.
_FINGERPRINT_FORMAT = "{size} with the digest {digest}"
_UNKNOWN_SIZE = "a stream"
_HASHED_CLASS_NAMES: dict[type, str] = {WeightedDataset: "_WithWeights"}


def describe_data(source: BatchSource, version_1_model: Module | None = None) -> str:
    """Return the row count and hash of `source`.

    A version 1 checkpoint hashed raw targets in the dtype of `version_1_model`.
    """
    dataset, sampler = source.loader.dataset, source.loader.sampler
    if version_1_model is not None and source.rows is not None:
        dataset = source.rows.to_dataset(version_1_model, upcast_target=False)
    sampler_arrays = (getattr(sampler, name, None) for name in ("indices", "weights"))
    has_length = hasattr(dataset, "__len__") and source.batch_count
    return _FINGERPRINT_FORMAT.format(
        size=f"{len(dataset)} rows" if has_length else _UNKNOWN_SIZE,
        digest=compute_hash([*_iter_dataset_arrays(dataset), *sampler_arrays]),
    )


def describe_rows(rows: Rows) -> str:
    if rows.source is None:
        arrays = [array.values for array in rows.arrays]
    else:
        arrays = list(_iter_dataset_arrays(rows.source))
    digest = compute_hash([*arrays, rows.indices, rows.weights()])
    return _FINGERPRINT_FORMAT.format(size=f"{len(rows)} rows", digest=digest)


def _iter_dataset_arrays(dataset: Any) -> Iterator[Any]:
    """Yield the in-memory arrays of `dataset`. Its examples may be random or slow to read."""
    if isinstance(dataset, list):
        yield from pytree.tree_leaves(dataset)
        return
    yield _HASHED_CLASS_NAMES.get(type(dataset), type(dataset).__name__)
    if isinstance(dataset, ConcatDataset | ChainDataset):
        for child in dataset.datasets:
            yield from _iter_dataset_arrays(child)
    for name, value in getattr(dataset, "__dict__", {}).items():
        if name == "dataset":
            yield from _iter_dataset_arrays(value)
        elif name == "indices" or isinstance(value, Tensor) or type(value) is np.ndarray:
            yield value
        elif name == "tensors":
            yield from value


def compute_hash(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            digest.update(repr(tuple(value.shape)).encode())
            for tensor in _get_storage_tensors(value):
                for start in range(0, len(tensor), _HASH_CHUNK_ROW_COUNT):
                    rows = tensor[start : start + _HASH_CHUNK_ROW_COUNT]
                    digest.update(rows.numpy(force=True).tobytes())
        elif (array := np.asarray(value)).dtype != object:
            digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def _get_storage_tensors(tensor: Tensor) -> list[Tensor]:
    if isinstance(tensor, SparseTensor):
        return [tensor.crow_indices()[None], tensor.col_indices()[None], tensor.values()[None]]
    return [tensor if tensor.ndim > 1 else tensor[None]]
