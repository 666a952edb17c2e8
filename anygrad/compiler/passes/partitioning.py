"""Partitioning: splits a graph into subgraphs around the calls that a target cannot capture."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from anygrad.compiler.ir.graph import BoundGraph, Graph, GraphInput, GraphNode, find_live_nodes
from anygrad.compiler.ir.ops import LEAF_OPS, SIDE_EFFECT_OPS, Tag, select_ops
from anygrad.compiler.ir.strides import get_contiguous_strides

# Each segment repeats these ops, which costs less than passing their results between segments.
_REPEATED_OPS = LEAF_OPS | select_ops(Tag.VIEW | Tag.OVERLAPPING_VIEW) | {"full"}


class Segment(NamedTuple):
    """A subgraph, and the call that follows it. The lists hold nodes of the original graph."""

    graph: Graph
    arguments: list[GraphNode]  # The value of each dynamic input. It is row-major, or an input.
    exports: list[GraphNode]  # The node that each output computes.
    call: GraphNode | None  # Its operands are exports. It is None for the last segment.
    call_results: dict[int, GraphNode]  # The nodes that `call` computes, by result index.


def partition_graph(graph: Graph, calls: Collection[GraphNode]) -> list[Segment]:
    """Return a segment for each of `calls`, and a last one, which has the results of `graph`."""
    groups: list[list[GraphNode]] = [[]]
    call_results: dict[GraphNode, dict[int, GraphNode]] = {}
    for node in graph.nodes:
        if node in calls:
            call_results[node] = {} if node.result_types else {0: node}
            groups.append([])
        elif node.op == "get_result" and node.args[0] in calls:
            call_results[node.args[0]][node.args[1]] = node
        elif node.op not in _REPEATED_OPS:
            groups[-1].append(node)

    # In reverse, since a segment must export the values that the later segments read.
    segments = [_extract_segment(graph, set(groups[-1]), graph.outputs, None, {})]
    required_nodes = dict.fromkeys(segments[0].arguments)
    for group, (call, results) in reversed(list(zip(groups, call_results.items(), strict=False))):
        exports = dict.fromkeys([*call.iter_operands(), *(x for x in group if x in required_nodes)])
        segments.append(_extract_segment(graph, set(group), list(exports), call, results))
        required_nodes |= dict.fromkeys(segments[-1].arguments)
    return segments[::-1]


def _extract_segment(
    graph: Graph,
    members: set[GraphNode],
    exports: list[GraphNode],
    call: GraphNode | None,
    call_results: dict[int, GraphNode],
) -> Segment:
    """Return the segment that computes `exports` with `members` and the repeated ops."""
    node_map: dict[GraphNode, GraphNode] = {}
    for node in graph.nodes:
        if node in members or node.op in _REPEATED_OPS:
            node_map[node] = node.replace_operands([node_map[x] for x in node.iter_operands()])
        else:
            node_map[node] = GraphNode("input", (), {}, node.shape, node.dtype, node.backend)
    mutations, lazy_grads = ({}, []) if call else (graph.input_mutations, graph.lazy_grads)
    effects = [node for node in members if node.op in SIDE_EFFECT_OPS]
    roots = [*exports, *mutations, *mutations.values(), *lazy_grads, *effects]
    nodes = find_live_nodes([node_map[x] for x in roots], list(node_map.values()))
    live_nodes, graph_inputs = set(nodes), {x.node: x for x in graph.inputs}
    inputs = {
        node: graph_inputs.get(node) or GraphInput(new_node, get_contiguous_strides(node.shape))
        for node, new_node in node_map.items()
        if new_node.op == "input" and new_node in live_nodes
    }
    static_arrays = {x: array for x in inputs if (array := graph.get_static_array(x)) is not None}
    subgraph = BoundGraph(
        graph.backend,
        nodes,
        list(inputs.values()),
        [node for node in graph.scalars if node in live_nodes],
        {target: node_map[node] for target, node in mutations.items()},
        [node_map[x] for x in exports],
        [node_map[x] for x in lazy_grads],
        static_arrays,
    )
    arguments = [node for node in inputs if node not in static_arrays]
    return Segment(subgraph, arguments, exports, call, call_results)
