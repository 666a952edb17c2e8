"""Convolution, pooling, normalization, padding and resampling against reference values."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import COMPILE_WARMUP_CALL_COUNT, eager_and_compiled, to_numpy

import anygrad
from anygrad import Tensor, nn
from anygrad.nn import functional as F

SIGNAL, IMAGE = [[1, 2, 4, 8]], [[[1, 2], [3, 4]]]
SQRT_1_5 = math.sqrt(1.5)
REFERENCE_CASES = {
    "conv": (lambda x: F.conv1d(x, [[[1.0, -1.0]]], [10.0]), SIGNAL, [[9, 8, 6]]),
    "same": (lambda x: F.conv1d(x, [[[1.0, 1.0]]], padding="same"), SIGNAL, [[3, 6, 12, 8]]),
    "dilated": (lambda x: F.conv1d(x, [[[1.0, 1.0]]], None, 2, 1, 2), SIGNAL, [[2, 10]]),
    "groups": (lambda x: F.conv1d(x, [[[2.0]], [[3.0]]], groups=2), [[1], [5]], [[2], [15]]),
    "transposed": (
        lambda x: F.conv_transpose1d(x, [[[1.0, 2.0, 3.0]]], stride=2, output_padding=1),
        [[1, 10]],
        [[1, 2, 13, 20, 30, 0]],
    ),
    "unfold": (lambda x: F.unfold(x, (1, 2)), IMAGE, [[1, 3], [2, 4]]),
    "fold": (lambda x: F.fold(x, (1, 3), (1, 2)), IMAGE[0], [[[1, 5, 4]]]),
    "max": (lambda x: F.max_pool1d(-x, 3, 2, 1), SIGNAL, [[-1, -2]]),
    "ceil": (lambda x: F.avg_pool1d(x, 3, ceil_mode=True), SIGNAL, [[7 / 3, 8]]),
    "padding counts": (lambda x: F.avg_pool1d(x, 2, 2, 1), SIGNAL, [[0.5, 3, 4]]),
    "adaptive": (lambda x: F.adaptive_avg_pool1d(x, 3), SIGNAL, [[1.5, 3, 6]]),
    "layer": (lambda x: F.layer_norm(x, [3], eps=0), [1, 2, 3], [-SQRT_1_5, 0, SQRT_1_5]),
    "group": (lambda x: F.group_norm(x, 2, eps=0), SIGNAL, [[-1, 1, -1, 1]]),
    "rms": (lambda x: F.rms_norm(x, [2]), [1, 7], [0.2, 1.4]),
    "normalize": (F.normalize, [[3, 4], [0, 0]], [[0.6, 0.8], [0, 0]]),
    "constant": (lambda x: F.pad(x, (2, -1), value=7), SIGNAL, [[7, 7, 1, 2, 4]]),
    "reflect": (lambda x: F.pad(x, (2, 1), "reflect"), SIGNAL, [[4, 2, 1, 2, 4, 8, 4]]),
    "replicate": (lambda x: F.pad(x, (2, 1), "replicate"), SIGNAL, [[1, 1, 1, 2, 4, 8, 8]]),
    "circular": (lambda x: F.pad(x, (2, 1), "circular"), SIGNAL, [[4, 8, 1, 2, 4, 8, 1]]),
    "nearest": (lambda x: F.interpolate(x, 3), IMAGE, [[[1, 1, 2], [3, 3, 4]]]),
    "linear": (lambda x: F.interpolate(x, 4, mode="linear"), [[[0, 4]]], [[[0, 1, 3, 4]]]),
    "antialias": (
        lambda x: F.interpolate(x, (1, 2), mode="bilinear", antialias=True),
        [[SIGNAL]],
        [[[[13 / 7, 38 / 7]]]],
    ),
    "shuffle": (lambda x: F.pixel_shuffle(x.view(4, 1, 1), 2), SIGNAL, [[[1, 2], [4, 8]]]),
}


@eager_and_compiled
@pytest.mark.parametrize("name", REFERENCE_CASES)
def test_spatial_function_matches_reference_values(mode, name):
    function, input, expected = REFERENCE_CASES[name]
    result = to_numpy(mode(function)(Tensor(input)))
    assert_allclose(result, np.float32(expected), rtol=1e-6, strict=True)


@eager_and_compiled
@pytest.mark.parametrize(
    ("row", "indices", "grad"),
    [
        ([5, 5, 5, 5], [0, 1], [1, 1, 0, 0]),
        ([0, 9, 0, 0], [1, 1], [0, 2, 0, 0]),
        ([-math.inf] * 4, [0, 1], [1, 1, 0, 0]),
        ([1, 2, math.nan, 3], [1, 2], [0, 1, 1, 0]),
    ],
)
def test_max_pool_selects_first_maximum_and_ignores_padding(mode, row, indices, grad):
    @mode
    def compute_indices_and_grad(x):
        maxima, max_indices = F.max_pool1d(x, 3, 2, 1, return_indices=True)
        return max_indices, anygrad.autograd.grad(maxima.sum(), x)[0]

    assert [x.tolist() for x in compute_indices_and_grad(Tensor([row], requires_grad=True))] == [
        [indices],
        [grad],
    ]


def test_pool_pad_and_interpolate_preserve_integer_dtype():
    x = anygrad.tensor([[-5, -7]], dtype=anygrad.int8)
    for result in (F.max_pool1d(x, 2, 2, 1), F.pad(x, (0, 0)), F.interpolate(x[None], 2)[0]):
        assert result.dtype is anygrad.int8 and result.tolist() == [[-5, -7]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.pad(x, (0, 0)),
        lambda x: F.unfold(x, 1),
        lambda x: F.fold(x[0], (2, 1), 1),
        lambda x: F.max_pool2d(x, 1),
        lambda x: F.adaptive_avg_pool2d(x, None),
        lambda x: F.interpolate(x, scale_factor=1),
        lambda x: F.interpolate(x, scale_factor=1, mode="bilinear"),
        lambda x: F.pixel_shuffle(x, 1),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.conv2d(x, [[[[1.0]]]]),
    ],
)
def test_output_does_not_alias_input(function):
    x = Tensor([IMAGE], requires_grad=True)
    function(x).mul_(0).sum().backward()
    assert x.tolist() == [IMAGE] and not x.grad.any()


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: anygrad.compile(f, fullgraph=True)])
@pytest.mark.parametrize(("momentum", "mean", "variance"), [(None, 3, 2), (0.5, 4.03125, 1.96875)])
def test_batch_norm_uses_running_statistics_in_eval_mode(wrap, momentum, mean, variance):
    layer = nn.BatchNorm1d(1, eps=0, momentum=momentum)
    call = wrap(layer)
    for step in range(5):
        assert call(Tensor([[step], [step + 2]])).tolist() == [[-1], [1]]
    layer.eval()
    for _ in range(COMPILE_WARMUP_CALL_COUNT):
        assert call(Tensor([[mean + math.sqrt(variance)]])).item() == pytest.approx(1)
    assert [x.item() for x in layer.buffers()] == pytest.approx([mean, variance, 5])
    layer.reset_parameters()
    assert [x.item() for x in layer.buffers()] == [0, 1, 0]


def test_empty_batch_returns_empty_output_and_keeps_running_mean():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, groups=2),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 1, 2),
    )
    assert model(anygrad.zeros(0, 2, 6, 6)).shape == (0, 1, 3, 3)
    assert model[1].running_mean.tolist() == [0] * 4


def test_conv_transpose_returns_requested_output_size():
    layer, x = nn.ConvTranspose2d(1, 1, 3, stride=2, padding=1), anygrad.ones(1, 1, 3, 3)
    assert layer(x, output_size=(5, 6)).shape == (1, 1, 5, 6)
    assert layer(x, output_size=(1, 1, 6, 5)).shape == (1, 1, 6, 5)
    with pytest.raises(RuntimeError, match="from 5 to 6"):
        layer(x, output_size=(5, 7))


def test_repr_lists_options_and_functions_are_picklable():
    assert repr(nn.Conv2d(2, 4, 3, padding=1, bias=False)) == (
        "Conv2d(2, 4, kernel_size=(3, 3), stride=(1, 1), padding=(1, 1), bias=False)"
    )
    assert repr(nn.MaxPool2d(2)) == "MaxPool2d(kernel_size=2, stride=2, padding=0, dilation=1)"
    assert pickle.loads(pickle.dumps(F.max_pool2d))(Tensor(IMAGE), 2).item() == 4


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolate_matches_pytorch_at_fractional_scales(mode):
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).normal(size=(1, 2, 3, 14)).astype(np.float32)
    if mode == "nearest":  # Only for small 2-D inputs, PyTorch rounds some scale factors to 1 or 2.
        x = x[:, :, 0]
    scales = [{"scale_factor": factor} for factor in (0.4, 1.05, 1.7, 2.05, 3)]
    variants = [{}] if "nearest" in mode else [{}, {"antialias": True}, {"align_corners": True}]
    for options in (
        a | b for a in [*scales, {"size": (1, 46)[4 - x.ndim :]}, {"size": 6}] for b in variants
    ):
        expected = torch.nn.functional.interpolate(torch.tensor(x), mode=mode, **options)
        actual = to_numpy(F.interpolate(x, mode=mode, **options))
        assert_allclose(actual, expected.numpy(), atol=1e-5, strict=True, err_msg=str(options))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.Conv2d(3, 1, 1)(x), RuntimeError, "needs 3 input channels.*has 2"),
        (lambda x: nn.Conv1d(2, 1, 1)(x), RuntimeError, r"\(N, C, L\)"),
        (lambda x: nn.Conv2d(2, 1, 5)(x), RuntimeError, "kernel size 5.*size 4"),
        (lambda x: nn.Conv2d(2, 1, 1)(x.long()), TypeError, "float"),
        (lambda x: nn.Conv2d(4, 3, 1, groups=2), RuntimeError, "3 channels into 2"),
        (lambda x: nn.Conv2d(2, 1, (1, 1, 1)), ValueError, "kernel_size"),
        (lambda x: nn.Conv2d(2, 1, 3, 2, "same"), ValueError, "stride=2"),
        (lambda x: nn.Conv2d(2, 1, 3, padding_mode="wrap"), ValueError, "'wrap'"),
        (lambda x: F.conv2d(x, x, [1.0, 2.0]), RuntimeError, "bias"),
        (lambda x: nn.ConvTranspose2d(2, 1, 1, output_padding=1)(x), ValueError, "output_padding"),
        (lambda x: nn.ConvTranspose2d(2, 1, 1, padding=2)(x), RuntimeError, "reduce padding"),
        (lambda x: F.fold(x[0], 3, 2, stride=2), RuntimeError, r"C \* 4, 1"),
        (lambda x: F.max_pool2d(x, 2, 0), ValueError, "stride"),
        (lambda x: F.max_pool2d(x, 2, padding=2), ValueError, "half"),
        (lambda x: F.avg_pool2d(x.long(), 2), TypeError, "float"),
        (lambda x: F.adaptive_avg_pool2d(x, 0), ValueError, "output_size"),
        (lambda x: nn.BatchNorm2d(1)(x), RuntimeError, "1 channels"),
        (lambda x: nn.BatchNorm1d(2)(x), RuntimeError, "2 or 3 dimensions"),
        (lambda x: F.batch_norm(x, None, None), ValueError, "running_mean"),
        (lambda x: nn.LayerNorm(2)(x), RuntimeError, r"ends in \(2,\)"),
        (lambda x: F.pad(x, (1,)), RuntimeError, "2 entries per padded dimension"),
        (lambda x: F.pad(x, (-3, -2)), RuntimeError, "crops more"),
        (lambda x: F.pad(x, (4, 0), "reflect"), RuntimeError, "too short"),
        (lambda x: F.pad(x, (1, 0), "circular", 1.0), ValueError, "requires mode='constant'"),
        (lambda x: F.interpolate(x), ValueError, "either size"),
        (lambda x: F.interpolate(x, scale_factor=0.1), ValueError, "scale_factor=0.1"),
        (lambda x: F.interpolate(x, 2, mode="linear"), RuntimeError, "1 spatial"),
        (lambda x: F.interpolate(x, 2, align_corners=True), ValueError, "align_corners"),
        (lambda x: F.pixel_shuffle(x, 2), RuntimeError, r"C \* 4"),
    ],
)
def test_invalid_argument_raises_descriptive_error(call, error, message):
    with pytest.raises(error, match=message):
        call(anygrad.ones(1, 2, 4, 4))
