"""Validation that all ranks built the same model, and broadcast of rank 0's tensors."""

from __future__ import annotations

from collections.abc import Iterable

from anygrad.core.grad_mode import no_grad
from anygrad.distributed.buckets import BucketEntry, assign_buckets, pack_bucket, unpack_bucket
from anygrad.distributed.coordinator import GroupCoordinator
from anygrad.distributed.functional_collectives import broadcast_tensor, format_tensor_spec
from anygrad.distributed.model_signature import describe_layers
from anygrad.distributed.process_group import ProcessGroup
from anygrad.nn.modules.module import Module


def check_replicas(module: Module, group: ProcessGroup, call: str) -> None:
    """Raise `DistError` on every rank unless all have the same layers and tensor specs."""
    GroupCoordinator(group).require_same_values(
        _get_model_signature(module), "every rank must build the same model", call
    )


@no_grad()
def broadcast_tensors(
    entries: Iterable[BucketEntry], group: ProcessGroup, bucket_bytes: float
) -> None:
    for bucket in assign_buckets(entries, bucket_bytes):
        flat = pack_bucket(bucket)
        flat = broadcast_tensor(
            flat, 0, group, f"broadcast the model state, {format_tensor_spec(flat)}"
        )
        if group.rank():
            unpack_bucket(flat, bucket)


def _get_model_signature(module: Module) -> dict[str, str]:
    signature = {
        f"parameter {name}": ("" if x.requires_grad else "frozen ") + format_tensor_spec(x)
        for name, x in module.named_parameters()
    }
    signature |= {f"buffer {name}": format_tensor_spec(x) for name, x in module.named_buffers()}
    return signature | describe_layers(module, built_in_settings_only=True)
