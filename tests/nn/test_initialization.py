import math

import numpy as np
import pytest
from support import to_numpy

import anygrad
from anygrad import nn
from anygrad.nn import init

FAN_IN, FAN_OUT = 200, 80


@pytest.mark.parametrize(
    ("initialize", "options", "variance"),
    [
        (init.uniform_, {"a": -3, "b": 3}, 3),
        (init.normal_, {"std": 2}, 4),
        (init.xavier_uniform_, {"gain": 2}, 8 / (FAN_IN + FAN_OUT)),
        (init.trunc_normal_, {}, 0.7737),
        (init.orthogonal_, {"gain": 2}, 4 / FAN_IN),
        (init.xavier_normal_, {}, 2 / (FAN_IN + FAN_OUT)),
        (init.kaiming_uniform_, {"a": math.sqrt(5)}, 1 / 3 / FAN_IN),
        (init.kaiming_uniform_, {"nonlinearity": "tanh"}, 25 / 9 / FAN_IN),
        (init.kaiming_normal_, {}, 2 / FAN_IN),
        (init.kaiming_normal_, {"mode": "fan_out", "nonlinearity": "relu"}, 2 / FAN_OUT),
    ],
)
def test_random_initializer_has_expected_variance_and_uses_generator(initialize, options, variance):
    a, b = (nn.Parameter(anygrad.empty(40, 100, 2)) for _ in range(2))
    for parameter in (a, b):
        generator = anygrad.Generator().manual_seed(1)
        assert initialize(parameter, generator=generator, **options) is parameter
    assert a.equal(b) and a.is_leaf and a.requires_grad
    assert np.mean(to_numpy(a) ** 2) == pytest.approx(variance, rel=0.05)
    assert (np.max(to_numpy(a) ** 2) <= 3 * variance) == ("uniform" in initialize.__name__)


def test_constant_initializers_write_through_views():
    weight = nn.Linear(3, 2).weight
    assert init.eye_(weight).tolist() == [[1, 0, 0], [0, 1, 0]]
    init.constant_(weight[1], 0.5)
    init.ones_(weight[:, 2])
    init.zeros_(weight[:, 0])
    assert weight.tolist() == [[0, 0, 1], [0, 0.5, 1]]


def test_linear_init_is_bounded_by_inverse_sqrt_fan_in():
    layer = nn.Linear(25, 400, dtype=anygrad.float64)
    for parameter in layer.parameters():
        assert parameter.dtype is anygrad.float64
        assert 0.19 < parameter.abs().max().item() <= 0.2


@pytest.mark.parametrize(
    ("make_layer", "fan_in"),
    [
        (lambda: nn.Conv2d(8, 400, (2, 3), groups=2), 24),
        (lambda: nn.ConvTranspose1d(2, 400, 2), 800),
        (lambda: nn.Bilinear(9, 2, 400), 9),
    ],
)
def test_conv_and_bilinear_init_is_bounded_by_inverse_sqrt_fan_in(make_layer, fan_in):
    for parameter in make_layer().parameters():
        assert 0.95 < parameter.abs().max().item() * math.sqrt(fan_in) <= 1


def test_trunc_normal_covers_interval_in_distribution_tail():
    samples = to_numpy(init.trunc_normal_(anygrad.empty(2000), mean=1, std=0.5, a=3, b=3.1))
    assert 3 <= samples.min() < 3.001 and 3.099 < samples.max() <= 3.1
    assert samples.mean() == pytest.approx(3.0432, abs=0.002)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (4, 2, 2)])
def test_orthogonal_init_has_unit_singular_values(shape):
    matrix = to_numpy(init.orthogonal_(anygrad.empty(shape))).reshape(shape[0], -1)
    assert np.linalg.svd(matrix, compute_uv=False) == pytest.approx(1, abs=1e-6)


def test_dirac_init_copies_input_channels_per_group():
    layer, x = nn.Conv2d(4, 6, 3, padding=1, groups=2, bias=False), anygrad.randn(4, 3, 3)
    init.dirac_(layer.weight, groups=2)
    assert layer(x)[[0, 1, 3, 4]].equal(x) and not layer(x)[[2, 5]].any()


def test_sparse_init_zeroes_same_fraction_of_each_column():
    is_zero = to_numpy(init.sparse_(nn.Parameter(anygrad.empty(10, 30)), 0.25)) == 0
    assert set(is_zero.sum(0)) == {3} and is_zero.any(1).all()


def test_gains_match_pytorch():
    torch = pytest.importorskip("torch")
    for name in ("linear", "conv2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"):
        assert init.calculate_gain(name) == torch.nn.init.calculate_gain(name)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: init.xavier_normal_(w[0]), RuntimeError, "fan_in and fan_out require"),
        (lambda w: init.orthogonal_(w[0]), RuntimeError, "2 dimensions"),
        (lambda w: init.dirac_(w), RuntimeError, "convolution"),
        (lambda w: init.sparse_(w, 2), RuntimeError, "between 0 and 1"),
        (lambda w: init.trunc_normal_(w, a=1, b=-1), ValueError, "no probability mass"),
        (lambda w: init.eye_(w[0]), RuntimeError, "2-D tensor"),
        (lambda w: init.kaiming_normal_(w, mode="in"), ValueError, "fan_in"),
        (lambda w: init.kaiming_normal_(w, nonlinearity="gelu"), ValueError, "gelu"),
    ],
)
def test_invalid_argument_raises_descriptive_error(call, error, message):
    with pytest.raises(error, match=message):
        call(anygrad.ones(2, 2))
