"""A pattern subscription that notices a dead link and comes back after an outage."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from redis.exceptions import TimeoutError as RedisTimeoutError

from llmbus.connections import REDIS_ERRORS, SOCKET_TIMEOUT, Patience
from llmbus.transport.channel_lock import ChannelLock

_QUIET_SECONDS = 2.0  # then a PING asks whether anyone is still there


class Subscriber:
    def __init__(
        self,
        redis: Any,
        pattern: str,
        receive: Callable[[bytes, bytes], Awaitable[None]],
        lock: ChannelLock | None,
    ) -> None:
        self._redis = redis
        self._pattern = pattern
        self._receive = receive
        self._lock = lock
        self._pubsub: Any = None
        self._stopping = False
        self.listening = False

    async def run(self) -> None:
        """Returns after `stop`, once every message that Redis had sent has been received."""
        patience = Patience("to subscribe")
        while not self._stopping:
            term = await self._lock.acquired() if self._lock else None
            self._pubsub = self._redis.pubsub()
            try:
                await self._listen(term, patience)
            except REDIS_ERRORS as error:
                self.listening = False
                await patience.wait(error)
            finally:
                self.listening = False
                await self._pubsub.aclose()

    async def stop(self) -> bool:
        """Whether `run` will now return by itself."""
        self._stopping = True
        if not self.listening:
            return False
        try:
            await self._pubsub.punsubscribe()
        except REDIS_ERRORS:
            return False
        return True

    async def _listen(self, term: str | None, patience: Patience) -> None:
        await self._pubsub.psubscribe(self._pattern)
        pinged: float | None = None
        while True:
            message = await self._pubsub.get_message(timeout=_QUIET_SECONDS)
            if self._lock and await self._lock.term() != term:
                return  # what is still unread here has gone to the new holder too
            if message is None:
                if pinged is None:
                    pinged = time.monotonic()
                    await self._pubsub.ping()
                elif time.monotonic() - pinged > SOCKET_TIMEOUT:
                    raise RedisTimeoutError("no answer to a PING")
                continue
            pinged = None
            if message["type"] == "pmessage":
                await self._receive(message["channel"], message["data"])
                await asyncio.sleep(0)  # a flood is read from a buffer, and must not starve replies
            elif message["type"] == "psubscribe":
                self.listening = True
                patience.recovered()
            elif message["type"] == "punsubscribe":
                return
