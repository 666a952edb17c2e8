from __future__ import annotations

import itertools
import math
import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from anygrad.core.tensor import Tensor
from anygrad.ops import Generator, randperm
from anygrad.ops.convert import Operand, convert_operands

T_co = TypeVar("T_co", covariant=True)


class Dataset(Generic[T_co]):
    """Base class of map-style datasets. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> T_co:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: Dataset[T_co]) -> Dataset[T_co]:
        return ConcatDataset([self, other])

    if TYPE_CHECKING:  # At run time, a dataset without a length must not be `Sized`.

        def __len__(self) -> int: ...


class IterableDataset(Dataset[T_co]):
    """Base class of iterable-style datasets. A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[T_co]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")

    def __add__(self, other: Any) -> Dataset[T_co]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """A dataset whose example `i` is the tuple of each tensor's row `i`.

    Args:
        *tensors: Tensors or arrays with the same number of rows. Arrays are copied. A
            floating-point array takes the dtype of a floating-point tensor among `tensors`, or else
            float32, the default dtype of parameters.

    Raises:
        ValueError: If `tensors` is empty, or the numbers of rows differ.
    """

    def __init__(self, *tensors: Operand) -> None:
        has_float_tensor = any(isinstance(x, Tensor) and x.is_floating_point() for x in tensors)
        self.tensors = tuple(
            x.float() if x is not original and x.is_floating_point() and not has_float_tensor else x
            for x, original in zip(convert_operands(*tensors), tensors, strict=True)
        )
        if len({x.shape[:1] for x in self.tensors}) != 1 or not self.tensors[0].ndim:
            shapes = [tuple(x.shape) for x in self.tensors]
            raise ValueError(f"tensors must all have the same number of rows, got shapes {shapes}")

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[T_co]):
    """A view of a dataset at the given indices. No example is copied.

    Args:
        dataset: The underlying dataset.
        indices: The indices into `dataset`.

    Raises:
        TypeError: If `indices` is a boolean mask.
    """

    def __init__(self, dataset: Dataset[T_co], indices: Sequence[int]) -> None:
        if len(indices) and _is_boolean(next(iter(indices))):
            raise TypeError(
                "indices must be integers, got a boolean mask; pass np.flatnonzero(mask)"
            )
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> T_co:
        if isinstance(index, list):
            return self.dataset[[self.indices[i] for i in index]]
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[T_co]):
    """The concatenation of map-style datasets. No example is copied.

    Args:
        datasets: The datasets, in order.

    Raises:
        ValueError: If `datasets` is empty.
        TypeError: If one of them is an `IterableDataset`.
    """

    def __init__(self, datasets: Iterable[Dataset[T_co]]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("datasets is empty; pass at least one dataset to ConcatDataset")
        if any(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise TypeError(
                "datasets contains an IterableDataset, which is not indexable; use ChainDataset"
            )
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: Any) -> T_co:
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for a dataset of length {len(self)}")
        row = operator.index(index) % len(self)
        dataset_index = bisect_right(self.cumulative_sizes, row)
        offset = self.cumulative_sizes[dataset_index - 1] if dataset_index else 0
        return self.datasets[dataset_index][row - offset]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[T_co]):
    """The concatenation of iterable-style datasets.

    Args:
        datasets: The datasets, in order.

    Raises:
        TypeError: If one of them is not an `IterableDataset`.
    """

    def __init__(self, datasets: Iterable[IterableDataset[T_co]]) -> None:
        self.datasets = list(datasets)
        if not all(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise TypeError(
                "datasets must contain only IterableDatasets; "
                "use ConcatDataset for map-style datasets"
            )

    def __iter__(self) -> Iterator[T_co]:
        return itertools.chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def _is_boolean(value: Any) -> bool:
    return isinstance(value.item() if hasattr(value, "item") else value, bool)


def random_split(
    dataset: Dataset[T_co], lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[T_co]]:
    """Split a dataset into random disjoint subsets.

    Args:
        dataset: The dataset to split.
        lengths: Example counts that sum to `len(dataset)`, or fractions that sum to 1.
        generator: The random number generator. Defaults to the global one.

    Returns:
        One `Subset` per element of `lengths`.

    Raises:
        ValueError: If `lengths` has a negative element or the wrong sum.
    """
    total, counts = len(dataset), [int(length) for length in lengths]
    if are_fractions := math.isclose(sum(lengths), 1):
        counts = [math.floor(total * fraction) for fraction in lengths]
        for index in range(total - sum(counts)):
            counts[index % len(counts)] += 1
    if sum(counts) != total or min(lengths) < 0 or not (are_fractions or counts == list(lengths)):
        raise ValueError(
            f"lengths must be non-negative integers that sum to the dataset length {total}, "
            f"or fractions that sum to 1, got {list(lengths)}"
        )
    permutation = randperm(total, generator=generator, device="cpu").tolist()
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [Subset(dataset, permutation[start:stop]) for start, stop in bounds]
