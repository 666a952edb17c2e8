"""Reading and writing of named arrays and string metadata in the safetensors format."""

from __future__ import annotations

import io
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anygrad.backend.bfloat16 import import_ml_dtypes
from anygrad.serialization.atomic import write_atomically
from anygrad.serialization.json_encoding import Arrays
from anygrad.serialization.streams import read_all, write_all

File: TypeAlias = str | os.PathLike[str] | IO[bytes]

_NUMPY_TYPES = {
    "BOOL": "?", "U8": "u1", "U16": "<u2", "U32": "<u4", "U64": "<u8", "I8": "i1", "I16": "<i2",
    "I32": "<i4", "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8", "BF16": "<u2",
}  # fmt: skip
_DTYPE_CODES = {
    np.dtype(numpy_type): code for code, numpy_type in _NUMPY_TYPES.items() if code != "BF16"
}
_MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors reader.
_PICKLE_MAGIC_BYTES = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


class CheckpointError(ValueError):
    """Raised if a checkpoint is corrupt, has an unsupported format, or is from a different run."""


def make_load_error(file: File, reason: str) -> CheckpointError:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", "the stream")
    return CheckpointError(f"cannot load {name}: {reason}")


def write_safetensors(file: File, arrays: Arrays, metadata: dict[str, str]) -> None:
    """Write `file`. The safetensors package would copy the data, or leak a file when killed."""
    chunks = _serialize_to_chunks(arrays, metadata)
    if not isinstance(file, str | os.PathLike):
        write_all(file, chunks)
        return
    try:
        if os.path.exists(file) and not os.path.isfile(file):  # Do not replace a pipe or device.
            with open(file, "wb") as stream:
                stream.writelines(chunks)
        else:
            path = os.path.realpath(file) if os.path.islink(file) else os.fspath(file)
            write_atomically(path, chunks)
    except OSError as error:  # Report `file`, not the temporary path.
        raise OSError(error.errno, error.strerror, os.fspath(file)) from error


def _serialize_to_chunks(arrays: Arrays, metadata: dict[str, str]) -> list[Any]:
    """Return the header length, header and data. Sorting by item size keeps every array aligned."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    data, end = [], 0
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        little_endian_dtype = array.dtype.newbyteorder("<")
        code = _DTYPE_CODES.get(little_endian_dtype) or {"bfloat16": "BF16"}[array.dtype.name]
        start, end = end, end + array.nbytes
        entries[name] = {"dtype": code, "shape": array.shape, "data_offsets": (start, end)}
        data.append(
            np.ascontiguousarray(array, little_endian_dtype).reshape(-1).view(np.uint8).data
        )
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"the safetensors header is {len(header):,} bytes, over the limit of "
            f"{_MAX_HEADER_BYTES:,}; store large Python collections as tensors or arrays"
        )
    return [len(header).to_bytes(8, "little"), header, *data]


def read_safetensors(file: File) -> tuple[Arrays, dict[str, str]]:
    """Return the arrays, sorted by name, and the metadata.

    The safetensors package validates the layout. Reading the data here takes one copy, not two.
    """
    import safetensors

    if not isinstance(file, str | os.PathLike):
        stream: Any = io.BytesIO(read_all(file))
    else:
        path = Path(file)
        stream = path.open("rb") if path.is_file() else io.BytesIO(path.read_bytes())
    with stream:
        try:
            if isinstance(stream, io.BytesIO):
                safetensors.deserialize(stream.getvalue())  # type: ignore[no-untyped-call]
            else:
                safetensors.safe_open(stream.name, "numpy")
        except safetensors.SafetensorError as error:
            raise make_load_error(file, _describe_invalid_file(stream, error)) from None
        entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        metadata, start = entries.pop("__metadata__", None) or {}, stream.tell()
        arrays = {
            name: _read_array(file, stream, start, name, entries[name]) for name in sorted(entries)
        }
    if "anygrad_format" in metadata:  # Restore bfloat16 if ml_dtypes is installed.
        with suppress(TypeError):
            bfloat16_names = (name for name in arrays if entries[name]["dtype"] == "BF16")
            arrays |= {
                name: arrays[name].astype(import_ml_dtypes().bfloat16) for name in bfloat16_names
            }
    return arrays, metadata


def _describe_invalid_file(stream: IO[bytes], error: Exception) -> str:
    content, size = stream.read(9), stream.seek(0, os.SEEK_END)
    if content[8:9] == b"{":
        return f"it is truncated or corrupt ({error}); copy or save it again"
    if content.startswith(_PICKLE_MAGIC_BYTES):
        return (
            "it is a pickle or a zip archive, as from torch.save, and unpickling can run code; "
            "write the weights with safetensors.torch.save_file instead"
        )
    return f"it is truncated, or not a safetensors file ({size} bytes)"


def _read_array(
    file: File, stream: Any, start: int, name: str, entry: dict[str, Any]
) -> NDArray[Any]:
    if entry["dtype"] not in _NUMPY_TYPES:
        raise make_load_error(
            file, f"tensor {name!r} has the dtype {entry['dtype']}; save it as float32"
        )
    array = np.empty(entry["shape"], _NUMPY_TYPES[entry["dtype"]])
    stream.seek(start + entry["data_offsets"][0])
    if stream.readinto(array.reshape(-1)) != array.nbytes:
        raise make_load_error(file, "it changed while it was being read")
    if entry["dtype"] == "BF16":  # The upper half of a float32.
        return (array.reshape(-1).astype(np.uint32) << 16).view(np.float32).reshape(array.shape)
    return array
