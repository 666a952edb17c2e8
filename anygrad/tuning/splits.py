"""Stratified hold-out and k-fold splits."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int64]
Folds: TypeAlias = int | Iterable[tuple[Any, Any]]

DEFAULT_VALIDATION_SPLIT = 0.2


class Split(NamedTuple):
    """The row indices of the training and validation sets. Generated splits are shuffled."""

    training: Indices
    validation: Indices


def get_class_indices(targets: NDArray[Any]) -> Indices:
    """Return each row's class index, from labels or one-hot rows. Other targets give all zeros."""
    matrix = targets.reshape(len(targets), -1)
    if matrix.shape[1] == 1 and (matrix == np.trunc(matrix.astype(float))).all():
        return np.unique(matrix[:, 0], return_inverse=True)[1]
    if np.isin(matrix, (0, 1)).all() and (matrix.sum(1) == 1).all():
        return matrix.argmax(1)
    return np.zeros(len(matrix), np.int64)


def make_stratified_order(classes: Indices, rng: np.random.Generator) -> Indices:
    """Return a permutation in which every contiguous range has about the overall class ratios."""
    indices_by_class, class_counts = _shuffle_within_classes(classes, rng), np.bincount(classes)
    sorted_classes = classes[indices_by_class]
    index_in_class = (
        np.arange(len(classes)) - (np.cumsum(class_counts) - class_counts)[sorted_classes]
    )
    return indices_by_class[
        np.argsort(
            (index_in_class + rng.random(len(class_counts))[sorted_classes])
            / class_counts[sorted_classes]
        )
    ]


def make_holdout_split(classes: Indices, fraction: float, rng: np.random.Generator) -> Split:
    if not isinstance(fraction, Real) or not 0 < fraction < 1:
        raise ValueError(f"validation_split must be a fraction between 0 and 1, got {fraction!r}")
    validation_count = round(fraction * len(classes))
    if not 0 < validation_count < len(classes):
        raise ValueError(
            f"validation_split={fraction} holds out {validation_count} of {len(classes)} rows; "
            "the training and validation sets each need at least one row"
        )
    order = make_stratified_order(classes, rng)
    return Split(
        rng.permutation(order[validation_count:]), rng.permutation(order[:validation_count])
    )


def make_folds(
    classes: Indices, folds: Folds, rng: np.random.Generator, has_custom_index: bool = False
) -> list[Split]:
    """Return `folds` stratified splits, or validate the index pairs that `folds` contains."""
    row_count = len(classes)
    if isinstance(folds, Iterable) and not isinstance(folds, str):
        splits = [_parse_fold(pair, row_count, rng, has_custom_index) for pair in folds]
        if not splits:
            raise ValueError("folds is empty; if it is a generator, it may be exhausted")
        return splits
    if not isinstance(folds, Integral) or not 2 <= int(folds) <= row_count:
        raise ValueError(
            f"folds must be an integer from 2 to the {row_count} rows, or pairs of training and "
            f"validation indices, got {folds!r}"
        )
    indices_by_class = _shuffle_within_classes(classes, rng)
    fold_ids = np.arange(row_count) % int(folds)
    return [
        Split(
            rng.permutation(indices_by_class[fold_ids != fold]),
            rng.permutation(indices_by_class[fold_ids == fold]),
        )
        for fold in range(int(folds))
    ]


def validate_indices(values: Any, row_count: int, name: str) -> Indices:
    """Return `values` as an int64 array of indices in `[0, row_count)`. Errors mention `name`."""
    indices = np.asarray(values)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must be a list of one or more row indices, "
            f"got {indices.dtype} of shape {indices.shape}"
        )
    if indices.min() < 0 or indices.max() >= row_count:
        raise ValueError(
            f"{name} must contain indices from 0 to {row_count - 1}, "
            f"got {indices.min()} to {indices.max()}"
        )
    return indices.astype(np.int64)


def _parse_fold(
    pair: Any, row_count: int, rng: np.random.Generator, has_custom_index: bool
) -> Split:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(
            f"each fold must be a pair of training and validation indices, got {pair!r:.80}"
        )
    if has_custom_index and any(hasattr(indices, "get_indexer") for indices in pair):
        raise ValueError(
            "folds contains a pandas Index, but the dataframe's labels differ from its row "
            "indices; pass df.index.get_indexer(labels), or use df.reset_index(drop=True)"
        )
    training, validation = (
        validate_indices(indices, row_count, "each index list in folds") for indices in pair
    )
    if len(overlap := np.intersect1d(training, validation)):
        raise ValueError(
            f"a fold has row {overlap[0]} in both its training and validation indices; "
            "remove it from one of them"
        )
    return Split(training, rng.permutation(validation))


def _shuffle_within_classes(classes: Indices, rng: np.random.Generator) -> Indices:
    """Return the row indices sorted by class, and shuffled within each class."""
    shuffled = rng.permutation(len(classes))
    return shuffled[np.argsort(classes[shuffled], kind="stable")]
