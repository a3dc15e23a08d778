"""Splits a message into its fields, each still JSON, so that it is measured before it is built.

Four bytes of JSON can take two hundred as Python objects. So nothing here makes an object, or
takes a step in Python, for each value.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate

import msgspec
from msgspec import Raw

from llmbus.protocol.requests import MAX_DEPTH, MAX_ID_LENGTH
from llmbus.protocol.values import shorten

END_BYTES = 4096  # at either end of a message that cannot be parsed, where its id is looked for
TOO_DEEP = f"the message is nested more than {MAX_DEPTH} levels deep"

_FIELDS = msgspec.json.Decoder(dict[str, Raw])
# Stand-ins for the two escapes that would mislead a search. UTF-8 has no such bytes.
_BACKSLASH, _QUOTE, _SEPARATOR = b"\xff\xff", b"\xfe\xfe", b"\xfd"
_HIGH, _LOW = rb"[dD][89abAB]\w\w", rb"[dD][c-fC-F]\w\w"
# It begins with a literal, which makes the search many times as fast.
_HALF_A_PAIR = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))
_ID = re.compile(rb'"id"\s*:\s*("(?:[^"\\]|\\.){1,%d}")' % (6 * MAX_ID_LENGTH))
_ID_SEARCH_BYTES = 1 << 20  # each id that is tried costs a pass over the message
_OPENING = re.compile(rb'[^"{}\[\]]*+\{\s*')  # behind any byte-order mark, comment or fence
_OPEN, _CLOSE = b"\x01", b"\xff"  # as signed bytes, what a bracket adds to the depth
_AS_STEPS = bytes.maketrans(b"[{]}", 2 * _OPEN + 2 * _CLOSE)
_ALL_ELSE = bytes(set(range(256)) - set(b'{}[]"'))
_CONTROL = re.compile(rb"[\x00-\x1f]")
_BLOCK_BYTES = 32 << 10
_AS_ZEROS = bytes.maketrans(b"123456789E", b"000000000e")
_AS_LINES = bytes.maketrans(b"[]{}:,", b"\n" * 6)
_SOME_LINES = re.compile(rb"(?s).{1,%d}[^\n]*" % _BLOCK_BYTES)


def split(data: bytes) -> dict[str, Raw]:
    """Raises ValueError."""
    try:
        text = data.decode(json.detect_encoding(data)).strip().strip("\ufeff\x00\x1a").encode()
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not UTF-8 or UTF-16; save the text as UTF-8"
        raise ValueError(problem) from None
    if not text:
        raise ValueError("the message is not JSON (it is empty)")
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
    containers = strings = 0
    for value in values:
        marks = _marks(bytes(value))
        containers += _outside_strings(marks).count(_OPEN)
        strings += marks.count(b'"') // 2
    return containers, strings


def check_numbers(value: bytes) -> None:
    """Raises ValueError for one such as 1e999, which would fail every reader of the channel."""
    shapes = value.translate(_AS_ZEROS, b"+")
    if b"0e000" in shapes or b"0" * 200 in shapes:
        for lines in _SOME_LINES.finditer(_outside_strings(_masked(value)).translate(_AS_LINES)):
            msgspec.json.Decoder().decode_lines(lines[0])


def find_id(head: bytes, tail: bytes = b"") -> str | None:
    """The id of a message that cannot be parsed; never one of a nested object.

    With a `tail`, what lay between the two is unknown.
    """
    head, tail = head.replace(b"\0", b""), tail.replace(b"\0", b"")
    end = tail or head
    tries = max(2, _ID_SEARCH_BYTES // (1 + len(head)))
    first = list(_ID.finditer(head, 0, END_BYTES))[:tries]
    last = list(_ID.finditer(end, max(0, len(end) - END_BYTES)))[-tries:]
    for found in first + last:
        data = found.string
        before = data[: found.start()] if data is head else None
        after = data[found.end() :] if data is end else None
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            name = msgspec.json.decode(found[1], type=str)
            if len(name) <= MAX_ID_LENGTH and _is_outermost(before, after):
                return name
    return None


def _is_outermost(before: bytes | None, after: bytes | None) -> bool:
    """Of the field between the two. The damage may lie on either side, so both have a say."""
    if before is not None and _OPENING.fullmatch(before):
        return True
    opened, left_over = _balance(before), _balance(after)
    if before is None or opened is None:
        return left_over == -1
    # A message that was cut short closes less than it opened, but none closes more.
    return opened == 1 and bool(_OPENING.match(before)) and (left_over or 0) >= -1


def _balance(text: bytes | None) -> int | None:
    """Brackets opened less brackets closed; unknown where a quote is missing."""
    if text is None or (marks := _marks(text)).count(b'"') % 2:
        return None
    steps = _outside_strings(marks)
    return steps.count(_OPEN) - steps.count(_CLOSE)


def _mended(text: bytes) -> bytes:
    """Escapes raw newlines in strings. Half an emoji, left by a client that cut it, is U+FFFD."""
    blocks = []
    for parts, strings in _at_quotes(_HALF_A_PAIR.sub(rb"\\ufffd", _masked(text))):
        joined = _SEPARATOR.join(parts[strings::2])
        if _CONTROL.search(joined):
            for control in range(32):
                joined = joined.replace(bytes([control]), b"\\u%04x" % control)
            parts[strings::2] = joined.split(_SEPARATOR)
        blocks.append(b'"'.join(parts))
    return b"".join(blocks).replace(_QUOTE, b'\\"').replace(_BACKSLASH, b"\\\\")


def _masked(text: bytes) -> bytes:
    if b"\\" not in text:  # one byte is found much faster than two
        return text
    return text.replace(b"\\\\", _BACKSLASH).replace(b'\\"', _QUOTE)


def _at_quotes(text: bytes) -> Iterator[tuple[list[bytes], int]]:
    """Each block, split, and which of its parts is the first in a string.

    In blocks, since a part takes a hundred bytes to hold and join.
    """
    strings = 1
    for start in range(0, len(text), _BLOCK_BYTES):
        parts = text[start : start + _BLOCK_BYTES].split(b'"')
        yield parts, strings
        strings = (strings + len(parts) - 1) % 2


def _marks(text: bytes) -> bytes:
    """Its brackets as steps, and the quotes around its strings."""
    return _masked(text).translate(_AS_STEPS, _ALL_ELSE)


def _outside_strings(masked: bytes) -> bytes:
    blocks = _at_quotes(masked.replace(b'""', b""))
    return b"".join(b"".join(parts[1 - strings :: 2]) for parts, strings in blocks)


def _is_too_deep(text: bytes) -> bool:
    if text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return False
    depths = accumulate(memoryview(_outside_strings(_marks(text))).cast("b"))
    return MAX_DEPTH + 1 in depths
