"""Gradient clipping. It reads no tensor value in Python, so it can be compiled."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from anygrad.core.grad_mode import no_grad
from anygrad.core.tensor import Tensor
from anygrad.nn.utils.scalars import check_scalar
from anygrad.ops import stack, zeros
from anygrad.ops.convert import upcast_half
from anygrad.ops.indexing import check_condition

__all__ = ["clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm"]

Tensors: TypeAlias = Tensor | Iterable[Tensor]


@no_grad()
def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float | Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients in place so that their total norm is at most `max_norm`.

    Args:
        parameters: A tensor or an iterable of tensors. Those without a gradient are skipped.
        max_norm: The maximum total norm.
        norm_type: The order of the norm; may be `"inf"`.
        error_if_nonfinite: Whether to raise if the total norm is NaN or infinite.
        foreach: Ignored; accepted for PyTorch compatibility.

    Returns:
        The total norm before clipping.

    Raises:
        ValueError: If `max_norm` is negative, `norm_type` is not positive, or `parameters` is an
            exhausted iterator.
        RuntimeError: If `error_if_nonfinite` is True and the norm is not finite.
    """
    tensor_list = _list_unique_tensors(parameters)
    total_norm = get_total_norm(_collect_grads(tensor_list), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(tensor_list, max_norm, total_norm)
    return total_norm


@no_grad()
def clip_grad_value_(
    parameters: Tensors, clip_value: float | Tensor, foreach: bool | None = None
) -> None:
    """Clamp each gradient element in place to `[-clip_value, clip_value]`.

    Args:
        parameters: A tensor or an iterable of tensors. Those without a gradient are skipped.
        clip_value: The maximum absolute value.
        foreach: Ignored; accepted for PyTorch compatibility.

    Raises:
        ValueError: If `clip_value` is negative, or `parameters` is an exhausted iterator.
    """
    _check_limit("clip_value", clip_value)
    for grad in _collect_grads(parameters):
        grad.clamp_(-clip_value, clip_value)


@no_grad()
def get_total_norm(
    tensors: Tensors,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Compute the norm of the concatenation of `tensors`.

    Args:
        tensors: A tensor or an iterable of tensors.
        norm_type: The order of the norm; may be `"inf"`.
        error_if_nonfinite: Whether to raise if the total norm is NaN or infinite.
        foreach: Ignored; accepted for PyTorch compatibility.

    Returns:
        A scalar tensor, in float32 or wider.

    Raises:
        ValueError: If `norm_type` is not positive.
        RuntimeError: If `error_if_nonfinite` is True and the norm is not finite.
    """
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type must be above 0, got {norm_type}")
    norms = [
        upcast_half(tensor).norm(order)
        for tensor in _list_unique_tensors(tensors)
        if tensor.numel()
    ]
    if not norms:
        return zeros(())
    total_norm = stack([norm.to(norms[0].backend) for norm in norms]).norm(order)
    if error_if_nonfinite:
        check_condition(
            total_norm.isfinite(),
            RuntimeError("the total norm is non-finite, and error_if_nonfinite=True"),
        )
    return total_norm


@no_grad()
def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float | Tensor, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Multiply the gradients in place by `min(max_norm / total_norm, 1)`.

    Args:
        parameters: A tensor or an iterable of tensors. Those without a gradient are skipped.
        max_norm: The maximum total norm.
        total_norm: The total norm of the gradients, from `get_total_norm`.
        foreach: Ignored; accepted for PyTorch compatibility.

    Raises:
        ValueError: If `max_norm` is negative.
    """
    _check_limit("max_norm", max_norm)
    scale = (max_norm / (total_norm + 1e-6)).clamp_max(1.0)
    for grad in _collect_grads(parameters):
        factor = scale.to(grad.backend)
        if grad.dtype.is_half:  # In half precision, a small `factor` would round or underflow.
            grad.copy_(upcast_half(grad) * factor)
        else:
            grad.mul_(factor)


def _check_limit(name: str, limit: float | Tensor) -> None:
    check_scalar(name, limit)
    if isinstance(limit, Tensor):
        check_condition(limit >= 0, ValueError(f"{name} must be 0 or more"))
    elif not limit >= 0:
        raise ValueError(f"{name} must be 0 or more, got {limit}")


def _list_unique_tensors(tensors: Tensors) -> list[Tensor]:
    """Return `tensors` as a list without duplicates, so that tied weights count once."""
    tensor_list = (
        list(tensors)
        if isinstance(tensors, Iterable) and not isinstance(tensors, Tensor)
        else [tensors]
    )
    if not tensor_list and isinstance(tensors, Iterator):
        raise ValueError(
            "parameters is an empty or exhausted iterator, so no gradient would be clipped; call "
            "model.parameters() again, or pass a list"
        )
    for item in tensor_list:
        if not isinstance(item, Tensor):
            raise TypeError(f"expected tensors, got {type(item).__name__}; pass model.parameters()")
    return list(dict.fromkeys(tensor_list))


def _collect_grads(parameters: Tensors) -> list[Tensor]:
    return _list_unique_tensors(
        [grad for p in _list_unique_tensors(parameters) if (grad := p.grad) is not None]
    )
