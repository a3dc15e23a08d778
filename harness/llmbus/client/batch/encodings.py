"""How a text was saved."""

import codecs
import io
from functools import partial
from itertools import islice
from typing import BinaryIO

import chardet

from llmbus.protocol import LlmbusError

_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip archive; save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV",
    b"\x1f\x8b": "compressed; unpack it first",
    b"PAR1": "a Parquet file; save it as JSON Lines",
    b"%PDF-": "a PDF; extract its text first",
}
# Few enough to tell apart in a short file. The Latin code pages are not, so one stands for all.
_LIKELY = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "gb18030", "big5hkscs", "cp932", "cp949"),
)
_LINE_BYTES, _LINES = 4096, 200


def find_encoding(file: BinaryIO, name: str) -> str:
    """Reads `file`, and goes back to its start."""
    head = file.read(_LINE_BYTES)
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise LlmbusError(f"{name} is {what}")
    is_wide = head.strip(b"\0").count(0) > len(head) // 8
    sample = head if is_wide else _telling_lines(file)
    if sample and not is_wide and head[:1].isascii():
        sample = b"\n" + sample  # so that no later bytes pass for a byte order mark
    file.seek(0)
    return chardet.detect(sample, include_encodings=_LIKELY)["encoding"] or "utf-8"


def _telling_lines(file: BinaryIO) -> bytes:
    """Those that are not ASCII, however late they come. Among sound UTF-8, the rest are damage."""
    file.seek(0)
    pieces = iter(partial(file.readline, _LINE_BYTES), b"")
    lines = list(islice((line for line in pieces if not line.isascii()), _LINES))
    sound = [line for line in lines if line.decode(errors="ignore").encode() == line]
    return b"".join(sound if 2 * len(sound) >= len(lines) else lines)


def is_unicode(encoding: str) -> bool:
    return encoding.lower().startswith("utf")


def guessed(name: str, encoding: str) -> str | None:
    """What to tell the user, unless the encoding is beyond doubt."""
    return None if is_unicode(encoding) else f"{name} is not UTF-8, so it is read as {encoding}"


def as_text(file: BinaryIO, encoding: str) -> io.TextIOWrapper:
    """A byte that is no text becomes a lone surrogate, where the encoding allows that."""
    is_wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    return io.TextIOWrapper(file, encoding, "replace" if is_wide else "surrogateescape")
