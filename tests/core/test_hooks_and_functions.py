"""Tensor hooks, autograd.Function, gradcheck and anomaly detection."""

import gc
import inspect
import weakref

import numpy as np
import pytest
from support import eager_and_compiled, to_numpy

import anygrad
from anygrad import autograd, func
from anygrad.autograd.function import once_differentiable
from anygrad.compiler import CompileWarning


def make_leaf(data, dtype=None):
    return anygrad.tensor(data, dtype, requires_grad=True)


class Exp(autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Power(autograd.Function):
    @staticmethod
    def forward(x, n=3):
        return x**n

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.n = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.n * ctx.saved_tensors[0] ** (ctx.n - 1), None


class Reverse(autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def make_custom_function(forward, backward):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (autograd.Function,), members).apply


def test_hooks_run_in_order_on_the_accumulated_gradient():
    x, hook_grads = make_leaf([1.0, 2.0]), []
    h = x * 3
    h.retain_grad()
    h.register_hook(lambda grad: hook_grads.append(grad.tolist()))
    h.register_hook(lambda grad: grad * 10)
    x.register_hook(lambda grad: grad + 1)
    (h.sum() + h[0] + h[1] * 2 + x[0]).backward()
    assert hook_grads == [[2, 3]]
    assert (h.grad.tolist(), x.grad.tolist()) == ([20, 30], [62, 91])


def test_inplace_hook_does_not_affect_other_gradients_and_is_removable():
    a, b = make_leaf([1.0]), make_leaf([1.0])
    with a.register_hook(lambda grad: grad.mul_(5)):
        assert [g.item() for g in autograd.grad(a + b, [a, b])] == [5, 1]
        assert autograd.grad(a + b, b)[0].item() == 1
    assert autograd.grad(a + b, a)[0].item() == 1


def test_invalid_hooks_raise():
    with pytest.raises(RuntimeError, match="requires no gradient"):
        anygrad.ones(2).register_hook(print)
    x = make_leaf([1.0, 2.0])
    x.register_hook(lambda grad: grad.sum())
    with pytest.raises(RuntimeError, match=r"shape \(2,\).*shape \(\)"):
        x.sum().backward()
    assert x.grad is None


def test_hook_registered_after_compilation_takes_effect():
    w = make_leaf([1.0])
    step = anygrad.compile(lambda: autograd.grad((w * 2).sum(), w)[0])
    assert [step().item() for _ in range(5)] == [2] * 5
    with w.register_hook(lambda grad: grad * 10), pytest.warns(CompileWarning, match="hook"):
        assert [step().item() for _ in range(5)] == [20] * 5
    assert [step().item() for _ in range(5)] == [2] * 5


def test_hook_on_a_compiled_output_runs_on_every_call():
    @anygrad.compile
    def forward(x):
        y = x * 2
        y.register_hook(lambda grad: grad * 10)
        return y

    x = make_leaf([1.0])
    with pytest.warns(CompileWarning, match="hook"):
        assert [autograd.grad(forward(x), x)[0].item() for _ in range(5)] == [20] * 5


@eager_and_compiled
def test_custom_functions_give_correct_gradients_in_a_step(mode):
    w = make_leaf([0.0, 2.0])

    @mode
    def train_step():
        w.grad = None
        loss = (Exp.apply(w) + Power.apply(Reverse.apply(w), n=2)).sum()
        loss.backward()
        return loss

    assert train_step().item() == pytest.approx(5 + np.exp(2))
    assert w.grad.tolist() == pytest.approx([1, np.exp(2) - 4])


def test_custom_function_in_a_compiled_forward_supports_later_backward():
    forward, x = anygrad.compile(lambda x: Reverse.apply(x) * 2), make_leaf([1.0])
    with pytest.warns(CompileWarning):
        assert [autograd.grad(forward(x), x)[0].item() for _ in range(5)] == [-2] * 5


@pytest.mark.parametrize("apply", [Exp.apply, Power.apply])
def test_custom_functions_support_double_backward_and_transforms(apply):
    x = make_leaf([0.5, -1.0], anygrad.float64)
    assert autograd.gradcheck(apply, x) and autograd.gradgradcheck(apply, x)
    derivative = to_numpy(autograd.grad(apply(x).sum(), x)[0])
    np.testing.assert_allclose(to_numpy(func.vmap(func.grad(apply))(x)), derivative)
    np.testing.assert_allclose(to_numpy(func.jacfwd(apply)(x)), np.diag(derivative))


@pytest.mark.parametrize("materialize_grads", [True, False])
def test_multiple_outputs_share_one_backward_call(materialize_grads):
    calls = []

    def forward(ctx, x, y, label):
        ctx.set_materialize_grads(materialize_grads)
        flag = x * 0
        ctx.mark_non_differentiable(flag)
        return x * 2, x * y, flag, label

    def backward(ctx, *grads):
        calls.append((ctx.needs_input_grad, [g if g is None else g.item() for g in grads]))
        return grads[0] * 2, None, None

    x = make_leaf([1.0])
    double, _, flag, label = make_custom_function(forward, backward)(x, anygrad.ones(1), "a")
    (double * 3 + double).backward()
    unused = 0 if materialize_grads else None
    assert calls == [((True, False, False), [4, unused, unused, None])]
    assert (x.grad.item(), flag.requires_grad, label) == (8, False, "a")


def test_mark_dirty_rebases_the_input_history():
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x.exp_()

    x = make_leaf([0.0, 1.0])
    y = x * 1
    make_custom_function(forward, Exp.backward)(y[1:])
    y.sum().backward()
    assert x.grad.tolist() == pytest.approx([1, np.e])


def test_mutating_an_identity_function_output_preserves_its_input():
    x = make_leaf([1.0])
    h = x * 1
    (Reverse.apply(h).mul_(3) + h * h).backward()
    assert x.grad.item() == -1


def test_custom_function_misuse_raises_specific_errors():
    x = make_leaf([1.0, 2.0])
    for backward, message in [
        (lambda ctx, grad: (grad, grad), "2 gradients for 1 inputs"),
        (lambda ctx, grad: grad[:1], r"shape \(1,\) .* for input 0"),
        (lambda ctx, grad: grad.numpy(), "a ndarray for input 0"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            make_custom_function(lambda ctx, x: x * 2, backward)(x).sum().backward()
    y = Exp.apply(x)
    with pytest.raises(RuntimeError, match=r"Exp requires.*changed in place"):
        y.add_(1).sum().backward()
    loss = Exp.apply(x).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_non_differentiable_backward_raises_under_jvp_unless_zero():
    double = make_custom_function(
        lambda ctx, x: x * 2, once_differentiable(lambda ctx, grad: grad * 2)
    )
    x = anygrad.ones(2)
    assert func.vjp(double, x)[1](x)[0].tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        func.jvp(double, (x,), (x,))
    stop_gradient = make_custom_function(
        lambda ctx, x: x * 2, lambda ctx, grad: anygrad.zeros_like(grad)
    )
    assert func.jvp(stop_gradient, (x,), (x,))[1].tolist() == [0, 0]


def test_custom_function_creates_no_reference_cycle():
    gc.disable()
    try:
        y = Exp.apply(make_leaf([1.0]))
        y.backward(retain_graph=True)
        storage = weakref.ref(y._storage)
        del y
        assert storage() is None
    finally:
        gc.enable()


def test_gradcheck_detects_an_incorrect_gradient_and_restores_its_input():
    x = make_leaf([1.0, 2.0], anygrad.float64)
    with pytest.raises(autograd.GradcheckError, match="output 1 with respect to input 0"):
        autograd.gradcheck(lambda x: (x.sin(), Reverse.apply(x)), x)
    assert not autograd.gradcheck(lambda x: x.detach() * 2, x, raise_exception=False)
    assert autograd.gradcheck(lambda y: y * y, x[::2] * 2)
    assert (x.tolist(), x.grad) == ([1, 2], None)

    def forward(ctx, x):
        ctx.x = x.detach()
        return x * x

    square = make_custom_function(forward, lambda ctx, grad: 2 * grad * ctx.x)
    assert autograd.gradcheck(square, x)
    assert not autograd.gradgradcheck(square, x, raise_exception=False)


def get_next_line_location():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


@autograd.detect_anomaly()
def test_anomaly_mode_reports_the_source_line_of_a_nan_loss():
    x = make_leaf([-1.0, 4.0])
    location = get_next_line_location()
    logs = x.log()
    with pytest.raises(RuntimeError) as error:
        (logs * 2).sum().backward()
    assert f"log at {location} produced a NaN" in str(error.value)
    anygrad.where(x > 0, x.sqrt(), 0).sum().backward()  # A masked NaN does not raise.
    assert x.grad.tolist() == [0, 0.25]


@pytest.mark.parametrize("transform", [lambda f: f, func.vmap])
def test_anomaly_mode_reports_the_source_line_of_a_nan_gradient(transform):
    x = make_leaf([1.0])
    apply_identity = make_custom_function(lambda ctx, x: x, lambda ctx, grad: grad * np.nan)
    location = get_next_line_location()
    inject_nan_grad = transform(lambda x: apply_identity(x))
    with autograd.set_detect_anomaly(True), pytest.raises(RuntimeError) as error:
        inject_nan_grad(x).backward()
    assert f"the gradient of Custom at {location} produced a NaN" in str(error.value)
    assert x.grad is None and not autograd.is_anomaly_enabled()


def test_anomaly_mode_applies_to_an_already_compiled_step():
    w = make_leaf([-1.0])
    step = anygrad.compile(lambda: autograd.grad(w.sqrt(), w)[0])
    assert all(step().isnan().item() for _ in range(5))
    with autograd.detect_anomaly(), pytest.raises(RuntimeError, match=r"sqrt at .* produced a NaN"):
        step()
