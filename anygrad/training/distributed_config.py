"""The distributed configuration of a model, with or without `DistributedDataParallel`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from anygrad.distributed.coordinator import GroupCoordinator
from anygrad.distributed.parallel import (
    DEFAULT_BUCKET_BYTES,
    DistributedDataParallel,
    find_ddp_wrappers,
)
from anygrad.nn import Module


class DistributedConfig(NamedTuple):
    """The process group's coordinator, and the `DistributedDataParallel` options."""

    coordinator: GroupCoordinator
    bucket_bytes: float = DEFAULT_BUCKET_BYTES
    broadcast_buffers: bool = True

    @classmethod
    def from_model(cls, model: Module) -> DistributedConfig | None:
        if not isinstance(model, DistributedDataParallel):
            return cls(coordinator) if (coordinator := GroupCoordinator.get_active()) else None
        coordinator = GroupCoordinator.get_active(model.process_group)
        return (
            cls(coordinator, model.bucket_bytes, model.broadcast_buffers) if coordinator else None
        )


def unwrap_model(model: Module) -> Module:
    """Return the module inside a DDP wrapper, so that checkpoints and column names omit it."""
    return model.module if isinstance(model, DistributedDataParallel) else model


@contextmanager
def disable_ddp_sync(model: Module) -> Iterator[None]:
    with ExitStack() as stack:
        for wrapper in find_ddp_wrappers(model):
            stack.enter_context(wrapper.no_sync())
        yield
