r"""Kills, stalls and stops workers and restarts Redis under streamed requests, and checks each.

    python -m benchmarks.chaos
    python -m benchmarks.chaos --model HuggingFaceTB/SmolLM2-135M-Instruct --requests 24 --faults 4
    python -m benchmarks.chaos --up --images --model HuggingFaceTB/SmolVLM-256M-Instruct \
        --requests 24 --faults 8

A hostile request goes in with each fault; `benchmarks.hostile` measures their cost to others.
The seed fixes the requests and the order of faults. Where a fault lands is up to the machine.
"""

import argparse
import contextlib
import io
import random
import signal
import sys
import tempfile
from collections import Counter
from itertools import cycle
from pathlib import Path

import psutil
import redis
from PIL import Image

from benchmarks.hostile import HOSTILE
from llmbus import Client
from tests.support.commands import LLMBUS, SCRIPTED_UP, environment
from tests.support.scripted import counted
from tests.support.servers import RedisServer, all_gone, wait_until
from tests.support.workers import Bus, ProcessWorker, encode, is_final

PATIENCE = 900  # seconds; it only ends a run that hangs


def held_by(bus, worker):
    consumers = bus.redis.xpending(bus.key("requests"), "workers")["consumers"]
    mark = f"-{worker.process.pid}-".encode()
    return sum(each["pending"] for each in consumers if mark in each["name"])


def variables(options):
    """Returns the workers' environment. In fp32, a continued reply equals an uninterrupted one."""
    own = {"LLMBUS_LEASE": str(options.lease), "LLMBUS_MAX_BATCH": "2" if options.model else "16"}
    own |= {"LLMBUS_TORCH_DTYPE": "fp32"} if options.model else {}
    return environment(**own | ({"LLMBUS_MAX_IMAGE_TOKENS": "64"} if options.images else {}))


def submit(bus, requests):
    """Sends them at once. Images go through the client, which stores them as blobs."""
    pipeline = bus.redis.pipeline()
    with Client(bus.url, queue=bus.queue) as client:
        for request in requests:
            if "images" in request:
                client.submit(**request)
            else:
                pipeline.xadd(bus.key("requests"), {"json": encode(request)})
    pipeline.execute()


def under_way(chaos, requests, generator):
    """Submits requests, and returns when one of the first has begun to stream."""
    submit(chaos.bus, requests)
    name = generator.choice(requests[: len(requests) // 4 + 1])["id"]
    watched = chaos.bus.key(f"reply:{name}")
    wait_until(lambda: chaos.bus.redis.xlen(watched) >= 3 or not chaos.backlog(), PATIENCE)


def wait_for_redis(bus):
    def has_loaded():
        with contextlib.suppress(redis.ConnectionError):
            return bus.redis.ping()

    wait_until(has_loaded)


class Chaos:
    """Each fault is a method that takes a worker and returns the one that serves in its place."""

    FAULTS = "sigkill", "sigstop", "sigterm", "restart_redis"

    def __init__(self, options, stack):
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        durable = ("--appendonly", "yes", "--appendfsync", "always")
        self.server = stack.enter_context(RedisServer(folder, *durable))
        self.bus = Bus(self.server.url)
        self.options, self.stack = options, stack
        self.workers = [self.new_worker() for _ in range(options.workers)]

    def new_worker(self):
        flags, how = self.bus.flags, {"env": variables(self.options)}
        if self.options.model:
            flags = [*flags, self.options.model, "--threads", 1]
            how["command"] = (sys.executable, "predict_redis.py", "--prompt-template", "auto")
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
        self.server.stop()
        self.server.start()
        wait_for_redis(self.bus)
        return worker

    def inflict(self, fault, requests, generator):
        """Submits requests, and hits the busiest worker. Returns how many requests that held."""
        for worker in self.workers:
            worker.ready()
        under_way(self, requests, generator)
        victim = max(generator.sample(self.workers, len(self.workers)), key=self.in_hand)
        held = self.in_hand(victim)
        self.workers[self.workers.index(victim)] = getattr(self, fault)(victim)
        return held


class ChaosUnderUp:
    """Hits `llmbus up` and its children. Only `up` itself is ever started again from here."""

    FAULTS = "kill_worker", "kill_redis", "kill_up", "interrupt_up"

    def __init__(self, options, stack):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.options, self.stack = options, stack
        self.start()
        self.bus = Bus((self.folder / "llmbus/data/url").read_text())
        self.bus.queue = "default"

    def start(self):
        model, own = self.options.model, variables(self.options) | {"XDG_STATE_HOME": self.folder}
        command = (*LLMBUS, "up") if model else SCRIPTED_UP
        self.up = ProcessWorker(model or self.folder, "--port", 0, command=command, env=own)
        self.stack.callback(self.up.kill)
        wait_until(lambda: "serving" in self.up.log or self.up.process.poll() is not None)

    def children(self, word=""):
        found = psutil.Process(self.up.process.pid).children()
        return [child for child in found if word in " ".join(child.cmdline())]

    def backlog(self):
        assert self.up.process.poll() is None, f"up ended by itself:\n{self.up.log[-2000:]}"
        return self.bus.redis.xlen(self.bus.key("requests"))

    def kill_worker(self):
        for worker in self.children("--served-model-name"):
            worker.kill()

    def kill_redis(self):
        [server] = self.children("-server ")
        server.kill()
        all_gone([server])

    def kill_up(self, number=signal.SIGKILL):
        children = self.children()
        self.up.process.send_signal(number)
        all_gone(children)
        self.start()

    def interrupt_up(self):
        self.kill_up(signal.SIGINT)

    def inflict(self, fault, requests, generator):
        under_way(self, requests, generator)
        held = self.bus.pending()
        getattr(self, fault)()
        wait_for_redis(self.bus)
        return held


def picture(generator):
    colour = tuple(generator.randrange(256) for _ in range(3))
    Image.new("RGB", (96, 64), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def make_request(number, generator, real, images=False):
    request = {"id": f"r{number}", "stream": True, "priority": generator.choice([0, 0, 0, 1])}
    if not real:
        return request | {"text": f"slow {generator.randrange(10, 60)}"}
    if images and generator.random() < 0.5:
        request["images"] = [picture(generator)]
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
    parser.add_argument("--images", action="store_true", help="in half the requests to --model")
    parser.add_argument("--up", action="store_true", help="hit `llmbus up` and its children")
    options = parser.parse_args(arguments)
    if options.images and not options.model:
        parser.error("--images needs a --model that sees")
    kind = ChaosUnderUp if options.up else Chaos
    if options.workers < 2 or not 1 <= options.faults <= options.requests:
        parser.error("it takes two workers, a fault, and a request for each fault")
    generator = random.Random(options.seed)
    requests = [
        make_request(n, generator, options.model, options.images) for n in range(options.requests)
    ]
    faults = [kind.FAULTS[n % len(kind.FAULTS)] for n in range(options.faults)]
    generator.shuffle(faults)

    with contextlib.ExitStack() as stack:
        chaos, hit, hostile = kind(options, stack), Counter(), []
        for n, (fault, message) in enumerate(zip(faults, cycle(HOSTILE.values()))):
            hostile.append(chaos.bus.submit(message(n)))
            hit[fault] += chaos.inflict(fault, requests[n :: len(faults)], generator)
        wait_until(lambda: not chaos.backlog(), PATIENCE)
        bus = chaos.bus
        if options.model:
            calm = [request | {"id": f"calm-{request['id']}"} for request in requests]
            submit(bus, calm)
            texts = [bus.result(request["id"])["text"] for request in calm]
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
