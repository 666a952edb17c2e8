"""Custom autograd functions, with user-defined forward and backward computations on tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from anygrad.core.context import context
from anygrad.core.errors import ShapeError
from anygrad.core.grad_mode import no_grad
from anygrad.core.multi_output import make_edge, make_output_node, record_multi_output_op
from anygrad.core.op import Edge, Node, SavedTensor, save_operand
from anygrad.core.tensor import Tensor
from anygrad.ops.autograd import detach_and_copy_aliases
from anygrad.ops.convert import make_full_tensor
from anygrad.ops.indexing import check_condition
from anygrad.ops.mutation import write_tensor

__all__ = ["Function", "FunctionCtx", "once_differentiable"]

F = TypeVar("F", bound=Callable[..., Any])


class FunctionCtx:
    """The context that passes saved tensors and arbitrary attributes from forward to backward.

    `Function.apply` creates it. `needs_input_grad` holds one bool for each input.
    """

    def __init__(self, name: str, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._name = name
        self._to_save: tuple[Tensor | None, ...] = ()
        # Each saved tensor, with its output index if it is an output.
        self._saved: list[tuple[SavedTensor | None, int | None]] = []
        self._dirty: set[int] = set()
        self._non_differentiable: set[int] = set()
        self._materialize_grads = True
        # Set only during `backward`, to avoid a reference cycle.
        self._multi_output_node: Node | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Save tensors for `saved_tensors`, which detects later in-place changes.

        Args:
            *tensors: Tensors or None.

        Raises:
            TypeError: If an argument is neither a tensor nor None.
        """
        for tensor in tensors:
            if not isinstance(tensor, Tensor | None):
                raise TypeError(
                    f"save_for_backward accepts only tensors or None, got {type(tensor).__name__}; "
                    "store other values as attributes of ctx"
                )
        self._to_save = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """The tensors passed to `save_for_backward`. Raises if one was since changed in place."""
        return tuple(
            None if saved is None else self._unpack_saved_tensor(saved, index)
            for saved, index in self._saved
        )

    def _unpack_saved_tensor(self, saved: SavedTensor, index: int | None) -> Tensor:
        saved.check_version(self._name)
        tensor = saved.to_tensor(saved.grad_target)
        if index is None or self._multi_output_node is None:
            return tensor
        return saved.to_tensor(make_output_node(self._multi_output_node, index, tensor))

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declare the inputs that `forward` has changed in place.

        Args:
            *tensors: The mutated inputs. `forward` must also return them.
        """
        self._dirty = set(map(id, tensors))

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declare outputs that have no gradient.

        Args:
            *tensors: Outputs of `forward`.
        """
        self._non_differentiable = set(map(id, tensors))

    def set_materialize_grads(self, value: bool) -> None:
        """Set what `backward` receives as the gradient of an unused output.

        Args:
            value: True (the default) for zeros, or False for None.
        """
        self._materialize_grads = value


