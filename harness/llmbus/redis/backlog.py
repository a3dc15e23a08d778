"""Counts the entries of a requests stream that still want an answer.

A live worker clears away cancelled and timed-out requests at once. With no worker they stay in the
stream, and would pass for work.
"""

import contextlib
from typing import Any, NamedTuple

from redis.exceptions import NoPermissionError

from llmbus.protocol import read_request
from llmbus.redis.connections import entry_time, server_time
from llmbus.redis.keys import Keys

_PAGE = 16  # entries are read this many at a time, since they come with their bodies
_LEAST_BYTES = 4096  # an entry counts for this much, since even a short one takes time to parse


class Backlog(NamedTuple):
    """What a read of the requests stream has found."""

    spent: int  # how many entries are cancels, or requests that are cancelled or have timed out
    wanted: int  # how many requests still want an answer
    last: bytes  # the last entry that was read


async def read_backlog(redis: Any, keys: Keys, most_bytes: float = float("inf")) -> Backlog:
    """Reads the requests stream from its start, and stops after about `most_bytes`."""
    now, last, read, size = await server_time(redis), b"0-0", 0, 0
    wanted: dict[str, list[bytes]] = {}  # the entries of each request id
    while size < most_bytes and (found := await redis.xread({keys.requests: last}, _PAGE)):
        for last, fields in found[0][1]:
            data = fields.get(b"json", b"")
            read, size = read + 1, size + max(len(data), _LEAST_BYTES)
            request = read_request(data).request
            name = last.decode() if request.id is None else str(request.id)
            age = (now - entry_time(last)) / 1000
            if request.op == "cancel":
                wanted.pop(name, None)
            elif request.timeout is None or age <= request.timeout:
                wanted.setdefault(name, []).append(last)
    entries = [entry for same_id in wanted.values() for entry in same_id]
    left = len(entries) - await _count_cancelled(redis, keys, entries)
    return Backlog(read - left, left, last)


async def _count_cancelled(redis: Any, keys: Keys, entries: list[bytes]) -> int:
    """Returns how many of `entries` are marked as cancelled.

    A worker may have marked a request, and stopped before it answered it.
    """
    pipeline = redis.pipeline(transaction=False)
    for entry in entries:
        pipeline.hgetall(keys.job(entry.decode()))
    with contextlib.suppress(NoPermissionError):  # an ACL need not allow these keys
        return sum(b"cancelled" in job for job in await pipeline.execute())
    return 0
