"""Direct and Winograd convolution kernels against the portable body and PyTorch."""

import numpy as np
import pytest
from native.kernel_helpers import install_guard_zones
from support import compile_with_warmup, to_numpy

import anygrad
from anygrad.nn import functional as F
from anygrad_numpy.codegen import jit
from anygrad_numpy.kernels import convolution, convolution_winograd, plans

pytestmark = [pytest.mark.backends("numpy"), pytest.mark.usefixtures("three_threads")]

OP_NAMES = {"convolution", "convolution_input_grad", "convolution_weight_grad"}
# The function, the input shape, the weight shape and the options.
DIRECT_CASES = [
    ("conv2d", (3, 13, 9, 15), (31, 13, 3, 3), {"padding": 1}),
    ("conv2d", (2, 3, 23, 21), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
    ("conv2d", (5, 1, 19, 18), (3, 1, 5, 5), {"padding": 2}),
    ("conv2d", (2, 43, 7, 8), (24, 43, 1, 1), {"stride": 2}),
    ("conv2d", (1, 16, 1, 1), (16, 16, 3, 3), {"padding": 1}),
    ("conv2d", (2, 8, 4, 5), (16, 8, 3, 3), {"padding": (7, 9), "dilation": (6, 2)}),
    ("conv2d", (2, 16, 13, 14), (8, 16, 2, 3), {"stride": (3, 4), "dilation": 2}),
    ("conv2d", (2, 9, 9, 7), (39, 3, 3, 3), {"padding": 1, "groups": 3}),
    ("conv2d", (1, 3, 190, 181), (8, 3, 2, 2), {"padding": "same"}),
    ("conv1d", (8, 431), (13, 8, 9), {"padding": 4, "stride": 2, "dilation": 3}),
    ("conv3d", (2, 13, 5, 4, 7), (8, 13, 3, 2, 3), {"padding": 1, "stride": (2, 1, 1)}),
    ("conv_transpose1d", (2, 8, 5), (8, 3, 3), {"dilation": 3, "output_padding": 2}),
    ("conv_transpose2d", (2, 16, 5, 4), (16, 3, 4, 4), {"stride": 2, "padding": 1, "groups": 2}),
]
WINOGRAD_CASES = [
    ("conv2d", (3, 29, 15, 19), (31, 29, 3, 3), {"padding": 1}),
    ("conv2d", (7, 99, 12, 11), (61, 99, 3, 3), {"padding": (0, 1)}),
    ("conv2d", (2, 32, 37, 34), (32, 32, 3, 3), {"padding": (3, 0)}),
    ("conv_transpose2d", (9, 32, 11, 10), (32, 29, 3, 3), {"padding": 1}),
    ("conv3d", (2, 29, 7, 12, 10), (32, 29, 3, 3, 3), {"padding": 1}),
]
CASES = DIRECT_CASES + WINOGRAD_CASES


@pytest.fixture
def three_threads():
    previous = anygrad.get_num_threads()
    anygrad.set_num_threads(3)
    yield
    anygrad.set_num_threads(previous)


def make_operands(case, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in case[1:3]]


def make_leaves(library, arrays):
    return [library.tensor(array, requires_grad=True) for array in arrays]


def make_differentiator(library, case):
    def differentiate(x, weight):
        output = getattr(library.nn.functional, case[0])(x, weight, **case[3])
        loss = (output * output).sum()
        return output, *library.autograd.grad(loss, (x, weight))

    return differentiate


def compute_portable_results(monkeypatch, function, arrays):
    with monkeypatch.context() as patch:
        patch.setenv("ANYGRAD_COMPILE", "0")
        results = function(*make_leaves(anygrad, [x.astype(np.float64) for x in arrays]))
    return list(map(to_numpy, results))


def assert_results_close(results, expected_results, tolerance=3e-6):
    for result, expected in zip(results, expected_results, strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(to_numpy(result), expected, rtol=0, atol=tolerance * scale)


def check_eager_kernels(monkeypatch, function, arrays, tolerance=3e-6):
    expected = compute_portable_results(monkeypatch, function, arrays)
    op_names = install_guard_zones(monkeypatch)
    assert_results_close(function(*make_leaves(anygrad, arrays)), expected, tolerance)
    assert set(op_names) >= OP_NAMES


@pytest.fixture
def winograd_launches(monkeypatch):
    """Return the Winograd launches of the plans that the test makes."""
    launches, make_plan = [], convolution.make_plan

    def make_and_record_plan(*args):
        plan = make_plan(*args)
        launches.extend(
            x for x in plan.launches if x.emit.__module__ == convolution_winograd.__name__
        )
        return plan

    monkeypatch.setattr(convolution, "make_plan", make_and_record_plan)
    return launches


@pytest.mark.parametrize("case", CASES, ids=str)
def test_eager_kernels_match_the_portable_body(case, monkeypatch):
    check_eager_kernels(monkeypatch, make_differentiator(anygrad, case), make_operands(case))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_eager_kernels_match_pytorch(case):
    torch = pytest.importorskip("torch")
    expected = make_differentiator(torch, case)(
        *make_leaves(torch, [x.astype(np.float64) for x in make_operands(case)])
    )
    results = make_differentiator(anygrad, case)(*make_leaves(anygrad, make_operands(case)))
    assert_results_close(results, [x.detach().numpy() for x in expected])


@pytest.mark.parametrize("case", [*DIRECT_CASES[1::5], *WINOGRAD_CASES], ids=str)
def test_compiled_kernels_match_the_portable_body(case, monkeypatch, winograd_launches):
    arrays, function = make_operands(case), make_differentiator(anygrad, case)
    expected = compute_portable_results(monkeypatch, function, arrays)
    plans.get_plan.cache_clear()
    assert_results_close(compile_with_warmup(function)(*make_leaves(anygrad, arrays)), expected)
    assert len(winograd_launches) == (3 if case in WINOGRAD_CASES else 0)


@pytest.mark.parametrize("case", [DIRECT_CASES[0], WINOGRAD_CASES[0]], ids=str)
def test_float64_kernels_match_the_portable_body(case, monkeypatch):
    arrays = make_operands(case, np.float64)
    check_eager_kernels(monkeypatch, make_differentiator(anygrad, case), arrays, 1e-14)


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_kernels_work_at_other_vector_widths(vector_bytes, monkeypatch):
    cpu = jit.get_host_cpu()._replace(vector_bytes=vector_bytes, register_count=32)
    monkeypatch.setattr(jit, "get_host_cpu", lambda: cpu)
    case = ("conv2d", (3, 61, 13, 12), (59, 61, 3, 3), {"padding": 1})
    check_eager_kernels(monkeypatch, make_differentiator(anygrad, case), make_operands(case))


@pytest.mark.parametrize("special_value", [np.inf, np.nan])
@pytest.mark.parametrize("operand_index", range(3))
def test_winograd_propagates_non_finite_values_as_a_direct_sum(
    operand_index, special_value, monkeypatch
):
    rng = np.random.default_rng(0)
    shapes = (3, 29, 21, 24), (31, 29, 3, 3), (3, 31, 19, 22)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    arrays[operand_index][2, 5, 1, 1] = special_value

    def differentiate(x, weight, output_grad):
        output = F.conv2d(x, weight)
        input_grad, weight_grad = anygrad.autograd.grad(output, (x, weight), output_grad)
        # At the border, the portable body multiplies the weight by the zeros of the padding.
        return output, input_grad[..., 2:-2, 2:-2], weight_grad

    with np.errstate(invalid="ignore"):
        check_eager_kernels(monkeypatch, differentiate, arrays)


@pytest.mark.parametrize("case", WINOGRAD_CASES[::4], ids=str)
def test_masked_taps_contribute_exactly_zero(case, monkeypatch):
    x, weight = make_operands(case)
    weight[..., 1, 1:] = weight[..., 2, :] = 0  # An output depends only on earlier pixels.
    check_eager_kernels(monkeypatch, make_differentiator(anygrad, case), [x, weight])
    x, weight = make_leaves(anygrad, [x, weight])
    convolve = getattr(F, case[0])
    output = convolve(x, weight, padding=1)[..., 4, 4]
    (input_grad,) = anygrad.autograd.grad(output.sum(), x)
    assert not input_grad[..., 4, 4:].any() and not input_grad[..., 5:, :].any()
    changed = x.detach().clone()
    changed[..., 4, 4:] = changed[..., 5:, :] = 1e6
    assert anygrad.equal(convolve(changed, weight, padding=1)[..., 4, 4], output)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("dtype", [anygrad.float16, anygrad.bfloat16], ids=str)
def test_half_precision_rounds_the_float32_kernels_results(dtype, is_compiled, monkeypatch):
    def differentiate(x, weight):
        output = F.conv2d(x, weight, padding=1)
        return output, *anygrad.autograd.grad(output, (x, weight), output.detach().to(dtype))

    operands = [anygrad.tensor(x / 4).to(dtype) for x in make_operands(DIRECT_CASES[0])]
    expected = differentiate(*(x.float().requires_grad_() for x in operands))
    op_names = install_guard_zones(monkeypatch)
    function = compile_with_warmup(differentiate) if is_compiled else differentiate
    results = function(*(x.requires_grad_() for x in operands))
    assert set(op_names) == OP_NAMES
    for result, expected_result in zip(results, expected, strict=True):
        assert result.dtype is dtype and anygrad.equal(result, expected_result.to(dtype))


@pytest.mark.parametrize("case", [DIRECT_CASES[1], WINOGRAD_CASES[0]], ids=str)
def test_kernels_read_strided_and_broadcast_operands(case, monkeypatch):
    def differentiate(x, weight):
        sliced = x.movedim(1, -1).repeat(1, 1, 2, 2)[:1, :, ::2, 1 : x.shape[1] + 1]
        broadcast = sliced.movedim(-1, 1).expand_as(x)
        output = F.conv2d(broadcast, weight.mT, **case[3])
        return output, *anygrad.autograd.grad(output.sum(), (x, weight))

    check_eager_kernels(monkeypatch, differentiate, make_operands(case))


@pytest.mark.parametrize("case", [DIRECT_CASES[6], WINOGRAD_CASES[0]], ids=str)
def test_second_order_gradients_match_the_portable_body(case, monkeypatch):
    def differentiate_twice(x, weight):
        loss = F.conv2d(x, weight, **case[3]).square().sum()
        grads = anygrad.autograd.grad(loss, (x, weight), create_graph=True)
        return anygrad.autograd.grad(sum(grad.square().sum() for grad in grads), (x, weight))

    check_eager_kernels(monkeypatch, differentiate_twice, make_operands(case))


def test_vmap_matches_a_loop_over_the_weights():
    x, weight = map(anygrad.tensor, make_operands(WINOGRAD_CASES[0]))
    weights = anygrad.stack([weight, weight.flip(0)])
    results = anygrad.vmap(lambda weight: F.conv2d(x, weight))(weights)
    assert_results_close(results, [to_numpy(F.conv2d(x, weight)) for weight in weights])


def test_output_is_channels_last_and_weight_grad_has_the_parameter_layout():
    x, weight = make_leaves(anygrad, make_operands(DIRECT_CASES[0]))
    output, input_grad, weight_grad = make_differentiator(anygrad, DIRECT_CASES[0])(x, weight)
    assert to_numpy(output).strides[1] == to_numpy(input_grad).strides[1] == 4
    assert to_numpy(weight_grad).strides == to_numpy(weight).strides
