"""Packing of tensors into flat buckets, to amortize the latency of each message."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from anygrad import ops
from anygrad.backend import Backend, DType, Shape
from anygrad.core.tensor import Tensor
from anygrad.core.views import invert_permutation


class BucketEntry(NamedTuple):
    """A tensor and the order in which its dimensions are packed, outermost first."""

    tensor: Tensor
    order: Shape


def get_memory_order(tensor: Tensor) -> Shape:
    """Return the dimensions by descending stride, in which `tensor` packs without a transpose."""
    strides = tensor.backend.get_strides(tensor.array) or (0,) * tensor.ndim
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -strides[axis]))


def assign_buckets(entries: Iterable[BucketEntry], max_bytes: float) -> list[list[BucketEntry]]:
    """Group `entries` by dtype and device. A tensor above `max_bytes` gets its own bucket."""
    buckets: list[list[BucketEntry]] = []
    open_buckets: dict[tuple[DType, Backend], tuple[list[BucketEntry], int]] = {}
    for entry in entries:
        tensor = entry.tensor
        key = tensor.dtype, tensor.backend
        byte_count = tensor.numel() * tensor.element_size()
        bucket, used_bytes = open_buckets.get(key, ([], 0))
        if not bucket or used_bytes + byte_count > max_bytes:
            bucket, used_bytes = [], 0
            buckets.append(bucket)
        bucket.append(entry)
        open_buckets[key] = bucket, used_bytes + byte_count
    return buckets


def pack_bucket(
    bucket: list[BucketEntry],
    transform: Callable[[Tensor], Tensor] = lambda segment: segment,
    tail: Tensor | None = None,
) -> Tensor:
    """Concatenate the flattened tensors of `bucket`, followed by `tail`.

    `transform` precedes `cat`, so that a compiled collective can run in place on the result.
    """
    segments = [transform(tensor.permute(order).reshape(-1)) for tensor, order in bucket]
    if tail is not None:
        segments.append(tail.to(segments[0].backend).to(segments[0].dtype))
    return segments[0] if len(segments) == 1 else ops.cat(segments)


def unpack_bucket(flat: Tensor, bucket: list[BucketEntry]) -> None:
    """Copy each segment of `flat` to its tensor in `bucket`."""
    start = 0
    for tensor, order in bucket:
        segment = flat[start : start + tensor.numel()]
        start += tensor.numel()
        tensor.copy_(
            segment.reshape([tensor._shape[axis] for axis in order]).permute(
                invert_permutation(order)
            )
        )
