"""JSON encoding of nested state, in which tensors are referenced by name.

A native JSON value is stored directly. Any other is an object whose one key is a type tag.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Device, DType, dtypes
from anygrad.core.tensor import Size, Tensor
from anygrad.nn.parameter import Parameter

Arrays: TypeAlias = dict[str, NDArray[Any]]
KeyPath: TypeAlias = tuple[Any, ...]

MAX_DEPTH = 64
MAX_DEPTH_MESSAGE = f"it is nested more than {MAX_DEPTH} levels deep"

_MAPPINGS: dict[str, type] = {"ordered_dict": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, type] = {"size": Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_STRING_PARSERS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "bytes": bytes.fromhex,
    "dtype": dtypes.DTYPES_BY_NAME.__getitem__,
    "device": Device,
}


class StateEncoder:
    """Encodes values as JSON, and collects their arrays in `arrays`."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self._named_tensor_by_view: dict[tuple[int, int], tuple[str, Tensor]] = {}

    def encode_value(self, value: Any, path: KeyPath = ()) -> Any:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"cannot save the state: {MAX_DEPTH_MESSAGE}, or contains itself")
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, Tensor):
            tag = "parameter" if isinstance(value, Parameter) else "tensor"
            return {tag: [self._add_tensor(value, path), value.requires_grad]}
        if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return {"array": self._add_array(value, path)}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, DType):
            return {"dtype": value.name}
        if isinstance(value, Device):
            return {"device": str(value)}
        if isinstance(value, Mapping):
            pairs = [
                [self.encode_value(x, (*path, item[0])) for x in item] for item in value.items()
            ]
            return {"ordered_dict" if isinstance(value, OrderedDict) else "dict": pairs}
        if isinstance(value, list | tuple | set | frozenset):
            items = [self.encode_value(item, (*path, i)) for i, item in enumerate(value)]
            tags = (tag for tag, cls in _COLLECTIONS.items() if isinstance(value, cls))
            return items if isinstance(value, list) else {next(tags): items}
        if hasattr(value, "state_dict"):
            advice = "save its .state_dict()"
        else:
            advice = "convert it to tensors, numbers, strings, lists and dicts"
        location = "".join(f"[{key!r}]" for key in path)
        raise TypeError(
            f"cannot save state{location} of unsupported type {type(value).__name__}; {advice}"
        )

    def _add_tensor(self, tensor: Tensor, path: KeyPath) -> str:
        """Store `tensor`, and return the name of the first tensor that is tied to it.

        Each tied tensor is stored under its own name too, for other safetensors readers.
        """
        name = self._add_array(tensor.numpy(force=True), path)
        view_key = id(tensor._storage), id(tensor._view_ops)
        return self._named_tensor_by_view.setdefault(view_key, (name, tensor))[0]

    def _add_array(self, array: NDArray[Any], path: KeyPath) -> str:
        name = ".".join(map(str, path)) if path else "value"
        name = name.encode(errors="backslashreplace").decode()  # Readers reject lone surrogates.
        while name in self.arrays or name == "__metadata__":
            name += "'"
        self.arrays[name] = array
        return name


def decode_value(
    node: Any, arrays: Arrays, get_tensor: Callable[[str], Tensor], depth: int = 0
) -> Any:
    """Return the value that `StateEncoder.encode_value` encoded as `node`."""
    if depth > MAX_DEPTH:
        raise RecursionError(MAX_DEPTH_MESSAGE)

    def decode_child(child: Any) -> Any:
        return decode_value(child, arrays, get_tensor, depth + 1)

    if not isinstance(node, dict):
        return list(map(decode_child, node)) if isinstance(node, list) else node
    ((tag, content),) = node.items()
    if tag in ("tensor", "parameter"):
        name, requires_grad = content
        tensor = get_tensor(name).detach()
        return (Parameter if tag == "parameter" else Tensor.requires_grad_)(tensor, requires_grad)
    if tag == "array":
        return arrays[content]
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]((decode_child(key), decode_child(value)) for key, value in content)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](map(decode_child, content))
    return _STRING_PARSERS[tag](content)
