"""Small archives with the IMDB layout, and a loopback HTTP server."""

import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

FILES = {
    "train/pos/10_9.txt": "A GREAT film.<br /><br />Great!",
    "train/pos/2_8.txt": "It's a 'fine' film",
    "train/neg/0_1.txt": "A dull film",
    "test/pos/0_10.txt": "great, unseen unseen unseen unseen",
    "test/neg/0_2.txt": "Dull; dull.",
    "test/neg/1_3.txt": "",
    "train/unsup/0_0.txt": "unlabelled " * 9,
    "train/pos/._2_8.txt": "metadata " * 9,
    "train/labeledBow.feat": "9 0:9 1:1",
    "train/urls_pos.txt": "address " * 9,
    "imdb.vocab": "the\nand",
}


@pytest.fixture
def files():
    return dict(FILES)


@pytest.fixture
def write_archive(tmp_path):
    def write_tar_file(name, files=FILES):
        with tarfile.open(tmp_path / name, "w:gz") as archive:
            for path, text in files.items():
                member = tarfile.TarInfo(f"aclImdb/{path}")
                member.size = len(text.encode())
                archive.addfile(member, io.BytesIO(text.encode()))
        return tmp_path / name

    return write_tar_file


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        failure_mode, body = self.server.failure_mode, self.server.files[self.path[1:]]
        self.send_response(404 if failure_mode == "not found" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write({"interrupted": body[:50], "corrupt": body[::-1]}.get(failure_mode, body))

    def log_message(self, *args):
        pass


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGRAD_DATA", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def server(monkeypatch, cache):
    """A server on loopback, with its `files` under its `url`."""
    pytest.importorskip("pooch")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.failure_mode, server.request_count = {}, None, 0
        server.url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()
