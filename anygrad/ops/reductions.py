"""Reductions along dimensions, and the scans and softmax functions built on them."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict, Unpack, overload

from anygrad.backend import Array, DType, Namespace, Shape, dtypes
from anygrad.backend.dtypes import Kind
from anygrad.core.errors import ShapeError
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor, normalize_dim
from anygrad.ops.arithmetic import maximum, minimum
from anygrad.ops.autocast_policy import autocast_to_float32
from anygrad.ops.convert import Operand, as_float, cast_tensor, convert_operand, upcast_half
from anygrad.ops.creation import Sizes
from anygrad.ops.shape import cat, movedim, normalize_dims, reshape, slice_tensor

__all__ = [
    "sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all",
    "count_nonzero", "var", "std", "norm", "logsumexp", "softmax", "log_softmax", "cumsum",
]  # fmt: skip

_MAX_FLOAT32_FACTORS = 16
_MAX_FLOAT16 = 65504


class NumpyAliases(TypedDict, total=False):
    """NumPy's names for `dim` and `keepdim`, which PyTorch also accepts."""

    axis: Sizes | None
    keepdims: bool


class _Reduction:
    """The reduced axes of a tensor, and the shape of the result."""

    def __init__(
        self, x: Tensor, dim: Sizes | None, keepdim: bool, numpy_aliases: NumpyAliases
    ) -> None:
        if numpy_aliases:
            if unknown_names := numpy_aliases.keys() - NumpyAliases.__optional_keys__:
                raise TypeError(f"unexpected keyword argument {unknown_names.pop()!r}")
            dim, keepdim = numpy_aliases.get("axis", dim), numpy_aliases.get("keepdims", keepdim)
        self.is_full_reduction = dim is None
        self._input_shape, self.keepdims = x._shape, bool(keepdim)
        axes = () if dim is None else normalize_dims(dim, len(x._shape))
        self.axes = axes or tuple(range(len(x._shape))) or tuple(range(len(x._shape)))
        self.count = math.prod(map(x._shape.__getitem__, self.axes))

    @property
    def shape(self) -> Shape:
        if self.keepdims:
            return _get_keepdim_shape(self._input_shape, self.axes)
        return tuple(size for axis, size in enumerate(self._input_shape) if axis not in self.axes)

    def __call__(self, op: Op, *operands: Any) -> Tensor:
        return op(*operands, axis=self.axes, keepdims=self.keepdims)

    def check_not_empty(self, name: str, x: Tensor) -> None:
        if not self.count:
            raise ShapeError(f"{name} cannot reduce an empty dimension, got shape {x._shape}")


def _get_keepdim_shape(shape: Shape, axis: Shape) -> Shape:
    return tuple([1 if i in axis else size for i, size in enumerate(shape)])


def _unsqueeze_reduced_dims(xp: Namespace, reduced: Array, shape: Shape, axis: Shape) -> Array:
    """Reshape a reduction's result or gradient so that it broadcasts against the input `shape`."""
    return xp.reshape(reduced, _get_keepdim_shape(shape, axis))


def _compute_sum_vjp(xp: Namespace, grad: Array, shape: Shape, axis: Shape) -> Array:
    return xp.broadcast_to(
        _unsqueeze_reduced_dims(xp, grad, shape, axis) if grad.shape else grad, shape
    )


def _compute_extremum_vjp(xp: Namespace, grad: Array, x: Array, out: Array, axis: Shape) -> Array:
    is_extreme = (x == _unsqueeze_reduced_dims(xp, out, x.shape, axis)) | xp.isnan(x)
    tie_count = xp.sum(xp.astype(is_extreme, x.dtype), axis=axis, keepdims=True)
    return xp.where(is_extreme, _unsqueeze_reduced_dims(xp, grad, x.shape, axis) / tie_count, 0.0)


