"""A batch of 50,000 lines: the memory it takes, and what it does to a neighbour's first token.

python -m benchmarks.batch_api
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks import machine
from tests.support.commands import LLMBUS, doomed_gateway
from tests.support.servers import RedisServer, wait_until
from tests.support.web import chat_line, connect, submit_batch, user
from tests.support.workers import Bus, ProcessWorker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = (Path(__file__).parent / "passages.txt").read_text().split()


@contextmanager
def site(*flags, **worker_options):
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        bus = Bus(server.url)
        worker = ProcessWorker(*flags, *bus.flags, **worker_options)
        try:
            worker.ready()
            with doomed_gateway(bus=bus) as gateway, connect(gateway.address) as client:
                yield psutil.Process(gateway.pid), client, bus.redis
        finally:
            worker.kill()


def ticket(dice):
    return "Summarize: " + " ".join(dice.choices(WORDS, k=30))


def memory(count):
    """On a model that costs nothing, so that all the lines pass."""
    dice = random.Random(0)
    lines = [chat_line(str(n), f"say {n} {ticket(dice)[:100]}") for n in range(count)]
    with site() as (gateway, client, redis):
        before = redis.info("memory")["used_memory"]
        idle, began = gateway.memory_info().rss >> 20, time.monotonic()
        batch, peaks = submit_batch(client, lines), [0] * 5
        while (batch := client.batches.retrieve(batch.id)).status != "completed":
            fifth = min(4, 5 * batch.request_counts.completed // count)
            peaks[fifth] = max(peaks[fifth], gateway.memory_info().rss >> 20)
            time.sleep(0.5)
        seconds = time.monotonic() - began
        output = client.files.content(batch.output_file_id).content.splitlines()
        said = (json.loads(line)["response"]["body"]["choices"][0]["message"] for line in output)
        assert [each["content"].split()[0] for each in said] == list(map(str, range(count)))
        last = gateway.memory_info().rss >> 20
        for file_id in batch.input_file_id, batch.output_file_id:
            client.files.delete(file_id)
        grown = (redis.info("memory")["used_memory"] - before) / 2**20
    print(f"{count:,} lines at {count / seconds:,.0f} a second, all right")
    print(f"gateway MiB: {idle} idle, {peaks} in each fifth, {last} after the download")
    print(f"Redis has grown by {grown:.1f} MiB once the two files are deleted")


def neighbour(count, rounds):
    dice = random.Random(1)

    def first_tokens():
        times = []
        for _ in range(rounds):
            time.sleep(dice.uniform(0.1, 0.3))
            asked = {"messages": user(ticket(dice)), "max_tokens": 2, "stream": True}
            began = time.perf_counter()
            with client.chat.completions.create(model=MODEL, **asked) as stream:
                next(stream)
            times.append(1000 * (time.perf_counter() - began))
        return statistics.median(times), statistics.quantiles(times, n=10)[-1]

    with site(MODEL, command=(*LLMBUS, "serve")) as (_, client, _):
        usual = first_tokens()
        lines = [chat_line(str(n), ticket(dice), max_tokens=16) for n in range(count)]
        batch = submit_batch(client, lines)
        wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed, 300)
        beside = first_tokens()
        done = client.batches.retrieve(batch.id).request_counts.completed
    for name, alone, shared in zip(("median", "90th percentile"), usual, beside, strict=True):
        print(
            f"first token, {name}: {alone:.0f} ms alone, {shared:.0f} beside: {shared / alone:.2f}x"
        )
    print(f"meanwhile the batch reached line {done}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lines", type=int, default=50_000)
    parser.add_argument("--rounds", type=int, default=40, help="of the neighbour")
    options = parser.parse_args()
    print(machine.name("cpu"))
    memory(options.lines)
    neighbour(options.lines, options.rounds)


if __name__ == "__main__":
    main()
