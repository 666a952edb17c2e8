import io
import json
import math
import os
import pickle
import random
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.numpy
from support import to_numpy

import anygrad
from anygrad import nn
from anygrad.serialization import CheckpointError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def save_and_load(state, **options):
    file = io.BytesIO()
    anygrad.save(state, file)
    return anygrad.load(io.BytesIO(file.getvalue()), **options)


def serialize_structure(structure, version="1"):
    return safetensors.numpy.save({}, {"anygrad_format": version, "structure": structure})


def build_tied_model(library):
    model = library.nn.Sequential(library.nn.Linear(3, 3), library.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model


def test_python_values_round_trip_with_their_types():
    state = {
        1: [None, True, 1, 1.0, -0.0, 2**70, 0.1 + 0.2, "é\n", b"\x00"],
        "1": (math.inf, -math.inf, math.nan, (), [], {}),
        (0, None): OrderedDict(float="inf", tensor=["a", False]),
        None: [{3}, frozenset({4}), anygrad.Size([2]), anygrad.float16, anygrad.device("cuda:1")],
        "python": random.Random(0).getstate(),
        "numpy": np.random.RandomState(0).get_state(),
    }
    assert repr(save_and_load(state)) == repr(state)
    assert save_and_load([np.float32(0.5), np.int64(3), np.True_]) == [0.5, 3, True]


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"]
)
def test_tensors_round_trip_in_any_layout(dtype):
    x = anygrad.arange(6).reshape(2, 3).to(getattr(anygrad, dtype))
    tensors = [x, x.T, x[:, ::2], x[1, 2], x[:0], x[0].expand(2, 3), x[1]]
    for loaded, tensor in zip(save_and_load(tensors), tensors, strict=True):
        assert (loaded.dtype, loaded.shape, loaded.device) == (x.dtype, tensor.shape, x.device)
        assert loaded.tolist() == tensor.tolist()


@pytest.mark.backends("numpy")
def test_column_major_weight_is_saved_row_major(path):
    weight = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    anygrad.save({"weight": nn.Parameter(anygrad.from_numpy(weight))}, path)
    assert safetensors.numpy.load_file(path)["weight"].tolist() == weight.tolist()


def test_colliding_tensor_names_are_disambiguated():
    a, b, c, d, e = anygrad.arange(5)
    loaded = save_and_load({"a.b": a, "a": {"b": b}, 1: c, "1": d, "__metadata__": e})
    loaded["a"] = loaded["a"]["b"]
    assert [x.item() for x in loaded.values()] == [0, 1, 2, 3, 4]


def test_load_preserves_tied_weights_parameter_type_and_requires_grad():
    state = save_and_load(build_tied_model(anygrad).state_dict())
    state["0.weight"].zero_()
    assert not to_numpy(state["1.weight"]).any() and to_numpy(state["1.bias"]).all()
    w = nn.Parameter(anygrad.ones(1))
    loaded = save_and_load([w, w.detach(), w * 2])
    properties = [(type(x), x.requires_grad) for x in loaded]
    assert properties == [(nn.Parameter, True), (anygrad.Tensor, False), (anygrad.Tensor, True)]


@pytest.mark.parametrize("source", anygrad.available_backends())
def test_load_moves_tensors_to_target_backend(source):
    x = anygrad.arange(3.0, device=source)
    assert save_and_load(x).device == anygrad.ones(1).device
    assert save_and_load(anygrad.arange(3.0), map_location=x.device).device == x.device
    assert save_and_load(x, map_location={"cuda:0": "cpu"}).device.type == "cpu"
    assert save_and_load(x, weights_only=True).tolist() == [0, 1, 2]


def test_third_party_safetensors_file_loads_as_lossless_dict(path):
    arrays = {"half": np.float16([0.5]), "u16": np.uint16([65535]), "u32": np.uint32([2**32 - 1])}
    safetensors.numpy.save_file(arrays, path)
    assert {k: x.item() for k, x in anygrad.load(path).items()} == {
        k: x.item() for k, x in arrays.items()
    }


