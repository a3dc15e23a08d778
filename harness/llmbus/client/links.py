"""The two ways in which `AsyncClient` reaches a worker: the durable queue, and pub/sub channels.

They are the client's side of the two transports in the package `transport`.
"""

import asyncio
import contextlib
import logging
import re
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Protocol

from llmbus.client.errors import BusError, NoWorkerError, bus_error, is_out_of_memory, or_bus_error
from llmbus.client.forgetting import Forgetter
from llmbus.client.multiplexing import Entries, ReplyReader, RequestWriter
from llmbus.client.options import PreparedRequest
from llmbus.client.records import GatewayRedis
from llmbus.client.status import Status, read_counts, read_oldest_waiting, read_status
from llmbus.client.wire import Event as Event
from llmbus.client.wire import cancellation, decode
from llmbus.concurrency import cancel_all
from llmbus.protocol import Chunk, LlmbusError, Reply, RequestError
from llmbus.redis.blobs import SENDING_SECONDS, Blobs, blobs_named
from llmbus.redis.connections import (
    REDIS_ERRORS,
    SOCKET_TIMEOUT,
    connect,
    next_message,
    permanent_problem,
    without_secrets,
)
from llmbus.redis.keys import Keys
from llmbus.retrying import retry

log = logging.getLogger(__name__)

_TRUSTED_SECONDS = 1.0  # after a worker was seen, no request checks for one for this long
_FULL_SECONDS = 2.0  # workers get this long to relieve a Redis that is out of memory
_SILENT_SECONDS = 3.0  # after this long a silence within a reply, check that Redis still has it
# A reply is lost once this many checks have found it gone. Until then, a busy worker may yet write
# it again.
_MOST_MISSES = 10
_CHECKS_AT_ONCE = 8  # this many replies are checked at once, since each takes a connection
_REMEMBERED = 10_000  # the digests of this many submitted, uncollected requests are kept
_CHANNEL_SECONDS = 30  # the files of a published request outlast its last renewal by this long
_START = b"0"
_ONLY_IN_A_QUEUE = "workers announce themselves in a queue only; connect without channels"


class Link(Protocol):
    """The connections of one client on one event loop, and what it can do through them."""

    async def check(self, *, needs_worker: bool) -> None:
        """Raises at once if a request would be sent in vain."""

    async def send(self, request: PreparedRequest) -> None: ...

    async def submit(self, request: PreparedRequest) -> None:
        """Sends a request that is followed later, if at all."""

    def follow(self, request_id: str, request: PreparedRequest | None) -> AsyncGenerator[Event]:
        """Yields a request's events, up to and including its reply.

        `request` is given if this caller has just sent it, and is None if it only has the id.
        """

    async def cancel(self, request_id: str) -> None: ...

    async def forget(self, request_ids: Sequence[str]) -> None:
        """Cancels those of the requests that have not ended, and leaves nothing of any in Redis."""

    async def status(self) -> Status: ...

    async def oldest_waiting(self) -> float: ...

    async def close(self) -> None: ...


def _check_owner(request_id: str, digest: str | None, entries: Entries) -> None:
    """Raises RequestError if the digest in a reply's first entry is that of another request."""
    found = entries[0][1].get(b"digest")
    if digest and found and found.decode() != digest:
        problem = f"the id {request_id} belongs to another request, whose reply is kept"
        raise RequestError("bad_request", f"{problem}; use a new id")


async def _store_blobs(blobs: Blobs, request: PreparedRequest, seconds: float) -> set[str]:
    """Stores a request's files, and keeps those that it only names. Returns the names of all."""
    if b"blob:" not in request.data:
        return set()
    names = blobs_named(request.data)
    await blobs.extend(names - request.blobs.keys(), seconds)
    await blobs.put(request.blobs, seconds)
    return names


