"""Undoes the sharding of a `DistributedSampler`, since `fit` shards each batch itself."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from anygrad.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)


class UnshardedSampler(Sampler[int]):
    """The indices that a `DistributedSampler` yields on all ranks, without its padding."""

    def __init__(self, sharded_sampler: DistributedSampler) -> None:
        self.sharded_sampler = sharded_sampler

    def set_epoch(self, epoch: int) -> None:
        self.sharded_sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        shards = [copy.copy(self.sharded_sampler) for _ in range(self.sharded_sampler.num_replicas)]
        for rank, shard in enumerate(shards):
            shard.rank = rank
        return islice(chain.from_iterable(zip(*shards, strict=True)), len(self))

    def __len__(self) -> int:
        padding = max(0, self.sharded_sampler.total_size - len(self.sharded_sampler.dataset))
        return len(self.sharded_sampler) * self.sharded_sampler.num_replicas - padding


def get_sampler(loader: DataLoader[Any]) -> Any:
    """Return the sampler of `loader`, or of its batch sampler."""
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def is_shuffling_sampler(sampler: Any) -> bool:
    sampler = sampler.sharded_sampler if isinstance(sampler, UnshardedSampler) else sampler
    if isinstance(sampler, DistributedSampler):
        return sampler.shuffle
    return isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)


def unshard_loader(data: Any, world_size: int) -> Any:
    """If `data` loads one rank's shard, return a loader of the global batches; else `data`."""
    if world_size < 2 or not isinstance(data, DataLoader):
        return data
    sharded_sampler, batch_sampler = get_sampler(data), data.batch_sampler
    if not isinstance(sharded_sampler, DistributedSampler) or sharded_sampler.num_replicas == 1:
        return data
    if sharded_sampler.num_replicas != world_size:
        raise ValueError(
            f"the DistributedSampler has num_replicas={sharded_sampler.num_replicas}, but the "
            f"world size is {world_size}; omit its num_replicas and rank"
        )
    if type(batch_sampler) is not BatchSampler:
        raise ValueError(
            "a DistributedSampler requires the default BatchSampler, got "
            f"batch_sampler={type(batch_sampler).__name__}; set batch_size on the DataLoader, or "
            "use a sampler of all rows, which fit shards"
        )
    sampler, batch_size = UnshardedSampler(sharded_sampler), batch_sampler.batch_size * world_size
    global_sampler = BatchSampler(sampler, batch_size, batch_sampler.drop_last)
    return replace_loader_options(
        data, sampler=sampler, batch_sampler=global_sampler, batch_size=batch_size
    )


def replace_loader_options(loader: DataLoader[Any], **options: Any) -> DataLoader[Any]:
    """Return a shallow copy of `loader` with the attributes in `options` replaced."""
    result = copy.copy(loader)
    vars(result).update(options)
    return result
