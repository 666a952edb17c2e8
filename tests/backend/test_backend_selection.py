"""Backend selection, transfers between backends, and the modules that importing loads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import anygrad
from anygrad.backend import BackendUnavailableError

numpy_only = pytest.mark.backends("numpy")
non_cpu_only = pytest.mark.backends("strict", "cupy")


def run_python(code, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, "-c", f"import sys, anygrad; {code}"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_environment_variable_selects_the_backend(backend):
    result = run_python("print(anygrad.ones(1).backend.name)", ANYGRAD_BACKEND=backend)
    assert result.stdout.strip() == backend


@numpy_only
def test_unknown_backend_in_environment_raises():
    result = run_python("anygrad.ones(1)", ANYGRAD_BACKEND="nunpy")
    assert "unknown backend or device 'nunpy'" in result.stderr


@numpy_only
def test_cupy_without_a_gpu_raises_and_auto_falls_back_to_numpy():
    code = (
        "anygrad.set_backend('auto'); print(anygrad.get_backend(), anygrad.cuda.is_available()); "
        "anygrad.set_backend('cupy')"
    )
    result = run_python(code, CUDA_VISIBLE_DEVICES="")
    assert result.stdout.strip() == "numpy False"
    assert BackendUnavailableError.__name__ in result.stderr and "NVIDIA GPU" in result.stderr


@numpy_only
def test_import_loads_no_compiler_or_optional_package():
    loaded = set(run_python("print(*sys.modules)", ANYGRAD_BACKEND="").stdout.split())
    optional_packages = {
        "llvmlite",
        "cupy",
        "array_api_strict",
        "matplotlib",
        "pooch",
        "pandas",
        "scipy",
    }
    assert "anygrad" in loaded and not loaded & (optional_packages | {"torch", "jax"})


@pytest.mark.parametrize(
    "select_backend",
    [anygrad.set_backend, lambda name: anygrad.ones(1, device=name)],
    ids=["set", "device"],
)
def test_unknown_backend_raises_and_preserves_the_default(select_backend, backend):
    with pytest.raises(ValueError, match=r"'tpu'.*numpy, cupy, strict"):
        select_backend("tpu")
    assert anygrad.get_backend() == backend


@non_cpu_only
def test_use_backend_nests_and_is_thread_local(backend):
    with pytest.raises(KeyError), anygrad.use_backend("numpy"), ThreadPoolExecutor(1) as pool:
        with anygrad.use_backend(backend):
            assert anygrad.ones(1).backend.name == backend
        assert anygrad.ones(1).device == "cpu"
        assert pool.submit(anygrad.get_backend).result() == backend
        raise KeyError
    assert anygrad.get_backend() == backend


@non_cpu_only
def test_results_are_on_the_operand_device():
    x = anygrad.ones(2, 2, requires_grad=True)
    with anygrad.use_backend("numpy"):
        y = anygrad.where(x > 0, x[[1, 0]] * [2.0, 3.0], 0).max(1).values
        y.sum().backward()
        results = [y, x.grad, x.new_ones(1), anygrad.rand_like(x), anygrad.tensor(x), x.nonzero()]
    assert {tensor.device for tensor in results} == {x.device}


@non_cpu_only
@pytest.mark.parametrize(
    "binary_op",
    [
        anygrad.add, anygrad.matmul, anygrad.eq, anygrad.Tensor.mul_,
        lambda a, b: anygrad.cat([a, b]), lambda a, b: anygrad.where(a > 0, b, b),
        lambda a, b: b[a.long()],
    ],
)  # fmt: skip
def test_device_mismatch_error_names_both_devices(binary_op):
    on_device, cpu = anygrad.ones(2), anygrad.ones(2, device="cpu")
    with pytest.raises(RuntimeError, match=r"different devices.*\.to\(device\)") as error:
        binary_op(on_device, cpu)
    assert "cpu" in str(error.value) and str(on_device.device) in str(error.value)


@non_cpu_only
def test_cpu_scalar_or_index_is_accepted_on_any_device():
    x = anygrad.tensor([1.0, 2.0])
    y = (x * anygrad.tensor(3.0, device="cpu"))[anygrad.tensor([1], device="cpu")]
    assert (y.tolist(), y.device) == ([6], x.device)


@non_cpu_only
@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_propagate_through_a_device_transfer(backend, create_graph):
    x = anygrad.tensor([1.0, 2.0], device="cpu", requires_grad=True)
    transferred = x.to(backend, anygrad.float64)
    assert transferred.to(transferred) is transferred and transferred.cpu().device == "cpu"
    (grad,) = anygrad.autograd.grad(transferred.square().sum(), x, create_graph=create_graph)
    assert (grad.tolist(), grad.device, grad.dtype) == ([2, 4], "cpu", anygrad.float32)


def test_cuda_transfers_to_the_gpu_or_raises_if_unavailable():
    x = anygrad.ones(1)
    if anygrad.cuda.is_available():
        assert x.cuda().is_cuda
    else:
        with pytest.raises(BackendUnavailableError, match="NVIDIA GPU"):
            x.cuda()
