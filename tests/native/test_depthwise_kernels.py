"""Depthwise convolution kernels against the portable body and PyTorch."""

import numpy as np
import pytest
from native.kernel_helpers import install_guard_zones
from support import COMPILE_WARMUP_CALL_COUNT, to_numpy

import anygrad
from anygrad.backend.extern import ConvolutionOptions, ExternOp, TensorSpec
from anygrad.nn import functional as F
from anygrad_numpy.codegen import jit
from anygrad_numpy.kernels import depthwise

pytestmark = pytest.mark.backends("numpy")

OP_NAMES = ["convolution", "convolution_input_grad", "convolution_weight_grad"]
# The function, the input shape, the weight shape and the options other than `groups`.
CASES = [
    ("conv2d", (3, 19, 9, 15), (19, 1, 3, 3), {"padding": 1}),
    ("conv2d", (2, 8, 11, 16), (8, 1, 3, 3), {"padding": 1, "stride": 2}),
    ("conv2d", (5, 139, 7, 8), (139, 1, 7, 7), {"padding": 3}),
    ("conv2d", (1, 9, 1, 1), (9, 1, 3, 3), {"padding": 1}),
    ("conv2d", (2, 9, 4, 5), (9, 1, 3, 3), {"padding": (7, 9), "dilation": (6, 2)}),
    ("conv2d", (2, 9, 13, 14), (9, 1, 2, 1), {"stride": (3, 4), "dilation": 2}),
    ("conv2d", (2, 5, 9, 7), (15, 1, 3, 3), {"padding": 1}),
    ("conv1d", (1, 3, 431), (3, 1, 9), {"padding": 4}),
    ("conv1d", (11, 40), (11, 1, 11), {"stride": 4, "dilation": 2, "padding": 5}),
    ("conv3d", (2, 10, 5, 4, 7), (10, 1, 3, 2, 3), {"padding": 1, "stride": (2, 1, 1)}),
    ("conv_transpose2d", (2, 9, 5, 4), (9, 1, 3, 3), {"stride": 2, "output_padding": 1}),
]


def make_operands(input_shape, weight_shape, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in (input_shape, weight_shape)]


def make_differentiator(library, name, options):
    def differentiate(x, weight):
        groups = x.shape[1 - weight.ndim]
        output = getattr(library.nn.functional, name)(x, weight, groups=groups, **options)
        return output, *library.autograd.grad(output.sin().sum(), (x, weight))

    return differentiate


def make_leaves(library, arrays):
    return [library.tensor(array, requires_grad=True) for array in arrays]


def compute_portable_results(monkeypatch, function, arrays):
    with monkeypatch.context() as patch:
        patch.setenv("ANYGRAD_COMPILE", "0")
        results = function(*make_leaves(anygrad, [x.astype(np.float64) for x in arrays]))
    return list(map(to_numpy, results))


