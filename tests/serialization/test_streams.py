"""`save` and `load` on streams with short writes and short reads."""

import io
from types import SimpleNamespace

import pytest

import anygrad


class ShortStream(io.RawIOBase):
    """Transfers at most `limit` bytes per call, and returns `stall_result` past `capacity`."""

    def __init__(self, limit, content=b"", capacity=2**20, stall_result=None):
        self.storage, self.limit = io.BytesIO(content), limit
        self.capacity, self.stall_result = capacity, stall_result

    def write(self, data):
        if self.storage.tell() >= self.capacity:
            return self.stall_result
        return self.storage.write(data[: self.limit])

    def readinto(self, buffer):
        if self.storage.tell() >= self.capacity:
            return self.stall_result
        return self.storage.readinto(memoryview(buffer)[: self.limit])


@pytest.fixture
def state():
    return {"weight": anygrad.arange(100.0), "empty": anygrad.zeros(0), "epoch": 3}


@pytest.fixture
def content(state, tmp_path):
    anygrad.save(state, tmp_path / "expected")
    return (tmp_path / "expected").read_bytes()


@pytest.mark.parametrize("limit", [1, 7, 256])
@pytest.mark.parametrize("is_duck_typed", [False, True])
def test_short_writes_produce_the_whole_file(state, content, limit, is_duck_typed):
    stream = ShortStream(limit)
    anygrad.save(state, SimpleNamespace(write=stream.write) if is_duck_typed else stream)
    assert stream.storage.getvalue() == content


def test_write_returning_none_is_not_retried(state, content):
    written = bytearray()
    anygrad.save(state, SimpleNamespace(write=written.extend))
    assert written == content


@pytest.mark.parametrize("limit", [1, 7, 256])
@pytest.mark.parametrize("is_duck_typed", [False, True])
def test_short_reads_load_the_whole_file(content, limit, is_duck_typed):
    stream = ShortStream(limit, content)
    reader = SimpleNamespace(read=lambda: stream.read(limit)) if is_duck_typed else stream
    loaded = anygrad.load(reader)
    assert (loaded["weight"].tolist(), loaded["epoch"]) == (list(range(100)), 3)


@pytest.mark.parametrize(
    ("stall_result", "error", "message"),
    [(None, BlockingIOError, "non-blocking"), (0, OSError, r"write\(\) returned 0")],
)
def test_stalled_write_raises(state, stall_result, error, message):
    with pytest.raises(error, match=message):
        anygrad.save(state, ShortStream(7, capacity=50, stall_result=stall_result))


def test_read_that_would_block_is_not_reported_as_corruption(content):
    with pytest.raises(BlockingIOError, match="non-blocking"):
        anygrad.load(ShortStream(7, content, capacity=50))
