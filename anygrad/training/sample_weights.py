"""Applies per-row weights to any loss or metric, including one without a weight argument.

`vmap` calls the function on each row separately. This is correct only if its value on a batch is
the mean or the sum of the per-row values, so every step checks that.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from anygrad.core import pytree
from anygrad.core.stack_frames import find_user_frame
from anygrad.core.tensor import Tensor
from anygrad.func import vmap
from anygrad.ops import cat, stack
from anygrad.ops.convert import convert_operand, upcast_half
from anygrad.ops.indexing import check_condition
from anygrad.training.metrics import MetricSpec

BufferCopies: TypeAlias = list[tuple[dict[str, Any], str, Tensor]]


def copy_buffers(spec: MetricSpec) -> BufferCopies:
    """Copy the buffers that the function may update, for `apply_sample_weights`."""
    return [
        (attributes, name, attributes[name].detach().clone())
        for attributes, name in spec.buffer_slots
        if isinstance(attributes.get(name), Tensor)
    ]


@contextmanager
def _use_buffers(buffers: BufferCopies) -> Iterator[None]:
    # Not `vars` or `setattr`: reflection in the step makes `compile` guard every attribute.
    originals = [(attributes, name, attributes[name]) for attributes, name, _ in buffers]
    try:
        for attributes, name, buffer in buffers:
            attributes[name] = buffer
        yield
    finally:
        for attributes, name, buffer in originals:
            attributes[name] = buffer


def apply_sample_weights(
    spec: MetricSpec,
    output: Any,
    target: Tensor,
    unweighted: Tensor,
    weights: Tensor,
    initial_buffers: BufferCopies,
) -> Tensor:
    """Return the value on the batch with each row's term multiplied by its weight.

    `initial_buffers` were copied before the call that returned `unweighted`. The per-row call runs
    on them, so that it reads the same state, and the module's buffers are updated only once.
    """
    if unweighted.ndim and len(unweighted) == len(target):  # The metric returns per-row values.
        row_values = unweighted.to(weights.dtype).reshape(len(unweighted), -1).mean(1)
        return (row_values * weights).mean()
    with _use_buffers(initial_buffers):
        row_values = upcast_half(_compute_per_row_values(spec, output, target))
    weights = weights.to(row_values.dtype)
    if spec.has_sum_reduction:
        reduced, magnitude = row_values.sum(), row_values.abs().sum()
        result = (row_values * weights).sum()
    else:
        label_weights = _compute_label_weights(spec, target, row_values)
        reduced = _compute_weighted_mean(row_values, label_weights)
        magnitude = _compute_weighted_mean(row_values.abs(), label_weights)
        result = _compute_weighted_mean(row_values, label_weights * weights) * weights.mean()
    difference = (reduced - unweighted.to(row_values.dtype).mean()).abs()
    check_condition(
        ~(difference > magnitude * _get_tolerance([output, unweighted]) + 1e-6),
        _make_weighting_error(
            spec.name, "its value on a batch is not the mean of its per-row values"
        ),
    )
    return result


def compute_sum_and_weight(
    spec: MetricSpec, output: Any, target: Tensor, value: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return a batch's `value` as a sum and its denominator, which is None for the row count.

    The ratio of their totals is the value on all rows, independently of the batch size.
    """
    mean, row_count = value.detach().double().mean(), len(target)
    if not spec.averages_labels or target.is_floating_point():
        total = mean if spec.has_sum_reduction else mean * row_count
        return total, None if weights is None else weights.sum()
    label_weights = _compute_label_weights(spec, target, mean)
    if weights is None:
        return mean * (denominator := label_weights.sum()), denominator
    denominator = (label_weights * weights).sum()
    mean_weight = weights.mean()  # `apply_sample_weights` multiplied `value` by this.
    return mean * denominator / mean_weight.where(mean_weight != 0, 1.0), denominator


def warn_unless_shardable(spec: MetricSpec, output: Any, target: Tensor) -> None:
    """Warn unless the function is additive over shards, since each rank sees only its own."""

    def compute_total(arguments: Any) -> float:
        value = convert_operand(spec.function(*arguments)).double().mean().item()
        return float(value * (1 if spec.has_sum_reduction else len(arguments[1])))

    batch = output, target
    try:
        head = pytree.tree_map(lambda x: x[:2], batch)
        combined_total = compute_total(pytree.tree_map(lambda x: cat([x, x[:2]]), batch))
        values = compute_total(batch), compute_total(head)
    except (RuntimeError, ValueError, TypeError, IndexError):
        return  # The function rejects other row counts.
    if abs(combined_total - sum(values)) > sum(map(abs, values)) * _get_tolerance(output) + 1e-6:
        warnings.warn(
            f"{spec.name!r} is not a mean over rows. Each rank differentiates it on its own "
            "rows, which gives the gradient of one process only for a mean or a sum; average over "
            "the rows, or pass a built-in loss or a functools.partial of one, which may have "
            "reduction='sum' or ignore_index",
            stacklevel=find_user_frame()[1],
        )


def _get_tolerance(values: Any) -> float:
    is_half = any(x.dtype.is_half for x in pytree.tree_leaves(values) if isinstance(x, Tensor))
    return 0.05 if is_half else 1e-3


def _compute_per_row_values(spec: MetricSpec, output: Any, target: Tensor) -> Tensor:
    copy_count = 1 if spec.is_built_in else 2  # A custom `squeeze()` would drop a row axis of 1.

    def compute_row_value(*row: Any) -> Tensor:
        value = spec.function(*pytree.tree_map(lambda x: stack([x] * copy_count), row))
        mean = (value if value.is_floating_point() else value.float()).mean()
        return mean / copy_count if spec.has_sum_reduction else mean

    try:
        return vmap(compute_row_value)(output, target)
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise _make_weighting_error(spec.name, f"vmap over single rows failed ({error})") from error


def _compute_label_weights(spec: MetricSpec, target: Tensor, reference: Tensor) -> Tensor:
    """Return each row's weight in the mean, from the loss's `weight` and `ignore_index`."""
    if (options := spec.label_options) is None or target.is_floating_point():
        return reference.new_ones(len(target))
    labels = target.long()
    weights = (valid_mask := labels != options["ignore_index"]).to(reference.dtype)
    if options["weight"] is not None:
        weights = (
            weights
            * convert_operand(options["weight"], reference).to(reference.dtype)[labels * valid_mask]
        )
    return weights if weights.ndim == 1 else weights.flatten(1).sum(1)


def _compute_weighted_mean(row_values: Tensor, label_weights: Tensor) -> Tensor:
    total = label_weights.sum()
    return (row_values * label_weights).sum() / total.where(total != 0, 1.0)


def _make_weighting_error(name: str, reason: str) -> ValueError:
    return ValueError(
        f"cannot apply sample or class weights to {name!r}: {reason}; use a function that "
        "averages over rows, or omit the weights"
    )
