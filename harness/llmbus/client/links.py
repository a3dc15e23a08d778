"""The two ways to reach a worker: the durable queue, and a pair of channels."""

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Protocol

from llmbus.client.errors import BusError, NoWorkerError, bus_error, is_out_of_memory, promptly
from llmbus.client.forgetting import Forgetter
from llmbus.client.multiplexing import Entries, ReplyReader, RequestWriter
from llmbus.client.options import Outgoing
from llmbus.client.records import Records
from llmbus.client.status import Status, read_counts, read_oldest_waiting, read_status
from llmbus.client.wire import Event as Event
from llmbus.client.wire import cancellation, decode
from llmbus.protocol import Chunk, LlmbusError, Reply, RequestError
from llmbus.redis.connections import (
    REDIS_ERRORS,
    SOCKET_TIMEOUT,
    connect,
    next_message,
    refusal,
    without_secrets,
)
from llmbus.redis.keys import Keys

log = logging.getLogger(__name__)

_TRUSTED_SECONDS = 1.0  # for which a sighting of a worker spares further looks
_RETRY_SECONDS = 0.2
_FULL_SECONDS = 2.0  # for workers to relieve a Redis that is out of memory
_SILENT_SECONDS = 3.0  # in the middle of a reply, before a look at whether Redis still has it
_MOST_LOOKS = 10  # that find it gone, while a busy worker might yet write it again
_LOOKS_AT_ONCE = 8  # at single replies; each takes a connection
_REMEMBERED = 10_000  # named requests that were submitted, and not collected yet
_START = b"0"
_ONLY_IN_A_QUEUE = "workers announce themselves in a queue only; connect without channels"


class Link(Protocol):
    async def check(self, *, needs_worker: bool) -> None:
        """Raises at once if a request would be sent in vain."""

    async def send(self, request: Outgoing) -> None: ...

    async def submit(self, request: Outgoing) -> None:
        """Sends a request that is followed later, if at all."""

    def follow(self, request_id: str, request: Outgoing | None) -> AsyncGenerator[Event]:
        """A request's events, up to and including its reply."""

    async def cancel(self, request_id: str) -> None: ...

    async def forget(self, request_ids: Sequence[str]) -> None:
        """Cancels those that have not ended, and leaves nothing of any."""

    async def status(self) -> Status: ...

    async def oldest_waiting(self) -> float: ...

    async def close(self) -> None: ...


def _check_owner(request_id: str, digest: str | None, entries: Entries) -> None:
    """The first entry of a reply says which request it answers."""
    found = entries[0][1].get(b"digest")
    if digest and found and found.decode() != digest:
        problem = f"the id {request_id} belongs to another request, whose reply is kept"
        raise RequestError("bad_request", f"{problem}; use a new id")


