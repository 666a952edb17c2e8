"""Guards on the attributes of instances, classes and modules."""

from __future__ import annotations

import inspect
import random
import threading
from collections.abc import Collection, Mapping
from enum import Enum, EnumType
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from anygrad.compiler.tracing.guards import purity
from anygrad.compiler.tracing.guards.base import has_mutable_members, is_constant
from anygrad.compiler.tracing.guards.bytecode_analysis import APPEND_ONLY, AccessedKeys, NameUsage
from anygrad.compiler.tracing.guards.introspection import (
    ABSENT,
    get_c_fields,
    get_instance_dict,
    get_member_function,
    get_slot_values,
)
from anygrad.compiler.tracing.guards.slots import Slot
from anygrad.compiler.tracing.guards.trace_rules import (
    get_module_name,
    has_guarded_instance_state,
    holds_device_handles,
    is_anygrad_module,
    is_library_module,
    is_pure_module,
)
from anygrad.compiler.tracing.guards.visitors.base import GuardBuilderBase, get_last_name
from anygrad.compiler.tracing.guards.watchpoints import get_pointer_addresses, get_version_addresses
from anygrad.core.symbolic_scalars import TrackedDict
from anygrad.core.tensor import Tensor

_ENUM_MEMBER_FIELDS = {"_name_", "_value_", "__objclass__", "_sort_order_", "_inverted_"}


def visit_constant(builder: GuardBuilderBase, value: Any, source_name: str) -> None:
    """Guard the mutable members of a named tuple, an enum member or another subclass."""
    if isinstance(value, tuple):
        builder.enqueue_objects(source_name, *filter(has_mutable_members, value))
    if not purity.is_immutable_type(type(value)):
        _visit_class(builder, type(value), builder.name_usage, source_name)
        for name, attribute in get_instance_dict(value).items():
            if builder.name_usage.can_read(name, attribute):
                source = _get_attribute_source(builder, value, name)
                builder.guard_value(source, attribute, f"{source_name}.{name}")


def visit_module(builder: GuardBuilderBase, module: ModuleType, source_name: str) -> None:
    namespace, name_usage = vars(module), builder.name_usage
    if is_anygrad_module(get_module_name(namespace)):
        builder.definitions.add_module(namespace)
        return
    is_library = is_library_module(get_module_name(namespace))
    is_passed = (
        get_last_name(source_name) in name_usage.passed_names
    )  # As in `getattr(module, name)`.
    uses_reflection = name_usage.uses_reflection and (is_passed or not is_library)
    if uses_reflection and is_passed and is_library:
        callables = [name for name, value in list(namespace.items()) if callable(value)]
        builder.definitions.add_entries(namespace, callables, source_name)
    addresses = get_version_addresses(namespace) if is_library else ()
    for name, value in list(namespace.items()):
        is_reflected = uses_reflection and (
            _is_reflected_member(name, value, is_passed and not is_library)
            or builder.executed_code.has_run(value)
        )
        if is_reflected or name_usage.can_read(name, value):
            source = builder.globals_table.emit_attribute(
                builder.globals_table.bind_object(module), name
            )
            keys = name_usage.get_accessed_keys(name)
            builder.guard_value(source, value, f"{source_name}.{name}", keys, addresses=addresses)
    if uses_reflection or "AttributeError" in name_usage.globals or "__getattr__" in namespace:
        builder.guard_length(namespace, source_name)
    if not is_library and builder.executed_code.has_run(fallback := namespace.get("__getattr__")):
        builder.enqueue_objects(source_name, fallback)
    _visit_class(builder, type(module), name_usage, source_name)
    _guard_absent_attributes(builder, module, source_name)


