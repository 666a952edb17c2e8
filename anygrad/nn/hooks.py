"""Forward and backward hooks of modules."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, TypeAlias

from anygrad.core.context import abort_trace, context
from anygrad.core.errors import ShapeError
from anygrad.core.multi_output import make_edge, record_multi_output_op
from anygrad.core.op import Node
from anygrad.core.tensor import Tensor

HookType: TypeAlias = Literal["forward_pre", "forward", "backward_pre", "backward"]
Values: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Hook:
    hook_type: HookType
    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False


class HookedModule(Protocol):
    """The members of `Module` that hooks use."""

    _call_hooks: tuple[Hook, ...]

    def forward(self, *args: Any, **kwargs: Any) -> Any: ...


class HookHandle:
    """A registered hook, removed by `remove()` or at the end of a `with` block.

    Args:
        module: The module to register the hook on.
        hook: The hook and its options.
        prepend: Whether the hook runs before the existing hooks.

    Raises:
        TypeError: If the hook's function is not callable.
    """

    def __init__(self, module: HookedModule, hook: Hook, prepend: bool) -> None:
        if not callable(hook.function):
            raise TypeError(f"hook must be callable, got {type(hook.function).__name__}")
        self._module, self._hook = weakref.ref(module), hook
        existing_hooks = module._call_hooks
        module._call_hooks = (hook, *existing_hooks) if prepend else (*existing_hooks, hook)

    def remove(self) -> None:
        """Remove the hook from its module. Repeated calls have no effect."""
        if (module := self._module()) is not None:
            module._call_hooks = tuple(h for h in module._call_hooks if h is not self._hook)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __getstate__(self) -> dict[str, Any]:
        """Use a strong reference, so that a copied handle refers to the copied module."""
        return vars(self) | {"_module": self._module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        module = state["_module"]
        self._hook = state["_hook"]
        self._module = (lambda: None) if module is None else weakref.ref(module)  # type: ignore[assignment]


def call_with_hooks(module: HookedModule, args: Values, kwargs: dict[str, Any]) -> Any:
    hooks = module._call_hooks
    pending_hooks = [hook for hook in hooks if hook.hook_type == "forward"]
    output = None
    has_backward_hooks = context.grad_enabled and any(
        "backward" in hook.hook_type for hook in hooks
    )
    backward_hooks = _BackwardHooks(module, hooks) if has_backward_hooks else None

    def call_hook(hook: Hook, *extra_args: Any) -> Any:
        if hook.with_kwargs:
            return hook.function(module, args, kwargs, *extra_args)
        return hook.function(module, args, *extra_args)

    try:
        for hook in hooks:
            if hook.hook_type == "forward_pre" and (replacement := call_hook(hook)) is not None:
                if hook.with_kwargs and not (
                    isinstance(replacement, tuple) and len(replacement) == 2
                ):
                    raise TypeError(
                        "a forward pre-hook with with_kwargs=True must return None or (args, "
                        f"kwargs), got {type(replacement).__name__}"
                    )
                args, kwargs = (
                    replacement if hook.with_kwargs else (_wrap_in_tuple(replacement), kwargs)
                )
        if backward_hooks is not None:
            args = backward_hooks.setup_input_hook(args)
        output = module.forward(*args, **kwargs)
        while pending_hooks:
            if (replacement := call_hook(pending_hooks.pop(0), output)) is not None:
                output = replacement
    finally:
        for hook in pending_hooks:  # Non-empty only after an exception.
            if hook.always_call:
                call_hook(hook, output)
    return output if backward_hooks is None else backward_hooks.setup_output_hook(output)


def _wrap_in_tuple(value: Any) -> Values:
    return value if isinstance(value, tuple) else (value,)


class _BackwardHooks:
    """The backward hooks of one module call."""

    def __init__(self, module: HookedModule, hooks: Sequence[Hook]) -> None:
        self._module, self._hooks = module, hooks
        self._grad_outputs: Values | None = None
        # The number of inputs if none requires a gradient, otherwise None.
        self._no_grad_input_count: int | None = None

    def setup_input_hook(self, args: Values) -> Values:
        hooked_values = _attach_grad_callback(args, self._on_input_grads)
        self._no_grad_input_count = len(args) if hooked_values is args else None
        return hooked_values

    def setup_output_hook(self, output: Any) -> Any:
        if not isinstance(output, Tensor | tuple):
            raise TypeError(
                f"a backward hook needs a module that returns a tensor or a tuple, but "
                f"{type(self._module).__name__} returned a {type(output).__name__}"
            )
        hooked_values = _attach_grad_callback(_wrap_in_tuple(output), self._on_output_grads)
        if isinstance(output, Tensor):
            return hooked_values[0]
        return tuple.__new__(type(output), hooked_values)

    def _on_output_grads(self, grads: Values) -> Values:
        self._grad_outputs = grads = self._run_hooks("backward_pre", grads)
        if self._no_grad_input_count is not None:
            self._on_input_grads((None,) * self._no_grad_input_count)
        return grads

    def _on_input_grads(self, grads: Values) -> Values:
        grad_outputs, self._grad_outputs = self._grad_outputs, None
        # A gradient can reach the inputs without passing the outputs, as in a second derivative.
        return grads if grad_outputs is None else self._run_hooks("backward", grads, grad_outputs)

    def _run_hooks(self, hook_type: HookType, grads: Values, *extra_args: Values) -> Values:
        for hook in self._hooks:
            replacement = (
                hook.function(self._module, grads, *extra_args)
                if hook.hook_type == hook_type
                else None
            )
            if replacement is None:
                continue
            if not isinstance(replacement, tuple | list) or len(replacement) != len(grads):
                raise TypeError(
                    f"a backward hook must return None or a tuple of length {len(grads)}, with "
                    "one entry per gradient"
                )
            for original, grad in zip(grads, replacement, strict=True):
                if grad is not None and (original is None or not original._has_same_spec(grad)):
                    raise ShapeError(
                        f"a backward hook cannot replace {Tensor._format_spec(original)} "
                        f"by {Tensor._format_spec(grad)}"
                    )
            grads = tuple(replacement)
        return grads


def _attach_grad_callback(values: Values, callback: Callable[[Values], Values]) -> Values:
    """Return `values` with each tensor cloned; one call of `callback` maps all their gradients."""
    edges = {
        index: edge
        for index, x in enumerate(values)
        if isinstance(x, Tensor) and (edge := make_edge(x)) is not None
    }
    if not edges:
        return values
    value_indices, value_count = list(edges), len(values)

    def compute_vjp(
        node: Node, output_grads: dict[int, Tensor], required_edges: list[int]
    ) -> list[Tensor | None]:
        abort_trace("runs a module's backward hook")
        grads = callback(tuple(map(output_grads.get, range(value_count))))
        return [grads[value_indices[edge_index]] for edge_index in required_edges]

    copies = {index: values[index].detach().clone() for index in value_indices}
    record_multi_output_op("backward_hook", compute_vjp, list(edges.values()), copies, values)
    return tuple(copies.get(index, x) for index, x in enumerate(values))
