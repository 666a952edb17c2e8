"""Writes through views update the base, and give the correct gradient or raise."""

import operator
import random

import numpy as np
import pytest
from support import compile_with_warmup, to_numpy

import anygrad

SEEDS = range(40)
INITIAL_VALUES = np.random.default_rng(0).uniform(-1, 1, (3, 2, 4))


def make_random_view(rng, x):
    """Return a random view of `x`, using only syntax common to NumPy, PyTorch and anygrad."""
    if x.ndim < 2 or rng.random() < 0.2:
        return x[None] if rng.random() < 0.5 else x[..., None]
    axis = rng.randrange(x.ndim)
    size, leading_slices = x.shape[axis], (slice(None),) * axis
    return rng.choice(
        [
            lambda: x.mT,
            lambda: x[(*leading_slices, rng.randrange(size))],
            lambda: x[(*leading_slices, slice(rng.randrange(size), None, rng.randint(1, 2)))],
            lambda: x.reshape(-1, x.shape[-1]),  # A copy, if the strides allow no view.
        ]
    )()


def apply_random_write(rng, x, scalar):
    rng.choice(
        [
            lambda: operator.iadd(x, scalar),
            lambda: operator.imul(x, -0.5),
            lambda: operator.setitem(x, ..., scalar),
            lambda: operator.setitem(x, -1, 0.25),
            lambda: operator.setitem(x, [0], x[-1:] * 2 - scalar),
            lambda: operator.setitem(x, x > 0.1, scalar),
        ]
    )()


def run_program(seed, initial):
    """Apply random view ops and in-place writes, and return every tensor created."""
    rng, tensors = random.Random(seed), [initial * 1]
    for _ in range(14):
        x = rng.choice(tensors)
        if rng.random() < 0.55:
            tensors.append(make_random_view(rng, x))
        else:
            apply_random_write(rng, x, rng.choice(tensors).mean() + 0.3)
    return tensors


def compute_loss(tensors):
    return sum((i + 1) * (x * x + x).sum() for i, x in enumerate(tensors))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_match_numpy_in_value_and_gradient(seed):
    x = anygrad.tensor(INITIAL_VALUES, requires_grad=True)
    tensors = run_program(seed, x)
    for actual, expected in zip(tensors, run_program(seed, INITIAL_VALUES), strict=True):
        np.testing.assert_allclose(to_numpy(actual), expected, atol=1e-12, strict=True)
    compute_loss(tensors).backward()
    perturbation = np.random.default_rng(seed).standard_normal(INITIAL_VALUES.shape) * 1e-7
    loss_difference = compute_loss(run_program(seed, INITIAL_VALUES + perturbation)) - compute_loss(
        run_program(seed, INITIAL_VALUES - perturbation)
    )
    assert (to_numpy(x.grad) * perturbation).sum() * 2 == pytest.approx(loss_difference, rel=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_match_pytorch_to_second_order(seed):
    def compute_derivatives(library):
        x = library.tensor(INITIAL_VALUES, requires_grad=True)
        tensors = run_program(seed, x)
        (first,) = library.autograd.grad(compute_loss(tensors), x, create_graph=True)
        return [first, *library.autograd.grad((first * x).sum(), x)]

    for actual, expected in zip(
        compute_derivatives(anygrad), compute_derivatives(pytest.importorskip("torch")), strict=True
    ):
        np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), atol=1e-10)


@pytest.mark.parametrize("seed", SEEDS[:10])
def test_compiled_random_programs_match_eager(seed):
    def compute_grad_and_views(x):
        tensors = run_program(seed, x)
        return [
            *anygrad.autograd.grad(compute_loss(tensors), x),
            *(view.detach() for view in tensors),
        ]

    x = anygrad.tensor(INITIAL_VALUES, requires_grad=True)
    for actual, expected in zip(
        compile_with_warmup(compute_grad_and_views)(x), compute_grad_and_views(x), strict=True
    ):
        np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), atol=1e-10)


@pytest.fixture
def x():
    return anygrad.tensor([1.0, 2.0], requires_grad=True)


def test_leaf_is_writable_through_data_or_under_no_grad(x):
    x.data[0] = 5
    x.data *= 2
    with anygrad.no_grad():
        x[1:] -= 1
    assert x.tolist() == [10, 3] and x.is_leaf and x.requires_grad


def test_inplace_op_on_a_view_of_a_leaf_raises(x):
    with pytest.raises(RuntimeError, match="no_grad"):
        x[0].zero_()
    assert x.tolist() == [1, 2]


def test_existing_view_is_rebased_when_its_base_requires_grad(x):
    buffer = anygrad.zeros(3)
    tail = buffer[1:]
    buffer[:2] = x * 3
    tail.sum().backward()
    assert x.grad.tolist() == [0, 3]


def test_inplace_op_on_a_view_created_under_no_grad_raises(x):
    y = x * 1
    with anygrad.no_grad():
        view = y[:1]
    for target in (view, view[0]):
        with pytest.raises(RuntimeError, match="made under no_grad"):
            target.mul_(2)
    y *= 3
    assert view.tolist() == [3] and not view.requires_grad


def test_view_keeps_its_history_when_its_base_is_detached(x):
    y = x * 2
    view = y[:]
    y.detach_()
    view[0] = 0
    view.sum().backward()
    assert x.grad.tolist() == [0, 2]


def test_view_remains_valid_after_base_data_is_rebound(x):
    y = anygrad.zeros(2, 2)
    row = y[0]
    y.data = y.data.T
    row += x
    row.sum().backward()
    assert y.tolist() == [[1, 0], [2, 0]] and x.grad.tolist() == [1, 1]


def test_backward_detects_a_write_through_an_alias(x):
    y = (x * x).sum()
    x.data[:1].zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()
    assert x.grad is None


def test_write_to_an_expanded_tensor_raises():
    base = anygrad.ones(2)
    with pytest.raises(RuntimeError, match="clone"):
        base.expand(3, 2).add_(1)
    assert base.tolist() == [1, 1]


def test_view_semantics_are_independent_of_memory_order():
    source = np.arange(6.0).reshape(2, 3)
    x = anygrad.as_tensor(np.asfortranarray(source))
    flat = x.view(6)
    flat[1] = -1
    x[1, 0] = -3
    assert x.is_contiguous() and not x.T.is_contiguous()
    assert flat.tolist() == x.flatten().tolist() == [0, -1, 2, -3, 4, 5]


def test_empty_and_0d_views_are_writable():
    x, number = anygrad.ones(2, 3), anygrad.tensor(1.0)
    x[:0] = 5
    x[:, []] = 5
    x[x > 1] = anygrad.zeros(0)
    number[...] = 2
    number[None][0] += 1
    assert (x.sum().item(), number.item()) == (6, 3)
