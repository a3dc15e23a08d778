"""How many cores and how much memory this process may use, container limits included."""

import errno
import math
import os
import re
from pathlib import Path

import psutil

from llmbus.settings import ModelSettings

_CGROUP = Path("/sys/fs/cgroup")
_BYTES_A_THREAD = 64 << 10


def thread_count(
    settings: ModelSettings, cgroup: Path = _CGROUP, weight_bytes: float = math.inf
) -> int:
    """Returns --threads, else OMP_NUM_THREADS, else the physical cores that it may use.

    An idle thread spins for a while, and takes its core from Redis and the event loop. So there are
    no more threads than `weight_bytes` of weights can keep busy.
    """
    if settings.threads:
        return settings.threads
    if os.environ.get("OMP_NUM_THREADS", "").isdecimal():
        return max(1, int(os.environ["OMP_NUM_THREADS"]))
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    quota = _numbers(cgroup / "cpu.max") or _numbers(
        cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us"
    )
    share = quota[0] // quota[1] if quota else math.inf
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return max(1, int(min(cores, allowed, share, weight_bytes / _BYTES_A_THREAD)))


def free_memory(cgroup: Path = _CGROUP) -> int:
    """Returns the bytes that can still be allocated, within the host's and the cgroup's limits."""
    limit = _numbers(cgroup / "memory.max") or _numbers(cgroup / "memory/memory.limit_in_bytes")
    left = limit[0] - psutil.Process().memory_info().rss if limit else math.inf
    return max(0, int(min(psutil.virtual_memory().available, left)))


def is_out_of_memory(error: BaseException) -> bool:
    """Recognises the different errors by which torch, CUDA and Triton report a lack of memory."""
    said = re.search("out of memory|allocate memory|ALLOC_FAILED", str(error))
    return (
        bool(said) or isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM
    )


def _numbers(*files: Path) -> list[int]:
    """Reads a cgroup's limit. Returns [] for no limit, which is `max`, -1 or a missing file."""
    try:
        numbers = [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []
