"""A worker's side of the durable queue: it takes what it has slots for, and stores its progress.

worker/service.py runs three tasks of `QueueTransport`. `run` makes every call to exchange.lua, so
calls never overlap, and each carries all that has come up since the last one. `await_entries` and
`await_signals` only block on Redis, and wake `run` for a new entry or another worker's signal.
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

from llmbus.protocol import ParsedRequest, RequestError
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
from llmbus.transport.delivery import RequestSlots, Serve, first_batch, refused_for_size
from llmbus.transport.entries import PendingWrite, QueueDelivery, read_entry, registration_of
from llmbus.transport.exchange import (
    BATCH,
    BATCH_BYTES,
    Addition,
    Entry,
    Exchange,
    ExchangeCall,
    ExchangeResult,
    Heartbeat,
    NotAdmittedError,
    QueueLimits,
)
from llmbus.transport.subscriber import ElectionState

log = logging.getLogger(__name__)

Handback = Literal["returned", "crashed"]


class QueueTransport:
    """One worker's membership of a queue. It calls `serve` for each request that it takes."""

    def __init__(
        self,
        redis: Any,
        keys: Keys,
        settings: RedisSettings,
        serve: Serve,
        describe_worker: Callable[[], dict[str, Any]],
    ) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
        self.election = ElectionState(
            *keys.channels(self.name, settings.redis_in), on_change=self._heartbeat_now
        )
        self.connected = False
        self.joined = asyncio.Event()
        self.waiting = 0  # how many requests wait in the whole queue
        self._redis = redis
        self._keys = keys
        self._settings = settings
        self._describe_worker = describe_worker
        self._fingerprint: str = describe_worker()["fingerprint"]
        self._exchange = Exchange(redis, keys)
        self._admission = Admission(redis, keys, describe_worker())
        self._limits = QueueLimits(
            lease=int(settings.lease * 1000),
            reply_ttl=settings.reply_ttl,
            deliveries=settings.max_deliveries,
            waiting=settings.max_waiting,
            waiting_bytes=settings.max_waiting_bytes,
        )
        self._slots = RequestSlots(serve, settings, self._on_vacancy)
        self._numbers = count(1)  # numbers both the calls and the additions
        self._last_answered = 0
        self._held: dict[str, QueueDelivery] = {}  # the keys are holder tokens
        self._to_write: dict[QueueDelivery, None] = {}  # an ordered set, with the oldest first
        self._unregistered: list[tuple[Entry, ParsedRequest]] = []
        self._additions: deque[tuple[Addition, bytes]] = deque()
        self._addition_bytes = 0
        self._wake = asyncio.Event()
        self._caught_up = asyncio.Event()  # set while no entry is known to be unread
        self._next_heartbeat = 0.0
        self._publish_after = self._reclaim_after = 0.0
        self._failed_reads = 0  # blocking reads that have failed in a row
        self._taking = True
        self._finishing = self._leaving = False
        self._has_rival = False  # a worker with another fingerprint serves this queue
        self._has_peers = False

    @property
    def is_forwarding(self) -> bool:
        """Whether this process has requests that it has not added to the queue yet."""
        return bool(self._additions)

    def forward(self, data: bytes, channel: str) -> bool:
        """Adds a pub/sub request to the queue, to be answered on `channel`.

        Returns False instead if too many are on their way to Redis already.
        """
        full = len(self._additions) >= max(self._limits.waiting, BATCH)
        if full or self._addition_bytes > max(self._limits.waiting_bytes, BATCH_BYTES):
            return False
        self._add(Addition(next(self._numbers), channel), data)
        return True

    def hand_back(self, outcome: Handback, *, everything: bool) -> None:
        """Stops taking requests, and returns the held ones for other workers to continue.

        While the model is being replaced, there may soon be no worker that can continue a reply
        that a reader has begun. So this worker finishes those itself, unless it is to return
        `everything`.
        """
        self._taking = False
        for delivery in self._held.values():
            if everything or not (self._has_rival and delivery.has_chunks):
                self._slots.evict(delivery)
                delivery.outcome = delivery.outcome or outcome
        self._heartbeat_now()

    async def finished(self) -> None:
        await self._slots.emptied()

    async def finish_running(self) -> None:
        """Takes no more requests, and returns once the held ones are answered."""
        self._finishing = True
        await self._slots.emptied()

    def leave(self) -> None:
        """Makes `run` return once everything is stored."""
        self._leaving = True
        self._heartbeat_now()

    async def run(self) -> None:
        """Calls the script whenever there is something to say or a heartbeat is due."""
        backoff = Backoff(self._redis, "to reach the queue")
        while True:
            self._wake.clear()
            is_last_call = self._leaving
            # It has not joined. If it got a lease in a call whose result was lost, that just
            # lapses.
            if is_last_call and not self.joined.is_set():
                return
            try:
                pause = await self._call()
            except REDIS_ERRORS as error:
                self.connected, self._next_heartbeat = False, 0.0
                self._caught_up.clear()
                # Let subscribers come back first, and then the workers whose leases have lapsed.
                self._publish_after = time.monotonic() + RESUBSCRIBE_SECONDS
                self._reclaim_after = self._publish_after + 1 + self._settings.lease / 4
                await backoff.wait(error)
                continue
            backoff.recovered()
            if pause is None or self._unregistered or self._additions or self._to_write:
                continue
            # It leaves even if it has been woken since, for on a busy queue it always has been.
            if is_last_call:
                return
            if self._wake.is_set():
                continue
            timer = asyncio.get_running_loop().call_later(pause, self._wake.set)
            await self._wake.wait()
            timer.cancel()

    async def await_entries(self) -> None:
        """Blocks for the first entry after a quiet spell. The script reads those behind it."""
        while True:
            await self._caught_up.wait()
            for _, [(entry, fields)] in await self._listen(
                "xreadgroup", GROUP, self.name, {self._keys.requests: ">"}, count=1
            ):
                data = fields.get(b"json")
                found = Entry(entry, len(data or b""), fields.get(b"v", b"1"), data)
                self._unregistered.append((found, read_entry(found)))
                self._caught_up.clear()
                self._wake.set()

    async def await_signals(self) -> None:
        """Wakes `run` at every signal. Any but that of new work also asks for a heartbeat."""
        streams = self._keys.signals, self._keys.signals_for(self.name)
        positions = {stream.encode(): b"0" for stream in streams}
        while True:
            for stream, signals in await self._listen("xread", positions):
                positions[stream] = signals[-1][0]
                if any(fields.get(b"kind") != b"work" for _, fields in signals):
                    self._heartbeat_now()
                self._wake.set()

    async def _listen(self, command: str, *arguments: Any, **options: Any) -> Any:
        """Makes a blocking read. If that fails, it waits a moment and returns no entries."""
        try:
            found = await getattr(self._redis, command)(*arguments, block=BLOCK_MS, **options)
        except REDIS_ERRORS as error:
            # The heartbeat finds whatever this read has missed, or reports the outage.
            self._heartbeat_now()
            await Backoff.pause(error, self._failed_reads)
            self._failed_reads += 1
            return []
        self._failed_reads = 0
        return found

    def _add(self, addition: Addition, data: bytes) -> None:
        self._additions.append((addition, data))
        self._addition_bytes += len(data)
        self._wake.set()

    def _heartbeat_now(self) -> None:
        self._next_heartbeat = 0.0
        self._wake.set()

    def _on_event(self, delivery: QueueDelivery) -> None:
        if delivery.entry_record.holder in self._held:
            self._to_write[delivery] = None
            self._wake.set()

    def _on_vacancy(self) -> None:
        if self.waiting:
            self._wake.set()

    async def _call(self) -> float | None:
        """Makes one call to the script, and acts on its result.

        Returns the seconds that the next call can wait if nothing comes up, or None if this call
        must be repeated at once.
        """
        began, heartbeat = time.monotonic(), None
        if began >= self._next_heartbeat or self._leaving:
            self._next_heartbeat = began + min(1, self._settings.lease / 4)
            self._to_write |= dict.fromkeys(self._held.values())  # a write renews the lease
            heartbeat = self._heartbeat(reclaim=self._taking and began >= self._reclaim_after)
        # Just after an outage, writes that publish are held back. A later heartbeat lists them
        # again.
        if began < self._publish_after and self._taking:
            self._to_write = {
                each: None for each in self._to_write if not each.entry_record.channel
            }
        writes = first_batch(
            (each.pending_write() for each in self._to_write), lambda each: each.size
        )
        for write, _ in writes:  # if the call fails, the next heartbeat lists them again
            del self._to_write[self._held[write.holder]]
        additions = first_batch(self._additions, lambda addition: len(addition[1]))
        alone = any(delivery.entry_record.alone for delivery in self._held.values())
        is_closed = alone or self._finishing or self._admission.is_clearing
        call = ExchangeCall(
            worker=self.name,
            number=next(self._numbers),
            last_answered=self._last_answered,
            limits=self._limits,
            heartbeat=heartbeat or False,
            fingerprint=self._fingerprint,
            writes=[write for write, _ in writes],
            additions=[addition for addition, _ in additions],
            registrations=[
                registration_of(*each, routes=self._has_peers) for each in self._unregistered
            ],
            taking=self._taking,
            free_slots=0 if is_closed else self._slots.free,
            running=len(self._slots.tasks),
            priorities_to_beat=[] if is_closed else self._slots.priorities_to_beat(),
            idle=not self._slots.tasks,
        )
        parts = [part for _, each in writes for part in each] + [data for _, data in additions]
        try:
            result = await self._exchange(call, parts)
        except NotAdmittedError as obstacle:
            await self._admission.consider(obstacle, taking=call.taking)
            self._heartbeat_now()
            return None
        except REDIS_ERRORS:
            if not await self._fail_if_too_large(writes):
                raise
            self._heartbeat_now()
            return None

        self._last_answered, self.connected, self.waiting = call.number, True, result.waiting
        self._has_peers = result.has_peers
        if heartbeat:
            self._admission.granted()
            self.joined.set()
            self.election.standing_by, self._has_rival = result.standing_by, result.has_rival
        for _ in additions:
            self._addition_bytes -= len(self._additions.popleft()[1])
        registered = {
            entry.id: incoming for entry, incoming in self._unregistered[: len(call.registrations)]
        }
        self._unregistered[: len(call.registrations)] = []
        self._unregistered += [(entry, read_entry(entry)) for entry in result.unregistered]
        self._admission.note_read(len(result.unregistered))
        self._apply_result(writes, result)
        self._start(result, registered)
        (self._caught_up.clear if self._unregistered else self._caught_up.set)()
        pause = self._next_heartbeat - time.monotonic()
        due = result.call_again if self._taking else None
        return pause if due is None else min(pause, due)

    def _heartbeat(self, *, reclaim: bool) -> Heartbeat:
        description: dict[str, Any] = self._describe_worker() | {
            "name": self.name,
            "holds_channel": self.election.serving,
        }
        return Heartbeat(
            model=description["identity"],
            description=msgspec.json.encode(description).decode(),
            channel=self._settings.redis_in,
            candidate=self.election.candidate,
            serving=self.election.serving,
            reclaim=reclaim,
            leaving=self._leaving,
            report=self._admission.report,
        )

    async def _fail_if_too_large(self, writes: list[PendingWrite]) -> bool:
        """Returns whether Redis refuses the largest write for its size, and fails its request."""
        sizes = {write.holder: max(map(len, parts), default=0) for write, parts in writes}
        holder = max(sizes, key=sizes.__getitem__, default=None)
        if holder is None or not await refuses_size(self._redis, sizes[holder]):
            return False
        self._fail(self._held[holder], refused_for_size(sizes[holder]))
        return True

    def _fail(self, delivery: QueueDelivery, error: RequestError) -> None:
        log.error("request %r failed: %s", delivery.name, error)
        self._slots.evict(delivery)
        delivery.fail(error)

    def _apply_result(self, writes: list[PendingWrite], result: ExchangeResult) -> None:
        """Confirms the writes, and deals with requests that were cancelled, refused or lost."""
        if result.data_lost:
            log.warning("Redis has lost data; adding this worker's requests again where needed")
            for delivery in self._held.values():
                delivery.in_doubt = True
            self._heartbeat_now()
        for holder in result.cancelled:
            self._held[holder].interrupt()
        forgotten = set()
        for holder in result.missing:
            if not (delivery := self._held[holder]).in_doubt:  # its client has had it erased
                forgotten.add(holder)
                delivery.interrupt()
            else:
                channel, origin = delivery.entry_record.channel, delivery.entry_record.origin
                sent = max(delivery.events_stored, int(delivery.entry_record.published or 0))
                earlier_fingerprint = (
                    (delivery.earlier_fingerprint or self._fingerprint) if sent else None
                )
                again = Addition(next(self._numbers), channel, origin, sent, earlier_fingerprint)
                self._add(again, delivery.entry.json or b"")
        ended = {*result.lost, *result.missing}
        for sent_write in writes:
            write, delivery = sent_write.write, self._held[sent_write.write.holder]
            if why := result.refused.get(write.holder):
                self._fail(delivery, RequestError("internal", f"Redis refuses its reply: {why}"))
                continue
            delivery.confirm(sent_write)
            if write.outcome or write.holder in ended:
                del self._held[write.holder]
                self._to_write.pop(delivery, None)
                if write.holder not in forgotten:  # a forgotten one ends as cancelled, for the log
                    self._slots.evict(delivery)

    def _start(self, result: ExchangeResult, registered: dict[bytes, ParsedRequest]) -> None:
        """Starts the requests that a call has taken.

        Those in `registered` are not parsed again, since parsing a large message holds up every
        stream.
        """
        for taken in result.taken:
            incoming = registered.get(taken.entry.id) if taken.entry.json else None
            incoming = incoming or read_entry(taken.entry)
            delivery = QueueDelivery(taken, incoming, self._on_event, routes=self._has_peers)
            self._held[taken.record.holder] = delivery
            if self._taking:
                self._slots.start(delivery)
            else:
                delivery.outcome = "returned"
                self._on_event(delivery)
