"""Accumulates, over an epoch, the data of metrics that are not means over rows."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from anygrad.backend import Backend
from anygrad.core.grad_mode import no_grad
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import convert_operand, upcast_half
from anygrad.training.builtin_metrics import RocAuc, Summary, SummaryMetric
from anygrad.training.metrics import MetricSpec
from anygrad.training.ragged_batches import concatenate_sequences, is_mean_over_rows
from anygrad.training.rng_state import RngState
from anygrad.training.row_analysis import RowAnalysis
from anygrad.training.row_batches import RowBatch, concatenate_batches
from anygrad.training.row_sums import (
    RowSums,
    can_compute_row_sums,
    compute_row_sums,
    evaluate_row_sums,
    merge_row_sums,
)

MAX_RETAINED_BYTES = 2**30
"""The limit on the outputs that one metric retains in an epoch, per rank."""

# Above either threshold, pending data is reduced if the metric is reducible.
_MAX_PENDING_BYTES = 2**24
_MAX_PENDING_BATCH_COUNT = 256


class SummaryAccumulator:
    """Merges the summaries of a built-in metric. They stay on the device until many are pending."""

    def __init__(self, spec: MetricSpec) -> None:
        assert isinstance(spec.builtin, SummaryMetric)
        self._name, self._metric = spec.name, spec.builtin
        self._format = spec.output_format
        self._pending: list[Tensor] = []
        self._merged: list[Summary] = []
        self._pending_bytes = self._retained_bytes = 0

    def add_batch(self, summary: Tensor, batch_index: int) -> None:
        self._pending.append(summary)
        self._pending_bytes += summary.numel() * summary.element_size()
        is_large = self._pending_bytes > _MAX_PENDING_BYTES
        if is_large or len(self._pending) >= _MAX_PENDING_BATCH_COUNT:
            self._flush_pending()

    def export_state(self, is_distributed: bool) -> list[Summary]:
        self._flush_pending()
        return self._merged

    def compute_value(self, states: Sequence[list[Summary]]) -> float:
        merged = self._merge_summaries([summary for state in states for summary in state])
        return self._metric.compute_value(merged, self._format)

    def _flush_pending(self) -> None:
        if not self._pending:
            return
        summaries = [summary.numpy() for summary in self._pending]
        if isinstance(self._metric, RocAuc):
            self._retained_bytes += self._pending_bytes
            if self._retained_bytes > MAX_RETAINED_BYTES:
                raise ValueError(_describe_limit(self._name) + "; compute it on fewer rows")
            self._merged.append(self._merge_summaries(summaries))
        else:
            self._merged = [self._merge_summaries([*self._merged, *summaries])]
        self._pending, self._pending_bytes = [], 0

    def _merge_summaries(self, summaries: list[Summary]) -> Summary:
        if len({summary.shape[1] for summary in summaries}) > 1:
            raise ValueError(
                f"metric {self._name!r} is computed per output column, but the size of dimension "
                "1 differs between batches; flatten the output and the target"
            )
        return self._metric.merge_summaries(summaries)


@dataclass
class RetainedOutputs:
    """The retained `batches` by batch index, and the `sums` of those already reduced.

    `reads_batch_state` marks a function that reads state stored by the latest forward pass, and so
    cannot be evaluated on the whole epoch. `batch_values` has the row count and the value of the
    first batch, and for such a function, of every batch.
    """

    batches: dict[int, RowBatch] = field(default_factory=dict)
    sums: list[RowSums] = field(default_factory=list)
    reads_batch_state: bool = False
    batch_values: list[tuple[int, float]] = field(default_factory=list)


class OutputAccumulator:
    """Retains the outputs and targets, to call a custom function once on all of them.

    A function of sums over rows is instead reduced in chunks, when the outputs become large.
    With `is_strided`, ranks hold alternate rows of each batch, and otherwise alternate batches.
    """

    def __init__(self, spec: MetricSpec, device: Backend, is_strided: bool) -> None:
        self._metric_spec, self._device, self._is_strided = spec, device, is_strided
        self._state, self._retained_bytes = RetainedOutputs(), 0
        self._batch_count = 0

    def add_batch(self, arguments: tuple[Any, Tensor, Tensor | None], batch_index: int) -> None:
        spec, state = self._metric_spec, self._state
        if state.reads_batch_state and spec.is_loss:
            return
        output, target, weights = arguments
        host_weights = None if weights is None else weights.double().numpy().copy()
        batch = RowBatch.from_arguments(
            output, target, spec.row_axes, host_weights, spec.is_interleaved
        )
        self._batch_count += 1
        if self._batch_count == 1:
            state.batch_values.append((batch.row_count, self._probe_function(batch)))
        elif self._batch_count == 2 and self._reads_batch_state(state, batch):
            state.batches, state.reads_batch_state = {}, True
        if state.reads_batch_state:
            state.batch_values.append((batch.row_count, self._call_function(batch)))
            return
        if spec.is_reducible and self._retained_bytes > _MAX_PENDING_BYTES:
            self._reduce_batches(state)
            self._retained_bytes = 0
        state.batches[batch_index] = batch
        self._retained_bytes += batch.count_bytes()
        if not spec.is_reducible and self._retained_bytes > MAX_RETAINED_BYTES:
            raise ValueError(f"{_describe_limit(spec.name)}; {_ERROR_HINT}")

    def export_state(self, is_distributed: bool) -> RetainedOutputs:
        if not is_distributed:
            return self._state
        batches = {index: batch.move_to("cpu") for index, batch in self._state.batches.items()}
        return replace(self._state, batches=batches)

    def compute_value(self, states: Sequence[RetainedOutputs]) -> float | None:
        """Return the value on the whole epoch, or None for a loss that is averaged over batches."""
        spec = self._metric_spec
        if self._has_batch_state(states):
            if spec.is_loss:
                return None
            pairs = [pair for state in states for pair in state.batch_values]
            row_counts, values = zip(*pairs, strict=True)
            return float(np.average(values, weights=row_counts))
        try:
            with no_grad():
                return self._evaluate_states(states)
        except Exception as error:
            if spec.is_loss:
                return self._evaluate_ragged_loss(states, error)
            error.add_note(_describe_failure(spec.name))
            raise

    @no_grad()
    def _evaluate_ragged_loss(
        self, states: Sequence[RetainedOutputs], error: Exception
    ) -> float | None:
        """Return the loss after `_evaluate_states` raised `error`; None for a mean over rows."""
        batches = [x.move_to(self._device) for state in states for x in state.batches.values()]
        if batches and not any(state.sums for state in states):
            # Any failure here is reported as the original `error`.
            with suppress(RuntimeError, ValueError, IndexError, TypeError):
                if is_mean_over_rows(self._probe_function, batches):
                    return None
                if (sequence := concatenate_sequences(self._probe_function, batches)) is not None:
                    return self._call_in_float32(sequence)
        raise ValueError(_describe_failure(self._metric_spec.name, f" ({error})")) from error

    def _has_batch_state(self, states: Sequence[RetainedOutputs]) -> bool:
        if any(state.reads_batch_state for state in states):
            return True
        if len(states) < 2 or any(len(state.batches) != 1 for state in states):
            return False
        # No state had a second batch, on which `add_batch` runs this test.
        (batch,) = states[0].batches.values()
        return not states[1].sums and self._reads_batch_state(states[1], batch)

    def _reads_batch_state(self, state: RetainedOutputs, other_batch: RowBatch) -> bool:
        """Return whether another forward pass has changed the value on the one batch of `state`.

        Such a function reads something that `forward` stores, such as a KL term. A metric must also
        ignore its arguments, since its value may have changed through a trainable parameter.
        """
        value = self._probe_function(*state.batches.values())
        if not abs(value - state.batch_values[0][1]) > 1e-6 * abs(value):
            return False
        return self._metric_spec.is_loss or value == self._probe_function(other_batch)

    def _probe_function(self, batch: RowBatch) -> float:
        """Return the value on one batch, or NaN if it is undefined on so few rows."""
        try:
            with RngState([]).preserve_state(), warnings.catch_warnings(action="ignore"):
                return self._call_function(batch.move_to(self._device))
        except Exception:
            return math.nan

    def _evaluate_states(self, states: Sequence[RetainedOutputs]) -> float:
        indexed = {
            (index, rank): batch.move_to(self._device)
            for rank, state in enumerate(states)
            for index, batch in state.batches.items()
        }
        batches = [indexed[key] for key in sorted(indexed)]
        sums = [chunk for state in states for chunk in state.sums]
        batches_by_shape = {tuple(x._shape for x in batch.tensors): batch for batch in batches}
        is_ragged = len({repr(batch.get_row_shapes()) for batch in batches_by_shape.values()}) > 1
        if self._metric_spec.is_reducible and (sums or is_ragged or batches[0].weights is not None):
            self._reduce_batches(merged := RetainedOutputs(dict(enumerate(batches)), sums))
            return evaluate_row_sums(merged.sums)
        if is_ragged:
            raise ValueError("the output or target shapes differ between batches")
        all_rows = concatenate_batches(batches)
        if self._metric_spec.pairwise_bytes * all_rows.row_count**2 > MAX_RETAINED_BYTES:
            raise ValueError(
                f"a pairwise intermediate of {all_rows.row_count} rows exceeds the limit of "
                f"{MAX_RETAINED_BYTES:,} bytes"
            )
        if self._is_strided and len(states) > 1:
            keys = [
                (index, row)
                for (index, _), batch in zip(sorted(indexed), batches, strict=True)
                for row in range(batch.row_count)
            ]
            all_rows = all_rows.select_rows(np.lexsort(np.array(keys).T[::-1]))
        return self._call_in_float32(all_rows)

    def _call_in_float32(self, batch: RowBatch) -> float:
        if any(tensor.dtype.is_half for tensor in batch.tensors):
            # A 16-bit sum over all rows may overflow. A 16-bit operand may reject float32.
            with suppress(TypeError):
                return self._call_function(
                    replace(batch, tensors=[*map(upcast_half, batch.tensors)])
                )
        return self._call_function(batch)

    def _reduce_batches(self, state: RetainedOutputs) -> None:
        groups: dict[str, list[RowBatch]] = {}
        for batch in state.batches.values():
            groups.setdefault(repr(batch.get_row_shapes()), []).append(batch)
        for batch in map(concatenate_batches, groups.values()):
            analysis = RowAnalysis(self._metric_spec.function, batch)
            if not can_compute_row_sums(analysis):
                raise ValueError(
                    f"the traced graph of {self._metric_spec.name!r} differs between batches; "
                    "remove its shape-dependent control flow"
                )
            state.sums = [merge_row_sums([*state.sums, compute_row_sums(analysis, batch)])]
        state.batches = {}

    @no_grad()
    def _call_function(self, batch: RowBatch) -> float:
        value = convert_operand(
            self._metric_spec.function(*batch.get_arguments()), batch.tensors[-1]
        )
        return float(value.double().mean())


_ERROR_HINT = "use a built-in loss or metric, a function of sums or means over rows, or fewer rows"


def _describe_failure(name: str, detail: str = "") -> str:
    return (
        f"{name!r} is not a mean over rows, and evaluating it on the concatenated outputs of all "
        f"batches failed{detail}; {_ERROR_HINT}"
    )


def _describe_limit(name: str) -> str:
    return (
        f"{name!r} is not a mean over rows, so it requires the outputs of all batches, "
        f"which exceed the limit of {MAX_RETAINED_BYTES:,} bytes"
    )
