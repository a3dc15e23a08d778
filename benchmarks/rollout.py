"""Replaces a queue's model under load, and checks that one model wrote each whole reply.

    python -m benchmarks.rollout
    python -m benchmarks.rollout --requests 12 --models \
        HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct

As in a rolling update, an old worker gets SIGTERM when a new one is ready.
"""

import argparse
import contextlib
import random
import sys
import tempfile
from collections import Counter

from benchmarks.chaos import PATIENCE, held_by, make_request, verdict
from tests.support import successor
from tests.support.servers import RedisServer, wait_until
from tests.support.workers import Bus, ProcessWorker

SERVE = (sys.executable, "-m", "llmbus.cli", "serve")
WORKERS = 2


def commands(models):
    """Returns the commands that start the old worker and the new one."""
    if not models:
        return (sys.executable, "-m", "tests.support.scripted"), successor.COMMAND
    return [(*SERVE, model, "--torch-dtype", "fp32", "--threads", 1) for model in models]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=300, help="before each replacement")
    parser.add_argument("--models", nargs=2, help="unset are two scripted ones")
    options = parser.parse_args(arguments)
    generator = random.Random(0)
    requests = [
        make_request(n, generator, options.models) | {"stream": n % 4 > 0}
        for n in range(WORKERS * options.requests)
    ]
    old, new = commands(options.models)

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        url = stack.enter_context(RedisServer(folder)).url

        def start(bus, command):
            flags = ("--served-model-name", "served", "--max-batch", 4, "--drain-timeout", PATIENCE)
            worker = ProcessWorker(*bus.flags, *flags, command=command)
            stack.callback(worker.kill)
            return worker.ready()

        def texts_of(command):
            calm = Bus(url)
            worker = start(calm, command)
            if not options.models:
                worker.hurry()
            replies = calm.ask_all(requests)
            worker.kill()
            return [reply["text"] for reply in replies]

        bus, in_hand = Bus(url), 0
        for n, leaving in enumerate([start(bus, old) for _ in range(WORKERS)]):
            start(bus, new)
            names = [bus.submit(**request) for request in requests[n::WORKERS]]
            wait_until(lambda: held_by(bus, leaving), PATIENCE)  # noqa: B023
            bus.result(names[0])
            in_hand += held_by(bus, leaving)
            leaving.process.terminate()
            assert leaving.process.wait(PATIENCE) == 0, leaving.log[-2000:]
        wait_until(lambda: not bus.redis.xlen(bus.key("requests")), PATIENCE)
        authors = Counter(
            author(request, bus.stored(request["id"]), {"old": before, "new": after})
            for request, before, after in zip(requests, texts_of(old), texts_of(new), strict=True)
        )
        leftovers = bus.leftovers()

    print(f"{in_hand} requests were in the hands of workers that stopped")
    print(f"replies by their model: {dict(authors)}; left in the queue: {leftovers}")
    return int(set(authors) != {"old", "new"} or bool(leftovers))


def author(request, events, texts):
    """Returns the model that wrote the whole reply, or else what is wrong with it."""
    if not request["stream"] and len(events) == 1:
        events = [{"delta": events[0]["text"], "seq": 0}, *events]
    verdicts = {model: verdict(events, text) for model, text in texts.items()}
    return next((model for model in texts if verdicts[model] == "right"), verdicts["new"])


if __name__ == "__main__":
    sys.exit(main())
