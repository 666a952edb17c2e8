"""Counts of the nonzero weights, inputs and units of a model."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygrad import nn
from anygrad.ops.convert import upcast_half
from anygrad.regularization.weight_axes import LayerWeight, get_layer_weights

_MAX_PRINTED_FEATURES = 20


class Count(NamedTuple):
    """The number of nonzero elements, `kept`, out of `total`."""

    kept: int
    total: int

    def __str__(self) -> str:
        return f"{self.kept:,} / {self.total:,}"


class LayerSparsity(NamedTuple):
    """The counts for one weight. An input or unit is kept if any of its weights is nonzero."""

    weights: Count
    inputs: Count
    units: Count


@dataclass(frozen=True, repr=False)
class SparsityReport:
    """The result of `sparsity`. It prints as a table, followed by the strongest features.

    Attributes:
        layers: The counts of each weight, by parameter name.
        input_layer: The name of the weight whose inputs are the features.
        features: The name of each input of `input_layer`.
        strengths: For each feature, its signed weight if it has only one, or else their norm.
    """

    layers: dict[str, LayerSparsity]
    input_layer: str
    features: list[Hashable]
    strengths: list[float]

    @property
    def kept(self) -> list[Hashable]:
        """The features with a nonzero weight, in input order."""
        return [
            name for name, strength in zip(self.features, self.strengths, strict=True) if strength
        ]

    @property
    def dropped(self) -> list[Hashable]:
        """The features whose weights are all exactly zero."""
        return [
            name
            for name, strength in zip(self.features, self.strengths, strict=True)
            if not strength
        ]

    @property
    def weights(self) -> Count:
        """The count of nonzero weights over all layers."""
        counts = [layer.weights for layer in self.layers.values()]
        return Count(sum(count.kept for count in counts), sum(count.total for count in counts))

    def strongest(self, count: int | None = None) -> list[tuple[Hashable, float]]:
        """Return the kept features in descending order of absolute strength.

        Args:
            count: The maximum number of features, or None for all.

        Returns:
            A list of `(feature, strength)` pairs.

        Raises:
            ValueError: If `count` is negative.
        """
        if count is not None and count < 0:
            raise ValueError(f"count must be 0 or more, got {count}")
        pairs = [pair for pair in zip(self.features, self.strengths, strict=True) if pair[1]]
        return sorted(pairs, key=lambda pair: -abs(pair[1]))[:count]

    def __repr__(self) -> str:
        kept, total = self.weights
        counts = [[name, *map(str, layer)] for name, layer in self.layers.items()]
        ranked = self.strongest()
        printed_rows = [
            [_format_feature_name(name), f"{strength:.4g}"]
            for name, strength in ranked[:_MAX_PRINTED_FEATURES]
        ]
        lines = [
            f"{total - kept:,} of {total:,} weights are zero ({1 - kept / max(total, 1):.1%})",
            *_format_table([["kept in", *LayerSparsity._fields], *counts]),
            f"{len(ranked):,} of {len(self.features):,} features are kept in {self.input_layer}",
            *_format_table(printed_rows),
        ]
        if len(ranked) > len(printed_rows):
            lines.append(f"  and {len(ranked) - len(printed_rows):,} more")
        return "\n".join(lines)


def sparsity(
    model: nn.Module,
    feature_names: Iterable[Hashable] | None = None,
    *,
    input_layer: str | None = None,
) -> SparsityReport:
    """Count the exact zeros in a model's weights, and list the features that it uses.

    Features are the inputs of one weight: columns for a Linear, channels for a convolution and
    tokens for an embedding.

    Args:
        model: The model to inspect.
        feature_names: One name per feature, in input order. Defaults to the columns of the
            dataframe that `fit` received, or else to the indices.
        input_layer: The name of the layer or weight that reads the features. Defaults to the
            model's first weight.

    Returns:
        A `SparsityReport`.

    Raises:
        TypeError: If `model` is not a module, or `feature_names` is a string, set or dict.
        ValueError: If no weight matches, or `feature_names` has the wrong length.
    """
    weights = get_layer_weights(model)
    if not weights:
        raise ValueError(f"model of type {type(model).__name__} has no weights")
    input_weight = _find_weight(weights, input_layer)
    layers, strengths = {}, []
    for weight in weights:
        grouped = _to_grouped_array(weight)
        is_nonzero = grouped != 0
        layers[weight.name] = LayerSparsity(
            _count_nonzero(is_nonzero),
            _count_nonzero(is_nonzero.any((1, 3))),
            _count_nonzero(is_nonzero.any((2, 3))),
        )
        if weight is input_weight:
            strengths = _compute_feature_strengths(grouped)
    if isinstance(feature_names, str | set | frozenset | dict):
        raise TypeError(
            "feature_names must list the names in the order of the inputs, "
            f"got a {type(feature_names).__name__}"
        )
    if feature_names is None:
        columns = getattr(model, "feature_names_in_", ())
        reads_model_inputs = input_weight is weights[0] and not input_weight.has_inputs_first
        has_names = reads_model_inputs and _has_name_per_feature(columns, strengths)
        feature_names = columns if has_names else range(len(strengths))
    features = [name.item() if isinstance(name, np.generic) else name for name in feature_names]
    if len(features) != len(strengths):
        raise ValueError(
            f"feature_names has {len(features)} names, but {input_weight.name} has "
            f"{len(strengths)} inputs; pass one name per input, or set input_layer"
        )
    return SparsityReport(layers, input_weight.name, features, strengths)


def _has_name_per_feature(columns: Sequence[Any], strengths: Sequence[float]) -> bool:
    """Return whether `columns` names each feature. It is nested for several input dataframes."""
    return len(columns) == len(strengths) and not any(isinstance(x, list) for x in columns)


def _find_weight(weights: Sequence[LayerWeight], name: str | None) -> LayerWeight:
    for weight in weights:
        if name is None or weight.name == name or weight.name.startswith(f"{name}."):
            return weight
    names = ", ".join(weight.name for weight in weights)
    raise ValueError(f"input_layer={name!r} matches no weight; the weights are {names}")


def _to_grouped_array(weight: LayerWeight) -> NDArray[Any]:
    """Return the values on the host, with the axes (group, unit, input, kernel element)."""
    values = np.atleast_2d(upcast_half(weight.tensor.detach()).numpy())
    dim0_size, dim1_size, *kernel_shape = values.shape
    grouped = values.reshape(
        weight.group_count, dim0_size // weight.group_count, dim1_size, int(np.prod(kernel_shape))
    )
    return grouped.swapaxes(1, 2) if weight.has_inputs_first else grouped


def _compute_feature_strengths(grouped: NDArray[Any]) -> list[float]:
    if grouped.shape[1] == grouped.shape[3] == 1:
        return grouped.ravel().tolist()
    if grouped.itemsize == 8:  # float64 squares could underflow and drop a nonzero feature.
        return np.hypot.reduce(grouped, axis=(1, 3), initial=0.0).ravel().tolist()
    return np.sqrt(np.einsum("abcd,abcd->ac", grouped, grouped, dtype=float)).ravel().tolist()


def _count_nonzero(mask: Any) -> Count:
    return Count(int(np.count_nonzero(mask)), mask.size)


def _format_feature_name(name: Hashable) -> str:
    text = str(name)
    return text if text.isprintable() and text.strip() else repr(text)


def _format_table(rows: list[list[str]]) -> list[str]:
    """Return indented lines, with the first column left-aligned and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]
