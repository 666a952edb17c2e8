from __future__ import annotations

from typing import Unpack

from anygrad.core.tensor import Tensor
from anygrad.optim.optimizer import Optimizer, Params
from anygrad.optim.param_groups import ParamGroup, check_fraction
from anygrad.optim.penalties import Penalties, clamp_denominator, has_proximal_penalty
from anygrad.optim.state import get_or_create_buffer, increment_step


class RMSprop(Optimizer):
    """RMSprop: `w <- w - lr * grad / (sqrt(v) + eps)`, for a moving average `v` of `grad**2`.

    Args:
        params: The parameters to optimize, or a list of parameter groups.
        lr: The learning rate.
        alpha: The decay rate of the moving averages, in [0, 1].
        eps: The term added to the denominator for numerical stability.
        weight_decay: The L2 coefficient, which adds `weight_decay / 2 * sum(w**2)` to the loss.
        momentum: The momentum coefficient. It must be below 1 with `l1` or `group_lasso`.
        centered: Whether `v` is the variance of the gradient instead of its mean square.
        maximize: Whether to maximize the objective instead of minimizing it.
        foreach: Ignored; accepted for compatibility with PyTorch.
        **penalties: The L1, group lasso and max-norm options; see `Penalties`.

    Raises:
        ValueError: If an option is out of range.
    """

    _scalar_options = ("lr", "alpha", "eps", "momentum")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        **penalties: Unpack[Penalties],
    ) -> None:
        options = {"lr": lr, "alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        shared_options = {"weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, self._merge_penalty_defaults(options | shared_options, penalties))

    def check_options(self, group: ParamGroup) -> None:
        check_fraction(group, "alpha")
        if has_proximal_penalty(group) and group["momentum"] >= 1:
            raise ValueError(
                f"l1 and group_lasso require momentum below 1, got momentum={group['momentum']}"
            )

    def update(self, parameter: Tensor, grad: Tensor, group: ParamGroup) -> None:
        state, alpha = self.state[parameter], group["alpha"]
        increment_step(state)
        square_avg = get_or_create_buffer(state, "square_avg", parameter)
        square_avg.copy_(square_avg * alpha + grad * (1 - alpha) * grad)
        if group["centered"]:
            grad_avg = get_or_create_buffer(state, "grad_avg", parameter)
            grad_avg.copy_(grad_avg * alpha + grad * (1 - alpha))
        delta = grad / self._compute_denominator(parameter, group)
        if momentum := group["momentum"]:
            velocity = get_or_create_buffer(state, "momentum_buffer", parameter)
            delta = velocity.copy_(velocity * momentum + delta)
        parameter.sub_(delta * group["lr"])

    def step_size(self, parameter: Tensor, group: ParamGroup) -> Tensor:
        return group["lr"] / (1 - group["momentum"]) / self._compute_denominator(parameter, group)

    def _compute_denominator(self, parameter: Tensor, group: ParamGroup) -> Tensor:
        state = self.state[parameter]
        if not group["centered"]:
            return clamp_denominator(state["square_avg"].sqrt() + group["eps"], group)
        variance = state["square_avg"] - state["grad_avg"].square()
        # Rounding can make `variance` negative.
        denominator = variance.clamp_min(0.0).sqrt() + group["eps"]
        # At the optimum the gradient is constant and equal to the penalty's, so its variance is 0.
        return clamp_denominator(denominator, group, floor_ratio=1.0)
