"""PyTorch's import path for `DistributedDataParallel`, defined in `anygrad.distributed`."""

from anygrad.distributed.parallel import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
