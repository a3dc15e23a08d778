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
from pathlib import Path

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
        redis = _Redis(children, Path(program).absolute())
        remark(f"Starting {settings.model}. A model from the hub is downloaded the first time.")
        log = _Log()
        worker = children.start(
            [*worker_command, "--queue", queue, *arguments],
            env=os.environ | {"LLMBUS_REDIS_URL": redis.url},  # no argument: it has the password
            stdin=subprocess.DEVNULL,
            stdout=log.sink,
            stderr=log.sink,
        )
        log.start()
        with Client(redis.url, queue=queue) as client:
            if not _wait_until_ready(client, redis.process, worker):
                log.finish()  # which has said why
                return 1
            log.shown = False
            _talk(client, redis, worker, log)
    return 0


def _talk(client: Client, redis: "_Redis", worker: subprocess.Popen[bytes], log: "_Log") -> None:
    def check_children(*_: object) -> None:
        redis.restart_if_killed()
        if worker.poll() is not None:
            log.finish()
            sys.exit(f"\n{log.tail.decode(errors='replace')}llmbus: the worker has stopped")

    signal.signal(signal.SIGCHLD, check_children)
    try:
        if sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty():
            remark(f"\nOther clients can join with: export LLMBUS_REDIS_URL={redis.url}")
            converse(client, {})
        else:
            write(f"> {QUESTION}\n")
            show(client.stream(QUESTION))
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


class _Redis:
    """It writes all to disk before it answers, so it can be killed and go on where it was."""

    def __init__(self, children: Children, program: Path) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        password = secrets.token_hex(12)
        self.url = f"redis://default:{password}@127.0.0.1:{port}"
        self._children = children
        self._program = program
        self._configuration = (
            f"bind 127.0.0.1\nport {port}\nrequirepass {password}\nloglevel warning\n"
            'save ""\nappendonly yes\nappendfsync always\n'
        )
        self.process = self._start()

    def restart_if_killed(self) -> None:
        if self.process.poll() == -signal.SIGKILL:
            self.process = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        process = self._children.start(
            [str(self._program), "-"],
            cwd=self._children.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        )
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(self._configuration.encode())
        return process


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
