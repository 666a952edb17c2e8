"""Generates source that rebuilds a result's autograd graph, so that `backward()` works."""

from __future__ import annotations

from types import FunctionType
from typing import Any, Protocol

from anygrad.compiler.python_codegen import GlobalsTable
from anygrad.compiler.tracing.guards.base import is_constant
from anygrad.compiler.tracing.tracer import Tracer
from anygrad.core.engine import traverse_nodes
from anygrad.core.multi_output import MultiOutputOp
from anygrad.core.op import Edge, GradTarget, Node, SavedTensor, VjpRule
from anygrad.core.tensor import Tensor


class ValueEmitter(Protocol):
    """The members of `OutputCodegen` that rebuilding an autograd graph requires."""

    tracer: Tracer
    globals_table: GlobalsTable
    variables: dict[int, str]
    reachable_ids: set[int]

    def emit_value(self, value: Any) -> str: ...
    def emit_call(self, function: Any, *arguments: str) -> str: ...
    def emit_assignment(self, obj: Any, source: str, /, *, once: bool = False) -> str: ...
    def mark_unsupported(self, reason: str) -> str: ...


def is_module_function(value: Any) -> bool:
    """Return whether `value` is a function that no call creates, so compiled calls can reuse it."""
    return type(value) is FunctionType and "<locals>" not in value.__qualname__


def emit_grad_target(emitter: ValueEmitter, grad_target: GradTarget | None) -> str:
    if not isinstance(grad_target, Node):
        return emitter.emit_value(grad_target)
    if grad_target.sequence_nr < emitter.tracer.start_sequence_nr:
        for external in emitter.tracer.external_tensors.values():
            if external.grad_target is grad_target:
                return f"{external.source}._get_grad_target()"
        return emitter.mark_unsupported(
            "returns a tensor whose autograd graph begins before the call"
        )
    if id(grad_target) not in emitter.variables:
        nodes = _collect_new_nodes(emitter, grad_target)
        if any(node.saved is None for node in nodes):
            return _emit_freed_graph(emitter, grad_target, nodes)
        for node in nodes:
            if id(node) not in emitter.variables:
                _emit_node(emitter, node)
    return emitter.variables[id(grad_target)]


def mark_graph_reachable(emitter: ValueEmitter, root: GradTarget | None) -> None:
    """Mark the objects that the autograd graph of `root` holds as not escaped."""
    for node in _collect_new_nodes(emitter, root):
        referents: list[Any] = [edge.grad_target for edge in node.next_edges]
        for value in (node.saved or {}).values():
            referents += (
                [value.storage, value.grad_target] if type(value) is SavedTensor else [value]
            )
        for leaf in [x for x in referents if isinstance(x, Tensor)]:
            tensors = [x for x in (leaf, leaf._grad) if isinstance(x, Tensor)]
            referents += [*tensors, *(x._storage for x in tensors)]
        emitter.reachable_ids.update(map(id, referents))


def _collect_new_nodes(emitter: ValueEmitter, root: GradTarget | None) -> list[Node]:
    """Return the nodes reachable from `root` that the traced call created, oldest first."""
    start_sequence_nr = emitter.tracer.start_sequence_nr
    nodes = (
        node
        for node in traverse_nodes([] if root is None else [root])
        if node.sequence_nr > start_sequence_nr
    )
    return sorted(nodes, key=lambda node: node.sequence_nr)


def _emit_node(emitter: ValueEmitter, node: Node) -> None:
    pullback = (node.saved or {}).get("pullback")
    if type(node.op) is MultiOutputOp and pullback is not None and not is_module_function(pullback):
        emitter.mark_unsupported(
            f"returns a tensor whose backward pass runs Python code, in {node.op.name}"
        )
    elif node.retained_tensor is not None:
        emitter.mark_unsupported("returns a tensor that retains its gradient")
    edge_sources = [_emit_edge(emitter, edge) for edge in node.next_edges]
    emitter.emit_assignment(
        node, _emit_node_constructor(emitter, node, edge_sources, emitter.emit_value(node.saved))
    )


def _emit_freed_graph(emitter: ValueEmitter, root: Node, nodes: list[Node]) -> str:
    """Emit one freed node for a freed graph. Differentiating either raises the same error."""
    mark_graph_reachable(emitter, root)
    tracer, node_ids = emitter.tracer, set(map(id, nodes))
    external_edges = {
        id(edge.grad_target): edge
        for node in nodes
        for edge in node.next_edges
        if id(edge.grad_target) not in node_ids
        and not (isinstance(edge.grad_target, Tensor) and tracer.is_intermediate(edge.grad_target))
    }
    edge_sources = [_emit_edge(emitter, edge) for edge in external_edges.values()]
    if not edge_sources:  # The engine checks a node's saved values only if the node has an edge.
        rule = _emit_vjp_rule(emitter, root.next_edges[0].rule)
        edge_sources = [emitter.emit_call(Edge, rule, "None", "()", "None", "None")]
    static_ids = {
        key for key, external in tracer.external_tensors.items() if not external.is_dynamic
    }
    source = _emit_node_constructor(emitter, root, edge_sources, "None")
    return emitter.emit_assignment(root, source, once=external_edges.keys() <= static_ids)


def _emit_node_constructor(
    emitter: ValueEmitter, node: Node, edge_sources: list[str], saved: str
) -> str:
    op = emitter.globals_table.add_global(node.op, (type(node.op), node.op.name))
    backend = emitter.globals_table.bind_object(node.backend)
    return emitter.emit_call(Node, op, backend, f"[{', '.join(edge_sources)}]", saved)


def _emit_edge(emitter: ValueEmitter, edge: Edge) -> str:
    rule, grad_target = (
        _emit_vjp_rule(emitter, edge.rule),
        emit_grad_target(emitter, edge.grad_target),
    )
    metadata = map(emitter.emit_value, (edge.shape, edge.dtype, edge.backend))
    return emitter.emit_call(Edge, rule, grad_target, *metadata)


def _emit_vjp_rule(emitter: ValueEmitter, rule: VjpRule) -> str:
    """Bind `rule` by its code and captured values, since ops like `cat` create rules per call."""
    function = rule.function
    referents = [cell.cell_contents for cell in function.__closure__ or ()]
    referents += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    identity = [repr(value) if is_constant(value) else id(value) for value in referents]
    return emitter.globals_table.add_global(rule, (function.__code__, *identity))
