"""Conversion of values to tensors, dtype and device casts, and PyTorch's type promotion."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from anygrad.backend import Backend, Bounds, Device, DeviceLike, DType, dtypes, resolve_backend
from anygrad.backend.dtypes import Kind
from anygrad.backend.ranges import (
    FLOAT_OVERFLOW_THRESHOLDS,
    INTEGER_RANGES,
    check_float_range,
    check_integer_range,
)
from anygrad.core.context import abort_trace, context
from anygrad.core.op import Op, create_leaf, make_device_mismatch_error
from anygrad.core.sparse import SparseTensor, from_scipy, is_scipy_sparse
from anygrad.core.storage import make_storage
from anygrad.core.symbolic_scalars import SymScalar
from anygrad.core.tensor import Tensor, wrap_storage

Operand: TypeAlias = Any
"""A tensor, a Python number, or a raw NumPy, CuPy or pandas value."""

FULL_PRECISION_DTYPES = frozenset({dtypes.float32, dtypes.float64})
_KIND_BY_NUMBER_TYPE = {bool: Kind.BOOL, int: Kind.INTEGER, float: Kind.FLOAT}

_copy = Op("clone", lambda xp, x: xp.copy(x), lambda xp, grad: grad)
_cast = Op("cast", lambda xp, x, *, dtype: xp.astype(x, dtype), lambda xp, grad: grad)
_substitute = Op("substitute", lambda xp, source, value: xp.copy(value), lambda xp, grad: grad)
check_bounds = Op("check", lambda xp, x, *, bounds: xp.check(x, bounds))


def get_default_float_dtype() -> DType:
    """Return the default floating-point dtype.

    Returns:
        The dtype of Python floats and of new floating-point tensors.
    """
    return dtypes.DEFAULT_DTYPES[Kind.FLOAT]


def clone(input: Operand, *, memory_format: Any = None) -> Tensor:
    """Return a differentiable copy of `input`.

    Args:
        input: The input tensor.
        memory_format: Ignored; accepted for PyTorch compatibility.

    Returns:
        A tensor with its own storage.
    """
    x = convert_operand(input)
    return x._make_copy(x.dtype, x.backend) if type(x) is SparseTensor else _copy(x)


def attach_surrogate_grad(source: Tensor, value: Tensor) -> Tensor:
    """Return a copy of `value` whose gradient propagates to `source`.

    `source` must be a differentiable, possibly less accurate, computation of the same values.
    """
    return _substitute(source, value)


def cast_tensor(input: Tensor, dtype: DType) -> Tensor:
    """Cast `input` to `dtype`, or return `input` if it already has that dtype."""
    if input._storage.dtype is dtype:
        return input
    if type(input) is SparseTensor:
        # A batch shares its dataset's values buffer. Eager mode converts a copy of the batch only;
        # a compiled function must convert the whole buffer.
        if context.tracer is None or not dtype.is_floating_point:
            return input._make_copy(dtype, input.backend)
        return input._make_alias(cast_tensor(input._values, dtype))
    return _cast(input, dtype=input.backend.get_native_dtype(dtype))


def cast_operand(input: Tensor, dtype: DType) -> Tensor:
    """Cast `input` implicitly. Raise if a 0-d tensor is out of range for an integer `dtype`."""
    source_dtype = input._storage.dtype
    if source_dtype is dtype or input._shape or dtype.kind is not Kind.INTEGER:
        return cast_tensor(input, dtype)
    low, high = INTEGER_RANGES[dtype]
    message = f"is out of range for {dtype} ({low} to {high}); convert the other tensor first"
    if source_dtype.is_floating_point:
        value = cast_tensor(input.detach(), dtypes.float64).trunc()
        is_out_of_range = ~((value >= float(low)) & (value < float(high + 1)))
        bounds = Bounds(0, 1, f"a 0-d tensor of {source_dtype} {message}", OverflowError)
        check_bounds(cast_tensor(is_out_of_range, dtypes.int64), bounds=bounds)
    elif dtypes.promote_types(source_dtype, dtype) is not dtype:
        bounds = Bounds(low, high + 1, f"the 0-d tensor {{}} {message}", OverflowError)
        input = check_bounds(cast_tensor(input, dtypes.int64), bounds=bounds)
    return cast_tensor(input, dtype)


def move_tensor(input: Tensor, backend: Backend) -> Tensor:
    """Copy `input` to `backend` differentiably, or return `input` if it is already there."""
    if input._storage.backend is backend:
        return input
    abort_trace(f"moves a tensor from {input.device} to {backend.device}")
    if type(input) is SparseTensor:
        return input._make_copy(input.dtype, backend)
    backend.get_native_dtype(input.dtype)
    result = wrap_storage(make_storage(backend, backend.from_host(input._to_host_array())))
    if context.grad_enabled:
        _copy.record_node(result, (input,), {}, _copy.rules)
    return result


def parse_to_arguments(*args: Any, **kwargs: Any) -> tuple[Backend | None, DType | None]:
    """Return the backend and dtype that the arguments of `.to(...)` specify, or None for each."""
    backend = dtype = None
    for arg in (*args, kwargs.pop("device", None), kwargs.pop("dtype", None)):
        if isinstance(arg, Tensor):
            backend, dtype = arg.backend, arg.dtype
        elif isinstance(arg, str | Device | Backend):
            backend = resolve_backend(arg)
        elif type(arg) is int:
            backend = resolve_backend(Device("cuda", arg))
        elif arg is not None and type(arg) is not bool:  # A bool is `non_blocking`.
            dtype = dtypes.as_dtype(arg)
    if unknown_names := kwargs.keys() - {"non_blocking", "memory_format"}:
        raise TypeError(f"to() got an unexpected keyword argument {unknown_names.pop()!r}")
    return backend, dtype


def to(input: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    """Convert `input` to another device, dtype or both.

    Args:
        input: The input tensor.
        *args: A device, a dtype, or a tensor whose device and dtype to use.
        copy: Whether to copy even if the device and dtype are unchanged.
        **kwargs: `device` and `dtype`; `non_blocking` and `memory_format` are ignored.

    Returns:
        The converted tensor, or `input` itself if no conversion or copy is required.

    Raises:
        TypeError: If a keyword argument is unknown.
    """
    backend, dtype = parse_to_arguments(*args, **kwargs)
    result = move_tensor(cast_tensor(input, dtype or input.dtype), backend or input.backend)
    return clone(result) if copy and result is input else result


def wrap_data(data: Any) -> Tensor:
    """Wrap `data` as a tensor on its current device. An array's memory is shared."""
    if isinstance(data, Tensor):
        return data
    if context.tracer is not None and (argument := context.tracer.unwrap_proxy(data)) is not None:
        return argument
    if is_scipy_sparse(data):
        return from_scipy(data, infer_scipy_dtype(data), resolve_backend("cpu"))
    if hasattr(data, "__cuda_array_interface__"):
        backend = resolve_backend(Device("cuda", data.__dlpack_device__()[1]))
        array = backend.call(backend.xp.asarray, data)
        backend.get_native_dtype(dtypes.from_numpy(array.dtype))
        return wrap_storage(make_storage(backend, array))
    backend = resolve_backend(None)
    if not isinstance(data, backend.array_type):
        backend = resolve_backend("cpu")
    if backend.array_type is np.ndarray:
        data = _to_numpy_array(data)
    return wrap_storage(make_storage(backend, data))


