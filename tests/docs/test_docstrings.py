"""Every callable that the reference lists has a docstring, which names its parameters."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import anygrad

pytestmark = pytest.mark.backends("numpy")

LISTING = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "list_names.py"))


def iterate_public_callables(path):
    for name, value in LISTING["get_public_names"](anygrad, path)[1].items():
        if inspect.isclass(value):
            yield name, value.__doc__
            for member_name in dir(value):
                member = getattr(value, member_name, None)
                is_anygrad_member = str(getattr(member, "__module__", "")).startswith("anygrad")
                if (
                    is_anygrad_member
                    and inspect.isfunction(member)
                    and not member_name.startswith("_")
                ):
                    yield f"{name}.{member_name}", inspect.getdoc(member)
        elif callable(value):
            yield name, inspect.getdoc(value)


@pytest.mark.parametrize("path", [*LISTING["NAMESPACES"], *LISTING["UNLISTED"]])
def test_every_public_callable_has_a_docstring(path):
    assert [name for name, docstring in iterate_public_callables(path) if not docstring] == []


@pytest.mark.parametrize("path", [*LISTING["NAMESPACES"], *LISTING["UNLISTED"]])
def test_function_docstring_names_each_parameter(path):
    namespace, members = LISTING["get_public_names"](anygrad, path)
    first_index = 1 if inspect.isclass(namespace) else 0  # A method's receiver needs no entry.
    missing = [
        f"{name}({parameter})"
        for name, value in members.items()
        if inspect.isfunction(value)
        for parameter in list(inspect.signature(value).parameters)[first_index:]
        if parameter != "input" and not parameter.startswith("_")
        if not re.search(rf"\b{parameter}\b", inspect.getdoc(value) or "")
    ]
    assert missing == []
