"""Images and PDFs in `ask`, `chat` and `batch`, on a scripted model that says their sizes."""

import csv
import dataclasses
import io
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from PIL import Image

from llmbus.cli.batch import row_files
from llmbus.client.raw import RawClient
from llmbus.media.pictures import ImageLayout
from llmbus.redis.blobs import Blobs
from tests.support.commands import at_terminal
from tests.support.commands import llmbus_here as llmbus
from tests.support.pdfs import encrypted, pdf, words
from tests.support.scripted import END, START, ByteTokenizer, last_user_text, scripted
from tests.support.workers import thread_worker

REPORT = pdf(*((words(f"p{n}"), (50, 40 + n)) for n in (1, 2, 3)))
PAGES = "[100x82]", "[100x84]", "[100x86]"


def seeing():
    """It echoes the user, with each picture as its size, or as `[all]` the whole prompt's sizes."""

    def script(prompt):
        said = prompt if "[all]" in last_user_text(prompt) else last_user_text(prompt)
        return said.replace("<image>", "").replace(END, "").replace(START, "")

    def layout(width, height):
        return ImageLayout(f"[{width}x{height}]<image>", 1, (1, 1))

    load = scripted(script, ByteTokenizer((END, START, "<|endoftext|>", "<image>")))
    vision = SimpleNamespace(placeholder="<image>", token="<image>", digest="", layout=layout)
    vision.around = "", ""
    return lambda settings: dataclasses.replace(load(settings), vision=vision)


@pytest.fixture(scope="module")
def bus(server):
    with thread_worker(server.url, load=seeing()) as bus:
        yield bus


@pytest.fixture(scope="module")
def blind(server):
    with thread_worker(server.url, load=scripted()) as bus:
        yield bus


def draw(path, width, height=1, kind=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (width, height)).save(path, kind, **options)
    return path


@pytest.fixture
def scans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw(tmp_path / "scans/a 2.png", 2)
    draw(tmp_path / "scans/a 10.JPG", 10)
    (tmp_path / "scans/report.pdf").write_bytes(REPORT)
    return tmp_path / "scans"


def table(path):
    return list(csv.DictReader(io.StringIO(path.read_text("utf-8-sig"))))


def outcomes(done):
    rows = map(json.loads, done.stdout.splitlines())
    return [row["error"]["message"] if "error" in row else row["text"] for row in rows]


def test_ask(bus, blind, scans):
    files = "--image", "scans/a 2.png", "--image", "scans/a 10.JPG", "--file", "scans/report.pdf"
    done = llmbus("ask", "Why?", *files, "--pages", "3,1", bus=bus)
    assert done.stdout == f"[2x1][10x1]{PAGES[2]}{PAGES[0]}Why?\n"
    done = llmbus("ask", "Why?", *files[4:], "--pages", "2-", bus=blind)
    assert done.stdout.split() == ["p2", "p3", "Why?"]
    for flags, status, problem in [
        (["--image", "gone.png"], 1, "cannot read gone.png: No such file"),
        ([*files[4:], "--pages", "4"], 1, "names no page of a file that has 3"),
        ([*files[:2], "--pages", "1"], 2, "--pages goes with --file"),
        ([*files[:2], "--raw"], 2, "--raw has no template"),
    ]:
        done = llmbus("ask", "Why?", *flags, bus=bus)
        assert done.returncode == status and problem in done.stderr


def test_chat_sends_a_file_with_the_next_message_and_remembers_it(bus, blind, scans):
    lines = "/image scans/a 2.png", "/image 'scans/a 10.JPG'", "One", "Two", "[all]"
    lines += "/image scans/a\\ 2.png", "/reset", "Three"
    first, second, *rest, last = llmbus("chat", bus=bus, stdin="\n".join(lines)).stdout.splitlines()
    assert (first, second, last) == ("[2x1][10x1]One", "Two", "Three")
    assert rest.count(first) == 2  # The user's turn is there, and its echo.
    done = llmbus("chat", bus=blind, stdin=f"{lines[0]}\nOne")
    assert (done.returncode, done.stdout) == (1, "") and "reads only text" in done.stderr


