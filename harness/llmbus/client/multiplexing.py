"""Lets any number of requests of a `QueueLink` share a few connections and round trips."""

import asyncio
from dataclasses import dataclass
from typing import Any

from llmbus.redis.connections import BLOCK_MS

Entries = list[tuple[bytes, dict[bytes, bytes]]]

_MOST_READS = 64  # each read holds a connection while it blocks
_STREAMS_PER_READ = 256  # every return of a read costs in proportion to its streams
_ENTRIES_PER_STREAM = 1024
_ADDITIONS_PER_TRIP = 256


class RequestWriter:
    """Adds entries to the requests stream.

    Entries that come up while a round trip is under way share the next one.
    """

    def __init__(self, redis: Any, key: str) -> None:
        self._redis = redis
        self._key = key
        self._unsent: list[tuple[dict[str, bytes], asyncio.Future[bytes]]] = []
        self._task: asyncio.Task[None] | None = None

    async def add(self, fields: dict[str, bytes]) -> bytes:
        """Adds an entry, and returns its id."""
        done: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._unsent.append((fields, done))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._send())
        return await done

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _send(self) -> None:
        while self._unsent:
            batch = [each for each in self._unsent[:_ADDITIONS_PER_TRIP] if not each[1].done()]
            del self._unsent[:_ADDITIONS_PER_TRIP]
            pipeline = self._redis.pipeline(transaction=False)
            for fields, _ in batch:
                pipeline.xadd(self._key, fields)
            try:
                results = await pipeline.execute(raise_on_error=False)
            except Exception as error:
                results = [error] * len(batch)
            for (_, done), result in zip(batch, results, strict=True):
                _settle(done, result)


@dataclass
class _Waiter:
    """A caller that waits for the entries of the stream `key` that follow the id `after`."""

    key: bytes
    after: bytes
    entries: asyncio.Future[Entries]


class ReplyReader:
    """Waits on many reply streams with few blocking XREADs.

    A new waiter never has to wait for a read to end: it gets a new read, with the others that came
    up in the same turn of the event loop.
    """

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._unwatched: list[_Waiter] = []
        self._reads: dict[asyncio.Task[None], list[_Waiter]] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # also those that are being cancelled

    async def read(self, key: str, after: bytes) -> Entries:
        """Returns a stream's entries that follow the id `after`, once there is at least one."""
        waiter = _Waiter(key.encode(), after, asyncio.get_running_loop().create_future())
        self._watch([waiter])
        return await waiter.entries

    async def close(self) -> None:
        self._unwatched.clear()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _watch(self, waiters: list[_Waiter]) -> None:
        if waiters and not self._unwatched:
            asyncio.get_running_loop().call_soon(self._start_reads)
        self._unwatched += waiters

    def _start_reads(self) -> None:
        waiters, self._unwatched = self._unwatched, []
        if len(self._reads) >= _MOST_READS:
            # A blocked read cannot be added to, so the smallest makes way for a larger one.
            smallest = min(self._reads, key=lambda task: len(self._reads[task]))
            waiters += self._reads.pop(smallest)
            smallest.cancel()
        group: dict[bytes, _Waiter] = {}
        for waiter in waiters:
            if waiter.key in group or len(group) == _STREAMS_PER_READ:
                self._start_read(group)
                group = {}
            if not waiter.entries.done():
                group[waiter.key] = waiter
        if group:
            self._start_read(group)

    def _start_read(self, group: dict[bytes, _Waiter]) -> None:
        task = asyncio.create_task(self._read(group))
        self._reads[task] = list(group.values())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _read(self, group: dict[bytes, _Waiter]) -> None:
        """Makes one blocking read. The waiters that it has nothing for go into a later read."""
        positions = {key: waiter.after for key, waiter in group.items()}
        try:
            found = await self._redis.xread(positions, _ENTRIES_PER_STREAM, BLOCK_MS)
        except Exception as error:
            found = [(key, error) for key in group]
        for key, outcome in found:
            _settle(group[key].entries, outcome)
        task = asyncio.current_task()
        assert task is not None
        self._watch([waiter for waiter in self._reads.pop(task, []) if not waiter.entries.done()])


def _settle(future: asyncio.Future[Any], outcome: object) -> None:
    if future.done():  # its caller has stopped waiting
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
