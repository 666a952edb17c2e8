"""Fast path for `TensorDataset` batches: one gather per tensor, on the tensor's device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygrad.core.sparse import SparseTensor
from anygrad.core.tensor import Tensor, wrap_array
from anygrad.ops.indexing import take
from anygrad.utils.data.dataset import Subset, TensorDataset
from anygrad.utils.data.sampler import ArraySampler, BatchSampler, count_batches


def can_gather_batches(dataset: Any) -> bool:
    """Return whether the examples of `dataset` are untransformed rows of a `TensorDataset`."""
    if type(dataset) is Subset:
        return can_gather_batches(dataset.dataset)
    has_default_getitem = getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__
    return has_default_getitem and not hasattr(dataset, "__getitems__")


def gather_batches(dataset: Any, batch_sampler: Any) -> Iterator[list[Tensor]]:
    source, source_indices = dataset, np.arange(len(dataset))
    while type(source) is Subset:
        source_indices = _normalize_indices(source.indices, len(source.dataset))[source_indices]
        source = source.dataset
    backends = {x.backend for x in source.tensors if not x.is_sparse}

    def gather_slices(sample_indices: Any, batch_slices: Iterable[slice]) -> Iterator[list[Tensor]]:
        rows = source_indices[_normalize_indices(sample_indices, len(source_indices))]
        device_rows = {backend: backend.from_host(rows) for backend in backends}
        for batch_slice in batch_slices:
            batch_indices = {
                backend: wrap_array(indices[batch_slice], backend)
                for backend, indices in device_rows.items()
            }
            yield [
                x._select_rows(rows[batch_slice])
                if type(x) is SparseTensor
                else take(x, batch_indices[x.backend], axis=0)
                for x in source.tensors
            ]

    if _has_array_sampler(batch_sampler):
        sample_indices, batch_size = (
            batch_sampler.sampler.generate_indices(),
            batch_sampler.batch_size,
        )
        batch_count = count_batches(len(sample_indices), batch_size, batch_sampler.drop_last)
        batch_slices = (
            slice(i * batch_size, min((i + 1) * batch_size, len(sample_indices)))
            for i in range(batch_count)
        )
        yield from gather_slices(sample_indices, batch_slices)
    else:
        for sample_indices in batch_sampler:
            yield from gather_slices(sample_indices, [slice(None)])


def _has_array_sampler(batch_sampler: Any) -> bool:
    return (
        type(batch_sampler) is BatchSampler
        and getattr(type(batch_sampler.sampler), "__iter__", None) is ArraySampler.__iter__
    )


def _normalize_indices(indices: Any, size: int) -> NDArray[np.int64]:
    """Bounds-check `indices` against `size`, and convert negative ones to non-negative."""
    rows = np.asarray(indices)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise IndexError(
            f"each index into a TensorDataset must be one integer, got {rows.dtype} of shape "
            f"{rows.shape}; pass a sampler of index lists as batch_sampler"
        )
    out_of_range = rows[(rows < -size) | (rows >= size)]
    if out_of_range.size:
        raise IndexError(f"index {out_of_range[0]} is out of range for a dataset of length {size}")
    rows = rows.astype(np.int64)
    return np.where(rows < 0, rows + size, rows)