def visit_class_object(builder: GuardBuilderBase, cls: type, source_name: str) -> None:
    _visit_class(builder, cls, builder.name_usage, source_name)
    _visit_class(builder, type(cls), builder.name_usage, source_name)
    _guard_absent_attributes(builder, cls, source_name)
    if not purity.is_immutable_type(cls):
        guard_c_fields(builder, cls, source_name)
    if isinstance(cls, EnumType):  # Lookup and iteration reach a member without its name.
        members: Mapping[str, Any] = cls.__members__
        builder.enqueue_objects(source_name, *filter(_has_mutable_state, members.values()))
    is_called = get_last_name(source_name) in builder.name_usage.called_names
    # The profile hook checks how each `random.Random` is seeded.
    if is_called and cls is not random.Random and any(purity.iterate_opaque_bases(cls)):
        builder.mark_unsupported(
            f"calls {source_name}, whose inputs cannot be guarded", source_name
        )


def _has_mutable_state(member: Enum) -> bool:
    attributes = vars(member).keys() - _ENUM_MEMBER_FIELDS
    return bool(attributes) or not is_constant(member._value_)


def _visit_class(
    builder: GuardBuilderBase, cls: type, name_usage: NameUsage, source_name: str
) -> None:
    if (id(cls), id(name_usage)) in builder.visited_classes:
        return
    builder.visited_classes.add((id(cls), id(name_usage)))
    builder.definitions.add_class(cls)
    for base in cls.__mro__:
        module = str(base.__module__)
        if purity.is_immutable_type(base) or is_anygrad_module(module) or is_pure_module(module):
            continue
        if name_usage.uses_reflection and not is_library_module(module):
            builder.definitions.add_keys(vars(base), base.__qualname__)
        for name in list(vars(base)):
            if _is_member_read(builder, base, name, name_usage):
                _guard_member(
                    builder, base, name, f"{source_name}.{name}", name_usage.get_accessed_keys(name)
                )


def _is_member_read(
    builder: GuardBuilderBase, base: type, name: str, name_usage: NameUsage
) -> bool:
    member = vars(base)[name]
    if isinstance(member, MemberDescriptorType | GetSetDescriptorType):
        return False
    if get_member_function(member) is not None:
        return builder.executed_code.has_run(member)
    if name.startswith("__") and (callable(member) or hasattr(type(member), "__get__")):
        return name != "__new__"  # A special method that is no function, such as a cached one.
    is_named = name in name_usage.attributes or name in name_usage.methods
    is_user_class = not is_library_module(str(base.__module__))
    return is_named or (
        name_usage.uses_reflection and _is_reflected_member(name, member, is_user_class)
    )


def _guard_member(
    builder: GuardBuilderBase, base: type, name: str, source_name: str, keys: AccessedKeys
) -> None:
    member = vars(base)[name]
    owner = builder.globals_table.bind_object(base)
    source = f"{owner}.__dict__[{builder.globals_table.emit_literal(name)}]"
    builder.guard_value(
        source, member, source_name, keys, addresses=get_version_addresses(vars(base))
    )
    if name.startswith("__"):
        builder.enqueue_callback(source_name, member)


