"""Reduces the gradients and metric totals of each rank's shard to those of the global batch.

Both are sent together after the backward pass: one all-reduce, if the gradients fit in one bucket.
"""

from __future__ import annotations

from collections.abc import Sequence

from anygrad.core.context import disable_tracing
from anygrad.core.grad_mode import no_grad
from anygrad.core.tensor import Tensor
from anygrad.distributed import DistError
from anygrad.distributed.buckets import (
    BucketEntry,
    assign_buckets,
    get_memory_order,
    pack_bucket,
    unpack_bucket,
)
from anygrad.distributed.coordinator import GroupCoordinator
from anygrad.distributed.functional_collectives import all_reduce_sum, format_tensor_spec
from anygrad.ops import cat, tensor, zeros_like
from anygrad.ops.convert import upcast_half
from anygrad.ops.indexing import check_condition
from anygrad.ops.mutation import convert_like
from anygrad.optim import Optimizer
from anygrad.training.model_state import get_optimizer_parameters


class GradientReducer:
    """All-reduces the gradients and the totals of one step."""

    def __init__(
        self, coordinator: GroupCoordinator, optimizer: Optimizer, bucket_bytes: float
    ) -> None:
        self.coordinator, self._optimizer, self._bucket_bytes = coordinator, optimizer, bucket_bytes
        self._entries: tuple[BucketEntry, ...] = ()

    def sync_parameter_layouts(self) -> None:
        """Adopt rank 0's memory order. Call it each epoch, since a callback may add parameters."""
        parameters = get_optimizer_parameters(self._optimizer)
        if [id(entry.tensor) for entry in self._entries] != list(map(id, parameters)):
            orders = self.coordinator.run_on_rank_zero(
                lambda: list(map(get_memory_order, parameters)), "synchronize parameter layouts"
            )
            self._entries = tuple(map(BucketEntry, parameters, orders))

    @no_grad()
    def __call__(self, totals: Tensor, contributes: bool, is_summed: bool) -> Tensor:
        """Return the global `totals` (see `EpochRunner`), and set the global loss's gradients."""
        totals = totals * float(contributes)
        scale = totals.new_full((), contributes) if is_summed else _compute_loss_denominator(totals)
        trainable_entries = [entry for entry in self._entries if entry.tensor.requires_grad]
        has_gradient = [parameter.grad is not None for parameter, _ in trainable_entries]
        gradients = [
            BucketEntry(zeros_like(parameter) if parameter.grad is None else parameter.grad, order)
            for parameter, order in trainable_entries
        ]
        usage = tensor(has_gradient, totals.dtype, totals.backend)

        buckets = assign_buckets(gradients, self._bucket_bytes)
        flat_buckets, reduced_extras = self._all_reduce_buckets(buckets, scale, [totals, usage])
        totals, usage = reduced_extras.split([len(totals), len(usage)])
        inverse_denominator = _divide_or_one(totals.new_ones(()), _compute_loss_denominator(totals))
        for flat, bucket in zip(flat_buckets, buckets, strict=True):
            unpack_bucket(
                flat if is_summed else flat * convert_like(inverse_denominator, flat), bucket
            )
        if not all(has_gradient):
            _assign_used_gradients(
                [entry.tensor for entry in trainable_entries], gradients, usage != 0
            )
        return totals

    def _all_reduce_buckets(
        self, buckets: list[list[BucketEntry]], scale: Tensor, extras: list[Tensor]
    ) -> tuple[list[Tensor], Tensor]:
        """Return the sum of each bucket times `scale`, and of `extras`, sent with the first."""

        def scale_gradient(gradient: Tensor) -> Tensor:
            return (upcast := upcast_half(gradient)) * convert_like(scale, upcast)

        flat_extras = cat(extras)
        flat_buckets: list[Tensor] = []
        for bucket in buckets:
            flat = pack_bucket(bucket, scale_gradient, None if flat_buckets else flat_extras)
            flat_buckets.append(
                all_reduce_sum(
                    flat,
                    self.coordinator.group,
                    f"all-reduce fit gradients, {format_tensor_spec(flat)}",
                )
            )
        return flat_buckets, flat_buckets[0][-len(flat_extras) :].to(flat_extras.backend).to(
            flat_extras.dtype
        )


def _compute_loss_denominator(totals: Tensor) -> Tensor:
    """Return the denominator of the mean loss: the row count, or the total label weight."""
    denominator, total_weight, row_count = totals[len(totals) // 2 - 1], totals[-2], totals[-1]
    return row_count * _divide_or_one(denominator, total_weight)


def _divide_or_one(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator / denominator).where(denominator != 0, 1.0)


def _assign_used_gradients(
    parameters: Sequence[Tensor], gradients: Sequence[BucketEntry], is_used: Tensor
) -> None:
    """Set the gradients of parameters that any rank used. The optimizer skips the others."""
    with disable_tracing():  # A compiled step treats this as a constant, and checks it below.
        used = is_used.tolist()
    check_condition(
        is_used == tensor(used, device=is_used.backend),
        DistError(
            "the set of parameters that other ranks use differs from the one that the step was "
            "compiled for; set ANYGRAD_COMPILE=0"
        ),
    )
    for parameter, gradient, is_parameter_used in zip(parameters, gradients, used, strict=True):
        if is_parameter_used and parameter.grad is None:
            parameter.grad = gradient.tensor
