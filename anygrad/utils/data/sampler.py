"""Samplers, which define the order in which a loader reads a dataset."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import dtypes
from anygrad.ops import Generator, rand, randint, randperm, tensor
from anygrad.ops.convert import Operand

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


def validate_positive_int(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return int(value)


def iter_batches(items: Iterable[T], batch_size: int, drop_last: bool) -> Iterator[list[T]]:
    remaining = iter(items)
    while len(batch := list(islice(remaining, batch_size))) == batch_size:
        yield batch
    if batch and not drop_last:
        yield batch


def count_batches(row_count: int, batch_size: int, drop_last: bool) -> int:
    return (row_count if drop_last else row_count + batch_size - 1) // batch_size


class Sampler(Generic[T_co]):
    """Base class of samplers. A subclass defines `__iter__` over indices, and optionally `__len__`.

    Args:
        data_source: Ignored; a subclass stores its own reference.
    """

    def __init__(self, data_source: Sized | None = None) -> None:
        """Ignore `data_source`."""

    def __iter__(self) -> Iterator[T_co]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class ArraySampler(Sampler[int]):
    """Generates an epoch's indices as one array, which needs a single host-to-device copy."""

    def generate_indices(self) -> NDArray[np.int64]:
        """Return the indices of one epoch, as an int64 array."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[int]:
        return iter(self.generate_indices().tolist())


class SequentialSampler(ArraySampler):
    """Yields every index in ascending order.

    Args:
        data_source: The dataset to sample from.
    """

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def generate_indices(self) -> NDArray[np.int64]:
        return np.arange(len(self.data_source))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(ArraySampler):
    """Yields indices in a new random order in each epoch.

    Args:
        data_source: The dataset to sample from.
        replacement: Whether to sample with replacement. If False, no index repeats until all have
            been yielded.
        num_samples: The number of indices per epoch. Defaults to `len(data_source)`.
        generator: The random number generator. Defaults to the global one.

    Raises:
        ValueError: If `data_source` is empty, or `num_samples` is not a positive integer.
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        if not len(data_source):
            raise ValueError("data_source is empty; RandomSampler requires at least one example")
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = (
            None if num_samples is None else validate_positive_int("num_samples", num_samples)
        )

    @property
    def num_samples(self) -> int:
        """The number of indices per epoch."""
        return self._num_samples or len(self.data_source)

    def generate_indices(self) -> NDArray[np.int64]:
        row_count, sample_count = len(self.data_source), self.num_samples
        if self.replacement:
            return randint(
                row_count, (sample_count,), generator=self.generator, device="cpu"
            ).numpy()
        rounds = range(count_batches(sample_count, row_count, drop_last=False))
        permutations = [
            randperm(row_count, generator=self.generator, device="cpu").numpy() for _ in rounds
        ]
        return np.concatenate(permutations)[:sample_count]

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """Yields the given indices in a new random order in each epoch.

    Args:
        indices: The indices to permute.
        generator: The random number generator. Defaults to the global one.
    """

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        indices = self.indices.tolist() if hasattr(self.indices, "tolist") else self.indices
        permutation = randperm(len(indices), generator=self.generator, device="cpu")
        return (indices[index] for index in permutation.tolist())

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(ArraySampler):
    """Samples indices with probabilities proportional to `weights`.

    Args:
        weights: One finite, non-negative weight per example.
        num_samples: The number of indices per epoch.
        replacement: Whether to sample with replacement.
        generator: The random number generator. Defaults to the global one.

    Raises:
        ValueError: If `weights` or `num_samples` is invalid, or too few weights are positive.
    """

    def __init__(
        self,
        weights: Operand,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        self.weights = tensor(weights, dtypes.float64, "cpu")
        self.num_samples = validate_positive_int("num_samples", num_samples)
        self.replacement, self.generator = replacement, generator
        values = self.weights.numpy()
        if values.ndim != 1 or not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(
                "weights must be 1-D with finite values of 0 or more, "
                f"got shape {values.shape} and values {np.array2string(values, threshold=8)}"
            )
        if (nonzero_count := np.count_nonzero(values)) < (1 if replacement else self.num_samples):
            raise ValueError(
                f"cannot draw num_samples={num_samples} with replacement={replacement}: "
                f"only {nonzero_count} weights are above 0"
            )

    def generate_indices(self) -> NDArray[np.int64]:
        weights = np.asarray(self.weights.cpu())
        sample_count = self.num_samples if self.replacement else len(weights)
        uniform = rand(
            sample_count, generator=self.generator, dtype=dtypes.float64, device="cpu"
        ).numpy()
        if self.replacement:
            cumulative = np.cumsum(weights / weights.max())
            return np.searchsorted(cumulative / cumulative[-1], uniform, side="right")
        # Sorting exponential variates with rates `weights` samples without replacement.
        with np.errstate(divide="ignore", invalid="ignore"):
            log_variates = np.log(-np.log1p(-uniform)) - np.log(weights)
        return np.argsort(log_variates, kind="stable")[: self.num_samples]

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    """Groups the indices of another sampler into lists.

    Args:
        sampler: An iterable of indices.
        batch_size: The length of each list.
        drop_last: Whether to drop a final incomplete list.

    Raises:
        ValueError: If `batch_size` is not a positive integer.
    """

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = validate_positive_int("batch_size", batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        return iter_batches(self.sampler, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)
