"""The autograd entry points, `backward` and `grad`."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any, TypeAlias, cast

from anygrad.backend import Backend, DType, Namespace
from anygrad.core import anomaly
from anygrad.core.context import context
from anygrad.core.engine import BackwardPass
from anygrad.core.errors import ShapeError
from anygrad.core.grad_mode import set_grad_enabled
from anygrad.core.hooks import run_post_backward_callbacks
from anygrad.core.op import GradTarget, Node, SavedTensor
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import Operand, clone, make_full_tensor, move_tensor
from anygrad.ops.creation import zeros_like
from anygrad.ops.mutation import convert_like
from anygrad.ops.tensor_namespace import TensorNamespace

Tensors: TypeAlias = Tensor | Sequence[Tensor]


class _DifferentiablePass(BackwardPass):
    """A backward pass that records its gradients on the tape, for higher-order derivatives."""

    def get_namespace(self, backend: Backend) -> Namespace:
        return TensorNamespace(backend)

    def unwrap_tensor(self, tensor: Tensor) -> Tensor:
        return tensor

    def unpack_saved_tensor(self, saved: SavedTensor, edge: GradTarget | None) -> Tensor:
        return saved.to_tensor(edge)

    def move_grad(self, grad: Tensor, source: Backend, target: Backend) -> Tensor:
        return move_tensor(grad, target)

    def wrap_grad(self, grad: Tensor, backend: Backend, unshared: bool) -> Tensor:
        return clone(grad)


def backward(
    tensors: Tensors,
    grad_tensors: Operand = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Accumulate the gradient of `tensors` into the `.grad` of each leaf.

    Args:
        tensors: The output tensor or tensors to differentiate.
        grad_tensors: The gradient of each output; it may be None for an output of one element.
        retain_graph: Whether to keep the graph for another backward pass; `create_graph` by
            default.
        create_graph: Whether to record the backward pass, for higher-order derivatives.
        inputs: The tensors to accumulate into; all leaves by default.

    Raises:
        RuntimeError: If an output or input does not require a gradient, or the call is under
            `vmap`.
        ShapeError: If a required gradient is missing or does not have the shape of its output.
        ValueError: If `inputs` is empty, or the numbers of gradients and outputs differ.
    """
    for root in (roots := _to_tensor_list(tensors)):
        if not root._storage.is_physical:
            raise RuntimeError("cannot call backward() under vmap; use func.grad")
    tensor_by_target = (
        None
        if inputs is None
        else {_require_grad_target(x, "an input"): x for x in _to_tensor_list(inputs)}
    )
    if tensor_by_target == {}:
        raise ValueError(
            "backward got an empty `inputs`; omit it to accumulate gradients into every leaf"
        )
    is_eager, was_grad_enabled = context.tracer is None, context.grad_enabled
    try:  # `set_grad_enabled` would add three Python calls to each step.
        context.grad_enabled = bool(create_graph)
        grads = _run_backward_pass(
            roots, grad_tensors, tensor_by_target, retain_graph, create_graph
        )
        for grad_target, new_grad in grads.items():
            if tensor_by_target is not None:
                tensor: Tensor | None = tensor_by_target[grad_target]
            else:
                tensor = (
                    grad_target
                    if isinstance(grad_target, Tensor)
                    else cast(Any, grad_target.retained_tensor)()
                )
            if tensor is None or not tensor._requires_grad:
                continue
            if tensor._grad is None and is_eager:
                tensor._grad = new_grad
            elif (old_grad := tensor.grad) is None:
                tensor.grad = new_grad
            elif create_graph or old_grad.requires_grad:
                tensor.grad = old_grad + new_grad
            else:
                old_grad.add_(new_grad)
    finally:
        context.grad_enabled = was_grad_enabled
    run_post_backward_callbacks(grads)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Operand = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> tuple[Tensor, ...]:
    """Return the gradient of `outputs` with respect to each of `inputs`, without setting `.grad`.

    Args:
        outputs: The output tensor or tensors to differentiate.
        inputs: The tensor or tensors to differentiate with respect to.
        grad_outputs: The gradient of each output; it may be None for an output of one element.
        retain_graph: Whether to keep the graph for another backward pass; `create_graph` by
            default.
        create_graph: Whether to record the backward pass, for higher-order derivatives.
        only_inputs: Must be True.
        allow_unused: Whether to return None for an input that `outputs` do not depend on.
        materialize_grads: Whether to return zeros for such an input.

    Returns:
        One gradient for each input.

    Raises:
        RuntimeError: If a tensor does not require a gradient, or an input is unused and neither
            `allow_unused` nor `materialize_grads` is set.
        ShapeError: If a required gradient is missing or does not have the shape of its output.
        ValueError: If `only_inputs` is False, or the numbers of gradients and outputs differ.
    """
    if not only_inputs:
        raise ValueError(
            f"only_inputs must be True, got {only_inputs!r}; call backward() to set .grad"
        )
    inputs = _to_tensor_list(inputs)
    grad_targets = [_require_grad_target(x, "an input") for x in inputs]
    with set_grad_enabled(create_graph):
        grads = _run_backward_pass(
            _to_tensor_list(outputs), grad_outputs, set(grad_targets), retain_graph, create_graph
        )
    for index, grad_target in enumerate(grad_targets):
        if grad_target not in grads and materialize_grads:
            grads[grad_target] = zeros_like(inputs[index])
        elif grad_target not in grads and not allow_unused:
            raise RuntimeError(
                f"the outputs do not depend on input {index}; "
                "pass allow_unused=True to get None for it"
            )
    return tuple(grads.get(grad_target) for grad_target in grad_targets)  # type: ignore[misc]  # None requires allow_unused.


