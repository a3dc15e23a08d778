"""OpenAI's `/v1/responses`: making one, and finding it again from any gateway."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from llmbus.client import BusError, LlmbusError, Reply
from llmbus.client.links import Event
from llmbus.client.streams import last, succeeded
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.caller import Caller, Events
from llmbus.gateway.errors import as_api_error
from llmbus.gateway.models import Models, Route
from llmbus.gateway.responses import store
from llmbus.gateway.responses.reading import read_request
from llmbus.gateway.responses.writing import Writer
from llmbus.protocol.requests import MAX_SECONDS

log = logging.getLogger(__name__)

_CANCEL_SECONDS = 5  # for a worker to confirm


async def create(body: Body, caller: Caller) -> Json | Events:
    asked = await read_request(body, caller.models)
    route = await caller.models.find(body.close("max_tool_calls", "background_options"))
    head = asked.head | {"id": caller.id, "model": route.name}
    record, writer = store.Record(head, asked.conversation), Writer(head)

    if head["background"]:
        # Always as a stream, so that it can be read as one later, from any event on.
        lasting = {"stream": True, "timeout": min(route.reply_ttl, MAX_SECONDS)}
        await route.client.send(caller.fields(route, asked.fields | lasting))
        try:
            await store.save(route, record)
        except BaseException:  # nobody could ever read it
            await asyncio.shield(route.client.cancel(caller.id))
            raise
        return (
            _told(writer, store.follow(route.client, record))
            if asked.streams
            else writer.response()
        )

    async def events() -> AsyncGenerator[Event]:
        """The record follows the first event, so that a refused request leaves none."""
        fields, unsaved = asked.fields | {"stream": asked.streams}, head["store"]
        async with aclosing(caller.events(route, fields)) as pieces:
            async for piece in pieces:
                if isinstance(piece, Reply) and not writer.has_begun:
                    succeeded(piece)
                if unsaved:
                    unsaved, head["store"] = False, await _saved(route, record)
                yield piece

    if asked.streams:
        return _told(writer, events(), waits=True)
    writer.catch_up([await last(events())])
    return writer.response()


async def _saved(route: Route, record: store.Record) -> bool:
    """An answer that has been written is still worth having."""
    try:
        await store.save(route, record)
    except BusError as error:
        log.warning("%s is not stored: %s", record.head["id"], error)
        return False
    return True


async def retrieve(models: Models, response_id: str, query: Body) -> Json | Events:
    streams, after = query.take("stream", bool), query.take("starting_after", int, -1)
    client, record = await store.find(models, response_id)
    if streams:
        return _told(Writer(record.head), store.follow(client, record), after=after)
    return await store.response_of(client, record)


async def cancel(models: Models, response_id: str) -> Json:
    client, record = await store.find(models, response_id)
    await client.cancel(response_id)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(last(client.follow(response_id)), _CANCEL_SECONDS)
    return await store.response_of(client, record)


async def delete(models: Models, response_id: str) -> Json:
    client, _ = await store.find(models, response_id)
    await client.cancel(response_id)
    await store.delete(client, response_id)
    return {"id": response_id, "object": "response", "deleted": True}


async def _told(
    writer: Writer, pieces: AsyncGenerator[Event], *, waits: bool = False, after: int = -1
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
