"""Reads the events of a stored response, for the routes that retrieve or stream it.

They come from its record if it has ended, and from the worker's reply stream while it runs.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from contextlib import aclosing

from llmbus.client import Reply
from llmbus.client.links import Event
from llmbus.gateway.bodies import Json
from llmbus.gateway.responses import background
from llmbus.gateway.responses.store import StoredResponse, not_found
from llmbus.gateway.responses.writer import ResponseWriter

_QUIET_SECONDS = 2  # After this silence, a reader checks whether the reply moved to the record.


async def response_of(stored: StoredResponse) -> Json:
    """Returns the API's response object as it stands now."""
    writer = ResponseWriter(stored.record.head)
    writer.catch_up(await so_far(stored))
    return writer.response()


async def so_far(stored: StoredResponse) -> list[Event]:
    """Returns the response's events up to now. Raises a 404 if its reply has gone for good."""
    while not (record := stored.record).reply:
        is_background = record.head["background"]
        events = await stored.client.so_far(record.request_id())
        if not events and is_background:
            if await background.may_be_queued(stored):
                return []
            # A request leaves the queue only once its reply is stored.
            events = await stored.client.so_far(record.request_id())
        if not events:
            if not await stored.reload():
                raise not_found(stored.id)
            continue
        must_store = is_background and isinstance(events[-1], Reply)
        if not must_store or await background.store_or_restart(stored, events):
            return events
    return [*record.chunks, record.reply]


async def follow(stored: StoredResponse) -> AsyncGenerator[Event]:
    """Yields the response's events from the first to the last, and raises if it is deleted.

    Before it yields anything, it drops the request from the record, so that a response which a
    caller has begun to read is never restarted.
    """
    yielded = 0
    while True:
        events = await so_far(stored)
        if events and stored.record.request and not await stored.change(request=None):
            continue
        has_ended = bool(events) and isinstance(events[-1], Reply)
        # If a response's own caller left, its record can have fewer chunks than were yielded here.
        for event in events[min(yielded, len(events) - has_ended) :]:
            yield event
        if has_ended:
            return
        yielded = max(yielded, len(events))
        async with aclosing(_until_quiet(stored, yielded)) as live:
            async for event in live:
                # The record must be updated first, which the outer loop does.
                if stored.record.request or isinstance(event, Reply):
                    break
                yielded += 1
                yield event
        await stored.reload()


async def _until_quiet(stored: StoredResponse, skipped: int) -> AsyncGenerator[Event]:
    """Yields the worker's live events after the first `skipped`, until there is a pause."""
    async with aclosing(stored.client.follow(stored.record.request_id())) as events:
        with contextlib.suppress(TimeoutError, StopAsyncIteration):
            while True:
                async with asyncio.timeout(_QUIET_SECONDS):
                    event = await anext(events)
                if (skipped := skipped - 1) < 0:
                    yield event
