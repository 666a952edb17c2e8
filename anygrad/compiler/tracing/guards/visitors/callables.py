"""Guards on functions, and on the C objects that wrap a function or refer to another object."""

from __future__ import annotations

import gc
import operator
import sys
import weakref
from collections import defaultdict
from contextvars import ContextVar
from functools import partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, cast

import numpy as np

from anygrad.compiler.tracing.guards import base, purity
from anygrad.compiler.tracing.guards.base import is_constant
from anygrad.compiler.tracing.guards.bytecode_analysis import AccessedKeys
from anygrad.compiler.tracing.guards.introspection import (
    ABSENT,
    DICT_VIEW_TYPES,
    LRU_CACHE_TYPE,
    get_cache_entries,
    get_closure_cells,
    get_instance_dict,
)
from anygrad.compiler.tracing.guards.slots import Slot
from anygrad.compiler.tracing.guards.trace_rules import (
    get_module_name,
    is_anygrad_module,
    is_library_module,
    is_pure_module,
)
from anygrad.compiler.tracing.guards.visitors.base import GuardBuilderBase, get_last_name
from anygrad.compiler.tracing.guards.visitors.objects import visit_attributes
from anygrad.compiler.tracing.guards.watchpoints import get_pointer_addresses
from anygrad.core.symbolic_scalars import TrackedDict
from anygrad.core.tensor import Tensor

REFLECTIVE_BUILTINS = ("getattr", "hasattr", "vars", "dir", "__getattribute__")
_GETTER_TYPES = (operator.attrgetter, operator.itemgetter, operator.methodcaller)


def visit_function(builder: GuardBuilderBase, function: FunctionType, source_name: str) -> None:
    visit_attributes(builder, function, source_name)
    if "__annotations__" in builder.name_usage.attributes and not is_library_module(
        get_module_name(function.__globals__)
    ):
        source = f"{builder.globals_table.bind_object(function)}.__annotations__"
        builder.guard_value(source, function.__annotations__, f"{source_name}.__annotations__")
    code, cells = function.__code__, get_closure_cells(function)
    if code not in builder.executed_code:
        return
    builder.visited_code_ids.add(id(code))
    builder.definitions.add_function(function, source_name)
    if id(code) in builder.executed_code.analyzed_ids:
        builder.enqueue_objects(
            f"a default of {source_name}", function.__defaults__, function.__kwdefaults__
        )
        for variable, cell in cells.items():
            keys = builder.name_usage.get_accessed_keys(variable)
            if builder.register_slot(Slot(cell), cell.cell_contents, variable):
                _guard_pointer_field(builder, cell, "cell_contents", variable, keys)
    else:  # A library's wrapper, whose cells are set once.
        for variable, cell in cells.items():
            builder.enqueue_objects(variable, cell.cell_contents)


def _guard_pointer_field(
    builder: GuardBuilderBase, owner: Any, field: str, source_name: str, keys: AccessedKeys = None
) -> None:
    value = getattr(owner, field)
    # A guard does not keep an equal constant alive, so its address could be reused.
    addresses = () if is_constant(value) else get_pointer_addresses(owner, field)
    source = f"{builder.globals_table.bind_object(owner)}.{field}"
    builder.guard_value(source, value, source_name, keys, addresses=addresses)


def visit_callable(builder: GuardBuilderBase, obj: Any, source_name: str) -> bool:
    """Visit `obj` if it is a method or a C function, and return whether it is."""
    if isinstance(obj, BuiltinMethodType | MethodWrapperType):
        if get_last_name(source_name) in builder.name_usage.passed_names:
            builder.enqueue_callback(source_name, obj)
        builder.name_usage.uses_reflection |= obj.__name__ in REFLECTIVE_BUILTINS
        if not isinstance(obj.__self__, ModuleType):
            builder.enqueue_objects(source_name, obj.__self__)
    elif isinstance(obj, MethodType):
        builder.enqueue_objects(source_name, obj.__self__)
        if not base.is_random_generator(obj.__self__):
            builder.enqueue_callback(source_name, obj.__func__)
    elif isinstance(obj, _GETTER_TYPES):
        constructor, args = cast(tuple[Any, Any], obj.__reduce__())
        args = (*getattr(constructor, "args", ()), *args)
        builder.enqueue_objects(source_name, constructor, args)
        if not isinstance(obj, operator.itemgetter):
            paths = args if isinstance(obj, operator.attrgetter) else args[:1]
            _add_attribute_names(builder, [name for path in paths for name in path.split(".")])
    else:  # A Cython function has no profile event, so only those of NumPy are accepted.
        is_routine = "cython_function" in type(obj).__name__ or isinstance(obj, np.ufunc)
        return is_routine and is_pure_module(str(getattr(obj, "__module__", "numpy")))
    return True


