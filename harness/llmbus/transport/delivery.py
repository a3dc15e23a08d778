"""What the queue and pub/sub have in common: a request in progress, and the slots that limit them.

A transport makes a `Delivery` for each request, and starts it in its `RequestSlots`. The worker's
handler (worker/handler.py) then sends the chunks and the reply through that delivery.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

import msgspec

from llmbus.protocol import Chunk, ParsedRequest, Reply, RequestError
from llmbus.protocol.replies import MAX_PUBLISHED_BYTES, Failure
from llmbus.settings import RedisSettings
from llmbus.transport.exchange import BATCH, BATCH_BYTES

T = TypeVar("T")

_TIME_SLICED_BATCHES = 4  # under --time-slice, a worker has slots for this many full batches
_MOST_OVERCOMMIT = 4  # beyond this many requests per slot, not even an urgent one is admitted
_SHORT_BYTES = 4096
_ASK_LESS = "ask for fewer outputs, tokens or logprobs"

# An ErrorFallback encodes the error that is sent in place of a reply that Redis refuses.
ErrorFallback = Callable[[RequestError], bytes]


class Delivery(ABC):
    """One request in a worker, and the way back to its client.

    No method waits: the transport sends in the background, and keeps what it has not sent yet. If
    an earlier worker began the request, the first four attributes say how far that worker got.
    """

    sent: Sequence[Chunk] = ()  # the chunks that the earlier worker sent
    journal: bytes = b""  # the journal that it stored, from which generation is replayed
    has_earlier_chunks = False  # whether it sent any chunks, even if Redis no longer has them
    earlier_fingerprint: str | None = None  # the fingerprint of the worker that sent them
    most_bytes = MAX_PUBLISHED_BYTES  # the size limit of the encoded reply

    def __init__(self, incoming: ParsedRequest, serial: str, age: float = 0.0) -> None:
        self.incoming = incoming
        self.encode: Callable[[Reply], bytes] = msgspec.json.encode
        self.serial = serial  # identifies the request, and is the same on any worker
        # Ids within the reply are derived from the salt. No other request may repeat them, even on
        # another worker or after a restart.
        self.salt = serial
        self.submitted = time.monotonic() - age
        self.interrupted = False
        # This is why the request was interrupted. An interruption without a failure is a cancel.
        self.failure: RequestError | None = None
        self.on_interrupt: Callable[[], None] | None = None

    @property
    def name(self) -> str | None:
        """The request's id as a string, which is how a cancel names it."""
        own = self.incoming.request.id
        return None if own is None else str(own)

    def interrupt(self, failure: RequestError | None = None) -> None:
        """Asks the handler to end the request: with `failure`, or else as cancelled."""
        if not self.interrupted:
            self.interrupted, self.failure = True, failure
            if self.on_interrupt:
                self.on_interrupt()

    def record(self, entry: bytes) -> None:  # noqa: B027
        """Appends to the journal, which is stored no later than the next chunk.

        Pub/sub keeps no journal.
        """

    def forget_journal(self) -> None:
        """Drops the earlier worker's journal, so that the request begins again."""
        self.journal = b""

    @abstractmethod
    def send(self, chunk: Chunk) -> None: ...

    def finish(self, reply: Reply) -> Reply:
        """Sends the final reply and returns it. One that is too large is replaced by an error."""
        incoming, encode = self.incoming, self.encode
        data = encode(reply)
        if len(data) > self.most_bytes:
            problem = f"the reply has {len(data):,} bytes, and the limit is {self.most_bytes:,}"
            reply = failed(incoming, reply, RequestError("too_large", f"{problem}; {_ASK_LESS}"))
            data = encode(reply)
        # The fallback must not refer to `self`: that cycle would keep megabytes alive until the
        # next full garbage collection.
        self._send_final(data, lambda error: encode(failed(incoming, reply, error)))
        return reply

    @abstractmethod
    def _send_final(self, data: bytes, fallback: ErrorFallback) -> None: ...


