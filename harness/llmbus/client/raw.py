"""The client for programs that pass on the requests of others: the gateway and `llmbus batch`."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from typing import Any

from llmbus.client.asynchronous import AsyncClient
from llmbus.client.links import Event, QueueLink
from llmbus.client.records import GatewayRedis
from llmbus.client.streams import final_reply
from llmbus.protocol import Reply
from llmbus.redis.blobs import Blobs


class RawClient(AsyncClient):
    """A client that takes a request's raw fields, and gives back whole events.

    A reply with an error is an event like any other, and is not raised.
    """

    def exchange(self, fields: Mapping[str, Any], *, kept: bool = False) -> AsyncGenerator[Event]:
        """Sends a request, and yields its events.

        Unless it is `kept`, the request is forgotten at its end or when its reader leaves.
        """
        return self._exchange(replace(self._prepare(None, fields), named=kept, digest=None))

    async def answer(self, fields: Mapping[str, Any]) -> Reply:
        """Sends a request, and returns its reply.

        It waits for a worker, so that a long run outlasts a restart of its workers. The reply stays
        in Redis until the caller has stored it and calls `forget`.
        """
        request = replace(self._prepare(None, fields), digest=None)
        return await final_reply(self._exchange(request, checked=True, keep_reply=True))

    async def send(self, fields: Mapping[str, Any]) -> None:
        """Submits a request, for `follow` to read later in this process or another."""
        await self._send(self._prepare(None, fields))

    async def forget(self, *request_ids: str) -> None:
        """Ends these requests, and takes all that the queue holds of them out of Redis.

        A finished reply is gone on return. Any other request goes when a worker reads the notice,
        and gets no final message, so whoever follows it must stop. Raises BusError in an outage.
        """
        await self._link.forget(request_ids)

    def follow(self, request_id: str) -> AsyncGenerator[Event]:
        """Yields a submitted request's events from the first one on, with no time limit."""
        return self._link.follow(request_id, None)

    async def so_far(self, request_id: str) -> list[Event]:
        """Returns the events that a request has now, without waiting for more."""
        return await self._queue.so_far(request_id)

    @property
    def blobs(self) -> Blobs:
        return self._queue.blobs

    @property
    def records(self) -> GatewayRedis:
        return self._queue.records

    @property
    def _queue(self) -> QueueLink:
        link = self._latest_link  # a gateway has one event loop
        assert isinstance(link, QueueLink)
        return link
