"""Opens the images and documents of a request, before `plan.py` makes its prompt.

Only headers are read here. A picture is decoded when the engine needs its embeddings, which it does
not if an earlier request has shown it.
"""

import asyncio
import dataclasses
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import replace
from redis.exceptions import ResponseError

from llmbus.cpu_pools import CpuPools
from llmbus.media.files import MediaFile, open_media
from llmbus.media.pictures import Picture
from llmbus.protocol import Message, ParsedRequest, Request, RequestError
from llmbus.protocol.attachments import (
    MAX_ATTACHED_BYTES,
    MAX_FILE_BYTES,
    MAX_IMAGES,
    MAX_PAGES,
    Attachment,
    select_pages,
)
from llmbus.protocol.requests import OPENED, ContentPart, unreadable_note
from llmbus.redis.blobs import Blobs
from llmbus.redis.connections import REDIS_ERRORS, permanent_problem
from llmbus.retrying import retry
from llmbus.text.images import NAME, ImageMarkup

T = TypeVar("T")

HISTORY_SECONDS = 3600  # A history's pictures are kept this long after its latest turn.
_TEXT_ONLY = "this model reads only text, so it takes no image; serve one that sees"
# Work of these sizes starts in the pool for medium work, and in that for slow work.
_MEDIUM, _SLOW = 64 << 10, 1 << 20


class _ExpiredError(RequestError):
    """A blob has gone, so its sender can mend the request."""


class AttachmentReader:
    """Reads the attachments of each request. Only a model that sees has an `ImageMarkup`."""

    def __init__(
        self, blobs: Blobs, cpu_pools: CpuPools, markup: ImageMarkup | None, history_seconds: int
    ) -> None:
        """The pictures in a reply's `history` are kept for `history_seconds`, which may be 0."""
        self.blobs = blobs
        self.cpu_pools = cpu_pools
        self.sees = markup is not None
        self._markup = markup
        self._history_seconds = history_seconds
        # A batch asks for each page of a document apart, and those requests share one copy of it.
        self._in_use = WeakValueDictionary[str, MediaFile]()
        self._documents = deque[MediaFile](maxlen=2)  # These stay open between two requests.
        self._opening = WeakValueDictionary[str, asyncio.Lock]()

    async def read(
        self, incoming: ParsedRequest, warnings: list[str]
    ) -> tuple[ParsedRequest, Mapping[str, Picture]]:
        """Returns the request with each file as text, or as parts that name one of the pictures."""
        request = incoming.request
        history = request.history or ""
        earlier = self._markup.named_in(history) if self._markup else set()
        if not self._markup and NAME.search(history):
            warnings.append("the history names an image that this model cannot see")
        if not (earlier or request.images or any(map(_has_attachments, request.messages or ()))):
            return incoming, {}
        opened = _OpenedFiles(self, warnings)
        for blob, page in earlier:
            await opened.parts(Attachment(f"blob:{blob}", page), f"page {page} in the history")
        request = _with_images_as_parts(request)
        messages = [await opened.message(message) for message in request.messages or ()]
        if self._history_seconds and request.keeps_history and opened.pictures:
            await _patiently(partial(self._keep_for_history, opened))
        request = replace(request, messages=messages or None)
        # The pages' text or tokens are more work than the size of the message shows.
        size = max(incoming.size, _SLOW if opened.pages else _MEDIUM)
        return dataclasses.replace(incoming, request=request, size=size), opened.pictures

    async def _keep_for_history(self, opened: "_OpenedFiles") -> None:
        """Waits for no room, since only answering requests can empty a Redis that is full."""
        try:
            await self.blobs.put_for_history(opened.bytes_by_blob(), self._history_seconds)
        except ResponseError as error:
            opened.warnings.append(f"Redis did not keep the history's pictures: {error}")

    async def open_blob(self, blob: str, size: int) -> MediaFile:
        """Fetches and opens a blob of which Redis has `size` bytes, unless it is open already."""
        async with self._opening.setdefault(blob, asyncio.Lock()):
            if (file := self._in_use.get(blob)) and len(file.data) == size:
                return file
            if (data := await _patiently(partial(self.blobs.get, blob))) is None:
                problem = f"blob:{blob[:12]}... has expired, or was never stored for this queue"
                raise _ExpiredError("bad_request", f"{problem}; send the file again")
            file = await self.cpu_pools.run(_MEDIUM, partial(open_media, data))
            if file.blob != blob:
                raise RequestError("bad_request", "its bytes have another SHA-256 than its name")
            self._in_use[blob] = file
            if file.pages > 1:
                self._documents.append(file)
            return file


