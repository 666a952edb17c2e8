"""Concatenates the outputs of `predict`'s batches along the axis that holds their rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from anygrad.core import pytree
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.nn import Module
from anygrad.ops import as_tensor, cat
from anygrad.training.flattened_outputs import FlattenedOutputProbe, concatenate_flattened
from anygrad.training.rng_state import RngState
from anygrad.training.row_batches import list_tensors, map_tensors

ShapeSample: TypeAlias = tuple[tuple[int, ...], int]
"""The shape of an output tensor, and the number of rows that gave it."""


def count_batch_rows(items: Sequence[Any]) -> int:
    """Return the length of the batch's last tensor, which is its target if it has one."""
    return next((len(x) for x in reversed(list_tensors(items)) if x.ndim), len(items))


def concatenate_outputs(
    model: Module,
    inputs_by_batch: dict[int, Sequence[Any]],
    outputs: Sequence[Any],
    row_counts: Sequence[int],
) -> Any:
    """Return the output for all rows, from the output and the row count of each batch.

    If their shapes do not show which axis holds the rows, or in which order, `model` is called on
    a few rows of `inputs_by_batch`, which has the inputs of some batches, including batch 0.
    """
    first_inputs = inputs_by_batch[0]
    outputs = list(map(_convert_arrays, outputs))
    _require_equal_scalars(outputs)
    columns = list(zip(*map(list_tensors, outputs), strict=True))
    samples = [
        [(tuple(part.shape), count) for part, count in zip(parts, row_counts, strict=True)]
        for parts in columns
    ]
    if any(
        _is_row_axis_ambiguous(model, first_inputs, outputs[0], tensor_samples)
        for tensor_samples in samples
    ):
        probe_count = 3 if row_counts[0] == 2 else 2
        probe = _probe_model(model, first_inputs, row_counts[0], probe_count)
        for tensor_samples, tensor in zip(
            samples, list_tensors(_convert_arrays(probe)), strict=False
        ):
            tensor_samples.append((tuple(tensor.shape), probe_count))
    layout_probe = FlattenedOutputProbe(
        lambda *inputs: _convert_arrays(model(*inputs)), inputs_by_batch, row_counts
    )
    results = []
    for index, (parts, tensor_samples) in enumerate(zip(columns, samples, strict=True)):
        axis = _find_row_axis(parts, tensor_samples)
        if axis is None:
            results.append(parts[0].clone())
            continue
        parts = _unsqueeze_rows(parts, tensor_samples, axis)
        stride = layout_probe.infer_stride(index, parts, axis)
        results.append(
            cat(parts, axis)
            if stride is None
            else concatenate_flattened(parts, row_counts, axis, stride)
        )
    remaining = iter(results)
    return map_tensors(lambda _: next(remaining), outputs[0])


def _convert_arrays(output: Any) -> Any:
    return pytree.tree_map(lambda x: as_tensor(x) if isinstance(x, np.ndarray) else x, output)


def _require_equal_scalars(outputs: Sequence[Any]) -> None:
    """Raise unless the first batch's numbers and strings, which are returned, hold for all."""
    first, *others = (
        [repr(x) for x in pytree.tree_leaves(output) if np.isscalar(x)] for output in outputs
    )
    if any(scalars != first for scalars in others):
        raise TypeError(
            "predict cannot concatenate an output with Python numbers or strings that differ "
            "between batches; return tensors, or use one batch"
        )


def _is_row_axis_ambiguous(
    model: Module, inputs: Sequence[Any], output: Any, samples: list[ShapeSample]
) -> bool:
    shape, row_count = samples[0]
    if row_count == 1 and 1 not in shape:  # `squeeze()` may have dropped the row axis.
        return True
    if len(samples) == 1 or len(set(samples)) > 1:
        return False
    if shape[:1] != (row_count,):
        return True
    # A hook that collects activations would see the extra rows.
    if isinstance(output, Tensor) and any(module._call_hooks for module in model.modules()):
        return False
    sizes = [*shape[1:], *(size for tensor in list_tensors(inputs) for size in tensor.shape[1:])]
    return row_count in sizes or not isinstance(output, Tensor)


def _probe_model(model: Module, inputs: Sequence[Any], row_count: int, probe_count: int) -> Any:
    """Return the output for `probe_count` copies of the first row; None if the model raises."""

    def repeat_first_row(tensor: Tensor) -> Tensor:
        return tensor[[0] * probe_count] if tensor.shape[:1] == (row_count,) else tensor

    try:
        with RngState([]).preserve_state():
            return model(*map_tensors(repeat_first_row, inputs))
    except (RuntimeError, ValueError, IndexError):
        return None


def _find_row_axis(parts: Sequence[Tensor], samples: list[ShapeSample]) -> int | None:
    """Return the row axis of `parts`, or None if they do not depend on the rows.

    `samples` has an entry for each part, optionally followed by one for a probe.
    """
    reference, reference_count = max(samples, key=lambda sample: len(sample[0]))
    squeezed = {shape for shape, count in samples if count == 1 and len(shape) < len(reference)}
    shapes = [shape for shape, _ in samples if shape not in squeezed]
    axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
    if not axes and (squeezed or len({count for _, count in samples}) == 1):
        axes = [
            axis
            for axis, size in enumerate(reference)
            if size == reference_count
            and all(
                _squeeze_shape(reference[:axis] + reference[axis + 1 :]) == _squeeze_shape(x)
                for x in squeezed
            )
        ][:1]
    if not axes and all(part.equal(parts[0]) for part in parts[1:]):
        return None
    if len(axes) != 1 or len(set(map(len, shapes))) > 1:
        raise ShapeError(
            f"predict cannot concatenate an output whose batches have the shapes "
            f"{list(dict.fromkeys(shapes))[:3]}, since it has no unique row axis; return only "
            "per-row tensors (a recurrent layer needs batch_first=True), or use one batch"
        )
    return axes[0]


def _unsqueeze_rows(
    parts: Sequence[Tensor], samples: list[ShapeSample], axis: int
) -> tuple[Tensor, ...]:
    """Restore the axes that `squeeze()` dropped from a single-row batch."""
    reference = max((shape for shape, _ in samples), key=len)
    row_shape = (*reference[:axis], 1, *reference[axis + 1 :])
    return tuple(x.reshape(row_shape) if x.ndim < len(reference) else x for x in parts)


def _squeeze_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
