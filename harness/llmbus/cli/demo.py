"""`llmbus demo`: starts a private Redis and a worker, opens a chat, and leaves nothing behind."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from llmbus.cli import client_flags as shared
from llmbus.cli.chat import converse
from llmbus.cli.terminal import remark, show_stream, write
from llmbus.cli.worker_flags import parse_settings
from llmbus.client import BusError, Client, LlmbusError
from llmbus.settings import DEFAULT_MODEL, DEFAULT_QUEUE

QUESTION = "What is the capital of France?"
_WORKER = (sys.executable, "-P", "-m", "llmbus.cli", "serve")
_KEPT_BYTES = 2000  # This much of the worker's log is kept, to show if it dies.
# The keeper is a shell that reads a pipe from this process, so its read ends when this process
# does. It then removes the folder and kills its process group: itself and the children.
_KEEPER = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; rm -rf \"$0\"; kill -s KILL 0"]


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
    with _ChildProcesses() as children:
        redis = _PrivateRedis(children, Path(program).absolute())
        remark(f"Starting {settings.model}. A model from the hub is downloaded the first time.")
        log = _WorkerLog()
        worker = children.start(
            [*worker_command, "--queue", queue, *arguments],
            # The URL is not an argument, since other users would see its password.
            env=os.environ | {"LLMBUS_REDIS_URL": redis.url},
            stdin=subprocess.DEVNULL,
            stdout=log.sink,
            stderr=log.sink,
        )
        log.start()
        with Client(redis.url, queue=queue) as client:
            if not _wait_until_ready(client, redis.process, worker):
                log.finish()  # The worker's log has said why.
                return 1
            log.shown = False
            _talk(client, redis, worker, log)
    return 0


def _talk(
    client: Client, redis: "_PrivateRedis", worker: subprocess.Popen[bytes], log: "_WorkerLog"
) -> None:
    """Runs the chat, and meanwhile restarts a killed Redis or exits if the worker dies."""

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
            show_stream(client.stream(QUESTION))
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


class _ChildProcesses:
    """Child processes and a temporary folder that cannot outlive this process, even in a kill.

    The children have a process group of their own, so Ctrl-C at the terminal does not reach them.
    """

    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="llmbus-")
        keeper = [*_KEEPER, self.folder]
        self._keeper = subprocess.Popen(keeper, stdin=subprocess.PIPE, process_group=0)
        self._started: list[subprocess.Popen[bytes]] = []

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        self._started.append(subprocess.Popen(command, process_group=self._keeper.pid, **options))
        return self._started[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._keeper.pid, signal.SIGKILL)
        for process in self._started:
            process.wait()
        self._keeper.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)


class _PrivateRedis:
    """A Redis on loopback with a random password.

    It syncs every write to disk before it answers, so it can be killed and go on where it was.
    """

    def __init__(self, children: _ChildProcesses, program: Path) -> None:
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


class _WorkerLog:
    """Shows the worker's output while it starts, and afterwards keeps only its tail."""

    def __init__(self) -> None:
        self.shown = True
        self.tail = b""
        if sys.stderr.isatty():  # Download bars are drawn only on a terminal.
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
        with contextlib.suppress(OSError):  # A pseudo-terminal ends with an error.
            while data := os.read(self._source, 65536):
                self.tail = (self.tail + data)[-_KEPT_BYTES:]
                if self.shown:
                    os.write(sys.stderr.fileno(), data)
