"""Every figure for a GPU, in one run without a network: `python -m benchmarks.gpu --help`.

Each system has the GPU to itself. The models are random, in the shapes of Qwen3-8B and Qwen3-0.6B.
"""

import argparse
import asyncio
import json
import shutil
import signal
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import uvloop

from benchmarks import report
from benchmarks.gpu_stages import DONE, Stage, run_stages
from benchmarks.serving import Repeat, one_repeat, summary
from benchmarks.systems import Capacity, start, started
from benchmarks.workloads import WORKLOADS, Words

LARGE, SMALL = "Qwen3-8B", "Qwen3-0.6B"
_CAPACITIES = {LARGE: Capacity(128, 1280), SMALL: Capacity(256, 2304)}
_SHRUNK_CAPACITY = Capacity(8, 256)
_SHRUNK_SIZES: dict[str, dict[str, Any]] = {
    "solo": {"tokens": 8},
    "prompts": {"count": 4, "tokens": 64},
    "streams": {"count": 8, "tokens": 16},
    "mixed": {"count": 8, "lengths": range(4, 33)},
}
_MOST_REPEATS = 3
_MEASURE_MACHINE = """
import json, pathlib, sys
from benchmarks import machine
pathlib.Path(sys.argv[2]).write_text(json.dumps(machine.measure(sys.argv[1], {})))
"""


class Entry(NamedTuple):
    model: str
    system: str
    workloads: tuple[str, ...]
    share: int  # a guess at its seconds on an H100 with 16 cores


# Ours come first, so that they cannot lose time to a peer. The slowest to start is the last of
# them, which quantizes on the CPU.
_ALL_THREE = "solo", "prompts", "streams"
PLAN = [
    Entry(LARGE, "llmbus", _ALL_THREE, 90),
    Entry(SMALL, "llmbus", ("mixed",), 60),
    Entry(LARGE, "llmbus-bits4-bnb", ("solo",), 45),
    Entry(LARGE, "llmbus-bits4-native", ("solo",), 130),
    Entry(LARGE, "llama-server@BF16", _ALL_THREE, 25),
    Entry(LARGE, "llama-server@Q4_K", ("solo",), 10),
    Entry(SMALL, "llama-server@BF16", ("mixed",), 30),
    Entry(LARGE, "generate-batch", _ALL_THREE, 45),
    Entry(SMALL, "generate-batch", ("mixed",), 45),
]
_MACHINE_SHARE = 15
_WEIGHTS_SHARES = {LARGE: 30, SMALL: 12}
_GGUF_SHARES = {LARGE: 30, SMALL: 10}


async def run_python(*arguments: object) -> None:
    """Runs torch's work in a process of its own, which a time limit can end."""
    with started(sys.executable, *arguments) as process:
        while process.poll() is None:
            await asyncio.sleep(0.05)
        if process.returncode:
            raise RuntimeError(f"its process ended with status {process.returncode}")


