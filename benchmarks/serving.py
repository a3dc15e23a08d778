"""Compares llmbus with its peers, one system at a time: `python -m benchmarks.serving --help`."""

import argparse
import asyncio
import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import uvloop

from benchmarks import machine, report
from benchmarks.systems import SYSTEMS, Running, start
from benchmarks.workloads import GREEDY, WORKLOADS, Answer, Words, Workload

SMALL_MODEL, RANDOM_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen3-0.6B"


class Repeat(NamedTuple):
    answers: list[Answer]
    seconds: float


def peak_megabytes(process: psutil.Process) -> int:
    """The high-water mark of resident memory since start-up, over the process and its children."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        status = Path(f"/proc/{member.pid}/status").read_text()
        total += int((status.partition("VmHWM:")[2].split() or [0])[0]) * 1024
    return round(total / 1e6)


def spread(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds) or [0.0]
    points = {"median": 0.5, "p99": 0.99, "max": 1}
    return {k: round(1000 * ordered[round(p * (len(ordered) - 1))], 1) for k, p in points.items()}


async def one_repeat(system: Running, workload: Workload, words: Words) -> Repeat:
    with system.turn():
        warm_up = [{"role": "user", "content": "Count to ten."}]
        await asyncio.gather(*(system.ask(warm_up, 4, GREEDY) for _ in range(2)))
        began = time.perf_counter()
        answers = await workload(system.ask, words)
        return Repeat(answers, time.perf_counter() - began - sum(a.untimed for a in answers))


def summary(repeats: list[Repeat]) -> dict[str, Any]:
    rates = [sum(answer.tokens for answer in each.answers) / each.seconds for each in repeats]
    answers = [answer for each in repeats for answer in each.answers]
    return {
        "tokens_per_second": round(statistics.median(rates), 1),
        "repeats": [round(rate, 1) for rate in rates],
        "tokens": sum(answer.tokens for answer in answers),
        "first_token_ms": spread([a.arrivals[0] - a.asked for a in answers if a.arrivals]),
        "between_tokens_ms": spread(
            [b - a for each in answers for a, b in pairwise(each.arrivals)]
        ),
    }


def name_of(model: str) -> str:
    return Path(model).name if Path(model).is_dir() else model


async def run(options: argparse.Namespace, results: dict[str, Any]) -> None:
    """Systems take turns at each repeat, so that a slow minute on the host slows them all."""
    found = results["models"].setdefault(name_of(options.model), {})
    async with AsyncExitStack() as stack:
        systems: dict[str, Running] = {}
        for name in options.systems:
            began = time.perf_counter()
            systems[name] = await stack.enter_async_context(start(name, options))
            found.setdefault(name, {})["ready_seconds"] = round(time.perf_counter() - began, 1)
            systems[name].rest()
        for workload in options.workloads:
            repeats: dict[str, list[Repeat]] = {
                name: [] for name in systems if workload in options.systems[name]
            }
            for number, name in product(range(options.repeats), repeats):
                words = Words(options.model, seed=f"{workload}/{number}")
                repeats[name].append(await one_repeat(systems[name], WORKLOADS[workload], words))
            for name in repeats:
                peak = {"peak_megabytes": peak_megabytes(systems[name].process)}
                found[name][workload] = summary(repeats[name]) | peak
                print(name, workload, json.dumps(found[name][workload]), flush=True)
            options.results.write_text(json.dumps(results, indent=1) + "\n")


def system_with_workloads(text: str) -> tuple[str, list[str]]:
    name, _, listed = text.partition(":")
    workloads = listed.split(",") if listed else list(WORKLOADS)
    if name.partition("@")[0] not in SYSTEMS or not WORKLOADS.keys() >= set(workloads):
        raise argparse.ArgumentTypeError(f"{text} is unknown; see --help")
    return name, workloads


def random_model(parent: str) -> str:
    """Made in a process of its own, so that no thread of torch's lingers beside the systems."""
    folder = f"{parent}/{RANDOM_MODEL}"
    program = [sys.executable, "-m", "benchmarks.random_models"]
    subprocess.run([*program, RANDOM_MODEL, folder, "--offline"], check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", help=f"default: {SMALL_MODEL}, or on a GPU a random {RANDOM_MODEL}"
    )
    parser.add_argument(
        "--systems",
        nargs="*",
        type=system_with_workloads,
        metavar="NAME[@TYPE][:WORKLOAD,...]",
        help=f"of {', '.join(SYSTEMS)} (default: llmbus and the peers that can run)",
    )
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["solo", "burst", "chat"]
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--llama-server", help="the program, built for this machine")
    parser.add_argument(
        "--gguf", nargs="*", default=[], dest="files", metavar="TYPE=FILE", help="of that model"
    )
    text = "more room in each of llama-server's slots, for a template with a long system text"
    parser.add_argument("--template-tokens", type=int, default=0, metavar="N", help=text)
    parser.add_argument("--vllm-python", help="the Python of an environment that has vLLM")
    parser.add_argument("--vllm-cache", default="2", metavar="GIB", help="on a CPU (default: 2)")
    parser.add_argument("--results", type=Path, help="default: benchmarks/results[-cuda].json")
    options = parser.parse_args()
    on_gpu = options.device != "cpu"
    options.results = options.results or Path(f"benchmarks/results{'-cuda' * on_gpu}.json")
    if on_gpu and not options.vllm_python and importlib.util.find_spec("vllm"):
        options.vllm_python = sys.executable
    if not shutil.which("redis-server"):
        parser.error("llmbus needs redis-server; install your system's package of it")
    options.files = dict(each.split("=", 1) for each in options.files)
    if options.systems is None:
        names = ["llmbus", "generate:solo,burst" if on_gpu else "generate"]
        readers = ["llmbus", "llama-server", "llama-server-kvu"] if options.llama_server else []
        names += [f"{name}@{kind}" for kind in options.files for name in readers]
        if options.vllm_python:
            names += ["vllm"] if on_gpu else ["vllm", "vllm-fp32"]
        options.systems = map(system_with_workloads, names)
    options.systems = dict(options.systems)
    for name, _, kind in (label.partition("@") for label in options.systems):
        if kind not in options.files and (kind or "llama" in name):
            parser.error(f"{name} needs @TYPE after its name, and --gguf TYPE=FILE")

    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    if results.get("machine", {}).get("name") != machine.name(options.device):
        results = {"machine": {}, "models": {}}
    results["machine"] = machine.measure(options.device, results["machine"])
    with tempfile.TemporaryDirectory(prefix="llmbus-benchmark-") as folder:
        options.model = options.model or (random_model(folder) if on_gpu else SMALL_MODEL)
        uvloop.run(run(options, results))
    print(report.tables(results))
    options.results.with_suffix(".svg").write_text(report.chart(results))


if __name__ == "__main__":
    main()
