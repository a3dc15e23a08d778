"""Finds out how a text was saved."""

import codecs
import io
import re
from typing import BinaryIO

from llmbus.cli.terminal import remark
from llmbus.protocol import LlmbusError

_MARKS = {  # the longer ones first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip archive; save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV",
    b"\x1f\x8b": "compressed; unpack it first",
    b"PAR1": "a Parquet file; save it as JSON Lines",
    b"%PDF-": "a PDF; extract its text first",
}
UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` leaves of a bad byte
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")


def find_encoding(file: BinaryIO, name: str) -> str:
    """Reads `file`, and goes back to its start."""
    head = file.read(4096)
    file.seek(0)
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise LlmbusError(f"{name} is {what}")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"

    # A few bad bytes among good UTF-8 are damage, and fail their own rows only.
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    good = bad = 0
    while True:
        block = file.read(1 << 20)
        if not (text := decoder.decode(block, final=not block)).isascii():
            good, bad = good + _DECODED.subn("", text)[1], bad + UNDECODED.subn("", text)[1]
        if not block:
            break
    file.seek(0)
    if bad <= good:
        return "utf-8"
    remark(f"llmbus: {name} is not UTF-8, so it is read as Windows-1252")
    return "cp1252"


def decode(data: bytes, name: str) -> str:
    file = io.BytesIO(data)
    return io.TextIOWrapper(file, find_encoding(file, name), "replace").read()
