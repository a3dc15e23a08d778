"""The durable queue: takes what there is room for, and stores progress as it is made.

One task makes every call to `exchange.lua`, so calls never overlap and each carries all that has
come up since the last. Two more tasks only listen: for new entries, and for other workers' signals.
"""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import msgspec

from llmbus.connections import BLOCK_MS, REDIS_ERRORS, Patience
from llmbus.keys import GROUP, Keys
from llmbus.protocol import StartupError
from llmbus.settings import Settings
from llmbus.transport.channel_lock import ChannelLock
from llmbus.transport.delivery import Room, Serve
from llmbus.transport.entries import QueueDelivery, describe
from llmbus.transport.exchange import Addition, Answer, Arrival, Beat, Call, Exchange, Limits

log = logging.getLogger(__name__)

_READ_COUNT = 64
_ADDITIONS = 64  # in one call
_BEATS_PER_LEASE = 4
_MEMORY_SECONDS = 600


class QueueTransport:
    def __init__(
        self,
        redis: Any,
        keys: Keys,
        settings: Settings,
        serve: Serve,
        describe_worker: Callable[[], dict[str, Any]],
    ) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
        self.channel_lock = ChannelLock()
        self.connected = False
        self.waiting = 0  # in the whole queue
        self.unsent_bytes = 0
        self._redis = redis
        self._keys = keys
        self._settings = settings
        self._describe_worker = describe_worker
        self._exchange = Exchange(redis, keys)
        self._limits = Limits(
            lease=int(settings.lease * 1000),
            reply_ttl=settings.reply_ttl,
            memory=min(_MEMORY_SECONDS, settings.reply_ttl),
            deliveries=settings.max_deliveries,
            waiting=settings.max_waiting,
            waiting_bytes=settings.max_waiting_bytes,
            batch_bytes=32 << 20,
        )
        self._room = Room(serve, settings, self._on_vacancy)
        self._tokens = (f"{self.name}/{number}" for number in count())
        self._held: dict[str, QueueDelivery] = {}  # by holder name
        self._eventful: set[QueueDelivery] = set()
        self._arrivals: list[Arrival] = []
        self._additions: list[tuple[Addition, bytes]] = []
        self._wake = asyncio.Event()
        self._filed = asyncio.Event()
        self._next_beat = 0.0
        self._reclaim_after = 0.0
        self._taking = True
        self._leaving = False

    def forward(self, data: bytes, channel: str | None, origin: str | None = None) -> None:
        """Adds a request to the queue, to be answered on `channel`."""
        self._additions.append((Addition(next(self._tokens), channel, origin), data))
        self.unsent_bytes += len(data)
        self._wake.set()

    def hand_back(self) -> None:
        """Takes no more, and returns what it holds for other workers to continue."""
        self._taking = False
        for delivery in self._held.values():
            self._room.evict(delivery)
            delivery.outcome = delivery.outcome or "returned"
        self._beat_now()

    def leave(self) -> None:
        """Lets go of the channel, and makes `run` return once everything is stored."""
        self._leaving = True
        self._beat_now()

    async def run(self) -> None:
        patience = Patience("to reach the queue")
        while True:
            self._wake.clear()
            try:
                pause = await self._call()
            except REDIS_ERRORS as error:
                self.connected, self._next_beat = False, 0.0
                # Every lease has lapsed in an outage. Let their holders come back first.
                self._reclaim_after = time.monotonic() + self._settings.lease / 2 + 1
                await patience.wait(error)
                continue
            patience.recovered()
            if self._leaving and not (self._held or self._additions or self._wake.is_set()):
                return
            if not self._wake.is_set():
                timer = asyncio.get_running_loop().call_later(pause, self._wake.set)
                await self._wake.wait()
                timer.cancel()

    async def read_entries(self) -> None:
        patience = Patience("to read the queue")
        while self._taking:
            if self._arrivals or not self.connected:
                await self._filed.wait()
                self._filed.clear()
                continue
            try:
                streams = await self._redis.xreadgroup(
                    GROUP, self.name, {self._keys.requests: ">"}, _READ_COUNT, BLOCK_MS
                )
            except REDIS_ERRORS as error:
                self._beat_now()  # which makes the group again, if it is gone
                await patience.wait(error)
                continue
            patience.recovered()
            for _, entries in streams:
                self._arrivals += [describe(entry, fields) for entry, fields in entries]
                self._wake.set()

    async def read_signals(self) -> None:
        last = b"$"
        while True:
            try:
                streams = await self._redis.xread({self._keys.signals: last}, block=BLOCK_MS)
            except REDIS_ERRORS:  # the other tasks report it; a missed signal only costs a beat
                last = b"$"
                await asyncio.sleep(0.5)
                continue
            for _, signals in streams:
                last = signals[-1][0]
                if any(fields.get(b"kind") != b"work" for _, fields in signals):
                    self._beat_now()
                self._wake.set()

    def _beat_now(self) -> None:
        self._next_beat = 0.0
        self._wake.set()

    def _on_event(self, delivery: QueueDelivery) -> None:
        self._eventful.add(delivery)
        self._wake.set()

    def _on_vacancy(self) -> None:
        if self.waiting:
            self._wake.set()

    async def _call(self) -> float:
        """Returns how long the next call can wait, if nothing comes up."""
        began = time.monotonic()
        beating = began >= self._next_beat or self._leaving
        if beating:
            self._next_beat = began + self._settings.lease / _BEATS_PER_LEASE
        writers = list(self._held.values() if beating else self._eventful)
        self._eventful.clear()  # after a failure comes a beat, which writes for all
        additions = self._additions[:_ADDITIONS]
        alone = any(delivery.stored.alone for delivery in self._held.values())
        call = Call(
            worker=self.name,
            token=next(self._tokens),
            limits=self._limits,
            beat=beating and self._beat(reclaim=self._taking and began >= self._reclaim_after),
            writes=[delivery.unstored() for delivery in writers],
            additions=[addition for addition, _ in additions],
            arrivals=list(self._arrivals),
            taking=self._taking,
            room=0 if alone else self._room.free,
            bars=[] if alone else self._room.bars(),
            idle=not self._room.tasks,
        )
        answer = await self._exchange(call, [data for _, data in additions])
        if answer.other_model:
            raise StartupError(
                f"queue {self._keys.queue} serves {answer.other_model}; choose another --queue, "
                "or let its requests finish and stop its workers first"
            )

        self.connected, self.waiting = True, answer.waiting
        if beating:
            self.channel_lock.update(answer.term, began + self._settings.lease)
        del self._arrivals[: len(call.arrivals)], self._additions[: len(additions)]
        self.unsent_bytes -= sum(len(data) for _, data in additions)
        self._arrivals += [describe(entry, fields) for entry, fields in answer.orphans]
        self._filed.set()
        self._apply(answer)
        for delivery, write in zip(writers, call.writes, strict=True):
            delivery.confirm(write)
            if write.outcome:
                self._drop(write.holder)
        if (
            self._arrivals
            or self._additions
            or (answer.taken and answer.waiting and self._room.free)
        ):
            self._wake.set()
        pause = self._next_beat - time.monotonic()
        due = answer.call_again if self._taking else None
        return pause if due is None else min(pause, due)

    def _beat(self, *, reclaim: bool) -> Beat:
        description: dict[str, Any] = self._describe_worker() | {
            "name": self.name,
            "holds_channel": self.channel_lock.held,
        }
        return Beat(
            model=description["identity"],
            description=msgspec.json.encode(description).decode(),
            channel=self._settings.redis_in,
            reclaim=reclaim,
            leaving=self._leaving,
        )

    def _apply(self, answer: Answer) -> None:
        for holder in answer.cancelled:
            self._held[holder].interrupt()
        for holder in answer.gone:
            delivery = self._held[holder]
            # Any older, and it may have been answered elsewhere and its reply have expired.
            if time.monotonic() - delivery.confirmed < self._limits.memory:
                log.warning("Redis lost entry %s; adding it again", delivery.stored.entry)
                self.forward(delivery.data, delivery.stored.channel, delivery.stored.origin)
        for holder in (*answer.lost, *answer.gone):
            self._drop(holder)
        for taken in answer.taken:
            delivery = self._held[taken.record.holder] = QueueDelivery(taken, self._on_event)
            if self._taking:
                self._room.start(delivery)
            else:
                delivery.outcome = "returned"
                self._beat_now()

    def _drop(self, holder: str) -> None:
        if delivery := self._held.pop(holder, None):
            self._eventful.discard(delivery)
            self._room.evict(delivery)
