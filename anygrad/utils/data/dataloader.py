from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from functools import partial
from itertools import repeat
from typing import Any, Generic, Protocol, TypeVar, overload

from anygrad import ops
from anygrad.core.context import abort_trace
from anygrad.core.tensor import Tensor
from anygrad.utils.data.collate import default_collate, default_convert
from anygrad.utils.data.dataset import IterableDataset
from anygrad.utils.data.gather import can_gather_batches, gather_batches
from anygrad.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    count_batches,
    iter_batches,
    validate_positive_int,
)
from anygrad.utils.data.worker import END_OF_DATA, Job, WorkerInfo

T_co = TypeVar("T_co", covariant=True)

_IMMUTABLE_ATTRIBUTES = frozenset(
    {"dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "generator"}
)


class _MapStyleDataset(Protocol[T_co]):
    def __getitem__(self, index: Any, /) -> T_co: ...


class DataLoader(Generic[T_co]):
    """An iterable over the batches of a dataset.

    A `TensorDataset`, or a `Subset` of one, is read with one gather per batch, on its own device.

    Args:
        dataset: A map-style dataset or an `IterableDataset`.
        batch_size: The number of examples per batch, or None to disable batching.
        shuffle: Whether to reshuffle the examples in each epoch.
        sampler: An iterable of indices, instead of `shuffle`.
        batch_sampler: An iterable of index lists, instead of `batch_size`, `shuffle`, `sampler` and
            `drop_last`.
        num_workers: If above 0, one thread prefetches batches, unless it could race with the caller
            on a global random number generator.
        collate_fn: Maps a list of examples to a batch. Defaults to `default_collate`, or to
            `default_convert` without batching.
        pin_memory: Ignored; accepted for compatibility with PyTorch.
        drop_last: Whether to drop a final incomplete batch.
        timeout: Must be 0.
        worker_init_fn: Called with the worker id, 0, before the worker reads any example.
        multiprocessing_context: Ignored; accepted for compatibility with PyTorch.
        generator: The random number generator for shuffling and for the worker's seed.
        prefetch_factor: The number of batches to prefetch; 2 by default.
        persistent_workers: Whether the worker's state persists between epochs.
        pin_memory_device: Ignored; accepted for compatibility with PyTorch.
        in_order: Ignored; batches are always yielded in order.

    Raises:
        TypeError: If `dataset` is neither indexable nor an `IterableDataset`.
        ValueError: If `dataset` is empty, or the arguments are out of range or incompatible.
    """

    @overload  # With a `collate_fn`, the batch type is independent of the example type.
    def __init__(
        self: DataLoader[Any],
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        *,
        collate_fn: Callable[[Any], Any],
        **options: Any,
    ) -> None: ...
    @overload
    def __init__(
        self,
        dataset: _MapStyleDataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: ops.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None: ...
    def __init__(  # type: ignore[misc]  # It accepts only a subset of `options`.
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: ops.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        if num_workers < 0:
            raise ValueError(f"num_workers must be 0 or more, got {num_workers}")
        if timeout:
            raise ValueError(
                f"timeout must be 0, because the worker thread cannot be interrupted; got {timeout}"
            )
        if batch_sampler is not None:
            if batch_size != 1 or shuffle or sampler is not None or drop_last:
                raise ValueError(
                    "batch_sampler is mutually exclusive with batch_size, shuffle, sampler and "
                    "drop_last; remove those arguments"
                )
            batch_size = None
        elif batch_size is not None:
            batch_size = validate_positive_int("batch_size", batch_size)
        elif drop_last:
            raise ValueError(
                "drop_last=True requires batching, but batch_size=None; remove drop_last"
            )

        if isinstance(dataset, IterableDataset):
            if shuffle or sampler is not None or batch_sampler is not None:
                raise ValueError(
                    "an IterableDataset does not support shuffle, sampler or batch_sampler; "
                    "remove those arguments"
                )
        else:
            sampler = _resolve_sampler(dataset, sampler, shuffle, generator)
            if batch_size is not None:
                batch_sampler = BatchSampler(sampler, batch_size, drop_last)

        self.dataset, self.batch_size, self.shuffle = dataset, batch_size, bool(shuffle)
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self.drop_last, self.generator, self.pin_memory = drop_last, generator, pin_memory
        is_batched = batch_size is not None or batch_sampler is not None
        self.collate_fn = collate_fn or (default_collate if is_batched else default_convert)
        self.num_workers, self.worker_init_fn = num_workers, worker_init_fn
        self.prefetch_factor = (
            2
            if prefetch_factor is None
            else validate_positive_int("prefetch_factor", prefetch_factor)
        )
        self.persistent_workers = persistent_workers
        self._worker: WorkerInfo | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _IMMUTABLE_ATTRIBUTES and name in vars(self):
            raise ValueError(f"DataLoader.{name} is read-only; construct a new DataLoader")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        if not isinstance(self.dataset, IterableDataset):
            return len(self.sampler if self.batch_sampler is None else self.batch_sampler)
        return count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)

    @overload
    def __iter__(self: DataLoader[tuple[Tensor | float, ...]]) -> Generator[Sequence[Tensor]]: ...
    @overload
    def __iter__(self) -> Generator[Any]: ...
    def __iter__(self) -> Generator[Any]:
        abort_trace("iterates over a DataLoader")
        uses_default_collate = self.collate_fn is default_collate and self.batch_sampler is not None
        if uses_default_collate and can_gather_batches(self.dataset):
            yield from gather_batches(self.dataset, self.batch_sampler)
        elif self.num_workers:
            if self._worker is None or not self.persistent_workers:
                self._worker = WorkerInfo(self.dataset, self.generator, self.worker_init_fn)
            yield from self._worker.run_jobs(self._iter_fetch_jobs(), self.prefetch_factor)
        elif isinstance(self.dataset, IterableDataset):
            yield from self._iter_iterable_batches()
        else:
            yield from (job() for job in self._iter_fetch_jobs())

    def _iter_fetch_jobs(self) -> Iterator[Job]:
        """Return one fetch function per batch. The sampler runs in the caller's thread."""
        if isinstance(self.dataset, IterableDataset):
            return repeat(partial(next, self._iter_iterable_batches(), END_OF_DATA))
        keys = self.sampler if self.batch_sampler is None else self.batch_sampler
        # Copy each list, because a sampler may reuse one list for every batch.
        return (partial(self._fetch_batch, key[:] if type(key) is list else key) for key in keys)

    def _fetch_batch(self, key: Any) -> Any:
        if self.batch_sampler is None:
            return self.collate_fn(self.dataset[key])
        if (get_items := getattr(self.dataset, "__getitems__", None)) is not None:
            return self.collate_fn(get_items(key))
        return self.collate_fn([self.dataset[index] for index in key])

    def _iter_iterable_batches(self) -> Iterator[Any]:
        items = self.dataset
        if self.batch_size is not None:
            items = iter_batches(items, self.batch_size, self.drop_last)
        for item in items:
            yield self.collate_fn(item)


def _resolve_sampler(
    dataset: Any, sampler: Any, shuffle: bool | None, generator: ops.Generator | None
) -> Any:
    if not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"dataset must define __getitem__, got {type(dataset).__name__}; "
            "to stream examples, subclass IterableDataset"
        )
    if isinstance(dataset, Sized) and not len(dataset):
        raise ValueError("dataset is empty; check its source, and any split or filter")
    if sampler is None:
        return (
            RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        )
    if shuffle:
        raise ValueError("sampler is mutually exclusive with shuffle=True; remove shuffle")
    return sampler
