"""Workload definitions: every library starts from the same NumPy weights and batches.

To add an architecture, give its workload a new `model`, generate its weights and examples here, and
add a builder of that name to `models.py` and to `jax_adapter.py`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

DEFAULT_BATCH_COUNT = 4
ADAM_BETAS, ADAM_EPS = (0.9, 0.999), 1e-8  # The defaults, for adapters that implement Adam.
IMAGE_SIZES = {"cnn": 28, "resnet": 32, "mobilenet": 32}


class ParameterSpec(NamedTuple):
    """The shape of a parameter, and the normal distribution that initializes it."""

    shape: tuple[int, ...]
    std: float
    mean: float = 0.0
    is_embedding: bool = False  # Every library stores an embedding as one row per token.


class SpeedupTarget(NamedTuple):
    """The speed-ups to reach on a CPU."""

    compiled: float  # Over the fastest peer.
    eager: float  # Over PyTorch eager.


def _make_layer_specs(
    inputs: int, outputs: int, *kernel_shape: int, gain: float = 2
) -> list[ParameterSpec]:
    std = math.sqrt(gain / inputs / math.prod(kernel_shape))
    return [ParameterSpec((outputs, inputs, *kernel_shape), std), ParameterSpec((outputs,), std)]


def _make_conv_norm_specs(inputs: int, outputs: int, kernel_size: int) -> list[ParameterSpec]:
    """Return the parameters of a convolution without a bias and of its batch norm."""
    weight, _ = _make_layer_specs(inputs, outputs, kernel_size, kernel_size)
    return [weight, *_make_norm_specs(outputs)]


def _make_norm_specs(width: int) -> list[ParameterSpec]:
    return [ParameterSpec((width,), 0.1, mean=1), ParameterSpec((width,), 0.1)]


@dataclass(frozen=True)
class Workload:
    """A model and its data. An epoch is one step on each batch."""

    model: Literal["perceptron", "dynamic_ffn", "cnn", "resnet", "mobilenet", "gpt", "lstm"]
    widths: tuple[int, ...]  # From input to output: features, channels or vocabulary size.
    batch_size: int
    loss: Literal["squared", "cross_entropy", "binary", "next_token"]
    optimizer: Literal["SGD", "Adam", "AdamW"]
    lr: float
    weight_decay: float = 0.01  # Applies to weights, not biases.
    density: float | None = None  # Fraction of ones in a 0/1 input; None for a normal input.
    shuffled_rows: int | None = None  # If given, an epoch shuffles and batches this many rows.
    tokens: int = 0  # The length of a language model's sequences.
    blocks: int = 1  # Transformer blocks or LSTM layers.
    heads: int = 0
    activation: str = "ReLU"  # A layer of `nn`. GELU is the tanh form, unless `exact_gelu`.
    exact_gelu: bool = False
    uses_bfloat16: bool = False  # Under autocast, with float32 weights.
    runs_on_cpu: bool = True  # If False, it runs on a CPU only when --workloads names it.
    loss_tolerance: float = 1e-4  # Relative: above rounding, and below the effect of weight decay.

    @property
    def row_count(self) -> int:
        return self.shuffled_rows or DEFAULT_BATCH_COUNT * self.batch_size

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.row_count / self.batch_size)

    @property
    def conv_blocks(self) -> list[tuple[int, int, int]]:
        """Input channels, output channels and stride of each block of a resnet or mobilenet."""
        pairs = list(pairwise(self.widths[1:-1]))
        strides = [2 if outputs > inputs else 1 for inputs, outputs in pairs]
        strides[0] = 1  # The first block keeps the image's size, even where it widens.
        return [(*pair, stride) for pair, stride in zip(pairs, strides, strict=True)]

    @property
    def mac_count(self) -> int:
        """Dense matmul multiply-adds per forward pass, for the models in `scaling`."""
        weights = [
            spec.shape
            for spec in self.get_parameter_specs()
            if len(spec.shape) > 1 and not spec.is_embedding
        ]
        macs_per_row = sum(
            math.prod(shape) * ((IMAGE_SIZES["cnn"] >> layer_index) ** 2 if len(shape) == 4 else 1)
            for layer_index, shape in enumerate(weights)
        )
        attention = 2 * self.blocks * self.tokens * self.widths[1] if self.heads else 0
        return self.batch_size * max(self.tokens, 1) * (macs_per_row + attention)

    def get_parameter_specs(self) -> list[ParameterSpec]:
        """Return the specs, in the order and shapes of PyTorch's `Module.parameters()`."""
        *inner, outputs = self.widths
        width = inner[-1]
        if self.model == "cnn":
            features = width * (IMAGE_SIZES["cnn"] >> (len(inner) - 1)) ** 2
            filters = [spec for pair in pairwise(inner) for spec in _make_layer_specs(*pair, 3, 3)]
            return filters + _make_layer_specs(features, outputs, gain=0.1)
        if self.model in ("resnet", "mobilenet"):
            return self._make_conv_specs() + _make_layer_specs(width, outputs, gain=0.1)
        if not self.tokens:
            return [spec for pair in pairwise(self.widths) for spec in _make_layer_specs(*pair)]
        embedding, head = (
            ParameterSpec((outputs, width), 1, is_embedding=True),
            _make_layer_specs(width, outputs, gain=1),
        )
        if self.model == "lstm":
            weight, bias = _make_layer_specs(width, 4 * width, gain=1)
            return [embedding, *[weight, weight, bias, bias] * self.blocks, *head]
        norm = _make_norm_specs(width)
        attention = _make_layer_specs(width, 3 * width, gain=1) + _make_layer_specs(
            width, width, gain=0.1
        )
        feed_forward = _make_layer_specs(width, 4 * width, gain=1) + _make_layer_specs(
            4 * width, width, gain=0.1
        )
        blocks = [*norm, *attention, *norm, *feed_forward] * self.blocks
        return [embedding, embedding._replace(shape=(self.tokens, width)), *blocks, *norm, *head]

    def _make_conv_specs(self) -> list[ParameterSpec]:
        specs = _make_conv_norm_specs(*self.widths[:2], 3)
        for inputs, outputs, stride in self.conv_blocks:
            if self.model == "mobilenet":
                specs += _make_conv_norm_specs(1, inputs, 3)
                specs += _make_conv_norm_specs(inputs, outputs, 1)
                continue
            specs += _make_conv_norm_specs(inputs, outputs, 3)
            specs += _make_conv_norm_specs(outputs, outputs, 3)
            if stride > 1:
                specs += _make_conv_norm_specs(inputs, outputs, 1)
        return specs

    def make_parameters(self) -> list[NDArray[np.float32]]:
        """Return the initial parameter values."""
        rng = np.random.default_rng(0)
        return [
            rng.standard_normal(spec.shape, np.float32) * spec.std + spec.mean
            for spec in self.get_parameter_specs()
        ]

    def make_examples(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return all inputs and their targets."""
        rng, features = np.random.default_rng(1), self.widths[0]
        if self.tokens:  # A random walk, so that each token is predictive of the next.
            text = rng.integers(8, size=(self.row_count, self.tokens + 1)).cumsum(1) % features
            return text[:, :-1].copy(), text[:, 1:].copy()
        image_shape = (IMAGE_SIZES[self.model],) * 2 if self.model in IMAGE_SIZES else ()
        if self.density is None:
            x = rng.standard_normal((self.row_count, features, *image_shape), np.float32)
        else:
            x = np.zeros((self.row_count, features), np.float32)
            nonzero_indices = rng.integers(
                features, size=(self.row_count, round(features * self.density))
            )
            np.put_along_axis(x, nonzero_indices, 1, axis=1)
        if self.loss == "cross_entropy":
            return x, rng.integers(self.widths[-1], size=self.row_count, dtype=np.int64)
        # Learnable targets: otherwise decay drives the weights to slow subnormal numbers.
        score = x[:, 0:100:2].sum(1, keepdims=True) - x[:, 1:100:2].sum(1, keepdims=True)
        return x, (score > 0 if self.loss == "binary" else score / 10).astype(np.float32)

    def make_batches(self) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Return the examples in order, split into batches."""
        (x, y), batch_size = self.make_examples(), self.batch_size
        return [
            (x[start : start + batch_size], y[start : start + batch_size])
            for start in range(0, self.row_count, batch_size)
        ]

    def get_row_order(self, seed: int) -> NDArray[np.intp]:
        """Return the permutation that anygrad's `DataLoader` generates from `seed`."""
        sort_keys = np.random.Generator(np.random.Philox(key=seed)).random(self.row_count)
        return np.argsort(sort_keys, stable=True)


def _make_imdb_workload(*hidden: int) -> Workload:
    return Workload("dynamic_ffn", (10_000, *hidden, 1), 512, "binary", "SGD", 0.1, density=0.013)


def _make_language_workload(
    model: Literal["gpt", "lstm"], width: int, batch_size: int, **sizes: Any
) -> Workload:
    return Workload(model, (65, width, 65), batch_size, "next_token", "AdamW", 0.001, **sizes)


def _make_full_size_workload(
    model: Literal["resnet", "mobilenet", "gpt", "lstm"],
    widths: tuple[int, ...],
    batch_size: int,
    **fields: Any,
) -> Workload:
    """Return a workload for a GPU. Depth amplifies rounding error, so the tolerance is wider."""
    loss: Any = "next_token" if "tokens" in fields else "cross_entropy"
    fields |= {"loss_tolerance": 3e-2 if fields.get("uses_bfloat16") else 5e-3}
    return Workload(model, widths, batch_size, loss, "AdamW", 1e-4, runs_on_cpu=False, **fields)


def _scale_for_cpu(name: str, **sizes: Any) -> Workload:
    return replace(
        WORKLOADS[name], uses_bfloat16=False, runs_on_cpu=True, loss_tolerance=5e-3, **sizes
    )


def _halve_widths(widths: tuple[int, ...]) -> tuple[int, ...]:
    return widths[0], *(width // 2 for width in widths[1:-1]), widths[-1]


_RESNET18_WIDTHS = (3, 64, 64, 64, 128, 128, 256, 256, 512, 512, 10)
_MOBILENET_WIDTHS = (3, 32, 64, 128, 128, 256, 256, 512, 10)
_GPT_FIELDS: dict[str, Any] = {"activation": "GELU", "exact_gelu": True, "uses_bfloat16": True}
WORKLOADS = {
    "ridge": Workload("perceptron", (200, 1), 1, "squared", "SGD", 0.001),
    "tabular": Workload("perceptron", (32, 64, 64, 1), 32, "squared", "SGD", 0.01),
    "mlp": Workload("perceptron", (784, 128, 10), 64, "cross_entropy", "SGD", 0.02),
    "imdb-4": _make_imdb_workload(4),
    "imdb-4x128": _make_imdb_workload(128, 64, 32, 16),
    "imdb-256": _make_imdb_workload(256),
    "wide": Workload("perceptron", (1024, 1024, 1024, 10), 512, "cross_entropy", "SGD", 0.02),
    "imdb-epoch": replace(
        _make_imdb_workload(256), optimizer="Adam", lr=0.001, shuffled_rows=15_000
    ),
    "cnn": Workload("cnn", (1, 16, 32, 10), 64, "cross_entropy", "AdamW", 0.001),
    "gpt": _make_language_workload("gpt", 128, 12, tokens=64, blocks=4, heads=4, activation="GELU"),
    "lstm": _make_language_workload("lstm", 64, 16, tokens=50),
    "resnet18": _make_full_size_workload("resnet", _RESNET18_WIDTHS, 256, uses_bfloat16=True),
    "resnet18-fp32": _make_full_size_workload("resnet", _RESNET18_WIDTHS, 128),
    "mobilenet": _make_full_size_workload("mobilenet", _MOBILENET_WIDTHS, 256, uses_bfloat16=True),
    "gpt-10m": _make_full_size_workload(
        "gpt", (65, 384, 65), 64, tokens=256, blocks=6, heads=6, **_GPT_FIELDS
    ),
    "gpt2": _make_full_size_workload(
        "gpt", (50_304, 768, 50_304), 8, tokens=1024, blocks=12, heads=12, **_GPT_FIELDS
    ),
    "lstm-lm": _make_full_size_workload("lstm", (10_000, 650, 10_000), 20, tokens=35, blocks=2),
}
WORKLOADS |= {
    "resnet18-cpu": _scale_for_cpu(
        "resnet18", widths=_halve_widths(_RESNET18_WIDTHS), batch_size=16
    ),
    "mobilenet-cpu": _scale_for_cpu(
        "mobilenet", widths=_halve_widths(_MOBILENET_WIDTHS), batch_size=32
    ),
    "gpt-10m-cpu": _scale_for_cpu("gpt-10m", widths=(65, 192, 65), blocks=2, batch_size=4),
    "lstm-lm-cpu": _scale_for_cpu("lstm-lm", widths=(2000, 200, 2000)),
}
TARGETS = {
    "ridge": SpeedupTarget(5, 2.5),
    "tabular": SpeedupTarget(3, 2),
    "mlp": SpeedupTarget(2, 1.3),
    "imdb-4": SpeedupTarget(3, 1),
    "imdb-4x128": SpeedupTarget(7, 1),
    "imdb-256": SpeedupTarget(9, 1),
    "wide": SpeedupTarget(1.1, 0.95),
    "cnn": SpeedupTarget(4, 0.5),
    "gpt": SpeedupTarget(1.7, 0.6),
    "lstm": SpeedupTarget(2.5, 0.5),
    "resnet18-cpu": SpeedupTarget(1.5, 0.9),
    "mobilenet-cpu": SpeedupTarget(2, 0.9),
    "gpt-10m-cpu": SpeedupTarget(1.5, 0.9),
    "lstm-lm-cpu": SpeedupTarget(1.5, 0.9),
}
