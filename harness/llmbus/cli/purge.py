"""`llmbus purge`: ends a queue's requests as cancelled, or deletes its finished replies."""

from collections.abc import Sequence
from typing import Any

from llmbus.cli import client_flags as shared
from llmbus.cli.queue_connection import run_on_queue
from llmbus.cli.terminal import write
from llmbus.client.status import read_counts
from llmbus.redis.keys import Keys
from llmbus.settings import RedisSettings
from llmbus.transport.purging import purge, purge_replies


def main(arguments: Sequence[str]) -> int:
    parser = shared.new_parser(
        "purge",
        "Ends every waiting request as cancelled, so that its reader is told. It needs no worker.",
        "llmbus purge --queue summaries",
        "llmbus purge --all",
        "llmbus purge --replies",
    )
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--all", action="store_true", help="end the running requests too")
    text = "end nothing, but delete every finished reply, read or not"
    scope.add_argument("--replies", action="store_true", help=text)
    shared.add_flag(
        parser, "reply_ttl", metavar="SECONDS", type=shared.whole_number(1, 10**9),
        default=RedisSettings.reply_ttl,
        help=f"how long their replies are kept (default: {RedisSettings.reply_ttl})",
    )  # fmt: skip
    shared.add_bus_flags(parser, channels=False)
    flags = parser.parse_args(arguments)

    async def run(redis: Any, keys: Keys) -> str:
        if flags.replies:
            return f"queue {keys.queue}: {await purge_replies(redis, keys):,} replies deleted\n"
        ended, status = 0, await read_counts(redis, keys)
        if status.waiting or status.running:  # Otherwise a mistyped name would create a queue.
            # With no live worker, what the last one had in hand is waiting too.
            everything = flags.all or not status.workers
            ended = await purge(redis, keys, flags.reply_ttl, running=everything)
        running = 0 if flags.all else (await read_counts(redis, keys)).running
        rest = f", {running:,} still running (--all ends those too)" if running else ""
        return f"queue {keys.queue}: {ended:,} cancelled{rest}\n"

    write(run_on_queue(flags, run))
    return 0