def assert_results_close(results, expected_results, tolerance=2e-5):
    for result, expected in zip(results, expected_results, strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max()
        np.testing.assert_allclose(to_numpy(result), expected, rtol=0, atol=tolerance * scale)


@pytest.fixture
def thread_count():
    previous = anygrad.get_num_threads()
    anygrad.set_num_threads(3)
    yield
    anygrad.set_num_threads(previous)


@pytest.mark.usefixtures("thread_count")
@pytest.mark.parametrize(("name", "input_shape", "weight_shape", "options"), CASES)
def test_kernels_match_the_portable_body(name, input_shape, weight_shape, options, monkeypatch):
    arrays = make_operands(input_shape, weight_shape)
    function = make_differentiator(anygrad, name, options)
    expected = compute_portable_results(monkeypatch, function, arrays)
    op_names = install_guard_zones(monkeypatch)
    assert_results_close(function(*make_leaves(anygrad, arrays)), expected)
    assert sorted(op_names) == OP_NAMES


@pytest.mark.parametrize(("name", "input_shape", "weight_shape", "options"), CASES)
def test_kernels_match_pytorch(name, input_shape, weight_shape, options):
    torch = pytest.importorskip("torch")
    arrays = make_operands(input_shape, weight_shape)
    expected = make_differentiator(torch, name, options)(*make_leaves(torch, arrays))
    results = make_differentiator(anygrad, name, options)(*make_leaves(anygrad, arrays))
    assert_results_close(results, [x.detach().numpy() for x in expected])


@pytest.mark.parametrize(("name", "input_shape", "weight_shape", "options"), [CASES[1], CASES[6]])
def test_compiled_function_calls_the_kernels(name, input_shape, weight_shape, options, monkeypatch):
    arrays = make_operands(input_shape, weight_shape)
    function = make_differentiator(anygrad, name, options)
    expected = compute_portable_results(monkeypatch, function, arrays)
    compiled, leaves = anygrad.compile(function, fullgraph=True), make_leaves(anygrad, arrays)
    for _ in range(COMPILE_WARMUP_CALL_COUNT):
        assert_results_close(compiled(*leaves), expected)
    assert all(f"{op_name} of" in compiled.explain() for op_name in OP_NAMES)


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_kernels_support_other_vector_widths(vector_bytes, monkeypatch):
    cpu = jit.get_host_cpu()._replace(vector_bytes=vector_bytes)
    make_plan = depthwise._Planner
    monkeypatch.setattr(depthwise, "_Planner", lambda *args: make_plan(*args[:-1], cpu))
    arrays = make_operands((2, 21, 5, vector_bytes), (21, 1, 3, 3))
    function = make_differentiator(anygrad, "conv2d", {"padding": 1})
    expected = compute_portable_results(monkeypatch, function, arrays)
    install_guard_zones(monkeypatch)
    assert_results_close(function(*make_leaves(anygrad, arrays)), expected)


def test_random_geometries_match_the_portable_body(monkeypatch):
    rng = np.random.default_rng(1)
    install_guard_zones(monkeypatch)
    for _ in range(8):
        kernel, stride, padding = rng.integers((1, 1, 0), (10, 4, 12)).tolist()
        width = kernel + int(rng.integers(20))
        arrays = make_operands((2, 9, 3, width), (9, 1, 2, kernel))
        options = {"stride": (1, stride), "padding": (1, padding)}
        function = make_differentiator(anygrad, "conv2d", options)
        expected = compute_portable_results(monkeypatch, function, arrays)
        assert_results_close(function(*make_leaves(anygrad, arrays)), expected)


def test_kernels_read_strided_operands(monkeypatch):
    def differentiate(x, weight):
        view = x[::2, 1:, ::3, 2:11].permute(0, 3, 1, 2)
        return make_differentiator(anygrad, "conv2d", {"padding": 1})(view, weight.mT)

    arrays = make_operands((4, 6, 23, 13), (9, 1, 3, 3))
    expected = compute_portable_results(monkeypatch, differentiate, arrays)
    install_guard_zones(monkeypatch)
    assert_results_close(differentiate(*make_leaves(anygrad, arrays)), expected)


def test_infinity_reaches_only_the_taps_that_read_it(monkeypatch):
    def differentiate(x, weight):
        output = F.conv2d(x, weight, groups=8)
        return output, *anygrad.autograd.grad(output.sum(), (x, weight))

    arrays = make_operands((1, 8, 5, 9), (8, 1, 3, 3))
    arrays[0][0, 0, 2, -1], arrays[0][0, 1, 0, 0] = np.inf, np.nan
    expected = compute_portable_results(monkeypatch, differentiate, arrays)
    assert_results_close(differentiate(*make_leaves(anygrad, arrays)), expected)


def test_long_weight_grad_sum_is_accurate():
    weight = anygrad.ones(2, 1, 1, requires_grad=True)
    F.conv1d(anygrad.full((1, 2, 3_000_001), 0.1), weight, groups=2).sum().backward()
    np.testing.assert_allclose(to_numpy(weight.grad), 300_000.1, rtol=1e-5)


def test_float64_second_order_gradients_and_vmap():
    def convolve(x, weight):
        return F.conv1d(x, weight, padding=1, groups=2)

    x, weight = make_leaves(anygrad, make_operands((2, 2, 4), (2, 1, 3), np.float64))
    assert anygrad.autograd.gradcheck(convolve, (x, weight))
    assert anygrad.autograd.gradgradcheck(convolve, (x, weight))
    batched = anygrad.vmap(convolve, in_dims=(0, None))(x, weight)
    np.testing.assert_allclose(to_numpy(batched), to_numpy(convolve(x, weight)), rtol=1e-12)


def test_weight_grad_workspace_is_bounded_for_a_long_kernel():
    shape, weight_shape = (4, 16384, 256), (256, 16383, 1)
    options = ConvolutionOptions((1,), (1,), (8191,), (8191,), 256)
    op = ExternOp("convolution_weight_grad", options, (weight_shape,))
    spec = TensorSpec(shape, (16384 * 256, 256, 1), "float32")
    assert depthwise.make_plan(op, (spec, spec), jit.get_host_cpu(), 2).workspace_bytes < 2**27