def _compute_indexed_extremum_vjp(
    xp: Namespace, grad: Array, index: Array, shape: Shape, axis: Shape
) -> Array:
    axis_indices = xp.reshape(
        xp.arange(shape[axis[0]]), shape[axis[0] : axis[0] + 1] + (1,) * (len(shape) - axis[0] - 1)
    )
    is_selected = axis_indices == _unsqueeze_reduced_dims(xp, index, shape, axis)
    return xp.where(is_selected, _unsqueeze_reduced_dims(xp, grad, shape, axis), 0.0)


def _make_reduction_forward(name: str) -> Callable[..., Array]:
    return lambda xp, x, index=None, *, axis, keepdims: getattr(xp, name)(
        x, axis=axis, keepdims=keepdims
    )


_sum = Op("sum", _make_reduction_forward("sum"), _compute_sum_vjp)
_mean = Op(
    "mean",
    lambda xp, x, count, *, axis, keepdims: xp.sum(x, axis=axis, keepdims=keepdims) / count,
    lambda xp, grad, shape, axis: _compute_sum_vjp(
        xp, grad / math.prod([shape[i] for i in axis]), shape, axis
    ),
)
# `prod` uses this VJP rule only for an empty product, whose gradient is empty.
_prod = Op("prod", _make_reduction_forward("prod"), _compute_sum_vjp)
_any = Op("any", _make_reduction_forward("any"))
_EXTREMUM_OPS = {
    name: Op(name, _make_reduction_forward(name), _compute_extremum_vjp) for name in ("max", "min")
}
_INDEXED_EXTREMUM_OPS = {
    name: Op(name, _make_reduction_forward(name), _compute_indexed_extremum_vjp)
    for name in ("max", "min")
}
_ARG_EXTREMUM_OPS = {
    name: Op(f"arg{name}", _make_reduction_forward(f"arg{name}")) for name in ("max", "min")
}


def to_accumulation_dtype(input: Operand, dtype: DType | None) -> Tensor:
    """Cast `input` to `dtype` if given, then apply autocast, or cast non-floats to int64."""
    x = convert_operand(input)
    if dtype is not None:
        x = cast_tensor(x, dtypes.as_dtype(dtype))
    if x._storage.dtype.is_half and dtype is None:
        return autocast_to_float32(x)
    return x if x._storage.dtype.kind is Kind.FLOAT else cast_tensor(x, dtypes.int64)


def upcast_to_float64(x: Tensor) -> Tensor:
    """Cast floats to float64, for a scan or a long product, whose rounding errors accumulate."""
    return cast_tensor(x, dtypes.float64) if x.is_floating_point() else x


def require_float_tensor(name: str, input: Operand, dtype: DType | None = None) -> Tensor:
    """Convert `input` to a tensor, cast to `dtype` if given, and raise unless it is a float."""
    x = convert_operand(input)
    if dtype is not None:
        x = cast_tensor(x, dtypes.as_dtype(dtype))
    if not x.is_floating_point():
        raise TypeError(f"{name} requires a floating-point input, got {x.dtype}; use .float()")
    return x


def to_result_dtype(result: Tensor, x: Tensor, dtype: DType | None) -> Tensor:
    """Cast `result` to `dtype`, or to the dtype of `x` if `dtype` is None."""
    return cast_tensor(result, x._storage.dtype if dtype is None else dtypes.as_dtype(dtype))


def sum(
    input: Operand,
    dim: Sizes | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
    **numpy_aliases: Unpack[NumpyAliases],
) -> Tensor:
    """Return the sum along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension or dimensions to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        dtype: The dtype to cast the input to first, if any.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        The reduced tensor; int64 by default for bool and integer inputs.
    """
    x = to_accumulation_dtype(input, dtype)
    return to_result_dtype(
        _Reduction(x, dim, keepdim, numpy_aliases)(_sum, upcast_half(x)), x, dtype
    )


