"""Sends an HTTP request's work to a worker. Every route that asks a model goes through here."""

import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from llmbus.client import Reply
from llmbus.client.links import Event
from llmbus.client.streams import final_reply, succeeded
from llmbus.gateway.attachments import Attachments
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.errors import ApiError
from llmbus.gateway.models import ModelRegistry, ServedModel

Events = AsyncGenerator[Json]

_PROMPT_FIELDS = "messages", "tools", "tool_choice", "reasoning_effort", "chat_template_kwargs"


@dataclass(frozen=True)
class Caller:
    """Sends the worker requests of one HTTP request, under that request's id.

    `batches/line_callers.py` subclasses it, so that the same handlers also answer a batch's lines.
    """

    id: str  # The same id names the answer, the request on the queue and the worker's log line.
    models: ModelRegistry
    attachments: Attachments
    traceparent: str | None = field(default=None, kw_only=True)

    stores_by_default: ClassVar[bool] = True  # This is the default of `store` in the Responses API.

    async def chat_model(self, name: str | None, own: Json, *, stores: bool = False) -> ServedModel:
        """Finds the model for a chat, and readies the files in its messages for that model's queue.

        If the chat `stores` a response, the blobs that it names are kept for as long as that is.
        """
        model = await self.models.find(name)
        await self.attachments.resolve(own["messages"], model, model.reply_ttl if stores else 0)
        return model

    def fields(self, model: ServedModel, own: Json, part: str = "") -> Json:
        """Returns the worker's request: the fields in `own`, with the id and the adapter.

        `part` is appended to the id, for an HTTP request that needs several worker requests.
        """
        address = {"id": self.id + part, "adapter": model.adapter, "traceparent": self.traceparent}
        return address | own

    def events(
        self, model: ServedModel, own: Json, part: str = "", *, kept: bool = False
    ) -> AsyncGenerator[Event]:
        """Sends a request and yields its events.

        The reply is deleted from Redis once it is read. If it is `kept`, it stays until `release`.
        """
        return model.client.exchange(self.fields(model, own, part), kept=kept)

    async def release(self, model: ServedModel) -> None:
        await model.client.forget(self.id)

    async def ask(self, model: ServedModel, own: Json, part: str = "") -> Reply:
        """Sends a request and returns its reply. Raises if it failed or was cancelled."""
        return check_reply(await final_reply(self.events(model, own, part)))

    async def count_tokens(self, model: ServedModel, own: Json) -> Reply:
        """Returns the reply to `tokenize`, for the prompt that this request would have."""
        fields = {name: own.get(name) for name in _PROMPT_FIELDS}
        return await self.ask(model, fields | {"op": "tokenize"})

    async def stream(self, model: ServedModel, own: Json, part: str = "") -> AsyncGenerator[Event]:
        """Yields a request's chunks and then its reply. Raises if it failed or was cancelled."""
        async with aclosing(self.events(model, own | {"stream": True}, part)) as events:
            async for event in events:
                yield check_reply(event) if isinstance(event, Reply) else event


class Endpoint(NamedTuple):
    """A POST route that asks a model: the prefix of its ids, and its handler."""

    prefix: str
    answer: Callable[[Body, Caller], Awaitable[Json | Events]]

    def new_id(self) -> str:
        return self.prefix + secrets.token_hex(12)


def check_reply(reply: Reply) -> Reply:
    if reply.finish_reason == "cancelled":  # These APIs have no finish reason for that.
        raise ApiError(500, "cancelled", "another client of the queue cancelled the request")
    return succeeded(reply)
