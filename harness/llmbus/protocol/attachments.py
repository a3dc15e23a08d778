"""How a request names an image or a document, and the limits on those."""

import binascii
import re
from typing import NamedTuple

from llmbus.protocol.errors import RequestError
from llmbus.protocol.values import shorten

MAX_IMAGE_BYTES = 20 << 20
MAX_FILE_BYTES = 50 << 20  # This limits a PDF, and so any blob.
MAX_PIXELS = 100_000_000
MAX_SIDE = 100_000  # Scaling a picture takes memory in proportion to its longer side.
MAX_IMAGES = 256  # This limits the images and rendered pages of one request, and its files.
MAX_PAGES = 2000  # This limits the pages of one request that are read as text.
MAX_ATTACHED_BYTES = 256 << 20  # This limits all the files of one request.

BLOB = re.compile(r"blob:([0-9a-f]{64})")
_DATA_URL = re.compile(r"(?i)\s*data:[^,]{0,256};base64,")
_RANGE = re.compile(r"(\d{1,9})(?:(-)(\d{1,9})?)?")
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")
_PIECE = 1 << 20  # Base64 is decoded in pieces, between which other threads get the GIL.


class Attachment(NamedTuple):
    """An image or a document in a content part."""

    source: str  # This is `blob:SHA256`, a `data:` URL or base64.
    pages: str | None = None  # This is a selection such as "1-3,7". None means all.

    @property
    def blob(self) -> str | None:
        return found[1] if (found := BLOB.fullmatch(self.source)) else None

    @property
    def is_link(self) -> bool:
        return "://" in self.source[:32]

    def inline_bytes(self) -> bytes:
        """Returns the bytes of a source that is no blob. A URL or a path is never followed."""
        header = _DATA_URL.match(self.source)
        encoded = self.source[header.end() if header else 0 :].translate(_URL_SAFE).rstrip("=")
        encoded += "=" * (-len(encoded) % 4)
        pieces = (encoded[at : at + _PIECE] for at in range(0, len(encoded), _PIECE))
        try:
            return b"".join(binascii.a2b_base64(piece, strict_mode=True) for piece in pieces)
        except ValueError:
            cure = "llmbus fetches no URL and opens no path, so send the file's bytes"
            problem = f'"{shorten(self.source)}" is not base64, a data: URL or blob:SHA256'
            raise RequestError("bad_request", f"{problem}; {cure}") from None


def select_pages(selection: str | None, count: int) -> list[int]:
    """Returns the pages that a selection such as "1-3,7,9-" names, of a file that has `count`."""
    pages: list[int] = []
    for part in "".join((selection or "1-").replace("–", "-").split()).split(","):
        found = _RANGE.fullmatch(part)
        first = int(found[1]) if found else 0
        last = int(found[3] or (count if found[2] else first)) if found else 0
        if not 1 <= first <= last <= count:
            problem = f'"{shorten(part)}" names no page of a file that has {count}'
            raise RequestError("bad_request", f"{problem}; write pages such as 1-3,7")
        if len(pages) + last - first >= MAX_PAGES:
            problem = f"over {MAX_PAGES:,} pages are asked for"
            raise RequestError("too_large", f"{problem}; choose fewer with pages")
        pages += range(first, last + 1)
    return pages
