"""The original's transport: requests on one channel pattern, replies on another channel."""

import asyncio
import heapq
from dataclasses import replace
from itertools import count
from typing import Any

import msgspec

from llmbus.protocol import Chunk, Incoming, Reply, RequestError, read_request
from llmbus.settings import Settings
from llmbus.transport.delivery import Delivery, Room, Serve, overloaded
from llmbus.transport.outbox import Outbox
from llmbus.transport.queue import QueueTransport
from llmbus.transport.subscriber import Subscriber


class _ChannelDelivery(Delivery):
    def __init__(self, incoming: Incoming, arrival: int, channel: str, outbox: Outbox) -> None:
        super().__init__(incoming, serial=str(arrival))
        self._channel = channel
        self._outbox = outbox
        # Without an id, the order of replies is all that a client has to go by.
        self._place = outbox.reserve(channel) if incoming.request.id is None else None
        self.timer: asyncio.TimerHandle | None = None

    def send(self, chunk: Chunk) -> None:
        self._outbox.publish(self._channel, msgspec.json.encode(chunk))

    def finish(self, reply: Reply) -> None:
        if self._place:
            self._outbox.fill(self._place, msgspec.json.encode(reply))
        else:
            self._outbox.publish(self._channel, msgspec.json.encode(reply))


class PubSubTransport:
    def __init__(
        self, redis: Any, settings: Settings, serve: Serve, queue: QueueTransport | None
    ) -> None:
        self._settings = settings
        self._queue = queue
        self.outbox = Outbox(redis, max(settings.max_waiting_bytes, 16 << 20))
        lock = queue.channel_lock if queue else None
        self.subscriber = Subscriber(redis, settings.redis_in, self._receive, lock)
        self._room = Room(serve, settings, self._start_waiting)
        self._arrivals = count()
        self._waiting: dict[int, _ChannelDelivery] = {}  # by arrival
        self._waiting_bytes = 0
        self._order: list[tuple[int, int]] = []  # a heap; it may hold some that left early

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def finished(self) -> None:
        """Waits until every request has been answered."""
        while self._room.tasks:
            await asyncio.wait(self._room.tasks.values())

    def give_up(self, failure: RequestError) -> None:
        for delivery in self._room.tasks:
            delivery.interrupt(failure)
        for arrival, delivery in list(self._waiting.items()):
            delivery.interrupt(failure)
            self._start(arrival)

    async def _receive(self, source: bytes, data: bytes) -> None:
        out = self._settings.redis_out
        if source == out.encode() or source.startswith(f"{out}:".encode()):
            return  # the pattern also matches replies, which are valid requests
        await self.outbox.has_room()
        incoming, channel = self._address(read_request(data))
        request = incoming.request
        if request.id is not None and not incoming.error:
            if self._queue and self._queue.unsent_bytes <= self._settings.max_waiting_bytes:
                self._queue.forward(data, channel)
                return
            if self._queue:
                incoming = replace(incoming, error=overloaded())
            elif request.op == "cancel":
                self._cancel(str(request.id))
                return
        self._admit(incoming, channel)

    def _address(self, incoming: Incoming) -> tuple[Incoming, str]:
        request, out = incoming.request, self._settings.redis_out
        channel, problem = request.reply_to or out, None
        if request.id is None and (request.stream or request.op == "cancel"):
            problem = f"{request.op or 'stream'} needs an id"
        if request.reply_to is not None and not request.reply_to.startswith(f"{out}:"):
            channel, problem = out, f'reply_to must begin with "{out}:"'
        if problem and not incoming.error:
            incoming = replace(incoming, error=RequestError("bad_request", problem))
        return incoming, channel

    def _admit(self, incoming: Incoming, channel: str) -> None:
        arrival, size = next(self._arrivals), incoming.size
        delivery = _ChannelDelivery(incoming, arrival, channel, self.outbox)
        if delivery.needs_model and not self._fits(incoming.request.priority):
            full = len(self._waiting) >= self._settings.max_waiting
            if not full and self._waiting_bytes + size <= self._settings.max_waiting_bytes:
                self._waiting[arrival] = delivery
                self._waiting_bytes += size
                heapq.heappush(self._order, (-incoming.request.priority, arrival))
                if timeout := incoming.request.timeout:  # then it starts, only to end at once
                    loop = asyncio.get_running_loop()
                    delivery.timer = loop.call_later(timeout, self._start, arrival)
                return
            delivery.interrupt(overloaded())
        self._room.start(delivery)

    def _fits(self, priority: int) -> bool:
        bar = self._room.bar()
        return bar is None or priority > bar

    def _start_waiting(self) -> None:
        while self._order and self._fits(-self._order[0][0]):
            self._start(heapq.heappop(self._order)[1])

    def _start(self, arrival: int) -> None:
        if arrival in self._waiting:
            delivery = self._waiting.pop(arrival)
            self._waiting_bytes -= delivery.incoming.size
            if delivery.timer:
                delivery.timer.cancel()
            self._room.start(delivery)

    def _cancel(self, request_id: str) -> None:
        for arrival, waiting in list(self._waiting.items()):
            if waiting.is_named(request_id):
                self._start(arrival)
        for delivery in self._room.tasks:
            if delivery.is_named(request_id):
                delivery.interrupt()
