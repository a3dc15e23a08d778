"""Stores each response in Redis as one JSON record: its request and, in the end, its result."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from llmbus.client import BusError, Reply
from llmbus.client.links import Event
from llmbus.client.raw import RawClient
from llmbus.gateway.batches.memory_limit import OUT_OF_MEMORY_ADVICE, OUTPUT_RESERVES, free_bytes
from llmbus.gateway.bodies import Json
from llmbus.gateway.errors import ApiError, encode
from llmbus.gateway.models import ModelRegistry
from llmbus.gateway.record_formats import check_format
from llmbus.protocol import Chunk
from llmbus.protocol.values import shorten
from llmbus.redis.blobs import SENDING_SECONDS

# A record of format 1 has only a head and a conversation. It reads as one whose result is still in
# the worker's reply. Before format 3, a message's content was always a string.
FORMAT = 3

_REPLACE = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return false end
return redis.call('SET', KEYS[1], ARGV[2], 'KEEPTTL')
"""


class ResponseRecord(msgspec.Struct):
    """A stored response. `head` has the fields that it repeats from its request.

    Earlier releases wrote these records too, so the names of the fields must not change.
    """

    head: Json
    conversation: list[Json]
    format: int = FORMAT

    # Only a background response has the next three.
    request: Json | None = None  # The worker's request is kept while it may be restarted.
    attempt: int = 0
    # It was queued between these times, in milliseconds of Redis's clock.
    sent_within: tuple[int, int] | None = None

    chunks: list[Chunk] = []  # These are kept so that a later stream has the same events.
    reply: Reply | None = None

    def request_id(self, attempt: int | None = None) -> str:
        """Returns the id of the worker's request for an attempt, by default the current one."""
        attempt = self.attempt if attempt is None else attempt
        return f"{self.head['id']}.{attempt}" if attempt else str(self.head["id"])


def result_of(events: Sequence[Event]) -> Json:
    """Returns the fields to set on a record whose response has ended with these events."""
    chunks = [replace(event, id=None) for event in events if isinstance(event, Chunk)]
    return {"chunks": chunks, "reply": events[-1], "request": None}


@dataclass
class StoredResponse:
    """A response's record as this gateway last saw it, with the means to update it.

    `data` is the record's stored bytes, against which an update does a compare-and-set.
    """

    client: RawClient
    record: ResponseRecord
    data: bytes = b""
    # These are the files that came with its request. The record only names them.
    blobs: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return str(self.record.head["id"])

    async def save(self, lifetime: int) -> None:
        """Writes the record, to expire `lifetime` seconds after the response was created."""
        self.data = data = encode(self.record)
        seconds = max(1, lifetime - int(time.time() - self.record.head["created_at"]))
        if self.blobs:
            await self._keep_blobs(seconds)
        await self.client.records.run(lambda redis: redis.set(self._key, data, ex=seconds))

    async def _keep_blobs(self, seconds: int) -> None:
        """Keeps them a little longer than the record, for a turn that has just read that."""
        records, blobs = self.client.records, self.client.blobs
        if await free_bytes(records, OUTPUT_RESERVES) < 0:
            raise BusError(f"Redis has no room to keep a response's files; {OUT_OF_MEMORY_ADVICE}")
        await records.run(lambda _: blobs.put(self.blobs, seconds + SENDING_SECONDS))

    async def change(self, **fields: Any) -> bool:
        """Updates fields. If another gateway wrote first, reloads instead and returns False."""
        record = replace(self.record, format=FORMAT, **fields)
        values = self._key, self.data, (data := encode(record))
        if await self.client.records.run(lambda redis: redis.eval(_REPLACE, 1, *values)):
            self.record, self.data = record, data
            return True
        await self.reload()
        return False

    async def reload(self) -> bool:
        """Reads the record again, and returns whether it changed. Raises a 404 if it has gone."""
        if not (found := await read(self.client, self.id)):
            raise not_found(self.id)
        has_changed = found.data != self.data
        self.record, self.data = found.record, found.data
        return has_changed

    async def delete(self) -> None:
        """Deletes the replies and then the record, so that a failed delete can be sent again."""
        await self.forget_replies()
        await self.client.records.run(lambda redis: redis.delete(self._key))

    async def forget_replies(self) -> None:
        await self.client.forget(*map(self.record.request_id, range(self.record.attempt + 1)))

    @property
    def _key(self) -> str:
        return self.client.records.keys.response(self.id)


async def find(models: ModelRegistry, response_id: str, param: str | None = None) -> StoredResponse:
    """Looks for a response in every queue, and raises a 404 if none has it."""
    await models.clients.find_new()
    for client in models.clients.values() if response_id.isascii() else ():
        if stored := await read(client, response_id):
            return stored
    raise not_found(response_id, param)


async def read(client: RawClient, response_id: str) -> StoredResponse | None:
    key = client.records.keys.response(response_id)
    if not (data := await client.records.run(lambda redis: redis.get(key))):
        return None
    check_format(data, FORMAT, "response")
    return StoredResponse(client, msgspec.json.decode(data, type=ResponseRecord), data)


def not_found(response_id: str, param: str | None = None) -> ApiError:
    problem = f'there is no response "{shorten(response_id)}": it was not stored, or has expired'
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return ApiError(404, code, problem, param)