def mean(
    input: Operand,
    dim: Sizes | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
    **numpy_aliases: Unpack[NumpyAliases],
) -> Tensor:
    """Return the mean along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension or dimensions to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        dtype: The dtype to cast the input to first, if any.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        The reduced tensor.

    Raises:
        TypeError: If the input, after the cast to `dtype`, is not floating point.
    """
    x = require_float_tensor("mean", input, dtype)
    reduction = _Reduction(x, dim, keepdim, numpy_aliases)
    return cast_tensor(reduction(_mean, upcast_half(x), float(reduction.count)), x.dtype)


def prod(
    input: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
    **numpy_aliases: Unpack[NumpyAliases],
) -> Tensor:
    """Return the product along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        dtype: The dtype to cast the input to first, if any.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        The reduced tensor; int64 by default for bool and integer inputs.
    """
    x = to_accumulation_dtype(input, dtype)
    reduction = _Reduction(x, dim, keepdim, numpy_aliases)
    upcast = upcast_to_float64(x) if reduction.count > _MAX_FLOAT32_FACTORS else upcast_half(x)
    if not x.requires_grad or not reduction.count:
        return to_result_dtype(reduction(_prod, upcast), x, dtype)
    # A pairwise product tree has exact derivatives of every order at zeros; dividing by `x` does
    # not.
    factors = movedim(upcast, reduction.axes, range(len(reduction.axes)))
    factors = reshape(factors, reduction.count, *reduction.shape)
    while pair_count := len(factors) // 2:
        factors = cat(
            [factors[:pair_count] * factors[pair_count : 2 * pair_count], factors[2 * pair_count :]]
        )
    return cast_tensor(factors[0].clone(), x.dtype)


def to_sortable_dtype(x: Tensor) -> Tensor:
    """Cast a bool `x` to uint8, and return any other dtype unchanged."""
    return cast_tensor(x, dtypes.uint8) if x.dtype is dtypes.bool else x


def _reduce_extremum(name: str, x: Tensor, reduction: _Reduction) -> Tensor:
    reduction.check_not_empty(name, x)
    # The gradient divides by the number of ties, which must not overflow.
    operand = upcast_half(x) if reduction.count > _MAX_FLOAT16 else x
    return cast_tensor(reduction(_EXTREMUM_OPS[name], to_sortable_dtype(operand)), x.dtype)


def _find_extremum_index(name: str, x: Tensor, reduction: _Reduction) -> Tensor:
    reduction.check_not_empty(f"arg{name}", x)
    if reduction.is_full_reduction or not x.ndim:
        return reshape(
            _ARG_EXTREMUM_OPS[name](to_sortable_dtype(x).flatten(), axis=0, keepdims=False),
            reduction.shape,
        )
    if len(reduction.axes) != 1:
        raise TypeError(
            f"{name} requires a single dim, got {reduction.axes}; use a{name} for several "
            "dimensions"
        )
    return _ARG_EXTREMUM_OPS[name](
        to_sortable_dtype(x), axis=reduction.axes[0], keepdims=reduction.keepdims
    )


def amax(
    input: Operand,
    dim: Sizes | None = None,
    keepdim: bool = False,
    **numpy_aliases: Unpack[NumpyAliases],
) -> Tensor:
    """Return the maximum along `dim`. Tied elements share the gradient equally.

    Args:
        input: The input tensor.
        dim: The dimension or dimensions to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        The reduced tensor.

    Raises:
        ShapeError: If a reduced dimension is empty.
    """
    x = convert_operand(input)
    return _reduce_extremum("max", x, _Reduction(x, dim, keepdim, numpy_aliases))


def amin(
    input: Operand,
    dim: Sizes | None = None,
    keepdim: bool = False,
    **numpy_aliases: Unpack[NumpyAliases],
) -> Tensor:
    """Return the minimum along `dim`. Tied elements share the gradient equally.

    Args:
        input: The input tensor.
        dim: The dimension or dimensions to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        The reduced tensor.

    Raises:
        ShapeError: If a reduced dimension is empty.
    """
    x = convert_operand(input)
    return _reduce_extremum("min", x, _Reduction(x, dim, keepdim, numpy_aliases))


