"""Opens the bytes of an image or a PDF as pages, without decoding any.

`images.py` and `pdfs.py` do the reading. Each is imported with the first file of its kind.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Protocol

from llmbus.media.pictures import Picture
from llmbus.protocol import RequestError
from llmbus.protocol.attachments import MAX_FILE_BYTES, MAX_IMAGE_BYTES, MAX_PIXELS, MAX_SIDE

if TYPE_CHECKING:
    from PIL.Image import Image

HEAD_BYTES = 1029  # So many bytes tell a file's kind. A PDF may begin with 1,024 of anything.
_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "PDF": rb".*%PDF-",
}
# These are never read. They are known only so that an error can name them.
_FOREIGN = {
    "an AVIF image": rb"....ftypavi[fs]",
    "a HEIC image": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "a JPEG XL image": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a JPEG 2000 image": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "an SVG drawing": rb".*<svg[\s>]",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "a ZIP archive or an Office document": rb"PK\x03\x04",
    "empty": rb"\Z",
}


class _Pages(Protocol):
    """The reader of one file. Pages count from 1, and every method may raise RequestError."""

    count: int

    def sizes(self, pages: Sequence[int]) -> list[tuple[int, int]]: ...

    def decode(self, page: int) -> "Image": ...

    def texts(self, pages: Sequence[int]) -> list[str]: ...


@dataclass(frozen=True, eq=False)
class MediaFile:
    """An opened file, for any thread. An image has one page, and a TIFF or a PDF may have more."""

    data: bytes = field(repr=False)
    blob: str
    is_pdf: bool
    _reader: _Pages

    @property
    def pages(self) -> int:
        return self._reader.count

    def pictures(self, pages: Sequence[int]) -> list[Picture]:
        """Returns those pages, which count from 1. Raises RequestError for one too large."""
        pictures = []
        for page, (width, height) in zip(pages, self._reader.sizes(pages), strict=True):
            if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
                what = f"page {page}" if self.pages > 1 else "the image"
                limits = f"{MAX_PIXELS:,} in all or {MAX_SIDE:,} a side"
                problem = f"{what} has {width:,} by {height:,} pixels, which is over {limits}"
                raise RequestError("too_large", f"{problem}; scale it down")
            pictures.append(Picture(self.blob, page, width, height, partial(self._decode, page)))
        return pictures

    def texts(self, pages: Sequence[int]) -> list[str]:
        """Returns the text layers of a PDF's pages. Raises RequestError for one that has none."""
        return self._reader.texts(pages)

    def _decode(self, page: int) -> "Image":
        """Being a method, this keeps the file open for as long as any of its pictures lives."""
        return self._reader.decode(page)


def kind_of(data: bytes) -> str | None:
    """Returns the format that a file's first bytes show, if it is one that can be read."""
    return _first_match(_SIGNATURES, data)


def open_media(data: bytes) -> MediaFile:
    """Tells the kind of a file by its bytes. Raises RequestError if it cannot be read."""
    if not (kind := kind_of(data)):
        found = _first_match(_FOREIGN, data) or "neither an image nor a PDF that llmbus can read"
        *others, last = _SIGNATURES
        cure = f"send it as {', '.join(others)} or {last}"
        raise RequestError("unsupported", f"the file is {found}; {cure}")
    # A scanner puts a whole document into one TIFF file.
    limit = MAX_FILE_BYTES if kind in ("PDF", "TIFF") else MAX_IMAGE_BYTES
    if len(data) > limit:
        problem = f"the {kind} file has {len(data):,} bytes, which is over {limit:,}"
        raise RequestError("too_large", f"{problem}; scale it down, or split it")
    blob = hashlib.sha256(data).hexdigest()
    if kind == "PDF":
        from llmbus.media.pdfs import PdfPages

        return MediaFile(data, blob, True, PdfPages(data, blob))
    from llmbus.media.images import ImagePages

    return MediaFile(data, blob, False, ImagePages(data, kind))


def _first_match(signatures: dict[str, bytes], data: bytes) -> str | None:
    head = data[:HEAD_BYTES]
    return next((name for name, each in signatures.items() if re.match(each, head, re.S)), None)
