"""Seeded random variants of the workloads, to check that speed is not overfitted to them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from random import Random
from typing import Literal

from bench.workloads import TARGETS, WORKLOADS, SpeedupTarget, Workload

TARGET_FRACTION = 0.75
# Sizes stay within this factor, so that a variant remains closest to its base workload.
MAX_SIZE_FACTOR = 1.5
ACTIVATIONS = ("ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Tanh")
OPTIMIZERS: tuple[Literal["SGD", "Adam", "AdamW"], ...] = ("SGD", "Adam", "AdamW")


def sample_workloads(
    names: Iterable[str], count: int, seed: int
) -> tuple[dict[str, Workload], dict[str, SpeedupTarget]]:
    """Return `count` variants of each workload in `names`, and their targets.

    Each variant's name seeds its generator.
    """
    base_names = {f"{base}~{seed}.{index}": base for base in names for index in range(count)}
    return (
        {
            name: _perturb_workload(WORKLOADS[base], Random(name))
            for name, base in base_names.items()
        },
        {
            name: SpeedupTarget(*(TARGET_FRACTION * speedup for speedup in TARGETS[base]))
            for name, base in base_names.items()
        },
    )


def _perturb_workload(base: Workload, rng: Random) -> Workload:
    def sample_odd_size(size: int) -> int:
        return int(size * MAX_SIZE_FACTOR ** rng.uniform(-1, 1)) | 1 if size > 1 else size

    widths, heads = tuple(map(sample_odd_size, base.widths)), sample_odd_size(base.heads)
    if base.tokens:
        width = heads * sample_odd_size(base.widths[1] // heads) if heads else widths[1]
        widths = (widths[0], width, widths[0])
    if base.model in ("resnet", "mobilenet"):  # Equal widths must stay equal, for the shortcuts.
        factor = MAX_SIZE_FACTOR ** rng.uniform(-1, 1)
        widths = (base.widths[0], *(int(x * factor) | 1 for x in base.widths[1:-1]), widths[-1])
    optimizer = rng.choice(OPTIMIZERS)
    return replace(
        base,
        model="perceptron" if base.model == "dynamic_ffn" else base.model,  # ReLU-only model.
        widths=widths,
        heads=heads,
        tokens=sample_odd_size(base.tokens),
        batch_size=sample_odd_size(max(base.batch_size, 2)),
        activation=rng.choice(ACTIVATIONS),
        optimizer=optimizer,
        # A higher lr amplifies rounding error until the libraries' losses cannot be compared.
        lr=min(base.lr, 0.005) if optimizer == "SGD" else 0.0001,
    )


def describe_workload(workload: Workload) -> str:
    has_activation = workload.model != "lstm" and len(workload.widths) > 2
    fields = [
        f"{workload.model} {'-'.join(map(str, workload.widths))}",
        f"{workload.heads} heads" if workload.heads else "",
        f"{workload.tokens} tokens" if workload.tokens else "",
        workload.activation if has_activation else "",
        f"batch {workload.batch_size}",
        workload.optimizer,
    ]
    return ", ".join(filter(None, fields))
