import math

import pytest
from numpy.testing import assert_allclose
from support import eager_and_compiled, to_numpy

import anygrad
from anygrad import Tensor, nn
from anygrad.nn.utils import clip_grad_norm_, clip_grad_value_


def make_parameters(*gradients, dtype=anygrad.float32):
    parameters = [nn.Parameter(anygrad.zeros(len(g), dtype=dtype)) for g in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = anygrad.tensor(gradient, dtype)
    return parameters


@eager_and_compiled
@pytest.mark.parametrize(
    ("max_norm", "norm_type", "norm", "scale"),
    [
        (6.5, 2, 13, 0.5),
        (20, 2, 13, 1),
        (math.inf, 2, 13, 1),
        (0, 2, 13, 0),
        (1.9, 1, 19, 0.1),
        (3, "inf", 12, 0.25),
    ],
)
def test_clip_grad_norm_uses_the_global_norm_and_deduplicates_parameters(
    mode, max_norm, norm_type, norm, scale
):
    a, b, unused = (nn.Parameter(anygrad.zeros(size)) for size in (2, 1, 3))

    @mode
    def run_step(grad):
        a.grad = b.grad = None
        ((a * grad).sum() + 12 * b.sum()).backward()
        return clip_grad_norm_([a, b, a, unused], max_norm, norm_type)

    assert run_step(Tensor([3, -4])).item() == pytest.approx(norm)
    assert_allclose(a.grad.tolist() + b.grad.tolist(), [3 * scale, -4 * scale, 12 * scale], 1e-6)
    assert unused.grad is None


@eager_and_compiled
def test_clip_grad_value_clamps_elements(mode):
    w = nn.Parameter(anygrad.zeros(3))

    @mode
    def run_step(grad):
        w.grad = None
        (w * grad).sum().backward()
        clip_grad_value_(w, 2)

    run_step(Tensor([-5, 1, 3]))
    assert w.grad.tolist() == [-2, 1, 2]


def test_compiled_step_clips_only_gradients_above_max_norm():
    w = nn.Parameter(anygrad.zeros(1))
    optimizer = anygrad.optim.SGD([w], lr=1)

    @anygrad.compile(fullgraph=True)
    def run_step(grad):
        optimizer.zero_grad()
        (w * grad).sum().backward()
        clip_grad_norm_([w], 5, error_if_nonfinite=True)
        optimizer.step()

    for grad in [1, 1, 1, 1, 100, 2]:
        run_step(Tensor([grad]))
    with pytest.raises(RuntimeError, match="non-finite"):
        run_step(Tensor([math.nan]))
        w.item()
    assert w.item() == pytest.approx(-11)


@pytest.mark.backends("numpy", "cupy")
def test_clip_grad_norm_handles_a_norm_that_overflows_float16():
    (w,) = make_parameters([48000, 64000], dtype=anygrad.float16)
    assert clip_grad_norm_(w, 10000).item() == pytest.approx(80000)
    assert w.grad.tolist() == [6000, 8000]


def test_clip_grad_norm_returns_zero_without_gradients():
    assert clip_grad_norm_(nn.Linear(1, 1).parameters(), 1).item() == 0


@pytest.mark.parametrize("norm_type", [0.5, 1, 2, 3, math.inf])
def test_clip_grad_norm_matches_pytorch(norm_type):
    torch = pytest.importorskip("torch")
    parameters = make_parameters(*(anygrad.randn(size).tolist() for size in (1, 5, 9)))
    torch_parameters = [torch.zeros(len(p), requires_grad=True) for p in parameters]
    for parameter, torch_parameter in zip(parameters, torch_parameters, strict=True):
        torch_parameter.grad = torch.tensor(parameter.grad.tolist())
    expected = torch.nn.utils.clip_grad_norm_(torch_parameters, 0.5, norm_type).item()
    assert clip_grad_norm_(parameters, 0.5, norm_type).item() == pytest.approx(expected)
    assert_allclose(to_numpy(parameters[2].grad), torch_parameters[2].grad.numpy(), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: clip_grad_norm_(p, -1), ValueError, "max_norm must be 0 or more, got -1"),
        (lambda p: clip_grad_norm_(p, math.nan), ValueError, "max_norm"),
        (lambda p: clip_grad_norm_(p, anygrad.tensor(-1.0)), ValueError, "max_norm"),
        (lambda p: clip_grad_norm_(p, 1, -2), ValueError, "norm_type"),
        (lambda p: clip_grad_value_(p, -1), ValueError, "clip_value"),
        (lambda p: clip_grad_norm_(iter([]), 1), ValueError, "exhausted"),
        (lambda p: clip_grad_norm_(nn.Linear(1, 1), 1), TypeError, r"model.parameters\(\)"),
    ],
)
def test_invalid_clip_arguments_leave_gradients_unchanged(call, error, message):
    parameters = make_parameters([3, 4])
    with pytest.raises(error, match=message):
        call(parameters)
    assert parameters[0].grad.tolist() == [3, 4]
