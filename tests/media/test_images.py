"""Images as cameras and scanners save them, against pixels that numpy works out."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from llmbus.media.files import open_media
from llmbus.protocol import RequestError
from llmbus.protocol.attachments import MAX_IMAGE_BYTES

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
PHOTO = Image.fromarray(PIXELS)
KINDS = "PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP"
WHITE = [255, 255, 255]


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def read(data, page=1):
    [picture] = open_media(data).pictures([page])
    image = picture.decode()
    assert (image.mode, image.size) == ("RGB", (picture.width, picture.height))
    assert not image.getexif()
    return np.asarray(image)


def refusal(data):
    with pytest.raises(RequestError) as caught:
        read(data)
    return caught.value.code, caught.value.message


def oriented(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def tiff_of(*pages):
    """Each page is an image with its own options."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for image, options in pages:
            image.save(writer, "TIFF", **options)
            writer.newFrame()
        return file.getvalue()


@pytest.mark.parametrize("kind", KINDS)
def test_an_ordinary_picture_has_the_pixels_of_pillow(kind):
    data = saved(PHOTO, kind)
    assert np.array_equal(read(data), Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_every_orientation_comes_out_upright(kind):
    stored = read(saved(PHOTO, kind))
    across = stored.swapaxes(0, 1)
    upright = [stored, stored, stored[:, ::-1], stored[::-1, ::-1], stored[::-1]]
    upright += [across, across[:, ::-1], across[::-1, ::-1], across[::-1]]
    for orientation, expected in enumerate(upright):
        assert np.array_equal(read(saved(PHOTO, kind, exif=oriented(orientation))), expected)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_exif_behind_the_pixels_counts_and_damaged_exif_does_not():
    png, late = saved(PHOTO), chunk(b"eXIf", oriented(6).tobytes()[6:])
    assert np.array_equal(read(png[:-12] + late + png[-12:]), np.rot90(PIXELS, -1))
    for exif in b"Exif\0\0nonsense", oriented(6).tobytes()[:17]:
        assert np.array_equal(read(saved(PHOTO, exif=exif)), PIXELS)


def test_transparency_lies_on_white():
    layer = Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 51]]]))
    files = [saved(layer, kind, lossless=True) for kind in ("PNG", "WEBP", "TIFF")]
    for data in *files, saved(layer.convert("LA")), saved(layer.quantize()):
        assert read(data).tolist() == [[WHITE, [0] * 3, [204] * 3]]
    grey = Image.fromarray(np.uint8([[0, 9]]))
    for data in (
        saved(grey, transparency=0),
        saved(grey.convert("P"), "GIF", transparency=0),
        saved(grey.convert("RGB"), transparency=(0, 0, 0)),
        saved(Image.fromarray(np.uint16([[0, 9 * 257]])), transparency=0),
    ):
        assert read(data).tolist() == [[WHITE, [9] * 3]]


def test_a_bitmap_whose_alpha_was_never_set_is_opaque():
    header = struct.pack("<IiiHHI20x4I52x", 108, 1, 1, 1, 32, 3, 0xFF0000, 0xFF00, 0xFF, 0xFF << 24)
    data = b"BM" + struct.pack("<I4xI", 126, 122) + header + bytes([1, 2, 3, 0])
    assert read(data).tolist() == [[[3, 2, 1]]]


