"""Modules as functions of their parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

from anygrad.core import pytree
from anygrad.core.context import context
from anygrad.core.op import make_view_node
from anygrad.core.tensor import Tensor
from anygrad.core.views import Reshape
from anygrad.nn.modules.module import Module
from anygrad.nn.parameter import Parameter
from anygrad.ops.shape import stack

State: TypeAlias = Mapping[str, Tensor]


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: State | Sequence[State],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call `module` with some of its parameters and buffers temporarily replaced.

    Args:
        module: The module to call.
        parameter_and_buffer_dicts: The replacement tensors by name, in one dict or a sequence of
            dicts with distinct keys.
        args: A tuple of positional arguments, or a single argument.
        kwargs: The keyword arguments.
        tie_weights: Whether a replacement also applies to the other names of a tied tensor.
        strict: Whether the names must match the module's parameters and buffers exactly.

    Returns:
        The module's output.

    Raises:
        TypeError: If `parameter_and_buffer_dicts` is not made of dicts of tensors.
        ValueError: If a name is repeated, or tied tensors have different replacements.
        RuntimeError: If `strict` is True and a name is missing or unexpected.
    """
    overrides = _merge_state_dicts(parameter_and_buffer_dicts)
    originals = _get_named_tensors(module)
    replacements = {
        name: _match_parameter_type(originals[name], x)
        for name, x in overrides.items()
        if name in originals
    }
    first_names: dict[int, str] = {}
    for name in replacements:
        first_name = first_names.setdefault(id(originals[name]), name)
        if tie_weights and overrides[first_name] is not overrides[name]:
            raise ValueError(
                f"{first_name} and {name} are tied, but have different replacements; pass only one "
                "of them, or tie_weights=False"
            )
    if strict:
        covered = {
            n
            for n in originals
            if n in overrides or (tie_weights and id(originals[n]) in first_names)
        }
        missing = sorted(originals.keys() - covered)
        unexpected = sorted(overrides.keys() - originals.keys())
        if missing or unexpected:
            raise RuntimeError(
                f"strict=True, but the state has missing keys {missing}; unexpected keys "
                f"{unexpected}"
            )

    def get_replacement(x: Any) -> Any:
        return replacements[first_names[id(x)]] if id(x) in first_names else x

    if args is None:
        args = ()
    elif not isinstance(args, tuple):
        args = (args,)
    if context.module_observer is not None:
        for submodule in module.modules():
            context.module_observer(submodule, False)
    with ExitStack() as exit_stack:
        for path, attributes, name in list(_iter_attributes(module)):
            original = attributes[name]
            if any(id(x) in first_names for x in pytree.tree_leaves(original)):
                exit_stack.callback(attributes.__setitem__, name, original)
                is_untied = path in originals and not tie_weights
                attributes[name] = (
                    replacements.get(path, original)
                    if is_untied
                    else pytree.tree_map(get_replacement, original)
                )
        return module(*args, **(kwargs or {}))


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Stack the parameters and buffers of several models, for use with `vmap`.

    Args:
        models: Modules of one class, all in training mode or all in eval mode.

    Returns:
        `(parameters, buffers)`: dicts of new leaf tensors, whose first dimension indexes `models`.

    Raises:
        ValueError: If `models` is empty, or they differ in class or mode.
    """
    variants = {(type(model), model.training) for model in models}
    if len(variants) != 1:
        raise ValueError(
            "models must be non-empty and have one class and one training mode, got (class, "
            f"training) pairs {list(variants)}"
        )

    def stack_states(states: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        return {
            name: stack([state[name].detach() for state in states]).requires_grad_(x.requires_grad)
            for name, x in states[0].items()
        }

    return (
        stack_states([dict(model.named_parameters()) for model in models]),
        stack_states([dict(model.named_buffers()) for model in models]),
    )


def _merge_state_dicts(dicts: State | Sequence[State]) -> dict[str, Tensor]:
    merged: dict[str, Tensor] = {}
    for state in [dicts] if isinstance(dicts, Mapping) else dicts:
        if not isinstance(state, Mapping) or not all(isinstance(x, Tensor) for x in state.values()):
            raise TypeError(
                "parameter_and_buffer_dicts must be a dict of tensors or a sequence of such "
                "dicts; use dict(module.named_parameters())"
            )
        if duplicates := sorted(merged.keys() & state.keys()):
            raise ValueError(
                f"parameter_and_buffer_dicts has the keys {duplicates} in more than one dict"
            )
        merged.update(state)
    return merged


def _iter_attributes(module: Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield `(dotted_path, owner_dict, name)` for each attribute of each submodule."""
    for prefix, submodule in module.named_modules(remove_duplicate=False):
        yield from (
            (f"{prefix}.{name}".lstrip("."), vars(submodule), name) for name in vars(submodule)
        )


def _get_named_tensors(module: Module) -> dict[str, Tensor]:
    """Return the parameters and buffers by name, including every name of a tied tensor."""
    buffers = set(map(id, module.buffers()))
    state = {
        path: attributes[name]
        for path, attributes, name in _iter_attributes(module)
        if id(attributes[name]) in buffers
    }
    return state | dict(module.named_parameters(remove_duplicate=False))


def _match_parameter_type(original: Tensor, tensor: Tensor) -> Tensor:
    """Return `tensor`, as a `Parameter` if `original` is one, so that `parameters()` finds it."""
    if not isinstance(original, Parameter) or isinstance(tensor, Parameter):
        return tensor
    parameter = Parameter(tensor, requires_grad=False)
    parameter._node = make_view_node(tensor, (Reshape(tensor._shape),))
    parameter._requires_grad = parameter._node is not None
    return parameter
