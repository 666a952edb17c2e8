"""The `compile` decorator and the wrappers that it returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from anygrad.backend.config import settings
from anygrad.compiler.cache import CompileCache, CompileStats
from anygrad.compiler.cache_entry import CallStatus
from anygrad.core.context import context

if TYPE_CHECKING:
    from anygrad.nn import Module

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
T = TypeVar("T")
M = TypeVar("M", bound="Module")

_GUARD_FAILED, _RUN_EAGER = CallStatus.GUARD_FAILED, CallStatus.RUN_EAGER


class CompiledFunction(Generic[P, R]):
    """The result of `compile` for a function. Each call is equivalent to a call of `function`.

    Args:
        function: The function to compile.
        fullgraph: Whether to raise `CompileError` instead of falling back to eager execution.
        disable: Whether to always run `function` eagerly.
    """

    def __init__(self, function: Callable[P, R], fullgraph: bool, disable: bool) -> None:
        self.__wrapped__, self.__doc__ = function, function.__doc__
        self._options = (fullgraph, disable)
        disabled_reason = "disable is True" if disable else None
        if not settings.is_compile_enabled:
            disabled_reason = "ANYGRAD_COMPILE is 0"
        self._compile_cache = CompileCache(function, fullgraph, disabled_reason)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        # Inside another trace, the eager function is inlined. A second thread would share this
        # one's workspace, so it also calls the eager function.
        """Run the cache entry whose guards pass, or else trace or eagerly run the function.

        Args:
            *args: The function's positional arguments.
            **kwargs: The function's keyword arguments.

        Returns:
            The function's result.

        Raises:
            CompileError: If `fullgraph` is true and the call cannot be compiled.
        """
        cache = self._compile_cache  # Read once: `__getattr__` slows all attribute access.
        if context.tracer is not None:
            return self.__wrapped__(*args, **kwargs)
        try:
            del cache.workspace_lock["free"]
        except KeyError:
            is_busy = True
        else:
            is_busy = False
        if is_busy:  # Outside the handler, or each error would be chained to the KeyError.
            return self.__wrapped__(*args, **kwargs)
        try:
            for entry in cache.entries:
                result = entry.call(args, kwargs)
                if result is _RUN_EAGER:
                    return self.__wrapped__(*args, **kwargs)
                if result is not _GUARD_FAILED:
                    cache.hit_count += 1
                    return result
            return cache.handle_miss(args, kwargs)
        finally:
            cache.workspace_lock["free"] = True

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: CompiledFunction[Concatenate[T, Q], R], instance: T, owner: type | None = None
    ) -> CompiledFunction[Q, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        if name in ("__wrapped__", "__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self.__wrapped__, *self._options)

    def explain(self) -> str:
        """Print each cache entry's graph, kernels and guards, and the reason for each cache miss.

        Returns:
            The printed text.
        """
        print(text := self._compile_cache.describe_entries())
        return text

    def get_stats(self) -> CompileStats:
        """Return the counts of compiled calls, traces and cache entries so far."""
        return self._compile_cache.get_stats()

    def profile(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        """Print each kernel's time, share, throughput and source line, for one compiled call.

        The function is called until a call runs compiled code, which is once if it is already
        compiled for these arguments. These are real calls, so a training step trains.

        Args:
            *args: The function's positional arguments.
            **kwargs: The function's keyword arguments.

        Returns:
            The printed text.

        Raises:
            CompileError: If compilation is disabled, or 8 calls in a row run eagerly.
        """
        print(text := self._compile_cache.profile_call(lambda: self(*args, **kwargs)))
        return text


class CompiledModule:
    """A proxy for a callable object, whose calls are compiled.

    Other attribute access is forwarded, so it can be a submodule, be passed to `fit`, and save a
    `state_dict` with unchanged keys. It has `CompiledFunction`'s `profile` and `get_stats`, unless
    the object has attributes of those names.

    Args:
        compiled: The compiled function that wraps the object.
    """

    __slots__ = ("__wrapped__", "_compiled", "__weakref__")
    __wrapped__: Any
    _compiled: CompiledFunction[..., Any]

    def __init__(self, compiled: CompiledFunction[..., Any]) -> None:
        object.__setattr__(self, "__wrapped__", compiled.__wrapped__)
        object.__setattr__(self, "_compiled", compiled)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def explain(self) -> str:
        """Print and return the report of `CompiledFunction.explain`."""
        return self._compiled.explain()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.__wrapped__.__class__

    def __getattr__(self, name: str) -> Any:
        if name in ("__wrapped__", "__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        if name in ("get_stats", "profile") and not hasattr(self.__wrapped__, name):
            return getattr(self._compiled, name)
        value = getattr(self.__wrapped__, name)
        if name.startswith("_") or getattr(value, "__self__", None) is not self.__wrapped__:
            return value

        @functools.wraps(value)
        def call_method(*args: Any, **kwargs: Any) -> Any:
            result = value(*args, **kwargs)  # `model = model.to(device)` must stay compiled.
            return self if result is self.__wrapped__ else result

        return call_method

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__wrapped__[key] = value

    def __repr__(self) -> str:
        return f"compile({self.__wrapped__!r})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild_compiled_module, (self._compiled,)


def _rebuild_compiled_module(compiled: CompiledFunction[..., Any]) -> CompiledModule:
    return CompiledModule(compiled)


class CompileOptions(TypedDict, total=False):
    fullgraph: bool
    disable: bool
    mode: str | None
    dynamic: bool | None


@overload
def compile(function: M, **options: Unpack[CompileOptions]) -> M: ...  # type: ignore[overload-overlap]
@overload
def compile(
    function: Callable[P, R], **options: Unpack[CompileOptions]
) -> CompiledFunction[P, R]: ...
@overload
def compile(
    **options: Unpack[CompileOptions],
) -> Callable[[Callable[P, R]], CompiledFunction[P, R]]: ...
def compile(
    function: Any = None,
    *,
    fullgraph: bool = False,
    disable: bool = False,
    mode: str | None = None,
    dynamic: bool | None = None,
) -> Any:
    """Compile a function, such as a whole training step, or a module to fused native code.

    Each call of the result is equivalent to a call of `function`, up to rounding. The first calls
    run eagerly while they are traced, and compiled code runs once two traces match. A call that
    cannot be compiled runs eagerly, with one `CompileWarning`.

    Args:
        function: The function or module to compile. If None, return a decorator.
        fullgraph: Whether such a call raises `CompileError` instead of running eagerly.
        disable: Whether to always run `function` eagerly.
        mode: Accepted for PyTorch compatibility, and ignored.
        dynamic: Accepted for PyTorch compatibility, and ignored.

    Returns:
        A `CompiledFunction`, or for a module a proxy that forwards attribute access to it.

    Raises:
        TypeError: If `function` is not callable.
    """
    if function is None:
        return functools.partial(compile, fullgraph=fullgraph, disable=disable)
    if not callable(function):
        raise TypeError(
            f"compile: function must be a function or a module, got {type(function).__name__}"
        )
    compiled = CompiledFunction(function, fullgraph, disable)
    is_function = inspect.isroutine(function) or isinstance(function, functools.partial | type)
    return compiled if is_function else CompiledModule(compiled)