def test_grey_of_any_depth_keeps_its_shades():
    shades = np.array([[0, 51, 128, 255]])
    deep = Image.fromarray(np.uint16(shades * 257))
    big_endian = Image.frombytes("I;16B", (4, 1), (shades * 257).astype(">u2").tobytes())
    wide = map(Image.fromarray, [np.float32(shades / 255), np.int32(shades * 1000)])
    for data in saved(deep), *(saved(each, "TIFF") for each in (deep, big_endian, *wide)):
        assert np.array_equal(read(data), np.dstack([shades] * 3))
    photometric = struct.pack("<HHI", 262, 3, 1)
    zero_is_white = saved(deep, "TIFF").replace(photometric + b"\1", photometric + b"\0")
    assert np.array_equal(read(zero_is_white)[..., 0], 255 - shades)
    bits = Image.fromarray(shades > 100)
    for data in saved(bits), saved(bits, "BMP"), saved(bits, "TIFF", compression="group4"):
        assert read(data)[..., 0].tolist() == [[0, 0, 255, 255]]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_is_not_inverted(kind):
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    assert read(saved(red, kind))[0, 0].tolist() == pytest.approx([255, 0, 0], abs=2)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "MPO"])
def test_an_animation_or_a_phones_pair_is_its_first_picture(kind):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    data = saved(first, kind, save_all=True, append_images=[second], lossless=True)
    assert open_media(data).pages == 1
    assert read(data)[0, 0].tolist() == pytest.approx([255, 0, 0], abs=2)


def test_the_pages_of_a_tiff_file_differ_and_thumbnails_are_none():
    fax = Image.new("1", (204, 98), 1)
    data = tiff_of(
        (PHOTO, {"exif": oriented(6)}),
        (PHOTO.resize((2, 2)), {"tiffinfo": {254: 1}}),
        (fax, {"dpi": (204, 98), "compression": "group3"}),
        (PHOTO, {"dpi": (204, 196)}),
    )
    assert open_media(data).pages == 3
    assert np.array_equal(read(data, 1), np.rot90(PIXELS, -1))
    assert np.array_equal(read(data, 2), np.full((204, 204, 3), 255))
    assert np.array_equal(read(data, 3), PIXELS)


def test_limits_are_refused_from_the_header(monkeypatch):
    def claiming(width, height):
        png = saved(PHOTO)
        return png[:8] + chunk(b"IHDR", struct.pack(">II", width, height) + png[24:29]) + png[33:]

    setting = Image.MAX_IMAGE_PIXELS
    assert open_media(claiming(10_000, 10_000)).pictures([1])[0].width == 10_000
    for size in (10_001, 10_000), (2**31 - 1, 2**31 - 1):
        with pytest.raises(RequestError, match="pixels, which is over 100,000,000 in all"):
            open_media(claiming(*size)).pictures([1])
    gif = saved(PHOTO, "GIF")
    assert refusal(gif[:6] + b"\xff" * 4 + gif[10:])[0] == "too_large"
    assert refusal(saved(PHOTO) + bytes(MAX_IMAGE_BYTES))[0] == "too_large"
    assert refusal(saved(Image.new("1", (1, 100_001))))[0] == "too_large"
    monkeypatch.setattr("llmbus.media.images.MAX_PAGES", 2)
    assert refusal(tiff_of(*[(PHOTO, {})] * 3))[0] == "too_large"
    assert setting == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "a HEIC image"),
        (b"<?xml version='1.0'?>\n<svg xmlns=''/>", "an SVG drawing"),
        (saved(PHOTO, "EPS"), "PostScript"),
        (saved(PHOTO, "PPM"), "neither an image nor a PDF"),
        (b"BMW,Munich,1916\nAudi,Ingolstadt,1909\n", "neither an image nor a PDF"),
        (b"", "empty"),
    ],
    ids=range(6),
)
def test_other_formats_are_named_and_never_tried(data, named):
    code, message = refusal(data)
    assert code == "unsupported" and named in message and "send it as PNG, JPEG" in message


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_damage_gives_a_picture_or_a_request_error(kind):
    data, chance = saved(PHOTO.resize((40, 24)), kind, exif=oriented(6)), random.Random(0)
    code, message = refusal(data[: len(data) * 2 // 3])
    assert code == "bad_request" and "damaged" in message
    for _ in range(60):
        damaged = bytearray(data)
        damaged[chance.randrange(min(200, len(data)))] = chance.randrange(256)
        try:
            [picture] = open_media(bytes(damaged)).pictures([1])
            if picture.width * picture.height < 1e6:
                assert picture.decode().size == (picture.width, picture.height)
        except RequestError as error:
            assert error.code in ("bad_request", "too_large", "unsupported")
