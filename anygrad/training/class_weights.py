"""`class_weight`: a weight for each class label, computed from the training rows only."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Backend, dtypes
from anygrad.core.tensor import Tensor
from anygrad.ops import as_tensor
from anygrad.training.data.loaders import BatchSource
from anygrad.training.rng_state import RngState

ClassWeight: TypeAlias = str | Mapping[Any, float] | Sequence[float] | NDArray[Any] | Tensor


class ClassWeights:
    """Maps the labels of a batch to their weights. A label without an entry has weight 1.

    `row_weights` holds the class weight of each row of `source`.
    """

    def __init__(self, class_weight: ClassWeight, source: BatchSource, device: Backend) -> None:
        with RngState([source.loader]).preserve_state():
            labels = _to_class_labels(source.read_targets())
        unique_labels, class_indices = np.unique(labels, return_inverse=True)
        if isinstance(class_weight, str):
            if class_weight != "balanced":
                raise ValueError(
                    f"class_weight must be 'balanced', a dict or a list, got {class_weight!r}"
                )
            class_totals = np.bincount(class_indices, source.sample_weights)
            pairs = zip(unique_labels.tolist(), class_totals.tolist(), strict=True)
            mean_total = class_totals.sum() / np.count_nonzero(class_totals)
            self.weights_by_label = {
                label: float(mean_total / total) for label, total in pairs if total
            }
        else:
            self.weights_by_label = _parse_class_weight(class_weight, unique_labels.tolist())
        class_weights = np.array([self.weights_by_label.get(label, 1.0) for label in unique_labels])
        self.row_weights = class_weights[class_indices]
        self._labels = as_tensor(list(self.weights_by_label), dtypes.int64, device)
        self._weights = as_tensor(list(self.weights_by_label.values()), dtypes.float64, device)

    def __call__(self, target: Tensor) -> Tensor:
        labels = target.reshape(len(target), -1)
        if labels.shape[1] > 1:
            labels = labels.float().argmax(1, keepdim=True)
        matches = labels.long() == self._labels
        return (matches * self._weights).sum(1).where(matches.any(1), 1.0)


def _to_class_labels(targets: NDArray[Any]) -> NDArray[np.int64]:
    rows = targets.reshape(len(targets), -1).astype(np.float64)
    if rows.shape[1] == 1 and (rows == np.round(rows)).all():
        return rows[:, 0].astype(np.int64)
    if targets.ndim == 2 and np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all():
        return rows.argmax(1)
    raise ValueError(
        "class_weight requires integer labels or one-hot rows, got other targets of shape "
        f"{targets.shape}; use sample_weight, or the weight argument of the loss"
    )


def _parse_class_weight(class_weight: Any, unique_labels: list[int]) -> dict[int, float]:
    if hasattr(class_weight, "items"):  # A dict, or a pandas series indexed by label.
        weights_by_label = dict(class_weight.items())
    else:
        weights_by_label = dict(enumerate(as_tensor(class_weight, dtypes.float64, "cpu").tolist()))
        if out_of_range := [label for label in unique_labels if label >= len(weights_by_label)]:
            raise ValueError(
                f"class_weight has {len(weights_by_label)} entries, but the targets contain label "
                f"{out_of_range[0]}; pass one weight per class"
            )
    for label, weight in weights_by_label.items():
        if not isinstance(label, Real | np.bool_) or float(label) % 1:
            raise ValueError(
                f"class_weight keys must be integer labels such as {unique_labels[0]}, got "
                f"{label!r}"
            )
        if not isinstance(weight, Real) or not 0 <= float(weight) < np.inf:
            raise ValueError(
                f"class_weight[{label}] must be finite and non-negative, got {weight!r}"
            )
    unknown, unweighted = (
        sorted(weights_by_label.keys() - unique_labels),
        sorted(set(unique_labels) - weights_by_label.keys()),
    )
    if not weights_by_label or (unknown and unweighted):
        raise ValueError(
            f"class_weight has the labels {unknown}, which are not in the targets, and lacks "
            f"{unweighted}; use the target labels as keys"
        )
    return {int(label): float(weight) for label, weight in weights_by_label.items()}
