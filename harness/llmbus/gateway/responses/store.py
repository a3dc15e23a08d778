"""What Redis keeps of a response: a record of its request here, and the worker's own reply."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from llmbus.client.links import Event
from llmbus.client.relay import Relay
from llmbus.gateway.bodies import Json
from llmbus.gateway.errors import ApiError, encode
from llmbus.gateway.models import Models, Route
from llmbus.gateway.responses.writing import Writer
from llmbus.protocol.values import shorten
from llmbus.redis.keys import FORMAT

_LOOK_SECONDS = 5  # between looks at whether a response that has not begun is still there


class Record(msgspec.Struct):
    head: Json
    conversation: list[Json]
    format: int = FORMAT


async def save(route: Route, record: Record) -> None:
    """It expires before the worker's reply does."""
    records, data = route.client.records, encode(record)
    key = records.keys.response(record.head["id"])
    seconds = max(1, route.reply_ttl - int(time.time() - record.head["created_at"]))
    await records.run(lambda redis: redis.set(key, data, ex=seconds))


async def find(models: Models, response_id: str, param: str | None = None) -> tuple[Relay, Record]:
    for client in models.clients.values() if response_id.isascii() else ():
        if record := await _read(client, response_id):
            return client, record
    raise _missing(response_id, param)


async def response_of(client: Relay, record: Record) -> Json:
    writer = Writer(record.head)
    writer.catch_up(await so_far(client, record))
    return writer.response()


async def so_far(client: Relay, record: Record) -> list[Event]:
    """Raises if the reply has gone, since nothing more would ever come."""
    name, records = record.head["id"], client.records
    # In this order, since a request leaves the queue only once its reply is stored.
    may_wait = record.head["background"] and await records.run(
        lambda r: r.xlen(records.keys.requests)
    )
    if not ((events := await client.so_far(name)) or may_wait):
        raise _missing(name)
    return events


async def follow(client: Relay, record: Record) -> AsyncGenerator[Event]:
    """For as long as the response is there."""
    name = record.head["id"]
    while not await so_far(client, record):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS), aclosing(client.follow(name)) as events:
                await anext(events)
        if not await _read(client, name):
            raise _missing(name)
    async with aclosing(client.follow(name)) as events:
        async for event in events:
            yield event


async def delete(client: Relay, response_id: str) -> None:
    key = client.records.keys.response(response_id)
    await client.records.run(lambda redis: redis.delete(key))


async def _read(client: Relay, response_id: str) -> Record | None:
    key = client.records.keys.response(response_id)
    data = await client.records.run(lambda redis: redis.get(key))
    return msgspec.json.decode(data, type=Record) if data else None


def _missing(response_id: str, param: str | None = None) -> ApiError:
    problem = f'there is no response "{shorten(response_id)}": it was not stored, or has expired'
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return ApiError(404, code, problem, param)
