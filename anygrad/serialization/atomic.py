"""Atomic file replacement, and removal of the temporary files of killed processes."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeAlias

try:
    import fcntl
except ImportError:  # Windows needs no lock: it does not unlink a file that is open.
    fcntl = None  # type: ignore[assignment]

Chunk: TypeAlias = bytes | memoryview

_SUFFIX = ".partial"
_RENAME_RETRY_DELAYS = (0.01, 0.04, 0.1, 0.1, *[0.25] * 19)  # Seconds; 5 in total.
_MAX_UNCACHED_ENTRY_COUNT = 1000

_temporary_names_by_directory: dict[str, list[str]] = {}


def write_atomically(path: str, chunks: Sequence[Chunk]) -> None:
    """Write `chunks` to `path`, which holds its old content or all of the new at every instant."""
    directory, name = os.path.split(path)
    prefix = f".{zlib.crc32(os.fsencode(name)):08x}"  # `name` may be too long to extend.
    for temporary_name in _list_temporary_files(directory):
        if temporary_name.startswith(prefix):
            _remove_if_stale(os.path.join(directory, temporary_name))
    while True:
        temporary_path = os.path.join(directory, f"{prefix}-{os.urandom(8).hex()}{_SUFFIX}")
        if _try_write_and_rename(temporary_path, path, chunks):
            return


def _try_write_and_rename(temporary_path: str, path: str, chunks: Sequence[Chunk]) -> bool:
    """Return False if a concurrent save removed `temporary_path` as stale.

    That is possible before the file is locked, and on Windows between closing and renaming it.
    """
    try:
        with ExitStack() as stack:
            with open(temporary_path, "xb") as stream:
                with suppress(OSError):  # The file system may not support locks.
                    stack.enter_context(_lock_file(stream.fileno()))
                with suppress(OSError):  # `path` may not exist, or modes may be unsupported.
                    os.chmod(temporary_path, os.stat(path).st_mode)
                stream.writelines(chunks)
                stream.flush()
                os.fsync(stream.fileno())
            try:
                _rename_with_retries(temporary_path, path)
            except FileNotFoundError:
                if os.path.exists(temporary_path):
                    raise
                return False
    except BaseException:
        _remove_if_stale(temporary_path, is_owner=True)
        raise
    return True


def _rename_with_retries(source: str, target: str) -> None:
    """Windows and SMB shares reject the rename while another process has either file open."""
    for delay in _RENAME_RETRY_DELAYS:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(delay)
    try:
        os.replace(source, target)
    except PermissionError as error:
        raise PermissionError(
            error.errno,
            f"{error.strerror} after retrying for {sum(_RENAME_RETRY_DELAYS):.0f} s; "
            "close any program that has the file open, and check that it is writable",
        ) from error


@contextmanager
def _lock_file(descriptor: int) -> Iterator[None]:
    """Hold an exclusive lock, even after `descriptor` is closed, or raise `OSError`.

    An SMB share rejects writes through any other open file description while the lock is held.
    """
    with ExitStack() as stack:
        if fcntl is not None:
            duplicate = os.dup(descriptor)
            stack.callback(os.close, duplicate)
            fcntl.flock(duplicate, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _remove_if_stale(path: str, *, is_owner: bool = False) -> None:
    """Remove a temporary file unless another save is writing it. A lock ends with its process."""
    with suppress(OSError), ExitStack() as stack:
        if fcntl is None:
            os.chmod(path, 0o600)  # Windows does not unlink a read-only file.
        elif not is_owner:
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            stack.enter_context(_lock_file(descriptor))
        os.unlink(path)


def _list_temporary_files(directory: str) -> list[str]:
    """List a large directory once per process, so that saving many files is not quadratic."""
    directory = os.path.abspath(directory)
    if directory in _temporary_names_by_directory:
        return _temporary_names_by_directory[directory]
    try:
        names = os.listdir(directory)
    except OSError:  # A directory may be writable without being readable.
        return []
    temporary_names = [name for name in names if name.endswith(_SUFFIX)]
    if len(names) > _MAX_UNCACHED_ENTRY_COUNT:
        _temporary_names_by_directory[directory] = temporary_names
    return temporary_names
