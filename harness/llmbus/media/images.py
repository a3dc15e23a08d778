"""Reads an image file with Pillow, and gives each page as a viewer shows it on white paper."""

import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from PIL import ExifTags, Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from llmbus.cpu_pools import check_deadline
from llmbus.protocol import RequestError
from llmbus.protocol.attachments import MAX_PAGES, MAX_PIXELS

_Tag = ExifTags.Base
# `Image.open` would try other formats too, and warn of sizes that are within our limit.
_FORMATS: dict[str, type[ImageFile]] = {
    "PNG": PngImageFile,
    "JPEG": JpegImageFile,  # Of a phone's MPO file, this reads the main picture.
    "WebP": WebPImageFile,
    "GIF": GifImageFile,
    "TIFF": TiffImageFile,
    "BMP": BmpImageFile,
}
_UPRIGHT = {  # The key is EXIF's orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = 5, 6, 7, 8
_THUMBNAIL_OR_MASK = 0b101  # These are bits of a TIFF frame's NewSubfileType.
# A fax has 204 by 98 dots an inch. A smaller ratio than these does no harm, and a larger is a lie.
_LEAST_STRETCH, _MOST_STRETCH = 1.1, 5.0


class _Page(NamedTuple):
    frame: int
    size: tuple[int, int]  # This is the size of the upright picture.
    turn: Image.Transpose | None


class ImagePages:
    """The pages of a TIFF file, or else the one picture, which is an animation's first frame."""

    def __init__(self, data: bytes, kind: str) -> None:
        """Reads only headers."""
        self._data = data
        self._kind = kind
        with self._opened() as image:
            if isinstance(image, TiffImageFile):
                self._pages = _tiff_pages(image)
            else:
                if isinstance(image, PngImageFile) and (exif := _late_exif(data)):
                    image.info.setdefault("exif", exif)
                orientation = _orientation(image)
                size = _turned(image.size, orientation)
                self._pages = [_Page(0, size, _UPRIGHT.get(orientation))]
        self.count = len(self._pages)

    def sizes(self, pages: Sequence[int]) -> list[tuple[int, int]]:
        return [self._pages[page - 1].size for page in pages]

    def decode(self, page: int) -> Image.Image:
        frame, size, turn = self._pages[page - 1]
        with self._opened() as image:
            image.seek(frame)
            picture = _opaque_rgb(image)
            if turn is not None:
                picture = picture.transpose(turn)
            if picture.size != size:
                picture = picture.resize(size, Image.Resampling.BILINEAR)
        picture.info = {}  # Whoever found an orientation here would turn the picture again.
        return picture

    def texts(self, pages: Sequence[int]) -> list[str]:
        raise RequestError("unsupported", "an image has no text layer; serve a model that sees")

    @contextmanager
    def _opened(self) -> Iterator[ImageFile]:
        """Opens the file anew, so that threads share nothing and no pixels stay in memory."""
        try:
            with _FORMATS[self._kind](io.BytesIO(self._data)) as image:
                yield image
        except RequestError:
            raise
        except Image.DecompressionBombError:
            problem = f"the image has over {MAX_PIXELS:,} pixels"
            raise RequestError("too_large", f"{problem}; scale it down") from None
        except MemoryError:
            raise RequestError("too_large", "memory ran out with it; scale it down") from None
        except Exception as error:  # Pillow's parsers raise whatever a damaged file leads them to.
            problem = f"the {self._kind} file is damaged or of a rare kind ({str(error)[:100]})"
            raise RequestError("bad_request", f"{problem}; save it again") from None


def _orientation(image: ImageFile) -> int:
    with suppress(Exception):  # A picture is still good if its metadata is damaged.
        # PNG's own method would decode the picture, to look behind it.
        return int(Image.Image.getexif(image).get(_Tag.Orientation, 1))
    return 1


def _late_exif(png: bytes) -> bytes | None:
    """Returns a PNG's EXIF even if it follows the pixels, where ImageMagick writes it."""
    if (start := png.rfind(b"eXIf")) < 0:
        return None
    end = start + 4 + int.from_bytes(png[start - 4 : start])
    is_chunk = zlib.crc32(png[start:end]).to_bytes(4) == png[end : end + 4]
    return png[start + 4 : end] if is_chunk else None


def _turned(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation in _SIDEWAYS else size


def _tiff_pages(image: TiffImageFile) -> list[_Page]:
    pages: list[_Page] = []
    previews: list[_Page] = []
    for frame in range(2 * MAX_PAGES + 1):  # Each page may have a thumbnail.
        check_deadline()
        try:
            image.seek(frame)
        except EOFError:
            return pages or previews[:1]
        # Pillow turns a TIFF page as it loads it.
        page = _Page(frame, _turned(_with_square_pixels(image), _orientation(image)), None)
        is_preview = image.tag_v2.get(_Tag.NewSubfileType, 0) & _THUMBNAIL_OR_MASK
        (previews if is_preview else pages).append(page)
        if len(pages) > MAX_PAGES:
            break
    raise RequestError("too_large", f"the TIFF file has over {MAX_PAGES:,} pages; split it")


def _with_square_pixels(image: TiffImageFile) -> tuple[int, int]:
    """Returns the size of a page as it is stored, with its coarser axis stretched."""
    tags = image.tag_v2
    width, height = tags[_Tag.ImageWidth], tags[_Tag.ImageLength]
    if min(width, height) < 1:
        raise ValueError("a page has no pixels")
    with suppress(LookupError, TypeError, ValueError, ZeroDivisionError):
        ratio = float(tags[_Tag.XResolution]) / float(tags[_Tag.YResolution])
        if _LEAST_STRETCH <= ratio <= _MOST_STRETCH:
            return width, round(height * ratio)
        if _LEAST_STRETCH <= 1 / ratio <= _MOST_STRETCH:
            return round(width / ratio), height
    return width, height


def _opaque_rgb(image: ImageFile) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return _grey_in_8_bits(image).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image.convert("RGBA")
    # Programs on Windows often leave the fourth byte of every pixel at zero.
    if isinstance(image, BmpImageFile) and not layer.getchannel("A").getbbox():
        return layer.convert("RGB")
    paper = Image.new("RGB", layer.size, "white")
    paper.paste(layer, mask=layer)
    return paper


def _grey_in_8_bits(image: ImageFile) -> Image.Image:
    """Scales deep grey. Pillow would clip it, which leaves a scan almost all white."""
    if not image.mode.startswith("I;16"):  # Floats and signed or 32-bit integers have no set range.
        floats = image.convert("F")
        low, high = floats.getextrema()
        assert isinstance(low, float) and isinstance(high, float)
        low, high = min(low, 0), max(high, 1)
        return floats.point(lambda value: (value - low) * (255 / (high - low)) + 0.5).convert("L")
    tags = getattr(image, "tag_v2", {})
    white = (1 << tags.get(_Tag.BitsPerSample, (16,))[0]) - 1
    greys = [min(255, round(255 * value / white)) for value in range(1 << 16)]
    if tags.get(_Tag.PhotometricInterpretation) == 0:  # This says that zero is white.
        greys = [255 - grey for grey in greys]
    if "transparency" in image.info:
        greys[image.info["transparency"]] = 255
    return image.convert("I").point(greys, "L")
