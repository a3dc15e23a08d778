"""Files in Redis: a description, and the content as a list of pieces."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, BinaryIO

import msgspec

from llmbus.client.records import Records
from llmbus.gateway.batches.index import Index
from llmbus.gateway.errors import ApiError
from llmbus.protocol.values import shorten

MAX_FILE_BYTES = 200 << 20
MAX_STORED_BYTES = 2 << 30  # of all files, beyond which no more is uploaded
MAX_FILES = 10_000
KEPT_SECONDS = 7 * 86_400  # unless a caller says
PIECE_BYTES = 256 << 10
_UNFINISHED_SECONDS = 3600  # for what a gateway that died had stored of an upload


class File(msgspec.Struct, kw_only=True):
    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    object: str = "file"
    status: str = "processed"


class Files:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._keys = records.keys
        self._index = Index(records, records.keys.files)

    async def upload(self, content: BinaryIO, size: int, filename: str, seconds: int) -> File:
        stored = await self.all()
        if len(stored) >= MAX_FILES or size + sum(each.bytes for each in stored) > MAX_STORED_BYTES:
            limit = f"{MAX_FILES:,} files of {MAX_STORED_BYTES:,} bytes in all"
            raise ApiError(413, "too_large", f"the limit is {limit}; delete some files first")
        name, now = f"file-{secrets.token_hex(12)}", int(time.time())
        key, count = self._keys.file_content(name), 0
        while piece := await asyncio.to_thread(content.read, PIECE_BYTES):
            await self._put_piece(key, count, piece)
            count += 1
        times: dict[str, Any] = {"created_at": now, "expires_at": now + seconds}
        await self.publish(
            file := File(id=name, bytes=size, filename=filename, purpose="batch", **times)
        )
        return file

    async def publish(self, file: File) -> None:
        """Makes a file of the pieces that are there, or moves its expiry. It may be done again."""

        async def write(redis: Any) -> None:
            await redis.expireat(self._keys.file_content(file.id), file.expires_at)
            await redis.set(
                self._keys.file(file.id), msgspec.json.encode(file), exat=file.expires_at
            )

        await self._index.add(file.id, file.expires_at)
        await self._records.run(write)

    async def get(self, name: str) -> File:
        key = self._keys.file(name)
        if data := name.isascii() and await self._records.run(lambda redis: redis.get(key)):
            return msgspec.json.decode(data, type=File)
        raise ApiError(404, "not_found", f'there is no file "{shorten(name)}", or it has expired')

    async def all(self) -> list[File]:
        """The newest first."""
        found = await self._index.read(lambda pipeline, name: pipeline.get(self._keys.file(name)))
        files = (msgspec.json.decode(data, type=File) for data in found)
        return sorted(files, key=lambda file: (file.created_at, file.id), reverse=True)

    async def content(self, file: File) -> AsyncIterator[bytes]:
        key, size, number = self._keys.file_content(file.id), 0, 0
        while size < file.bytes:
            piece = await self._records.run(lambda redis: redis.lindex(key, number))  # noqa: B023
            if piece is None:
                raise ApiError(404, "not_found", f"{file.id} was deleted while it was being read")
            size, number = size + len(piece), number + 1
            yield piece

    async def delete(self, file: File) -> None:
        keys = self._keys.file(file.id), self._keys.file_content(file.id)
        await self._records.run(lambda redis: redis.delete(*keys))
        await self._index.remove(file.id)

    async def _put_piece(self, key: str, number: int, piece: bytes) -> None:
        async def write(redis: Any) -> None:
            if await redis.llen(key) == number:  # or an earlier try has reached Redis after all
                await redis.rpush(key, piece)
            await redis.expire(key, _UNFINISHED_SECONDS)

        await self._records.run(write)