class QueueLink:
    """A link through the durable queue.

    It outlasts an outage of Redis: replies are kept, and an id runs only once, so it is safe to
    send a request twice.
    """

    def __init__(self, url: str, password: str | None, queue: str) -> None:
        self._url = url
        self._keys = Keys(queue)
        self._redis = connect(url, password)
        self.records = GatewayRedis(url, self._keys, self._redis)
        self.blobs = Blobs(self._redis, self._keys)
        self._writer = RequestWriter(self._redis, self._keys.requests)
        self._reader = ReplyReader(self._redis)
        self._forgetter = Forgetter(self._redis, self._keys, self._writer)
        self._worker_check: asyncio.Task[Status] | None = None
        self._trusted_until = 0.0
        self._checking = asyncio.Semaphore(_CHECKS_AT_ONCE)
        self._submitted: OrderedDict[str, str] = OrderedDict()  # the digest of each submitted id

    async def check(self, *, needs_worker: bool) -> None:
        if time.monotonic() < self._trusted_until:
            return
        if (
            self._worker_check is None or self._worker_check.done()
        ):  # A burst of requests shares one check.
            check = or_bus_error(self._url, lambda: read_counts(self._redis, self._keys))
            self._worker_check = asyncio.create_task(check)
        if (await asyncio.shield(self._worker_check)).is_served:
            self._trusted_until = time.monotonic() + _TRUSTED_SECONDS
        elif needs_worker:
            queue = self._keys.queue
            raise NoWorkerError(
                f"no worker serves the queue {queue} at {without_secrets(self._url)}; "
                f"start one with `llmbus serve MODEL --queue {queue}`"
            )

    async def status(self) -> Status:
        return await or_bus_error(self._url, lambda: read_status(self._redis, self._keys))

    async def oldest_waiting(self) -> float:
        return await or_bus_error(self._url, lambda: read_oldest_waiting(self._redis, self._keys))

    async def send(self, request: PreparedRequest) -> None:
        began = time.monotonic()

        def is_transient(error: Exception) -> bool:
            if is_out_of_memory(error) and time.monotonic() > began + _FULL_SECONDS:
                raise bus_error(self._url, error) from None
            return self._is_outage(error)

        await retry(lambda _: self._add(request), is_transient)

    async def submit(self, request: PreparedRequest) -> None:
        if request.digest:
            with contextlib.suppress(*REDIS_ERRORS):  # sending needs no right to read
                async with self._checking:
                    found = await self._redis.xread({self._keys.reply(request.id): _START}, 1)
                for _, entries in found:
                    _check_owner(request.id, request.digest, entries)
            # An earlier request with this id may have no reply yet, and then `follow` finds out.
            self._submitted[request.id] = request.digest
            if len(self._submitted) > _REMEMBERED:
                self._submitted.popitem(last=False)
        await self.send(request)

    async def follow(
        self, request_id: str, request: PreparedRequest | None
    ) -> AsyncGenerator[Event]:
        key, position = self._keys.reply(request_id), _START

        async def read(failures: int) -> Entries:
            if position != _START:
                return await self._read_more(key, position)
            if failures and request:  # Redis may have come back empty
                await self.send(request)
            return await self._reader.read(key, position)

        while True:
            entries = await retry(read, self._is_outage)
            if position == _START:
                self._forgetter.began(request_id, entries)
            position = entries[-1][0]
            submitted = self._submitted.pop(request_id, None)
            _check_owner(request_id, request.digest if request else submitted, entries)
            for _, fields in entries:
                event = decode(fields.get(b"json", b""))
                if isinstance(event, Reply):
                    self._forgetter.finished(request_id)
                    yield event
                    return
                yield event

    async def so_far(self, request_id: str) -> list[Event]:
        """Returns the events that a request has now, without waiting for more."""
        positions = {self._keys.reply(request_id): _START}
        found = await or_bus_error(self._url, lambda: self._redis.xread(positions))
        return [decode(fields.get(b"json", b"")) for _, entries in found for _, fields in entries]

    async def cancel(self, request_id: str) -> None:
        await or_bus_error(self._url, lambda: self._writer.add({"json": cancellation(request_id)}))

    async def forget(self, request_ids: Sequence[str]) -> None:
        await or_bus_error(self._url, lambda: self._forgetter.forget(request_ids))

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()
        await self._redis.aclose()

    async def _add(self, request: PreparedRequest) -> None:
        entry = None
        await _store_blobs(self.blobs, request, SENDING_SECONDS)
        try:
            entry = await self._writer.add({"json": request.data})
        finally:
            self._forgetter.sent(request.id, entry)

    async def _read_more(self, key: str, position: bytes) -> Entries:
        """Waits for the next entries of a reply that has begun. Raises BusError if it is lost.

        When Redis loses a reply, the worker that held the request writes it again, if that worker
        is up.
        """
        misses = 0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SILENT_SECONDS):
                    return await self._reader.read(key, position)
            async with self._checking:
                # The order matters, since a request leaves the queue only once its reply is stored.
                has_work = await self._redis.xlen(self._keys.requests)
                misses = 0 if await self._redis.xlen(key) else misses + 1
            if misses == _MOST_MISSES or (misses > 1 and not has_work):
                raise BusError("Redis has lost the reply, and no worker has it either; ask again")

    def _is_outage(self, error: Exception) -> bool:
        """Returns whether `error` is worth a retry. Raises BusError if Redis refuses for good."""
        if not isinstance(error, REDIS_ERRORS):
            return False
        if permanent_problem(error):
            raise bus_error(self._url, error) from None
        self._trusted_until = 0.0
        log.debug("waiting for Redis: %s", error)
        return True


