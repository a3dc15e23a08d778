"""Hashes the beginnings of a request, so that it can go to a worker that has one of them cached.

A worker tells the queue the hashes of what it has answered, and exchange.lua looks those of a new
request up. They are of the text as it was sent, so nothing is rendered or tokenized. A hash is only
a hint: the worker's own prefix cache still compares the tokens.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from llmbus.protocol import Message, Reply, Request
from llmbus.protocol.requests import ContentPart

_LEAST_BYTES = 64  # A shorter prefix hardly fills one page of the cache.
_LEAST_POWER = 9
_MOST_ENDS = 4


class _Piece(NamedTuple):
    data: bytes
    is_end: bool = False  # Another request is likely to part from this one just here.


def prefix_hashes(request: Request) -> list[str]:
    """Returns the hashes of a request's beginnings, with the longest first."""
    return _hashes(request, list(_pieces(request)))


def next_turn_hash(request: Request, reply: Reply) -> str:
    """Returns the hash of a conversation with this reply, which its next turn will begin with."""
    if reply.history:  # That turn will bring this rendered text in place of the messages.
        return "".join(_hashes(request, [_Piece(reply.history.encode(), True)])[:1])
    if request.op or request.prompt is not None:
        return ""
    answer = _message_pieces(Message("assistant", reply.text))
    return "".join(_hashes(request, [*_pieces(request), *answer])[:1])


def _pieces(request: Request) -> Iterator[_Piece]:
    if request.op:
        return
    if request.history:
        yield _Piece(request.history.encode(), True)
    elif request.system or request.tools:
        yield _Piece(msgspec.json.encode([request.system, request.tools]), True)
    if request.prompt is not None:
        yield _Piece(msgspec.json.encode(request.prompt), True)
        return
    images = [ContentPart("image_url", image_url=source) for source in request.images or ()]
    for message in request.messages or [Message("user", [*images, request.text or ""])]:
        yield from _message_pieces(message)


def _message_pieces(message: Message) -> Iterator[_Piece]:
    """Leaves out thinking and calls, which clients send back in forms of their own."""
    yield _Piece(message.role.encode() + b"\0")
    for part in message.content if isinstance(message.content, list) else [message.content or ""]:
        if isinstance(part, str) or part.type == "text":
            yield _Piece((part if isinstance(part, str) else part.text).encode())
        else:  # A picture's name is short, but it stands for many tokens.
            yield _Piece(msgspec.json.encode(part).ljust(_LEAST_BYTES), True)
    yield _Piece(b"\0", message.role != "tool")


def _hashes(request: Request, pieces: list[_Piece]) -> list[str]:
    """Hashes up to the first end and the last few, and up to each length that is a power of two.

    The ends find a system text and a conversation's earlier turn. The powers of two find at least
    half of any other shared prefix, such as a document before a question.
    """
    text = memoryview(b"".join(piece.data for piece in pieces))
    if len(text) < _LEAST_BYTES:
        return []
    ends, length = [], 0
    for piece in pieces:
        length += len(piece.data)
        if piece.is_end and length >= _LEAST_BYTES:
            ends.append(length)
    powers = (1 << bits for bits in range(_LEAST_POWER, len(text).bit_length()))
    # A collision only sends a request to another worker, so a fast checksum is enough.
    checksum = zlib.crc32(f"{request.cache_salt!r}{request.adapter!r}".encode())
    hashes, start = [], 0
    for end in sorted({*ends[:1], *ends[-_MOST_ENDS:], *powers}):
        checksum, start = zlib.crc32(text[start:end], checksum), end
        hashes.append(f"{end}:{checksum:x}")
    return hashes[::-1]
