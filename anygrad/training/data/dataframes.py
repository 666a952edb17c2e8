"""Converts pandas DataFrames to numeric arrays, by column name, without importing pandas."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

ColumnNames: TypeAlias = list[Hashable]

_MAX_NAMES_SHOWN = 8


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def is_dataframe(value: Any) -> bool:
    return is_pandas(value) and value.ndim == 2


def is_pandas_array(value: Any) -> bool:
    """Return whether `value` is a pandas `Index` or extension array, such as `series.values`."""
    return hasattr(value, "factorize")


def has_custom_index(data: Any) -> bool:
    """Return whether `data`, or an item of it, has a pandas index other than `0..n-1`."""
    items = data if isinstance(data, tuple) else [data]
    return any(is_pandas(x) and x.index.tolist() != list(range(len(x))) for x in items)


def format_names(names: Sequence[Hashable]) -> str:
    shown = ", ".join(map(repr, names[:_MAX_NAMES_SHOWN]))
    remaining_count = len(names) - _MAX_NAMES_SHOWN
    return f"{shown} and {remaining_count} more" if remaining_count > 0 else shown


def get_column_names(dataframe: Any) -> ColumnNames:
    if duplicates := dataframe.columns[dataframe.columns.duplicated()].unique().tolist():
        raise ValueError(
            f"the DataFrame has duplicate columns {format_names(duplicates)}; rename or drop them"
        )
    return dataframe.columns.tolist()


def select_columns(dataframe: Any, names: Sequence[Hashable], purpose: str) -> Any:
    """Return the columns `names`, in order. `purpose` names their source in error messages."""
    require_columns(column_names := dataframe.columns.tolist(), names, purpose)
    indices_by_name: dict[Hashable, list[int]] = {}
    for index, name in enumerate(column_names):
        indices_by_name.setdefault(name, []).append(index)
    # Use iloc, since pandas would interpret the names True and False as a row mask.
    return dataframe.iloc[:, [index for name in names for index in indices_by_name[name]]]


def require_columns(column_names: ColumnNames, names: Sequence[Hashable], purpose: str) -> None:
    available_names = set(column_names)
    if missing := [name for name in names if name not in available_names]:
        raise ValueError(
            f"the DataFrame has no column {format_names(missing)}, required by {purpose}; its "
            f"columns are {format_names(column_names)}"
        )


def split_columns(dataframe: Any, name: Any, argument: str) -> tuple[Any, Any]:
    """Return `dataframe` without the column or columns `name`, and those columns."""
    if hasattr(name, "get_indexer"):  # A pandas Index, such as `dataframe.columns[-2:]`.
        name = name.tolist()
    names = name if isinstance(name, list) else [name]
    if not names or not all(isinstance(item, Hashable) for item in names):
        raise TypeError(
            f"{argument} must be a column name or a list of names, got {type(name).__name__}; to "
            "pass values, use data=(inputs, targets)"
        )
    selected = select_columns(dataframe, names, f"the {argument} argument")
    get_column_names(selected)  # Rejects duplicate names.
    return dataframe.drop(columns=names), selected if isinstance(name, list) else selected.iloc[
        :, 0
    ]


def require_same_index(values: Mapping[str, Any]) -> None:
    """Raise if pandas indexes differ, since rows are paired by integer index, not by label."""
    indexed = [(description, value) for description, value in values.items() if is_pandas(value)]
    for description, value in indexed[1:]:
        first_description, first = indexed[0]
        if not value.index.equals(first.index):
            names = value.columns.tolist() if is_dataframe(value) else [value.name]
            raise ValueError(
                f"the index of {description} (column {format_names(names)}) differs from the "
                f"index of {first_description}, so their rows may be misaligned; align them with "
                ".loc[dataframe.index], or pass .to_numpy() to ignore the index"
            )


def to_numeric_array(value: Any, description: str) -> NDArray[Any]:
    """Convert a DataFrame or Series to int64 if lossless, else to float with NaN for nulls."""
    dataframe = value if is_dataframe(value) else value.to_frame()
    if not dataframe.shape[1]:
        raise ValueError(f"{description} has 0 columns; add at least one column to the DataFrame")
    for name, dtype in zip(get_column_names(dataframe), dataframe.dtypes, strict=True):
        if dtype.kind not in "biuf" and not (
            dtype == np.dtype(object) and is_numeric(dataframe[name].dropna())
        ):
            raise make_non_numeric_error(
                repr(name), description, "str" if dtype == np.dtype(object) else dtype
            )
    if _can_cast_to_int64(dataframe):
        array = dataframe.to_numpy(np.int64)
    else:
        is_float32 = all(dtype == np.float32 for dtype in dataframe.dtypes)
        if any(dtype == np.dtype(object) for dtype in dataframe.dtypes):
            dataframe = dataframe.astype(object).where(dataframe.notna(), np.nan)
        array = dataframe.to_numpy(np.float32 if is_float32 else np.float64, na_value=np.nan)
    return np.ascontiguousarray(array if is_dataframe(value) else array[:, 0])


def _can_cast_to_int64(dataframe: Any) -> bool:
    if not all(dtype.kind in "biu" for dtype in dataframe.dtypes) or dataframe.isna().any(
        axis=None
    ):
        return False
    unsigned = (i for i, dtype in enumerate(dataframe.dtypes) if dtype.kind == "u")
    return not any((dataframe.iloc[:, i].to_numpy(np.int64) < 0).any() for i in unsigned)


def is_sparse_dataframe(value: Any) -> bool:
    """Return whether every column of `value` is numeric and sparse, with a fill value of 0."""
    if not is_dataframe(value) or not value.shape[1]:
        return False
    return all(
        hasattr(dtype, "fill_value")
        and dtype.kind in "biuf"
        and isinstance(dtype.fill_value, Real | np.bool_)
        and dtype.fill_value == 0
        for dtype in value.dtypes
    )


def to_coo_arrays(dataframe: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the COO indices and values of a sparse DataFrame. `to_coo` would require SciPy."""
    arrays = [column.array for _, column in dataframe.items()]
    rows = [array.sp_index.to_int_index().indices for array in arrays]
    columns = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    values = np.concatenate([array.sp_values for array in arrays])
    if values.dtype != np.float32:
        values = values.astype(np.float64)
    return np.stack([np.concatenate(rows), columns]), values


def is_numeric(values: Any) -> bool:
    return all(item is None or isinstance(item, Real | Decimal | np.bool_) for item in values)


def make_non_numeric_error(column: str, description: str, type_name: object) -> TypeError:
    return TypeError(
        f"column {column} of {description} has non-numeric type {type_name}; drop it, or encode "
        "it with pandas.get_dummies or pandas.factorize"
    )
