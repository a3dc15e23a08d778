"""A line's way to a worker and back. Its requests stay in Redis until it is committed."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import ClassVar

from llmbus.client import Reply
from llmbus.client.links import Event
from llmbus.client.streams import last
from llmbus.gateway.bodies import Json
from llmbus.gateway.caller import Caller
from llmbus.gateway.models import Route
from llmbus.protocol.replies import Usage
from llmbus.protocol.requests import BACKGROUND
from llmbus.retrying import retry_delay


class Unanswered(Exception):
    """A request has no reply, and is not to be sent."""


@dataclass
class LineRequests:
    """What the requests of one line were, and what they came to."""

    queues: dict[str, str] = field(default_factory=dict)  # by id
    usages: dict[str, Usage] = field(default_factory=dict)  # by id
    vector_spaces: dict[str, str] = field(default_factory=dict)  # by queue


@dataclass(frozen=True)
class LineCaller(Caller):
    tally: LineRequests

    stores_by_default: ClassVar[bool] = False  # or deleting a batch's files would leave its text

    async def events(
        self, route: Route, own: Json, part: str = "", *, kept: bool = False
    ) -> AsyncGenerator[Event]:
        fields = self.fields(route, own, part) | {"priority": BACKGROUND, "timeout": None}
        self.tally.queues[self.id + part] = route.queue
        reply = await self._reply(route, fields)
        if reply.usage:
            self.tally.usages[self.id + part] = reply.usage
        if reply.vector_space:
            self.tally.vector_spaces[route.queue] = reply.vector_space
        yield reply

    async def release(self, route: Route) -> None:
        """The batch does that, once the line's result is committed."""

    async def _reply(self, route: Route, fields: Json) -> Reply:
        """A full queue fails no line. With its refusal deleted, the same id can be sent again."""
        refusals = 0
        while _is_refusal(reply := await last(route.client.exchange(fields, kept=True))):
            await route.client.forget(fields["id"])
            await asyncio.sleep(retry_delay(refusals, longest=2))
            refusals += 1
        return reply


class Collector(LineCaller):
    """It sends nothing, and takes only the replies that are there."""

    async def _reply(self, route: Route, fields: Json) -> Reply:
        match await route.client.so_far(fields["id"]):
            case [*_, Reply() as reply] if not _is_refusal(reply):
                return reply
        raise Unanswered


def _is_refusal(reply: Reply) -> bool:
    return reply.error is not None and reply.error.code == "overloaded"
