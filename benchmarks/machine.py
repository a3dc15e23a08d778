"""The two ceilings of a machine: how fast it reads memory, and how fast it multiplies."""

import json
import os
import subprocess
import sys
import timeit
from pathlib import Path
from typing import Any


def name(device: str) -> str:
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    return f"{cpu.partition(':')[2].strip()}, {len(os.sched_getaffinity(0))} cores, on {device}"


def measure(device: str) -> dict[str, Any]:
    """In a process of its own, so that no thread of torch's lingers beside the systems."""
    found = subprocess.check_output([sys.executable, "-m", "benchmarks.machine", device])
    return {"name": name(device), **json.loads(found)}


def _ceilings(device: str) -> dict[str, float]:
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # huge pages, as the kernels' weights have
    import torch

    def best(work: Any) -> float:
        return min(timeit.repeat(lambda: float(work()), number=1, repeat=5))

    memory = torch.ones(1 << 28, device=device)
    types = [torch.float32, torch.bfloat16]
    matrices = [torch.ones(1536, 1536, dtype=dtype, device=device) for dtype in types]
    seconds = min(best(lambda m=matrix: (m @ m)[0, 0]) for matrix in matrices)
    return {
        "gigabytes_per_second": round(memory.nbytes / best(memory.sum) / 1e9, 1),
        "gigaflops": round(2 * 1536**3 / seconds / 1e9),
    }


if __name__ == "__main__":
    print(json.dumps(_ceilings(sys.argv[1])))
