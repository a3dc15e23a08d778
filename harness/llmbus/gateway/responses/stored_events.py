"""The events of a stored response, from its record or, while it runs, from the worker's reply."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from contextlib import aclosing

from llmbus.client import Reply
from llmbus.client.links import Event
from llmbus.gateway.bodies import Json
from llmbus.gateway.responses import background
from llmbus.gateway.responses.store import StoredResponse, missing
from llmbus.gateway.responses.writer import ResponseWriter

_QUIET_SECONDS = 2  # after which a follower looks whether the reply has moved to the record


async def response_of(stored: StoredResponse) -> Json:
    writer = ResponseWriter(stored.record.head)
    writer.catch_up(await so_far(stored))
    return writer.response()


async def so_far(stored: StoredResponse) -> list[Event]:
    """Raises if the reply has gone, since nothing more would ever come."""
    while not (record := stored.record).reply:
        is_background = record.head["background"]
        events = await stored.client.so_far(record.request_id())
        if not events and is_background:
            if await background.may_wait(stored):
                return []
            # A request leaves the queue only once its reply is stored.
            events = await stored.client.so_far(record.request_id())
        if not events:
            if not await stored.reload():
                raise missing(stored.id)
            continue
        must_conclude = is_background and isinstance(events[-1], Reply)
        if not must_conclude or await background.conclude(stored, events):
            return events
    return [*record.chunks, record.reply]


async def follow(stored: StoredResponse) -> AsyncGenerator[Event]:
    """For as long as the response is there. Once a word has gone out, it is never begun again."""
    told = 0
    while True:
        events = await so_far(stored)
        if events and stored.record.request and not await stored.change(request=None):
            continue
        has_ended = bool(events) and isinstance(events[-1], Reply)
        # The record of a response whose caller left can have fewer chunks than were told here.
        for event in events[min(told, len(events) - has_ended) :]:
            yield event
        if has_ended:
            return
        told = max(told, len(events))
        async with aclosing(_until_quiet(stored, told)) as live:
            async for event in live:
                if stored.record.request or isinstance(event, Reply):  # the record must hear of it
                    break
                told += 1
                yield event
        await stored.reload()


async def _until_quiet(stored: StoredResponse, skipped: int) -> AsyncGenerator[Event]:
    async with aclosing(stored.client.follow(stored.record.request_id())) as events:
        with contextlib.suppress(TimeoutError, StopAsyncIteration):
            while True:
                async with asyncio.timeout(_QUIET_SECONDS):
                    event = await anext(events)
                if (skipped := skipped - 1) < 0:
                    yield event
