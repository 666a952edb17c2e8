from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from anygrad.core.tensor import Tensor
from anygrad.ops import maximum
from anygrad.optim.optimizer import Optimizer, Params
from anygrad.optim.param_groups import ParamGroup, check_betas
from anygrad.optim.penalties import Penalties, clamp_denominator
from anygrad.optim.state import cast_factor, get_or_create_buffer, increment_step


class Adam(Optimizer):
    """Adam: `w <- w - lr * m / (sqrt(v) + eps)`.

    `m` and `v` are bias-corrected moving averages of `grad` and `grad**2`.

    Args:
        params: The parameters to optimize, or a list of parameter groups.
        lr: The learning rate.
        betas: The decay rates of the first and second moment estimates, each in [0, 1).
        eps: The term added to the denominator for numerical stability.
        weight_decay: The L2 coefficient, which adds `weight_decay / 2 * sum(w**2)` to the loss.
        amsgrad: Whether to divide by the running maximum of the second moment.
        maximize: Whether to maximize the objective instead of minimizing it.
        decoupled_weight_decay: Whether to apply `weight_decay` as `AdamW` does.
        foreach: Ignored; accepted for compatibility with PyTorch.
        fused: Ignored; accepted for compatibility with PyTorch.
        **penalties: The L1, group lasso and max-norm options; see `Penalties`.

    Raises:
        ValueError: If an option is out of range.
    """

    _scalar_options = ("lr", "eps")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        **penalties: Unpack[Penalties],
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "amsgrad": amsgrad}
        decay_options = {
            "weight_decay": weight_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(
            params,
            self._merge_penalty_defaults(
                options | decay_options | {"maximize": maximize}, penalties
            ),
        )

    def check_options(self, group: ParamGroup) -> None:
        check_betas(group["betas"])

    def update(self, parameter: Tensor, grad: Tensor, group: ParamGroup) -> None:
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        exp_avg = get_or_create_buffer(state, "exp_avg", parameter)
        exp_avg_sq = get_or_create_buffer(state, "exp_avg_sq", parameter)
        exp_avg.mul_(beta1).add_(grad, alpha=1 - beta1)
        exp_avg_sq.mul_(beta2).add_((grad * (1 - beta2)).mul_(grad))
        if group["amsgrad"]:
            max_exp_avg_sq = get_or_create_buffer(state, "max_exp_avg_sq", parameter)
            max_exp_avg_sq.copy_(maximum(max_exp_avg_sq, exp_avg_sq))
        corrected_lr = cast_factor(group["lr"] / (1 - beta1 ** increment_step(state)), parameter)
        parameter.sub_(exp_avg / self._compute_denominator(parameter, group), alpha=corrected_lr)

    def step_size(self, parameter: Tensor, group: ParamGroup) -> Tensor:
        return group["lr"] / self._compute_denominator(parameter, group)

    def _compute_denominator(self, parameter: Tensor, group: ParamGroup) -> Tensor:
        state = self.state[parameter]
        exp_avg_sq = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
        bias_correction = (1 - group["betas"][1] ** state["step"]) ** -0.5
        denominator = exp_avg_sq.sqrt().mul_(cast_factor(bias_correction, parameter))
        return clamp_denominator(denominator.add_(group["eps"]), group)


class AdamW(Adam):
    """Adam with decoupled weight decay: `w <- w * (1 - lr * weight_decay)` before each update.

    Args:
        params: The parameters to optimize, or a list of parameter groups.
        lr: The learning rate.
        betas: The decay rates of the first and second moment estimates, each in [0, 1).
        eps: The term added to the denominator for numerical stability.
        weight_decay: The decoupled decay coefficient, which is not a term of the loss.
        amsgrad: Whether to divide by the running maximum of the second moment.
        maximize: Whether to maximize the objective instead of minimizing it.
        foreach: Ignored; accepted for compatibility with PyTorch.
        fused: Ignored; accepted for compatibility with PyTorch.
        **penalties: The L1, group lasso and max-norm options; see `Penalties`.

    Raises:
        ValueError: If an option is out of range.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        **penalties: Unpack[Penalties],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
            **penalties,
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True  # The state may come from an `Adam`.
