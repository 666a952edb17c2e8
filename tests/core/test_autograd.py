"""`backward`, `grad` and the grad modes."""

import pytest

import anygrad
from anygrad.autograd import grad


@pytest.fixture
def x():
    return anygrad.tensor([1.0, 2.0], requires_grad=True)


def test_gradients_accumulate_until_zero_grad(x):
    for _ in range(2):
        (x * x).sum().backward()
    assert x.grad.tolist() == [4, 8]
    x.zero_grad(set_to_none=False)
    assert x.grad.tolist() == [0, 0]
    x.zero_grad()
    assert x.grad is None


def test_graph_is_freed_unless_retained(x):
    y = x.square().sum()
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        (y + x.sum()).backward()
    assert x.grad.tolist() == [4, 8]


def test_seed_gradient_is_validated_and_not_aliased(x):
    with pytest.raises(RuntimeError, match=r"\.sum\(\)"):
        x.backward()
    with pytest.raises(RuntimeError, match=r"\(3,\) for shape \(2,\)"):
        x.backward(anygrad.ones(3))
    seed = anygrad.tensor([3.0, 4.0])
    for _ in range(2):
        (x + 1).backward(seed)
    assert (x.grad.tolist(), seed.tolist()) == ([6, 8], [3, 4])


def test_backward_on_a_constant_raises(x):
    with pytest.raises(RuntimeError, match="does not require a gradient"):
        x.detach().sum().backward()


def test_grad_supports_intermediates_and_does_not_set_grad_attribute(x):
    hidden = x * 3
    grads = grad([hidden.square().sum(), hidden], [hidden, x], [None, anygrad.ones(2)])
    assert [g.tolist() for g in grads] == [[7, 13], [21, 39]]
    assert x.grad is None


def test_unused_input_raises_or_returns_none_or_zeros(x):
    unused = anygrad.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match="input 1"):
        grad(x.sum(), [x, unused])
    assert grad(x.sum(), unused, allow_unused=True) == (None,)
    assert grad(x.sum(), unused, materialize_grads=True)[0].tolist() == [0]


def test_backward_accumulates_only_into_inputs(x):
    other = anygrad.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="empty"):
        x.sum().backward(inputs=[])
    (x * other).sum().backward(inputs=[other])
    assert x.grad is None and other.grad.tolist() == [1, 2]


def test_retain_grad_persists_across_an_inplace_op_on_tensor_and_view(x):
    y = x * 1
    view = y[1:]
    y.retain_grad()
    view.retain_grad()
    y *= 2
    (view * 5).sum().backward()
    assert [t.grad.tolist() for t in (view, y, x)] == [[5], [0, 5], [0, 10]]


def test_create_graph_gives_a_third_derivative(x):
    (x**4).sum().backward(create_graph=True)
    (second,) = grad(x.grad.sum(), x, create_graph=True)
    assert grad(second.sum(), x)[0].tolist() == [24, 48]


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_uses_saved_values_after_data_is_rebound(x, create_graph):
    y = (x * x).sum()
    x.data = anygrad.zeros(2)
    assert grad(y, x, create_graph=create_graph)[0].tolist() == [2, 4]


def test_leaf_frozen_before_backward_gets_no_gradient(x):
    y = (x * 2).sum()
    x.requires_grad_(False)
    y.backward()
    assert x.grad is None


def test_grad_setter_rejects_a_mismatched_shape_dtype_or_type(x):
    for invalid_grad in (anygrad.ones(3), anygrad.ones(2).double(), [1, 1]):
        with pytest.raises(RuntimeError, match="as the grad of"):
            x.grad = invalid_grad


def test_grad_modes_nest_and_are_restored_after_an_exception(x):
    with pytest.raises(KeyError), anygrad.no_grad():
        with anygrad.enable_grad():
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad and not x[0].requires_grad
        raise KeyError
    with anygrad.set_grad_enabled(False):
        assert not anygrad.is_grad_enabled()
    assert anygrad.is_grad_enabled()


@pytest.mark.parametrize("decorator", [anygrad.no_grad, anygrad.no_grad()])
def test_no_grad_decorates_functions_and_generators(decorator):
    @decorator
    def yield_grad_modes():
        yield anygrad.is_grad_enabled()
        yield anygrad.is_grad_enabled()

    assert not decorator(anygrad.is_grad_enabled)()
    assert [(inner_mode, anygrad.is_grad_enabled()) for inner_mode in yield_grad_modes()] == [
        (False, True)
    ] * 2


def test_norm_of_order_below_one_has_a_finite_gradient_at_zero():
    x = anygrad.tensor([0.0, 4.0], requires_grad=True)
    assert grad(x.norm(0.5), x)[0].tolist() == [0, pytest.approx(1)]
