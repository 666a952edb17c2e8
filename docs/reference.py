"""A MkDocs hook that writes the reference.

It reads the imported package, since many ops and most of the Tensor's methods are made at run time,
where a reader of source would miss them.
"""

import inspect
import re
from types import ModuleType
from typing import is_typeddict

from list_names import NAMESPACES, UNLISTED, get_public_names
from mkdocs.structure.files import File

import anygrad

PATHS = ["", "Tensor", *sorted({*NAMESPACES, *UNLISTED} - {"", "Tensor"})]
INTERNAL_NAMES = {"Bounds", "resolve_backend"}  # Exported for the library's own packages.
MAX_SIGNATURE_WIDTH = 70


def format_title(path):
    return f"anygrad.{path}".rstrip(".")


def on_config(config):
    config.nav[-1]["Reference"] += [
        {path or "anygrad": f"reference/{format_title(path)}.md"} for path in PATHS
    ]


def on_files(files, config):
    for path in PATHS:
        files.append(
            File.generated(config, f"reference/{format_title(path)}.md", content=render_page(path))
        )


def render_page(path):
    namespace, members = get_public_names(anygrad, path)
    sections = [f"# `{format_title(path)}`", (inspect.getdoc(namespace) or "").partition("\n\n")[0]]
    for name in sorted(members.keys() - INTERNAL_NAMES, key=lambda name: (name.lower(), name)):
        value = members[name]
        if namespace is anygrad.Tensor and name[:-1] in members and is_in_place(name, value):
            sections += [f"## `{name}` {{#{name}}}", f"[`{name[:-1]}`](#{name[:-1]}), in place."]
            continue
        sections += render_entry("##", name, name, value, is_method=inspect.isclass(namespace))
        if inspect.isclass(value) and value not in (anygrad.Tensor, anygrad.nn.Module):
            for key, member in list_own_members(value):
                sections += render_entry("###", f"{name}.{key}", key, member, is_method=True)
    return "\n\n".join(sections)


def is_in_place(name, value):
    """Return whether `value` is a generated in-place form, with no docstring of its own."""
    return name.endswith("_") and value.__name__ != name


def list_own_members(cls):
    """Return the methods and properties of a class, with those of its bases that have no page."""
    members = {}
    for base in cls.__mro__:
        if base is anygrad.Tensor or base is anygrad.nn.Module:
            break
        if base.__module__.startswith("anygrad"):
            members = vars(base) | members
    return [
        (name, getattr(cls, name))
        for name, member in sorted(members.items())
        if not name.startswith(("_", "extra_repr"))
        and (inspect.isroutine(member) or isinstance(member, property))
    ]


def render_entry(level, anchor, name, value, is_method):
    yield f"{level} `{name}` {{#{anchor}}}"
    if is_typeddict(value):
        yield f"The optional keys {', '.join(f'`{key}`' for key in value.__annotations__)}."
    elif inspect.isclass(value) and issubclass(value, BaseException):
        yield f"```python\nclass {name}({value.__base__.__name__})\n```"
    elif callable(value):
        yield f"```python\n{format_signature(name, value, is_method)}\n```"
    elif not isinstance(value, property | ModuleType):
        yield f"An instance of `{type(value).__name__}`."
        return
    # A class's docstring says nothing of a subclass, but a method's holds for its overrides.
    text = value.__doc__ if inspect.isclass(value) or name == "forward" else inspect.getdoc(value)
    yield to_markdown(inspect.cleandoc(text or ""))


def to_markdown(docstring):
    """Turn each `name: meaning` line of a section such as `Args:` into a list item."""
    spaced = re.sub(r"(?m)^(\w+:)\n(?=    \S)", r"**\1**\n\n", docstring)
    return re.sub(r"(?m)^    (\*{0,2}\w[\w, ]*): ", r"- `\1`: ", spaced)


class SourceAnnotation(str):
    """An annotation, shown as it was written."""

    __repr__ = str.__str__


def format_signature(name, value, is_method):
    signature = inspect.signature(value)
    parameters = list(signature.parameters.values())[is_method and inspect.isfunction(value) :]
    shown = [
        parameter.replace(annotation=SourceAnnotation(parameter.annotation))
        if type(parameter.annotation) is str
        else parameter
        for parameter in parameters
    ]
    parameter_text, result = str(inspect.Signature(shown))[1:-1], signature.return_annotation
    parameter_text = re.sub(
        r"<function (\w+) at \w+>|<class '(\w+)'>|<([\w.]+): \d+>", r"\1\2\3", parameter_text
    )
    if len(name + parameter_text) > MAX_SIGNATURE_WIDTH:
        parameter_text = "\n    " + re.sub(r", (?=[*/]|\w+[:=])", ",\n    ", parameter_text) + ",\n"
    if inspect.isclass(value):
        text = f"class {name}({parameter_text})"
    else:
        text = f"{name}({parameter_text})" + (f" -> {result}" if type(result) is str else "")
    return re.sub(r"\b(?:anygrad|builtins|typing|collections)\.(?:\w+\.)*(?=\w)", "", text)
