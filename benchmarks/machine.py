"""The two ceilings of a machine: how fast it reads memory, and how fast it multiplies."""

import json
import os
import re
import subprocess
import sys
import timeit
from pathlib import Path
from typing import Any


def name(device: str) -> str:
    """With the vector instructions, since a virtual machine may give only the CPU's brand."""
    facts = dict(re.findall(r"(?m)^(\w[\w ]*?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    flags = facts.get("flags", "").split()
    vectors = next((f for f in ("amx_bf16", "avx512_bf16", "avx512f", "avx2") if f in flags), "")
    cores = f"{len(os.sched_getaffinity(0))} cores"
    if device != "cpu":
        ask = "import sys, torch; print(torch.cuda.get_device_name(sys.argv[1]))"
        device = subprocess.check_output([sys.executable, "-c", ask, device], text=True).strip()
    return ", ".join(filter(None, [facts.get("model name"), vectors, cores, f"on {device}"]))


def measure(device: str, earlier: dict[str, Any]) -> dict[str, Any]:
    """The highest rates yet seen: a ceiling taken in a slow minute would flatter every system."""
    # In a process of its own, so that no thread of torch's lingers beside the systems.
    found = subprocess.check_output([sys.executable, "-m", "benchmarks.machine", device])
    highest = {key: max(rate, earlier.get(key, 0)) for key, rate in json.loads(found).items()}
    return {"name": name(device), **highest}


def _ceilings(device: str) -> dict[str, float]:
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # huge pages, as the kernels' weights have
    import torch

    def best(work: Any) -> float:
        return min(timeit.repeat(lambda: float(work()), number=1, repeat=5))

    memory = torch.ones(1 << 28, device=device)
    in_halves = device != "cpu" or torch.cpu._is_avx512_bf16_supported()
    types = [torch.float32, torch.bfloat16] if in_halves else [torch.float32]
    side = 1536 if device == "cpu" else 8192
    matrices = [torch.ones(side, side, dtype=dtype, device=device) for dtype in types]
    seconds = min(best(lambda m=matrix: (m @ m)[0, 0]) for matrix in matrices)
    return {
        "gigabytes_per_second": round(memory.nbytes / best(memory.sum) / 1e9, 1),
        "gigaflops": round(2 * side**3 / seconds / 1e9),
    }


if __name__ == "__main__":
    print(json.dumps(_ceilings(sys.argv[1])))
