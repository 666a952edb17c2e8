"""`python offline.py SCRIPT ARCHIVES` runs a script offline, with datasets read from ARCHIVES."""

import runpy
import sys
from pathlib import Path

from anygrad.datasets.download import RemoteFile


def block_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError("documentation examples must not access the network")


if __name__ == "__main__":
    archive_directory, script = Path(sys.argv.pop()), sys.argv.pop()
    RemoteFile.fetch_file = lambda file: archive_directory / file.url.rpartition("/")[2]
    sys.addaudithook(block_network_access)
    runpy.run_path(script, run_name="__main__")
