"""Orders the recomputation of each checkpoint after the gradient that it is recomputed for.

A recomputation reads only values of the forward pass. Without a barrier, the scheduler could run
it during the forward pass, and its results would stay live as long as saved activations.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from anygrad.compiler.ir.graph import Graph, GraphNode, skip_view_ops
from anygrad.compiler.ir.ops import SIDE_EFFECT_OPS, VIEW_OPS


def insert_recomputation_barriers(graph: Graph) -> Graph:
    """Return `graph` with `after` nodes on the operands from which each recomputation starts."""
    dependencies = _find_output_grads(graph)
    if not dependencies:
        return graph
    parameters = {x.node for x in graph.inputs if x.is_parameter}
    nodes: list[GraphNode] = []
    node_map: dict[GraphNode, GraphNode] = {}
    barriers: dict[tuple[GraphNode, GraphNode], GraphNode] = {}
    ordered_nodes: set[tuple[GraphNode, int]] = set()  # Nodes that follow a tag's dependency.
    for node in graph.nodes:
        operands, tag = list(node.iter_operands()), node.recompute_tag
        new_operands = [node_map[x] for x in operands]
        if (dependency := dependencies.get(tag)) is not None:
            if any(
                (x, tag) in ordered_nodes or skip_view_ops(x, VIEW_OPS) is dependency
                for x in operands
            ):
                ordered_nodes.add((node, tag))
            elif (x := _select_barrier_operand(node, parameters)) is not None:
                if (x, dependency) not in barriers:
                    args = (node_map[x], node_map[dependency])
                    barriers[x, dependency] = replace(
                        node,
                        op="after",
                        args=args,
                        options={},
                        shape=x.shape,
                        dtype=x.dtype,
                        result_types=(),
                    )
                    nodes.append(barriers[x, dependency])
                new_operands[operands.index(x)] = barriers[x, dependency]
                ordered_nodes.add((node, tag))
        node_map[node] = node.replace_operands(new_operands)
        nodes.append(node_map[node])
    return graph.replace_nodes(nodes, node_map)


def _find_output_grads(graph: Graph) -> dict[int, GraphNode]:
    """Map each tag to the last array that precedes its nodes and that one of them reads."""
    indices = {node: index for index, node in enumerate(graph.nodes)}
    start_indices: dict[int, int] = {}
    last_indices: dict[int, int] = {}
    for index, node in enumerate(graph.nodes):
        if tag := node.recompute_tag:
            start_index = start_indices.setdefault(tag, index)
            for x in node.iter_operands():
                base = skip_view_ops(x, VIEW_OPS)
                if last_indices.get(tag, -1) < indices[base] < start_index and _is_array(base):
                    last_indices[tag] = indices[base]
    return {tag: graph.nodes[index] for tag, index in last_indices.items()}


def _is_array(node: GraphNode) -> bool:
    return node.size > 0 and node.op != "scalar" and not node.result_types


def _select_barrier_operand(node: GraphNode, parameters: Collection[GraphNode]) -> GraphNode | None:
    """Return the operand to delay, preferring an activation, or None if `node` may run early."""
    if node.op in SIDE_EFFECT_OPS or skip_view_ops(node, VIEW_OPS).op == "input":
        return None
    return max(
        filter(_is_array, node.iter_operands()),
        key=lambda x: (skip_view_ops(x, VIEW_OPS) not in parameters, x.size),
        default=None,
    )
