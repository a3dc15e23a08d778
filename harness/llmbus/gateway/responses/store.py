"""What Redis keeps of a response: a record of its request here, and the worker's own reply."""

import json
import time
from dataclasses import dataclass

from llmbus.client.relay import Relay
from llmbus.gateway.bodies import Json
from llmbus.gateway.errors import ApiError, encode
from llmbus.gateway.models import Models, Route
from llmbus.gateway.responses.writing import Writer
from llmbus.keys import FORMAT
from llmbus.protocol.values import shorten


@dataclass(frozen=True)
class Record:
    head: Json
    conversation: list[Json]
    format: int = FORMAT


async def save(route: Route, record: Record) -> None:
    """It expires before the reply can, so a record without a reply is of a request that waits."""
    records, data = route.client.records, encode(vars(record))
    key = records.keys.response(record.head["id"])
    seconds = max(1, route.reply_ttl - int(time.time() - record.head["created_at"]))
    await records.run(lambda redis: redis.set(key, data, ex=seconds))


async def find(models: Models, response_id: str, param: str | None = None) -> tuple[Relay, Record]:
    for client in models.clients.values() if response_id.isascii() else ():
        key = client.records.keys.response(response_id)
        if data := await client.records.run(lambda redis, key=key: redis.get(key)):  # type: ignore[misc]
            return client, Record(**json.loads(data))
    problem = f'there is no response "{shorten(response_id)}": it was not stored, or has expired'
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    raise ApiError(404, code, problem, param)


async def response_of(client: Relay, record: Record) -> Json:
    writer = Writer(record.head)
    writer.catch_up(await client.so_far(record.head["id"]))
    return writer.response()


async def delete(client: Relay, response_id: str) -> None:
    key = client.records.keys.response(response_id)
    await client.records.run(lambda redis: redis.delete(key))
