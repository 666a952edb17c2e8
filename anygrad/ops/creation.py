"""Tensor creation from data or from a shape."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Backend, DeviceLike, DType, Shape, dtypes, resolve_backend
from anygrad.backend.ranges import check_integer_range
from anygrad.core.errors import ShapeError
from anygrad.core.grad_mode import no_grad
from anygrad.core.op import Op, create_leaf
from anygrad.core.tensor import Size, Tensor
from anygrad.ops.convert import (
    Operand,
    cast_number,
    cast_tensor,
    convert_operand,
    convert_to_tensor,
    get_default_float_dtype,
    get_number_kind,
    is_number,
    make_fill,
    make_full_tensor,
)

__all__ = [
    "tensor", "as_tensor", "from_numpy", "is_tensor", "full", "zeros", "ones", "empty", "full_like",
    "zeros_like", "ones_like", "empty_like", "arange", "linspace", "eye", "logspace",
    "scalar_tensor",
]  # fmt: skip

Sizes: TypeAlias = int | Sequence[int]


class CreationOptions(TypedDict, total=False):
    """The keyword arguments that every creation function accepts."""

    dtype: DType | type | None
    device: DeviceLike
    requires_grad: bool
    pin_memory: bool
    memory_format: Any


class ResolvedOptions:
    """`CreationOptions` with `dtype` and `backend` as the defaults for missing values."""

    def __init__(
        self, options: CreationOptions, dtype: DType, backend: Backend | None = None
    ) -> None:
        if unknown_names := options.keys() - CreationOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {unknown_names.pop()!r}")
        self.dtype = dtypes.as_dtype(options.get("dtype") or dtype)
        device = options.get("device")
        self.backend = resolve_backend(backend if device is None else device)
        self._requires_grad = options.get("requires_grad", False)

    def finalize_tensor(self, result: Tensor) -> Tensor:
        return cast_tensor(result, self.dtype).requires_grad_(self._requires_grad)


def parse_sizes(sizes: tuple[Any, ...]) -> Shape:
    """Parse integers passed either as separate arguments or as one sequence."""
    if len(sizes) == 1 and isinstance(sizes[0], Sequence):
        return tuple(map(operator.index, sizes[0]))
    return tuple(map(operator.index, sizes))


def parse_shape(sizes: tuple[Any, ...], size: Sizes | None = None) -> Shape:
    """Parse `size`, or `sizes` if it is None, as a shape with no negative dimension."""
    shape = parse_sizes(sizes if size is None else (size,))
    if min(shape, default=0) < 0:
        raise ShapeError(f"a tensor cannot have a negative size, got size={shape}")
    return shape


def tensor(
    data: Any,
    dtype: DType | type | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Copy `data` into a new leaf tensor.

    Python floats get the default dtype (initially float32); an array keeps its dtype.

    Args:
        data: A tensor, an array, a number or a nested sequence.
        dtype: The dtype of the result; None infers it from `data`.
        device: The device of the result; None selects the default.
        requires_grad: Whether to record operations on the result.
        pin_memory: Ignored; accepted for PyTorch compatibility.

    Returns:
        The new tensor.

    Raises:
        TypeError: If `data` has an unsupported dtype.
        OverflowError: If a Python number is out of range for an integer `dtype`.
    """
    with no_grad():
        result = convert_to_tensor(
            data, dtypes.as_dtype(dtype) if dtype else None, device, copy=True
        )
    return result.requires_grad_(requires_grad)


def as_tensor(data: Any, dtype: DType | type | None = None, device: DeviceLike = None) -> Tensor:
    """Convert `data` to a tensor, sharing its memory if the dtype and device allow.

    Args:
        data: A tensor, an array, a number or a nested sequence.
        dtype: The dtype of the result; None infers it from `data`.
        device: The device of the result; None selects the default.

    Returns:
        The converted tensor, or `data` itself if it is a tensor that requires no conversion.
    """
    return convert_to_tensor(data, dtypes.as_dtype(dtype) if dtype else None, device, copy=False)


def from_numpy(array: NDArray[Any]) -> Tensor:
    """Convert a NumPy array to a tensor on the default backend.

    Args:
        array: The array to convert.

    Returns:
        A tensor that, on the CPU, shares memory with `array` unless `array` is read-only.

    Raises:
        TypeError: If `array` is not a NumPy array.
    """
    if not isinstance(array, np.ndarray):
        raise TypeError(
            f"from_numpy requires a NumPy array, got {type(array).__name__}; use tensor()"
        )
    return as_tensor(array)


def from_sizes_or_data(data: tuple[Any, ...], dtype: DType, device: DeviceLike) -> Tensor:
    """Create a tensor as PyTorch's constructors do: integers or a `Size` specify the shape."""
    if all(type(size) in (int, Size) for size in data):
        return zeros(*data or (0,), dtype=dtype, device=device)
    (values,) = data
    return tensor(values, dtype, device)


def scalar_tensor(s: float, **options: Unpack[CreationOptions]) -> Tensor:
    """Create a 0-d tensor, by default with the default float dtype.

    Args:
        s: The value.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        The new tensor.
    """
    resolved = ResolvedOptions(options, get_default_float_dtype())
    return resolved.finalize_tensor(make_full_tensor(resolved.backend, (), s, resolved.dtype))


def is_tensor(value: Any) -> bool:
    """Return whether `value` is a `Tensor`.

    Args:
        value: The object to test.

    Returns:
        True for an instance of `Tensor` or of a subclass.
    """
    return isinstance(value, Tensor)


def _to_python_number(value: Operand) -> Any:
    return value if is_number(value) else convert_operand(value).item()


def full(size: Sizes, fill_value: Operand, **options: Unpack[CreationOptions]) -> Tensor:
    """Create a tensor filled with `fill_value`, whose type determines the default dtype.

    Args:
        size: The shape.
        fill_value: The value of every element.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        The new tensor.

    Raises:
        ShapeError: If a size is negative.
        OverflowError: If `fill_value` is out of range for the dtype.
    """
    if isinstance(fill_value, Tensor) and not fill_value.ndim:
        resolved = ResolvedOptions(options, dtypes.DEFAULT_DTYPES[fill_value.dtype.kind])
        # The value cannot overflow, so it is not read in Python, and the call can be compiled.
        if resolved.dtype is fill_value.dtype and resolved.backend is fill_value.backend:
            expanded = fill_value.detach().expand(parse_shape((size,)))
            return resolved.finalize_tensor(expanded.clone())
    value = _to_python_number(fill_value)
    resolved = ResolvedOptions(options, dtypes.DEFAULT_DTYPES[get_number_kind(value)])
    return resolved.finalize_tensor(
        make_fill(resolved.backend, parse_shape((size,)), value, resolved.dtype)
    )


def zeros(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[CreationOptions]) -> Tensor:
    """Create a tensor of zeros.

    Args:
        *sizes: The shape, as separate integers or one sequence.
        size: The shape, as an alternative to `sizes`.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        The new tensor.

    Raises:
        ShapeError: If a size is negative.
    """
    return full(parse_shape(sizes, size), 0.0, **options)


def ones(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[CreationOptions]) -> Tensor:
    """Create a tensor of ones.

    Args:
        *sizes: The shape, as separate integers or one sequence.
        size: The shape, as an alternative to `sizes`.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        The new tensor.

    Raises:
        ShapeError: If a size is negative.
    """
    return full(parse_shape(sizes, size), 1.0, **options)


_zeros_like = Op("zeros_like", lambda xp, x: xp.zeros_like(x))


def full_like(input: Operand, fill_value: Operand, **options: Unpack[CreationOptions]) -> Tensor:
    """Create a tensor like `input`, filled with `fill_value`.

    Args:
        input: The tensor that provides the shape and the default dtype and device.
        fill_value: The value of every element.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        The new tensor.

    Raises:
        OverflowError: If `fill_value` is out of range for the dtype.
    """
    like = convert_operand(input)
    resolved = ResolvedOptions(options, like.dtype, like.backend)
    return resolved.finalize_tensor(
        full(like.shape, fill_value, dtype=resolved.dtype, device=resolved.backend)
    )


def zeros_like(input: Operand, **options: Unpack[CreationOptions]) -> Tensor:
    """Create a tensor like `input`, filled with zeros.

    Args:
        input: The tensor that provides the shape and the default dtype and device.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        The new tensor.
    """
    # `_zeros_like` preserves the memory layout, so optimizer state matches its parameter.
    return full_like(input, 0, **options) if options else _zeros_like(convert_operand(input))


