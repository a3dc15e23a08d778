"""The list of a Redis's queues, which workers keep, and which gateways and commands read."""

import contextlib
from typing import Any

from redis.exceptions import NoPermissionError

from llmbus.redis.connections import server_time
from llmbus.redis.keys import QUEUE_NAME, QUEUES

_KEPT_MS = 7 * 86_400_000  # A queue that has had no worker for this long is dropped from the list.
MOST_QUEUES = 256


async def list_queue(redis: Any, queue: str) -> None:
    """Lists a queue, or renews its place. One that an ACL keeps off the list has to be named."""
    now = await server_time(redis)
    with contextlib.suppress(NoPermissionError):
        await redis.zadd(QUEUES, {queue: now})
        await redis.zremrangebyscore(QUEUES, "-inf", now - _KEPT_MS)


async def listed_queues(redis: Any) -> list[str]:
    """Returns the queues that had a worker most recently, by name. An ACL may hide them all."""
    try:
        found = await redis.zrange(QUEUES, -MOST_QUEUES, -1)
    except NoPermissionError:
        return []
    return sorted(filter(QUEUE_NAME.fullmatch, (name.decode(errors="replace") for name in found)))
