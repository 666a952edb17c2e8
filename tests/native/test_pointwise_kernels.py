"""Elementwise functions of large operands run as one kernel, with NumPy's results."""

import subprocess
import sys

import numpy as np
import pytest
from native.kernel_helpers import GUARD_BYTES, POISON
from support import to_numpy

import anygrad
import anygrad.nn.functional as F
from anygrad.backend.config import settings
from anygrad.core.errors import ShapeError
from anygrad_numpy.codegen import jit
from anygrad_numpy.kernels import eager, pointwise_eager

pytestmark = pytest.mark.backends("numpy")

SPECIAL_VALUES = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-40, 3.0, -3.0, 6.0, 50.0, -50.0]
ACTIVATIONS = {
    **{name: lambda f, x, name=name: getattr(f, name)(x) for name in [
        "relu", "relu6", "leaky_relu", "elu", "celu", "selu", "gelu", "silu", "mish", "softplus",
        "hardtanh", "hardsigmoid", "hardswish", "sigmoid", "tanh", "logsigmoid",
    ]},
    "tanh_gelu": lambda f, x: f.gelu(x, approximate="tanh"),
    "cube": lambda f, x: x**3,
    "reuse": lambda f, x: (x * 0.5).clamp_min(-1.0) * x + x,
}  # fmt: skip


@pytest.fixture
def kernel_results(monkeypatch):
    """Surround each result with guard zones. Return the results of the kernels as they run."""
    run_call, results, allocations = pointwise_eager.PointwiseCall.run, [], []

    def allocate_guarded_bytes(size):
        allocations.append(np.full(size + 2 * GUARD_BYTES, POISON, np.uint8))
        return allocations[-1][GUARD_BYTES:-GUARD_BYTES]

    def run_guarded(call, arrays, scalars):
        results.append(run_call(call, arrays, scalars))
        for memory in allocations:
            assert (memory[:GUARD_BYTES] == POISON).all() and (
                memory[-GUARD_BYTES:] == POISON
            ).all()
        allocations.clear()
        return results[-1]

    monkeypatch.setattr(eager, "allocate_aligned_bytes", allocate_guarded_bytes)
    monkeypatch.setattr(pointwise_eager.PointwiseCall, "run", run_guarded)
    return results


def call_fused(function, *args):
    backend = anygrad.backend.resolve_backend("cpu")
    return backend.call(backend.xp.fuse_pointwise, function, *args)


def make_array(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def make_channels_last_array():
    """Return a (5, 37, 27, 29) array that starts with `SPECIAL_VALUES`."""
    array = make_array(5, 27, 29, 37) * 3
    array.flat[: len(SPECIAL_VALUES)] = SPECIAL_VALUES
    return array.transpose(0, 3, 1, 2)


def compute_masked_affine(xp, a, b, keep, scale):
    return xp.where(keep, a * (1.0 - scale) + b, -b) / 3.0, xp.where(keep, a, b) > scale


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "make_operands",
    [
        lambda make: (make(70_001), make(70_001)),
        lambda make: (make(1009, 37), make(37)),
        lambda make: (make(1009, 37), make(1009, 1)),
        lambda make: (make(9001, 3), make(3)),
        lambda make: (make(30_011, 1), make()),
        lambda make: (make(3, 131, 67), make(3, 67, 131).transpose(0, 2, 1)),
        lambda make: (make(211, 133)[::-1, ::-1], make(422, 266)[::2, 1::2]),
        lambda make: (make(7, 9, 11, 5, 13)[:, 1:, 1:, 1:, 1:], make(7, 1, 10, 1, 12)),
    ],
)
def test_kernel_equals_numpy_on_every_layout(kernel_results, monkeypatch, make_operands, dtype):
    monkeypatch.setattr(settings, "thread_count", 3)
    a, b = make_operands(lambda *shape: make_array(*shape, dtype=dtype))
    keep = np.asarray(b > -0.5)
    for scale in (0.1, -0.7):
        actual = call_fused(compute_masked_affine, a, b, keep, scale)
        assert actual is kernel_results[-1]
        for result, expected in zip(
            actual, compute_masked_affine(np, a, b, keep, scale), strict=True
        ):
            np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x, y, scale: x * x - xp.sum(x),
        lambda xp, x, y, scale: x * x + x[::-1],
        lambda xp, x, y, scale: x * x * x.shape[0],
        lambda xp, x, y, scale: x * x if scale == 2.0 else x + x,
        lambda xp, x, y, scale: x * x + xp.astype(y, xp.float64),
        lambda xp, x, y, scale: (x > 0) * x,
        lambda xp, x, y, scale: xp.exp(y),
    ],
)
def test_function_without_an_equivalent_kernel_runs_on_numpy(kernel_results, function):
    args = make_array(2**17), make_array(1), 0.5
    expected = function(anygrad.backend.resolve_backend("cpu").xp, *args)
    np.testing.assert_array_equal(call_fused(function, *args), expected, strict=True)
    assert not kernel_results


def test_mismatched_shapes_raise_the_usual_error():
    with pytest.raises(ShapeError, match="add cannot be applied"):
        anygrad.ones(2**17) + anygrad.ones(3)


def test_new_sizes_and_scalars_compile_nothing(kernel_results, monkeypatch):
    anygrad.ones(2**17) * 0.5
    monkeypatch.setattr(jit, "compile_module", None)
    assert (anygrad.ones(3, 2**17 + 1) * 0.25).unique().tolist() == [0.25]
    assert len(kernel_results) == 2


