"""Splits a message into its fields, each still JSON, so that it is measured before it is built.

Four bytes of JSON can take two hundred as Python objects. So nothing here makes an object, or
takes a step in Python, for each value.
"""

import contextlib
import json
import re
from collections.abc import Iterable

import msgspec
from msgspec import Raw

from llmbus.protocol.requests import MAX_DEPTH, MAX_ID_LENGTH
from llmbus.protocol.values import shorten

END_BYTES = 4096  # at either end of a message that cannot be parsed, where its id is looked for
TOO_DEEP = f"the message is nested more than {MAX_DEPTH} levels deep"

_FIELDS = msgspec.json.Decoder(dict[str, Raw])
# Stand-ins for the two escapes that would mislead a search. UTF-8 has no such bytes.
_BACKSLASH, _QUOTE, _SEPARATOR = b"\xff\xff", b"\xfe\xfe", b"\xfd"
_HIGH, _LOW = rb"\\u[dD][89abAB]\w\w", rb"\\u[dD][c-fC-F]\w\w"
_HALF_A_PAIR = re.compile(rb"%b(?!%b)|(?<!%b)%b" % (_HIGH, _LOW, _HIGH, _LOW))
_ID = re.compile(rb'"id"\s*:\s*("(?:[^"\\]|\\.){1,%d}")' % (6 * MAX_ID_LENGTH))
_MOST_IDS = 4  # that are tried at each end
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_ALL_ELSE = bytes(set(range(256)) - set(b'{}[]"'))


def split(data: bytes) -> dict[str, Raw]:
    """Raises ValueError."""
    try:
        text = data.decode(json.detect_encoding(data)).strip().strip("\ufeff\x00\x1a").encode()
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not UTF-8 or UTF-16; save the text as UTF-8"
        raise ValueError(problem) from None
    if _is_too_deep(text):
        raise ValueError(TOO_DEEP)
    with contextlib.suppress(msgspec.DecodeError):
        return _FIELDS.decode(text)
    try:
        return _FIELDS.decode(text := _mended(text))
    except msgspec.ValidationError:
        kind = "a list" if text.startswith(b"[") else "a bare value"
        raise ValueError(f"the message must be one JSON object, not {kind}") from None
    except msgspec.DecodeError as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        if place := re.search(r"\(byte (\d+)\)", cause):
            near = text[max(0, int(place[1]) - 12) :][:24].decode(errors="ignore")
            cause = f"{cause[: place.start()]}at byte {place[1]}, near {near!r}"
        raise ValueError(f"the message is not JSON ({shorten(cause, 160)})") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def count(values: Iterable[Raw]) -> tuple[int, int]:
    """How many lists and objects they hold, and how many strings."""
    marks = _marks(b"".join(values))
    return _brackets(marks).count(b"["), marks.count(b'"') // 2


def find_id(head: bytes, tail: bytes = b"") -> str | None:
    """The id of a message that cannot be parsed; never one of a nested object.

    With a `tail`, what lay between the two is unknown.
    """
    head, tail = head.replace(b"\0", b""), tail.replace(b"\0", b"")
    last = max(END_BYTES, len(head) - END_BYTES)
    places = [(head, 0, END_BYTES), (tail, 0, len(tail)) if tail else (head, last, len(head))]
    for data, start, end in places:
        for found in list(_ID.finditer(data, start, end))[:_MOST_IDS]:
            before = _marks(data[: found.start()])
            if data is head and before.count(b'"') % 2 == 0:
                depth = _balance(before)
            else:  # past a gap or a stray quote, only what follows can tell
                depth = -_balance(_marks(data[found.end() :]))
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                if depth == 1 and len(name := msgspec.json.decode(found[1])) <= MAX_ID_LENGTH:
                    return str(name)
    return None


def _mended(text: bytes) -> bytes:
    """Escapes raw newlines in strings. Half an emoji, left by a client that cut it, is U+FFFD."""
    parts = _HALF_A_PAIR.sub(rb"\\ufffd", _masked(text)).split(b'"')
    strings = _SEPARATOR.join(parts[1::2])
    for control in range(32):
        strings = strings.replace(bytes([control]), b"\\u%04x" % control)
    if len(parts) > 1:
        parts[1::2] = strings.split(_SEPARATOR)
    return b'"'.join(parts).replace(_QUOTE, b'\\"').replace(_BACKSLASH, b"\\\\")


def _masked(text: bytes) -> bytes:
    return text.replace(b"\\\\", _BACKSLASH).replace(b'\\"', _QUOTE)


def _marks(text: bytes) -> bytes:
    """Its brackets, all made square, and the quotes around its strings."""
    return _masked(text).translate(_AS_SQUARE, _ALL_ELSE)


def _brackets(marks: bytes) -> bytes:
    """Those outside strings."""
    return b"".join(marks.replace(b'""', b"").split(b'"')[::2])


def _balance(marks: bytes) -> int:
    brackets = _brackets(marks)
    return brackets.count(b"[") - brackets.count(b"]")


def _is_too_deep(text: bytes) -> bool:
    if text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return False
    brackets = _brackets(_marks(text))
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
    return b"[]" in brackets or brackets.count(b"[") > MAX_DEPTH
