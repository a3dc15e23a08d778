"""One request on its way through a worker, and the room that a transport has for them."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

import msgspec

from llmbus.protocol import Chunk, Incoming, Reply, RequestError
from llmbus.protocol.replies import MAX_PUBLISHED_BYTES, Failure
from llmbus.settings import RedisSettings
from llmbus.transport.exchange import BATCH, BATCH_BYTES

T = TypeVar("T")

_TAKING_TURNS = 4  # batches' worth of requests that share a worker under --time-slice
_CROWDING = 4  # times its capacity, and a room admits nobody more, however urgent
_SHORT_BYTES = 4096
_ASK_LESS = "ask for fewer outputs, tokens or logprobs"

Otherwise = Callable[[RequestError], bytes]  # gives the error to send, if Redis refuses a reply


class Delivery(ABC):
    """Nothing here waits: a transport sends in the background, and keeps what is unsent."""

    sent: Sequence[Chunk] = ()  # by an earlier worker
    journal: bytes = b""  # what an earlier worker recorded
    is_seen = False  # an earlier worker sent chunks, even if Redis has them no more
    begun_by: str | None = None  # that worker's fingerprint
    most_bytes = MAX_PUBLISHED_BYTES  # of its reply

    def __init__(self, incoming: Incoming, serial: str, age: float = 0.0) -> None:
        self.incoming = incoming
        self.serial = serial  # tells it from every other request, and is the same on any worker
        self.salt = serial  # for ids, which other workers and later starts must not repeat
        self.submitted = time.monotonic() - age
        self.interrupted = False
        self.failure: RequestError | None = None  # why; an interruption without one is a cancel
        self.on_interrupt: Callable[[], None] | None = None

    @property
    def name(self) -> str | None:
        """The id, as a cancel spells it."""
        own = self.incoming.request.id
        return None if own is None else str(own)

    def interrupt(self, failure: RequestError | None = None) -> None:
        if not self.interrupted:
            self.interrupted, self.failure = True, failure
            if self.on_interrupt:
                self.on_interrupt()

    def record(self, entry: bytes) -> None:  # noqa: B027
        """Adds to the journal, which is stored no later than the next chunk. Pub/sub keeps none."""

    def forget_journal(self) -> None:
        self.journal = b""

    @abstractmethod
    def send(self, chunk: Chunk) -> None: ...

    def finish(self, reply: Reply) -> Reply:
        """Returns what it sends, which is an error if the reply is too large."""
        incoming, data = self.incoming, msgspec.json.encode(reply)
        if len(data) > self.most_bytes:
            problem = f"the reply has {len(data):,} bytes, and the limit is {self.most_bytes:,}"
            reply = failed(incoming, reply, RequestError("too_large", f"{problem}; {_ASK_LESS}"))
            data = msgspec.json.encode(reply)
        # Without `self`: a cycle would keep megabytes until the next full collection.
        self._send_final(data, lambda error: msgspec.json.encode(failed(incoming, reply, error)))
        return reply

    @abstractmethod
    def _send_final(self, data: bytes, otherwise: Otherwise) -> None: ...


def address(incoming: Incoming, reply: Reply, warnings: Sequence[str] = ()) -> None:
    """Adds what every reply says of its request."""
    request = incoming.request
    reply.id, reply.metadata = request.id, request.metadata
    reply.warnings = [*incoming.warnings, *incoming.inner_warnings, *warnings] or None
    if not request.keeps_history:
        reply.history = reply.turns = None
    elif reply.history is None:  # no turn was added, and the client loses none
        reply.history, reply.turns = request.history or "", request.turns


def failed(incoming: Incoming, reply: Reply | None, error: RequestError) -> Reply:
    """What is sent in place of `reply`."""
    instead = Reply(text="", error=Failure(error.code, error.message))
    address(incoming, instead)
    if reply:
        instead.model = reply.model
    if reply is None or reply.history is None:
        instead.history = instead.turns = None
    return instead


Serve = Callable[[Delivery], Coroutine[Any, Any, None]]


class Room:
    """The deliveries being served. Urgent ones may crowd in; the scheduler then makes way."""

    def __init__(
        self, serve: Serve, settings: RedisSettings, on_vacancy: Callable[[], None]
    ) -> None:
        self._serve = serve
        self._on_vacancy = on_vacancy
        self._capacity = settings.max_batch * (_TAKING_TURNS if settings.time_slice else 1)
        self.tasks: dict[Delivery, asyncio.Task[None]] = {}

    def admits(self, priority: int) -> bool:
        if self.free:
            return True
        bars = self.bars()
        return bool(bars) and priority > bars[0]

    @property
    def free(self) -> int:
        return max(0, self._capacity - len(self.tasks))

    def bars(self) -> list[int]:
        """For each further newcomer beyond `free`, the priority of the one it would displace."""
        priorities = sorted(delivery.incoming.request.priority for delivery in self.tasks)
        not_displaced = priorities[-self._capacity :]
        may_crowd_in = max(0, _CROWDING * self._capacity - len(priorities))
        return not_displaced[:may_crowd_in]

    def start(self, delivery: Delivery) -> None:
        self.tasks[delivery] = asyncio.create_task(self._host(delivery))

    def evict(self, delivery: Delivery) -> None:
        """Stops serving it, without a reply: it is some other worker's now."""
        if task := self.tasks.pop(delivery, None):
            task.cancel()

    async def emptied(self) -> None:
        while self.tasks:
            await asyncio.wait(self.tasks.values())

    async def _host(self, delivery: Delivery) -> None:
        try:
            await self._serve(delivery)
        finally:
            self.tasks.pop(delivery, None)
            self._on_vacancy()


def is_quick(incoming: Incoming) -> bool:
    """Whether it is answered so fast that it needs no room."""
    op = incoming.request.op
    is_short = op == "tokenize" and incoming.size <= _SHORT_BYTES
    return bool(incoming.error) or is_short or op in ("cancel", "info")


def first_batch(items: Iterable[T], size_of: Callable[[T], int]) -> list[T]:
    """As many as one round trip to Redis should carry."""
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
