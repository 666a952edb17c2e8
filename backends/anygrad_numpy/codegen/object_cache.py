"""The disk cache of machine code. A missing, damaged or read-only cache only costs time.

A file is the SHA-256 of its key and its object code, followed by that code.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

MAX_CACHE_BYTES = 2**28
_DIGEST_BYTES = 32
_SUFFIX = ".kernel"

# For each directory, the bytes that this process may still write before it checks the total.
_write_budgets: dict[Path, int] = {}


def _get_path(key: str) -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    directory = os.environ.get("ANYGRAD_CACHE_DIR") or os.path.join(cache_home, "anygrad")
    name = hashlib.sha256(key.encode()).hexdigest() + _SUFFIX
    return Path(os.path.expanduser(directory), "kernels", name)


def _compute_digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def load_object_code(key: str) -> bytes | None:
    """Return the code stored under `key`, or None if it is absent, damaged or another user's."""
    path = _get_path(key)
    try:
        with path.open("rb") as stream:
            if os.name == "posix" and os.fstat(stream.fileno()).st_uid != os.geteuid():
                return None
            digest, code = stream.read(_DIGEST_BYTES), stream.read(MAX_CACHE_BYTES)
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # Eviction removes the least recently used files.
    return code if digest == _compute_digest(path, code) else None


def store_object_code(key: str, code: bytes) -> None:
    path = _get_path(key)
    temporary_path = path.with_name(f"{os.urandom(8).hex()}{_SUFFIX}")  # Evicted if left behind.
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        temporary_path.write_bytes(_compute_digest(path, code) + code)
        temporary_path.replace(path)
        _write_budgets[path.parent] = budget = _write_budgets.get(path.parent, 0) - len(code)
        if budget < 0:
            _evict_files(path.parent)


def _evict_files(directory: Path) -> None:
    """Remove the oldest files, until an eighth of `MAX_CACHE_BYTES` is free."""
    _write_budgets[directory] = budget = MAX_CACHE_BYTES // 8
    files = [(x.stat(), x.path) for x in os.scandir(directory) if x.name.endswith(_SUFFIX)]
    total_bytes = budget
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        total_bytes += status.st_size
        if total_bytes > MAX_CACHE_BYTES:
            with suppress(OSError):  # Another process may have removed it.
                os.remove(path)
