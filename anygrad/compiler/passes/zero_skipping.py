"""Zero skipping: marks the matmuls that should convert a mostly zero input to CSR."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from anygrad.compiler.ir.graph import Graph, GraphNode, skip_view_ops
from anygrad.compiler.ir.ops import COLLECTIVE_OPS, VIEW_OPS

_MIN_ROW_LENGTH = 256
_MIN_MAC_COUNT = 2**20
_ZERO_PRESERVING_OPS = VIEW_OPS | {"astype"}


def find_sparse_candidates(graph: Graph) -> list[GraphNode]:
    """Return the inputs for which a sparse matmul would be faster, if they are sparse."""
    data_nodes = {
        graph_input.node
        for graph_input in graph.inputs
        if not graph_input.is_parameter and graph_input.node not in graph.input_mutations
    }
    operands = {
        skip_view_ops(operand, _ZERO_PRESERVING_OPS): None
        for node in graph.nodes
        if _can_skip_zeros(node) and node.size * node.args[0].shape[1] >= _MIN_MAC_COUNT
        for operand in node.args
        if max(operand.shape) >= _MIN_ROW_LENGTH and operand.size < 2**30
    }
    return [node for node in operands if node in data_nodes]


def mark_sparse_operands(graph: Graph, sparse_inputs: Collection[GraphNode]) -> Graph:
    """Return `graph` with the option `sparse_operands` on each matmul of one of `sparse_inputs`.

    The option holds the indices of those operands. A matmul after a collective is not marked,
    because the call could not be retried if the conversion failed.
    """
    if not sparse_inputs:
        return graph
    node_map: dict[GraphNode, GraphNode] = {}
    has_collective = False
    for node in graph.nodes:
        has_collective |= node.op in COLLECTIVE_OPS
        new_node = node.replace_operands([node_map[x] for x in node.iter_operands()])
        if _can_skip_zeros(node) and node.args[0].shape[1] > 1 and not has_collective:
            bases = [skip_view_ops(x, _ZERO_PRESERVING_OPS) for x in node.args]
            if indices := tuple(i for i, base in enumerate(bases) if base in sparse_inputs):
                new_node = replace(new_node, options={"sparse_operands": indices})
        node_map[node] = new_node
    return graph.replace_nodes(list(node_map.values()), node_map)


def _can_skip_zeros(node: GraphNode) -> bool:
    is_full_precision = node.dtype.is_floating_point and not node.dtype.is_half
    return node.op == "matmul" and len(node.shape) == 2 and is_full_precision
