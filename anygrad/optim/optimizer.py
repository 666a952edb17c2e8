"""The optimizer base class: parameter groups, state and the shared penalties."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

from anygrad.core.context import context
from anygrad.core.grad_mode import enable_grad, no_grad
from anygrad.core.symbolic_scalars import TrackedDict
from anygrad.core.tensor import Tensor
from anygrad.nn.utils.scalars import check_scalar
from anygrad.ops.convert import upcast_half
from anygrad.optim.fused_update import FusedUpdate, PendingUpdate
from anygrad.optim.master_weights import MASTER_WEIGHT, store_master_weight, update_in_float32
from anygrad.optim.param_groups import ParamGroup, make_param_group, to_param_list
from anygrad.optim.penalties import (
    PENALTY_DEFAULTS,
    check_penalties,
    get_penalty_option,
    has_proximal_penalty,
    iter_penalty_terms,
)
from anygrad.optim.penalty_terms import sum_terms
from anygrad.optim.proximal import apply_max_norm, apply_proximal_step
from anygrad.optim.state import ParameterStates, State, copy_state_entry, move_state_to_parameter

Params: TypeAlias = Tensor | Iterable[Tensor] | Iterable[Mapping[str, Any]]

_OPTIMIZER_SPECIFIC_OPTIONS = frozenset({
    "momentum", "dampening", "nesterov", "betas", "eps", "amsgrad", "alpha", "centered", "rho",
    "lr_decay", "initial_accumulator_value",
})  # fmt: skip


class Optimizer:
    """Base class of optimizers, which update parameters from their gradients.

    A subclass that defines `update` and `step_size` inherits `weight_decay`, `maximize` and the
    `Penalties`. Alternatively it overrides `step`, as in PyTorch.

    `update` and `step_size` receive a 16-bit parameter and its gradient as float32, so that its
    state is float32 and its updates accumulate in a float32 master weight.

    Args:
        params: The parameters, or a list of parameter groups: dicts with `"params"` and any options
            that differ from `defaults`.
        defaults: The default options of every group.

    Raises:
        TypeError: If `params` is a set, or contains anything but tensors or groups.
        ValueError: If `params` is empty or contains a non-leaf tensor, or an option is invalid.
    """

    _fused_update: FusedUpdate | None = None
    _scalar_options: tuple[str, ...] = ()

    def __init__(self, params: Params, defaults: Mapping[str, Any]) -> None:
        # A built-in optimizer's update is one kernel, as with PyTorch's `fused=True`.
        self._fused_update = (
            FusedUpdate() if type(self).__module__.startswith(__package__) else None
        )
        self.defaults: dict[str, Any] = TrackedDict(defaults)
        self.state: dict[Tensor, State] = ParameterStates()
        self.param_groups: list[ParamGroup] = []
        items = to_param_list(params)
        if not items:
            raise ValueError("params contains no parameters; pass model.parameters()")
        for group in items if isinstance(items[0], Mapping) else [{"params": items}]:
            self.add_param_group(group)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self._fused_update is not None:
            self._fused_update.clear_plan()

    def _merge_penalty_defaults(
        self, options: Mapping[str, Any], penalties: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the `defaults` of an optimizer that accepts `**penalties`."""
        if unknown := sorted(penalties.keys() - PENALTY_DEFAULTS.keys()):
            raise TypeError(
                f"{type(self).__name__} got an unexpected keyword argument {unknown[0]!r}; "
                f"the valid options are {', '.join([*options, *PENALTY_DEFAULTS])}"
            )
        return {**options, **PENALTY_DEFAULTS, **penalties}

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Append a parameter group.

        Args:
            param_group: A dict with `"params"` and any options that differ from `defaults`.

        Raises:
            TypeError: If `param_group` is not a dict.
            ValueError: If an option is invalid, or a parameter is already in another group.
        """
        if not isinstance(param_group, Mapping):
            raise TypeError(f"param_group must be a dict, got {type(param_group).__name__}")
        group = make_param_group(param_group, self.defaults)
        self._validate_group(group)
        if not set(self._list_parameters()).isdisjoint(group["params"]):
            raise ValueError(
                "a parameter of param_group['params'] appears in two groups; "
                "remove it from one of them"
            )
        self.param_groups.append(group)

    def _validate_group(self, group: ParamGroup) -> None:
        cls = type(self)
        if cls.update is Optimizer.update:  # A custom `step` may read any option.
            unsupported = [
                name for name in ("l1", "group_lasso", "max_norm") if name not in self.defaults
            ]
        else:
            unsupported = ["l1", "group_lasso"] if cls.step_size is Optimizer.step_size else []
            if unknown := _OPTIMIZER_SPECIFIC_OPTIONS.intersection(group).difference(self.defaults):
                raise ValueError(
                    f"{cls.__name__} has no option {min(unknown)!r}; "
                    f"the valid options are {', '.join(self.defaults)}"
                )
            for name in self._scalar_options:
                check_scalar(name, dict.get(group, name, 0.0))
            check_penalties(group)
        for name in unsupported:
            if group.get(name):
                raise ValueError(
                    f"{cls.__name__} must define update() and step_size() to support {name}"
                )
        self.check_options(group)

    def check_options(self, group: ParamGroup) -> None:
        """Validate the options specific to this optimizer. Subclasses override this hook.

        Args:
            group: The parameter group to validate.

        Raises:
            ValueError: If an option is out of range, or the options are incompatible.
        """

    def update(self, parameter: Tensor, grad: Tensor, group: ParamGroup) -> None:
        """Update one parameter and `self.state[parameter]` in place.

        Args:
            parameter: The parameter to update.
            grad: Its gradient, after `maximize` and `weight_decay`. It must not be modified.
            group: The parameter group that contains `parameter`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update() or step()")

    def step_size(self, parameter: Tensor, group: ParamGroup) -> Tensor | float:
        """Return the effective step size, which scales `l1` and `group_lasso`.

        Args:
            parameter: The parameter that was just updated.
            group: The parameter group that contains `parameter`.

        Returns:
            The change in `parameter` per step under a constant gradient of 1.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step_size()")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each trainable parameter that has a gradient. `.grad` is not modified.

        Args:
            closure: A function that computes the loss. It is called first, with gradients enabled.

        Returns:
            The result of `closure`, or None.

        Raises:
            ValueError: If a group's options have become invalid.
        """
        loss = None if closure is None else enable_grad()(closure)()
        if context.tracer is None and self._fused_update is not None:
            self._fused_update.run_step(self)
        else:
            self._apply_updates(self._prepare_updates())
        return loss

    def _prepare_updates(self) -> list[PendingUpdate]:
        """Validate the options, and return each parameter to update with its gradient and group."""
        for group in self.param_groups:
            self._validate_group(group)  # Options can be edited at any time.
        pending = [
            (parameter, grad, group)
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.requires_grad and (grad := parameter.grad) is not None
        ]
        with no_grad():
            self._move_state([parameter for parameter, _, _ in pending])
        return pending

    def _apply_updates(self, pending: Iterable[PendingUpdate]) -> None:
        with no_grad():
            for parameter, grad, group in pending:
                if parameter._storage.dtype.is_half:
                    self._update_half_parameter(parameter, grad, group)
                else:
                    self._update_parameter(parameter, grad, group)

    def _move_state(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if state := dict.get(self.state, parameter):
                move_state_to_parameter(state, parameter)

    def _update_half_parameter(self, parameter: Tensor, grad: Tensor, group: ParamGroup) -> None:
        master = self.state[parameter].get(MASTER_WEIGHT)
        step = partial(self._update_parameter, parameter, upcast_half(grad), group)
        result = update_in_float32(parameter, master, step)
        # The entry is added after `update`, which may test for an empty state to initialize it.
        store_master_weight(self.state[parameter], MASTER_WEIGHT, result)

    def _update_parameter(self, parameter: Tensor, grad: Tensor, group: ParamGroup) -> None:
        if group.get("maximize"):
            grad = -grad
        if decay := group.get("weight_decay"):
            if group.get("decoupled_weight_decay"):
                parameter.mul_(1 - group["lr"] * decay)
            else:
                grad = grad.add(parameter, alpha=decay)
        self.update(parameter, grad, group)
        if has_proximal_penalty(group):
            apply_proximal_step(
                parameter, grad, self.step_size(parameter, group), group, self.state[parameter]
            )
        if (max_norm := group.get("max_norm")) is not None:
            apply_max_norm(parameter, max_norm, get_penalty_option(group, "max_norm_dim"))

    @no_grad()
    def penalty(self) -> Tensor:
        """Return what `weight_decay`, `l1` and `group_lasso` add to the loss, as a 0-d tensor.

        `step` minimizes the loss plus this value. Tied parameters count once. Frozen parameters are
        excluded, and so is decoupled weight decay, which is not a term of any loss.
        """
        terms = (
            term
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.requires_grad
            for term in iter_penalty_terms(parameter, group)
        )
        return sum_terms(terms, self._list_parameters())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradient of every parameter.

        Args:
            set_to_none: Whether to set `.grad` to None instead of filling it with zeros.
        """
        is_direct = set_to_none and context.tracer is None
        for group in self.param_groups:
            # "params" holds no scalar, so the read can bypass `TrackedDict`'s tracking.
            for parameter in dict.__getitem__(group, "params"):
                if is_direct:
                    parameter._grad = None
                else:
                    parameter.zero_grad(set_to_none)

    def _list_parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state and the options, with each parameter replaced by its index."""
        indices = {parameter: i for i, parameter in enumerate(self._list_parameters())}
        states = {i: dict(self.state[p]) for p, i in indices.items() if self.state.get(p)}
        return {
            # Shared tensors would keep changing, and become inconsistent with the step counts.
            "state": copy.deepcopy(states),
            "param_groups": [
                {**group, "params": [indices[p] for p in group["params"]]}
                for group in self.param_groups
            ],
        }

    @no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a copy of a saved state. On failure, the optimizer is unchanged.

        Args:
            state_dict: The result of `state_dict()`.

        Raises:
            ValueError: If the group sizes, options or shapes do not match this optimizer.
        """
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
            raise ValueError(
                "state_dict must be a dict with the keys 'state' and 'param_groups'; "
                "pass optimizer.state_dict()"
            )
        saved_groups = state_dict["param_groups"]
        saved_sizes = [len(group["params"]) for group in saved_groups]
        sizes = [len(group["params"]) for group in self.param_groups]
        if saved_sizes != sizes:
            raise ValueError(
                f"state_dict has parameter groups of sizes {saved_sizes}, but the optimizer's "
                f"have sizes {sizes}; construct the optimizer with the same groups"
            )
        # A format such as JSON converts the indices to strings.
        saved_states = {int(i): state for i, state in state_dict["state"].items()}
        groups, states = [], ParameterStates()
        # A subclass with a custom `step` chooses the dtypes of its state.
        upcasts_half = type(self).update is not Optimizer.update
        for saved, group in zip(saved_groups, self.param_groups, strict=True):
            groups.append(ParamGroup({**group, **copy.deepcopy(saved), "params": group["params"]}))
            self._validate_group(groups[-1])
            if missing := sorted(
                _OPTIMIZER_SPECIFIC_OPTIONS.intersection(self.defaults).difference(saved)
            ):
                raise ValueError(
                    f"state_dict is missing the options {missing}; "
                    f"pass a state saved by {type(self).__name__}"
                )
            for index, parameter in zip(saved["params"], group["params"], strict=True):
                for name, value in saved_states.get(index, {}).items():
                    states[parameter][name] = copy_state_entry(name, value, parameter, upcasts_half)
        self.state.clear()  # In place, because a compiled step references this dict.
        self.state.update(states)
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)

    def __repr__(self) -> str:
        options = ({k: v for k, v in g.items() if k != "params"} for g in self.param_groups)
        return f"{type(self).__name__}({', '.join(map(str, options))})"
