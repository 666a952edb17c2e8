"""Accuracy of sums, scans, scatters and products of many equal terms, whose errors accumulate."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import eager_and_compiled, to_numpy

import anygrad
from anygrad.nn import functional as F

TERM = float(np.float32(0.1))
COUNT = 2**17 + 3  # No block size divides it.


def make_terms(*shape):
    return anygrad.full(shape, TERM)


def make_zero_index(count):
    return anygrad.zeros(count, dtype=anygrad.int64)


def compute_grad(function, *shape, dtype=None):
    x = anygrad.ones(shape, dtype=dtype, requires_grad=True)
    return anygrad.autograd.grad(function(x), x)[0]


@eager_and_compiled
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cumsum(0)[-1],
        lambda x: x[:, None].expand(-1, 2).cumsum(0)[-1, 1],
        lambda x: compute_grad(lambda w: (w.cumsum(0) * x).sum(), len(x))[0],
        lambda x: anygrad.cumulative_trapezoid(x)[-1] + x[0],
    ],
    ids=["cumsum", "outer axis", "gradient", "cumulative_trapezoid"],
)
def test_cumsum_of_a_million_elements_is_accurate(function, mode):
    actual = mode(function)(make_terms(10**6))
    assert actual.dtype == anygrad.float32 and actual.item() == pytest.approx(100_000, abs=0.01)


@eager_and_compiled
def test_long_products_are_accurate(mode):
    factor = float(np.float32(1.0001))
    x = anygrad.full((10_000,), factor)

    def compute_products(x):
        scattered = x.new_ones(1).scatter_reduce(0, make_zero_index(len(x)), x, "prod")
        return anygrad.stack([x.prod(), x.cumprod(0)[-1], scattered[0]])

    assert_allclose(to_numpy(mode(compute_products)(x)), [factor**10_000] * 3, rtol=1e-7)


@eager_and_compiled
def test_cumprod_stays_zero_although_later_factors_overflow(mode):
    x = anygrad.tensor([2.0, 0.0, *[1e30] * 30, math.inf])
    actual = to_numpy(mode(lambda x: x.cumprod(0))(x))
    np.testing.assert_array_equal(actual, [2, *[0] * 31, math.nan])


@eager_and_compiled
def test_long_logcumsumexp_is_accurate(mode):
    actual = mode(lambda x: x.logcumsumexp(0))(anygrad.zeros(4096))
    assert_allclose(to_numpy(actual), np.log(np.arange(1, 4097)), rtol=1e-7)


@eager_and_compiled
@pytest.mark.parametrize(
    ("shape", "view", "dims"),
    [
        ((1000, 3), lambda x: x, 0),
        ((4001, 64), lambda x: x, 0),
        ((COUNT, 2), lambda x: x, 0),
        ((COUNT, 3), lambda x: x[:, :2], (0, 1)),
        ((COUNT, 2), lambda x: x.t(), 1),
        ((COUNT, 1), lambda x: x.expand(-1, 2), 0),
        ((1, 2), lambda x: x.expand(COUNT, 2), 0),
        ((2, 4001, 2), lambda x: x, 1),
        ((11, 2, 11, 2, 11, 11, 2), lambda x: x, (0, 2, 4, 5)),
    ],
)
def test_sum_is_accurate_for_any_axis_and_layout(shape, view, dims, mode):
    x = make_terms(*shape)
    actual = mode(lambda x: view(x).sum(dims))(x)
    assert_allclose(to_numpy(actual), TERM * view(x).numel() / actual.numel(), rtol=1.5e-6)


@pytest.mark.parametrize("seed", range(20))
def test_sum_of_random_strided_views_equals_numpy(seed):
    rng = np.random.default_rng(seed)
    array = rng.standard_normal(rng.permutation([2, 3, 37, 41])).astype(np.float32)
    order = rng.permutation(4).tolist()
    key = tuple(slice(0, None, n) for n in rng.choice([1, 1, 2], 4))
    dims, keepdim = tuple(rng.permutation(4)[: rng.integers(1, 5)].tolist()), bool(seed % 2)
    actual = anygrad.tensor(array)[key].permute(order).sum(dims, keepdim)
    expected = array[key].transpose(order).sum(dims, np.float64, keepdims=keepdim)
    assert actual.shape == expected.shape
    assert_allclose(to_numpy(actual), expected, atol=5e-5)


@eager_and_compiled
@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: x.new_zeros(1).index_add(0, index, x),
        lambda x, index: x.new_zeros(1).scatter_add(0, index, x),
        lambda x, index: x.new_zeros(1).index_put([index], x, accumulate=True),
        lambda x, index: compute_grad(lambda w: (w.gather(0, index) * x).sum(), 1),
        lambda x, index: compute_grad(lambda w: (F.embedding(index, w).t() * x).sum(), 1, 2),
    ],
    ids=["index_add", "scatter_add", "index_put", "gather", "embedding"],
)
def test_scatter_add_to_one_element_is_accurate(function, mode):
    actual = mode(function)(make_terms(COUNT), make_zero_index(COUNT))
    assert_allclose(to_numpy(actual), TERM * COUNT, rtol=1e-7)


def test_weighted_bincount_is_accurate():
    actual = anygrad.bincount(make_zero_index(COUNT), make_terms(COUNT))
    assert actual.item() == pytest.approx(TERM * COUNT, rel=1e-7)


@eager_and_compiled
@pytest.mark.parametrize("count", [2, 8, 100])
def test_scatter_with_a_broadcast_index_adds_every_term(count, mode):
    def compute_index_add(x, index):
        constant = x.new_zeros(2).index_add(0, make_zero_index(count), x)
        return constant + x.new_zeros(2).index_add(0, index.expand(count), x)

    actual = mode(compute_index_add)(anygrad.ones(count), anygrad.tensor([1]))
    assert actual.tolist() == [count, count]


@eager_and_compiled
@pytest.mark.backends("numpy")
@pytest.mark.parametrize(("row_count", "column_count"), [(1, 1), (1, 4), (4, 1), (4, 4), (13, 19)])
def test_matmul_with_a_long_contraction_is_accurate(row_count, column_count, mode):
    size = 131_101  # A prime.
    actual = mode(anygrad.matmul)(make_terms(size, row_count).t(), make_terms(size, column_count))
    assert_allclose(to_numpy(actual), TERM * TERM * size, rtol=2e-5)


@eager_and_compiled
@pytest.mark.backends("numpy")
@pytest.mark.parametrize("shape", [(1, 2, 4, 5003), (7, 2, 61, 67), (67, 2, 13, 13)])
def test_conv_weight_gradient_is_accurate_for_large_inputs(shape, mode):
    def compute_weight_grad(x):
        return compute_grad(lambda weight: F.conv2d(x, weight).sum(), 4, 2, 3, 3)

    x = make_terms(*shape) + anygrad.rand(shape) / 1000
    windows = np.lib.stride_tricks.sliding_window_view(to_numpy(x), (3, 3), (2, 3))
    expected = np.broadcast_to(windows.sum((0, 2, 3), np.float64), (4, 2, 3, 3))
    assert_allclose(to_numpy(mode(compute_weight_grad)(x)), expected, rtol=1e-5)


@eager_and_compiled
def test_sparse_matmul_with_a_long_row_is_accurate(mode):
    sparse_row, dense = make_terms(1, COUNT).to_sparse(), anygrad.ones(COUNT, 2)
    assert_allclose(to_numpy(mode(anygrad.matmul)(sparse_row, dense)), TERM * COUNT, rtol=1e-7)


@eager_and_compiled
@pytest.mark.backends("numpy", "cupy")
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (anygrad.cov, 1),
        (lambda x: anygrad.corrcoef(anygrad.stack([x, -x]))[0, 1], -1),
        (lambda x: x.new_ones(1).scatter_reduce(0, make_zero_index(len(x)), x, "mean"), 1),
        (lambda x: compute_grad(lambda w: w.expand(len(x)).amax(), 1, dtype=x.dtype), 1),
    ],
    ids=["cov", "corrcoef", "scatter_reduce", "amax"],
)
def test_float16_counts_do_not_overflow(function, expected, mode):
    actual = mode(function)((anygrad.arange(2**17) % 2 * 2).half())
    assert (actual.dtype, actual.item()) == (anygrad.float16, expected)