def _add_attribute_names(builder: GuardBuilderBase, names: list[str]) -> None:
    """Register attributes that C code reads by a stored name."""
    for name_set in (
        builder.name_usage.attributes,
        builder.name_usage.passed_names,
        builder.name_usage.fully_used_names,
    ):
        name_set.update(names)


def visit_references(
    builder: GuardBuilderBase, obj: Any, source_name: str, keys: AccessedKeys
) -> None:
    """Visit what a C object refers to, other than through items and attributes."""
    name = builder.globals_table.bind_object(obj)
    if isinstance(obj, partial) and obj.func is getattr and len(obj.args) > 1:
        _add_attribute_names(builder, [obj.args[1]])
        builder.enqueue_objects(source_name, obj.args)
    elif isinstance(obj, partial):
        builder.enqueue_callback(source_name, obj.func)
        for argument in (*obj.args, obj.keywords):
            builder.enqueue_callback(source_name, argument)
    elif isinstance(obj, property):
        for accessor in (obj.fget, obj.fset, obj.fdel):
            builder.enqueue_callback(source_name, accessor)
    elif isinstance(obj, staticmethod | classmethod):
        builder.enqueue_callback(source_name, obj.__func__)
    elif isinstance(obj, defaultdict):
        builder.guard_value(f"{name}.default_factory", obj.default_factory, source_name)
    elif type(obj) is LRU_CACHE_TYPE:
        _visit_cache(builder, obj, source_name)
    elif isinstance(obj, (*DICT_VIEW_TYPES, MappingProxyType)):
        builder.queue += [(mapping, source_name, keys) for mapping in gc.get_referents(obj)]
    elif isinstance(obj, weakref.ref):
        dereference = weakref.ref.__call__  # Bypass that of a subclass, such as `WeakMethod`.
        source = f"{builder.globals_table.bind_object(dereference)}({name})"
        _guard_weak_reference(builder, source, dereference(obj), source_name)
    elif isinstance(obj, ContextVar):
        absent = builder.globals_table.bind_object(ABSENT)
        builder.guard_value(f"{name}.get({absent})", obj.get(ABSENT), source_name)
        builder.enqueue_objects(source_name, *gc.get_referents(obj))  # Its default.
    elif purity.has_untraceable_access(type(obj), builder.name_usage):
        type_name = f"{type(obj).__module__}.{type(obj).__qualname__}"
        builder.mark_unsupported(
            f"uses {source_name}, a {type_name} whose state cannot be guarded", source_name
        )


def _visit_cache(builder: GuardBuilderBase, wrapper: Any, source_name: str) -> None:
    """Guard the entries of an `lru_cache` and their contents, since a hit runs no code."""
    module = str(wrapper.__module__)
    if is_anygrad_module(module) or is_pure_module(module):
        members = get_instance_dict(sys.modules.get(module))
        if members.get(getattr(wrapper, "__name__", "")) is wrapper:
            return  # The library's own cache, not a user's cache of its function.
    builder.definitions.add_cache(wrapper, source_name)
    entries = get_cache_entries(wrapper)
    # Sorted, since cache hits reorder the entries.
    builder.enqueue_objects(f"{source_name}()", *sorted([*entries, *entries.values()], key=id))
    builder.enqueue_callback(source_name, wrapper.__wrapped__)


def visit_proxy(builder: GuardBuilderBase, proxy: Any, source_name: str) -> None:
    try:
        method = proxy.__getattribute__
    except ReferenceError:
        return
    if (referent := getattr(method, "__self__", None)) is None:
        builder.mark_unsupported(f"uses {source_name}, a weak proxy of a class", source_name)
    else:
        _guard_weak_reference(
            builder,
            f"{builder.globals_table.bind_object(weakref.ref(referent))}()",
            referent,
            source_name,
        )


def _guard_weak_reference(
    builder: GuardBuilderBase, source: str, referent: Any, source_name: str
) -> None:
    """Follow a weak reference, with guards that do not keep a plain instance alive."""
    if referent is not None:
        if not isinstance(referent, Tensor | type | FunctionType | TrackedDict):
            builder.globals_table.bind_weakly(referent)
        builder.add_guard(f"{source} is not None", source_name)
        builder.enqueue_objects(source_name, referent)
