"""`llmbus status`: shows each queue's workers and backlog."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from llmbus.cli import client_flags as shared
from llmbus.cli.queue_connection import run_on_queue
from llmbus.cli.terminal import remark, without_controls, write
from llmbus.client import BusError, Status
from llmbus.client.address import default_url
from llmbus.client.status import WorkerStatus, read_all, read_status
from llmbus.redis.keys import Keys
from llmbus.redis.safety import durability
from llmbus.settings import from_environment

_WATCH_SECONDS = 1
_NO_WORKER = 3


def main(arguments: Sequence[str]) -> int:
    parser = shared.new_parser(
        "status",
        "Shows the workers and backlog of every queue, or of the one that is named.\n"
        f"Exits with {_NO_WORKER} if nothing serves that one, or else the default queue.",
        "llmbus status --watch",
        "llmbus status --queue summaries --json",
    )
    parser.add_argument("--watch", action="store_true", help="refresh every second, until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="write one line of JSON each time")
    shared.add_bus_flags(parser, channels=False)
    flags = parser.parse_args(arguments)
    console = Console(width=None if sys.stdout.isatty() else 200)

    flags.redis_url = flags.redis_url or default_url()  # A watch must stay with one Redis.
    shows_all = not (flags.queue or from_environment("QUEUE"))

    async def read(redis: Any, keys: Keys) -> list[Status]:
        return await read_all(redis, keys.queue) if shows_all else [await read_status(redis, keys)]

    def read_later() -> list[Status] | str:
        """Returns the next statuses or an error's text, so that a watch outlasts an outage."""
        time.sleep(_WATCH_SECONDS)
        try:
            return run_on_queue(flags, read)
        except BusError as error:
            return str(error)

    def print_once(statuses: list[Status]) -> None:
        if flags.json:
            fields = msgspec.to_builtins(statuses[0]) | {"durability": durable}
            fields |= {"queues": statuses} if shows_all else {}
            write(msgspec.json.encode(fields).decode() + "\n")
        else:
            console.print(render(statuses))

    def render(statuses: list[Status]) -> RenderableType:
        used = [each for each in statuses if each.model_names or each.waiting or each.dead]
        return Group(*map(_render, used or statuses), _plain(f"Redis's durability: {durable}"))

    statuses = run_on_queue(flags, read)
    durable = run_on_queue(flags, lambda redis, _: durability(redis))
    if flags.watch and console.is_terminal and not flags.json:
        with Live(render(statuses), console=console, auto_refresh=False) as live:
            while True:
                later = read_later()
                live.update(_plain(later) if isinstance(later, str) else render(later))
                live.refresh()
    print_once(statuses)
    while flags.watch:
        later = read_later()
        remark(later) if isinstance(later, str) else print_once(later)
    return 0 if statuses[0].is_served else _NO_WORKER


def _plain(value: object) -> Text:
    return Text(without_controls(str(value)))


def _model(worker: WorkerStatus) -> str:
    is_renamed = worker.source not in ("", worker.model)
    return f"{worker.model} ({worker.source})" if is_renamed else worker.model


def _render(status: Status) -> RenderableType:
    count = len(status.workers)
    summary = (
        f"queue {status.queue}: {count or 'no'} worker{'' if count == 1 else 's'}, "
        f"{status.running:,} running, {status.waiting:,} waiting, {status.dead:,} dead letters"
    )
    if not count and (known := status.on_demand):
        return _plain(
            f"{summary}\n{known.names[0]} is {known.state}; `llmbus up` loads it as needed."
        )
    if not count:
        last = f"The last one served {_model(status.last_worker)}. " if status.last_worker else ""
        cure = f"Start one with `llmbus serve MODEL --queue {status.queue}`."
        return _plain(f"{summary}\n{last}{cure}")
    table = Table(box=None, pad_edge=False)
    titles = "worker", "model", "fingerprint", "back end", "adapters", "load", "served", "channel"
    for title in titles:
        # On a narrow screen the names fold, so that fingerprints can still be compared.
        table.add_column(title, overflow="fold", no_wrap=title == "fingerprint")
    for worker in status.workers:
        load = f"{worker.running}/{worker.limits.get('max_batch', '?')}"
        cells = [worker.name, _model(worker), worker.fingerprint, worker.backend]
        cells += [", ".join(worker.adapters), load]
        cells += [f"{worker.served:,}", "holds" if worker.holds_channel else ""]
        table.add_row(*map(_plain, cells))
    versions = [
        _plain(f"{worker.name}: adapter {name}: {version}")
        for worker in status.workers
        for name, version in worker.adapter_versions.items()
    ]
    return Group(_plain(summary), table, *versions)