def infer_scipy_dtype(matrix: Any) -> DType:
    """Return the tensor dtype for a SciPy `matrix`. Integer and bool values become floats."""
    return (
        dtypes.from_numpy(matrix.dtype) if matrix.dtype.kind == "f" else get_default_float_dtype()
    )


def _to_numpy_array(data: Any) -> Any:
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError(
            "cannot convert a NumPy masked array, because a tensor has no mask; call "
            ".filled(value) on it first"
        )
    array = np.asarray(data)
    if array.dtype == object and hasattr(data, "astype") and hasattr(data, "to_numpy"):
        array = data.astype(float).to_numpy()  # A dataframe with bool and numeric columns.
    dtype = dtypes.from_numpy(array.dtype)
    if dtype is dtypes.bfloat16:  # A backend registers bfloat16 on first use.
        resolve_backend("cpu").get_native_dtype(dtype)
    is_native_and_aligned = array.dtype.isnative and array.flags.aligned
    return array if is_native_and_aligned else array.astype(dtype.name)


def convert_to_tensor(data: Any, dtype: DType | None, device: DeviceLike, *, copy: bool) -> Tensor:
    """Convert `data` to a tensor. Python floats get the default dtype; an array keeps its own."""
    if type(data) is SymScalar:
        return make_full_tensor(
            resolve_backend(device), (), data, dtype or dtypes.DEFAULT_DTYPES[get_number_kind(data)]
        )
    if is_scipy_sparse(data) and not _is_traced_argument(data):
        return from_scipy(data, dtype or infer_scipy_dtype(data), resolve_backend(device))
    source = wrap_data(data)
    if dtype is None:
        is_untyped = source.dtype is dtypes.float64 and not _has_explicit_float64(data)
        dtype = get_default_float_dtype() if is_untyped else source.dtype
    elif dtype is not source.dtype and dtype.kind is Kind.INTEGER and is_python_data(data):
        _check_python_data(source, dtype)
    keeps_device = device is None and (isinstance(data, Tensor) or source.device.type != "cpu")
    backend = source.backend if keeps_device else resolve_backend(device)
    if source is not data and source.backend is not backend and not _is_traced_argument(data):
        # Create the constant on the target device: a trace cannot contain a device transfer.
        host_array = source.backend.to_host(source._storage.array)
        backend.get_native_dtype(dtype)
        with np.errstate(all="ignore"):
            host_array = host_array.astype(dtype.name)
        return wrap_storage(make_storage(backend, backend.from_host(host_array)))
    result = move_tensor(cast_tensor(source, dtype), backend)
    if result.is_sparse and source is not data:
        return result  # The conversion already copied it.
    array = result._storage.array
    is_read_only = isinstance(array, np.ndarray) and not array.flags.writeable
    return clone(result) if result is source and (copy or is_read_only) else result


