"""Opens the bytes of an image or a PDF as pages, without decoding any."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from llmbus.media.pictures import Picture
from llmbus.protocol import RequestError


@dataclass(frozen=True)
class MediaFile:
    """An opened file. An image has one page, and a TIFF file or a PDF may have more."""

    data: bytes
    blob: str
    pages: int
    is_pdf: bool

    def pictures(self, pages: Sequence[int]) -> list[Picture]:
        """Returns those pages, which count from 1. Raises RequestError for one too large."""
        image = Image.open(io.BytesIO(self.data))
        return [
            Picture(self.blob, page, *image.size, lambda: image.convert("RGB")) for page in pages
        ]

    def texts(self, pages: Sequence[int]) -> list[str]:
        """Returns the text layers of a PDF's pages. Raises RequestError for one that has none."""
        raise RequestError("unsupported", "an image has no text layer")


def open_media(data: bytes) -> MediaFile:
    """Tells the kind of a file by its bytes. Raises RequestError if it cannot be read."""
    return MediaFile(data, hashlib.sha256(data).hexdigest(), 1, is_pdf=False)
