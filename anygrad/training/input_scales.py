"""Finds the input columns whose scale makes a model hard to train, for `diagnose`."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from anygrad.core.tensor import Tensor
from anygrad.nn import BatchNorm1d, BatchNorm2d, BatchNorm3d, Embedding, EmbeddingBag, Module
from anygrad.training.data.dataframes import ColumnNames

InputScales: TypeAlias = dict[str, float]
"""The largest absolute value of each badly scaled column, by its name. Sorted worst first."""

_MAX_MAGNITUDE, _MIN_MAGNITUDE = 20.0, 0.01
_MIN_ROWS_FOR_SMALL_SCALE = 16  # In fewer rows, a standardized column can be small by chance.


def measure_input_scales(model: Module, inputs: Any, names: ColumnNames | None) -> InputScales:
    """Inspect the first input of one batch. Its columns, or channels, are dimension 1."""
    is_dense = isinstance(inputs, Tensor) and not inputs.is_sparse and inputs.numel() > 0
    if not is_dense or not inputs.is_floating_point() or _ignores_input_scale(model):
        return {}
    magnitudes = inputs.detach().abs().reshape(*(*inputs.shape, 1)[:2], -1).amax((0, 2)).double()
    host_magnitudes = magnitudes.backend.to_host(magnitudes.array)
    is_small = (
        (host_magnitudes > 0)
        & (host_magnitudes < _MIN_MAGNITUDE)
        & (len(inputs) >= _MIN_ROWS_FOR_SMALL_SCALE)
    )
    columns = np.flatnonzero((host_magnitudes > _MAX_MAGNITUDE) | is_small)
    return {
        repr(names[column]) if names else f"column {column}": float(host_magnitudes[column])
        for column in columns[np.argsort(-abs(np.log(host_magnitudes[columns])), kind="stable")]
    }


def _ignores_input_scale(model: Module) -> bool:
    """Return whether the first layer with weights normalises each column or looks it up."""
    layers = (module for module in model.modules() if [*module.parameters(recurse=False)])
    classes = (BatchNorm1d, BatchNorm2d, BatchNorm3d, Embedding, EmbeddingBag)
    return isinstance(next(layers, None), classes)