def is_python_data(data: Any) -> bool:
    """Return whether `data` is a number or a Python sequence, as opposed to an array."""
    return is_number(data) or isinstance(data, list | tuple | range)


def _check_python_data(source: Tensor, dtype: DType) -> None:
    """Raise if `source`, a constant from Python data, is out of range for the integer `dtype`."""
    host_array = source.backend.to_host(source._storage.array)
    for extreme in (host_array.min(), host_array.max()) if host_array.size else ():
        check_integer_range(int(extreme), dtype)


def _has_explicit_float64(data: Any) -> bool:
    """Return whether `data` is float64 because of an explicit dtype, not Python floats."""
    if not isinstance(data, list | tuple):
        return hasattr(data, "dtype") or hasattr(data, "to_numpy")
    return not set(map(type, data)) <= _KIND_BY_NUMBER_TYPE.keys() and any(
        _has_explicit_float64(item) and wrap_data(item).dtype is dtypes.float64 for item in data
    )


def _is_traced_argument(data: Any) -> bool:
    return context.tracer is not None and context.tracer.unwrap_proxy(data) is not None


def convert_operand(value: Operand, like: Tensor | None = None) -> Tensor:
    """Convert `value` to a tensor. Other data is copied to the device and float dtype of `like`."""
    if isinstance(value, Tensor):
        return value
    if value is None:
        raise TypeError("expected a tensor or an array, got None")
    if like is None:
        return convert_to_tensor(value, None, None, copy=True)
    is_float = is_scipy_sparse(value) or (
        (get_number_kind(value) if is_number(value) else wrap_data(value).dtype.kind) is Kind.FLOAT
    )
    dtype = like.dtype if is_float and like.is_floating_point() else None
    return convert_to_tensor(value, dtype, like.backend, copy=True)


