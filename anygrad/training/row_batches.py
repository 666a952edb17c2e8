"""A model's output and its target, with the axis along which each tensor holds the rows."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Backend
from anygrad.core import pytree
from anygrad.core.tensor import Tensor, wrap_array
from anygrad.nn import Parameter
from anygrad.ops import as_tensor, cat, stack

_MAX_LAYOUT_COUNT = 8


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to each tensor in nested containers, dataclasses and plain objects."""

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        attributes = {} if callable(leaf) else getattr(leaf, "__dict__", {})
        if not any(isinstance(value, Tensor) for value in pytree.tree_leaves(attributes)):
            return leaf
        vars(result := copy.copy(leaf)).update(map_tensors(function, attributes))
        return result

    return pytree.tree_map(map_leaf, tree)


def list_tensors(tree: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, tree)
    return tensors


def find_row_axes(output: Any, row_count: int) -> list[int | None]:
    """Return the row axis of each tensor of `output`, and then of the target; None if it has none.

    An output in which no axis has size `row_count` may be flattened, as in `(N * T, C)`.
    """
    shapes = [() if isinstance(x, Parameter) else tuple(x.shape) for x in list_tensors(output)]
    if any(row_count in shape for shape in shapes):
        return [*(shape.index(row_count) if row_count in shape else None for shape in shapes), 0]
    return [*(0 if shape and shape[0] % row_count == 0 else None for shape in shapes), 0]


@dataclass(frozen=True)
class RowBatch:
    """The arguments of a loss or a metric, as tensors that can be indexed and concatenated by row.

    With `is_interleaved`, a flattened output is `(T * N, ...)`, and otherwise `(N * T, ...)`.
    """

    structure: Any
    tensors: list[Any]
    row_axes: list[int | None]
    weights: NDArray[np.float64] | None = None
    is_interleaved: bool = False

    @classmethod
    def from_arguments(
        cls,
        output: Any,
        target: Tensor,
        row_axes: list[int | None],
        weights: NDArray[np.float64] | None = None,
        is_interleaved: bool = False,
    ) -> RowBatch:
        """Copy the tensors, since a model or a dataset may reuse their memory."""
        placeholder = _get_placeholder()
        if isinstance(output, Tensor):  # Fast path: this runs once per batch.
            structure, tensors = (placeholder, placeholder), [output, target]
        else:
            structure = map_tensors(lambda _: placeholder, (output, target))
            tensors = list_tensors((output, target))
        return cls(structure, list(map(_copy_tensor, tensors)), row_axes, weights, is_interleaved)

    @property
    def row_count(self) -> int:
        return len(self.tensors[-1])

    def count_bytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors)

    def get_row_shapes(self) -> list[tuple[int, ...]]:
        """Return the shapes that must be equal for batches to be concatenated."""
        return [
            (*tensor.shape[:axis], tensor.shape[axis] // self.row_count, *tensor.shape[axis + 1 :])
            for tensor, axis in zip(self.tensors, self.row_axes, strict=True)
            if axis is not None
        ]

    def list_layouts(self) -> list[RowBatch]:
        """Return this batch, and a copy for each other axis of the output that may hold rows."""
        candidates = map(self._list_candidate_axes, self.tensors[:-1], self.row_axes)
        layouts = islice(product(*candidates), _MAX_LAYOUT_COUNT)
        return [replace(self, row_axes=[*axes, 0]) for axes in layouts]

    def _list_candidate_axes(self, tensor: Tensor, row_axis: int | None) -> Sequence[int | None]:
        if row_axis is None or tensor.shape[row_axis] != self.row_count:
            return [row_axis]
        axes = [axis for axis, size in enumerate(tensor.shape) if size == self.row_count]
        if len(tensor) > self.row_count and len(tensor) % self.row_count == 0:
            axes.append(0)  # Axis 0 may be flattened from the rows and another axis.
        return axes

    def get_arguments(self) -> tuple[Any, Tensor]:
        remaining = iter(self.tensors)
        return map_tensors(lambda _: next(remaining), self.structure)

    def move_to(self, device: Backend | str) -> RowBatch:
        if all(tensor.backend is device for tensor in self.tensors):
            return self
        return replace(self, tensors=[tensor.to(device) for tensor in self.tensors])

    def select_rows(self, indices: NDArray[np.int64]) -> RowBatch:
        def select_tensor_rows(tensor: Tensor, axis: int | None) -> Tensor:
            if axis is None:
                return tensor
            row_size = tensor.shape[axis] // self.row_count
            if self.is_interleaved:
                expanded = (np.arange(row_size)[:, None] * self.row_count + indices).ravel()
            else:
                expanded = (indices[:, None] * row_size + np.arange(row_size)).ravel()
            return tensor.index_select(axis, as_tensor(expanded, device=tensor.backend))

        weights = None if self.weights is None else self.weights[indices]
        tensors = list(map(select_tensor_rows, self.tensors, self.row_axes))
        return replace(self, tensors=tensors, weights=weights)


def concatenate_batches(batches: Sequence[RowBatch]) -> RowBatch:
    """Concatenate `batches`. A tensor with no row axis, such as an auxiliary loss, is averaged."""
    first, row_counts = batches[0], np.array([batch.row_count for batch in batches])

    def concatenate_tensors(parts: Sequence[Tensor], axis: int | None) -> Tensor:
        if axis is not None and first.is_interleaved:
            pairs = zip(parts, row_counts.tolist(), strict=True)
            unflattened = [part.unflatten(axis, (-1, count)) for part, count in pairs]
            return cat(unflattened, axis + 1).flatten(axis, axis + 1)
        if axis is not None:
            return _concatenate_dense(parts, axis)
        if not parts[0].is_floating_point() or len({part.shape for part in parts}) > 1:
            return parts[0]
        fractions = as_tensor(row_counts / row_counts.sum(), device=parts[0].backend)
        return (stack(parts, -1) * fractions).sum(-1).to(parts[0].dtype)

    columns = zip(*(batch.tensors for batch in batches), strict=True)
    weights = [batch.weights for batch in batches if batch.weights is not None]
    tensors = list(map(concatenate_tensors, columns, first.row_axes))
    return replace(first, tensors=tensors, weights=np.concatenate(weights) if weights else None)


@cache
def _get_placeholder() -> Tensor:
    return as_tensor(0, device="cpu")


def _copy_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor.detach().clone()`, without the dispatch overhead if it is dense."""
    if tensor.is_sparse:
        return tensor.detach().clone()
    backend = tensor.backend
    return wrap_array(backend.call(backend.xp.copy, tensor.array), backend)


def _concatenate_dense(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Return `cat(parts, axis)`, without type promotion if `parts` are dense and of one dtype."""
    backend, dtype = parts[0].backend, parts[0].dtype
    if any(x.is_sparse or x.backend is not backend or x.dtype is not dtype for x in parts):
        return cat(parts, axis)
    return wrap_array(backend.call(backend.xp.concat, [x.array for x in parts], axis=axis), backend)
