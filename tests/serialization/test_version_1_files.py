"""Version 1 files load losslessly. `data/make_version_1.py` defines their content."""

from pathlib import Path

import pytest
from serialization.data import make_version_1 as content

import anygrad
from anygrad import nn


def load_file(name):
    return anygrad.load(Path(__file__).parent / "data" / f"{name}.safetensors")


def describe_tensors(value):
    if isinstance(value, dict):
        return [(key, describe_tensors(item)) for key, item in value.items()]
    if isinstance(value, list):
        return list(map(describe_tensors, value))
    return type(value), value.dtype, value.device, value.shape, value.requires_grad, value.tolist()


def test_load_restores_python_values_and_arrays():
    assert repr(load_file("values")) == repr(content.make_python_values())


def test_load_restores_tensors_and_parameters():
    assert describe_tensors(load_file("tensors")) == describe_tensors(content.make_tensors())
    assert load_file("single_tensor").tolist() == [1.5]


def test_tied_tensors_share_storage():
    first, second, detached = load_file("tensors")["tied"]
    detached.fill_(7)
    assert isinstance(second, nn.Parameter) and first.tolist() == second.tolist() == [7, 7]


@pytest.mark.parametrize("name", content.DTYPE_VALUES)
def test_load_restores_each_dtype(backend, name):
    tensor = load_file("dtypes")[name]
    is_upcast = backend == "strict" and name in ("float16", "bfloat16")
    assert tensor.dtype == getattr(anygrad, "float32" if is_upcast else name)
    assert repr(tensor.tolist()) == repr(content.DTYPE_VALUES[name])


def test_load_restores_scaler_state_named_tuple_and_sparse_components():
    loaded, scaler = load_file("other"), anygrad.GradScaler("cpu")
    scaler.load_state_dict(loaded["scaler"])
    assert (scaler.get_scale(), scaler.get_growth_interval()) == (8, 7)
    assert loaded["point"] == (0.5, 3)
    assert anygrad.sparse_csr_tensor(*loaded["sparse"]).to_dense().tolist() == [[0, 1], [2, 0]]


def resume_run(checkpoint, name, dtype):
    run = content.make_run(name, dtype)
    for key, state in checkpoint["states"].items():
        run[key].load_state_dict(state)
    anygrad.set_rng_state(checkpoint["rng_state"])
    return run


@pytest.mark.parametrize("name", content.RUN_NAMES)
def test_training_resumes_to_the_recorded_values(name):
    checkpoint = load_file("runs")[name]
    actual = content.train_run(resume_run(checkpoint, name, anygrad.float32))
    assert actual == pytest.approx(checkpoint["expected"], rel=1e-4, abs=1e-6)


@pytest.mark.backends("numpy", "cupy")
@pytest.mark.parametrize("name", content.OPTIMIZERS)
def test_bfloat16_state_is_restored_and_trains(name):
    checkpoint = load_file("bfloat16_runs")[name]
    run = resume_run(checkpoint, name, anygrad.bfloat16)
    restored = run["optimizer"].state_dict()["state"]
    for index, state in checkpoint["states"]["optimizer"]["state"].items():
        for key, expected in state.items():
            actual = anygrad.as_tensor(restored[index][key])
            assert actual.tolist() == anygrad.as_tensor(expected).tolist()
    # The recorded run rounded each update to bfloat16, whose spacing is 2**-7 at 1.
    tolerance = content.STEP_COUNT * 2**-7
    assert content.train_run(run) == pytest.approx(checkpoint["expected"], abs=tolerance)
