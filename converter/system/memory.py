"""Total and available memory, under the limits of the machine, the cgroup and the process."""

import sys

import psutil

from converter.system import cgroups


def get_total_memory() -> int:
    """Return the machine's memory in bytes, or the cgroup's limit if that is lower."""
    return int(min(psutil.virtual_memory().total, cgroups.read_memory_limit()))


def get_available_memory(max_memory: float | None = None) -> float:
    """Return how much more memory this process can allocate.

    Parameters
    ----------
    max_memory : float, optional
        An additional limit on the process's resident memory, in bytes.

    Returns
    -------
    float
        Bytes left under the tightest of the machine, cgroup, rlimit and `max_memory` limits.
    """
    process = psutil.Process()
    usage = process.memory_info()
    remaining = [psutil.virtual_memory().available, cgroups.read_available_memory()]
    remaining.append(min(get_total_memory(), max_memory or float("inf")) - usage.rss)
    if sys.platform == "linux":
        for resource, used in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                remaining.append(limit - used)
    return float(max(0, min(remaining)))
