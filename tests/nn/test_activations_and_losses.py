"""Each activation and loss, as a function and as a module, across its arguments."""

import math
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compile_with_warmup, eager_and_compiled, to_numpy

import anygrad
from anygrad import Tensor, nn, tensor
from anygrad.nn import functional as F

rng = np.random.default_rng(0)
LOGITS, PROBABILITIES = rng.normal(size=(4, 3)) * 3, rng.uniform(0.1, 0.9, (4, 3))
SOFT_LABELS, WEIGHTS = rng.dirichlet(np.ones(3), 4), np.array([0.5, 2.0, 1.5])
IMAGE, PIXEL_LABELS = rng.normal(size=(2, 3, 3)), np.array([[0, 2, 1], [1, -100, 0]])
LABELS = np.array([2, 0, 1, 2])


class Case(NamedTuple):
    function: str
    module: str
    operands: tuple
    options: dict

    def __str__(self):
        options = (k if isinstance(v, np.ndarray) else f"{k}={v}" for k, v in self.options.items())
        return "-".join([self.function, *(str(x.shape) for x in self.operands), *options])

    def make_inputs(self, library=anygrad):
        return [library.tensor(x, requires_grad=x.dtype.kind == "f") for x in self.operands]

    def make_kwargs(self, library=anygrad):
        items = self.options.items()
        return {k: library.tensor(v) if isinstance(v, np.ndarray) else v for k, v in items}

    def bind_function(self, library=anygrad):
        function, kwargs = getattr(library.nn.functional, self.function), self.make_kwargs(library)
        return lambda *inputs: function(*inputs, **kwargs)


def make_cases(function, module, *operands, **choices):
    """Yield a case for each combination of `choices`. A value of None omits the option."""
    for combination in product(*choices.values()):
        options = {k: v for k, v in zip(choices, combination, strict=True) if v is not None}
        yield Case(function, module, operands, options)


REDUCTIONS = {"reduction": ["mean", "sum", "none"]}
WEIGHTED = REDUCTIONS | {"weight": [None, WEIGHTS]}
CROSS_ENTROPY = ("cross_entropy", "CrossEntropyLoss")
ACTIVATIONS = [
    *make_cases("relu", "ReLU", LOGITS),
    *make_cases("relu6", "ReLU6", LOGITS * 3),
    *make_cases("leaky_relu", "LeakyReLU", LOGITS, negative_slope=[None, 0.3, -2.0]),
    *make_cases("elu", "ELU", LOGITS, alpha=[None, 0.4]),
    *make_cases("gelu", "GELU", LOGITS, approximate=[None, "tanh"]),
    *make_cases("silu", "SiLU", LOGITS),
    *make_cases("softplus", "Softplus", LOGITS, beta=[None, 2.5], threshold=[None, 1.0]),
    *make_cases("sigmoid", "Sigmoid", LOGITS),
    *make_cases("logsigmoid", "LogSigmoid", LOGITS),
    *make_cases("tanh", "Tanh", LOGITS),
    *make_cases("softmax", "Softmax", IMAGE, dim=[0, 1, -1]),
    *make_cases("log_softmax", "LogSoftmax", IMAGE, dim=[0, -1]),
]
LOSSES = [
    *make_cases("mse_loss", "MSELoss", LOGITS, PROBABILITIES, **REDUCTIONS),
    *make_cases("l1_loss", "L1Loss", LOGITS, PROBABILITIES, **REDUCTIONS),
    *make_cases("binary_cross_entropy", "BCELoss", PROBABILITIES, SOFT_LABELS, **WEIGHTED),
    *make_cases(
        "binary_cross_entropy_with_logits",
        "BCEWithLogitsLoss",
        LOGITS,
        PROBABILITIES,
        pos_weight=[None, WEIGHTS[::-1].copy()],
        **WEIGHTED,
    ),
    *make_cases("nll_loss", "NLLLoss", LOGITS, LABELS, ignore_index=[None, 2], **WEIGHTED),
    *make_cases("nll_loss", "NLLLoss", IMAGE, PIXEL_LABELS, weight=[WEIGHTS]),
    *make_cases(*CROSS_ENTROPY, LOGITS, LABELS, ignore_index=[None, 0], weight=[None, WEIGHTS]),
    *make_cases(*CROSS_ENTROPY, IMAGE, PIXEL_LABELS, label_smoothing=[None, 0.2], **WEIGHTED),
    *make_cases(*CROSS_ENTROPY, LOGITS, SOFT_LABELS, label_smoothing=[None, 0.2], **WEIGHTED),
    *make_cases(*CROSS_ENTROPY, IMAGE, np.abs(IMAGE[::-1]), weight=[WEIGHTS]),
    *make_cases(
        *CROSS_ENTROPY, LOGITS[0], np.array(1), weight=[WEIGHTS], reduction=["mean", "none"]
    ),
    *make_cases(*CROSS_ENTROPY, LOGITS[0], SOFT_LABELS[0], weight=[WEIGHTS]),
]
parametrize_cases = pytest.mark.parametrize("case", ACTIVATIONS + LOSSES, ids=str)