def convert_operands(*values: Operand) -> list[Tensor]:
    """Convert `values` to tensors, using the first float tensor, else the first, as `like`."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) == len(values):
        return tensors
    like = next((t for t in tensors if t.is_floating_point()), tensors[0] if tensors else None)
    return [convert_operand(value, like) for value in values]


def make_full_tensor(backend: Backend, shape: tuple[int, ...], value: Any, dtype: DType) -> Tensor:
    """Create a tensor filled with `value`, which may round to infinity in a float `dtype`."""
    native_dtype = backend.get_native_dtype(dtype)
    return create_leaf(
        backend,
        lambda xp, value: xp.full(shape, value, dtype=native_dtype),
        cast_number(value, dtype),
    )


def make_fill(backend: Backend, shape: tuple[int, ...], value: Any, dtype: DType) -> Tensor:
    """Call `make_full_tensor` for a user's fill `value`, which must not overflow `dtype`."""
    if dtype in FLOAT_OVERFLOW_THRESHOLDS:
        check_float_range(cast_number(value, dtype), dtype)
    return make_full_tensor(backend, shape, value, dtype)


def is_number(value: Any) -> bool:
    """Return whether `value` is a Python, NumPy or symbolic bool, int or float."""
    return (
        type(value) in _KIND_BY_NUMBER_TYPE or type(value) is SymScalar or _is_numpy_number(value)
    )


def _is_numpy_number(value: Any) -> bool:
    return isinstance(value, np.generic) and type(value.item()) in _KIND_BY_NUMBER_TYPE


def get_number_kind(value: Any) -> Kind:
    """Return the dtype kind of the number `value`."""
    if type(value) is SymScalar:
        value = value.value
    return _KIND_BY_NUMBER_TYPE[type(value.item() if isinstance(value, np.generic) else value)]


def cast_number(value: Any, dtype: DType) -> Any:
    """Convert `value` to the Python type for the kind of `dtype`, and check an integer's range."""
    if type(value) is not SymScalar or get_number_kind(value) > dtype.kind:
        value = (bool, int, float)[dtype.kind](value)
    if dtype.kind is Kind.INTEGER and (dtype is not dtypes.int64 or type(value) is int):
        check_integer_range(value, dtype)
    return value


def result_type(*values: Operand) -> DType:
    """Return the dtype that type promotion gives for `values`.

    Tensors with dimensions have priority over 0-d tensors, which have priority over numbers. An
    operand of lower priority affects the result only if its kind (bool, integer, float) is higher.

    Args:
        *values: The operands: tensors, arrays or numbers.

    Returns:
        The promoted dtype.
    """
    dtype_by_priority: list[DType | None] = [None, None, None]
    for value in values:
        if is_number(value):
            priority, dtype = 2, dtypes.DEFAULT_DTYPES[get_number_kind(value)]
        else:
            tensor = convert_operand(value)
            priority, dtype = 0 if tensor._shape else 1, tensor._storage.dtype
        dtype_by_priority[priority] = dtypes.promote_types(
            dtype_by_priority[priority] or dtype, dtype
        )
    return max(
        (dtype for dtype in dtype_by_priority if dtype is not None), key=lambda dtype: dtype.kind
    )


