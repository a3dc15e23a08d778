"""Publishes replies in batches, in order where order is promised, and keeps them in an outage."""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass
from typing import Any

from redis.exceptions import NoPermissionError

from llmbus.connections import REDIS_ERRORS, RESUBSCRIBE_SECONDS, Patience
from llmbus.transport.delivery import first_batch

log = logging.getLogger(__name__)

_OVERHEAD = 200  # bytes of memory for a message, besides its own


@dataclass
class Place:
    """A reply's place in its channel's order of arrival."""

    channel: str
    data: bytes | None = None


class Outbox:
    def __init__(self, redis: Any, most_bytes: int) -> None:
        self._redis = redis
        self._most_bytes = most_bytes
        self._bytes = 0
        self._ready: deque[tuple[str, bytes]] = deque()
        self._lines: dict[str, deque[Place]] = {}
        self._wake = asyncio.Event()
        self._sent = asyncio.Event()

    def publish(self, channel: str, data: bytes) -> None:
        self._bytes += len(data) + _OVERHEAD
        self._ready.append((channel, data))
        self._wake.set()

    def reserve(self, channel: str) -> Place:
        place = Place(channel)
        self._lines.setdefault(channel, deque()).append(place)
        return place

    def fill(self, place: Place, data: bytes) -> None:
        """Publishes `data` once every earlier place is filled."""
        place.data = data
        self._bytes += len(data) + _OVERHEAD
        line = self._lines[place.channel]
        while line and (first := line[0].data) is not None:
            self._ready.append((line.popleft().channel, first))
            self._wake.set()
        if not line:
            del self._lines[place.channel]

    async def has_room(self) -> None:
        while self._bytes > self._most_bytes:
            await self._next_batch()

    async def emptied(self) -> None:
        while self._bytes:
            await self._next_batch()

    async def run(self) -> None:
        patience = Patience(self._redis, "to publish replies")
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._ready:
                batch = first_batch(self._ready, lambda message: len(message[1]))
                try:
                    if patience.in_outage:
                        await self._redis.ping()
                        await asyncio.sleep(RESUBSCRIBE_SECONDS)
                    await self._publish(batch)
                except REDIS_ERRORS as error:
                    await patience.wait(error)
                    continue
                patience.recovered()
                for _ in batch:
                    self._bytes -= len(self._ready.popleft()[1]) + _OVERHEAD
                self._sent.set()

    async def _publish(self, batch: list[tuple[str, bytes]]) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for channel, data in batch:
            pipeline.publish(channel, data)
        for result in await pipeline.execute(raise_on_error=False):
            # One client's forbidden `reply_to` must not stop the replies to others.
            if isinstance(result, NoPermissionError):
                log.error("a reply was not published: %s", result)
            elif isinstance(result, Exception):
                raise result

    async def _next_batch(self) -> None:
        self._sent.clear()
        await self._sent.wait()
