"""Finds the Python state that a call may have read, and guards it.

Starting from the function and its globals, `GuardBuilder` follows the names that the executed code
references, and guards each value that it reaches.
"""

from __future__ import annotations

import builtins
import io
import random
import sys
import weakref
from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Iterator, Sequence
from types import BuiltinMethodType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from anygrad.backend import Backend, DType
from anygrad.compiler.python_codegen import GlobalsTable
from anygrad.compiler.tracing.guards import base, purity
from anygrad.compiler.tracing.guards.base import is_constant
from anygrad.compiler.tracing.guards.bytecode_analysis import (
    AccessedKeys,
    NameUsage,
    analyze_bytecode,
)
from anygrad.compiler.tracing.guards.executed_code import ExecutedCode
from anygrad.compiler.tracing.guards.introspection import ABSENT, is_array_like
from anygrad.compiler.tracing.guards.slots import Slot
from anygrad.compiler.tracing.guards.trace_rules import get_module_name, is_library_module
from anygrad.compiler.tracing.guards.visitors.base import GuardBuilderBase
from anygrad.compiler.tracing.guards.visitors.callables import (
    REFLECTIVE_BUILTINS,
    visit_callable,
    visit_function,
    visit_proxy,
    visit_references,
)
from anygrad.compiler.tracing.guards.visitors.containers import visit_array, visit_items
from anygrad.compiler.tracing.guards.visitors.objects import (
    guard_c_fields,
    visit_array_attributes,
    visit_attributes,
    visit_class_object,
    visit_constant,
    visit_module,
)
from anygrad.compiler.tracing.guards.watchpoints import get_version_addresses
from anygrad.core.sparse import SparseTensor
from anygrad.core.tensor import Tensor

MAX_GUARDS = 50_000

_RNG_STATE_ACCESSORS = {"seed", "state", "get_state", "set_state", "getstate", "setstate"}


def build_guards(
    globals_table: GlobalsTable,
    executed_code: ExecutedCode,
    roots: Sequence[tuple[Any, str]],
    used_tensor_ids: Collection[int],
    dynamic_slot_ids: Container[Hashable],
) -> GuardBuilder:
    """Return the guards on everything that can be reached from `roots`.

    `used_tensor_ids` holds the ids of the tensors that calls have computed with.
    """
    name_usage = executed_code.analyze_user_code()
    while True:  # A stored `attrgetter` or `getattr` reads more of the objects visited before it.
        known_names = (len(name_usage.attributes), name_usage.uses_reflection)
        builder = GuardBuilder(
            globals_table, executed_code, name_usage, used_tensor_ids, dynamic_slot_ids
        )
        builder.traverse_roots(roots)
        if known_names == (len(name_usage.attributes), name_usage.uses_reflection):
            return builder


