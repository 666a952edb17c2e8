"""`save` with killed writers, concurrent writers and open readers."""

import os
import subprocess
import sys
import time

import pytest

import anygrad
from anygrad.serialization import atomic

pytestmark = pytest.mark.backends("numpy")

BLOCKED_SAVE_SCRIPT = """
import os, sys, anygrad
os.fsync = lambda _: print("written", flush=True) or input()
anygrad.save({"writer": "child"}, sys.argv[1])
"""


def start_blocked_save(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", BLOCKED_SAVE_SCRIPT, str(path)]
    process = subprocess.Popen(command, env=environment, **pipes)
    assert process.stdout.readline() == "written\n"
    return process


def test_save_removes_temporary_file_of_killed_save(tmp_path):
    with start_blocked_save(path := tmp_path / "run.safetensors") as process:
        process.kill()
    assert [file.suffix for file in tmp_path.iterdir()] == [".partial"]
    anygrad.save({"writer": "parent"}, path)
    assert list(tmp_path.iterdir()) == [path]


def test_save_keeps_temporary_file_of_concurrent_save(tmp_path):
    with start_blocked_save(path := tmp_path / "run.safetensors") as process:
        anygrad.save({"writer": "parent"}, path)
        assert anygrad.load(path) == {"writer": "parent"}
        process.communicate("\n")
    assert process.returncode == 0 and anygrad.load(path) == {"writer": "child"}
    assert list(tmp_path.iterdir()) == [path]


def test_writing_descriptor_holds_the_lock(tmp_path, monkeypatch):
    """An SMB share rejects writes through any other open file description."""
    fcntl, synced = pytest.importorskip("fcntl"), []
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append(fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB))
    )
    anygrad.save({"writer": "parent"}, path := tmp_path / "run.safetensors")
    assert synced and anygrad.load(path) == {"writer": "parent"}


@pytest.mark.parametrize("has_flock", [True, False])
def test_save_removes_files_of_several_killed_saves(tmp_path, monkeypatch, has_flock):
    path, unrelated = tmp_path / "run.safetensors", tmp_path / ".download.partial"
    unrelated.touch()
    with start_blocked_save(path) as first, start_blocked_save(path) as second:
        first.kill()
        second.kill()
    assert len(list(tmp_path.iterdir())) == 3
    if not has_flock:
        monkeypatch.setattr(atomic, "fcntl", None)
    anygrad.save(1, path)
    assert set(tmp_path.iterdir()) == {path, unrelated}


def test_large_directory_is_listed_once_and_cleaned(tmp_path, monkeypatch):
    with start_blocked_save(tmp_path / "2") as process:
        process.kill()
    listed_paths, list_directory = [], os.listdir
    with monkeypatch.context() as patch:
        patch.setattr(atomic, "_MAX_UNCACHED_ENTRY_COUNT", 0)
        patch.setattr(os, "listdir", lambda path: listed_paths.append(path) or list_directory(path))
        for index in range(3):
            anygrad.save(index, tmp_path / str(index))
    assert len(listed_paths) == 1
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]


def test_save_is_repeated_if_a_concurrent_save_removes_its_file(tmp_path, monkeypatch):
    path, replace = tmp_path / "run.safetensors", os.replace

    def replace_after_concurrent_save(source, target):
        monkeypatch.setattr(os, "replace", replace)
        anygrad.save("concurrent", path)
        assert not os.path.exists(source)
        replace(source, target)

    monkeypatch.setattr(atomic, "fcntl", None)
    monkeypatch.setattr(os, "replace", replace_after_concurrent_save)
    anygrad.save("last", path)
    assert anygrad.load(path) == "last" and list(tmp_path.iterdir()) == [path]


@pytest.fixture
def open_checkpoint(tmp_path, monkeypatch):
    """A checkpoint's path and a reader that blocks its replacement, as on Windows."""
    path, replace = tmp_path / "run.safetensors", os.replace
    anygrad.save("old", path)

    def replace_unless_open(source, target):
        if not reader.closed:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    if os.name != "nt":
        monkeypatch.setattr(os, "replace", replace_unless_open)
    with path.open("rb") as reader:
        yield path, reader


def test_save_waits_for_a_reader_to_close(open_checkpoint, monkeypatch):
    (path, reader), delays = open_checkpoint, []

    def close_on_third_retry(delay):
        delays.append(delay)
        if len(delays) == 3:
            reader.close()

    monkeypatch.setattr(time, "sleep", close_on_third_retry)
    anygrad.save("new", path)
    assert len(delays) == 3
    assert anygrad.load(path) == "new" and list(path.parent.iterdir()) == [path]


def test_rename_retries_are_bounded(open_checkpoint, monkeypatch):
    (path, _), delays = open_checkpoint, []
    monkeypatch.setattr(time, "sleep", delays.append)
    with pytest.raises(PermissionError, match=r"retrying for 5 s.*file open.*run\.safetensors"):
        anygrad.save("new", path)
    assert sum(delays) == pytest.approx(5)
    assert anygrad.load(path) == "old" and list(path.parent.iterdir()) == [path]
