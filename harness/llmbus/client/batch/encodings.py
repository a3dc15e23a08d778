"""Detects a text file's encoding, for the readers of batches and for `llmbus ask`."""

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
    """Returns the file's likeliest encoding, and rewinds it. Raises if it is not text."""
    return next(iter(_decodings(file, name)))


def certain_encoding(file: BinaryIO, name: str) -> str:
    """Returns the file's encoding if it is Unicode, and otherwise raises with the candidates.

    A code page is never guessed, since the bytes of one are just as valid in a dozen others.
    """
    decodings = _decodings(file, name)
    if is_unicode(likeliest := next(iter(decodings))):
        return likeliest
    by_excerpt: dict[str, list[str]] = {}
    for encoding, text in decodings.items():
        # Keep one word for each letter that is not ASCII.
        words = {word[1]: word[0] for word in _FOREIGN_WORD.finditer(text)}
        by_excerpt.setdefault(" ".join(islice(words.values(), 3)), []).append(encoding)
    choices = [
        f"{_preferred_names(names)} for {excerpt!r}"
        for excerpt, names in islice(by_excerpt.items(), _MOST_NAMED)
    ]
    cure = f"save it as UTF-8, or pass the --encoding that reads right: {', '.join(choices)}"
    raise LlmbusError(f"{name} is not UTF-8; {cure}")


def _preferred_names(names: list[str]) -> str:
    """Names encodings that decode alike. Windows' code pages win, as spreadsheets save those."""
    return " or ".join(sorted(name for name in names if name.startswith("cp125"))) or names[0]


def _decodings(file: BinaryIO, name: str) -> dict[str, str]:
    """Returns a sample of the file decoded in each possible encoding, the likeliest first."""
    head = file.read(_SAMPLE_BYTES)
    file.seek(0)
    blocks = iter(partial(file.read, _SAMPLE_BYTES), b"")
    sample = next((block for block in blocks if not block.isascii()), head)
    sample += file.read(4)  # The block may end inside its only character beyond ASCII.
    file.seek(0)
    # A log's colours and an old program's end mark would make a short text look binary.
    sample = sample.replace(b"\x1b[", b"  ").removesuffix(b"\x1a")
    # HZ and UTF-7 would take ordinary ASCII, such as "~{", for their escapes.
    found = chardet.detect_all(
        sample, ignore_threshold=True, compat_names=False, exclude_encodings=("hz", "utf-7")
    )
    if not found[0]["encoding"]:
        raise LlmbusError(f"{name} is not text, but {found[0]['mime_type']}; convert it to text")
    decodings = {e: sample.decode(e, "replace") for each in found if (e := each["encoding"])}
    is_ascii = decodings[found[0]["encoding"]].encode() == sample
    return {"utf-8": ""} if is_ascii else decodings


def is_unicode(encoding: str) -> bool:
    return encoding.lower().startswith("utf")


def as_text(file: BinaryIO, encoding: str) -> io.TextIOWrapper:
    """Opens the file as text. Invalid bytes become a lone surrogate, which marks their row."""
    return io.TextIOWrapper(file, encoding, "llmbus.mark")
