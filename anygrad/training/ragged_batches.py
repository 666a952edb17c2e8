"""Numerical tests for a loss that cannot be evaluated on the concatenation of its batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from anygrad.ops import cat
from anygrad.training.row_batches import RowBatch, concatenate_batches

ProbeFunction: TypeAlias = Callable[[RowBatch], float]
"""Returns the loss of a batch, or NaN if the loss raises."""

_MAX_PROBE_BATCH_COUNT = 8


def is_mean_over_rows(function: ProbeFunction, batches: Sequence[RowBatch]) -> bool:
    """Return whether `f([a, a, b])` is `(2 * f([a, a]) + f([b, b])) / 3` for sampled rows.

    No probe has a single row, on which a `squeeze()` in the loss would fail.
    """
    probes = _select_probe_batches(batches)
    for batch in probes:
        last = batch.row_count - 1
        mixed, first_only, last_only = (
            function(batch.select_rows(np.array(indices)))
            for indices in ([0, 0, last], [0, 0], [last, last])
        )
        if not _is_close(mixed, (2 * first_only + last_only) / 3, batch):
            return False
    return bool(probes)


def concatenate_sequences(function: ProbeFunction, batches: Sequence[RowBatch]) -> RowBatch | None:
    """Return all time steps of ragged `batches` as one row, such as `(1, sum(N * T), C)`.

    Return None unless each tensor has one ragged axis, and merging the rows of a batch into that
    axis preserves the value of `function`, as it does for a masked mean over tokens.
    """
    first, time_axes = batches[0], []
    for index, row_axis in enumerate(first.row_axes):
        sizes_by_axis = zip(*(batch.tensors[index].shape for batch in batches), strict=False)
        axes = [i for i, sizes in enumerate(sizes_by_axis) if i != row_axis and len(set(sizes)) > 1]
        if row_axis is None or len(axes) != 1:
            return None
        time_axes.append(axes[0])
    probes = _select_probe_batches(batches)
    if first.weights is not None or not probes:
        return None
    if not all(_is_close(function(_merge_rows(x, time_axes)), function(x), x) for x in probes):
        return None
    columns = zip(*(_merge_rows(batch, time_axes).tensors for batch in batches), strict=True)
    return replace(first, tensors=list(map(cat, columns, time_axes)))


def _merge_rows(batch: RowBatch, time_axes: Sequence[int]) -> RowBatch:
    tensors = []
    for tensor, row_axis, time_axis in zip(batch.tensors, batch.row_axes, time_axes, strict=True):
        axes = (row_axis, time_axis)
        tensors.append(tensor.movedim(axes, (0, 1)).flatten(0, 1)[None].movedim((0, 1), axes))
    return replace(batch, tensors=tensors)


def _select_probe_batches(batches: Sequence[RowBatch]) -> list[RowBatch]:
    """Return evenly spaced batches of at least two rows, built from single rows if necessary."""
    candidates = [batch for batch in batches if batch.row_count > 1] or batches
    probes = list(candidates[:: math.ceil(len(candidates) / _MAX_PROBE_BATCH_COUNT)])
    if probes[0].row_count > 1:
        return probes
    return [_concatenate_cropped(pair) for pair in pairwise(probes)]


def _concatenate_cropped(batches: Sequence[RowBatch]) -> RowBatch:
    """Concatenate single-row `batches`, with each tensor cropped to their common shape."""
    keys = [
        tuple(slice(min(sizes)) for sizes in zip(*(x.shape for x in column), strict=False))
        for column in zip(*(batch.tensors for batch in batches), strict=True)
    ]
    cropped = [
        replace(batch, tensors=[x[key] for x, key in zip(batch.tensors, keys, strict=True)])
        for batch in batches
    ]
    return concatenate_batches(cropped)


def _is_close(actual: float, expected: float, batch: RowBatch) -> bool:
    is_half = any(tensor.dtype.is_half for tensor in batch.tensors)
    return math.isclose(actual, expected, rel_tol=1e-2 if is_half else 1e-5, abs_tol=1e-7)
