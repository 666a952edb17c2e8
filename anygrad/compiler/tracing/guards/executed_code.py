"""Profiles a call to find the Python code that it runs and the C functions that it calls."""

from __future__ import annotations

import abc
import gc
import re
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from anygrad.compiler.tracing.guards import purity
from anygrad.compiler.tracing.guards.base import is_constant
from anygrad.compiler.tracing.guards.bytecode_analysis import (
    NameUsage,
    analyze_bytecode,
    merge_name_usage,
)
from anygrad.compiler.tracing.guards.introspection import get_member_function
from anygrad.compiler.tracing.guards.trace_rules import (
    get_module_name,
    get_user_source_location,
    has_guarded_instance_state,
    is_analyzed_as_user_code,
    is_anygrad_module,
    is_library_module,
    is_pure_module,
)
from anygrad.core.context import context

_REFLECTIVE_FUNCTIONS = (
    "dataclasses.asdict", "dataclasses.astuple", "dataclasses.replace", "inspect._getmembers",
    "string.Formatter.get_field",
)  # fmt: skip
_BACKEND_CALLERS = ("anygrad_", "anygrad.backend", "anygrad.compiler.tracing.traced_array")
_FORMAT_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:!]*\.")


class GuardedRead(NamedTuple):
    """A call with no side effect, which a guard repeats."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    source_name: str


class ExecutedCode:
    """The code that has run, with its globals."""

    def __init__(self) -> None:
        self.codes: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self.analyzed_ids: set[int] = set()  # User code, and impure library code that it called.
        self.pure_ids: set[int] = set()  # Pure library code that user code called.
        self.reads: dict[Hashable, GuardedRead] = {}
        self.uses_reflection = False
        self.is_complete = False  # Whether the profile hook stayed installed for the whole call.
        self.opaque_call: str | None = None  # The first call that cannot be guarded.

    def __contains__(self, code: CodeType) -> bool:
        return id(code) in self.codes

    def has_run(self, member: Any) -> bool:
        """Return whether `member` is a function, method or property whose code has run."""
        function = member if type(member) is FunctionType else get_member_function(member)
        return function is not None and id(function.__code__) in self.codes

    def merge_from(self, other: ExecutedCode) -> None:
        self.codes |= other.codes
        self.analyzed_ids |= other.analyzed_ids
        self.pure_ids |= other.pure_ids
        self.reads = other.reads
        self.uses_reflection |= other.uses_reflection

    def profile_call(self, call: Callable[[], Any]) -> Any:
        """Return `call()`, run under the profile hook.

        An outer profiler's hook is restored in the same frame in which it was removed.
        """
        profiler = _Profiler(self)
        hook, gc_callback = profiler.handle_event, profiler.handle_collection
        outer_profiler: Any = sys.getprofile()
        try:
            gc.callbacks.append(gc_callback)
            sys.setprofile(hook)
            result = call()
            self.is_complete = sys.getprofile() is hook
            return result
        finally:
            try:
                sys.setprofile(None)  # If the hook raises instead, Python removes it.
            finally:
                if gc_callback in gc.callbacks:
                    gc.callbacks.remove(gc_callback)
                if callable(outer_profiler):
                    sys.setprofile(outer_profiler)
                elif outer_profiler is not None:
                    outer_profiler.enable()  # cProfile, which must install itself.

    def report_opaque_call(self, reason: str) -> None:
        self.opaque_call = self.opaque_call or f"{get_user_source_location()} {reason}"

    def add_read(self, read: GuardedRead) -> None:
        arguments = (arg if is_constant(arg) else id(arg) for arg in read.args)
        self.reads.setdefault((read.function, *arguments), read)

    def iterate_analyzed_code(self) -> Iterator[tuple[CodeType, dict[str, Any]]]:
        """Yield the code whose globals and closures need guards, with those globals."""
        return (pair for key, pair in self.codes.items() if key in self.analyzed_ids)

    def analyze_user_code(self) -> NameUsage:
        usage = self._merge_name_usage(self.analyzed_ids, is_analyzed_as_user_code)
        if any(get_module_name(self.codes[key][1]) == "inspect" for key in self.pure_ids):
            usage.attributes.update(("__code__", "__defaults__", "__kwdefaults__"))
        if any(self.codes[key][0].co_name == "get_type_hints" for key in self.pure_ids):
            usage.attributes.add("__annotations__")
        has_copied = any(
            get_module_name(namespace) == "copy" for _, namespace in self.codes.values()
        )
        usage.uses_reflection |= self.uses_reflection or has_copied
        return usage

    def analyze_library_code(self) -> NameUsage:
        return self._merge_name_usage(self.pure_ids, has_guarded_instance_state)

    def _merge_name_usage(
        self, code_ids: set[int], includes_module: Callable[[str], bool]
    ) -> NameUsage:
        return merge_name_usage(
            analyze_bytecode(code)
            for key, (code, namespace) in self.codes.items()
            if key in code_ids or includes_module(get_module_name(namespace))
        )

    def find_source_location(self, source_name: str) -> str | None:
        """Return a user source location for the last name in `source_name` that user code has."""
        for name in reversed(re.findall(r"\w+", source_name)):
            for code, namespace in self.iterate_analyzed_code():
                line = analyze_bytecode(code).line_numbers.get(name)
                if line and not is_library_module(get_module_name(namespace)):
                    return f"{code.co_filename}:{line}"
        return None


class _Profiler:
    """The profile hook that fills an `ExecutedCode` during one call."""

    def __init__(self, executed_code: ExecutedCode) -> None:
        self._executed_code, self._thread_id = executed_code, threading.get_ident()
        self._anygrad_globals_ids: set[int] = set()
        self._is_collecting = False
        self._ignored_frame: FrameType | None = None  # Ignored with its callees, until it returns.
        self._output_function: Any = None  # `print` or `warnings.warn`, while it runs.
        self._seeded_generators: dict[int, Any] = {}  # Each `random.Random(seed)` of this call.

    def handle_collection(self, phase: str, details: object) -> None:
        if threading.get_ident() == self._thread_id:
            self._is_collecting = phase == "start"

    def handle_event(self, frame: FrameType, event: str, callee: Any) -> None:
        if self._ignored_frame is not None:
            if frame is self._ignored_frame and event == "return":
                self._ignored_frame = None
        elif id(frame.f_globals) in self._anygrad_globals_ids:
            if event == "call" and context.tracer is not None:
                self._executed_code.codes[id(frame.f_code)] = (frame.f_code, frame.f_globals)
        elif self._is_collecting or context.tracer is None:
            pass  # Ignore finalizers, and side effects that each compiled call runs itself.
        elif event == "call":
            self._handle_python_call(frame)
        elif event == "c_call":
            self._handle_c_call(frame, callee)
        elif event != "return" and callee is self._output_function:
            self._output_function = None

    def _handle_python_call(self, frame: FrameType) -> None:
        executed_code, code, module = (
            self._executed_code,
            frame.f_code,
            get_module_name(frame.f_globals),
        )
        name = f"{module}.{code.co_qualname}"
        if _is_runtime_call(frame, name) or self._is_writing_output(code):
            self._ignored_frame = frame
            return
        executed_code.codes[id(code)] = (code, frame.f_globals)
        if name == "random.Random.__init__":
            self._seeded_generators[id(frame.f_locals["self"])] = frame.f_locals["self"]
        if is_anygrad_module(module):
            self._anygrad_globals_ids.add(id(frame.f_globals))
        elif _is_called_by_anygrad(frame):
            pass
        elif name in purity.PYTHON_READS:
            function = attrgetter(purity.PYTHON_READS[name])(sys.modules[module])
            args = tuple(frame.f_locals[arg] for arg in code.co_varnames[: code.co_argcount])
            source_name = f"os.environ[{args[-1]!r}]" if module == "os" else f"{name}({args[-1]!r})"
            executed_code.add_read(GuardedRead(function, args, source_name))
            self._ignored_frame = frame
        elif name in purity.UNSUPPORTED_PYTHON_FUNCTIONS:
            executed_code.report_opaque_call(purity.UNSUPPORTED_PYTHON_FUNCTIONS[name])
            self._ignored_frame = frame
        elif is_pure_module(module):
            executed_code.pure_ids.add(id(code))
            executed_code.uses_reflection |= name in _REFLECTIVE_FUNCTIONS
        elif executed_code.opaque_call is None or not is_library_module(module):
            # After an opaque call the trace is unused, and library code can reach many objects.
            executed_code.analyzed_ids.add(id(code))

    def _is_writing_output(self, code: CodeType) -> bool:
        if self._output_function is print:  # It also calls `__str__`, which is part of the call.
            return code.co_name in ("write", "flush")
        return self._output_function is not None

    def _handle_c_call(self, frame: FrameType, callee: Any) -> None:
        if _is_called_by_anygrad(frame):
            return
        name = purity.get_qualified_name(callee)
        if id(getattr(callee, "__self__", None)) in self._seeded_generators:
            if name == "_random.Random.seed" and frame.f_locals.get("a") is None:
                self._executed_code.report_opaque_call(
                    "seeds a generator from the operating system"
                )
        elif callee is print or callee is warnings.warn:
            self._output_function = callee
        elif name in ("builtins.str.format", "builtins.str.format_map"):
            has_attribute = _FORMAT_FIELD_WITH_ATTRIBUTE.search(callee.__self__) is not None
            self._executed_code.uses_reflection |= has_attribute
        elif name in ("_abc._abc_instancecheck", "_abc._abc_subclasscheck"):
            self._executed_code.add_read(
                GuardedRead(abc.get_cache_token, (), "the registry of abstract classes")
            )
        elif purity.is_repeatable_read(name):
            self._executed_code.add_read(GuardedRead(callee, (), f"{name}()"))
        elif (reason := purity.describe_impurity(name)) and not purity.is_allowed_call(
            callee, name, get_module_name(frame.f_globals)
        ):
            self._executed_code.report_opaque_call(reason)


def _is_runtime_call(frame: FrameType, qualified_name: str) -> bool:
    """Return whether `frame` is an import, a library's finalizer or a backend's dependency."""
    module, function_name = get_module_name(frame.f_globals), frame.f_code.co_name
    # A weak dict runs `remove` in whichever frame frees one of its keys or values.
    is_weak_callback = module == "weakref" and function_name == "remove"
    if is_weak_callback or qualified_name == "weakref.finalize.__call__":
        return True
    if function_name == "_find_and_load":
        return True
    if is_anygrad_module(module):
        return False
    if function_name == "__del__":
        return is_library_module(module)
    # Whichever package a backend calls, the graph describes the effect.
    caller_module = get_module_name(frame.f_back.f_globals) if frame.f_back else ""
    return is_anygrad_module(caller_module) and caller_module.startswith(_BACKEND_CALLERS)


def _is_called_by_anygrad(frame: FrameType) -> bool:
    """Return whether `frame` is library code that anygrad, and not user code, has called."""
    has_user_frame = False
    caller: FrameType | None = frame
    while caller is not None and not is_anygrad_module(module := get_module_name(caller.f_globals)):
        # A mock that anygrad calls replaces a function, so it is user code.
        has_user_frame |= module == "unittest.mock" or not (
            is_library_module(module) or is_pure_module(module)
        )
        caller = caller.f_back
    return not has_user_frame