def retain_grad(tensor: Tensor) -> None:
    """Make `backward` set the `.grad` of a non-leaf tensor.

    Args:
        tensor: The tensor whose gradient to retain.

    Raises:
        RuntimeError: If `tensor` does not require a gradient.
    """
    grad_target = _require_grad_target(tensor, "the tensor")
    if isinstance(grad_target, Node):
        grad_target.retained_tensor = weakref.ref(tensor)


def compute_vjp(
    seeds: Sequence[tuple[GradTarget, Tensor]],
    targets: Sequence[GradTarget],
    within: Collection[Node] | None = None,
) -> list[Tensor | None]:
    """Return the gradient of each of `targets`, without freeing the graph.

    The gradients are recorded on the tape if grad mode is enabled.
    """
    pass_class = _DifferentiablePass if context.grad_enabled else BackwardPass
    grads = pass_class(retain_graph=True).compute_grads(seeds, set(targets), within)
    return [grads.get(grad_target) for grad_target in targets]


def detach_and_copy_aliases(
    results: dict[int, Tensor], operands: Iterable[Any]
) -> dict[int, Tensor]:
    """Detach `results`, and copy each one that aliases an operand or an earlier result.

    The caller gives each result its own autograd node, which an in-place write to an alias would
    not update.
    """
    seen_storages, detached = {x._storage for x in operands if isinstance(x, Tensor)}, {}
    for index, result in results.items():
        detached[index] = (
            clone(result.detach()) if result._storage in seen_storages else result.detach()
        )
        seen_storages.add(result._storage)
    return detached


def _run_backward_pass(
    roots: list[Tensor],
    gradients: Operand,
    targets: Collection[GradTarget] | None,
    retain_graph: bool | None,
    create_graph: bool,
) -> dict[GradTarget, Tensor]:
    if gradients is None:
        gradients = [None] * len(roots)
    elif not isinstance(gradients, (list, tuple)):
        gradients = [gradients]
    if len(gradients) != len(roots):
        raise ValueError(
            f"expected one gradient for each output, got {len(gradients)} gradients for "
            f"{len(roots)} outputs"
        )
    seeds = list(map(_make_root_and_seed, roots, gradients))
    pass_class = _DifferentiablePass if create_graph else BackwardPass
    return pass_class(create_graph if retain_graph is None else retain_graph).compute_grads(
        seeds, targets
    )


def _make_root_and_seed(output: Tensor, gradient: Operand) -> tuple[GradTarget, Tensor]:
    grad_target = _require_grad_target(output, "the output")
    has_unit_seed = gradient is None and not output._shape and not anomaly.is_enabled
    if has_unit_seed and context.tracer is None:
        return grad_target, _get_unit_seed(output._storage.backend, output._storage.dtype)
    return grad_target, make_seed_grad(output, gradient)


@cache
def _get_unit_seed(backend: Backend, dtype: DType) -> Tensor:
    """Return a cached 0-d one. A backward pass never mutates or returns its seed."""
    return make_full_tensor(backend, (), 1.0, dtype)


def make_seed_grad(output: Tensor, gradient: Operand) -> Tensor:
    """Return the initial gradient of a backward pass from `output`."""
    if anomaly.is_enabled:
        anomaly.check_output(output)
    if gradient is None:
        if output.numel() != 1:
            raise ShapeError(
                f"an output of shape {output._shape} requires an explicit gradient; pass one, or "
                "reduce the output to a scalar with .sum() or .mean()"
            )
        return make_full_tensor(output.backend, output._shape, 1.0, output.dtype)
    seed = convert_like(gradient, output)
    if seed._shape != output._shape:
        raise ShapeError(
            f"gradient must have the shape of its output, got a gradient of shape {seed._shape} "
            f"for shape {output._shape}"
        )
    return seed


def _require_grad_target(tensor: Tensor, description: str) -> GradTarget:
    grad_target = tensor._get_grad_target()
    if grad_target is None:
        raise RuntimeError(
            f"{description} does not require a gradient; set requires_grad=True on the inputs, and "
            "check the computation for no_grad(), detach() or an integer result"
        )
    return grad_target


def _to_tensor_list(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
