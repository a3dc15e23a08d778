"""An entry of the requests stream: reading it, and serving it as a delivery."""

from collections.abc import Callable
from dataclasses import replace

import msgspec

from llmbus.keys import FORMAT
from llmbus.protocol import Chunk, Incoming, Reply, Request, RequestError, read_request
from llmbus.protocol.requests import MAX_MESSAGE_BYTES
from llmbus.transport.delivery import Delivery, is_quick, overloaded
from llmbus.transport.exchange import Arrival, Entry, Outcome, Taken, Write

_FORMAT = str(FORMAT).encode()


def _read(entry: Entry) -> Incoming:
    if entry.json is None:
        problem = 'the entry has no field json; write XADD <key> * json \'{"text": "Hello"}\''
        return Incoming(Request(), error=RequestError("bad_request", problem))
    if entry.size > MAX_MESSAGE_BYTES:  # its ends may hold the id
        found = read_request(entry.json[:4096] + entry.json[-4096:]).request.id
        limit = f"the limit is {MAX_MESSAGE_BYTES:,}. Send less text"
        error = RequestError("too_large", f"the message has {entry.size:,} bytes; {limit}")
        return Incoming(Request(id=found), error=error)
    incoming = read_request(entry.json)
    if entry.format != _FORMAT:
        problem = f"this worker reads entries of format {FORMAT} only; upgrade it"
        return replace(incoming, error=RequestError("unsupported", problem))
    if incoming.request.op == "cancel" and incoming.request.id is None and not incoming.error:
        return replace(incoming, error=RequestError("bad_request", "cancel needs an id"))
    return incoming


def describe(entry: Entry) -> Arrival:
    """What the queue must know of a new entry to put it in its place."""
    incoming = _read(entry)
    request = incoming.request
    return Arrival(
        entry.id.decode(),
        request.priority,
        incoming.size,
        id=None if request.id is None else str(request.id),
        timeout=None if request.timeout is None else int(request.timeout * 1000) + 1,
        quick=is_quick(incoming),
        cancels=request.op == "cancel" and request.id is not None,
    )


class QueueDelivery(Delivery):
    """Holds what has not been stored yet, until the queue confirms that it is."""

    def __init__(self, taken: Taken, on_event: Callable[["QueueDelivery"], None]) -> None:
        self.stored = taken.record
        self.entry = taken.entry
        incoming = _read(taken.entry)
        if incoming.request.id is None:
            incoming.request.id = self.stored.origin
        super().__init__(incoming, self.stored.origin, max(0, self.stored.age) / 1000)
        self.sent = [msgspec.json.decode(chunk, type=Chunk) for chunk in taken.chunks]
        self.journal = taken.journal
        self.outcome: Outcome | None = None
        self.in_doubt = False  # the server has lost data since it last confirmed this request
        self.events_stored = len(taken.chunks)
        self._on_event = on_event
        self._journal_stored = len(taken.journal)
        self._events: list[str] = []
        self._journal = bytearray()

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

    def record(self, entry: bytes) -> None:
        self._journal += entry

    def send(self, chunk: Chunk) -> None:
        self._events.append(msgspec.json.encode(chunk).decode())
        self._on_event(self)

    def finish(self, reply: Reply) -> None:
        self._events.append(msgspec.json.encode(reply).decode())
        self._journal.clear()  # nobody will need it
        self.outcome = "finished"
        self._on_event(self)

    def unstored(self) -> Write:
        return Write(
            self.entry.id.decode(),
            self.stored.holder,
            self.stored.reply,
            self.events_stored,
            list(self._events),
            self._journal_stored,
            self._journal.decode(),
            self.outcome,
        )

    def confirm(self, write: Write) -> None:
        journal_bytes = len(write.journal.encode())
        del self._events[: len(write.events)], self._journal[:journal_bytes]
        self.events_stored += len(write.events)
        self._journal_stored += journal_bytes
        self.in_doubt = False