def test_weights_round_trip_through_pytorch(path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    model, torch_model = build_tied_model(anygrad), build_tied_model(torch)
    anygrad.save(model.state_dict(), path)
    torch_model.load_state_dict(load_file(path))
    assert torch_model[1].weight.tolist() == model[1].weight.tolist()
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        state = {k: torch.randn(x.shape).to(dtype) for k, x in torch_model[0].state_dict().items()}
        save_file(state, path)
        model[0].load_state_dict(anygrad.load(path))
        assert model[0].weight.tolist() == state["weight"].tolist()


def test_load_rejects_torch_save_file(path):
    torch = pytest.importorskip("torch")
    torch.save({"w": torch.ones(1)}, path)
    with pytest.raises(CheckpointError, match=r"run\.safetensors.*torch\.save.*save_file"):
        anygrad.load(path, weights_only=False)


def serialize_with_dtype(dtype, size):
    header = json.dumps({"w": {"dtype": dtype, "shape": [1], "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(size)


INVALID_FILES = {
    "empty": (b"", "truncated"),
    "text": (b"version https://git-lfs.github.com/spec/v1", "not a safetensors file"),
    "pickle": (pickle.dumps({"weight": [1.0]}), "pickle"),
    "newer": (serialize_structure("null", "2"), "format version 2"),
    "deep": (serialize_structure("[" * 70 + "]" * 70), "nested more than 64"),
    "very deep": (serialize_structure("[" * 10**5 + "]" * 10**5), "nested more than 64"),
    "not JSON": (serialize_structure("{"), "corrupt"),
    "unknown type": (serialize_structure('{"module": "os"}'), "corrupt.*module"),
    "absent tensor": (serialize_structure('{"tensor": ["w", false]}'), "corrupt.*'w'"),
    "list as key": (serialize_structure('{"dict": [[[], 1]]}'), "corrupt"),
    "float8": (serialize_with_dtype("F8_E4M3", 1), "'w' has the dtype F8_E4M3"),
    "uint64": (serialize_with_dtype("U64", 8), "'w' has the dtype U64"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_file_error_reports_path_and_cause(path, case):
    content, cause = INVALID_FILES[case]
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"run\.safetensors: .*{cause}"):
        anygrad.load(path)


def test_load_rejects_file_truncated_at_any_offset(path):
    anygrad.save({"w": anygrad.ones(3)}, path)
    content = path.read_bytes()
    for size in range(len(content)):
        with pytest.raises(CheckpointError, match="truncated"):
            anygrad.load(io.BytesIO(content[:size]))


def test_state_at_max_depth_round_trips():
    state = 0
    for _ in range(64):
        state = {"inner": state}
    assert save_and_load(state) == state
    with pytest.raises(ValueError, match="nested more than 64"):
        save_and_load([state])


def test_failed_save_preserves_old_file_and_removes_temporary_file(path, monkeypatch):
    anygrad.save("old", path)
    with pytest.raises(TypeError, match=r"state\['model'\]\[0\].*Linear.*state_dict"):
        anygrad.save({"model": [nn.Linear(1, 1)]}, path)

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*run\.safetensors"):
        anygrad.save("new", path)
    assert anygrad.load(path) == "old" and list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_save_preserves_symlink_and_file_mode(path):
    anygrad.save("old", path)
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    anygrad.save("new", link)
    assert (anygrad.load(path), path.stat().st_mode & 0o777, link.is_symlink()) == (
        "new",
        0o600,
        True,
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda path: anygrad.save(1, path / "file"), FileNotFoundError, r"run\.safetensors.+file"),
        (lambda path: anygrad.save(1, path.parent), OSError, "directory|denied"),
        (lambda path: anygrad.save(str(path), {}), TypeError, r"save\(state, path\)"),
        (lambda path: anygrad.save(1, io.StringIO()), TypeError, "binary"),
        (lambda path: anygrad.save(np.array([None]), path), TypeError, "ndarray"),
        (lambda path: anygrad.load(path), FileNotFoundError, r"run\.safetensors"),
        (lambda path: anygrad.load(path, {"cuda": "cpu", "cpu": "cuda"}), TypeError, "one device"),
    ],
)
def test_save_and_load_reject_invalid_arguments(path, call, error, message):
    with pytest.raises(error, match=message):
        call(path)


@pytest.mark.backends("numpy")
def test_importing_anygrad_does_not_import_safetensors():
    script = "import sys, anygrad; print('safetensors' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=environment).strip() == b"False"
    )


def test_keys_with_lone_surrogates_round_trip():
    state = {"\udcff.png": anygrad.ones(1), r"\udcff.png": anygrad.zeros(1)}  # As from os.listdir.
    assert {key: x.item() for key, x in save_and_load(state).items()} == {
        key: x.item() for key, x in state.items()
    }