def compute_output_and_grads(function, inputs, library=anygrad):
    result = function(*inputs)
    leaves = [x for x in inputs if x.requires_grad]
    return [result.detach(), *library.autograd.grad(result.sin().sum(), leaves)]


@parametrize_cases
def test_first_and_second_derivatives_match_finite_differences(case):
    function, direction_rng = case.bind_function(), np.random.default_rng(1)
    directions = [direction_rng.normal(size=x.shape) for x in case.operands]

    def evaluate_along_direction(distance):
        inputs = [
            distance * direction + x if x.dtype.kind == "f" else tensor(x)
            for x, direction in zip(case.operands, directions, strict=True)
        ]
        return function(*inputs)

    def compute_value_and_derivatives(offset):
        distance = tensor([offset], dtype=anygrad.float64, requires_grad=True)
        value = evaluate_along_direction(distance).sin().sum()
        (first_derivative,) = anygrad.autograd.grad(value, distance, create_graph=True)
        (second_derivative,) = anygrad.autograd.grad(first_derivative.sum(), distance)
        return np.array([value.item(), first_derivative.item(), second_derivative.item()])

    differences = (
        compute_value_and_derivatives(1e-6) - compute_value_and_derivatives(-1e-6)
    ) / 2e-6
    assert_allclose(compute_value_and_derivatives(0.0)[1:], differences[:2], rtol=1e-6, atol=1e-8)


@parametrize_cases
def test_module_matches_function_and_preserves_float32(case):
    inputs = [x.float() if x.is_floating_point() else x for x in case.make_inputs()]
    before = [x.tolist() for x in inputs]
    result = getattr(nn, case.module)(**case.make_kwargs())(*inputs)
    assert result.dtype is anygrad.float32
    assert result.tolist() == case.bind_function()(*inputs).tolist()
    assert [x.tolist() for x in inputs] == before


@parametrize_cases
def test_compiled_output_and_grads_match_eager(case):
    function, inputs = case.bind_function(), case.make_inputs()
    compiled_results = compile_with_warmup(
        lambda *inputs: compute_output_and_grads(function, inputs)
    )(*inputs)
    for actual, expected in zip(
        compiled_results, compute_output_and_grads(function, inputs), strict=True
    ):
        assert_allclose(to_numpy(actual), to_numpy(expected), rtol=1e-10, atol=1e-13)


@parametrize_cases
def test_output_and_grads_match_pytorch(case):
    torch = pytest.importorskip("torch")
    actual_results = compute_output_and_grads(case.bind_function(), case.make_inputs())
    expected_results = compute_output_and_grads(
        case.bind_function(torch), case.make_inputs(torch), torch
    )
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert_allclose(to_numpy(actual), expected.numpy(), rtol=1e-10, atol=1e-13, strict=True)


