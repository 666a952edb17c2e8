import hashlib
import sys

import pytest

from anygrad.datasets import imdb, imdb_dataset
from anygrad.datasets.download import RemoteFile

pytestmark = pytest.mark.backends("numpy")


@pytest.fixture(autouse=True)
def archive(server, write_archive, monkeypatch):
    """The content of an archive on the test server, which replaces `imdb_dataset.ARCHIVE`."""
    body = server.files["reviews.tar.gz"] = write_archive("served.tar.gz").read_bytes()
    remote = RemoteFile(f"{server.url}reviews.tar.gz", hashlib.sha256(body).hexdigest())
    monkeypatch.setattr(imdb_dataset, "ARCHIVE", remote)
    return body


def test_archive_is_downloaded_once(server, cache):
    assert imdb(num_words=2).vocabulary == imdb(num_words=2).vocabulary == ["a", "film"]
    assert server.request_count == 1
    assert [file.name for file in cache.iterdir()] == ["reviews.tar.gz"]


def test_corrupt_cached_archive_is_replaced(archive, cache):
    cache.mkdir()
    (cache / "reviews.tar.gz").write_bytes(archive[:50])
    assert len(imdb(num_words=2).train) == 3
    assert (cache / "reviews.tar.gz").read_bytes() == archive


@pytest.mark.parametrize("failure_mode", ["interrupted", "corrupt", "not found"])
def test_failed_download_leaves_no_file_and_can_be_retried(server, cache, failure_mode):
    server.failure_mode = failure_mode
    with pytest.raises(OSError, match=r"(?s)could not download reviews\.tar\.gz.*Try again"):
        imdb()
    assert not list(cache.iterdir())
    server.failure_mode = None
    assert len(imdb(num_words=2).test) == 3


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bar_is_shown_only_on_tty(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    imdb(num_words=2)
    assert ("100%" in capsys.readouterr().err) == is_terminal


def test_invalid_device_is_rejected_before_download(server):
    with pytest.raises(ValueError, match="unknown backend"):
        imdb(device="abacus")
    assert server.request_count == 0


def test_missing_pooch_error_includes_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pooch", None)
    with pytest.raises(ImportError, match="pip install pooch"):
        imdb()
