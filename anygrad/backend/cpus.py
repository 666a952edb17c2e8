"""The CPUs that this process may use: its affinity mask and its cgroup quota."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class CpuQuota(NamedTuple):
    cpu_count: int  # Rounded up.
    cgroup_inode: int  # Equal for the processes of one machine that share the quota.


def get_cpu_affinity() -> set[int]:
    """Return the indices of the CPUs on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def count_usable_cpus() -> int:
    """Return the size of the affinity mask, limited by every quota."""
    return min([len(get_cpu_affinity()), *(quota.cpu_count for quota in read_cpu_quotas())])


def read_cpu_quotas() -> list[CpuQuota]:
    """Return the quotas of this process's cgroup and its ancestors, under cgroup v1 or v2."""
    quotas = []
    for directory, file_names in _list_cpu_cgroups():
        with suppress(OSError, ValueError):  # No quota is an absent file, "max" (v2) or -1 (v1).
            text = " ".join((directory / name).read_text() for name in file_names)
            quota, period = map(int, text.split())
            if quota > 0 and period > 0:
                quotas.append(CpuQuota(-(-quota // period), directory.stat().st_ino))
    return quotas


def _list_cpu_cgroups() -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yield each cgroup's directory, and the names of the files with its quota and period.

    A container may see its host's cgroup path, yet have its own cgroup mounted as the root.
    """
    try:
        lines = os.fsdecode(_MEMBERSHIP_FILE.read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, cgroup = line.partition(":")[2].partition(":")
        file_names: tuple[str, ...]
        if not controllers:
            mounts, file_names = {_CGROUP_ROOT}, ("cpu.max",)
        elif "cpu" in controllers.split(","):
            mounts = {(_CGROUP_ROOT / name).resolve() for name in (controllers, "cpu")}
            file_names = "cpu.cfs_quota_us", "cpu.cfs_period_us"
        else:
            continue
        path = PurePosixPath(cgroup.lstrip("/"))
        for mount in mounts:
            yield from ((mount / ancestor, file_names) for ancestor in (path, *path.parents))
