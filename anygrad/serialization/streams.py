"""Complete writes and reads on streams that may transfer only part of the data per call."""

from __future__ import annotations

import errno
import io
from collections.abc import Iterable
from typing import IO, Any

from anygrad.serialization.atomic import Chunk


def write_all(stream: IO[bytes], chunks: Iterable[Chunk]) -> None:
    """Write every byte of `chunks`, repeating short writes."""
    _check_binary_stream(stream, "write")
    for remaining in chunks:
        while len(remaining):
            byte_count: int | None = stream.write(remaining)
            if byte_count is None:
                if isinstance(stream, io.RawIOBase):
                    raise _make_blocking_error("write")
                break  # Outside `RawIOBase`, None means that the writer reports no count.
            if byte_count <= 0:
                raise OSError(
                    f"the stream's write() returned {byte_count} for {len(remaining)} bytes, "
                    "so the checkpoint is incomplete; check that the destination has free space"
                )
            remaining = memoryview(remaining)[byte_count:]


def read_all(stream: IO[bytes]) -> bytes:
    """Read until end of file, repeating short reads."""
    _check_binary_stream(stream, "read")
    chunks = []
    while chunk := stream.read():
        chunks.append(chunk)
    if chunk is None:
        raise _make_blocking_error("read")
    return b"".join(chunks)


def _check_binary_stream(stream: Any, method_name: str) -> None:
    if not hasattr(stream, method_name) or hasattr(stream, "encoding"):
        raise TypeError(
            f"expected a path or a file opened in binary mode, got {type(stream).__name__}; "
            "the calls are save(state, path) and load(path)"
        )


def _make_blocking_error(method_name: str) -> BlockingIOError:
    return BlockingIOError(
        errno.EAGAIN,
        f"the stream is non-blocking and its {method_name}() would block, so the checkpoint is "
        "incomplete; pass a blocking stream or an io.BytesIO",
    )
