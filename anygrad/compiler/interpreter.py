"""The interpreter fallback, which runs a graph op by op if a backend generates no code for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anygrad.backend import Array
from anygrad.compiler.executable import Executable, UnsupportedGraphError
from anygrad.compiler.ir.graph import Graph, GraphNode
from anygrad.compiler.ir.ops import OP_DEFS, Tag, select_ops
from anygrad.compiler.passes.rematerialization import rematerialize_activations
from anygrad.compiler.python_codegen import GlobalsTable, compile_function, format_tuple

# The result of an op with no `OpDef` may alias an operand too.
_ALLOCATING_OPS = OP_DEFS.keys() - select_ops(Tag.VIEW | Tag.OVERLAPPING_VIEW | Tag.MAY_ALIAS)


def compile_graph(graph: Graph) -> Executable:
    try:
        return graph.backend.compile(graph) or GraphInterpreter(graph)
    except UnsupportedGraphError as reason:
        return GraphInterpreter(graph, f"there is no generated code for {reason}")


class GraphInterpreter(Executable):
    """Runs each node as an array call, and frees each array after its last use."""

    def __init__(self, graph: Graph, reason: str = "this backend generates no code") -> None:
        graph, self._reason = rematerialize_activations(graph, fuses=False).graph, reason
        self._backend, self._globals_table = graph.backend, GlobalsTable()
        self._names = {node: f"v{i}" for i, node in enumerate(graph.nodes)}
        self._scalars: tuple[float, ...] = ()
        self._lazy_grads: Sequence[Array] = ()
        self._bounds_error_types = tuple(
            {check.args[1].error for check in graph.bounds_checks if not graph.has_collectives}
        )
        last_user = {operand: node for node in graph.nodes for operand in node.iter_operands()}
        persistent_nodes = {*graph.results, *graph.input_mutations}
        body = [f"{format_tuple(self._names[node] for node in graph.scalars)} = scalars"]
        for node in graph.nodes:
            if (array := graph.get_static_array(node)) is not None:
                body.append(f"{self._names[node]} = {self._globals_table.bind_object(array)}")
            elif node.op not in ("input", "scalar"):
                body.append(f"{self._names[node]} = {self._emit_op_call(node)}")
            dead_nodes = {
                x: None
                for x in node.iter_operands()
                if last_user[x] is node and x not in persistent_nodes
            }
            body += [f"del {self._names[x]}" for x in dead_nodes]
        body += self._emit_epilogue(graph)
        parameters = [self._names[node] for node in graph.dynamic_inputs]
        namespace = self._globals_table.objects | {"xp": graph.backend.xp}
        self._call_count = len(graph.nodes) - len(graph.inputs) - len(graph.scalars)
        self._function = compile_function(
            "run_graph", ", ".join(["scalars", *parameters]), body, namespace
        )

    def _emit_op_call(self, node: GraphNode) -> str:
        if node.op == "constant":
            return self._globals_table.bind_object(self._backend.from_host(node.args[0]))
        arguments = [self._emit_argument(arg) for arg in node.args]
        arguments += [f"{key}={self._emit_argument(arg)}" for key, arg in node.options.items()]
        return f"xp.{node.op}({', '.join(arguments)})"

    def _emit_argument(self, arg: Any) -> str:
        if type(arg) is tuple:
            return format_tuple(map(self._emit_argument, arg))
        return self._names[arg] if type(arg) is GraphNode else self._globals_table.emit_literal(arg)

    def _emit_epilogue(self, graph: Graph) -> list[str]:
        returned_nodes: set[GraphNode] = set()

        def emit_owned_array(node: GraphNode) -> str:
            is_shared = node.op not in _ALLOCATING_OPS or node in returned_nodes
            returned_nodes.add(node)
            return f"xp.{'copy' if is_shared else 'asarray'}({self._names[node]})"

        outputs = format_tuple(map(emit_owned_array, graph.outputs))
        lazy_grads = format_tuple(map(emit_owned_array, graph.lazy_grads))
        lines = [f"results = {outputs}, {lazy_grads}"]
        # Materialize every new value before mutating any input, since it may be a view of one.
        lines += [
            f"w{i} = {emit_owned_array(node)}"
            for i, node in enumerate(graph.input_mutations.values())
        ]
        lines += [
            f"{self._names[target]}[...] = w{i}" for i, target in enumerate(graph.input_mutations)
        ]
        return [*lines, "return results"]

    def run(self, *arrays: Array) -> Sequence[Array] | None:
        try:
            outputs, self._lazy_grads = self._backend.call(self._function, self._scalars, *arrays)
        except self._bounds_error_types:
            return None
        return outputs

    def set_scalars(self, *values: float) -> None:
        self._scalars = values

    def fetch_lazy_grad(self, index: int) -> Array:
        return self._lazy_grads[index]

    def describe_kernels(self) -> str:
        return f"{self._call_count} array calls in the graph interpreter: {self._reason}"
