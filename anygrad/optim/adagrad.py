from __future__ import annotations

from typing import Unpack

from anygrad.core.tensor import Tensor
from anygrad.optim.optimizer import Optimizer, Params
from anygrad.optim.param_groups import ParamGroup
from anygrad.optim.penalties import Penalties, clamp_denominator
from anygrad.optim.state import cast_factor, get_or_create_buffer, increment_step


class Adagrad(Optimizer):
    """Adagrad: `w <- w - lr * grad / (sqrt(s) + eps)`, where `s` accumulates `grad**2`.

    Args:
        params: The parameters to optimize, or a list of parameter groups.
        lr: The learning rate.
        lr_decay: Step `t`, counted from 0, divides `lr` by `1 + t * lr_decay`.
        weight_decay: The L2 coefficient, which adds `weight_decay / 2 * sum(w**2)` to the loss.
        initial_accumulator_value: The initial value of `s`.
        eps: The term added to the denominator for numerical stability.
        foreach: Ignored; accepted for compatibility with PyTorch.
        maximize: Whether to maximize the objective instead of minimizing it.
        fused: Ignored; accepted for compatibility with PyTorch.
        **penalties: The L1, group lasso and max-norm options; see `Penalties`.

    Raises:
        ValueError: If an option is out of range.
    """

    _scalar_options = ("lr", "lr_decay", "eps", "initial_accumulator_value")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        **penalties: Unpack[Penalties],
    ) -> None:
        options = {"lr": lr, "lr_decay": lr_decay, "eps": eps}
        options["initial_accumulator_value"] = initial_accumulator_value
        shared_options = {"weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, self._merge_penalty_defaults(options | shared_options, penalties))

    def update(self, parameter: Tensor, grad: Tensor, group: ParamGroup) -> None:
        state = self.state[parameter]
        if "sum" not in state:
            get_or_create_buffer(state, "sum", parameter).add_(group["initial_accumulator_value"])
        increment_step(state)
        denominator = state["sum"].add_(grad * grad).sqrt() + group["eps"]
        parameter.sub_(
            grad
            * self._compute_decayed_lr(parameter, group)
            / clamp_denominator(denominator, group)
        )

    def step_size(self, parameter: Tensor, group: ParamGroup) -> Tensor:
        denominator = self.state[parameter]["sum"].sqrt() + group["eps"]
        return self._compute_decayed_lr(parameter, group) / clamp_denominator(denominator, group)

    def _compute_decayed_lr(self, parameter: Tensor, group: ParamGroup) -> float:
        lr = group["lr"] / (1 + (self.state[parameter]["step"] - 1) * group["lr_decay"])
        return cast_factor(lr, parameter)
