"""The one stage that converts the data arguments of `fit`, `evaluate` and `predict` to batches.

It aligns columns, splits off validation rows, undoes a `DistributedSampler`, converts arrays to the
model's device and dtype, and builds the loaders. Later stages use only the result.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from anygrad.nn import Module
from anygrad.training.data.column_names import ColumnSchema
from anygrad.training.data.indexed_dataset import (
    Data,
    Rows,
    require_module,
    require_same_array_count,
    rows_of,
)
from anygrad.training.data.loaders import (
    INFERENCE_BATCH_SIZE,
    BatchSource,
    make_batch_source,
    read_data,
    read_validation_data,
    reject_loader_overrides,
)
from anygrad.training.data.samplers import get_sampler, is_shuffling_sampler, unshard_loader

__all__ = ["Data", "PreparedData", "prepare_data"]


@dataclass(frozen=True)
class PreparedData:
    """The batches of `data` and of the validation data, and the column names to train with."""

    source: BatchSource
    validation_source: BatchSource | None
    columns: ColumnSchema


def prepare_data(
    model: Module,
    data: Data,
    stage: Literal["fit", "evaluate", "predict"],
    *,
    world_size: int,
    batch_size: int | None,
    shuffle: bool | None = None,
    target: Any = None,
    sample_weight: Any = None,
    validation_data: Data = None,
    validation_split: float | None = None,
) -> PreparedData:
    """Validate and batch the arguments of the public function `stage`.

    `model` must not be a DDP wrapper. Only `"fit"` shuffles, and takes new column names from
    `data`. Only `"predict"` accepts data without a target.
    """
    require_module(model)
    reject_loader_overrides(data, batch_size=batch_size, shuffle=shuffle)
    columns = ColumnSchema.from_model(model)
    if stage == "predict" and _is_inputs_only(data):
        data = columns.read_input_rows(data if isinstance(data, tuple) else (data,))
    else:
        data = read_data(unshard_loader(data, world_size), columns, target, sample_weight)

    if stage != "fit":
        shuffle = False
        batch_size = INFERENCE_BATCH_SIZE if batch_size is None else batch_size
        if isinstance(data, Rows):
            columns.warn_if_unknown(data)
    elif isinstance(data, Rows):
        columns |= ColumnSchema.from_rows(data)

    if validation_split:
        if validation_data is not None:
            raise ValueError(
                f"validation_split={validation_split!r} conflicts with validation_data; pass one "
                "of them, not both"
            )
        data, validation_data = rows_of(data).split(validation_split)
    elif validation_data is not None:
        validation_data = unshard_loader(validation_data, world_size)
        validation_data = read_validation_data(validation_data, columns, target, sample_weight)
        require_same_array_count(data, validation_data)

    source = make_batch_source(data, model, batch_size, shuffle)
    if stage == "predict" and is_shuffling_sampler(get_sampler(source.loader)):
        raise ValueError(
            "data is a DataLoader that shuffles, so the outputs would not be in row order; pass "
            "its dataset, or a DataLoader with shuffle=False"
        )
    validation_source = None
    if validation_data is not None:
        validation_source = make_batch_source(
            validation_data, model, source.loader.batch_size, shuffle=False
        )
    return PreparedData(source, validation_source, columns)


def _is_inputs_only(data: Data) -> bool:
    """Return whether `data` is arrays or a list of input rows, as opposed to examples."""
    if isinstance(data, list):
        return len(data) > 0 and not isinstance(data[0], tuple)
    return isinstance(data, tuple) or hasattr(data, "shape")
