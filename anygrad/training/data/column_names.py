"""The column names that a model was trained on, and alignment of later DataFrames to them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from anygrad.core.errors import ShapeError
from anygrad.core.stack_frames import find_user_frame
from anygrad.nn import Module
from anygrad.training.data import dataframes
from anygrad.training.data.indexed_dataset import (
    Data,
    Rows,
    from_arrays,
    is_array_tuple,
    rows_of,
    unpack_dataframe,
)
from anygrad.training.data.input_array import InputArray

_MAX_COLUMNS_SHOWN = 50
_MISSING_COLUMN_CONTEXT = "model.feature_names_in_ or model.target_names_"


@dataclass(frozen=True)
class ColumnSchema:
    """The column names of each input, and of the target if it has several columns."""

    inputs: tuple[dataframes.ColumnNames | None, ...] = ()
    target: dataframes.ColumnNames | None = None

    @classmethod
    def from_rows(cls, rows: Rows) -> ColumnSchema:
        inputs = tuple(map(_get_dataframe_columns, rows.inputs))
        target = (
            _get_dataframe_columns(rows.arrays[-1]) if rows.arrays and rows.has_target else None
        )
        return cls(inputs if any(inputs) else (), target if target and len(target) > 1 else None)

    @classmethod
    def from_model(cls, model: Module) -> ColumnSchema:
        names = list(getattr(model, "feature_names_in_", ()))
        is_nested = any(isinstance(name, list) for name in names)
        inputs = tuple(names) if is_nested or not names else (names,)
        return cls(inputs, getattr(model, "target_names_", None))

    def __or__(self, other: ColumnSchema) -> ColumnSchema:
        return ColumnSchema(self.inputs or other.inputs, self.target or other.target)

    def set_model_attributes(self, model: Any) -> None:
        """Set `feature_names_in_` (scikit-learn's attribute) and `target_names_` on `model`."""
        if self.inputs:
            model.feature_names_in_ = list(self.inputs) if len(self.inputs) > 1 else self.inputs[0]
        if self.target:
            model.target_names_ = self.target

    def read_rows(self, data: Data, target: Any = None, sample_weight: Any = None) -> Rows:
        """Return `rows_of(data)`, with each DataFrame reduced to this schema's columns."""
        data, sample_weight = unpack_dataframe(data, target, sample_weight)
        if is_array_tuple(data):  # Select first: an unused column may be non-numeric.
            data = (*self._select_input_columns(data[:-1]), _select_columns(data[-1], self.target))
        return self._reorder_columns(rows_of(data, sample_weight=sample_weight))

    def read_input_rows(self, inputs: tuple[Any, ...]) -> Rows:
        return from_arrays(self._select_input_columns(inputs), None, has_target=False)

    def warn_if_unknown(self, rows: Rows) -> None:
        if not self.inputs and ColumnSchema.from_rows(rows).inputs:
            warnings.warn(
                "the model has no column names (it was not fitted on a DataFrame, or its weights "
                "were loaded), so the DataFrame's columns are used in their current order; set "
                "model.feature_names_in_ to the list of training columns",
                stacklevel=find_user_frame()[1],
            )

    def _get_input_names(self, count: int) -> list[dataframes.ColumnNames | None]:
        return [self.inputs[i] if i < len(self.inputs) else None for i in range(count)]

    def _select_input_columns(self, inputs: Any) -> list[Any]:
        return list(map(_select_columns, inputs, self._get_input_names(len(inputs))))

    def _reorder_columns(self, rows: Rows) -> Rows:
        expected_names = [*self._get_input_names(len(rows.inputs)), self.target]
        arrays = tuple(map(_reorder_array_columns, rows.arrays, expected_names))
        return rows if arrays == rows.arrays else replace(rows, arrays=arrays, _tensor_cache={})


def list_columns_on_shape_error(forward: Callable[..., Any], names: dataframes.ColumnNames) -> Any:
    """Wrap `forward`, so that its `ShapeError` lists the input columns `names`."""
    if not names:
        return forward
    listed = ", ".join(map(repr, names[:_MAX_COLUMNS_SHOWN]))
    message = f"the model's input has the {len(names)} columns {listed}"
    if len(names) > _MAX_COLUMNS_SHOWN:
        message += " and more"
    if index_names := [name for name in names if str(name).startswith("Unnamed: ")]:
        message += (
            f". Drop {dataframes.format_names(index_names)}, which is a row index that to_csv "
            "wrote, "
            "or read the file with index_col=0"
        )
    else:
        message += ". Drop any that is not a feature, or change the model's input size"

    def call_forward(*inputs: Any) -> Any:
        try:
            return forward(*inputs)
        except ShapeError as error:
            raise ShapeError(f"{error}; {message}") from error

    return call_forward


def _get_dataframe_columns(array: InputArray) -> dataframes.ColumnNames | None:
    return array.names if len(array.values.shape) == 2 else None


def _select_columns(value: Any, names: dataframes.ColumnNames | None) -> Any:
    if not names or not dataframes.is_pandas(value):
        return value
    if not dataframes.is_dataframe(value):
        raise TypeError(
            f"expected a DataFrame with the columns {dataframes.format_names(names)}, got a "
            "Series; select one row with dataframe.iloc[[i]]"
        )
    return dataframes.select_columns(value, names, _MISSING_COLUMN_CONTEXT)


def _reorder_array_columns(array: InputArray, names: dataframes.ColumnNames | None) -> InputArray:
    actual_names = _get_dataframe_columns(array)
    if not names or not actual_names or actual_names == names:
        return array
    dataframes.require_columns(actual_names, names, _MISSING_COLUMN_CONTEXT)
    return array.select_columns(names)
