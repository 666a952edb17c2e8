"""Builds a `DataLoader` from each supported data type, and describes its batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Backend
from anygrad.core.tensor import Tensor
from anygrad.nn import BatchNorm1d, Module
from anygrad.training.data import dataframes
from anygrad.training.data.column_names import ColumnSchema
from anygrad.training.data.indexed_dataset import (
    Data,
    Rows,
    get_reference_tensor,
    is_iterable_data,
    make_example_format_error,
)
from anygrad.utils.data import DataLoader
from anygrad.utils.data.sampler import validate_positive_int

TRAINING_BATCH_SIZE = 32
INFERENCE_BATCH_SIZE = 256


@dataclass(frozen=True, eq=False)
class BatchSource:
    """A loader, and all that later stages need to know about its data.

    A batch is `(*inputs, target)`, followed by the sample weights if `is_weighted`.

    Attributes:
        device: The model's device.
        rows: The data, unless it is a `DataLoader` or an `IterableDataset`.
        sample_weights: The weight of each row, or None.
        input_names: The pandas column names of all inputs.
        feature_names: Those of the first input, or None.
        target_names: Those of the target, or None.
    """

    loader: DataLoader[Any]
    device: Backend
    rows: Rows | None = None
    sample_weights: NDArray[np.float64] | None = None
    input_names: dataframes.ColumnNames = field(default_factory=list)
    feature_names: dataframes.ColumnNames | None = None
    target_names: dataframes.ColumnNames | None = None

    @property
    def is_weighted(self) -> bool:
        return self.sample_weights is not None

    @property
    def batch_count(self) -> int | None:
        """The number of batches, or None for an iterable dataset without a length."""
        try:
            return len(self.loader)
        except TypeError:
            return None

    @property
    def has_arrays(self) -> bool:
        """Whether the data is in memory, so that `read_targets` reads no example."""
        return self.rows is not None and bool(self.rows.arrays)

    def read_targets(self) -> NDArray[Any]:
        if self.rows is not None:
            return self.rows.targets()
        return np.concatenate([batch[-1].double().numpy(force=True) for batch in self.loader])

    def select_inputs(self, items: Sequence[Any]) -> Sequence[Any]:
        """Return a batch's `items` without its target and weights. A single item is an input."""
        if self.rows is not None and not self.rows.has_target:
            return items
        return items[: max(1, len(items) - (2 if self.is_weighted else 1))]


def split_batch(batch: Any, is_weighted: bool) -> tuple[list[Any], Tensor]:
    """Return the inputs and the target of `batch`."""
    if not isinstance(batch, list | tuple) or len(batch) < (3 if is_weighted else 2):
        raise make_example_format_error()
    *inputs, target = batch[:-1] if is_weighted else batch
    if not isinstance(target, Tensor):
        raise make_example_format_error()
    return inputs, target


def read_data(
    data: Data, columns: ColumnSchema, target: Any = None, sample_weight: Any = None
) -> Data:
    """Return `data` as `Rows`, or unchanged if it is a `DataLoader` or an `IterableDataset`."""
    if is_iterable_data(data) and target is None and sample_weight is None:
        return data
    return columns.read_rows(data, target, sample_weight)


def read_validation_data(
    data: Data, columns: ColumnSchema, target: Any, sample_weight: Any
) -> Data:
    """Like `read_data`. `target` and a `sample_weight` name apply only to a DataFrame."""
    if not dataframes.is_dataframe(data):
        return read_data(data, columns)
    has_weights = isinstance(sample_weight, str | int) and sample_weight in data.columns
    return read_data(data, columns, target, sample_weight if has_weights else None)


def make_batch_source(
    data: Data, model: Module, batch_size: int | None, shuffle: bool | None
) -> BatchSource:
    """Batch the result of `read_data`. `shuffle=None` shuffles map-style data."""
    device = get_reference_tensor(model).backend
    if isinstance(data, DataLoader):
        source = BatchSource(data, device)
        if data.drop_last and source.batch_count == 0:
            raise ValueError(
                f"the DataLoader yields no batch: drop_last=True drops all {len(data.dataset)} "
                f"rows; use a batch_size below {data.batch_size}"
            )
        return source
    size = TRAINING_BATCH_SIZE if batch_size is None else batch_size
    if not isinstance(data, Rows):
        return BatchSource(DataLoader(data, size, shuffle), device)
    should_shuffle = shuffle is None or shuffle
    # Batch normalization fails on a last batch of one row. Shuffling varies the dropped row.
    drop_last = (
        should_shuffle and _has_singleton_last_batch(len(data), size) and _has_batch_norm_1d(model)
    )
    loader = DataLoader(data.to_dataset(model), size, should_shuffle, drop_last=drop_last)
    if (weights := data.weights()) is not None and not weights.any():
        raise ValueError(
            f"sample_weight is 0 for all {len(data)} rows; at least one weight must be positive"
        )
    return BatchSource(
        loader,
        device,
        data,
        sample_weights=weights,
        input_names=[name for array in data.inputs for name in array.names or ()],
        feature_names=data.feature_names,
        target_names=data.arrays[-1].names if data.arrays and data.has_target else None,
    )


def _has_singleton_last_batch(row_count: int, batch_size: int) -> bool:
    return row_count > 1 and row_count % validate_positive_int("batch_size", batch_size) == 1


def _has_batch_norm_1d(model: Module) -> bool:
    return any(isinstance(module, BatchNorm1d) for module in model.modules())


def reject_loader_overrides(data: Data, **options: object) -> None:
    """Raise if `data` is a `DataLoader` whose options conflict with `options`."""
    if isinstance(data, DataLoader):
        for name, value in options.items():
            if value is not None and value != getattr(data, name):
                raise ValueError(
                    f"{name}={value!r} conflicts with the DataLoader's "
                    f"{name}={getattr(data, name)!r}; set {name} only on the DataLoader"
                )
