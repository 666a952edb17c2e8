"""Penalties as differentiable loss terms.

Tied weights count once, and the gradient at zero is zero. Gradient steps on these terms do not
produce exact zeros; for those, pass the penalty to the optimizer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from anygrad import nn
from anygrad.core.tensor import Tensor
from anygrad.optim.param_groups import check_non_negative, to_param_list
from anygrad.optim.penalty_terms import (
    compute_group_lasso_term,
    compute_l1_term,
    compute_l2_term,
    sum_terms,
)
from anygrad.regularization.weight_axes import LayerWeight, SliceKind, get_layer_weights

Weights: TypeAlias = nn.Module | Tensor | Iterable[Tensor]


def l1(weights: Weights, strength: float | Tensor = 1.0) -> Tensor:
    """Compute `strength * sum(abs(w))`, the term that the optimizer option `l1` adds to the loss.

    Args:
        weights: A module (for its `weights()`), a tensor or several tensors.
        strength: The coefficient of the penalty, 0 or more.

    Returns:
        A differentiable 0-d tensor. Tied weights count once.

    Raises:
        ValueError: If `strength` is negative.
    """
    return _compute_penalty(weights, strength, lambda weight: compute_l1_term(weight.tensor))


def l2(weights: Weights, strength: float | Tensor = 1.0) -> Tensor:
    """Compute `strength / 2 * sum(w**2)`, the term that `weight_decay` adds to the loss.

    Keras's `l2(c)` omits the factor 1/2, so it equals a `strength` of `2 * c`.

    Args:
        weights: A module (for its `weights()`), a tensor or several tensors.
        strength: The coefficient of the penalty, 0 or more.

    Returns:
        A differentiable 0-d tensor. Tied weights count once.

    Raises:
        ValueError: If `strength` is negative.
    """
    return _compute_penalty(weights, strength, lambda weight: compute_l2_term(weight.tensor))


def elastic_net(weights: Weights, strength: float | Tensor = 1.0, l1_ratio: float = 0.5) -> Tensor:
    """Compute `strength * (l1_ratio * l1(w) + (1 - l1_ratio) * l2(w))`, as in scikit-learn.

    Args:
        weights: A module (for its `weights()`), a tensor or several tensors.
        strength: The coefficient of the penalty, 0 or more.
        l1_ratio: The fraction of `strength` given to the L1 term, in [0, 1].

    Returns:
        A differentiable 0-d tensor. Tied weights count once.

    Raises:
        ValueError: If `strength` or `l1_ratio` is out of range.
    """
    if not 0 <= l1_ratio <= 1:
        raise ValueError(f"l1_ratio must be in [0, 1], got {l1_ratio}")

    def compute_term(weight: LayerWeight) -> Tensor:
        l1_term = compute_l1_term(weight.tensor) * l1_ratio
        return l1_term + compute_l2_term(weight.tensor) * (1 - l1_ratio)

    return _compute_penalty(weights, strength, compute_term)


def group_lasso(
    weights: Weights, strength: float | Tensor = 1.0, by: SliceKind | int | None = "inputs"
) -> Tensor:
    """Compute `strength` times the sum of the norms of each input's or each unit's weights.

    A bare tensor is assumed to have the shape `(units, inputs, ...)`, so pass an embedding as a
    module.

    Args:
        weights: A module (for its `weights()`), a tensor or several tensors.
        strength: The coefficient of the penalty, 0 or more.
        by: `"inputs"`, `"units"`, the dimension that indexes the slices, or None to treat each
            tensor as one slice.

    Returns:
        A differentiable 0-d tensor. Tied weights count once.

    Raises:
        ValueError: If `strength` is negative, or `by` is invalid for a weight.
    """

    def compute_term(weight: LayerWeight) -> Tensor:
        return compute_group_lasso_term(
            weight.tensor, weight.get_slice_dim(by) if isinstance(by, str) else by
        )

    return _compute_penalty(weights, strength, compute_term)


def _compute_penalty(
    weights: Weights, strength: float | Tensor, compute_term: Callable[[LayerWeight], Tensor]
) -> Tensor:
    check_non_negative("strength", strength)
    layer_weights = (
        get_layer_weights(weights)
        if isinstance(weights, nn.Module)
        else _wrap_tensors(to_param_list(weights))
    )
    return (
        sum_terms(map(compute_term, layer_weights), [weight.tensor for weight in layer_weights])
        * strength
    )


def _wrap_tensors(tensors: list[Tensor]) -> list[LayerWeight]:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"weights must be a module or tensors, got {type(tensor).__name__}")
    return [LayerWeight("a weight", tensor) for tensor in dict.fromkeys(tensors)]
