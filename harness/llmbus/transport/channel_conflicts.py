"""Keeps two queues off one pub/sub channel, where both would answer every message.

Each worker of a queue subscribes to a marker channel that names the queue and its `--redis_in`.
Redis lists those channels for all databases, and drops one as soon as its last worker dies. A
worker looks through that list when it starts (worker/service.py).
"""

import asyncio
import contextlib
from fnmatch import fnmatchcase
from typing import Any

from llmbus.protocol import StartupError
from llmbus.redis.connections import REDIS_ERRORS
from llmbus.redis.keys import ANY_MARKER, Keys, read_marker

_CURE = "and both would answer each message; give this worker its own --redis_in and --redis_out"
_POLLS = 15
_POLL_SECONDS = 0.1


async def check_channel(channels: Any, commands: Any, keys: Keys, pattern: str) -> None:
    """Raises StartupError if the workers of another queue listen on `pattern`.

    `channels` is the connection for pub/sub, and `commands` the one for keys. A Redis that does not
    list its channels passes.
    """
    with contextlib.suppress(*REDIS_ERRORS):
        for marker in await channels.pubsub_channels(ANY_MARKER):
            queue, other = read_marker(marker.decode(errors="replace"))
            overlaps = (
                other == pattern or fnmatchcase(other, pattern) or fnmatchcase(pattern, other)
            )
            if overlaps and queue != keys.queue:
                raise StartupError(f"queue {queue} listens on {other} already, {_CURE}")
        # After a loss of data, the queue's own workers look foreign until their next heartbeat.
        for _ in range(_POLLS):
            if not await _has_foreign_workers(channels, commands, keys, pattern):
                return
            await asyncio.sleep(_POLL_SECONDS)
        problem = f"a queue {keys.queue} in another database listens on {pattern} already"
        raise StartupError(f"{problem}, {_CURE}")


async def _has_foreign_workers(channels: Any, commands: Any, keys: Keys, pattern: str) -> bool:
    """Returns whether a queue of the same name, in another database, listens on `pattern`.

    All databases share their channels. But each worker's own channel has the name of a key, and
    only that worker's database holds the key.
    """
    any_worker, marker = keys.channels("*", pattern)
    [(_, listeners)] = await channels.pubsub_numsub(marker)
    workers = await channels.pubsub_channels(any_worker)
    return bool(workers and listeners > await commands.exists(*workers))
