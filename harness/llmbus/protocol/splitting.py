"""Splits a message into fields that are still JSON, so that `parsing.py` can measure them first.

Four bytes of JSON can take two hundred as Python objects. So nothing here makes an object, or runs
Python code, for each value: the work is done by the methods of `bytes`.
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

# The id of a message that cannot be parsed is looked for within this many bytes of either end.
END_BYTES = 4096
TOO_DEEP = f"the message is nested more than {MAX_DEPTH} levels deep"

_FIELDS = msgspec.json.Decoder(dict[str, Raw])
# The first two replace the escapes that would mislead a search for quotes. UTF-8 has no such bytes.
_BACKSLASH, _QUOTE, _SEPARATOR = b"\xff\xff", b"\xfe\xfe", b"\xfd"
_HIGH, _LOW = rb"[dD][89abAB]\w\w", rb"[dD][c-fC-F]\w\w"
# This finds half of a surrogate pair. It begins with a literal, which makes the search many times
# as fast.
_HALF_A_PAIR = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))
_ID = re.compile(rb'"id"\s*:\s*("(?:[^"\\]|\\.){1,%d}")' % (6 * MAX_ID_LENGTH))
_ID_SEARCH_BYTES = 1 << 20  # Each id that is tried costs a pass over the message.
# The opening brace may follow a byte-order mark, a comment or a code fence.
_OPENING = re.compile(rb'[^"{}\[\]]*+\{\s*')
_OPEN, _CLOSE = b"\x01", b"\xff"  # As signed bytes, these are what a bracket adds to the depth.
_AS_DEPTH_CHANGES = bytes.maketrans(b"[{]}", 2 * _OPEN + 2 * _CLOSE)
_ALL_ELSE = bytes(set(range(256)) - set(b'{}[]"'))
_CONTROL = re.compile(rb"[\x00-\x1f]")
_BLOCK_BYTES = 32 << 10
_AS_ZEROS = bytes.maketrans(b"123456789E", b"000000000e")
_AS_LINES = bytes.maketrans(b"[]{}:,", b"\n" * 6)
_SOME_LINES = re.compile(rb"(?s).{1,%d}[^\n]*" % _BLOCK_BYTES)


def split(data: bytes) -> dict[str, Raw]:
    """Returns the raw JSON of each field. Raises ValueError if `data` is not one JSON object."""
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
        return _FIELDS.decode(text := _repaired(text))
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
    """Returns how many lists and objects the JSON values hold, and how many strings."""
    containers = strings = 0
    for value in values:
        marks = _marks(bytes(value))
        containers += _outside_strings(marks).count(_OPEN)
        strings += marks.count(b'"') // 2
    return containers, strings


def check_numbers(value: bytes) -> None:
    """Raises ValueError for a number such as 1e999, which subscribers could not parse."""
    shapes = value.translate(_AS_ZEROS, b"+")
    if b"0e000" in shapes or b"0" * 200 in shapes:
        for lines in _SOME_LINES.finditer(_outside_strings(_masked(value)).translate(_AS_LINES)):
            msgspec.json.Decoder().decode_lines(lines[0])


def find_id(head: bytes, tail: bytes = b"") -> str | None:
    """Returns the id of a message that cannot be parsed, and never the id of a nested object.

    With a `tail`, the two arguments are the ends of a message whose middle is unknown.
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
    """Returns whether the field between `before` and `after` belongs to the outermost object.

    The damage may lie on either side, so both are consulted. None stands for unknown text.
    """
    if before is not None and _OPENING.fullmatch(before):
        return True
    opened, left_over = _balance(before), _balance(after)
    if before is None or opened is None:
        return left_over == -1
    # A message that was cut short closes less than it opened, but none closes more.
    return opened == 1 and bool(_OPENING.match(before)) and (left_over or 0) >= -1


def _balance(text: bytes | None) -> int | None:
    """Returns the brackets opened less those closed, or None if the text or a quote is missing."""
    if text is None or (marks := _marks(text)).count(b'"') % 2:
        return None
    brackets = _outside_strings(marks)
    return brackets.count(_OPEN) - brackets.count(_CLOSE)


def _repaired(text: bytes) -> bytes:
    """Escapes raw control characters in strings, and replaces half a surrogate pair with U+FFFD.

    A client that cuts a text inside an emoji leaves such a half.
    """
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
    """Hides escaped backslashes and quotes, so that every quote that is left delimits a string."""
    if b"\\" not in text:  # One byte is found much faster than two.
        return text
    return text.replace(b"\\\\", _BACKSLASH).replace(b'\\"', _QUOTE)


def _at_quotes(text: bytes) -> Iterator[tuple[list[bytes], int]]:
    """Yields each block split at its quotes, and the index of its first part inside a string.

    It works in blocks, since each part takes a hundred bytes to hold and join.
    """
    strings = 1
    for start in range(0, len(text), _BLOCK_BYTES):
        parts = text[start : start + _BLOCK_BYTES].split(b'"')
        yield parts, strings
        strings = (strings + len(parts) - 1) % 2


def _marks(text: bytes) -> bytes:
    """Returns only the quotes of `text`, and its brackets as _OPEN and _CLOSE."""
    return _masked(text).translate(_AS_DEPTH_CHANGES, _ALL_ELSE)


def _outside_strings(masked: bytes) -> bytes:
    blocks = _at_quotes(masked.replace(b'""', b""))
    return b"".join(b"".join(parts[1 - strings :: 2]) for parts, strings in blocks)


def _is_too_deep(text: bytes) -> bool:
    if text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return False
    depths = accumulate(memoryview(_outside_strings(_marks(text))).cast("b"))
    return MAX_DEPTH + 1 in depths
