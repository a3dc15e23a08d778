"""Translates the content parts of every HTTP API to a worker's, and collects them as messages.

A file stays as the caller gave it, until `attachments.py` has made a blob of it.
"""

from collections.abc import Iterable
from typing import Any

from llmbus.client.attachments import SOURCE_FIELDS
from llmbus.gateway.bodies import Json, checked, without_none
from llmbus.gateway.errors import bad_request, unsupported
from llmbus.protocol.requests import unreadable_note
from llmbus.protocol.values import shorten

Content = str | list[Json]  # It is a list of a worker's parts only if it holds a file.

_TEXT_PARTS = "text", "input_text", "output_text", "reasoning_text", "summary_text"
_FILE_PARTS = {
    **dict.fromkeys(["image_url", "input_image", "image"], "image_url"),
    **dict.fromkeys(["file", "input_file", "document"], "file"),
}
# Each API has its own names for these. A URL is taken here, and refused when it is decoded.
_SOURCES = "image_url", "file_data", "data", "url", "file_url"


def content_of(name: str, content: object, *, from_tool: bool = False) -> Content:
    """Returns a string or a list of content parts in a worker's form.

    Other media than images and documents are refused, unless they came `from_tool`. Then a note
    takes their place.
    """
    pieces: list[Content] = []
    for part in checked(name, [content] if isinstance(content, str) else content or [], list[Any]):
        match part:
            case str(text) | {"type": "refusal", "refusal": str(text)}:
                pieces.append(text)
            case {"text": str(text)} if part.get("type", "text") in _TEXT_PARTS:
                pieces.append(text)
            case {"type": "text", **rest} if not rest:
                pieces.append("")
            case {"type": str(kind)} if kind in _FILE_PARTS:
                pieces.append([_file_part(name, part)])
            case {"type": str(kind)} if kind not in _TEXT_PARTS and from_tool:
                pieces.append(unreadable_note(kind))
            case {"type": str(kind)} if kind not in _TEXT_PARTS:
                problem = f"{name} holds {shorten(kind)}"
                raise unsupported(f"{problem}, and only text, images and PDFs can be read", name)
            case _:
                raise bad_request(f"{name} has a part without text", name)
    return joined(pieces)


def text_of(name: str, content: object) -> str:
    """Returns the text of content that has no place for a file."""
    if isinstance(text := content_of(name, content), str):
        return text
    raise unsupported(f"{name} holds a file where only text can be; send it as the user", name)


def joined(pieces: list[Content]) -> Content:
    """Joins content as a worker joins parts, with a line break between two texts."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return "\n".join(texts)
    return [part for piece in pieces if piece for part in as_parts(piece)]


def as_parts(content: Content) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _file_part(name: str, part: Json) -> Json:
    """Returns a worker's part, but for one thing: a `file_id` may stand for its source."""
    kind = _FILE_PARTS[part["type"]]
    inner = part.get("source") or part.get(kind)
    fields = inner if isinstance(inner, dict) else part
    source = next(filter(None, map(fields.get, _SOURCES)), None)
    if source and isinstance(source, str):
        found = {SOURCE_FIELDS[kind]: source}
    elif isinstance(file_id := fields.get("file_id"), str):
        found = {"file_id": file_id}
    else:
        problem = f"{name} has a part of the type {part['type']} without a file"
        raise bad_request(f"{problem}; give it a data: URL, base64 or a file_id", name)
    if kind == "file":
        pages = fields.get("pages", part.get("pages"))
        found |= without_none({"filename": fields.get("filename"), "pages": pages})
    return {"type": kind, kind: found}


class MessageCollector:
    """Builds chat messages for an API that sends one message as several blocks or items."""

    def __init__(self, earlier: Iterable[Json] = ()) -> None:
        self._messages = list(earlier)
        self._open: dict[str, list[Any]] = {}  # These are the open message's pieces, by field.
        self._role: object = None

    def add(self, role: object, field: str, piece: object) -> None:
        """Adds a piece to the open message, or begins a new one if the role has changed."""
        if role != self._role:
            self.end_message()
        self._role = role
        self._open.setdefault(field, []).append(piece)

    def add_call(self, call_id: object, name: object, arguments: object) -> None:
        function = {"name": name, "arguments": arguments}
        self.add(
            "assistant", "tool_calls", {"id": call_id, "type": "function", "function": function}
        )

    def add_result(self, call_id: object, content: Content) -> None:
        self.end_message()
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def end_message(self) -> None:
        if self._open:
            message = {"role": self._role, "content": ""}
            for field, pieces in self._open.items():
                message[field] = (
                    pieces if field == "tool_calls" else joined(list(filter(None, pieces)))
                )
            self._messages.append(message)
        self._open = {}

    def messages(self) -> list[Json]:
        self.end_message()
        return self._messages
