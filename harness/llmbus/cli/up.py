"""`llmbus up`: Redis, the gateway and the workers of several models, from one command."""

import argparse
import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llmbus.cli import client_flags as shared
from llmbus.cli import gateway, up_models
from llmbus.cli.terminal import remark
from llmbus.client.address import announcing, state_folder
from llmbus.client.errors import bus_error
from llmbus.concurrency import cancel_all
from llmbus.host_resources import free_memory
from llmbus.redis.connections import REDIS_ERRORS, connect, permanent_problem
from llmbus.retrying import retry
from llmbus.settings import DEFAULT_QUEUE, from_environment, parse_size
from llmbus.supervisor.private_redis import PrivateRedis, private_redis
from llmbus.supervisor.processes import WORKER_COMMAND, ChildProcesses
from llmbus.supervisor.service import Supervisor
from llmbus.supervisor.survey import survey
from llmbus.supervisor.workers import ListedModel, SupervisedWorker

_SHARE_OF_MEMORY = 0.8
_DRAIN_SECONDS = 3  # Open HTTP requests get this long after Ctrl-C.


def main(arguments: Sequence[str], *, worker_command: Sequence[str] = WORKER_COMMAND) -> int:
    parser = _build_parser()
    flags, models = _parse(parser, arguments)
    rules = gateway.access_rules(parser, flags)
    folder = flags.config.absolute().parent if flags.config else Path.cwd()
    memory = flags.memory or int(_SHARE_OF_MEMORY * free_memory())
    logging.basicConfig(format="%(message)s")
    logging.getLogger("llmbus.supervisor").setLevel(logging.INFO)

    with contextlib.ExitStack() as stack:
        children = stack.enter_context(ChildProcesses())
        private, url = None, flags.redis_url or from_environment("REDIS_URL")
        if not url:
            data = (flags.data_dir or state_folder() / "data").expanduser()
            private = stack.enter_context(private_redis(children, data))
            url = private.url
        listener = stack.enter_context(gateway.listen(flags))
        listed = up_models.listed(models, survey(children, [m.settings for m in models], folder))

        def launch(own: Sequence[str], label: str) -> Any:
            return children.start_worker([*worker_command, *own], url, label, cwd=folder)

        workers = [SupervisedWorker(model, launch) for model in listed]
        for worker in workers:
            remark(_describe(worker.model, is_too_large=worker.residence.needs > memory))
        # The default queue comes first even without a model, since it holds files and batches.
        queues = list(dict.fromkeys([DEFAULT_QUEUE, *(model.queue for model in listed)]))
        server = gateway.GatewayServer(listener, rules, url, queues, drain_seconds=_DRAIN_SECONDS)
        redis = connect(url, from_environment("REDIS_PASSWORD"))
        supervisor = Supervisor(redis, workers, memory, flags.keep_alive)
        asyncio.run(_run(redis, url, private, supervisor, server, listener))
    return 0


async def _run(
    redis: Any,
    url: str,
    private: PrivateRedis | None,
    supervisor: Supervisor,
    server: gateway.GatewayServer,
    listener: socket.socket,
) -> None:
    keep_redis_running = private.keep_running if private else lambda: None

    def is_starting(error: Exception) -> bool:
        keep_redis_running()
        return bool(private) and isinstance(error, REDIS_ERRORS) and not permanent_problem(error)

    async with contextlib.aclosing(redis):
        try:
            await retry(lambda _: supervisor.claim_queues(is_shared=not private), is_starting)
        except REDIS_ERRORS as error:
            raise bus_error(url, error) from None
        # uvicorn stops at these signals, and then raises them again.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        watching = asyncio.create_task(supervisor.run(keep_redis_running))
        watching.add_done_callback(lambda _: setattr(server, "should_exit", True))
        try:
            with contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(announcing(url))
                except OSError as error:
                    remark(
                        f"clients will need the Redis URL, which cannot be left for them: {error}"
                    )
                await server.serve([listener])
            if watching.done():
                watching.result()
        finally:
            await cancel_all([watching])
            await supervisor.stop()


def _describe(model: ListedModel, *, is_too_large: bool) -> str:
    found = model.survey
    if found.problem:
        return f"{model.label}: {found.problem}"
    size = f"{found.weight_bytes / 1e9:.2f} GB of weights"
    alone = "; that is over --memory, so it runs alone" * is_too_large
    return f"{model.label}: can {found.tasks[0]}, on the queue {model.queue}, with {size}{alone}"


def _parse(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> tuple[argparse.Namespace, list[up_models.GivenModel]]:
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        cure = "a worker's flags go in --config, or in variables such as LLMBUS_BITS=4"
        parser.error(f"{unknown[0]} is unknown; {cure}")
    from_file: list[up_models.GivenModel] = []
    if flags.config:
        defaults, from_file = up_models.read_config(flags.config, parser)
        flags = parser.parse_intermixed_args([*defaults, *arguments])
    try:
        models = [*map(up_models.from_argument, flags.models), *from_file]
    except ValueError as error:
        parser.error(str(error))
    if not 0 < len(models) <= up_models.MOST_MODELS:
        parser.error(f"name 1 to {up_models.MOST_MODELS} models, here or in --config")
    if flags.data_dir and (flags.redis_url or from_environment("REDIS_URL")):
        parser.error("--data-dir is for its own Redis; leave it out, or the Redis URL")
    return flags, models


def _build_parser() -> argparse.ArgumentParser:
    parser = shared.new_parser(
        "up",
        "Starts a private Redis and the gateway, and each model's worker when a request needs it.",
        "llmbus up HuggingFaceTB/SmolLM2-360M-Instruct sentence-transformers/all-MiniLM-L6-v2",
        "llmbus up --config llmbus.toml",
    )
    text = "a folder, a name on the Hugging Face hub, or a GGUF file"
    parser.add_argument("models", nargs="*", metavar="MODEL", help=text)
    text = "a TOML file with these flags, and a table [models.NAME] for each model"
    parser.add_argument("--config", type=Path, metavar="FILE", help=text)
    shared.add_flag(
        parser, "keep_alive", metavar="SECONDS", type=shared.whole_number(0, 10**9), default=300,
        help="a model that is idle so long is unloaded; 0 is never (default: 300)",
    )  # fmt: skip
    text = "the memory for all loaded models (default: four fifths of what is free)"
    parser.add_argument("--memory", type=_size, metavar="SIZE", help=text)
    gateway.add_http_flags(parser)
    group = parser.add_argument_group("Redis")
    text = "where its own Redis keeps its data (default: ~/.local/state/llmbus/data)"
    shared.add_flag(group, "data_dir", type=Path, metavar="DIR", help=text)
    text = "use this Redis, and start none (default: LLMBUS_REDIS_URL)"
    shared.add_flag(group, "redis_url", metavar="URL", help=text)
    return parser


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
