"""Guards on the members of modules and classes, which detect monkey-patching."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import repeat
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from anygrad.compiler.tracing.guards.base import is_constant
from anygrad.compiler.tracing.guards.bytecode_analysis import NameUsage
from anygrad.compiler.tracing.guards.executed_code import ExecutedCode
from anygrad.compiler.tracing.guards.introspection import (
    ABSENT,
    get_cache_dict,
    get_cache_entries,
    get_member_function,
)
from anygrad.compiler.tracing.guards.purity import is_immutable_type
from anygrad.compiler.tracing.guards.trace_rules import (
    get_module_name,
    has_guarded_instance_state,
    is_anygrad_module,
    is_library_module,
)
from anygrad.compiler.tracing.guards.watchpoints import (
    Addresses,
    WatchedCondition,
    get_pointer_addresses,
    get_version_addresses,
    read_version,
)

_SPECIAL_METHODS = {
    "__getattr__", "__call__", "__enter__", "__exit__", "__get__", "__missing__", "__post_init__",
    *(name for cls in (np.ndarray, dict) for name in dir(cls) if name.startswith("__")
      and callable(getattr(cls, name)) and name != "__class__"),
}  # fmt: skip
_FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")
_MAX_CACHED_SCANS = 32


class DefinitionGuard(NamedTuple):
    """A guard with no source expression. Two traces can match even if theirs differ."""

    condition: WatchedCondition
    source_name: str


def find_changed_definition(guards: Iterable[DefinitionGuard]) -> str | None:
    return next((guard.source_name for guard in guards if not guard.condition.predicate()), None)


def is_patched_member(value: Any) -> bool:
    """Return whether a member of an anygrad module or class is a callable from user code."""
    value = get_member_function(value) or value
    while hasattr(value, "__wrapped__") and is_anygrad_module(
        str(getattr(value, "__module__", ""))
    ):
        value = value.__wrapped__
    if isinstance(value, FunctionType):
        return not is_library_module(get_module_name(value.__globals__)) or not is_library_module(
            str(value.__module__)
        )
    if isinstance(value, type | BuiltinFunctionType):
        return not is_library_module(value.__module__ or "builtins")
    module = type(value).__module__
    if is_anygrad_module(module):
        return callable(value) and (
            has_guarded_instance_state(module) or module == "anygrad.compiler.api"
        )
    return callable(value) and module != "typing"


@dataclass
class _LibraryScan:
    """The state of a builder after it has scanned the anygrad modules and classes that ran.

    The scan dominates the cost of building guards, so builders with equal inputs share it.
    """

    codes: list[CodeType]  # Keeps the ids in the cache key valid.
    versions: list[tuple[Mapping[str, Any], int | None]] = field(default_factory=list)
    mros: list[tuple[type, tuple[type, ...]]] = field(default_factory=list)
    # Members with state that no namespace version covers. Every builder visits them itself.
    deferred_members: list[tuple[Any, str, str]] = field(default_factory=list)
    guards: list[DefinitionGuard] = field(default_factory=list)
    visited_ids: set[int] = field(default_factory=set)
    used_members: dict[int, set[str]] = field(default_factory=dict)
    watched_names: dict[int, frozenset[str]] = field(default_factory=dict)

    def is_valid(self) -> bool:
        """Return whether every scanned namespace and class hierarchy is unchanged."""
        return all(cls.__mro__ is mro for cls, mro in self.mros) and all(
            version is not None and read_version(namespace) == version
            for namespace, version in self.versions
        )


_scan_cache: dict[Hashable, _LibraryScan] = {}


class DefinitionGuardBuilder:
    """Guards anygrad's own functions and classes, and the method resolution of every class.

    `enqueue((value, source_name, None))` is called for each member that needs guards of its own.
    """

    def __init__(
        self,
        executed_code: ExecutedCode,
        name_usage: NameUsage,
        enqueue: Callable[[tuple[Any, str, None]], None],
    ) -> None:
        self._executed_code, self._enqueue = executed_code, enqueue
        self.guards: list[DefinitionGuard] = []
        self._visited_ids: set[int] = set()
        self._used_members: dict[int, set[str]] = {}  # This and the next are keyed by class id.
        self._watched_names: dict[int, frozenset[str]] = {}
        self._active_scan: _LibraryScan | None = None
        self._user_attributes = name_usage.attributes | name_usage.methods
        self._getattr_names = name_usage.getattr_names
        self._uses_reflection = name_usage.uses_reflection
        self._user_names = self._user_attributes | name_usage.globals
        self._names = set(self._user_attributes)
        self._detailed_names = self._user_names | {"forward", "update"}
        namespaces = {id(namespace): namespace for _, namespace in executed_code.codes.values()}
        self._module_ids = {
            key
            for key, namespace in namespaces.items()
            if _is_patchable_module(get_module_name(namespace))
        }
        owners = {}
        for code, namespace in executed_code.codes.values():
            if id(namespace) in self._module_ids:
                self._names.update(code.co_names, [code.co_name])
                owner = namespace.get(code.co_qualname.partition(".")[0])
                owners[id(owner)] = owner
        scan = self._get_library_scan(
            [namespace for key, namespace in namespaces.items() if key in self._module_ids],
            [owner for owner in owners.values() if isinstance(owner, type)],
        )
        self.guards, self._visited_ids = list(scan.guards), set(scan.visited_ids)
        self._used_members, self._watched_names = dict(scan.used_members), dict(scan.watched_names)
        for member in scan.deferred_members:
            self._visit_member(*member)

    def _get_library_scan(
        self, namespaces: list[dict[str, Any]], classes: list[type]
    ) -> _LibraryScan:
        """Return a scan of the module `namespaces` and `classes`, from the cache if it is valid."""
        key = (
            frozenset(self._executed_code.codes),
            frozenset(self._module_ids),
            frozenset(self._user_attributes),
            frozenset(self._user_names),
            frozenset(self._getattr_names),
            self._uses_reflection,
        )
        if (scan := _scan_cache.get(key)) is not None and scan.is_valid():
            return scan
        scan = self._active_scan = _LibraryScan(
            codes=[code for code, _ in self._executed_code.codes.values()],
            guards=self.guards,
            visited_ids=self._visited_ids,
            used_members=self._used_members,
            watched_names=self._watched_names,
        )
        for namespace in namespaces:
            self.add_module(namespace)
        for cls in classes:
            self.add_class(cls)
        self._active_scan = None
        # A cached patch would keep the user's objects alive after it is removed.
        has_patch = any(
            is_patched_member(value.func if type(value) is partial else value)  # As `relu_` is.
            for value, _, _ in scan.deferred_members
        )
        # With reflection, user code can read an attribute that any library function gains later.
        if not (has_patch or self._uses_reflection):
            if len(_scan_cache) >= _MAX_CACHED_SCANS:
                _scan_cache.clear()
            _scan_cache[key] = scan
        return scan

    def add_module(self, namespace: dict[str, Any]) -> None:
        module = get_module_name(namespace)
        if not (_is_patchable_module(module) and self._is_first_visit(namespace)):
            return
        if (scan := self._active_scan) is not None:
            scan.versions.append((namespace, read_version(namespace)))
        names = [
            name
            for name in sorted(namespace.keys() & self._names)
            # Any other global is a variable of the library, such as a counter.
            if name in self._user_attributes
            or callable(namespace[name])
            or isinstance(namespace[name], ModuleType)
        ]
        if self._uses_reflection:
            names += [name for name, x in list(namespace.items()) if self._executed_code.has_run(x)]
        self.add_entries(namespace, {*names, *self._getattr_names}, module)
        self._visit_members(namespace, names, module)

    def add_class(self, cls: type) -> None:
        """Guard the members of the anygrad bases of `cls`, and that no base gains an override."""
        if is_immutable_type(cls) or not self._is_first_visit(cls):
            return
        if (scan := self._active_scan) is not None:
            scan.mros.append((cls, cls.__mro__))
        bases = [base for base in cls.__mro__ if not is_immutable_type(base)]
        used_names = set().union(*map(self._get_used_members, bases))
        watched_names = used_names | self._user_attributes | _SPECIAL_METHODS
        if not is_library_module(cls.__module__):
            self._add_field(cls, "__mro__", f"the base classes of {cls.__qualname__}")
        for base in bases:
            namespace, source_name = vars(base), f"{base.__module__}.{base.__qualname__}"
            old_names = self._watched_names.get(id(base), frozenset())
            new_names = watched_names - old_names
            self._watched_names[id(base)] = old_names | new_names
            if _is_patchable_module(base.__module__):
                self.add_entries(namespace, new_names, source_name)
                self._visit_members(
                    namespace, sorted(new_names & used_names & namespace.keys()), source_name
                )
            elif not is_library_module(base.__module__):  # `GuardBuilder` guards existing members.
                self.add_entries(namespace, new_names - namespace.keys(), source_name)

    def _get_used_members(self, cls: type) -> set[str]:
        """Return the names of the members of `cls` that code references, or that have run."""
        if id(cls) not in self._used_members:
            if (scan := self._active_scan) is not None:
                scan.versions.append((vars(cls), read_version(vars(cls))))
            self._used_members[id(cls)] = {
                name
                for name, member in list(vars(cls).items())
                if name in self._names or self._executed_code.has_run(member)
            }
        return self._used_members[id(cls)]

    def add_entries(self, namespace: Mapping[Any, Any], keys: Collection[Any], owner: str) -> None:
        """Guard that each of `keys` keeps its value in `namespace`, or stays absent."""
        if keys:
            keys = tuple(keys)
            values = tuple(map(namespace.get, keys, repeat(ABSENT)))
            predicate = partial(_has_entries, namespace, keys, values)
            self._add_guard(predicate, get_version_addresses(namespace), f"a member of {owner}")

    def add_keys(self, namespace: Mapping[str, Any], owner: str) -> None:
        """Guard that `namespace` neither gains nor loses a key."""
        keys, source_name = frozenset(namespace), f"the members of {owner}"
        self._add_guard(
            lambda: namespace.keys() == keys, get_version_addresses(namespace), source_name
        )

    def add_cache(self, wrapper: Any, source_name: str) -> None:
        """Guard that a `functools.lru_cache` wrapper keeps the results that it has now."""
        entries = get_cache_entries(wrapper)
        keys, values = tuple(entries), tuple(entries.values())
        self._add_guard(
            lambda: _has_entries(get_cache_entries(wrapper), keys, values),
            get_version_addresses(get_cache_dict(wrapper)),
            f"the cache of {source_name}",
        )

    def _add_field(self, obj: object, attribute: str, source_name: str) -> None:
        expected = getattr(obj, attribute)
        addresses = get_pointer_addresses(obj, attribute)
        self._add_guard(lambda: getattr(obj, attribute) is expected, addresses, source_name)

    def _add_guard(
        self, predicate: Callable[[], bool], addresses: Addresses, source_name: str
    ) -> None:
        self.guards.append(DefinitionGuard(WatchedCondition(predicate, addresses), source_name))

    def _visit_members(self, namespace: Mapping[str, Any], names: list[str], owner: str) -> None:
        for name in names:
            value = namespace[name]
            is_original = type(value) is FunctionType and id(value.__globals__) in self._module_ids
            if is_original and name not in self._detailed_names and not vars(value):
                continue  # Most members are functions that only anygrad calls.
            source_name = f"{owner}.{name}"
            if isinstance(value, ModuleType):
                self.add_module(vars(value))
            elif self._active_scan is None or _is_library_class(value):
                self._visit_member(value, name, source_name)
            elif self._may_need_guards(value, name):
                self._active_scan.deferred_members.append((value, name, source_name))

    def _may_need_guards(self, value: Any, name: str) -> bool:
        """Return whether `_visit_member` has work to do for `value`, now or in a later trace."""
        function = get_member_function(value)
        has_attributes = function is not None and bool(vars(function))
        return name in self._detailed_names or has_attributes or is_patched_member(value)

    def _visit_member(self, value: Any, name: str, source_name: str) -> None:
        if is_patched_member(value):
            self._enqueue((value, source_name, None))
        elif isinstance(value, type):
            if name in self._user_names:
                self.add_class(value)
        elif (function := get_member_function(value)) is not None:
            if name in self._detailed_names:
                self.add_function(function, source_name)
            if not self._user_attributes.isdisjoint(vars(function)):
                self._enqueue((function, source_name, None))
        elif name in self._user_attributes and not (is_constant(value) or callable(value)):
            self._enqueue((value, source_name, None))

    def add_function(self, function: FunctionType, source_name: str) -> None:
        """Guard the code and the defaults of a function that has run."""
        if function.__code__ in self._executed_code and self._is_first_visit(function):
            for attribute in _FUNCTION_FIELDS:
                if getattr(function, attribute) is not None:
                    self._add_field(function, attribute, f"{source_name}.{attribute}")

    def _is_first_visit(self, obj: object) -> bool:
        is_new = id(obj) not in self._visited_ids
        self._visited_ids.add(id(obj))
        return is_new


def _is_library_class(value: Any) -> bool:
    return isinstance(value, type) and not is_patched_member(value)


@lru_cache(maxsize=1024)
def _is_patchable_module(module: str) -> bool:
    """Return whether to guard `module`.

    The compiler and the backends are excluded: they run different code during tracing.
    """
    is_anygrad = module.partition(".")[0] == "anygrad"
    return is_anygrad and not module.startswith(("anygrad.compiler", "anygrad.backend"))


def _has_entries(
    namespace: Mapping[Any, Any], keys: tuple[Any, ...], values: tuple[Any, ...]
) -> bool:
    return all(map(operator.is_, map(namespace.get, keys, repeat(ABSENT)), values))
