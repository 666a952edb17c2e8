"""The innermost delegate of tracers that wrap another tracer, such as that of `vmap`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from anygrad.backend import Array, Backend, Namespace
from anygrad.core.storage import Storage, make_eager_storage
from anygrad.core.symbolic_scalars import TrackedDict
from anygrad.core.views import ViewOps


class EagerTracer:
    """A `TracerProtocol` that traces nothing, so that code runs eagerly."""

    @property
    def scalar_tracer(self) -> Any:
        return _EagerScalarTracer()

    def get_namespace(self, backend: Backend) -> Namespace:
        return backend.xp

    def read_view(self, storage: Storage, view_ops: ViewOps) -> Array:
        return storage.get_view_array(view_ops)

    def write_view(self, storage: Storage, view_ops: ViewOps, value: Array) -> None:
        storage.overwrite_view(view_ops, value)

    def create_storage(self, backend: Backend, value: Array) -> Storage:
        return make_eager_storage(backend, value)

    def run_side_effect(self, callback: Callable[[], None]) -> None:
        callback()

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args: None


class _EagerScalarTracer:
    def read_scalar(self, owner: TrackedDict, key: Hashable, value: Any) -> Any:
        return value

    def write_scalar(self, owner: TrackedDict, key: Hashable, value: Any) -> None:
        pass