def test_a_folder_gives_a_row_for_each_image_or_page(bus, scans):
    draw(scans / "more/fax.tif", 3, save_all=True, append_images=[Image.new("1", (4, 1))])
    draw(scans / "more/scan.001", 5, kind="PNG")
    draw(scans / ".thumbnails/a.png", 9)
    draw(scans / "raw.nef", 9, kind="TIFF")
    (scans / "loop").symlink_to(scans)
    (scans / "to nowhere.png").symlink_to("gone")
    (scans / "cut.png").write_bytes((scans / "a 2.png").read_bytes()[:20])
    (scans / "locked.pdf").write_bytes(encrypted("", b"secret"))
    (scans / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    arguments = "batch", "scans/", "-o", "scans/out.csv", "--prompt", "{page}"
    done = llmbus(*arguments, bus=bus)
    rows = table(scans / "out.csv")
    assert [(row["file"], row["page"], row["reply"]) for row in rows] == [
        ("a 2.png", "1", "[2x1]1"),
        ("a 10.JPG", "1", "[10x1]1"),
        ("cut.png", "1", ""),
        ("locked.pdf", "1", ""),
        ("more/fax.tif", "1", "[3x1]1"),
        ("more/fax.tif", "2", "[4x1]2"),
        ("more/scan.001", "1", "[5x1]1"),
        ("phone.heic", "1", ""),
        *(("report.pdf", f"{n}", f"{size}{n}") for n, size in enumerate(PAGES, 1)),
        ("to nowhere.png", "1", ""),
    ]
    for row, cause in (rows[2], "damaged"), (rows[3], "encrypted"), (rows[7], "HEIC"):
        assert cause in row["error"] and f"scans/{row['file']}, page 1: " in done.stderr
    assert done.returncode == 3 and "8 rows answered, 4 failed" in done.stderr

    draw(scans / "cut.png", 7)
    done = llmbus(*arguments, "--retry-failed", bus=bus)
    assert "passing over 3 hidden or other files: .thumbnails, loop, raw.nef\n" in done.stderr
    assert "again for 4 of 12" in done.stderr and table(scans / "out.csv")[2]["reply"] == "[7x1]1"


def test_without_a_prompt_the_model_is_told_of_the_constraint(bus, scans):
    schema = {"properties": {"total": {"description": "with tax"}, "date": True}}
    for flags, asked in [
        ([], "Write out all the text"),
        (["--choices", "bill", "letter"], "best: bill, letter?"),
        (["--json-schema", '{"type": "array"}'], 'schema: {"type": "array"}'),
        (["--json-schema", json.dumps(schema)], "as JSON: total (with tax), date."),
    ]:
        done = llmbus("batch", scans, "--dry-run", *flags, bus=bus)
        assert "--- 5 rows" in done.stdout and asked in done.stdout


def test_a_model_that_reads_only_text_answers_for_pdfs(blind, scans):
    found = outcomes(llmbus("batch", scans, "--prompt", "?", bus=blind))
    assert "reads only text" in found[0] and found[-1].split() == ["p3", "?"]
    (scans / "report.pdf").unlink()
    done = llmbus("batch", scans, bus=blind)
    assert (done.returncode, done.stdout) == (1, "") and "serve a model that sees" in done.stderr


def test_a_row_names_its_file_within_the_patterns_folder(bus, scans, tmp_path):
    secret = draw(tmp_path / "scans-private/secret.png", 99)
    (scans / "link.png").symlink_to(secret)
    outside = "../scans-private/secret.png", "link.png"
    rows = [{"name": name, "text": "?"} for name in ("a 2.png", "report.pdf", *outside, "x", "\0")]
    rows += [{"name": "a 2.png", "text": "!", "images": [str(secret)], "files": [str(secret)]}]
    lines = "\n".join(map(json.dumps, rows))
    found = outcomes(llmbus("batch", "-", "--image", "scans/{name}", bus=bus, stdin=lines))
    assert (*found[:2], found[-1]) == ("[2x1]?", f"{''.join(PAGES)}?", "[2x1]!")
    assert all(f"leads outside {scans}" in each for each in found[2:4])
    assert "there is no file scans/x" in found[4] and "cannot read" in found[5]
    assert outcomes(llmbus("batch", "-", bus=bus, stdin=json.dumps(rows[-1]))) == ["!"]

    lines = "scans/a 2.png\n/etc/hostname"
    found = outcomes(llmbus("batch", "-", "--image", "{text}", bus=bus, stdin=lines))
    assert found[0].startswith("[2x1]Write out") and "leads outside" in found[1]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["scans", "--op", "embed"], "is a folder, which has no use for --op"),
        (["scans", "--prompt", "{shop}"], "the row has no shop, only file, page"),
        (["scans/report.pdf"], "put it in a folder"),
        (["empty"], "has no image and no PDF"),
        (["-", "--image", "a.png"], "neither --prompt nor --image names a column"),
    ],
)
def test_mistakes_are_named(scans, arguments, problem):
    (scans.parent / "empty").mkdir()
    done = llmbus("batch", *arguments)
    assert done.returncode in (1, 2) and problem in done.stderr