def fill_from_request(incoming: ParsedRequest, reply: Reply, warnings: Sequence[str] = ()) -> None:
    """Fills in the fields that a reply takes from its request: id, metadata, warnings, history."""
    request = incoming.request
    reply.id, reply.metadata = request.id, request.metadata
    reply.warnings = [*incoming.warnings, *incoming.inner_warnings, *warnings] or None
    if not request.keeps_history:
        reply.history = reply.turns = None
    elif reply.history is None:  # no turn was added, so the client gets its own history back
        reply.history, reply.turns = request.history or "", request.turns


def failed(incoming: ParsedRequest, reply: Reply | None, error: RequestError) -> Reply:
    """Returns the error reply that is sent in place of `reply`."""
    instead = Reply(text="", error=Failure(error.code, error.message))
    fill_from_request(incoming, instead)
    if reply:
        instead.model = reply.model
    if reply is None or reply.history is None:
        instead.history = instead.turns = None
    return instead


Serve = Callable[[Delivery], Coroutine[Any, Any, None]]


class RequestSlots:
    """Runs each delivery that a transport serves as a task, and says whether another one fits.

    When all slots are taken, a request is still admitted if its priority is above that of one that
    runs. The scheduler then preempts the lower one.
    """

    def __init__(
        self, serve: Serve, settings: RedisSettings, on_vacancy: Callable[[], None]
    ) -> None:
        self._serve = serve
        self._on_vacancy = on_vacancy
        self._capacity = settings.max_batch * (_TIME_SLICED_BATCHES if settings.time_slice else 1)
        self.tasks: dict[Delivery, asyncio.Task[None]] = {}

    def admits(self, priority: int) -> bool:
        if self.free:
            return True
        priorities_to_beat = self.priorities_to_beat()
        return bool(priorities_to_beat) and priority > priorities_to_beat[0]

    @property
    def free(self) -> int:
        return max(0, self._capacity - len(self.tasks))

    def priorities_to_beat(self) -> list[int]:
        """Returns the priority that each further request must exceed once no slot is free.

        Item N is the priority of the running request that the Nth such request would displace.
        """
        priorities = sorted(delivery.incoming.request.priority for delivery in self.tasks)
        not_displaced = priorities[-self._capacity :]
        may_crowd_in = max(0, _MOST_OVERCOMMIT * self._capacity - len(priorities))
        return not_displaced[:may_crowd_in]

    def start(self, delivery: Delivery) -> None:
        self.tasks[delivery] = asyncio.create_task(self._run(delivery))

    def evict(self, delivery: Delivery) -> None:
        """Stops serving a request without a reply, since it belongs to another worker now."""
        if task := self.tasks.pop(delivery, None):
            task.cancel()

    async def emptied(self) -> None:
        while self.tasks:
            await asyncio.wait(self.tasks.values())

    async def _run(self, delivery: Delivery) -> None:
        try:
            await self._serve(delivery)
        finally:
            self.tasks.pop(delivery, None)
            self._on_vacancy()


def is_quick(incoming: ParsedRequest) -> bool:
    """Returns whether a request is answered so fast that it needs no slot."""
    op = incoming.request.op
    is_short = op == "tokenize" and incoming.size <= _SHORT_BYTES
    return bool(incoming.error) or is_short or op in ("cancel", "info")


def first_batch(items: Iterable[T], size_of: Callable[[T], int]) -> list[T]:
    """Returns as many of the first items as one round trip to Redis should carry."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == BATCH or size >= BATCH_BYTES:
            break
    return batch


def overloaded() -> RequestError:
    return RequestError("overloaded", "too many requests are waiting; try again later")


def refused_for_size(size: int) -> RequestError:
    problem = f"Redis refuses a write of {size:,} bytes for this request"
    return RequestError("too_large", f"{problem}; {_ASK_LESS}, or raise proto-max-bulk-len")
