"""The arguments of a call: tensors become graph inputs, and everything else is guarded."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from anygrad.backend import Array, resolve_backend
from anygrad.compiler.python_codegen import GlobalsTable
from anygrad.compiler.tracing.array_proxy import (
    ArrayProxy,
    convert_raw_array,
    convert_scipy_matrix,
    is_raw_array,
)
from anygrad.compiler.tracing.dataclass_utils import get_fields, is_dataclass_like
from anygrad.compiler.tracing.guards.base import (
    Guard,
    emit_equality_test,
    find_failed_guard,
    has_mutable_members,
    is_constant,
)
from anygrad.compiler.tracing.guards.slots import Slot
from anygrad.core.sparse import SparseTensor, is_scipy_sparse
from anygrad.core.tensor import Tensor


class TensorArgument(NamedTuple):
    tensor: Tensor
    variable: str
    source_name: str


class _ProxySubstitution(NamedTuple):
    """An item of the caller's list or dict that a proxy replaces during the call."""

    container: Any
    key: Any
    item: Any
    proxy: Any


class CallInputs:
    """Flattens a call's arguments. The guard on each tensor or container binds its variable."""

    def __init__(
        self, globals_table: GlobalsTable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._globals_table = globals_table
        self._call_arguments: dict[str, Any] = {"args": args, "kwargs": kwargs}
        self.slot_reads: list[Guard] = []  # They bind variables, so they precede `guards`.
        self._variable_count = 0
        self._substitutions: list[_ProxySubstitution] = []
        self._original_tensors: list[TensorArgument] = []  # Not converted from raw arrays.
        keywords = (
            f"tuple(kwargs) == {globals_table.emit_literal(tuple(kwargs))}"
            if kwargs
            else "not kwargs"
        )
        self.guards = [
            Guard(f"len(args) == {len(args)}", "the number of arguments"),
            Guard(keywords, "the keyword arguments"),
        ]
        self.tensors: list[TensorArgument] = []
        self.objects: list[tuple[Any, str]] = []  # Guarded by identity; roots for `GuardBuilder`.
        self.containers: dict[int, str] = {}
        self.mutable_sources: list[str] = []  # Each list, dict and instance dict of the arguments.
        self._args = [
            self._guard_value(x, f"args[{i}]", f"argument {i}") for i, x in enumerate(args)
        ]
        self._kwargs = {
            key: self._guard_value(
                x, f"kwargs[{globals_table.emit_literal(key)}]", f"argument {key}"
            )
            for key, x in kwargs.items()
        }

    def add_slot(self, slot: Slot, value: Any, source_name: str) -> None:
        """Treat `value`, which `slot` holds before the call, as one more argument."""
        variable = f"slot{len(self.slot_reads)}"
        self._call_arguments[variable] = value
        expression = f"({variable} := {slot.emit_read(self._globals_table)}) is {variable}"
        self.slot_reads.append(Guard(expression, source_name))
        self._guard_value(value, variable, source_name, allows_proxy=False)

    @contextmanager
    def substitute_proxies(self) -> Iterator[tuple[list[Any], dict[str, Any]]]:
        """Yield the call's `args` and `kwargs`, with raw arrays replaced by proxies."""
        for substitution in self._substitutions:
            substitution.container[substitution.key] = substitution.proxy
        try:
            yield self._args, self._kwargs
        finally:
            for container, _, item, proxy in self._substitutions:
                keys = list(container) if isinstance(container, dict) else range(len(container))
                for key in keys:
                    if container[key] is proxy:
                        container[key] = item

    def find_changed_argument(self) -> Guard | None:
        """Return the guard on an argument, or an item of one, that the call has replaced."""
        originals = {
            f"was_{argument.variable}": argument.tensor for argument in self._original_tensors
        }
        identity_guards = [
            Guard(f"{name} is was_{name}", source_name)
            for _, name, source_name in self._original_tensors
        ]
        return find_failed_guard(
            [*self.guards, *identity_guards],
            self._globals_table,
            **self._call_arguments,
            **originals,
        )

    def _guard_value(
        self, value: Any, source: str, source_name: str, allows_proxy: bool = True
    ) -> Any:
        """Guard `value`, and return it or the proxy that the function receives instead."""
        if type(value) is SparseTensor:
            self._add_sparse_tensor(value, source, source_name, self._original_tensors)
        elif isinstance(value, Tensor):
            self._add_tensor(value, source, source_name)
        elif is_constant(value):
            self.guards.append(
                Guard(emit_equality_test(self._globals_table, source, value), source_name)
            )
            if has_mutable_members(value):
                self.objects.append((value, source_name))
        elif id(value) in self.containers:
            self.guards.append(Guard(f"{source} is {self.containers[id(value)]}", source_name))
        elif allows_proxy and is_raw_array(value):
            return self._add_raw_array(
                value, self._bind_variable(value, source, source_name), source_name
            )
        elif allows_proxy and is_scipy_sparse(value):
            return self._add_scipy_matrix(
                value, self._bind_variable(value, source, source_name), source_name
            )
        elif isinstance(value, tuple):
            return self._guard_tuple(
                value, self._bind_variable(value, source, source_name), source_name, allows_proxy
            )
        elif type(value) is list:
            variable = self._bind_container(value, source, source_name)
            self.guards.append(Guard(f"len({variable}) == {len(value)}", source_name))
            self._guard_items(value, dict(enumerate(value)), variable, source_name)
        elif type(value) in (dict, OrderedDict) and all(map(is_constant, value)):
            variable, keys = (
                self._bind_container(value, source, source_name),
                self._globals_table.bind_value(tuple(value)),
            )
            self.guards.append(Guard(f"tuple({variable}) == {keys}", source_name))
            self._guard_items(value, value, variable, source_name)
        elif is_dataclass_like(value) and _is_per_call_data(value):
            self._guard_fields(value, self._bind_container(value, source, source_name), source_name)
        else:
            self.guards.append(
                Guard(f"{source} is {self._globals_table.bind_object(value)}", source_name)
            )
            self.objects.append((value, source_name))
        return value

    def _bind_variable(self, value: Any, source: str, source_name: str) -> str:
        variable, self._variable_count = f"a{self._variable_count}", self._variable_count + 1
        expression = (
            f"type({variable} := {source}) is {self._globals_table.bind_object(type(value))}"
        )
        self.guards.append(Guard(expression, f"the type of {source_name}"))
        self.objects.append((type(value), source_name))
        return variable

    def _bind_container(self, container: Any, source: str, source_name: str) -> str:
        self.containers[id(container)] = variable = self._bind_variable(
            container, source, source_name
        )
        return variable

    def _add_tensor(self, tensor: Tensor, source: str, source_name: str) -> None:
        is_new = all(argument.tensor is not tensor for argument in self._original_tensors)
        argument = TensorArgument(
            tensor, self._bind_variable(tensor, source, source_name), source_name
        )
        self.tensors.append(argument)
        self._original_tensors.append(argument)
        if is_new and vars(tensor):
            self._guard_fields(tensor, argument.variable, source_name)

    def _add_raw_array(self, array: Array, variable: str, source_name: str) -> ArrayProxy:
        backend, bind = resolve_backend(None), self._globals_table.bind_object
        if type(array) is np.ndarray:
            expression = f"{variable}.flags.writeable is {array.flags.writeable}"
            self.guards.append(Guard(expression, source_name))
        tensor = convert_raw_array(array, backend)
        source = f"{bind(convert_raw_array)}({variable}, {bind(backend)})"
        self.tensors.append(
            TensorArgument(tensor, self._bind_variable(tensor, source, source_name), source_name)
        )
        return ArrayProxy(array, tensor)

    def _add_sparse_tensor(
        self,
        sparse_tensor: SparseTensor,
        source: str,
        source_name: str,
        originals: list[TensorArgument],
    ) -> None:
        variable = self._bind_variable(sparse_tensor, source, source_name)
        self.containers.setdefault(id(sparse_tensor), variable)
        shape, capacity = sparse_tensor._shape, sparse_tensor._capacity
        expression = f"{variable}._shape == {shape} and {variable}._capacity == {capacity}"
        self.guards.append(
            Guard(expression, f"the shape or the number of non-zeros of {source_name}")
        )
        for name in sparse_tensor.COMPONENT_NAMES:
            component = getattr(sparse_tensor, name)
            argument = TensorArgument(
                component,
                self._bind_variable(component, f"{variable}.{name}", source_name),
                source_name,
            )
            self.tensors.append(argument)
            originals.append(argument)

    def _add_scipy_matrix(self, matrix: Any, variable: str, source_name: str) -> ArrayProxy:
        sparse_tensor = convert_scipy_matrix(matrix)
        self._add_sparse_tensor(
            sparse_tensor,
            f"{self._globals_table.bind_object(convert_scipy_matrix)}({variable})",
            source_name,
            [],
        )
        return ArrayProxy(matrix, sparse_tensor)

    def _guard_tuple(
        self, value: tuple[Any, ...], variable: str, source_name: str, allows_proxy: bool
    ) -> tuple[Any, ...]:
        self.guards.append(Guard(f"len({variable}) == {len(value)}", source_name))
        items = [
            self._guard_value(item, f"{variable}[{i}]", f"{source_name}[{i}]", allows_proxy)
            for i, item in enumerate(value)
        ]
        return value if all(map(operator.is_, items, value)) else tuple.__new__(type(value), items)

    def _guard_items(
        self, owner: Any, items: dict[Any, Any], variable: str, source_name: str
    ) -> None:
        self.mutable_sources.append(variable)
        for key, item in items.items():
            source = f"{variable}[{self._globals_table.emit_literal(key)}]"
            if (proxy := self._guard_value(item, source, f"{source_name}[{key!r}]")) is not item:
                self._substitutions.append(_ProxySubstitution(owner, key, item, proxy))

    def _guard_fields(self, owner: Any, variable: str, source_name: str) -> None:
        fields = get_fields(owner)
        if hasattr(owner, "__dict__"):
            self.mutable_sources.append(f"vars({variable})")
            self.guards.append(Guard(f"len(vars({variable})) == {len(fields)}", source_name))
        for name, value in fields.items():
            source = self._globals_table.emit_attribute(variable, name)
            self._guard_value(value, source, f"{source_name}.{name}", allows_proxy=False)


def _is_per_call_data(instance: Any) -> bool:
    """Return whether `instance` is likely created per call, unlike one that holds a model."""
    return not any(hasattr(value, "state_dict") for value in get_fields(instance).values())
