"""The state that the lowering rules share, and the table of those rules."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, TypeAlias, TypeVar

from anygrad.backend import DType, Shape
from anygrad.compiler.ir.expr import (
    ELEMENTWISE_OPS,
    Buffer,
    Expr,
    cast_expr,
    make_constant,
    make_index,
    make_reindexer,
)
from anygrad.compiler.ir.graph import Graph, GraphNode
from anygrad.compiler.ir.ops import get_op_def
from anygrad.compiler.ir.schedule import View
from anygrad.compiler.ir.shapes import replace_item
from anygrad.compiler.ir.strides import compute_slice_layout, get_dim_order, zero_singleton_strides
from anygrad.compiler.passes.reinplace import find_inplace_candidates
from anygrad.compiler.scheduling.builder import Pointwise, ScheduleBuilder
from anygrad.compiler.scheduling.matmul import MatmulLowering
from anygrad.compiler.scheduling.target import Target

MAX_SHARED_INLINE_COST = 3

LoweringRule: TypeAlias = Callable[..., Pointwise]
"""Takes the context, a node and its arguments, and returns the node's value."""
Rule = TypeVar("Rule", bound=LoweringRule)

LOWERING_RULES: dict[str, LoweringRule] = {}


def register_lowering(*ops: str) -> Callable[[Rule], Rule]:
    """Return a decorator that makes a function the lowering rule of `ops`."""

    def register_rule(rule: Rule) -> Rule:
        LOWERING_RULES.update({get_op_def(op).name: rule for op in ops})
        return rule

    return register_rule


class LoweringContext:
    """The value of each node that is already lowered, and the analyses of the graph."""

    def __init__(self, graph: Graph, target: Target, remat_nodes: Collection[GraphNode]) -> None:
        self.graph, self.remat_nodes = graph, remat_nodes
        self.builder = ScheduleBuilder(target)
        self.matmul_lowering = MatmulLowering(self.builder)
        self.pointwise_values: dict[GraphNode, Pointwise] = {}
        self.result_views: dict[GraphNode, tuple[View, ...]] = {}  # Of multi-output nodes.
        self.constants: dict[Buffer, Any] = {}
        self.has_collective = False  # A call cannot be retried after a collective.
        self.dim_orders = _infer_mutation_dim_orders(graph)
        self.inplace_nodes = find_inplace_candidates(graph)
        self.use_counts = _count_uses(graph)
        self.inputs = {
            graph_input.node: View(
                Buffer(graph_input.node.dtype, graph_input.node.size, "input", index),
                0,
                graph_input.node.shape,
                zero_singleton_strides(graph_input.node.shape, graph_input.strides or ()),
            )
            for index, graph_input in enumerate(graph.inputs)
        }

    def realize_node(self, node: GraphNode) -> View:
        first_index = len(self.builder.nodes)
        view = self.builder.realize_value(self.pointwise_values[node], self.dim_orders.get(node))
        self.set_source_location(node, first_index)
        self.pointwise_values[node] = Pointwise.from_view(view)
        return view

    def realize_in_temporary(self, node: GraphNode) -> View:
        view = self.realize_node(node)
        if view.buffer.role == "temporary":
            return view
        return self.builder.copy_to_buffer(Pointwise.from_view(view), self.dim_orders.get(node))

    def cast_to_result_dtype(self, x: GraphNode, result: GraphNode) -> Pointwise:
        """Cast `x` to the dtype of `result`. Autocast may have downcast only some operands."""
        return Pointwise(x.shape, cast_expr(self.pointwise_values[x].expr, result.dtype))

    def realize_if_expensive(self, node: GraphNode) -> Expr:
        """Return an expression for `node` that is cheap enough to evaluate repeatedly."""
        if self.pointwise_values[node].expr.cost > MAX_SHARED_INLINE_COST:
            self.realize_node(node)
        return self.pointwise_values[node].expr

    def load_operand(self, arg: Any, shape: Shape, dtype: DType) -> Expr:
        if type(arg) is not GraphNode:
            return make_constant(arg, dtype)
        expr = (
            self.realize_if_expensive(arg)
            if arg.size < math.prod(shape)
            else self.pointwise_values[arg].expr
        )
        if padding := (0,) * (len(shape) - len(arg.shape)):
            expr = make_reindexer(lambda a: (a.offset, padding + a.strides))(expr)
        return cast_expr(expr, dtype)

    def set_source_location(self, node: GraphNode, first_index: int) -> None:
        """Attribute to `node` the new buffers that `builder.nodes[first_index:]` write."""
        for schedule_node in self.builder.nodes[first_index:]:
            for buffer in schedule_node.writes:
                buffer.source_location = buffer.source_location or node.source_location


def slice_view(base: View, key: Any, shape: Shape) -> View:
    if key is None:
        return base
    offset, strides = compute_slice_layout(base.offset, base.strides, key, shape)
    return View(base.buffer, offset, shape, strides)


def make_axis_index(shape: Shape, axis: int) -> Expr:
    return make_index(0, zero_singleton_strides(shape, replace_item((0,) * len(shape), axis, 1)))


def _count_uses(graph: Graph) -> dict[GraphNode, float]:
    """Return each node's use count. A slice counts as the fraction of elements that it reads."""
    uses: dict[GraphNode, float] = defaultdict(float)
    for node in graph.nodes:
        for x in set(node.iter_operands()):
            uses[x] += node.size / max(x.size, 1) if node.op == "get_slice" else 1
    for result in graph.results:
        uses[result] += 1
    return uses


def _infer_mutation_dim_orders(graph: Graph) -> dict[GraphNode, Shape]:
    """Map each node that flows elementwise into a mutated input to that input's dim order."""
    strides = {graph_input.node: graph_input.strides or () for graph_input in graph.inputs}
    orders = {
        new: get_dim_order(new.shape, strides[old]) for old, new in graph.input_mutations.items()
    }
    for node in reversed(graph.nodes):
        if node in orders and node.op == "permute_dims":
            orders.setdefault(node.args[0], tuple(node.args[1][axis] for axis in orders[node]))
        elif node in orders and (node.op in ELEMENTWISE_OPS or node.op == "astype"):
            for operand in node.iter_operands():
                if operand.shape == node.shape:
                    orders.setdefault(operand, orders[node])
    return orders
