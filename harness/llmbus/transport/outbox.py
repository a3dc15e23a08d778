"""Publishes the replies of the pub/sub transport (pubsub.py).

It sends them in batches, keeps them in order where order is promised, and holds them during an
outage.
"""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from redis.exceptions import NoPermissionError

from llmbus.redis.connections import REDIS_ERRORS, RESUBSCRIBE_SECONDS, Backoff, refuses_size
from llmbus.transport.delivery import ErrorFallback, first_batch, refused_for_size

log = logging.getLogger(__name__)

_OVERHEAD = 200  # the bytes of memory that a message takes besides its data
# A message of this size is sent alone, so that it is clear which one Redis has refused.
_LARGE_BYTES = 512 << 10


@dataclass(slots=True)
class Publication:
    """A message to publish."""

    channel: str
    data: bytes | None = None  # None while it only reserves a place in its channel's order
    fallback: ErrorFallback | None = None


class Outbox:
    """The messages that are not published yet. `run` is the task that publishes them."""

    def __init__(self, redis: Any, most_bytes: int) -> None:
        self._redis = redis
        self._most_bytes = most_bytes
        self._bytes = 0
        self._ready: deque[Publication] = deque()
        self._reserved: dict[str, deque[Publication]] = {}
        self._wake = asyncio.Event()
        self._sent = asyncio.Event()

    def publish(self, message: Publication) -> None:
        self._bytes += _size(message)
        self._ready.append(message)
        self._wake.set()

    def reserve(self, channel: str) -> Publication:
        """Reserves the next place in a channel's order, for a reply that `fill` supplies later."""
        place = Publication(channel)
        self._reserved.setdefault(channel, deque()).append(place)
        return place

    def fill(self, place: Publication, data: bytes, fallback: ErrorFallback) -> None:
        """Publishes `data` once every earlier place is filled."""
        place.data, place.fallback = data, fallback
        self._bytes += _size(place)
        line = self._reserved[place.channel]
        while line and line[0].data is not None:
            self._ready.append(line.popleft())
            self._wake.set()
        if not line:
            del self._reserved[place.channel]

    async def wait_for_room(self) -> None:
        """Waits until the unsent messages fit in the outbox's limit of bytes."""
        while self._bytes > self._most_bytes:
            await self._next_batch()

    async def emptied(self) -> None:
        while self._bytes:
            await self._next_batch()

    async def run(self) -> None:
        backoff = Backoff(self._redis, "to publish replies")
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._ready:
                batch = self._first_batch()
                try:
                    # Once Redis is back, clients need time to subscribe again, or they miss these.
                    if backoff.in_outage:
                        await self._redis.ping()
                        await asyncio.sleep(RESUBSCRIBE_SECONDS)
                    await self._publish(batch)
                except REDIS_ERRORS as error:
                    if await refuses_size(self._redis, _size(batch[0]) - _OVERHEAD):
                        self._replace_first()
                    else:
                        await backoff.wait(error)
                    continue
                backoff.recovered()
                for _ in batch:
                    self._bytes -= _size(self._ready.popleft())
                self._sent.set()

    def _first_batch(self) -> list[Publication]:
        small = takewhile(lambda message: _size(message) < _LARGE_BYTES, self._ready)
        return first_batch(small, _size) or [self._ready[0]]

    def _replace_first(self) -> None:
        """Replaces the first message, which Redis refuses for its size, with its error."""
        refused = self._ready.popleft()
        self._bytes -= _size(refused)
        error = refused_for_size(len(refused.data or b""))
        log.error("a reply was not published: %s", error)
        if refused.fallback:
            self._ready.appendleft(Publication(refused.channel, refused.fallback(error)))
            self._bytes += _size(self._ready[0])
        self._sent.set()

    async def _publish(self, batch: list[Publication]) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for message in batch:
            pipeline.publish(message.channel, message.data)
        for result in await pipeline.execute(raise_on_error=False):
            # One client's forbidden `reply_to` must not stop the replies to others.
            if isinstance(result, NoPermissionError):
                log.error("a reply was not published: %s", result)
            elif isinstance(result, Exception):
                raise result

    async def _next_batch(self) -> None:
        self._sent.clear()
        await self._sent.wait()


def _size(message: Publication) -> int:
    return len(message.data or b"") + _OVERHEAD
