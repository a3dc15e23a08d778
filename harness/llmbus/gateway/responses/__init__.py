"""The handlers of OpenAI's `/v1/responses`, and of the routes below it.

A response is stored in Redis (`store.py`), so any gateway can find it again. `request_parser.py`
reads the request, `foreground.py` or `background.py` runs it, and `writer.py` writes the answer.
`stored_events.py` replays a stored response, and `collector.py` finishes those that nobody reads.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from llmbus.client import LlmbusError
from llmbus.client.attachments import as_references
from llmbus.client.links import Event
from llmbus.client.streams import final_reply
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.caller import Caller, Events
from llmbus.gateway.errors import ApiError, as_api_error, unsupported
from llmbus.gateway.models import ModelRegistry
from llmbus.gateway.paging import page_of
from llmbus.gateway.response_fields import notices_of
from llmbus.gateway.responses import background, foreground, store
from llmbus.gateway.responses.input_items import input_items
from llmbus.gateway.responses.request_parser import read_request
from llmbus.gateway.responses.stored_events import follow, response_of
from llmbus.gateway.responses.writer import ResponseWriter
from llmbus.protocol.requests import MAX_SECONDS

_HINTS = "max_tool_calls", "background_options"
_CANCEL_SECONDS = 5  # A cancel waits this long for a worker to confirm it.


async def create(body: Body, caller: Caller) -> Json | Events:
    request = await read_request(body, caller)
    stores = request.head["store"]
    model = await caller.chat_model(body.close(*_HINTS), request.fields, stores=stores)
    head = request.head | {"id": caller.id, "model": model.name}
    conversation, blobs = as_references(request.conversation)
    record, writer = store.ResponseRecord(head, conversation), ResponseWriter(head)
    stored = store.StoredResponse(model.client, record, blobs=blobs)

    if head["background"]:
        # The worker always streams, so that a caller can later read the events from any one on.
        background_fields = {"stream": True, "timeout": min(model.reply_ttl, MAX_SECONDS)}
        await background.begin(
            stored, caller.fields(model, request.fields | background_fields), model.reply_ttl
        )
        return _stream_events(writer, follow(stored)) if request.streams else writer.response()

    events = foreground.events(caller, model, request.fields | {"stream": request.streams}, stored)
    if request.streams:
        return _stream_events(writer, events, waits_for_first=True)
    writer.catch_up([await final_reply(events)])
    return writer.response()


async def retrieve(models: ModelRegistry, response_id: str, query: Body) -> Json | Events:
    streams, after = query.take("stream", bool), query.take("starting_after", int, -1)
    stored = await store.find(models, response_id)
    if streams:
        return _stream_events(ResponseWriter(stored.record.head), follow(stored), after=after)
    return await response_of(stored)


async def count_tokens(body: Body, caller: Caller) -> Json:
    request = await read_request(body, caller)
    model = await caller.chat_model(body.close(*_HINTS), request.fields)
    reply = await caller.count_tokens(model, request.fields)
    notices = notices_of([reply], request.head.get("warnings", ()))
    return {"object": "response.input_tokens", "input_tokens": reply.count, **notices}


async def compact(body: Body, caller: Caller) -> Json:
    """Refuses, since the result would be a summary that only OpenAI's models can read."""
    cure = 'ask the model for a summary, or send "truncation": "auto" to drop the oldest turns'
    raise unsupported(f"compact is not supported; {cure}")


async def list_input(models: ModelRegistry, response_id: str, query: Mapping[str, str]) -> Json:
    stored = await store.find(models, response_id)
    return page_of(input_items(stored.record)[::-1], query)


async def cancel(models: ModelRegistry, response_id: str) -> Json:
    stored = await store.find(models, response_id)
    await _cancel_request(stored)
    return await response_of(stored)


async def delete(models: ModelRegistry, response_id: str) -> Json:
    stored = await store.find(models, response_id)
    # Cancel first, so that the caller who is streaming it sees it end.
    if not stored.record.head["background"]:
        with contextlib.suppress(ApiError):
            await _cancel_request(stored)
    await stored.delete()
    return {"id": response_id, "object": "response", "deleted": True}


async def _cancel_request(stored: store.StoredResponse) -> None:
    """Cancels the response's request if it still runs, and waits briefly for its last event."""
    while stored.record.request:  # Without its request, no gateway can restart it.
        await stored.change(request=None)
    if not stored.record.reply:
        await stored.client.cancel(stored.record.request_id())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(final_reply(follow(stored)), _CANCEL_SECONDS)


async def _stream_events(
    writer: ResponseWriter,
    pieces: AsyncGenerator[Event],
    *,
    waits_for_first: bool = False,
    after: int = -1,
) -> Events:
    """Yields the API's events for a worker's, leaving out those numbered up to `after`.

    With `waits_for_first`, nothing goes out before the worker's first event, so that a refusal can
    still have its own HTTP status.
    """
    async with aclosing(pieces):
        events = [] if waits_for_first else writer.begin()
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
