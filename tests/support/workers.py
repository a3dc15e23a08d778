"""Workers in a thread or a process, and a client that speaks the wire format and nothing more."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import redis

from llmbus.backends.choose import load_model
from llmbus.cli.worker_flags import parse_settings
from llmbus.worker.service import Worker
from tests.support.servers import wait_until

ROOT = Path(__file__).parents[2]
PATIENCE = 120  # seconds; it only ends a test that hangs


def encode(message):
    return message if isinstance(message, bytes) else json.dumps(message).encode()


def is_final(event):
    return "finish_reason" in event or "error" in event


class Bus:
    """Channels and a queue of its own on a server, so that tests can share the server."""

    def __init__(self, url):
        self.url = url
        self.redis = redis.Redis.from_url(url, socket_timeout=PATIENCE + 5)
        self.queue = uuid.uuid4().hex[:8]
        self.channel_in, self.channel_out = f"{self.queue}:in", f"{self.queue}:out"
        self.flags = ["--redis-url", url, "--queue", self.queue]
        self.flags += ["--redis_in", self.channel_in, "--redis_out", self.channel_out]
        self._pubsub = None

    def key(self, name):
        return f"llmbus:{{{self.queue}}}:{name}"

    def pending(self):
        return self.redis.xpending(self.key("requests"), "workers")["pending"]

    def workers(self):
        """Each one's description, as of its last heartbeat."""
        return [json.loads(each) for each in self.redis.hvals(self.key("workers"))]

    def leftovers(self):
        """What the queue still holds of any request, besides its reply."""
        kinds = ("job:*", "journal:*", "id:*", "channel-reply:*", "active", "waiting", "deadlines")
        keys = [key for kind in kinds for key in self.redis.keys(self.key(kind))]
        return keys + self.redis.xrange(self.key("requests")) + ["pending"] * self.pending()

    # Pub/sub

    def listen(self):
        self._pubsub = self.redis.pubsub()
        self._pubsub.psubscribe(f"{self.channel_out}*")
        assert self._pubsub.get_message(timeout=PATIENCE)["type"] == "psubscribe"

    def publish(self, message):
        if self._pubsub is None:
            self.listen()
        return self.redis.publish(self.channel_in, encode(message))

    def receive(self, seconds=PATIENCE):
        """The next event, or None. `last_channel` is where it came."""
        message = self._pubsub.get_message(timeout=seconds)
        if message is None:
            return None
        self.last_channel = message["channel"].decode()
        return json.loads(message["data"])

    def receive_all(self, finals=1):
        events = []
        while finals:
            events.append(self.receive())
            finals -= is_final(events[-1])
        return events

    def ask(self, message=None, **fields):
        self.publish(fields if message is None else message)
        return self.receive_all()[-1]

    # The queue

    def submit(self, message=None, **fields):
        """Returns the request's id."""
        entry = self.redis.xadd(self.key("requests"), {"json": encode(message or fields)})
        return fields.get("id") or entry.decode()

    def follow(self, request_id):
        """Yields a request's events, from the first to the final one."""
        key, last = self.key(f"reply:{request_id}"), "0"
        while True:
            [(_, entries)] = self.redis.xread({key: last}, block=PATIENCE * 1000)
            for last, fields in entries:  # noqa: B007
                yield (event := json.loads(fields[b"json"]))
                if is_final(event):
                    return

    def stored(self, request_id):
        """The events that there are now, also any behind a final one."""
        entries = self.redis.xrange(self.key(f"reply:{request_id}"))
        return [json.loads(fields[b"json"]) for _, fields in entries]

    def result(self, request_id):
        return list(self.follow(request_id))[-1]

    def ask_all(self, requests):
        """Submits the requests at once, and returns their replies."""
        return [self.result(name) for name in [self.submit(**request) for request in requests]]

    def stream(self, **fields):
        """The deltas and the reply, checked for what the protocol promises of them."""
        return checked(list(self.follow(self.submit(stream=True, **fields))))


def checked(events):
    *chunks, reply = events
    assert [chunk["seq"] for chunk in chunks] == list(range(len(chunks)))
    deltas = [chunk["delta"] for chunk in chunks if not chunk.get("index")]
    assert "error" in reply or "".join(deltas) == reply["text"]
    return deltas, reply


@contextmanager
def thread_worker(url, *flags, load=load_model, as_original=False):
    """Runs a worker in this process and yields its `Bus`. Later flags win over the bus's own."""
    bus = Bus(url)
    variables = {"LLMBUS_WEIGHT_CACHE": os.environ.get("LLMBUS_WEIGHT_CACHE", "")}
    settings = parse_settings([*bus.flags, *map(str, flags)], variables, as_original=as_original)
    bus.queue = settings.queue or bus.queue
    started, ended = Future(), Future()

    async def serve():
        worker = Worker(settings, load)
        started.set_result((worker, asyncio.get_running_loop()))
        await worker.run()

    def run():
        try:
            ended.set_result(asyncio.run(serve()))
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    worker, loop = started.result()
    wait_until(lambda: ended.done() or worker.monitor.is_ready(), 600)
    try:
        if not ended.done():
            yield bus
    finally:
        if not ended.done():
            loop.call_soon_threadsafe(lambda: (worker.stop(), worker.stop()))
        ended.result(PATIENCE)


class ProcessWorker:
    """A worker process; on the scripted model unless `command` says otherwise."""

    def __init__(self, *flags, command=(sys.executable, "-m", "tests.support.scripted"), **options):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        options = {"cwd": ROOT, "stdout": self._log, "stderr": self._log} | options
        self.process = subprocess.Popen([*map(str, command), *map(str, flags)], **options)

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 26, 0).decode()

    def ready(self):
        wait_until(lambda: "ready after" in self.log or self.process.poll() is not None, 600)
        assert self.process.poll() is None, self.log
        return self

    def hurry(self):
        """Has a scripted worker that is ready write its `slow` replies at full speed."""
        self.process.send_signal(signal.SIGUSR1)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(self.log[-4000:])  # shown when the test fails
