"""PDFs that are written by hand, so that their pixels and their text are known."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from llmbus.media import pdfs
from llmbus.media.files import open_media
from llmbus.protocol import RequestError
from tests.support.pdfs import FONT, encrypted, pdf, stream, words

RED, WHITE = (255, 0, 0), (255, 255, 255)
RED_CORNER = "1 0 0 rg 0 0 10 10 re f"  # This is at the bottom left.


def drawn(data, page=1):
    [picture] = open_media(data).pictures([page])
    image = picture.decode()
    assert (image.mode, image.size) == ("RGB", (picture.width, picture.height))
    return image


def refusal(work):
    with pytest.raises(RequestError) as caught:
        work()
    return f"{caught.value.code}: {caught.value.message}"


def test_a_page_is_drawn_upright_on_white_at_144_dpi():
    image = drawn(b"a mail's header\n" + pdf("", (RED_CORNER, (100.3, 50))), 2)
    assert (image.size, image.getpixel((5, 95)), image.getpixel((5, 5))) == ((201, 100), RED, WHITE)
    image = drawn(pdf(RED_CORNER, page="/Rotate 90 /CropBox [0 0 80 40]"))
    assert (image.size, image.getpixel((5, 5))) == ((80, 160), RED)


def test_a_large_page_is_drawn_smaller():
    poster, strip = open_media(pdf(("", (14400, 14400)), ("", (3, 14400)))).pictures([1, 2])
    assert (poster.width, poster.height, strip.width, strip.height) == (2829, 2829, 3, 10_000)


def test_forms_and_annotations_are_drawn_and_read():
    box = f"/Subtype /Form /BBox [0 0 100 50] {FONT}"
    place = "/Rect [0 0 100 50] /F 4"
    field = f"<< /Subtype /Widget /FT /Tx /T (name) /V (Ada) {place} /AP << /N 5 0 R >> >>"
    stamp = f"<< /Subtype /Stamp {place} /AP << /N 6 0 R >> >>"
    looks = stream(f"{words('Ada')} {RED_CORNER}", box), stream("0 0 1 rg 90 0 10 10 re f", box)
    form = {"page": "/Annots [3 0 R 4 0 R]", "catalog": "/AcroForm << /Fields [3 0 R] >>"}
    data = pdf("BT /F 12 Tf 10 38 Td (Name) Tj ET", more=[field, stamp, *looks], **form)
    image = drawn(data)
    assert (image.getpixel((5, 95)), image.getpixel((195, 95))) == (RED, (0, 0, 255))
    assert open_media(data).texts([1])[0].split() == ["Name", "Ada"]


def test_the_text_layer_or_the_page_that_has_none():
    two_lines = "BT /F 12 Tf 10 30 Td (cafe) Tj 0 -14 Td (two) Tj ET"
    file = open_media(pdf(words("one"), two_lines, "", RED_CORNER))
    assert (file.is_pdf, file.pages) == (True, 4)
    assert file.texts([2, 3, 1]) == ["cafe\ntwo", "", "one"]
    assert refusal(lambda: file.texts([1, 4])).startswith("unsupported: page 4 of the PDF has no")
    assert refusal(lambda: file.texts([3])).startswith("unsupported: page 3 of the PDF has no")


def test_only_a_password_for_opening_refuses():
    assert open_media(encrypted(words("free"), b"")).texts([1]) == ["free"]
    locked = encrypted(words("hidden"), b"secret")
    assert refusal(lambda: open_media(locked)).startswith("bad_request: the PDF is encrypted")


def test_a_damaged_file_or_page():
    for data in pdf(words("one"))[:60], b"%PDF-1.7\n", pdf():
        assert refusal(lambda data=data: open_media(data)).startswith("bad_request: the PDF is dam")
    file = open_media(pdf(words("one"), words("two")).replace(b" 5 0 R]", b" 9 0 R]"))
    assert file.texts([1]) == ["one"]
    for work in file.texts, file.pictures:
        assert "bad_request: page 2 of the PDF is damaged" in refusal(lambda work=work: work([2]))


def nested(depth):
    """A few kilobytes that draw 10 ** depth squares."""
    form = "/Subtype /Form /BBox [0 0 100 50] /Resources << /XObject << /X {} 0 R >> >>"
    forms = [stream("/X Do " * 10, form.format(4 + level)) for level in range(depth)]
    more = [*forms, stream(RED_CORNER, "/Subtype /Form /BBox [0 0 100 50]")]
    return pdf("/X Do", more=more, page="/Resources << /XObject << /X 3 0 R >> >>")


@pytest.mark.parametrize(("limit", "value"), [("CPU_SECONDS", 0.1), ("MEMORY_BYTES", 64 << 20)])
def test_a_page_that_passes_a_limit_fails_alone(monkeypatch, limit, value):
    assert drawn(nested(2)).getpixel((5, 95)) == RED
    good = open_media(pdf(words("fine")))
    with monkeypatch.context() as patch:
        patch.setattr(pdfs, limit, value)
        if limit == "MEMORY_BYTES":  # A child takes this limit when it starts.
            pdfs._end_children()
        assert refusal(lambda: drawn(nested(12))).startswith("too_large: drawing page 1 took over")
    assert good.texts([1]) == ["fine"]


def test_threads_read_different_files_at_once_and_outlast_a_killed_child():
    def read(number):
        return open_media(pdf(words(number))).texts([1])

    read(0)
    for child in pdfs._idle:
        child.process.kill()
        child.process.wait()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(read, range(20))) == [[str(number)] for number in range(20)]
