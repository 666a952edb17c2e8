"""Shards batches across ranks. The global batches equal those of a single process."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

from anygrad.core import pytree
from anygrad.core.tensor import Tensor
from anygrad.distributed import DistError
from anygrad.distributed.coordinator import GroupCoordinator
from anygrad.training.data.hashing import compute_hash
from anygrad.training.data.indexed_dataset import make_example_format_error
from anygrad.training.data.samplers import replace_loader_options
from anygrad.training.rng_state import RngState
from anygrad.utils.data import DataLoader

_MIN_ROWS_PER_SHARD = 2  # With one row, batch norm fails and `squeeze()` drops the row axis.


def broadcast_rng_state(coordinator: GroupCoordinator, loader: DataLoader[Any]) -> None:
    """Copy the states of the default generator and the loader's generators from rank 0."""
    generators = RngState([loader]).generators
    states = coordinator.run_on_rank_zero(
        lambda: [dict(generator.state) for generator in generators], "broadcast the RNG state"
    )
    for generator, state in zip(generators, states, strict=False):
        generator.state.update(state)


class BatchSharder:
    """Iterates over one rank's shard of a loader's batches.

    A rank reads only its own rows of a map-style dataset. Every rank reads all of an iterable one.
    """

    def __init__(self, coordinator: GroupCoordinator, loader: DataLoader[Any]) -> None:
        self._coordinator, self._loader = coordinator, loader
        self._rank, self._world_size = coordinator.rank, coordinator.world_size
        self._batch_indices: list[Any] = []
        self._shard_loader = replace_loader_options(loader, batch_sampler=self._batch_indices)

    def iter_shards(self) -> Iterator[tuple[Any, bool]]:
        """Yield this rank's shard of each batch, and whether it contributes to the gradient.

        If a batch is too small for every rank, the extra ranks repeat another rank's shard without
        contributing, so that all ranks run the same number of steps.
        """
        broadcast_rng_state(self._coordinator, self._loader)
        if self._loader.batch_sampler is None:
            for batch in self._iter_checked_batches():
                shard_slice, contributes = self._get_shard_slice(_count_rows(batch))
                yield _slice_batch(batch, shard_slice), contributes
            return
        index_batches = self._sync_batch_indices()
        shards = [self._get_shard_slice(len(keys)) for keys in index_batches]
        self._batch_indices[:] = (
            keys[shard_slice] for keys, (shard_slice, _) in zip(index_batches, shards, strict=True)
        )
        yield from zip(self._shard_loader, (contributes for _, contributes in shards), strict=True)

    def iter_round_robin(self) -> Iterator[Any]:
        """Yield whole batches, assigned to the ranks round-robin."""
        broadcast_rng_state(self._coordinator, self._loader)
        if self._loader.batch_sampler is None:
            indexed_batches = enumerate(self._iter_checked_batches())
            yield from (batch for i, batch in indexed_batches if i % self._world_size == self._rank)
            return
        self._batch_indices[:] = self._sync_batch_indices()[self._rank :: self._world_size]
        yield from self._shard_loader

    def _get_shard_slice(self, row_count: int) -> tuple[slice, bool]:
        shard_count = max(1, min(self._world_size, row_count // _MIN_ROWS_PER_SHARD))
        return slice(self._rank % shard_count, None, shard_count), self._rank < shard_count

    def _sync_batch_indices(self) -> list[list[Any]]:
        """Return the index batches of rank 0. Other ranks' may differ only in order."""
        index_batches = list(map(list, self._loader.batch_sampler))
        call = "synchronize the row order"
        checksums = self._coordinator.all_gather_object(
            zlib.crc32(pickle.dumps(index_batches)), call
        )
        if len(set(checksums)) == 1:
            return index_batches
        indices = sorted(chain.from_iterable(index_batches))
        self._coordinator.require_same_values(
            {
                "the index set": f"{len(indices)} rows with the hash {compute_hash([indices])}",
                "the largest batch": f"{max(map(len, index_batches), default=0)} rows",
            },
            "the sampler must yield the same indices on every rank (fit shards them), or be a "
            "DistributedSampler with the same seed",
            call,
        )
        return self._coordinator.run_on_rank_zero(lambda: index_batches, call)

    def _iter_checked_batches(self) -> Iterator[Any]:
        for batch_number, batch in enumerate(self._loader, 1):
            self._require_same_hash(
                f"batch {batch_number}", compute_hash(pytree.tree_leaves(batch))
            )
            yield batch
        self._require_same_hash("length", None)

    def _require_same_hash(self, description: str, digest: str | None) -> None:
        digests = set(self._coordinator.all_gather_object(digest, "compare batch hashes"))
        if len(digests) > 1:
            raise DistError(
                "the IterableDataset differs between ranks in "
                f"{'length' if None in digests else description}; fit shards each batch, so every "
                "rank must yield all rows in the same order"
            )


def _count_rows(batch: Any) -> int:
    if not isinstance(batch, list | tuple) or not batch or not isinstance(batch[-1], Tensor):
        raise make_example_format_error()
    return len(batch[-1])


def _slice_batch(batch: Any, shard_slice: slice) -> Any:
    def slice_item(item: Any) -> Any:
        if isinstance(item, Tensor) and item.shape[:1] == (len(batch[-1]),):
            return item[shard_slice]
        raise TypeError(
            "to shard a batch of an IterableDataset, each item must be a tensor of "
            f"{len(batch[-1])} rows, got {Tensor._format_spec(item)}; yield tensors, or use a "
            "map-style dataset"
        )

    return pytree.tree_map(slice_item, batch)
