"""Batching rules: a namespace whose arrays have one example's shape but hold a whole batch.

Rules are defined per array function, not per op, so ops and their VJPs are vectorized unchanged. A
function without a rule falls back to a loop over the batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

from anygrad.backend import Array, Namespace, Shape
from anygrad.backend.array_operators import OperatorMixin
from anygrad.backend.dtypes import DTYPES_BY_NAME
from anygrad.backend.extern import ExternOp
from anygrad.backend.namespace import SliceKey
from anygrad.compiler.ir.ops import Tag, select_ops
from anygrad.core.pytree import map_arguments

# The last four are pointwise, but are traced through their bodies and so have no `OpDef`.
_ELEMENTWISE_OPS = " ".join([*select_ops(Tag.POINTWISE), "chain", "copy", "mask", "zeros_like"])
_MULTI_AXIS_OPS = "all any count_nonzero flip max mean min prod std sum var"
_SINGLE_AXIS_OPS = "argmax argmin argsort cumulative_prod cumulative_sum expand_dims sort squeeze"
_DYNAMIC_SHAPE_OPS = "nonzero unique_all unique_counts unique_inverse unique_values"
_KEY_HASH_MULTIPLIERS = (0x9E3779B97F4A7C15, 0x2545F4914F6CDD1D)


def make_value_access_error() -> RuntimeError:
    return RuntimeError(
        "cannot read, print, branch on or transfer the values of a batched tensor under vmap, or "
        "use it outside the mapped function; use where() instead of a branch, and return the "
        "tensors that you need"
    )


class BatchedArray(OperatorMixin):
    """One example's array. `inner` has a leading batch axis, unless `is_shared` (unbatched)."""

    __slots__ = ("xp", "inner", "is_shared", "shape", "ndim", "dtype")

    def __init__(self, xp: BatchedNamespace, inner: Array, is_shared: bool = False) -> None:
        self.xp, self.inner, self.is_shared = xp, inner, is_shared
        self.shape: Shape = inner.shape if is_shared else inner.shape[1:]
        self.ndim, self.dtype = len(self.shape), inner.dtype

    @property
    def mT(self) -> BatchedArray:
        return self.xp.permute_dims(self, (*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def __bool__(self) -> bool:
        if not self.is_shared:
            raise make_value_access_error()
        return bool(self.inner)


class BatchedNamespace:
    """Runs each function on a batch of `size`, through the namespace `inner`."""

    def __init__(self, inner: Namespace, size: int, randomness: str) -> None:
        self.inner, self.size, self._randomness = inner, size, randomness

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.inner, name)
        return (
            attribute
            if name in DTYPES_BY_NAME or not callable(attribute)
            else partial(self.call, name)
        )

    def call(self, name: str, /, *args: Any, **options: Any) -> Any:
        function = getattr(self.inner, name)
        if all(x.is_shared for x in _iter_batched_arrays((*args, *options.values()))):
            return self._wrap_result(
                _call_unwrapped(function, attrgetter("inner"), args, options), True
            )
        rule = _BATCHING_RULES.get(name, _loop_over_batch)
        return self._wrap_result(rule(self, function, *args, **options), False)

    def _wrap_result(self, result: Any, is_shared: bool) -> Any:
        if not isinstance(result, tuple | list):
            return BatchedArray(self, result, is_shared)
        return getattr(result, "_make", tuple)([self._wrap_result(x, is_shared) for x in result])

    def matmul_add(self, a: Array, b: Array, bias: Array) -> Array:
        return self.matmul(a, b) + bias

    def fuse_pointwise(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self, *args)

    def fuse_reductions(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self, *args)

    def supports_extern(self, op: ExternOp, *operands: Array) -> bool:
        return False

    def uniform(self, key: int, counter: int, shape: Shape, dtype: Any) -> BatchedArray:
        if self._randomness == "error":
            raise RuntimeError(
                "the function under vmap generates random numbers, but randomness='error'; pass "
                "randomness='different' or 'same', or call model.eval() to disable dropout"
            )
        if self._randomness == "same":
            return self.call("uniform", key, counter, shape, dtype)
        # The generator advanced its counter for only one example, so derive a separate stream for
        # the batch.
        key = (key * _KEY_HASH_MULTIPLIERS[0] + (counter + 1) * _KEY_HASH_MULTIPLIERS[1]) % 2**63
        return BatchedArray(self, self.inner.uniform(key, 0, (self.size, *shape), dtype))

    def to_physical(self, x: BatchedArray) -> Array:
        """Return `x` with a leading batch axis, broadcasting it if it is unbatched."""
        return self.inner.broadcast_to(x.inner, (self.size, *x.shape)) if x.is_shared else x.inner

    def align_rank(self, x: BatchedArray, ndim: int) -> Array:
        """Return `x.inner`, reshaped to broadcast against batched arrays of logical rank `ndim`."""
        if x.is_shared or x.ndim == ndim:
            return x.inner
        return self.inner.reshape(x.inner, (self.size, *(1,) * (ndim - x.ndim), *x.shape))

    def move_axis(self, array: Array, source: int, target: int) -> Array:
        axes = [axis for axis in range(array.ndim) if axis != source]
        return self.inner.permute_dims(array, (*axes[:target], source, *axes[target:]))


ArrayFunction = Callable[..., Any]


def _iter_batched_arrays(arg: Any) -> Iterator[BatchedArray]:
    if type(arg) is BatchedArray:
        yield arg
    elif type(arg) in (tuple, list):
        for item in arg:
            yield from _iter_batched_arrays(item)


def _call_unwrapped(
    function: ArrayFunction,
    unwrap: Callable[[BatchedArray], Array],
    args: Any,
    options: dict[str, Any],
) -> Any:
    converters: dict[type, ArrayFunction] = {BatchedArray: unwrap}
    return function(
        *map_arguments(args, converters),
        **{name: map_arguments(x, converters) for name, x in options.items()},
    )


def _loop_over_batch(
    xp: BatchedNamespace, function: ArrayFunction, *args: Any, **options: Any
) -> Any:
    def select_example(i: int, x: BatchedArray) -> Array:
        key: SliceKey = (i, *(slice(0, size, 1) for size in x.shape))
        return x.inner if x.is_shared else xp.inner.get_slice(x.inner, key)

    results = [
        _call_unwrapped(function, partial(select_example, i), args, options) for i in range(xp.size)
    ]
    if not isinstance(results[0], tuple | list):
        return xp.inner.stack(results, axis=0)
    outputs = [
        xp.inner.stack(output_examples, axis=0) for output_examples in zip(*results, strict=True)
    ]
    return getattr(results[0], "_make", tuple)(outputs)


def _batch_elementwise(
    xp: BatchedNamespace, function: ArrayFunction, *args: Any, **options: Any
) -> Any:
    ndim = max(x.ndim for x in _iter_batched_arrays((*args, *options.values())))
    return _call_unwrapped(function, partial(xp.align_rank, ndim=ndim), args, options)


def _to_physical_axis(axis: Any) -> Any:
    if isinstance(axis, tuple):
        return tuple(map(_to_physical_axis, axis))
    return axis + 1 if axis >= 0 else axis


def _batch_multi_axis_op(
    xp: BatchedNamespace, function: ArrayFunction, x: BatchedArray, axis: Any = None, **options: Any
) -> Array:
    axis = tuple(range(x.ndim)) if axis is None else axis
    return function(x.inner, axis=_to_physical_axis(axis), **options)


def _batch_single_axis_op(
    xp: BatchedNamespace, function: ArrayFunction, x: BatchedArray, **options: Any
) -> Array:
    if options.get("axis") is None:  # The meaning of `axis=None` depends on the function.
        return _loop_over_batch(xp, function, x, **options)
    return _batch_multi_axis_op(xp, function, x, **options)


def _batch_window_op(
    xp: BatchedNamespace, function: ArrayFunction, x: BatchedArray, axis: int, *rest: int
) -> Array:
    return function(x.inner, axis + 1, *rest)


def _batch_concat(
    xp: BatchedNamespace, function: ArrayFunction, arrays: Any, axis: int = 0
) -> Array:
    return function(tuple(map(xp.to_physical, arrays)), axis=_to_physical_axis(axis))


def _reject_dynamic_shape(
    xp: BatchedNamespace, function: ArrayFunction, *args: Any, **options: Any
) -> Array:
    raise RuntimeError(
        "vmap does not support ops whose output shape depends on values, such as nonzero, unique "
        "and boolean indexing; use where() or masked_fill()"
    )


def _batch_reshape(
    xp: BatchedNamespace, function: ArrayFunction, x: BatchedArray, shape: Shape
) -> Array:
    return function(x.inner, (xp.size, *shape))


def _batch_permute_dims(
    xp: BatchedNamespace, function: ArrayFunction, x: BatchedArray, axes: Shape
) -> Array:
    return function(x.inner, (0, *_to_physical_axis(tuple(axes))))


def _batch_broadcast_to(
    xp: BatchedNamespace, function: ArrayFunction, x: BatchedArray, shape: Shape
) -> Array:
    return function(xp.align_rank(x, len(shape)), (xp.size, *shape))


def _batch_get_slice(
    xp: BatchedNamespace, function: ArrayFunction, x: BatchedArray, key: SliceKey
) -> Array:
    return function(x.inner, (slice(0, xp.size, 1), *key))


def _batch_set_slice(
    xp: BatchedNamespace,
    function: ArrayFunction,
    x: BatchedArray,
    value: BatchedArray,
    key: SliceKey,
) -> Array:
    return function(xp.to_physical(x), xp.to_physical(value), (slice(0, xp.size, 1), *key))


def _batch_matmul(
    xp: BatchedNamespace, function: ArrayFunction, a: BatchedArray, b: BatchedArray
) -> Array:
    if min(a.ndim, b.ndim) < 2:
        return _loop_over_batch(xp, function, a, b)
    if b.is_shared and b.ndim == 2:  # One large matmul is faster than a batched one.
        rows = xp.inner.reshape(a.inner, (math.prod(a.inner.shape[:-1]), a.shape[-1]))
        return xp.inner.reshape(function(rows, b.inner), (*a.inner.shape[:-1], b.shape[1]))
    is_outer = a.shape[-1] == b.shape[-2] == 1  # As in a layer's per-example weight gradient.
    return _batch_elementwise(xp, xp.inner.multiply if is_outer else function, a, b)


def _batch_take_along_axis(
    xp: BatchedNamespace,
    function: ArrayFunction,
    x: BatchedArray,
    index: BatchedArray,
    axis: int = -1,
) -> Array:
    return function(xp.to_physical(x), xp.to_physical(index), axis=_to_physical_axis(axis))


def _merge_batch_dim(xp: BatchedNamespace, x: BatchedArray, axis: int) -> Array:
    """Return the examples of `x` concatenated along `axis`."""
    shape = (*x.shape[:axis], xp.size * x.shape[axis], *x.shape[axis + 1 :])
    return xp.inner.reshape(xp.move_axis(xp.to_physical(x), 0, axis), shape)


def _split_batch_dim(xp: BatchedNamespace, array: Array, axis: int, length: int) -> Array:
    """Invert `_merge_batch_dim`, for examples of size `length` along `axis`."""
    shape = (*array.shape[:axis], xp.size, length, *array.shape[axis + 1 :])
    return xp.move_axis(xp.inner.reshape(array, shape), axis, 0)


def _merge_batch_indices(xp: BatchedNamespace, index: BatchedArray, length: int) -> Array:
    """Convert per-example indices into an axis of `length` to indices into the merged axis."""
    offsets = xp.inner.arange(xp.size, dtype=xp.inner.int64) * length
    return _merge_batch_dim(
        xp, BatchedArray(xp, index.inner + xp.inner.reshape(offsets, (xp.size, 1))), 0
    )


def _batch_take(
    xp: BatchedNamespace, function: ArrayFunction, x: BatchedArray, index: BatchedArray, axis: int
) -> Array:
    if index.is_shared:
        return function(x.inner, index.inner, axis=_to_physical_axis(axis))
    axis %= x.ndim
    if x.is_shared:
        gathered = function(x.inner, _merge_batch_dim(xp, index, 0), axis=axis)
    else:
        gathered = function(
            _merge_batch_dim(xp, x, axis), _merge_batch_indices(xp, index, x.shape[axis]), axis=axis
        )
    return _split_batch_dim(xp, gathered, axis, index.shape[0])


def _batch_scatter(
    xp: BatchedNamespace,
    function: ArrayFunction,
    values: BatchedArray,
    index: BatchedArray,
    size: int,
    axis: int,
    combine: str,
) -> Array:
    if index.is_shared:
        return function(values.inner, index.inner, size, axis + 1, combine)
    merged = _merge_batch_dim(xp, values, axis), _merge_batch_indices(xp, index, size)
    return _split_batch_dim(xp, function(*merged, xp.size * size, axis, combine), axis, size)


_RULES_BY_OP_GROUP: dict[str, ArrayFunction] = {
    _ELEMENTWISE_OPS: _batch_elementwise,
    "call_solver matrix_exp matrix_transpose tril triu": _batch_elementwise,
    _MULTI_AXIS_OPS: _batch_multi_axis_op,
    _SINGLE_AXIS_OPS: _batch_single_axis_op,
    _DYNAMIC_SHAPE_OPS: _reject_dynamic_shape,
    "windows overlap_add": _batch_window_op,
    "concat stack": _batch_concat,
    "reshape": _batch_reshape,
    "permute_dims": _batch_permute_dims,
    "broadcast_to": _batch_broadcast_to,
    "get_slice": _batch_get_slice,
    "set_slice": _batch_set_slice,
    "matmul": _batch_matmul,
    "take": _batch_take,
    "take_along_axis": _batch_take_along_axis,
    "scatter": _batch_scatter,
}
_BATCHING_RULES = {
    name: rule for names, rule in _RULES_BY_OP_GROUP.items() for name in names.split()
}
