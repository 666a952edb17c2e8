"""The array API's dtype and device inspection functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from anygrad.backend import (
    Device,
    DeviceLike,
    DType,
    available_backends,
    dtypes as types,
    resolve_backend,
)
from anygrad.backend.dtypes import Kind
from anygrad.core.tensor import Tensor
from anygrad.ops import convert, type_info

_SIGNED_DTYPES = {types.int8, types.int16, types.int32, types.int64}
_FLOAT_DTYPES = set(types.FLOAT_DTYPES)
_DTYPES_BY_KIND: dict[str, set[DType]] = {
    "bool": {types.bool},
    "signed integer": _SIGNED_DTYPES,
    "unsigned integer": {types.uint8},
    "integral": _SIGNED_DTYPES | {types.uint8},
    "real floating": _FLOAT_DTYPES,
    "complex floating": set(),
    "numeric": _SIGNED_DTYPES | _FLOAT_DTYPES | {types.uint8},
}


def _get_dtype(value: DType | Tensor) -> DType:
    return value.dtype if isinstance(value, Tensor) else types.as_dtype(value)


def _make_dtype_info(info_class: Callable[[DType], Any], value: DType | Tensor) -> Any:
    limits = info_class(_get_dtype(value))
    limits.dtype = _get_dtype(value)  # PyTorch's attribute is the dtype's name.
    return limits


def finfo(value: DType | Tensor) -> Any:
    """Return the limits of a floating-point dtype, such as `eps`, `min` and `max`.

    Args:
        value: A dtype, or a tensor of that dtype.
    """
    return _make_dtype_info(type_info.finfo, value)


def iinfo(value: DType | Tensor) -> Any:
    """Return the limits of an integer dtype: `bits`, `min` and `max`.

    Args:
        value: A dtype, or a tensor of that dtype.
    """
    return _make_dtype_info(type_info.iinfo, value)


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> bool:
    """Return whether `dtype` matches `kind`.

    Args:
        dtype: The dtype to test.
        kind: A dtype, a kind name such as `"real floating"`, or a tuple of alternatives.

    Raises:
        ValueError: If `kind` is an unknown name.
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, item) for item in kind)
    if isinstance(kind, str) and kind not in _DTYPES_BY_KIND:
        raise ValueError(f"kind must be one of {list(_DTYPES_BY_KIND)}, got {kind!r}")
    return dtype in _DTYPES_BY_KIND[kind] if isinstance(kind, str) else dtype is kind


def result_type(*arrays_and_dtypes: Any) -> DType:
    """Return the dtype that type promotion gives for the arguments.

    Args:
        *arrays_and_dtypes: Tensors, dtypes and Python numbers.

    Raises:
        ValueError: If no argument is a tensor or a dtype.
    """
    dtypes = [_get_dtype(x) for x in arrays_and_dtypes if not convert.is_number(x)]
    if not dtypes:
        raise ValueError(
            f"result_type requires at least one tensor or dtype, got {arrays_and_dtypes}"
        )
    dtype = functools.reduce(types.promote_types, dtypes)
    scalar_kinds = [convert.get_number_kind(x) for x in arrays_and_dtypes if convert.is_number(x)]
    scalar_kind = max(scalar_kinds, default=Kind.BOOL)
    return types.DEFAULT_DTYPES[scalar_kind] if scalar_kind > dtype.kind else dtype


def can_cast(from_: DType | Tensor, to: DType, /) -> bool:
    """Return whether type promotion converts `from_` to `to` within one dtype kind.

    Args:
        from_: The source dtype, or a tensor of that dtype.
        to: The target dtype.
    """
    source = _get_dtype(from_)
    return source.kind is to.kind and types.promote_types(source, to) is to


class NamespaceInfo:
    """The array API's inspection object, which `__array_namespace_info__()` returns."""

    def capabilities(self) -> dict[str, Any]:
        """Return the optional array API features and their support."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        """Return the device of new tensors."""
        return resolve_backend(None).device

    def devices(self) -> list[Device]:
        """Return the default device of each available backend."""
        return [resolve_backend(name).device for name in available_backends()]

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        """Return the default dtype of each kind.

        Args:
            device: Ignored, because all devices have the same defaults.
        """
        return {
            "real floating": type_info.get_default_dtype(),
            "integral": types.int64,
            "indexing": types.int64,
        }

    def dtypes(self, *, device: DeviceLike = None, kind: Any = None) -> dict[str, DType]:
        """Return the supported standard dtypes by name.

        Args:
            device: The device, or None for the default one.
            kind: A filter as in `isdtype`, or None for all dtypes.
        """
        # The standard has no 16-bit floats, and allows only its own names here.
        supported = [d for d in resolve_backend(device).dtypes_by_native.values() if not d.is_half]
        return {d.name: d for d in supported if kind is None or isdtype(d, kind)}
