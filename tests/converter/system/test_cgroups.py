"""Limits are read from directory trees that are laid out as the kernel's are."""

import math

import numpy as np
import pytest

from converter import FastIsomap, IsomapError
from converter.system import cgroups
from converter.system.cores import count_usable_cores, resolve_thread_count
from converter.system.memory import get_available_memory, get_total_memory

MIB = 2**20
V1_UNLIMITED = 9223372036854771712
ROOT_MOUNT = "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
V2_MOUNT = "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = """\
31 22 0:27 {root} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct
32 22 0:28 {root} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
33 22 0:29 {root} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
34 22 0:30 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw
"""
SLURM_JOB = "slurm/uid_1000/job_7"
# Each layout limits the process to 512 MiB and half a core.
LAYOUTS = {
    "v2_systemd": (
        "0::/system.slice/isomap.service\n",
        V2_MOUNT,
        {
            "system.slice/memory.max": 1024 * MIB,
            "system.slice/cpu.max": "max 100000",
            "system.slice/isomap.service/memory.max": 512 * MIB,
            "system.slice/isomap.service/cpu.max": "50000 100000",
            "system.slice/other.service/memory.max": MIB,
        },
    ),
    "v2_limit_on_ancestor": (
        "0::/job_7/step_0/user/task_0\n",
        V2_MOUNT,
        {
            "job_7/memory.high": 512 * MIB,
            "job_7/cpu.max": "5000 10000",
            "job_7/step_0/memory.max": "max",
            "job_7/step_0/cpu.max": "400000 100000",
        },
    ),
    "v2_container": ("0::/\n", V2_MOUNT, {"memory.max": 512 * MIB, "cpu.max": "50000 100000"}),
    "v1_slurm": (
        f"5:memory:/{SLURM_JOB}/step_0\n4:cpu,cpuacct:/{SLURM_JOB}\n3:cpuset:/other\n0::/\n",
        V1_MOUNTS.format(root="/"),
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            f"memory/{SLURM_JOB}/memory.limit_in_bytes": 512 * MIB,
            f"memory/{SLURM_JOB}/step_0/memory.limit_in_bytes": V1_UNLIMITED,
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            f"cpu,cpuacct/{SLURM_JOB}/cpu.cfs_quota_us": 50000,
            f"cpu,cpuacct/{SLURM_JOB}/cpu.cfs_period_us": 100000,
        },
    ),
    "v1_container_with_escaped_name": (
        "5:memory:/pod\\x2d1/cri:a\n4:cpu,cpuacct:/pod\\x2d1/cri:a\n",
        V1_MOUNTS.format(root="/pod\\134x2d1/cri:a"),
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": f"hierarchical_memory_limit {512 * MIB}",
            "cpu,cpuacct/cpu.cfs_quota_us": 50000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.fixture
def build_tree(tmp_path, monkeypatch):
    def write_files(membership, mounts, cgroup_files):
        files = {f"sys/fs/cgroup/{name}": f"{value}\n" for name, value in cgroup_files.items()}
        files |= {"proc/self/cgroup": membership, "proc/self/mountinfo": ROOT_MOUNT + mounts}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    monkeypatch.setattr(cgroups, "FILESYSTEM_ROOT", tmp_path)
    count_usable_cores.cache_clear()
    yield write_files
    count_usable_cores.cache_clear()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lowest_enclosing_limit_applies(build_tree, layout):
    build_tree(*LAYOUTS[layout])
    assert get_total_memory() == 512 * MIB
    assert cgroups.read_cpu_quota() == 0.5
    assert count_usable_cores() == resolve_thread_count(-1) == resolve_thread_count(-2) == 1


@pytest.mark.parametrize(
    "layout",
    [
        None,
        ("0::/user.slice\n", V2_MOUNT, {"user.slice/memory.max": "max"}),
        ("0::/../other\n", V2_MOUNT, {"memory.max": MIB}),
        ("0::/user.slice\n", "", {}),
    ],
    ids=["no_proc", "unlimited", "outside_namespace", "not_mounted"],
)
def test_limits_default_to_infinity(build_tree, layout):
    if layout:
        build_tree(*layout)
    assert cgroups.read_memory_limit() == cgroups.read_available_memory() == math.inf
    assert cgroups.read_cpu_quota() == math.inf
    assert get_total_memory() >= get_available_memory() > 0


@pytest.mark.parametrize(
    ("layout", "directory", "statistics"),
    [
        ("v2_systemd", "system.slice", f"anon {900 * MIB}\nfile {99 * MIB}\nshmem {24 * MIB}"),
        (
            "v1_slurm",
            f"memory/{SLURM_JOB}",
            f"shmem 0\ntotal_cache {99 * MIB}\ntotal_rss {400 * MIB}\ntotal_shmem {12 * MIB}",
        ),
    ],
    ids=["v2", "v1"],
)
def test_available_memory_counts_other_processes_but_not_page_cache(
    build_tree, layout, directory, statistics
):
    membership, mounts, files = LAYOUTS[layout]
    build_tree(membership, mounts, files | {f"{directory}/memory.stat": statistics})
    assert cgroups.read_available_memory() == 100 * MIB


def test_fit_uses_cpu_quota_and_is_refused_above_memory_limit(build_tree):
    build_tree(*LAYOUTS["v2_systemd"])
    points = np.random.default_rng(0).random((15_000, 2))
    assert FastIsomap().create_plan(points).context.threads == 1
    with pytest.raises(IsomapError, match=r"15,000 points needs about 1\.1 GB of memory"):
        FastIsomap().fit(points)
