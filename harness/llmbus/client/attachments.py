"""Turns a caller's images and documents into content parts, and their bytes into blobs.

A message names each file by its hash, so that its bytes travel once and are parsed as JSON never.
"""

import base64
import hashlib
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec

from llmbus.protocol import RequestError
from llmbus.protocol.attachments import MAX_ATTACHED_BYTES, MAX_FILE_BYTES, Attachment

if TYPE_CHECKING:
    from PIL.Image import Image

Source: TypeAlias = "str | os.PathLike[str] | bytes | Image | Blob"
ATTACHING_OPTIONS = "images", "files", "pages"
SOURCE_FIELDS = {"image_url": "url", "file": "file_data"}  # These are by the type of a part.


class Blob:
    """The bytes of a file with their SHA-256. It may stand in a content part for a `data:` URL."""

    def __init__(self, data: bytes) -> None:
        if len(data) > MAX_FILE_BYTES:
            problem = f"a file has over {MAX_FILE_BYTES:,} bytes"
            raise RequestError("too_large", f"{problem}; scale it down, or split it")
        self.data = data
        self.name = hashlib.sha256(data).hexdigest()

    def as_url(self) -> str:
        return f"data:application/octet-stream;base64,{base64.b64encode(self.data).decode()}"


def read_source(source: Source) -> "Blob | str":
    """Reads a path, or saves a Pillow image. A `data:` URL or a blob's name stays as it is."""
    if isinstance(source, Blob) or (
        isinstance(source, str) and source.startswith(("data:", "blob:"))
    ):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return Blob(bytes(source))
    if isinstance(source, str | os.PathLike):
        return read_blob(source)
    if not hasattr(source, "getexif"):
        kinds = "a path, bytes or a Pillow image"
        raise RequestError("bad_request", f"an image must be {kinds}, not {type(source).__name__}")
    # TIFF holds every mode as it is, and PNG alone holds a palette's transparency.
    kind, saved = "PNG" if source.mode in ("P", "L", "RGB", "RGBA") else "TIFF", io.BytesIO()
    source.save(saved, kind, exif=source.getexif(), compress_level=1)
    return Blob(saved.getvalue())


def with_attachments(messages: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    """Returns the messages with the options' `images` and `files` before the user's last words."""
    pages = {"pages": options["pages"]} if options.get("pages") else {}
    parts: list[Any] = [
        {"type": "image_url", "image_url": {"url": read_source(each)}}
        for each in _listed(options.get("images"))
    ]
    parts += [
        {"type": "file", "file": {"file_data": read_source(each), **pages}}
        for each in _listed(options.get("files"))
    ]
    if not parts:
        return list(messages)
    last = _as_mapping(messages[-1]) if messages else {}
    if last.get("role") != "user":
        raise RequestError("bad_request", "images and files go with a last message by the user")
    words = last.get("content") or []
    parts += [{"type": "text", "text": words}] if isinstance(words, str) else words
    return [*messages[:-1], {**last, "content": parts}]


def as_references(messages: Sequence[Any]) -> tuple[list[Any], dict[str, bytes]]:
    """Returns the messages with `blob:SHA256` for each of their files, and the files' bytes."""
    blobs: dict[str, bytes] = {}

    def referring(part: Any, role: object) -> Any:
        fields = _as_mapping(part)
        kind = fields.get("type")
        if not isinstance(kind, str) or kind not in SOURCE_FIELDS:
            return part
        key, inner = SOURCE_FIELDS[kind], fields.get(kind)
        inner = _as_mapping(inner) or {key: inner}
        if isinstance(source := inner.get(key), str) and not Attachment(source).blob:
            if role == "tool" and Attachment(source).is_link:  # The worker makes a note of it.
                return part
            source = Blob(Attachment(source).inline_bytes())
        if not isinstance(source, Blob):
            return part
        blobs[source.name] = source.data
        return {**fields, kind: {**inner, key: f"blob:{source.name}"}}

    converted = []
    for message in messages:
        fields = _as_mapping(message)
        if isinstance(content := fields.get("content"), list | tuple):
            parts = [referring(part, fields.get("role")) for part in content]
            converted.append({**fields, "content": parts})
        else:
            converted.append(message)
    if sum(map(len, blobs.values())) > MAX_ATTACHED_BYTES:
        problem = f"the request's files have over {MAX_ATTACHED_BYTES:,} bytes"
        raise RequestError("too_large", f"{problem}; send fewer at once")
    return converted, blobs


def read_blob(path: "str | os.PathLike[str]") -> Blob:
    """Reads a file. Raises RequestError if it is missing, unreadable or too large."""
    if "://" in str(path):
        raise RequestError("bad_request", f"llmbus fetches no URL; download {path} first")
    try:
        with Path(path).expanduser().open("rb") as file:
            return Blob(file.read(MAX_FILE_BYTES + 1))
    except (OSError, ValueError, RuntimeError) as error:  # The last is for ~ with no such user.
        cause = getattr(error, "strerror", error)
        raise RequestError("bad_request", f"cannot read {str(path)[:200]}: {cause}") from None


def _listed(sources: Any) -> Sequence[Source]:
    """Takes one source for a list of one, as a caller may well write."""
    return () if sources is None else sources if isinstance(sources, list | tuple) else [sources]


def _as_mapping(value: object) -> Mapping[str, Any]:
    if isinstance(value, msgspec.Struct):
        return {k: v for k, v in msgspec.structs.asdict(value).items() if v is not None}
    return value if isinstance(value, Mapping) else {}
