"""Tells the requests that still want an answer from those that only wait to be cleared away.

A live worker clears those at once. With none, they stay in the stream, and would pass for work.
"""

import contextlib
from typing import Any, NamedTuple

from redis.exceptions import NoPermissionError

from llmbus.protocol import read_request
from llmbus.redis.connections import server_time
from llmbus.redis.keys import Keys

_PAGE = 16  # entries, which come with their bodies
_LEAST_BYTES = 4096  # that an entry counts for, since even a short one takes time to parse


class Backlog(NamedTuple):
    spent: int  # entries that are cancels, or requests that were cancelled or have timed out
    wanted: int
    last: bytes  # the last entry that was read


async def read_backlog(redis: Any, keys: Keys, most_bytes: float = float("inf")) -> Backlog:
    """Reads the stream from its start, up to about `most_bytes`."""
    now, last, read, size = await server_time(redis), b"0-0", 0, 0
    wanted: dict[str, list[bytes]] = {}  # entries by id
    while size < most_bytes and (found := await redis.xread({keys.requests: last}, _PAGE)):
        for last, fields in found[0][1]:
            data = fields.get(b"json", b"")
            read, size = read + 1, size + max(len(data), _LEAST_BYTES)
            request = read_request(data).request
            name = last.decode() if request.id is None else str(request.id)
            age = (now - int(last.split(b"-")[0])) / 1000
            if request.op == "cancel":
                wanted.pop(name, None)
            elif request.timeout is None or age <= request.timeout:
                wanted.setdefault(name, []).append(last)
    entries = [entry for same_id in wanted.values() for entry in same_id]
    left = len(entries) - await _count_cancelled(redis, keys, entries)
    return Backlog(read - left, left, last)


async def _count_cancelled(redis: Any, keys: Keys, entries: list[bytes]) -> int:
    """A worker may have noted a cancel, and stopped before it answered the request."""
    pipeline = redis.pipeline(transaction=False)
    for entry in entries:
        pipeline.hgetall(keys.job(entry.decode()))
    with contextlib.suppress(NoPermissionError):  # an ACL need not allow these keys
        return sum(b"cancelled" in job for job in await pipeline.execute())
    return 0
