"""The default thread count under cgroup CPU quotas, on a mock 64-CPU host."""

import pytest

from anygrad.backend import cpus
from anygrad.backend.config import Settings

pytestmark = pytest.mark.backends("numpy")


def make_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": 100000}


CASES = {
    "v2 container": ("0::/", {"cpu.max": "200000 100000"}, 2),
    "v2 unlimited": ("0::/", {"cpu.max": "max 100000"}, 16),
    "v2 fraction": ("0::/", {"cpu.max": "125000 50000"}, 3),
    "v2 below one CPU": ("0::/", {"cpu.max": "10000 100000"}, 1),
    "v2 above the limit": ("0::/", {"cpu.max": "3200000 100000"}, 16),
    "v2 nested": ("0::/a/b", {"a/b/cpu.max": "300000 100000"}, 3),
    "v2 ancestor": ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
    "v2 sibling": ("0::/a", {"b/cpu.max": "200000 100000"}, 16),
    "v1 container": ("3:cpu,cpuacct:/docker/id", make_v1_files("cpu,cpuacct", 200000), 2),
    "v1 other mount name": ("3:cpuacct,cpu:/", make_v1_files("cpu", 200000), 2),
    "v1 unlimited": ("3:cpu:/", make_v1_files("cpu", -1), 16),
    "hybrid": ("4:cpuset:/b\n3:cpu:/a\n0::/", make_v1_files("cpu/a", 400000), 4),
    "malformed": ("0::/\n?", {"cpu.max": ""}, 16),
    "no cgroups": (None, {}, 16),
}


@pytest.mark.parametrize(("membership", "files", "expected"), CASES.values(), ids=CASES)
def test_default_thread_count_respects_the_cgroup_quota(
    tmp_path, monkeypatch, membership, files, expected
):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    if membership is not None:
        (tmp_path / "membership").write_text(f"{membership}\n")
    monkeypatch.setattr(cpus, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpus, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(cpus, "get_cpu_affinity", lambda: set(range(64)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert Settings().thread_count == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert Settings().thread_count == 5
