"""The client as a gateway or a batch needs it: with a request's own fields, and whole events."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from typing import Any

from llmbus.client.asynchronous import AsyncClient
from llmbus.client.links import Event, QueueLink
from llmbus.client.records import Records
from llmbus.client.streams import last
from llmbus.protocol import Reply


class Relay(AsyncClient):
    """A reply with an error is an event like any other."""

    def exchange(self, fields: Mapping[str, Any], *, kept: bool = False) -> AsyncGenerator[Event]:
        """Unless it is `kept`, the request is forgotten at its end or when its reader leaves."""
        return self._exchange(replace(self._prepare(None, fields), named=kept, digest=None))

    async def answer(self, fields: Mapping[str, Any]) -> Reply:
        """It waits for a worker, so that a long run outlasts a restart of its workers.

        The reply stays in Redis until the caller has stored it and calls `forget`.
        """
        request = replace(self._prepare(None, fields), digest=None)
        return await last(self._exchange(request, checked=True, keep_reply=True))

    async def send(self, fields: Mapping[str, Any]) -> None:
        """For `follow`, here or in another process."""
        await self._send(self._prepare(None, fields))

    async def forget(self, *request_ids: str) -> None:
        """Ends these requests, and takes all that the queue holds of them out of Redis.

        A finished reply is gone on return. Any other request goes when a worker reads the notice,
        and gets no final message, so whoever follows it must stop. Raises BusError in an outage.
        """
        await self._link.forget(request_ids)

    def follow(self, request_id: str) -> AsyncGenerator[Event]:
        """From its first event on, for as long as it takes."""
        return self._link.follow(request_id, None)

    async def so_far(self, request_id: str) -> list[Event]:
        return await self._queue.so_far(request_id)

    @property
    def records(self) -> Records:
        return self._queue.records

    @property
    def _queue(self) -> QueueLink:
        link = self._latest_link  # a gateway has one event loop
        assert isinstance(link, QueueLink)
        return link
