"""OpenAI's `/v1/responses`: making one, and finding it again from any gateway."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from contextlib import aclosing

from llmbus.client import LlmbusError
from llmbus.client.links import Event
from llmbus.client.streams import last
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.caller import Caller, Events
from llmbus.gateway.errors import ApiError, as_api_error
from llmbus.gateway.models import Models
from llmbus.gateway.responses import background, foreground, store
from llmbus.gateway.responses.request_parser import read_request
from llmbus.gateway.responses.stored_events import follow, response_of
from llmbus.gateway.responses.writer import ResponseWriter
from llmbus.protocol.requests import MAX_SECONDS

_CANCEL_SECONDS = 5  # for a worker to confirm


async def create(body: Body, caller: Caller) -> Json | Events:
    asked = await read_request(body, caller)
    route = await caller.models.find(body.close("max_tool_calls", "background_options"))
    head = asked.head | {"id": caller.id, "model": route.name}
    record, writer = store.ResponseRecord(head, asked.conversation), ResponseWriter(head)

    if head["background"]:
        # Always as a stream, so that it can be read as one later, from any event on.
        lasting = {"stream": True, "timeout": min(route.reply_ttl, MAX_SECONDS)}
        stored = store.StoredResponse(route.client, record)
        await background.begin(
            stored, caller.fields(route, asked.fields | lasting), route.reply_ttl
        )
        return _told(writer, follow(stored)) if asked.streams else writer.response()

    events = foreground.events(caller, route, asked.fields | {"stream": asked.streams}, record)
    if asked.streams:
        return _told(writer, events, waits=True)
    writer.catch_up([await last(events)])
    return writer.response()


async def retrieve(models: Models, response_id: str, query: Body) -> Json | Events:
    streams, after = query.take("stream", bool), query.take("starting_after", int, -1)
    stored = await store.find(models, response_id)
    if streams:
        return _told(ResponseWriter(stored.record.head), follow(stored), after=after)
    return await response_of(stored)


async def cancel(models: Models, response_id: str) -> Json:
    stored = await store.find(models, response_id)
    await _end(stored)
    return await response_of(stored)


async def delete(models: Models, response_id: str) -> Json:
    stored = await store.find(models, response_id)
    if not stored.record.head["background"]:  # whoever streams it is told that it has ended
        with contextlib.suppress(ApiError):
            await _end(stored)
    await stored.delete()
    return {"id": response_id, "object": "response", "deleted": True}


async def _end(stored: store.StoredResponse) -> None:
    while stored.record.request:  # or it might be begun again
        await stored.change(request=None)
    if not stored.record.reply:
        await stored.client.cancel(stored.record.request_id())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(last(follow(stored)), _CANCEL_SECONDS)


async def _told(
    writer: ResponseWriter, pieces: AsyncGenerator[Event], *, waits: bool = False, after: int = -1
) -> Events:
    """If it `waits` for the first piece, a refusal can still have its own status."""
    async with aclosing(pieces):
        events = [] if waits else writer.begin()
        while True:
            for event in events:
                if event["sequence_number"] > after:
                    yield event
            if writer.has_ended:
                return
            try:
                events = writer.read(await anext(pieces))
            except LlmbusError as error:
                if not writer.has_begun:
                    raise
                yield writer.error(as_api_error(error))
                return
