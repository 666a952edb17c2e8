"""Multi-process training with the `torch.distributed` API. Launch with `mpiexec`."""

from anygrad.distributed.collectives import *
from anygrad.distributed.coordinator import alone as alone
from anygrad.distributed.errors import (
    DistError as DistError,
    install_early_abort_hooks as _install_early_abort_hooks,
)
from anygrad.distributed.object_collectives import *
from anygrad.distributed.point_to_point import *
from anygrad.distributed.process_group import *
from anygrad.distributed.reduce_ops import ReduceOp as ReduceOp

_install_early_abort_hooks()