class GuardBuilder(GuardBuilderBase):
    """One traversal of the reachable objects, with the tensors and generators among them."""

    def __init__(
        self,
        globals_table: GlobalsTable,
        executed_code: ExecutedCode,
        name_usage: NameUsage,
        used_tensor_ids: Collection[int],
        dynamic_slot_ids: Container[Hashable],
    ) -> None:
        super().__init__(
            globals_table, executed_code, name_usage, used_tensor_ids, dynamic_slot_ids
        )
        self._generators: list[tuple[Any, Any, str]] = []  # (generator, state, source name)
        self.tensors: list[tuple[Tensor, str]] = []
        self.visited_objects: dict[int, Any] = {}

    def traverse_roots(self, roots: Sequence[tuple[Any, str]]) -> None:
        self.queue.extendleft((obj, source_name, None) for obj, source_name in reversed(roots))
        self._visit_globals()
        self._visit_reads()
        visited = set()
        while self.queue and len(self.guards) <= MAX_GUARDS:
            obj, source_name, keys = self.queue.popleft()
            keys = keys if _supports_keyed_guards(obj) else None
            if (id(obj), keys) not in visited:
                visited.add((id(obj), keys))
                self.visited_objects[id(obj)] = obj
                try:
                    self._visit_object(obj, source_name, keys)
                except Exception as error:  # From an object that overrides attribute access.
                    self.mark_unsupported(
                        f"uses {source_name}, which cannot be inspected: {error!r}", source_name
                    )
            if len(self.guards) > MAX_GUARDS:
                self.mark_unsupported(
                    f"can reach more than {MAX_GUARDS} Python values", source_name
                )

    def find_unguarded_closure(self) -> CodeType | None:
        """Return executed code whose closure was neither visited nor created by the call."""
        codes = (code for code, _ in self.executed_code.codes.values())
        nested_ids = {id(constant) for code in codes for constant in code.co_consts}
        for code, namespace in self.executed_code.iterate_analyzed_code():
            is_known = id(code) in self.visited_code_ids or id(code) in nested_ids
            has_closure = any(name != "__class__" for name in code.co_freevars)
            if has_closure and not (is_known or is_library_module(get_module_name(namespace))):
                return code
        return None

    def find_advanced_generator(self) -> str | None:
        """Return the source name of a random generator that has advanced since the traversal."""
        for generator, state, source_name in self._generators:
            if base.get_generator_state(generator) != state:
                return source_name
        return None

    def _visit_globals(self) -> None:
        visited = set()
        for code, namespace in self.executed_code.iterate_analyzed_code():
            name_usage, module = analyze_bytecode(code), get_module_name(namespace)
            if "globals" in name_usage.globals:
                self.mark_unsupported("can read any global variable through globals()", "globals")
            if purity.may_read_clock(code):
                self.mark_unsupported("reads the clock", "now")
            for name in sorted(name_usage.globals):
                if (id(namespace), name) not in visited:
                    visited.add((id(namespace), name))
                    self._visit_global(namespace, name, is_library_module(module))
            for name in sorted(name_usage.imports):
                paths = _resolve_import(name, namespace.get("__package__") or "")
                if not paths:  # The import failed or did not run, and may succeed later.
                    self.definitions.add_entries(sys.modules, [name], "sys.modules")
                for path in paths:
                    modules = self.globals_table.bind_object(sys.modules)
                    source = f"{modules}[{self.globals_table.emit_literal(path)}]"
                    self.guard_value(source, sys.modules[path], name)

    def _visit_global(self, namespace: dict[str, Any], name: str, is_rarely_written: bool) -> None:
        namespace_source = self.globals_table.bind_object(namespace)
        key = self.globals_table.emit_literal(name)
        addresses = get_version_addresses(namespace) if is_rarely_written else ()
        if name in namespace:
            keys, value = self.name_usage.get_accessed_keys(name), namespace[name]
            if self.register_slot(Slot(namespace, name), value, name):
                self.guard_value(
                    f"{namespace_source}[{key}]", value, name, keys, addresses=addresses
                )
            return
        self.add_guard(f"{key} not in {namespace_source}", name, addresses=addresses)
        self.definitions.add_entries(vars(builtins), [name], "builtins")
        value = vars(builtins).get(name)
        if name not in REFLECTIVE_BUILTINS or not isinstance(value, BuiltinMethodType):
            self.enqueue_objects(name, value)

    def _visit_reads(self) -> None:
        for function, args, source_name in self.executed_code.reads.values():
            arguments = (
                self.globals_table.bind_value(x)
                if is_constant(x)
                else self.globals_table.bind_object(x)
                for x in args
            )
            source = f"{self.globals_table.bind_value(function)}({', '.join(arguments)})"
            self.guard_value(source, function(*args), source_name)

    def _visit_object(self, obj: Any, source_name: str, keys: AccessedKeys) -> None:
        cls = type(obj)
        if cls in weakref.ProxyTypes:  # First, since it forwards `isinstance` to its referent.
            visit_proxy(self, obj, source_name)
        elif str(cls.__module__).startswith("anygrad.compiler"):
            self.enqueue_objects(source_name, getattr(obj, "__wrapped__", None))
        elif cls is SparseTensor:
            for component_name in obj.COMPONENT_NAMES:
                self.guard_value(
                    f"{self.globals_table.bind_object(obj)}.{component_name}",
                    getattr(obj, component_name),
                    source_name,
                )
        elif issubclass(cls, Tensor):
            self.tensors.append((obj, source_name))
            visit_attributes(self, obj, source_name)
        elif isinstance(obj, DType | Backend) or obj is ABSENT:
            pass
        elif is_constant(obj):
            visit_constant(self, obj, source_name)
        elif issubclass(cls, ModuleType):
            visit_module(self, obj, source_name)
        elif issubclass(cls, type):
            visit_class_object(self, obj, source_name)
        elif cls is FunctionType:
            visit_function(self, obj, source_name)
        elif isinstance(obj, io.IOBase):
            is_output = obj is sys.stdout or obj is sys.stderr
            if not (is_output or obj.closed or not obj.readable()):
                self.mark_unsupported(f"reads a file, {source_name}", source_name)
            guard_c_fields(self, obj, source_name)
        elif isinstance(obj, random.SystemRandom | Iterator):
            self.mark_unsupported(
                f"can draw from {source_name}, whose state cannot be guarded", source_name
            )
        elif base.is_random_generator(obj):
            self._visit_generator(obj, source_name)
        elif is_array_like(obj):
            visit_array(self, obj, source_name, keys)
            visit_array_attributes(self, obj, source_name)
        elif not visit_callable(self, obj, source_name):
            visit_references(self, obj, source_name, keys)
            visit_items(self, obj, source_name, keys)
            visit_attributes(self, obj, source_name)

    def _visit_generator(self, generator: Any, source_name: str) -> None:
        """Guard the state only if code accesses it, since a call that draws is never compiled."""
        self._generators.append((generator, base.get_generator_state(generator), source_name))
        names = self.name_usage.attributes | self.name_usage.methods | self.name_usage.globals
        if not names.isdisjoint(_RNG_STATE_ACCESSORS):
            self.guard_snapshot(base.get_generator_state, generator, source_name)


def _supports_keyed_guards(obj: Any) -> bool:
    return type(obj) in (dict, defaultdict, list, MappingProxyType) or (
        is_array_like(obj) and not isinstance(obj, Tensor)
    )


def _resolve_import(name: str, package: str) -> list[str]:
    """Return the loaded modules that an absolute or relative import of `name` may refer to."""
    components = package.split(".") if package else []
    prefixes = [components[:count] for count in range(len(components) + 1)]
    paths = (".".join(filter(None, [*prefix, name])) for prefix in prefixes)
    return [path for path in paths if path in sys.modules]
