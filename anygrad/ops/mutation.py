"""In-place writes to tensors, and their recording on the tape."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from anygrad.core import views
from anygrad.core.context import context
from anygrad.core.errors import ShapeError
from anygrad.core.op import Op
from anygrad.core.storage import Storage
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import (
    Operand,
    are_same_float_type,
    cast_operand,
    convert_operand,
    convert_to_tensor,
    is_number,
    is_python_data,
    make_fill,
    move_tensor,
)
from anygrad.ops.scalars import is_float_with_number
from anygrad.ops.shape import expand

P = ParamSpec("P")
T = TypeVar("T", bound=Tensor)

_write = Op(
    "write",
    lambda xp, base, value, *, view_ops: views.scatter_into_base(xp, base, view_ops, value),
    lambda xp, grad, view_ops: views.scatter_into_base(
        xp, grad, view_ops, xp.zeros_like(views.apply_view_ops(xp, grad, view_ops))
    ),
    lambda xp, grad, view_ops: views.apply_view_ops(xp, grad, view_ops),
)


# Unlike `clone`, its kernel keeps the memory order of `x`, to which the result is written.
_snapshot = Op("clone", lambda xp, x: xp.copy(x), lambda xp, grad: grad, is_pointwise=True)


def write_tensor(target: Tensor, value: Tensor, *, is_derived: bool = False) -> Tensor:
    """Overwrite `target` with `value`, which must have the same shape, dtype and device.

    `is_derived` means that `value` was computed from `target`, so a backward pass reaches the old
    history through `value`, and the overwritten elements need no gradient of zeros.
    """
    base = target
    view_ops: views.ViewOps = ()
    target._get_grad_target()  # Refreshes `target._base`.
    view_base = target._base if context.grad_enabled else None
    if (
        view_base is not None
        and (relative_view_ops := view_base.get_relative_view_ops(target)) is not None
    ):
        base, view_ops = view_base.tensor, relative_view_ops
    is_recorded = context.grad_enabled and (base.requires_grad or value.requires_grad)
    if is_recorded and view_base is not None and not view_base.is_tracked:
        raise RuntimeError(
            "cannot record a write to a view that was made under no_grad(); create the view and "
            "write to it in the same grad mode"
        )
    if is_recorded and base._get_grad_target() is base:
        raise RuntimeError(
            "cannot change a leaf that requires a gradient, or a view of one, in place; "
            "do it under `with anygrad.no_grad():`"
        )
    if context.tracer is not None:
        context.tracer.track_tensor(target)
        context.tracer.track_tensor(base)
    target._storage.write_view(target._view_ops, value._read_array())
    if is_recorded:
        previous_node = base._node
        skips_base = is_derived and base is target and value.requires_grad
        rules = [None, _write.rules[1]] if skips_base else _write.rules
        _write.record_node(base, (base, value), {"view_ops": view_ops}, rules)
        base._transfer_retain_grad(previous_node)
    return target


def convert_like(value: Operand, target: Tensor) -> Tensor:
    """Convert `value` to a tensor with the dtype and device of `target`."""
    if is_number(value):
        return make_fill(target.backend, (), value, target.dtype)
    if is_python_data(value):
        return convert_to_tensor(value, target.dtype, target.backend, copy=True)
    return move_tensor(cast_operand(convert_operand(value, target), target.dtype), target.backend)


def copy_(target: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Overwrite `target` with `src`, differentiably.

    Args:
        target: The tensor to overwrite.
        src: The values, converted to the dtype and device of `target` and broadcast to its shape.
        non_blocking: Ignored; accepted for PyTorch compatibility.

    Returns:
        `target`.

    Raises:
        ShapeError: If `src` does not broadcast to the shape of `target`.
        RuntimeError: If grad mode is enabled and `target` is a leaf that requires a gradient.
    """
    value = convert_like(src, target)
    return write_tensor(
        target, value if value._shape == target._shape else expand(value, target._shape)
    )


def assign(target: Tensor, value: Operand) -> Tensor:
    """Overwrite `target` without recording a gradient, for example to set a parameter.

    Args:
        target: The tensor to overwrite.
        value: The values, converted to the dtype and device of `target`.

    Returns:
        `target`.

    Raises:
        ShapeError: If `value` is not 0-d and does not have the shape of `target`.
    """
    source = convert_like(value, target).detach()
    if source._shape not in (target._shape, ()):
        raise ShapeError(
            "assign requires a value that is 0-d or has the target's shape; cannot assign shape "
            f"{source._shape} to a tensor of shape {target._shape}"
        )
    copy_(target.detach(), source)
    return target


def make_inplace_method(
    function: Callable[Concatenate[Any, P], Tensor], *, saves_input: bool = True
) -> Callable[Concatenate[T, P], T]:
    """Return a variant of `function` that writes its result to its first argument.

    `saves_input=False` guarantees that no VJP rule of `function` saves that argument.
    """

    def apply_inplace(target: T, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        # A VJP rule may save the old values, which the write overwrites.
        needs_snapshot = (
            saves_input
            and context.grad_enabled
            and any(
                isinstance(x, Tensor) and x.requires_grad for x in (target, *args, *kwargs.values())
            )
        )
        result = function(_snapshot(target) if needs_snapshot else target, *args, **kwargs)
        if result._shape != target._shape:
            raise ShapeError(
                f"an in-place op cannot write a result of shape {result._shape} to a tensor of "
                f"shape {target._shape}; use the out-of-place op"
            )
        if result.dtype.kind > target.dtype.kind:
            raise TypeError(
                f"an in-place op cannot write a result of {result.dtype} to a tensor of "
                f"{target.dtype}; convert the tensor first"
            )
        value = move_tensor(cast_operand(result, target.dtype), target.backend)
        return write_tensor(target, value, is_derived=True)

    return apply_inplace


def make_inplace_arithmetic_method(
    function: Callable[Concatenate[Any, P], Tensor],
    operator: Callable[[Any, Any], Any],
    *,
    saves_input: bool = True,
) -> Callable[Concatenate[T, P], T]:
    """Like `make_inplace_method`, with a fast path through the array's in-place `operator`.

    The fast path saves a temporary array and a pass over memory in each op of an optimizer update.
    """
    fallback_method: Callable[..., Any] = make_inplace_method(function, saves_input=saves_input)
    takes_alpha = "alpha" in (function.__kwdefaults__ or ())

    def apply_scaled_operator(target: Any, operand: Any, alpha: float) -> None:
        operator(target, operand * alpha)

    def apply_inplace(target: T, other: Operand, **options: Any) -> T:
        storage, alpha = target._storage, options.get("alpha") if takes_alpha else None
        operand: Any
        if type(other) is float:
            operand, is_compatible = other, is_float_with_number(target, other) and alpha is None
        else:
            is_compatible = (
                are_same_float_type(target, other)
                and other._shape == target._shape
                and other._storage is not storage
            )
            operand = other._array if is_compatible else None
        if (
            not is_compatible
            or operand is None
            or len(options) != (1 if type(alpha) is float else 0)
            or target._view_ops
            or type(storage) is not Storage
            or context.tracer is not None
            or (
                context.grad_enabled
                and (target.requires_grad or getattr(other, "requires_grad", False))
            )
        ):
            return fallback_method(target, other, **options)
        if alpha is None:
            storage.backend.call(operator, storage.array, operand)
        else:
            storage.backend.call(apply_scaled_operator, storage.array, operand, alpha)
        storage.version += 1
        return target

    apply_inplace.__signature__ = inspect.signature(fallback_method)  # type: ignore[attr-defined]
    return apply_inplace  # type: ignore[return-value]
