"""PyTorch's dtype limits, default dtype, memory formats and typed tensor classes."""

from __future__ import annotations

from enum import Enum
from typing import Any, overload

import numpy as np

from anygrad.backend import DeviceLike, DType, dtypes, resolve_backend
from anygrad.backend.dtypes import Kind
from anygrad.core.autocast_state import notify_config_change
from anygrad.core.context import abort_trace
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import get_default_float_dtype
from anygrad.ops.creation import from_sizes_or_data

__all__ = [
    "finfo", "iinfo", "get_default_dtype", "set_default_dtype", "is_floating_point", "is_complex",
    "memory_format", "preserve_format", "contiguous_format", "channels_last", "channels_last_3d",
    "BoolTensor", "ByteTensor", "CharTensor", "ShortTensor", "IntTensor", "LongTensor",
    "HalfTensor", "FloatTensor", "DoubleTensor", "BFloat16Tensor",
]  # fmt: skip


class finfo:
    """The numerical limits of a floating-point dtype.

    The attributes are `bits`, `min`, `max`, `eps`, `tiny`, `smallest_normal`, `resolution` and
    `dtype`.

    Args:
        type: The dtype; None selects the default dtype.

    Raises:
        TypeError: If `type` is not a floating-point dtype.
    """

    def __init__(self, type: DType | None = None) -> None:
        dtype = dtypes.as_dtype(type or get_default_dtype())
        if not dtype.is_floating_point:
            raise TypeError(f"finfo requires a floating-point dtype, got {dtype}; use iinfo")
        info = dtypes.get_finfo(dtype)
        self.dtype, self.bits = dtype.name, info.bits
        self.min, self.max, self.eps = float(info.min), float(info.max), float(info.eps)
        self.tiny = self.smallest_normal = float(info.smallest_normal)
        self.resolution = 10.0 ** -int(info.precision)

    def __repr__(self) -> str:
        return f"finfo(min={self.min:g}, max={self.max:g}, eps={self.eps:g}, dtype={self.dtype})"


class iinfo:
    """The numerical limits of an integer dtype: `bits`, `min`, `max` and `dtype`.

    Args:
        type: The dtype.

    Raises:
        TypeError: If `type` is not an integer dtype.
    """

    def __init__(self, type: DType) -> None:
        dtype = dtypes.as_dtype(type)
        if dtype.kind is not Kind.INTEGER:
            raise TypeError(f"iinfo requires an integer dtype, got {dtype}; use finfo for floats")
        info = np.iinfo(dtype.name)
        self.dtype, self.bits, self.min, self.max = dtype.name, info.bits, info.min, info.max

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"


get_default_dtype = get_default_float_dtype


def set_default_dtype(d: DType) -> None:
    """Set the dtype of Python floats and of new floating-point tensors.

    Args:
        d: The new default dtype.

    Raises:
        TypeError: If `d` is not a floating-point dtype.
    """
    if not isinstance(d, DType) or not d.is_floating_point:
        raise TypeError(
            f"the default dtype must be a floating-point dtype such as anygrad.float64, got {d!r}"
        )
    abort_trace("sets the default dtype")
    dtypes.DEFAULT_DTYPES[Kind.FLOAT] = d
    notify_config_change()


def is_floating_point(input: Tensor) -> bool:
    """Return whether `input` has a floating-point dtype.

    Args:
        input: The input tensor.

    Returns:
        True for float16, bfloat16, float32 and float64.
    """
    return input.is_floating_point()


def is_complex(input: Tensor) -> bool:
    """Return whether `input` has a complex dtype.

    Args:
        input: The input tensor.

    Returns:
        Always False, because complex dtypes are not supported.
    """
    return False


class memory_format(Enum):
    """PyTorch's memory formats. They have no effect, because each backend selects its layout."""

    preserve_format, contiguous_format, channels_last, channels_last_3d = range(4)


preserve_format, contiguous_format, channels_last, channels_last_3d = memory_format

_TYPE_NAMES = {
    dtypes.bool: "BoolTensor", dtypes.uint8: "ByteTensor", dtypes.int8: "CharTensor",
    dtypes.int16: "ShortTensor", dtypes.int32: "IntTensor", dtypes.int64: "LongTensor",
    dtypes.float16: "HalfTensor", dtypes.float32: "FloatTensor", dtypes.float64: "DoubleTensor",
    dtypes.bfloat16: "BFloat16Tensor",
}  # fmt: skip


_TENSOR_TYPE_DOCSTRING = """Create a tensor of dtype {dtype} on the {device} device.

The class can also be passed to `isinstance` and `Tensor.type`.

Args:
    *data: The sizes of a tensor of zeros, or one array or sequence to copy.
    device: Another device for the result, or None.

Returns:
    The new tensor.
"""


class TensorType(type):
    """The metaclass of classes such as `LongTensor`, which create and match one dtype."""

    dtype: DType
    device: DeviceLike

    def __call__(cls, *data: Any, device: DeviceLike = None) -> Tensor:
        return from_sizes_or_data(data, cls.dtype, cls.device if device is None else device)

    def __instancecheck__(cls, value: object) -> bool:
        if not isinstance(value, Tensor) or value.dtype is not cls.dtype:
            return False
        return value.device.type == (cls.device or resolve_backend(None).device.type)


def make_tensor_types(device: str | None) -> list[TensorType]:
    """Create one `TensorType` for each dtype. If `device` is None, they use the default backend."""
    module = f"anygrad.{device}" if device else "anygrad"
    tensor_types = []
    for dtype, name in _TYPE_NAMES.items():
        docstring = _TENSOR_TYPE_DOCSTRING.format(dtype=dtype.name, device=device or "default")
        attributes = {"dtype": dtype, "device": device, "__module__": module, "__doc__": docstring}
        tensor_types.append(TensorType(name, (), attributes))
    return tensor_types


BoolTensor, ByteTensor, CharTensor, ShortTensor, IntTensor, LongTensor, *_float_types = (
    make_tensor_types(None)
)
HalfTensor, FloatTensor, DoubleTensor, BFloat16Tensor = _float_types


@overload
def get_or_convert_type(input: Tensor, dtype: None = None) -> str: ...
@overload
def get_or_convert_type(
    input: Tensor, dtype: DType | type | str, non_blocking: bool = False
) -> Tensor: ...
def get_or_convert_type(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """Return the type name of `input`, or convert it to `dtype`.

    Args:
        input: The input tensor.
        dtype: A dtype, a tensor class such as `LongTensor`, the name of one, or None.
        non_blocking: Ignored; accepted for PyTorch compatibility.

    Returns:
        The type name, such as `"anygrad.FloatTensor"`, if `dtype` is None; otherwise the converted
        tensor.
    """
    if dtype is None:
        module = "anygrad.cuda" if input.is_cuda else "anygrad"
        return f"{module}.{_TYPE_NAMES[input.dtype]}"
    if isinstance(dtype, str):
        *path, name = dtype.split(".")
        types = make_tensor_types("cuda" if "cuda" in path else None)
        dtype = next((tensor_type for tensor_type in types if tensor_type.__name__ == name), dtype)
    if dtype is Tensor:
        return input.to(get_default_dtype())
    if isinstance(dtype, TensorType):
        return input.to(resolve_backend(dtype.device), dtype.dtype)
    return input.to(dtypes.as_dtype(dtype))
