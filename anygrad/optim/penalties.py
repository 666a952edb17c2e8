"""The penalty options of a parameter group, which every optimizer shares."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

from anygrad.core.tensor import Tensor
from anygrad.nn.utils.scalars import check_scalar
from anygrad.optim.penalty_terms import (
    compute_group_lasso_term,
    compute_l1_term,
    compute_l2_term,
    get_slice_axes,
)


class Penalties(TypedDict, total=False):
    """Regularization options of every optimizer and parameter group, besides `weight_decay`.

    In a Linear or convolution weight, dim 1 indexes the inputs and dim 0 the units. A dim of None
    makes the whole tensor one slice.

    Attributes:
        l1: The coefficient of `sum(abs(w))`. It produces exact zeros.
        group_lasso: The coefficient of the sum of the slice norms. It zeroes whole slices.
        group_lasso_dim: The dimension that indexes the slices of `group_lasso`; 1 by default.
        max_norm: The upper bound on the norm of each slice, or None.
        max_norm_dim: The dimension that indexes the slices of `max_norm`; 0 by default.
    """

    l1: float
    group_lasso: float
    group_lasso_dim: int | None
    max_norm: float | None
    max_norm_dim: int | None


PENALTY_DEFAULTS: Penalties = {
    "l1": 0.0, "group_lasso": 0.0, "group_lasso_dim": 1, "max_norm": None, "max_norm_dim": 0,
}  # fmt: skip


def get_penalty_option(group: Mapping[str, Any], name: str) -> Any:
    """Return `group[name]`, or its default, since a custom optimizer's groups may omit it."""
    return group.get(name, PENALTY_DEFAULTS.get(name))


def has_proximal_penalty(group: Mapping[str, Any]) -> bool:
    """Return whether `group` has a penalty that scales with the optimizer's `step_size`."""
    return bool(group.get("l1") or group.get("group_lasso"))


def check_penalties(group: Mapping[str, Any]) -> None:
    """Raise if `max_norm` or a slice dimension is invalid for the parameters of `group`."""
    if (max_norm := group.get("max_norm")) is not None:
        check_scalar("max_norm", max_norm)
        if not max_norm > 0:
            raise ValueError(f"max_norm must be above 0, or None for no limit; got {max_norm!r}")
        for parameter in group["params"]:
            get_slice_axes(parameter, get_penalty_option(group, "max_norm_dim"))
    if group.get("group_lasso"):
        for parameter in group["params"]:
            get_slice_axes(parameter, get_penalty_option(group, "group_lasso_dim"))


def iter_penalty_terms(parameter: Tensor, group: Mapping[str, Any]) -> Iterator[Tensor]:
    """Yield the terms that the options of `group` add to the loss for `parameter`."""
    if (decay := group.get("weight_decay")) and not group.get("decoupled_weight_decay"):
        yield compute_l2_term(parameter) * decay
    if l1 := group.get("l1"):
        yield compute_l1_term(parameter) * l1
    if strength := group.get("group_lasso"):
        dim = get_penalty_option(group, "group_lasso_dim")
        yield compute_group_lasso_term(parameter, dim) * strength


def clamp_denominator(
    denominator: Tensor, group: Mapping[str, Any], floor_ratio: float = 0.25
) -> Tensor:
    """Clamp an adaptive `denominator` to at least `floor_ratio` times the penalties' gradient.

    Without the floor, one batch with a zero gradient would zero a weight of any magnitude. The
    update and the penalty use the same denominator, so the optimum is unchanged.
    """
    if not has_proximal_penalty(group):
        return denominator
    penalty_grad = group["l1"]
    if strength := group["group_lasso"]:
        axes = get_slice_axes(denominator, group["group_lasso_dim"])
        slice_numel = math.prod(denominator.shape[axis] for axis in axes)
        penalty_grad = penalty_grad + strength / math.sqrt(max(slice_numel, 1))
    return denominator.clamp_min(penalty_grad * floor_ratio)
