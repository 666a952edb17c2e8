"""Cached downloads with checksum verification."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NamedTuple


class RemoteFile(NamedTuple):
    url: str
    sha256: str

    def fetch_file(self) -> Path:
        """Return the path of the cached file, downloading it first if it is missing or corrupt."""
        advice = f"download {self.url} manually and pass path="
        try:
            import pooch
        except ImportError as error:
            raise ImportError(
                f"downloading requires the pooch package; run `pip install pooch`, or {advice}"
            ) from error

        cache_directory = Path(
            os.environ.get("ANYGRAD_DATA") or pooch.os_cache("anygrad")
        ).expanduser()
        name = self.url.rpartition("/")[2]
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=2**16)
        try:
            # pooch writes a temporary file, and renames it only if the checksum matches.
            return Path(
                pooch.retrieve(self.url, self.sha256, name, cache_directory, downloader=downloader)
            )
        except (OSError, ValueError) as error:
            raise OSError(
                f"could not download {name} into {cache_directory} "
                f"(no partial file was kept): {error}\n"
                f"Try again, or {advice}"
            ) from error
