"""Post-update steps: the L1 and group lasso proximal operators, and the max-norm projection."""

from __future__ import annotations

from anygrad.core.tensor import Tensor
from anygrad.ops import finfo, maximum, zeros_like
from anygrad.optim.param_groups import ParamGroup
from anygrad.optim.penalties import get_penalty_option
from anygrad.optim.penalty_terms import compute_slice_norms, get_slice_axes
from anygrad.optim.state import State, get_or_create_buffer

_MAX_AVERAGING_STEPS = 1000
_CUMULATIVE_PENALTY_DECAY = 1 - 1 / _MAX_AVERAGING_STEPS
_MEAN_SQUARE_DECAY = 0.95
# Averaging over this many times `(grad / strength)**2` steps reduces the noise to `strength / 8`.
_AVERAGING_STEPS_PER_MEAN_SQUARE = 32


def apply_proximal_step(
    parameter: Tensor, grad: Tensor, step_size: Tensor | float, group: ParamGroup, state: State
) -> None:
    """Apply one step of `l1` and `group_lasso`, scaled by the optimizer's `step_size`."""
    if l1 := group.get("l1"):
        for name in ("l1_credit_above", "l1_credit_below"):
            get_or_create_buffer(state, name, parameter)
    if not (strength := group.get("group_lasso")) or not parameter.numel():
        if l1:
            _apply_l1_step(parameter, l1, step_size, state)
        return
    group_lasso_step = _GroupLassoStep(
        parameter, grad, strength, get_penalty_option(group, "group_lasso_dim"), state
    )
    # L1 runs after the applied group penalty is added back, which would otherwise undo its zeros.
    weight = parameter + group_lasso_step.applied_penalty * step_size
    if l1:
        _apply_l1_step(weight, l1, step_size, state)
    parameter.copy_(group_lasso_step.apply_proximal_operator(weight, step_size))


def apply_max_norm(parameter: Tensor, max_norm: float, dim: int | None) -> None:
    """Scale down each slice along `dim` whose norm is above `max_norm`."""
    norms = compute_slice_norms(parameter, dim)
    parameter.mul_((norms / max_norm).clamp_min(1.0).reciprocal())


def _apply_l1_step(weight: Tensor, l1: float, step_size: Tensor | float, state: State) -> None:
    """Apply one step of the penalty `l1 * sum(abs(weight))`.

    With soft thresholding alone, minibatch noise makes zero weights nonzero again. So, as in the
    cumulative penalty of Tsuruoka, Tsujii and Ananiadou (2009), penalty that could not be applied
    to a zero weight carries over to later steps, in one accumulator per sign and in units of
    gradient. It decays over `_MAX_AVERAGING_STEPS` steps, so that a weight that becomes useful late
    in training can leave zero.
    """
    pending_positive, pending_negative = state["l1_credit_above"], state["l1_credit_below"]
    positive_threshold = pending_positive * _CUMULATIVE_PENALTY_DECAY + l1
    negative_threshold = pending_negative * _CUMULATIVE_PENALTY_DECAY + l1
    # A `step_size` of 0 also consumes the penalty; accumulated, it would zero the weight later.
    applied = (
        (weight / step_size).clamp(-negative_threshold, positive_threshold).where(weight != 0, 0.0)
    )
    weight.sub_(weight.clamp(-negative_threshold * step_size, positive_threshold * step_size))
    pending_positive.copy_(positive_threshold - applied)
    pending_negative.copy_(negative_threshold + applied)


class _GroupLassoStep:
    """One step of the cumulative penalty for group lasso.

    A slice's `cumulative_penalty` (saved as "group_lasso_budget") grows by `strength` on each step.
    It bounds the norm of the vector `applied_penalty` ("group_lasso_spent"); both are in units of
    gradient. Each step adds `applied_penalty` back and shrinks by the whole `cumulative_penalty`.
    So noise cancels in `applied_penalty`, and a slice is zero while its *mean* gradient is smaller
    than `strength`.

    A long averaging window makes a slice slow to change direction. So a nonzero slice averages only
    over the steps needed to cancel its noise, estimated from the mean square of its gradient.
    """

    def __init__(
        self, parameter: Tensor, grad: Tensor, strength: float, dim: int | None, state: State
    ) -> None:
        self.axes = get_slice_axes(parameter, dim)
        squared_grad = self._sum_slices((grad / strength).square())
        if "group_lasso_norm" not in state or state["group_lasso_norm"].shape != squared_grad.shape:
            state["group_lasso_spent"] = zeros_like(parameter)
            state["group_lasso_budget"] = zeros_like(squared_grad)
            state["group_lasso_power"] = zeros_like(squared_grad)
            state["group_lasso_norm"] = compute_slice_norms(parameter, dim)
        self.state = state
        mean_square = state["group_lasso_power"]
        mean_square.mul_(_MEAN_SQUARE_DECAY).add_(
            squared_grad.clamp_max(_MAX_AVERAGING_STEPS), alpha=1 - _MEAN_SQUARE_DECAY
        )
        averaging_steps = (mean_square * _AVERAGING_STEPS_PER_MEAN_SQUARE).clamp(
            1.0, _MAX_AVERAGING_STEPS
        )
        decay = (1 - 1 / averaging_steps).where(
            state["group_lasso_norm"] > 0, _CUMULATIVE_PENALTY_DECAY
        )
        self.cumulative_penalty = state["group_lasso_budget"].mul_(decay).add_(strength)
        self.applied_penalty = state["group_lasso_spent"] * decay

    def apply_proximal_operator(self, weight: Tensor, step_size: Tensor | float) -> Tensor:
        """Return `argmin_w sum((w - weight)**2 / step_size) / 2 + cumulative_penalty * norm(w)`."""
        threshold = self.cumulative_penalty * step_size
        tiny = finfo(weight.dtype).tiny
        if threshold.shape == self.cumulative_penalty.shape:
            norm = (self._sum_slices(weight.square()).sqrt() - threshold).clamp_min(0.0)
        else:
            norm = self._solve_norm_by_newton(weight, threshold, tiny)
        direction = weight / (norm + threshold).clamp_min(tiny)
        self.state["group_lasso_norm"].copy_(norm)
        self.state["group_lasso_spent"].copy_(direction * self.cumulative_penalty)
        return weight * (norm / (norm + threshold).clamp_min(tiny))

    def _solve_norm_by_newton(self, weight: Tensor, threshold: Tensor, tiny: float) -> Tensor:
        """Return the `r >= 0` at which `weight / (r + threshold)` has norm 1, or 0 if none exists.

        The reciprocal of that norm is concave and nearly linear in `r`, so a Newton iterate is at
        or below the root. The iteration is warm-started from the previous step's solution, so it is
        exact once training has converged.
        """
        lower_bound = (weight.abs() - threshold).amax(self.axes, keepdim=True).clamp_min(0.0)
        norm = maximum(self.state["group_lasso_norm"], lower_bound)
        for _ in range(2):
            divisor = (norm + threshold).clamp_min(tiny)
            squares = (weight / divisor).square()
            total, derivative = self._sum_slices(squares), self._sum_slices(squares / divisor)
            root = norm + (total.sqrt() - 1) * total / derivative.clamp_min(tiny)
            norm = maximum(root.where(total != 0, 0.0), lower_bound)
        return norm

    def _sum_slices(self, values: Tensor) -> Tensor:
        return values.sum(self.axes, keepdim=True) if self.axes else values