def argmax(
    input: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    **numpy_aliases: Unpack[NumpyAliases],
) -> Tensor:
    """Return the index of the first maximum along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension to reduce; None indexes the flattened tensor.
        keepdim: Whether to keep each reduced dimension with size 1.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        An int64 tensor.

    Raises:
        ShapeError: If a reduced dimension is empty.
    """
    x = convert_operand(input)
    return _find_extremum_index("max", x, _Reduction(x, dim, keepdim, numpy_aliases))


def argmin(
    input: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    **numpy_aliases: Unpack[NumpyAliases],
) -> Tensor:
    """Return the index of the first minimum along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension to reduce; None indexes the flattened tensor.
        keepdim: Whether to keep each reduced dimension with size 1.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        An int64 tensor.

    Raises:
        ShapeError: If a reduced dimension is empty.
    """
    x = convert_operand(input)
    return _find_extremum_index("min", x, _Reduction(x, dim, keepdim, numpy_aliases))


class ValuesAndIndices(NamedTuple):
    """The result of an op that selects elements along a dimension.

    Attributes:
        values: The selected elements.
        indices: Their int64 indices along that dimension.
    """

    values: Tensor
    indices: Tensor


def _compute_max_or_min(
    name: str, input: Operand, dim: Any, keepdim: bool, numpy_aliases: NumpyAliases
) -> Any:
    if dim is not None and not isinstance(dim, tuple | list) and hasattr(dim, "__len__"):
        return (maximum if name == "max" else minimum)(input, dim)
    x = convert_operand(input)
    reduction = _Reduction(x, dim, keepdim, numpy_aliases)
    if reduction.is_full_reduction:
        return _reduce_extremum(name, x, reduction)
    index = _find_extremum_index(name, x, reduction)
    values = (
        cast_tensor(reduction(_INDEXED_EXTREMUM_OPS[name], to_sortable_dtype(x), index), x.dtype)
        if x.ndim
        else x.clone()
    )
    return ValuesAndIndices(values, index)


@overload
def max(input: Operand, dim: Tensor | None = None) -> Tensor: ...
@overload
def max(
    input: Operand, dim: int = ..., keepdim: bool = False, **numpy_aliases: Unpack[NumpyAliases]
) -> ValuesAndIndices: ...
def max(
    input: Operand, dim: Any = None, keepdim: bool = False, **numpy_aliases: Unpack[NumpyAliases]
) -> Any:
    """Return the maximum of all elements, along `dim`, or of two tensors.

    Args:
        input: The input tensor.
        dim: The dimension to reduce, None to reduce all, or a tensor to pass to `maximum`.
        keepdim: Whether to keep each reduced dimension with size 1.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        A named tuple `(values, indices)` for an integer `dim`, and otherwise a tensor.

    Raises:
        ShapeError: If a reduced dimension is empty.
        TypeError: If `dim` specifies several dimensions.
    """
    return _compute_max_or_min("max", input, dim, keepdim, numpy_aliases)


@overload
def min(input: Operand, dim: Tensor | None = None) -> Tensor: ...
@overload
def min(
    input: Operand, dim: int = ..., keepdim: bool = False, **numpy_aliases: Unpack[NumpyAliases]
) -> ValuesAndIndices: ...
def min(
    input: Operand, dim: Any = None, keepdim: bool = False, **numpy_aliases: Unpack[NumpyAliases]
) -> Any:
    """Return the minimum of all elements, along `dim`, or of two tensors.

    Args:
        input: The input tensor.
        dim: The dimension to reduce, None to reduce all, or a tensor to pass to `minimum`.
        keepdim: Whether to keep each reduced dimension with size 1.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        A named tuple `(values, indices)` for an integer `dim`, and otherwise a tensor.

    Raises:
        ShapeError: If a reduced dimension is empty.
        TypeError: If `dim` specifies several dimensions.
    """
    return _compute_max_or_min("min", input, dim, keepdim, numpy_aliases)


