"""Images and PDFs on the page, with a model that answers with the size of each that it sees."""

import base64
import struct

import pytest
from playwright.sync_api import expect

from tests.clients.browsing import answered, note, picture, visit
from tests.support.pdfs import pdf, words

pytest_plugins = ["tests.clients.page_fixtures"]

PDF = pdf(words("Total: 42"))
# This pastes or drops a file, since a test has no hand on the system's clipboard.
HAND_OVER = """([how, name, data]) => {
  const carrier = new DataTransfer(), bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
  carrier.items.add(new File([bytes], name, { type: "image/bmp" }));
  const options = { clipboardData: carrier, dataTransfer: carrier, bubbles: true, cancelable: true };
  document.activeElement.dispatchEvent(new (how === "paste" ? ClipboardEvent : DragEvent)(how, options));
}"""  # noqa: E501


@pytest.fixture(scope="module")
def home(site, counter):
    with (
        site.worker("tests.support.seer", "seer", "seeing") as seer,
        site.gateway("--queue", "seeing", "--queue", "counting") as gateway,
    ):
        seer.ready()
        yield gateway.address


def bitmap(width, height):
    """A file for the chooser: a BMP that fades from blue to red. Its width is a multiple of 4."""
    shades = (255 * row // height for row in range(height))
    pixels = b"".join(bytes([255 - shade, 90, shade]) * width for shade in shades)
    head = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, width, height, 1, 24)
    return {"name": f"{width}x{height}.bmp", "mimeType": "image/bmp", "buffer": head + pixels}


def choose(page, *files):
    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    chooser.value.set_files(files)


def test_files_are_attached_pasted_dropped_removed_and_kept(page, home):
    visit(page, home, "seer")
    choose(page, bitmap(40, 30), bitmap(8, 8))
    for how, file in ("paste", bitmap(20, 50)), ("drop", bitmap(64, 16)):
        page.evaluate(HAND_OVER, [how, file["name"], base64.b64encode(file["buffer"]).decode()])
    page.get_by_role("button", name="Remove 8x8.bmp").click()
    expect(page.locator("#attached img")).to_have_count(3)
    page.reload()
    expect(page.locator("#attached img").first).to_have_js_property("naturalWidth", 40)
    expect(answered(page, "Which sizes?")).to_have_text("40x30 20x50 64x16")
    expect(page.locator("#attached")).to_be_hidden()

    page.reload()
    expect(page.locator("article img")).to_have_count(3)
    choose(page, bitmap(12, 4), {"name": "bill.pdf", "mimeType": "application/pdf", "buffer": PDF})
    page.get_by_role("button", name="Remove bill.pdf").wait_for()
    picture(page, "files")
    page.get_by_role("button", name="Remove bill.pdf").click()
    expect(answered(page, "")).to_have_text("40x30 20x50 64x16 12x4")

    page.click("#reset")
    answered(page, "Hello")
    page.click("#reset")  # Undo can no longer reach the first chat.
    assert page.evaluate("Object.keys(sessionStorage)") == ["llmbus"]


def test_a_text_model_takes_a_pdf_and_no_image(page, home):
    visit(page, home, "seer")
    choose(page, bitmap(4, 4))
    answered(page, "Look")
    choose(page, bitmap(8, 4))
    page.select_option("#model", "counter")
    page.click("#send")
    expect(page.locator("#notice")).to_contain_text("counter cannot see images. Remove them")
    page.get_by_role("button", name="Remove 8x4.bmp").click()

    others = {"a.txt": "text/plain", "a.pdf": "application/pdf"}
    files = [{"name": name, "mimeType": kind, "buffer": PDF} for name, kind in others.items()]
    choose(page, bitmap(4, 4), *files)
    refusals = "4x4.bmp was left out: counter cannot see images. a.txt was left out: it is no PDF"
    expect(page.locator("#notice")).to_contain_text(refusals)
    expect(answered(page, "Read")).to_contain_text("Total: 42")
    expect(note(page)).to_contain_text("This model cannot see the images of this chat.")


def test_a_file_that_the_storage_cannot_hold_costs_a_reload_only_itself(page, home):
    visit(page, home, "seer")
    choose(page, bitmap(4, 4), bitmap(1200, 1200))
    expect(answered(page, "Look")).to_have_text("4x4 1200x1200")
    expect(page.locator("#unsaved")).to_contain_text("A reload would lose an attached file.")
    page.reload()
    expect(page.get_by_alt_text("1200x1200.bmp (lost in a reload)")).to_be_visible()
    expect(answered(page, "Again")).to_have_text("4x4")
    expect(note(page)).to_contain_text("no longer sees the files that a reload lost")


def test_a_chat_whose_files_outgrow_a_request_goes_on_without_the_first(page, home, tmp_path):
    first, second = tmp_path / "first.bmp", tmp_path / "second.bmp"
    first.write_bytes(bitmap(2588, 2600)["buffer"])
    second.write_bytes(bitmap(1000, 700)["buffer"])
    visit(page, home, "seer")
    choose(page, first, second)
    expect(page.locator("#notice")).to_contain_text("second.bmp was left out: this message has no")
    page.click("#send")
    expect(note(page)).to_contain_text("token")
    choose(page, second)
    expect(answered(page, "And this?")).to_have_text("1000x700")
    expect(note(page)).to_contain_text("no longer sees the first files of this chat")
