"""Background responses, which outlive the gateway that accepted them.

The worker's reply stays in Redis until some gateway copies the result into the response's record.
If the model is replaced midway and no caller has streamed any of it, the response is restarted.
"""

import asyncio
import contextlib
import logging
import time

from llmbus.client import BusError, Reply
from llmbus.client.attachments import as_references
from llmbus.client.links import Event
from llmbus.client.raw import RawClient
from llmbus.gateway.bodies import Json
from llmbus.gateway.errors import ApiError
from llmbus.gateway.record_index import RecordIndex
from llmbus.gateway.responses.store import StoredResponse, result_of
from llmbus.protocol import Chunk
from llmbus.redis.connections import entry_time, server_time

log = logging.getLogger(__name__)

_MAX_ENTRIES_CHECKED = 16  # One search reads at most this many entries of the queue.


def open_responses(client: RawClient) -> RecordIndex:
    """Returns the index of the background responses whose results are yet to be stored."""
    return RecordIndex(client.records, client.records.keys.open_responses)


async def begin(stored: StoredResponse, request: Json, lifetime: int) -> None:
    """Queues the request and stores its record, which lasts for `lifetime` seconds."""
    record = stored.record
    try:
        record.sent_within = await _send(stored.client, request)
        record.request = request | {"messages": as_references(request["messages"])[0]}
        await stored.save(lifetime)
        await open_responses(stored.client).add(stored.id, int(time.time()) + lifetime)
    except BaseException as error:  # Nobody has its id, so nobody could ever read it.
        if record.sent_within or isinstance(error, asyncio.CancelledError):
            with contextlib.suppress(BusError):
                await asyncio.shield(stored.delete())
        raise


async def may_be_queued(stored: StoredResponse) -> bool:
    """Returns whether the response's request may still be waiting in the queue.

    The queue's entries are in order of time, so only those from when it was sent are searched.
    """
    records, name = stored.client.records, stored.record.request_id().encode()
    first, last = stored.record.sent_within or (1, 2**63)
    place = b"%d-%d" % (first - 1, 2**64 - 1)
    for _ in range(_MAX_ENTRIES_CHECKED):
        places = {records.keys.requests: place}
        if not (found := await records.run(lambda redis: redis.xread(places, 1))):  # noqa: B023
            return False
        [(place, fields)] = found[0][1]
        if entry_time(place) > last:
            return False
        if name in fields.get(b"json", b""):
            return True
    return True


async def store_or_restart(stored: StoredResponse, events: list[Event]) -> bool:
    """Stores a finished reply in its record, or restarts it if its model was replaced.

    Returns False if the record has changed, so that the caller must look at it again.
    """
    request, reply = stored.record.request, events[-1]
    assert isinstance(reply, Reply)
    # A worker ends a stream that another model began with this error, since it must assume that
    # somebody has read the first part.
    is_orphaned = reply.error and reply.error.code == "overloaded" and isinstance(events[0], Chunk)
    if is_orphaned and request:
        await _restart(stored, request)
        return False
    try:
        if not await stored.change(**result_of(events)):
            return False
        await stored.forget_replies()
    except BusError as error:  # A full Redis refuses the write, but can still be read.
        log.warning("the result of %s stays in its reply for now: %s", stored.id, error)
    return True


async def _restart(stored: StoredResponse, request: Json) -> None:
    """Sends the request again. Gateways that race choose the same new id, so it runs once."""
    client, attempt = stored.client, stored.record.attempt + 1
    old, new = stored.record.request_id(), stored.record.request_id(attempt)
    sent_within = await _send(client, request | {"id": new})
    try:
        await stored.change(attempt=attempt, sent_within=sent_within)
    except ApiError:  # The response was deleted meanwhile.
        await client.forget(new)
        raise
    is_wanted = stored.record.attempt == attempt and not stored.record.reply
    await client.forget(old if is_wanted else new)


async def _send(client: RawClient, request: Json) -> tuple[int, int]:
    """Queues the request, and returns Redis's clock before and after, in milliseconds."""
    before = await client.records.run(server_time)
    await client.send(request)
    return before, await client.records.run(server_time)
