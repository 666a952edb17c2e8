"""NumPy's array API, with fast paths for the functions that training calls most."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from anygrad.backend import Array, Namespace, Shape, SparseLayout, philox
from anygrad.backend.extern import ExternOp
from anygrad.backend.namespace import MAX_FLOAT32_SCATTER_INDICES
from anygrad.backend.weight_layout import prefers_column_major
from anygrad_numpy import eager_sparse
from anygrad_numpy.kernels import (
    eager,
    matmul_eager,
    pointwise_eager,
    pointwise_random,
    pointwise_update,
    reduction,
    scatter,
)

# NumPy's summation is pairwise only along contiguous memory, and is sequential along other axes.
_MAX_SEQUENTIAL_SUM_SIZE = 128
_SUM_BLOCK_COUNT = 16
# BLAS sums a long contraction sequentially too.
_MAX_CONTRACTION_SIZE, _CONTRACTION_BLOCK_SIZE = 2**16, 2**13
_MIN_SIZE_FOR_SPLIT_MAX = 4096
_INT_DTYPE_BY_ITEMSIZE = {2: np.int16, 4: np.int32, 8: np.int64}
_HALF, _DOUBLE = np.dtype(np.float16), np.dtype(np.float64)
_MAX_SPLIT_MAX_WINDOW = 9
_MAX_SMALL_ARRAY_SIZE = 2**14
_MAX_GEMV_ROWS = 1024
_MAX_BYTE_SEARCH_SIZE = 2**13
_ONES = {np.dtype(dtype): np.ones(_MAX_GEMV_ROWS, dtype) for dtype in (np.float32, np.float64)}
_sum: Any = np.add.reduce
_max: Any = np.maximum.reduce
_min: Any = np.minimum.reduce


def _get_sequential_axes(x: Array, axes: Shape) -> list[int]:
    """Return those of `axes` that are not part of the innermost contiguous run of memory."""
    by_stride = sorted((abs(x.strides[i]), i) for i in range(x.ndim) if x.shape[i] > 1)
    run_bytes = by_stride[0][0]
    while by_stride and by_stride[0][0] == run_bytes > 0 and by_stride[0][1] in axes:
        run_bytes *= x.shape[by_stride.pop(0)[1]]
    return [axis for _, axis in by_stride if axis in axes]


def _sum_in_blocks(x: Array, axes: Shape) -> Array:
    """Sum over the non-negative `axes` with `keepdims=True`. The result may be float64.

    The longest sequentially summed axis is split into blocks. They are added elementwise, which
    also lengthens NumPy's inner loop, and their sum is reduced in float64.
    """
    sequential = _get_sequential_axes(x, axes) if x.size > _MAX_SEQUENTIAL_SUM_SIZE else []
    if math.prod([x.shape[axis] for axis in sequential]) <= _MAX_SEQUENTIAL_SUM_SIZE:
        return _sum(x, axes, None, None, True)
    axis = max(sequential, key=x.shape.__getitem__)
    block_count, leading = min(_SUM_BLOCK_COUNT, x.shape[axis]), (slice(None),) * axis
    block_length, remainder = divmod(x.shape[axis], block_count)
    blocks = x[(*leading, slice(remainder, None))].reshape(
        *x.shape[:axis], block_count, block_length, *x.shape[axis + 1 :]
    )
    total = _sum_in_blocks(_sum(blocks, axis).astype(np.float64, copy=False), axes)
    if remainder:
        total += _sum_in_blocks(x[(*leading, slice(remainder))], axes)
    return total


def _matmul_in_blocks(a: Array, b: Array) -> Array:
    """Return `a @ b`, with the products of blocks of the contraction summed in float64."""
    dtype = np.result_type(a, b)
    block_dtype, total = np.promote_types(dtype, np.float32), np.float64(0)
    for start in range(0, a.shape[-1], _CONTRACTION_BLOCK_SIZE):
        block = slice(start, start + _CONTRACTION_BLOCK_SIZE)
        total = total + np.matmul(a[..., block], b[..., block, :], dtype=block_dtype)
    return total.astype(dtype)


class NumpyNamespace(Namespace):
    def __init__(self) -> None:
        super().__init__(np)

    def reshape(self, x: Array, shape: Shape) -> Array:
        return x.reshape(shape)

    def permute_dims(self, x: Array, axes: Shape) -> Array:
        return x.transpose(axes)

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        if x.size == 1:  # The gradient of a full reduction, which occurs in every step.
            return np.ndarray(shape, x.dtype, np.asarray(x), 0, (0,) * len(shape))
        return np.broadcast_to(x, shape)

    def astype(self, x: Array, dtype: Any) -> Array:
        return x.astype(dtype)

    def erf(self, x: Array) -> Array:
        if x.itemsize == 2:  # In half precision, each term of the polynomial would be rounded.
            return super().erf(x.astype(np.float32)).astype(x.dtype)
        return super().erf(x)

    def copy(self, x: Array) -> Array:
        if x.flags.c_contiguous:
            return np.array(x, order="C")
        # A column-major weight, or a batch of its per-sample gradients, is slow to transpose.
        if x.ndim < 4 and prefers_column_major(x.shape[-2:]):
            return np.array(x, order="K")
        result = pointwise_eager.copy_in_order(x, tuple(range(x.ndim)))
        return np.array(x, order="C") if result is None else result

    def take(self, x: Array, index: Array, axis: int) -> Array:
        # `ndarray.take` would first copy the whole of a strided array.
        return x.take(index, axis) if x.flags.c_contiguous else x[(slice(None),) * axis + (index,)]

    def matmul(self, a: Array, b: Array) -> Array:
        size, ndim = a.size, a.ndim
        if ndim > 2 and a.shape[-1] == 1 == b.shape[-2]:  # As in per-sample gradients.
            return a * b
        is_large = size * b.shape[-1] >= matmul_eager.MIN_MAC_COUNT
        if is_large and (product := matmul_eager.try_matmul(a, b)) is not None:
            return product
        # `dot` has less overhead, but treats a one-element operand as a scale factor, and then
        # omits `0 * inf`.
        if (
            ndim == 2 == b.ndim
            and 1 < size <= _MAX_SMALL_ARRAY_SIZE
            and 1 < b.size <= _MAX_SMALL_ARRAY_SIZE
        ):
            return a.dot(b)
        if a.shape[-1] > _MAX_CONTRACTION_SIZE and a.dtype.kind == "f" and a.itemsize < 8:
            return _matmul_in_blocks(a, b)
        return np.matmul(a, b)

    def matmul_add(self, a: Array, b: Array, bias: Array) -> Array:
        is_large = a.size * len(bias) >= matmul_eager.MIN_MAC_COUNT
        if is_large and (result := matmul_eager.try_matmul(a, b, bias)) is not None:
            return result
        return self.matmul(a, b) + bias

    def sum(self, x: Array, axis: Shape | int | None = None, keepdims: bool = False) -> Array:
        dtype, size = x.dtype, x.size
        is_small = size <= _MAX_SMALL_ARRAY_SIZE
        if is_small and axis == (0,) and x.ndim == 2 and not keepdims and dtype in _ONES:
            # A bias gradient. Use GEMV, because NumPy's reduction restarts its inner loop for each
            # row.
            if (row_count := len(x)) == 1:
                return x[0].copy()
            if 1 < row_count <= _MAX_SEQUENTIAL_SUM_SIZE:
                return _ONES[dtype][:row_count].dot(x)
            if 1 < row_count <= _MAX_GEMV_ROWS:
                return _ONES[_DOUBLE][:row_count].dot(x).astype(dtype)
        if dtype == _HALF:
            return _sum(x, axis, np.float64, None, keepdims).astype(_HALF)
        if size <= _MAX_SEQUENTIAL_SUM_SIZE or dtype.kind != "f":
            return _sum(x, axis, None, None, keepdims)
        if is_small and axis == (x.ndim - 1,) and x.flags.c_contiguous:  # The sum is pairwise.
            return _sum(x, axis, None, None, keepdims)
        requested_axes = (
            range(x.ndim) if axis is None else (axis,) if isinstance(axis, int) else axis
        )
        axes = tuple([i % x.ndim for i in requested_axes])
        if (total := reduction.try_sum(x, axes)) is not None:
            return total if keepdims else total.squeeze(axes)
        is_pairwise = x.flags.c_contiguous and (len(axes) == x.ndim or axes == (x.ndim - 1,))
        if is_pairwise or math.prod([x.shape[i] for i in axes]) <= _MAX_SEQUENTIAL_SUM_SIZE:
            return _sum(x, axis, None, None, keepdims)
        total = _sum_in_blocks(x, axes).astype(x.dtype, copy=False)
        return total if keepdims else total.squeeze(axes)

    def max(self, x: Array, axis: Shape | int | None = None, keepdims: bool = False) -> Array:
        if (
            x.size > _MIN_SIZE_FOR_SPLIT_MAX
            and type(axis) is tuple
            and 1 < math.prod(x.shape[a] for a in axis) <= _MAX_SPLIT_MAX_WINDOW
        ):
            # NumPy's reduction would restart its inner loop every few elements.
            for a in axis:
                x = functools.reduce(np.maximum, np.split(x, x.shape[a], a))
            return x if keepdims else x.squeeze(axis)
        return _max(x, axis, None, None, keepdims)

    def min(self, x: Array, axis: Shape | int | None = None, keepdims: bool = False) -> Array:
        return _min(x, axis, None, None, keepdims)

    def windows(self, x: Array, axis: int, size: int, step: int, dilation: int) -> Array:
        all_windows = np.lib.stride_tricks.sliding_window_view(x, dilation * (size - 1) + 1, axis)
        return all_windows[
            (slice(None),) * axis + (slice(None, None, step), ..., slice(None, None, dilation))
        ]

    def scatter(
        self, values: Array, index: Array, size: int, axis: int, combine: Literal["sum", "max"]
    ) -> Array:
        upcast_values = values.astype(np.float32) if values.dtype == _HALF else values
        if (
            index.size > MAX_FLOAT32_SCATTER_INDICES
            and combine == "sum"
            and upcast_values.dtype.kind == "f"
        ):
            upcast_values = upcast_values.astype(np.float64, copy=False)
        if combine == "sum" and axis == 0:
            sums = scatter.try_sum_rows(upcast_values, index, size)
            if sums is not None:
                return sums.astype(values.dtype, copy=False)
        # `ufunc.at` is fast only on 1-D arrays.
        outer_shape, inner_shape = values.shape[:axis], values.shape[axis + 1 :]
        outer, inner = np.arange(math.prod(outer_shape)), np.arange(math.prod(inner_shape))
        flat_index = (outer[:, None] * size + index)[:, :, None] * inner.size + inner
        result = np.zeros((*outer_shape, size, *inner_shape), upcast_values.dtype)
        ufunc = np.add if combine == "sum" else np.maximum
        ufunc.at(result.reshape(-1), flat_index.reshape(-1), upcast_values.reshape(-1))
        return result.astype(values.dtype, copy=False)

    def sparse_product(
        self,
        dense: Array,
        row_ranges: Array,
        col_indices: Array,
        values: Array,
        layout: SparseLayout,
    ) -> Array:
        return eager_sparse.sparse_product(dense, row_ranges, col_indices, values, layout=layout)

    fuse_pointwise, min_fused_size = pointwise_eager.call_fused, pointwise_eager.MIN_FUSED_SIZE
    make_update_kernel = staticmethod(pointwise_update.make_update_kernel)

    def fuse_reductions(self, function: Callable[..., Any], *args: Any) -> Any:
        result = reduction.try_fused_reduction(function, *args)
        return function(self, *args) if result is None else result

    def supports_extern(self, op: ExternOp, *operands: Array) -> bool:
        return eager.supports_extern(op, operands)

    def extern(self, op: ExternOp, *operands: Array) -> tuple[Array, ...]:
        return eager.run_extern(op, operands)

    def uniform(self, key: int, counter: int, shape: Shape, dtype: Any) -> Array:
        if (samples := pointwise_random.try_uniform(key, counter, shape, dtype)) is not None:
            return samples
        bit_generator = np.random.Philox(key=key % philox.WORD_MODULUS, counter=counter)
        return np.random.Generator(bit_generator).random(shape, dtype)

    def chain(self, grad: Array, derivative: Array) -> Array:
        product = grad * derivative
        is_nan = product != product
        # On a small array, a byte search has less overhead than a NumPy function.
        has_nan = 1 in is_nan.tobytes() if is_nan.size <= _MAX_BYTE_SEARCH_SIZE else is_nan.any()
        return super().chain(grad, derivative) if has_nan else product

    def mask(self, x: Array, keep: Array) -> Array:
        # `where` branches on each element and is ten times slower. Multiplying the bit patterns as
        # integers also zeroes NaN.
        return (x.view(_INT_DTYPE_BY_ITEMSIZE[x.itemsize]) * keep).view(x.dtype)
