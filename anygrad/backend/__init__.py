"""The backend interface over an array library, and backend selection at run time."""

from anygrad.backend.base import Backend, BackendUnavailableError
from anygrad.backend.devices import Device
from anygrad.backend.dtypes import DType
from anygrad.backend.namespace import Array, Bounds, Namespace, Shape
from anygrad.backend.registry import (
    DeviceLike,
    available_backends,
    get_backend,
    resolve_backend,
    set_backend,
    use_backend,
)
from anygrad.backend.sparse import SparseLayout

__all__ = [
    "Device", "DType", "Array", "Bounds", "Namespace", "Shape", "Backend",
    "BackendUnavailableError", "DeviceLike", "available_backends", "resolve_backend", "get_backend",
    "set_backend", "use_backend", "SparseLayout",
]  # fmt: skip
