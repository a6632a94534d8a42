"""Memory and CPU limits of the Linux control groups (v1 and v2) that contain this process.

A limit applies to a cgroup and all its descendants. systemd and Slurm set it on an ancestor of the
process's cgroup, so every level up to the mount point is read.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

# The directory that contains `proc` and `sys`.
FILESYSTEM_ROOT = Path("/")
# Above `memory.high` (systemd's MemoryHigh) the kernel throttles a process almost to a halt.
_MEMORY_LIMIT_FILES = "memory.max", "memory.high", "memory.limit_in_bytes"


def read_memory_limit() -> float:
    """Return the lowest memory limit in bytes, or infinity if there is none."""
    return min((limit for limit, _ in _read_memory_levels()), default=math.inf)


def read_available_memory() -> float:
    """Return the bytes that can be allocated before a limit is reached, or infinity.

    The memory of other processes under the same limit counts as used. Reclaimable page cache does
    not.
    """
    return min((limit - usage for limit, usage in _read_memory_levels()), default=math.inf)


def read_cpu_quota() -> float:
    """Return the lowest CPU quota in cores, which may be fractional, or infinity."""
    quotas = [math.inf]
    for directory in _find_cgroup_directories("cpu"):
        fields = _read_fields(directory / "cpu.max") or [
            *_read_fields(directory / "cpu.cfs_quota_us"),
            *_read_fields(directory / "cpu.cfs_period_us"),
        ]
        match fields:
            case [quota, period] if quota.isdigit():  # No quota is "max" in v2 and -1 in v1.
                quotas.append(int(quota) / int(period))
    return min(quotas)


def _read_memory_levels() -> Iterator[tuple[float, int]]:
    """Yield the limit and the unreclaimable usage of each enclosing cgroup, in bytes."""
    for directory in _find_cgroup_directories("memory"):
        fields = _read_fields(directory / "memory.stat")
        statistics = dict(zip(fields[::2], fields[1::2], strict=True))
        limits = [value for name in _MEMORY_LIMIT_FILES for value in _read_fields(directory / name)]
        # v1 also reports the limit of ancestors that a container's mount does not expose.
        limits.append(statistics.get("hierarchical_memory_limit", "max"))
        usage_keys = ("anon", "shmem") if "anon" in statistics else ("total_rss", "total_shmem")
        yield (
            min(int(limit) if limit.isdigit() else math.inf for limit in limits),
            sum(int(statistics.get(key, 0)) for key in usage_keys),
        )


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors. See cgroups(7)."""
    cgroup_paths = {}
    for line in _read_text(FILESYSTEM_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for filesystem, mount_root, mount_point in _read_cgroup_mounts(controller):
        cgroup_path = cgroup_paths.get(filesystem)
        if cgroup_path and cgroup_path.is_relative_to(mount_root):
            relative_path = cgroup_path.relative_to(mount_root)
            if ".." not in relative_path.parts:  # Otherwise it is outside the cgroup namespace.
                yield from (mount_point / path for path in (relative_path, *relative_path.parents))


def _read_cgroup_mounts(controller: str) -> Iterator[tuple[str, str, Path]]:
    """Yield the filesystem type, root cgroup and mount point of each mount for `controller`."""
    for line in _read_text(FILESYSTEM_ROOT / "proc/self/mountinfo").splitlines():
        mount, _, superblock = line.partition(" - ")
        filesystem, options = superblock.split(" ")[0], superblock.split(" ")[-1].split(",")
        if filesystem == "cgroup2" or (filesystem == "cgroup" and controller in options):
            # The kernel writes a space or a backslash in these paths as an octal escape.
            mount_root, mount_point = (
                os.fsdecode(os.fsencode(path).decode("unicode_escape").encode("latin-1"))
                for path in mount.split(" ")[3:5]
            )
            yield filesystem, mount_root, FILESYSTEM_ROOT / mount_point.lstrip("/")


def _read_fields(path: Path) -> list[str]:
    return _read_text(path).split()


def _read_text(path: Path) -> str:
    """Return the file's content, or an empty string if it is missing or unreadable."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
