"""Raw NumPy, CuPy and SciPy arrays as arguments of a compiled function."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from anygrad.backend import Array, Backend, resolve_backend
from anygrad.core.context import abort_trace
from anygrad.core.sparse import SparseTensor, from_scipy
from anygrad.core.storage import Storage
from anygrad.core.tensor import Tensor, wrap_storage
from anygrad.ops.convert import infer_scipy_dtype

_CONVERSIONS = ("array", "iter", "bool", "float", "int", "repr", "str", "format")


def is_raw_array(value: Any) -> bool:
    """Return whether `value` is an array that the current backend accepts as an input."""
    backend = resolve_backend(None)
    if type(value) is np.ndarray:
        is_supported = value.dtype.name in (
            dtype.name for dtype in backend.dtypes_by_native.values()
        )
        return is_supported and value.dtype.isnative and value.flags.aligned
    return (
        type(value) is backend.array_type
        and getattr(value, "dtype", None) in backend.dtypes_by_native
    )


def convert_raw_array(array: Array, backend: Backend) -> Tensor:
    device_array = backend.from_host(array) if type(array) is np.ndarray else array
    return wrap_storage(Storage(device_array, backend))


def convert_scipy_matrix(matrix: Any) -> SparseTensor:
    return from_scipy(matrix, infer_scipy_dtype(matrix))


class ArrayProxy:
    """A proxy for a raw array argument during tracing.

    When passed to anygrad, it is a graph input like a tensor. The graph cannot capture any other
    use of its values, so such a use aborts the trace and is forwarded to the real array.
    """

    __slots__ = ("array", "tensor")
    __array_priority__ = 1

    def __init__(self, array: Array, tensor: Tensor) -> None:
        self.array, self.tensor = array, tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.array)

    def __len__(self) -> int:
        return len(self.array)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.array, name)
        return (
            value
            if name in ("shape", "ndim", "size", "dtype")
            else getattr(self.unwrap_array(), name)
        )

    def unwrap_array(self) -> Array:
        abort_trace("computes on a raw array argument; pass a tensor")
        return self.array


def _make_forwarding_method(name: str) -> Callable[..., Any]:
    is_mutation_or_indexing = name.startswith(("__i", "__get", "__set"))

    def forward_call(self: ArrayProxy, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Tensor) and not is_mutation_or_indexing:
            return NotImplemented  # The tensor's reflected operator takes it as an input.
        operands = (x.unwrap_array() if type(x) is ArrayProxy else x for x in args)
        return getattr(self.unwrap_array(), name)(*operands, **kwargs)

    return forward_call


for _stem in (*(name[2:-2] for name in vars(operator) if name.startswith("__")), *_CONVERSIONS):
    for _name in (f"__{_stem}__", f"__r{_stem}__"):
        if callable(vars(np.ndarray).get(_name)):
            setattr(ArrayProxy, _name, _make_forwarding_method(_name))