def any(
    input: Operand,
    dim: Sizes | None = None,
    keepdim: bool = False,
    **numpy_aliases: Unpack[NumpyAliases],
) -> Tensor:
    """Return whether any element along `dim` is nonzero.

    Args:
        input: The input tensor.
        dim: The dimension or dimensions to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        A bool tensor.
    """
    x = cast_tensor(convert_operand(input), dtypes.bool)
    return _Reduction(x, dim, keepdim, numpy_aliases)(_any, x)


def all(
    input: Operand,
    dim: Sizes | None = None,
    keepdim: bool = False,
    **numpy_aliases: Unpack[NumpyAliases],
) -> Tensor:
    """Return whether all elements along `dim` are nonzero.

    Args:
        input: The input tensor.
        dim: The dimension or dimensions to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        A bool tensor.
    """
    return ~any(~cast_tensor(convert_operand(input), dtypes.bool), dim, keepdim, **numpy_aliases)


def count_nonzero(input: Operand, dim: Sizes | None = None) -> Tensor:
    """Count the nonzero elements along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension or dimensions to reduce; None reduces all.

    Returns:
        An int64 tensor.
    """
    return sum(cast_tensor(convert_operand(input), dtypes.bool), dim)


# A norm is not differentiable at zero; as in PyTorch, the subgradient there is zero.
norm_root = Op(
    "norm",
    lambda xp, x, *, p: xp.sqrt(x) if p == 2 else x ** (1 / p),
    lambda xp, grad, out, p: xp.mask(
        grad * xp.where(out == 0.0, 1.0, out) ** (1.0 - p) / p, out != 0.0
    ),
)


def _compute_deviations(xp: Namespace, x: Array, first: Array, axis: Shape) -> Array:
    """Subtract `first` before the mean, so equal values give zero even if their mean rounds."""
    shifted, count = x - first, float(math.prod([x.shape[i] for i in axis]))
    return shifted - xp.sum(shifted, axis=axis, keepdims=True) / count


def _sum_squared_deviations(xp: Namespace, x: Array, first: Array, axis: Shape) -> Array:
    deviations = _compute_deviations(xp, x, first, axis)
    return xp.sum(deviations * deviations, axis=axis, keepdims=True)


def _compute_squared_deviations_grad(
    xp: Namespace, x: Array, first: Array, grad: Array, axis: Shape
) -> Array:
    return _compute_deviations(xp, x, first, axis) * (grad * 2.0)


_squared_deviations = Op(
    "var",
    lambda xp, x, first, *, axis: xp.fuse_reductions(_sum_squared_deviations, x, first, axis),
    lambda xp, grad, x, first, axis: xp.fuse_reductions(
        _compute_squared_deviations_grad, x, first, grad, axis
    ),
)


def var(
    input: Operand,
    dim: Sizes | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **numpy_aliases: Unpack[NumpyAliases],
) -> Tensor:
    """Return the variance along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension or dimensions to reduce; None reduces all.
        unbiased: Whether `correction` is 1 instead of 0.
        keepdim: Whether to keep each reduced dimension with size 1.
        correction: The value subtracted from the element count in the divisor; 1 by default.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        The reduced tensor.

    Raises:
        TypeError: If `input` is not floating point, or both `unbiased` and `correction` are given.
    """
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    elif unbiased is not None:
        raise TypeError(
            f"pass either unbiased or correction, not both; got unbiased={unbiased} and "
            f"correction={correction}"
        )
    x = require_float_tensor("var", input)
    reduction, upcast = _Reduction(x, dim, keepdim, numpy_aliases), upcast_half(x)
    first_element_key = [slice(1 if axis in reduction.axes else None) for axis in range(x.ndim)]
    first = slice_tensor(upcast.detach(), first_element_key)
    total = reshape(_squared_deviations(upcast, first, axis=reduction.axes), reduction.shape)
    return cast_tensor(total / builtins.max(reduction.count - correction, 0), x.dtype)


