"""Each layer and loss class, compared with PyTorch, compiled execution and finite differences."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import COMPILE_WARMUP_CALL_COUNT, to_numpy

import anygrad

rng = np.random.default_rng(0)


def sample_normal(*shape):
    return rng.normal(size=shape) * 2


class LayerCase(NamedTuple):
    name: str
    inputs: tuple
    args: tuple
    options: dict

    def __str__(self):
        options = (k if isinstance(v, np.ndarray) else f"{k}={v}" for k, v in self.options.items())
        fields = [self.name, self.inputs[0].shape, *self.args, *options]
        return "-".join(map(str, fields)).replace(" ", "")

    def build_module(self, library=anygrad):
        options = {
            k: library.tensor(v) if isinstance(v, np.ndarray) else v
            for k, v in self.options.items()
        }
        return getattr(library.nn, self.name)(*self.args, **options).double()

    def make_inputs(self, library=anygrad):
        return [library.tensor(x, requires_grad=x.dtype.kind == "f") for x in self.inputs]


def make_cases(names, inputs, *args, **choices):
    """Yield a case per class and combination of `choices`. A list gives several values."""
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    option_values = [
        choice if isinstance(choice, list) else [choice] for choice in choices.values()
    ]
    for name, combination in product(names.split(), product(*option_values)):
        yield LayerCase(name, inputs, args, dict(zip(choices, combination, strict=True)))


def make_spatial_cases(rank, x):
    suffix, kernel_size = f"{rank}d", (2, 3, 1)[:rank]
    yield from make_cases(
        f"Conv{suffix}", x, 4, 6, kernel_size, stride=2, padding=1, dilation=2, groups=[1, 2]
    )
    yield from make_cases(
        f"Conv{suffix}", x[0], 4, 4, 2, stride=[1, 2], bias=False, groups=4, padding="valid"
    )
    modes = ["reflect", "replicate", "circular"]
    yield from make_cases(f"Conv{suffix}", x, 4, 2, kernel_size, padding="same", padding_mode=modes)
    transposed = f"ConvTranspose{suffix}"
    yield from make_cases(
        transposed, x, 4, 6, kernel_size, stride=2, padding=1, output_padding=1, groups=2
    )
    yield from make_cases(transposed, x[0], 4, 2, 2, dilation=3, output_padding=[0, 2], bias=False)
    for image in (x, x[0]):
        tied = np.round(image)
        yield from make_cases(
            f"MaxPool{suffix}", tied, 3, 2, 1, ceil_mode=[True, False], return_indices=True
        )
        yield from make_cases(f"MaxPool{suffix}", tied, 2, dilation=[1, 2])
        yield from make_cases(
            f"AvgPool{suffix}", image, 3, 2, 1, True, count_include_pad=[False, True]
        )
        yield from make_cases(f"AvgPool{suffix}", image, kernel_size)
        yield from make_cases(
            f"AdaptiveMaxPool{suffix}", tied, (4, 3, 7)[:rank], return_indices=True
        )
        yield from make_cases(f"AdaptiveAvgPool{suffix}", image, output_size=[4, 1])
        yield from make_cases(
            f"InstanceNorm{suffix}", image, 4, affine=True, track_running_stats=True
        )
        yield from make_cases(f"ConstantPad{suffix}", image, (2, -1, 0, 1, -2, 3)[: 2 * rank], 1.5)
        pads = f"ZeroPad{suffix} ReflectionPad{suffix} ReplicationPad{suffix} CircularPad{suffix}"
        yield from make_cases(pads, image, 2 if image is x else (3, -1, 0, 1, -1, 2)[: 2 * rank])
    yield from make_cases(f"InstanceNorm{suffix}", x, 4, eps=0.1)
    yield from make_cases(f"BatchNorm{suffix}", x, 4, momentum=[None, 0.3])
    yield from make_cases(
        f"BatchNorm{suffix}", x, 4, 0.1, affine=False, track_running_stats=[False, True]
    )
    linear = ["linear", "bilinear", "trilinear"][rank - 1]
    yield from make_cases(
        "Upsample", x, (9, 3, 5)[:rank], mode=["nearest", "nearest-exact", "area", linear]
    )
    yield from make_cases("Upsample", x, scale_factor=1.7, mode=linear, align_corners=[False, True])


IMAGES, A, B, C = (
    sample_normal(2, 4, 6, 5),
    sample_normal(4, 3),
    sample_normal(4, 3),
    sample_normal(4, 3),
)
SIGNS, PROBABILITIES = np.sign(B), rng.uniform(0.1, 0.9, (4, 3))
WEIGHTS, LABELS = np.array([0.5, 2.0, 1.5]), np.array([2, 0, 1, 2])
MULTI_LABELS = np.array([[2, 0, -1], [-1, 1, 0], [1, -1, 2], [0, 0, 1]])
REDUCTIONS = ["mean", "sum", "none"]

LAYERS = [
    *make_spatial_cases(2, IMAGES),
    *make_spatial_cases(1, sample_normal(2, 4, 6)),
    *make_spatial_cases(3, sample_normal(2, 4, 6, 5, 4)),
    *make_cases("Conv2d", IMAGES, 4, 3, kernel_size=[1, 3], padding=[0, "same"]),
    *make_cases("AvgPool2d", IMAGES, 3, ceil_mode=True, divisor_override=5),
    *make_cases("AdaptiveAvgPool2d AdaptiveMaxPool2d", IMAGES, (None, 2)),
    *make_cases("Unfold", IMAGES, (2, 3), dilation=[2, 1], padding=1, stride=(2, 1)),
    *make_cases("Unfold", IMAGES[0], 2),
    *make_cases(
        "Fold", sample_normal(2, 12, 6), (5, 5), (2, 3), dilation=(1, 2), padding=1, stride=2
    ),
    *make_cases("Fold", sample_normal(8, 4), 3, 2),
    *make_cases("BatchNorm1d", A, 3),
    *make_cases("LayerNorm", IMAGES, normalized_shape=[(6, 5), 5], bias=[True, False]),
    *make_cases("LayerNorm RMSNorm", A[0], 3, eps=0.1, elementwise_affine=[True, False]),
    *make_cases("RMSNorm", IMAGES, (6, 5)),
    *make_cases("GroupNorm", IMAGES, num_groups=[2, 1, 4], num_channels=4, affine=[True, False]),
    *make_cases("LocalResponseNorm", IMAGES, size=[2, 3], alpha=0.5, k=2.0),
    *make_cases("Upsample", IMAGES, (9, 3), mode="bicubic", align_corners=[False, True]),
    *make_cases("Upsample", IMAGES, None, 0.7, "bilinear", recompute_scale_factor=[False, True]),
    *make_cases("UpsamplingNearest2d UpsamplingBilinear2d", IMAGES, scale_factor=[2, (1.5, 3)]),
    *make_cases("PixelShuffle", IMAGES, 2),
    *make_cases("PixelUnshuffle", IMAGES[0, :, :, :4], 2),
    *make_cases("Linear", IMAGES, 5, 2, bias=[True, False]),
    *make_cases("Bilinear", (A, sample_normal(4, 2)), 3, 2, 5, bias=[True, False]),
    *make_cases("Bilinear", (A[0], B[0]), 3, 3, 2),
    *make_cases("Unflatten", IMAGES, 2, (2, -1)),
    *make_cases("Flatten", IMAGES, 1, 2),
]
ACTIVATIONS_AND_LOSSES = [
    *make_cases("ReLU ReLU6 LeakyReLU ELU GELU SiLU Softplus Sigmoid LogSigmoid Tanh", A * 2),
    *make_cases("SELU CELU Mish Hardtanh Hardsigmoid Hardswish Tanhshrink Softsign", A * 2),
    *make_cases("CELU", A, 0.5),
    *make_cases("Hardtanh Threshold", A, -0.5, 2.0),
    *make_cases("Hardshrink Softshrink", A, lambd=[0.5, 2.0]),
    *make_cases("RReLU", A, 0.2, 0.2),
    *make_cases("PReLU", IMAGES, num_parameters=[4, 1]),
    *make_cases("PReLU", A[0], init=0.1),
    *make_cases("Softmax LogSoftmax Softmin GLU", IMAGES, dim=[1, -2]),
    *make_cases("Softmax2d", IMAGES[0]),
    *make_cases("CosineSimilarity", (A, B[:1]), dim=[1, 0]),
    *make_cases("PairwiseDistance", (A, B), p=[2.0, 1.0, 3.0], keepdim=[False, True]),
    *make_cases("PairwiseDistance", (A[0], B[0]), eps=0.1),
    *make_cases("MSELoss L1Loss SmoothL1Loss HuberLoss", (A, B), reduction=REDUCTIONS),
    *make_cases("SmoothL1Loss", (A, B), beta=[0.0, 2.5]),
    *make_cases("HuberLoss", (A, B), delta=2.5),
    *make_cases("BCELoss", (PROBABILITIES, PROBABILITIES[::-1].copy()), weight=WEIGHTS),
    *make_cases("BCEWithLogitsLoss", (A, PROBABILITIES), pos_weight=WEIGHTS),
    *make_cases("NLLLoss CrossEntropyLoss", (A, LABELS), weight=WEIGHTS, ignore_index=1),
    *make_cases(
        "KLDivLoss", (A, PROBABILITIES), reduction=["batchmean", "none"], log_target=[False, True]
    ),
    *make_cases(
        "PoissonNLLLoss", (PROBABILITIES, np.abs(B)), full=[True, False], log_input=[False, True]
    ),
    *make_cases("GaussianNLLLoss", (A, B, PROBABILITIES), full=[True, False], reduction=REDUCTIONS),
    *make_cases("GaussianNLLLoss", (A, B[:, :1], PROBABILITIES[:, 0])),
    *make_cases("SoftMarginLoss", (A, SIGNS.astype(int)), reduction=REDUCTIONS),
    *make_cases("HingeEmbeddingLoss", (A, SIGNS.astype(int)), margin=0.5, reduction=REDUCTIONS),
    *make_cases("MarginRankingLoss", (A, C, SIGNS), margin=0.5, reduction=REDUCTIONS),
    *make_cases(
        "CosineEmbeddingLoss", (A, C, np.array([1, -1, -1, 1])), margin=-0.5, reduction=REDUCTIONS
    ),
    *make_cases("CosineEmbeddingLoss", (A[0], C[0], np.array(1))),
    *make_cases(
        "TripletMarginLoss", (A, B, C), 2.0, p=[2.0, 1.0], swap=[True, False], reduction="none"
    ),
    *make_cases("TripletMarginLoss", (A[0], B[0], C[0]), margin=9.0),
    *make_cases("TripletMarginWithDistanceLoss", (A, B, C), margin=2.0, swap=[True, False]),
    *make_cases(
        "MultiLabelSoftMarginLoss", (A, PROBABILITIES), weight=[WEIGHTS, None], reduction=REDUCTIONS
    ),
    *make_cases(
        "MultiMarginLoss", (A, LABELS), p=[2, 1], margin=2.0, weight=WEIGHTS, reduction=REDUCTIONS
    ),
    *make_cases("MultiMarginLoss", (A[0], np.array(1)), reduction="none"),
    *make_cases("MultiLabelMarginLoss", (A, MULTI_LABELS), reduction=REDUCTIONS),
    *make_cases("MultiLabelMarginLoss", (A[0], MULTI_LABELS[0]), reduction="none"),
]


def select_first_case_per_family(cases):
    return list({case.name.rstrip("123d"): case for case in reversed(cases)}.values())


def compute_outputs_and_grads(module, inputs, library=anygrad):
    """Return the outputs, followed by the gradients of the inputs and the parameters."""
    result = module(*inputs)
    output, *others = result if isinstance(result, tuple) else (result,)
    leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
    return [output.detach(), *others, *library.autograd.grad(output.sin().sum(), leaves)]


def assert_all_close(actual, expected, rtol=1e-9):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_allclose(
            to_numpy(actual_tensor), to_numpy(expected_tensor), rtol=rtol, atol=1e-11, strict=True
        )


@pytest.mark.parametrize("case", LAYERS + ACTIVATIONS_AND_LOSSES, ids=str)
def test_layer_with_pytorch_state_matches_pytorch(case):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, torch_module = case.build_module(), case.build_module(torch)
    for parameter in torch_module.parameters():
        torch.nn.init.normal_(parameter)
    module.load_state_dict({name: x.numpy() for name, x in torch_module.state_dict().items()})
    assert list(module.state_dict()) == list(torch_module.state_dict())
    inputs = case.make_inputs()
    # PyTorch's derivative is 1 / 6 rounded to float32.
    rtol = 1e-7 if case.name == "Hardsigmoid" else 1e-9
    for training in [True, True, False] if "Norm" in case.name else [True]:
        expected = compute_outputs_and_grads(
            torch_module.train(training), case.make_inputs(torch), torch
        )
        assert_all_close(compute_outputs_and_grads(module.train(training), inputs), expected, rtol)
        assert_all_close(module.state_dict().values(), torch_module.state_dict().values())
    assert_all_close(inputs, case.make_inputs())


@pytest.mark.parametrize(
    "case", select_first_case_per_family(LAYERS + ACTIVATIONS_AND_LOSSES), ids=str
)
def test_compiled_layer_matches_eager(case):
    eager_module, module, inputs = case.build_module(), case.build_module(), case.make_inputs()
    module.load_state_dict(eager_module.state_dict())
    step = anygrad.compile(
        lambda *inputs: compute_outputs_and_grads(module, inputs), fullgraph=True
    )
    for _ in range(COMPILE_WARMUP_CALL_COUNT):
        assert_all_close(step(*inputs), compute_outputs_and_grads(eager_module, inputs))
    assert_all_close(module.state_dict().values(), eager_module.state_dict().values())


@pytest.mark.parametrize(
    "case", select_first_case_per_family(LAYERS + ACTIVATIONS_AND_LOSSES), ids=str
)
def test_first_and_second_derivatives_match_finite_differences(case):
    module, (x, *others) = case.build_module(), case.make_inputs()
    direction = anygrad.randn_like(x)

    def compute_value_and_derivatives(offset):
        distance = anygrad.tensor(offset, dtype=anygrad.float64, requires_grad=True)
        result = module(x + (distance + 0.001) * direction, *others)  # The offset breaks ties.
        value = (result[0] if isinstance(result, tuple) else result).sin().sum()
        (first_derivative,) = anygrad.autograd.grad(value, distance, create_graph=True)
        (second_derivative,) = anygrad.autograd.grad(first_derivative, distance)
        return np.array([value.item(), first_derivative.item(), second_derivative.item()])

    differences = (
        compute_value_and_derivatives(1e-6) - compute_value_and_derivatives(-1e-6)
    ) / 2e-6
    assert_allclose(compute_value_and_derivatives(0.0)[1:], differences[:2], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("dtype", [anygrad.float32, anygrad.float16], ids=str)
def test_layers_preserve_dtype_and_return_viewable_output(backend, dtype):
    if backend == "strict" and dtype is anygrad.float16:
        pytest.skip("the array API has no float16")
    for case in LAYERS + ACTIVATIONS_AND_LOSSES:
        inputs = [x.to(dtype) if x.is_floating_point() else x for x in case.make_inputs()]
        result = case.build_module().to(dtype)(*inputs)
        output = result[0] if isinstance(result, tuple) else result
        assert output.dtype is dtype, case
        assert output.view(-1).isfinite().all(), case
