"""The gateway's client for each of its queues: those that it was given, or all that appear."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import msgspec

from llmbus.client import BusError, Status
from llmbus.client.raw import RawClient
from llmbus.redis.queue_list import MOST_QUEUES, listed_queues
from llmbus.settings import DEFAULT_QUEUE

_RETRY_SECONDS = 30  # A queue that cannot be read, as under an ACL, is left alone for this long.


class QueueClients(Mapping[str, RawClient]):
    """The first queue is the default, and holds the files and batches.

    A queue that has been found stays for as long as the gateway runs, since requests may be open.
    """

    def __init__(
        self,
        clients: dict[str, RawClient],
        given: Iterable[str],
        connect: Callable[[str], RawClient] | None = None,
    ) -> None:
        """With `connect`, it finds further queues."""
        self._clients = clients
        self.given = frozenset(given)
        self._connect = connect
        self._retry_at: dict[str, float] = {}

    @classmethod
    def open(cls, connect: Callable[[str], RawClient], queues: Sequence[str]) -> "QueueClients":
        """With no `queues`, it has the default one, and finds the others."""
        clients = {queue: connect(queue) for queue in queues or [DEFAULT_QUEUE]}
        return cls(clients, clients, None if queues else connect)

    def __getitem__(self, queue: str) -> RawClient:
        return self._clients[queue]

    def __iter__(self) -> Iterator[str]:
        return iter(self._clients)

    def __len__(self) -> int:
        return len(self._clients)

    @property
    def first(self) -> RawClient:
        return next(iter(self._clients.values()))

    def only(self, queues: Iterable[str]) -> "QueueClients":
        return QueueClients({queue: self[queue] for queue in queues if queue in self}, self.given)

    async def find_new(self) -> None:
        """Adds the queues that have appeared. It costs one command when there are none."""
        if not self._connect:
            return
        with contextlib.suppress(BusError):  # Whatever reads the queues next reports an outage.
            for queue in await self.first.records.run(listed_queues):
                is_due = time.monotonic() >= self._retry_at.get(queue, 0)
                if is_due and queue not in self and len(self) <= MOST_QUEUES:
                    await self._add(queue, self._connect(queue))

    async def statuses(self) -> list[Status]:
        """Leaves out a found queue that cannot be read, so that it harms no other."""
        await self.find_new()
        found = await asyncio.gather(*(self._status(*each) for each in self._clients.items()))
        return [status for status in found if status]

    async def close(self) -> None:
        for client in self._clients.values():
            await client.aclose()

    async def _status(self, queue: str, client: RawClient) -> Status | None:
        try:
            return await client.status()
        except (BusError, msgspec.DecodeError):
            if queue in self.given or not self._connect:
                raise
            return None

    async def _add(self, queue: str, client: RawClient) -> None:
        # Another request may have found it meanwhile.
        if not await self._status(queue, client) or queue in self:
            self._retry_at[queue] = time.monotonic() + _RETRY_SECONDS
            await client.aclose()
            return
        # All gateways have their queues in one order, so that they resolve a name alike. This is a
        # new dict, since a request may be in the middle of a loop over the old one.
        default, *others = [*self._clients.items(), (queue, client)]
        self._clients = dict([default, *sorted(others, key=lambda each: each[0])])