class QueueLink:
    """Outlasts an outage: an id runs only once, so sending twice is safe, and replies are kept."""

    def __init__(self, url: str, password: str | None, queue: str) -> None:
        self._url = url
        self._keys = Keys(queue)
        self._redis = connect(url, password)
        self.records = Records(url, self._keys, self._redis)
        self._writer = RequestWriter(self._redis, self._keys.requests)
        self._reader = ReplyReader(self._redis)
        self._forgetter = Forgetter(self._redis, self._keys, self._writer)
        self._look: asyncio.Task[Status] | None = None
        self._trusted_until = 0.0
        self._looking = asyncio.Semaphore(_LOOKS_AT_ONCE)
        self._submitted: OrderedDict[str, str] = OrderedDict()  # digests by id

    async def check(self, *, needs_worker: bool) -> None:
        if time.monotonic() < self._trusted_until:
            return
        if self._look is None or self._look.done():  # a burst of requests shares one look
            look = promptly(self._url, lambda: read_counts(self._redis, self._keys))
            self._look = asyncio.create_task(look)
        if (await asyncio.shield(self._look)).workers:
            self._trusted_until = time.monotonic() + _TRUSTED_SECONDS
        elif needs_worker:
            queue = self._keys.queue
            raise NoWorkerError(
                f"no worker serves the queue {queue} at {without_secrets(self._url)}; "
                f"start one with `llmbus serve --queue {queue}`"
            )

    async def status(self) -> Status:
        return await promptly(self._url, lambda: read_status(self._redis, self._keys))

    async def oldest_waiting(self) -> float:
        return await promptly(self._url, lambda: read_oldest_waiting(self._redis, self._keys))

    async def send(self, request: Outgoing) -> None:
        began = time.monotonic()
        while True:
            try:
                return await self._add(request)
            except REDIS_ERRORS as error:
                if is_out_of_memory(error) and time.monotonic() > began + _FULL_SECONDS:
                    raise bus_error(self._url, error) from None
                await self._wait_out(error)

    async def submit(self, request: Outgoing) -> None:
        if request.digest:
            with contextlib.suppress(*REDIS_ERRORS):  # sending needs no right to read
                async with self._looking:
                    found = await self._redis.xread({self._keys.reply(request.id): _START}, 1)
                for _, entries in found:
                    _check_owner(request.id, request.digest, entries)
            # An earlier request with this id may have no reply yet, and then `follow` finds out.
            self._submitted[request.id] = request.digest
            if len(self._submitted) > _REMEMBERED:
                self._submitted.popitem(last=False)
        await self.send(request)

    async def follow(self, request_id: str, request: Outgoing | None) -> AsyncGenerator[Event]:
        key, place = self._keys.reply(request_id), _START
        while True:
            try:
                read = self._reader.read if place == _START else self._read_on
                entries = await read(key, place)
            except REDIS_ERRORS as error:
                await self._wait_out(error)
                if request and place == _START:  # the server may have come back empty
                    await self.send(request)
                continue
            if place == _START:
                self._forgetter.began(request_id, entries)
            place = entries[-1][0]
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
        places = {self._keys.reply(request_id): _START}
        found = await promptly(self._url, lambda: self._redis.xread(places))
        return [decode(fields.get(b"json", b"")) for _, entries in found for _, fields in entries]

    async def cancel(self, request_id: str) -> None:
        await promptly(self._url, lambda: self._writer.add({"json": cancellation(request_id)}))

    async def forget(self, request_ids: Sequence[str]) -> None:
        await promptly(self._url, lambda: self._forgetter.forget(request_ids))

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()
        await self._redis.aclose()

    async def _add(self, request: Outgoing) -> None:
        entry = None
        try:
            entry = await self._writer.add({"json": request.data})
        finally:
            self._forgetter.sent(request.id, entry)

    async def _read_on(self, key: str, place: bytes) -> Entries:
        """When Redis loses a reply, the worker that had it writes it again, if that one is up."""
        looks = 0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SILENT_SECONDS):
                    return await self._reader.read(key, place)
            async with self._looking:
                # In this order, since a request leaves the queue only once its reply is stored.
                has_work = await self._redis.xlen(self._keys.requests)
                looks = 0 if await self._redis.xlen(key) else looks + 1
            if looks == _MOST_LOOKS or (looks > 1 and not has_work):
                raise BusError("Redis has lost the reply, and no worker has it either; ask again")

    async def _wait_out(self, error: BaseException) -> None:
        if refusal(error):
            raise bus_error(self._url, error) from None
        self._trusted_until = 0.0
        log.debug("waiting for Redis: %s", error)
        await asyncio.sleep(_RETRY_SECONDS)


class ChannelLink:
    """Replies come on a channel of this client's own. Nothing is stored, so nothing is retried."""

    def __init__(self, url: str, password: str | None, channel: str, reply_to: str) -> None:
        self._url = url
        self._channel = channel
        self._reply_to = reply_to
        self._redis = connect(url, password, one_node=True)
        self._mailboxes: dict[str, asyncio.Queue[Event | BusError]] = {}
        self._unfinished: set[str] = set()  # requests whose reader has not had their reply
        self._listener: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()  # so that a burst shares one connection

    async def check(self, *, needs_worker: bool) -> None:
        """Only publishing tells whether anybody listens."""

    async def status(self) -> Status:
        raise LlmbusError(_ONLY_IN_A_QUEUE)

    async def oldest_waiting(self) -> float:
        raise LlmbusError(_ONLY_IN_A_QUEUE)

    async def send(self, request: Outgoing) -> None:
        if request.id in self._mailboxes:
            raise LlmbusError(f"the id {request.id} is in use; collect its reply first")
        self._mailboxes[request.id] = asyncio.Queue()
        if not request.named:
            self._unfinished.add(request.id)
        try:
            # In a cluster, the count leaves out subscribers on other nodes.
            if not await self._publish(request.data) and "+cluster:" not in self._url:
                raise NoWorkerError(
                    f"no worker listens on {self._channel} at {without_secrets(self._url)}; "
                    f"start one with `llmbus serve --redis_in {self._channel}`"
                )
        except BaseException as error:
            del self._mailboxes[request.id]
            if isinstance(error, LlmbusError):
                self._unfinished.discard(request.id)
            raise

    async def submit(self, request: Outgoing) -> None:
        await self.send(request)

    async def follow(self, request_id: str, request: Outgoing | None) -> AsyncGenerator[Event]:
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
        if self._listener:
            self._listener.cancel()
            await asyncio.wait([self._listener])
        await self._redis.aclose()

    async def _publish(self, data: bytes) -> int:
        async with self._turn:
            if self._listener is None or self._listener.done():
                subscription = await promptly(self._url, self._subscribe)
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
