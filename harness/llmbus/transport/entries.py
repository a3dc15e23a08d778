"""Turns an entry of the requests stream into a request, and into the delivery that serves it.

queue.py and purging.py use both.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import msgspec

from llmbus.protocol import Chunk, ParsedRequest, Reply, Request, RequestError, read_request
from llmbus.protocol.parsing import too_large
from llmbus.protocol.replies import MAX_REPLY_BYTES
from llmbus.protocol.requests import MAX_MESSAGE_BYTES
from llmbus.protocol.splitting import END_BYTES
from llmbus.redis.keys import FORMAT
from llmbus.transport.delivery import Delivery, ErrorFallback, failed, is_quick, overloaded
from llmbus.transport.exchange import Entry, Outcome, Registration, TakenRequest, Write
from llmbus.transport.prefixes import next_turn_hash, prefix_hashes

_FORMAT = str(FORMAT).encode()


def read_entry(entry: Entry) -> ParsedRequest:
    """Parses an entry. What is wrong with it is returned in the result's `error`."""
    if entry.size < 0:
        problem = "someone deleted the request from the queue's stream before it was answered"
        cure = "send it again under a new id. `llmbus purge` is the way to empty a queue"
        return ParsedRequest(Request(), error=RequestError("internal", f"{problem}; {cure}"))
    if entry.json is None:
        problem = 'the entry has no field json; write XADD <key> * json \'{"text": "Hello"}\''
        return ParsedRequest(Request(), error=RequestError("bad_request", problem))
    if entry.size > MAX_MESSAGE_BYTES:  # only its two ends were fetched, which may hold the id
        return too_large(entry.json[:END_BYTES], entry.json[-END_BYTES:], entry.size)
    incoming = read_request(entry.json)
    if entry.format != _FORMAT:
        problem = f"this worker reads entries of format {FORMAT} only; upgrade it"
        return replace(incoming, error=RequestError("unsupported", problem))
    if incoming.request.op == "cancel" and incoming.request.id is None and not incoming.error:
        return replace(incoming, error=RequestError("bad_request", "cancel needs an id"))
    return incoming


def registration_of(entry: Entry, incoming: ParsedRequest, *, routes: bool = False) -> Registration:
    """Returns what exchange.lua must know of a new entry to put it in the waiting order.

    With `routes`, that includes what it needs to find a worker that has the prefix cached.
    """
    request = incoming.request
    return Registration(
        entry.id.decode(),
        request.priority,
        incoming.size,
        id=None if request.id is None else str(request.id),
        timeout=None if request.timeout is None else int(request.timeout * 1000) + 1,
        quick=is_quick(incoming),
        cancels=request.op == "cancel" and request.id is not None,
        digest=incoming.digest,
        prefixes=" ".join(prefix_hashes(request)) if routes and not incoming.error else "",
    )


class PendingWrite(NamedTuple):
    """A request's progress that Redis has not confirmed yet, in the form that a call carries."""

    write: Write
    parts: list[bytes]  # the encoded events, and then the new journal bytes if there are any

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))


class QueueDelivery(Delivery):
    """A request from the durable queue.

    It buffers events and journal bytes until Redis confirms them, and calls `on_event` whenever it
    has a new event for the transport to write.
    """

    def __init__(
        self,
        taken: TakenRequest,
        incoming: ParsedRequest,
        on_event: Callable[["QueueDelivery"], None],
        *,
        routes: bool = False,
    ) -> None:
        """With `routes`, the final write tells the queue what this worker has cached."""
        self.entry_record = taken.record
        self.entry = taken.entry
        if incoming.request.id is None:
            incoming.request.id = (
                self.entry_record.id if taken.entry.size < 0 else self.entry_record.origin
            )
        super().__init__(incoming, self.entry_record.origin, max(0, self.entry_record.age) / 1000)
        self.journal = taken.journal
        self.has_earlier_chunks = bool(taken.chunks or int(self.entry_record.published or 0))
        self.earlier_fingerprint = self.entry_record.fingerprint
        if self.entry_record.channel is None:
            self.most_bytes = MAX_REPLY_BYTES
        self.outcome: Outcome | None = None
        self.in_doubt = False  # Redis has lost data since it last confirmed a write of this request
        self.events_stored = len(taken.chunks)
        self._on_event = on_event
        self._journal_stored = len(taken.journal)
        self._events: list[bytes] = []
        self._journal = bytearray()
        self._fallback: ErrorFallback | None = None
        self._refusals = 0
        self._routes = routes
        self._next_turn: str | None = None

        try:
            self.sent = [msgspec.json.decode(chunk, type=Chunk) for chunk in taken.chunks]
        except (msgspec.DecodeError, UnicodeDecodeError):
            self.interrupt(RequestError("internal", "someone else has written to its reply"))
        if self.entry_record.refusal == "dead":
            problem = (
                "workers died again and again on this request; it is in the dead-letter stream"
            )
            self.interrupt(RequestError("internal", problem))
        elif self.entry_record.refusal:
            self.interrupt(overloaded())
        elif incoming.request.reply_to is not None and self.entry_record.channel is None:
            self.interrupt(RequestError("bad_request", "reply_to is for pub/sub; leave it out"))
        elif self.entry_record.cancelled:
            self.interrupt()

    @property
    def has_chunks(self) -> bool:
        """Whether a reader may have seen part of the reply."""
        return bool(self.has_earlier_chunks or self.events_stored or self._events)

    def record(self, entry: bytes) -> None:
        self._journal += entry

    def forget_journal(self) -> None:
        super().forget_journal()
        self._journal_stored = 0

    def send(self, chunk: Chunk) -> None:
        self._events.append(msgspec.json.encode(chunk))
        self._on_event(self)

    def finish(self, reply: Reply) -> Reply:
        if self._routes and reply.usage and reply.usage.prompt_tokens:  # The model has run.
            self._next_turn = next_turn_hash(self.incoming.request, reply)
        return super().finish(reply)

    def fail(self, error: RequestError) -> None:
        """Replaces the events that Redis has refused with a final error."""
        self._events.clear()
        self._refusals += 1
        # Redis has refused the error too, so the next one leaves out all that echoes the request.
        if self._refusals > 1:
            self._fallback, self.incoming = (
                None,
                ParsedRequest(Request(id=self.incoming.request.id)),
            )
        if self._fallback:
            self._send_final(self._fallback(error), self._fallback)
        else:
            self.finish(failed(self.incoming, None, error))

    def pending_write(self) -> PendingWrite:
        """Returns all that is buffered. It stays in the buffers until `confirm` is called."""
        write = Write(
            self.entry.id.decode(),
            self.entry_record.holder,
            self.entry_record.reply,
            self.events_stored,
            len(self._events),
            self._journal_stored,
            bool(self._journal),
            self.outcome,
            force=self._refusals > 0,
            next_turn=self._next_turn,
        )
        return PendingWrite(write, self._events + [bytes(self._journal)] * write.journal)

    def confirm(self, sent_write: PendingWrite) -> None:
        """Drops from the buffers what Redis has now stored."""
        journal_bytes = len(sent_write.parts[-1]) if sent_write.write.journal else 0
        del self._events[: sent_write.write.events], self._journal[:journal_bytes]
        self.events_stored += sent_write.write.events
        self._journal_stored += journal_bytes
        self.in_doubt = False

    def _send_final(self, data: bytes, fallback: ErrorFallback) -> None:
        self._events.append(data)
        self._journal.clear()  # nobody replays a request that has finished
        self.outcome, self._fallback = "finished", fallback
        self._on_event(self)
