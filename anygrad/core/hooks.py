"""Gradient hooks and post-backward callbacks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any, Self

from anygrad.core.context import abort_trace, context
from anygrad.core.errors import ShapeError
from anygrad.core.symbolic_scalars import TrackedDict

if TYPE_CHECKING:
    from anygrad.core.tensor import Tensor

_hook_version = TrackedDict(changes=0)
_post_backward_callbacks: list[weakref.WeakMethod[Callable[[Container[Any]], None]]] = []


def invalidate_compiled_backward() -> None:
    """Force compiled functions that run backward to retrace, after a hook or callback changes."""
    _hook_version["changes"] += 1


def guard_hook_version() -> None:
    """Guard the active trace, so that the next `invalidate_compiled_backward` invalidates it."""
    if context.tracer is not None:
        int(_hook_version["changes"])  # Any non-arithmetic use of a `SymScalar` adds a guard.


def register_post_backward_callback(method: Callable[[Container[Any]], None]) -> None:
    """Call `method(reached_leaves)` at the end of each `backward()`, while its object is alive.

    Unlike tensor hooks, these callbacks can be traced. They run in registration order.
    """
    # No weakref callback: one that frees its `WeakMethod` raises if the class is collected too.
    _post_backward_callbacks[:] = [
        reference for reference in _post_backward_callbacks if reference() is not None
    ]
    _post_backward_callbacks.append(weakref.WeakMethod(method))
    invalidate_compiled_backward()


def run_post_backward_callbacks(reached_leaves: Container[Any]) -> None:
    """Run the registered callbacks. The gradients must already be in `.grad`."""
    for reference in tuple(_post_backward_callbacks):
        if (method := reference()) is not None:
            method(reached_leaves)


class Hooks(dict[object, Callable[["Tensor"], Any]]):
    """The hooks on one gradient, in registration order."""

    def apply_hooks(self, grad: Tensor) -> Tensor:
        abort_trace("runs a tensor's hook")
        for hook in list(self.values()):
            result = hook(grad)
            if result is None:
                continue
            if not grad._has_same_spec(result):
                raise ShapeError(
                    f"a gradient hook must return None or {grad._format_spec()}, like its "
                    f"argument; got {type(grad)._format_spec(result)}"
                )
            grad = result
        return grad


class RemovableHandle:
    """A handle that removes its hook on `remove()`, or at the end of a `with` block."""

    def __init__(self, hooks: Hooks, hook: Callable[[Tensor], Any], is_on_leaf: bool) -> None:
        self._hooks, self._key, self._is_on_leaf = weakref.ref(hooks), object(), is_on_leaf
        self._notify_hook_change()
        hooks[self._key] = hook

    def remove(self) -> None:
        """Remove the hook. Further calls have no effect."""
        if (hooks := self._hooks()) and self._key in hooks:
            self._notify_hook_change()
            del hooks[self._key]

    def _notify_hook_change(self) -> None:
        abort_trace("adds or removes a tensor's hook")
        # A backward pass through non-leaf nodes that predate the trace is never compiled.
        if self._is_on_leaf:
            invalidate_compiled_backward()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