def are_same_float_type(a: Operand, b: Operand) -> bool:
    """Return whether `a` and `b` are tensors on one device, both float32 or both float64."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    x, y = a._storage, b._storage
    return x.dtype is y.dtype and x.backend is y.backend and x.dtype in FULL_PRECISION_DTYPES


def promote_operands(name: str, *values: Operand, min_kind: Kind = Kind.BOOL) -> list[Any]:
    """Cast `values` to their common dtype, of kind `min_kind` or higher. Numbers stay numbers."""
    if len(values) == 2:  # Fast paths for floating-point operands.
        a, b = values
        if isinstance(a, Tensor) and a._storage.dtype.is_floating_point:
            if type(b) is float or type(b) is SymScalar or are_same_float_type(a, b):
                return [a, b]
            if type(b) is int:
                return [a, float(b)]
        elif type(a) is float and isinstance(b, Tensor) and b._storage.dtype.is_floating_point:
            return [a, b]
    return cast_operands(*resolve_operands(name, values, min_kind))


def resolve_operands(
    name: str, values: Sequence[Operand], min_kind: Kind
) -> tuple[list[Any], DType, Backend]:
    """Return `values` as tensors and numbers, with their common dtype and backend."""
    # Fast path: the first operand determines the dtype.
    if len(values) == 2 and isinstance(values[0], Tensor):
        storage, other = values[0]._storage, values[1]
        if isinstance(other, Tensor):
            has_common_dtype = other.dtype is storage.dtype and other.backend is storage.backend
        else:
            has_common_dtype = type(other) is int and storage.dtype is not dtypes.bool
        if has_common_dtype and storage.dtype.kind >= min_kind:
            return list(values), storage.dtype, storage.backend
    arrays = [value for value in values if not is_number(value)] or [values[0]]
    tensor_by_id = dict(zip(map(id, arrays), convert_operands(*arrays), strict=True))
    backend = get_common_backend(name, list(tensor_by_id.values()))
    operands = [tensor_by_id.get(id(value), value) for value in values]
    dtype = result_type(*operands)
    return operands, dtypes.DEFAULT_DTYPES[min_kind] if dtype.kind < min_kind else dtype, backend


def cast_operands(operands: list[Any], dtype: DType, backend: Backend) -> list[Any]:
    """Cast `operands` to `dtype`, and move the tensors among them to `backend`."""
    return [
        move_tensor(cast_operand(x, dtype), backend)
        if isinstance(x, Tensor)
        else cast_number(x, dtype)
        for x in operands
    ]


def promote_to_tensors(name: str, *values: Operand, min_kind: Kind = Kind.BOOL) -> list[Tensor]:
    """Like `promote_operands`, but convert numbers to 0-d tensors."""
    if len(values) == 2 and are_same_float_type(*values):
        return list(values)
    return wrap_numbers(promote_operands(name, *values, min_kind=min_kind))


def wrap_numbers(operands: list[Any]) -> list[Tensor]:
    """Return promoted `operands` with each number as a 0-d tensor."""
    like = next(x for x in operands if isinstance(x, Tensor))
    return [
        x if isinstance(x, Tensor) else make_full_tensor(like.backend, (), x, like.dtype)
        for x in operands
    ]


def get_common_backend(name: str, tensors: list[Tensor]) -> Backend:
    """Return the backend of `tensors`. As in PyTorch, a 0-d CPU tensor matches any device."""
    device_tensors = [t for t in tensors if t._shape or t.device.type != "cpu"] or tensors
    for tensor in device_tensors:
        if tensor.backend is not device_tensors[0].backend:
            raise make_device_mismatch_error(name, device_tensors[0].backend, tensor.backend)
    return device_tensors[0].backend


def upcast_half(x: Tensor) -> Tensor:
    """Cast a half `x` to float32, for a computation that requires more precision or range."""
    return cast_tensor(x, dtypes.float32) if x._storage.dtype.is_half else x


def as_float(value: Operand) -> Tensor:
    """Convert `value` to a tensor, and cast bool and integers to the default float dtype."""
    tensor = convert_operand(value)
    if tensor._storage.dtype.is_floating_point:
        return tensor
    return cast_tensor(tensor, get_default_float_dtype())
