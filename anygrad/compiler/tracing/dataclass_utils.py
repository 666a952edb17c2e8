"""Dataclasses and namespaces, which `compile` flattens and rebuilds like tuples."""

from __future__ import annotations

import dataclasses
from types import SimpleNamespace
from typing import Any


def is_dataclass_like(value: Any) -> bool:
    is_data = dataclasses.is_dataclass(value) or type(value) is SimpleNamespace
    return is_data and not callable(value)


def get_fields(instance: Any) -> dict[str, Any]:
    if hasattr(instance, "__dict__"):
        return dict(vars(instance))
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def set_fields(instance: Any, fields: dict[str, Any]) -> Any:
    for name, value in fields.items():
        object.__setattr__(instance, name, value)  # It may be frozen.
    return instance


def create_instance(cls: Any, fields: dict[str, Any]) -> Any:
    return set_fields(cls.__new__(cls), fields)