class ChannelLink:
    """A link through pub/sub, with a reply channel of this client's own.

    Nothing is stored, so nothing is retried.
    """

    def __init__(
        self, url: str, password: str | None, channel: str, reply_to: str, queue: str
    ) -> None:
        """Files go to the keys of `queue`, unless the channel's name shows the worker's own."""
        self._url = url
        self._channel = channel
        self._reply_to = reply_to
        self._redis = connect(url, password, one_node=True)
        own = re.fullmatch(r"llmbus:([\w.:/-]{1,128}):in", channel)
        self._blobs = Blobs(self._redis, Keys(own[1] if own else queue))
        self._mailboxes: dict[str, asyncio.Queue[Event | BusError]] = {}
        self._unfinished: set[str] = set()  # requests whose reader has not had their reply
        self._listener: asyncio.Task[None] | None = None
        self._files: dict[str, set[str]] = {}  # the blobs that each request names
        self._renewer: asyncio.Task[None] | None = None
        self._publishing = asyncio.Lock()  # so that a burst shares one connection

    async def check(self, *, needs_worker: bool) -> None:
        """Does nothing, since only publishing tells whether a worker listens."""

    async def status(self) -> Status:
        raise LlmbusError(_ONLY_IN_A_QUEUE)

    async def oldest_waiting(self) -> float:
        raise LlmbusError(_ONLY_IN_A_QUEUE)

    async def send(self, request: PreparedRequest) -> None:
        if request.id in self._mailboxes:
            raise LlmbusError(f"the id {request.id} is in use; collect its reply first")
        self._mailboxes[request.id] = asyncio.Queue()
        if not request.named:
            self._unfinished.add(request.id)
        try:
            await or_bus_error(self._url, lambda: self._store_files(request))
            # In a cluster, the count leaves out subscribers on other nodes.
            if not await self._publish(request.data) and "+cluster:" not in self._url:
                raise NoWorkerError(
                    f"no worker listens on {self._channel} at {without_secrets(self._url)}; "
                    f"start one with `llmbus serve MODEL --redis_in {self._channel}`"
                )
        except BaseException as error:
            del self._mailboxes[request.id]
            if isinstance(error, LlmbusError):
                self._unfinished.discard(request.id)
            raise

    async def submit(self, request: PreparedRequest) -> None:
        await self.send(request)

    async def follow(
        self, request_id: str, request: PreparedRequest | None
    ) -> AsyncGenerator[Event]:
        mailbox = self._mailboxes.get(request_id)
        if mailbox is None:
            raise LlmbusError("over channels, only the client that submitted can collect, and once")
        event = None
        try:
            while isinstance(event := await mailbox.get(), Chunk):
                yield event
            if isinstance(event, BusError):
                raise event
            self._unfinished.discard(request_id)
            yield event
        finally:
            if request or isinstance(event, Reply | BusError):
                self._mailboxes.pop(request_id, None)

    async def cancel(self, request_id: str) -> None:
        await self._publish(cancellation(request_id))

    async def forget(self, request_ids: Sequence[str]) -> None:
        for request_id in self._unfinished.intersection(request_ids):
            await self.cancel(request_id)
            self._unfinished.discard(request_id)

    async def close(self) -> None:
        await cancel_all([task for task in (self._listener, self._renewer) if task])
        await self._redis.aclose()

    async def _store_files(self, request: PreparedRequest) -> None:
        if names := await _store_blobs(self._blobs, request, _CHANNEL_SECONDS):
            self._files[request.id] = names
            self._renewer = self._renewer or asyncio.create_task(self._renew_files())

    async def _renew_files(self) -> None:
        """Keeps the files of unanswered requests, since no queue shows that they wait."""
        while True:
            await asyncio.sleep(_CHANNEL_SECONDS / 3)
            self._files = {id_: self._files[id_] for id_ in self._files.keys() & self._mailboxes}
            with contextlib.suppress(*REDIS_ERRORS):  # The listener reports an outage.
                await self._blobs.extend(set().union(*self._files.values()), _CHANNEL_SECONDS)

    async def _publish(self, data: bytes) -> int:
        """Publishes once the reply channel is subscribed, and returns how many have heard it."""
        async with self._publishing:
            if self._listener is None or self._listener.done():
                subscription = await or_bus_error(self._url, self._subscribe)
                self._listener = asyncio.create_task(self._listen(subscription))
            try:
                return int(await self._redis.publish(self._channel, data))
            except REDIS_ERRORS as error:
                raise bus_error(self._url, error) from None

    async def _subscribe(self) -> Any:
        subscription = self._redis.pubsub()
        try:
            await subscription.subscribe(self._reply_to)
            if await subscription.get_message(timeout=SOCKET_TIMEOUT) is None:
                raise TimeoutError
        except BaseException:
            await subscription.aclose()
            raise
        return subscription

    async def _listen(self, subscription: Any) -> None:
        """Sorts events into the requests' mailboxes. If the link breaks, each gets a BusError."""
        problem = BusError("the link to Redis broke, and channels keep no replies; ask again")
        try:
            while True:
                message = await next_message(subscription, SOCKET_TIMEOUT, spells=2)
                if message["type"] == "subscribe":  # the link was made anew
                    break
                if message["type"] == "message":
                    event = decode(message["data"])
                    if mailbox := self._mailboxes.get(str(event.id)):
                        mailbox.put_nowait(event)
        except BusError as error:
            problem = error
        except REDIS_ERRORS as error:
            log.debug("the subscription broke: %s", error)
        finally:
            for mailbox in self._mailboxes.values():
                mailbox.put_nowait(problem)
            await subscription.aclose()
