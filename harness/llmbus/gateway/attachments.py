"""Makes blobs of a request's images and documents, for the queue that it goes to.

No file is opened here: the worker decides what it is, and whether its model can read it.
"""

import asyncio
from collections.abc import Mapping

from llmbus.client import RequestError
from llmbus.client.attachments import SOURCE_FIELDS, Blob
from llmbus.client.raw import RawClient
from llmbus.gateway.batches.files import FileStore
from llmbus.gateway.bodies import Json
from llmbus.gateway.errors import ApiError
from llmbus.gateway.models import ServedModel
from llmbus.protocol.attachments import MAX_ATTACHED_BYTES, MAX_FILE_BYTES, MAX_IMAGES, Attachment
from llmbus.protocol.requests import unreadable_note

_COPIED_SECONDS = 60  # A copy waits this long for its request's other files to be copied.


class Attachments:
    """Finds the bytes of files: in a request itself, in `/v1/files`, or in a queue's blobs."""

    def __init__(self, files: FileStore, clients: Mapping[str, RawClient]) -> None:
        self._files = files
        self._clients = clients
        # A small request can name large files, so only one such file is in memory at a time.
        self._copying = asyncio.Lock()

    async def resolve(self, messages: list[Json], model: ServedModel, seconds: int = 0) -> None:
        """Changes the source of each file in `messages` to a `Blob`, or to `blob:SHA256`.

        The client stores a `Blob` with its request. A blob that is only named is in the model's
        queue on return, and is kept for at least `seconds`.
        """
        if not (parts := _parts_to_send(messages, model)):
            return
        if len(parts) > MAX_IMAGES:
            problem = f"a request may have {MAX_IMAGES} images and files"
            raise ApiError(413, "too_large", f"{problem}; send fewer at once")
        await asyncio.to_thread(_decode, parts)
        names = {name for part in parts if (name := _blob_named(part))}
        client, seconds = model.client, seconds + _COPIED_SECONDS
        await client.records.run(lambda _: client.blobs.extend(names, seconds))
        elsewhere = [name for name in names if not await _has_blob(client, name)]
        uploaded = [part for part in parts if "file_id" in part[part["type"]]]
        if elsewhere or uploaded:
            async with self._copying:
                await self._copy(elsewhere, uploaded, client, seconds)

    async def _copy(
        self, names: list[str], uploaded: list[Json], client: RawClient, seconds: int
    ) -> None:
        """Stores blobs of other queues, and the files that parts name by id, in a queue."""
        copied_bytes, sources = 0, dict[str, str]()

        async def store(data: bytes) -> str:
            nonlocal copied_bytes
            if (copied_bytes := copied_bytes + len(data)) > MAX_ATTACHED_BYTES:
                problem = f"the request's files have over {MAX_ATTACHED_BYTES:,} bytes"
                raise ApiError(413, "too_large", f"{problem}; send fewer at once")
            blob = await asyncio.to_thread(Blob, data)
            await client.records.run(lambda _: client.blobs.put({blob.name: data}, seconds))
            return f"blob:{blob.name}"

        for name in names:
            if data := await self._blob_of_any_queue(name):  # The worker reports one that has gone.
                await store(data)
        for part in uploaded:
            fields = part[part["type"]]
            if (file_id := fields.pop("file_id")) not in sources:
                sources[file_id] = await store(await self._uploaded(file_id))
            fields[SOURCE_FIELDS[part["type"]]] = sources[file_id]

    async def _blob_of_any_queue(self, name: str) -> bytes | None:
        for client in self._clients.values():
            if data := await client.records.run(lambda _: client.blobs.get(name)):  # noqa: B023
                return data
        return None

    async def _uploaded(self, file_id: str) -> bytes:
        file = await self._files.get(file_id)
        if file.bytes > MAX_FILE_BYTES:
            problem = f"{file.id} has over {MAX_FILE_BYTES:,} bytes"
            raise ApiError(413, "too_large", f"{problem}; scale it down, or split it")
        return b"".join([piece async for piece in self._files.content(file)])


def _parts_to_send(messages: list[Json], model: ServedModel) -> list[Json]:
    """Returns the parts that hold files.

    A tool's picture for a text model becomes the note that the worker would make of it, since an
    agent sends all its screenshots again on every turn.
    """
    is_blind, found = model.inputs is not None and "image" not in model.inputs, []
    for message in messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            if is_blind and part["type"] == "image_url" and message.get("role") == "tool":
                del part["image_url"]
                part.update(type="text", text=unreadable_note("image"))
            elif part["type"] in SOURCE_FIELDS and not _is_a_tools_link(part, message):
                found.append(part)
    return found


def _source_of(part: Json) -> object:
    return part[part["type"]].get(SOURCE_FIELDS[part["type"]])


def _is_a_tools_link(part: Json, message: Json) -> bool:
    """Returns whether a tool gave a URL, of which the worker makes a note."""
    source = _source_of(part)
    return message.get("role") == "tool" and isinstance(source, str) and Attachment(source).is_link


def _decode(parts: list[Json]) -> None:
    for number, part in enumerate(parts, 1):
        fields, key = part[part["type"]], SOURCE_FIELDS[part["type"]]
        if key in fields and not _blob_named(part):
            try:
                fields[key] = Blob(Attachment(fields[key]).inline_bytes())
            except RequestError as error:
                raise RequestError(error.code, f"attachment {number}: {error}") from None


def _blob_named(part: Json) -> str | None:
    source = _source_of(part)
    return Attachment(source).blob if isinstance(source, str) else None


async def _has_blob(client: RawClient, name: str) -> bool:
    return bool(await client.records.run(lambda r: r.exists(client.records.keys.blob(name))))