@dataclass
class Benchmark:
    options: argparse.Namespace
    folder: Path
    results: dict[str, Any]

    def save(self) -> None:
        self.options.results.write_text(json.dumps(self.results, indent=1) + "\n")

    def stages(self, plan: list[Entry]) -> list[Stage]:
        """Each file is made just before the first system that needs it."""
        stages = [Stage("the machine", _MACHINE_SHARE, self._measure_machine)]
        for entry in plan:
            model = entry.model
            needed = [
                Stage(f"weights of {model}", _WEIGHTS_SHARES[model], partial(self._make, model))
            ]
            if "@" in entry.system:
                kinds = [e.system.partition("@")[2] for e in plan if e.model == model]
                convert = partial(self._convert, model, list(filter(None, kinds)))
                needed.append(Stage(f"GGUF of {model}", _GGUF_SHARES[model], convert, needed[0]))
            stages += [each for each in needed if each.name not in {s.name for s in stages}]
            serve = partial(self._serve, entry)
            stages.append(Stage(f"{entry.system} on {model}", entry.share, serve, needed[-1]))
        return stages

    async def _measure_machine(self, _: float) -> None:
        file = self.folder / "machine.json"
        await run_python("-c", _MEASURE_MACHINE, self.options.device, file)
        self.results["machine"] = json.loads(file.read_text())

    async def _make(self, model: str, _: float) -> None:
        flags = ["--offline", *["--shrink"] * self.options.shrink]
        await run_python("-m", "benchmarks.random_models", model, self.folder / model, *flags)

    async def _convert(self, model: str, kinds: list[str], _: float) -> None:
        await run_python("-m", "benchmarks.gpu_gguf", self.folder / model, *kinds)

    async def _serve(self, entry: Entry, own_end: float) -> None:
        """Runs the workloads once, and again while another round fits in the stage's own time."""
        model, kind = str(self.folder / entry.model), entry.system.partition("@")[2]
        files = {kind: f"{model}.{kind}.gguf"} if kind else {}
        options = argparse.Namespace(**vars(self.options), model=model, files=files)
        capacity = _SHRUNK_CAPACITY if options.shrink else _CAPACITIES[entry.model]
        found = self.results["models"].setdefault(entry.model, {}).setdefault(entry.system, {})
        repeats, began = defaultdict[str, list[Repeat]](list), time.monotonic()
        async with start(entry.system, options, capacity) as system:
            found |= system.facts | {"ready_seconds": round(time.monotonic() - began, 1)}
            for number in range(_MOST_REPEATS):
                began = time.monotonic()
                for name in entry.workloads:
                    sizes = _SHRUNK_SIZES[name] if options.shrink else {}
                    workload, words = (
                        partial(WORKLOADS[name], **sizes),
                        Words(model, f"{name}/{number}"),
                    )
                    repeats[name].append(await one_repeat(system, workload, words))
                    found[name] = summary(repeats[name])
                    self.save()
                if time.monotonic() - began > own_end - time.monotonic():
                    break


def _options() -> argparse.Namespace:
    systems = list(dict.fromkeys(entry.system.partition("@")[0] for entry in PLAN))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="(default: cuda)")
    parser.add_argument("--seconds", type=float, default=570, help="for all stages (default: 570)")
    parser.add_argument("--systems", nargs="+", choices=systems, help="(default: all that can run)")
    parser.add_argument("--models", nargs="+", choices=[LARGE, SMALL], default=[LARGE, SMALL])
    parser.add_argument(
        "--llama-server",
        default=shutil.which("llama-server"),
        help="the program, built for the device (default: the one on PATH, if any)",
    )
    parser.add_argument(
        "--shrink", action="store_true", help="tiny models and workloads, as a trial"
    )
    parser.add_argument("--results", type=Path, default=Path("benchmarks/results-gpu.json"))
    options = parser.parse_args()
    if not shutil.which("redis-server"):
        parser.error("llmbus needs redis-server; install your system's package of it")
    if options.systems is None:
        options.systems = [s for s in systems if options.llama_server or s != "llama-server"]
    if "llama-server" in options.systems and not shutil.which(options.llama_server or ""):
        parser.error("--llama-server must name the program")
    return options


def main() -> None:
    options = _options()
    plan = [
        entry
        for entry in PLAN
        if entry.model in options.models and entry.system.partition("@")[0] in options.systems
    ]
    results = {"shrunk": options.shrink, "machine": {}, "models": {}, "stages": {}}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # It leaves no server and no weights.
    with tempfile.TemporaryDirectory(prefix="llmbus-benchmark-") as folder:
        benchmark = Benchmark(options, Path(folder), results)
        stages = benchmark.stages(plan)
        uvloop.run(run_stages(stages, options.seconds, results["stages"], benchmark.save))
        print(report.staged_tables(results), flush=True)
    sys.exit(any(stage["outcome"] != DONE for stage in results["stages"].values()))


if __name__ == "__main__":
    main()
