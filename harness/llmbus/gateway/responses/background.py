"""A response that outlives its gateway. Any gateway moves its result to its record."""

import asyncio
import contextlib
import logging
import time

from llmbus.client import BusError, Reply
from llmbus.client.links import Event
from llmbus.client.relay import Relay
from llmbus.gateway.bodies import Json
from llmbus.gateway.errors import ApiError
from llmbus.gateway.record_index import Index
from llmbus.gateway.responses.store import StoredResponse, result_of
from llmbus.protocol import Chunk
from llmbus.redis.connections import server_time

log = logging.getLogger(__name__)

_MOST_LOOKS = 16  # at entries of the queue, for one response


def open_responses(client: Relay) -> Index:
    return Index(client.records, client.records.keys.open_responses)


async def begin(stored: StoredResponse, request: Json, lifetime: int) -> None:
    record = stored.record
    try:
        record.request, record.sent_within = request, await _send(stored.client, request)
        await stored.save(lifetime)
        await open_responses(stored.client).add(stored.id, int(time.time()) + lifetime)
    except BaseException as error:  # nobody could ever read it
        if record.sent_within or isinstance(error, asyncio.CancelledError):
            with contextlib.suppress(BusError):
                await asyncio.shield(stored.delete())
        raise


async def may_wait(stored: StoredResponse) -> bool:
    """Whether its request may still be in the queue, where entries are in order of time."""
    records, name = stored.client.records, stored.record.request_id().encode()
    first, last = stored.record.sent_within or (1, 2**63)
    place = b"%d-%d" % (first - 1, 2**64 - 1)
    for _ in range(_MOST_LOOKS):
        places = {records.keys.requests: place}
        if not (found := await records.run(lambda redis: redis.xread(places, 1))):  # noqa: B023
            return False
        [(place, fields)] = found[0][1]
        if int(place.partition(b"-")[0]) > last:
            return False
        if name in fields.get(b"json", b""):
            return True
    return True


async def conclude(stored: StoredResponse, events: list[Event]) -> bool:
    """Acts on a finished reply. Returns False if the record is to be looked at again."""
    request, reply = stored.record.request, events[-1]
    assert isinstance(reply, Reply)
    # A worker says this of a reply that another model began, since it must assume a reader.
    is_orphaned = reply.error and reply.error.code == "overloaded" and isinstance(events[0], Chunk)
    if is_orphaned and request:
        await _begin_again(stored, request)
        return False
    try:
        if not await stored.change(**result_of(events)):
            return False
        await stored.forget_replies()
    except BusError as error:  # a full Redis can still be read
        log.warning("the result of %s stays in its reply for now: %s", stored.id, error)
    return True


async def _begin_again(stored: StoredResponse, request: Json) -> None:
    """Gateways that do this at once choose the same new id, so the request runs once."""
    client, attempt = stored.client, stored.record.attempt + 1
    old, new = stored.record.request_id(), stored.record.request_id(attempt)
    sent_within = await _send(client, request | {"id": new})
    try:
        await stored.change(attempt=attempt, sent_within=sent_within)
    except ApiError:  # it was deleted meanwhile
        await client.forget(new)
        raise
    is_wanted = stored.record.attempt == attempt and not stored.record.reply
    await client.forget(old if is_wanted else new)


async def _send(client: Relay, request: Json) -> tuple[int, int]:
    before = await client.records.run(server_time)
    await client.send(request)
    return before, await client.records.run(server_time)
