"""Records a recurrence on the tape: one op with named operands and several outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from anygrad.backend import Array, Backend, Namespace
from anygrad.core.autocast_state import NO_AUTOCAST
from anygrad.core.context import context
from anygrad.core.multi_output import Pullback, make_edge, record_multi_output_op
from anygrad.core.op import Node, save_operand
from anygrad.core.storage import make_storage
from anygrad.core.tensor import Tensor, wrap_storage

_OP_NAME = "rnn"


def get_namespace(backend: Backend) -> Namespace:
    return backend.xp if context.tracer is None else context.tracer.get_namespace(backend)


def call_on_arrays(
    function: Callable[..., Mapping[str, Array]], tensors: Mapping[str, Tensor], *args: Any
) -> dict[str, Tensor]:
    """Return the results of `function(xp, *args, **arrays)` as tensors with no autograd history."""
    backend = tensors["weight_hh"].backend
    arrays = {name: x._read_array() for name, x in tensors.items()}
    results = backend.call(function, get_namespace(backend), *args, **arrays)
    return {name: wrap_storage(make_storage(backend, x)) for name, x in results.items()}


def record_recurrence(
    pullback: Pullback,
    operands: Mapping[str, Tensor],
    outputs: Sequence[Tensor],
    saved_tensors: Mapping[str, Tensor],
    **constants: object,
) -> None:
    """Record `outputs` if an operand requires a gradient. `node.saved` also holds `constants`."""
    if not context.grad_enabled:
        return
    edges = {name: edge for name, x in operands.items() if (edge := make_edge(x)) is not None}
    if edges:
        saved = {name: save_operand(x) for name, x in saved_tensors.items()}
        saved |= {"tensor_names": tuple(saved), "edge_names": tuple(edges), **constants}
        results = dict(enumerate(outputs))
        record_multi_output_op(
            _OP_NAME, pullback, [*edges.values()], results, operands.values(), saved
        )


def unpack_node(
    node: Node, edge_indices: Sequence[int]
) -> tuple[dict[str, Any], dict[str, Tensor], list[str]]:
    """Return `node.saved`, the saved tensors, and the operand name of each of `edge_indices`."""
    saved, tensors = node.saved, {}
    assert saved is not None
    for name in saved["tensor_names"]:
        saved[name].check_version(_OP_NAME)
        tensors[name] = saved[name].to_tensor(saved[name].grad_target)
    return saved, tensors, [saved["edge_names"][index] for index in edge_indices]


@contextmanager
def set_backward_modes(grad_enabled: bool) -> Iterator[None]:
    """Set the grad mode and disable autocast, for the tensor ops of a pullback."""
    outer_modes = context.grad_enabled, context.autocast
    context.grad_enabled, context.autocast = grad_enabled, NO_AUTOCAST
    try:
        yield
    finally:
        context.grad_enabled, context.autocast = outer_modes
