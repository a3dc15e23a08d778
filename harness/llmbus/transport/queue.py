"""The durable queue: takes what there is room for, and stores progress as it is made.

One task makes every call to `exchange.lua`, so calls never overlap and each carries all that has
come up since the last. Two more tasks only listen: for a new entry, and for other workers' signals.
"""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, Literal

import msgspec

from llmbus.protocol import Incoming, RequestError
from llmbus.redis.connections import (
    BLOCK_MS,
    REDIS_ERRORS,
    RESUBSCRIBE_SECONDS,
    Backoff,
    refuses_size,
)
from llmbus.redis.keys import GROUP, Keys
from llmbus.settings import RedisSettings
from llmbus.transport.admission import Admission
from llmbus.transport.delivery import Room, Serve, first_batch, refused_for_size
from llmbus.transport.entries import QueueDelivery, Unstored, describe, read_entry
from llmbus.transport.exchange import (
    BATCH,
    BATCH_BYTES,
    Addition,
    Answer,
    Beat,
    Entry,
    Exchange,
    ExchangeCall,
    Limits,
    NotAdmittedError,
)
from llmbus.transport.subscriber import Seat

log = logging.getLogger(__name__)

Handback = Literal["returned", "crashed"]


class QueueTransport:
    def __init__(
        self,
        redis: Any,
        keys: Keys,
        settings: RedisSettings,
        serve: Serve,
        describe_worker: Callable[[], dict[str, Any]],
    ) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
        self.seat = Seat(*keys.channels(self.name, settings.redis_in), on_change=self._beat_now)
        self.connected = False
        self.joined = asyncio.Event()
        self.waiting = 0  # in the whole queue
        self._redis = redis
        self._keys = keys
        self._settings = settings
        self._describe_worker = describe_worker
        self._fingerprint: str = describe_worker()["fingerprint"]
        self._exchange = Exchange(redis, keys)
        self._admission = Admission(redis, keys, describe_worker())
        self._limits = Limits(
            lease=int(settings.lease * 1000),
            reply_ttl=settings.reply_ttl,
            deliveries=settings.max_deliveries,
            waiting=settings.max_waiting,
            waiting_bytes=settings.max_waiting_bytes,
        )
        self._room = Room(serve, settings, self._on_vacancy)
        self._numbers = count(1)  # of calls and of additions
        self._last_answered = 0
        self._held: dict[str, QueueDelivery] = {}  # by holder name
        self._to_write: dict[QueueDelivery, None] = {}  # oldest first
        self._arrivals: list[tuple[Entry, Incoming]] = []
        self._additions: deque[tuple[Addition, bytes]] = deque()
        self._addition_bytes = 0
        self._wake = asyncio.Event()
        self._caught_up = asyncio.Event()  # with the requests stream
        self._next_beat = 0.0
        self._publish_after = self._reclaim_after = 0.0
        self._taking = True
        self._leaving = False
        self._rivalled = False  # by a worker with another fingerprint

    @property
    def is_forwarding(self) -> bool:
        """Whether there are requests that only this process knows of."""
        return bool(self._additions)

    def forward(self, data: bytes, channel: str) -> bool:
        """Adds a request to be answered on `channel`, unless too many are on their way already."""
        full = len(self._additions) >= max(self._limits.waiting, BATCH)
        if full or self._addition_bytes > max(self._limits.waiting_bytes, BATCH_BYTES):
            return False
        self._add(Addition(next(self._numbers), channel), data)
        return True

    def hand_back(self, outcome: Handback, *, everything: bool) -> None:
        """Takes no more, and returns what it holds for other workers to continue.

        While the model is being replaced, there may soon be none that can continue a reply that a
        reader has begun. Those it finishes, unless it is to return `everything`.
        """
        self._taking = False
        for delivery in self._held.values():
            if everything or not (self._rivalled and delivery.has_chunks):
                self._room.evict(delivery)
                delivery.outcome = delivery.outcome or outcome
        self._beat_now()

    async def finished(self) -> None:
        await self._room.emptied()

    def leave(self) -> None:
        """Makes `run` return once everything is stored."""
        self._leaving = True
        self._beat_now()

    async def run(self) -> None:
        backoff = Backoff(self._redis, "to reach the queue")
        while True:
            self._wake.clear()
            is_farewell = self._leaving
            if is_farewell and not self.joined.is_set():  # a lease from a lost answer just lapses
                return
            try:
                pause = await self._call()
            except REDIS_ERRORS as error:
                self.connected, self._next_beat = False, 0.0
                self._caught_up.clear()
                # Let subscribers come back first, and then the workers whose leases have lapsed.
                self._publish_after = time.monotonic() + RESUBSCRIBE_SECONDS
                self._reclaim_after = self._publish_after + 1 + self._settings.lease / 4
                await backoff.wait(error)
                continue
            backoff.recovered()
            if pause is None or self._arrivals or self._additions or self._to_write:
                continue
            if is_farewell:  # whatever has woken it since: on a busy queue, something always has
                return
            if self._wake.is_set():
                continue
            timer = asyncio.get_running_loop().call_later(pause, self._wake.set)
            await self._wake.wait()
            timer.cancel()

    async def await_entries(self) -> None:
        """Reads only the first entry after a quiet spell. The script reads those behind it."""
        while True:
            await self._caught_up.wait()
            for _, [(entry, fields)] in await self._listen(
                "xreadgroup", GROUP, self.name, {self._keys.requests: ">"}, count=1
            ):
                data = fields.get(b"json")
                found = Entry(entry, len(data or b""), fields.get(b"v", b"1"), data)
                self._arrivals.append((found, read_entry(found)))
                self._caught_up.clear()
                self._wake.set()

    async def await_signals(self) -> None:
        last = b"0"
        while True:
            for _, signals in await self._listen("xread", {self._keys.signals: last}):
                last = signals[-1][0]
                if any(fields.get(b"kind") != b"work" for _, fields in signals):
                    self._beat_now()
                self._wake.set()

    async def _listen(self, command: str, *arguments: Any, **options: Any) -> Any:
        try:
            return await getattr(self._redis, command)(*arguments, block=BLOCK_MS, **options)
        except REDIS_ERRORS as error:
            self._beat_now()  # which finds whatever this read has missed, or reports the outage
            await Backoff.pause(error, 0.25)
            return []

    def _add(self, addition: Addition, data: bytes) -> None:
        self._additions.append((addition, data))
        self._addition_bytes += len(data)
        self._wake.set()

    def _beat_now(self) -> None:
        self._next_beat = 0.0
        self._wake.set()

    def _on_event(self, delivery: QueueDelivery) -> None:
        if delivery.stored.holder in self._held:
            self._to_write[delivery] = None
            self._wake.set()

    def _on_vacancy(self) -> None:
        if self.waiting:
            self._wake.set()

    async def _call(self) -> float | None:
        """Returns how long the next call can wait if nothing comes up, or None to try again."""
        began, beat = time.monotonic(), None
        if began >= self._next_beat or self._leaving:
            self._next_beat = began + min(1, self._settings.lease / 4)
            self._to_write |= dict.fromkeys(self._held.values())  # a write renews the lease
            beat = self._beat(reclaim=self._taking and began >= self._reclaim_after)
        if began < self._publish_after and self._taking:  # a later beat lists the others again
            self._to_write = {each: None for each in self._to_write if not each.stored.channel}
        writes = first_batch((each.unstored() for each in self._to_write), lambda each: each.size)
        for write, _ in writes:  # after a failure comes a beat, which lists them again
            del self._to_write[self._held[write.holder]]
        additions = first_batch(self._additions, lambda addition: len(addition[1]))
        alone = any(delivery.stored.alone for delivery in self._held.values())
        is_closed = alone or self._admission.is_clearing
        call = ExchangeCall(
            worker=self.name,
            number=next(self._numbers),
            last_answered=self._last_answered,
            limits=self._limits,
            beat=beat or False,
            fingerprint=self._fingerprint,
            writes=[write for write, _ in writes],
            additions=[addition for addition, _ in additions],
            arrivals=[describe(*arrival) for arrival in self._arrivals],
            taking=self._taking,
            room=0 if is_closed else self._room.free,
            bars=[] if is_closed else self._room.bars(),
            idle=not self._room.tasks,
        )
        parts = [part for _, each in writes for part in each] + [data for _, data in additions]
        try:
            answer = await self._exchange(call, parts)
        except NotAdmittedError as obstacle:
            await self._admission.consider(obstacle, taking=call.taking)
            self._beat_now()
            return None
        except REDIS_ERRORS:
            if not await self._fail_if_too_large(writes):
                raise
            self._beat_now()
            return None

        self._last_answered, self.connected, self.waiting = call.number, True, answer.waiting
        if beat:
            self._admission.granted()
            self.joined.set()
            self.seat.standing_by, self._rivalled = answer.standing_by, answer.rivalled
        for _ in additions:
            self._addition_bytes -= len(self._additions.popleft()[1])
        filed = {entry.id: incoming for entry, incoming in self._arrivals[: len(call.arrivals)]}
        self._arrivals[: len(call.arrivals)] = []
        self._arrivals += [(entry, read_entry(entry)) for entry in answer.unfiled]
        self._admission.has_read(len(answer.unfiled))
        self._settle(writes, answer)
        self._start(answer, filed)
        (self._caught_up.clear if self._arrivals else self._caught_up.set)()
        pause = self._next_beat - time.monotonic()
        due = answer.call_again if self._taking else None
        return pause if due is None else min(pause, due)

    def _beat(self, *, reclaim: bool) -> Beat:
        description: dict[str, Any] = self._describe_worker() | {
            "name": self.name,
            "holds_channel": self.seat.serving,
        }
        return Beat(
            model=description["identity"],
            description=msgspec.json.encode(description).decode(),
            channel=self._settings.redis_in,
            candidate=self.seat.candidate,
            serving=self.seat.serving,
            reclaim=reclaim,
            leaving=self._leaving,
            vetting=self._admission.vetting,
        )

    async def _fail_if_too_large(self, writes: list[Unstored]) -> bool:
        sizes = {write.holder: max(map(len, parts), default=0) for write, parts in writes}
        holder = max(sizes, key=sizes.__getitem__, default=None)
        if holder is None or not await refuses_size(self._redis, sizes[holder]):
            return False
        self._fail(self._held[holder], refused_for_size(sizes[holder]))
        return True

    def _fail(self, delivery: QueueDelivery, error: RequestError) -> None:
        log.error("request %r failed: %s", delivery.name, error)
        self._room.evict(delivery)
        delivery.fail(error)

    def _settle(self, writes: list[Unstored], answer: Answer) -> None:
        if answer.forgot:
            log.warning("Redis has lost data; adding this worker's requests again where needed")
            for delivery in self._held.values():
                delivery.in_doubt = True
            self._beat_now()
        for holder in answer.cancelled:
            self._held[holder].interrupt()
        forgotten = set()
        for holder in answer.missing:
            if not (delivery := self._held[holder]).in_doubt:  # its client has had it erased
                forgotten.add(holder)
                delivery.interrupt()
            else:
                channel, origin = delivery.stored.channel, delivery.stored.origin
                sent = max(delivery.events_stored, int(delivery.stored.published or 0))
                begun_by = (delivery.begun_by or self._fingerprint) if sent else None
                again = Addition(next(self._numbers), channel, origin, sent, begun_by)
                self._add(again, delivery.entry.json or b"")
        ended = {*answer.lost, *answer.missing}
        for stored in writes:
            write, delivery = stored.write, self._held[stored.write.holder]
            if why := answer.refused.get(write.holder):
                self._fail(delivery, RequestError("internal", f"Redis refuses its reply: {why}"))
                continue
            delivery.confirm(stored)
            if write.outcome or write.holder in ended:
                del self._held[write.holder]
                self._to_write.pop(delivery, None)
                if write.holder not in forgotten:  # those end as cancelled, and are logged so
                    self._room.evict(delivery)

    def _start(self, answer: Answer, filed: dict[bytes, Incoming]) -> None:
        """What this call has `filed` is not read again: a large message holds up every stream."""
        for taken in answer.taken:
            incoming = filed.get(taken.entry.id) if taken.entry.json else None
            delivery = QueueDelivery(taken, incoming or read_entry(taken.entry), self._on_event)
            self._held[taken.record.holder] = delivery
            if self._taking:
                self._room.start(delivery)
            else:
                delivery.outcome = "returned"
                self._on_event(delivery)
