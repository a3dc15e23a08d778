"""One HTTP request's way to a worker and back. Every route goes through it."""

import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llmbus.client import Reply
from llmbus.client.links import Event
from llmbus.client.streams import last, succeeded
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.errors import ApiError
from llmbus.gateway.models import Models, Route
from llmbus.protocol.replies import Usage

Events = AsyncGenerator[Json]


@dataclass
class Tally:
    """The requests of one caller, by id."""

    sent: dict[str, Route] = field(default_factory=dict)
    usages: dict[str, Usage] = field(default_factory=dict)

    async def cancel(self) -> None:
        for name in self.sent.keys() - self.usages.keys():
            await self.sent[name].client.cancel(name)


@dataclass(frozen=True)
class Caller:
    id: str  # of the answer, of the request on the queue, and in the worker's log
    models: Models
    # Of a batch's line, whose requests outlive this process: what they have in place of their own.
    batch_fields: Mapping[str, Any] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)

    def fields(self, route: Route, own: Json, part: str = "") -> Json:
        """`part` tells apart the requests of a caller that needs several."""
        return {"id": self.id + part, "adapter": route.adapter, **own, **self.batch_fields}

    async def events(self, route: Route, own: Json, part: str = "") -> AsyncGenerator[Event]:
        fields = self.fields(route, own, part)
        self.tally.sent[fields["id"]] = route
        async with aclosing(route.client.exchange(fields, kept=bool(self.batch_fields))) as events:
            async for event in events:
                if isinstance(event, Reply) and event.usage:
                    self.tally.usages[fields["id"]] = event.usage
                yield event

    async def ask(self, route: Route, own: Json, part: str = "") -> Reply:
        return answered(await last(self.events(route, own, part)))

    async def stream(self, route: Route, own: Json, part: str = "") -> AsyncGenerator[Event]:
        async with aclosing(self.events(route, own | {"stream": True}, part)) as events:
            async for event in events:
                yield answered(event) if isinstance(event, Reply) else event


class Endpoint(NamedTuple):
    prefix: str  # of its ids
    answer: Callable[[Body, Caller], Awaitable[Json | Events]]

    def new_id(self) -> str:
        return self.prefix + secrets.token_hex(12)


def answered(reply: Reply) -> Reply:
    if reply.finish_reason == "cancelled":  # which these APIs have no finish reason for
        raise ApiError(500, "cancelled", "another client of the queue cancelled the request")
    return succeeded(reply)
