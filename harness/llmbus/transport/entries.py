"""An entry of the requests stream: reading it, and serving it as a delivery."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import msgspec

from llmbus.protocol import Chunk, Incoming, Request, RequestError, read_request
from llmbus.protocol.reading import too_large
from llmbus.protocol.replies import MAX_REPLY_BYTES
from llmbus.protocol.requests import MAX_MESSAGE_BYTES
from llmbus.protocol.splitting import END_BYTES
from llmbus.redis.keys import FORMAT
from llmbus.transport.delivery import Delivery, Otherwise, failed, is_quick, overloaded
from llmbus.transport.exchange import Arrival, Entry, Outcome, Taken, Write

_FORMAT = str(FORMAT).encode()


def read_entry(entry: Entry) -> Incoming:
    if entry.size < 0:
        problem = "someone deleted the request from the queue's stream before it was answered"
        cure = "send it again under a new id. `llmbus purge` is the way to empty a queue"
        return Incoming(Request(), error=RequestError("internal", f"{problem}; {cure}"))
    if entry.json is None:
        problem = 'the entry has no field json; write XADD <key> * json \'{"text": "Hello"}\''
        return Incoming(Request(), error=RequestError("bad_request", problem))
    if entry.size > MAX_MESSAGE_BYTES:  # its ends may hold the id
        return too_large(entry.json[:END_BYTES], entry.json[-END_BYTES:], entry.size)
    incoming = read_request(entry.json)
    if entry.format != _FORMAT:
        problem = f"this worker reads entries of format {FORMAT} only; upgrade it"
        return replace(incoming, error=RequestError("unsupported", problem))
    if incoming.request.op == "cancel" and incoming.request.id is None and not incoming.error:
        return replace(incoming, error=RequestError("bad_request", "cancel needs an id"))
    return incoming


def describe(entry: Entry, incoming: Incoming) -> Arrival:
    """What the queue must know of a new entry to put it in its place."""
    request = incoming.request
    return Arrival(
        entry.id.decode(),
        request.priority,
        incoming.size,
        id=None if request.id is None else str(request.id),
        timeout=None if request.timeout is None else int(request.timeout * 1000) + 1,
        quick=is_quick(incoming),
        cancels=request.op == "cancel" and request.id is not None,
        digest=incoming.digest,
    )


class Unstored(NamedTuple):
    write: Write
    parts: list[bytes]  # its events, and then any journal

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))


class QueueDelivery(Delivery):
    """Holds what has not been stored yet, until the queue confirms that it is."""

    def __init__(
        self, taken: Taken, incoming: Incoming, on_event: Callable[["QueueDelivery"], None]
    ) -> None:
        self.stored = taken.record
        self.entry = taken.entry
        if incoming.request.id is None:
            incoming.request.id = self.stored.id if taken.entry.size < 0 else self.stored.origin
        super().__init__(incoming, self.stored.origin, max(0, self.stored.age) / 1000)
        self.journal = taken.journal
        self.is_seen = bool(taken.chunks or int(self.stored.published or 0))
        self.begun_by = self.stored.fingerprint
        if self.stored.channel is None:
            self.most_bytes = MAX_REPLY_BYTES
        self.outcome: Outcome | None = None
        self.in_doubt = False  # the server has lost data since it last confirmed this request
        self.events_stored = len(taken.chunks)
        self._on_event = on_event
        self._journal_stored = len(taken.journal)
        self._events: list[bytes] = []
        self._journal = bytearray()
        self._otherwise: Otherwise | None = None
        self._refusals = 0

        try:
            self.sent = [msgspec.json.decode(chunk, type=Chunk) for chunk in taken.chunks]
        except (msgspec.DecodeError, UnicodeDecodeError):
            self.interrupt(RequestError("internal", "someone else has written to its reply"))
        if self.stored.refusal == "dead":
            problem = (
                "workers died again and again on this request; it is in the dead-letter stream"
            )
            self.interrupt(RequestError("internal", problem))
        elif self.stored.refusal:
            self.interrupt(overloaded())
        elif incoming.request.reply_to is not None and self.stored.channel is None:
            self.interrupt(RequestError("bad_request", "reply_to is for pub/sub; leave it out"))
        elif self.stored.cancelled:
            self.interrupt()

    @property
    def has_chunks(self) -> bool:
        return bool(self.is_seen or self.events_stored or self._events)

    def record(self, entry: bytes) -> None:
        self._journal += entry

    def forget_journal(self) -> None:
        super().forget_journal()
        self._journal_stored = 0

    def send(self, chunk: Chunk) -> None:
        self._events.append(msgspec.json.encode(chunk))
        self._on_event(self)

    def fail(self, error: RequestError) -> None:
        """Redis has refused what was unstored, so an error takes its place."""
        self._events.clear()
        self._refusals += 1
        if self._refusals > 1:  # even the error is too large, for what it echoes
            self._otherwise, self.incoming = None, Incoming(Request(id=self.incoming.request.id))
        if self._otherwise:
            self._send_final(self._otherwise(error), self._otherwise)
        else:
            self.finish(failed(self.incoming, None, error))

    def unstored(self) -> Unstored:
        write = Write(
            self.entry.id.decode(),
            self.stored.holder,
            self.stored.reply,
            self.events_stored,
            len(self._events),
            self._journal_stored,
            bool(self._journal),
            self.outcome,
            insists=self._refusals > 0,
        )
        return Unstored(write, self._events + [bytes(self._journal)] * write.journal)

    def confirm(self, stored: Unstored) -> None:
        journal_bytes = len(stored.parts[-1]) if stored.write.journal else 0
        del self._events[: stored.write.events], self._journal[:journal_bytes]
        self.events_stored += stored.write.events
        self._journal_stored += journal_bytes
        self.in_doubt = False

    def _send_final(self, data: bytes, otherwise: Otherwise) -> None:
        self._events.append(data)
        self._journal.clear()  # nobody will need it
        self.outcome, self._otherwise = "finished", otherwise
        self._on_event(self)