def visit_attributes(builder: GuardBuilderBase, obj: Any, source_name: str) -> None:
    cls, instance_dict = type(obj), get_instance_dict(obj)
    attributes = dict(instance_dict)
    modules = [str(base.__module__) for base in cls.__mro__[:-1] or [cls]]
    has_guarded_state = any(map(has_guarded_instance_state, modules))
    is_library_object = has_guarded_state or any(map(is_pure_module, modules))
    if cls is FunctionType:  # Such as the wrapper of `singledispatch`, which holds its registry.
        is_library_object = is_pure_module(get_module_name(obj.__globals__))
    name_usage = builder.combined_name_usage if is_library_object else builder.name_usage
    _visit_class(builder, cls, name_usage, source_name)
    if isinstance(obj, Tensor):
        builder.guard_length(vars(obj), source_name)
    elif not isinstance(obj, TrackedDict):
        _guard_class(builder, obj, source_name)
        guard_c_fields(builder, obj, source_name)
        if isinstance(obj, threading.local):
            builder.add_guard(
                f"len({_get_dict_source(builder, obj)}) == {len(attributes)}", source_name
            )
        elif cls.__dictoffset__ and cls is not FunctionType:
            # A new attribute may shadow a class attribute.
            builder.guard_length(instance_dict, source_name)
            _guard_class_defaults(builder, obj, source_name)
        attributes |= get_slot_values(obj)
    _guard_absent_attributes(builder, obj, source_name)
    enumerates_members = has_guarded_state and builder.library_name_usage.uses_reflection
    # Its `==` and `repr` are in C, and read every attribute.
    is_fully_read = cls is SimpleNamespace and (
        get_last_name(source_name) in name_usage.compared_names
        or not any(name_usage.can_read(*item) for item in attributes.items())
    )
    for name, value in attributes.items():
        if (
            name_usage.can_read(name, value)
            or name_usage.uses_reflection
            or is_fully_read
            or name == "__wrapped__"
            or (enumerates_members and _contains_model_state(value, builder.used_tensor_ids))
        ):
            source, path = _get_attribute_source(builder, obj, name), f"{source_name}.{name}"
            if value is ABSENT:
                _guard_absent_attribute(builder, obj, name, source_name)
            elif holds_device_handles(modules[0]) and any(purity.iterate_opaque_bases(type(value))):
                builder.add_guard(f"{source} is {builder.globals_table.bind_object(value)}", path)
            elif name in instance_dict and not builder.register_slot(
                Slot(instance_dict, name), value, path
            ):
                dict_name = builder.globals_table.bind_object(instance_dict)
                builder.add_guard(f"{_get_dict_source(builder, obj)} is {dict_name}", path)
            else:
                keys = None if is_fully_read else name_usage.get_accessed_keys(name)
                if keys == APPEND_ONLY and enumerates_members and _contains_model_state(value, ()):
                    keys = None
                builder.guard_value(source, value, path, keys)


def visit_array_attributes(builder: GuardBuilderBase, obj: Any, source_name: str) -> None:
    if isinstance(obj, np.ndarray):
        if "base" in builder.name_usage.attributes:
            builder.enqueue_objects(f"{source_name}.base", obj.base)
        if "flags" in builder.name_usage.attributes:
            builder.guard_value(
                f"{builder.globals_table.bind_object(obj)}.flags.num", obj.flags.num, source_name
            )
    if not is_library_module(type(obj).__module__):
        visit_attributes(builder, obj, source_name)
        return
    for name, value in get_instance_dict(obj).items():  # Such as the `attrs` of a data frame.
        if name.lstrip("_") in builder.name_usage.attributes:
            builder.guard_value(
                _get_attribute_source(builder, obj, name), value, f"{source_name}.{name}"
            )


def _guard_class_defaults(builder: GuardBuilderBase, obj: Any, source_name: str) -> None:
    """Guard that `obj` overrides no class attribute, even as it loses another attribute."""
    attributes, globals_table = get_instance_dict(obj), builder.globals_table
    for base in type(obj).__mro__:
        if not is_library_module(str(base.__module__)):
            for name in sorted(
                vars(base).keys() & builder.name_usage.attributes - attributes.keys()
            ):
                if not hasattr(type(vars(base)[name]), "__get__"):
                    key = globals_table.emit_literal(name)
                    expression = f"{key} not in {globals_table.bind_object(attributes)}"
                    builder.add_guard(expression, f"{source_name}.{name}")


def _guard_class(builder: GuardBuilderBase, obj: Any, source_name: str) -> None:
    """Guard against an assignment to `obj.__class__`."""
    if not purity.is_immutable_type(type(obj)):
        bind = builder.globals_table.bind_object
        expression = f"type({bind(obj)}) is {bind(type(obj))}"
        addresses = (
            () if builder.globals_table.is_weak(obj) else get_pointer_addresses(obj, "__class__")
        )
        builder.add_guard(expression, f"the class of {source_name}", addresses=addresses)


