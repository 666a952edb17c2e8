"""Sharding of a dataset's indices across ranks."""

from __future__ import annotations

import operator
from collections.abc import Sized

import numpy as np
from numpy.typing import NDArray

from anygrad.core.rank_state import rank_state
from anygrad.ops import Generator, randperm
from anygrad.utils.data.sampler import ArraySampler, count_batches, validate_positive_int


class DistributedSampler(ArraySampler):
    """Samples this rank's shard of the indices. All shards have the same length.

    Call `set_epoch` before each epoch to reshuffle.

    Args:
        dataset: The dataset to shard.
        num_replicas: The number of shards. Defaults to the world size.
        rank: The index of this shard. Defaults to this process's rank.
        shuffle: Whether to shuffle the indices before sharding.
        seed: The shuffle seed, which must be the same on all ranks.
        drop_last: Whether to equalize the shards by dropping the last indices instead of repeating
            the first ones.

    Raises:
        ValueError: If `num_replicas` or `rank` is invalid, or is None without a process group.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if (num_replicas is None or rank is None) and not rank_state["world_size"]:
            raise ValueError(
                "num_replicas or rank is None, but no process group is initialized; call "
                "distributed.init_process_group() first, or pass num_replicas and rank"
            )
        replica_count = rank_state["world_size"] if num_replicas is None else num_replicas
        self.num_replicas = validate_positive_int("num_replicas", replica_count)
        self.rank = operator.index(rank_state["rank"] if rank is None else rank)
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"rank must be from 0 to {self.num_replicas - 1}, got {self.rank}")
        self.dataset, self.shuffle, self.seed, self.drop_last = dataset, shuffle, seed, drop_last
        self.epoch = 0
        self.num_samples = count_batches(len(dataset), self.num_replicas, drop_last)
        self.total_size = self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, so that the next iteration shuffles with the seed `seed + epoch`."""
        self.epoch = epoch

    def generate_indices(self) -> NDArray[np.int64]:
        indices = np.arange(len(self.dataset))
        if self.shuffle:
            generator = Generator().manual_seed(self.seed + self.epoch)
            indices = randperm(len(indices), generator=generator, device="cpu").numpy()
        return np.resize(indices, self.total_size)[self.rank :: self.num_replicas]

    def __len__(self) -> int:
        return self.num_samples
