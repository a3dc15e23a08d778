"""The pub/sub transport: requests come on a channel pattern, and replies go to another channel.

This is the protocol of the original program, predict_redis.py. Nothing is stored, so a request is
lost with its worker. But if the worker also has a queue, it forwards each request with an id to
that queue, where any worker can take it and it survives a crash.
"""

import asyncio
import heapq
import secrets
from dataclasses import replace
from itertools import count
from typing import Any

import msgspec

from llmbus.protocol import Chunk, ParsedRequest, RequestError, read_request
from llmbus.redis.keys import PREFIX
from llmbus.settings import RedisSettings
from llmbus.transport.delivery import (
    Delivery,
    ErrorFallback,
    RequestSlots,
    Serve,
    is_quick,
    overloaded,
)
from llmbus.transport.outbox import Outbox, Publication
from llmbus.transport.plain import PlainMessages, encode_plain
from llmbus.transport.queue import QueueTransport
from llmbus.transport.subscriber import Subscriber


class _ChannelDelivery(Delivery):
    """A request that came by pub/sub and is served by this worker, outside the queue."""

    def __init__(self, incoming: ParsedRequest, arrival: int, channel: str, outbox: Outbox) -> None:
        super().__init__(incoming, serial=str(arrival))
        self.salt = secrets.token_hex(8)
        self._channel = channel
        self._outbox = outbox
        # Without an id, the order of replies is all that a client has to go by.
        self._place = outbox.reserve(channel) if incoming.request.id is None else None
        self.timer: asyncio.TimerHandle | None = None

    def send(self, chunk: Chunk) -> None:
        self._outbox.publish(Publication(self._channel, msgspec.json.encode(chunk)))

    def _send_final(self, data: bytes, fallback: ErrorFallback) -> None:
        if self._place:
            self._outbox.fill(self._place, data, fallback)
        else:
            self._outbox.publish(Publication(self._channel, data, fallback))


class PubSubTransport:
    """Serves the channel. Requests for which no slot is free wait in this worker's memory."""

    def __init__(
        self,
        redis: Any,
        settings: RedisSettings,
        serve: Serve,
        queue: QueueTransport | None,
        plain: PlainMessages | None = None,
    ) -> None:
        self._plain = plain
        self._settings = settings
        self._queue = queue
        self.outbox = Outbox(redis, max(settings.max_waiting_bytes, 16 << 20))
        election = queue.election if queue else None
        self.subscriber = Subscriber(redis, settings.redis_in, self._receive, election)
        self._slots = RequestSlots(serve, settings, self._start_waiting)
        self._arrivals = count()
        self._waiting: dict[int, _ChannelDelivery] = {}  # the keys are numbers of arrival
        self._named: dict[str | None, set[int]] = {}  # the waiting arrivals of each request id
        self._waiting_bytes = 0
        # This is a heap of (minus the priority, arrival). It may still list requests that have
        # left.
        self._order: list[tuple[int, int]] = []

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def finished(self) -> None:
        """Waits until every request has been answered."""
        await self._slots.emptied()

    def give_up(self, failure: RequestError) -> None:
        """Ends every running and waiting request with `failure`."""
        for delivery in self._slots.tasks:
            delivery.interrupt(failure)
        for arrival, delivery in list(self._waiting.items()):
            delivery.interrupt(failure)
            self._start(arrival)

    async def _receive(self, source: bytes, data: bytes) -> None:
        out = self._settings.redis_out
        if source == out.encode() or source.startswith((f"{out}:".encode(), PREFIX.encode())):
            return  # the pattern also matches replies, which are valid requests
        await self.outbox.wait_for_room()
        read = self._plain.read if self._plain else read_request
        incoming, channel = self._address(read(data))
        request = incoming.request
        if request.id is not None and not incoming.error:
            if self._queue and self._queue.forward(data, channel):
                return
            if request.op == "cancel":  # it has no reply of its own, even when it is dropped
                self._cancel(str(request.id))
                return
            if self._queue:
                incoming = replace(incoming, error=overloaded())
        self._admit(incoming, channel)

    def _address(self, incoming: ParsedRequest) -> tuple[ParsedRequest, str]:
        """Returns the request and its reply channel. A misaddressed request gets an error."""
        request, out = incoming.request, self._settings.redis_out
        channel, problem = request.reply_to or out, None
        if request.id is None and (request.stream or request.op == "cancel"):
            problem = f"{request.op or 'stream'} needs an id"
        if request.reply_to is not None and not request.reply_to.startswith(f"{out}:"):
            channel, problem = out, f'reply_to must begin with "{out}:"'
        if problem and not incoming.error:
            incoming = replace(incoming, error=RequestError("bad_request", problem))
        return incoming, channel

    def _admit(self, incoming: ParsedRequest, channel: str) -> None:
        """Starts a request, or makes it wait, or refuses it if too many are waiting."""
        arrival = next(self._arrivals)
        delivery = _ChannelDelivery(incoming, arrival, channel, self.outbox)
        if self._plain:
            delivery.encode = encode_plain
        if not (is_quick(incoming) or self._slots.admits(incoming.request.priority)):
            size = self._waiting_bytes + incoming.size
            if (
                self.waiting < self._settings.max_waiting
                and size <= self._settings.max_waiting_bytes
            ):
                self._hold(arrival, delivery)
                return
            delivery.interrupt(overloaded())
        self._slots.start(delivery)

    def _hold(self, arrival: int, delivery: _ChannelDelivery) -> None:
        request = delivery.incoming.request
        if len(self._order) > 2 * self.waiting:
            self._order = sorted(place for place in self._order if place[1] in self._waiting)
        heapq.heappush(self._order, (-request.priority, arrival))
        self._waiting[arrival] = delivery
        self._waiting_bytes += delivery.incoming.size
        self._named.setdefault(delivery.name, set()).add(arrival)
        if request.timeout:  # when it times out it is started, only to be answered with that error
            loop = asyncio.get_running_loop()
            delivery.timer = loop.call_later(request.timeout + 0.002, self._start, arrival)

    def _start_waiting(self) -> None:
        while self._order and self._slots.admits(-self._order[0][0]):
            self._start(heapq.heappop(self._order)[1])

    def _start(self, arrival: int) -> None:
        if arrival in self._waiting:
            delivery = self._waiting.pop(arrival)
            self._waiting_bytes -= delivery.incoming.size
            self._named[delivery.name].remove(arrival)
            if not self._named[delivery.name]:
                del self._named[delivery.name]
            if delivery.timer:
                delivery.timer.cancel()
            self._slots.start(delivery)

    def _cancel(self, request_id: str) -> None:
        for arrival in list(self._named.get(request_id, ())):
            self._start(arrival)
        for delivery in self._slots.tasks:
            if delivery.name == request_id:
                delivery.interrupt()