@pytest.mark.parametrize("case", ACTIVATIONS[:-5], ids=str)
def test_nondifferentiable_points_and_extreme_inputs_match_pytorch(case):
    torch = pytest.importorskip("torch")
    points = np.float64([-1e4, -200, -30, 0, 6, 30, 200, 1e4])
    results = []
    for library in (anygrad, torch):
        x = library.tensor(points, requires_grad=True)
        y = case.bind_function(library)(x)
        y.sum().backward()
        results.append([y.tolist(), x.grad.tolist()])
    assert_allclose(*results, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (F.relu, [0, 0, 7]),
        (F.relu6, [0, 0, 6]),
        (F.leaky_relu, [-0.01, 0, 7]),
        (F.elu, [-0.6321206, 0, 7]),
        (F.gelu, [-0.1586553, 0, 7]),
        (nn.GELU("tanh"), [-0.158808, 0, 7]),
        (F.silu, [-0.2689414, 0, 6.993623]),
        (F.softplus, [0.3132617, 0.6931472, 7.000911]),
        (F.sigmoid, [0.2689414, 0.5, 0.9990889]),
        (F.logsigmoid, [-1.313262, -0.6931472, -0.0009114665]),
        (F.tanh, [-0.7615942, 0, 0.9999983]),
        (F.selu, [-1.111331, 0, 7.354907]),
        (nn.CELU(2.0), [-0.7869387, 0, 7]),
        (F.mish, [-0.3034015, 0, 6.999988]),
        (F.hardtanh, [-1, 0, 1]),
        (F.hardsigmoid, [1 / 3, 0.5, 1]),
        (F.hardswish, [-1 / 3, 0, 7]),
        (nn.Hardshrink(1.0), [0, 0, 7]),
        (F.softshrink, [-0.5, 0, 6.5]),
        (F.tanhshrink, [-0.2384058, 0, 6.000002]),
        (F.softsign, [-0.5, 0, 0.875]),
        (nn.Threshold(0, 9), [9, 9, 7]),
        (F.rrelu, [-11 / 48, 0, 7]),
        (lambda x: F.prelu(x, [0.25]), [-0.25, 0, 7]),
        (lambda x: F.glu(x[:2]), [-0.5]),
        (F.softmin, [0.7308793, 0.2688755, 0.0002451827]),
        (F.softmax, [0.0003350448, 0.0009107464, 0.9987542]),
    ],
)
def test_activation_matches_reference_values(function, expected):
    assert_allclose(to_numpy(function(Tensor([-1, 0, 7]))), expected, rtol=1e-6)


@eager_and_compiled
@pytest.mark.parametrize(
    ("function", "input", "target", "expected"),
    [
        (F.mse_loss, [1, 4], [2.0, 1.0], 5),
        (F.mse_loss, [1, 4], 2.0, 2.5),
        (F.l1_loss, [1, 4], [2, 1], 2),
        (partial(F.mse_loss, weight=[3.0, 1.0]), [1, 4], [2.0, 1.0], 3),
        (partial(F.l1_loss, weight=[3.0, 1.0]), [1, 4], [2.0, 1.0], 1.5),
        (partial(F.huber_loss, delta=2, weight=[3.0, 1.0]), [1, 4], [2.0, 1.0], 2.75),
        (partial(F.smooth_l1_loss, beta=2), [1, 4], [2.0, 1.0], 1.125),
        (partial(F.kl_div, reduction="batchmean"), [[-2, -math.inf]], [[1.0, 0.0]], 2),
        (F.poisson_nll_loss, [0, 1], [5.0, 1.0], math.e / 2),
        (partial(F.gaussian_nll_loss, var=4.0), [1], [3.0], math.log(2) + 0.5),
        (F.soft_margin_loss, [-200, 200], [1.0, 1.0], 100),
        (F.hinge_embedding_loss, [3, 0.25, 2], [1, -1, -1], 1.25),
        (F.multi_margin_loss, [[1, 2, 4, 2.5]], [1], 1.125),
        (F.multilabel_margin_loss, [[0.1, 0.2, 0.4, 0.8]], [[3, 0, -1, 1]], 0.85),
        (F.binary_cross_entropy, [0.5, 0.25], [1.0, 1.0], 1.5 * math.log(2)),
        (F.binary_cross_entropy, [0, 1, 0, 1], [1.0, 0.0, 0.0, 1.0], 50),
        (F.binary_cross_entropy_with_logits, [-200, 200], [1.0, 1.0], 100),
        (F.binary_cross_entropy_with_logits, [-20], [0.0], math.exp(-20)),
        (F.binary_cross_entropy_with_logits, [20], [1.0], math.exp(-20)),
        (F.nll_loss, [[-1, -2], [-3, -math.inf]], [1, 0], 2.5),
        (F.cross_entropy, [[0, 0, 0], [9, 0, 0]], [1, -100], math.log(3)),
        (F.cross_entropy, [[1000, 0]], [1], 1000),
        (F.cross_entropy, [[0, 0, -math.inf]], [0], math.log(2)),
        (F.cross_entropy, [[0, 0]], [[0.3, 0.7]], math.log(2)),
    ],
)
def test_loss_matches_reference_value_with_finite_grad(mode, function, input, target, expected):
    inputs = Tensor(input, requires_grad=True), tensor(target)
    loss, grad = mode(lambda *inputs: compute_output_and_grads(function, inputs))(*inputs)
    assert loss.item() == pytest.approx(expected, rel=1e-6, abs=0)
    assert np.isfinite(to_numpy(grad)).all()


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.SELU, nn.CELU, nn.RReLU, nn.Mish),
        *(nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Dropout, nn.Dropout1d, nn.AlphaDropout),
    ],
)
def test_inplace_matches_out_of_place_values_and_grads(layer):
    results = []
    for inplace in (False, True):
        anygrad.manual_seed(1)
        x = Tensor(LOGITS, requires_grad=True)
        hidden = x * 2
        result = layer(inplace=inplace)(hidden)
        assert (result is hidden) == inplace
        result.square().sum().backward()
        results.append((result.tolist(), x.grad.tolist()))
    assert results[0] == results[1]


