"""The loss term of each penalty. Each is differentiable, with a gradient of 0 at 0."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

from anygrad.backend.namespace import Shape
from anygrad.core.tensor import Tensor
from anygrad.ops import zeros
from anygrad.ops.convert import upcast_half


def compute_l2_term(weight: Tensor) -> Tensor:
    return upcast_half(weight).square().sum() / 2


def compute_l1_term(weight: Tensor) -> Tensor:
    return upcast_half(weight).abs().sum()


def compute_group_lasso_term(weight: Tensor, dim: int | None) -> Tensor:
    return compute_slice_norms(upcast_half(weight), dim).sum()


def sum_terms(terms: Iterable[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """Return the sum of the 0-d `terms`, on the device of `weights[0]`."""
    result = zeros((), device=weights[0].backend if weights else None)
    for term in terms:
        result = result + term.to(result.backend)
    return result


def get_slice_axes(weight: Tensor, dim: int | None) -> Shape:
    """Return the axes within one slice along `dim`; all axes if `dim` is None.

    The slices of a vector are its elements for any `dim`, so one option serves weights and biases.
    """
    if dim is None:
        return tuple(range(weight.ndim))
    if isinstance(dim, bool) or not hasattr(type(dim), "__index__"):
        raise TypeError(
            f"group_lasso_dim and max_norm_dim must be an integer or None, got {dim!r}; "
            "in a Linear or convolution weight, 1 indexes the inputs and 0 the units"
        )
    if weight.ndim < 2:
        return ()
    if not -weight.ndim <= (slice_dim := operator.index(dim)) < weight.ndim:
        raise ValueError(
            f"cannot slice a weight of shape {tuple(weight.shape)} along dim {slice_dim}; "
            f"dim must be in [{-weight.ndim}, {weight.ndim - 1}]"
        )
    return tuple(axis for axis in range(weight.ndim) if axis != slice_dim % weight.ndim)


def compute_slice_norms(weight: Tensor, dim: int | None) -> Tensor:
    """Return the Euclidean norm of each slice, in a shape that broadcasts against `weight`."""
    axes = get_slice_axes(weight, dim)
    return weight.norm(2, axes, keepdim=True) if axes else weight.abs()
