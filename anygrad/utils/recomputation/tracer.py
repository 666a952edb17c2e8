"""Observes one run of a checkpointed function: what it reads, changes and computes."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from anygrad.backend import Array, Backend
from anygrad.core.context import context
from anygrad.core.eager_tracer import EagerTracer
from anygrad.core.storage import Storage
from anygrad.core.symbolic_scalars import TrackedDict
from anygrad.core.tensor import Tensor
from anygrad.core.views import ViewOps
from anygrad.ops.random import Generator, current_generator
from anygrad.utils.recomputation.hashing import HashedArray, HashingNamespace, make_key
from anygrad.utils.recomputation.snapshot import Snapshot

# Replaces the default generator in a recomputation, so that other threads can keep drawing from
# that one. Its own state is irrelevant, because every read comes from the forward pass's log.
_recomputation_generator = Generator()


class _ScalarLog:
    """Logs the reads of `TrackedDict` entries, which include the state of every `Generator`.

    In a recomputation, each read returns what the same read returned in the forward pass.
    """

    def __init__(self, outer: Any, forward: _ScalarLog | None) -> None:
        self._outer = outer
        self._reads: dict[tuple[int, Hashable], tuple[TrackedDict, list[Any]]] = {}
        self._replaced: dict[tuple[int, Hashable], tuple[TrackedDict, Any]] = {}
        self._default_state = current_generator.get().state
        self._pending: dict[tuple[int, Hashable], deque[Any]] = {}
        if forward is not None:
            for (owner_id, key), (owner, values) in forward._reads.items():
                pending = self._pending[owner_id, key] = deque(values)
                if owner is forward._default_state:
                    self._pending[id(_recomputation_generator.state), key] = pending

    def read_scalar(self, owner: TrackedDict, key: Hashable, value: Any) -> Any:
        pending = self._pending.get((id(owner), key))
        value = pending.popleft() if pending else self._outer.read_scalar(owner, key, value)
        self._reads.setdefault((id(owner), key), (owner, []))[1].append(value)
        return value

    def write_scalar(self, owner: TrackedDict, key: Hashable, value: Any) -> None:
        if key in owner and (id(owner), key) not in self._replaced:
            previous = self._outer.read_scalar(owner, key, dict.get(owner, key))
            self._replaced[id(owner), key] = owner, previous
        self._outer.write_scalar(owner, key, value)

    def undo_writes(self) -> None:
        for (_, key), (owner, value) in self._replaced.items():
            owner[key] = value


class SegmentTracer:
    """A tracer that wraps the current one. Given `forward`, it observes a recomputation."""

    def __init__(self, forward: SegmentTracer | None = None) -> None:
        self._outer_tracer, self._outer_observer = context.tracer, context.module_observer
        self._outer: Any = context.tracer or EagerTracer()
        self._forward, self._snapshot = forward, Snapshot()
        self.scalar_tracer: _ScalarLog = _ScalarLog(
            self._outer.scalar_tracer, None if forward is None else forward.scalar_tracer
        )
        self._created: weakref.WeakSet[Storage] = weakref.WeakSet()
        # A version and its hash. A value that the forward pass has cached keeps its hash.
        self._hashes: weakref.WeakKeyDictionary[Storage, tuple[int, int]] = (
            weakref.WeakKeyDictionary() if forward is None else forward._hashes.copy()
        )
        # The version of each external storage that was read. The reference keeps its id unique.
        self._input_versions: dict[Storage, int] = {}

    def __getattr__(self, hook: str) -> Any:
        return getattr(self._outer, hook)

    @contextmanager
    def enable_tracing(self) -> Iterator[None]:
        with _use_tracer(self, self.observe_module):
            yield

    @contextmanager
    def rewind_state(self) -> Iterator[None]:
        """Enter the state in which the forward pass began, and undo every change on exit."""
        assert self._forward is not None
        token = current_generator.set(_recomputation_generator)
        self._outer.begin_recomputation()
        try:
            self._forward._snapshot.restore_state(self._outer, undo=self._snapshot)
            yield
        finally:
            self._outer.end_recomputation()
            current_generator.reset(token)
            self._snapshot.restore_state(self._outer)
            self.scalar_tracer.undo_writes()

    def release_outer_tracers(self) -> None:
        """Drop the enclosing tracers, which the tape must not keep alive."""
        self._outer = self._outer_tracer = self._outer_observer = self.scalar_tracer._outer = None

    def find_modified_input(self) -> Storage | None:
        """Return a storage that this recomputation and the forward pass read at other versions."""
        expected = {} if self._forward is None else self._forward._input_versions
        versions = self._input_versions.items()
        return next((x for x, version in versions if expected.get(x, version) != version), None)

    def get_hash(self, storage: Storage, view_ops: ViewOps = ()) -> int:
        version, value_hash = self._hashes.get(storage, (None, 0))
        if version != storage.version:
            self._input_versions.setdefault(storage, storage.version)
            value_hash = hash((id(storage), storage.version))
        return hash((value_hash, make_key(view_ops))) if view_ops else value_hash

    def _set_hash(self, storage: Storage, value_hash: int) -> None:
        self._hashes[storage] = storage.version, value_hash

    def _hash_contents(self, storage: Storage) -> None:
        host = storage.backend.to_host(storage.array)
        self._set_hash(storage, hash((host.tobytes(), host.shape, storage.dtype)))

    def observe_module(self, module: object, is_under_construction: bool) -> None:
        if is_under_construction:
            self._snapshot.exclude_container(vars(module))
        else:
            self._snapshot.save_container(vars(module))
        if self._outer_observer is not None:
            self._outer_observer(module, is_under_construction)

    def get_namespace(self, backend: Backend) -> HashingNamespace:
        inner = self._outer.get_namespace(backend)
        return HashingNamespace(inner, accepts_symbols=self._outer_tracer is not None)

    def track_tensor(self, tensor: Tensor) -> None:
        self._outer.track_tensor(tensor)
        if tensor._storage not in self._created:
            self._snapshot.save_tensor(tensor)

    def read_view(self, storage: Storage, view_ops: ViewOps) -> HashedArray:
        values = self._outer.read_view(storage, view_ops)
        return HashedArray(
            self.get_namespace(storage.backend), values, self.get_hash(storage, view_ops)
        )

    def write_view(self, storage: Storage, view_ops: ViewOps, value: HashedArray) -> None:
        if storage not in self._created:
            self._snapshot.save_storage(storage, self._outer)
        key = (self.get_hash(storage), make_key(view_ops), value.hash) if view_ops else value.hash
        self._outer.write_view(storage, view_ops, value.inner)
        self._set_hash(storage, hash(key))

    def create_storage(self, backend: Backend, value: Array) -> Storage:
        is_hashed = type(value) is HashedArray
        storage: Storage = self._outer.create_storage(backend, value.inner if is_hashed else value)
        self._created.add(storage)
        if is_hashed:
            self._set_hash(storage, value.hash)
        else:
            self._hash_contents(storage)
        return storage

    def unwrap_proxy(self, value: Any) -> Tensor | None:
        # In eager mode, the same raw array reaches `create_storage`, and must get the same hash.
        tensor: Tensor | None = self._outer.unwrap_proxy(value)
        if tensor is not None and not tensor.is_sparse:
            self._hash_contents(tensor._storage)
        return tensor

    def call_on_physical_tensors(
        self, function: Callable[..., list[Tensor]], tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        """See `anygrad.core.op.call_on_physical_tensors`."""
        key = tuple(self.get_hash(x._storage, x._view_ops) for x in tensors)
        with _use_tracer(self._outer_tracer, self._outer_observer):
            results: list[Tensor] = self._outer.call_on_physical_tensors(function, tensors)
        for index, result in enumerate(results):
            self._created.add(result._storage)
            self._set_hash(result._storage, hash((key, index)))
        return results

    def run_side_effect(self, action: Callable[[], None]) -> None:
        with _use_tracer(self._outer_tracer, self._outer_observer):
            self._outer.run_side_effect(action)


@contextmanager
def _use_tracer(tracer: Any, module_observer: Any) -> Iterator[None]:
    previous = context.tracer, context.module_observer
    try:
        context.tracer, context.module_observer = tracer, module_observer
        yield
    finally:
        context.tracer, context.module_observer = previous