def test_dropout_preserves_mean_and_is_identity_in_eval_mode():
    x, layer = anygrad.ones(100, 100, requires_grad=True), nn.Dropout(0.75)
    y = layer(x)
    y.sum().backward()
    assert set(to_numpy(y).flat) == {0, 4}
    assert y.mean().item() == pytest.approx(1, abs=0.05)
    assert x.grad.equal(y)
    assert not layer(x).equal(y)
    assert layer.eval()(x).equal(x)
    assert not F.dropout(x, 1.0).any()


@pytest.mark.parametrize(
    ("layer", "shape", "channel_numel"),
    [
        (nn.Dropout1d, (20, 20, 3), 3),
        (nn.Dropout1d, (400, 3), 3),
        (nn.Dropout2d, (20, 20, 2, 3), 6),
        (nn.Dropout3d, (400, 2, 2, 3), 12),
        (nn.FeatureAlphaDropout, (20, 20, 2, 3), 6),
    ],
)
def test_channel_dropout_drops_entire_channels_independently(layer, shape, channel_numel):
    channels = to_numpy(layer(0.25)(anygrad.ones(shape))).reshape(400, channel_numel)
    assert (channels == channels[:, :1]).all()
    dropped = (channels[:, 0] == channels.min()).reshape(20, 20)
    assert dropped.mean() == pytest.approx(0.25, abs=0.06)
    assert not dropped.all(0).any() and not dropped.all(1).any()


def test_alpha_dropout_preserves_mean_and_variance():
    y = to_numpy(nn.AlphaDropout(0.3)(anygrad.randn(40_000)))
    assert (y.mean(), y.var()) == pytest.approx((0, 1), abs=0.02)


def test_gumbel_softmax_samples_by_probability_and_is_differentiable():
    logits = tensor([[0.2], [0.8]]).log().requires_grad_()
    choices = F.gumbel_softmax(logits.expand(2, 4000), hard=True, dim=0)
    assert set(to_numpy(choices).flat) == {0, 1}
    assert choices.mean(1).tolist() == pytest.approx([0.2, 0.8], abs=0.02)
    choices[0].mean().backward()
    assert logits.grad[0].item() == pytest.approx(-logits.grad[1].item()) and logits.grad[0] > 0


@pytest.mark.parametrize(
    "random_layer", [nn.Dropout2d(), nn.AlphaDropout(), nn.RReLU(), F.gumbel_softmax]
)
def test_compiled_random_layers_match_eager_samples(random_layer):
    x, samples = Tensor(IMAGE), []
    for function in (random_layer, anygrad.compile(random_layer, fullgraph=True)):
        anygrad.manual_seed(1)
        samples.append([to_numpy(function(x)) for _ in range(6)])
    assert_allclose(*samples, rtol=1e-5)
    assert not np.array_equal(*samples[0][-2:])


