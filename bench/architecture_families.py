"""Seeded random architectures, written once for anygrad and for PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from random import Random
from typing import Any, NamedTuple

CLASS_COUNT = 21


class Architecture(NamedTuple):
    """A model whose output has the classes on axis 1, and the shapes of its batches."""

    model: Any
    input_shape: tuple[int, ...]
    target_shape: tuple[int, ...]
    has_token_input: bool = False


def _make_module(nn: Any, forward: Callable[..., Any], **children: Any) -> Any:
    """Return a module that computes `forward(self, x)` and has the attributes `children`."""
    module = type("Block", (nn.Module,), {"forward": forward})()
    for name, child in children.items():
        setattr(module, name, child)
    return module


def _make_residual(nn: Any, *layers: Any) -> Any:
    return _make_module(nn, lambda self, x: x + self.body(x), body=nn.Sequential(*layers))


def _make_image_classifier(nn: Any, rng: Random, layers: list[Any], width: int) -> Architecture:
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASS_COUNT)
    batch_size, size = rng.randint(10, 24), rng.randint(28, 44)
    return Architecture(nn.Sequential(*layers, *head), (batch_size, 3, size, size), (batch_size,))


def build_vgg(library: Any, rng: Random) -> Architecture:
    nn, width, layers = library.nn, rng.randint(18, 40), []
    for inputs, outputs in pairwise([3, width, 2 * width, 4 * width]):
        layers += [nn.Conv2d(inputs, outputs, rng.choice([3, 5]), padding="same"), nn.ReLU()]
        layers += [nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    return _make_image_classifier(nn, rng, layers, 4 * width)


def build_resnext(library: Any, rng: Random) -> Architecture:
    nn, width = library.nn, 8 * rng.randint(8, 16)
    layers = [nn.Conv2d(3, width, 7, 2, 3), nn.BatchNorm2d(width), nn.SiLU()]
    for dilation in (1, 1, 2):
        grouped = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation, groups=4)
        body = [nn.Conv2d(width, width, 1), nn.BatchNorm2d(width), nn.SiLU(), grouped]
        body += [nn.BatchNorm2d(width), nn.SiLU(), nn.Conv2d(width, width, 1)]
        layers.append(_make_residual(nn, *body))
    return _make_image_classifier(nn, rng, layers, width)


def build_convnext(library: Any, rng: Random) -> Architecture:
    nn, width = library.nn, rng.randint(36, 72)

    def run_block(self: Any, x: Any) -> Any:
        return x + self.mlp(self.depthwise(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    layers = [nn.Conv2d(3, width, 2, 2)]
    for _ in range(3):
        depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        expand, project = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        mlp = nn.Sequential(nn.LayerNorm(width), expand, nn.GELU(), project)
        layers.append(_make_module(nn, run_block, depthwise=depthwise, mlp=mlp))
    return _make_image_classifier(nn, rng, layers, width)


def build_unet(library: Any, rng: Random) -> Architecture:
    nn, width = library.nn, 4 * rng.randint(4, 8)

    def build_stage(inputs: int, outputs: int) -> Any:
        first = nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()
        return nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, padding=1), nn.LeakyReLU())

    def run_level(self: Any, x: Any) -> Any:
        skip = self.encode(x)
        return self.decode(library.cat([skip, self.lower_levels(skip)], 1))

    level = build_stage(2 * width, 4 * width)
    for inputs, outputs in ((width, 2 * width), (3, width)):
        upsample = nn.ConvTranspose2d(2 * outputs, outputs, 2, 2)
        if rng.random() < 0.5:
            upsample = nn.Sequential(nn.Conv2d(2 * outputs, outputs, 1), nn.Upsample(None, 2))
        level = _make_module(
            nn,
            run_level,
            encode=build_stage(inputs, outputs),
            lower_levels=nn.Sequential(nn.MaxPool2d(2), level, upsample),
            decode=build_stage(2 * outputs, outputs),
        )
    batch_size, size = rng.randint(3, 6), 4 * rng.randint(10, 18)
    model = nn.Sequential(level, nn.Conv2d(width, CLASS_COUNT, 1))
    return Architecture(model, (batch_size, 3, size, size), (batch_size, size, size))


def build_tcn(library: Any, rng: Random) -> Architecture:
    nn, width = library.nn, rng.randint(40, 90)
    layers = [nn.Conv1d(9, width, 5, padding=2)]
    for dilation in (1, 2, 4, 8):
        convolution = nn.Conv1d(width, width, 3, padding=dilation, dilation=dilation)
        layers.append(_make_residual(nn, convolution, nn.BatchNorm1d(width), nn.ELU()))
    batch_size, length = rng.randint(8, 20), rng.randint(200, 400)
    model = nn.Sequential(*layers, nn.Conv1d(width, CLASS_COUNT, 1))
    return Architecture(model, (batch_size, 9, length), (batch_size, length))


def _make_language_model(nn: Any, rng: Random, layers: list[Any], width: int) -> Architecture:
    head = nn.Linear(width, CLASS_COUNT)
    head = _make_module(nn, lambda self, x: self.linear(x).transpose(1, 2), linear=head)
    shape = rng.randint(3, 8), rng.randint(90, 250)
    model = nn.Sequential(nn.Embedding(CLASS_COUNT, width), *layers, head)
    return Architecture(model, shape, shape, has_token_input=True)


def build_encoder(library: Any, rng: Random) -> Architecture:
    nn, head_count = library.nn, rng.randint(3, 6)
    width = head_count * rng.randint(20, 48)
    options = {"dropout": 0.0, "batch_first": True, "norm_first": rng.random() < 0.5}
    layers = [nn.TransformerEncoderLayer(width, head_count, 3 * width, **options) for _ in range(3)]
    return _make_language_model(nn, rng, layers, width)


def build_llama(library: Any, rng: Random) -> Architecture:
    nn, F, head_size = library.nn, library.nn.functional, 2 * rng.randint(10, 20)
    width = 6 * head_size

    def rotate_pairs(x: Any) -> Any:
        frequencies = 1e-4 ** (library.arange(head_size // 2) / (head_size // 2))
        angles = library.arange(x.shape[-2])[:, None] * frequencies
        (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
        return library.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def run_attention(self: Any, x: Any) -> Any:
        heads = self.qkv(x).unflatten(-1, (-1, head_size)).transpose(1, 2)
        q, k, v = heads.split([6, 2, 2], 1)
        options = {"is_causal": True, "enable_gqa": True}
        attended = F.scaled_dot_product_attention(rotate_pairs(q), rotate_pairs(k), v, **options)
        return self.output(attended.transpose(1, 2).flatten(2))

    def run_swiglu(self: Any, x: Any) -> Any:
        return self.down(F.silu(self.gate(x)) * self.up(x))

    layers = []
    for _ in range(2):
        qkv, output = nn.Linear(width, 10 * head_size, False), nn.Linear(width, width, False)
        gate, up = nn.Linear(width, 3 * width, False), nn.Linear(width, 3 * width, False)
        attention = _make_module(nn, run_attention, qkv=qkv, output=output)
        swiglu = _make_module(nn, run_swiglu, gate=gate, up=up, down=nn.Linear(3 * width, width))
        layers += [_make_residual(nn, nn.RMSNorm(width), body) for body in (attention, swiglu)]
    return _make_language_model(nn, rng, layers, width)


def build_gru(library: Any, rng: Random) -> Architecture:
    nn, width = library.nn, rng.randint(50, 120)
    gru = nn.GRU(2 * width, width, 2, batch_first=True, bidirectional=True)
    layer = _make_module(nn, lambda self, x: self.gru(x)[0], gru=gru)
    return _make_language_model(nn, rng, [layer], 2 * width)


FAMILIES = {
    "vgg": build_vgg,
    "resnext": build_resnext,
    "convnext": build_convnext,
    "unet": build_unet,
    "tcn": build_tcn,
    "encoder": build_encoder,
    "llama": build_llama,
    "gru": build_gru,
}
