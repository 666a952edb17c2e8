"""Reading the members of tar and zip archives without extracting them."""

from __future__ import annotations

import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

ArchiveMembers: TypeAlias = Iterator[tuple[re.Match[str], bytes]]

# gzip and bz2 raise OSError. zipfile raises RuntimeError for encryption or an unknown codec.
_ARCHIVE_ERRORS = (
    tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError,
    RuntimeError,
)  # fmt: skip


def read_members(path: Path, pattern: re.Pattern[str], url: str) -> ArchiveMembers:
    """Yield the match and the content of each file whose whole name matches `pattern`.

    The archive is verified only once the iterator is exhausted. Errors name `url` as its source.
    """
    with path.open("rb") as stream:
        is_zip = stream.peek(4).startswith(b"PK\x03\x04")
        try:
            yield from (_read_zip_members if is_zip else _read_tar_members)(stream, pattern)
        except _ARCHIVE_ERRORS as error:
            cause = str(error).splitlines()[0].rstrip(":") if str(error) else repr(error)
            raise ValueError(
                f"{path} is truncated, corrupt or not a tar or zip archive ({cause}); "
                f"download it again from {url}"
            ) from error


def _read_zip_members(stream: IO[bytes], pattern: re.Pattern[str]) -> ArchiveMembers:
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            # Windows PowerShell writes backslashes as separators.
            if match := pattern.fullmatch(member.filename.replace("\\", "/")):
                yield match, archive.read(member)


def _read_tar_members(stream: IO[bytes], pattern: re.Pattern[str]) -> ArchiveMembers:
    with tarfile.open(fileobj=stream) as archive:
        for member in archive:
            match = pattern.fullmatch(member.name)
            if match and member.isfile() and (file := archive.extractfile(member)):
                yield match, file.read()
        # tarfile treats a missing or corrupt header as the end of the archive. Reading to the end
        # also verifies the checksum of a compressed archive.
        if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError("the end-of-archive marker is missing")
        while padding := archive.fileobj.read(2**20):
            if padding.strip(b"\0"):
                raise tarfile.ReadError("a corrupt header or a second archive follows its files")
