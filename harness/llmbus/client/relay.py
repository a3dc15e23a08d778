"""The client as a gateway needs it: it names each request itself, and reads whole events."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from typing import Any

from llmbus.client.asynchronous import AsyncClient
from llmbus.client.links import Event, QueueLink
from llmbus.client.records import Records


class Relay(AsyncClient):
    """Of a queue. A reply with an error is an event like any other."""

    def exchange(self, fields: Mapping[str, Any], *, kept: bool = False) -> AsyncGenerator[Event]:
        """Unless it is `kept`, the request is cancelled when its reader leaves."""
        return self._exchange(replace(self._prepare(None, fields), named=kept, digest=None))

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
        link = self._link
        assert isinstance(link, QueueLink)
        return link
