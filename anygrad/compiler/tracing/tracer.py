"""Traces the array operations of one eager call, and builds its graph."""

from __future__ import annotations

import bisect
import operator
import weakref
from collections.abc import Callable, Container, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygrad.backend import Array, Backend, dtypes
from anygrad.compiler.ir.graph import GraphNode, format_argument
from anygrad.compiler.ir.ops import COLLECTIVE_OPS, LEAF_OPS
from anygrad.compiler.python_codegen import GlobalsTable
from anygrad.compiler.tracing.array_proxy import ArrayProxy
from anygrad.compiler.tracing.guards.base import Guard
from anygrad.compiler.tracing.guards.trace_rules import get_user_source_location
from anygrad.compiler.tracing.scalars import ScalarTracer
from anygrad.compiler.tracing.traced_array import TracedArray, TracingNamespace
from anygrad.core import views
from anygrad.core.context import TracerContext, context, disable_tracing
from anygrad.core.op import GradTarget, Node, sequence_counter
from anygrad.core.storage import Storage
from anygrad.core.symbolic_scalars import SymScalar
from anygrad.core.tensor import Tensor, make_view_tensor
from anygrad.core.views import ViewOps

MAX_GRAPH_NODES = 100_000


class CompileError(RuntimeError):
    """A function compiled with `fullgraph=True` performs an operation that cannot be compiled."""


@dataclass(eq=False)
class InputAlias:
    """A storage that existed before the call, or an argument's view of such a storage."""

    storage: Storage
    view_ops: ViewOps
    variable: str | None  # Its tensor's variable in a compiled call; None if it is static.
    array: Array
    initial_node: GraphNode
    current_node: GraphNode

    @property
    def is_written(self) -> bool:
        return self.current_node is not self.initial_node


class ExternalTensor(NamedTuple):
    """A tensor that existed before the call, with its state at its first use."""

    tensor: Tensor
    source: str  # Its variable in a compiled call.
    is_dynamic: bool  # Whether each call may pass a different tensor.
    source_name: str
    storage: Storage
    view_ops: ViewOps
    grad_target: GradTarget | None
    attributes: frozenset[str]


