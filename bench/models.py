"""The models and losses, written once for anygrad and for PyTorch, whose names are the same."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from bench.workloads import IMAGE_SIZES, Workload


def get_loss_function(library: Any, workload: Workload) -> Callable[[Any, Any], Any]:
    F = library.nn.functional
    return {
        "squared": F.mse_loss,
        "cross_entropy": F.cross_entropy,
        "binary": F.binary_cross_entropy_with_logits,
        "next_token": lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten()),
    }[workload.loss]


def make_forward(
    library: Any, workload: Workload, model: Any, device_type: str
) -> Callable[[Any, Any], Any]:
    """Return the function from a batch to its loss, under autocast if the workload uses it."""
    compute_loss = get_loss_function(library, workload)

    def run_forward(x: Any, y: Any) -> Any:
        return compute_loss(model(x), y)

    if workload.uses_bfloat16:
        return library.autocast(device_type, library.bfloat16)(run_forward)
    return run_forward


def build_model(library: Any, workload: Workload) -> Any:
    builders = {
        "cnn": _build_cnn,
        "resnet": _build_conv_net,
        "mobilenet": _build_conv_net,
        "gpt": _build_gpt,
        "lstm": _build_lstm,
    }
    return builders.get(workload.model, _build_mlp)(library.nn, workload)


def _build_activation(nn: Any, workload: Workload) -> Any:
    if workload.activation == "GELU" and not workload.exact_gelu:
        return nn.GELU("tanh")
    return getattr(nn, workload.activation)()


def _build_mlp(nn: Any, workload: Workload) -> Any:
    sizes = pairwise(workload.widths)
    layers = [
        layer for pair in sizes for layer in (nn.Linear(*pair), _build_activation(nn, workload))
    ]
    return nn.Sequential(*layers[:-1])


def _build_cnn(nn: Any, workload: Workload) -> Any:
    *channels, class_count = workload.widths
    layers = [
        layer
        for pair in pairwise(channels)
        for layer in (
            nn.Conv2d(*pair, 3, padding=1),
            _build_activation(nn, workload),
            nn.MaxPool2d(2),
        )
    ]
    image_size = IMAGE_SIZES["cnn"] >> (len(channels) - 1)
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(channels[-1] * image_size**2, class_count)
    )


def _build_conv_net(nn: Any, workload: Workload) -> Any:
    """Return a CIFAR ResNet or a MobileNet: a stem, the blocks, average pooling and a head."""

    def build_conv_norm(
        in_channels: int, out_channels: int, kernel_size: int, stride: int, groups: int = 1
    ) -> Any:
        conv = nn.Conv2d(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            kernel_size // 2,
            groups=groups,
            bias=False,
        )
        return nn.Sequential(conv, nn.BatchNorm2d(out_channels))

    class ResidualBlock(nn.Module):
        def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
            super().__init__()
            self.conv1 = build_conv_norm(in_channels, out_channels, 3, stride)
            self.conv2 = build_conv_norm(out_channels, out_channels, 3, 1)
            self.shortcut = (
                build_conv_norm(in_channels, out_channels, 1, stride)
                if stride > 1
                else nn.Identity()
            )

        def forward(self, x: Any) -> Any:
            return (self.conv2(self.conv1(x).relu()) + self.shortcut(x)).relu()

    def build_separable_block(in_channels: int, out_channels: int, stride: int) -> Any:
        depthwise = build_conv_norm(in_channels, in_channels, 3, stride, groups=in_channels)
        pointwise = build_conv_norm(in_channels, out_channels, 1, 1)
        return nn.Sequential(depthwise, nn.ReLU(), pointwise, nn.ReLU())

    build_block = ResidualBlock if workload.model == "resnet" else build_separable_block
    return nn.Sequential(
        build_conv_norm(*workload.widths[:2], 3, 1),
        nn.ReLU(),
        *(build_block(*block) for block in workload.conv_blocks),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(*workload.widths[-2:]),
    )


def _build_gpt(nn: Any, workload: Workload) -> Any:
    vocabulary_size, width, _ = workload.widths

    class Embeddings(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.Embedding(vocabulary_size, width)
            self.positions = nn.Embedding(workload.tokens, width)

        def forward(self, tokens: Any) -> Any:
            return self.tokens(tokens) + self.positions.weight

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.heads = workload.heads
            self.qkv_projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
            self.output_projection = nn.Linear(width, width)
            self.feed_forward = nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                _build_activation(nn, workload),
                nn.Linear(4 * width, width),
            )

        def forward(self, x: Any) -> Any:
            projections = self.qkv_projection(x).chunk(3, -1)
            q, k, v = [
                projection.unflatten(-1, (self.heads, -1)).transpose(1, 2)
                for projection in projections
            ]
            attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.output_projection(attended.transpose(1, 2).flatten(2))
            return x + self.feed_forward(x)

    blocks = [Block() for _ in range(workload.blocks)]
    return nn.Sequential(
        Embeddings(), *blocks, nn.LayerNorm(width), nn.Linear(width, vocabulary_size)
    )


def _build_lstm(nn: Any, workload: Workload) -> Any:
    vocabulary_size, width, _ = workload.widths

    class LanguageModel(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = nn.Embedding(vocabulary_size, width)
            self.lstm = nn.LSTM(width, width, workload.blocks, batch_first=True)
            self.head = nn.Linear(width, vocabulary_size)

        def forward(self, tokens: Any) -> Any:
            return self.head(self.lstm(self.embedding(tokens))[0])

    return LanguageModel()
