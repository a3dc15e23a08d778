"""The gateway's client for each of its queues: those that it was given, or all that appear."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from llmbus.client import BusError
from llmbus.client.raw import RawClient
from llmbus.redis.queue_list import MOST_QUEUES, listed_queues
from llmbus.settings import DEFAULT_QUEUE


class QueueClients(Mapping[str, RawClient]):
    """The first queue is the default, and holds the files and batches.

    A queue that has been found stays for as long as the gateway runs, since requests may be open.
    """

    def __init__(self, connect: Callable[[str], RawClient], queues: Sequence[str]) -> None:
        """With no `queues`, it has the default one, and finds the others."""
        self._connect = connect
        self._finds = not queues
        self._clients = {queue: connect(queue) for queue in queues or [DEFAULT_QUEUE]}
        self.first = next(iter(self._clients.values()))

    def __getitem__(self, queue: str) -> RawClient:
        return self._clients[queue]

    def __iter__(self) -> Iterator[str]:
        return iter(self._clients)

    def __len__(self) -> int:
        return len(self._clients)

    async def find_new(self) -> None:
        """Adds the queues that have appeared. It costs one command when there are none."""
        if not self._finds:
            return
        with contextlib.suppress(BusError):  # Whatever reads the queues next reports an outage.
            for queue in await self.first.records.run(listed_queues):
                if queue not in self._clients and len(self._clients) <= MOST_QUEUES:
                    await self._add(queue)

    async def close(self) -> None:
        for client in self._clients.values():
            await client.aclose()

    async def _add(self, queue: str) -> None:
        client = self._connect(queue)
        try:
            await client.status()
        except BusError:  # An ACL may keep this gateway from it.
            await client.aclose()
            return
        if queue in self._clients:  # Another request has found it meanwhile.
            await client.aclose()
            return
        # All gateways have their queues in one order, so that they resolve a name alike. This is a
        # new dict, since a request may be in the middle of a loop over the old one.
        default, *others = [*self._clients.items(), (queue, client)]
        self._clients = dict([default, *sorted(others, key=lambda each: each[0])])
