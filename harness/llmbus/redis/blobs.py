"""Keeps the bytes of images and documents in Redis, each once, under its SHA-256.

Nothing counts the references to a blob. Whoever is about to name one notes a time until which it
is kept, and then adds its request. A request that names a blob is therefore older than that time,
so a sweep may delete the blob once the time has passed and the queue holds nothing so old. That
covers every way in which a request can end. A blob that was only `SET` has no time, and is left.
"""

import asyncio
from collections.abc import Collection, Mapping
from typing import Any
from weakref import WeakValueDictionary

from llmbus.protocol.attachments import BLOB
from llmbus.redis.connections import entry_time, server_time
from llmbus.redis.keys import Keys

SENDING_SECONDS = 10  # A client has this long between keeping a blob and adding its request.
# Most histories are never continued, so only the latest pictures that they name are kept.
HISTORY_BYTES, HISTORY_FILES = 256 << 20, 4096
_SLOW_UPLOAD_SECONDS = 3600
_DEAD_LETTER_SECONDS = 60  # A blob that a dead letter names is looked at again after this long.
_SWEPT_AT_ONCE = 4 * HISTORY_FILES
_LETTERS_AT_ONCE = 16
_DELETE = """
local until_ = redis.call('ZSCORE', KEYS[1], ARGV[1])
if until_ and tonumber(until_) < tonumber(ARGV[2]) then
  redis.call('ZREM', KEYS[1], ARGV[1])
  redis.call('DEL', KEYS[2])
end
"""


def blobs_named(message: bytes) -> set[str]:
    """Returns the blobs that a request's JSON may name, in a content part or in its history."""
    return set(BLOB.findall(message.decode("latin-1").replace("\0", "")))


class Blobs:
    """The blobs of one queue."""

    def __init__(self, redis: Any, keys: Keys) -> None:
        self._redis = redis
        self._keys = keys
        self._uploading = WeakValueDictionary[str, asyncio.Lock]()
        self.were_used = False

    async def put(self, blobs: Mapping[str, bytes], seconds: float = SENDING_SECONDS) -> None:
        """Stores those that Redis lacks. All are kept for `seconds` after the last has arrived."""
        # One may be swept while another is uploaded on a slow link. Later tries allow for that.
        for more_seconds in 0, 0, _SLOW_UPLOAD_SECONDS, _SLOW_UPLOAD_SECONDS:
            await self._keep(blobs, seconds + more_seconds)
            if not any([await self._upload(name, data) for name, data in blobs.items()]):
                return

    async def put_for_history(self, blobs: Mapping[str, bytes], seconds: float) -> None:
        """Stores those that Redis lacks, for `seconds` or until newer histories need the room."""
        blobs = {name: data for name, data in blobs.items() if not await self._was_only_set(name)}
        if not blobs:
            return
        await self.put(blobs)
        until = await server_time(self._redis) + int(1000 * seconds)
        entries = {f"{name}:{len(data)}": until for name, data in blobs.items()}
        await self._redis.zadd(self._keys.history_blobs, entries, gt=True)

    async def _was_only_set(self, name: str) -> bool:
        is_there = await self._redis.exists(self._keys.blob(name))
        return bool(is_there) and await self._redis.zscore(self._keys.blobs, name) is None

    async def _upload(self, name: str, data: bytes) -> bool:
        """Returns whether Redis lacked it. Requests that share a file wait for one upload."""
        async with self._uploading.setdefault(name, asyncio.Lock()):
            if is_missing := not await self._redis.exists(self._keys.blob(name)):
                await self._redis.set(self._keys.blob(name), data)
            return is_missing

    async def extend(self, names: Collection[str], seconds: float = SENDING_SECONDS) -> None:
        """Keeps blobs for at least so long from now, if they have a time at all."""
        await self._keep(names, seconds, only_known=True)

    async def _keep(self, names: Collection[str], seconds: float, only_known: bool = False) -> None:
        if names:
            self.were_used = True
            times = dict.fromkeys(names, await server_time(self._redis) + int(1000 * seconds))
            await self._redis.zadd(self._keys.blobs, times, gt=True, xx=only_known)

    async def size(self, name: str) -> int:
        """Returns the bytes of a blob without reading it, or 0 if it has gone."""
        self.were_used = True
        return int(await self._redis.strlen(self._keys.blob(name)))

    async def get(self, name: str) -> bytes | None:
        data: bytes | None = await self._redis.get(self._keys.blob(name))
        return data

    async def sweep(self) -> None:
        """Deletes the blobs that nothing can name any more. Any number of workers may do so."""
        if not await self._redis.zcard(self._keys.blobs):
            return
        before = await server_time(self._redis)
        for entry, _ in await self._redis.xrange(self._keys.requests, count=1):
            before = min(before, entry_time(entry))
        found = await self._redis.zrangebyscore(
            self._keys.blobs, "-inf", f"({before}", 0, _SWEPT_AT_ONCE
        )
        due = {name.decode() for name in found}
        in_histories = due and due & await self._named_by_histories()
        due = due - in_histories
        # A request goes from the queue to the dead letters, so they are read in that order.
        in_letters = due and due & await self._named_by_dead_letters()
        for name in due - in_letters:
            keys = self._keys.blobs, self._keys.blob(name)
            await self._redis.eval(_DELETE, len(keys), *keys, name, before)
        # These come last, since a Redis that is full refuses them.
        await self.extend(in_letters, _DEAD_LETTER_SECONDS)
        await self.extend(in_histories)

    async def _named_by_histories(self) -> set[str]:
        """Returns the latest that fit the limits, and forgets the rest."""
        key, now = self._keys.history_blobs, await server_time(self._redis)
        names, room = set[str](), HISTORY_BYTES
        for entry, until in reversed(await self._redis.zrange(key, 0, -1, withscores=True)):
            name, _, size = entry.decode().partition(":")
            if (room := room - int(size)) < 0 or until < now or len(names) == HISTORY_FILES:
                await self._redis.zremrangebyscore(key, "-inf", until)
                break
            names.add(name)
        return names

    async def _named_by_dead_letters(self) -> set[str]:
        names, start = set[str](), "-"
        while page := await self._redis.xrange(self._keys.dead, start, "+", _LETTERS_AT_ONCE):
            for _, fields in page:
                names |= blobs_named(fields.get(b"json", b""))
            start = f"({page[-1][0].decode()}"
        return names