def compute_value_and_grad(library, function, array):
    x = library.from_numpy(array).requires_grad_()
    output = function(library.nn.functional, x)
    (grad,) = library.autograd.grad(output, x, library.from_numpy(np.abs(array).clip(0.5, 2)))
    return output.detach().numpy(), grad.numpy()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_equals_the_portable_body_and_keeps_memory_order(
    kernel_results, monkeypatch, name
):
    array = make_channels_last_array()
    actual = compute_value_and_grad(anygrad, ACTIVATIONS[name], array)
    assert len(kernel_results) >= 3 and {x.strides for x in kernel_results} == {array.strides}
    kernel_results.clear()
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    expected = compute_value_and_grad(anygrad, ACTIVATIONS[name], array)
    assert not kernel_results
    for result, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, reference, rtol=1e-5, atol=2e-6)


def test_activations_equal_pytorch():
    torch, array = pytest.importorskip("torch"), make_array(2**17 + 3) * 3
    for name, function in ACTIVATIONS.items():
        results = (compute_value_and_grad(x, function, array) for x in (anygrad, torch))
        for actual, expected in zip(*results, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=5e-6, err_msg=name)


def test_large_activation_supports_transforms_and_compilation():
    x = anygrad.from_numpy(make_array(2, 2**16))
    compute_grad = anygrad.func.grad(lambda x: F.silu(x).sum())
    gate = x.sigmoid()
    expected = gate * (1 + x * (1 - gate))
    compiled = anygrad.compile(compute_grad, fullgraph=True)
    for actual in [anygrad.vmap(compute_grad)(x), *(compiled(x) for _ in range(3))]:
        assert anygrad.allclose(actual, expected, atol=1e-6)
    second = anygrad.func.grad(lambda x: compute_grad(x).sum())(x)
    assert anygrad.allclose(second, gate * (1 - gate) * (2 + x * (1 - 2 * gate)), atol=1e-6)


def test_dropout_keeps_its_mask_bits(kernel_results, monkeypatch):
    def apply_dropout():
        anygrad.manual_seed(3)
        return compute_value_and_grad(anygrad, lambda f, x: f.dropout(x, 0.3), array)

    array = make_channels_last_array()
    actual = apply_dropout()
    assert actual[0].strides == array.strides and len(kernel_results) >= 2
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    np.testing.assert_array_equal(actual, apply_dropout())


@pytest.mark.parametrize("dtype", [anygrad.float32, anygrad.float64])
def test_large_draw_has_the_bits_of_numpy(kernel_results, monkeypatch, dtype):
    def draw_samples():
        anygrad.manual_seed(2**63 - 5)
        return [to_numpy(anygrad.rand(size, 257, dtype=dtype)) for size in (257, 1, 259)]

    monkeypatch.setattr(settings, "thread_count", 3)
    actual = draw_samples()
    assert len(kernel_results) == 2
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    np.testing.assert_equal(actual, draw_samples())


def test_inplace_ops_keep_memory_order(kernel_results):
    array = np.nan_to_num(make_channels_last_array(), posinf=1, neginf=-1)
    x = anygrad.from_numpy(array).requires_grad_()
    output = x * 2.0
    output += x
    F.silu(output.relu_(), inplace=True)
    assert {x.strides for x in kernel_results} == {array.strides}
    expected = F.silu((x * 2.0 + x).relu())
    grads = [anygrad.autograd.grad(y.sum(), x)[0] for y in (output, expected)]
    assert anygrad.equal(output, expected) and anygrad.equal(*grads)


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_kernel_is_correct_for_other_vector_widths(kernel_results, monkeypatch, vector_bytes):
    def compute_product(xp, a, b):  # A new function, so no cached kernel applies.
        return xp.sqrt(xp.abs(a)) / b

    cpu = jit.get_host_cpu()._replace(vector_bytes=vector_bytes)
    monkeypatch.setattr(jit, "get_host_cpu", lambda: cpu)
    a = make_array(67, 301)
    for b in (make_array(301), make_array(301, 67).T):
        np.testing.assert_array_equal(call_fused(compute_product, a, b), compute_product(np, a, b))
    assert len(kernel_results) == 2


def test_copy_changes_memory_order(kernel_results):
    array = make_channels_last_array()
    result = anygrad.from_numpy(array).clone().numpy()
    assert len(kernel_results) == 1
    assert result.flags.c_contiguous and result.tobytes() == array.tobytes()


def test_backward_keeps_memory_order_unless_the_leaf_has_another():
    array, hook_grads = np.nan_to_num(make_channels_last_array()), []
    leaves = [anygrad.from_numpy(x).requires_grad_() for x in (array, np.ascontiguousarray(array))]
    output = leaves[0] + leaves[1]
    output.register_hook(lambda grad: hook_grads.append(grad.numpy()))
    output.backward(anygrad.from_numpy(array))
    grads = [*hook_grads, *(leaf.grad.numpy() for leaf in leaves)]
    assert grads[0].strides == grads[1].strides == array.strides and grads[2].flags.c_contiguous
    assert all(np.array_equal(x, array) and not np.shares_memory(x, array) for x in grads)


def test_small_ops_do_not_load_llvm():
    program = """if True:
        import sys, anygrad
        x = anygrad.randn(64, 64, requires_grad=True)
        for _ in range(20):
            (anygrad.nn.functional.gelu(x).relu() * x + x).sum().backward()
        assert "llvmlite" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
