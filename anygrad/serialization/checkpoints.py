"""The public `save` and `load` functions."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Backend, DeviceLike, dtypes, resolve_backend
from anygrad.core.context import abort_trace
from anygrad.core.tensor import Tensor
from anygrad.ops import as_tensor
from anygrad.serialization.json_encoding import MAX_DEPTH_MESSAGE, StateEncoder, decode_value
from anygrad.serialization.safetensors_io import (
    File,
    make_load_error,
    read_safetensors,
    write_safetensors,
)

FORMAT_VERSION = 1

_UPCAST_DTYPES = {
    "uint16": np.int32,
    "uint32": np.int64,
    "float16": np.float32,
    "bfloat16": np.float32,
}


def save(obj: Any, f: File) -> None:
    """Write nested state as a safetensors file. A path is replaced atomically.

    Args:
        obj: Tensors, NumPy arrays, numbers, strings, bytes, dtypes, devices or None, nested in any
            dicts, lists, tuples and sets.
        f: A path, or a binary stream open for writing.

    Raises:
        TypeError: If `obj` contains another type, or `f` is not a path or a binary stream.
        ValueError: If `obj` is cyclic or nested over 64 levels, or its header exceeds 100 MB.
        OSError: If the write fails.
    """
    abort_trace("saves a file")
    encoder = StateEncoder()
    structure = json.dumps(encoder.encode_value(obj), separators=(",", ":"))
    # Hugging Face's loaders read the tensor layout from "format"; anygrad uses PyTorch's layout.
    metadata = {"format": "pt", "anygrad_format": str(FORMAT_VERSION), "structure": structure}
    write_safetensors(f, encoder.arrays, metadata)


def load(
    f: File,
    map_location: DeviceLike | Mapping[str, DeviceLike] = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
) -> Any:
    """Read a safetensors file. Nothing is unpickled.

    Args:
        f: A path, or a binary stream open for reading.
        map_location: The device for all tensors, or a one-item dict with that device as its value.
            Defaults to the current backend.
        weights_only: Ignored.
        mmap: Ignored.

    Returns:
        The object that `save` wrote or, for any other safetensors file, a dict of its tensors.

    Raises:
        CheckpointError: If the file is corrupt, or has another format or a newer version.
        TypeError: If `map_location` is not one device, or `f` is not a path or a binary stream.
        OSError: If the read fails.
    """
    abort_trace("loads a file")
    if isinstance(map_location, Mapping) and len(map_location) == 1:
        (map_location,) = map_location.values()  # Files store no device: map every tensor.
    if callable(map_location) or isinstance(map_location, Mapping):
        raise TypeError(
            f"map_location must be one device, such as 'cpu' or 'cuda:1', got {map_location!r}"
        )
    backend = resolve_backend(map_location)
    arrays, metadata = read_safetensors(f)

    @cache
    def get_tensor(name: str) -> Tensor:
        return _to_tensor(arrays[name], backend)

    if (version := metadata.get("anygrad_format")) is None:
        for name, array in arrays.items():
            if array.dtype == np.uint64:
                raise make_load_error(f, f"tensor {name!r} has the dtype U64; save it as int64")
        return {name: get_tensor(name) for name in arrays}
    if version != str(FORMAT_VERSION):
        raise make_load_error(
            f,
            f"it has format version {version}, and this anygrad reads version {FORMAT_VERSION}; "
            "upgrade anygrad",
        )
    try:
        return decode_value(json.loads(metadata["structure"]), arrays, get_tensor)
    except RecursionError:
        raise make_load_error(f, MAX_DEPTH_MESSAGE) from None
    except (LookupError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise make_load_error(f, f"its 'structure' metadata is corrupt ({error!r})") from error


def _to_tensor(array: NDArray[Any], backend: Backend) -> Tensor:
    """Convert `array`, upcasting losslessly if `backend` does not support its dtype."""
    try:
        backend.get_native_dtype(dtypes.from_numpy(array.dtype))
    except TypeError:
        array = array.astype(_UPCAST_DTYPES[array.dtype.name])
    return as_tensor(array, device=backend)
