"""Foreground responses, whose caller waits. The gateway that relays one also stores it."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from msgspec.structs import replace

from llmbus.client import BusError, Reply, RequestError
from llmbus.client.links import Event
from llmbus.client.streams import succeeded
from llmbus.gateway.bodies import Json
from llmbus.gateway.caller import Caller
from llmbus.gateway.errors import ApiError
from llmbus.gateway.models import ServedModel
from llmbus.gateway.responses.store import StoredResponse, result_of
from llmbus.protocol.replies import Failure

log = logging.getLogger(__name__)


async def events(
    caller: Caller, model: ServedModel, fields: Json, stored: StoredResponse
) -> AsyncGenerator[Event]:
    """Sends the request and yields its events, storing the response if it is to be stored.

    The record is written only after the first event, so that a refused request leaves none.
    """
    stores = stored.record.head["store"]
    seen: list[Event] = []
    ending = Reply(text="", finish_reason="cancelled")  # This is stored if the caller leaves first.

    async def close() -> None:
        has_ended = bool(seen) and isinstance(seen[-1], Reply)
        is_safe = await _finish(stored, seen if has_ended else [*seen, ending])
        if is_safe or not has_ended:  # Otherwise the worker's reply is the result's only copy.
            with suppress(BusError):
                await caller.release(model)

    try:
        async with aclosing(caller.events(model, fields, kept=stores)) as pieces:
            async for piece in pieces:
                if isinstance(piece, Reply) and not seen:
                    succeeded(piece)
                seen.append(piece)
                if stores and len(seen) == 1:
                    await _begin(stored, piece, model.reply_ttl)
                elif isinstance(piece, Reply):
                    await _finish(stored, seen)
                yield piece
    except RequestError as error:
        ending = Reply(text="", error=Failure(error.code, error.message))
        raise
    finally:
        if stores:
            await asyncio.shield(close())  # A caller may hang up as soon as it has the last event.


async def _begin(stored: StoredResponse, first: Event, lifetime: int) -> None:
    """Writes the record. If Redis refuses, the answer goes on and says `store: false`."""
    if isinstance(first, Reply):
        stored.record = replace(stored.record, **result_of([first]))
    try:
        await stored.save(lifetime)
    except BusError as error:
        log.warning("%s is not stored: %s", stored.id, error)
        stored.record.head["store"], stored.data = False, b""


async def _finish(stored: StoredResponse, events: list[Event]) -> bool:
    """Writes the result to the record, if there is one. Returns False if Redis refused."""
    try:
        while stored.data and not stored.record.reply:
            await stored.change(**result_of(events))
    except BusError as error:
        log.warning("the result of %s is not stored: %s", stored.id, error)
        return False
    except ApiError:  # The response was deleted meanwhile.
        stored.data = b""
    return True
