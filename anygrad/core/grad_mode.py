"""The thread-local grad mode, which enables or disables gradient recording."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast, overload

from anygrad.core.context import context

F = TypeVar("F", bound=Callable[..., Any])


def is_grad_enabled() -> bool:
    """Return whether the current thread records gradients."""
    return context.grad_enabled


class _GradMode:
    """A context manager and a decorator, with or without parentheses."""

    enabled: ClassVar[bool]
    _previous_modes: list[bool]

    @overload
    def __new__(cls) -> Self: ...
    @overload
    def __new__(cls, function: F) -> F: ...  # type: ignore[misc]
    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        mode = super().__new__(cls)
        return mode if function is None else mode(function)

    if not TYPE_CHECKING:  # For a type checker, `__init__` would hide the overloads above.

        def __init__(self) -> None:
            self._previous_modes = []

    def __enter__(self) -> None:
        self._previous_modes.append(context.grad_enabled)
        context.grad_enabled = self.enabled

    def __exit__(self, *exception: object) -> None:
        context.grad_enabled = self._previous_modes.pop()

    def __call__(self, function: F) -> F:
        mode = type(self)

        def call_in_mode(*args: Any, **kwargs: Any) -> Any:
            with mode():
                return function(*args, **kwargs)

        def iterate_in_mode(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            # The mode applies while the generator runs, but not while its consumer runs.
            resume, sent_value = mode()(function(*args, **kwargs).send), None
            try:
                while True:
                    sent_value = yield resume(sent_value)
            except StopIteration as stop:
                return stop.value

        wrapper = iterate_in_mode if inspect.isgeneratorfunction(function) else call_in_mode
        return cast(F, functools.wraps(function)(wrapper))


class no_grad(_GradMode):
    """Context manager and decorator that disables gradient recording in the current thread."""

    enabled = False


class enable_grad(_GradMode):
    """Context manager and decorator that enables gradient recording, even under `no_grad`."""

    enabled = True


class set_grad_enabled:
    """Set the grad mode immediately. As a context manager, restore the previous mode on exit.

    Args:
        mode: Whether the current thread records gradients.
    """

    def __init__(self, mode: bool) -> None:
        self._previous_mode, context.grad_enabled = context.grad_enabled, bool(mode)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        context.grad_enabled = self._previous_mode