class _OpenedFiles:
    """The files of one request, with the counts that its limits apply to."""

    def __init__(self, reader: AttachmentReader, warnings: list[str]) -> None:
        self._reader = reader
        self._files: dict[str, MediaFile] = {}
        self._attachments = self._images = self.pages = self._bytes = 0
        self.pictures: dict[str, Picture] = {}
        self.warnings = warnings

    def bytes_by_blob(self) -> dict[str, bytes]:
        return {file.blob: file.data for file in self._files.values()}

    async def message(self, message: Message) -> Message:
        if not _has_attachments(message):
            return message
        parts: list[ContentPart | str] = []
        for part in message.content or ():
            if isinstance(part, str) or part.type == "text":
                parts.append(part)
                continue
            self._attachments += 1
            try:
                parts += await self.parts(part.attachment(), f"attachment {self._attachments}")
            except RequestError as error:
                # An agent sends its results again on every turn, so a refusal would end it.
                can_be_mended = isinstance(error, _ExpiredError) or error.code == "too_large"
                if message.role != "tool" or can_be_mended or error.code == "internal":
                    raise
                self.warnings += [error.message] if error.code == "bad_request" else []
                parts.append(unreadable_note(part.type))
        return replace(message, content=parts)

    async def parts(self, attachment: Attachment, label: str) -> list[ContentPart]:
        """Returns a part for each page. An error is given the attachment's `label`."""
        try:
            file = await self._open(attachment)
            pages = select_pages(attachment.pages, file.pages)
            if self._reader.sees:
                return await self._as_pictures(file, pages)
            return await self._as_text(file, pages)
        except RequestError as error:
            raise type(error)(error.code, f"{label}: {error}") from None

    async def _as_pictures(self, file: MediaFile, pages: list[int]) -> list[ContentPart]:
        self._images += len(pages)
        _check_limit(self._images, MAX_IMAGES, "images and pages")
        pictures = await self._reader.cpu_pools.run(_MEDIUM, lambda: file.pictures(pages))
        self.pictures |= {picture.name: picture for picture in pictures}
        return [ContentPart(OPENED, picture.name) for picture in pictures]

    async def _as_text(self, file: MediaFile, pages: list[int]) -> list[ContentPart]:
        if not file.is_pdf:
            raise RequestError("unsupported", _TEXT_ONLY)
        self.pages += len(pages)
        _check_limit(self.pages, MAX_PAGES, "pages")
        texts = await self._reader.cpu_pools.run(_SLOW, lambda: file.texts(pages))
        return [ContentPart(text=f"{text}\n") for text in texts]

    async def _open(self, attachment: Attachment) -> MediaFile:
        if file := self._files.get(attachment.source):
            return file
        _check_limit(len(self._files) + 1, MAX_IMAGES, "files")
        if attachment.blob:
            file = await self._fetch(attachment.blob)
        else:
            pools = self._reader.cpu_pools
            file = await pools.run(_MEDIUM, lambda: open_media(attachment.inline_bytes()))
        self._files[attachment.source] = file
        return file

    async def _fetch(self, blob: str) -> MediaFile:
        size = await _patiently(partial(self._reader.blobs.size, blob))
        self._bytes += size
        _check_limit(size, MAX_FILE_BYTES, "bytes in one file")
        _check_limit(self._bytes, MAX_ATTACHED_BYTES, "bytes in its files")
        return await self._reader.open_blob(blob, size)


async def _patiently(command: Callable[[], Awaitable[T]]) -> T:
    """Outlasts an outage of Redis, as the request itself does."""

    def is_outage(error: Exception) -> bool:
        if isinstance(error, REDIS_ERRORS) and (problem := permanent_problem(error)):
            raise RequestError("internal", f"the worker cannot read a blob: {problem}") from None
        return isinstance(error, REDIS_ERRORS)

    return await retry(lambda _: command(), is_outage)


def _has_attachments(message: Message) -> bool:
    parts = message.content if isinstance(message.content, list) else ()
    return any(not isinstance(part, str) and part.type != "text" for part in parts)


def _with_images_as_parts(request: Request) -> Request:
    """Returns the request with its `images` and its `text` as one message, the images first."""
    if not request.images:
        return request
    images = [ContentPart("image_url", image_url=source) for source in request.images]
    messages = [Message("user", [*images, request.text or ""])]
    return replace(
        request, text=None, images=None, messages=messages, history=request.history or ""
    )


def _check_limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise RequestError("too_large", f"a request may have {most:,} {what}; send less at once")
