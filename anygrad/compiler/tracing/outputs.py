"""Generates source that reconstructs the outputs of a traced call after each compiled call.

The outputs are its result, the gradients that it set, and the autograd graphs of those tensors.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container
from typing import Any

import numpy as np

from anygrad.backend import Backend, DType
from anygrad.compiler.ir.graph import GraphNode
from anygrad.compiler.python_codegen import format_tuple
from anygrad.compiler.tracing import autograd_codegen
from anygrad.compiler.tracing.array_proxy import ArrayProxy
from anygrad.compiler.tracing.dataclass_utils import (
    create_instance,
    get_fields,
    is_dataclass_like,
    set_fields,
)
from anygrad.compiler.tracing.guards.base import is_constant
from anygrad.compiler.tracing.tracer import Tracer
from anygrad.core.grad_mode import set_grad_enabled
from anygrad.core.op import SavedTensor, apply_view_op
from anygrad.core.storage import Storage
from anygrad.core.symbolic_scalars import SymScalar
from anygrad.core.tensor import Tensor, make_view_tensor, wrap_array
from anygrad.core.views import ViewOps


class OutputCodegen:
    """Emits the outputs of one trace.

    `container_variables` maps the id of each argument container to its variable, and `guarded_ids`
    holds the ids of the guarded objects.
    """

    def __init__(
        self, tracer: Tracer, container_variables: dict[int, str], guarded_ids: Container[int]
    ) -> None:
        self.tracer, self.globals_table = tracer, tracer.globals_table
        self._guarded_ids = guarded_ids
        self._pending_container_ids: set[int] = set()
        self.variables = dict(container_variables)  # Keyed by the id of the traced object.
        self.setup: list[str] = []  # Run once.
        self.lines: list[str] = []  # Run after each compiled call, whose outputs are `out`.
        self.outputs: list[GraphNode] = []
        self.lazy_grads: list[GraphNode] = []
        self.reachable_ids: set[int] = set()  # New objects that are reachable from the outputs.
        self.has_proxies = False
        self.unsupported_reason: str | None = None

    def mark_unsupported(self, reason: str) -> str:
        self.unsupported_reason = self.unsupported_reason or reason
        return "None"

    def emit_assignment(self, obj: Any, source: str, *, once: bool = False) -> str:
        """Assign `source` to a new variable that represents `obj`, and return the variable."""
        self.variables[id(obj)] = variable = f"r{len(self.lines) + len(self.setup)}"
        self.reachable_ids.add(id(obj))
        (self.setup if once else self.lines).append(f"{variable} = {source}")
        return variable

    def emit_call(self, function: Any, *arguments: str) -> str:
        return f"{self.globals_table.bind_object(function)}({', '.join(arguments)})"

    def emit_grad_assignment(self, owner: Tensor) -> None:
        external, grad = self.tracer.external_tensors[id(owner)], owner._grad
        if not external.is_dynamic and isinstance(grad, Tensor) and self._can_defer_grad(grad):
            source = f"deferred{len(self.lazy_grads)}"
            self.lazy_grads.append(self.tracer.new_storages[grad._storage])
            self.reachable_ids |= {id(grad), id(grad._storage)}
        else:
            source = self.emit_value(grad)
        self.lines.append(f"{external.source}._grad = {source}")

    def _can_defer_grad(self, grad: Tensor) -> bool:
        """Return whether `grad` is a new base tensor whose storage nothing else references."""
        grads = (owner._grad for owner in self.tracer.grads_written.values())
        return (
            grad._storage in self.tracer.new_storages
            and not (grad._view_ops or grad.requires_grad or id(grad._storage) in self.variables)
            and sum(isinstance(x, Tensor) and x._storage is grad._storage for x in grads) == 1
        )

    def emit_value(self, value: Any) -> str:
        """Return an expression that reconstructs `value` in a compiled call."""
        if type(value) is SymScalar:
            self.has_proxies = True
            self.reachable_ids.add(id(value))
            return self.tracer.scalar_tracer.emit_value(value)
        if type(value) is ArrayProxy:
            self.has_proxies = True
            return self.mark_unsupported("returns a raw array argument")
        if id(value) in self.variables:
            return self.variables[id(value)]
        if isinstance(value, Tensor):
            return self._emit_tensor(value)
        if type(value) is SavedTensor:
            return self._emit_saved_tensor(value)
        if isinstance(value, tuple):
            items = format_tuple(map(self.emit_value, value))
            if type(value) is tuple:
                return items
            return f"tuple.__new__({self.globals_table.bind_object(type(value))}, {items})"
        if is_constant(value) or _is_native_dtype(value):
            return self.globals_table.emit_literal(value)
        if id(value) in self._guarded_ids or isinstance(value, DType | Backend | type):
            return self.globals_table.bind_object(value)
        if autograd_codegen.is_module_function(value):
            return self.globals_table.bind_object(value)
        if id(value) in self._pending_container_ids:
            return self.mark_unsupported(
                f"returns or stores a {type(value).__name__} that contains itself"
            )
        self._pending_container_ids.add(id(value))
        source = self._emit_container(value)
        self._pending_container_ids.remove(id(value))
        # One variable for each container, since it may be both returned and stored.
        return self.emit_assignment(value, source)

    def _emit_container(self, value: Any) -> str:
        if type(value) is list:
            return f"[{', '.join(map(self.emit_value, value))}]"
        if type(value) in (dict, OrderedDict):
            pairs = (
                f"{self.emit_value(key)}: {self.emit_value(item)}" for key, item in value.items()
            )
            source = f"{{{', '.join(pairs)}}}"
            return source if type(value) is dict else self.emit_call(OrderedDict, source)
        if is_dataclass_like(value) and not isinstance(value, dict):
            cls, fields = (
                self.globals_table.bind_object(type(value)),
                self._emit_container(get_fields(value)),
            )
            return self.emit_call(create_instance, cls, fields)
        return self.mark_unsupported(
            f"returns or stores a {type(value).__name__}, which a compiled call cannot reconstruct"
        )

    def _emit_saved_tensor(self, saved: SavedTensor) -> str:
        storage, view_ops = self._emit_storage_view(saved.storage, saved.view_ops)
        version = f"{storage}.version - {saved.storage.version - saved.version}"
        return self.emit_call(
            SavedTensor,
            storage,
            view_ops,
            version,
            autograd_codegen.emit_grad_target(self, saved.grad_target),
        )

    def _add_output(self, storage: Storage) -> tuple[str, str]:
        """Make a new `storage` a graph output, and return expressions for its array and backend."""
        self.outputs.append(self.tracer.new_storages[storage])
        return f"out[{len(self.outputs) - 1}]", self.globals_table.bind_object(storage.backend)

    def _emit_storage_view(self, storage: Storage, view_ops: ViewOps) -> tuple[str, str]:
        """Return expressions for `storage` and `view_ops`."""
        if storage in self.tracer.new_storages:
            if id(storage) not in self.variables:
                self.emit_assignment(storage, self.emit_call(Storage, *self._add_output(storage)))
            return self.variables[id(storage)], self.emit_value(view_ops)
        alias = self.tracer.find_input_alias(storage, view_ops)
        if alias is None or alias.variable is None:
            return self.globals_table.bind_object(storage), self.emit_value(view_ops)
        relative_ops = self.emit_value(view_ops[len(alias.view_ops) :])
        return f"{alias.variable}._storage", f"{alias.variable}._view_ops + {relative_ops}"

    def _emit_tensor(self, tensor: Tensor) -> str:
        if tensor.is_sparse:
            return self.mark_unsupported("returns a sparse tensor that is not an argument")
        if not self.tracer.is_intermediate(tensor):
            self.tracer.track_tensor(tensor)
            return self.tracer.external_tensors[id(tensor)].source
        if type(tensor) is not Tensor or vars(tensor):
            self.mark_unsupported("returns a new tensor of a subclass, or with attributes")
        base = self._find_view_base(tensor)
        variable = (
            self._emit_base_tensor(tensor) if base is None else self._emit_view_tensor(tensor, base)
        )
        if tensor._grad is not None:
            self.lines.append(f"{variable}._grad = {self.emit_value(tensor._grad)}")
        return variable

    def _emit_base_tensor(self, tensor: Tensor) -> str:
        """Emit a tensor that has its own autograd history."""
        storage, grad_target = tensor._storage, tensor._get_grad_target()
        if (
            tensor._view_ops
            or id(storage) in self.variables
            or storage not in self.tracer.new_storages
        ):
            variable = self.emit_assignment(
                tensor,
                self.emit_call(
                    make_view_tensor, *self._emit_storage_view(storage, tensor._view_ops)
                ),
            )
        else:  # Fast path for the common case.
            variable = self.emit_assignment(
                tensor, self.emit_call(wrap_array, *self._add_output(storage))
            )
            self.variables[id(storage)] = f"{variable}._storage"
            self.reachable_ids.add(id(storage))
        if grad_target is not None:
            self.lines.append(f"{variable}._requires_grad = True")
            if grad_target is not tensor:
                node = autograd_codegen.emit_grad_target(self, grad_target)
                self.lines.append(f"{variable}._node = {node}")
        return variable

    def _emit_view_tensor(self, view: Tensor, base: Tensor) -> str:
        """Emit a view whose autograd history derives from `base`."""
        autograd_codegen.mark_graph_reachable(self, view._get_grad_target())
        view_ops = self.emit_value(view._view_ops[len(base._view_ops) :])
        is_tracked = view._base is not None and view._base.is_tracked
        return self.emit_assignment(
            view, self.emit_call(rebuild_view, self.emit_value(base), view_ops, f"{is_tracked}")
        )

    def _find_view_base(self, view: Tensor) -> Tensor | None:
        """Return the base of `view`, or the argument that is a view between the two."""
        view._get_grad_target()  # Updates `view._base`.
        if view._base is None or view._base.get_relative_view_ops(view) is None:
            return None
        base = view._base.tensor
        alias = self.tracer.find_input_alias(view._storage, view._view_ops)
        if alias is None or alias.variable is None or self.tracer.is_intermediate(base):
            return base
        externals = self.tracer.external_tensors.values()
        candidates = (
            external.tensor
            for external in externals
            if external.is_dynamic
            and (
                external.tensor is base
                or (external.tensor._base and external.tensor._base.tensor is base)
            )
            and view._view_ops[: len(external.view_ops)] == external.view_ops
        )
        return next(candidates, base)


def rebuild_view(base: Tensor, view_ops: ViewOps, is_tracked: bool) -> Tensor:
    with set_grad_enabled(is_tracked):
        for view_op in view_ops:
            base = apply_view_op(base, view_op)
    if not is_tracked and base._base is not None:
        base._base.is_tracked = False
    return base


def unwrap_proxies(value: Any) -> Any:
    """Return `value` with symbolic scalars and array proxies replaced by concrete values."""
    if type(value) is SymScalar:
        return value.value
    if type(value) is ArrayProxy:
        return value.array
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(unwrap_proxies, value))
    if type(value) is list:
        value[:] = map(unwrap_proxies, value)
    elif type(value) in (dict, OrderedDict):
        value.update({key: unwrap_proxies(item) for key, item in value.items()})
    elif is_dataclass_like(value):
        set_fields(value, unwrap_proxies(get_fields(value)))
    return value


def _is_native_dtype(value: Any) -> bool:
    """Return whether `value` is a backend's dtype, which VJP rules save among their options."""
    package = type(value).__module__.partition(".")[0]
    is_strict_dtype = package == "array_api_strict" and "DType" in type(value).__name__
    return is_strict_dtype or isinstance(value, np.dtype)
