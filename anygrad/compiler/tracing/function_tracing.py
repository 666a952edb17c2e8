"""Traces a function to a graph with no guards, for export and for tests of passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from anygrad.backend import resolve_backend
from anygrad.compiler.ir.graph import Graph, GraphInput, find_live_nodes
from anygrad.compiler.ir.ops import COLLECTIVE_OPS, SIDE_EFFECT_OPS
from anygrad.compiler.python_codegen import GlobalsTable
from anygrad.compiler.tracing.tracer import Tracer
from anygrad.core.pytree import tree_leaves
from anygrad.core.tensor import Tensor


def trace_function(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Graph:
    """Call `function(*inputs)` once, and return the graph of its array operations.

    The graph references no tensor. Its inputs are `inputs`, followed by the storages of the other
    tensors that the call read, in order of first use. Its outputs are the tensors in the result.
    Changes to Python state, including assignments to `.grad`, happen but are not in the graph.

    Raises:
        CompileError: If the call does something that a graph cannot express.
        ValueError: If two of `inputs` share a storage.
    """
    with closing(Tracer(GlobalsTable(), fullgraph=True)) as tracer:
        for index, tensor in enumerate(inputs):
            tracer.add_input(tensor, f"x{index}", f"input {index}")
        argument_aliases = tracer.list_input_aliases()
        if len(argument_aliases) != len(inputs) or len(tracer.input_aliases) != len(inputs):
            raise ValueError("trace_function requires inputs that share no storage; pass clones")
        with tracer.enable_tracing():
            leaves = tree_leaves(function(*inputs))
            outputs = [x._read_array().node for x in leaves if isinstance(x, Tensor)]
        aliases = sorted(tracer.list_input_aliases(), key=lambda x: x not in argument_aliases)
        if any(len(x) > 1 and any(y.is_written for y in x) for x in tracer.input_aliases.values()):
            tracer.abort_trace("writes to memory that two of its tensors share")
        if any(node.op in COLLECTIVE_OPS for node in tracer.nodes):
            tracer.abort_trace("runs a collective, which is bound to its process group")
        parameter_storages = {
            x.storage for x in tracer.external_tensors.values() if x.grad_target is not None
        }
    graph_inputs = [
        GraphInput(
            x.initial_node,
            x.storage.backend.get_strides(x.array),
            is_parameter=x.storage in parameter_storages,
        )
        for x in aliases
    ]
    mutations = {x.initial_node: x.current_node for x in aliases if x.is_written}
    required_nodes = [x for x in tracer.nodes if x.op == "input" or x.op in SIDE_EFFECT_OPS]
    nodes = find_live_nodes([*outputs, *mutations.values(), *required_nodes], tracer.nodes)
    backend = next((x.backend for x in nodes if x.backend is not None), resolve_backend(None))
    scalars = [x for x in nodes if x.op == "scalar"]
    return Graph(backend, nodes, graph_inputs, scalars, mutations, outputs)
