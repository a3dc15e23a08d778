"""`llmbus demo`: a private Redis, a worker and a chat, all gone afterwards."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Sequence

from llmbus.cli import arguments as shared
from llmbus.cli.chat import converse
from llmbus.cli.children import Children
from llmbus.cli.flags import parse_settings
from llmbus.cli.terminal import remark, show, write
from llmbus.client import BusError, Client, LlmbusError
from llmbus.settings import DEFAULT_MODEL, DEFAULT_QUEUE

QUESTION = "What is the capital of France?"
_WORKER = (sys.executable, "-P", "-m", "llmbus.cli", "serve")
_KEPT_BYTES = 2000  # of the worker's log, to show if it dies


def main(arguments: Sequence[str], *, worker_command: Sequence[str] = _WORKER) -> int:
    parser = shared.new_parser(
        "demo",
        "Starts a private Redis and a worker, and opens a chat; without a terminal, asks one\n"
        f"question. MODEL defaults to {DEFAULT_MODEL}.",
        "llmbus demo",
        "llmbus demo HuggingFaceTB/SmolLM2-1.7B-Instruct --with-plugins calculate",
    )
    parser.usage = "llmbus demo [MODEL] [flags of llmbus serve]"
    parser.parse_known_args(arguments)
    if any(argument.startswith("--redis") for argument in arguments):
        parser.error("the demo has a Redis of its own; for yours, use llmbus serve and llmbus chat")
    settings = parse_settings(arguments)
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise LlmbusError(
            "redis-server is not installed; install the package redis-server or redis"
        )
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    queue = settings.queue or DEFAULT_QUEUE
    with Children() as children:
        url, redis = _start_redis(children, program)
        remark(f"Starting {settings.model}. A model from the hub is downloaded the first time.")
        log = _Log()
        worker = children.start(
            [*worker_command, "--queue", queue, *arguments],
            env=os.environ | {"LLMBUS_REDIS_URL": url},  # not an argument: it has the password
            stdin=subprocess.DEVNULL,
            stdout=log.sink,
            stderr=log.sink,
        )
        log.start()
        with Client(url, queue=queue) as client:
            if not _wait_until_ready(client, redis, worker):
                log.finish()  # which has said why
                return 1
            log.shown = False
            _talk(client, url, worker, log)
    return 0


def _talk(client: Client, url: str, worker: subprocess.Popen[bytes], log: "_Log") -> None:
    def check_worker(*_: object) -> None:
        if worker.poll() is not None:
            log.finish()
            sys.exit(f"\n{log.tail.decode(errors='replace')}llmbus: the worker has stopped")

    signal.signal(signal.SIGCHLD, check_worker)
    try:
        if sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty():
            remark(f"\nOther clients can join with: export LLMBUS_REDIS_URL={url}")
            converse(client, {})
        else:
            write(f"> {QUESTION}\n")
            show(client.stream(QUESTION))
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _start_redis(children: Children, program: str) -> tuple[str, subprocess.Popen[bytes]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    password = secrets.token_hex(12)
    configuration = [
        f"bind 127.0.0.1\nport {port}\nrequirepass {password}\nloglevel warning",
        f'save ""\ndbfilename llmbus-demo-{port}.rdb',  # so that no dump.rdb here is loaded
    ]
    redis = children.start([program, "-"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    assert redis.stdin is not None
    with contextlib.suppress(BrokenPipeError), redis.stdin:
        redis.stdin.write("\n".join([*configuration, ""]).encode())
    return f"redis://default:{password}@127.0.0.1:{port}", redis


def _wait_until_ready(
    client: Client, redis: subprocess.Popen[bytes], worker: subprocess.Popen[bytes]
) -> bool:
    while worker.poll() is None:
        if redis.poll() is not None:
            raise LlmbusError("Redis did not start; run redis-server by hand to see why")
        with contextlib.suppress(BusError):
            if client.status().workers:
                return True
        time.sleep(0.1)
    return False


class _Log:
    """The worker's output: passed on while it starts, and afterwards only kept."""

    def __init__(self) -> None:
        self.shown = True
        self.tail = b""
        if sys.stderr.isatty():  # download bars are drawn only on a terminal
            self._source, self.sink = os.openpty()
            termios.tcsetwinsize(self.sink, termios.tcgetwinsize(sys.stderr))
        else:
            self._source, self.sink = os.pipe()
        self._thread = threading.Thread(target=self._relay, daemon=True)

    def start(self) -> None:
        os.close(self.sink)
        self._thread.start()

    def finish(self) -> None:
        self._thread.join(2)

    def _relay(self) -> None:
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while data := os.read(self._source, 65536):
                self.tail = (self.tail + data)[-_KEPT_BYTES:]
                if self.shown:
                    os.write(sys.stderr.fileno(), data)
