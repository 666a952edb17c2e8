"""Graph IR: a traced function as a flat list of array ops in SSA form."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from anygrad.backend import Array, Backend, DType, Shape
from anygrad.compiler.ir.ops import COLLECTIVE_OPS, SIDE_EFFECT_OPS
from anygrad.core.pytree import map_arguments


class ArrayType(NamedTuple):
    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


@dataclass(eq=False, slots=True)
class GraphNode:
    """The result of `xp.<op>(*args, **options)`. Operands appear in `args` as other nodes.

    `ops.py` defines the ops. Three are not array calls: `input` is an array that exists before the
    call, `constant` holds a host array, and `scalar` is a Python number that changes between calls.

    A multi-output node has `result_types`, and a `shape` of `()`. Only `get_result` nodes read it.
    """

    op: str
    args: tuple[Any, ...] = field(repr=False)  # A repr would repeat shared nodes per path.
    options: dict[str, Any]
    shape: Shape
    dtype: DType
    backend: Backend | None = None
    source_location: str = ""  # The line of user code that created the node.
    backward_pass_index: int = 0  # The number of backward passes started before this node.
    # If nonzero, it numbers the recomputation of a checkpoint that this node belongs to. Nodes with
    # different tags are never merged, so the forward pass's equal node need not stay live.
    recompute_tag: int = 0
    result_types: tuple[ArrayType, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def iter_operands(self) -> Iterator[GraphNode]:
        for arg in self.args:
            yield from (x for x in (arg if type(arg) is tuple else (arg,)) if type(x) is GraphNode)

    def replace_operands(self, operands: list[GraphNode]) -> GraphNode:
        """Return `self` or a copy that reads `operands`, in the order of `iter_operands`."""
        if operands == list(self.iter_operands()):
            return self
        remaining = iter(operands)
        return replace(self, args=map_arguments(self.args, {GraphNode: lambda _: next(remaining)}))


@dataclass
class GraphInput:
    node: GraphNode
    strides: Shape | None
    is_parameter: bool = False


@dataclass
class Graph:
    """A program that evaluates `nodes` in order, on the inputs' values from before the call.

    If every `check` node passes, it applies `input_mutations` and returns `outputs` as new arrays.
    `lazy_grads` are gradients that need to be materialized only on access.

    It is pure data: it references no tensor, and no array other than the copies in its constants.
    """

    backend: Backend
    nodes: list[GraphNode]
    inputs: list[GraphInput]
    scalars: list[GraphNode]
    input_mutations: dict[GraphNode, GraphNode] = field(default_factory=dict)
    outputs: list[GraphNode] = field(default_factory=list)
    lazy_grads: list[GraphNode] = field(default_factory=list)

    @property
    def dynamic_inputs(self) -> list[GraphNode]:
        """The inputs that each call passes."""
        return [x.node for x in self.inputs if self.get_static_array(x.node) is None]

    @property
    def results(self) -> list[GraphNode]:
        return [*self.input_mutations.values(), *self.outputs, *self.lazy_grads]

    @property
    def bounds_checks(self) -> list[GraphNode]:
        return [node for node in self.nodes if node.op == "check"]

    @property
    def has_collectives(self) -> bool:
        """Whether the graph has a collective. A call cannot be retried after one has run."""
        return any(node.op in COLLECTIVE_OPS for node in self.nodes)

    @property
    def scalar_format(self) -> str:
        """The `struct` format of `scalars`, with eight bytes for each."""
        return "".join("d" if node.dtype.is_floating_point else "q" for node in self.scalars)

    def get_static_array(self, node: GraphNode) -> Array | None:
        """Return the array that the input `node` is bound to, or None if each call passes one."""
        return None

    def replace_nodes(
        self, nodes: list[GraphNode], node_map: Mapping[GraphNode, GraphNode]
    ) -> Graph:
        """Return a graph of the live `nodes`. `node_map` has the replacement of each old node."""
        mutations = {target: node_map[node] for target, node in self.input_mutations.items()}
        outputs = [node_map[x] for x in self.outputs]
        lazy_grads = [node_map[x] for x in self.lazy_grads]
        required_nodes = [x for x in nodes if x.op in SIDE_EFFECT_OPS]
        required_nodes += [*(x.node for x in self.inputs), *self.scalars]
        roots = [*mutations.values(), *outputs, *lazy_grads, *required_nodes]
        return replace(
            self,
            nodes=find_live_nodes(roots, nodes),
            input_mutations=mutations,
            outputs=outputs,
            lazy_grads=lazy_grads,
        )

    def format_lines(self) -> list[str]:
        """Return a line for each node, mutation and result list. Equal lines imply equal graphs."""
        names = {node: f"v{i}" for i, node in enumerate(self.nodes)}
        strides = {
            graph_input.node: f" strides {graph_input.strides}"
            for graph_input in self.inputs
            if graph_input.strides
        }
        lines = []
        for node, name in names.items():
            arguments = [format_argument(arg, names) for arg in node.args]
            arguments += [
                f"{key}={format_argument(arg, names)}" for key, arg in node.options.items()
            ]
            types = node.result_types or [ArrayType(node.shape, node.dtype)]
            type_text = ", ".join(map(str, types)) + strides.get(node, "")
            tag = f"  # recompute {node.recompute_tag}" if node.recompute_tag else ""
            lines.append(f"{name}: {type_text} = {node.op}({', '.join(arguments)}){tag}")
        lines += [
            f"{names[target]} <- {names[node]}" for target, node in self.input_mutations.items()
        ]
        lines.append(f"keep {format_argument(tuple(self.lazy_grads), names)}")
        return [*lines, f"return {format_argument(tuple(self.outputs), names)}"]


@dataclass
class BoundGraph(Graph):
    """A graph whose static-address inputs, such as parameters, are bound to their arrays."""

    static_arrays: dict[GraphNode, Array] = field(default_factory=dict)

    def get_static_array(self, node: GraphNode) -> Array | None:
        return self.static_arrays.get(node)


def format_argument(arg: Any, names: dict[GraphNode, str] | None = None) -> str:
    if type(arg) is GraphNode:
        return names[arg] if names else f"v{id(arg)}"
    if type(arg) is tuple:
        return f"({', '.join(format_argument(item, names) for item in arg)})"
    if isinstance(arg, np.ndarray):
        import hashlib  # Slow to import, and rarely needed.

        return f"<{hashlib.sha256(arg.tobytes()).hexdigest()[:32]}>"
    return repr(arg)


def find_live_nodes(roots: list[GraphNode], nodes: list[GraphNode]) -> list[GraphNode]:
    """Return the `nodes` that `roots` depend on, including the roots, in their original order."""
    live = set(roots)
    for node in reversed(nodes):
        if node in live:
            live.update(node.iter_operands())
    return [node for node in nodes if node in live]


def skip_view_ops(node: GraphNode, ops: Collection[str]) -> GraphNode:
    """Follow first arguments from `node`, and return the first node whose op is not in `ops`."""
    while node.op in ops:
        node = node.args[0]
    return node
