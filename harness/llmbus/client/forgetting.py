"""Deletes requests and their replies from Redis, once nobody will read them.

`Forgetter` does that for a `QueueLink`. `BackgroundForgetter` collects the ids that an
`AsyncClient` is done with, so that no caller has to wait for it.
"""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from redis.exceptions import NoPermissionError

from llmbus.client.multiplexing import Entries, RequestWriter
from llmbus.client.status import read_counts
from llmbus.client.wire import cancellation, is_final
from llmbus.protocol import LlmbusError
from llmbus.redis.keys import Keys
from llmbus.retrying import retry

# The state of this many requests is kept. The reply of an older one is read again before it is
# deleted.
_REMEMBERED = 20_000
_IDS_PER_TRIP = 256
_CLOSE_SECONDS = 2.0  # how long a client that is closing tries to have its last ids forgotten
# So many ids are kept during an outage. The replies of further ones wait for --reply-ttl.
_MOST_UNSENT = 100_000


@dataclass(slots=True)
class _RequestState:
    """What this client knows about a request, which decides how the request can be forgotten."""

    entry: bytes | None = None  # its entry in the requests stream, if this client sent it
    # Another entry may have the same id, and would be run as a new request once the reply is gone.
    has_duplicate: bool = False
    is_finished: bool = False

    def begin(self, entries: Entries) -> None:
        """Notes a duplicate if the reply's first event says that it answers another entry."""
        self.has_duplicate |= self.entry not in (None, entries[0][1].get(b"entry", self.entry))


class Forgetter:
    """Deletes finished replies itself, and asks the workers to erase any other request."""

    def __init__(self, redis: Any, keys: Keys, writer: RequestWriter) -> None:
        self._redis = redis
        self._keys = keys
        self._writer = writer
        self._known: OrderedDict[str, _RequestState] = OrderedDict()
        self._may_delete = True

    def sent(self, request_id: str, entry: bytes | None) -> None:
        """Notes that a request was sent.

        If `entry` is None, Redis did not answer, and may or may not have added the request.
        """
        known = self._state_of(request_id)
        known.has_duplicate |= known.entry is not None or entry is None
        known.entry, known.is_finished = entry, False

    def began(self, request_id: str, entries: Entries) -> None:
        self._state_of(request_id).begin(entries)

    def finished(self, request_id: str) -> None:
        self._state_of(request_id).is_finished = True

    async def forget(self, request_ids: Sequence[str]) -> None:
        """Removes these requests and their replies. It is safe to repeat after an error."""
        known = {each: self._known.get(each) or _RequestState() for each in request_ids}
        for ids in _in_batches([each for each in known if not known[each].is_finished]):
            await self._refresh({each: known[each] for each in ids})
        live = [each for each in known if known[each].has_duplicate or not known[each].is_finished]
        try:
            # These go first, so that a duplicate is not taken for a new request.
            for ids in _in_batches(live):
                await asyncio.gather(*map(self._leave_to_workers, ids))
            await self._delete_unserved([entry for each in live if (entry := known[each].entry)])
        finally:  # a full Redis refuses those entries, but allows this
            for ids in _in_batches([each for each in known if known[each].is_finished]):
                await self._delete(ids)
        for each in known:
            self._known.pop(each, None)

    async def _refresh(self, known: dict[str, _RequestState]) -> None:
        """Finds out from Redis which of these requests have finished."""
        if not await self._redis.xlen(self._keys.requests):
            for each in known.values():
                each.is_finished = True
            return
        by_key = {self._keys.reply(name).encode(): each for name, each in known.items()}
        for key, entries in await self._redis.xread(dict.fromkeys(by_key, b"0")):
            by_key[key].begin(entries)
            by_key[key].is_finished = is_final(entries[-1][1].get(b"json", b""))

    async def _leave_to_workers(self, request_id: str) -> None:
        """Adds a cancel that makes a worker erase the request (`erase` in exchange.lua)."""
        await self._writer.add({"json": cancellation(request_id), "forget": b"1"})

    async def _delete_unserved(self, entries: list[bytes]) -> None:
        """Deletes the requests' text now, if no worker is there to erase it."""
        if entries and not (await read_counts(self._redis, self._keys)).workers:
            with contextlib.suppress(NoPermissionError):
                await self._redis.xdel(self._keys.requests, *entries)

    async def _delete(self, request_ids: list[str]) -> None:
        if self._may_delete:
            try:
                await self._redis.delete(*map(self._keys.reply, request_ids))
                return
            except NoPermissionError:  # a user that may only send can still have a worker do it
                self._may_delete = False
        await asyncio.gather(*map(self._leave_to_workers, request_ids))

    def _state_of(self, request_id: str) -> _RequestState:
        if request_id not in self._known:
            self._known[request_id] = _RequestState()
            if len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)
        return self._known[request_id]


class BackgroundForgetter:
    """Calls `forget` in a background task, and retries it during an outage.

    Ids that come up while a round trip is under way share the next one.
    """

    def __init__(self, forget: Callable[[Sequence[str]], Awaitable[None]]) -> None:
        self._forget = forget
        self._ids: list[str] = []
        self._task: asyncio.Task[None] | None = None

    def add(self, request_id: str) -> None:
        if len(self._ids) < _MOST_UNSENT:
            self._ids.append(request_id)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self._try_once_more()  # a task that was cancelled before it began has not tried

    async def _work(self) -> None:
        try:
            while self._ids:
                await retry(lambda _: self._flush(), lambda error: isinstance(error, LlmbusError))
        except asyncio.CancelledError:  # the client is closing, or `asyncio.run` is ending
            await self._try_once_more()
            raise

    async def _flush(self) -> None:
        ids = self._ids.copy()
        await self._forget(ids)
        del self._ids[: len(ids)]

    async def _try_once_more(self) -> None:
        with contextlib.suppress(LlmbusError, TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                while self._ids:
                    await self._flush()
        self._ids.clear()


def _in_batches(request_ids: list[str]) -> Iterator[list[str]]:
    for start in range(0, len(request_ids), _IDS_PER_TRIP):
        yield request_ids[start : start + _IDS_PER_TRIP]
