"""Ops that save only their operands and a few statistics, and have one backward function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anygrad.backend import Array, Backend
from anygrad.core import anomaly
from anygrad.core.context import context
from anygrad.core.multi_output import MultiOutputOp, make_edge
from anygrad.core.op import (
    SOURCE_LOCATION_KEY,
    Node,
    SavedTensor,
    make_device_mismatch_error,
    save_operand,
)
from anygrad.core.storage import make_storage
from anygrad.core.tensor import Tensor, wrap_array, wrap_storage
from anygrad.ops.tensor_namespace import TensorNamespace

ArrayFunction = Callable[..., Sequence[Array]]


class CompositeOp:
    """A pair of array functions, whose `args` are tensors and constants. `args[0]` is a tensor.

    `forward(xp, *args)` returns the output, followed by statistics that have no gradient.
    `backward(xp, *args, indices, grad, *statistics)` returns the gradient of `args[i]` for each `i`
    in the ascending `indices`. Both are module-level functions, so that a compiled function can
    return the autograd graph.

    If `saves_input` is False, the first statistic is saved instead of `args[0]`, which may then be
    changed in place. `forward` must have the same output and derivatives at both values.
    """

    def __init__(
        self, name: str, forward: ArrayFunction, backward: ArrayFunction, saves_input: bool = True
    ) -> None:
        self.name, self.forward, self.backward = name, forward, backward
        self.saves_input = saves_input
        # With one output, the node needs no output node, and its pullback receives the gradient.
        self._tape_op = MultiOutputOp(name, lambda xp: None)

    def __call__(self, *args: Any) -> list[Tensor]:
        backend, arrays = args[0]._storage.backend, list(args)
        tensors = [(index, x) for index, x in enumerate(args) if isinstance(x, Tensor)]
        for index, x in tensors:
            if x._storage.backend is not backend:
                raise make_device_mismatch_error(self.name, backend, x.backend)
            arrays[index] = x._read_array()
        results = _call_on_arrays(backend, self.forward, *arrays)
        if not context.grad_enabled:
            return results
        saved: dict[str, Any] = {}
        if anomaly.is_enabled:
            saved[SOURCE_LOCATION_KEY] = anomaly.track_nan_origin(self.name, results[:1], args)
        if edges := {i: edge for i, x in tensors if (edge := make_edge(x)) is not None}:
            saved |= {f"operand {i}": save_operand(x) for i, x in enumerate((*args, *results[1:]))}
            if not self.saves_input:
                substitute = save_operand(results[1])
                substitute.grad_target = saved["operand 0"].grad_target
                saved["operand 0"] = substitute
            saved |= {
                "pullback": _compute_grads,
                "forward": self.forward,
                "backward": self.backward,
                "indices": tuple(edges),
                "counts": (len(args), len(args) + len(results) - 1),
            }
            results[0]._node = Node(self._tape_op, backend, [*edges.values()], saved)
            results[0]._requires_grad = True
        return results


def _call_on_arrays(backend: Backend, function: ArrayFunction, *args: Any) -> list[Tensor]:
    if context.tracer is None:
        return [wrap_array(x, backend) for x in backend.call(function, backend.xp, *args)]
    xp = context.tracer.get_namespace(backend)
    return [wrap_storage(make_storage(backend, x)) for x in backend.call(function, xp, *args)]


def _compute_grads(node: Node, grad: Array, edge_indices: list[int]) -> Sequence[Tensor]:
    """`grad` is a tensor in a backward pass that is itself differentiable, and else an array."""
    saved, is_differentiable = node.saved, isinstance(grad, Tensor)
    assert saved is not None
    backward, (arg_count, saved_count) = saved["backward"], saved["counts"]
    values = [saved[f"operand {i}"] for i in range(saved_count)]
    for i, x in enumerate(values):
        if type(x) is SavedTensor:
            x.check_version(node.op.name)
            values[i] = (
                x.to_tensor(x.grad_target) if is_differentiable else x.storage.read_view(x.view_ops)
            )
    args, indices = values[:arg_count], tuple([saved["indices"][i] for i in edge_indices])
    if not is_differentiable:
        return _call_on_arrays(node.backend, backward, *args, indices, grad, *values[arg_count:])
    # Higher-order gradients also flow through the statistics, so recompute them on the tape.
    xp = TensorNamespace(node.backend)
    return list(backward(xp, *args, indices, grad, *saved["forward"](xp, *args)[1:]))
