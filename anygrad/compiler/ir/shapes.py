"""The shape functions of graph ops. Each takes its op's arguments, with nodes for the arrays.

They raise `ValueError` if the operands' shapes are incompatible.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

from numpy import broadcast_shapes as broadcast_shapes

from anygrad.backend import Shape, SparseLayout
from anygrad.backend.namespace import SliceKey


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


def get_shape(operand: Shaped | float | None) -> Shape:
    return getattr(operand, "shape", ())


def to_shape(shape: int | Shape) -> Shape:
    return (shape,) if isinstance(shape, int) else shape


def normalize_axes(axis: int | Shape | None, ndim: int) -> Shape:
    """Return `axis` as a tuple of non-negative axes. None selects all of them."""
    return tuple(range(ndim)) if axis is None else tuple(i % ndim for i in to_shape(axis))


def replace_item(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def _require_equal(description: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise ValueError(f"expected {description} {expected}, got {actual}")


def broadcast_operands(*operands: Shaped | float | None) -> Shape:
    return broadcast_shapes(*map(get_shape, operands))


def infer_unary(x: Shaped) -> Shape:
    return x.shape


def infer_binary(x: Shaped | float, y: Shaped | float) -> Shape:
    return broadcast_operands(x, y)


def infer_clip(x: Shaped, min: Shaped | float | None = None, max: Any = None) -> Shape:
    return broadcast_operands(x, min, max)


def infer_arange(
    start: float, stop: float | None = None, step: float = 1, dtype: Any = None
) -> Shape:
    length = start if stop is None else stop - start
    return (max(math.ceil(length / step), 0),)


def infer_eye(n_rows: int, n_cols: int | None = None, k: int = 0, dtype: Any = None) -> Shape:
    return n_rows, n_rows if n_cols is None else n_cols


def infer_reshape(x: Shaped, shape: Shape) -> Shape:
    size = math.prod(x.shape)
    result = tuple(size // -math.prod(shape) if n == -1 else n for n in to_shape(shape))
    _require_equal("a shape with the element count", math.prod(result), size)
    return result


def infer_expand_dims(x: Shaped, axis: int | Shape = 0) -> Shape:
    ndim, sizes = len(x.shape) + len(to_shape(axis)), iter(x.shape)
    axes = normalize_axes(axis, ndim)
    return tuple(1 if i in axes else next(sizes) for i in range(ndim))


def infer_get_slice(x: Shaped, key: SliceKey) -> Shape:
    pairs = zip(x.shape, key, strict=True)
    return tuple(len(range(size)[item]) for size, item in pairs if isinstance(item, slice))


def infer_set_slice(x: Shaped, value: Shaped, key: SliceKey) -> Shape:
    _require_equal("a value of shape", value.shape, infer_get_slice(x, key))
    return x.shape


def infer_windows(x: Shaped, axis: int, size: int, step: int, dilation: int) -> Shape:
    count = (x.shape[axis] - dilation * (size - 1) - 1) // step + 1
    return (*replace_item(x.shape, axis, count), size)


def infer_overlap_add(x: Shaped, axis: int, length: int, step: int, dilation: int) -> Shape:
    return replace_item(x.shape[:-1], axis, length)


def infer_concat(arrays: Sequence[Shaped], axis: int = 0) -> Shape:
    axis %= len(arrays[0].shape)
    shape = replace_item(arrays[0].shape, axis, sum(x.shape[axis] for x in arrays))
    for x in arrays:
        _require_equal("an operand of shape", x.shape, replace_item(shape, axis, x.shape[axis]))
    return shape


def infer_stack(arrays: Sequence[Shaped], axis: int = 0) -> Shape:
    shape = infer_expand_dims(arrays[0], axis)
    return replace_item(shape, axis % len(shape), len(arrays))


def infer_take(x: Shaped, indices: Shaped, axis: int) -> Shape:
    (index_count,) = indices.shape
    return replace_item(x.shape, axis % len(x.shape), index_count)


def infer_take_along_axis(x: Shaped, indices: Shaped, axis: int = -1) -> Shape:
    return broadcast_shapes(replace_item(x.shape, axis % len(x.shape), 1), indices.shape)


def infer_scatter(values: Shaped, index: Shaped, size: int, axis: int, combine: str) -> Shape:
    _require_equal("an index of shape", index.shape, (values.shape[axis],))
    return replace_item(values.shape, axis, size)


def infer_reduction(x: Shaped, axis: int | Shape | None = None, keepdims: bool = False) -> Shape:
    axes = normalize_axes(axis, len(x.shape))
    return tuple(1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes)


def infer_matmul(lhs: Shaped, rhs: Shaped, sparse_operands: Sequence[int] = ()) -> Shape:
    _require_equal("an rhs with the row count", rhs.shape[-2], lhs.shape[-1])
    return (*broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2]), lhs.shape[-2], rhs.shape[-1])


def infer_sparse_product(
    dense: Shaped, row_ranges: Shaped, col_indices: Shaped, values: Shaped, layout: SparseLayout
) -> Shape:
    return layout.width if layout.is_transposed else row_ranges.shape[0], dense.shape[1]


def infer_solver(
    name: str, *matrices: Shaped, full_matrices: bool = True, mode: str = "reduced"
) -> list[Shape]:
    """Return the shape of the success flags, followed by those of `linalg.<name>`'s results."""
    m, n = matrices[0].shape[-2:]
    k = min(m, n)
    matrix_shapes: dict[str, list[Shape]] = {
        "inv": [(n, n)],
        "cholesky": [(n, n)],
        "solve": [matrices[-1].shape[-2:]],
        "slogdet": [(), ()],
        "eigh": [(n,), (n, n)],
        "svd": [(m, m), (k,), (n, n)] if full_matrices else [(m, k), (k,), (k, n)],
        "qr": [(m, m), (m, n)] if mode == "complete" else [(m, k), (k, n)],
    }
    batch_shape = broadcast_shapes(*(x.shape[:-2] for x in matrices))
    return [(*batch_shape, *shape) for shape in ((), *matrix_shapes[name])]