def std(
    input: Operand,
    dim: Sizes | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **numpy_aliases: Unpack[NumpyAliases],
) -> Tensor:
    """Return the standard deviation along `dim`, the square root of `var`.

    Args:
        input: The input tensor.
        dim: The dimension or dimensions to reduce; None reduces all.
        unbiased: Whether `correction` is 1 instead of 0.
        keepdim: Whether to keep each reduced dimension with size 1.
        correction: The value subtracted from the element count in the divisor; 1 by default.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        The reduced tensor.

    Raises:
        TypeError: If `input` is not floating point, or both `unbiased` and `correction` are given.
    """
    x = require_float_tensor("std", input)
    variance = var(upcast_half(x), dim, unbiased, keepdim, correction=correction, **numpy_aliases)
    return cast_tensor(norm_root(variance, p=2), x.dtype)


def norm(
    input: Operand,
    p: float | str | None = "fro",
    dim: Sizes | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
    **numpy_aliases: Unpack[NumpyAliases],
) -> Tensor:
    """Return the vector `p`-norm along `dim`.

    Args:
        input: The input tensor.
        p: The order of the norm; `"fro"` and None mean 2.
        dim: The dimension or dimensions to reduce; None reduces all.
        keepdim: Whether to keep each reduced dimension with size 1.
        dtype: The dtype to cast the input to first, if any.
        **numpy_aliases: `axis` and `keepdims`, NumPy's names for `dim` and `keepdim`.

    Returns:
        The reduced tensor.

    Raises:
        TypeError: If the input, after the cast to `dtype`, is not floating point.
        ValueError: If `p` is a string other than `"fro"`.
    """
    order = 2 if p is None or p == "fro" else p
    if isinstance(order, str):
        raise ValueError(
            f"norm requires a number or 'fro' for p, got {p!r}; see linalg.matrix_norm"
        )
    x = require_float_tensor("norm", input, dtype)
    x = autocast_to_float32(x) if dtype is None else x
    reduction = _Reduction(x, dim, keepdim, numpy_aliases)
    if math.isinf(order) and (reduction.count or order < 0):
        return _reduce_extremum("max" if order > 0 else "min", x.abs(), reduction)
    upcast = upcast_half(x)
    if order in (0, 1, math.inf):  # `ceil` gives the order-0 count a zero gradient.
        return cast_tensor(
            reduction(_sum, upcast.abs() if order else upcast.masked_fill(x != 0, 1.0).ceil()),
            x.dtype,
        )
    if order < 1:
        upcast = upcast.masked_fill(x == 0, 0.0)  # The derivative of the power is infinite at zero.
    powers = upcast.square() if order == 2 else upcast.abs() ** order
    return cast_tensor(norm_root(reduction(_sum, powers), p=order), x.dtype)


def _compute_logsumexp(xp: Namespace, x: Array, axis: Shape) -> Array:
    max_value = xp.max(x, axis=axis, keepdims=True)
    shift = xp.where(xp.isfinite(max_value), max_value, 0.0)
    return xp.log(xp.sum(xp.exp(x - shift), axis=axis, keepdims=True)) + shift


def _compute_logsumexp_grad(xp: Namespace, x: Array, out: Array, grad: Array) -> Array:
    return grad * xp.exp(x - xp.where(out == -math.inf, 0.0, out))


def _compute_softmax(xp: Namespace, x: Array, axis: Shape) -> Array:
    exponentials = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return exponentials / xp.sum(exponentials, axis=axis, keepdims=True)


def _compute_softmax_grad(xp: Namespace, out: Array, grad: Array, axis: Shape) -> Array:
    return (grad - xp.sum(grad * out, axis=axis, keepdims=True)) * out


def compute_softmax_vjp(xp: Namespace, grad: Array, out: Array, axis: Shape) -> Array:
    """Return the input gradient of a softmax along `axis` whose result is `out`."""
    return xp.fuse_reductions(_compute_softmax_grad, out, grad, axis)


