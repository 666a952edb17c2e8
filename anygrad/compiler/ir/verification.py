"""Checks that a graph is well formed, and that it agrees with the op registry."""

from __future__ import annotations

from collections.abc import Container

from anygrad.backend import dtypes
from anygrad.compiler.ir.graph import Graph, GraphNode
from anygrad.compiler.ir.ops import Tag, get_op_def


class InvalidGraphError(Exception):
    """A tracer or a pass has built a graph that violates an invariant of the IR."""


def verify_graph(graph: Graph) -> None:
    """Raise `InvalidGraphError` unless `graph` is in SSA form and each node matches its `OpDef`."""
    defined_nodes: set[GraphNode] = set()
    for index, node in enumerate(graph.nodes):
        try:
            _verify_node(node, defined_nodes)
        except (LookupError, TypeError, ValueError) as error:
            raise InvalidGraphError(f"v{index} = {node.op}(...): {error}") from error
        defined_nodes.add(node)
    input_nodes = {graph_input.node for graph_input in graph.inputs}
    for op, declared_nodes in (("input", input_nodes), ("scalar", set(graph.scalars))):
        if declared_nodes != {node for node in graph.nodes if node.op == op}:
            raise InvalidGraphError(f"graph.{op}s must list exactly the {op} nodes")
    for node in graph.results:
        if node not in defined_nodes or node.result_types:
            raise InvalidGraphError(f"the result {node.op}(...) is not an array of the graph")
    for target, node in graph.input_mutations.items():
        if target not in input_nodes or (target.shape, target.dtype) != (node.shape, node.dtype):
            raise InvalidGraphError(
                f"a mutation must write to an input of type {node.dtype.name}{list(node.shape)}"
            )


def _verify_node(node: GraphNode, defined_nodes: Container[GraphNode]) -> None:
    op_def = get_op_def(node.op)
    if op_def.decompose is not None or Tag.DYNAMIC_SHAPE in op_def.tags:
        raise ValueError("this op cannot be a node")
    if node in defined_nodes:
        raise ValueError("the node occurs twice")
    for operand in node.iter_operands():
        if operand not in defined_nodes:
            raise ValueError(f"its operand {operand.op}(...) is not defined before it")
        if bool(operand.result_types) != (node.op == "get_result"):
            raise ValueError("a multi-output node must be read by get_result, and only by it")
    actual = [x.shape for x in node.result_types] if node.result_types else node.shape
    if op_def.infer_shape is not None:
        expected = op_def.infer_shape(*node.args, **node.options)
        if actual != expected:
            raise ValueError(f"expected the shape {expected}, got {actual}")
    if Tag.PREDICATE in op_def.tags and node.dtype is not dtypes.bool:
        raise ValueError(f"expected the dtype bool, got {node.dtype.name}")
    if op_def.tags & (Tag.VIEW | Tag.OVERLAPPING_VIEW) and node.dtype is not node.args[0].dtype:
        raise ValueError(f"expected the dtype {node.args[0].dtype.name}, got {node.dtype.name}")
