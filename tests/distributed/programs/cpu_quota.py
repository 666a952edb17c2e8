"""Prints each rank's thread count on a mock 64-CPU host with a shared quota of 6."""

import os

import anygrad
from anygrad import distributed as dist
from anygrad.backend.cpus import CpuQuota
from anygrad.distributed import resources

resources.get_cpu_affinity = lambda: set(range(64))
resources.read_cpu_quotas = lambda: [CpuQuota(6, cgroup_inode=1), CpuQuota(4, os.getpid())]
anygrad.set_num_threads(16)
dist.init_process_group()
print(f" {anygrad.get_num_threads()} ")
