"""One HTTP request's way to a worker and back. Every route goes through it."""

import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from llmbus.client import Reply
from llmbus.client.links import Event
from llmbus.client.streams import last, succeeded
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.errors import ApiError
from llmbus.gateway.models import Models, Route

Events = AsyncGenerator[Json]


@dataclass(frozen=True)
class Caller:
    id: str  # of the answer, of the request on the queue, and in the worker's log
    models: Models

    stores_by_default: ClassVar[bool] = True  # a response, unless its request says

    def fields(self, route: Route, own: Json, part: str = "") -> Json:
        """`part` tells apart the requests of a caller that needs several."""
        return {"id": self.id + part, "adapter": route.adapter, **own}

    def events(
        self, route: Route, own: Json, part: str = "", *, kept: bool = False
    ) -> AsyncGenerator[Event]:
        """The reply leaves Redis once it is read. One that is `kept` stays until `release`."""
        return route.client.exchange(self.fields(route, own, part), kept=kept)

    async def release(self, route: Route) -> None:
        await route.client.forget(self.id)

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
