"""Parameter groups and the validation of their options."""

from __future__ import annotations

import difflib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from anygrad.core.symbolic_scalars import TrackedDict, get_concrete_value
from anygrad.core.tensor import Tensor
from anygrad.nn.utils.scalars import check_scalar
from anygrad.ops.indexing import check_condition
from anygrad.optim.penalties import PENALTY_DEFAULTS

SHARED_OPTIONS = frozenset(
    {"weight_decay", "decoupled_weight_decay", "maximize", *PENALTY_DEFAULTS}
)
_NON_NEGATIVE_OPTIONS = frozenset({
    "lr", "weight_decay", "l1", "group_lasso", "momentum", "eps", "lr_decay",
    "initial_accumulator_value",
})  # fmt: skip
_OPTION_SUGGESTIONS = {
    "learning_rate": "lr", "wd": "weight_decay", "l2": "weight_decay", "decay": "weight_decay",
    "lasso": "l1", "group_dim": "group_lasso_dim",
}  # fmt: skip


class ParamGroup(TrackedDict):
    """A dict of parameters, under `"params"`, and their options, validated on assignment."""

    __slots__ = ()

    def __setitem__(self, key: Hashable, value: Any) -> None:
        if key == "betas":  # A compiled step tracks scalars in a tuple, but not in a list.
            if not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
                raise TypeError(f"betas must be a sequence such as (0.9, 0.999), got {value!r}")
            value = tuple(beta.item() if isinstance(beta, np.generic) else beta for beta in value)
        elif key in _NON_NEGATIVE_OPTIONS:
            check_non_negative(key, value)
        super().__setitem__(key, value)


def check_non_negative(name: Hashable, value: Any) -> None:
    """Raise if `value` is not valid for the non-negative option `name`."""
    value = get_concrete_value(value)
    if isinstance(value, str):
        raise TypeError(f"{name} must be a number, got the string {value!r}; use float() on it")
    # A subclass may give `lr` or `eps` another type, such as a tuple or a function.
    is_numeric = isinstance(value, int | float) or hasattr(value, "shape")
    if is_numeric or (value is not None and name in SHARED_OPTIONS):
        check_scalar(name, value)
        if isinstance(value, Tensor):
            check_condition(value >= 0, ValueError(f"{name} must be 0 or more"))
        elif not value >= 0:
            raise ValueError(f"{name} must be 0 or more, got {value}")


def check_betas(betas: tuple[float, ...]) -> None:
    for beta in betas:
        check_scalar("each of betas", beta)
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers in [0, 1), got {betas}")


def check_fraction(group: ParamGroup, name: str) -> None:
    if not 0 <= group[name] <= 1:
        raise ValueError(f"{name} must be in [0, 1], got {group[name]}")


def make_param_group(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> ParamGroup:
    """Return a new group with `options` applied over `defaults`. Neither is modified."""
    known_keys = {*defaults, *SHARED_OPTIONS, "params"}
    for key in options.keys() - known_keys:
        candidate = _OPTION_SUGGESTIONS.get(str(key).lower(), str(key).lower())
        if matches := difflib.get_close_matches(candidate, known_keys, 1, cutoff=0.82):
            raise ValueError(
                f"unknown option {key!r} in a parameter group; did you mean {matches[0]!r}?"
            )
    if "params" not in options:
        raise ValueError(
            f"a parameter group requires the key 'params', got the keys {list(options)}"
        )
    return ParamGroup(
        {"params": [], **defaults, **options} | {"params": _collect_parameters(options["params"])}
    )


def to_param_list(params: Tensor | Iterable[Any]) -> list[Any]:
    if isinstance(params, set | frozenset):
        raise TypeError(
            f"params must have a deterministic order, got a {type(params).__name__}; pass a list"
        )
    if not isinstance(params, Iterable):
        raise TypeError(
            "params must be a tensor or an iterable, "
            f"got {type(params).__name__}; pass model.parameters()"
        )
    items = [params] if isinstance(params, Tensor | Mapping) else list(params)
    if not items and isinstance(params, Iterator):
        raise ValueError(
            "params is an empty or exhausted iterator; "
            "call model.parameters() again, or pass a list"
        )
    return items


def _is_named_parameter(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def _collect_parameters(params: Tensor | Iterable[Any]) -> list[Tensor]:
    tensors = [item[1] if _is_named_parameter(item) else item for item in to_param_list(params)]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"params must contain tensors, got {type(tensor).__name__}; pass model.parameters()"
            )
        if not tensor.is_leaf:
            raise ValueError(
                f"params contains a non-leaf tensor of shape {tuple(tensor.shape)}; "
                "call .detach().requires_grad_() on it"
            )
    return list(dict.fromkeys(tensors))
