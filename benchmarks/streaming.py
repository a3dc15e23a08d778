"""How many tokens a worker can stream when its model costs almost nothing, as on a fast GPU.

    python -m benchmarks.streaming --against CHECKOUT

The model has one layer of width 32. The client, Redis and the worker share the machine.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from llmbus import AsyncClient
from llmbus.engine.jobs import Job
from tests.support.models import load, save_tiny
from tests.support.servers import RedisServer
from tests.support.workers import ROOT, Bus, ProcessWorker

BATCH, REQUESTS, TOKENS = 256, 512, 400
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 1 << 15}
SAMPLINGS = {"default sampling": {}, "greedy": {"temperature": 0}}


async def stream_all(bus, fields, requests=REQUESTS):
    """Returns how many chunks came."""

    async def one(number):
        options = {"max_new_tokens": TOKENS, "ignore_eos": True, "seed": number, **fields}
        stream = client.stream(f"Story {number}", **options)
        pieces = [piece async for piece in stream]
        assert "".join(pieces) == stream.reply.text
        assert stream.reply.usage.completion_tokens == TOKENS
        return len(pieces)

    async with AsyncClient(bus.url, queue=bus.queue) as client:
        return sum(await asyncio.gather(*map(one, range(requests))))


def through_redis(model, checkouts, repeats):
    with ExitStack() as stack:
        server = stack.enter_context(
            RedisServer(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        workers = {}
        for checkout in checkouts:
            bus, command = Bus(server.url), (sys.executable, "-m", "llmbus.cli", "serve")
            path = os.pathsep.join(str(checkout / p) for p in ("harness", "templates", "plugins"))
            flags = model, *bus.flags, "--max-batch", BATCH, "--device", "cpu"
            worker = ProcessWorker(*flags, command=command, env=os.environ | {"PYTHONPATH": path})
            stack.callback(worker.kill)
            workers[checkout] = bus, psutil.Process(worker.ready().process.pid)
            asyncio.run(stream_all(bus, {}, requests=8))
        for label, fields in SAMPLINGS.items():
            runs = {checkout: [] for checkout in workers}
            # The workers take turns, so that a change in the host's speed affects them all.
            for _ in range(repeats):
                for checkout, (bus, process) in workers.items():
                    began, used = time.perf_counter(), sum(process.cpu_times()[:2])
                    chunks = asyncio.run(stream_all(bus, fields))
                    seconds, used = time.perf_counter() - began, sum(process.cpu_times()[:2]) - used
                    runs[checkout].append((seconds, used, chunks))
            for checkout, found in runs.items():
                seconds, used, chunks = map(statistics.median, zip(*found, strict=True))
                tokens = REQUESTS * TOKENS
                print(
                    f"{label}, {checkout}: {tokens / seconds:,.0f} tokens a second; "
                    f"{used / tokens * 1e6:.0f} us of the worker's CPU each; "
                    f"{tokens / chunks:.1f} tokens a chunk",
                    flush=True,
                )


def host_work(model, context, steps=100):
    """Returns the median seconds of a decode step, less the time in the layers' kernels."""
    backend = load(model, device="cpu", max_batch=BATCH, no_speculation=True).backend
    kernels, in_kernels = backend.runner._decoder.kernels, []
    run = kernels.run

    def timed(*arguments):
        began = time.perf_counter()
        result = run(*arguments)
        in_kernels.append(time.perf_counter() - began)
        return result

    kernels.run = timed
    for number in range(BATCH):
        backend.add(Job([3] * context + [number], 4 * steps))
    while len(backend.step()) < BATCH:
        pass
    times = []
    for _ in range(steps):
        began = time.perf_counter()
        backend.step()
        times.append(time.perf_counter() - began - in_kernels[-1])
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    text = "another checkout, with its kernels built, whose worker is measured too"
    parser.add_argument("--against", type=Path, nargs="*", default=[], help=text)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--contexts", type=int, nargs="*", default=[128, 1024, 4096, 16384])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(folder, **SIZES)
        through_redis(model, [ROOT, *map(Path.resolve, options.against)], options.repeats)
        for context in options.contexts:
            milliseconds = 1000 * host_work(model, context)
            print(f"host's work for {BATCH} streams of {context:,} tokens: {milliseconds:.2f} ms")


if __name__ == "__main__":
    main()
