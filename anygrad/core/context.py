"""Thread-local state: the grad mode, the autocast state and the active tracer."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from anygrad.backend import Array, Backend, Namespace
from anygrad.core.autocast_state import NO_AUTOCAST

if TYPE_CHECKING:
    from anygrad.core.op import Node
    from anygrad.core.storage import Storage
    from anygrad.core.symbolic_scalars import TrackedDict
    from anygrad.core.tensor import Tensor
    from anygrad.core.views import ViewOps


class ScalarTracerProtocol(Protocol):
    """Traces Python scalars through a call. See `anygrad.compiler.tracing.scalars`."""

    def read_scalar(self, owner: TrackedDict, key: Hashable, value: Any) -> Any: ...
    def write_scalar(self, owner: TrackedDict, key: Hashable, value: Any) -> None: ...
    def trace_arithmetic(self, template: str, operands: tuple[Any, ...], value: Any) -> Any: ...
    def guard_result(self, template: str, operands: tuple[Any, ...], value: Any) -> None: ...


class TracerProtocol(Protocol):
    """Traces arrays through a call. See `anygrad.compiler.tracing.tracer`."""

    @property
    def scalar_tracer(self) -> ScalarTracerProtocol: ...
    def get_namespace(self, backend: Backend) -> Namespace: ...
    def track_tensor(self, tensor: Tensor) -> None: ...
    def track_intermediate(self, tensor: Tensor) -> None: ...
    def find_input_alias(self, storage: Storage, view_ops: ViewOps) -> Any: ...
    def read_view(self, storage: Storage, view_ops: ViewOps) -> Array: ...
    def write_view(self, storage: Storage, view_ops: ViewOps, value: Array) -> None: ...
    def create_storage(self, backend: Backend, value: Array) -> Storage: ...
    def unwrap_proxy(self, value: Any) -> Tensor | None: ...
    def read_grad(self, tensor: Tensor) -> None: ...
    def write_grad(self, tensor: Tensor) -> None: ...
    def on_node_backward(self, node: Node) -> None: ...
    def run_side_effect(self, callback: Callable[[], None]) -> None: ...
    def abort_trace(self, reason: str) -> None: ...


class _Context(threading.local):
    grad_enabled = True
    autocast = NO_AUTOCAST
    tracer: TracerProtocol | None = None
    module_observer: Callable[[Any, bool], None] | None = None
    """Called as `(module, is_constructing)` before a module runs or is mutated."""
    kernel_timings: list[Any] | None = None
    """While a call is profiled, the list to which executables add each kernel's time."""


context = _Context()


def abort_trace(reason: str) -> None:
    """Abort the active trace, if any. `reason` names the operation that cannot be compiled."""
    if context.tracer is not None:
        context.tracer.abort_trace(reason)


def register_side_effect(callback: Callable[[], None]) -> None:
    """Run `callback` now, and after each compiled call. It must not access tensors."""
    if context.tracer is None:
        callback()
    else:
        context.tracer.run_side_effect(callback)


class TracerContext:
    """Context manager that sets the active tracer.

    It is a class because an interrupted generator would restore the tracer only when collected.
    """

    def __init__(self, tracer: TracerProtocol | None) -> None:
        self._tracer = tracer

    def __enter__(self) -> None:
        self._previous_tracer, context.tracer = context.tracer, self._tracer

    def __exit__(self, *exception: object) -> None:
        context.tracer = self._previous_tracer


def disable_tracing() -> AbstractContextManager[None]:
    """Return a context manager whose body is excluded from the active trace."""
    return TracerContext(None)