class Tracer:
    def __init__(self, globals_table: GlobalsTable, fullgraph: bool) -> None:
        self.globals_table, self._fullgraph = globals_table, fullgraph
        self.scalar_tracer = ScalarTracer(globals_table)
        self.unsupported_reason: str | None = None
        self.start_sequence_nr = next(sequence_counter)
        self.nodes: list[GraphNode] = []
        self.scalars: dict[str, GraphNode] = {}
        self.guards: list[Guard] = []
        self.external_tensors: dict[int, ExternalTensor] = {}
        self.input_aliases: dict[Storage, list[InputAlias]] = {}
        self.new_storages: weakref.WeakKeyDictionary[Storage, GraphNode] = (
            weakref.WeakKeyDictionary()
        )
        self.new_tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.grads_written: dict[int, Tensor] = {}
        self._backward_pass_index = self._last_sequence_nr = 0
        self._forward_locations: list[tuple[int, str]] = []  # With the first sequence number.
        self._backward_locations: dict[str, str] = {}  # Keyed by the line of the `backward` call.
        self._recompute_tags, self._recomputation_count = [0], 0
        self._grads_read: set[int] = set()
        self._cse_table: dict[Hashable, GraphNode] = {}
        self._namespaces: dict[Backend, TracingNamespace] = {}

    def enable_tracing(self) -> AbstractContextManager[None]:
        return TracerContext(self)

    def close(self) -> None:
        """Break the cycles that would keep the call's tensors alive."""
        self.scalar_tracer.is_active = False
        self._namespaces.clear()
        self.scalar_tracer.pop_mutations()

    def report_caught_error(self) -> None:
        """Mark the trace unsupported, because an array operation has raised.

        The trace completes only if the function catches the error.
        """
        self.unsupported_reason = (
            self.unsupported_reason
            or f"{get_user_source_location()} catches an error that depends on tensor values"
        )

    def abort_trace(self, reason: str) -> None:
        if self.unsupported_reason is None:
            self.unsupported_reason = f"{get_user_source_location()} {reason}"
            if self._fullgraph:
                raise CompileError(f"cannot compile with fullgraph=True: {self.unsupported_reason}")

    def get_namespace(self, backend: Backend) -> TracingNamespace:
        if backend not in self._namespaces:
            self._namespaces[backend] = TracingNamespace(self, backend)
        return self._namespaces[backend]

    def add_node(self, node: GraphNode) -> GraphNode:
        """Add `node` and return it, or return an equal earlier node (common subexpression)."""
        if len(self.nodes) >= MAX_GRAPH_NODES:
            self.abort_trace(f"runs more than {MAX_GRAPH_NODES} array operations; compile one step")
        if self.unsupported_reason is not None:
            return node
        arguments = [x if type(x) is GraphNode else format_argument(x) for x in node.args]
        if node.op not in LEAF_OPS:
            node.recompute_tag = self._recompute_tags[-1]
        arguments.append(repr((node.options, node.recompute_tag)))
        cse_key = (node.op, node.shape, node.dtype, node.backend, *arguments)
        if node.op == "input" or node.op in COLLECTIVE_OPS or cse_key not in self._cse_table:
            node.source_location = self._get_source_location()
            node.backward_pass_index = self._backward_pass_index
            self._cse_table[cse_key] = node
            self.nodes.append(node)
        return self._cse_table[cse_key]

    def _get_source_location(self) -> str:
        """Return the user's current line, or in a backward pass that of the forward op."""
        location = get_user_source_location()
        if location in self._backward_locations and not context.grad_enabled:
            return self._backward_locations[location]
        self._backward_locations = {}
        if not self._forward_locations or self._forward_locations[-1][1] != location:
            self._forward_locations.append((next(sequence_counter), location))
        return location

    def begin_recomputation(self) -> None:
        """Give the nodes until `end_recomputation` a new `recompute_tag`."""
        self._recomputation_count += 1
        self._recompute_tags.append(self._recomputation_count)

    def end_recomputation(self) -> None:
        self._recompute_tags.pop()

    def get_scalar_node(self, symbol: SymScalar) -> GraphNode | float:
        if symbol.scalar_tracer is not self.scalar_tracer:
            return symbol.value
        if symbol.name not in self.scalars:
            dtype = dtypes.float64 if type(symbol.value) is float else dtypes.int64
            self.scalars[symbol.name] = self.add_node(
                GraphNode("scalar", (symbol.name,), {}, (), dtype)
            )
        return self.scalars[symbol.name]

    def is_intermediate(self, tensor: Tensor) -> bool:
        if id(tensor) in self.external_tensors:
            return False
        return tensor._storage in self.new_storages or id(tensor) in self.new_tensors

    def track_intermediate(self, tensor: Tensor) -> None:
        self.new_tensors[id(tensor)] = tensor

    def track_tensor(self, tensor: Tensor, source_name: str = "a tensor") -> None:
        if id(tensor) in self.external_tensors or self.is_intermediate(tensor):
            return
        self._register_external(tensor, None, source_name)
        if (alias := self.find_input_alias(tensor._storage, tensor._view_ops)) and alias.variable:
            self._guard_aliasing(alias, self.globals_table.bind_object(tensor), source_name)

    def track_named_tensor(self, tensor: Tensor, source_name: str) -> None:
        """Track a tensor that the function can reach other than through its arguments."""
        self.track_tensor(tensor, source_name)
        if (external := self.external_tensors.get(id(tensor))) is not None:
            self.external_tensors[id(tensor)] = external._replace(source_name=source_name)
            if external.is_dynamic:
                self.guards.append(
                    Guard(
                        f"{external.source} is {self.globals_table.bind_object(tensor)}",
                        source_name,
                    )
                )

    def add_input(self, tensor: Tensor, variable: str, source_name: str) -> None:
        """Track the tensor in `variable`, which may be a different tensor on each call."""
        if (external := self.external_tensors.get(id(tensor))) is not None:
            self.guards.append(Guard(f"{variable} is {external.source}", source_name))
            return
        self._register_external(tensor, variable, source_name)
        alias = self.find_input_alias(tensor._storage, tensor._view_ops)
        if alias is not None and len(alias.view_ops) == len(tensor._view_ops):
            self._guard_aliasing(alias, variable, source_name)
            self.guards.append(
                Guard(f"len({variable}._view_ops) == {len(alias.view_ops)}", source_name)
            )
            return
        alias = self._add_input_alias(tensor._storage, tensor._view_ops, variable)
        # A gradient can become an input after a tensor that aliases it was registered.
        for other in self.external_tensors.values():
            shares_storage = other.storage is alias.storage and not other.is_dynamic
            if shares_storage and self.find_input_alias(other.storage, other.view_ops) is alias:
                self._guard_aliasing(alias, other.source, other.source_name)

    def _register_external(self, tensor: Tensor, variable: str | None, source_name: str) -> None:
        self.external_tensors[id(tensor)] = ExternalTensor(
            tensor,
            variable or self.globals_table.bind_object(tensor),
            variable is not None,
            source_name,
            tensor._storage,
            tensor._view_ops,
            tensor._get_grad_target(),
            frozenset(vars(tensor)),
        )

    def _guard_aliasing(self, alias: InputAlias, source: str, source_name: str) -> None:
        """Guard that the tensor `source` is still a view of `alias`."""
        if alias.variable is None:
            expression = f"{source}._storage is {self.globals_table.bind_object(alias.storage)}"
        else:
            expression = f"{source}._storage is {alias.variable}._storage"
            expression += (
                f" and {source}._view_ops[:{len(alias.view_ops)}] == {alias.variable}._view_ops"
            )
        self.guards.append(Guard(expression, f"the memory that {source_name} shares"))

    def list_input_aliases(self) -> list[InputAlias]:
        return [alias for aliases in self.input_aliases.values() for alias in aliases]

    def find_escaped_value_location(self, reachable_ids: Container[int]) -> str | None:
        """Return where an escaped value was created: "" if unknown, or None if none escaped."""
        for storage, node in self.new_storages.items():
            if id(storage) not in reachable_ids:
                return node.source_location
        objects = [*self.new_tensors.values(), *(symbol() for symbol in self.scalar_tracer.symbols)]
        return "" if any(x is not None and id(x) not in reachable_ids for x in objects) else None

    def find_input_alias(self, storage: Storage, view_ops: ViewOps) -> InputAlias | None:
        matches = [
            alias
            for alias in self.input_aliases.get(storage, ())
            if len(alias.view_ops) <= len(view_ops)
            and all(map(operator.is_, alias.view_ops, view_ops))
        ]
        return max(matches, key=lambda alias: len(alias.view_ops), default=None)

    def _add_input_alias(
        self, storage: Storage, view_ops: ViewOps, variable: str | None
    ) -> InputAlias:
        array = storage.get_view_array(view_ops)
        node = self.add_node(
            GraphNode("input", (), {}, array.shape, storage.dtype, storage.backend)
        )
        alias = InputAlias(storage, view_ops, variable, array, node, node)
        self.input_aliases.setdefault(storage, []).append(alias)
        return alias

    def _resolve_view_base(
        self, storage: Storage, view_ops: ViewOps
    ) -> tuple[TracedArray, InputAlias | None, ViewOps]:
        """Return a view's base array, its input alias if any, and the remaining view ops."""
        xp = self.get_namespace(storage.backend)
        if storage in self.new_storages:
            return TracedArray(xp, self.new_storages[storage], storage.array), None, view_ops
        alias = self.find_input_alias(storage, view_ops) or self._add_input_alias(storage, (), None)
        return (
            TracedArray(xp, alias.current_node, storage.get_view_array(alias.view_ops)),
            alias,
            view_ops[len(alias.view_ops) :],
        )

    def read_view(self, storage: Storage, view_ops: ViewOps) -> TracedArray:
        root, _, remaining_ops = self._resolve_view_base(storage, view_ops)
        return storage.backend.call(views.apply_view_ops, root.xp, root, remaining_ops)

    def write_view(self, storage: Storage, view_ops: ViewOps, value: TracedArray) -> None:
        root, alias, remaining_ops = self._resolve_view_base(storage, view_ops)
        base_node = storage.backend.call(
            views.scatter_into_base, root.xp, root, remaining_ops, value
        ).node
        storage.overwrite_view(view_ops, value.array)
        if alias is None:
            self.new_storages[storage] = base_node
        else:
            alias.current_node = base_node

    def create_storage(self, backend: Backend, value: Array) -> Storage:
        traced = (
            value
            if type(value) is TracedArray
            else self.get_namespace(backend).trace_constant(value)
        )
        is_array = type(traced.array) is backend.array_type
        storage = Storage(traced.array if is_array else backend.xp.asarray(traced.array), backend)
        self.new_storages[storage] = traced.node
        return storage

    def unwrap_proxy(self, value: Any) -> Tensor | None:
        if type(value) is not ArrayProxy:
            return None
        if value.tensor.is_sparse:
            return value.tensor
        tensor = make_view_tensor(value.tensor._storage, ())
        is_copy = tensor._storage.array is not value.array
        return tensor.clone() if is_copy else tensor

    def read_grad(self, tensor: Tensor) -> None:
        self.track_tensor(tensor)
        if (
            self.is_intermediate(tensor)
            or id(tensor) in self._grads_read
            or id(tensor) in self.grads_written
        ):
            return
        self._grads_read.add(id(tensor))
        external = self.external_tensors[id(tensor)]
        source, source_name = f"{external.source}.grad", f"the grad of {external.source_name}"
        if isinstance(grad := tensor._grad, Tensor):
            variable = f"g{len(self._grads_read)}"
            self.guards.append(Guard(f"({variable} := {source}) is not None", source_name))
            self.add_input(grad, variable, source_name)
        else:
            self.guards.append(Guard(f"{source} is None", source_name))

    def write_grad(self, tensor: Tensor) -> None:
        self.track_tensor(tensor)
        if not self.is_intermediate(tensor):
            self.grads_written[id(tensor)] = tensor

    def on_node_backward(self, node: Node) -> None:
        if node.sequence_nr < self.start_sequence_nr:
            self.abort_trace("differentiates through an autograd graph created before the call")
        if node.sequence_nr >= self._last_sequence_nr:  # It decreases within one backward pass.
            self._backward_pass_index += 1
        self._last_sequence_nr = node.sequence_nr
        if index := bisect.bisect(self._forward_locations, (node.sequence_nr, "")):
            location = f"{self._forward_locations[index - 1][1]} (backward)"
            self._backward_locations = {get_user_source_location(): location}

    def run_side_effect(self, action: Callable[[], None]) -> None:
        with disable_tracing():
            action()
        self.scalar_tracer.add_side_effect(action)