@pytest.mark.parametrize("source", [["scans"], ["names.txt", "--image", "scans/{text}"]])
def test_a_batch_resumes_unless_a_file_has_changed(bus, scans, monkeypatch, source):
    (scans.parent / "names.txt").write_text("a 2.png\na 10.JPG\nreport.pdf\n")
    arguments = "batch", *source, "-o", "out.csv", "--prompt", "?", "--concurrency", 1
    answer, asked = RawClient.answer, []

    async def failing_at_the_third(client, fields):
        asked.append(fields["id"])
        if len(asked) == 3:
            raise OSError(5, "the test stops here")
        return await answer(client, fields)

    monkeypatch.setattr(RawClient, "answer", failing_at_the_third)
    assert "stopped after row 2" in llmbus(*arguments, bus=bus).stderr
    draw(scans / "a 2.png", 3)
    assert "other input or options" in llmbus(*arguments, bus=bus).stderr
    draw(scans / "a 2.png", 2)
    assert "going on after row 2" in llmbus(*arguments, bus=bus).stderr
    replies = [row["reply"] for row in table(scans.parent / "out.csv")]
    assert "".join(replies).replace("?", "") == f"[2x1][10x1]{''.join(PAGES)}"
    assert asked.count(asked[0]) == asked.count(asked[1]) == 1


@pytest.mark.parametrize("concurrency", [1, 128])
def test_the_pages_of_a_pdf_share_one_upload_and_one_fetch(bus, tmp_path, monkeypatch, concurrency):
    (tmp_path / "book.pdf").write_bytes(pdf(*[words(concurrency)] * 12))
    moved = []

    def noting(method):
        async def noted(*arguments):
            if result := await method(*arguments):
                moved.append(method.__name__)
            return result

        return noted

    for name in "_upload", "get":
        monkeypatch.setattr(Blobs, name, noting(getattr(Blobs, name)))
    done = llmbus("batch", tmp_path, "--prompt", "?", "--concurrency", concurrency, bus=bus)
    assert outcomes(done) == ["[200x100]?"] * 12 and moved == ["_upload", "get"]


def test_only_so_many_bytes_are_under_way(bus, tmp_path, monkeypatch):
    sizes = [draw(tmp_path / f"{n}.bmp", 100, 10 + n % 2).stat().st_size for n in range(30)]
    monkeypatch.setattr(row_files, "HELD_BYTES", 3 * min(sizes))
    answer, under_way, counts = RawClient.answer, set(), []

    async def counting(client, fields):
        under_way.add(fields["id"])
        counts.append(len(under_way))
        try:
            return await answer(client, fields)
        finally:
            under_way.remove(fields["id"])

    monkeypatch.setattr(RawClient, "answer", counting)
    found = outcomes(llmbus("batch", tmp_path, "--prompt", "?", bus=bus))
    assert found == ["[100x10]?", "[100x11]?"] * 15 and max(counts) <= 3


def test_the_commands_start_without_pillow():
    code = "import sys, llmbus.cli.ask, llmbus.cli.chat, llmbus.cli.batch, llmbus.media.pdfs;"
    code += "assert not {'PIL', 'pypdfium2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.extended
def test_at_a_terminal_a_bad_file_ends_no_chat_and_a_batch_shows_progress(bus, scans):
    with at_terminal("chat", bus=bus) as terminal:
        terminal.expect("> ")
        terminal.type("/image gone.png\n")
        terminal.expect("[cannot read gone.png")
        terminal.expect("> ")
        terminal.type(f"/image {scans}/a 2.png\n")
        terminal.expect("goes with the next message")
        terminal.expect("> ")
        terminal.type("Why?\n")
        terminal.expect("[2x1]Why?")
    arguments = "batch", scans, "-o", scans / "out.xlsx"
    with at_terminal(*arguments, bus=bus, variables={"TERM": "xterm"}) as terminal:
        terminal.expect("5/5")
        terminal.expect("5 rows answered")
