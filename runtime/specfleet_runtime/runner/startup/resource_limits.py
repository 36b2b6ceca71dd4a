"""How many cores and bytes this process may use, within its container's limits.

Where a function takes `num_local_ranks`, that many processes on this machine share its memory equally.
"""

import os
import resource
import sys
from pathlib import Path

import torch

CGROUP = Path("/sys/fs/cgroup")  # A container sees its own cgroup here.
# The smaller of these two is kept out of a GPU's KV cache, for the graphs and their smaller buffers.
GPU_RESERVE_FRACTION = 0.1
GPU_RESERVE_BYTES = 4 << 30
MAX_DEFAULT_CPU_CACHE_BYTES = 4 << 30


def num_threads(cgroup: Path = CGROUP) -> int:
    """More threads than the container's CPU limit would be throttled in the middle of a step."""
    limit = _read_limits(cgroup, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if len(limit) != 2:  # There is no quota.
        return torch.get_num_threads()
    quota, period = limit
    return min(max(quota // period, 1), torch.get_num_threads())


def memory_limit(cgroup: Path = CGROUP) -> int:
    """The bytes of the host's memory, or the container's limit if that is lower."""
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([host_bytes, *_read_limits(cgroup, "memory.max", "memory/memory.limit_in_bytes")])


def spare_memory(cgroup: Path = CGROUP, num_local_ranks: int = 1) -> int:
    """The bytes of this process's share of host memory that it has not used, even at its peak so far."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return max(memory_limit(cgroup) // num_local_ranks - peak_bytes, 0)


def free_memory(device: torch.device, num_local_ranks: int = 1) -> int:
    if device.type == "cpu":
        return spare_memory(num_local_ranks=num_local_ranks)
    torch.cuda.empty_cache()  # What torch keeps for reuse would otherwise count as taken.
    free_bytes, _ = torch.cuda.mem_get_info()
    return free_bytes


def cache_budget(device: torch.device, cgroup: Path = CGROUP, num_local_ranks: int = 1, unloaded_bytes: int = 0) -> int:
    """The bytes for the KV cache when the user gives no size. All weights but `unloaded_bytes` must be loaded."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        return gpu_cache_budget(free_bytes - unloaded_bytes, total_bytes)
    # The other half is left for the server's process, and as a margin.
    spare_bytes = spare_memory(cgroup, num_local_ranks) - unloaded_bytes
    return min(spare_bytes // 2, MAX_DEFAULT_CPU_CACHE_BYTES // num_local_ranks)


def gpu_cache_budget(free_bytes: int, total_bytes: int) -> int:
    return int(free_bytes - min(total_bytes * GPU_RESERVE_FRACTION, GPU_RESERVE_BYTES))


def _read_limits(cgroup: Path, *file_names: str) -> list[int]:
    """Reads whichever of the files of cgroup v2 and v1 exist. "max" and -1 mean no limit, and are left out."""
    limits = []
    for name in file_names:
        path = cgroup / name
        if path.exists():
            limits += [int(word) for word in path.read_text().split() if word.isdigit()]
    return limits