@eager_and_compiled
def test_one_hot_and_distances_match_reference_values(mode):
    assert mode(F.one_hot)(tensor([2, 0]), 3).tolist() == [[0, 0, 1], [1, 0, 0]]
    assert F.one_hot(tensor(1)).tolist() == [0, 1]
    x = Tensor([[0, 0], [3, 4], [3, 0]])
    assert mode(F.pdist)(x).tolist() == [5, 3, 4]
    assert mode(F.pairwise_distance)(x, x[2], 1.0, 0.0).tolist() == [3, 4, 0]
    assert mode(F.cosine_similarity)(x, x[2:]).tolist() == pytest.approx([0, 0.6, 1])


def test_numpy_targets_and_weights_convert_to_input_dtype():
    loss = F.cross_entropy(Tensor(LOGITS), SOFT_LABELS, WEIGHTS)
    assert loss.dtype is anygrad.float32
    assert loss.item() == pytest.approx(F.cross_entropy(LOGITS, SOFT_LABELS, WEIGHTS).item())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.mse_loss(x, x, reduction="avg"), ValueError, "'avg'"),
        (lambda x: F.l1_loss(x[:, :1], x[:, 0]), RuntimeError, r"\(4, 1\).*\(4,\)"),
        (lambda x: F.binary_cross_entropy(x, PROBABILITIES), ValueError, "with_logits"),
        (lambda x: F.binary_cross_entropy(PROBABILITIES, x), ValueError, "between 0 and 1"),
        (lambda x: nn.BCEWithLogitsLoss(x[:, 0])(x, PROBABILITIES), RuntimeError, "unsqueeze"),
        (lambda x: F.cross_entropy(x, LABELS + 1), IndexError, "label 3"),
        (lambda x: F.cross_entropy(x, LABELS * 1.0), TypeError, "long"),
        (lambda x: F.cross_entropy(x, LABELS[:, None]), RuntimeError, r"\(4, 1\)"),
        (lambda x: F.cross_entropy(x, np.eye(3, dtype=int)[LABELS]), RuntimeError, "as floats"),
        (lambda x: F.cross_entropy(x, LABELS, WEIGHTS[:2]), RuntimeError, "3 classes"),
        (lambda x: F.cross_entropy(x, SOFT_LABELS, ignore_index=0), ValueError, "ignore_index"),
        (lambda x: F.cross_entropy(x, LABELS, label_smoothing=2), ValueError, "label_smoothing"),
        (lambda x: F.huber_loss(x, x, delta=0), ValueError, "delta"),
        (lambda x: F.smooth_l1_loss(x, x, beta=-1), ValueError, "beta"),
        (lambda x: F.gaussian_nll_loss(x, x, x), ValueError, "negative var"),
        (lambda x: F.multi_margin_loss(x, LABELS - 1), IndexError, "label -1"),
        (lambda x: F.multi_margin_loss(x, LABELS[:1]), RuntimeError, "one label per row"),
        (lambda x: F.multilabel_margin_loss(x[0], LABELS[:3] + 1), IndexError, "label 3"),
        (lambda x: F.triplet_margin_loss(x, x, x[0]), RuntimeError, "same number of dim"),
        (lambda x: F.cosine_embedding_loss(x, x, x[:, :1]), RuntimeError, r"\(4,\).*\(4, 1\)"),
        (lambda x: F.one_hot(LABELS, 2), IndexError, "label 2"),
        (lambda x: F.one_hot(x, 2), TypeError, "long"),
        (lambda x: F.prelu(x, x[:, 0]), RuntimeError, "1 or 3 slopes"),
        (lambda x: F.glu(x), RuntimeError, "even size"),
        (lambda x: F.hardtanh(x, 1, 0), ValueError, "min_val"),
        (lambda x: F.dropout3d(x), RuntimeError, "5 dimensions"),
        (lambda x: F.gelu(x, "fast"), ValueError, "'fast'"),
        (lambda x: F.dropout(x.long()), TypeError, "float"),
        (lambda x: nn.Dropout(1.5), ValueError, "1.5"),
    ],
)
def test_invalid_argument_raises_descriptive_error(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor(LOGITS))
