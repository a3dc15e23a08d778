"""Kills, stalls and stops workers and restarts Redis under streamed requests, then checks them all.

    python -m benchmarks.chaos
    python -m benchmarks.chaos --model HuggingFaceTB/SmolLM2-135M-Instruct --requests 24 --faults 4

A hostile request goes in with each fault; `benchmarks.hostile` measures their cost to others.
The seed fixes the requests and the order of faults. Where a fault lands is up to the machine.
"""

import argparse
import contextlib
import random
import signal
import sys
import tempfile
from collections import Counter
from itertools import cycle

import redis

from benchmarks.hostile import HOSTILE
from tests.support.scripted import counted
from tests.support.servers import RedisServer, wait_until
from tests.support.workers import Bus, ProcessWorker, encode, is_final

FAULTS = ("sigkill", "sigstop", "sigterm", "restart_redis")
PATIENCE = 900  # seconds; it only ends a run that hangs


def held_by(bus, worker):
    consumers = bus.redis.xpending(bus.key("requests"), "workers")["consumers"]
    mark = f"-{worker.process.pid}-".encode()
    return sum(each["pending"] for each in consumers if mark in each["name"])


class Chaos:
    """Each fault is a method that takes a worker and returns the one that serves in its place."""

    def __init__(self, options, stack):
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        durable = ("--appendonly", "yes", "--appendfsync", "always")
        self.server = stack.enter_context(RedisServer(folder, *durable))
        self.bus = Bus(self.server.url)
        self.options, self.stack = options, stack
        self.workers = [self.new_worker() for _ in range(options.workers)]

    def new_worker(self):
        flags, how = [*self.bus.flags, "--lease", self.options.lease], {}
        if self.options.model:
            flags += [self.options.model, "--torch-dtype", "fp32", "--threads", 1, "--max-batch", 2]
            how["command"] = (sys.executable, "predict_redis.py", "--prompt-template", "auto")
        else:
            flags += ["--max-batch", 16]
        worker = ProcessWorker(*flags, **how)
        self.stack.callback(worker.kill)
        return worker

    def in_hand(self, worker):
        return held_by(self.bus, worker)

    def backlog(self):
        for worker in self.workers:
            assert worker.process.poll() is None, f"a worker ended by itself:\n{worker.log[-2000:]}"
        return self.bus.redis.xlen(self.bus.key("requests"))

    def sigkill(self, worker):
        worker.kill()
        return self.new_worker()

    def sigstop(self, worker):
        worker.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: not self.in_hand(worker), PATIENCE)  # until others have taken it all
        worker.process.send_signal(signal.SIGCONT)
        return worker

    def sigterm(self, worker):
        worker.process.terminate()
        assert worker.process.wait(PATIENCE) == 0, worker.log[-2000:]
        return self.new_worker()

    def restart_redis(self, worker):
        def has_loaded():
            with contextlib.suppress(redis.ConnectionError):
                return self.bus.redis.ping()

        self.server.stop()
        self.server.start()
        wait_until(has_loaded)
        return worker

    def inflict(self, fault, requests, generator):
        """Submits requests, and hits the busiest worker. Returns how many requests that held."""
        for worker in self.workers:
            worker.ready()
        pipeline = self.bus.redis.pipeline()
        for request in requests:
            pipeline.xadd(self.bus.key("requests"), {"json": encode(request)})
        pipeline.execute()
        watched = self.bus.key(
            f"reply:{generator.choice(requests[: len(requests) // 4 + 1])['id']}"
        )
        wait_until(lambda: self.bus.redis.xlen(watched) >= 3 or not self.backlog(), PATIENCE)
        victim = max(generator.sample(self.workers, len(self.workers)), key=self.in_hand)
        held = self.in_hand(victim)
        self.workers[self.workers.index(victim)] = getattr(self, fault)(victim)
        return held


def make_request(number, generator, real):
    request = {"id": f"r{number}", "stream": True, "priority": generator.choice([0, 0, 0, 1])}
    if not real:
        return request | {"text": f"slow {generator.randrange(10, 60)}"}
    sampling = {"seed": number, "temperature": 0.9, "max_new_tokens": 40, "ignore_eos": True}
    return request | sampling | {"text": f"Tell a story about the number {number}."}


def verdict(events, expected):
    """Returns "right", or else what is wrong with a request's stored events."""
    if sum(map(is_final, events)) != 1 or not is_final(events[-1]):
        return "not exactly one final message"
    *chunks, reply = events
    if "error" in reply:
        return f"error: {reply['error']['message']}"
    if [chunk["seq"] for chunk in chunks] != list(range(len(chunks))):
        return "chunks missing or repeated"
    if not "".join(chunk["delta"] for chunk in chunks) == reply["text"] == expected:
        return "not the uninterrupted text"
    return "right"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=40)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--lease", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="unset is the scripted one")
    options = parser.parse_args(arguments)
    if options.workers < 2 or not 1 <= options.faults <= options.requests:
        parser.error("it takes two workers, a fault, and a request for each fault")
    generator = random.Random(options.seed)
    requests = [make_request(n, generator, options.model) for n in range(options.requests)]
    faults = [FAULTS[n % len(FAULTS)] for n in range(options.faults)]
    generator.shuffle(faults)

    with contextlib.ExitStack() as stack:
        chaos, hit, hostile = Chaos(options, stack), Counter(), []
        for n, (fault, message) in enumerate(zip(faults, cycle(HOSTILE.values()))):
            hostile.append(chaos.bus.submit(message(n)))
            hit[fault] += chaos.inflict(fault, requests[n :: len(faults)], generator)
        wait_until(lambda: not chaos.backlog(), PATIENCE)
        bus = chaos.bus
        if options.model:
            calm = bus.ask_all([request | {"id": f"calm-{request['id']}"} for request in requests])
            texts = [reply["text"] for reply in calm]
        else:
            texts = [counted(int(request["text"].split()[1])) for request in requests]
        stored = [bus.stored(request["id"]) for request in requests]
        verdicts, leftovers = Counter(map(verdict, stored, texts)), bus.leftovers()
        ends = Counter(sum(map(is_final, bus.stored(name))) for name in hostile)

    for fault, times in Counter(faults).items():
        print(f"{fault}: {times} times, with {hit[fault]} requests in the chosen worker's hands")
    print(f"{sum(map(len, stored))} events; {dict(verdicts)}; left in the queue: {leftovers}")
    print(f"{ends[1]} of {len(hostile)} hostile requests got exactly one final message")
    return int(set(verdicts) != {"right"} or set(ends) != {1} or bool(leftovers) or not hit.total())


if __name__ == "__main__":
    sys.exit(main())
