from __future__ import annotations

from typing import Unpack

from anygrad.core.tensor import Tensor
from anygrad.optim.optimizer import Optimizer, Params
from anygrad.optim.param_groups import ParamGroup, check_fraction
from anygrad.optim.penalties import Penalties, has_proximal_penalty
from anygrad.optim.state import get_or_create_buffer, increment_step


class Adadelta(Optimizer):
    """Adadelta: `w <- w - lr * d`, where `d = grad * sqrt(u + eps) / sqrt(v + eps)`.

    `v` is a moving average of `grad**2`, and `u` a moving average of the previous `d**2`.

    Args:
        params: The parameters to optimize, or a list of parameter groups.
        lr: The learning rate.
        rho: The decay rate of both moving averages, in [0, 1].
        eps: The term added inside both square roots.
        weight_decay: The L2 coefficient, which adds `weight_decay / 2 * sum(w**2)` to the loss.
        foreach: Ignored; accepted for compatibility with PyTorch.
        maximize: Whether to maximize the objective instead of minimizing it.
        **penalties: The L1, group lasso and max-norm options; see `Penalties`.

    Raises:
        ValueError: If an option is out of range.
    """

    _scalar_options = ("lr", "rho", "eps")

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **penalties: Unpack[Penalties],
    ) -> None:
        options = {"lr": lr, "rho": rho, "eps": eps}
        shared_options = {"weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, self._merge_penalty_defaults(options | shared_options, penalties))

    def check_options(self, group: ParamGroup) -> None:
        check_fraction(group, "rho")

    def update(self, parameter: Tensor, grad: Tensor, group: ParamGroup) -> None:
        state, rho, eps = self.state[parameter], group["rho"], group["eps"]
        increment_step(state)
        square_avg = get_or_create_buffer(state, "square_avg", parameter)
        acc_delta = get_or_create_buffer(state, "acc_delta", parameter)
        square_avg.copy_(square_avg * rho + grad * (1 - rho) * grad)
        scale = (acc_delta + eps).sqrt() / (square_avg + eps).sqrt()
        delta = scale * grad
        acc_delta.copy_(acc_delta * rho + delta * (1 - rho) * delta)
        parameter.sub_(delta * group["lr"])
        if has_proximal_penalty(group):
            # The proximal step needs this step's `scale`, and `acc_delta` has since changed.
            get_or_create_buffer(state, "l1_scale", parameter).copy_(scale)

    def step_size(self, parameter: Tensor, group: ParamGroup) -> Tensor:
        return self.state[parameter]["l1_scale"] * group["lr"]
