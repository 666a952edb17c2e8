"""The disk cache of machine code."""

import ctypes
import os

import pytest

from anygrad_numpy.codegen import jit, object_cache

pytestmark = pytest.mark.backends("numpy")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGRAD_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def compile_and_run(value, cpu=None, **options):
    text = f"define i32 @get_value() {{\nret i32 {value}\n}}"
    engine = jit.compile_module(text, cpu or jit.get_host_cpu(), **options)
    return ctypes.CFUNCTYPE(ctypes.c_int)(engine.get_function_address("get_value"))()


def test_warm_cache_generates_no_code(cache_directory, monkeypatch):
    assert [compile_and_run(1), compile_and_run(2)] == [1, 2]
    monkeypatch.setattr(jit.llvm.TargetMachine, "emit_object", None)
    assert [compile_and_run(1), compile_and_run(2)] == [1, 2]


def test_key_has_the_cpu_and_the_llvm_version(cache_directory, monkeypatch):
    compile_and_run(1)
    compile_and_run(1, jit.get_host_cpu()._replace(features=""))
    monkeypatch.setattr(jit.llvm, "llvm_version_info", (99, 0, 0))
    compile_and_run(1)
    compile_and_run(2, is_process_specific=True)
    assert len(list(cache_directory.iterdir())) == 3


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content, other: b"",
        lambda content, other: content[:-1],
        lambda content, other: content[:100] + bytes([content[100] ^ 1]) + content[101:],
        lambda content, other: other,
    ],
    ids=["empty", "truncated", "flipped bit", "another key's"],
)
def test_damaged_file_is_replaced(cache_directory, corrupt):
    compile_and_run(1)
    (path,) = cache_directory.iterdir()
    compile_and_run(2)
    (other_path,) = set(cache_directory.iterdir()) - {path}
    content = path.read_bytes()
    path.write_bytes(corrupt(content, other_path.read_bytes()))
    assert compile_and_run(1) == 1 and path.read_bytes() == content


def test_unwritable_cache_changes_no_result(cache_directory):
    cache_directory.write_text("a file in place of the directory")
    assert compile_and_run(1) == 1


@pytest.mark.skipif(os.name != "posix", reason="file ownership is checked on POSIX only")
def test_another_users_file_is_not_loaded(cache_directory, monkeypatch):
    object_cache.store_object_code("key", b"code")
    assert object_cache.load_object_code("key") == b"code"
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert object_cache.load_object_code("key") is None


def test_least_recently_used_files_are_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(object_cache, "MAX_CACHE_BYTES", 20_000)
    object_cache.store_object_code("used", bytes(1000))
    for index in range(60):
        object_cache.store_object_code(str(index), bytes(1000))
        for path in cache_directory.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert object_cache.load_object_code("used")
        assert sum(path.stat().st_size for path in cache_directory.iterdir()) <= 20_000
    assert object_cache.load_object_code("59") and not object_cache.load_object_code("0")
