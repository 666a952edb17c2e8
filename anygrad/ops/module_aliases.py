"""Module aliases for PyTorch import paths whose members are defined elsewhere in anygrad."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any


def register_module_alias(path: str, *members: Any, **attributes: object) -> ModuleType:
    """Register and return the module `anygrad.<path>`, with `members` and `attributes`.

    Each member is bound to the last component of its `__name__`.
    """
    module = sys.modules[f"anygrad.{path}"] = ModuleType(f"anygrad.{path}")
    vars(module).update({m.__name__.rpartition(".")[2]: m for m in members}, **attributes)
    return module
