"""The storage that a tensor shares with all its views."""

from __future__ import annotations

from anygrad.backend import Array, Backend
from anygrad.core import views
from anygrad.core.context import context
from anygrad.core.views import Expand, ViewOps


class Storage:
    """One backend array, which is never replaced, and a version counter for writes to it."""

    __slots__ = ("array", "backend", "dtype", "version", "__weakref__")
    is_physical = True  # False under `vmap`, for a storage that represents one example.

    def __init__(self, array: Array, backend: Backend) -> None:
        self.array = array
        self.backend = backend
        self.dtype = backend.dtypes_by_native[array.dtype]
        self.version = 0

    def read_view(self, view_ops: ViewOps) -> Array:
        """Return a view's values, as an array of the active tracer's namespace if there is one."""
        if context.tracer is not None:
            return context.tracer.read_view(self, view_ops)
        return self.get_view_array(view_ops)

    def write_view(self, view_ops: ViewOps, value: Array) -> None:
        """Overwrite a view with `value`, which has the view's shape and dtype."""
        if context.tracer is not None:
            context.tracer.write_view(self, view_ops, value)
        else:
            self.overwrite_view(view_ops, value)

    def get_view_array(self, view_ops: ViewOps) -> Array:
        """Return a view's values, bypassing the tracer."""
        if not view_ops:
            return self.array
        return self.backend.call(views.apply_view_ops, self.backend.xp, self.array, view_ops)

    def get_physical_array(self, view_ops: ViewOps) -> Array:
        """Like `get_view_array`, but under `vmap` return the values of the whole batch."""
        return self.get_view_array(view_ops)

    def overwrite_view(self, view_ops: ViewOps, value: Array) -> None:
        """Like `write_view`, but bypass the tracer."""
        backend, target = self.backend, self.get_view_array(view_ops)
        if view_ops and (Expand in map(type, view_ops) or not backend.overlaps(target, self.array)):
            target = self.array
            value = backend.call(views.scatter_into_base, backend.xp, target, view_ops, value)
        backend.call(backend.set_item, target, ..., value)
        self.version += 1


def make_storage(backend: Backend, value: Array) -> Storage:
    """Return a storage for an op's result, traced or eager, which must alias no other array."""
    if context.tracer is not None:
        return context.tracer.create_storage(backend, value)
    return make_eager_storage(backend, value)


def make_eager_storage(backend: Backend, value: Array) -> Storage:
    """Like `make_storage`, but bypass the tracer."""
    if type(value) is not backend.array_type:
        value = backend.xp.asarray(value)  # NumPy returns scalars instead of 0-d arrays.
    return Storage(value, backend)
