"""Stores the files of `/v1/files` in Redis: a JSON record, and the content as a list of pieces."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from importlib import resources
from typing import Any, BinaryIO

import msgspec
from msgspec.structs import asdict

from llmbus.client import BusError
from llmbus.client.records import GatewayRedis
from llmbus.gateway.batches.memory_limit import OUT_OF_MEMORY_ADVICE, UPLOAD_RESERVES, free_bytes
from llmbus.gateway.bodies import Json
from llmbus.gateway.errors import ApiError
from llmbus.gateway.paging import new_id
from llmbus.gateway.record_formats import check_format, is_newer
from llmbus.gateway.record_index import RecordIndex
from llmbus.protocol.values import shorten

FORMAT = 1
MAX_FILE_BYTES = 200 << 20
MAX_STORED_BYTES = 2 << 30  # Uploads are refused once all files add up to this.
MAX_FILES = 10_000
DEFAULT_LIFETIME_SECONDS = 7 * 86_400
# With its header, a piece fills one of the size classes of Redis's allocator.
PIECE_BYTES = (256 << 10) - 64
_UNFINISHED_SECONDS = 15  # The pieces of an upload expire this soon if its gateway dies.
_PLACE_SECONDS = 3600
_UPLOAD, _PUBLISH = (
    (resources.files(__package__) / name).read_text("utf-8")
    for name in ("upload.lua", "publish.lua")
)


class FileRecord(msgspec.Struct, kw_only=True):
    """A file's description. Apart from `format`, it is OpenAI's file object."""

    format: int = FORMAT
    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    object: str = "file"
    status: str = "processed"

    @property
    def place(self) -> tuple[int, str]:
        """Returns what files are sorted by."""
        return self.created_at, self.id

    def public(self) -> Json:
        return {name: value for name, value in asdict(self).items() if name != "format"}


class FileStore:
    def __init__(self, records: GatewayRedis) -> None:
        self._records = records
        self._keys = records.keys
        self._index = RecordIndex(records, records.keys.files)

    async def upload(
        self, content: BinaryIO, size: int, filename: str, purpose: str, seconds: int
    ) -> FileRecord:
        """Stores a new file for so many seconds. A failed upload leaves nothing behind."""
        stored = await self.all()
        if len(stored) >= MAX_FILES or size + sum(each.bytes for each in stored) > MAX_STORED_BYTES:
            limit = f"{MAX_FILES:,} files of {MAX_STORED_BYTES:,} bytes in all"
            raise ApiError(413, "too_large", f"the limit is {limit}; delete some files first")
        now, name = new_id("file-")
        times: dict[str, Any] = {"created_at": now, "expires_at": now + seconds}
        file = FileRecord(id=name, bytes=size, filename=filename, purpose=purpose, **times)
        try:
            if not (await self._put_pieces(file, content) and await self.publish(file)):
                raise BusError(f"Redis lost a part of {name} while it was being uploaded")
        except BaseException:
            with contextlib.suppress(BusError):  # If this fails too, the pieces expire.
                await asyncio.shield(self.delete(file))
            raise
        return file

    async def publish(self, file: FileRecord) -> bool:
        """Makes stored pieces a listed file, or moves its expiry.

        Returns False if they have gone.
        """
        keys = self._keys.file(file.id), self._keys.file_content(file.id), self._keys.files
        values = file.id, msgspec.json.encode(file), file.bytes, file.expires_at, int(time.time())
        return bool(await self._records.run(lambda r: r.eval(_PUBLISH, len(keys), *keys, *values)))

    async def get(self, name: str) -> FileRecord:
        key = self._keys.file(name)
        if data := name.isascii() and await self._records.run(lambda redis: redis.get(key)):
            check_format(data, FORMAT, "file")
            return msgspec.json.decode(data, type=FileRecord)
        raise ApiError(404, "not_found", f'there is no file "{shorten(name)}", or it has expired')

    async def all(self) -> list[FileRecord]:
        """Returns every file that this release can read, the newest first."""
        found = await self._index.read(lambda pipeline, name: pipeline.get(self._keys.file(name)))
        known = (data for data in found if not is_newer(data, FORMAT))
        files = (msgspec.json.decode(data, type=FileRecord) for data in known)
        return sorted(files, key=lambda file: file.place, reverse=True)

    async def content(self, file: FileRecord) -> AsyncIterator[bytes]:
        key, size, number = self._keys.file_content(file.id), 0, 0
        while size < file.bytes:
            piece = await self._records.run(lambda redis: redis.lindex(key, number))  # noqa: B023
            if piece is None:
                raise ApiError(404, "not_found", f"{file.id} was deleted while it was being read")
            size, number = size + len(piece), number + 1
            yield piece

    async def delete(self, file: FileRecord) -> None:
        keys = self._keys.file(file.id), self._keys.file_content(file.id)
        await self._records.run(lambda redis: redis.delete(*keys))
        await self._index.remove(file.id)

    async def keep_place(self, file: FileRecord) -> None:
        """Notes for a while where a deleted file stood in the list."""
        key = self._keys.deleted_file(file.id)
        with contextlib.suppress(BusError):  # Deleting must work in a Redis that is full.
            await self._records.run(lambda r: r.set(key, file.created_at, ex=_PLACE_SECONDS))

    async def place_of(self, name: str) -> tuple[int, str] | None:
        """Returns the place of a file that was lately deleted, or None for any other name."""
        key = self._keys.deleted_file(name)
        created_at = name.isascii() and await self._records.run(lambda redis: redis.get(key))
        return (int(created_at), name) if created_at else None

    async def _put_pieces(self, file: FileRecord, content: BinaryIO) -> bool:
        """Stores the content, and returns False if Redis lost the earlier pieces meanwhile.

        Free memory is measured before each piece, since others may be uploading too.
        """
        key, number, left = self._keys.file_content(file.id), 0, file.bytes
        while piece := await asyncio.to_thread(content.read, PIECE_BYTES):
            if left > (free := await free_bytes(self._records, UPLOAD_RESERVES)):
                fits = max(0, int(free) + file.bytes - left)
                problem = f"the file has {file.bytes:,} bytes, and Redis has room for {fits:,}"
                raise ApiError(
                    413,
                    "too_large",
                    f"{problem} beside its requests; {OUT_OF_MEMORY_ADVICE}",
                    "file",
                )
            values = key, number, piece, _UNFINISHED_SECONDS
            if not await self._records.run(lambda r: r.eval(_UPLOAD, 1, *values)):  # noqa: B023
                return False
            number, left = number + 1, left - len(piece)
        return True
