"""Assignment of a node's GPUs and CPU cores to its ranks."""

from __future__ import annotations

import os
from typing import Any

from anygrad import cuda, ops
from anygrad.backend import DeviceLike, resolve_backend
from anygrad.backend.cpus import get_cpu_affinity, read_cpu_quotas
from anygrad.backend.registry import default_device_index


def assign_gpu(local_rank: int, device: DeviceLike) -> None:
    """Set the default CUDA device to `device`, or else to `local_rank` modulo the GPU count."""
    if device is not None and resolve_backend(device).device.type == "cuda":
        cuda.set_device(device)
    elif "cupy" not in default_device_index:  # Counting GPUs loads CuPy, which may never be needed.
        default_device_index["cupy"] = lambda: local_rank % max(cuda.device_count(), 1)
        if ops.get_default_device().type == "cuda":
            cuda.set_device("cuda")


def partition_cpu_cores(node_communicator: Any) -> None:
    """Divide CPUs and quotas among the ranks that share them, unless `OMP_NUM_THREADS` is set."""
    from threadpoolctl import threadpool_limits

    cpus, quotas = get_cpu_affinity(), read_cpu_quotas()
    all_cpus, all_quotas = zip(*node_communicator.allgather((cpus, quotas)), strict=True)
    core_limits = [len(cpus) // sum(not cpus.isdisjoint(other) for other in all_cpus)]
    core_limits += [
        quota.cpu_count // sum(quota in other for other in all_quotas) for quota in quotas
    ]
    thread_count = max(1, min(core_limits))
    if thread_count < len(cpus) and not os.environ.get("OMP_NUM_THREADS"):
        ops.set_num_threads(min(thread_count, ops.get_num_threads()))
        threadpool_limits(thread_count)
