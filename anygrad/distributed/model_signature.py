"""Text descriptions of a model's layers, for comparison across ranks and with checkpoints."""

from __future__ import annotations

import re

from anygrad.nn.modules.module import Module


def describe_layers(model: Module, *, built_in_settings_only: bool = False) -> dict[str, str]:
    """Return a description of each layer. Checkpoints store this text, so it must not change.

    `built_in_settings_only` omits a user-defined `extra_repr`, which may include values that
    legitimately differ between ranks, such as the device.
    """
    descriptions = {}
    for name, layer in model.named_modules():
        includes_settings = (
            layer.extra_repr.__module__.startswith("anygrad.") if built_in_settings_only else True
        )
        text = describe_layer(layer) if includes_settings else layer.__class__.__name__
        descriptions[f"layer {name}" if name else "model"] = text
    return descriptions


def describe_layer(layer: Module) -> str:
    return strip_addresses(f"{layer.__class__.__name__}({layer.extra_repr()})")


def strip_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)