def guard_c_fields(builder: GuardBuilderBase, obj: Any, source_name: str) -> None:
    names = builder.name_usage.attributes
    if isinstance(obj, BaseException):
        names = names | {"args"}  # `str` and `repr` read it in C.
    for name, value in get_c_fields(obj, names).items():
        # A field that gives a new object on each read is derived from other state.
        if value is not ABSENT and (is_constant(value) or value is getattr(obj, name)):
            source = builder.globals_table.emit_attribute(
                builder.globals_table.bind_object(obj), name
            )
            builder.guard_value(
                source, value, f"{source_name}.{name}", builder.name_usage.get_accessed_keys(name)
            )


def _get_dict_source(builder: GuardBuilderBase, obj: Any) -> str:
    if isinstance(obj, threading.local):  # It has one dict for each thread.
        return f"vars({builder.globals_table.bind_object(obj)})"
    if isinstance(type(obj).__getattribute__, FunctionType):  # A guard must not run it.
        get_attribute = builder.globals_table.bind_object(object.__getattribute__)
        return f"{get_attribute}({builder.globals_table.bind_object(obj)}, '__dict__')"
    return f"{builder.globals_table.bind_object(obj)}.__dict__"  # The dict itself can be replaced.


def _get_attribute_source(builder: GuardBuilderBase, obj: Any, name: str) -> str:
    owner = builder.globals_table.bind_object(obj)
    member = inspect.getattr_static(type(obj), name, None)
    if name in get_instance_dict(obj):
        # Bypass a property or `__getattribute__`, which a guard must not run.
        is_intercepted = isinstance(type(obj).__getattribute__, FunctionType)
        if is_intercepted or hasattr(member, "__set__") or hasattr(type(obj), "__getattr__"):
            return f"{_get_dict_source(builder, obj)}[{builder.globals_table.emit_literal(name)}]"
    return builder.globals_table.emit_attribute(owner, name)


def _guard_absent_attributes(builder: GuardBuilderBase, obj: Any, source_name: str) -> None:
    """Guard that the names in calls like `getattr(config, "name", default)` stay absent."""
    if hasattr(type(obj), "__getattr__") or "__getattr__" in get_instance_dict(obj):
        return
    if purity.is_immutable_type(type(obj)) and not type(obj).__dictoffset__:
        return
    for name in sorted(builder.name_usage.getattr_names):
        if inspect.getattr_static(obj, name, ABSENT) is ABSENT and not hasattr(obj, name):
            _guard_absent_attribute(builder, obj, name, source_name)


def _guard_absent_attribute(
    builder: GuardBuilderBase, obj: Any, name: str, source_name: str
) -> None:
    owner = builder.globals_table.bind_object(obj)
    expression = f"not hasattr({owner}, {builder.globals_table.emit_literal(name)})"
    builder.add_guard(expression, f"{source_name}.{name}")


def _contains_model_state(value: Any, used_tensor_ids: Collection[int], depth: int = 4) -> bool:
    """Return whether `value` is or contains a layer, a parameter, or a tensor that a call used."""
    if isinstance(value, Tensor):
        return type(value) is not Tensor or id(value) in used_tensor_ids
    if isinstance(value, list | tuple | dict):
        items = dict.values(value) if isinstance(value, dict) else value
        return depth > 0 and any(
            _contains_model_state(item, used_tensor_ids, depth - 1) for item in items
        )
    return callable(value)


def _is_reflected_member(name: str, value: Any, is_user_namespace: bool) -> bool:
    """Return whether to guard a class or module member that `getattr` could read.

    Outside a user's namespace, only public data is guarded.
    """
    if name.startswith("__") or isinstance(value, ModuleType):
        return False
    return is_user_namespace or not (name.startswith("_") or callable(value))
