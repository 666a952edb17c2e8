"""Finds the names that a code object references, and which keys of each value it can read.

No bytecode is interpreted: a name is classified by the adjacent instructions, and any unrecognized
use counts as a use of the whole value.
"""

from __future__ import annotations

import dis
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import NamedTuple, TypeAlias

SIZE = object()
"""The accessed key that represents a value's length, shape or dtype."""
SIZE_ONLY = frozenset({SIZE})
APPEND = object()
"""The accessed key that represents a call of `append`, which reads nothing."""
APPEND_ONLY = frozenset({APPEND})


class AppendedItem(NamedTuple):
    """The accessed key of `x[key].append(...)`."""

    key: Hashable


AccessedKeys: TypeAlias = frozenset[Hashable] | None
"""The keys that are read from a value, or None if any key may be read."""

_REFLECTION_NAMES = {
    "getattr", "hasattr", "vars", "dir", "locals", "attrgetter", "methodcaller", "getattr_static",
    "__dict__", "__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__",
}  # fmt: skip
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NAMED_LOADS = (*_ATTRIBUTE_LOADS, "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_WHOLE_VALUE_OPS = ("COMPARE_OP", "FORMAT_", "CONVERT_VALUE")
_IGNORED_OPCODES = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP")


@dataclass
class NameUsage:
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    methods: set[str] = field(default_factory=set)  # Attributes that are called immediately.
    getattr_names: set[str] = field(default_factory=set)  # Literals for `getattr` or `hasattr`.
    called_names: set[str] = field(default_factory=set)
    passed_names: set[str] = field(default_factory=set)  # Used as values, possibly as callbacks.
    compared_names: set[str] = field(default_factory=set)  # Operands of `==`, `str` or f-strings.
    fully_used_names: set[str] = field(default_factory=set)
    accessed_keys: set[tuple[str, Hashable]] = field(default_factory=set)
    line_numbers: dict[str, int] = field(default_factory=dict)
    uses_reflection: bool = False  # It can read attributes that it does not name.
    compares_identity: bool = False

    def can_read(self, attribute: str, value: object) -> bool:
        """Return whether code can read `attribute`, whose value is `value`.

        A method call such as `optimizer.step()` is not a read of a counter named `step`.
        """
        return attribute in self.attributes or (attribute in self.methods and callable(value))

    def get_accessed_keys(self, name: str) -> AccessedKeys:
        if self.uses_reflection or name in self.fully_used_names:
            return None
        return frozenset(key for owner, key in self.accessed_keys if owner == name) or None


def merge_name_usage(usages: Iterable[NameUsage]) -> NameUsage:
    merged = NameUsage()
    merged_fields = vars(merged)
    for usage in usages:
        for name, value in vars(usage).items():
            if value:
                merged_fields[name] |= value
    return merged


@lru_cache(maxsize=4096)
def analyze_bytecode(code: CodeType) -> NameUsage:
    usage = NameUsage()
    instructions = [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.opname not in _IGNORED_OPCODES
    ]
    call_starts = {
        _get_source_start(instruction)
        for instruction in instructions
        if instruction.opname.startswith("CALL")
    }
    for index, instruction in enumerate(instructions):
        name, opname = instruction.argval, instruction.opname
        if opname in _NAMED_LOADS and instructions[index + 1].opname not in _ATTRIBUTE_LOADS:
            is_callee = (
                _is_method_load(instruction) or _get_source_start(instruction) in call_starts
            )
            (usage.called_names if is_callee else usage.passed_names).add(name)
            if instructions[index - 1].argval in ("str", "repr") or any(
                other.opname.startswith(_WHOLE_VALUE_OPS)
                for other in instructions[index + 1 : index + 3]
            ):
                usage.compared_names.add(name)
        if opname == "IS_OP":
            usage.compares_identity |= not _is_literal(instructions[index - 1])
        elif opname == "IMPORT_NAME":
            usage.imports |= {name, name.partition(".")[0]}
        elif opname == "MATCH_CLASS":
            usage.uses_reflection = True
        elif opname.endswith(("_GLOBAL", "_NAME")):
            usage.globals.add(name)
            _record_use(usage, instructions, index)
        elif opname.endswith(("_ATTR", "_METHOD")) or opname == "IMPORT_FROM":
            (usage.methods if _is_method_load(instruction) else usage.attributes).add(name)
            _record_use(usage, instructions, index)
        elif opname.endswith("_DEREF"):
            _record_use(usage, instructions, index)
    return usage


def _is_method_load(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_METHOD" or "NULL|self" in instruction.argrepr


def _get_source_start(instruction: dis.Instruction) -> object:
    """Return the line and column of an expression. A call starts where its callee does."""
    return instruction.positions and (
        instruction.positions.lineno,
        instruction.positions.col_offset,
    )


def _record_use(usage: NameUsage, instructions: Sequence[dis.Instruction], index: int) -> None:
    instruction = instructions[index]
    name, line = instruction.argval, instruction.positions and instruction.positions.lineno
    if line and (name not in usage.line_numbers or instruction.opname.startswith("STORE")):
        usage.line_numbers[name] = line
    if name in ("getattr", "hasattr") and (attribute := _get_getattr_name(instructions, index)):
        for name_set in (usage.getattr_names, usage.attributes, usage.fully_used_names):
            name_set.add(attribute)
    elif name in _REFLECTION_NAMES:
        usage.uses_reflection = True
    elif (
        instruction.opname.startswith("LOAD")
        and (key := _get_accessed_key(instructions, index)) is not None
    ):
        usage.accessed_keys.add((name, key))
    else:
        usage.fully_used_names.add(name)


def _get_accessed_key(instructions: Sequence[dis.Instruction], index: int) -> Hashable | None:
    """Return the key in `x["key"]` or `x.get("key")`, or `SIZE` for `len(x)` or `x.shape`."""
    first, *rest = instructions[index + 1 : index + 5]
    if _is_literal(first) and (rest[0].opname == "BINARY_SUBSCR" or rest[0].argrepr == "[]"):
        if not isinstance(first.argval, str | int):
            return None
        return AppendedItem(first.argval) if _is_append_call(rest[1]) else first.argval
    if _is_append_call(first):
        return APPEND
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD") and first.argval == "get":
        return _get_literal_argument(rest, preceding_count=0)
    if first.opname == "LOAD_ATTR" and first.argval in ("shape", "ndim", "dtype"):
        return SIZE
    while instructions[index].opname == "LOAD_ATTR":
        index -= 1
    callee = instructions[index - 1]
    is_len = (callee.opname, callee.argval, first.opname) == ("LOAD_GLOBAL", "len", "CALL")
    return SIZE if is_len and first.arg == 1 else None


def _is_append_call(instruction: dis.Instruction) -> bool:
    return _is_method_load(instruction) and instruction.argval == "append"


def _get_getattr_name(instructions: Sequence[dis.Instruction], index: int) -> str | None:
    """Return the name in `getattr(a.b, "name", 0)`, where `index` is that of `getattr`."""
    index += 2
    while index < len(instructions) and instructions[index].opname == "LOAD_ATTR":
        index += 1
    return _get_literal_argument(instructions[index : index + 3], preceding_count=1)


def _get_literal_argument(
    instructions: Sequence[dis.Instruction], preceding_count: int
) -> str | None:
    """Return the leading string literal, if it and at most one more literal end a call."""
    for literal_count, instruction in enumerate(instructions):
        if not _is_literal(instruction):
            ends_call = (
                literal_count
                and instruction.opname == "CALL"
                and instruction.arg == preceding_count + literal_count
            )
            return (
                instructions[0].argval
                if ends_call and isinstance(instructions[0].argval, str)
                else None
            )
    return None


def _is_literal(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
