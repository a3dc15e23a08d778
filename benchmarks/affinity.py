"""How much of a conversation's earlier turns a fleet finds cached, and what that routing costs.

    python -m benchmarks.affinity --against CHECKOUT

Real workers serve conversations first. Then simulated ones do, on the real queue in a real Redis.
Last comes the bus's rate on unrelated requests, with a model that costs nothing. `--against` names
another release's checkout, with its kernels built, to measure in the same run.
"""

import argparse
import asyncio
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import chain, pairwise
from pathlib import Path

from benchmarks.workloads import Words
from llmbus import AsyncClient
from tests.support.fleet import fleet
from tests.support.servers import RedisServer, wait_until
from tests.support.workers import ROOT, Bus, ProcessWorker, encode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVE, SCRIPTED = ("llmbus.cli", "serve", MODEL, "--threads", 1), ("tests.support.scripted",)


@contextmanager
def workers(url, checkout, count, module):
    bus, folders = Bus(url), [checkout / name for name in ("harness", "templates", "plugins", ".")]
    options = {"cwd": checkout, "env": os.environ | {"PYTHONPATH": ":".join(map(str, folders))}}
    with ExitStack() as stack:
        command = sys.executable, "-m", *module
        started = [ProcessWorker(*bus.flags, command=command, **options) for _ in range(count)]
        for worker in started:
            stack.callback(worker.kill)
        for worker in started:
            worker.ready()
        time.sleep(1.5)  # Each has then had a heartbeat, and knows of the others.
        yield bus, started


async def conversations(client, count, turns, text, pause=0.0, **options):
    """Returns the share of the earlier turns that was found cached, and the seconds taken."""

    async def converse():
        chat, replies = client.conversation(**options), []
        for _ in range(turns):
            await asyncio.sleep(random.uniform(0, pause))
            replies.append((await chat.ask(text())).usage)
        return [(a.prompt_tokens, b.cached_tokens) for a, b in pairwise(replies)]

    began = time.perf_counter()
    pairs = list(chain(*await asyncio.gather(*(converse() for _ in range(count)))))
    share = sum(map(min, pairs)) / sum(earlier for earlier, _ in pairs)
    return share, time.perf_counter() - began


async def real(bus, label):
    words = Words(MODEL, "affinity")
    async with AsyncClient(bus.url, queue=bus.queue) as client:
        greedy = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 16}
        share, seconds = await conversations(client, 6, 6, lambda: words(60), **greedy)
    print(
        f"{label}: 4 workers, 6 conversations: {share:.0%} cached, in {seconds:.1f} s", flush=True
    )


async def simulated(url, count):
    queue = f"simulated-{count}"
    async with fleet(url, queue, count, max_batch=4), AsyncClient(url, queue=queue) as client:
        chats = 3 * count // 2
        share, _ = await conversations(
            client, chats, 6, lambda: os.urandom(100).hex(), 1, metadata=1
        )
        print(f"{count} simulated workers, {chats} conversations: {share:.0%} cached", flush=True)
        hot = {"system": os.urandom(1000).hex(), "metadata": 1}
        await client.ask("First", **hot)

        async def keep_asking():
            await asyncio.sleep(random.random())
            return [(await client.ask(os.urandom(9).hex(), **hot)).model for _ in range(8)]

        served = Counter(chain(*await asyncio.gather(*(keep_asking() for _ in range(3 * count)))))
        counts = sorted(served.values())
        print(f"  one hot prefix: {len(counts)} workers served {counts[0]} to {counts[-1]} each")


def rate(bus, started, count=4000):
    """Each request has a system text of its own, of 600 bytes, so all are hashed and none match."""
    for worker in started:
        worker.process.send_signal(signal.SIGSTOP)
    pipeline = bus.redis.pipeline(transaction=False)
    for _ in range(count):
        request = {"system": os.urandom(300).hex(), "text": "say "}
        pipeline.xadd(bus.key("requests"), {"json": encode(request)})
    pipeline.execute()
    began = time.perf_counter()
    for worker in started:
        worker.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not bus.redis.xlen(bus.key("requests")))
    return count / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--simulated", type=int, default=100, metavar="WORKERS")
    parser.add_argument("--repeats", type=int, default=9, help="of the bus's rate")
    options = parser.parse_args()
    checkouts = {"llmbus": ROOT} | ({"other": options.against} if options.against else {})
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        for label, checkout in checkouts.items():
            with workers(server.url, checkout, 4, SERVE) as (bus, _):
                asyncio.run(real(bus, label))
        asyncio.run(simulated(server.url, options.simulated))
        for count in 1, 4:
            with ExitStack() as stack:
                running = {
                    label: stack.enter_context(workers(server.url, checkout, count, SCRIPTED))
                    for label, checkout in checkouts.items()
                }
                rounds = [
                    [rate(*each) for each in running.values()] for _ in range(options.repeats)
                ]
            for label, rates in zip(running, zip(*rounds, strict=True), strict=True):
                print(
                    f"{label}: {count} workers, {statistics.median(rates):,.0f} requests a second"
                )


if __name__ == "__main__":
    main()
