"""A pattern subscription that notices a dead link, and that workers pass on without a gap.

Of the workers that share a queue, one serves the channel. The queue elects it; it then subscribes
to the pattern and publishes a marker that all of them hear. Redis shows every subscriber the same
order, so the old holder serves what came before the marker, and the new one what comes after.
If the queue knows that there is no old holder, the new one serves all that it hears.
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

_QUIET_SECONDS = 2.0  # then a PING asks whether anyone is still there
_QUIET_SPELLS = 3  # in a row, and the link is dead. Counted, since a stall is no proof of that
_HANDOVER_SECONDS = 2.0

# Redis drops a subscriber that falls 32 MB behind, and large messages come faster than they can
# be parsed. So a run of them is only collected, until it pauses or reaches a limit.
_LARGE_BYTES = 128 << 10
_BURST_BYTES = 128 << 20
_BURST_PAUSE_SECONDS = 0.1


@dataclass
class Seat:
    """A worker's part in the election. The queue's heartbeat carries it."""

    own_channel: str  # tells it that it is elected, and others that it is alive
    marker_channel: str
    on_change: Callable[[], None]
    candidate: bool = False
    serving: bool = False
    standing_by: bool = False  # the queue has said that another worker is elected


class Subscriber:
    def __init__(
        self,
        redis: Any,
        pattern: str,
        receive: Callable[[bytes, bytes], Awaitable[None]],
        seat: Seat | None,
    ) -> None:
        self._redis = redis
        self._pattern = pattern
        self._receive = receive
        self._seat = seat
        self._pubsub: Any = None
        self._linked = False
        self._serving = False
        self._by_name = False  # SUBSCRIBE stands in for PSUBSCRIBE
        # This worker's, from its election until it serves. For a vacant channel it is empty.
        self._marker: bytes | None = None
        self._stopping = False
        self._ended = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        """Whether a message published now reaches a worker, as far as this one can tell."""
        return self._serving or bool(self._seat and self._linked and self._seat.standing_by)

    async def run(self) -> None:
        backoff = Backoff(self._redis, "to subscribe")
        while not self._stopping:
            self._pubsub = self._redis.pubsub()
            try:
                await self._listen(backoff)
            except REDIS_ERRORS as error:
                self._marker = None
                self._update(linked=False, serving=False)
                if self._can_do_without(error):
                    self._by_name = True
                else:
                    await backoff.wait(error)
            finally:
                await self._pubsub.aclose()
        self._ended.set()

    async def stop(self) -> None:
        """Returns once every message that is this worker's to answer has been received."""
        self._stopping = True
        self._update(linked=self._linked, serving=self._serving)
        if not self._serving and self._marker is None:
            return
        with contextlib.suppress(*REDIS_ERRORS):
            if self._seat:
                [(_, workers)] = await self._redis.pubsub_numsub(self._seat.marker_channel)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_HANDOVER_SECONDS if workers > 1 else 0):
                        await self._ended.wait()
            if not self._ended.is_set():
                await self._unsubscribe()
                await self._ended.wait()

    def _can_do_without(self, error: BaseException) -> bool:
        """Some services lack PSUBSCRIBE. It is tried first, since an ACL may allow nothing else."""
        is_lacking = isinstance(error, ResponseError) and "psubscribe" in str(error).lower()
        return is_lacking and not self._by_name and not re.search(r"[*?[\\]", self._pattern)

    async def _subscribe(self) -> None:
        await (self._pubsub.subscribe if self._by_name else self._pubsub.psubscribe)(self._pattern)

    async def _unsubscribe(self) -> None:
        leave = self._pubsub.unsubscribe if self._by_name else self._pubsub.punsubscribe
        await leave(self._pattern)

    def _as_if_by_pattern(self, message: Any) -> Any:
        if self._by_name and message and message["channel"] == self._pattern.encode():
            message["type"] = f"p{message['type']}"
        return message

    def _update(self, *, linked: bool, serving: bool) -> None:
        self._linked, self._serving = linked, serving
        if seat := self._seat:
            seat.candidate, seat.serving = linked and not self._stopping, serving
            seat.standing_by &= linked
            seat.on_change()

    async def _listen(self, backoff: Backoff) -> None:
        if self._seat:
            await self._pubsub.subscribe(self._seat.marker_channel, self._seat.own_channel)
        else:
            await self._subscribe()
        while True:
            heard = await next_message(self._pubsub, _QUIET_SECONDS, _QUIET_SPELLS)
            if message := await self._receive_requests(self._as_if_by_pattern(heard)):
                backoff.recovered()
                if message["type"] == "punsubscribe" and self._stopping:
                    return
                if self._seat:
                    await self._take_part(self._seat, message)
                elif message["type"] == "psubscribe":
                    self._update(linked=True, serving=True)

    async def _receive_requests(self, message: Any) -> Any:
        """Receives `message` and the rest of its burst. Returns any that is no request."""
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

    async def _take_part(self, seat: Seat, message: dict[str, Any]) -> None:
        kind, is_own = message["type"], message["channel"] == seat.own_channel.encode()
        if kind == "subscribe" and is_own:
            self._update(linked=True, serving=False)
        elif kind == "message" and is_own:
            if self._marker is None and not (self._serving or self._stopping):
                is_vacant = message["data"] == b"vacant"
                self._marker = b"" if is_vacant else secrets.token_hex(8).encode()
                await self._subscribe()
        elif kind == "psubscribe" and self._marker:
            await self._redis.publish(seat.marker_channel, self._marker)
        elif (kind, self._marker) in (("psubscribe", b""), ("message", message["data"])):
            self._marker = None
            self._update(linked=True, serving=True)
        elif kind == "message" and self._serving:
            self._update(linked=True, serving=False)
            await self._unsubscribe()
