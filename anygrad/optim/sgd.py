from __future__ import annotations

from typing import Unpack

from anygrad.core.tensor import Tensor
from anygrad.optim.optimizer import Optimizer, Params
from anygrad.optim.param_groups import ParamGroup
from anygrad.optim.penalties import Penalties, has_proximal_penalty
from anygrad.optim.state import get_or_create_buffer


class SGD(Optimizer):
    """Stochastic gradient descent: `w <- w - lr * (grad + weight_decay * w)`.

    With `l1`, it minimizes the loss plus `l1 * sum(abs(w))` and produces exact zeros.

    Args:
        params: The parameters to optimize, or a list of parameter groups.
        lr: The learning rate.
        momentum: The momentum coefficient. It must be below 1 with `l1` or `group_lasso`.
        dampening: The momentum buffer accumulates `(1 - dampening) * grad`.
        weight_decay: The L2 coefficient, which adds `weight_decay / 2 * sum(w**2)` to the loss.
        nesterov: Whether to use Nesterov momentum. Requires `momentum > 0` and `dampening=0`.
        maximize: Whether to maximize the objective instead of minimizing it.
        foreach: Ignored; accepted for compatibility with PyTorch.
        fused: Ignored; accepted for compatibility with PyTorch.
        **penalties: The L1, group lasso and max-norm options; see `Penalties`.

    Raises:
        ValueError: If an option is out of range, or the options are incompatible.
    """

    _scalar_options = ("lr", "momentum", "dampening")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        **penalties: Unpack[Penalties],
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        shared_options = {"weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, self._merge_penalty_defaults(options | shared_options, penalties))

    def check_options(self, group: ParamGroup) -> None:
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"] != 0):
            raise ValueError(
                "nesterov=True requires momentum > 0 and dampening=0, "
                f"got momentum={group['momentum']}, dampening={group['dampening']}"
            )
        if (
            has_proximal_penalty(group)
            and group["momentum"]
            and (group["momentum"] >= 1 or group["dampening"] >= 1)
        ):
            raise ValueError(
                "l1 and group_lasso require momentum and dampening below 1, "
                f"got momentum={group['momentum']}, dampening={group['dampening']}"
            )

    def update(self, parameter: Tensor, grad: Tensor, group: ParamGroup) -> None:
        if momentum := group["momentum"]:
            state = self.state[parameter]
            velocity = state.get("momentum_buffer")
            if velocity is None:
                # The buffer has the memory order of `parameter`, which a fused update requires.
                velocity = get_or_create_buffer(state, "momentum_buffer", parameter).copy_(grad)
            else:
                velocity.mul_(momentum).add_(grad, alpha=1.0 - group["dampening"])
            grad = grad.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        parameter.sub_(grad, alpha=group["lr"])

    def step_size(self, parameter: Tensor, group: ParamGroup) -> float:
        if not group["momentum"]:
            return group["lr"]
        return group["lr"] * (1 - group["dampening"]) / (1 - group["momentum"])
