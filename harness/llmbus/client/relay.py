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
        """Unless it is `kept`, the request is cancelled when its reader leaves."""
        return self._exchange(replace(self._prepare(None, fields), named=kept, digest=None))

    async def answer(self, fields: Mapping[str, Any]) -> Reply:
        """It waits for a worker, so that a long run outlasts a restart of its workers."""
        request = replace(self._prepare(None, fields), digest=None)
        return await last(self._exchange(request, checked=True))

    async def send(self, fields: Mapping[str, Any]) -> None:
        """For `follow`, here or in another process."""
        await self._send(self._prepare(None, fields))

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
