"""`matrix_exp`, whose number of squarings depends on the values of its operand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compile_with_warmup, eager_and_compiled, to_numpy

import anygrad

GENERATOR = np.array([[0.0, -1.0], [1.0, 0.0]])


def make_rotations(angles):
    return np.cos(angles) * np.eye(2) + np.sin(angles) * GENERATOR


def compute_value_and_grad(x, output_grad):
    x = x.detach().requires_grad_()
    output = anygrad.matrix_exp(x)
    return output.detach(), *anygrad.autograd.grad(output, x, output_grad)


def test_one_graph_serves_every_norm():
    compiled = compile_with_warmup(anygrad.matrix_exp)
    for angles in ([0.0, 0.5], [1e-20, 1000.0], [30.0, 2.0]):
        angles = np.reshape(angles, (2, 1, 1))
        x = anygrad.tensor(angles * GENERATOR)
        for function in (compiled, anygrad.vmap(anygrad.matrix_exp)):
            assert_allclose(to_numpy(function(x)), make_rotations(angles), rtol=1e-11)


@eager_and_compiled
@pytest.mark.parametrize("scale", [0.0, 1e-30, 1.0, 1e30])
def test_gradient_is_accurate_for_any_output_grad(scale, mode):
    x, output_grad = anygrad.tensor(7 * GENERATOR), anygrad.tensor(scale * np.eye(2))
    _, grad = mode(compute_value_and_grad)(x, output_grad)
    assert_allclose(to_numpy(grad), scale * make_rotations(7.0).T, rtol=1e-12)


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2), (2, 0, 0)])
def test_empty_operand_has_an_empty_result_and_gradient(shape):
    x = anygrad.zeros(shape)
    assert [y.shape for y in compute_value_and_grad(x, x)] == [shape, shape]


def test_nan_affects_only_its_own_matrix():
    result = anygrad.matrix_exp(anygrad.tensor([[[np.nan]], [[3.0]]]))
    assert_allclose(to_numpy(result).ravel(), [np.nan, np.exp(3)], rtol=1e-6)
