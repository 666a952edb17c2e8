"""Pooling and interpolation as extern ops, on tensors of shape `(N, C, *sizes)`.

| `name` | Operands | Results |
|---|---|---|
| `pooling_sum` | input | the weighted sum of each window |
| `pooling_sum_backward` | output grad | input grad |
| `pooling_max` | input | the maximum of each window, and its flat int32 index |
| `pooling_max_backward` | output grad, indices | input grad |

The options are a `PooledAxis` for each spatial axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from anygrad import ops
from anygrad.backend import Array, Backend, Namespace, Shape
from anygrad.backend.extern import ExternOp
from anygrad.core.context import context
from anygrad.core.op import Op
from anygrad.core.storage import make_storage
from anygrad.core.tensor import Tensor, wrap_storage
from anygrad.ops import autograd


class AxisTaps(NamedTuple):
    """The input elements that each output reads along one axis, ordered by output."""

    output_indices: NDArray[Any]
    input_indices: NDArray[Any]
    weights: NDArray[Any]
    divisors: NDArray[Any]  # One for each output. The weighted sum is divided by it.


class PooledAxis(Hashable, Protocol):
    """A description of one spatial axis."""

    @property
    def output_size(self) -> int: ...

    def make_taps(self) -> AxisTaps: ...


Decomposition: TypeAlias = Callable[[Any, Tensor], Tensor]  # Takes the axes and the input.


def _try_call_kernel(name: str, x: Tensor, axes: Sequence[PooledAxis]) -> list[Tensor]:
    """Return the results of the forward op `name`, or none if the backend has no kernel for it."""
    if x.ndim != len(axes) + 2:
        return []
    backend, shape = x.backend, (*x._shape[:2], *[axis.output_size for axis in axes])
    op = ExternOp(name, tuple(axes), (shape, shape) if name == "pooling_max" else (shape,))
    xp = backend.xp if context.tracer is None else context.tracer.get_namespace(backend)
    array = x._read_array()
    if not backend.call(xp.supports_extern, op, array):
        return []
    results = backend.call(xp.extern, op, array)
    return [wrap_storage(make_storage(backend, result)) for result in results]


def _compute_sum_grad(
    xp: Namespace,
    grad: Array,
    shape: Shape,
    axes: tuple[PooledAxis, ...],
    decompose: Decomposition,
    backend: Backend,
) -> Array:
    op = ExternOp("pooling_sum_backward", axes, (shape,))
    if xp.supports_extern(op, grad):
        return xp.get_result(xp.extern(op, grad), 0)
    # `decompose` is linear, so its gradient is the same at every input.
    create_graph, was_grad_enabled = isinstance(grad, Tensor), context.grad_enabled
    output_grad = grad if create_graph else wrap_storage(make_storage(backend, xp.copy(grad)))
    x = ops.zeros(shape, dtype=output_grad.dtype, device=backend, requires_grad=True)
    context.grad_enabled = True
    try:
        output = decompose(axes, x)
    finally:
        context.grad_enabled = was_grad_enabled
    (x_grad,) = autograd.grad(output, [x], output_grad, create_graph=create_graph)
    return x_grad if create_graph else x_grad._read_array()


def _compute_max_grad(
    xp: Namespace, grad: Array, indices: Array, shape: Shape, axes: tuple[PooledAxis, ...]
) -> Array:
    op = ExternOp("pooling_max_backward", axes, (shape,))
    if xp.supports_extern(op, grad, indices):
        return xp.get_result(xp.extern(op, grad, indices), 0)
    plane_count, plane_size = math.prod(shape[:2]), math.prod(shape[2:])
    plane_starts = xp.reshape(xp.arange(plane_count) * plane_size, (*shape[:2], *[1] * len(axes)))
    flat_shape = (math.prod(grad.shape),)
    flat_indices = xp.reshape(plane_starts + xp.astype(indices, plane_starts.dtype), flat_shape)
    flat_grad = xp.scatter(xp.reshape(grad, flat_shape), flat_indices, math.prod(shape), 0, "sum")
    return xp.reshape(flat_grad, shape)


# Only `record_node` is called on these, so their forward functions only name the operands.
_window_sum_op = Op("pooling_sum", lambda xp, x: None, _compute_sum_grad)
_window_max_op = Op("max_pool", lambda xp, x, indices: None, _compute_max_grad)


def compute_window_sums(x: Tensor, axes: Sequence[PooledAxis], decompose: Decomposition) -> Tensor:
    """Return the linear function `decompose(axes, x)`, from a kernel if the backend has one."""
    if not (results := _try_call_kernel("pooling_sum", x, axes)):
        return decompose(axes, x)
    if context.grad_enabled:
        saved = {"axes": tuple(axes), "decompose": decompose, "backend": x.backend}
        _window_sum_op.record_node(results[0], (x,), saved, _window_sum_op.rules)
    return results[0]


def try_fused_max_pool(x: Tensor, axes: Sequence[PooledAxis]) -> list[Tensor]:
    """Return the maxima and their int32 indices, or nothing if the backend has no kernel."""
    results = _try_call_kernel("pooling_max", x, axes)
    if results and context.grad_enabled:
        operands, saved = (x, results[1]), {"axes": tuple(axes)}
        _window_max_op.record_node(results[0], operands, saved, _window_max_op.rules)
    return results
