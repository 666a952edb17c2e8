"""One input or target array of a dataset: conversion, device transfer and validation."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anygrad.backend import Backend, DType, dtypes
from anygrad.core.sparse import SparseTensor
from anygrad.core.tensor import Tensor
from anygrad.ops import as_tensor, sparse_coo_tensor
from anygrad.ops.convert import wrap_data
from anygrad.training.data import dataframes


@dataclass(frozen=True, eq=False)
class InputArray:
    """The values of all rows, and the `description` that error messages use for them.

    `is_raw` marks data that was not a tensor. It takes the model's device and float dtype.
    """

    values: Tensor
    description: str
    is_raw: bool
    names: dataframes.ColumnNames | None = None
    sparse_dataframe: Any = None
    """The source of sparse `values`, kept because a sparse tensor cannot select columns."""

    @classmethod
    def from_input(cls, value: Any, description: str) -> InputArray:
        """Like `from_value`, but keep a sparse DataFrame sparse. Targets and weights are dense."""
        if not dataframes.is_sparse_dataframe(value):
            return cls.from_value(value, description)
        values = sparse_coo_tensor(*dataframes.to_coo_arrays(value), value.shape, device="cpu")
        return cls(
            values, description, True, dataframes.get_column_names(value), value.copy(deep=False)
        )

    @classmethod
    def from_value(cls, value: Any, description: str) -> InputArray:
        if dataframes.is_pandas(value):
            names = (
                dataframes.get_column_names(value)
                if dataframes.is_dataframe(value)
                else [value.name]
            )
            return cls(
                wrap_data(dataframes.to_numeric_array(value, description)), description, True, names
            )
        is_raw = not isinstance(value, Tensor)
        if (
            isinstance(value, list | tuple)
            or dataframes.is_pandas_array(value)
            or (isinstance(value, np.ndarray) and value.dtype.kind in "OUS")
        ):
            value = _to_numeric_array(value, description)
        values = wrap_data(value)  # No copy: the loader gathers each batch into new memory.
        if values.ndim < 1 + values.is_sparse:
            actual = "one sparse row; index it with x[[i]]" if values.is_sparse else "a scalar"
            raise TypeError(f"{description} must have a row for each example, got {actual}")
        return cls(values, description, is_raw)

    def select_columns(self, names: dataframes.ColumnNames) -> InputArray:
        index_by_name = {name: index for index, name in enumerate(self.names or ())}
        column_indices = [index_by_name[name] for name in names]
        if self.sparse_dataframe is not None:
            return InputArray.from_input(
                self.sparse_dataframe.iloc[:, column_indices], self.description
            )
        return replace(self, values=self.values[:, column_indices], names=names)

    def to_dense(self) -> InputArray:
        return (
            self
            if self.sparse_dataframe is None
            else InputArray.from_value(self.sparse_dataframe, self.description)
        )

    def to_device(self, backend: Backend, float_dtype: DType, as_float: bool) -> Tensor:
        """Return the values on `backend`. Raise `ValueError` if one is not finite."""
        values = self.values
        if self.is_raw:
            is_float = as_float or values.dtype.is_floating_point
            values = as_tensor(values, float_dtype if is_float else None, backend)
        if values.dtype.is_floating_point:
            self._require_finite(values)  # After the cast, which can overflow.
        return values

    def require_exact_indices(self, converted: Tensor, index_limit: int) -> None:
        """Raise if the conversion has rounded a column of integers below `index_limit`."""
        if not self.is_raw or converted.is_sparse or not converted.is_floating_point():
            return
        expected, actual = (
            x.double().numpy(force=True).reshape(len(x), math.prod(x.shape[1:]))
            for x in (self.values, converted)
        )
        is_index = ((expected % 1 == 0) & (expected >= 0) & (expected < index_limit)).all(0)
        if rounded_columns := np.flatnonzero(is_index & (expected != actual).any(0)).tolist():
            column = rounded_columns[0]
            raise ValueError(
                f"column {column if self.names is None else self.names[column]!r} of "
                f"{self.description} may hold Embedding indices, which {converted.dtype.name} "
                "would round; pass indices as a separate integer input, or standardize the column"
            )

    def _require_finite(self, values: Tensor) -> None:
        if (element := _find_first_non_finite(values)) is None:
            return
        row, column, value = element
        name = column if self.names is None else self.names[column]
        if math.isnan(value):
            problem = "a missing value (NaN)"
        else:
            problem = f"a value that is infinite or too large for {values.dtype.name}"
        raise ValueError(
            f"column {name!r} of {self.description} has {problem}, first at row index {row}; "
            "impute the value, or drop those rows"
        )


def _find_first_non_finite(values: Tensor) -> tuple[int, int, float] | None:
    """Return the row, column and value of the first non-finite element, or None."""
    stored = values.values() if isinstance(values, SparseTensor) else values.detach()
    if stored.sum().isfinite():  # Fast path with no temporary. Overflow falls through.
        return None
    flat = stored.reshape(-1)
    index = int(flat.isfinite().to(dtypes.uint8).argmin())
    if math.isfinite(value := float(flat[index])):
        return None
    if isinstance(values, SparseTensor):
        row, column = values.indices()[:, index].tolist()
    else:
        row, column = divmod(index, len(flat) // len(values))
    return row, column, value


def _to_numeric_array(value: Any, description: str) -> Any:
    """Convert nested lists, or an array of objects or strings, to a numeric array."""
    array = np.asarray(value)
    if array.dtype.kind not in "OUS":
        return array
    array = np.asarray(value, dtype=object)
    for index, column in enumerate(array.reshape(len(array), -1).T):
        if not dataframes.is_numeric(column):
            raise dataframes.make_non_numeric_error(str(index), description, "str")
    return array.astype(np.float64)
