"""Rematerialization: recomputes activations in the backward pass instead of saving them.

Tracing eliminates common subexpressions, so every value that the forward and backward passes share
is saved. Recomputing an elementwise op inside the consuming loop is faster than storing and loading
it. A value that needs a new buffer is rematerialized only if the graph saves at least
`config.min_saved_bytes_for_remat`.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from anygrad.compiler.config import config
from anygrad.compiler.ir.expr import ELEMENTWISE_OPS, PREDICATE_OPS
from anygrad.compiler.ir.graph import Graph, GraphNode, skip_view_ops
from anygrad.compiler.ir.ops import Tag, select_ops
from anygrad.compiler.passes.recomputation_barriers import insert_recomputation_barriers

_MAX_REMAT_DEPTH = 12
_MIN_MEMORY_RATIO = 1.9  # Under 2, so that a 16-bit source and its row statistics qualify.
_VIEW_OPS = select_ops(Tag.VIEW | Tag.OVERLAPPING_VIEW)


class RematResult(NamedTuple):
    graph: Graph  # May contain `after(x, matmul)`: `x`, with a control dependency on `matmul`.
    remat_nodes: Collection[GraphNode] = ()  # Recomputed nodes, which should be inlined.
    saved_nodes: Collection[GraphNode] = ()  # Nodes to store instead of larger activations.


def rematerialize_activations(graph: Graph, *, fuses: bool = True) -> RematResult:
    """Rewrite `graph` so that its backward passes recompute cheap activations.

    Pass `fuses=False` if the executor stores every node and runs them in graph order.
    """
    if fuses:
        graph = insert_recomputation_barriers(graph)
    if all(node.size < config.min_remat_numel for node in graph.nodes):
        return RematResult(graph)
    planner = _RematPlanner(graph, fuses)
    if not planner.remat_subgraphs:
        return RematResult(graph)
    rewriter = _RematRewriter(planner, inserts_barriers=fuses)
    for node in graph.nodes:
        rewriter.add_node(node)
    return RematResult(
        graph.replace_nodes(rewriter.nodes, rewriter.node_map),
        set(rewriter.remat_nodes.values()),
        {rewriter.node_map[x] for x in planner.saved_nodes},
    )


def _get_nbytes(node: GraphNode) -> int:
    return node.size * node.dtype.itemsize


def _is_view(node: GraphNode) -> bool:
    """Return whether `node` needs no buffer. A reshape of `windows` (im2col) may copy."""
    if node.op != "reshape":
        return node.op in _VIEW_OPS
    return skip_view_ops(node.args[0], ("permute_dims",)).op != "windows"


def _get_view_base(node: GraphNode) -> GraphNode:
    while _is_view(node):
        node = node.args[0]
    return node


def _find_compared_nodes(graph: Graph) -> set[GraphNode]:
    """Return the nodes that flow into a comparison of two arrays, such as `x == max(x)`."""
    compared: set[GraphNode] = set()
    for node in reversed(graph.nodes):
        operands = list(node.iter_operands())
        propagates = node in compared and node.op in (*ELEMENTWISE_OPS, *_VIEW_OPS, "astype")
        if propagates or (node.op in PREDICATE_OPS and len(operands) > 1):
            compared.update(operands)
    return compared


class _RematPlanner:
    """Decides, in graph order, whether to save or rematerialize each activation."""

    def __init__(self, graph: Graph, fuses: bool) -> None:
        self._compared_nodes = _find_compared_nodes(graph)
        # Recomputing a checkpoint's input or output gradient would keep its sources live instead.
        self._checkpoint_boundary = {
            base
            for user in graph.nodes
            for base in map(_get_view_base, user.iter_operands())
            if base.recompute_tag != user.recompute_tag
        }
        # Maps each rematerialized activation to all the nodes that are recomputed for it.
        self.remat_subgraphs: dict[GraphNode, set[GraphNode]] = {}
        self.realized_nodes: set[GraphNode] = set()
        self.saved_nodes: set[GraphNode] = set()
        uses = [
            (base, user)
            for user in graph.nodes
            if user.backward_pass_index and not _is_view(user)
            for base in map(_get_view_base, user.iter_operands())
            if base.backward_pass_index < user.backward_pass_index and base.op != "input"
        ]
        activations = {base for base, _ in uses}
        stored_operands = {
            base for base, user in uses if user.op in ("matmul", "extern") or not fuses
        }
        self._may_realize = sum(map(_get_nbytes, activations)) >= config.min_saved_bytes_for_remat
        self._available_nodes = {graph_input.node for graph_input in graph.inputs}
        for node in graph.nodes:
            if node in activations:
                self._plan_node(node, node in stored_operands)

    def _plan_node(self, node: GraphNode, is_stored: bool) -> None:
        # A half-precision operand is already small, and storing it again costs a memory pass.
        may_store = self._may_realize and not node.dtype.is_half
        if self._can_rematerialize(node) and (may_store or not is_stored):
            subgraph, sources = self._find_remat_subgraph(node, _MAX_REMAT_DEPTH, {})
            if _MIN_MEMORY_RATIO * sum(map(_get_nbytes, sources)) <= _get_nbytes(node):
                self.remat_subgraphs[node] = subgraph
                self._available_nodes |= sources
                self.saved_nodes |= {x for x in sources if x.size >= config.min_remat_numel}
                if not is_stored and all(x.op != "matmul" for x in subgraph):
                    return
                self.realized_nodes.add(node)
        self._available_nodes.add(node)

    def _can_rematerialize(self, node: GraphNode) -> bool:
        if node.size < config.min_remat_numel or node in self._checkpoint_boundary:
            return False
        if node.op == "matmul":  # Cheap to recompute if its result is large for its operands.
            has_large_output = node.size > 2 * sum(x.size for x in node.iter_operands())
            # Unlike an elementwise op, a recomputed matmul may round differently.
            tolerates_rounding = node not in self._compared_nodes
            return (
                self._may_realize
                and has_large_output
                and tolerates_rounding
                and len(node.shape) > 2
            )
        return node.op in ELEMENTWISE_OPS or node.op in ("astype", "reshape")

    def _find_remat_subgraph(
        self,
        node: GraphNode,
        max_depth: int,
        cache: dict[GraphNode, tuple[set[GraphNode], set[GraphNode]]],
    ) -> tuple[set[GraphNode], set[GraphNode]]:
        """Return the nodes to recompute for `node`, and the additional nodes to save for that."""
        subgraph, sources = {node}, set()
        for base in map(_get_view_base, node.iter_operands()):
            if base in self._available_nodes:
                continue
            if base not in cache:
                cache[base] = set(), {base}
                if max_depth and self._can_rematerialize(base):
                    base_plan = self._find_remat_subgraph(base, max_depth - 1, cache)
                    if sum(map(_get_nbytes, base_plan[1])) < _get_nbytes(base):
                        cache[base] = base_plan
            subgraph |= cache[base][0]
            sources |= cache[base][1]
        return subgraph, sources


class _RematRewriter:
    def __init__(self, planner: _RematPlanner, inserts_barriers: bool) -> None:
        self._planner, self._inserts_barriers = planner, inserts_barriers
        self.nodes: list[GraphNode] = []
        self.node_map: dict[GraphNode, GraphNode] = {}
        self.remat_nodes: dict[tuple[GraphNode, int, GraphNode | None], GraphNode] = {}
        self._last_matmul: GraphNode | None = None

    def add_node(self, node: GraphNode) -> None:
        # A view is rematerialized together with its base, when a consumer reads it.
        pass_index = 0 if _is_view(node) else node.backward_pass_index
        new_node = self._emit_node(
            node, [self._resolve_node(x, pass_index) for x in node.iter_operands()]
        )
        self.node_map[node] = new_node
        if node.op in ("matmul", "get_result"):
            self._last_matmul = new_node

    def _resolve_node(self, node: GraphNode, pass_index: int) -> GraphNode:
        """Return the node that replaces `node` in backward pass `pass_index`."""
        planner = self._planner
        base = _get_view_base(node)
        if base not in planner.remat_subgraphs or base.backward_pass_index >= pass_index:
            return self.node_map[node]
        owner = base if base in planner.realized_nodes else None
        return self._rematerialize_node(node, pass_index, owner, planner.remat_subgraphs[base])

    def _rematerialize_node(
        self, node: GraphNode, pass_index: int, owner: GraphNode | None, subgraph: set[GraphNode]
    ) -> GraphNode:
        """Clone `node` once per `owner`, so that the clone fuses into the owner's store loop."""
        if _get_view_base(node) not in subgraph:
            return self._resolve_node(node, pass_index)
        if (node, pass_index, owner) not in self.remat_nodes:
            operands = [
                self._rematerialize_node(x, pass_index, owner, subgraph)
                for x in node.iter_operands()
            ]
            is_subgraph_leaf = all(_get_view_base(x) not in subgraph for x in node.iter_operands())
            if owner is not None and is_subgraph_leaf and self._inserts_barriers:
                self._insert_barrier(operands)
            self.remat_nodes[node, pass_index, owner] = self._emit_node(replace(node), operands)
        return self.remat_nodes[node, pass_index, owner]

    def _insert_barrier(self, operands: list[GraphNode]) -> None:
        """Make the largest operand depend on the last matmul.

        Without this barrier, the scheduler could hoist the recomputation into the forward pass and
        keep its result live.
        """
        x = max(operands, key=_get_nbytes)
        if self._last_matmul is not None and self._last_matmul.size:
            self.nodes.append(replace(x, op="after", args=(x, self._last_matmul), options={}))
            operands[operands.index(x)] = self.nodes[-1]

    def _emit_node(self, node: GraphNode, operands: list[GraphNode]) -> GraphNode:
        self.nodes.append(node.replace_operands(operands))
        return self.nodes[-1]
