"""Infers the row order of an output whose row axis is flattened with other axes.

Such an axis is `(outer, row_count, stride)` in C order: `(N * T, C)` has `stride == T`, and the
time-major `(T * N, C)` has `stride == 1`. The shape cannot distinguish them, so the model is called
on a few rows whose outputs are known.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.ops import cat
from anygrad.training.rng_state import RngState
from anygrad.training.row_batches import list_tensors, map_tensors

PROBE_ROW_COUNT = 16
"""The probe uses the first batches up to this many rows, and as many rows of the last batch."""
_MAX_MISMATCH_FRACTION = 0.1  # Rounding can change a few elements of an `argmax`.


def concatenate_flattened(
    parts: Sequence[Tensor], row_counts: Sequence[int], axis: int, stride: int
) -> Tensor:
    pairs = zip(parts, row_counts, strict=True)
    unflattened = [part.unflatten(axis, (-1, row_count, stride)) for part, row_count in pairs]
    return cat(unflattened, axis + 1).flatten(axis, axis + 2)


class FlattenedOutputProbe:
    """Calls `forward` on rows of the batches in `inputs_by_batch`, if a stride must be inferred."""

    def __init__(
        self,
        forward: Callable[..., Any],
        inputs_by_batch: dict[int, Sequence[Any]],
        row_counts: Sequence[int],
    ) -> None:
        self._forward, self._row_counts = forward, row_counts
        self._inputs = inputs_by_batch

    def infer_stride(self, tensor_index: int, parts: Sequence[Tensor], axis: int) -> int | None:
        """Return the row stride of one output tensor, or None if `cat(parts, axis)` is correct."""
        pairs = zip(parts, self._row_counts, strict=True)
        row_sizes = [part.shape[axis] / row_count for part, row_count in pairs]
        if len(parts) == 1 or max(row_sizes) <= 1 or not all(x.is_integer() for x in row_sizes):
            return None
        if any(part.is_sparse or not part.numel() for part in parts):
            return None
        is_ragged, row_size = len(set(row_sizes)) > 1, int(row_sizes[0])
        strides = [size for size in range(row_size, 0, -1) if row_size % size == 0]
        mismatches = {x: self._measure_mismatch(tensor_index, parts, axis, x) for x in strides}
        limit = min(*mismatches.values(), _MAX_MISMATCH_FRACTION)
        candidates = [stride for stride in strides if mismatches[stride] <= limit]
        if is_ragged:
            # With no candidate, the size depends on the data, as in `x[mask]`.
            if not candidates or row_size in candidates:
                return None
            problem = "it is time-major, and the sequence length differs between batches"
        elif not candidates:
            problem = "the model's output for a subset of the rows does not match it"
        elif self._are_equivalent(candidates, parts, axis):
            return None if candidates[0] == row_size else candidates[0]
        else:
            problem = "the probed rows match both the batch-major and a time-major order"
        raise ShapeError(
            f"predict cannot determine the row order of a flattened output of shape "
            f"{tuple(parts[0].shape)} for {self._row_counts[0]} rows: {problem}; return "
            "(N, T, ...) without flattening, or use one batch"
        )

    def _are_equivalent(self, strides: list[int], parts: Sequence[Tensor], axis: int) -> bool:
        if len(strides) == 1:
            return True
        first, *others = (
            _to_float64(concatenate_flattened(parts, self._row_counts, axis, x)) for x in strides
        )
        return all(np.array_equal(first, other, equal_nan=True) for other in others)

    def _measure_mismatch(
        self, tensor_index: int, parts: Sequence[Tensor], axis: int, stride: int
    ) -> float:
        """Return the fraction of the probe's elements that differ from `parts` under `stride`."""
        indices_by_batch, tensors = self._probe_result
        if tensor_index >= len(tensors):
            return 1.0
        actual, selections = _to_float64(tensors[tensor_index]), []
        try:
            for batch_index, indices in indices_by_batch.items():
                values = np.moveaxis(_to_float64(parts[batch_index]), axis, 0)
                shape = (-1, self._row_counts[batch_index], stride, *values.shape[1:])
                selections.append(values.reshape(shape)[:, indices])
            rows = np.concatenate(selections, 1)
        except ValueError:  # `stride` does not fit a ragged batch.
            return 1.0
        expected = np.moveaxis(rows.reshape(-1, *rows.shape[3:]), 0, axis)
        if expected.shape != actual.shape:
            return 1.0
        tolerance = 0.0
        if parts[0].is_floating_point():
            # The median, since a mask may fill some elements with a very large value.
            scale = np.median(abs(np.nan_to_num(expected)))
            tolerance = (0.05 if parts[0].dtype.is_half else 1e-3) * scale
        is_close = np.isclose(actual, expected, rtol=1e-5, atol=tolerance, equal_nan=True)
        return float(1 - is_close.mean())

    @cached_property
    def _probe_result(self) -> tuple[dict[int, list[int]], list[Tensor]]:
        """The probed row indices by batch index, and the output tensors for those rows."""
        for batch_indices in (self._inputs, [0]):  # Ragged inputs cannot be concatenated.
            indices_by_batch = {index: self._choose_rows(index) for index in batch_indices}
            try:
                with RngState([]).preserve_state():
                    output = self._forward(*self._gather_inputs(indices_by_batch))
                return indices_by_batch, list_tensors(output)
            except (RuntimeError, ValueError, IndexError):
                continue
        return {}, []

    def _choose_rows(self, batch_index: int) -> list[int]:
        """Return evenly spaced rows in reverse order, so that the probe differs from the batch."""
        row_count = self._row_counts[batch_index]
        sample_count = min(row_count, PROBE_ROW_COUNT)
        return np.linspace(row_count - 1, 0, sample_count).round().astype(int).tolist()

    def _gather_inputs(self, indices_by_batch: dict[int, list[int]]) -> Any:
        iterators = {index: iter(list_tensors(self._inputs[index])) for index in indices_by_batch}

        def gather_rows(tensor: Tensor) -> Tensor:
            sources = {index: next(iterator, tensor) for index, iterator in iterators.items()}
            if tensor.shape[:1] != (self._row_counts[0],):
                return tensor
            return cat([sources[index][rows] for index, rows in indices_by_batch.items()])

        return map_tensors(gather_rows, self._inputs[0])


def _to_float64(tensor: Tensor) -> NDArray[np.float64]:
    return tensor.double().numpy(force=True)
