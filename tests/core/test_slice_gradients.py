"""The gradients of many slices of one tensor are correct, and take time linear in their size."""

import math

import numpy as np
import pytest
from support import eager_and_compiled, to_numpy

import anygrad
from anygrad import autograd, func

KEYS = {
    "rows": [np.s_[t] for t in range(6)],
    "gaps and repeats": [np.s_[:, 3], np.s_[:, 1], np.s_[:, 3]],
    "elements": [np.s_[i, j] for i in (0, 4, 2) for j in (1, 4)],
    "overlaps": [np.s_[t : t + 3] for t in range(4)],
    "strides": [np.s_[::2], np.s_[1::2, 1:], np.s_[1:2], np.s_[..., ::3]],
    "empty": [np.s_[2:2], np.s_[:, :0]],
    "exceeds flush threshold": [np.s_[:t] for t in range(7)] * 3,
}


@eager_and_compiled
@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
def test_slice_first_and_second_derivatives_are_correct(keys, mode):
    x, weights = anygrad.rand(6, 5), np.zeros((6, 5))
    for i, key in enumerate(keys):
        weights[key] += i + 1

    def compute_loss(x):
        return sum(x[key].square().sum() * (i + 1) for i, key in enumerate(keys)) / 2

    first = mode(func.grad(compute_loss))(x)
    second = mode(func.grad(lambda x: func.grad(compute_loss)(x).sum()))(x)
    np.testing.assert_allclose(to_numpy(first), weights * to_numpy(x), rtol=1e-6)
    np.testing.assert_array_equal(to_numpy(second), weights)


@pytest.mark.parametrize("split", [lambda x: x.unbind(1), lambda x: x.chunk(50), list])
def test_slice_backward_allocates_no_full_size_zeros_per_slice(split, monkeypatch):
    x = anygrad.ones(50, 50, requires_grad=True)
    loss = sum(chunk.sum() for chunk in split(x * 2)[::2])
    allocated_sizes, zeros = [], x.backend.xp.zeros

    def record_zeros(shape, dtype):
        allocated_sizes.append(math.prod(shape))
        return zeros(shape, dtype=dtype)

    monkeypatch.setattr(x.backend.xp, "zeros", record_zeros)
    assert autograd.grad(loss, x)[0].sum().item() == 2500
    assert sum(allocated_sizes) <= x.numel()
