"""The array API namespace on tensors, which makes VJP rules differentiable."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from anygrad import ops
from anygrad.backend import Backend, Bounds, DType, Namespace, SparseLayout, dtypes
from anygrad.backend.namespace import SliceKey
from anygrad.core.tensor import Tensor
from anygrad.ops import array_api, convert, indexing, shape, sparse, windows
from anygrad.ops.mutation import copy_

_CREATION_FUNCTIONS = ("arange", "asarray", "empty", "eye", "full", "ones", "zeros")


class TensorNamespace(Namespace):
    """The backend primitives and all array API functions. Indices must be in range."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        if name in dtypes.DTYPES_BY_NAME:
            return dtypes.DTYPES_BY_NAME[name]
        function = getattr(array_api if name in array_api.__all__ else ops, name)
        return partial(function, device=self._backend) if name in _CREATION_FUNCTIONS else function

    def astype(self, x: Tensor, dtype: DType) -> Tensor:
        return convert.cast_tensor(x, dtype)

    def check(self, values: Tensor, bounds: Bounds) -> Tensor:
        return convert.check_bounds(values, bounds=bounds)

    def copy(self, x: Tensor) -> Tensor:
        return convert.clone(x)

    def erf(self, x: Tensor) -> Tensor:
        return ops.erf(x)

    def matrix_exp(self, x: Tensor) -> Tensor:
        return ops.matrix_exp(x)

    def get_slice(self, x: Tensor, key: SliceKey) -> Tensor:
        return shape.slice_tensor(x, key)

    def set_slice(self, x: Tensor, value: Tensor, key: SliceKey) -> Tensor:
        result = convert.clone(x)
        copy_(shape.slice_tensor(result, key), value)
        return result

    def windows(self, x: Tensor, axis: int, size: int, step: int, dilation: int) -> Tensor:
        if size == step and dilation == 1:  # A view, whose gradient needs no `overlap_add`.
            count = x._shape[axis] // size
            if x._shape[axis] > count * size:
                x = x.narrow(axis, 0, count * size)
            return x.unflatten(axis, (count, size)).movedim(axis + 1, -1)
        return windows.extract_windows(x, axis, size, step, dilation)

    def overlap_add(self, x: Tensor, axis: int, length: int, step: int, dilation: int) -> Tensor:
        return windows.overlap_add(x, axis, length, step, dilation)

    def sparse_product(
        self,
        dense: Tensor,
        row_ranges: Tensor,
        col_indices: Tensor,
        values: Tensor,
        layout: SparseLayout,
    ) -> Tensor:
        return sparse.sparse_product(dense, row_ranges, col_indices, values, layout=layout)

    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        return indexing.take(x, index, axis=axis)

    def scatter(
        self, values: Tensor, index: Tensor, size: int, axis: int, reduce_op: Literal["sum", "max"]
    ) -> Tensor:
        return indexing.scatter_sum(values, index, size=size, axis=axis)
