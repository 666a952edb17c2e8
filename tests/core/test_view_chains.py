"""A long chain of views has a bounded cost, and selects the same elements."""

import math
import random

import numpy as np
import pytest
from support import eager_and_compiled, to_numpy

import anygrad
from anygrad import func
from anygrad.core.engine import traverse_nodes

ROUND_TRIPS = {
    "view and transpose": lambda h: h.view(6, 4).t().t().view(4, 6),
    "unsqueeze and transpose": lambda h: h.t().unsqueeze(0).transpose(1, 2).squeeze(0),
    "new axis and select": lambda h: h[None][0, :],
}


@pytest.mark.parametrize("round_trip", ROUND_TRIPS.values(), ids=ROUND_TRIPS)
def test_repeated_writes_keep_view_ops_and_tape_growth_bounded(round_trip):
    x = anygrad.ones(4, 6, requires_grad=True)
    h, iteration_count = x * 2, 100
    for _ in range(iteration_count):
        h = round_trip(h)
        h += 1
        assert len(h._view_ops) <= 8
    assert len(list(traverse_nodes([h.grad_fn]))) < 25 * iteration_count
    h.sum().backward()
    assert h.tolist() == [[102] * 6] * 4 and x.grad.tolist() == [[2] * 6] * 4


def make_random_view(rng, tensor, array):
    """Return the same random view of `tensor` and of the NumPy `array`."""
    choice = rng.random()
    if choice < 0.3:
        axes = rng.sample(range(array.ndim), array.ndim)
        return tensor.permute(axes), array.transpose(axes)
    if choice < 0.5:
        key = tuple(slice(rng.randint(0, n > 2), None, rng.choice([1, 1, 2])) for n in array.shape)
        return tensor[key], array[key]
    first = rng.choice([n for n in range(1, 7) if array.size % n == 0])
    shape = rng.choice([(first, -1), (-1, 1, first), (-1,), (*array.shape[:3], -1)])
    if math.prod(shape[:-1]) > 0 and np.shares_memory(array.reshape(shape), array):
        return tensor.view(shape), array.reshape(shape)
    return tensor, array


@pytest.mark.parametrize("seed", range(20))
def test_random_chains_match_numpy(seed):
    rng, expected = random.Random(seed), np.arange(1260.0).reshape(6, 5, 7, 6)
    x = anygrad.tensor(expected, requires_grad=True)
    view, array = (base := x * 1), expected
    for _ in range(40):
        view, array = make_random_view(rng, view, array)
        np.testing.assert_array_equal(to_numpy(view), array, strict=True)
        assert view.is_contiguous() == array.flags.c_contiguous
    view *= -1
    array *= -1
    base.sum().backward()
    np.testing.assert_array_equal(to_numpy(base), expected)
    np.testing.assert_array_equal(to_numpy(x.grad), np.copysign(1, expected))


def test_simplification_preserves_expanded_and_empty_views():
    expanded, empty = anygrad.arange(3.0)[1:].expand(4, 2), anygrad.ones(3, 2)[:0]
    for _ in range(11):
        expanded, empty = expanded.t(), empty.t()
    assert expanded.tolist() == [[1] * 4, [2] * 4] and empty.tolist() == [[], []]
    with pytest.raises(RuntimeError, match="clone"):
        expanded.add_(1)


@eager_and_compiled
def test_long_view_chain_on_a_view_argument_is_correct(mode):
    def transpose_repeatedly(x):
        for _ in range(11):
            x = x.t()
        return x

    function, data = mode(lambda x: transpose_repeatedly(x) * 1), anygrad.randn(3, 2, 4)
    for index in range(3):
        assert function(data[index]).tolist() == data[index].t().tolist()
    assert mode(func.vmap(transpose_repeatedly))(data).tolist() == data.mT.tolist()


@pytest.mark.parametrize(
    "make_view", [lambda h: h.t().detach(), lambda h: h.t_(), lambda h: h[None][0].t()]
)
def test_view_chain_is_bounded_on_a_detached_noncontiguous_base(make_view):
    base = anygrad.arange(12.0).view(3, 4)
    h = base[:, 1:].detach()
    for _ in range(30):
        h = make_view(h)
        h[0, 0] += 1
    assert len(h._view_ops) <= 12 and h.tolist() == base[:, 1:].tolist()
    assert base[0].tolist() == [0, 31, 2, 3]
