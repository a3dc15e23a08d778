"""The subscription to `--redis_in`, which notices a dead link and changes workers without a gap.

Of the workers that share a queue, only one serves the channel. The queue elects it (`elect` in
exchange.lua). It then subscribes to the pattern, and publishes a marker that all workers hear.
Redis shows every subscriber the same order of messages, so the old holder serves what came before
the marker, and the new one what comes after. If the queue knows that there is no old holder, the
new one serves all that it hears. A worker with no queue just subscribes.
"""

import asyncio
import contextlib
import re
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from redis.exceptions import ResponseError

from llmbus.redis.connections import REDIS_ERRORS, Backoff, next_message

_QUIET_SECONDS = 2.0  # after this long without a message, a PING asks for a sign of life
# After this many quiet spells in a row, the link is dead. They are counted and not timed, since a
# stall of this process proves nothing about the link.
_QUIET_SPELLS = 3
# A worker that is stopping waits this long for another one to take the channel over.
_HANDOVER_SECONDS = 2.0

# Redis drops a subscriber that falls 32 MB behind, and large messages come faster than they can
# be parsed. So a run of them is only collected, until it pauses or reaches a limit.
_LARGE_BYTES = 128 << 10
_BURST_BYTES = 128 << 20
_BURST_PAUSE_SECONDS = 0.1


@dataclass
class ElectionState:
    """A worker's state in the channel's election, shared by its subscriber and its queue.

    The queue's heartbeat carries it to Redis, and `on_change` asks for such a heartbeat.
    """

    own_channel: str  # tells the worker that it is elected, and shows others that it is alive
    marker_channel: str
    on_change: Callable[[], None]
    candidate: bool = False  # the worker is connected, and is not stopping
    serving: bool = False  # it answers the messages that it hears
    standing_by: bool = False  # the queue has said that another worker is elected


class Subscriber:
    """Calls `receive(channel, data)` for each message that is this worker's to answer."""

    def __init__(
        self,
        redis: Any,
        pattern: str,
        receive: Callable[[bytes, bytes], Awaitable[None]],
        election: ElectionState | None,
    ) -> None:
        self._redis = redis
        self._pattern = pattern
        self._receive = receive
        self._election = election
        self._pubsub: Any = None
        self._connected = False
        self._serving = False
        self._by_name = False  # SUBSCRIBE stands in for PSUBSCRIBE
        # This is the marker that this worker waits to hear, from its election until it serves. It
        # is empty if the channel was vacant, since no handover is needed then.
        self._marker: bytes | None = None
        self._stopping = False
        self._ended = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        """Whether a message published now reaches a worker, as far as this one can tell."""
        return self._serving or bool(
            self._election and self._connected and self._election.standing_by
        )

    async def run(self) -> None:
        backoff = Backoff(self._redis, "to subscribe")
        while not self._stopping:
            self._pubsub = self._redis.pubsub()
            try:
                await self._listen(backoff)
            except REDIS_ERRORS as error:
                self._marker = None
                self._update(connected=False, serving=False)
                if self._can_subscribe_by_name(error):
                    self._by_name = True
                else:
                    await backoff.wait(error)
            finally:
                await self._pubsub.aclose()
        self._ended.set()

    async def stop(self) -> None:
        """Returns once every message that is this worker's to answer has been received."""
        self._stopping = True
        self._update(connected=self._connected, serving=self._serving)
        if not self._serving and self._marker is None:
            return
        with contextlib.suppress(*REDIS_ERRORS):
            if self._election:
                [(_, workers)] = await self._redis.pubsub_numsub(self._election.marker_channel)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_HANDOVER_SECONDS if workers > 1 else 0):
                        await self._ended.wait()
            if not self._ended.is_set():
                await self._unsubscribe()
                await self._ended.wait()

    def _can_subscribe_by_name(self, error: BaseException) -> bool:
        """Returns whether Redis lacks PSUBSCRIBE, as some services do, and SUBSCRIBE would serve.

        PSUBSCRIBE is always tried first, since an ACL may allow nothing else.
        """
        is_lacking = isinstance(error, ResponseError) and "psubscribe" in str(error).lower()
        return is_lacking and not self._by_name and not re.search(r"[*?[\\]", self._pattern)

    async def _subscribe(self) -> None:
        await (self._pubsub.subscribe if self._by_name else self._pubsub.psubscribe)(self._pattern)

    async def _unsubscribe(self) -> None:
        leave = self._pubsub.unsubscribe if self._by_name else self._pubsub.punsubscribe
        await leave(self._pattern)

    def _as_if_by_pattern(self, message: Any) -> Any:
        """Gives a message of SUBSCRIBE the type that it would have under PSUBSCRIBE."""
        if self._by_name and message and message["channel"] == self._pattern.encode():
            message["type"] = f"p{message['type']}"
        return message

    def _update(self, *, connected: bool, serving: bool) -> None:
        self._connected, self._serving = connected, serving
        if election := self._election:
            election.candidate, election.serving = connected and not self._stopping, serving
            election.standing_by &= connected
            election.on_change()

    async def _listen(self, backoff: Backoff) -> None:
        if self._election:
            await self._pubsub.subscribe(self._election.marker_channel, self._election.own_channel)
        else:
            await self._subscribe()
        while True:
            heard = await next_message(self._pubsub, _QUIET_SECONDS, _QUIET_SPELLS)
            if message := await self._receive_requests(self._as_if_by_pattern(heard)):
                backoff.recovered()
                if message["type"] == "punsubscribe" and self._stopping:
                    return
                if self._election:
                    await self._handle_election(self._election, message)
                elif message["type"] == "psubscribe":
                    self._update(connected=True, serving=True)

    async def _receive_requests(self, message: Any) -> Any:
        """Receives `message` and the rest of its burst. Returns a message that is no request."""
        burst: deque[Any] = deque()
        size = 0
        try:
            while message and message["type"] == "pmessage":
                burst.append(message)
                size += len(message["data"])
                if len(message["data"]) < _LARGE_BYTES or size > _BURST_BYTES:
                    return None
                heard = await self._pubsub.get_message(timeout=_BURST_PAUSE_SECONDS)
                message = self._as_if_by_pattern(heard)
            return message
        finally:  # also when the link has broken
            while burst and self._serving:
                request = burst.popleft()
                await self._receive(request["channel"], request["data"])
                await asyncio.sleep(0)  # a flood is read from a buffer, and must not starve replies

    async def _handle_election(self, election: ElectionState, message: dict[str, Any]) -> None:
        """Moves the handover on by one message from Redis."""
        kind, is_own = message["type"], message["channel"] == election.own_channel.encode()
        if kind == "subscribe" and is_own:  # it can now hear that it is elected
            self._update(connected=True, serving=False)
        elif kind == "message" and is_own:  # it is elected
            if self._marker is None and not (self._serving or self._stopping):
                is_vacant = message["data"] == b"vacant"
                self._marker = b"" if is_vacant else secrets.token_hex(8).encode()
                await self._subscribe()
        elif kind == "psubscribe" and self._marker:  # it hears requests, and can take over
            await self._redis.publish(election.marker_channel, self._marker)
        elif (kind, self._marker) in (("psubscribe", b""), ("message", message["data"])):
            self._marker = None  # the channel was vacant, or its own marker has come back
            self._update(connected=True, serving=True)
        elif kind == "message" and self._serving:  # another worker's marker ends its turn
            self._update(connected=True, serving=False)
            await self._unsubscribe()