def ones_like(input: Operand, **options: Unpack[CreationOptions]) -> Tensor:
    """Create a tensor like `input`, filled with ones.

    Args:
        input: The tensor that provides the shape and the default dtype and device.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        The new tensor.
    """
    return full_like(input, 1, **options)


# Uninitialized memory would make results nondeterministic.
empty, empty_like = zeros, zeros_like


def arange(
    start: float = 0, end: float | None = None, step: float = 1, **options: Unpack[CreationOptions]
) -> Tensor:
    """Create the values in `[start, end)` with spacing `step`.

    Args:
        start: The first value, or the exclusive end if `end` is None.
        end: The exclusive end.
        step: The spacing.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        A 1-d tensor; by default int64, or floating point if an argument is a float.

    Raises:
        ValueError: If `step` is zero or its sign differs from that of `end - start`.
        OverflowError: If a value is out of range for an integer dtype.
    """
    bounds = (0, start, step) if end is None else (start, end, step)
    start, end, step = map(_to_python_number, bounds)
    if step == 0 or (end - start) * step < 0:
        raise ValueError(
            f"arange requires a nonzero step with the sign of end - start, got start={start}, "
            f"end={end} and step={step}"
        )
    is_float = any(get_number_kind(x) is dtypes.Kind.FLOAT for x in (start, end, step))
    resolved = ResolvedOptions(options, get_default_float_dtype() if is_float else dtypes.int64)
    count = math.ceil((end - start) / step)
    if count:
        _check_endpoints(start, start + (count - 1) * step, resolved.dtype)
    return resolved.finalize_tensor(
        _make_range_tensor(resolved.backend, count, start, step, is_float)
    )


def linspace(start: float, end: float, steps: int, **options: Unpack[CreationOptions]) -> Tensor:
    """Create `steps` evenly spaced values from `start` to `end`, inclusive.

    Args:
        start: The first value.
        end: The last value.
        steps: The number of values.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        A 1-d tensor.

    Raises:
        OverflowError: If an endpoint is out of range for an integer dtype.
    """
    resolved = ResolvedOptions(options, get_default_float_dtype())
    (count,) = parse_shape((steps,))
    start, end = _to_python_number(start), _to_python_number(end)
    _check_endpoints(start, end, resolved.dtype)
    values = _make_range_tensor(
        resolved.backend, count, start, (end - start) / max(count - 1, 1), True
    )
    if count > 1:
        values[-1] = end
    return resolved.finalize_tensor(values)


def logspace(
    start: float, end: float, steps: int, base: float = 10.0, **options: Unpack[CreationOptions]
) -> Tensor:
    """Create `base ** linspace(start, end, steps)`.

    Args:
        start: The first exponent.
        end: The last exponent.
        steps: The number of values.
        base: The base of the powers.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        A 1-d tensor.

    Raises:
        OverflowError: If an endpoint is out of range for an integer dtype.
    """
    resolved = ResolvedOptions(options, get_default_float_dtype())
    if resolved.dtype.kind is dtypes.Kind.INTEGER:
        _check_endpoints(
            base ** _to_python_number(start), base ** _to_python_number(end), resolved.dtype
        )
    return resolved.finalize_tensor(
        base ** linspace(start, end, steps, dtype=float, device=resolved.backend)
    )


def eye(n: int, m: int | None = None, **options: Unpack[CreationOptions]) -> Tensor:
    """Create a matrix with ones on the main diagonal and zeros elsewhere.

    Args:
        n: The number of rows.
        m: The number of columns; `n` by default.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        The new tensor.
    """
    resolved = ResolvedOptions(options, get_default_float_dtype())
    rows, columns = (arange(size, device=resolved.backend) for size in (n, n if m is None else m))
    return resolved.finalize_tensor(rows[:, None] == columns)


def _check_endpoints(first: float, last: float, dtype: DType) -> None:
    if dtype.kind is dtypes.Kind.INTEGER:
        check_integer_range(int(first), dtype)
        check_integer_range(int(last), dtype)


def _make_range_tensor(
    backend: Backend, count: int, start: float, step: float, is_float: bool
) -> Tensor:
    def compute_range(xp: Any, start: Any, step: Any) -> Any:
        values = xp.arange(count, dtype=xp.float64 if is_float else xp.int64)
        return values if (start, step) == (0, 1) else values * step + start

    dtype = dtypes.float64 if is_float else dtypes.int64
    return create_leaf(backend, compute_range, cast_number(start, dtype), cast_number(step, dtype))
