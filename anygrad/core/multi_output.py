"""Ops with several outputs, whose input gradients one pullback computes together.

On the tape, such an op is a multi-output node with an edge to each operand, plus one output node
for each result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeAlias

from anygrad.core import anomaly
from anygrad.core.op import SOURCE_LOCATION_KEY, Edge, Node, Op, VjpRule
from anygrad.core.tensor import Tensor

Pullback: TypeAlias = Callable[[Node, dict[int, Tensor], list[int]], Sequence[Tensor | None]]
"""Maps `(multi_output_node, output_grads, edge_indices)` to the gradients of those edges."""

_IDENTITY_RULE = VjpRule(lambda xp, grad: grad)


class MultiOutputOp(Op):
    __slots__ = ()


@cache  # `compile` compares ops by identity.
def _get_multi_output_op(name: str) -> MultiOutputOp:
    return MultiOutputOp(name, lambda xp: None)


def make_edge(tensor: Tensor) -> Edge | None:
    target = tensor._get_grad_target()
    if target is None:
        return None
    return Edge(_IDENTITY_RULE, target, tensor._shape, tensor.dtype, tensor.backend)


def record_multi_output_op(
    name: str,
    pullback: Pullback,
    edges: list[Edge],
    results: dict[int, Tensor],
    operands: Iterable[object] = (),
    saved: dict[str, Any] | None = None,
) -> None:
    """Record `results`, which have no history yet. The multi-output node stores `saved`."""
    multi_output_node = Node(
        _get_multi_output_op(name),
        edges[0].backend,
        edges,
        {"pullback": pullback, **(saved or {})},
    )
    if anomaly.is_enabled and multi_output_node.saved is not None:
        multi_output_node.saved[SOURCE_LOCATION_KEY] = anomaly.track_nan_origin(
            name, results.values(), operands
        )
    for index, result in results.items():
        result._node = make_output_node(multi_output_node, index, result)
        result._requires_grad = True


def make_output_node(multi_output_node: Node, index: int, result: Tensor) -> Node:
    edge = Edge(_IDENTITY_RULE, multi_output_node, result._shape, result.dtype, result.backend)
    return Node(multi_output_node.op, result.backend, [edge], {"index": index})
