"""Collation of examples into batches of tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygrad.core.errors import ShapeError
from anygrad.core.sparse import is_scipy_sparse
from anygrad.core.tensor import Tensor
from anygrad.ops import as_tensor, cat, stack


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack a list of examples into a batch, recursing into sequences and dicts.

    Args:
        batch: The examples, which must have the same structure.

    Returns:
        That structure, with tensors, arrays and numbers stacked along a new first dimension.
        Strings are returned in a list.

    Raises:
        ShapeError: If the examples differ in length or shape.
        TypeError: If an example has an unsupported type.
    """
    first = batch[0]
    if isinstance(first, str | bytes):
        return list(batch)
    if isinstance(first, Mapping):
        return {key: default_collate([example[key] for example in batch]) for key in first}
    if isinstance(first, Sequence):
        _check_equal_sizes({len(example) for example in batch})
        return _rebuild_sequence(
            first, [default_collate(column) for column in zip(*batch, strict=True)]
        )
    if isinstance(first, int | float):
        return as_tensor(np.array(batch))
    if is_scipy_sparse(first):  # SciPy's matrices give a row the shape (1, n).
        return (cat if first.shape[:-1] == (1,) else stack)([as_tensor(row) for row in batch])
    if not hasattr(first, "shape"):
        raise TypeError(
            f"default_collate cannot batch examples of type {type(first).__name__}; return "
            "tensors, arrays, numbers or strings from the dataset, or pass a collate_fn"
        )
    _check_equal_sizes({tuple(getattr(example, "shape", ())) for example in batch})
    return stack(batch) if isinstance(first, Tensor) else as_tensor(np.stack(batch))


def default_convert(data: Any) -> Any:
    """Convert the numeric NumPy and SciPy arrays in one example to tensors.

    Args:
        data: The example, which may nest lists, tuples and dicts.

    Returns:
        The converted example. A plain tuple becomes a list.
    """
    is_numeric = isinstance(data, np.ndarray | np.generic) and data.dtype.kind in "biuf"
    if is_numeric or is_scipy_sparse(data):
        return as_tensor(data)
    if isinstance(data, Mapping):
        return {key: default_convert(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return _rebuild_sequence(data, [default_convert(item) for item in data])
    return data


def _rebuild_sequence(example: Any, items: list[Any]) -> Any:
    return type(example)(*items) if hasattr(example, "_fields") else items


def _check_equal_sizes(sizes: set[Any]) -> None:
    if len(sizes) > 1:
        a, b = sorted(sizes)[:2]
        raise ShapeError(
            f"the examples in batch must have equal sizes, got {a} and {b}; "
            "pad them in a collate_fn"
        )
