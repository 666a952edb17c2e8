"""Reinplacing: finds the slice writes that can run in place, with no copy of the base array."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from anygrad.compiler.ir.graph import Graph, GraphNode


def find_inplace_candidates(graph: Graph) -> set[GraphNode]:
    """Return the `set_slice` nodes whose buffer the next `set_slice` may reuse.

    That write must be the node's last use. Every other use must be a small `get_slice`, which
    lowering then copies.
    """
    users: dict[GraphNode, list[GraphNode]] = defaultdict(list)
    for node in graph.nodes:
        for operand in node.iter_operands():
            if operand.op == "set_slice":
                users[operand].append(node)
    results = set(graph.results)
    return {
        node
        for node, (*readers, last_user) in users.items()
        if node not in results
        and last_user.op == "set_slice"
        and last_user.args[1] is not node
        and all(reader.op == "get_slice" for reader in readers)
        and sum(reader.size for reader in readers) < node.size
    }


def collect_slice_updates(old: GraphNode, new: GraphNode) -> list[tuple[GraphNode, Any]]:
    """Return the `(source, key)` writes, in order, that turn `old` into `new`.

    A key of None overwrites the whole array.
    """
    updates, base = [], new
    while base.op == "set_slice":
        base, source, key = base.args
        updates.append((source, key))
    is_partial_update = base is old and sum(source.size for source, _ in updates) < new.size
    return updates[::-1] if is_partial_update else [(new, None)]
