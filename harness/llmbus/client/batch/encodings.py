"""How a text was saved."""

import codecs
import io
import re
from functools import partial
from itertools import islice
from typing import BinaryIO

import chardet

from llmbus.protocol import LlmbusError

_SAMPLE_BYTES = 1 << 16
_MOST_NAMED = 6
_FOREIGN_WORD = re.compile(r"\w{0,12}?([^\x00-\x7f])\S{0,12}")

codecs.register_error("llmbus.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def find_encoding(file: BinaryIO, name: str) -> str:
    """The likeliest. It reads `file`, goes back to its start, and raises if that is not text."""
    return next(iter(_readings(file, name)))


def certain_encoding(file: BinaryIO, name: str) -> str:
    """Only Unicode proves itself. The bytes of one code page are as valid in a dozen others."""
    readings = _readings(file, name)
    if is_unicode(likeliest := next(iter(readings))):
        return likeliest
    by_excerpt: dict[str, list[str]] = {}
    for encoding, text in readings.items():
        words = {word[1]: word[0] for word in _FOREIGN_WORD.finditer(text)}  # one for each letter
        by_excerpt.setdefault(" ".join(islice(words.values(), 3)), []).append(encoding)
    choices = [
        f"{_usual(names)} for {excerpt!r}"
        for excerpt, names in islice(by_excerpt.items(), _MOST_NAMED)
    ]
    cure = f"save it as UTF-8, or pass the --encoding that reads right: {', '.join(choices)}"
    raise LlmbusError(f"{name} is not UTF-8; {cure}")


def _usual(names: list[str]) -> str:
    """Among encodings that read alike, Windows' code pages are those that spreadsheets save."""
    return " or ".join(sorted(name for name in names if name.startswith("cp125"))) or names[0]


def _readings(file: BinaryIO, name: str) -> dict[str, str]:
    """A sample's text in each encoding that it may have, the likeliest first."""
    head = file.read(_SAMPLE_BYTES)
    file.seek(0)
    blocks = iter(partial(file.read, _SAMPLE_BYTES), b"")
    sample = next((block for block in blocks if not block.isascii()), head)
    file.seek(0)
    # A log's colours and an old program's end mark would make a short text look binary.
    sample = sample.replace(b"\x1b[", b"  ").removesuffix(b"\x1a")
    # The two that are left out would take ordinary ASCII, such as "~{", for their escapes.
    found = chardet.detect_all(
        sample, ignore_threshold=True, compat_names=False, exclude_encodings=("hz", "utf-7")
    )
    if not found[0]["encoding"]:
        raise LlmbusError(f"{name} is not text, but {found[0]['mime_type']}; convert it to text")
    readings = {e: sample.decode(e, "replace") for each in found if (e := each["encoding"])}
    is_ascii = readings[found[0]["encoding"]].encode() == sample
    return {"utf-8": ""} if is_ascii else readings


def is_unicode(encoding: str) -> bool:
    return encoding.lower().startswith("utf")


def as_text(file: BinaryIO, encoding: str) -> io.TextIOWrapper:
    """Bytes that are no text become a lone surrogate, by which their row is known."""
    return io.TextIOWrapper(file, encoding, "llmbus.mark")
