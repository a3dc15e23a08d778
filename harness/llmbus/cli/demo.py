"""`llmbus demo`: starts a private Redis and a worker, opens a chat, and leaves nothing behind."""

import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from llmbus.cli import client_flags as shared
from llmbus.cli.chat import converse
from llmbus.cli.terminal import remark, show_stream, write
from llmbus.cli.worker_flags import parse_settings
from llmbus.client import BusError, Client
from llmbus.settings import DEFAULT_MODEL, DEFAULT_QUEUE
from llmbus.supervisor.private_redis import PrivateRedis, private_redis
from llmbus.supervisor.processes import WORKER_COMMAND, ChildProcesses, WorkerLog

QUESTION = "What is the capital of France?"


def main(arguments: Sequence[str], *, worker_command: Sequence[str] = WORKER_COMMAND) -> int:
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
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    queue = settings.queue or DEFAULT_QUEUE
    with (
        tempfile.TemporaryDirectory(prefix="llmbus-", ignore_cleanup_errors=True) as folder,
        ChildProcesses(scratch=folder) as children,
        private_redis(children, Path(folder)) as redis,
    ):
        remark(f"Starting {settings.model}. A model from the hub is downloaded the first time.")
        command = [*worker_command, "--queue", queue, *arguments]
        worker, log = children.start_worker(command, redis.url)
        with Client(redis.url, queue=queue) as client:
            if not _wait_until_ready(client, redis, worker):
                log.finish()  # The worker's log has said why.
                return 1
            log.shown = False
            _talk(client, redis, worker, log)
    return 0


def _talk(
    client: Client, redis: PrivateRedis, worker: subprocess.Popen[bytes], log: WorkerLog
) -> None:
    """Runs the chat, and meanwhile restarts a killed Redis or exits if the worker dies."""

    def check_children(*_: object) -> None:
        redis.keep_running()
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


def _wait_until_ready(client: Client, redis: PrivateRedis, worker: subprocess.Popen[bytes]) -> bool:
    while worker.poll() is None:
        redis.keep_running()
        with contextlib.suppress(BusError):
            if client.status().workers:
                return True
        time.sleep(0.1)
    return False