def _compute_log_softmax(xp: Namespace, x: Array, axis: Shape) -> Array:
    shifted = x - xp.max(x, axis=axis, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=axis, keepdims=True))


def _compute_log_softmax_grad(xp: Namespace, out: Array, grad: Array, axis: Shape) -> Array:
    return grad - xp.exp(out) * xp.sum(grad, axis=axis, keepdims=True)


_logsumexp = Op(
    "logsumexp",
    lambda xp, x, *, axis: xp.fuse_reductions(_compute_logsumexp, x, axis),
    lambda xp, grad, x, out: xp.fuse_reductions(_compute_logsumexp_grad, x, out, grad),
)
_softmax = Op(
    "softmax",
    lambda xp, x, *, axis: xp.fuse_reductions(_compute_softmax, x, axis),
    compute_softmax_vjp,
)
_log_softmax = Op(
    "log_softmax",
    lambda xp, x, *, axis: xp.fuse_reductions(_compute_log_softmax, x, axis),
    lambda xp, grad, out, axis: xp.fuse_reductions(_compute_log_softmax_grad, out, grad, axis),
)


def logsumexp(input: Operand, dim: Sizes, keepdim: bool = False) -> Tensor:
    """Return `log(sum(exp(input)))` along `dim`, without overflow.

    Args:
        input: The input tensor.
        dim: The dimension or dimensions to reduce.
        keepdim: Whether to keep each reduced dimension with size 1.

    Returns:
        The reduced tensor.
    """
    x = autocast_to_float32(as_float(input))
    reduction = _Reduction(x, dim, keepdim, {})
    if not reduction.count:
        return reduction(_sum, x).log()
    result = _logsumexp(upcast_half(x), axis=reduction.axes)
    return cast_tensor(reshape(result, reduction.shape), x.dtype)


def _apply_softmax_op(op: Op, input: Operand, dim: int, dtype: DType | None) -> Tensor:
    x = require_float_tensor(op.name, input, dtype)
    x = autocast_to_float32(x) if dtype is None else x
    axes = normalize_dims(dim, x.ndim)
    return cast_tensor(op(upcast_half(x), axis=axes), x.dtype) if x.numel() else x.clone()


def softmax(input: Operand, dim: int, dtype: DType | None = None) -> Tensor:
    """Return `exp(input)`, normalized to sum to 1 along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension to normalize along.
        dtype: The dtype to cast the input to first, if any.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        TypeError: If the input, after the cast to `dtype`, is not floating point.
    """
    return _apply_softmax_op(_softmax, input, dim, dtype)


def log_softmax(input: Operand, dim: int, dtype: DType | None = None) -> Tensor:
    """Return `log(softmax(input, dim))`, without overflow.

    Args:
        input: The input tensor.
        dim: The dimension to normalize along.
        dtype: The dtype to cast the input to first, if any.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        TypeError: If the input, after the cast to `dtype`, is not floating point.
    """
    return _apply_softmax_op(_log_softmax, input, dim, dtype)


_cumsum = Op(
    "cumsum",
    lambda xp, x, *, axis: xp.cumulative_sum(x, axis=axis),
    lambda xp, grad, axis: xp.flip(
        xp.cumulative_sum(xp.flip(grad, axis=axis), axis=axis), axis=axis
    ),
)


def cumsum(input: Operand, dim: int, *, dtype: DType | None = None) -> Tensor:
    """Return the cumulative sum along `dim`. Floats accumulate in float64.

    Args:
        input: The input tensor.
        dim: The dimension to scan.
        dtype: The dtype to cast the input to first, if any.

    Returns:
        A tensor with the shape of `input`.
    """
    x = to_accumulation_dtype(input, dtype)
    axis = normalize_dim(dim, x.ndim)
    return to_result_dtype(
        _cumsum(upcast_to_float64(x), axis=axis) if x.ndim else x.clone(), x, dtype
    )
