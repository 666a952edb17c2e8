"""Values and gradients at ties, poles and tails, which the op table's operands do not cover."""

import math

import numpy as np
import pytest
from support import to_numpy

import anygrad
from anygrad.ops.windows import extract_windows, overlap_add

INF, NAN = math.inf, math.nan

VALUES = [
    (anygrad.erfc, [-INF, 10, 26, INF], [2, math.erfc(10), math.erfc(26), 0]),
    (anygrad.erfinv, [-1, 0, 1e-12, 1, 2], [-INF, 0, 1e-12 * math.sqrt(math.pi) / 2, INF, NAN]),
    (anygrad.special.ndtri, [0, 1e-300, 0.5, 1], [-INF, -37.0470962993612, 0, INF]),
    (anygrad.special.log_ndtr, [-40, 10], [-804.6084420137538, -7.619853024160526e-24]),
    (anygrad.lgamma, [-2, 0, 1, 1e-300, 1e200], [INF, INF, 0, *map(math.lgamma, (1e-300, 1e200))]),
    (anygrad.digamma, [-2, 0, 1, INF], [NAN, -INF, -np.euler_gamma, INF]),
    (lambda x: x.sort(descending=True).values, [1, NAN, INF], [NAN, INF, 1]),
    (lambda x: x.fmod(3), [-7, 7, 1e17], [-1, 1, 1]),
]


@pytest.mark.parametrize(("function", "inputs", "expected"), VALUES)
def test_edge_case_value_matches_expected(function, inputs, expected):
    actual = function(anygrad.tensor(inputs, dtype=anygrad.float64))
    np.testing.assert_allclose(to_numpy(actual), expected, rtol=1e-12)


GRADIENTS = [
    (anygrad.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
    (anygrad.det, [[1, 0], [0, 1]], [[1, 0], [0, 1]]),
    (anygrad.linalg.svdvals, [[1, 0], [0, 1]], [[1, 0], [0, 1]]),
    (anygrad.linalg.eigvalsh, [[1, 0], [0, 1]], [[1, 0], [0, 1]]),
    (anygrad.linalg.pinv, [[1, 0], [0, 1]], [[-1, -1], [-1, -1]]),
    (anygrad.median, [3, 1, 3], [0.5, 0, 0.5]),
    (lambda x: anygrad.cdist(x, x), [[1, 2]] * 26, [[0, 0]] * 26),
    (lambda x: x.logaddexp(-INF), [-INF, 0], [0, 1]),
    (lambda x: x[:1].scatter_reduce(0, [0, 0], x[1:], "amax"), [0, 2, 2], [0, 0.5, 0.5]),
    (lambda x: x[:1].scatter(0, [0, 0], x[1:]), [0, 5, 7], [0, 0, 1]),
]


@pytest.mark.parametrize(("function", "inputs", "expected"), GRADIENTS)
def test_edge_case_gradient_matches_expected(function, inputs, expected):
    x = anygrad.tensor(inputs, dtype=anygrad.float64, requires_grad=True)
    function(x).sum().backward()
    np.testing.assert_allclose(to_numpy(x.grad), expected, atol=1e-12)


def test_overlap_add_and_extract_windows_are_adjoint():
    x = anygrad.arange(7.0, requires_grad=True)
    windows = extract_windows(x, 0, 2, 2, 3)
    assert windows.tolist() == [[0, 3], [2, 5]]
    total = overlap_add(windows, 0, 7, 2, 3)
    assert total.tolist() == [0, 0, 2, 3, 0, 5, 0]
    total.backward(x.detach() + 1)
    assert x.grad.tolist() == [1, 0, 3, 4, 0, 6, 0]


def test_compiled_solver_call_follows_its_operand():
    invert = anygrad.compile(lambda x: x.inverse(), fullgraph=True)
    assert [invert(anygrad.eye(1) * 2**n).item() for n in range(5)] == [2**-n for n in range(5)]
