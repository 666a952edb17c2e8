from __future__ import annotations

from typing import Unpack

from anygrad.core.tensor import Tensor
from anygrad.ops import maximum
from anygrad.optim.optimizer import Optimizer, Params
from anygrad.optim.param_groups import ParamGroup, check_betas
from anygrad.optim.penalties import Penalties, clamp_denominator
from anygrad.optim.state import cast_factor, get_or_create_buffer, increment_step


class Adamax(Optimizer):
    """Adamax, the infinity-norm variant of Adam: `w <- w - lr * m / u`.

    `m` is a bias-corrected moving average of `grad`, and `u` an exponentially decaying maximum of
    `abs(grad) + eps`.

    Args:
        params: The parameters to optimize, or a list of parameter groups.
        lr: The learning rate.
        betas: The decay rates of `m` and `u`, each in [0, 1).
        eps: The term added to the denominator for numerical stability.
        weight_decay: The L2 coefficient, which adds `weight_decay / 2 * sum(w**2)` to the loss.
        foreach: Ignored; accepted for compatibility with PyTorch.
        maximize: Whether to maximize the objective instead of minimizing it.
        **penalties: The L1, group lasso and max-norm options; see `Penalties`.

    Raises:
        ValueError: If an option is out of range.
    """

    _scalar_options = ("lr", "eps")

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **penalties: Unpack[Penalties],
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps}
        shared_options = {"weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, self._merge_penalty_defaults(options | shared_options, penalties))

    def check_options(self, group: ParamGroup) -> None:
        check_betas(group["betas"])

    def update(self, parameter: Tensor, grad: Tensor, group: ParamGroup) -> None:
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        exp_avg = get_or_create_buffer(state, "exp_avg", parameter)
        exp_inf = get_or_create_buffer(state, "exp_inf", parameter)
        exp_avg.copy_(exp_avg * beta1 + grad * (1 - beta1))
        exp_inf.copy_(maximum(exp_inf * beta2, grad.abs() + group["eps"]))
        corrected_lr = cast_factor(group["lr"] / (1 - beta1 ** increment_step(state)), parameter)
        parameter.sub_(exp_avg * corrected_lr / clamp_denominator(exp_inf, group))

    def step_size(self, parameter: Tensor, group: ParamGroup) -> Tensor:
        return group["lr"] / clamp_denominator(self.state[parameter]["exp_inf"], group)