class Function:
    """Base class of custom ops. Define static `forward` and `backward`, and call `apply`.

    Either `forward(ctx, *inputs)` fills the context, or `forward(*inputs)` leaves that to
    `setup_context(ctx, inputs, output)`. `backward(ctx, *grads)` receives a gradient for each
    output, and returns a gradient or None for each input.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    setup_context: Callable[..., None]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            f"a Function instance is not callable; use {type(self).__name__}.apply(...)"
        )

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, and record `backward` as its VJP.

        Args:
            *args: The inputs of `forward`.
            **kwargs: Inputs by name, allowed only if the class defines `setup_context`.

        Returns:
            The output of `forward`.

        Raises:
            NotImplementedError: If the class does not define `forward`.
            TypeError: If a keyword argument cannot be passed by position.
        """
        if not hasattr(cls, "forward"):
            raise NotImplementedError(f"{cls.__name__} does not define forward()")
        has_setup_context = hasattr(cls, "setup_context")
        if has_setup_context:
            bound = inspect.signature(cls.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        if kwargs:
            raise TypeError(
                f"{cls.__name__}.apply got keyword arguments {list(kwargs)}; pass them by position"
            )
        edges = [make_edge(x) if isinstance(x, Tensor) else None for x in args]
        ctx = FunctionCtx(cls.__name__, tuple(edge is not None for edge in edges))
        with no_grad():
            output = cls.forward(*args) if has_setup_context else cls.forward(ctx, *args)
            if has_setup_context:
                cls.setup_context(ctx, args, output)
        if not context.grad_enabled or not any(edges):
            return output
        outputs = output if isinstance(output, tuple) else (output,)
        results = _record_outputs(_FunctionBackward(cls, ctx, edges, outputs), args, outputs)
        if not isinstance(output, tuple):
            return results[0]
        return getattr(output, "_make", tuple)(results)


def once_differentiable(backward: F) -> F:
    """Mark a `Function.backward` as not differentiable, so that double backward raises.

    Args:
        backward: The function to decorate.

    Returns:
        `backward`, run under `no_grad`.
    """
    return no_grad()(backward)


def _record_outputs(
    pullback: _FunctionBackward, inputs: tuple[Any, ...], outputs: tuple[Any, ...]
) -> list[Any]:
    """Return `outputs`, with each differentiable tensor recorded on the tape."""
    ctx = pullback.ctx
    if not ctx._dirty <= set(map(id, inputs)) & set(map(id, outputs)):
        raise RuntimeError(
            f"{ctx._name}.forward must pass only inputs to mark_dirty, and must return each of them"
        )
    tensors = {i: x for i, x in enumerate(outputs) if isinstance(x, Tensor)}
    detached = detach_and_copy_aliases(tensors, inputs)
    differentiable = {
        i: detached[i]
        for i, x in tensors.items()
        if x.is_floating_point() and id(x) not in ctx._non_differentiable
    }
    record_multi_output_op(
        ctx._name, pullback, [edge for edge in pullback.next_edges if edge], differentiable, inputs
    )
    for i, x in tensors.items():
        if id(x) in ctx._dirty:
            detached[i] = write_tensor(x, detached[i])
    output_index_by_id = {id(tensors[i]): i for i in differentiable}
    for tensor in ctx._to_save:
        is_output = id(tensor) in ctx._dirty or not any(tensor is x for x in inputs)
        index = output_index_by_id.get(id(tensor)) if is_output else None
        saved = save_operand(tensor)
        if index is not None:
            saved = replace(saved, grad_target=None)
        ctx._saved.append((saved, index))
    ctx._to_save = ()
    return [detached.get(i, x) for i, x in enumerate(outputs)]


class _FunctionBackward:
    """The pullback of one application of a Function."""

    def __init__(
        self,
        function: type[Function],
        ctx: FunctionCtx,
        edges: list[Edge | None],
        outputs: tuple[Any, ...],
    ) -> None:
        self.function, self.ctx, self.next_edges = function, ctx, edges
        self._zero_grad_factories = [
            partial(make_full_tensor, x.backend, x._shape, 0, x.dtype)
            if isinstance(x, Tensor)
            else None
            for x in outputs
        ]

    def __call__(
        self, multi_output_node: Node, output_grads: dict[int, Tensor], edge_indices: list[int]
    ) -> list[Any]:
        ctx, name = self.ctx, self.ctx._name
        if not hasattr(self.function, "backward"):
            raise NotImplementedError(f"{name} does not define backward()")
        grads = [
            make_zeros()
            if i not in output_grads and make_zeros and ctx._materialize_grads
            else output_grads.get(i)
            for i, make_zeros in enumerate(self._zero_grad_factories)
        ]
        ctx._multi_output_node = multi_output_node
        try:
            returned = self.function.backward(ctx, *grads)
        finally:
            ctx._multi_output_node = None
        returned = returned if isinstance(returned, tuple) else (returned,)
        input_count = len(self.next_edges)
        if len(returned) < input_count or any(grad is not None for grad in returned[input_count:]):
            raise RuntimeError(
                f"{name}.backward returned {len(returned)} gradients for {input_count} inputs; "
                "return one gradient per input, and None for a non-differentiable input"
            )
        input_grads = [
            _validate_input_grad(name, index, returned[index], edge)
            for index, edge in enumerate(self.next_edges)
            if edge is not None
        ]
        output_grad_edges = [edge for grad in output_grads.values() if (edge := make_edge(grad))]
        return [
            _guard_double_backward(name, input_grads[index], output_grad_edges)
            for index in edge_indices
        ]


def _validate_input_grad(name: str, index: int, grad: Any, edge: Edge) -> Tensor | None:
    if grad is None or (
        isinstance(grad, Tensor)
        and grad.backend is edge.backend
        and grad.ndim >= len(edge.shape)
        and all(n in (1, m) for n, m in zip(edge.shape[::-1], grad._shape[::-1], strict=False))
    ):
        return grad
    raise ShapeError(
        f"{name}.backward returned {Tensor._format_spec(grad)} for input {index}, "
        f"a tensor of shape {edge.shape} on {edge.backend.device}"
    )


def _guard_double_backward(
    name: str, grad: Tensor | None, output_grad_edges: list[Edge]
) -> Tensor | None:
    """Make double backward through `grad` raise, if it is detached and non-zero.

    A gradient is linear in the output gradients, so it can be independent of `output_grad_edges`
    only if it is zero.
    """
    if grad is None or not output_grad_edges or grad.requires_grad:
        return grad
    result = grad.detach()
    record_multi_output_op(
        name, partial(_check_grad_is_zero, name, grad), output_grad_edges, {0: result}
    )
    return result


def _check_grad_is_zero(
    name: str,
    grad: Tensor,
    multi_output_node: Node,
    output_grads: dict[int, Tensor],
    edge_indices: list[int],
) -> list[None]:
    message = (
        f"{name}.backward cannot be differentiated, which double backward and jvp require; "
        "implement it with tensor ops, without detach() or once_differentiable"
    )
    check_condition(grad == 0, RuntimeError(message))
    return [None] * len(edge_indices)
