"""Pooling and interpolation kernels against the portable body and PyTorch."""

import gc
from functools import partial

import numpy as np
import pytest
from native.kernel_helpers import install_guard_zones
from support import compile_with_warmup, to_numpy

import anygrad
from anygrad.nn import functional as F
from anygrad_numpy.codegen.command_list import CommandList
from anygrad_numpy.kernels import eager

pytestmark = pytest.mark.backends("numpy")

SIGNAL, IMAGE, VOLUME = (7, 5, 241), (3, 37, 9, 11), (2, 19, 5, 7, 8)
# The function, the input shape and the options.
CASES = [
    ("max_pool2d", IMAGE, {"kernel_size": 2}),
    ("max_pool2d", IMAGE, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ("max_pool1d", SIGNAL, {"kernel_size": 3, "stride": 1, "dilation": 4}),
    ("max_pool3d", VOLUME, {"kernel_size": (2, 3, 2), "stride": (3, 1, 2)}),
    ("adaptive_max_pool2d", IMAGE, {"output_size": (4, 13)}),
    ("avg_pool2d", IMAGE, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ("avg_pool2d", IMAGE, {"kernel_size": 3, "padding": 1, "count_include_pad": False}),
    ("avg_pool3d", VOLUME, {"kernel_size": 2, "divisor_override": -3}),
    ("adaptive_avg_pool2d", (5, 1, 41, 43), {"output_size": 7}),
    ("interpolate", IMAGE, {"scale_factor": 2}),
    ("interpolate", IMAGE, {"size": (4, 17), "mode": "nearest-exact"}),
    ("interpolate", IMAGE, {"size": (9, 23), "mode": "bilinear", "align_corners": True}),
    ("interpolate", IMAGE, {"size": (4, 5), "mode": "bicubic", "antialias": True}),
    ("interpolate", SIGNAL, {"scale_factor": 1.7, "mode": "linear"}),
]
each_case = pytest.mark.parametrize(("name", "shape", "options"), CASES)


def make_input(shape, dtype=np.float32):
    """Return values with many ties."""
    return np.random.default_rng(0).integers(-9, 9, shape).astype(dtype) / 4


def make_differentiator(library, name, options):
    def differentiate(x):
        output = getattr(library.nn.functional, name)(x, **options)
        return output, *library.autograd.grad(output.sin().sum(), x)

    return differentiate


def call_portable_body(monkeypatch, function, *args):
    with monkeypatch.context() as patch:
        patch.setenv("ANYGRAD_COMPILE", "0")
        return list(map(to_numpy, function(*args)))


def assert_results_close(results, expected_results):
    for result, expected in zip(results, expected_results, strict=True):
        np.testing.assert_allclose(to_numpy(result), expected, rtol=1e-5, atol=2e-5)


@each_case
def test_kernels_match_the_portable_body(name, shape, options, monkeypatch):
    x = anygrad.tensor(make_input(shape), requires_grad=True)
    function = make_differentiator(anygrad, name, options)
    expected = call_portable_body(monkeypatch, function, x)
    op_names = install_guard_zones(monkeypatch)
    assert_results_close(function(x), expected)
    assert sum(op_name.startswith("pooling") for op_name in op_names) == 2


@each_case
def test_kernels_match_pytorch(name, shape, options):
    torch, array = pytest.importorskip("torch"), make_input(shape, np.float64)
    expected = make_differentiator(torch, name, options)(torch.tensor(array, requires_grad=True))
    results = make_differentiator(anygrad, name, options)(anygrad.tensor(array, requires_grad=True))
    assert_results_close(results, [x.detach().numpy() for x in expected])


@pytest.mark.parametrize(("name", "shape", "options"), [CASES[1], CASES[11]])
def test_compiled_function_matches_eager(name, shape, options):
    x = anygrad.tensor(make_input(shape), requires_grad=True)
    function = make_differentiator(anygrad, name, options)
    assert_results_close(compile_with_warmup(function)(x), list(map(to_numpy, function(x))))


@pytest.mark.parametrize(("name", "shape", "options"), [CASES[1], CASES[5], CASES[11]])
def test_second_order_and_batched_gradients(name, shape, options, monkeypatch):
    def differentiate(x):
        output = getattr(F, name)(x, **options)
        (x_grad,) = anygrad.autograd.grad(output.sin().sum(), x, create_graph=True)
        (second_grad,) = anygrad.autograd.grad(x_grad.square().sum(), x, retain_graph=True)
        output_grads = anygrad.stack([output, output.cos()]).detach()
        batched_grad = anygrad.vmap(lambda g: anygrad.autograd.grad(output, x, g)[0])(output_grads)
        return (
            x_grad,
            second_grad,
            batched_grad,
            anygrad.vmap(partial(getattr(F, name), **options))(x[None]),
        )

    x = anygrad.tensor(make_input(shape, np.float64), requires_grad=True)
    assert_results_close(differentiate(x), call_portable_body(monkeypatch, differentiate, x))


def test_max_pool_of_a_strided_view_with_non_finite_values(monkeypatch):
    def pool(x):
        return F.max_pool2d(x[:, 1:, ::2, 3:].permute(0, 3, 1, 2), 3, 2, 1, return_indices=True)

    array = make_input((3, 14, 25, 22))
    array[0, :5], array[1, 3:6, 4:9, ::2], array[2, 7] = -np.inf, np.nan, np.inf
    expected = call_portable_body(monkeypatch, pool, anygrad.tensor(array))
    op_names = install_guard_zones(monkeypatch)
    np.testing.assert_equal(list(map(to_numpy, pool(anygrad.tensor(array)))), expected)
    assert "pooling_max" in op_names


def test_result_is_channels_last_and_accepts_view():
    output = F.interpolate(anygrad.tensor(make_input(IMAGE)), scale_factor=2)
    assert output.numpy().strides[1] == output.element_size()
    np.testing.assert_array_equal(to_numpy(output.view(3, -1)), to_numpy(output).reshape(3, -1))


def test_tables_of_many_input_lengths_are_not_all_cached():
    def pool_lengths(lengths):
        for length in lengths:
            assert F.max_pool1d(anygrad.ones(1, 16, length), 3, 1).sum() == 16 * (length - 2)

    def count_large_command_lists():
        command_lists = (x for x in gc.get_objects() if type(x) is CommandList)
        return sum(x.commands.nbytes > eager._MAX_SMALL_COMMAND_BYTES for x in command_lists)

    capacity, initial_count = eager._MAX_CACHED_LARGE_COMMANDS, count_large_command_lists()
    pool_lengths(range(600, 600 + 2 * capacity))
    assert capacity <= count_large_command_lists() <= initial_count + capacity
    pool_lengths([600])  # Its commands were evicted.
