"""The tracer that implements `vmap`, by backing each logical tensor with a physical batch.

Tensors keep their backend, and ops are unaware of batching. The physical arrays may themselves be
batched or traced, so `vmap` nests and compiles.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from anygrad.backend import Array, Backend, Namespace, Shape
from anygrad.core import views
from anygrad.core.context import context
from anygrad.core.eager_tracer import EagerTracer
from anygrad.core.op import call_on_physical_tensors
from anygrad.core.storage import Storage
from anygrad.core.tensor import Tensor, wrap_storage
from anygrad.core.views import ViewOps
from anygrad.func.batching_rules import BatchedArray, BatchedNamespace, make_value_access_error


class Batch(NamedTuple):
    """The batch of one `vmap` call. Its identity marks the storages that belong to that call."""

    size: int
    randomness: str

    def owns_storage(self, storage: Storage) -> bool:
        return not storage.is_physical and storage.array.batch is self


class _PhysicalView(NamedTuple):
    """A proxy for one example's array: the view that holds the whole batch on its first axis."""

    batch: Batch
    storage: Storage
    view_ops: ViewOps
    shape: Shape


class BatchedStorage(Storage):
    __slots__ = ()  # Keeps the layout of `Storage`, which `__class__` assignment requires.
    is_physical = False

    def __init__(self, batch: Batch, physical: Tensor) -> None:
        self.array = _PhysicalView(
            batch, physical._storage, physical._view_ops, physical._shape[1:]
        )
        self.backend, self.dtype = physical.backend, physical.dtype

    @property
    def version(self) -> int:
        return self.array.storage.version

    @version.setter
    def version(self, version: int) -> None:
        self.array.storage.version = version

    def get_view_array(self, view_ops: ViewOps) -> Array:
        raise make_value_access_error()

    def get_physical_array(self, view_ops: ViewOps) -> Array:
        return self.array.storage.get_physical_array(self.array.view_ops)


class BatchInterpreter:
    """A `TracerProtocol` that handles the batch axis, and delegates the rest to the outer one."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._outer: Any = context.tracer or EagerTracer()
        self._local_storages: weakref.WeakSet[Storage] = weakref.WeakSet()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._outer, name)

    def get_namespace(self, backend: Backend) -> BatchedNamespace:
        return BatchedNamespace(self._outer.get_namespace(backend), *self._batch)

    def track_tensor(self, tensor: Tensor) -> None:
        if not self._batch.owns_storage(tensor._storage):
            self._outer.track_tensor(tensor)

    def read_view(self, storage: Storage, view_ops: ViewOps) -> BatchedArray:
        xp = self.get_namespace(storage.backend)
        if not self._batch.owns_storage(storage):
            return BatchedArray(xp, self._outer.read_view(storage, view_ops), is_shared=True)
        base = BatchedArray(
            xp, self._outer.read_view(storage.array.storage, storage.array.view_ops)
        )
        return storage.backend.call(views.apply_view_ops, cast(Namespace, xp), base, view_ops)

    def write_view(self, storage: Storage, view_ops: ViewOps, value: BatchedArray) -> None:
        if value.is_shared and not self._batch.owns_storage(storage):
            self._outer.write_view(storage, view_ops, value.inner)
            return
        if not self._batch.owns_storage(storage) and storage not in self._local_storages:
            raise RuntimeError(
                "vmap cannot write batched values in place to an unbatched tensor; use the "
                "out-of-place form, or call model.eval() if the tensor is a running statistic"
            )
        backend, xp = storage.backend, cast(Namespace, value.xp)
        base = backend.call(
            views.scatter_into_base, xp, self.read_view(storage, ()), view_ops, value
        )
        physical = backend.call(xp.to_physical, base)
        if self._batch.owns_storage(storage):
            self._outer.write_view(storage.array.storage, storage.array.view_ops, physical)
            return
        batched = self.create_storage(
            backend, BatchedArray(value.xp, backend.call(xp.inner.copy, physical))
        )
        # The outer tracer must see the write that increments the version.
        batched.version = storage.version
        self._outer.write_view(batched.array.storage, (), physical)
        storage.__class__, storage.array = BatchedStorage, batched.array

    def create_storage(self, backend: Backend, value: Array) -> Storage:
        is_wrapped = type(value) is BatchedArray
        storage = self._outer.create_storage(backend, value.inner if is_wrapped else value)
        if is_wrapped and not value.is_shared:
            return BatchedStorage(self._batch, wrap_storage(storage))
        self._local_storages.add(storage)
        return storage

    def call_on_physical_tensors(
        self, function: Callable[..., list[Tensor]], tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        """See `anygrad.core.op.call_on_physical_tensors`."""
        backend, ndim = tensors[0].backend, max(x.ndim for x in tensors)
        xp, arrays = self.get_namespace(backend), [x._read_array() for x in tensors]
        physical_tensors = [
            wrap_storage(self._outer.create_storage(backend, backend.call(xp.align_rank, x, ndim)))
            for x in arrays
        ]
        context.tracer = None if type(self._outer) is EagerTracer else self._outer
        try:
            results = call_on_physical_tensors(function, *physical_tensors)
        finally:
            context.tracer = cast(Any, self)
        if all(x.is_shared for x in arrays):
            return results
        return [wrap_storage(BatchedStorage(self._batch, x)) for x in results]

    def read_grad(self, tensor: Tensor) -> None:
        if not self._batch.owns_storage(tensor._storage):
            self._outer.read_grad(tensor)

    def write_grad(self, tensor: Tensor) -> None:
        if (
            not self._batch.owns_storage(tensor._storage)
            and tensor._storage not in self._local_storages
        ):
            raise RuntimeError("cannot set .grad of an unbatched tensor under vmap; use func.grad")

    def run_side_effect(self, callback: Callable[[], None]) -> None:
        try:
            self._outer.run_side_effect(callback)
        finally:
            context.tracer = cast(Any, self)
