"""cuDNN's convolution and attention equal their decompositions, on a GPU or in the emulator."""

import numpy as np
import pytest
from support import compile_with_warmup

import anygrad
import anygrad.nn.functional as F
from anygrad import nn
from anygrad_cupy.cudnn import calls

pytestmark = pytest.mark.backends("numpy", "cupy")

TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}
CONVOLUTIONS = {
    "3x3": (F.conv2d, (4, 16, 9, 10), (24, 16, 3, 3), {"padding": 1}),
    "strided": (F.conv2d, (4, 16, 10, 9), (8, 16, 3, 3), {"stride": 2, "padding": (1, 0)}),
    "1x1 strided": (F.conv2d, (2, 16, 8, 8), (32, 16, 1, 1), {"stride": 2}),
    "three channels": (F.conv2d, (3, 3, 11, 11), (5, 3, 5, 3), {"dilation": (1, 2)}),
    "depthwise": (F.conv2d, (2, 16, 8, 8), (16, 1, 3, 3), {"groups": 16, "padding": 1}),
    "grouped": (F.conv2d, (2, 16, 7, 7), (32, 8, 3, 3), {"groups": 2, "stride": 2}),
    "unbatched": (F.conv2d, (8, 6, 6), (8, 8, 3, 3), {}),
    "one pixel": (F.conv2d, (5, 8, 1, 1), (1, 8, 1, 1), {}),
    "1-D": (F.conv1d, (3, 8, 21), (16, 8, 5), {"stride": 2, "padding": 2}),
    "3-D": (F.conv3d, (2, 8, 5, 6, 4), (8, 8, 3, 3, 1), {"padding": 1}),
    "transposed": (
        F.conv_transpose2d,
        (2, 16, 5, 4),
        (16, 8, 3, 3),
        {"stride": 2, "padding": 1, "output_padding": 1},
    ),
}


@pytest.fixture(autouse=True)
def enable_cudnn(backend, executables, monkeypatch):
    if backend == "cupy":
        pytest.importorskip("cudnn")
    monkeypatch.setenv("ANYGRAD_CUDA_EXPERIMENTAL", "1")
    monkeypatch.setattr(calls, "MIN_CONVOLUTION_MAC_COUNT", dict.fromkeys(TOLERANCES, 0))
    monkeypatch.setattr(calls, "MIN_ATTENTION_SCORE_COUNT", 0)


def make_leaf(shape, dtype):
    return anygrad.randn(shape).to(getattr(anygrad, dtype)).requires_grad_()


def add_grads(function):
    """Return a function that also returns the gradients of its arguments."""

    def compute_output_and_grads(*operands):
        output = function(*operands)
        output_grad = anygrad.arange(output.numel()).reshape(output.shape) % 7 - 3
        return output.detach(), *anygrad.autograd.grad(
            output, operands, output_grad.to(output.dtype)
        )

    return compute_output_and_grads


def assert_close(actual, expected, dtype):
    for tensor, reference in zip(actual, expected, strict=True):
        assert tensor.dtype is getattr(anygrad, dtype)
        reference = reference.detach().numpy()
        tolerance = TOLERANCES[dtype] * np.abs(reference).max()
        np.testing.assert_allclose(tensor.detach().double().numpy(), reference, 0, tolerance)


def check_against_float64(function, operands, dtype):
    """Compare eager and compiled results with the decomposition's. Return the cuDNN call count."""
    function = add_grads(function)
    expected = function(*(x.detach().double().requires_grad_() for x in operands))
    assert_close(function(*operands), expected, dtype)
    step = anygrad.compile(function, fullgraph=True)
    for _ in range(4):
        assert_close(step(*operands), expected, dtype)
    return step.explain().count("cuDNN:")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_equals_its_decomposition(name, dtype):
    function, *shapes, options = CONVOLUTIONS[name]
    operands = [make_leaf(shape, dtype) for shape in shapes]
    assert check_against_float64(lambda x, w: function(x, w, **options), operands, dtype) == 3


def test_asymmetric_padding_uses_generated_kernels():
    operands = [make_leaf(shape, "float32") for shape in [(2, 8, 6, 6), (8, 8, 2, 2)]]
    compute_convolution = lambda x, w: F.conv2d(x, w, padding="same")  # noqa: E731
    assert check_against_float64(compute_convolution, operands, "float32") == 0


@pytest.mark.parametrize(
    ("dtype", "batch_size", "query_count", "key_count", "head_size", "is_causal"),
    [
        ("bfloat16", 2, 64, 64, 64, True),
        ("float16", 1, 77, 50, 40, False),
        ("bfloat16", 3, 33, 70, 32, True),
    ],
)
def test_attention_equals_its_decomposition(
    dtype, batch_size, query_count, key_count, head_size, is_causal
):
    lengths = query_count, key_count, key_count
    operands = [make_leaf((batch_size, 2, length, head_size), dtype) for length in lengths]

    def compute_attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    assert check_against_float64(compute_attention, operands, dtype) == 2


def compute_projected_attention(x):
    q, k, v = (chunk.unflatten(-1, (2, 32)).transpose(1, 2) for chunk in (x * 1.5).chunk(3, -1))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.1)


def test_attention_reads_views_of_one_projection():
    x = make_leaf((2, 48, 192), "bfloat16")
    assert check_against_float64(compute_projected_attention, [x], "bfloat16") == 2


def test_attention_has_second_derivatives_and_batched_gradients():
    def compute_derivatives(x):
        output = compute_projected_attention(x)
        output_grads = anygrad.stack([output.detach(), anygrad.ones_like(output)])
        compute_vjp = lambda output_grad: anygrad.autograd.grad(output, x, output_grad, True)[0]  # noqa: E731
        batched = anygrad.vmap(compute_vjp)(output_grads)
        (first_grad,) = anygrad.autograd.grad(output.sum(), x, create_graph=True)
        return batched, *anygrad.autograd.grad(first_grad.square().sum(), x)

    x = make_leaf((2, 48, 192), "float16")
    expected = compute_derivatives(x.detach().double().requires_grad_())
    assert_close(compute_derivatives(x), expected, "float16")


def test_backward_passes_through_a_compiled_attention_forward():
    x = make_leaf((2, 48, 192), "bfloat16")
    expected = add_grads(compute_projected_attention)(x.detach().double().requires_grad_())
    forward = anygrad.compile(compute_projected_attention, fullgraph=True)
    for _ in range(4):
        assert_close(add_grads(forward)(x), expected, "bfloat16")


def test_multihead_attention_without_weights_uses_cudnn():
    layer, x = nn.MultiheadAttention(64, 2).bfloat16(), make_leaf((48, 2, 64), "bfloat16")
    step = anygrad.compile(lambda x: layer(x, x, x, need_weights=False)[0].detach())
    for _ in range(4):
        assert_close([step(x)], [layer(x, x, x)[0].double()], "bfloat16")
    assert "cuDNN: attention" in step.explain()


def test_deterministic_convolution_is_bitwise_reproducible():
    function = add_grads(lambda x, w: F.conv2d(x, w, stride=2, padding=1))
    operands = make_leaf((32, 16, 16, 16), "float32"), make_leaf((16, 16, 3, 3), "float32")
    anygrad.use_deterministic_algorithms(True)
    try:
        for run_step in (function, compile_with_warmup(function)):
            assert all(map(anygrad.equal, run_step(*operands), run_step(*operands)))
    finally:
        anygrad.use_deterministic_algorithms(False)
