"""What a hostile request costs its neighbours, on one worker with a real model.

    python -m benchmarks.hostile

Four clients each stream 32 tokens after a new short prompt, over and over. A fifth sends one kind
of hostile request, again as soon as it is answered. Each kind follows a calm spell to compare with.
"""

import argparse
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count, pairwise

import psutil

from tests.support.servers import RedisServer, wait_until
from tests.support.workers import Bus, ProcessWorker, encode

LARGE = 4_000_000  # characters, just under the limit on a message
# Each takes a number, so that no cache knows it.
HOSTILE = {
    "4 MB of digits": lambda n: {"text": f"{n}" + "7" * LARGE},
    "4 MB of digits to tokenize": lambda n: {
        "op": "tokenize",
        "prompt": f"{n}" + "7" * LARGE,
    },
    "4 MB of brackets as metadata": lambda n: (
        b'{"text": "%d", "max_new_tokens": 8, "metadata": [%s0]}' % (n, b"[[[[]]]]," * (LARGE // 9))
    ),
    "4 MB of broken JSON": lambda n: b'{"text": [%s%d' % (b"[[[[]]]]," * (LARGE // 9), n),
    "300,000 special tokens": lambda n: {"text": f"{n}" + "<|im_start|>" * 300_000},
    "a regex that compiles for minutes": lambda n: {
        "text": "Hi",
        "regex": "(?i)" + r"[\w\W]" * (25_000 + n),
    },
    "an ambiguous grammar": lambda n: {
        "text": f"Count from {n}.",
        "grammar": "start: a\na: a a | a a a | /./",
        "max_new_tokens": 200,
    },
    "1,024 texts to score": lambda n: {
        "text": f"Name a number over {n}.",
        "score": [f"{k} is the number that I would name." for k in range(1024)],
    },
    "32 outputs with 20 logprobs": lambda n: {
        "text": f"Count from {n}.",
        **{"n": 32, "logprobs": 20, "max_new_tokens": 64, "ignore_eos": True},
    },
    "a reply over the limit": lambda n: {
        "text": f"Count from {n}.",
        **{"n": 32, "logprobs": 20, "max_new_tokens": 2048, "ignore_eos": True},
    },
}
NEIGHBOURS = 4
numbers = count()


def neighbour(bus, done):
    """The waits between its chunks, and how long its requests took."""
    gaps, wholes = [], []
    while not done.is_set():
        text = f"{next(numbers)}: tell a story about a fox that learns to sail, in a few lines."
        times = [time.perf_counter()]
        name = bus.submit(text=text, stream=True, max_new_tokens=32, ignore_eos=True)
        for event in bus.follow(name):
            assert "error" not in event, event
            times.append(time.perf_counter())
        gaps += [later - earlier for earlier, later in pairwise(times[1:-1])]
        wholes.append(times[-1] - times[0])
    return gaps, wholes


def attack(bus, message, done):
    outcomes = Counter()
    while not done.is_set():
        entry = bus.submit(encode(message(next(numbers))))
        wait_until(lambda: bus.redis.exists(bus.key(f"reply:{entry}")), 3600)  # noqa: B023
        reply = bus.redis.xrange(bus.key(f"reply:{entry}"))[0][1][b"json"]
        bus.redis.delete(bus.key(f"reply:{entry}"))
        code = reply.partition(b'"error":{"code":"')[2].partition(b'"')[0]  # parsing takes long
        outcomes[code.decode() or "answered"] += 1
    return outcomes


def spell(bus, worker, seconds, message=None):
    """Lasts `seconds`, and until the hostile request is answered."""
    enough, done, peak = threading.Event(), threading.Event(), 0
    with ThreadPoolExecutor(NEIGHBOURS + 1) as pool:
        neighbours = [pool.submit(neighbour, bus, done) for _ in range(NEIGHBOURS)]
        attacker = (
            pool.submit(attack, bus, message, enough) if message else pool.submit(enough.wait)
        )
        threading.Timer(seconds, enough.set).start()
        while not attacker.done():
            peak = max(peak, worker.memory_info().rss >> 20)
            time.sleep(0.05)
        done.set()
    gaps, wholes = zip(*(each.result() for each in neighbours), strict=True)
    return p99(chain(*gaps)), p99(chain(*wholes)), peak, attacker.result()


def p99(seconds):
    return 1000 * statistics.quantiles(seconds, n=100, method="inclusive")[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=15, help="of each spell")
    parser.add_argument("--only", default="", help="the kinds with this in their name")
    options = parser.parse_args()
    serve = (sys.executable, "-m", "llmbus.cli", "serve")
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        bus = Bus(server.url)
        started = ProcessWorker(options.model, *bus.flags, "--cache-memory", "256MB", command=serve)
        try:
            worker = psutil.Process(started.ready().process.pid)
            spell(bus, worker, 3)
            print("99th percentiles in ms, calm -> beside it, and the worker's peak MiB")
            for name, message in HOSTILE.items():
                if options.only in name:
                    usual = spell(bus, worker, options.seconds)
                    gap, whole, peak, outcomes = spell(bus, worker, options.seconds, message)
                    print(
                        f"{name}: token {usual[0]:.0f} -> {gap:.0f} ({gap / usual[0]:.2f}x), "
                        f"request {usual[1]:.0f} -> {whole:.0f} ({whole / usual[1]:.2f}x), "
                        f"memory {usual[2]} -> {peak}; {dict(outcomes)}",
                        flush=True,
                    )
        finally:
            started.kill()


if __name__ == "__main__":
    main()
