"""`Rows`: one type for all map-style data, which can be subset without a copy."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import dtypes
from anygrad.core.tensor import Tensor
from anygrad.models import DynamicFFN
from anygrad.nn import Embedding, EmbeddingBag, Linear, Module, Sequential
from anygrad.ops import Generator, as_tensor, randperm, zeros
from anygrad.ops.convert import is_number
from anygrad.training.data import dataframes
from anygrad.training.data.input_array import InputArray
from anygrad.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from anygrad.utils.data.gather import can_gather_batches

Data: TypeAlias = Any
"""An `(inputs, targets)` pair, a DataFrame, a dataset, a DataLoader or `Rows`."""


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """Indexed examples, with their sample weights and column names. Create it with `rows_of`.

    Attributes:
        source: The underlying dataset, or None if `arrays` holds the data.
        arrays: The inputs, followed by the target if `has_target`.
        indices: The index of each row in `source` or `arrays`.
        source_weights: The sample weight of each row of `source` or `arrays`, or None.
        has_target: Whether the last of `arrays` is the target.
    """

    source: Any
    arrays: tuple[InputArray, ...]
    indices: NDArray[np.int64]
    source_weights: NDArray[np.float64] | None = None
    has_target: bool = True
    # Shared with the results of `take`.
    _tensor_cache: dict[Hashable, list[Tensor]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return f"<{len(self)} rows>"

    def take(self, indices: Any) -> Rows:
        """Select rows without copying the data.

        Args:
            indices: Row indices, which may repeat.

        Returns:
            The selected rows, in the order of `indices`.

        Raises:
            IndexError: If an index is out of range.
        """
        return replace(self, indices=self.indices[_to_numpy(indices)])

    def split(self, fraction: float) -> tuple[Rows, Rows]:
        """Split the rows at random, independently of the global seed.

        Args:
            fraction: The fraction of rows to hold out, between 0 and 1.

        Returns:
            The training rows and the held-out rows.

        Raises:
            ValueError: If `fraction` is out of range, or leaves no training row.
        """
        if not is_number(fraction) or not 0 < fraction < 1:
            raise ValueError(f"validation_split must be between 0 and 1, got {fraction!r}")
        holdout_count = max(1, round(len(self) * fraction))
        if holdout_count >= len(self):
            raise ValueError(
                f"validation_split={fraction} leaves none of the {len(self)} rows for training; "
                "use a smaller fraction"
            )
        permutation = randperm(
            len(self), generator=Generator().manual_seed(0), device="cpu"
        ).numpy()
        return self.take(np.sort(permutation[holdout_count:])), self.take(
            np.sort(permutation[:holdout_count])
        )

    def targets(self) -> NDArray[Any]:
        """Return the target of each row, as a NumPy array."""
        if self.source is None:
            return _to_numpy(self.arrays[-1].values)[self.indices]
        if can_gather_batches(self.source):
            base_dataset, source_indices = unwrap_subsets(self.source)
            return _to_numpy(base_dataset.tensors[-1])[source_indices[self.indices]]
        return np.stack([_to_numpy(self.source[i][-1]) for i in self.indices.tolist()])

    def weights(self) -> NDArray[np.float64] | None:
        """Return the sample weight of each row as a NumPy array, or None if unweighted."""
        return None if self.source_weights is None else self.source_weights[self.indices]

    @property
    def inputs(self) -> tuple[InputArray, ...]:
        """The arrays other than the target."""
        return self.arrays[:-1] if self.has_target else self.arrays

    @property
    def feature_names(self) -> dataframes.ColumnNames | None:
        """The column names of the first input, or None unless it is a pandas object."""
        return self.arrays[0].names if self.arrays else None

    def to_dataset(self, model: Module, *, upcast_target: bool = True) -> Any:
        """Convert the rows to a dataset. Raw arrays get the device and float dtype of `model`.

        Args:
            model: The model that consumes the examples.
            upcast_target: Whether raw float targets of a half-precision model are float32.

        Returns:
            A dataset of `(*inputs, target)`, followed by the sample weight if there is one.

        Raises:
            ValueError: If an array has a non-finite value, or indices that the dtype would round.
        """
        base_dataset = self.source
        if base_dataset is None:
            base_dataset = TensorDataset(*self._get_device_tensors(model, upcast_target))
        elif self.source_weights is not None:
            base_dataset = WeightedDataset(base_dataset, self.source_weights)
        is_identity = (
            len(self) == len(base_dataset) and (self.indices == np.arange(len(self))).all()
        )
        if is_identity:
            return base_dataset
        source_indices: Any = (
            self.indices if can_gather_batches(base_dataset) else self.indices.tolist()
        )
        return Subset(base_dataset, source_indices)

    def _get_device_tensors(self, model: Module, upcast_target: bool) -> list[Tensor]:
        reference = get_reference_tensor(model)
        # Integer DataFrame columns are converted to float, unless the model has an embedding.
        embeddings = [m for m in model.modules() if isinstance(m, Embedding | EmbeddingBag)]
        has_embedding = bool(embeddings)
        accepts_sparse = not has_embedding and _is_first_layer_linear(model)
        target_dtype = (
            dtypes.float32 if upcast_target and reference.dtype.is_half else reference.dtype
        )
        key = (reference.backend, reference.dtype, target_dtype, has_embedding, accepts_sparse)
        if key not in self._tensor_cache:
            arrays = [item if accepts_sparse else item.to_dense() for item in self.arrays]
            inputs = arrays[: len(self.inputs)]
            tensors = []
            for array in arrays:
                if array in inputs:
                    is_float_column = array.names is not None and not has_embedding
                    as_float = array.values.is_sparse or is_float_column
                    tensors.append(array.to_device(reference.backend, reference.dtype, as_float))
                else:
                    tensors.append(array.to_device(reference.backend, target_dtype, as_float=False))
            if has_embedding and reference.dtype.is_half:
                index_limit = max(embedding.num_embeddings for embedding in embeddings)
                for array, tensor in zip(inputs, tensors, strict=False):
                    array.require_exact_indices(tensor, index_limit)
            if self.source_weights is not None:
                tensors.append(as_tensor(self.source_weights, device=reference.backend))
            self._tensor_cache[key] = tensors
        return self._tensor_cache[key]


def _is_first_layer_linear(model: Module) -> bool:
    """Return whether a `Linear` receives the input directly. A custom `forward` gives False."""
    forward = model.__class__.forward  # For a compiled module, this is the wrapped class.
    if forward in (Sequential.forward, DynamicFFN.forward):
        return any(map(_is_first_layer_linear, list(model.children())[:1]))
    return forward is Linear.forward


class WeightedDataset(Dataset[tuple[Any, ...]]):
    def __init__(self, dataset: Any, weights: NDArray[np.float64]) -> None:
        self.dataset, self.weights = dataset, weights

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return (*self.dataset[index], self.weights[index])

    def __len__(self) -> int:
        return len(self.dataset)


def rows_of(data: Data, *, target: Any = None, sample_weight: Any = None) -> Rows:
    """Convert map-style data to `Rows`.

    Args:
        data: An `(inputs, targets)` pair, a DataFrame, a map-style dataset or `Rows`.
        target: For a DataFrame, the name of the target column, or a list of names.
        sample_weight: A non-negative weight for each row, or the name of a DataFrame column.

    Returns:
        The rows of `data`.

    Raises:
        TypeError: If `data` is not map-style, a column is non-numeric, or `target` is missing for a
            DataFrame or given for other data.
        ValueError: If a column is missing, row counts or pandas indexes differ, or `sample_weight`
            is invalid.
    """
    data, sample_weight = unpack_dataframe(data, target, sample_weight)
    if isinstance(data, Rows):
        if sample_weight is not None:
            raise ValueError(
                "sample_weight must be None if data is Rows; pass it to rows_of when creating "
                "the Rows"
            )
        return data
    if is_array_tuple(data):
        if len(data) < 2:
            raise make_example_format_error()
        return from_arrays(data, sample_weight, has_target=True)
    if is_iterable_data(data):
        raise TypeError(
            f"data of type {type(data).__name__} is not indexable, so it cannot be split or "
            "weighted; pass arrays, a DataFrame or a map-style dataset, or use validation_data "
            "instead of validation_split"
        )
    if hasattr(data, "shape") or isinstance(data, str | Mapping) or not hasattr(data, "__len__"):
        raise TypeError(
            "data must be a DataLoader, a dataset, a DataFrame or an (inputs, targets) pair, "
            f"got {type(data).__name__}"
        )
    return _from_dataset(data, sample_weight)


def unpack_dataframe(data: Data, target: Any, sample_weight: Any) -> tuple[Data, Any]:
    """Return a DataFrame as `(inputs, targets)` and its weights; other data unchanged."""
    if not dataframes.is_dataframe(data):
        if target is not None or isinstance(sample_weight, str):
            raise TypeError(
                "target and a string sample_weight name columns of a DataFrame, but data has "
                f"type {type(data).__name__}; pass a DataFrame, or data=(inputs, targets) and an "
                "array of weights"
            )
        return data, sample_weight
    if target is None:
        raise TypeError(
            "target is required if data is a DataFrame, got None; pass target= one of the "
            f"columns {dataframes.format_names(data.columns.tolist())}"
        )
    if sample_weight is not None and np.isscalar(sample_weight):
        data, sample_weight = dataframes.split_columns(data, sample_weight, "sample_weight")
    return dataframes.split_columns(data, target, "target"), sample_weight


def from_arrays(columns: Sequence[Any], sample_weight: Any, *, has_target: bool) -> Rows:
    input_count = len(columns) - 1 if has_target else len(columns)
    input_descriptions = (
        ["the input"] if input_count == 1 else [f"input {i}" for i in range(input_count)]
    )
    values_by_description = dict(zip([*input_descriptions, "the target"], columns, strict=False))
    arrays = tuple(
        (InputArray.from_input if description in input_descriptions else InputArray.from_value)(
            value, description
        )
        for description, value in values_by_description.items()
    )
    row_count = len(arrays[0].values)
    for array in arrays:
        if len(array.values) != row_count:
            column_text = f" (column {dataframes.format_names(array.names)})" if array.names else ""
            raise ValueError(
                f"all arrays in data must have the same row count, but {arrays[0].description} "
                f"has {row_count} and {array.description}{column_text} has {len(array.values)}"
            )
    weights = _parse_sample_weight(sample_weight, row_count)
    dataframes.require_same_index(values_by_description | {"sample_weight": sample_weight})
    return Rows(None, arrays, np.arange(row_count), weights, has_target)


def _from_dataset(dataset: Any, sample_weight: Any) -> Rows:
    indices = np.arange(len(dataset))
    weights = _parse_sample_weight(sample_weight, len(dataset))
    if weights is not None and can_gather_batches(dataset):  # Keep one gather per batch.
        base_dataset, source_indices = unwrap_subsets(dataset)
        if len(np.unique(source_indices)) == len(source_indices):
            source_weights = np.zeros(len(base_dataset))
            source_weights[source_indices] = weights
            arrays = tuple(
                InputArray(x, f"tensor {i}", False) for i, x in enumerate(base_dataset.tensors)
            )
            return Rows(None, arrays, source_indices, source_weights)
    return Rows(dataset, (), indices, weights)


def unwrap_subsets(dataset: Any) -> tuple[Any, NDArray[np.int64]]:
    """Return the dataset inside any nested `Subset`s, and the row indices into it."""
    source_indices = np.arange(len(dataset))
    while type(dataset) is Subset:
        parent_indices = np.arange(len(dataset.dataset))
        source_indices, dataset = (
            parent_indices[_to_numpy(dataset.indices)][source_indices],
            dataset.dataset,
        )
    return dataset, source_indices


def _parse_sample_weight(sample_weight: Any, row_count: int) -> NDArray[np.float64] | None:
    if sample_weight is None:
        return None
    array = InputArray.from_value(sample_weight, "sample_weight")
    weights = _to_numpy(array.values).astype(np.float64)
    description = "sample_weight" + (
        f" (column {dataframes.format_names(array.names)})" if array.names else ""
    )
    if len(weights) != row_count or math.prod(weights.shape[1:]) != 1:
        raise ValueError(
            f"{description} must have one value for each of the {row_count} rows, got shape "
            f"{weights.shape}"
        )
    weights = weights.reshape(row_count)
    if (invalid_rows := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))).size:
        row = invalid_rows[0]
        raise ValueError(
            f"{description} must be finite and non-negative, got {weights[row]} in row {row}"
        )
    return weights


def require_same_array_count(training: Data, validation: Data) -> None:
    counts = [len(item.arrays) for item in (training, validation) if isinstance(item, Rows)]
    if len(set(counts) - {0}) > 1:
        raise ValueError(
            f"data has {counts[0]} arrays, but validation_data has {counts[1]}; "
            "for validation weights, pass anygrad.training.rows_of(pair, sample_weight=weights)"
        )


def is_iterable_data(data: Data) -> bool:
    return isinstance(data, DataLoader | IterableDataset)


def is_array_tuple(data: Data) -> bool:
    """Return whether `data` is a tuple, or a list of two arrays. Other lists are datasets."""
    if isinstance(data, list):
        return len(data) == 2 and all(hasattr(item, "shape") for item in data)
    return isinstance(data, tuple) and len(data) > 0


def make_example_format_error() -> TypeError:
    return TypeError(
        "each example in data must be (input, target) or (*inputs, target), and the targets of a "
        "batch must collate to one tensor"
    )


def require_module(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def get_reference_tensor(model: Module) -> Tensor:
    """Return a tensor with the device and float dtype of `model`."""
    require_module(model)
    tensors = (*model.parameters(), *model.buffers(), zeros(()))
    return next(tensor for tensor in tensors if tensor.is_floating_point())


def _to_numpy(values: Any) -> NDArray[Any]:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype.is_half else values).numpy(force=True)
    array = np.asarray(values)
    return array if array.size else array.astype(np.int64)
